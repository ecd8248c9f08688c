package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
)

const (
	connections    = 4
	estimateTokens = 1200
)

// workload describes the callers, the users and the calls of a scenario.
type workload struct {
	callers int
	users   int
	// exhaustedFraction of the users are on a plan that their first call exhausts.
	exhaustedFraction float64
	variedLabels      bool
	tenantCount       int    // zero for no such label, unless variedLabels is set
	accountPlan       string // if set, each user is an account on this plan
	newIteration      func(*workload, transport) iteration
}

func newStandardWorkload() workload {
	return workload{callers: 256, users: 100_000, newIteration: reserveAndSettle}
}

var (
	proLabels       = map[string]string{"plan": "pro", "model": "large", "feature": "chat"}
	exhaustedLabels = map[string]string{"plan": "trial", "model": "large", "feature": "chat"}
)

func formatUserName(n int) string { return "user-" + strconv.Itoa(n) }

func (w *workload) getLabels(user int) map[string]string {
	if w.accountPlan != "" {
		return accountLabels
	}
	if float64(user) < w.exhaustedFraction*float64(w.users) {
		return exhaustedLabels
	}
	return proLabels
}

func (w *workload) pickUser(c *caller) (user string, labels map[string]string) {
	n := c.random.IntN(w.users)
	if w.tenantCount > 0 {
		return formatUserName(n), map[string]string{"plan": "pro", "model": "large", "tenant": strconv.Itoa(n % w.tenantCount)}
	}
	if !w.variedLabels {
		return formatUserName(n), w.getLabels(n)
	}
	return formatUserName(n), map[string]string{
		"plan": "pro", "model": "small-" + strconv.Itoa(c.random.IntN(20)),
		"feature": "feature-" + strconv.Itoa(c.random.IntN(50)), "tenant": "tenant-" + strconv.Itoa(n%5000),
	}
}

// reserve returns granted as false for a denial, which is an error unless the user's plan is
// "trial".
func (w *workload) reserve(ctx context.Context, c *caller, tr transport) (r reservation, granted bool, err error) {
	user, labels := w.pickUser(c)
	err = c.timeCall(func() (err error) {
		r, err = tr.reserve(ctx, c.index, user, labels)
		return err
	})
	if errors.Is(err, errDenied) && labels["plan"] == "trial" {
		return r, false, nil
	} else if err != nil {
		return r, false, fmt.Errorf("reserve for %s: %w", user, err)
	}
	return r, true, nil
}

func settle(ctx context.Context, c *caller, tr transport, r reservation) error {
	tokens := 500 + c.random.Int64N(700)
	c.acknowledged.addCharge(tokens)
	return c.timeCall(func() error { return tr.settle(ctx, c.index, r, tokens) })
}

// newReserveIteration builds an iteration that reserves and, if that is granted, calls next.
func newReserveIteration(next func(context.Context, *caller, transport, reservation) error) func(*workload, transport) iteration {
	return func(w *workload, tr transport) iteration {
		return func(ctx context.Context, c *caller) error {
			r, granted, err := w.reserve(ctx, c, tr)
			if !granted {
				return err
			}
			return next(ctx, c, tr, r)
		}
	}
}

var (
	reserveAndSettle = newReserveIteration(settle)

	reserveAndRefund = newReserveIteration(func(ctx context.Context, c *caller, tr transport, r reservation) error {
		return c.timeCall(func() error { return tr.refund(ctx, c.index, r) })
	})

	reserveExtendSettle = newReserveIteration(func(ctx context.Context, c *caller, tr transport, r reservation) error {
		if err := c.timeCall(func() error { return tr.extend(ctx, c.index, r, 2*estimateTokens) }); err != nil {
			return err
		}
		return settle(ctx, c, tr, r)
	})
)

// settleLate has each caller keep openCount reservations open, and settle a random one.
func settleLate(openCount int) func(*workload, transport) iteration {
	return newReserveIteration(func(ctx context.Context, c *caller, tr transport, r reservation) error {
		if len(c.open) < openCount {
			c.open = append(c.open, r)
			return nil
		}
		i := c.random.IntN(len(c.open))
		r, c.open[i] = c.open[i], r
		return settle(ctx, c, tr, r)
	})
}

func settleOpenReservations(tr transport) iteration {
	return func(ctx context.Context, c *caller) error {
		for ; len(c.open) > 0; c.open = c.open[1:] {
			if err := settle(ctx, c, tr, c.open[0]); err != nil {
				return err
			}
		}
		return nil
	}
}

func recordOnly(w *workload, tr transport) iteration {
	return func(ctx context.Context, c *caller) error {
		user, labels := w.pickUser(c)
		c.acknowledged.addCharge(estimateTokens)
		return c.timeCall(func() error { return tr.record(ctx, c.index, user, labels, estimateTokens) })
	}
}

func statusOnly(w *workload, tr transport) iteration {
	return func(ctx context.Context, c *caller) error {
		user, labels := w.pickUser(c)
		return c.timeCall(func() error { return tr.getStatus(ctx, c.index, user, labels) })
	}
}
