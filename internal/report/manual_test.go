package report_test

import (
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	rationv1 "github.com/ration/ration/gen/ration/v1"
)

func TestDocumentedQueriesAndColumnsMatchViews(t *testing.T) {
	s := startService(t, `
limits:
  daily: {per: user, unit: tokens, window: day, max: 1000}
  trial: {per: user, unit: tokens, window: day, max: 500, shadow: true}
prices: {'*': {input: 1, output: 1}}`)
	acme := labels{"tenant": "acme", "model": "m"}
	s.reserveTokens("bob", 100, acme) // left to expire
	s.AdvanceClock(30 * 24 * time.Hour)
	s.WaitForExpiry()
	r := mustSucceed(s.quota.Reserve(t.Context(), &rationv1.ReserveRequest{
		User: "alice", Labels: acme, RequestId: "question-1", Estimate: &rationv1.Usage{Tokens: 1000},
	}))
	mustSucceed(s.quota.Settle(t.Context(), &rationv1.SettleRequest{ReservationId: r.GetReservationId(), Usage: &rationv1.Usage{Tokens: 900}}))
	s.getOverview("") // writes the refusals

	page := string(mustSucceed(os.ReadFile("../../docs/rows.md")))
	expectedRows := []string{
		"m|900|0.0009",
		"acme|m|1|100|0.0001",
		"|900|0|1000\ntrial|",
		"question-1|settled|900|0.0009",
		"",
		"acme|1|100|0.0001",
		"2026-04-09|1|900|0.0009",
		"daily|alice|900|1000\ntrial|alice|900|500",
		"{100,900,900}",
		"backend|0.90",
		"backend|1|0.0001",
		"trial|1|1",
		"reserve|backend|1000\nsettle|backend|900",
		"|operator|policy|",
	}
	queries := regexp.MustCompile("(?s)```sql\n(.*?)```").FindAllStringSubmatch(page, -1)
	if len(queries) != len(expectedRows) {
		t.Fatalf("the page has %d queries, and this test %d expected results", len(queries), len(expectedRows))
	}
	for i, query := range queries {
		if actual := s.Query(query[1]); !strings.Contains(actual, expectedRows[i]) || strings.Count(actual, "\n") != strings.Count(expectedRows[i], "\n") {
			t.Errorf("%sgot:\n%s\nexpected:\n%s", query[1], actual, expectedRows[i])
		}
	}

	sumsIntroduction := regexp.MustCompile(`## Sums[^#]*`).FindString(page)
	for _, view := range []string{
		"usage", "ledger", "open_reservations", "events", "daily_usage", "hourly_usage", "daily_label_usage", "monthly_label_usage",
		"credits", "invoices", "active_overrides", "active_pauses", "denials",
	} {
		_, section, _ := strings.Cut(page, "## ration."+view+"\n")
		if section, _, _ = strings.Cut(section, "\n##"); strings.HasSuffix(view, "_usage") {
			section += sumsIntroduction
		}
		columns := s.Query("SELECT attname FROM pg_attribute WHERE attrelid = $1::text::regclass", "ration."+view)
		for column := range strings.FieldsSeq(columns) {
			if !strings.Contains(section, "`"+column+"`") {
				t.Errorf("the page lacks the column %s of ration.%s", column, view)
			}
		}
	}
}
