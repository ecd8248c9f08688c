package audit_test

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/audit"
	"github.com/ration/ration/internal/engine"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/scan"
	"github.com/ration/ration/internal/testing/historytest"
	"github.com/ration/ration/internal/testing/rationtest"
)

// assertRepairCount runs a repair through the API, and checks that it makes
// expectedCount repairs and that a separate audit then passes.
func assertRepairCount(t *testing.T, s *rationtest.Service, expectedCount int64) {
	t.Helper()
	events, err := historytest.ReceiveAll(s.NewAdminClient(0).Audit(t.Context(), &rationv1.AuditRequest{Repair: true}))
	historytest.RequireNoError(t, err)
	if summary := events[len(events)-1].GetSummary(); summary.GetRepaired() != expectedCount || summary.GetDrifted() != 0 {
		t.Fatalf("summary is %v, expected %d repairs and no drift", summary, expectedCount)
	}
	historytest.AssertAuditPasses(t, s)
}

// repairWithHook runs a repair that calls afterCut between its first read of the
// counters and its first write.
func repairWithHook(t *testing.T, s *rationtest.Service, afterCut func()) audit.Summary {
	t.Helper()
	findings := historytest.NewStrictObserver(t, historytest.NewStageHook("Comparing", afterCut))
	findings.OnDrift = func(d audit.Drift) error {
		if !d.IsRepaired {
			t.Errorf("drift was not repaired: %+v", d)
		}
		return nil
	}
	summary, err := audit.RepairCounters(t.Context(), scan.NewRunner(s.Store), "test", findings)
	historytest.RequireNoError(t, err)
	return summary
}

func TestRepairRestoresEachKindOfCounter(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, `
limits:
  day: {per: user, unit: tokens, window: day, max: 1000}
  credit: {per: user, unit: tokens, window: lifetime, max: 1000}
  first: {per: user, unit: tokens, window: first-use 5h, max: 1000}
  rolling: {per: user, unit: tokens, window: rolling 50m, max: 1000}
  slots: {unit: requests, window: in-flight, max: 9, share: {by: user}}
  bucket: {per: user, unit: tokens, window: refill 1s, max: 1000}`)
	historytest.SpendTokens(t, s, "alice", 70)
	for _, limit := range []string{"day", "credit", "first"} {
		historytest.SendCall(t, s, quota.Call{Op: quota.Grant, User: "alice", Limit: limit, Amount: 5})
	}
	s.AdvanceClock(2 * time.Minute)
	open := historytest.SendCall(t, s, quota.Call{Op: quota.Reserve, User: "alice", Usage: historytest.NewUsage(30)})

	const amounts = `SELECT limit_id, subject, used, reserved, granted, encode(substr(timeline, 25), 'hex'), length(timeline) > 24 AND ends_at IS NULL
		FROM ration.counters WHERE limit_id <> (SELECT id FROM ration.limits WHERE name = 'bucket') ORDER BY 1, 2`
	expected := s.Query(amounts)
	for _, c := range []struct {
		damage      string
		repairCount int64
	}{
		{"SELECT", 0},
		{"UPDATE ration.counters SET reserved = 0", 7},
		{"UPDATE ration.counters SET used = used + 9, granted = 2 WHERE length(timeline) IS DISTINCT FROM 24", 6}, // all but the bucket
		{`UPDATE ration.counters SET timeline = overlay(timeline PLACING '\x07' FROM 40) WHERE length(timeline) > 24`, 2},
		{`UPDATE ration.counters SET timeline = '\xff' WHERE timeline IS NOT NULL`, 3},
		{`UPDATE ration.counters SET memo = '{"alerted": "x"}' WHERE limit_id = 1`, 1},
		{"DELETE FROM ration.counters", 7},
	} {
		t.Log(c.damage)
		s.Exec("DELETE FROM ration.actions")
		s.Exec(c.damage)
		assertRepairCount(t, s, c.repairCount)
		s.AssertRows(amounts, expected)
		s.AssertRows("SELECT count(*) FROM ration.events WHERE kind = 'repair'", fmt.Sprint(c.repairCount))
	}
	historytest.SendCall(t, s, quota.Call{Op: quota.Settle, ID: open, Usage: historytest.NewUsage(10)})
	historytest.SpendTokens(t, s, "alice", 1)
	s.AssertRows("SELECT used, reserved, max FROM ration.usage WHERE limit_name = 'day'", "81|0|1005")
	historytest.AssertAuditPasses(t, s)
}

const dailyTokens = "limits: {day: {per: user, unit: tokens, window: day, max: 1000000}}"

func TestRepairIsAnEventAndRaisesTheRevision(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, dailyTokens)
	historytest.SendCall(t, s, quota.Call{Op: quota.Reserve, User: "alice", Usage: historytest.NewUsage(30)})
	s.Exec("UPDATE ration.counters SET reserved = 0")
	revision := s.Query("SELECT revision FROM ration.counters")
	assertRepairCount(t, s, 1)
	s.AssertRows("SELECT count(*) FROM ration.counters WHERE revision > "+revision, "1")
	s.AssertRows(`SELECT actor, detail->>'limit', detail->>'subject', detail->>'window_start', detail#>>'{before,reserved}', detail#>>'{after,reserved}'
		FROM ration.events WHERE kind = 'repair'`, "operator|day|alice|2026-03-10T00:00:00Z|0|30")
}

