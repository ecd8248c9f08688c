package server_test

import (
	"net/url"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/netfault"
	"github.com/ration/ration/internal/testing/rationtest"
)

// These tests cover standbys, and failovers that lose commits.

func TestNewPrimaryIsFoundWithoutARestart(t *testing.T) {
	t.Parallel()
	pair, gateway := startPair(t)
	s := &scenario{Service: rationtest.New(t, gateway.URL, dailyAndBudgetPolicy), t: t}
	s.URL += "&pool_max_conns=1" // Otherwise a new connection could find the new primary by chance.
	s = s.addReplicaWithClient()
	s.reserveAndSettle(1, alice.withTokens(60))

	// The old primary keeps running, and keeps its connections.
	s.requireNoError(pair.ExecOnPrimary(t.Context(), "ALTER SYSTEM SET default_transaction_read_only = on", "SELECT pg_reload_conf()"))
	s.WaitUntil("the replica is not ready", func() bool { return !s.Replicas[0].GetEngine().IsReady() })
	s.requireNoError(pair.PromoteStandby(t.Context()))
	s.WaitUntil("the replica is ready", s.Replicas[0].GetEngine().IsReady)
	s.reserveAndSettle(1, alice.withTokens(40))
	s.assertExhausted(alice.withTokens(1), "daily")
}

func TestNothingIsAcknowledgedThatTheStandbyLacks(t *testing.T) {
	t.Parallel()
	pair, gateway := startPair(t)
	s := newScenarioOnDatabase(t, gateway.URL+"&client_min_messages=error") // This setting would hide Postgres's warning.
	quota, admin := s.NewQuotaClient(0), s.NewAdminClient(0)
	calls := map[string]func() error{
		"Reserve": func() error { return getError(quota.Reserve(t.Context(), newTenTokenReserve("alice", "once"))) },
		"Pause": func() error {
			return getError(admin.Pause(t.Context(), &rationv1.PauseRequest{Selector: &rationv1.Selector{User: "bob"}}))
		},
	}
	pair.ReplicationProxy.DropTraffic()
	for name, call := range calls {
		// Cancelling the wait for the standby, as a timeout does, makes the first attempt visible to the
		// second.
		for attempt := range 2 {
			done := runInBackground(call)
			s.WaitUntil("the call has ended", func() bool {
				s.Exec("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'")
				return len(done) > 0
			})
			if err := <-done; status.Code(err) != codes.Unavailable {
				t.Errorf("attempt %d of %s without a standby returned %v, expected UNAVAILABLE", attempt+1, name, err)
			}
		}
	}
	const rowCountsQuery = "SELECT (SELECT count(*) FROM ration.ledger), (SELECT count(*) FROM ration.pauses)"
	s.AssertRows(rowCountsQuery, "1|1")

	pair.ReplicationProxy.RestoreTraffic()
	pair.ReplicationProxy.CloseConnections()
	for name, call := range calls {
		s.WaitUntil(name+" succeeds", func() bool { return call() == nil })
	}
	pair.ReplicationProxy.DropTraffic()
	s.requireNoError(pair.PromoteStandby(t.Context()))
	gateway.Proxies[0].SetTarget("")
	s.DB.Reset()
	s.AssertRows(rowCountsQuery, "1|1")
}

func TestReservationLostInAnOutageIsNotSettledFromTheCache(t *testing.T) {
	s := newScenario(t, dailyAndBudgetPolicy)
	replica, proxy := s.addProxiedReplica()
	s.reserve(alice.withTokens(10))
	lost, err := s.NewQuotaClient(replica).Reserve(t.Context(), newTenTokenReserve("alice", "lost"))
	s.requireNoError(err)

	proxy.SetTarget("")
	proxy.CloseConnections()
	s.WaitUntil("the replica is not ready", func() bool { return !s.Replicas[replica].GetEngine().IsReady() })
	s.Exec("DELETE FROM ration.history WHERE request_id = 'lost'; UPDATE ration.counters SET reserved = 10")
	u, err := url.Parse(s.URL)
	s.requireNoError(err)
	proxy.SetTarget(u.Host)
	s.WaitUntil("the replica is ready", s.Replicas[replica].GetEngine().IsReady)

	_, err = s.NewQuotaClient(replica).Settle(t.Context(), &rationv1.SettleRequest{ReservationId: lost.GetReservationId()})
	if status.Code(err) != codes.NotFound {
		t.Errorf("got %v, expected NOT_FOUND", err)
	}
	s.AssertRows("SELECT DISTINCT used, reserved FROM ration.usage", "0|10")
}

// loseReservation undoes the latest Reserve, as a failover to an asynchronous standby does.
func (s *scenario) loseReservation(id string, tokens int64) {
	s.Exec("DELETE FROM ration.history WHERE id = $1", id)
	s.Exec("UPDATE ration.counters SET reserved = reserved - $1", tokens)
}

// Behind a pooler, a replica sees no error when the primary changes.
func TestLostReservationIsNotFound(t *testing.T) {
	for _, name := range []string{"cached", "read before the failover"} {
		t.Run(name, func(t *testing.T) {
			s := newScenario(t, buildDailyPolicy("tokens", "1000"))
			s.enableSkippedReads()
			s.reserve(alice.withTokens(400))
			lost := s.reserve(alice.withTokens(400))
			replica := 0
			if name == "cached" {
				s.Exec("DELETE FROM ration.counters WHERE subject <> 'alice'")
				s.loseReservation(lost.ID, 400)
			} else {
				var proxy *netfault.Proxy
				replica, proxy = s.addProxiedReplica()
				s.Exec("DELETE FROM ration.counters WHERE subject <> 'alice'")
				proxy.InterceptRequest("write_batch", netfault.Deliver, func() { s.loseReservation(lost.ID, 400) })
			}

			_, err := s.NewQuotaClient(replica).Settle(t.Context(), &rationv1.SettleRequest{ReservationId: lost.ID, Usage: &rationv1.Usage{}})
			if status.Code(err) != codes.NotFound {
				t.Errorf("Settle returned %v, expected NOT_FOUND", err)
			}
			s.AssertRows("SELECT used, reserved FROM ration.usage", "0|400")
		})
	}
}
