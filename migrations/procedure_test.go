package migrations_test

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"
)

const schemaNewerMessage = "a newer release of Ration has migrated the schema"

func TestServeOnOldSchemaNamesCommand(t *testing.T) {
	assertContains(t, restoreFormat1(t).runCommand(1, "serve"), "run `ration migrate`")
}

func TestMigrateWaitsForReaderAndSurvivesKill(t *testing.T) {
	d := restoreFormat1(t)
	reader := d.connect()
	_, err := reader.Exec(t.Context(), "BEGIN; SELECT count(*) FROM ration.ledger")
	requireNoError(t, err)
	migrate := d.startCommand("migrate")
	d.waitForOutput(migrate, fmt.Sprintf(`Waiting for the transactions .*\b%d\b`, reader.PgConn().PID()))
	d.exec("SELECT ration.confirm()") // a write of c555791

	// This uncommitted change of a function stops migrate after its last migration.
	blocker := d.connect()
	_, err = blocker.Exec(t.Context(), "BEGIN; ALTER FUNCTION ration.fold COST 1")
	requireNoError(t, err)
	requireNoError(t, reader.Close(t.Context()))
	d.waitForOutput(migrate, "(?s)Applying migration.*Applying migration")
	requireNoError(t, migrate.Process.Kill())
	requireNoError(t, blocker.Close(t.Context()))
	d.assertRows("SELECT max(version_id) FROM ration.migrations", "10")
	d.assertViewRows("usage", nil)

	d.runCommand(0, "migrate")
	d.assertUpgradedViews()
	d.startReplica()
	d.auditCounters()
}

// These are the statements with which c555791 starts a batch, an expiry, an operator's change,
// the readiness probe, the sums, and each transaction of a prune.
func TestUpgradeRefusesStatementsOfFormat1(t *testing.T) {
	d := restoreFormat1(t)
	statements := []string{
		"SELECT ration.write_batch(now()" + strings.Repeat(", NULL", 43) + ")",
		"SELECT ration.take_due(1)",
		"SELECT ration.commit_durably()",
		"SELECT ration.confirm()",
		"SELECT ration.fold(1)",
		"SELECT before FROM ration.pruned FOR UPDATE",
	}
	for _, statement := range statements {
		d.exec(statement)
	}
	d.runCommand(0, "migrate")
	for _, statement := range statements {
		if _, err := d.conn.Exec(t.Context(), statement); err == nil {
			t.Errorf("%s succeeded, expected an error", statement)
		} else if strings.HasPrefix(statement, "SELECT ration.") {
			assertContains(t, err.Error(), schemaNewerMessage)
		}
	}
}

// Postgres does not replace the body of a running function, so a batch that was waiting for
// the locks of migrate resumes as format 1. It must fail before it changes a counter.
func TestUpgradeRefusesBlockedBatchOfFormat1(t *testing.T) {
	d := restoreFormat1(t)
	d.exec("ALTER FUNCTION ration.write_batch SET lock_timeout = 0")
	// A trigger stops migrate, with every table locked, until the advisory lock is released.
	d.exec(`
		CREATE FUNCTION public.wait_for_lock() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0
		AS $$ BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NEW; END $$;
		CREATE TRIGGER wait_for_lock BEFORE INSERT ON ration.migrations FOR EACH ROW EXECUTE FUNCTION public.wait_for_lock();
		SELECT pg_advisory_lock(1)`)
	// This adds 1 to bob's daily counter. Its 16th argument is the ceiling.
	writeBatch := `SELECT ration.write_batch(now(), NULL, NULL, NULL, ARRAY[` + d.queryRows("SELECT id FROM ration.limits WHERE name = 'day'") +
		`], '{2027-01-12T00:00Z}', '{bob}', NULL, NULL, NULL, NULL, NULL, '{1}', '{0}', '{1000}', '{2000}'` + strings.Repeat(", NULL", 28) + ")"
	const selectUsed = "SELECT used FROM ration.usage WHERE limit_name = 'day' AND subject = 'bob'"
	replica := d.connect()
	_, err := replica.Exec(t.Context(), writeBatch) // caches the function's plans
	requireNoError(t, err)
	d.assertRows(selectUsed, "1001")

	const isBlocked = "SELECT count(*) = 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = "
	migrate := d.startCommand("migrate")
	d.waitUntilTrue(isBlocked + "'advisory'")
	result := make(chan error, 1)
	go func() {
		_, err := replica.Exec(t.Context(), writeBatch)
		result <- err
	}()
	d.waitUntilTrue(isBlocked + "'relation'")
	d.exec("SELECT pg_advisory_unlock(1)")
	<-migrate.exited
	assertContains(t, fmt.Sprint(<-result), schemaNewerMessage)
	d.assertRows(selectUsed, "1001")
}

// Building c555791 takes its old dependencies and several minutes, so this test needs the binary.
func TestReleasedReplicaRefusesWritesAfterUpgrade(t *testing.T) {
	releasedBinary := os.Getenv("RELEASED_BINARY")
	if releasedBinary == "" {
		t.Skip("set RELEASED_BINARY to the path of a build of c555791")
	}
	d := restoreFormat1(t)
	released := *d
	released.binary = releasedBinary
	replica := released.startReplica()
	released.postCall(http.StatusOK, "reserve", formatReserve("ann", chatLabels, "before", 1))
	d.runCommand(0, "migrate")
	const selectEvents = "SELECT * FROM ration.events AS e ORDER BY e::text"
	expectedEvents := d.queryRows(selectEvents)

	assertRefusesWrites := func(replica *process) {
		t.Helper()
		released.postCall(http.StatusServiceUnavailable, "reserve", formatReserve("ann", chatLabels, "after", 1))
		released.postCall(http.StatusServiceUnavailable, "settle", d.formatReservation("before"))
		for _, command := range []string{
			"pause --user ann", "override --limit day --user ann --max 1", "grant --limit day --user ann --amount 1",
			"prune --before 2027-01-12",
		} {
			released.runCommand(1, strings.Fields(command)...)
		}
		d.waitForOutput(replica, schemaNewerMessage)
		waitUntil(t, "the replica is not ready", func() bool {
			status, _ := released.sendRequest(http.MethodGet, "/readyz", "")
			return status == http.StatusServiceUnavailable
		})
		d.assertRows(selectEvents, expectedEvents)
	}
	assertRefusesWrites(replica)
	assertRefusesWrites(released.startReplica())

	d.startReplica()
	d.settleTokens("before", 1)
	d.auditCounters()
}
