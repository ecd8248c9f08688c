package grpcapi_test

import (
	"math"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/rationtest"
)

const selectorPolicy = `limits:
  daily: {per: user, unit: requests, window: day, max: 100}
  shared: {per: tenant, unit: requests, window: day, max: 100}
`

func (o operator) pauseLabel(name, value string) (warnings []string) {
	selector := &rationv1.Selector{Labels: map[string]string{name: value}}
	return requireSuccess(o.admin.Pause(o.t.Context(), &rationv1.PauseRequest{Selector: selector})).GetWarnings()
}

func (o operator) resumeLabel(name, value string) {
	o.t.Helper()
	selector := &rationv1.Selector{Labels: map[string]string{name: value}}
	if response := requireSuccess(o.admin.Resume(o.t.Context(), &rationv1.ResumeRequest{Selector: selector})); !response.GetLifted() || len(response.GetPauses()) > 0 {
		o.t.Errorf("resume of %s=%q: got %v, expected no pause to remain", name, value, response)
	}
}

// sendEveryChange returns the errors of Override, Grant, Adjust and Pause for one counter.
func (o operator) sendEveryChange(counter *rationv1.Counter) []error {
	ctx, selector := o.t.Context(), &rationv1.Selector{User: counter.GetUser(), Labels: counter.GetLabels()}
	return []error{
		getError(o.admin.Override(ctx, &rationv1.OverrideRequest{Counter: counter, Change: &rationv1.OverrideRequest_Max{Max: 1}})),
		getError(o.admin.Grant(ctx, &rationv1.GrantRequest{Counter: counter, Amount: 1})),
		getError(o.admin.Adjust(ctx, &rationv1.AdjustRequest{Counter: counter, Used: new(int64(1))})),
		getError(o.admin.Pause(ctx, &rationv1.PauseRequest{Selector: selector, Literal: counter.GetLiteral()})),
	}
}

func TestWildcardsAreRefused(t *testing.T) {
	o := startOperator(t, selectorPolicy)
	o.assertReserves("*", nil, granted)
	for _, counter := range []*rationv1.Counter{
		{Limit: "daily", User: "*"},
		{Limit: "daily", User: "trial-*"},
		{Limit: "shared", Labels: map[string]string{"tenant": "*"}},
	} {
		for _, err := range o.sendEveryChange(counter) {
			o.assertStatus(err, codes.InvalidArgument, "not a wildcard")
			o.assertStatus(err, codes.InvalidArgument, "--literal")
		}
	}
	o.assertAdminEvents("policy|operator|1")
}

func TestValuesWithAsterisksCanBeNamed(t *testing.T) {
	o := startOperator(t, selectorPolicy)
	o.assertReserves("*star*", nil, granted)
	for _, counter := range []*rationv1.Counter{{Limit: "daily", User: "*star*"}, {Limit: "daily", User: "*", Literal: true}} {
		for _, err := range o.sendEveryChange(counter) {
			requireSuccess(0, err)
		}
	}
	o.assertReserves("*star*", nil, rationv1.Reason_REASON_PAUSED)
	o.assertReserves("alice", nil, granted, granted, granted)

	cleared := requireSuccess(o.admin.Override(t.Context(), &rationv1.OverrideRequest{
		Counter: &rationv1.Counter{Limit: "daily", User: "*"}, Change: &rationv1.OverrideRequest_Clear{Clear: true},
	}))
	resumed := requireSuccess(o.admin.Resume(t.Context(), &rationv1.ResumeRequest{Selector: &rationv1.Selector{User: "*"}}))
	if !cleared.GetChanged() || !resumed.GetLifted() {
		t.Errorf("without literal, clear returned %v and resume returned %v", cleared, resumed)
	}
}

func TestOverrideReportsRemainingGrants(t *testing.T) {
	o := startOperator(t, selectorPolicy)
	requireSuccess(o.admin.Grant(t.Context(), &rationv1.GrantRequest{Counter: aliceDailyCounter, Amount: 20}))
	o.assertReserves("alice", nil, granted)
	response := requireSuccess(o.admin.Override(t.Context(), &rationv1.OverrideRequest{Counter: aliceDailyCounter, Change: &rationv1.OverrideRequest_Max{}}))
	if response.GetGranted() != 20 || response.GetLimit().GetMax() != 20 || response.GetLimit().GetRemaining() != 19 {
		t.Errorf("got %v, expected 20 granted and 19 remaining", response)
	}
}

