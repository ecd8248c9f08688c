package store_test

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
)

func TestInvoicesMatchCountersBetweenAllStepsOfInterruptedRollups(t *testing.T) {
	t.Parallel()
	s := rationtest.New(t, pgtest.NewDatabase(t), `
account: org
limits:
  included: {per: org, unit: usd, window: billing month, max: unlimited, markup: 30%}
  member: {per: [org, user], unit: usd, window: billing month, max: unlimited, markup: 30%}
  large: {per: org, unit: tokens, window: billing day, max: unlimited, when: {model: large}}
prices: {'*': {input: 1, output: 1}}`)
	random := rand.New(rand.NewPCG(1, 0))
	for i := range 12 {
		s.SetTime(time.Date(2026, time.March, 31, 3*i, 0, 0, 0, time.UTC))
		labels := map[string]string{"org": []string{"a", "ab", "é"}[random.IntN(3)], "model": []string{"small", "large"}[random.IntN(2)]}
		call := newRecord(fmt.Sprint("u", random.IntN(2)), labels, quota.Usage{Input: 1 + random.Int64N(99)})
		call.AccountID = labels["org"]
		requireNoError(t, decideBatch(t, s.Store, store.Unlocked, call)())
	}
	const counters = "SELECT account, limit_name, window_start, sum(used) FROM ration.usage GROUP BY 1, 2, 3 ORDER BY 1, 2, 3"
	const invoices = "SELECT account, limit_name, window_start, price FROM ration.invoices ORDER BY 1, 2, 3"
	expected := s.Query("SELECT account, limit_name, window_start, trim_scale(sum) FROM (" + counters + ") AS c")
	for s.Query("SELECT count(*) FROM ration.rollup_queue") != "0" {
		s.Exec("UPDATE ration.rollup_state SET lease_renewed_at = 'epoch'")
		runStep, err := s.Store.AcquireSmallRollup(t.Context())
		requireNoError(t, err)
		for stepCount, isDone := 0, false; stepCount < 9 && !isDone; stepCount++ {
			isDone, err = runStep(t.Context())
			requireNoError(t, err)
			if actual := s.Query(invoices); actual != expected || actual == "" {
				t.Fatalf("the invoices are:\n%s\nexpected the counters:\n%s", actual, expected)
			}
		}
	}
	for _, table := range []string{"account_spend_by_day", "account_spend_by_user"} {
		s.AssertRows("SELECT sum(requests), sum(tokens) FROM ration."+table+" WHERE 0 = ANY (limit_ids)", s.Query("SELECT sum(requests), sum(tokens) FROM ration.ledger"))
	}
}
