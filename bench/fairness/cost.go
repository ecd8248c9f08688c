package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/ration/ration/client"
	"github.com/ration/ration/internal/sleep"
)

const (
	waitingCalls = 10_000
	callLatency  = 300 * time.Millisecond
	costPolicy   = `
limits:
  daily: {per: user, when: {model: other}, unit: tokens, window: day, max: 1000000000}
  budget: {when: {model: other}, unit: tokens, window: month, max: unlimited}
  slots: {when: {model: shared}, unit: requests, window: in-flight, max: 100, share: {by: tenant}}
  own: {per: user, when: {model: own}, unit: requests, window: in-flight, max: 1}`
)

// waitPattern is one distribution of waitingCalls over limits and tenants.
type waitPattern struct {
	name, model string
	tenants     int
}

// runCost measures how waiting calls reduce the rate of calls under other limits on the same
// replica. Each waitPattern is compared with the rates just before and after it.
func runCost(ctx context.Context, c *cluster) error {
	const rounds = 5
	backgroundClient, err := c.dial(0)
	if err != nil {
		return err
	}
	defer backgroundClient.Close(ctx)
	if err := fillPerUserLimits(ctx, backgroundClient); err != nil {
		return err
	}
	// The shared slots are in use throughout, so that only the waiting differs.
	steady := &tenantWorkers{name: "steady", model: "shared", workerCount: 100, clients: c.clients[:1], wait: maxWait, call: newRandomLatency(callLatency)}
	defer steady.start(ctx)()
	patterns := []waitPattern{
		{"of one tenant", "shared", 1},
		{"of 10,000 tenants", "shared", waitingCalls},
		{"at 10,000 users' own caps", "own", waitingCalls},
	}
	_, warmUpErr := measureRate(ctx, backgroundClient)
	before, err := measureRate(ctx, backgroundClient)
	if err = errors.Join(warmUpErr, err); err != nil {
		return err
	}
	costs := make([][]float64, len(patterns))
	for n := range rounds * len(patterns) {
		stop := patterns[n%len(patterns)].start(ctx, c)
		during, duringErr := measureRate(ctx, backgroundClient)
		stop()
		after, err := measureRate(ctx, backgroundClient)
		if err = errors.Join(duringErr, err); err != nil {
			return err
		}
		costs[n%len(patterns)] = append(costs[n%len(patterns)], 100*(1-2*during/(before+after)))
		before = after
	}
	for i, pattern := range patterns {
		slices.Sort(costs[i])
		c.reportResult(costs[i][rounds/2] < 20, "10,000 waiting calls %s cost %.0f%% of the rate; the rounds were %.0f", pattern.name, costs[i][rounds/2], costs[i])
	}
	fmt.Printf("          with none waiting: %.0f calls/s\n", before)
	return nil
}

func fillPerUserLimits(ctx context.Context, quota *client.Client) error {
	var group errgroup.Group
	group.SetLimit(256)
	for n := range waitingCalls {
		group.Go(func() error {
			_, err := quota.Reserve(ctx, client.Request{User: strconv.Itoa(n), Labels: map[string]string{"model": "own"}})
			return err
		})
	}
	return group.Wait()
}

// start returns when the calls are queued. On the shared limit they continue to be granted.
func (q waitPattern) start(ctx context.Context, c *cluster) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var stops []func()
	for n := range q.tenants {
		t := &tenantWorkers{
			name: strconv.Itoa(n), model: q.model, workerCount: waitingCalls / q.tenants,
			clients: c.clients[:1], wait: maxWait, call: newRandomLatency(callLatency),
		}
		stops = append(stops, t.start(ctx))
	}
	sleep.For(ctx, time.Second)
	return func() {
		cancel()
		for _, stop := range stops {
			stop()
		}
		time.Sleep(200 * time.Millisecond) // The cancellations must reach the server.
	}
}

// measureRate has 256 callers reserve and settle, and returns the calls per second.
func measureRate(ctx context.Context, quota *client.Client) (float64, error) {
	const length = time.Second
	var (
		calls atomic.Int64
		group errgroup.Group
	)
	labels, usage, started := map[string]string{"model": "other"}, client.Usage{Tokens: 100}, time.Now()
	for range 256 {
		group.Go(func() error {
			for time.Since(started) < length {
				r, err := quota.Reserve(ctx, client.Request{User: strconv.Itoa(rand.IntN(10_000)), Labels: labels, Estimate: usage})
				if err == nil {
					err = r.Settle(ctx, usage)
				}
				if err != nil {
					return err
				}
				calls.Add(2)
			}
			return nil
		})
	}
	err := group.Wait()
	return float64(calls.Load()) / time.Since(started).Seconds(), err
}
