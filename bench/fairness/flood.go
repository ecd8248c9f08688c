package main

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/ration/ration/client"
	"github.com/ration/ration/internal/sleep"
)

// runFlood measures the wait of a tenant with 10 workers beside one with 100,000. About two thirds
// of those fit in the wait queues, and the rest keep retrying.
func runFlood(ctx context.Context, c *cluster) error {
	const batchLatency = 2 * time.Second
	var (
		mu    sync.Mutex
		waits []time.Duration
	)
	// Each tenant's backend has its own connection.
	chatClient, err := c.dial(1)
	if err != nil {
		return err
	}
	batch := &tenantWorkers{name: "batch", model: "even", workerCount: 100_000, clients: c.clients[:], wait: maxWait, call: newRandomLatency(batchLatency)}
	chat := &tenantWorkers{
		name: "chat", model: "even", workerCount: 10, clients: []*client.Client{chatClient}, wait: maxWait, call: newRandomLatency(batchLatency / 4),
		idleTime: 300 * time.Millisecond, // This is long enough for another tenant to take its slot.
		onGrant: func(waited time.Duration) {
			mu.Lock()
			defer mu.Unlock()
			waits = append(waits, waited)
		},
	}
	defer batch.start(ctx)()
	sleep.For(ctx, 10*time.Second)
	stopChat, before := chat.start(ctx), batch.grantedCount.Load()
	const length = 15 * time.Second
	sleep.For(ctx, length)
	slotInterval := length / time.Duration(max(1, batch.grantedCount.Load()-before+chat.grantedCount.Load()))
	stopChat()
	if len(waits) == 0 {
		return errors.Join(errors.New("no call of the tenant \"chat\" was granted"), chatClient.Close(ctx))
	}

	slices.Sort(waits)
	median, p99 := waits[len(waits)/2], waits[len(waits)*99/100]
	c.reportResult(median <= 3*slotInterval, "%d calls waited %v at the median and %v at p99; a slot came free every %v",
		len(waits), median.Round(time.Millisecond), p99.Round(time.Millisecond), slotInterval.Round(time.Millisecond))
	return chatClient.Close(ctx)
}
