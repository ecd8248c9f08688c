package retention_test

import (
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/audit"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/retention"
	"github.com/ration/ration/internal/scan"
	"github.com/ration/ration/internal/store"
	"github.com/ration/ration/internal/testing/historytest"
	"github.com/ration/ration/internal/testing/rationtest"
)

func TestPruneKeepsLiveCountersAndReservations(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, `
limits:
  day: {per: user, unit: tokens, window: day, max: 1000}
  life: {per: user, unit: tokens, window: lifetime, max: 1000}
  month: {unit: tokens, window: month, max: 1000}
  rolling: {per: user, unit: tokens, window: rolling 72h, max: 1000}`)
	historytest.SpendTokens(t, s, "alice", 10)
	historytest.SpendTokens(t, s, "bob", 20)
	historytest.SendCall(t, s, quota.Call{Op: quota.Grant, User: "alice", Limit: "life", Amount: 5})
	open := historytest.SendCall(t, s, quota.Call{Op: quota.Reserve, User: "bob", Usage: historytest.NewUsage(7), TTL: 48 * time.Hour})
	s.AdvanceClock(24 * time.Hour)
	historytest.SpendTokens(t, s, "alice", 1)

	const live = "SELECT xmin, * FROM ration.counters WHERE ends_at IS NULL OR ends_at > '2026-03-11Z' OR reserved > 0 ORDER BY limit_id, period, subject"
	before := s.Query(live)
	expected := &rationv1.PruneSummary{Before: timestamppb.New(historytest.NextMidnight), Reservations: 3, Counters: 1, OtherRows: 1}
	for _, dryRun := range []bool{true, false} {
		if actual := historytest.RunPrune(t, s, historytest.NextMidnight, dryRun); !proto.Equal(actual, expected) {
			t.Errorf("dry run %t: got %v, expected %v", dryRun, actual, expected)
		}
	}
	s.AssertRows(live, before)
	s.AssertRows("SELECT user_id, state FROM ration.ledger ORDER BY 1", "alice|settled", "bob|open")
	s.AssertRows("SELECT actor FROM ration.events WHERE kind = 'prune'", "operator")
	historytest.AssertAuditPasses(t, s)
	if _, summary := historytest.RunExport(t, s, &rationv1.ExportRequest{}); !summary.GetPrunedBefore().AsTime().Equal(historytest.NextMidnight) {
		t.Errorf("export does not report pruned_before: %v", summary)
	}

	historytest.SendCall(t, s, quota.Call{Op: quota.Settle, ID: open, Usage: historytest.NewUsage(9)})
	historytest.SendCall(t, s, quota.Call{Op: quota.Record, User: "alice", Usage: historytest.NewUsage(2), OccurredAt: dbtime.FromStd(rationtest.StartTime)})
	historytest.AssertAuditPasses(t, s)

	s.AdvanceClock(60 * 24 * time.Hour)
	historytest.RunPrune(t, s, s.Now(), false)
	s.AssertRows("SELECT limit_name, subject, used, max FROM ration.usage ORDER BY 2", "life|alice|13|1005", "life|bob|29|1000")
	s.AssertRows("SELECT (SELECT count(*) FROM ration.history), count(*) FROM ration.pruned_totals", "0|2")
	historytest.AssertAuditPasses(t, s)
	s.Exec("UPDATE ration.counters SET used = 0 WHERE subject = 'bob'")
	if findings, _ := historytest.RunAudit(t, s); historytest.FormatFindings(findings) != "life bob used 0 29\n" {
		t.Errorf("with no history left, audit found: %s", historytest.FormatFindings(findings))
	}
}

