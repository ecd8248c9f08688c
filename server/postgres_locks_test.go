package server_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/netfault"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
)

// These tests cover locks that another session or a frozen replica holds.

func TestOnlyTheUserWhoseRowIsLockedWaits(t *testing.T) {
	t.Parallel()
	for name, statement := range map[string]string{
		"FOR UPDATE": "SELECT FROM ration.counters WHERE subject = 'alice' FOR UPDATE",
		"UPDATE":     "UPDATE ration.counters SET used = used WHERE subject = 'alice'",
	} {
		t.Run(name, func(t *testing.T) {
			s := newScenario(t, dailyAndBudgetPolicy)
			s.reserve(alice.withTokens(10))
			s.reserve(newRequest("bob").withTokens(10))
			transaction, err := s.DB.Begin(t.Context())
			s.requireNoError(err)
			defer transaction.Rollback(context.Background()) //nolint:errcheck // In case the test fails first.
			s.requireNoError(getError(transaction.Exec(t.Context(), statement)))

			// Carol's call is in the same batch as Alice's.
			stream, err := s.NewQuotaClient(0).Multiplex(t.Context())
			s.requireNoError(err)
			aliceCall, carolCall := newReserveCall(newTenTokenReserve("alice", "")), newReserveCall(newTenTokenReserve("carol", ""))
			aliceCall.Id, carolCall.Id = 1, 2
			s.AdvanceClock(time.Hour)
			s.requireNoError(stream.Send(&rationv1.MultiplexRequest{Calls: []*rationv1.Call{aliceCall, carolCall}}))
			assertNextGranted := func(id uint64) {
				t.Helper()
				response, err := stream.Recv()
				if r := response.GetResults(); len(r) != 1 || r[0].GetId() != id || !r[0].GetReserve().GetGranted() {
					t.Fatalf("got %v, %v; expected only call %d granted", response, err, id)
				}
			}
			assertNextGranted(carolCall.GetId())
			s.reserveAndSettle(3, newRequest("bob").withTokens(10))
			s.WaitUntil("the other user's hold has expired", func() bool {
				return s.Query("SELECT user_id FROM ration.ledger WHERE state = 'expired'") == "bob"
			})

			s.requireNoError(transaction.Commit(t.Context()))
			assertNextGranted(aliceCall.GetId())
			s.AdvanceClock(time.Hour)
			s.WaitForExpiry()
			s.assertUsed(alice, "daily", 20)
		})
	}
}

func TestWaitingAdminCallsDoNotExhaustThePool(t *testing.T) {
	s := newScenario(t, dailyAndBudgetPolicy)
	transaction, err := s.DB.Begin(t.Context())
	s.requireNoError(err)
	defer transaction.Rollback(context.Background()) //nolint:errcheck // In case the test fails first.
	s.requireNoError(getError(transaction.Exec(t.Context(), "SELECT FROM ration.settings FOR UPDATE")))

	admin := s.NewAdminClient(0)
	var pauses []<-chan error
	for i := range 20 {
		request := &rationv1.PauseRequest{Selector: &rationv1.Selector{User: fmt.Sprint("user-", i)}}
		pauses = append(pauses, runInBackground(func() error { return getError(admin.Pause(t.Context(), request)) }))
	}
	s.WaitUntil("an operator waits", func() bool {
		return s.Query(`SELECT count(*) > 0 FROM pg_stat_activity WHERE datname = current_database()
			AND state = 'active' AND wait_event IS NOT NULL AND query LIKE 'UPDATE ration.settings%'`) == "t"
	})
	s.reserveAndSettle(50, alice.withTokens(1))
	s.requireNoError(transaction.Commit(t.Context()))
	for _, done := range pauses {
		s.requireNoError(<-done)
	}
}

// If a replica freezes while it sends a pipeline, Postgres receives a truncated pipeline, and none
// of its timeouts ends that session.
func TestFrozenReplicaSessionIsTerminated(t *testing.T) {
	t.Parallel()
	t.Run("in a batch", func(t *testing.T) {
		pgtest.SkipOnCitus(t, "the worker commits a batch's write by itself, so nothing is left locked")
		runWithAndWithoutPgBouncer(t, "", func(s *scenario) {
			frozen, proxy := s.addProxiedReplica()
			// This call reads the database's clock, so that the next write is not rejected before it takes
			// locks.
			s.requireNoError(getError(s.NewQuotaClient(frozen).GetStatus(s.t.Context(), &rationv1.GetStatusRequest{User: "alice"})))
			s.freezeDuringCall(proxy, func() error {
				return getError(s.NewQuotaClient(frozen).Reserve(s.t.Context(), newTenTokenReserve("alice", frozenMarker)))
			})
			s.reserveAndSettle(1, newRequest("bob").withTokens(10))
			s.AssertRows("SELECT user_id FROM ration.ledger", "bob")
		})
	})
	t.Run("in an operator's change", func(t *testing.T) {
		runWithAndWithoutPgBouncer(t, "", func(s *scenario) {
			pause := func(replica int, user string) error {
				ctx, cancel := context.WithTimeout(s.t.Context(), 30*time.Second)
				defer cancel()
				return getError(s.NewAdminClient(replica).Pause(ctx, &rationv1.PauseRequest{Selector: &rationv1.Selector{User: user}}))
			}
			frozen, proxy := s.addProxiedReplica()
			s.freezeDuringCall(proxy, func() error { return pause(frozen, frozenMarker) })
			s.requireNoError(pause(0, "bob"))
			s.AssertRows("SELECT user_id FROM ration.pauses", "bob")
		})
	})
}

// frozenMarker identifies the request at which a replica freezes.
const frozenMarker = "frozen-call"

// freezeDuringCall runs call, and drops the replica's traffic in the middle of the pipeline that
// contains frozenMarker.
func (s *scenario) freezeDuringCall(proxy *netfault.Proxy, call func() error) {
	intercepted := proxy.InterceptRequest(frozenMarker, netfault.Truncate, proxy.DropTraffic)
	runInBackground(call)
	<-intercepted
	s.WaitUntil("its transaction has written", func() bool {
		return s.Query(`SELECT EXISTS (SELECT FROM pg_stat_activity JOIN pg_locks USING (pid) WHERE datname = current_database()
			AND state = 'active' AND wait_event = 'ClientRead' AND mode = 'RowExclusiveLock')`) == "t"
	})
}

func TestFrozenReplicaSessionIsTerminatedUnderSetRole(t *testing.T) {
	t.Parallel()
	s := &scenario{Service: rationtest.New(t, pgtest.NewDatabaseWithSetRole(t), dailyAndBudgetPolicy), t: t}
	config, err := pgx.ParseConfig(s.URL)
	s.requireNoError(err)
	config.RuntimeParams["application_name"] = "ration"
	frozen, err := pgx.ConnectConfig(t.Context(), config)
	s.requireNoError(err)
	defer frozen.Close(t.Context())
	s.requireNoError(getError(frozen.Exec(t.Context(), "BEGIN; LOCK ration.counters IN ROW EXCLUSIVE MODE")))

	s.WaitUntil("the lock is reported", func() bool {
		held, err := s.Store.HasLockedCounters(t.Context())
		s.requireNoError(err)
		return held
	})
	s.WaitUntil("the session is terminated", func() bool {
		count, err := s.Store.TerminateStalledSessions(t.Context())
		s.requireNoError(err)
		return count == 1
	})
	s.requireNoError(s.Store.CommitBarrier(t.Context())) // The connection has its role again.
}
