package report_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	rationv1 "github.com/ration/ration/gen/ration/v1"
)

const overviewPolicy = `
limits:
  daily: {per: user, unit: tokens, window: day, max: 100, plans: {pro: 1000}}
  size: {unit: tokens, window: request, max: 5000}
  recent: {per: model, unit: tokens, window: rolling 1h, max: 2000}
  budget: {unit: usd, window: month, max: 0.001, alert_at: [50%]}
  unused: {per: team, when: {team: "*"}, unit: requests, window: week, max: 7}` + prices

func formatBudget(b *rationv1.Budget) string {
	return fmt.Sprintf("%s %q %d of %d partial=%t", formatLimit(b.GetLimit()), b.GetSubject(), b.GetExhausted(), b.GetCounters(), b.GetPartial())
}

func TestOverview(t *testing.T) {
	s := startService(t, overviewPolicy)
	s.recordTokens("carol", 3, labels{"model": "old"})
	s.AdvanceClock(24 * time.Hour)
	s.recordTokens("alice", 600, labels{"model": "large", "plan": "pro"})
	s.recordTokens("bob", 100, labels{"model": "small"})
	s.reserveTokens("alice", 50, labels{"model": "small", "plan": "pro"})
	s.reserveTokens("bob", 1, labels{"model": "small"})
	s.reserveTokens("bob", 1, labels{"model": "small"})

	o := s.getOverview("day")
	assertLines(t, "today and yesterday", formatSpend(o.GetTotal())+" "+formatSpend(o.GetPrevious()), "2|700|700000 1|3|3000")
	assertLines(t, "noon", fmt.Sprint(len(o.GetPoints()), o.GetPoints()[12].GetRefusals()), "24 2")
	assertLines(t, "budgets", formatLines(o.GetBudgets(), formatBudget),
		`budget 703000+50000/1000000 "" 0 of 1 partial=false`,
		`recent 600+0/2000 "large" 0 of 3 partial=false`,
		`unused 0+0/7 "" 0 of 0 partial=false`,
		`daily 100+0/100 "bob" 1 of 2 partial=false`)
	assertLines(t, "refusals", formatLines(o.GetRefusals(), func(r *rationv1.RefusalCount) string {
		return fmt.Sprint(r.GetLimit(), " ", r.GetReason(), r.GetCount())
	}), "daily REASON_EXHAUSTED 2")
	assertLines(t, "alerts", formatLines(o.GetAlerts(), func(a *rationv1.FiredAlert) string {
		return fmt.Sprintf("%s %d%% %d/%d %s", a.GetLimit(), a.GetThreshold(), a.GetUsed(), a.GetMax(), a.GetUnit())
	}), "budget 50% 603000/1000000 usd")

	// With no further call, budgets follow time, the policy and overrides.
	s.AdvanceClock(2 * time.Hour)
	s.WaitForExpiry()
	s.ApplyPolicy(strings.Replace(overviewPolicy, "max: 0.001", "max: 0.002", 1))
	mustSucceed(s.admin.Override(t.Context(), &rationv1.OverrideRequest{
		Counter: &rationv1.Counter{Limit: "daily", User: "bob"}, Change: &rationv1.OverrideRequest_Max{Max: 500},
	}))
	assertLines(t, "budgets later", formatLines(s.getOverview("").GetBudgets(), formatBudget),
		`budget 753000+0/2000000 "" 0 of 1 partial=false`,
		`recent 0+0/2000 "large" 0 of 3 partial=false`,
		`unused 0+0/7 "" 0 of 0 partial=false`,
		`daily 650+0/1000 "alice" 0 of 2 partial=false`)
}

func TestOverviewBeforeAnyPolicy(t *testing.T) {
	o := startService(t, "").getOverview("")
	assertLines(t, "the overview", fmt.Sprint(o.GetHasPolicy(), len(o.GetPoints()), len(o.GetBudgets())), "false 31 0")
}

func TestBudgetWithTooManyCountersIsPartial(t *testing.T) {
	s := startService(t, "limits: {credit: {per: user, unit: tokens, window: lifetime, max: 5}}")
	s.Exec(`INSERT INTO ration.counters (limit_id, period, subject, used, revision) SELECT 1, 'epoch', n, 5, 1 FROM generate_series(1, 20001) AS n`)
	assertLines(t, "budgets", formatLines(s.getOverview("").GetBudgets(), formatBudget), `credit 5+0/5 "1" 1000 of 1000 partial=true`)
}
