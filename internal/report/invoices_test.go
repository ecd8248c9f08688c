package report_test

import (
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/rationtest"
)

// A token costs 1 micro-dollar and has a price of 2, so the allowance is 500 tokens.
const accountsPolicy = `
account: org
limits:
  member: {per: [org, user], unit: usd, window: billing month, max: unlimited, markup: 100%}
  included: {per: org, unit: usd, window: billing month, plans: {pro: 0.002}, max: 0.001, markup: 100%}
  daily: {per: [user, org], unit: tokens, window: day, max: 5000}
  all: {unit: requests, window: lifetime, max: unlimited}` + prices

func newOrgLabels(org string) labels { return labels{"org": org, "model": "m"} }

func newIncludedCounter(org string) *rationv1.Counter {
	return &rationv1.Counter{Limit: "included", Labels: labels{"org": org}}
}

func newDate(month time.Month, day int) *timestamppb.Timestamp {
	return timestamppb.New(time.Date(2026, month, day, 0, 0, 0, 0, time.UTC))
}

func (s service) grantCredit(org string, microUSD int64) {
	mustSucceed(s.admin.Grant(s.t.Context(), &rationv1.GrantRequest{
		Counter: newIncludedCounter(org), Amount: 1000 * microUSD, RequestId: "to-" + org, Expiry: &rationv1.GrantRequest_NeverExpires{NeverExpires: true},
	}))
}

func (s service) pruneBefore(before *timestamppb.Timestamp) {
	drainStream(mustSucceed(s.admin.Prune(s.t.Context(), &rationv1.PruneRequest{Before: before})))
}

func drainStream[T any](stream grpc.ServerStreamingClient[T]) {
	for _, err := stream.Recv(); err != io.EOF; _, err = stream.Recv() { //nolint:errorlint // gRPC returns io.EOF unwrapped.
		mustSucceed(0, err)
	}
}

// listInvoices returns a line for each invoice of every page, with amounts in micro-dollars.
func (s service) listInvoices(r *rationv1.ListInvoicesRequest) string {
	var invoices []*rationv1.Invoice
	for isFirst := true; isFirst || r.GetPageToken() != ""; isFirst = false {
		page := mustSucceed(s.admin.ListInvoices(s.t.Context(), r))
		invoices, r.PageToken = append(invoices, page.GetInvoices()...), page.GetNextPageToken()
	}
	return formatLines(invoices, func(i *rationv1.Invoice) string {
		return fmt.Sprintf("%s %s..%s cost %d margin %d price %d = %d + %d + %d, held %d",
			i.GetAccount(), i.GetWindowStart().AsTime().Format("Jan2"), i.GetWindowEnd().AsTime().Format("Jan2"), i.GetCostNanousd()/1000,
			i.GetMarginNanousd()/1000, i.GetPrice()/1000, i.GetAllowance()/1000, i.GetCredit()/1000, i.GetOverage()/1000, i.GetReserved()/1000)
	})
}

// listUsage returns a line for each counter of every page, with usd in micro-dollars.
func (s service) listUsage(r *rationv1.ListUsageRequest) string {
	var counters []*rationv1.CounterUsage
	for isFirst := true; isFirst || r.GetPageToken() != ""; isFirst = false {
		page := mustSucceed(s.admin.ListUsage(s.t.Context(), r))
		counters, r.PageToken = append(counters, page.GetCounters()...), page.GetNextPageToken()
	}
	return formatLines(counters, func(u *rationv1.CounterUsage) string {
		l, scale := u.GetLimit(), int64(1)
		if l.GetUnit() == "usd" {
			scale = 1000
		}
		line := fmt.Sprintf("%s %s %d/%d unused %d", l.GetName(), u.GetSubject(), l.GetUsed()/scale, l.GetMax()/scale, u.GetUnusedAllowance()/scale)
		for _, credit := range l.GetCredits() {
			line += fmt.Sprintf(" %s=%d", credit.GetId(), credit.GetRemaining()/scale)
		}
		if u.GetOverride() != nil {
			line += fmt.Sprintf(" override=%d", u.GetOverride().GetMax()/scale)
		}
		return line
	})
}

