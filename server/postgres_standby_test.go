package server_test

import (
	"errors"
	"log/slog"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/engine"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
	"github.com/ration/ration/internal/testing/netfault"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
	"github.com/ration/ration/internal/testing/testcluster"
	"github.com/ration/ration/server"
)

// These tests cover the wait for a synchronous standby.

// standbyScenario is a scenario on a primary and its synchronous standby.
type standbyScenario struct {
	*scenario
	pair    *testcluster.Pair
	gateway *testcluster.Gateway
}

func newStandbyScenario(t *testing.T) *standbyScenario {
	t.Helper()
	t.Parallel()
	pair, gateway := startPair(t)
	const policyYAML = "limits: {budget: {unit: tokens, window: month, max: 100, alert_at: [10%]}}"
	return &standbyScenario{&scenario{Service: rationtest.New(t, gateway.URL, policyYAML), t: t}, pair, gateway}
}

func (s *standbyScenario) reconnectStandby() {
	s.pair.ReplicationProxy.RestoreTraffic()
	s.pair.ReplicationProxy.CloseConnections()
}

// setStandbyNames returns once every session has the new synchronous_standby_names.
func (s *standbyScenario) setStandbyNames(names string) {
	s.t.Helper()
	s.requireNoError(s.pair.ExecOnPrimary(s.t.Context(),
		"ALTER SYSTEM SET synchronous_standby_names = '"+names+"'", "SELECT pg_reload_conf()"))
	s.waitForCondition("current_setting('synchronous_standby_names') = '"+names+"'", "the setting is reloaded")
	s.requireNoError(s.pair.ExecOnPrimary(s.t.Context(), "CHECKPOINT")) // The checkpointer publishes it to the commits.
}

func (s *standbyScenario) waitForCondition(condition, description string) {
	s.t.Helper()
	s.WaitUntil(description, func() (isTrue bool) {
		s.requireNoError(s.DB.QueryRow(s.t.Context(), "SELECT "+condition).Scan(&isTrue))
		return isTrue
	})
}

// runWithCancelledWaits cancels each wait for the standby until call returns, and returns its error.
func (s *standbyScenario) runWithCancelledWaits(call func() error) error {
	s.t.Helper()
	done := runInBackground(call)
	s.WaitUntil("the call has ended", func() bool {
		s.Exec("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'")
		return len(done) > 0
	})
	return <-done
}

// replaceInFunction edits the source of a SQL function.
func (s *standbyScenario) replaceInFunction(function, old, replacement string) {
	s.t.Helper()
	var source string
	s.requireNoError(s.DB.QueryRow(s.t.Context(), "SELECT pg_get_functiondef($1::regproc)", "ration."+store.FunctionName(function)).Scan(&source))
	s.Exec(strings.Replace(source, old, replacement, 1))
}

func (s *standbyScenario) startReserve(replica int, requestID string) <-chan error {
	caller := s.NewQuotaClient(replica)
	return runInBackground(func() error { return getError(caller.Reserve(s.t.Context(), newTenTokenReserve("alice", requestID))) })
}

func TestAnswersWaitForTheStandbyAndHoldNoRows(t *testing.T) {
	s := newStandbyScenario(t)
	s.setStandbyNames("")
	s.scenario = s.addReplicaWithClient()
	other := s.AddReplica()
	reservation := s.reserve(alice.withTokens(1))
	s.setStandbyNames("*") // The replicas are running.
	s.pair.ReplicationProxy.DropTraffic()

	// Both replicas write the budget's row, although neither commit is confirmed.
	first, second := s.startReserve(0, "first"), s.startReserve(other, "second")
	s.waitForCondition("reserved = 21 FROM ration.usage", "both calls are committed locally")
	s.assertDenied(alice.withTokens(80), "budget", rationv1.Reason_REASON_HELD)
	if reserved := s.getLimitStatus(alice, "budget").GetReserved(); reserved != 21 {
		t.Errorf("GetStatus reports %d reserved, expected 21", reserved)
	}
	for _, done := range []<-chan error{first, second} {
		if err := s.runWithCancelledWaits(func() error { return <-done }); status.Code(err) != codes.Unavailable {
			t.Errorf("a Reserve without a standby returned %v, expected UNAVAILABLE", err)
		}
	}

	// The replica now knows that the standby is away. It still refuses, and it stores no more.
	if err := <-s.startReserve(0, "third"); status.Code(err) != codes.Unavailable {
		t.Errorf("a Reserve during the outage returned %v, expected UNAVAILABLE", err)
	}
	s.assertDenied(alice.withTokens(80), "budget", rationv1.Reason_REASON_HELD)
	s.AssertRows("SELECT reserved FROM ration.usage", "21")

	s.reconnectStandby()
	s.WaitUntil("the duplicate succeeds", func() bool { return <-s.startReserve(0, "first") == nil })
	s.WaitUntil("the Refund succeeds", func() bool { return reservation.Refund(t.Context()) == nil })
	s.AssertRows("SELECT reserved FROM ration.usage", "20")

	// Without the setting, the standby is not awaited.
	s.pair.ReplicationProxy.DropTraffic()
	s.setStandbyNames("")
	s.WaitUntil("a Reserve succeeds", func() bool { return <-s.startReserve(0, "fourth") == nil })
}