func TestPruneKeepsRecentAndDamagedHistory(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, historytest.DayAndCreditPolicy)
	historytest.SpendTokens(t, s, "alice", 10)
	s.Exec("UPDATE ration.history SET tokens = 1 WHERE step = 1")
	historytest.SpendTokens(t, s, "bob", 10)
	s.AdvanceClock(9 * time.Minute)
	if actual := historytest.RunPrune(t, s, s.Now(), false); actual.GetReservations() != 0 {
		t.Errorf("after 9 minutes: %v", actual)
	}
	s.AdvanceClock(2 * time.Minute)
	if actual := historytest.RunPrune(t, s, s.Now(), false); actual.GetReservations() != 1 || actual.GetKeptDamaged() != 1 {
		t.Errorf("after 11 minutes: %v", actual)
	}
	for _, before := range []*timestamppb.Timestamp{nil, timestamppb.New(historytest.NextMidnight)} {
		if _, err := historytest.ReceiveAll(s.NewAdminClient(0).Prune(t.Context(), &rationv1.PruneRequest{Before: before})); status.Code(err) != codes.InvalidArgument {
			t.Errorf("before %v: %v", before, err)
		}
	}
}

func TestPruneDeletesOldRowsOfOtherTables(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, historytest.DayAndCreditPolicy)
	s.Exec(`INSERT INTO ration.alerts (at, limit_id, subject, window_start, threshold, used, max, logged, post_at) VALUES
			('2026-01-01', 1, 'delivered', 'epoch', 80, 8, 10, true, NULL),
			('2026-01-01', 1, 'pending', 'epoch', 80, 8, 10, true, '9999-01-01'),
			('2026-03-10', 1, 'recent', 'epoch', 80, 8, 10, true, NULL);
		INSERT INTO ration.overrides VALUES (1, 'permanent', 5, NULL), (1, 'expired', 5, '2026-01-01'), (1, 'running', 5, '2027-01-01');
		INSERT INTO ration.actions SELECT '2026-01-01', 'pause', 'test', '{}' FROM generate_series(1, 30000)`)
	if actual := historytest.RunPrune(t, s, rationtest.StartTime.AddDate(0, 0, -7), false); actual.GetOtherRows() != 30002 {
		t.Errorf("got %v", actual)
	}
	s.AssertRows("SELECT subject FROM ration.alerts UNION SELECT subject FROM ration.overrides ORDER BY 1", "pending", "permanent", "recent", "running")
}

// Searching for the next row from every empty block would take quadratic time.
func TestPruneScansEmptyBlocksOnce(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, historytest.DayAndCreditPolicy)
	s.Exec("INSERT INTO ration.actions SELECT '2026-01-01', repeat('x', 1000), n, '{}' FROM generate_series(1, 5000) AS n")
	s.Exec("DELETE FROM ration.actions WHERE actor NOT IN ('1', '5000')")
	actions := store.OtherPrunableTables[slices.IndexFunc(store.OtherPrunableTables, func(a store.PrunableTable) bool { return a.Name == "actions" })]
	first, next, err := s.Store.PruneRows(t.Context(), actions, 0, dbtime.FromStd(historytest.NextMidnight), false)
	historytest.RequireNoError(t, err)
	last, next, err := s.Store.PruneRows(t.Context(), actions, next, dbtime.FromStd(historytest.NextMidnight), false)
	historytest.RequireNoError(t, err)
	if first != 1 || last != 1 || next != 0 {
		t.Errorf("two calls deleted %d and %d rows, and the next block is %d", first, last, next)
	}
}

func pruneUntilNow(t *testing.T, s *rationtest.Service, progress func(scan.Progress) error) (retention.Summary, error) {
	return retention.Prune(t.Context(), scan.NewRunner(s.Store), retention.Options{Before: dbtime.FromStd(s.Now())}, progress)
}

