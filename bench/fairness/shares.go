package main

import (
	"context"
	"math"
	"time"

	"github.com/ration/ration/client"
	"github.com/ration/ration/internal/sleep"
)

const (
	sharedSlots  = 120
	sharesPolicy = `
limits:
  slots: {per: model, when: {model: "even*"}, unit: requests, window: in-flight, max: 120, share: {by: tenant}}
  weighted: {when: {model: weighted}, unit: requests, window: in-flight, max: 200, share: {by: tenant, weights: {pro: 3}}}`
)

// runShares runs the same phases with callers that wait and with callers that retry, and then
// measures weighted shares.
func runShares(ctx context.Context, c *cluster) error {
	waiting := runSharePhases(ctx, c, "waiting", maxWait)
	runSharePhases(ctx, c, "retrying", 0)

	call := newRandomLatency(500 * time.Millisecond)
	free := &tenantWorkers{name: "free", model: "weighted", workerCount: 1000, clients: c.clients[:1], wait: maxWait, call: call}
	pro := &tenantWorkers{name: "paying", plan: "pro", model: "weighted", workerCount: 1000, clients: c.clients[1:], wait: maxWait, call: call}
	slots := []*series{newSlotSeries(pro), newSlotSeries(free)}
	defer free.start(ctx)()
	sleep.For(ctx, time.Second)
	defer pro.start(ctx)()
	recordSeries(ctx, 5*time.Second, slots...)
	c.reportShares("weights of 3 to 1", slots, 150, 50)
	return c.writePlot("shares.svg", waiting)
}

func runSharePhases(ctx context.Context, c *cluster, mode string, wait time.Duration) panel {
	const phase = 6 * time.Second
	newTenant := func(name string, workerCount int, clients []*client.Client) *tenantWorkers {
		return &tenantWorkers{name: name, model: "even-" + mode, workerCount: workerCount, clients: clients, wait: wait, call: newRandomLatency(500 * time.Millisecond)}
	}
	batch, app, chat := newTenant("batch", 1000, c.clients[:]), newTenant("app", 50, c.clients[:1]), newTenant("chat", 10, c.clients[1:])
	slots := []*series{newSlotSeries(batch), newSlotSeries(app), newSlotSeries(chat)}

	stopApp, stopChat := app.start(ctx), chat.start(ctx)
	recordSeries(ctx, phase/2, slots...)
	defer batch.start(ctx)()
	recordSeries(ctx, phase, slots...)
	c.reportShares(mode+", the batch job came last", slots, 60, 50, 10)

	go stopApp()
	go stopChat()
	recordSeries(ctx, phase, slots...)
	soloSlots := slots[0].getRecentMean(phase / 2)
	c.reportResult(soloSlots >= 0.95*sharedSlots, "%s, the batch job alone: %.1f slots, 95%% of all %v after the others left",
		mode, soloSlots, slots[0].getTimeToReach(0.95*sharedSlots, phase))

	defer app.start(ctx)()
	defer chat.start(ctx)()
	recordSeries(ctx, phase+phase/3, slots...)
	c.reportShares(mode+", the batch job came first", slots, 60, 50, 10)
	return panel{
		title: "Calls in flight under a shared limit of 120", maximum: sharedSlots, tickInterval: 30,
		annotations: []annotation{{phase / 2, "A batch job arrives"}, {3 * phase / 2, "The others leave"}, {5 * phase / 2, "They come back"}},
		curves:      []curve{{slots[0], "batch, wants 1,000", orange}, {slots[1], "app, wants 50", blue}, {slots[2], "chat, wants 10", green}},
	}
}

func (c *cluster) reportShares(description string, slots []*series, expected ...float64) {
	isMet, got := true, make([]float64, len(expected))
	for i := range expected {
		got[i] = slots[i].getRecentMean(3 * time.Second)
		isMet = isMet && math.Abs(got[i]-expected[i]) <= expected[i]/10
	}
	c.reportResult(isMet, "%s: %.1f slots, for shares of %v", description, got, expected)
}
