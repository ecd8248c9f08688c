package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	rationv1 "github.com/ration/ration/gen/ration/v1"
)

const accountCount = 1_000_000

// accountsPolicy is the standard policy, with the per-user limit as a paid plan.
const accountsPolicy = `
account: user
prices:
  large: {input: 3, output: 15}
limits:
  per-user: {per: user, unit: usd, window: billing month, plans: {pro: 100000, prepaid: 0}, per_seat: true, markup: 30%}
  all-tokens: {unit: tokens, window: month, max: 1000000000000000}`

// accountLabels has no plan, so that each call takes its account's.
var accountLabels = map[string]string{"model": "large", "feature": "chat"}

func addAccountScenarios(add addScenario) {
	onPlan := func(plan string, userCount int) func(*scenario) {
		return func(s *scenario) {
			s.policy, s.users, s.accountPlan = accountsPolicy, userCount, plan
		}
	}
	standardUserCount := newStandardWorkload().users
	add("accounts", "A million accounts on billing months, of which 100,000 call", onPlan("pro", standardUserCount), target{"client", 0.85})
	add("credit", "The same, and every call spends credit", onPlan("prepaid", standardUserCount), target{"client", 0.6})
	add("million-users", "A million users who all call", func(s *scenario) { s.users = accountCount }, target{"client", 0})
	add("million-accounts", "A million accounts that all call", onPlan("pro", accountCount), target{"million-users", 0.85}, target{"client", 0})
}

// createAccounts imports an account for each of a million users, with anchors all over the month.
// On the plan "prepaid", it gives credit to those who call.
func createAccounts(ctx context.Context, t *trial) error {
	const rowsPerPart = 5000
	zones := [...]string{"UTC", "America/New_York", "Europe/Berlin", "Asia/Tokyo"}
	part := []byte("account,plan,seats,billing_anchor,timezone\n")
	for n := range accountCount {
		anchor := time.Date(2026, time.January, 1, 0, 0, 2*n, 0, time.UTC).Format("2006-01-02T15:04:05")
		if part = fmt.Appendf(part, "%s,%s,%d,%s,%s\n", formatUserName(n), t.accountPlan, 1+n%50, anchor, zones[n%len(zones)]); (n+1)%rowsPerPart > 0 {
			continue
		}
		if _, err := t.admin.UploadAccounts(ctx, &rationv1.UploadAccountsRequest{UploadId: "bench", PartNumber: int32(n/rowsPerPart + 1), Data: part}); err != nil {
			return err
		}
		part = part[:0]
	}
	stream, err := t.admin.ImportAccounts(ctx, &rationv1.ImportAccountsRequest{UploadId: "bench", PartCount: accountCount / rowsPerPart})
	for err == nil {
		_, err = stream.Recv()
	}
	if !errors.Is(err, io.EOF) {
		return err
	}
	if t.accountPlan != "prepaid" {
		return nil
	}
	return t.callForEachUser(ctx, func(ctx context.Context, _ *caller, n int) error {
		_, err := t.admin.Grant(ctx, &rationv1.GrantRequest{
			Counter: &rationv1.Counter{Limit: "per-user", User: formatUserName(n)}, Amount: 1e14,
			RequestId: "payment", Expiry: &rationv1.GrantRequest_NeverExpires{NeverExpires: true},
		})
		return err
	})
}
