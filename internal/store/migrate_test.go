package store_test

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	healthv1 "google.golang.org/grpc/health/grpc_health_v1"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/store"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
)

func applyNothing(pgx.Tx) error { return nil }

// signalOnProgress returns an option for Migrate, and a channel that is closed when a step
// that contains text is reported with at least minElapsed.
func signalOnProgress(text string, minElapsed time.Duration) (store.MigrateOption, <-chan struct{}) {
	reported := make(chan struct{})
	signal := sync.OnceFunc(func() { close(reported) })
	return store.WithProgress(time.Millisecond, func(step string, elapsed time.Duration) {
		if strings.Contains(step, text) && elapsed >= minElapsed {
			signal()
		}
	}), reported
}

func assertSchemaNewer(t *testing.T, operation string, err error) {
	t.Helper()
	if !errors.Is(store.WrapSchemaNewer(err), store.ErrSchemaNewer) {
		t.Errorf("%s returned %v, expected ErrSchemaNewer", operation, err)
	}
}

func TestEveryTableCanBePublished(t *testing.T) {
	t.Parallel()
	pgtest.SkipOnCitus(t, "the publication would have to be on the worker")
	s := rationtest.New(t, pgtest.NewDatabase(t), formatPolicy("day"))
	// FOR ALL TABLES has the same effect, and needs a superuser.
	const fromTables = " FROM pg_tables WHERE schemaname = 'ration'"
	s.Exec("CREATE PUBLICATION cdc FOR TABLE " + s.Query("SELECT string_agg('ration.' || tablename, ', ')"+fromTables))

	requireNoError(t, decideBatch(t, s.Store, store.Unlocked, newReserve("ann", "a", 1))())
	s.AdvanceClock(time.Hour)
	s.AddReplica()
	s.WaitForExpiry()
	waitForRollup(t, s)
	s.AssertRows("SELECT tokens FROM ration.total_spend_by_hour", "1")
	for table := range strings.FieldsSeq(s.Query("SELECT tablename" + fromTables)) {
		s.Exec("DELETE FROM ration." + table + " WHERE false")
	}
}

func TestMigrateWorksUnderAnyRoleSettings(t *testing.T) {
	t.Parallel()
	for _, setting := range []string{
		"idle_in_transaction_session_timeout = '50ms'", "quote_all_identifiers = on",
		"default_transaction_isolation = serializable", "search_path = ration",
	} {
		t.Run(setting, func(t *testing.T) {
			t.Parallel()
			ctx, url := t.Context(), pgtest.NewDatabase(t)
			conn, err := pgx.Connect(ctx, url)
			requireNoError(t, err)
			defer conn.Close(ctx)
			_, err = conn.Exec(ctx, "ALTER ROLE CURRENT_USER SET "+setting)
			requireNoError(t, err)

			st := openSchema(t, url, "")
			_, err = st.Migrate(ctx)
			requireNoError(t, err)
			requireNoError(t, st.CheckSchema(ctx))

			// This migration stays idle for twice the timeout, until its progress is reported.
			option, reported := signalOnProgress("(added)", 100*time.Millisecond)
			requireNoError(t, st.MigrateAsLaterRelease(ctx, func(pgx.Tx) error { <-reported; return nil }, option))
		})
	}
}

func TestMigrateRefusesKeywordAsSchema(t *testing.T) {
	t.Parallel()
	if _, err := openSchema(t, pgtest.NewDatabase(t), "user").Migrate(t.Context()); !strings.Contains(fmt.Sprint(err), "is a keyword") {
		t.Errorf("Migrate returned %v, expected an error about the keyword", err)
	}
}

func TestInterruptedMigrateChangesNothing(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	s := rationtest.New(t, pgtest.NewDatabase(t), formatPolicy("day"))
	const createTable = "CREATE TABLE ration.added (id integer PRIMARY KEY)"
	err := s.Store.MigrateAsLaterRelease(ctx, func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, createTable)
		return errors.Join(err, tx.Conn().PgConn().Conn().Close()) // as when the process is killed
	})
	if err == nil {
		t.Fatal("Migrate succeeded without a connection")
	}
	requireNoError(t, s.Store.CheckSchema(ctx))
	requireNoError(t, decideBatch(t, s.Store, store.Unlocked, newReserve("ann", "a", 1))())

	requireNoError(t, s.Store.MigrateAsLaterRelease(ctx, func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, createTable)
		return err
	}))
	s.AssertRows("SELECT count(*) FROM ration.added", "0")
}

func TestCallsContinueWhileMigrateWaitsForLongReader(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	s := rationtest.New(t, pgtest.NewDatabase(t), formatPolicy("day"))
	reader, err := s.DB.Begin(ctx)
	requireNoError(t, err)
	defer func() { _ = reader.Rollback(ctx) }()
	var readerPID string
	// As one query, both would run on a Citus worker, and the process id would be the worker's.
	requireNoError(t, reader.QueryRow(ctx, "SELECT pg_backend_pid()::text").Scan(&readerPID))
	requireNoError(t, reader.QueryRow(ctx, "SELECT count(*) FROM ration.ledger").Scan(nil))

	option, waiting := signalOnProgress("to end: "+readerPID, 0)
	migrated := make(chan error, 1)
	go func() { migrated <- s.Store.MigrateAsLaterRelease(ctx, applyNothing, option) }()
	select {
	case <-waiting:
	case err := <-migrated:
		t.Fatalf("Migrate returned %v, expected it to wait for the reader", err)
	}
	requireNoError(t, decideBatch(t, s.Store, store.Unlocked, newReserve("ann", "a", 1))())
	requireNoError(t, reader.Rollback(ctx))
	requireNoError(t, <-migrated)
}

