package audit_test

import (
	"testing"
	"time"

	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/testing/historytest"
	"github.com/ration/ration/internal/testing/rationtest"
)

// startWithStaleFirstUseWindow returns a service whose one counter has an ended window,
// and lacks a Settle of 20 tokens that came after its end.
func startWithStaleFirstUseWindow(t *testing.T) *rationtest.Service {
	t.Helper()
	s := rationtest.Start(t, "limits: {first: {per: user, unit: tokens, window: first-use 10m, max: 1000}}")
	historytest.SpendTokens(t, s, "alice", 500)
	s.AdvanceClock(11 * time.Minute)
	historytest.SendCall(t, s, quota.Call{Op: quota.Grant, User: "alice", Limit: "first", Amount: 5})
	id := historytest.SendCall(t, s, quota.Call{Op: quota.Reserve, User: "alice", Usage: historytest.NewUsage(30), TTL: time.Hour})
	s.AdvanceClock(11 * time.Minute)
	historytest.AssertAuditPasses(t, s)
	s.Exec("CREATE TABLE ration.saved AS TABLE ration.counters")
	historytest.SendCall(t, s, quota.Call{Op: quota.Settle, ID: id, Usage: historytest.NewUsage(20)})
	historytest.AssertAuditPasses(t, s)
	s.Exec("UPDATE ration.counters SET (used, reserved, timeline) = (SELECT used, reserved, timeline FROM ration.saved)")
	return s
}

func TestAuditComparesAnEndedFirstUseWindow(t *testing.T) {
	t.Parallel()
	s := startWithStaleFirstUseWindow(t)
	if findings, _ := historytest.RunAudit(t, s); len(findings) != 2 {
		t.Errorf("findings are %v, expected drift in used and reserved", findings)
	}
	assertRepairCount(t, s, 1)
	s.AssertRows("SELECT used, reserved, max FROM ration.usage", "20|0|1005")

	s.AdvanceClock(30 * time.Minute)
	historytest.RunPrune(t, s, s.Now(), false)
	assertRepairCount(t, s, 0)
}

func TestFirstUseWindowThatEndedBeforeTheUpgradeIsOnlyRepaired(t *testing.T) {
	t.Parallel()
	s := startWithStaleFirstUseWindow(t)
	s.Exec("UPDATE ration.audit_state SET first_use_stale_until = $1", s.Now())
	historytest.AssertAuditPasses(t, s)
	assertRepairCount(t, s, 1)
	s.AssertRows("SELECT used, reserved FROM ration.usage", "20|0")
}
