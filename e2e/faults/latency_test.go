//go:build linux

package faults

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ration/ration/client"
	"github.com/ration/ration/internal/testing/netfault"
	"github.com/ration/ration/internal/testing/testcluster"
)

// latencyProbe measures the gaps between the responses to sequential calls on one replica.
type latencyProbe struct {
	lastResponseAt, longest atomic.Int64 // nanoseconds; lastResponseAt is relative to the start of the load
}

type latencyTest struct {
	*injector
	probes [3]latencyProbe
}

// recordUntilCancelled records usage for user on r until ctx ends. It calls onResponse after each
// success.
func (s *latencyTest) recordUntilCancelled(ctx context.Context, r *replica, user string, onResponse func()) {
	c, err := client.New(r.clientProxy.Addr(), client.WithKey(testcluster.CallerKey), client.WithMaxOwed(1), client.WithOnLost(func(client.Lost) {}))
	if err != nil {
		s.t.Error(err)
		return
	}
	defer c.Close(ctx)
	for ; ctx.Err() == nil; time.Sleep(2 * time.Millisecond) {
		if getError(c.Record(ctx, client.Record{User: user, Labels: map[string]string{"team": user}})) == nil {
			onResponse()
		}
	}
}

// measureLongestGap runs f, and returns the longest time for which a probe got no response after f
// called begin. It ignores the probe of the replica except.
func (s *latencyTest) measureLongestGap(except *replica, f func(begin func())) (longest time.Duration) {
	s.waitForResponses(200, nil)
	f(func() {
		for i := range s.probes {
			s.probes[i].lastResponseAt.Store(int64(s.getElapsed()))
			s.probes[i].longest.Store(0)
		}
	})
	ended := int64(s.getElapsed())
	for i := range s.probes {
		if probe := &s.probes[i]; s.replicas[i] != except {
			s.waitUntil("the probe gets a response", func() bool { return probe.lastResponseAt.Load() > ended })
			longest = max(longest, time.Duration(probe.longest.Load()))
		}
	}
	return longest
}

func (s *latencyTest) assertGapBound(description string, bound time.Duration, trials int, except *replica, f func(begin func())) {
	gaps := make([]time.Duration, trials)
	for i := range gaps {
		if gaps[i] = s.measureLongestGap(except, f).Round(time.Millisecond); gaps[i] > bound {
			s.t.Errorf("%s: %v is over the bound of %v", description, gaps[i], bound)
		}
	}
	s.t.Logf("%s: %v", description, gaps)
}

// TestLatencyBounds measures the latency that callers see, so it needs an otherwise idle machine.
func TestLatencyBounds(t *testing.T) {
	if !isLongRun {
		t.Skip("set RATION_FAULTS=long")
	}
	s := &latencyTest{injector: newInjector(t, contendedWorkload, 16)}
	ctx, stop := context.WithCancel(t.Context())
	var callers sync.WaitGroup
	defer callers.Wait()
	defer stop()
	for i, r := range s.replicas {
		probe := &s.probes[i]
		callers.Go(func() {
			s.recordUntilCancelled(ctx, r, fmt.Sprint("probe-", i), func() {
				now := int64(s.getElapsed())
				probe.longest.Store(max(probe.longest.Load(), now-probe.lastResponseAt.Load()))
				probe.lastResponseAt.Store(now)
			})
		})
	}
	s.runUnderLoad(func() {
		s.measureStalls()
		s.measureRecoveries()
	})
}

func (s *latencyTest) measureStalls() {
	s.assertGapBound("no fault", 250*time.Millisecond, 1, nil, func(begin func()) { begin(); time.Sleep(2 * time.Second) })
	for description, sql := range map[string]string{
		"row locked by FOR UPDATE": "SELECT FROM ration.counters WHERE subject = 'held' AND timeline IS NOT NULL FOR UPDATE",
		"row locked by UPDATE":     "UPDATE ration.counters SET used = used WHERE subject = 'held' AND timeline IS NOT NULL",
	} {
		s.assertGapBound(description, 250*time.Millisecond, 5, nil, func(begin func()) { s.lockRow(sql, begin) })
	}
	for description, action := range map[string]netfault.FaultAction{"frozen in a transaction": netfault.Deliver, "frozen with a pipeline half sent": netfault.Truncate} {
		frozen := s.replicas[0]
		s.assertGapBound(description, 3*time.Second, 3, frozen, func(begin func()) { begin(); s.freezeReplica(frozen, action) })
	}
}

// lockRow runs sql to lock a user's row for 1.5 s, while that user calls every replica.
func (s *latencyTest) lockRow(sql string, begin func()) {
	ctx, stop := context.WithCancel(s.t.Context())
	var callers sync.WaitGroup
	defer callers.Wait()
	defer stop()
	var responseCount atomic.Int64
	for _, r := range s.replicas {
		callers.Go(func() { s.recordUntilCancelled(ctx, r, "held", func() { responseCount.Add(1) }) })
	}
	s.waitUntil("the row exists", func() bool { return responseCount.Load() > 0 })
	time.Sleep(1500 * time.Millisecond) // Let the replicas' state from the previous lock expire.
	conn := s.connect()
	defer conn.Close(s.t.Context())
	begin()
	tag, err := conn.Exec(ctx, "BEGIN; "+sql)
	if s.requireNoError(err); tag.RowsAffected() != 1 {
		s.t.Fatalf("locked %d rows", tag.RowsAffected())
	}
	time.Sleep(1500 * time.Millisecond)
}

func (s *latencyTest) measureRecoveries() {
	const bound = 3 * time.Second
	s.assertGapBound("after Postgres restarts", bound, 3, nil, func(begin func()) {
		s.killPostgres(nil)
		begin()
	})
	outage := 3 * time.Second
	s.assertGapBound("after dropped traffic is restored", bound, 3, nil, func(begin func()) {
		for _, r := range s.replicas {
			s.pair.GetPrimaryProxy(r.gateway).DropTraffic()
		}
		time.Sleep(outage)
		outage += 2300 * time.Millisecond // Each trial ends at a different phase of the replicas' timeouts.
		for _, r := range s.replicas {
			s.pair.GetPrimaryProxy(r.gateway).RestoreTraffic()
		}
		begin()
	})
	s.assertGapBound("after a promotion", bound, 1, nil, func(begin func()) {
		s.crashPrimary(finalCrashSignal)
		s.requireNoError(s.pair.PromoteStandby(s.t.Context()))
		begin()
	})
}
