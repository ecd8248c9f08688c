package main

import (
	"context"
	"errors"
	"strconv"
	"time"

	"github.com/ration/ration/client"
	"github.com/ration/ration/internal/testing/testcluster"
)

const (
	regionsPolicy = `limits: {slots: {per: model, unit: requests, window: in-flight, max: 120, share: {by: [region, tenant]}}}`
	// remoteRoundTrip is the round trip from a remote tenant to its replica.
	remoteRoundTrip = 80 * time.Millisecond
	regionPhase     = 7 * time.Second
)

// runRegions measures two-level shares, with one tenant in the region eu and several in us. Each
// phase uses a counter of its own.
func runRegions(ctx context.Context, c *cluster) (err error) {
	proxy, err := testcluster.StartDelayProxy(ctx, c.replicas[1].Addr, remoteRoundTrip)
	if err != nil {
		return err
	}
	defer proxy.Close()
	remote, err := client.New(proxy.Addr().String(), client.WithKey(testcluster.CallerKey))
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, remote.Close(ctx)) }()

	for _, mode := range []struct {
		name string
		wait time.Duration
	}{{"waiting", maxWait}, {"retrying", 0}} {
		phase := regionLoad{model: mode.name, wait: mode.wait, usTenantCount: 3, usWorkerCount: 200, euClient: c.clients[1]}
		c.reportShares(mode.name+", three tenants in us and one in eu", phase.recordSlots(ctx, c), 20, 20, 20, 60)

		phase.model, phase.euClient = mode.name+"-remote", remote
		c.reportEUShare(mode.name+", eu is "+remoteRoundTrip.String()+" away", phase.recordSlots(ctx, c), 0.75)
	}
	phase := regionLoad{model: "many", wait: maxWait, usTenantCount: 1000, usWorkerCount: 1, euClient: c.clients[1]}
	c.reportEUShare("waiting, beside 1,000 tenants in us", phase.recordSlots(ctx, c), 0.9)
	return nil
}

// regionLoad is the load of one phase. The tenant in eu has 200 workers, and starts last.
type regionLoad struct {
	model                        string
	wait                         time.Duration
	usTenantCount, usWorkerCount int
	euClient                     *client.Client
}

// recordSlots runs the load, and returns the slots of each tenant in us and then of the one in eu.
func (l regionLoad) recordSlots(ctx context.Context, c *cluster) (slots []*series) {
	ctx, cancel := context.WithCancel(ctx)
	var stops []func()
	startTenant := func(region string, workerCount int, clients ...*client.Client) {
		t := &tenantWorkers{
			name: strconv.Itoa(len(slots)), region: region, model: l.model, workerCount: workerCount,
			clients: clients, wait: l.wait, call: newRandomLatency(500 * time.Millisecond),
		}
		slots, stops = append(slots, newSlotSeries(t)), append(stops, t.start(ctx))
	}
	for range l.usTenantCount {
		startTenant("us", l.usWorkerCount, c.clients[1], c.clients[0])
	}
	recordSeries(ctx, time.Second)
	startTenant("eu", 200, l.euClient)
	recordSeries(ctx, regionPhase, slots...)
	cancel()
	for _, stop := range stops {
		stop()
	}
	return slots
}

// reportEUShare expects the last of slots to reach minFraction of half the limit.
func (c *cluster) reportEUShare(description string, slots []*series, minFraction float64) {
	const share = sharedSlots / 2
	mean := slots[len(slots)-1].getRecentMean(3 * time.Second)
	c.reportResult(mean >= minFraction*share, "%s: eu has %.1f slots, %.0f%% of its share of %d", description, mean, 100*mean/share, share)
}
