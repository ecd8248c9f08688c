package quota_test

import (
	"fmt"
	"math"
	"strconv"
	"testing"
	"time"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/quota"
)

func buildSharedSlotsPolicy(slots int) string {
	return fmt.Sprintf(`limits: {slots: {unit: requests, window: in-flight, max: %d, share: {by: tenant, weights: {pro: 3}}}}`, slots)
}

func assertShares(t *testing.T, got []float64, expected ...float64) {
	t.Helper()
	t.Logf("got %.1f", got)
	for i := range expected {
		if math.Abs(got[i]-expected[i]) > expected[i]/10 {
			t.Errorf("got %.1f, expected each within a tenth of %v", got, expected)
			return
		}
	}
}

// runWithEachRetryStrategy runs test for each pair of retry delays, since a tenant's share must not
// depend on how often it retries.
func runWithEachRetryStrategy(t *testing.T, test func(t *testing.T, largeTenantDelay, smallTenantDelay time.Duration)) {
	retryDelays := map[string]time.Duration{"retry_after": 0, "fast retries": 250 * time.Millisecond}
	for largeName, largeTenantDelay := range retryDelays {
		for smallName, smallTenantDelay := range retryDelays {
			t.Run(largeName+" against "+smallName, func(t *testing.T) {
				t.Parallel()
				test(t, largeTenantDelay, smallTenantDelay/25)
			})
		}
	}
}

func TestSlotsAreSharedMaxMin(t *testing.T) {
	runWithEachRetryStrategy(t, func(t *testing.T, largeTenantDelay, smallTenantDelay time.Duration) {
		s := newSimulation(t, buildSharedSlotsPolicy(120))
		batch := s.startWorkers(tenantWorkers{call: newReserve("batch", 0), workerCount: 1000, retryDelay: largeTenantDelay})
		s.advanceClock(2 * time.Second)
		app := s.startWorkers(tenantWorkers{call: newReserve("app", 0), workerCount: 50, retryDelay: smallTenantDelay})
		chat := s.startWorkers(tenantWorkers{call: newReserve("chat", 0), workerCount: 10, retryDelay: smallTenantDelay})
		s.advanceClock(5 * time.Second)
		got := s.measureMeanSlots(5*time.Second, batch, app, chat)
		if largeTenantDelay == 0 {
			// The workers of batch all retry at the same instant, once a second, so its slots are idle for
			// part of each second. Measure them just after that instant.
			s.advanceClock(time.Second - s.elapsed%time.Second)
			got[0] = float64(batch.openCount)
		}
		assertShares(t, got, 60, 50, 10)
	})
}

func TestSlotsAreSharedByWeight(t *testing.T) {
	for _, first := range []string{"pro", "free"} {
		t.Run(first+" came first", func(t *testing.T) {
			t.Parallel()
			s := newSimulation(t, buildSharedSlotsPolicy(200))
			tenants := map[string]*tenantWorkers{}
			for _, plan := range map[string][]string{"pro": {"pro", "free"}, "free": {"free", "pro"}}[first] {
				call := newReserve("a "+plan+" customer", 0)
				call.Labels["plan"] = plan
				tenants[plan] = s.startWorkers(tenantWorkers{call: call, workerCount: 400, retryDelay: 200 * time.Millisecond})
				s.advanceClock(3 * time.Second)
			}
			assertShares(t, s.measureMeanSlots(3*time.Second, tenants["pro"], tenants["free"]), 150, 50)
		})
	}
}

func TestSingleTenantGetsAllSlots(t *testing.T) {
	t.Parallel()
	s := newSimulation(t, buildSharedSlotsPolicy(120))
	remaining := s.startWorkers(tenantWorkers{call: newReserve("stays", 0), workerCount: 300, retryDelay: 100 * time.Millisecond})
	assertHasAllSlots := func(when string) {
		t.Helper()
		if got := s.measureMeanSlots(2*time.Second, remaining)[0]; got < 0.95*120 {
			t.Errorf("%s it has %.1f of 120 slots", when, got)
		}
	}
	assertHasAllSlots("at first")
	departing := s.startWorkers(tenantWorkers{call: newReserve("leaves", 0), workerCount: 300, retryDelay: 100 * time.Millisecond})
	s.advanceClock(3 * time.Second)
	assertShares(t, s.measureMeanSlots(time.Second, remaining, departing), 60, 60)
	departing.isStopped = true
	s.advanceClock(2 * time.Second)
	assertHasAllSlots("two seconds after the other tenant stopped")
}