func TestPrunesCanRaceAndBeInterrupted(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, historytest.DayAndCreditPolicy)
	users := rand.Perm(4500)
	for i := range users {
		users[i] %= 50
	}
	historytest.RecordForUsers(t, s.Replicas[0].GetEngine(), users)
	s.AdvanceClock(time.Hour)

	// The second of its transactions on the history fails: it takes a user to 80 tokens or more.
	s.Exec("ALTER TABLE ration.pruned_totals ADD CONSTRAINT fail CHECK (1 / (used NOT BETWEEN 80 AND 90)::integer = 1)")
	if _, err := pruneUntilNow(t, s, historytest.IgnoreProgress); err == nil {
		t.Fatal("the prune was not interrupted")
	}
	s.Exec("ALTER TABLE ration.pruned_totals DROP CONSTRAINT fail")
	if summary := historytest.AssertAuditPasses(t, s); summary.GetSteps() != 2500 {
		t.Fatalf("the interrupted prune left %v", summary)
	}

	var prunes, started sync.WaitGroup
	started.Add(2)
	for range 2 {
		prunes.Go(func() {
			if _, err := pruneUntilNow(t, s, historytest.NewStageHook("Pruning the history", func() { started.Done(); started.Wait() })); err != nil {
				t.Error(err)
			}
		})
	}
	prunes.Wait()
	if summary := historytest.AssertAuditPasses(t, s); summary.GetSteps() != 0 {
		t.Errorf("two prunes left %v", summary)
	}
}

const waitingStage = "Waiting for an audit, export or simulation"

func TestPruneWaitsForAnAudit(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, historytest.DayAndCreditPolicy)
	historytest.SpendTokens(t, s, "alice", 10)
	s.AdvanceClock(time.Hour)
	isWaiting, pruneErr := make(chan struct{}), make(chan error, 1)
	_, err := audit.CheckCounters(t.Context(), scan.NewRunner(s.Store), historytest.NewStrictObserver(t, historytest.NewStageHook("Reading the history", func() {
		go func() {
			_, err := pruneUntilNow(t, s, historytest.NewStageHook(waitingStage, func() { close(isWaiting) }))
			pruneErr <- err
		}()
		select {
		case <-isWaiting:
		case err := <-pruneErr:
			t.Fatalf("the prune did not wait: %v", err)
		}
	})))
	historytest.RequireNoError(t, errors.Join(err, <-pruneErr))
	s.AssertRows("SELECT count(*) FROM ration.history", "0")
}

func TestAuditFailsIfItsLeaseExpires(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, historytest.DayAndCreditPolicy)
	historytest.SpendTokens(t, s, "alice", 10)
	s.AdvanceClock(time.Hour)
	_, err := audit.CheckCounters(t.Context(), scan.NewRunner(s.Store), historytest.NewStrictObserver(t, historytest.NewStageHook("Reading the history", func() {
		s.Exec("UPDATE ration.readers SET until = now()")
		historytest.RunPrune(t, s, s.Now(), false)
		s.AssertRows("SELECT count(*) FROM ration.readers", "0")
	})))
	if err == nil || !strings.Contains(err.Error(), "run it again") {
		t.Errorf("got %v", err)
	}
}

// startWithExpiredReservation returns a service with a reservation that expired long enough ago to be pruned.
func startWithExpiredReservation(t *testing.T) (*rationtest.Service, quota.ID) {
	s := rationtest.Start(t, historytest.DayAndCreditPolicy)
	id := historytest.SendCall(t, s, quota.Call{Op: quota.Reserve, User: "alice", Usage: historytest.NewUsage(10)})
	s.AdvanceClock(time.Hour)
	s.WaitForExpiry()
	s.AdvanceClock(time.Hour)
	return s, id
}

func TestLateSettleFailsIfPruneCommitsFirst(t *testing.T) {
	t.Parallel()
	s, id := startWithExpiredReservation(t)
	ctx := t.Context()
	rules, now, err := s.Store.LoadRules(ctx)
	historytest.RequireNoError(t, err)
	tx, err := s.Store.Begin(ctx, store.Unlocked)
	historytest.RequireNoError(t, err)
	defer tx.Close(ctx)
	read := map[quota.ID]*quota.Reservation{}
	historytest.RequireNoError(t, tx.ReadReservations(ctx, []quota.ID{id}, read))
	batch := quota.NewBatch(rules, now, []*quota.Call{{Op: quota.Settle, ID: id, HasUsage: true, Usage: historytest.NewUsage(3)}}, read)
	_, err = tx.ReadCounters(ctx, batch.Counters)
	historytest.RequireNoError(t, err)

	historytest.RunPrune(t, s, s.Now(), false)
	if _, err := tx.Write(ctx, batch.Counters, batch.Decide(now)); !errors.Is(err, store.ErrDuplicate) {
		t.Errorf("the write of an event without its reservation gave %v", err)
	}
	historytest.AssertAuditPasses(t, s)
}

