package grpcapi_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/demo"
	"github.com/ration/ration/internal/testing/rationtest"
)

const exhausted = rationv1.Reason_REASON_EXHAUSTED

// assertFormatted compares the results of format for each of values with expected.
func assertFormatted[T any](t *testing.T, name string, values []T, format func(T) string, expected ...string) {
	t.Helper()
	var actual []string
	for _, value := range values {
		actual = append(actual, format(value))
	}
	if !slices.Equal(actual, expected) {
		t.Errorf("%s: got\n%s\nexpected\n%s", name, strings.Join(actual, "\n"), strings.Join(expected, "\n"))
	}
}

func formatCounterName(c *rationv1.Counter) string {
	return fmt.Sprintf("%s(%s %s)", c.GetLimit(), c.GetUser(), strings.TrimPrefix(fmt.Sprint(c.GetLabels()), "map"))
}

// formatOffset returns how long after the test's start t is.
func formatOffset(t *timestamppb.Timestamp) string {
	if t == nil {
		return "never"
	}
	return t.AsTime().Sub(rationtest.StartTime).Truncate(time.Hour).String()
}

func formatCounterStatus(c *rationv1.CounterStatus) string {
	l := c.GetLimit()
	return fmt.Sprintf("%s %d/%d %s", formatCounterName(c.GetCounter()), l.GetUsed()+l.GetReserved(), l.GetMax(), formatOffset(l.GetResetsAt()))
}

func formatRefusal(r *rationv1.Refusal) string {
	return fmt.Sprintf("%s %s %s", r.GetUser(), formatCounterName(r.GetCounter()), formatOffset(r.GetRetryAt()))
}

func formatSelector(s *rationv1.Selector) string { return fmt.Sprint(s.GetUser(), s.GetLabels()) }

func (o operator) getUser(user string) *rationv1.GetCustomerResponse {
	return requireSuccess(o.admin.GetCustomer(o.t.Context(), &rationv1.GetCustomerRequest{Customer: &rationv1.GetCustomerRequest_User{User: user}}))
}

func (o operator) getAccount(account string) *rationv1.GetCustomerResponse {
	return requireSuccess(o.admin.GetCustomer(o.t.Context(), &rationv1.GetCustomerRequest{Customer: &rationv1.GetCustomerRequest_Account{Account: account}}))
}

func TestCustomerHasTheLimitsAndPausesOfItsCalls(t *testing.T) {
	o := startOperator(t, `limits:
  tenant: {per: tenant, unit: requests, window: day, max: 2}
  by-model: {per: [user, model], unit: requests, window: rolling 50h, max: 1}
  other-feature: {per: user, when: {feature: images}, unit: requests, window: day, max: 9}
`)
	small, large := map[string]string{"tenant": "acme", "model": "small"}, map[string]string{"tenant": "acme", "model": "Large"}
	o.assertReserves("alice", small, granted)
	o.assertReserves("alice", large, granted, exhausted) // Both limits refuse the second call.
	o.assertReserves("bob", small, exhausted)
	o.assertReserves("carol", map[string]string{"tenant": "globex"}, granted)
	o.StopReplica(1) // It writes its refusals.
	for _, selector := range []*rationv1.Selector{{Labels: map[string]string{"tenant": "acme"}}, {User: "bob"}} {
		requireSuccess(o.admin.Pause(t.Context(), &rationv1.PauseRequest{Selector: selector}))
	}

	alice := o.getUser("alice")
	assertFormatted(t, "alice's counters", alice.GetCounters(), formatCounterStatus,
		"tenant( [tenant:acme]) 2/2 12h0m0s", "by-model(alice [model:large]) 1/1 51h0m0s", "by-model(alice [model:small]) 1/1 51h0m0s")
	assertFormatted(t, "alice's refusals", alice.GetRefusals(), formatRefusal,
		"alice by-model(alice [model:large]) 51h0m0s", "alice tenant( [tenant:acme]) 12h0m0s")
	assertFormatted(t, "alice's pauses", alice.GetPauses(), formatSelector, "map[tenant:acme]")
	if len(alice.GetOpenReservations()) != 2 || len(alice.GetRecentCalls()) != 2 {
		t.Errorf("got %v, expected two open calls", alice)
	}
	bob := o.getUser("bob") // He has only been refused.
	assertFormatted(t, "bob's counters", bob.GetCounters(), formatCounterStatus, "tenant( [tenant:acme]) 2/2 12h0m0s", "by-model(bob [model:small]) 0/1 never")
	assertFormatted(t, "bob's pauses", bob.GetPauses(), formatSelector, "map[tenant:acme]", "bobmap[]")
	assertFormatted(t, "carol's pauses", o.getUser("carol").GetPauses(), formatSelector)
	assertFormatted(t, "an unknown user's counters", o.getUser("dave").GetCounters(), formatCounterStatus)

	if overview := requireSuccess(o.admin.GetOverview(t.Context(), &rationv1.GetOverviewRequest{})); overview.GetRefusedCalls() != 2 {
		t.Errorf("got %d refused calls, expected 2", overview.GetRefusedCalls())
	}
	request := &rationv1.GetCustomerRequest{Customer: &rationv1.GetCustomerRequest_Account{Account: "acme"}}
	o.assertStatus(getError(o.admin.GetCustomer(t.Context(), request)), codes.InvalidArgument, "the policy has no `account`")
	o.assertStatus(getError(o.admin.GetCustomer(t.Context(), &rationv1.GetCustomerRequest{})), codes.InvalidArgument, "user is empty")
}