func TestPauseOnEmptyValueSkipsCallsWithoutTheLabel(t *testing.T) {
	o := startOperator(t, selectorPolicy)
	o.assertReserves("alice", nil, granted)
	o.assertWarnings(o.pauseLabel("tenant", ""), `the label "tenant"`)
	o.assertReserves("alice", nil, granted)
	o.assertReserves("alice", map[string]string{"tenant": ""}, rationv1.Reason_REASON_PAUSED)
}

func TestPauseOnTheLabelUserPausesThatUser(t *testing.T) {
	o := startOperator(t, selectorPolicy)
	o.assertReserves("alice", nil, granted)
	o.assertWarnings(o.pauseLabel("user", "alice"))
	o.assertReserves("alice", nil, rationv1.Reason_REASON_PAUSED)
	o.assertReserves("bob", nil, granted)
	o.resumeLabel("user", "alice")

	for _, selector := range []*rationv1.Selector{
		{User: "bob", Labels: map[string]string{"user": "alice"}},
		{Labels: map[string]string{"user": ""}},
	} {
		o.assertStatus(getError(o.admin.Pause(t.Context(), &rationv1.PauseRequest{Selector: selector})), codes.InvalidArgument, `labels["user"]`)
	}

	// An earlier release stored such selectors as they were given.
	for _, value := range []string{"alice", ""} {
		o.Exec(`INSERT INTO ration.pauses (user_id, labels, paused_at, actor) VALUES ('', jsonb_build_object('user', $1::text), now(), 'operator')`, value)
		o.resumeLabel("user", value)
	}
}

func TestPauseOnModelIgnoresLetterCase(t *testing.T) {
	o := startOperator(t, selectorPolicy)
	labels := map[string]string{"model": "vendor/big"}
	o.assertReserves("alice", labels, granted)
	o.assertWarnings(o.pauseLabel("model", "Vendor/Big"))
	o.assertWarnings(o.pauseLabel("model", "VENDOR/BIG"))
	o.assertReserves("alice", labels, rationv1.Reason_REASON_PAUSED)
	o.resumeLabel("model", "vendor/big")
	o.assertAdminEvents("pause|operator|1", "policy|operator|1", "resume|operator|1")
}

func TestPauseWarnsIfItMatchesNoRecentCall(t *testing.T) {
	o := startOperator(t, selectorPolicy)
	o.assertReserves("alice", map[string]string{"tenant": "acme"}, granted)
	o.assertReserves("bob", map[string]string{"tenant": "globex"}, granted)
	for _, c := range []struct {
		user, name, value string
		expected          []string
	}{
		{},
		{"alice", "tenant", "acme", nil},
		{"", "caller", "backend", nil},
		{"", "Tenant", "acme", []string{`the label "Tenant": did you mean "tenant"?`}},
		{"", " tenant", "acme", []string{`the label " tenant": did you mean "tenant"?`}},
		{"", "tenant", "Acme ", []string{`tenant "Acme ": did you mean "acme"?`}},
		{"", "tenant", " ", []string{`tenant " "`}},
		{" ", "", "", []string{`user " "`}},
		{"alice", "tenant", "globex", []string{"together"}},
	} {
		selector := &rationv1.Selector{User: c.user}
		if c.name != "" {
			selector.Labels = map[string]string{c.name: c.value}
		}
		o.assertWarnings(requireSuccess(o.admin.Pause(t.Context(), &rationv1.PauseRequest{Selector: selector})).GetWarnings(), c.expected...)
	}
	o.AssertRows("SELECT count(*) FROM ration.pauses", "9")
}

func TestPauseAndForcedApplySucceedIfTrafficCannotBeRead(t *testing.T) {
	o := startOperator(t, selectorPolicy)
	o.Exec("ALTER TABLE ration.user_spend_by_hour RENAME TO unavailable")
	o.assertWarnings(o.pauseLabel("tenant", "acme"), "not checked")
	o.assertReserves("alice", map[string]string{"tenant": "acme"}, rationv1.Reason_REASON_PAUSED)

	request := &rationv1.ApplyPolicyRequest{Yaml: selectorPolicy + "on_expiry: release"}
	if _, err := o.applyPolicy(request); err == nil {
		t.Error("an unchecked policy was applied without force")
	}
	request.Force = true
	o.assertWarnings(requireSuccess(o.applyPolicy(request)).GetWarnings(), "not checked")
}

