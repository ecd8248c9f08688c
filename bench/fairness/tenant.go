package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ration/ration/client"
	"github.com/ration/ration/internal/sleep"
)

const maxWait = 5 * time.Minute

// tenantWorkers is the workers of one tenant, each of which makes calls sequentially. A worker
// that is denied retries after retry_after.
type tenantWorkers struct {
	name, plan, model, region string
	workerCount               int
	clients                   []*client.Client // the workers are spread over them
	wait                      time.Duration
	call                      func() time.Duration // returns the provider's latency
	idleTime                  time.Duration        // between a worker's calls
	onGrant                   func(waited time.Duration)

	// openCount counts a call from after its grant until before its Settle, so it never exceeds the
	// number that Ration has granted.
	openCount, grantedCount atomic.Int64
}

// start runs the workers. stop cancels their waits, and lets the open calls finish.
func (t *tenantWorkers) start(ctx context.Context) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var workers sync.WaitGroup
	request := client.Request{
		User: t.name, Labels: map[string]string{"tenant": t.name, "plan": t.plan, "model": t.model, "region": t.region}, Wait: t.wait,
	}
	for n := range t.workerCount {
		workers.Go(func() {
			for ctx.Err() == nil {
				t.makeCall(ctx, t.clients[n%len(t.clients)], request)
				sleep.For(ctx, t.idleTime)
			}
		})
	}
	return func() { cancel(); workers.Wait() }
}

func (t *tenantWorkers) makeCall(ctx context.Context, quota *client.Client, request client.Request) {
	startedAt := time.Now()
	r, err := quota.Reserve(ctx, request)
	for ; err != nil && ctx.Err() == nil; r, err = quota.Reserve(ctx, request) {
		retryDelay := time.Second // A replica is down, or its queue is full.
		if denied, ok := errors.AsType[*client.DeniedError](err); ok {
			retryDelay = denied.RetryAfter
		}
		sleep.For(ctx, retryDelay+rand.N(retryDelay/2))
	}
	if err != nil {
		return
	}
	if t.onGrant != nil {
		t.onGrant(time.Since(startedAt))
	}
	t.grantedCount.Add(1)
	t.openCount.Add(1)
	latency := t.call()
	time.Sleep(latency)
	t.openCount.Add(-1)
	_ = r.SettleTimed(context.WithoutCancel(ctx), client.Usage{}, latency) // A lost Settle appears as a missing slot.
}

// newRandomLatency returns a generator of latencies that are uniform between d/2 and 3d/2.
func newRandomLatency(d time.Duration) func() time.Duration {
	return func() time.Duration { return d/2 + rand.N(d) }
}