func TestReadsThatConfirmAWriteWaitForTheStandby(t *testing.T) {
	s := newStandbyScenario(t)
	s.scenario = s.addReplicaWithClient()
	reservation := s.reserve(alice.withTokens(1))
	caller := s.NewQuotaClient(0)
	// The lease is taken while the standby is there, as by an export that is under way.
	lease, err := s.Store.AcquireLease(t.Context())
	s.requireNoError(err)
	s.pair.ReplicationProxy.DropTraffic()
	// The replica's own notifier takes only alerts to log, and this one is not.
	s.Exec(`BEGIN; SET LOCAL synchronous_commit = local;
		INSERT INTO ration.alerts (at, limit_id, subject, window_start, threshold, used, max, logged)
		SELECT now(), id, '', 'epoch', 10, 10, 100, true FROM ration.limits; COMMIT`)

	for name, read := range map[string]func() error{
		"GetReservation": func() error {
			return getError(caller.GetReservation(t.Context(), &rationv1.GetReservationRequest{ReservationId: reservation.ID}))
		},
		"ListReservations": func() error {
			_, _, err := s.Store.ListReservations(t.Context(), store.ReservationQuery{User: "alice", Count: 1})
			return err
		},
		"the end of a scan": func() error { return lease.Renew(t.Context()) },
		"ClaimAlerts":       func() error { return getError(s.Store.ClaimAlerts(t.Context(), 1, time.Minute)) },
	} {
		if err := s.runWithCancelledWaits(read); status.Code(err) != codes.Unavailable && !store.IsOutage(err) {
			t.Errorf("%s without a standby returned %v, expected an outage", name, err)
		}
	}
	s.AssertRows("SELECT attempts FROM ration.alerts", "0")
	s.reconnectStandby()

	// The control: if the barrier does not wait, a failover loses an acknowledged call.
	s.WaitUntil("the replica is ready", s.Replicas[0].GetEngine().IsReady)
	s.replaceInFunction("commit_barrier", "ration."+store.FunctionName("commit_durably"), "ration."+store.FunctionName("commit_locally"))
	s.pair.ReplicationProxy.DropTraffic()
	s.WaitUntil("a Reserve succeeds", func() bool { return <-s.startReserve(0, "lost") == nil })
	s.pair.ReplicationProxy.CloseConnections()
	s.requireNoError(s.pair.PromoteStandby(t.Context()))
	s.gateway.Proxies[0].SetTarget("")
	s.DB.Reset()
	s.AssertRows("SELECT count(*) FROM ration.ledger WHERE request_id = 'lost'", "0")
}

func TestUnconfirmedCallsAreBounded(t *testing.T) {
	s := newStandbyScenario(t)
	s.ApplyPolicy("limits: {budget: {unit: tokens, window: month, max: unlimited}}")
	replica := s.Replicas[s.AddReplica()].GetEngine()
	s.pair.ReplicationProxy.DropTraffic()
	var grantCount atomic.Int64
	countGrant := func(j *engine.Job) {
		if j.Result.Err == nil {
			grantCount.Add(1)
		}
	}
	s.WaitUntil("a barrier has timed out", func() bool {
		for replica.CountQueued() < 4096 && replica.IsReady() {
			call := &quota.Call{Op: quota.Reserve, User: "alice", HasUsage: true, Usage: quota.Usage{Unsplit: 1}}
			s.requireNoError(call.Prepare())
			replica.Submit(&engine.Job{Call: call, Done: countGrant})
		}
		return !replica.IsReady()
	})
	s.StopReplica(0)
	// The bound is 16,384 calls, and a batch of 1,024 for each of the two workers.
	s.AssertRows("SELECT count(*) BETWEEN 1 AND 18432 FROM ration.history", "t")
	if count := grantCount.Load(); count > 0 {
		t.Errorf("%d calls were granted without a standby", count)
	}
}

// buildURL returns the URL of the scenario's database on the server at addr.
func (s *standbyScenario) buildURL(addr string) string {
	config, err := pgconn.ParseConfig(s.gateway.URL)
	s.requireNoError(err)
	u := url.URL{Scheme: "postgres", User: url.UserPassword(config.User, config.Password), Host: addr, Path: config.Database}
	return u.String() + "?sslmode=disable"
}

