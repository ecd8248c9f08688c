package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"slices"
	"strconv"
	"time"

	"github.com/ration/ration/internal/localpg"
	"github.com/ration/ration/internal/testing/testcluster"
)

// This file has the scenarios in which Postgres has a synchronous standby.

// regionRoundTrip is the round trip between two regions.
const regionRoundTrip = 80 * time.Millisecond

// latencyTarget bounds Reserve's latency, in multiples of regionRoundTrip. Zero is no bound.
type latencyTarget struct{ p50, p99 float64 }

func addRegionScenarios(add addScenario) {
	addDistant := func(name, title string, latency latencyTarget, configure func(*scenario), targets ...target) {
		add(name, title, func(s *scenario) {
			s.hasStandby, s.users, s.prepare, s.latencyTarget = true, 10_000, delayStandby, &latency
			configure(s)
		}, targets...)
	}
	add("standby-near", "A synchronous standby on the same machine", func(s *scenario) { s.hasStandby = true }, target{"client", 0})
	addDistant("standby", "Distant standby: one replica, 256 callers", latencyTarget{p50: 1.3}, func(*scenario) {})
	addDistant("standby-busy", "Distant standby: one replica, 2,048 callers", latencyTarget{}, func(s *scenario) { s.callers = 2048 })
	addDistant("standby-replicas", "Distant standby: two replicas, 2,048 callers", latencyTarget{1.5, 2}, func(s *scenario) {
		s.replicas, s.callers = 2, 2048
	}, target{"standby-busy", 0.9})
	addDistant("standby-share", "Distant standby: two replicas, 256 callers, with `share`", latencyTarget{p50: 1.5}, func(s *scenario) {
		s.replicas, s.tenantCount = 2, 8
		s.policy = newPolicy("day", "slots: {unit: requests, window: in-flight, max: 100000, share: {by: tenant}}")
	})
	addDistant("standby-callers", "Distant standby: two replicas, 256 callers in another region", latencyTarget{p50: 2.4}, func(s *scenario) {
		s.replicas, s.callerLatency = 2, regionRoundTrip
	})
}

// startPair runs a primary with settings and its synchronous standby, and returns the primary.
func (t *trial) startPair(ctx context.Context, settings map[string]string) (_ *localpg.Postgres, err error) {
	if t.pair, err = testcluster.StartPair(ctx, t.dir, settings); err != nil {
		return nil, err
	}
	t.onClose(t.pair.Stop)
	return t.pair.GetPrimary(), nil
}

// delayStandby reconnects the standby through a delay of regionRoundTrip.
func delayStandby(ctx context.Context, t *trial) error {
	addr, err := t.startDelayProxy(ctx, net.JoinHostPort("127.0.0.1", strconv.Itoa(t.pair.GetPrimary().Port())), regionRoundTrip)
	if err != nil {
		return err
	}
	t.pair.ReplicationProxy.SetTarget(addr)
	t.pair.ReplicationProxy.CloseConnections()
	return t.pair.ExecOnPrimary(ctx, "SELECT pg_logical_emit_message(true, 'bench', '')") // It commits once the standby is back.
}

// startDelayProxy returns an address that forwards to target, and adds delay to each round trip.
// If delay is zero, it returns target.
func (t *trial) startDelayProxy(ctx context.Context, target string, delay time.Duration) (addr string, err error) {
	if delay == 0 {
		return target, nil
	}
	proxy, err := testcluster.StartDelayProxy(ctx, target, delay)
	if err != nil {
		return "", err
	}
	t.onClose(proxy.Close)
	return proxy.Addr().String(), nil
}

// computeReserveLatency returns the median and the 99th percentile of the Reserves of callers
// that alternate between Reserve and Settle.
func computeReserveLatency(callers []*caller) (p50, p99 time.Duration) {
	var latencies []time.Duration
	for _, c := range callers {
		for pair := range slices.Chunk(c.latencies, 2) {
			latencies = append(latencies, pair[0])
		}
	}
	slices.Sort(latencies)
	return latencies[len(latencies)/2], latencies[len(latencies)*99/100]
}

// printRoundTrips writes a Markdown table of the selected scenarios that have a distant standby.
func (r results) printRoundTrips(w io.Writer, selected []*scenario) {
	selected = slices.DeleteFunc(slices.Clone(selected), func(s *scenario) bool { return s.latencyTarget == nil })
	if len(selected) == 0 {
		return
	}
	fmt.Fprintf(w, "\n| Reserve's latency in round trips of %v | p50 | p99 |\n|---|---|---|\n", regionRoundTrip)
	for _, s := range selected {
		p50 := r.getMedian(s.name, func(m measurement) float64 { return m.reserveP50.Seconds() / regionRoundTrip.Seconds() })
		p99 := r.getMedian(s.name, func(m measurement) float64 { return m.reserveP99.Seconds() / regionRoundTrip.Seconds() })
		fmt.Fprintf(w, "| %s | %s | %s |\n", s.title, formatRoundTrips(p50, s.latencyTarget.p50), formatRoundTrips(p99, s.latencyTarget.p99))
	}
}

func formatRoundTrips(count, maxCount float64) string {
	switch {
	case maxCount == 0:
		return fmt.Sprintf("%.2f", count)
	case count > maxCount:
		return fmt.Sprintf("%.2f (**misses** %g)", count, maxCount)
	}
	return fmt.Sprintf("%.2f (meets %g)", count, maxCount)
}
