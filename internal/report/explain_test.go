package report_test

import (
	"fmt"
	"log/slog"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/engine"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/report"
	"github.com/ration/ration/internal/testing/rationtest"
)

const explainPolicy = `
limits:
  daily: {per: user, unit: tokens, window: day, timezone: Asia/Tokyo, max: 10, plans: {pro: 1000}}
  trial: {per: user, unit: usd, window: month, max: 0.0005, shadow: true}` + prices

func formatRefusal(r *rationv1.Refusal) string {
	return fmt.Sprintf("%s %s %s shadow=%t ×%d: %d %s on %d+%d of %d", r.GetAt().AsTime().Format(time.TimeOnly),
		r.GetLimit(), r.GetReason(), r.GetShadow(), r.GetCount(), r.GetCost(), r.GetUnit(), r.GetUsed(), r.GetReserved(), r.GetMax())
}

func formatLimit(l *rationv1.LimitStatus) string {
	return fmt.Sprintf("%s %d+%d/%d", l.GetName(), l.GetUsed(), l.GetReserved(), l.GetMax())
}

func TestExplainReportsRefusalsAndSpending(t *testing.T) {
	s := startService(t, explainPolicy)
	newProLabels := func(model string) labels { return labels{"plan": "pro", "model": model} }
	s.recordTokens("alice", 7, newProLabels("yesterday's"))
	s.AdvanceClock(4 * time.Hour) // past midnight in Tokyo
	s.recordTokens("alice", 900, newProLabels("large"))
	s.recordTokens("alice", 50, newProLabels("small"))
	s.recordTokens("bob", 1, newProLabels("small"))
	s.reserveTokens("alice", 60, newProLabels("small"))
	s.explainUser("alice") // writes the row that the next refusal adds to
	s.AdvanceClock(time.Second)
	s.reserveTokens("alice", 70, newProLabels("small"))
	s.AdvanceClock(time.Minute)
	for _, user := range []string{"alice", "bob"} {
		mustSucceed(s.admin.Pause(t.Context(), &rationv1.PauseRequest{Selector: &rationv1.Selector{User: user}}))
	}
	s.reserveTokens("alice", 1, newProLabels("small"))

	e := s.explainUser("alice")
	assertLines(t, "refusals", formatLines(e.GetRefusals(), formatRefusal),
		"16:01:01  REASON_PAUSED shadow=false ×1: 0  on 0+0 of 0",
		"16:00:01 daily REASON_EXHAUSTED shadow=false ×2: 70 tokens on 950+0 of 1000",
		"16:00:01 trial REASON_EXHAUSTED shadow=true ×2: 70000 usd on 957000+0 of 500000")
	before := e.GetBeforeRefusal()
	assertLines(t, "the window", fmt.Sprint(before.GetLimit(), " ", before.GetStart().AsTime().Hour(), before.GetEnd().AsTime().Hour()), "daily 15 17")
	assertLines(t, "spent in it", formatLines(before.GetLabels(), formatSpender),
		"caller=backend|2|950|950000", "model=large|1|900|900000", "model=small|1|50|50000", "plan=pro|2|950|950000")
	assertLines(t, "spent in the month", formatSpend(e.GetMonth().GetTotal()), "3|957|957000")
	assertLines(t, "limits", formatLines(e.GetLimits(), formatLimit), "daily 950+0/1000", "trial 957000+0/500000")
	assertLines(t, "pauses", formatLines(e.GetPauses(), (*rationv1.Selector).GetUser), "alice")
	s.AssertRows(`SELECT to_char(minute AT TIME ZONE 'UTC', 'HH24:MI:SS'), user_id, limit_name, reason, shadow, count, cost, used, reserved, max, unit
		FROM ration.denials ORDER BY 1, 3`,
		"16:00:00|alice|daily|exhausted|f|2|70|950|0|1000|tokens",
		"16:00:00|alice|trial|exhausted|t|2|0.00007|0.000957|0|0.0005|usd",
		"16:01:00|alice||paused|f|1|||||")

	earlier := mustSucceed(s.admin.Explain(t.Context(), &rationv1.ExplainRequest{User: "alice", At: timestamppb.New(rationtest.StartTime)}))
	assertLines(t, "before any refusal", formatLines(earlier.GetRefusals(), formatRefusal)+formatSpend(earlier.GetMonth().GetTotal()), "1|7|7000")
	unknownUser := s.explainUser("nobody")
	assertLines(t, "an unknown user", formatLines(unknownUser.GetLimits(), formatLimit)+formatSpend(unknownUser.GetMonth().GetTotal()), "0|0|0")
}

func TestExplainReadsOnlyLatestHoursOfUserWithManyRows(t *testing.T) {
	s := startService(t, unlimitedPolicy)
	for range 3 {
		s.AdvanceClock(time.Hour)
		s.recordTokens("robot", 1, labels{"model": "m"})
	}
	month := func() string {
		m := s.explainUser("robot").GetMonth()
		return fmt.Sprint(m.GetStart().AsTime().Format("2 15:04 "), m.GetPartial(), m.GetTotal().GetTokens())
	}
	assertLines(t, "a small user", month(), "1 00:00 false 3")
	s.Exec(`INSERT INTO ration.user_spend_by_hour (day, hour, user_id, labels_hash, labels, requests, tokens, cost_nanousd)
		SELECT '2026-03-10', '2026-03-10 13:00Z', 'robot', gen_random_uuid(), '{}', 1, 1, 0 FROM generate_series(1, 50000)`)
	assertLines(t, "a user with many rows", month(), "10 14:00 true 2")
}

func TestRefusalsAreFlushedPeriodicallyAndAtShutdown(t *testing.T) {
	s := startService(t, explainPolicy)
	const count = "SELECT sum(count) FROM ration.denials"
	s.reserveTokens("alice", 11, labels{"model": "m"})
	s.WaitUntil("the refusal is written", func() bool { return s.Query(count) == "1" })
	s.reserveTokens("alice", 11, labels{"model": "m"})
	s.StopReplica(0)
	s.AssertRows(count, "2")
}

func TestRefusalBufferOverflowKeepsExactTotal(t *testing.T) {
	s := startService(t, "")
	r := report.New(s.Store, slog.New(slog.DiscardHandler))
	decision := &quota.Decision{At: dbtime.FromStd(s.Now())}
	for i := range 200_000 {
		decision.Refusals = append(decision.Refusals, quota.Refusal{User: fmt.Sprint(i), Reason: quota.Paused})
	}
	r.ObserveBatch(engine.Outcome{Decision: decision})

	s.Exec("ALTER TABLE ration.refusals ADD CONSTRAINT broken CHECK (false)")
	mustSucceed(r.ExplainUser(t.Context(), "0", 0))
	s.Exec("ALTER TABLE ration.refusals DROP CONSTRAINT broken")

	mustSucceed(r.ExplainUser(t.Context(), "0", 0))
	s.AssertRows("SELECT count(*) FROM ration.denials", "500")
	r.Close()
	s.AssertRows("SELECT count(*), count(user_id), sum(count) FROM ration.denials", "5000|4999|200000")
	assertLines(t, "the total", fmt.Sprint(s.getOverview("").GetRefusals()[0].GetCount()), "200000")
}
