package demo

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/ration/ration/internal/engine"
	"github.com/ration/ration/internal/quota"
)

// organisation is one account, and how much its users call.
type organisation struct {
	id, plan, timezone string
	users              []string // The earlier ones call more.
	dailyCalls         float64  // of the first user, on a weekday
}

var organisations = []organisation{
	{"acme", "pro", "America/New_York", []string{"alice", "bob", "carol", "dave", "erin", "frank"}, 26},
	{"northwind", "enterprise", "Europe/London", []string{"nadia", "oliver", "priya", "quentin", "rosa", "sam", "tariq", "uma"}, 44},
	{"kestrel-labs", "pro", "Europe/Berlin", []string{"greta", "hans", "ines"}, 42},
	{"sakura", "pro", "Asia/Tokyo", []string{"kenji", "yui", "haruto", "mei"}, 18},
	{"bluefin", "pro", "America/Los_Angeles", []string{"lucia", "marco"}, 12},
	{"hobby-club", "free", "UTC", []string{"victor", "wendy"}, 4},
	{"student-project", "free", "UTC", []string{"zoe"}, 6},
}

// A name that is repeated is chosen more often.
var (
	models   = []string{"atlas-large", "atlas-medium", "atlas-medium", "atlas-small", "atlas-small"}
	features = []string{"chat", "chat", "chat", "search", "summary"}
)

// sendTraffic reserves and closes the calls of an interval that starts now.
func (g *generator) sendTraffic(ctx context.Context, interval time.Duration) error {
	// The traffic peaks in the afternoon, falls at weekends, and grows over the month.
	rate := interval.Hours() / 24 * (1 + 0.7*math.Cos(float64(g.now.UTC().Hour()-15)*math.Pi/12)) * (1.2 - g.end.Sub(g.now).Hours()/24/75)
	if weekday := g.now.UTC().Weekday(); weekday == time.Saturday || weekday == time.Sunday {
		rate *= 0.4
	}
	var reserves []*quota.Call
	for _, org := range organisations {
		for rank, user := range org.users {
			for range int(rate*org.dailyCalls/float64(rank+1)*(0.5+g.random.Float64()) + g.random.Float64()) {
				reserves = append(reserves, g.newReserve(org.id, user, models[g.random.IntN(len(models))]))
			}
		}
	}
	return g.reserveAndClose(ctx, reserves)
}

func (g *generator) newReserve(org, user, model string) *quota.Call {
	return &quota.Call{
		Op: quota.Reserve, Actor: "web", User: user, HasUsage: true,
		Labels:   map[string]string{"org": org, "model": model, "feature": features[g.random.IntN(len(features))]},
		Metadata: map[string]string{"trace_id": fmt.Sprintf("%016x", g.random.Uint64())},
		Usage:    quota.Usage{Input: 4000 + g.random.Int64N(30_000), Output: 4000},
	}
}

// reserveAndClose sends reserves, and settles those that are granted. A few are refunded instead.
func (g *generator) reserveAndClose(ctx context.Context, reserves []*quota.Call) error {
	results, err := g.runCalls(ctx, reserves)
	if err != nil {
		return err
	}
	var closes []*quota.Call
	for i, reserve := range reserves {
		switch input := reserve.Usage.Input; {
		case results[i].Denial != nil:
		case g.random.IntN(50) == 0:
			closes = append(closes, &quota.Call{Op: quota.Refund, Actor: reserve.Actor, ID: reserve.ID})
		default:
			usage := quota.Usage{Input: input - input/4, CacheRead: input / 4, Output: 300 + g.random.Int64N(3000)}
			closes = append(closes, &quota.Call{Op: quota.Settle, Actor: reserve.Actor, ID: reserve.ID, HasUsage: true, Usage: usage})
			g.lastSettledID = reserve.ID
		}
	}
	_, err = g.runCalls(ctx, closes)
	return err
}

// runCalls submits calls together, and returns their results in the same order.
func (g *generator) runCalls(ctx context.Context, calls []*quota.Call) (results []*quota.Result, err error) {
	var pending sync.WaitGroup
	jobs := make([]*engine.Job, len(calls))
	for i, call := range calls {
		if err := cmp.Or(ctx.Err(), call.Prepare()); err != nil {
			return nil, err
		}
		jobs[i] = &engine.Job{Call: call, Done: func(*engine.Job) { pending.Done() }}
	}
	pending.Add(len(jobs))
	g.Engine.Submit(jobs...)
	pending.Wait()
	for _, job := range jobs {
		results, err = append(results, job.Result), cmp.Or(err, job.Result.Err)
	}
	return results, err
}