func TestLaterSchemaRefusesWrites(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	s := rationtest.New(t, pgtest.NewDatabase(t), formatPolicy("day"))
	requireNoError(t, decideBatch(t, s.Store, store.Unlocked, newReserve("ann", "a", 1))()) // prepares the statements
	writeBatch := decideBatch(t, s.Store, store.Unlocked, newReserve("ann", "b", 1))
	lease, err := s.Store.AcquireLease(ctx)
	requireNoError(t, err)
	requireNoError(t, openSchema(t, s.URL, "").MigrateAsLaterRelease(ctx, applyNothing))

	assertSchemaNewer(t, "Write", writeBatch())
	assertSchemaNewer(t, "CommitBarrier", s.Store.CommitBarrier(ctx))
	assertSchemaNewer(t, "CheckSchema", s.Store.CheckSchema(ctx))
	_, err = s.Store.Migrate(ctx)
	assertSchemaNewer(t, "Migrate", err)
	_, _, err = s.Store.TakeExpired(ctx)
	assertSchemaNewer(t, "TakeExpired", err)
	_, err = s.Store.RunRollup(ctx, time.Now())
	assertSchemaNewer(t, "RunRollup", err)
	nextPolicy, err := policy.Parse("policy.yaml", []byte("limits: {}"))
	requireNoError(t, err)
	_, err = s.Store.ApplyPolicy(ctx, nextPolicy, "operator", false)
	assertSchemaNewer(t, "ApplyPolicy", err)
	assertSchemaNewer(t, "BeginPrune", s.Store.BeginPrune(ctx, 1, "operator"))
	assertSchemaNewer(t, "Renew", lease.Renew(ctx))
	_, _, err = s.Store.DeleteEndedCounters(ctx, counter.Key{Limit: 1}, 0)
	assertSchemaNewer(t, "DeleteEndedCounters", err)
	_, err = s.Store.DeleteOldRefusals(ctx)
	assertSchemaNewer(t, "DeleteOldRefusals", err)
	assertSchemaNewer(t, "AddRefusals", s.Store.AddRefusals(ctx, []store.RefusalRow{{LastAt: rationtest.StartTime, Count: 1}}))
	s.AssertRows("SELECT request_id FROM ration.ledger", "a")
}

func TestReplicaIsNotReadyOnLaterSchema(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	s := rationtest.Start(t, formatPolicy("day"))
	requireNoError(t, s.Store.MigrateAsLaterRelease(ctx, applyNothing))

	_, err := s.NewQuotaClient(0).Reserve(ctx, &rationv1.ReserveRequest{User: "ann", Estimate: &rationv1.Usage{Tokens: 1}})
	if !strings.Contains(fmt.Sprint(err), store.ErrSchemaNewer.Error()) {
		t.Errorf("Reserve returned %v, expected the message of ErrSchemaNewer", err)
	}
	health := healthv1.NewHealthClient(s.Dial(0, ""))
	s.WaitUntil("the replica is not ready", func() bool {
		response, err := health.Check(ctx, &healthv1.HealthCheckRequest{})
		requireNoError(t, err)
		return response.GetStatus() == healthv1.HealthCheckResponse_NOT_SERVING
	})
	s.AssertRows("SELECT count(*) FROM ration.ledger", "0")
}

// Postgres does not replace the body of a function that is already running.
func TestFunctionBlockedByMigrationIsRefused(t *testing.T) {
	t.Parallel()
	pgtest.SkipOnCitus(t, "the function waits on a worker")
	ctx := t.Context()
	s := rationtest.New(t, pgtest.NewDatabase(t), formatPolicy("day"))
	s.Exec(s.Store.ResolveNames("ALTER FUNCTION ration.take_expired SET lock_timeout = 0"))
	_, _, err := s.Store.TakeExpired(ctx) // caches the function's plans
	requireNoError(t, err)

	result := make(chan error, 1)
	requireNoError(t, openSchema(t, s.URL, "").MigrateAsLaterRelease(ctx, func(pgx.Tx) error {
		go func() {
			_, _, err := s.Store.TakeExpired(ctx)
			result <- err
		}()
		const countBlocked = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'relation'"
		s.WaitUntil("take_expired is blocked", func() bool { return s.Query(countBlocked) == "1" })
		return nil
	}))
	assertSchemaNewer(t, "TakeExpired", <-result)
}

func TestBuildsThatDifferOnlyInFunctionsServeTogether(t *testing.T) {
	t.Parallel()
	s := rationtest.New(t, pgtest.NewDatabase(t), formatPolicy("day"))
	requireNoError(t, s.Store.MigrateWithOtherFunctions(t.Context()))
	requireNoError(t, s.Store.CheckSchema(t.Context()))
	requireNoError(t, decideBatch(t, s.Store, store.Unlocked, newReserve("ann", "a", 1))())
}

func TestCheckSchemaNamesCommandToRun(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	st := openSchema(t, pgtest.NewDatabase(t), "east")
	assertNamesCommand := func(cause string) {
		t.Helper()
		if message := fmt.Sprint(st.CheckSchema(ctx)); !strings.Contains(message, cause) || !strings.Contains(message, "`ration migrate --schema east`") {
			t.Errorf("CheckSchema returned %q, expected %q and the command", message, cause)
		}
	}
	assertNamesCommand("no schema east")
	requireNoError(t, st.MigrateWithOtherFunctions(ctx))
	assertNamesCommand("SQL functions")
	_, err := st.Migrate(ctx)
	requireNoError(t, err)
	requireNoError(t, st.CheckSchema(ctx))
}
