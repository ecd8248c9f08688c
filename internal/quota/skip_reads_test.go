package quota_test

import (
	"slices"
	"testing"
	"time"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/quota"
)

const skippablePolicy = `
limits:
  daily: {per: user, unit: tokens, window: day, max: 1000}
  size: {unit: tokens, window: request, max: 500}`

func newOutputReserve(count int64) *quota.Call {
	return &quota.Call{Op: quota.Reserve, ID: quota.ID{byte(count)}, User: "ann", HasUsage: true, Usage: quota.Usage{Output: count}}
}

// decideWithoutReading decides calls at an estimated time, with a deadline a day later.
func (s *simulation) decideWithoutReading(override *counter.Override, calls ...*quota.Call) (*quota.Batch, *quota.Decision) {
	s.t.Helper()
	b := quota.NewBatch(s.rules, simulationStart, calls, s.reservations)
	b.Counters[0].Override = override
	if _, needsClock := b.SkipReads(func(*counter.Counter) bool { return false }, func(*counter.Counter) bool { return false }, true); needsClock {
		s.t.Fatal("the batch must read")
	}
	return b, b.DecideAtEstimate(simulationStart, simulationStart.Add(24*time.Hour))
}

func needsRead(b *quota.Batch) bool {
	return slices.ContainsFunc(b.Counters, (*counter.Counter).NeedsRead)
}

func TestDeadlineOfAnEstimateIsTheFirstChangeThatItDependsOn(t *testing.T) {
	s := newSimulation(t, skippablePolicy)
	assertDeadline := func(override *counter.Override, call *quota.Call, expected time.Duration) {
		t.Helper()
		if _, d := s.decideWithoutReading(override, call); d.Preconditions.Deadline.Sub(simulationStart) != expected {
			t.Errorf("the deadline is in %v, expected %v", d.Preconditions.Deadline.Sub(simulationStart), expected)
		}
	}
	assertDeadline(nil, newOutputReserve(1), 12*time.Hour)
	assertDeadline(nil, &quota.Call{Op: quota.Settle, ID: quota.ID{1}}, quota.DefaultTTL)
	assertDeadline(&counter.Override{Max: 50, Until: simulationStart.Add(time.Minute)}, newOutputReserve(2), time.Minute)
}

// The output that would fit depends on the daily total, which the first call only bounds.
func TestDenialNeedsARead(t *testing.T) {
	s := newSimulation(t, skippablePolicy)
	if b, _ := s.decideWithoutReading(nil, newOutputReserve(1), newOutputReserve(2)); needsRead(b) {
		t.Error("two grants need a read")
	}
	if b, _ := s.decideWithoutReading(nil, newOutputReserve(3), newOutputReserve(600)); !needsRead(b) {
		t.Error("a call was denied without a read")
	}
}

// A Refund takes an unread total below zero, where even a call with no capacity fits.
func TestSkippedReadLetsNoCallOvertakeWaiters(t *testing.T) {
	s := newSimulation(t, skippablePolicy)
	b, _ := s.decideWithoutReading(nil, newOutputReserve(100))
	blocked := newOutputReserve(5)
	blocked.BlockedByLimit = b.Counters[0].Limit
	b, d := s.decideWithoutReading(nil, &quota.Call{Op: quota.Refund, ID: quota.ID{100}}, blocked)
	// The stored total includes the 100 that are refunded.
	if d.Results[1].Denial == nil && !needsRead(b) && b.Counters[0].BuildWrite().MaxTotal >= 100 {
		t.Error("the call was granted before the calls that wait")
	}
}
