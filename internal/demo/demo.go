// Package demo fills an empty database with the history of a fictional product. It moves the
// database's clock through the past, and sends real calls and operators' changes at each step, so
// the result is what Ration itself would have stored.
package demo

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/engine"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/sleep"
	"github.com/ration/ration/internal/store"
)

const day = 24 * time.Hour

// Target is a replica, and an admin's client of it.
type Target struct {
	Store  *store.Store
	Engine *engine.Engine
	Admin  rationv1.AdminServiceClient
}

// generator is one run of [Fill].
type generator struct {
	Target
	random *rand.Rand
	now    time.Time // of the database's stopped clock
	end    time.Time

	lastSettledID quota.ID
}

// Fill stores the given number of days of history, which end at the database's present time. It
// refuses a database that has a policy. With fewer days, the same events happen closer together.
func Fill(ctx context.Context, target Target, days int) (err error) {
	if _, err := target.Store.GetPolicy(ctx, 0); err == nil {
		return errors.New("the database has a policy: the demo fills only an empty database")
	} else if !errors.Is(err, quota.ErrNoPolicy) {
		return err
	}
	end, err := target.Store.ReadClock(ctx)
	if err != nil {
		return err
	}
	g := &generator{Target: target, random: rand.New(rand.NewPCG(1, 2)), end: end.ToStd()} //nolint:gosec // The data is fictional.
	start := g.end.Add(-time.Duration(days) * day)
	original, err := g.Store.StopClock(ctx, start)
	if err != nil {
		return err
	}
	defer func() {
		_, restoreErr := g.Store.StopClock(context.WithoutCancel(ctx), original)
		err = errors.Join(err, restoreErr)
	}()
	if err := g.runSteps(ctx, start); err != nil {
		return fmt.Errorf("fill the demo at %v: %w", g.now, err)
	}
	return g.drainRollup(ctx)
}

// drainRollup sums every charge. After such a burst of calls, a replica would postpone that.
func (g *generator) drainRollup(ctx context.Context) error {
	for {
		backlog, err := g.Store.GetRollupBacklog(ctx, true)
		if err != nil || backlog.GetAge() == 0 {
			return err
		}
		if isDone, err := g.Store.RunRollup(ctx, backlog.OldestAt); err != nil {
			return err
		} else if !isDone { // The replica is running a round.
			sleep.For(ctx, 10*time.Millisecond)
		}
	}
}

func (g *generator) runSteps(ctx context.Context, start time.Time) error {
	pending := script
	for g.now = start; len(pending) > 0; {
		progress := float64(g.now.Sub(start)) / float64(g.end.Sub(start))
		for ; len(pending) > 0 && pending[0].progress <= progress; pending = pending[1:] {
			if err := pending[0].run(g, ctx); err != nil {
				return err
			}
		}
		// The steps are short only where the chart of a day shows them.
		step := 6 * time.Hour
		if g.end.Sub(g.now) <= day+step {
			step = time.Hour
		}
		step = min(step-time.Duration(g.random.IntN(600))*time.Second, g.end.Sub(g.now))
		if err := g.sendTraffic(ctx, step); err != nil {
			return err
		}
		g.now = g.now.Add(step)
		if _, err := g.Store.StopClock(ctx, g.now); err != nil {
			return err
		}
	}
	return nil
}
