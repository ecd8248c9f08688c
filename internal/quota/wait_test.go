package quota_test

import (
	"testing"
	"time"

	"github.com/ration/ration/internal/quota"
)

func newWaitingReserve(tenant string, tokens int64) *quota.Call {
	call := newReserve(tenant, tokens)
	call.Wait = time.Minute
	return &call
}

func TestOnlyTemporaryDenialsWait(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		limit   string
		settled bool
		tokens  int64
		reason  quota.Reason
		waits   bool
	}{
		"a slot":                {"window: in-flight", false, 10, quota.Busy, true},
		"held tokens":           {"window: day", false, 10, quota.Held, true},
		"a refill":              {"window: refill 1m", true, 10, quota.RateLimited, true},
		"a shared window":       {"window: rolling 30s, share: {by: tenant}", true, 10, quota.Exhausted, true},
		"a shared, long window": {"window: rolling 1h, share: {by: tenant}", true, 10, quota.Exhausted, false},
		"an exhausted window":   {"window: rolling 30s", true, 10, quota.Exhausted, false},
		"above the maximum":     {"window: in-flight", false, 11, quota.NeverFits, false},
	} {
		s := newSimulation(t, `limits: {tokens: {unit: tokens, max: 10, `+c.limit+`}}`)
		if held := s.reserve(1, newReserve("a", 10)); c.settled {
			s.settle(held...)
		}
		r := s.decide(newWaitingReserve("a", c.tokens))
		if logged := len(s.lastDecision.Refusals) > 0; r.Denial.Reason != c.reason || r.IsWaiting() != c.waits || logged == c.waits {
			t.Errorf("%s: reason %s, waits %t, logged %t", name, r.Denial.Reason, r.IsWaiting(), logged)
		}
	}
}

func TestSmallCallDoesNotOvertakeItsTenantsLargeCall(t *testing.T) {
	t.Parallel()
	s := newSimulation(t, `limits: {tokens: {unit: tokens, window: day, max: 10}}`)
	parent := s.reserve(1, newReserve("a", 5))[0]
	child := newWaitingReserve("a", 1)
	child.Parent = parent
	results := s.decideBatch(newWaitingReserve("a", 8), newWaitingReserve("a", 1), newWaitingReserve("b", 1), child)
	for i, expected := range []bool{true, true, false, false} {
		if results[i].IsWaiting() != expected {
			t.Errorf("call %d: IsWaiting() = %t, expected %t", i, !expected, expected)
		}
	}
}
