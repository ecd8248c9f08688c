package store_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/ration/ration/internal/store"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
	"github.com/ration/ration/internal/testing/testcluster"
)

// The migration of these tests adds an index, and copies the key of each event with the end of its chunk.
const (
	addIndex    = "CREATE INDEX IF NOT EXISTS added_index ON ration.history (actor);\n"
	failInPause = addIndex + "SELECT 1 / 0;"
	createCopy  = "DROP TABLE IF EXISTS ration.copied;\nCREATE TABLE ration.copied (id uuid, step integer, chunk_end timestamptz);"
	fillCopy    = "INSERT INTO ration.copied SELECT id, step, $2 FROM ration.history WHERE at >= $1 AND at < $2;"
	chunkSize   = 4

	selectIndexValidity = "SELECT indisvalid FROM pg_index WHERE indexrelid = to_regclass('ration.added_index')"
)

type onlineUpgrade struct {
	*rationtest.Service
	t *testing.T
}

// newOnlineUpgrade stores six events at one instant, more than a chunk, and then one a day for ten days.
func newOnlineUpgrade(t *testing.T) onlineUpgrade {
	t.Helper()
	t.Parallel()
	u := onlineUpgrade{rationtest.New(t, pgtest.NewDatabase(t), formatPolicy("day")), t}
	for i := range 16 {
		if u.makeReservation(fmt.Sprint(i)); i >= 5 {
			u.AdvanceClock(24 * time.Hour)
		}
	}
	return u
}

func (u onlineUpgrade) makeReservation(requestID string) {
	u.t.Helper()
	requireNoError(u.t, decideBatch(u.t, u.Store, store.Unlocked, newReserve("ann", requestID, 1))())
}

func (u onlineUpgrade) runMigration(ctx context.Context, script string, options ...store.MigrateOption) error {
	return u.Store.MigrateWithOnlinePhase(ctx, script, createCopy, fillCopy, chunkSize, options...)
}

// runOnlinePhase leaves the database as a migrator does that is killed in its last transaction.
func (u onlineUpgrade) runOnlinePhase() {
	u.t.Helper()
	if err := u.runMigration(u.t.Context(), failInPause); !strings.Contains(fmt.Sprint(err), "division by zero") {
		u.t.Fatalf("Migrate returned %v, expected a division by zero", err)
	}
}

func (u onlineUpgrade) assertUpgraded() {
	u.t.Helper()
	const events, copied = "SELECT id, step FROM ration.history", "SELECT id, step FROM ration.copied"
	u.AssertRows(events + " EXCEPT ALL " + copied)
	u.AssertRows(copied + " EXCEPT ALL " + events)
	u.AssertRows(selectIndexValidity, "t")
	u.AssertRows("SELECT to_regclass('ration.backfill_progress') IS NULL, count(*) FROM ration.readers", "t|0")
}

// runBeforeStep returns an option that calls f, once, before a step that contains text starts.
func runBeforeStep(text string, f func()) store.MigrateOption {
	once := sync.OnceFunc(f)
	return store.WithProgress(time.Hour, func(step string, _ time.Duration) {
		if strings.Contains(step, text) {
			once()
		}
	})
}

func TestPauseFillsOnlyWhatTheOnlinePhaseLeft(t *testing.T) {
	u := newOnlineUpgrade(t)
	u.runOnlinePhase()
	u.AssertRows(selectIndexValidity, "t")
	u.AssertRows("SELECT count(*) FROM ration.copied GROUP BY chunk_end HAVING count(*) > "+fmt.Sprint(chunkSize), "6")
	u.AssertRows("SELECT count(*) FROM ration.readers WHERE until > now()", "1")
	u.makeReservation("between")

	requireNoError(t, u.runMigration(t.Context(), addIndex, runBeforeStep("Starting again", func() { t.Error("the backfill started again") })))
	u.assertUpgraded()
	u.AssertRows("SELECT count(*) FROM ration.copied WHERE chunk_end = 'infinity'", "1")
}

