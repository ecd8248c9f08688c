package server_test

import (
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/netfault"
)

// These tests cover concurrent calls on one counter or reservation from several replicas.

// reserveConcurrently sends request callCount times at once, spread evenly over replicas, and
// returns the number of grants.
func reserveConcurrently(callCount int, request testRequest, replicas ...*scenario) int64 {
	var (
		granted atomic.Int64
		callers sync.WaitGroup
		start   = make(chan struct{})
	)
	for i := range callCount {
		s := replicas[i%len(replicas)]
		s.requireNoError(getError(s.client.Status(s.t.Context(), request.User, nil))) // Connect first, so that the calls overlap.
		callers.Go(func() {
			<-start
			_, err := s.client.Reserve(s.t.Context(), client.Request(request))
			if _, denied := errors.AsType[*client.DeniedError](err); err == nil {
				granted.Add(1)
			} else if !denied {
				s.t.Error(err)
			}
		})
	}
	close(start)
	callers.Wait()
	return granted.Load()
}

func TestConcurrentCallsOnTwoReplicasGetExactlyTheLimit(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		unit, maximum  string
		calls          int
		cost, expected int64
		expectedTotal  string
	}{
		{"requests", "2", 5, 0, 2, "2"},
		{"tokens", "300", 5, 120, 2, "240"},
		{"tokens", "100", 50, 30, 3, "90"},
	} {
		t.Run(c.maximum, func(t *testing.T) {
			s := newScenario(t, buildDailyPolicy(c.unit, c.maximum))
			other := s.addReplicaWithClient()
			// The calls of a single round might not overlap, so there are many rounds.
			for user := range strings.FieldsSeq("a b c d e f g h i j k l m n o p q r s t") {
				if got := reserveConcurrently(c.calls, newRequest(user).withTokens(c.cost), s, other); got != c.expected {
					t.Errorf("%d calls were granted, expected %d", got, c.expected)
				}
			}
			s.AssertRows("SELECT DISTINCT used + reserved FROM ration.usage", c.expectedTotal)
		})
	}
}

func TestConcurrentDuplicateClosesApplyOnce(t *testing.T) {
	s := newScenario(t, buildDailyPolicy("tokens", "1000"))
	other := s.addReplicaWithClient()
	s.reserve(alice.withTokens(500)) // With this hold, a double release is not hidden by the clamp at zero.
	settled, refunded := s.reserve(alice.withTokens(100)).ID, s.reserve(alice.withTokens(100)).ID
	var callers sync.WaitGroup
	for _, replica := range []*scenario{other, s, other} {
		callers.Go(func() {
			err := errors.Join(replica.client.Resume(settled).Settle(t.Context(), client.Usage{Tokens: 70}), replica.client.Resume(refunded).Refund(t.Context()))
			if err != nil {
				t.Error(err)
			}
		})
	}
	callers.Wait()
	s.AssertRows("SELECT used, reserved FROM ration.usage", "70|500")
	s.AssertRows("SELECT kind, count(*) FROM ration.events WHERE reservation_id IS NOT NULL GROUP BY 1 ORDER BY 1", "refund|1", "reserve|3", "settle|1")
}

// The replica reads the reservation, and the other replica settles it before the first
// one locks the counters.
func TestConcurrentDuplicateSettleWhileLockingAppliesOnce(t *testing.T) {
	s := newScenario(t, "limits: {hourly: {per: user, unit: tokens, window: rolling 1h, max: 1000}}")
	held, usage := s.reserve(alice.withTokens(10)), client.Usage{Tokens: 7}
	replica, proxy := s.addProxiedReplica()
	settled := make(chan error, 1)
	proxy.InterceptRequest("write_batch", netfault.Deliver, func() {
		// A conflict makes the next attempt lock.
		s.Exec("UPDATE ration.counters SET revision = revision + 1")
		proxy.InterceptRequest("lock_counters", netfault.Deliver, func() { settled <- held.Settle(t.Context(), usage) })
	})

	s.requireNoError(getError(s.NewQuotaClient(replica).Settle(t.Context(), &rationv1.SettleRequest{ReservationId: held.ID, Usage: &rationv1.Usage{Tokens: 7}})))
	if len(settled) == 0 {
		t.Fatal("the replica never locked the counter")
	}
	s.requireNoError(<-settled)
	s.assertUsed(alice, "hourly", 7)
	s.assertAuditPasses()
}