func TestInvoiceFollowsChargesOnlyAndSurvivesPrune(t *testing.T) {
	s := startService(t, accountsPolicy)
	acme := newOrgLabels("acme")
	assertInvoice := func(description, expected string) {
		t.Helper()
		assertLines(t, description, s.listInvoices(&rationv1.ListInvoicesRequest{Account: "acme", At: newDate(time.March, 20)}), "acme Mar1..Apr1 "+expected)
	}
	assertInvoice("no calls", "cost 0 margin 0 price 0 = 0 + 0 + 0, held 0")
	s.grantCredit("acme", 600)
	s.recordTokens("ann", 400, acme)
	held := mustSucceed(s.quota.Reserve(t.Context(), &rationv1.ReserveRequest{
		User: "bob", Labels: acme, Estimate: &rationv1.Usage{Tokens: 300}, Ttl: durationpb.New(time.Minute),
	})).GetReservationId()
	assertInvoice("a hold on credit", "cost 400 margin 400 price 800 = 800 + 0 + 0, held 600")
	s.AssertRows("SELECT used, reserved, max FROM ration.usage WHERE subject = 'acme'", "0.0008|0.0006|0.0016")
	s.AssertRows("SELECT id, amount, allocated, remaining FROM ration.credits", "to-acme|0.0006|0.0004|0.0002")
	s.AssertRows("SELECT a ->> 'credit', a ->> 'amount', a ->> 'limit' FROM ration.events, jsonb_array_elements(detail -> 'allocations') AS a", "to-acme|0.0004|included")

	s.SetTime(newDate(time.April, 2).AsTime())
	s.WaitForExpiry()
	assertInvoice("expired", "cost 700 margin 700 price 1400 = 1000 + 400 + 0, held 0")
	mustSucceed(s.quota.Settle(t.Context(), &rationv1.SettleRequest{ReservationId: held, Usage: &rationv1.Usage{Tokens: 600}}))
	assertInvoice("settled late", "cost 1000 margin 1000 price 2000 = 1000 + 600 + 400, held 0")
	mustSucceed(s.admin.Correct(t.Context(), &rationv1.CorrectRequest{
		ReservationId: held, Reason: "too high", Change: &rationv1.CorrectRequest_Usage{Usage: &rationv1.Usage{Tokens: 500}},
	}))
	const final = "cost 900 margin 900 price 1800 = 1000 + 600 + 200, held 0"
	assertInvoice("corrected", final)
	s.AssertRows("SELECT state, requests, corrected FROM ration.ledger ORDER BY user_id", "settled|1|f", "settled|1|t")
	s.AssertRows("SELECT detail ->> 'reason' FROM ration.events WHERE kind = 'correct'", "too high")

	s.recordTokens("ann", 100, acme)
	mustSucceed(s.admin.Adjust(t.Context(), &rationv1.AdjustRequest{Counter: newIncludedCounter("acme"), Used: new(int64(900_000))}))
	const april = "acme Apr1..May1 cost 100 margin 100 price 200 = 200 + 0 + 0, held 0"
	assertLines(t, "adjusted", s.listInvoices(&rationv1.ListInvoicesRequest{}), april)

	s.SetTime(newDate(time.December, 1).AsTime().AddDate(3, 0, 0))
	for range 2 {
		s.pruneBefore(timestamppb.New(s.Now()))
		s.AssertRows("SELECT count(*) FROM ration.usage WHERE account IS NOT NULL UNION ALL SELECT count(*) FROM ration.account_spend_by_user", "0", "0")
		assertLines(t, "pruned", s.listInvoices(&rationv1.ListInvoicesRequest{Ended: &rationv1.TimeRange{}}), "acme Mar1..Apr1 "+final, april)
	}
	s.AssertRows("SELECT window_end::date, cost_usd, price, margin_usd, allowance, credit, overage FROM ration.invoices WHERE limit_name = 'included' ORDER BY 1",
		"2026-04-01|0.0009|0.0018|0.0009|0.001|0.0006|0.0002", "2026-05-01|0.0001|0.0002|0.0001|0.0002|0|0")
	page := mustSucceed(s.admin.ListUsage(t.Context(), &rationv1.ListUsageRequest{Account: "acme", At: newDate(time.March, 20)}))
	if len(page.GetCounters()) > 0 || page.GetPrunedBefore() == nil {
		t.Errorf("a pruned window is listed as %v, expected no counter and pruned_before", page)
	}
	s.ApplyPolicy("limits: {}")
	assertLines(t, "the limit is removed", s.listInvoices(&rationv1.ListInvoicesRequest{Limit: "included", At: newDate(time.April, 9)}), april)
}

