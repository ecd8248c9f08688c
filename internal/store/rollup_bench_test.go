package store_test

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
)

// BenchmarkRollup queues about 30 seconds of charges in each iteration, and sums them.
// Go and Postgres take turns, so on an idle machine the times are their CPU time together.
func BenchmarkRollup(b *testing.B) {
	const batchSize = 64
	constantLabels := map[string]string{"plan": "pro", "model": "large", "feature": "chat"}
	newOrgLabels := func(user int) map[string]string {
		return map[string]string{"plan": "pro", "model": "large", "org": fmt.Sprint("org-", user)}
	}
	for _, w := range []struct {
		name                   string
		userCount, chargeCount int
		getLabels              func(user int) map[string]string
		account                string // the policy's key, if it has one
	}{
		{"headline", 100_000, 1_050_000, func(int) map[string]string { return constantLabels }, ""},
		{"million-users", 1_000_000, 250_000, func(int) map[string]string { return constantLabels }, ""},
		{"million-user-accounts", 1_000_000, 250_000, func(int) map[string]string { return constantLabels }, "user"},
		{"million-labels", 1_000_000, 250_000, newOrgLabels, ""},
		{"million-label-accounts", 1_000_000, 250_000, newOrgLabels, "org"},
		{"large", 1_000_000, 480_000, func(user int) map[string]string {
			return map[string]string{
				"plan": "pro", "model": fmt.Sprint("small-", rand.IntN(20)), "feature": fmt.Sprint("feature-", rand.IntN(50)), "tenant": fmt.Sprint("tenant-", user%5000),
			}
		}, ""},
	} {
		b.Run(w.name, func(b *testing.B) {
			s := rationtest.New(b, pgtest.NewDatabase(b), "")
			now := dbtime.FromStd(rationtest.StartTime)
			timeWrite := func(deltas []quota.ChargeDelta) time.Duration {
				startedAt := time.Now()
				tx, err := s.Store.Begin(b.Context(), store.Unlocked)
				requireNoError(b, err)
				defer tx.Close(b.Context())
				// Without events, only AssumedNewIDs makes Write call Postgres.
				_, err = tx.Write(b.Context(), nil, &quota.Decision{At: now, ChargeDeltas: deltas, AssumedNewIDs: []quota.ID{{1}}})
				requireNoError(b, err)
				return time.Since(startedAt)
			}
			var queueTime, rollupTime time.Duration
			for b.Loop() {
				deltas := make([]quota.ChargeDelta, batchSize)
				for range w.chargeCount / batchSize {
					for i := range deltas {
						user := rand.IntN(w.userCount)
						deltas[i] = quota.ChargeDelta{
							CreatedAt: now, User: fmt.Sprint("user-", user), Labels: w.getLabels(user), Actor: "backend", Requests: 1, Tokens: 850, CostNanoUSD: 12_750_000,
						}
						addAccountDeltas(&deltas[i], w.account)
					}
					queueTime += timeWrite(deltas) - timeWrite(nil)
				}
				startedAt := time.Now()
				waitForRollup(b, s)
				rollupTime += time.Since(startedAt)
			}
			b.ReportMetric(queueTime.Seconds()*1e6/float64(b.N*w.chargeCount), "queue-µs/charge")
			b.ReportMetric(rollupTime.Seconds()*1e6/float64(b.N*w.chargeCount), "rollup-µs/charge")
		})
	}
}

// addAccountDeltas adds what a policy with that account label and one billing limit does.
func addAccountDeltas(charge *quota.ChargeDelta, label string) {
	delta := quota.AccountDelta{Account: charge.Labels[label], User: charge.User, Period: charge.CreatedAt, Spend: charge.Spend, Price: charge.CostNanoUSD}
	if label == "user" {
		delta.Account, delta.User = charge.User, ""
	}
	if label != "" {
		charge.AccountDeltas = []quota.AccountDelta{delta, delta}
		charge.AccountDeltas[0].Limit = 1
	}
}