func TestRepairKeepsWritesMadeAfterItsCut(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		damage      string
		repairCount int64
	}{
		"changed row": {"UPDATE ration.counters SET used = 0", 2},
		// The Settle finds no row to change, so the first correction is out of date.
		"missing row": {"DELETE FROM ration.counters", 4},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := rationtest.Start(t, `
limits:
  day: {per: user, unit: tokens, window: day, max: 1000}
  rolling: {per: user, unit: tokens, window: rolling 1h, max: 1000}`)
			historytest.SpendTokens(t, s, "alice", 70)
			open := historytest.SendCall(t, s, quota.Call{Op: quota.Reserve, User: "alice", Usage: historytest.NewUsage(30)})
			s.Exec(c.damage)
			summary := repairWithHook(t, s, func() {
				historytest.SendCall(t, s, quota.Call{Op: quota.Settle, ID: open, Usage: historytest.NewUsage(20)})
				s.AdvanceClock(2 * time.Minute)
				historytest.SendCall(t, s, quota.Call{Op: quota.Reserve, User: "alice", Usage: historytest.NewUsage(4)})
			})
			if summary.Repaired != c.repairCount {
				t.Errorf("summary is %+v, expected %d repairs", summary, c.repairCount)
			}
			s.AssertRows("SELECT used, reserved FROM ration.usage", "90|4", "90|4")
		})
	}
}

func TestConcurrentRepairsApplyADifferenceOnce(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, dailyTokens)
	historytest.SpendTokens(t, s, "alice", 70)
	s.Exec("UPDATE ration.counters SET used = 0")
	if summary := repairWithHook(t, s, func() { assertRepairCount(t, s, 1) }); summary.Repaired != 0 {
		t.Errorf("the repair with the older cut has the summary %+v", summary)
	}
	s.AssertRows("SELECT used, (SELECT count(*) FROM ration.events WHERE kind = 'repair') FROM ration.counters", "70|1")
}

func TestRepairUnderLoad(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, `
limits:
  day: {unit: tokens, window: day, max: 1000000000}
  rolling: {unit: tokens, window: rolling 1h, max: 1000000000}`)
	s.AddReplica()
	historytest.SpendTokens(t, s, "alice", 70)
	historytest.StartLoad(t, s, func(e *engine.Engine, _ *rand.Rand) { historytest.RecordForUsers(t, e, []int{1, 2, 3}) })
	for range 3 {
		s.Exec("UPDATE ration.counters SET used = used + 500 WHERE limit_id = 1")
		s.Exec("UPDATE ration.counters SET used = used + 500 WHERE limit_id = 2")
		assertRepairCount(t, s, 2)
	}
}

func TestRepairAfterAnAdjustmentOfTheDamagedCounter(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, dailyTokens)
	historytest.SpendTokens(t, s, "alice", 70)
	s.Exec("UPDATE ration.counters SET used = 1000")
	historytest.SendCall(t, s, quota.Call{Op: quota.Adjust, User: "alice", Limit: "day"}) // the history now adds up to -930
	assertRepairCount(t, s, 1)
	historytest.SpendTokens(t, s, "alice", 5)
	s.AssertRows("SELECT used FROM ration.usage", "5")
	historytest.AssertAuditPasses(t, s)
}

func TestRepairReportsWhatItCannotRepair(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, dailyTokens)
	historytest.SpendTokens(t, s, "alice", 70)
	s.Exec("UPDATE ration.history SET expires_at = at WHERE kind = 'settle'")
	s.Exec("UPDATE ration.counters SET used = 0")
	s.Exec("INSERT INTO ration.counters (limit_id, period, subject, used) VALUES (99, 'epoch', 'bob', 3)")
	var drifts []audit.Drift
	summary, err := audit.RepairCounters(t.Context(), scan.NewRunner(s.Store), "test", audit.Observer{
		OnProgress: historytest.IgnoreProgress,
		OnDamage:   func(audit.Damage) error { return nil },
		OnDrift:    func(d audit.Drift) error { drifts = append(drifts, d); return nil },
	})
	historytest.RequireNoError(t, err)
	if summary.Repaired != 1 || summary.Drifted != 1 || summary.Damaged != 1 || len(drifts) != 2 || !drifts[0].IsRepaired || drifts[1].IsRepaired {
		t.Errorf("summary is %+v, and drifts %+v", summary, drifts)
	}
}

func TestRepairConvergesWhenEventsAreClampedAfterItsCut(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, dailyTokens)
	refunded := historytest.SendCall(t, s, quota.Call{Op: quota.Reserve, User: "alice", Usage: historytest.NewUsage(30)})
	historytest.SendCall(t, s, quota.Call{Op: quota.Reserve, User: "alice", Usage: historytest.NewUsage(4)})
	s.Exec("UPDATE ration.counters SET reserved = 0")
	// The Refund subtracts 30 from the history and nothing from the row.
	summary := repairWithHook(t, s, func() { historytest.SendCall(t, s, quota.Call{Op: quota.Refund, ID: refunded}) })
	if summary.Repaired != 2 {
		t.Errorf("summary is %+v, expected 2 repairs", summary)
	}
	s.AssertRows("SELECT used, reserved FROM ration.usage", "0|4")
}
