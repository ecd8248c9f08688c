package main

import (
	"context"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/ration/ration/internal/sleep"
	"github.com/ration/ration/internal/testing/testcluster"
)

// runKills kills and restarts the replicas alternately while three tenants saturate the limit, and
// counts the concurrent calls at the provider.
func runKills(ctx context.Context, c *cluster) (err error) {
	const kills = 16
	var openCount, peak, calls atomic.Int64
	provider := func() time.Duration {
		calls.Add(1)
		for now, maximum := openCount.Add(1), peak.Load(); now > maximum && !peak.CompareAndSwap(maximum, now); {
			maximum = peak.Load()
		}
		time.Sleep(newRandomLatency(100 * time.Millisecond)())
		openCount.Add(-1)
		return 0
	}
	var stops []func()
	for name, wait := range map[string]time.Duration{"patient": maxWait, "hasty": 50 * time.Millisecond, "retrying": 0} {
		t := &tenantWorkers{name: name, model: "even", workerCount: 300, clients: c.clients[:], wait: wait, call: provider}
		stops = append(stops, t.start(ctx))
	}
	for n := 0; n < kills && err == nil; n++ {
		sleep.For(ctx, time.Second+rand.N(time.Second/2))
		replica := c.replicas[n%2]
		replica.Kill()
		c.replicas[n%2], err = testcluster.StartReplica(ctx, c.binary, c.postgres.URL(), replica.Addr)
	}
	for _, stop := range stops {
		stop()
	}
	if err != nil {
		return err
	}
	c.reportResult(peak.Load() == sharedSlots, "%d calls across %d kills: at most %d at once, under a cap of %d", calls.Load(), kills, peak.Load(), sharedSlots)

	sleep.For(ctx, 3*time.Second) // The clients deliver their queued calls.
	status, err := c.getLimit(ctx, "even")
	c.reportResult(err == nil && status.GetReserved() == 0, "%d slots are still held afterwards", status.GetReserved())
	return err
}
