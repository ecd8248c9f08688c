package main

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

// maxCallsPerCaller bounds the number of latencies that one caller stores in a run.
const maxCallsPerCaller = 5_000_000

// caller is one goroutine of the load. It makes its next call when the previous one returns.
type caller struct {
	index        int
	random       *rand.Rand
	latencies    []time.Duration
	acknowledged chargeTotals
	open         []reservation // to be settled later
}

// chargeTotals sums charges. The acknowledged totals must equal the stored ones.
type chargeTotals struct{ charges, tokens int64 }

func (t *chargeTotals) addCharge(tokens int64) { t.charges, t.tokens = t.charges+1, t.tokens+tokens }

// timeCall runs call and records its latency.
func (c *caller) timeCall(call func() error) error {
	started := time.Now()
	err := call()
	c.latencies = append(c.latencies, time.Since(started))
	return err
}

func newCallers(count int, seed uint64) []*caller {
	callers := make([]*caller, count)
	for i := range callers {
		callers[i] = &caller{index: i, random: rand.New(rand.NewPCG(seed, uint64(i)))} //nolint:gosec // The load must be reproducible.
	}
	return callers
}

// iteration is one pass of a caller's loop, which makes one or more calls.
type iteration func(context.Context, *caller) error

// measurement is one round of one scenario.
type measurement struct {
	rate        float64 // calls per second
	loadTime    time.Duration
	reportsTime time.Duration // from the end of the load until the reports had every charge
	p50, p99    time.Duration
	// These are set only for a scenario with a latencyTarget.
	reserveP50, reserveP99 time.Duration

	cpu           [3]time.Duration // per call: the load, the server, the store
	residentBytes int64
	diskBytes     int64 // per reservation
	walBytes      int64
}

// runLoad has every caller repeat iterate for duration.
func runLoad(ctx context.Context, callers []*caller, duration time.Duration, iterate iteration) (m measurement, calls int, err error) {
	var isExpired atomic.Bool
	defer time.AfterFunc(duration, func() { isExpired.Store(true) }).Stop()
	started := time.Now()
	err = runCallers(ctx, callers, func(ctx context.Context, c *caller) error {
		for c.latencies = c.latencies[:0]; !isExpired.Load() && len(c.latencies) < maxCallsPerCaller; {
			if err := iterate(ctx, c); err != nil {
				return err
			}
		}
		return nil
	})
	elapsed := time.Since(started)

	var all []time.Duration
	for _, c := range callers {
		all = append(all, c.latencies...)
	}
	if err != nil || len(all) == 0 {
		return m, 0, err
	}
	slices.Sort(all)
	return measurement{rate: float64(len(all)) / elapsed.Seconds(), loadTime: elapsed, p50: all[len(all)/2], p99: all[len(all)*99/100]}, len(all), nil
}

func runCallers(ctx context.Context, callers []*caller, work iteration) error {
	var group errgroup.Group
	for _, c := range callers {
		group.Go(func() error { return work(ctx, c) })
	}
	return group.Wait()
}
