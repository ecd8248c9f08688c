package server_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
)

// These tests cover the SQL views.

func TestViewsShowEveryWindowAtTheCurrentTime(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, `
limits:
  a-day: {per: user, unit: tokens, window: day, max: 1000}
  b-month: {unit: usd, window: month, max: 5}
  c-rolling: {per: [user, model], unit: tokens, window: rolling 50m, max: 1000}
  d-first: {per: user, unit: requests, window: first-use 2h, max: unlimited}
  e-refill: {per: user, unit: tokens, window: refill 1h, max: 600}
  f-slots: {per: model, unit: requests, window: in-flight, max: 9}
  g-credit: {per: user, unit: usd, window: lifetime, max: 1}
  h-size: {unit: tokens, window: request, max: 500}
prices: {small: {input: 1, output: 2}}`)
	quota := s.NewQuotaClient(0)
	reserve := func(requestID string) string {
		t.Helper()
		r, err := quota.Reserve(t.Context(), &rationv1.ReserveRequest{
			User: "alice", Labels: map[string]string{"model": "small"}, RequestId: requestID,
			Estimate: &rationv1.Usage{InputTokens: 100, OutputTokens: 100},
		})
		if err != nil || !r.GetGranted() {
			t.Fatalf("Reserve: %v, %v", r, err)
		}
		return r.GetReservationId()
	}
	settled, _ := reserve("first"), reserve("second")
	_, err := quota.Settle(t.Context(), &rationv1.SettleRequest{ReservationId: settled, Usage: &rationv1.Usage{InputTokens: 100, OutputTokens: 50}})
	if err != nil {
		t.Fatal(err)
	}
	s.AdvanceClock(5 * time.Minute)

	const usage = `SELECT limit_name, subject, to_char(window_start AT TIME ZONE 'UTC', 'MM-DD HH24:MI'),
		to_char(window_end AT TIME ZONE 'UTC', 'MM-DD HH24:MI'), used, reserved, max, unit FROM ration.usage ORDER BY 1`
	s.AssertRows(usage,
		`a-day|alice|03-10 00:00|03-11 00:00|150|200|1000|tokens`,
		`b-month||03-01 00:00|04-01 00:00|0.0002|0.0003|5|usd`,
		`c-rolling|["alice","small"]|03-10 11:15|03-10 12:05|150|200|1000|tokens`,
		`d-first|alice|03-10 12:00|03-10 14:00|1|1||requests`,
		`e-refill|alice|||100|200|600|tokens`,
		`f-slots|small|||0|1|9|requests`,
		`g-credit|alice|||0.0002|0.0003|1|usd`)
	s.AssertRows(`SELECT request_id, user_id, labels, caller, state, estimated_tokens, tokens, output_tokens, cost_usd, estimated,
		closed_at IS NULL FROM ration.ledger ORDER BY 1`,
		`first|alice|{"model": "small"}|backend|settled|200|150|50|0.0002|f|f`,
		`second|alice|{"model": "small"}|backend|open|200|||||t`)

	s.AdvanceClock(time.Hour)
	s.WaitForExpiry()
	s.AssertRows(`SELECT limit_name, used, reserved FROM ration.usage WHERE limit_name ~ '^[acef]' ORDER BY 1`,
		"a-day|350|0", "c-rolling|0|0", "e-refill|200|0", "f-slots|0|0")
	s.AssertRows(`SELECT kind, actor, detail->>'tokens' FROM ration.events ORDER BY at, kind`,
		"policy|operator|", "reserve|backend|200", "reserve|backend|200", "settle|backend|150", "expire|ration|200")
	s.AssertRows(`SELECT * FROM ration.daily_usage`, "2026-03-10|alice|2|350|0.0005")
}

func TestUsageViewShowsTheEffectiveMaximum(t *testing.T) {
	s := newScenario(t, "limits: {daily: {per: user, unit: requests, window: day, max: 3, plans: {pro: 100}}}")
	const usage = "SELECT used, max FROM ration.usage ORDER BY window_start"
	s.reserveAndSettle(1, alice)
	s.AdvanceClock(24 * time.Hour)
	s.reserveAndSettle(5, alice.withLabels("plan", "pro"))
	s.assertExhausted(alice, "daily")
	s.AssertRows(usage, "1|3", "5|3")

	s.requireNoError(getError(s.NewAdminClient(0).Override(t.Context(), &rationv1.OverrideRequest{Counter: aliceDaily, Change: &rationv1.OverrideRequest_Max{Max: 5}})))
	s.AssertRows(usage, "1|3", "5|5")
}

func TestUsageViewFindsOneSubjectByIndex(t *testing.T) {
	t.Parallel()
	pgtest.SkipOnCitus(t, "the plan is the worker's")
	s := rationtest.Start(t, "limits: {daily: {per: user, unit: tokens, window: day, max: 1000}}")
	s.Exec(`INSERT INTO ration.counters (limit_id, period, subject, revision)
		SELECT id, now - days * interval '1 day', 'user-' || n, 1
		FROM ration.limits, ration.clock, generate_series(1, 3) AS days, generate_series(1, 10000) AS n`)
	s.Exec("ANALYZE ration.counters")

	const query = "SELECT * FROM ration.usage WHERE limit_name = 'daily' AND subject = 'user-7'"
	s.AssertRows("SELECT count(*) FROM ("+query+") AS found", "3")
	s.AssertRows("SELECT count(*) FROM ration.usage", "30000")
	plan := s.Query("EXPLAIN (ANALYZE, BUFFERS) " + query)
	var pages int
	_, buffers, _ := strings.Cut(plan, "Buffers: ")
	// The index lookups read up to 74 pages, depending on the version of Postgres. A scan reads over
	// 900.
	if _, err := fmt.Sscanf(buffers, "shared hit=%d", &pages); err != nil || pages > 150 || strings.Contains(plan, "JIT") {
		t.Errorf("the query read %d pages (%v), expected at most 150 and no JIT:\n%s", pages, err, plan)
	}
}