// pruneWithPause runs a prune, and calls beforeDelete between its read and its delete.
func pruneWithPause(t *testing.T, s *rationtest.Service, beforeDelete func()) {
	t.Helper()
	var lease *store.Lease
	acquire := historytest.NewStageHook("Pruning the history", func() {
		var err error
		lease, err = s.Store.AcquireLease(t.Context())
		historytest.RequireNoError(t, err)
	})
	release := historytest.NewStageHook(waitingStage, func() {
		beforeDelete()
		lease.Release(t.Context())
	})
	_, err := pruneUntilNow(t, s, func(p scan.Progress) error { return errors.Join(acquire(p), release(p)) })
	historytest.RequireNoError(t, err)
}

func TestPruneKeepsReservationIfLateSettleCommitsFirst(t *testing.T) {
	t.Parallel()
	s, id := startWithExpiredReservation(t)
	pruneWithPause(t, s, func() {
		historytest.SendCall(t, s, quota.Call{Op: quota.Settle, ID: id, Usage: historytest.NewUsage(3)})
	})
	s.AssertRows("SELECT state, tokens FROM ration.ledger", "settled|3")
	historytest.AssertAuditPasses(t, s)
}

// A correction can be the second event of a record, which no other event follows.
func TestPruneAndCorrectionLeaveNoEventWithoutItsRecord(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, "limits: {total: {per: user, unit: tokens, window: lifetime, max: 1000}}")
	newCorrection := func(requestID string) quota.Call {
		return quota.Call{Op: quota.Correct, ID: quota.NewID("alice", requestID), Reason: "recounted", HasUsage: true, Usage: historytest.NewUsage(3)}
	}
	for _, requestID := range []string{"early", "late"} {
		historytest.SendCall(t, s, quota.Call{Op: quota.Record, User: "alice", RequestID: requestID, Usage: historytest.NewUsage(10)})
	}
	s.AdvanceClock(time.Hour)
	pruneWithPause(t, s, func() { historytest.SendCall(t, s, newCorrection("early")) })
	s.AssertRows("SELECT request_id, tokens FROM ration.ledger", "early|3")
	historytest.AssertAuditPasses(t, s)
}

func TestPruneKeepsTheRequestIDsOfGrantsAndAdjustments(t *testing.T) {
	t.Parallel()
	const yaml = `
limits:
  credit: {per: user, unit: tokens, window: lifetime, max: 10}
  day: {per: user, unit: tokens, window: day, max: 1000}
  first: {per: user, unit: tokens, window: first-use 1h, max: 1000}`
	s := rationtest.Start(t, yaml)
	sendOperations := func() {
		for _, limit := range []string{"credit", "day", "first"} {
			historytest.SendCall(t, s, quota.Call{Op: quota.Grant, User: "alice", RequestID: "payment-" + limit, Limit: limit, Amount: 90})
			historytest.SendCall(t, s, quota.Call{Op: quota.Adjust, User: "alice", RequestID: "import-" + limit, Limit: limit, Amount: 20})
		}
	}
	historytest.SpendTokens(t, s, "alice", 5)
	s.AdvanceClock(time.Second)
	sendOperations()
	s.AdvanceClock(time.Second)
	historytest.SpendTokens(t, s, "alice", 50)
	s.AdvanceClock(48 * time.Hour)
	for _, expectedCount := range []int64{2, 0} {
		if summary := historytest.RunPrune(t, s, s.Now(), false); summary.GetReservations() != expectedCount {
			t.Errorf("summary is %v, expected %d reservations", summary, expectedCount)
		}
		sendOperations()
		s.AssertRows("SELECT limit_name, used, max FROM ration.usage", "credit|70|100")
		historytest.AssertAuditPasses(t, s)
	}

	// The retained adjustment must not overwrite the pruned usage that came after it.
	historytest.SpendTokens(t, s, "alice", 30)
	for maximum, expected := range map[string]string{"max: 10}": "1/1 0/0 0/0", "max: 9}": "1/1 1/1 0/0 credit=1/1:alice"} {
		if actual := historytest.FormatSimulation(historytest.RunSimulation(t, s, strings.Replace(yaml, "max: 10}", maximum, 1), nil)); actual != expected {
			t.Errorf("with %s the outcome is %s, expected %s", maximum, actual, expected)
		}
	}
}

