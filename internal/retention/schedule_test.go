package retention_test

import (
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/retention"
	"github.com/ration/ration/internal/scan"
	"github.com/ration/ration/internal/store"
	"github.com/ration/ration/internal/testing/historytest"
	"github.com/ration/ration/internal/testing/rationtest"
	"github.com/ration/ration/server"
)

const day = 24 * time.Hour

func pruneIfDue(t *testing.T, s *rationtest.Service, period time.Duration) {
	t.Helper()
	scheduler := &retention.Scheduler{Period: period, Store: s.Store, Runner: scan.NewRunner(s.Store), Log: slog.New(slog.DiscardHandler)}
	if err := scheduler.PruneIfDue(t.Context()); err != nil {
		t.Error(err)
	}
}

func TestRetentionStopsEveryTableFromGrowing(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, `
limits:
  day: {per: user, unit: tokens, window: day, max: 100, alert_at: [50%]}
  month: {per: user, unit: usd, window: month, max: 100}
  rolling: {per: user, unit: tokens, window: rolling 48h, max: 1000}
  first: {per: user, unit: tokens, window: first-use 30h, max: 1000}
  bucket: {per: user, unit: tokens, window: refill 48h, max: 1000}
  life: {unit: tokens, window: lifetime, max: 100000}
prices: {"*": {input: 1, output: 1}}`)
	var rowCounts []string
	for month := range 4 {
		s.SetTime(rationtest.StartTime.AddDate(0, month, 0))
		sendMonthlyCalls(t, s, fmt.Sprint("user", month))
		s.AdvanceClock(10 * day)
		s.WaitForExpiry()
		s.AdvanceClock(time.Minute) // An expired reservation stays queued for one more second.
		s.WaitUntil("the background tasks are done", func() bool {
			return s.Query(`SELECT NOT EXISTS (SELECT FROM ration.rollup_queue UNION ALL SELECT FROM ration.expiry_queue UNION ALL SELECT FROM ration.alerts WHERE NOT logged)`) == "t"
		})
		s.Exec("UPDATE ration.alerts SET post_at = NULL") // as after an hour of real time
		pruneIfDue(t, s, 15*day)
		historytest.AssertAuditPasses(t, s)
		rowCounts = append(rowCounts, countRows(s))
	}
	if expected := rowCounts[1]; rowCounts[2] != expected || rowCounts[3] != expected {
		t.Errorf("the row counts after each month are:\n%s", strings.Join(rowCounts, "\n"))
	}
	s.AssertRows("SELECT used FROM ration.usage WHERE limit_name = 'life'", fmt.Sprint(4*(60+7)))
	s.AssertRows("SELECT DISTINCT user_id FROM ration.ledger UNION ALL SELECT DISTINCT user_id FROM ration.daily_usage", "user3", "user3")
}

// sendMonthlyCalls writes to every table that calls and operators can add rows to, except the policies.
func sendMonthlyCalls(t *testing.T, s *rationtest.Service, user string) {
	t.Helper()
	historytest.SpendTokens(t, s, user, 60)
	historytest.SendCall(t, s, quota.Call{Op: quota.Reserve, User: user, Labels: map[string]string{"tenant": user}, Usage: historytest.NewUsage(7)})
	historytest.SendCall(t, s, quota.Call{Op: quota.Grant, Limit: "life", Amount: 5})
	rules, now, err := s.Store.LoadRules(t.Context())
	historytest.RequireNoError(t, err)
	_, err = s.Store.SetOverride(t.Context(), rules.GetSpec(rules.Policy.GetLimit("day")), user, &counter.Override{Max: 5, Until: now.Add(day)}, store.Action{Actor: "test"})
	historytest.RequireNoError(t, err)
	_, err = s.Replicas[0].GetEngine().Do(t.Context(), &quota.Call{Op: quota.Reserve, User: user, HasUsage: true, Usage: historytest.NewUsage(50)})
	historytest.RequireNoError(t, err)
	s.RestartReplica(0) // which stores the denial
	s.AssertRows("SELECT count FROM ration.denials WHERE user_id = '"+user+"'", "1")
}

// countRows returns the name and the row count of every table in the schema.
func countRows(s *rationtest.Service) (counts string) {
	for table := range strings.FieldsSeq(s.Query("SELECT tablename FROM pg_tables WHERE schemaname = 'ration' ORDER BY 1")) {
		counts += table + "=" + s.Query("SELECT count(*) FROM ration."+table) + " "
	}
	return counts
}

func TestRetentionPrunesWholeDaysOnce(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, historytest.DayAndCreditPolicy)
	historytest.SpendTokens(t, s, "alice", 10)
	const state = "SELECT (SELECT count(*) FROM ration.ledger), count(*) FROM ration.events WHERE kind = 'prune' AND actor = 'ration'"
	s.SetTime(historytest.NextMidnight.Add(2*day - time.Second))
	pruneIfDue(t, s, 2*day)
	s.AssertRows(state, "1|1")

	s.AdvanceClock(time.Second)
	var replicas sync.WaitGroup
	for range 4 {
		replicas.Go(func() { pruneIfDue(t, s, 2*day) })
	}
	replicas.Wait()
	pruneIfDue(t, s, 2*day)
	s.AssertRows(state, "0|2")
}

func TestRetentionIsTakenOverWhenAClaimLapses(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, historytest.DayAndCreditPolicy)
	historytest.SpendTokens(t, s, "alice", 10)
	s.AdvanceClock(3 * day)
	if isClaimed, err := s.Store.ClaimRetention(t.Context(), dbtime.FromStd(s.Now())); !isClaimed {
		t.Fatalf("the first claim failed: %v", err)
	}
	pruneIfDue(t, s, day)
	s.AssertRows("SELECT count(*) FROM ration.ledger", "1")
	s.Exec("UPDATE ration.pruned SET claimed_until = now()")
	pruneIfDue(t, s, day)
	s.AssertRows("SELECT count(*) FROM ration.ledger", "0")
}

func TestReplicaPrunesOnlyWithARetentionPeriod(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, historytest.DayAndCreditPolicy)
	historytest.SpendTokens(t, s, "alice", 10)
	s.AdvanceClock(300 * day)
	historytest.SpendTokens(t, s, "bob", 10)
	s.AdvanceClock(101 * day)
	s.RestartReplica(0)
	s.AssertRows("SELECT (SELECT count(*) FROM ration.ledger), claimed_until, completed_before FROM ration.pruned", "2||")

	s.AddReplica(func(config *server.Config) { config.Retention = 400 * day })
	s.WaitUntil("the prune has completed", func() bool { return s.Query("SELECT completed_before FROM ration.pruned") != "" })
	s.AssertRows("SELECT user_id FROM ration.ledger", "bob")
	historytest.AssertAuditPasses(t, s)

	if _, err := server.Start(t.Context(), server.Config{Retention: time.Hour}); err == nil || !strings.Contains(err.Error(), "shorter than 1d") {
		t.Errorf("a retention period of an hour gave %v", err)
	}
}
