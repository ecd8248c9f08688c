package main

import (
	"context"
	"math/rand/v2"
	"sync/atomic"
	"time"
)

const (
	targetMillis   = 200
	adaptivePolicy = `
limits:
  adaptive: {when: {model: adaptive}, unit: requests, window: in-flight, max: 200, adaptive: {min: 8, target_latency: 200ms}}
  fixed: {when: {model: fixed}, unit: requests, window: in-flight, max: 200}`
)

// runAdaptive puts the same load on two providers that degrade and recover. One is behind an
// adaptive limit, and the other behind a fixed limit.
func runAdaptive(ctx context.Context, c *cluster) (err error) {
	const healthyDuration, degradedDuration, recoveryDuration = 4 * time.Second, 12 * time.Second, 24 * time.Second
	var capacity atomic.Int64
	capacity.Store(200)
	adaptive, adaptiveLatency := newProviderLoad(c, "adaptive", &capacity)
	fixed, fixedLatency := newProviderLoad(c, "fixed", &capacity)
	defer adaptive.start(ctx)()
	defer fixed.start(ctx)()

	limit := &series{read: func() float64 {
		status, statusErr := c.getLimit(ctx, "adaptive")
		if statusErr != nil {
			err = statusErr
		}
		return float64(status.GetMax())
	}}
	capacitySeries := &series{read: func() float64 { return float64(capacity.Load()) }}
	target := &series{read: func() float64 { return targetMillis }}
	all := []*series{limit, capacitySeries, target, adaptiveLatency, fixedLatency}

	recordSeries(ctx, healthyDuration, all...)
	capacity.Store(40)
	recordSeries(ctx, degradedDuration, all...)
	steadyDuration := degradedDuration * 3 / 4
	c.reportResult(adaptiveLatency.getRecentMean(steadyDuration) < targetMillis, "capacity 40, adaptive: latency %.0f ms at a limit of %.0f; the target is %d ms",
		adaptiveLatency.getRecentMean(steadyDuration), limit.getRecentMean(steadyDuration), targetMillis)
	c.reportResult(fixedLatency.getRecentMean(steadyDuration) > targetMillis, "capacity 40, fixed: latency %.0f ms", fixedLatency.getRecentMean(steadyDuration))
	capacity.Store(200)
	recordSeries(ctx, recoveryDuration, all...)
	c.reportResult(limit.getTimeToReach(200, recoveryDuration) < recoveryDuration, "capacity 200 again: the limit is back after %v", limit.getTimeToReach(200, recoveryDuration))
	if err != nil {
		return err
	}

	annotations := []annotation{{healthyDuration, "The provider slows down"}, {healthyDuration + degradedDuration, "It recovers"}}
	return c.writePlot("adaptive.svg",
		panel{"Calls at once", 200, 50, annotations, []curve{{capacitySeries, "provider's capacity", grey}, {limit, "adaptive limit", blue}}},
		panel{"Latency in milliseconds", 600, 200, annotations, []curve{
			{target, "target", grey}, {fixedLatency, "fixed limit of 200", orange}, {adaptiveLatency, "adaptive limit", blue},
		}})
}

// newProviderLoad returns workers whose provider takes about 100 ms, multiplied by the ratio of
// open calls to capacity if that exceeds 1. The series is the mean latency.
func newProviderLoad(c *cluster, model string, capacity *atomic.Int64) (*tenantWorkers, *series) {
	var millis, calls atomic.Int64
	t := &tenantWorkers{name: "app", model: model, workerCount: 300, clients: c.clients[:], wait: maxWait}
	t.call = func() time.Duration {
		currentCapacity := capacity.Load()
		latency := (90 + rand.Int64N(21)) * max(t.openCount.Load(), currentCapacity) / currentCapacity
		millis.Add(latency)
		calls.Add(1)
		return time.Duration(latency) * time.Millisecond
	}
	var mean float64
	return t, &series{read: func() float64 {
		if calls.Load() > 0 {
			mean = float64(millis.Swap(0)) / float64(calls.Swap(0))
		}
		return mean
	}}
}