func TestPruneRereadsEventsThatHaveMoved(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, historytest.DayAndCreditPolicy)
	historytest.SpendTokens(t, s, "alice", 10)
	historytest.SendCall(t, s, quota.Call{Op: quota.Reserve, User: "bob", Usage: historytest.NewUsage(7), TTL: 48 * time.Hour})
	s.AdvanceClock(time.Hour)
	pruneWithPause(t, s, func() {
		// Bob's open reservation takes the location of Alice's first event.
		s.Exec(`CREATE TABLE saved AS TABLE ration.history; TRUNCATE ration.history;
			INSERT INTO ration.history SELECT * FROM saved ORDER BY user_id IS DISTINCT FROM 'bob'`)
	})
	s.AssertRows("SELECT user_id FROM ration.history", "bob")
	historytest.AssertAuditPasses(t, s)
}

func TestPruneDeletesSeveralPagesOfCountersAndSums(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, historytest.DayAndCreditPolicy)
	historytest.RecordForUsers(t, s.Replicas[0].GetEngine(), rand.Perm(5200))
	s.AdvanceClock(24 * time.Hour)
	historytest.SpendTokens(t, s, "alice", 10)
	s.WaitUntil("the rollup has written the sums", func() bool { return s.Query("SELECT count(*) FROM ration.rollup_queue") == "0" })
	before := s.Now()
	s.AdvanceClock(92 * day)
	for _, dryRun := range []bool{true, false} {
		if summary := historytest.RunPrune(t, s, before, dryRun); summary.GetCounters() != 5200 || summary.GetReservations() != 5200 {
			t.Errorf("dry run %t: got %v, expected 5200 counters and reservations", dryRun, summary)
		}
	}
	s.AssertRows("SELECT subject FROM ration.usage WHERE limit_name = 'day' UNION ALL SELECT user_id FROM ration.user_spend_by_hour", "alice", "alice")
}

func TestOnlyRetentionDeletesRecentSums(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, "limits: {}")
	end := rationtest.StartTime.AddDate(3, 0, 0) // 10 March
	for _, ageDays := range []int{2*365 + 11, 2 * 365, 93, 92, 1, 0} {
		s.SetTime(end.AddDate(0, 0, -ageDays))
		historytest.SendCall(t, s, quota.Call{Op: quota.Record, User: "alice", Labels: map[string]string{"tenant": "acme"}, Usage: historytest.NewUsage(1)})
	}
	s.WaitUntil("the rollup has written the sums", func() bool { return s.Query("SELECT count(*) FROM ration.rollup_queue") == "0" })
	assertRequestCounts := func(expected string, sources ...string) {
		t.Helper()
		for _, source := range sources {
			s.AssertRows("SELECT sum(requests) FROM ration."+source, expected)
		}
	}
	const byTenant = " WHERE label = 'tenant'"
	dailyTables := []string{"user_spend_by_hour", "label_spend_by_day" + byTenant}
	monthlyTables := []string{"user_spend_by_month", "label_spend_by_month" + byTenant, "total_spend_by_hour"}

	historytest.RunPrune(t, s, rationtest.StartTime, false)
	assertRequestCounts("6", slices.Concat(dailyTables, monthlyTables)...)

	historytest.RunPrune(t, s, s.Now(), false)
	assertRequestCounts("3", dailyTables...)
	assertRequestCounts("5", monthlyTables...)
	assertRequestCounts("1", "daily_usage", "hourly_usage", "daily_label_usage"+byTenant)
	assertRequestCounts("2", "monthly_label_usage"+byTenant)

	s.AdvanceClock(day)
	pruneIfDue(t, s, day)
	assertRequestCounts("1", dailyTables...)
	assertRequestCounts("2", monthlyTables...)
}