func (s *standbyScenario) startProxy(target string) *netfault.Proxy {
	proxy, err := netfault.Listen(s.t.Context(), target)
	s.requireNoError(err)
	s.t.Cleanup(proxy.Close)
	return proxy
}

func TestReplicaOfAStandbyIsReadyAfterThePromotion(t *testing.T) {
	s := newStandbyScenario(t)
	s.Exec("BEGIN; SET LOCAL synchronous_commit = remote_apply; UPDATE ration.settings SET served = false; COMMIT")
	s.URL = s.buildURL(s.gateway.Proxies[1].Addr())
	s.requireNoError(openStore(t, s.URL).ClaimForServe(t.Context()))
	s.scenario = s.addReplicaWithClient()
	if err := s.Replicas[0].GetEngine().CheckReady(); err == nil || err.Error() != "Postgres is a standby" {
		t.Errorf("CheckReady returned %v, expected that Postgres is a standby", err)
	}
	if err := <-s.startReserve(0, "early"); status.Code(err) != codes.Unavailable {
		t.Errorf("a Reserve on the standby returned %v, expected UNAVAILABLE", err)
	}
	s.requireNoError(s.pair.PromoteStandby(t.Context()))
	s.WaitUntil("the replica is ready", s.Replicas[0].GetEngine().IsReady)
	s.requireNoError(<-s.startReserve(0, "late"))
}

// PgBouncer moves to the new primary just before a barrier, and its clients stay connected.
func TestBarrierOnAnotherServerConfirmsNothing(t *testing.T) {
	program := pgtest.RequireProgram(t, "pgbouncer")
	s := newStandbyScenario(t)
	oldPrimary, newPrimary := s.gateway.Proxies[0].Addr(), s.gateway.Proxies[1].Addr()
	toPostgres := s.startProxy(oldPrimary)
	pooler, err := testcluster.StartPgBouncer(t.Context(), program, t.TempDir(), s.buildURL(toPostgres.Addr()))
	s.requireNoError(err)
	t.Cleanup(pooler.Kill)
	toPooler := s.startProxy(pooler.Addr)
	s.URL = s.buildURL(toPooler.Addr())
	pooled := openStore(t, s.URL)
	addPause := func() error {
		return getError(pooled.AddPause(t.Context(), quota.Pause{User: "bob"}, store.Action{Actor: "operator"}))
	}
	s.requireNoError(addPause())
	s.pair.ReplicationProxy.DropTraffic()
	s.requireNoError(s.pair.PromoteStandby(t.Context()))

	movePooler := func(addr string) {
		toPostgres.SetTarget(addr)
		if err := pooler.RunCommand(t.Context(), "RECONNECT"); err != nil {
			t.Error(err)
		}
	}
	runWithFailover := func(call func() error) error {
		movePooler(oldPrimary)
		toPooler.InterceptRequest("commit_barrier", netfault.Deliver, func() { movePooler(newPrimary) })
		return call()
	}
	if err := runWithFailover(addPause); !errors.Is(err, store.ErrServerChanged) {
		t.Errorf("a duplicate pause returned %v, expected ErrServerChanged", err)
	}
	s.AddReplica()
	if err := runWithFailover(func() error { return <-s.startReserve(0, "lost") }); status.Code(err) != codes.Unavailable {
		t.Errorf("a Reserve that the new primary lacks returned %v, expected UNAVAILABLE", err)
	}
	s.WaitUntil("the duplicate succeeds", func() bool { return <-s.startReserve(0, "lost") == nil })
}

func TestDistantPostgresIsMeasuredAndLogged(t *testing.T) {
	const delay = 11 * time.Millisecond
	s := newScenario(t, dailyAndBudgetPolicy)
	u, err := url.Parse(s.URL)
	s.requireNoError(err)
	proxy, err := testcluster.StartDelayProxy(t.Context(), u.Host, delay)
	s.requireNoError(err)
	defer proxy.Close()
	u.Host, u.RawQuery = proxy.Addr().String(), "sslmode=disable"
	logFile, err := os.Create(filepath.Join(t.TempDir(), "log"))
	s.requireNoError(err)
	defer logFile.Close()
	distant := s.AddReplica(func(c *server.Config) { c.DatabaseURL, c.Log = u.String(), slog.New(slog.NewTextHandler(logFile, nil)) })
	s.WaitUntil("the log has a warning", func() bool {
		log, err := os.ReadFile(logFile.Name())
		s.requireNoError(err)
		return strings.Contains(string(log), "Postgres is far from this replica")
	})
	s.StopReplica(distant)
	if roundTrip := s.Replicas[distant].GetEngine().GetRoundTrip(); roundTrip < delay {
		t.Errorf("the round trip is %v, expected at least %v", roundTrip, delay)
	}
}