func TestPauseIsCheckedAgainstAggregatedCalls(t *testing.T) {
	o := startOperator(t, selectorPolicy)
	labels := map[string]string{"tenant": "acme"}
	for _, user := range []string{"alice", "bob"} {
		requireSuccess(o.caller.Record(t.Context(), &rationv1.RecordRequest{User: user, Labels: labels, Usage: &rationv1.Usage{}}))
	}
	o.waitForRollup()
	o.assertWarnings(o.pauseLabel("caller", "backend"))
	o.assertWarnings(requireSuccess(o.admin.Pause(t.Context(), &rationv1.PauseRequest{Selector: &rationv1.Selector{User: "bob", Labels: labels}})).GetWarnings())
	o.assertWarnings(o.pauseLabel("tenant", "globex"), `tenant "globex"`)
}

func TestOverrideReplacesPlanMaxUntilItExpires(t *testing.T) {
	o := startOperator(t, adminPolicy)
	pro, exhausted := map[string]string{"plan": "pro"}, rationv1.Reason_REASON_EXHAUSTED
	two := &rationv1.OverrideRequest{
		Counter: aliceDailyCounter, Change: &rationv1.OverrideRequest_Max{Max: 2}, Until: timestamppb.New(rationtest.StartTime.Add(time.Minute)),
	}
	if !requireSuccess(o.admin.Override(t.Context(), two)).GetChanged() || requireSuccess(o.admin.Override(t.Context(), two)).GetChanged() {
		t.Error("only the first of two equal overrides is a change")
	}
	o.assertReserves("alice", pro, granted, granted, exhausted)
	o.assertReserves("bob", nil, granted, exhausted)
	o.AdvanceClock(time.Minute)
	o.assertReserves("alice", pro, granted)

	requireSuccess(o.admin.Override(t.Context(), &rationv1.OverrideRequest{Counter: aliceDailyCounter, Change: &rationv1.OverrideRequest_Unlimited{Unlimited: true}}))
	o.assertReserves("alice", nil, granted)
	requireSuccess(o.admin.Override(t.Context(), &rationv1.OverrideRequest{Counter: aliceDailyCounter, Change: &rationv1.OverrideRequest_Clear{Clear: true}}))
	o.assertReserves("alice", nil, exhausted)
	o.assertAdminEvents("override|operator|3", "policy|operator|1")
}

func TestGrantCountsOnceAndEndsWithItsWindow(t *testing.T) {
	o := startOperator(t, adminPolicy)
	counter := &rationv1.Counter{Limit: "daily", User: "alice", Labels: map[string]string{"plan": "free"}}
	grant := &rationv1.GrantRequest{Counter: counter, Amount: 2, RequestId: "payment-1"}
	for _, replica := range []int{0, 0, 1} {
		if actual := requireSuccess(o.NewAdminClient(replica).Grant(t.Context(), grant)).GetLimit(); actual.GetMax() != 3 {
			t.Errorf("after the grant: %v", actual)
		}
	}
	grant.Amount++
	o.assertStatus(getError(o.admin.Grant(t.Context(), grant)), codes.AlreadyExists, "request_id")
	o.assertReserves("alice", nil, granted, granted, granted, rationv1.Reason_REASON_EXHAUSTED)
	o.AdvanceClock(24 * time.Hour)
	o.assertReserves("alice", nil, granted, rationv1.Reason_REASON_EXHAUSTED)
	o.assertAdminEvents("grant|operator|1", "policy|operator|1")
}

func TestAdjustDoesNotChangeCharges(t *testing.T) {
	o := startOperator(t, adminPolicy)
	reserveAndSettle := func() {
		id := o.assertReserves("alice", nil, granted).GetReservationId()
		requireSuccess(o.caller.Settle(t.Context(), &rationv1.SettleRequest{ReservationId: id}))
	}
	reset := &rationv1.AdjustRequest{Counter: aliceDailyCounter, Used: new(int64(0)), RequestId: "ticket-1"}
	reserveAndSettle()
	requireSuccess(o.admin.Adjust(t.Context(), reset))
	reserveAndSettle()
	if actual := requireSuccess(o.admin.Adjust(t.Context(), reset)).GetLimit(); actual.GetUsed() != 1 {
		t.Errorf("a duplicate undid later usage: %v", actual)
	}
	o.AssertRows("SELECT user_id, requests FROM ration.daily_usage", "alice|2")
	o.assertAdminEvents("adjust|operator|1", "policy|operator|1")
}

