package quota_test

import (
	"testing"
	"time"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/quota"
)

func (s *simulation) getLimit() int64 {
	return s.decide(&quota.Call{Op: quota.GetStatus, User: "anyone"}).Limits[0].Max
}

func (s *simulation) assertLimit(when string, expected int64) {
	s.t.Helper()
	if got := s.getLimit(); got != expected {
		s.t.Errorf("%s the limit is %d, expected %d", when, got, expected)
	}
}

// refundAsOverloaded advances the clock by a millisecond, reserves tokens, and refunds them as
// overloaded.
func (s *simulation) refundAsOverloaded(tokens int64) {
	s.t.Helper()
	s.advanceClock(time.Millisecond)
	s.decide(&quota.Call{Op: quota.Refund, ID: s.reserve(1, newReserve("a", tokens))[0], Overloaded: true})
}

func TestAdaptiveLimitTracksTheProvidersCapacity(t *testing.T) {
	t.Parallel()
	const target = 2 * time.Second
	// The provider's latency is about a second. Above its capacity, it grows in proportion to the
	// load.
	run := func(adaptive string) (slowLatency time.Duration, slowLimit, lastLimit int64) {
		s := newSimulation(t, `limits: {slots: {unit: requests, window: in-flight, max: 200`+adaptive+`}}`)
		var (
			callers *tenantWorkers
			sum     time.Duration
		)
		capacity := 200
		callers = s.startWorkers(tenantWorkers{call: newReserve("a", 0), workerCount: 220, retryDelay: 300 * time.Millisecond, getLatency: func() time.Duration {
			latency := (900*time.Millisecond + s.addJitter(100*time.Millisecond)) * time.Duration(max(callers.openCount, capacity)) / time.Duration(capacity)
			sum += latency
			return latency
		}})
		s.advanceClock(5 * time.Second)
		s.assertLimit("before the slowdown", 200)
		capacity = 40
		s.advanceClock(30 * time.Second)
		sum, callers.grantCount = 0, 0
		s.advanceClock(time.Minute)
		slowLatency, slowLimit = sum/time.Duration(callers.grantCount), s.getLimit()
		capacity = 200
		s.advanceClock(3 * time.Minute)
		return slowLatency, slowLimit, s.getLimit()
	}

	latency, slowLimit, lastLimit := run(", adaptive: {min: 8, target_latency: 2s}")
	t.Logf("latency %v at a limit of %d, then a limit of %d", latency, slowLimit, lastLimit)
	if latency > target || slowLimit < 40 || lastLimit != 200 {
		t.Error("expected a latency under the target, a limit of at least 40, and then a limit of 200")
	}
	if latency, _, _ = run(""); latency < 2*target {
		t.Errorf("with a fixed limit the latency is only %v", latency)
	}
}

const adaptiveSlotsPolicy = `limits: {slots: {unit: requests, window: in-flight, max: 10, adaptive: {min: 3, target_latency: 2s}}}`

func TestOneOverloadDecreasesTheLimitOnce(t *testing.T) {
	t.Parallel()
	s := newSimulation(t, adaptiveSlotsPolicy)
	ids := s.reserve(10, newReserve("a", 0))
	s.advanceClock(time.Second)
	s.decide(&quota.Call{Op: quota.Settle, ID: ids[0], Latency: 2 * time.Second})
	s.decide(&quota.Call{Op: quota.Refund, ID: ids[1]})
	s.assertLimit("after a call at the target and a plain refund", 10)

	if r := s.decide(&quota.Call{Op: quota.Settle, ID: ids[2], Latency: 3 * time.Second}); r.Limits[0].Max != 7 {
		t.Errorf("the response to the slow call has a limit of %d, expected 7", r.Limits[0].Max)
	}
	s.assertDenied(newReserve("a", 0), quota.Busy)
	for _, id := range ids[3:] {
		s.advanceClock(time.Second)
		s.decide(&quota.Call{Op: quota.Refund, ID: id, Overloaded: true})
	}
	s.assertLimit("after the other calls of that overload", 7)

	s.refundAsOverloaded(0)
	s.assertLimit("after a second overload", 4)
	s.refundAsOverloaded(0)
	s.refundAsOverloaded(0)
	s.assertLimit("at the minimum", 3)
}

func TestAdaptiveLimitIncreasesOnlyWhileItIsUsed(t *testing.T) {
	t.Parallel()
	s := newSimulation(t, adaptiveSlotsPolicy)
	s.refundAsOverloaded(0)
	settleSequentially := func(n int) {
		for range n {
			id := s.reserve(1, newReserve("a", 0))[0]
			s.settle(id, id) // The duplicate Settle must not count.
		}
	}
	s.reserve(2, newReserve("a", 0))
	settleSequentially(50)
	s.assertLimit("with 3 of 7 in use", 7)
	s.reserve(2, newReserve("a", 0))
	settleSequentially(6)
	s.assertLimit("after 6 calls within the target", 7)
	settleSequentially(1)
	s.assertLimit("after 7 calls within the target", 8)
	settleSequentially(100)
	s.assertLimit("after 100 more", 10)
	if state := s.rows[counter.Key{Limit: 1}].State; !state.IsZero() {
		t.Errorf("back at its maximum the row still has %+v", state)
	}
}

func TestAdaptiveLimitStaysWithinThePolicy(t *testing.T) {
	t.Parallel()
	s := newSimulation(t, adaptiveSlotsPolicy)
	s.refundAsOverloaded(0)
	s.applyPolicy(`limits: {slots: {unit: requests, window: in-flight, max: 5, adaptive: {}}}`)
	s.assertLimit("under a lower max", 5)
	s.applyPolicy(`limits: {slots: {unit: requests, window: in-flight, max: 10, adaptive: {min: 9}}}`)
	s.assertLimit("under a higher min", 9)
	s.applyPolicy(`limits: {slots: {unit: requests, window: in-flight, max: 10}}`)
	s.assertLimit("without adaptive", 10)
}

func TestAdaptiveLimitBelowOneCallRecovers(t *testing.T) {
	t.Parallel()
	s := newSimulation(t, `limits: {tokens: {unit: tokens, window: in-flight, max: 1000, adaptive: {}}}`)
	small := s.reserve(1, newReserve("a", 10))
	s.refundAsOverloaded(900)
	s.assertDenied(newReserve("a", 900), quota.Busy)
	s.assertDenied(newReserve("a", 1001), quota.NeverFits)
	s.settle(small...)
	s.settle(s.reserve(1, newReserve("a", 900))...)
	s.assertLimit("after the large call was settled", 1000)
}
