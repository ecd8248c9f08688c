package report_test

import (
	"fmt"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/rationtest"
)

const seatsPolicy = `
account: org
limits:
  included: {per: org, unit: tokens, window: billing month, max: 10, plans: {pro: 100}, per_seat: true}
  member: {per: [org, user], unit: tokens, window: lifetime, max: 5000}`

func (s service) setAccount(r *rationv1.SetAccountRequest) {
	mustSucceed(s.admin.SetAccount(s.t.Context(), r))
}

func (s service) importAccounts(csv string) {
	drainStream(mustSucceed(s.admin.ImportAccounts(s.t.Context(), &rationv1.ImportAccountsRequest{Csv: []byte(csv)})))
}

// assertMaximums checks the maximums of included and member that GetStatus and ration.usage have for ann in acme.
func (s service) assertMaximums(description string, included, member int64) {
	s.t.Helper()
	expected := fmt.Sprintf("%d|%d", included, member)
	limits := mustSucceed(s.quota.GetStatus(s.t.Context(), &rationv1.GetStatusRequest{User: "ann", Labels: labels{"org": "acme"}})).GetLimits()
	assertLines(s.t, description+", in GetStatus", fmt.Sprintf("%d|%d", limits[0].GetMax(), limits[1].GetMax()), expected)
	assertLines(s.t, description+", in ration.usage", s.Query(`SELECT string_agg(max::text, '|' ORDER BY limit_name) FROM ration.usage
		WHERE account = 'acme' AND coalesce(window_end > (SELECT now FROM ration.clock), true)`), expected)
}

func TestUsageViewAgreesWithGetStatus(t *testing.T) {
	s := startService(t, seatsPolicy)
	ctx, acme := t.Context(), labels{"org": "acme"}
	s.recordTokens("bob", 7, nil)
	s.AssertRows("SELECT subject, used FROM ration.usage WHERE account IS NULL ORDER BY limit_name", "|7", `["","bob"]|7`)
	s.recordTokens("ann", 5, acme)
	s.setAccount(&rationv1.SetAccountRequest{Account: "acme", Plan: new("pro"), Seats: new(int64(3))})
	s.assertMaximums("after an upgrade", 300, 5000)
	s.importAccounts("account,seats,max.member\nacme,2,700\n")
	s.assertMaximums("after an import", 200, 700)

	s.recordTokens("ann", 45, acme)
	mustSucceed(s.admin.RemoveAccount(ctx, &rationv1.RemoveAccountRequest{Account: "acme"}))
	s.assertMaximums("after a removal", 10, 5000)
	s.grantCredit("acme", 1)
	s.assertMaximums("with credit", 1050, 5000)
	mustSucceed(s.admin.Revoke(ctx, &rationv1.RevokeRequest{Counter: newIncludedCounter("acme"), Id: "to-acme"}))
	s.assertMaximums("with revoked credit", 50, 5000)
	s.AssertRows("SELECT amount, remaining, revoked_at IS NOT NULL FROM ration.credits", "1000|0|t")
	s.AssertRows("SELECT detail ->> 'id', detail ->> 'amount' FROM ration.events WHERE kind = 'revoke'", "to-acme|1000")
}

func TestEndedWindowHasTheAccountsLastMaximum(t *testing.T) {
	s := startService(t, seatsPolicy)
	ctx, acme := t.Context(), labels{"org": "acme"}
	s.grantCredit("acme", 1)
	s.SetTime(newDate(time.March, 31).AsTime())
	held := mustSucceed(s.quota.Reserve(ctx, &rationv1.ReserveRequest{
		User: "ann", Labels: acme, Estimate: &rationv1.Usage{Tokens: 10}, Ttl: durationpb.New(48 * time.Hour),
	})).GetReservationId()
	s.setAccount(&rationv1.SetAccountRequest{Account: "acme", Plan: new("pro")})
	s.SetTime(newDate(time.April, 1).AsTime())
	s.setAccount(&rationv1.SetAccountRequest{Account: "acme", Seats: new(int64(9))})

	mustSucceed(s.quota.Settle(ctx, &rationv1.SettleRequest{ReservationId: held, Usage: &rationv1.Usage{Tokens: 30}}))
	s.AssertRows("SELECT price, allowance, credit FROM ration.invoices", "30|30|0")
	march := &rationv1.ListUsageRequest{Limit: "included", Account: "acme", At: timestamppb.New(rationtest.StartTime)}
	assertLines(t, "what a rollover grants", s.listUsage(march), "included acme 30/100 unused 70")

	mustSucceed(s.admin.Correct(ctx, &rationv1.CorrectRequest{ReservationId: held, Reason: "empty", Change: &rationv1.CorrectRequest_Void{Void: true}}))
	s.AssertRows("SELECT state, requests, tokens, corrected FROM ration.ledger", "refunded|0|0|t")
	s.AssertRows("SELECT detail ->> 'reason' FROM ration.events WHERE kind = 'void'", "empty")
	s.AssertRows("SELECT count(*) FROM ration.invoices", "0")
}

func TestRepeatedImportUpdatesTheCountersThatAnInterruptedOneLeft(t *testing.T) {
	s := startService(t, seatsPolicy)
	s.recordTokens("ann", 5, labels{"org": "acme"})
	const csv = "account,plan,billing_anchor\nacme,pro,2026-01-25\n"
	s.Exec("ALTER TABLE ration.counters ADD CONSTRAINT rejects_updates CHECK (false) NOT VALID")
	s.importAccounts(csv)
	s.Exec("ALTER TABLE ration.counters DROP CONSTRAINT rejects_updates")
	s.importAccounts(csv)
	s.AssertRows("SELECT window_end::date, max FROM ration.usage WHERE limit_name = 'included'", "2026-03-25|100")
}
