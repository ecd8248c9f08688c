package server_test

import (
	"context"
	"strings"
	"testing"
	"time"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/store"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/server"
)

// These tests cover PgBouncer, and the settings and schemas of Postgres.

// runEveryTransactionKind makes a replica run each kind of transaction, and checks the results.
func (s *scenario) runEveryTransactionKind() {
	s.t.Helper()
	if granted := reserveConcurrently(50, alice.withTokens(30), s, s.addReplicaWithClient()); granted != 3 {
		s.t.Errorf("%d calls of 30 were granted under a limit of 100", granted)
	}
	s.reserveAndSettle(2, newRequest("bob").withTokens(10))
	s.AdvanceClock(time.Hour)
	s.WaitForExpiry()
	s.assertUsed(alice, "budget", 110)

	ctx, admin, bob := s.t.Context(), s.NewAdminClient(0), &rationv1.Counter{Limit: "daily", User: "bob"}
	s.requireNoError(getError(admin.ApplyPolicy(ctx, &rationv1.ApplyPolicyRequest{Yaml: dailyAndBudgetPolicy + "\non_expiry: release"})))
	s.requireNoError(getError(admin.Override(ctx, &rationv1.OverrideRequest{Counter: bob, Change: &rationv1.OverrideRequest_Max{Max: 20}})))
	s.assertExhausted(newRequest("bob").withTokens(5), "daily")
	s.requireNoError(getError(admin.Grant(ctx, &rationv1.GrantRequest{Counter: bob, Amount: 5})))
	s.reserveAndSettle(1, newRequest("bob").withTokens(5))
	s.requireNoError(getError(admin.Pause(ctx, &rationv1.PauseRequest{})))
	s.assertDenied(newRequest("carol").withTokens(1), "", rationv1.Reason_REASON_PAUSED)
	s.requireNoError(getError(admin.Resume(ctx, &rationv1.ResumeRequest{})))
	s.requireNoError(getError(admin.Explain(ctx, &rationv1.ExplainRequest{User: "bob"})))
	s.requireNoError(getError(admin.GetOverview(ctx, &rationv1.GetOverviewRequest{})))
	s.requireNoError(s.Replicas[0].GetEngine().DeleteEndedCounters(ctx))
	s.WaitUntil("the rollup includes the charges", func() bool {
		top, err := admin.Top(ctx, &rationv1.TopRequest{})
		s.requireNoError(err)
		return top.GetTotal().GetTokens() == 115
	})
	if n := s.assertAuditPasses(); n != 3 {
		s.t.Errorf("the audit checked %d counters, expected 3", n)
	}
}

func TestEveryTransactionWorksWithAndWithoutPgBouncer(t *testing.T) {
	runWithAndWithoutPgBouncer(t, "", (*scenario).runEveryTransactionKind)
}

func TestEveryTransactionWorksWithSerializableAsTheDefault(t *testing.T) {
	runWithAndWithoutPgBouncer(t, "default_transaction_isolation = serializable", (*scenario).runEveryTransactionKind)
}

// Some poolers lose the responses to pipelined requests that overlap.
func TestBatchesShareNoConnectionBehindAPooler(t *testing.T) {
	t.Parallel()
	st, err := store.Open(t.Context(), startPgBouncer(t, pgtest.NewDatabase(t)), "")
	if err != nil {
		t.Fatal(err)
	}
	defer st.Close()
	first, err := st.Begin(t.Context(), store.Unlocked)
	if err != nil {
		t.Fatal(err)
	}
	defer first.Close(t.Context())

	cancelledCtx, cancel := context.WithCancel(t.Context())
	cancel() // With a cancelled context, Begin can share a connection but cannot acquire one.
	if second, err := st.Begin(cancelledCtx, store.Unlocked); err == nil {
		second.Close(t.Context())
		t.Error("the second batch shares the connection of the first")
	}
}

func TestCommitsAreSynchronousWhateverTheDefault(t *testing.T) {
	pgtest.SkipOnCitus(t, "a distributed table cannot have a trigger; the store's tests check this with a constraint")
	runWithAndWithoutPgBouncer(t, "synchronous_commit = off", func(s *scenario) {
		// A deferred trigger sees the same setting as the commit.
		s.Exec(`CREATE TABLE ration.commits (setting text);
			CREATE FUNCTION ration.note() RETURNS trigger LANGUAGE plpgsql AS
				$$ BEGIN INSERT INTO ration.commits VALUES (current_setting('synchronous_commit')); RETURN NULL; END $$;
			CREATE CONSTRAINT TRIGGER note AFTER INSERT ON ration.history INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION ration.note();
			CREATE CONSTRAINT TRIGGER note AFTER INSERT ON ration.actions INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION ration.note()`)
		s.reserveAndSettle(1, alice.withTokens(10))
		s.requireNoError(getError(s.NewAdminClient(0).Pause(s.t.Context(), &rationv1.PauseRequest{})))
		s.AssertRows("SELECT current_setting('synchronous_commit'), setting, count(*) FROM ration.commits GROUP BY 2", "off|on|3")
	})
}

func TestSchemasAreIndependent(t *testing.T) {
	s := newScenario(t, dailyAndBudgetPolicy)
	migrateConcurrently(t, s.URL, "tenant_b")
	b := s.AddReplica(func(c *server.Config) { c.Schema = "tenant_b" })
	s.requireNoError(getError(s.NewAdminClient(b).ApplyPolicy(t.Context(), &rationv1.ApplyPolicyRequest{Yaml: buildDailyPolicy("tokens", "10")})))
	s.reserveAndSettle(1, alice.withTokens(100))
	s.StopReplica(0)
	s.Exec("ALTER SCHEMA ration RENAME TO elsewhere") // Any reference to the default schema now fails.
	for _, expected := range []bool{true, false} {
		if r, err := s.NewQuotaClient(b).Reserve(t.Context(), newTenTokenReserve("alice", "")); err != nil || r.GetGranted() != expected {
			t.Errorf("got %v, %v; expected granted: %v", r, err, expected)
		}
	}
	s.requireNoError(getError(s.Replicas[b].GetStore().TerminateStalledSessions(t.Context())))
	s.requireNoError(getError(s.Replicas[b].GetStore().HasLockedCounters(t.Context())))
	s.requireNoError(s.Replicas[b].GetStore().CommitBarrier(t.Context()))
	s.AssertRows("SELECT subject, used, reserved FROM tenant_b.usage", "alice|0|10")
}

func TestDatabaseThatIsNotUTF8IsRejected(t *testing.T) {
	t.Parallel()
	serverURL := startPostgres(t)
	for _, encoding := range []string{"LATIN1", "SQL_ASCII"} {
		name := strings.ToLower(encoding)
		execSQL(t, serverURL.String(), "CREATE DATABASE "+name+" TEMPLATE template0 ENCODING "+encoding)
		databaseURL := *serverURL
		databaseURL.Path = name
		_, err := store.Open(t.Context(), databaseURL.String(), "")
		if err == nil || !strings.Contains(err.Error(), "encoding is "+encoding) {
			t.Errorf("got %v, expected an error that names %s", err, encoding)
		}
	}
}