func TestCustomerFollowsThePlanOfItsAccount(t *testing.T) {
	o := startOperator(t, accountPolicy)
	ctx, acme := t.Context(), map[string]string{"org": "acme", "model": "small"}
	requireSuccess(o.admin.SetAccount(ctx, &rationv1.SetAccountRequest{Account: "acme", Plan: new("free"), BillingAnchor: new("2026-01-11T12:00")}))
	requireSuccess(o.caller.Record(ctx, &rationv1.RecordRequest{User: "alice", Labels: acme, Usage: &rationv1.Usage{Tokens: 999}}))
	o.assertReserves("alice", map[string]string{"org": "globex"}, granted)
	o.AdvanceClock(time.Second)
	o.assertReserves("bob", acme, granted) // His only call is open.
	o.assertReserves("carol", acme, rationv1.Reason_REASON_HELD)
	o.waitForRollup()
	o.StopReplica(1)
	requireSuccess(o.admin.SetAccount(ctx, &rationv1.SetAccountRequest{Account: "acme", Plan: new("pro"), Seats: new(int64(2))}))
	requireSuccess(o.admin.Pause(ctx, &rationv1.PauseRequest{Selector: &rationv1.Selector{User: "bob"}}))

	const included = "included( [org:acme plan:pro]) 1000/10000 24h0m0s"
	account := o.getAccount("acme")
	assertFormatted(t, "counters", account.GetCounters(), formatCounterStatus, included)
	assertFormatted(t, "calls", account.GetRecentCalls(), (*rationv1.LedgerRow).GetUserId, "bob", "alice")
	assertFormatted(t, "open calls", account.GetOpenReservations(), (*rationv1.LedgerRow).GetUserId, "bob")
	assertFormatted(t, "refusals", account.GetRefusals(), (*rationv1.Refusal).GetUser, "carol")
	assertFormatted(t, "pauses", account.GetPauses(), formatSelector)
	formatSpend := func(d *rationv1.DailySpend) string {
		return fmt.Sprint(formatOffset(d.GetDay()), " ", d.GetModel(), " ", d.GetSpend().GetTokens())
	}
	assertFormatted(t, "spend", account.GetDailySpend(), formatSpend, "-12h0m0s small 999")
	assertFormatted(t, "alice's spend", o.getUser("alice").GetDailySpend(), formatSpend, "-12h0m0s small 999")
	assertFormatted(t, "carol's counters", o.getUser("carol").GetCounters(), formatCounterStatus, included, "member(carol [org:acme]) 0/0 24h0m0s")

	budget := requireSuccess(o.admin.GetOverview(ctx, &rationv1.GetOverviewRequest{})).GetBudgets()[0]
	if actual := fmt.Sprint(formatCounterName(budget.GetCounter()), budget.GetCounters(), budget.GetLimit().GetMax()); actual != "included( [org:acme])2 10000" {
		t.Errorf("got the budget %s", actual)
	}
}