func TestIntermittentTenantsLeaveFewSlotsIdle(t *testing.T) {
	t.Parallel()
	s := newSimulation(t, buildSharedSlotsPolicy(120))
	tenants := []*tenantWorkers{s.startWorkers(tenantWorkers{call: newReserve("batch", 0), workerCount: 300, retryDelay: 50 * time.Millisecond})}
	for i := range 10 {
		// Calls arrive at random, about four a second, and a denied call is not retried.
		intermittent := new(tenantWorkers)
		var arrive func()
		arrive = func() {
			s.schedule(time.Duration(s.random.ExpFloat64()*float64(time.Second)/4), arrive)
			if call := newReserve(strconv.Itoa(i), 0); s.decide(&call).Denial == nil {
				intermittent.openCount++
				s.schedule(s.addJitter(time.Second), func() { s.settle(call.ID); intermittent.openCount-- })
			}
		}
		arrive()
		tenants = append(tenants, intermittent)
	}
	s.advanceClock(3 * time.Second)
	var all float64
	means := s.measureMeanSlots(10*time.Second, tenants...)
	for _, mean := range means {
		all += mean
	}
	t.Logf("%.1f slots in use, %.1f by the intermittent tenants", all, all-means[0])
	if all < 0.95*120 {
		t.Errorf("%.1f of 120 slots were in use", all)
	}
}

func TestRollingLimitIsShared(t *testing.T) {
	runWithEachRetryStrategy(t, func(t *testing.T, largeTenantDelay, smallTenantDelay time.Duration) {
		const window = 10 * time.Second
		s := newSimulation(t, `limits: {tokens: {unit: tokens, window: rolling 10s, max: 120000, share: {by: tenant}}}`)
		// A worker that is never refused makes ten calls in a window.
		batch := s.startWorkers(tenantWorkers{call: newReserve("batch", 100), workerCount: 1000, retryDelay: 4 * largeTenantDelay})
		s.advanceClock(2 * time.Second)
		app := s.startWorkers(tenantWorkers{call: newReserve("app", 100), workerCount: 200, retryDelay: 50 * smallTenantDelay})
		s.advanceClock(2 * window)
		assertShares(t, s.measureMeanGrants(window, batch, app), 600, 600)
	})
}

func TestSmallTenantOfARollingLimitGetsExactlyItsDemand(t *testing.T) {
	t.Parallel()
	s := newSimulation(t, `limits: {tokens: {unit: tokens, window: rolling 10s, max: 120000, share: {by: tenant}}}`)
	batch := s.startWorkers(tenantWorkers{call: newReserve("batch", 100), workerCount: 500, retryDelay: 500 * time.Millisecond})
	s.advanceClock(20 * time.Second)
	chat := s.startWorkers(tenantWorkers{call: newReserve("chat", 100), workerCount: 10})
	s.advanceClock(20 * time.Second)
	assertShares(t, s.measureMeanGrants(10*time.Second, batch, chat), 1100, 100)

	chat.isStopped = true
	s.advanceClock(3 * time.Second)
	left := s.decide(&quota.Call{Op: quota.GetStatus, User: "batch"}).Limits[0].GetRemaining()
	s.reserve(int(left/100), newReserve("batch", 100))
}

func TestFreedSlotGoesToTheTenantFurthestBelowItsShare(t *testing.T) {
	t.Parallel()
	s := newSimulation(t, buildSharedSlotsPolicy(10))
	most := s.reserve(7, newReserve("most", 0))
	s.reserve(3, newReserve("some", 0))
	s.assertDenied(newReserve("some", 0), quota.Busy)
	s.assertDenied(newReserve("none", 0), quota.Busy)

	s.settle(most[0])
	d := s.assertDenied(newReserve("most", 0), quota.Busy)
	if d.RetryAt.Sub(s.lastDecision.At) != time.Second || d.Message != "The service is busy. Try again in a moment." {
		t.Errorf("the denial is %+v", d)
	}
	s.assertDenied(newReserve("some", 0), quota.Busy)
	s.reserve(1, newReserve("none", 0))
	s.settle(most[1])
	s.assertDenied(newReserve("most", 0), quota.Busy)
	s.reserve(1, newReserve("some", 0))

	// No grant is revoked, and a renewal needs no capacity.
	if r := s.decide(&quota.Call{Op: quota.Extend, ID: most[2], TTL: time.Hour}); r.Denial != nil || len(r.Limits) != 1 {
		t.Errorf("a renewal got %+v", r)
	}
}