func TestBackfillStartsAgainIfItsInputChanged(t *testing.T) {
	t.Parallel()
	for name, change := range map[string]func(u onlineUpgrade){
		"clock set back": func(u onlineUpgrade) {
			u.AdvanceClock(-50 * time.Hour)
			u.makeReservation("late")
		},
		"prune": func(u onlineUpgrade) { u.Exec("DELETE FROM ration.history WHERE request_id = '7'") },
		"other scripts": func(u onlineUpgrade) {
			otherFill := strings.Replace(fillCopy, "id, step", "id, step + 1", 1)
			_ = u.Store.MigrateWithOnlinePhase(u.t.Context(), failInPause, createCopy, otherFill, chunkSize) // fails on purpose
			u.AssertRows("SELECT DISTINCT step FROM ration.copied", "1")
		},
	} {
		t.Run(name, func(t *testing.T) {
			u := newOnlineUpgrade(t)
			u.runOnlinePhase()
			change(u)
			requireNoError(t, u.runMigration(t.Context(), addIndex))
			u.assertUpgraded()
		})
	}
}

func TestBackfillLeavesTablesOfFinishedMigration(t *testing.T) {
	u := newOnlineUpgrade(t)
	requireNoError(t, u.runMigration(t.Context(), addIndex, runBeforeStep("Reading the history", func() { requireNoError(t, u.runMigration(t.Context(), addIndex)) })))
	u.assertUpgraded()
}

func TestConcurrentOnlinePhasesFillEachEventOnce(t *testing.T) {
	u := newOnlineUpgrade(t)
	var migrators errgroup.Group
	for range 3 {
		migrators.Go(func() error { return u.runMigration(t.Context(), addIndex) })
	}
	requireNoError(t, migrators.Wait())
	u.assertUpgraded()
}

func TestInterruptedIndexBuildIsRepeated(t *testing.T) {
	pgtest.SkipOnCitus(t, "the build waits on a worker")
	u, ctx := newOnlineUpgrade(t), t.Context()
	// The build waits for this snapshot, and leaves an invalid index when it is cancelled.
	reader, err := u.DB.BeginTx(ctx, pgx.TxOptions{IsoLevel: pgx.RepeatableRead})
	requireNoError(t, err)
	defer func() { _ = reader.Rollback(ctx) }()
	_, err = reader.Exec(ctx, "SELECT 1")
	requireNoError(t, err)
	result := make(chan error, 1)
	go func() { result <- u.runMigration(ctx, addIndex) }()
	const fromWaitingBuild = " FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'virtualxid'"
	u.WaitUntil("the build waits", func() bool { return u.Query("SELECT count(*)"+fromWaitingBuild) == "1" })
	u.makeReservation("during the build")
	u.Exec("SELECT pg_cancel_backend(pid)" + fromWaitingBuild)
	if <-result == nil {
		t.Fatal("Migrate succeeded, expected the error of the cancelled build")
	}
	u.AssertRows(selectIndexValidity, "f")
	requireNoError(t, reader.Rollback(ctx))

	requireNoError(t, u.runMigration(ctx, addIndex))
	u.assertUpgraded()
}

func TestOnlinePhaseWorksBehindPgBouncer(t *testing.T) {
	program := pgtest.RequireProgram(t, "pgbouncer")
	u := newOnlineUpgrade(t)
	u.Exec("ALTER ROLE CURRENT_USER SET lock_timeout = '1min'")
	pooler, err := testcluster.StartPgBouncer(t.Context(), program, t.TempDir(), u.URL)
	requireNoError(t, err)
	t.Cleanup(pooler.Kill)
	u.Store = openSchema(t, pooler.URL, "")
	requireNoError(t, u.runMigration(t.Context(), addIndex))
	u.assertUpgraded()

	conn, err := pgx.Connect(t.Context(), pooler.URL)
	requireNoError(t, err)
	defer conn.Close(t.Context())
	for range 10 { // The pooler assigns its sessions in turn.
		var timeout string
		requireNoError(t, conn.QueryRow(t.Context(), "SHOW lock_timeout", pgx.QueryExecModeSimpleProtocol).Scan(&timeout))
		if timeout != "1min" {
			t.Fatalf("a pooled session has lock_timeout %s, expected the role's 1min", timeout)
		}
	}
}