func TestPauseIsInForceOnEveryReplicaAtOnce(t *testing.T) {
	o := startOperator(t, adminPolicy)
	paused := rationv1.Reason_REASON_PAUSED
	pro, acme := map[string]string{"plan": "pro"}, map[string]string{"plan": "pro", "tenant": "acme"}
	open := o.assertReserves("alice", acme, granted).GetReservationId()
	tenant := &rationv1.Selector{Labels: map[string]string{"tenant": "acme"}}

	requireSuccess(o.admin.Pause(t.Context(), &rationv1.PauseRequest{Selector: tenant}))
	o.assertReserves("alice", acme, paused)
	o.assertReserves("alice", pro, granted)
	for range 2 {
		requireSuccess(o.admin.Pause(t.Context(), &rationv1.PauseRequest{}))
	}
	o.assertReserves("alice", pro, paused)
	requireSuccess(o.caller.Settle(t.Context(), &rationv1.SettleRequest{ReservationId: open}))

	if actual := requireSuccess(o.admin.Resume(t.Context(), &rationv1.ResumeRequest{Selector: &rationv1.Selector{User: "alice"}})); actual.GetLifted() {
		t.Errorf("another selector removed a pause: %v", actual)
	}
	if actual := requireSuccess(o.admin.Resume(t.Context(), &rationv1.ResumeRequest{})); !actual.GetLifted() || len(actual.GetPauses()) != 1 {
		t.Errorf("the tenant's pause should remain: %v", actual)
	}
	o.assertReserves("alice", pro, granted)
	o.assertReserves("alice", acme, paused)
	requireSuccess(o.admin.Resume(t.Context(), &rationv1.ResumeRequest{Selector: tenant}))
	o.assertReserves("alice", acme, granted)
	o.assertAdminEvents("pause|operator|2", "policy|operator|1", "resume|operator|2")
}

func TestInvalidOperationsChangeNothing(t *testing.T) {
	o := startOperator(t, adminPolicy)
	ctx, one := t.Context(), &rationv1.OverrideRequest_Max{Max: 1}
	for substring, counter := range map[string]*rationv1.Counter{
		"user is required":                  {Limit: "daily"},
		"user must be left out":             {Limit: "total", User: "alice"},
		"user contains a NUL":               {Limit: "daily", User: "a\x00"},
		`labels["tenant"] is required`:      {Limit: "slots"},
		`labels["tenant"] must be left out`: {Limit: "daily", User: "alice", Labels: map[string]string{"tenant": "acme"}},
		`labels["plan"] must be left out`:   {Limit: "total", Labels: map[string]string{"plan": "pro"}},
	} {
		o.assertStatus(getError(o.admin.Override(ctx, &rationv1.OverrideRequest{Counter: counter, Change: one})), codes.InvalidArgument, substring)
		o.assertStatus(getError(o.admin.Grant(ctx, &rationv1.GrantRequest{Counter: counter, Amount: 1})), codes.InvalidArgument, substring)
		o.assertStatus(getError(o.admin.Adjust(ctx, &rationv1.AdjustRequest{Counter: counter, Used: new(int64(1))})), codes.InvalidArgument, substring)
	}
	override := func(r *rationv1.OverrideRequest) error {
		r.Counter = aliceDailyCounter
		return getError(o.admin.Override(ctx, r))
	}
	slots := &rationv1.Counter{Limit: "slots", Labels: map[string]string{"tenant": "acme"}}
	for substring, err := range map[string]error{
		"change is missing": override(&rationv1.OverrideRequest{Change: &rationv1.OverrideRequest_Clear{}}),
		"max is negative":   override(&rationv1.OverrideRequest{Change: &rationv1.OverrideRequest_Max{Max: -1}}),
		"give unlimited":    override(&rationv1.OverrideRequest{Change: &rationv1.OverrideRequest_Max{Max: math.MaxInt64 - 1}}),
		"until has passed":  override(&rationv1.OverrideRequest{Change: one, Until: timestamppb.New(rationtest.StartTime)}),
		"above zero":        getError(o.admin.Grant(ctx, &rationv1.GrantRequest{Counter: aliceDailyCounter})),
		"use an override":   getError(o.admin.Grant(ctx, &rationv1.GrantRequest{Counter: slots, Amount: 1})),
		"used is required":  getError(o.admin.Adjust(ctx, &rationv1.AdjustRequest{Counter: aliceDailyCounter})),
		"contains a NUL":    getError(o.admin.Pause(ctx, &rationv1.PauseRequest{Selector: &rationv1.Selector{User: "\x00"}})),
	} {
		o.assertStatus(err, codes.InvalidArgument, substring)
	}
	o.assertStatus(getError(o.admin.Grant(ctx, &rationv1.GrantRequest{Counter: &rationv1.Counter{Limit: "dialy"}, Amount: 1})), codes.NotFound, "dialy")
	o.assertAdminEvents("policy|operator|1")
	o.AssertRows("SELECT count(*) FROM ration.usage", "0")
}