func TestCallDeniedByAnotherLimitRecordsNoDemand(t *testing.T) {
	t.Parallel()
	s := newSimulation(t, `
limits:
  slots: {unit: requests, window: in-flight, max: 4, share: {by: tenant}}
  daily: {per: user, unit: tokens, window: day, max: 100}`)
	s.settle(s.reserve(1, newReserve("spent", 100))...)
	held := s.reserve(4, newReserve("batch", 1))
	s.assertDenied(newReserve("spent", 1), quota.Exhausted)
	s.settle(held[0])
	s.reserve(1, newReserve("batch", 1))
}

func TestExtendRespectsShares(t *testing.T) {
	t.Parallel()
	s := newSimulation(t, `limits: {tokens: {unit: tokens, window: in-flight, max: 100, share: {by: tenant}}}`)
	held := s.reserve(2, newReserve("batch", 50))
	s.assertDenied(newReserve("chat", 40), quota.Busy)
	s.settle(held[0])
	grow := func(tokens int64) *quota.Denial {
		return s.decide(&quota.Call{Op: quota.Extend, ID: held[1], HasUsage: true, Usage: quota.Usage{Unsplit: tokens}}).Denial
	}
	if grow(70) == nil || grow(60) != nil {
		t.Error("a hold must grow into the 10 tokens that no other tenant demands, and no further")
	}
	s.settle(held[1])
	s.assertNothingReserved()
}

func (s *simulation) assertNothingReserved() {
	s.t.Helper()
	for key, row := range s.rows {
		if row.Reserved != 0 {
			s.t.Errorf("%+v still holds %d", key, row.Reserved)
		}
	}
}

func TestShareCanBeAddedAndRemovedUnderOpenCalls(t *testing.T) {
	t.Parallel()
	const plain = `limits: {slots: {unit: requests, window: in-flight, max: 4}}`
	s := newSimulation(t, plain)
	before := s.reserve(2, newReserve("a", 0))
	s.applyPolicy(buildSharedSlotsPolicy(4))
	during := s.reserve(2, newReserve("a", 0))
	s.assertDenied(newReserve("b", 0), quota.Busy)
	s.settle(before...)
	s.applyPolicy(plain)
	after := s.reserve(2, newReserve("a", 0))
	s.settle(during...)
	s.applyPolicy(`limits: {}`)
	s.settle(after...)
	s.assertNothingReserved()
}

func TestDemandsAreBoundedAndExpire(t *testing.T) {
	t.Parallel()
	s := newSimulation(t, buildSharedSlotsPolicy(2))
	held := s.reserve(2, newReserve("batch", 0))
	s.assertDenied(newReserve("batch", 0), quota.Busy)
	for i := range 1000 {
		s.assertDenied(newReserve(strconv.Itoa(i), 0), quota.Busy)
	}
	countDemands := func() int { return len(s.rows[counter.Key{Limit: 1}].State.Demands) }
	if countDemands() != 64 {
		t.Errorf("the row has %d demands", countDemands())
	}
	s.advanceClock(2 * time.Second)
	if s.settle(held[0]); countDemands() != 0 {
		t.Errorf("two seconds later the row has %d demands", countDemands())
	}
}

func TestShadowLimitIgnoresShare(t *testing.T) {
	t.Parallel()
	s := newSimulation(t, `limits: {slots: {unit: requests, window: in-flight, max: 1, shadow: true, share: {by: tenant}}}`)
	s.reserve(2, newReserve("a", 0))
	s.reserve(2, newReserve("b", 0))
	if len(s.rows) != 1 || len(s.lastDecision.Refusals) != 1 {
		t.Errorf("rows %+v, refusals %+v", s.rows, s.lastDecision.Refusals)
	}
}