func TestReportsOfAccountsWithTheirOwnWindows(t *testing.T) {
	s := startService(t, accountsPolicy)
	mustSucceed(s.admin.SetAccount(t.Context(), &rationv1.SetAccountRequest{Account: "b", BillingAnchor: new("2026-01-05"), Plan: new("pro")}))
	s.grantCredit("b", 50)
	s.grantCredit("idle", 70)
	for _, org := range []string{"c", "b", "a", `a"`} {
		s.recordTokens("ann", 100, newOrgLabels(org))
	}
	s.recordTokens("bob", 200, labels{"org": "b", "model": "other"})
	s.SetTime(newDate(time.April, 3).AsTime())
	s.recordTokens("ann", 10, newOrgLabels("c"))
	s.reserveTokens("bob", 9000, newOrgLabels("b"))
	mustSucceed(s.admin.Override(t.Context(), &rationv1.OverrideRequest{Counter: newIncludedCounter("a"), Change: &rationv1.OverrideRequest_Max{Max: 7000}}))

	const march, windowOfB = " Mar1..Apr1 cost 100 margin 100 price 200 = 200 + 0 + 0, held 0", "b Mar5..Apr5 cost 300 margin 300 price 600 = 600 + 0 + 0, held 0"
	const april = "c Apr1..May1 cost 10 margin 10 price 20 = 20 + 0 + 0, held 0"
	for _, size := range []int32{1, 2, 0} {
		listEnded := func(since, until time.Month) string {
			return s.listInvoices(&rationv1.ListInvoicesRequest{PageSize: size, Ended: &rationv1.TimeRange{Since: newDate(since, 1), Until: newDate(until, 1)}})
		}
		assertLines(t, "present invoices", s.listInvoices(&rationv1.ListInvoicesRequest{PageSize: size}), windowOfB, april)
		assertLines(t, "ended in March", listEnded(time.March, time.April), "a"+march, `a"`+march, "c"+march)
		assertLines(t, "ended in April", listEnded(time.April, time.May), windowOfB, april)
		assertLines(t, "ended in either", listEnded(time.March, time.May), "a"+march, `a"`+march, windowOfB, "c"+march, april)

		assertLines(t, "present counters", s.listUsage(&rationv1.ListUsageRequest{PageSize: size}),
			`member ["b","ann"] 200/0 unused 0`, `member ["b","bob"] 400/0 unused 0`, `member ["c","ann"] 20/0 unused 0`,
			"included b 600/2050 unused 1400 to-b=50", "included c 20/1000 unused 980",
			"included a 0/7 unused 7 override=7", "included idle 0/1070 unused 1000 to-idle=70",
			`daily ["ann","c"] 10/5000 unused 4990`, "all  6/0 unused 0")
		assertLines(t, "an account's past", s.listUsage(&rationv1.ListUsageRequest{PageSize: size, Account: "a", At: timestamppb.New(rationtest.StartTime)}),
			`member ["a","ann"] 200/0 unused 0`, "included a 200/1000 unused 800", `daily ["ann","a"] 100/5000 unused 4900`)
		assertLines(t, "a user", s.listUsage(&rationv1.ListUsageRequest{PageSize: size, User: "bob"}), `member ["b","bob"] 400/0 unused 0`)
	}

	formatPriced := func(s *rationv1.Spender) string {
		return fmt.Sprint(formatSpender(s), "|", s.GetSpend().GetPriceNanousd())
	}
	rank := func(r *rationv1.TopRequest) string { return formatLines(s.getTop(r).GetSpenders(), formatPriced) }
	assertLines(t, "users", rank(&rationv1.TopRequest{Account: "b"}), "user=bob|1|200|200000|400000", "user=ann|1|100|100000|200000")
	assertLines(t, "a user's models", rank(&rationv1.TopRequest{Account: "b", User: "ann"}), "model=m|1|100|100000|200000")
	assertLines(t, "past models", rank(&rationv1.TopRequest{Account: "c", By: "model", At: newDate(time.March, 2)}), "model=m|1|100|100000|200000")
	e := mustSucceed(s.admin.Explain(t.Context(), &rationv1.ExplainRequest{Account: "b"}))
	assertLines(t, "explain", fmt.Sprint(e.GetRefusals()[0].GetUser(), " ", len(e.GetLimits()), " ", e.GetLimits()[0].GetName(), " ", formatSpend(e.GetMonth().GetTotal())),
		"bob 2 included 2|300|300000")

	for expected, err := range map[string]error{
		`limit has the window "day"`:   getError(s.admin.ListInvoices(t.Context(), &rationv1.ListInvoicesRequest{Limit: "daily"})),
		"page_token is malformed":      getError(s.admin.ListInvoices(t.Context(), &rationv1.ListInvoicesRequest{PageToken: "x"})),
		"at cannot be combined":        getError(s.admin.ListInvoices(t.Context(), &rationv1.ListInvoicesRequest{At: newDate(1, 1), Ended: &rationv1.TimeRange{}})),
		"does not count per account":   getError(s.admin.ListUsage(t.Context(), &rationv1.ListUsageRequest{Limit: "all", Account: "a"})),
		"keeps only its present usage": getError(s.admin.ListUsage(t.Context(), &rationv1.ListUsageRequest{Limit: "all", At: newDate(1, 1)})),
		`by must be "user" or "model"`: getError(s.admin.Top(t.Context(), &rationv1.TopRequest{Account: "a", By: "feature"})),
	} {
		if !strings.Contains(fmt.Sprint(err), expected) {
			t.Errorf("got the error %v, expected %q", err, expected)
		}
	}
}

func getError[T any](_ T, err error) error { return err }

func TestAccountsThatAreUsersAndHaveNoBillingLimit(t *testing.T) {
	s := startService(t, "account: user\nlimits: {prepaid: {per: user, unit: usd, window: lifetime, max: 1}}"+prices)
	s.recordTokens("ann", 100, labels{"model": "m"})
	s.recordTokens("bob", 5, labels{"model": "m"})
	assertLines(t, "models", formatLines(s.getTop(&rationv1.TopRequest{Account: "ann"}).GetSpenders(), formatSpender), "model=m|1|100|100000")
	assertLines(t, "users", formatLines(s.getTop(&rationv1.TopRequest{Account: "ann", By: "user"}).GetSpenders(), formatSpender), "user=ann|1|100|100000")
	s.AssertRows("SELECT count(*) FROM ration.account_spend_by_user", "0")
	if err := getError(s.admin.ListInvoices(t.Context(), &rationv1.ListInvoicesRequest{})); !strings.Contains(fmt.Sprint(err), "window: billing month") {
		t.Errorf("got the error %v, expected advice to add a billing limit", err)
	}
}