func TestSearchFindsIDsByPrefix(t *testing.T) {
	o := startOperator(t, accountPolicy)
	ctx := t.Context()
	for i := range 21 {
		requireSuccess(o.caller.Record(ctx, &rationv1.RecordRequest{User: fmt.Sprintf("u%02d", i), Usage: &rationv1.Usage{}}))
	}
	requireSuccess(o.caller.Record(ctx, &rationv1.RecordRequest{User: "a_charged", Labels: map[string]string{"org": "a-charged"}, Usage: &rationv1.Usage{}}))
	o.waitForRollup()
	o.AdvanceClock(90 * 24 * time.Hour)
	id := o.assertReserves("a%öpen", nil, granted).GetReservationId()
	requireSuccess(o.admin.SetAccount(ctx, &rationv1.SetAccountRequest{Account: "a-set"}))
	requireSuccess(o.admin.Pause(ctx, &rationv1.PauseRequest{}))
	requireSuccess(o.NewQuotaClient(0).Reserve(ctx, &rationv1.ReserveRequest{User: "a", Estimate: &rationv1.Usage{}}))

	for query, expected := range map[string]string{
		"a": "[a a%öpen a_charged] [a-charged a-set] ", "a%": "[a%öpen] [] ", "a_": "[a_charged] [] ", "A": "[] [] ", "u2": "[u20] [] ",
		" " + strings.ToUpper(id): "[] [] " + id, "00000000-0000-7000-8000-000000000000": "[] [] ",
	} {
		found := requireSuccess(o.admin.Search(ctx, &rationv1.SearchRequest{Query: query}))
		if actual := fmt.Sprintf("%v %v %s", found.GetUsers(), found.GetAccounts(), found.GetReservationId()); actual != expected {
			t.Errorf("query %q: got %s, expected %s", query, actual, expected)
		}
	}
	if found := requireSuccess(o.admin.Search(ctx, &rationv1.SearchRequest{Query: "u"})); len(found.GetUsers()) != 20 || !found.GetHasMoreUsers() {
		t.Errorf("got %v, expected 20 users and more", found)
	}
	o.assertStatus(getError(o.admin.Search(ctx, &rationv1.SearchRequest{Query: "a\x00"})), codes.InvalidArgument, "query contains a NUL")
}

func TestOverviewKeepsEachLimitsAlerts(t *testing.T) {
	o := startOperator(t, `limits:
  company: {unit: tokens, window: month, max: 100, alert_at: [1%], display_name: All of us}
  tenant: {per: [tenant, user], unit: tokens, window: month, max: 1, alert_at: [100%]}
`)
	for i := range 22 {
		labels := map[string]string{"tenant": fmt.Sprint(i)}
		requireSuccess(o.caller.Record(t.Context(), &rationv1.RecordRequest{User: "alice", Labels: labels, Usage: &rationv1.Usage{Tokens: 1}}))
		o.AdvanceClock(time.Second)
	}
	o.Exec("UPDATE ration.pruned SET pruned_before = $1", rationtest.StartTime)
	overview := requireSuccess(o.admin.GetOverview(t.Context(), &rationv1.GetOverviewRequest{}))
	alerts := overview.GetAlerts()
	if len(alerts) != 20 || formatCounterName(alerts[0].GetCounter()) != "tenant(alice [tenant:21])" || alerts[19].GetDisplayName() != "All of us" {
		t.Errorf("got %v, expected 19 alerts of tenants and then the company's", alerts)
	}
	if formatOffset(overview.GetPrunedBefore()) != "0s" || !overview.GetHasTraffic() {
		t.Errorf("got pruned_before %v and has_traffic %v", overview.GetPrunedBefore(), overview.GetHasTraffic())
	}
}

func TestDemoPassesAudit(t *testing.T) {
	o := startOperator(t, "")
	target := demo.Target{Store: o.Store, Engine: o.Replicas[0].GetEngine(), Admin: o.admin}
	requireSuccess(0, demo.Fill(t.Context(), target, 1))
	audit := requireSuccess(o.admin.Audit(t.Context(), &rationv1.AuditRequest{}))
	var summary *rationv1.AuditSummary
	for summary == nil {
		summary = requireSuccess(audit.Recv()).GetSummary()
	}
	if summary.GetSteps() < 200 || summary.GetDrifted()+summary.GetDamaged() != 0 || !o.Now().Equal(rationtest.StartTime) {
		t.Errorf("got %v at %v, expected a clean audit and the original clock", summary, o.Now())
	}
	if alice := o.getUser("alice"); len(alice.GetRefusals()) == 0 || len(alice.GetOpenReservations()) != 1 {
		t.Errorf("got %v, expected a refusal and an open reservation", alice)
	}
	before := o.Query("SELECT count(*) FROM ration.events")
	if err := demo.Fill(t.Context(), target, 1); err == nil || !strings.Contains(err.Error(), "only an empty database") {
		t.Errorf("a second fill: got %v", err)
	}
	o.AssertRows("SELECT count(*) FROM ration.events", before)
}
