package grpcapi_test

import (
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/rationtest"
)

func TestDuplicateActionDoesNotUndoALaterChange(t *testing.T) {
	o := startOperator(t, adminPolicy)
	ctx, replicas := t.Context(), []rationv1.AdminServiceClient{o.admin, o.NewAdminClient(1)}
	newOverride := func(maximum int64, id string) *rationv1.OverrideRequest {
		return &rationv1.OverrideRequest{Counter: aliceDailyCounter, Change: &rationv1.OverrideRequest_Max{Max: maximum}, RequestId: id}
	}
	var clicks sync.WaitGroup
	for i := range 4 {
		clicks.Go(func() {
			if response, err := replicas[i%2].Override(ctx, newOverride(5, "first")); !response.GetChanged() {
				t.Errorf("got %v, %v; expected each duplicate to report the change", response, err)
			}
		})
	}
	clicks.Wait()
	preview := newOverride(8, "second")
	preview.DryRun = true
	if response := requireSuccess(o.admin.Override(ctx, preview)); response.GetPreviousLimit().GetMax() != 5 || response.GetLimit().GetMax() != 8 {
		t.Errorf("got the preview %v, expected 5 and then 8", response)
	}
	requireSuccess(o.admin.Override(ctx, newOverride(8, "second")))
	if response := requireSuccess(o.admin.Override(ctx, newOverride(5, "first"))); response.GetLimit().GetMax() != 8 {
		t.Errorf("got %v, expected the later override to stay", response)
	}
	o.assertStatus(getError(o.admin.Override(ctx, newOverride(6, "first"))), codes.AlreadyExists, "request_id")

	// This Resume finds no pause, and its retry must not lift the one that follows.
	earlyResume, pause := &rationv1.ResumeRequest{RequestId: "early"}, &rationv1.PauseRequest{RequestId: "pause"}
	assertFormatted(t, "a previewed pause", requireSuccess(o.admin.Pause(ctx, &rationv1.PauseRequest{DryRun: true})).GetPauses(), formatSelector, "map[]")
	requireSuccess(o.admin.Resume(ctx, earlyResume))
	requireSuccess(o.admin.Pause(ctx, pause))
	assertFormatted(t, "a previewed resume", requireSuccess(o.admin.Resume(ctx, &rationv1.ResumeRequest{DryRun: true})).GetPauses(), formatSelector)
	assertFormatted(t, "a duplicate resume", requireSuccess(o.admin.Resume(ctx, earlyResume)).GetPauses(), formatSelector, "map[]")
	requireSuccess(o.admin.Resume(ctx, &rationv1.ResumeRequest{}))
	assertFormatted(t, "a duplicate pause", requireSuccess(o.admin.Pause(ctx, pause)).GetPauses(), formatSelector)
	o.assertStatus(getError(o.admin.Pause(ctx, &rationv1.PauseRequest{Reason: strings.Repeat("x", 1025)})), codes.InvalidArgument, "reason has 1025 bytes")
	o.assertAdminEvents("override|operator|2", "pause|operator|1", "policy|operator|1", "resume|operator|1")
}

// listAllChanges reads every page of request.
func (o operator) listAllChanges(request *rationv1.ListChangesRequest) (changes []*rationv1.Change) {
	for {
		page := requireSuccess(o.admin.ListChanges(o.t.Context(), request))
		changes = append(changes, page.GetChanges()...)
		if request.PageToken = page.GetNextPageToken(); request.GetPageToken() == "" {
			return changes
		}
	}
}

func TestChangesSayWhoChangedWhat(t *testing.T) {
	o := startOperator(t, accountPolicy)
	ctx, acme := t.Context(), map[string]string{"org": "acme"}
	support := rationv1.NewAdminServiceClient(o.Dial(0, rationtest.BillingKey))
	settledID, openID := o.assertReserves("alice", acme, granted).GetReservationId(), o.assertReserves("bob", acme, granted).GetReservationId()
	requireSuccess(o.caller.Settle(ctx, &rationv1.SettleRequest{ReservationId: settledID}))
	requireSuccess(o.caller.Refund(ctx, &rationv1.RefundRequest{ReservationId: o.assertReserves("alice", acme, granted).GetReservationId()}))
	member := &rationv1.Counter{Limit: "member", User: "alice", Labels: acme}
	sendLater := func(_ any, err error) {
		t.Helper()
		requireSuccess(0, err)
		o.AdvanceClock(time.Second)
	}
	sendLater(nil, nil)
	sendLater(support.Grant(ctx, &rationv1.GrantRequest{Counter: &rationv1.Counter{Limit: "included", Labels: acme}, Amount: 5, RequestId: "g", Reason: "paid"}))
	sendLater(support.Adjust(ctx, &rationv1.AdjustRequest{
		Counter: &rationv1.Counter{Limit: "member", User: "acme", Labels: map[string]string{"org": "alice"}}, Used: new(int64(3)),
	}))
	for _, maximum := range []int64{7, 8} { // These have the same time.
		requireSuccess(support.Override(ctx, &rationv1.OverrideRequest{Counter: member, Change: &rationv1.OverrideRequest_Max{Max: maximum}, Reason: "trial"}))
	}
	sendLater(nil, nil)
	sendLater(support.Correct(ctx, &rationv1.CorrectRequest{ReservationId: settledID, Change: &rationv1.CorrectRequest_Void{Void: true}, Reason: "wrong"}))
	refund := &rationv1.RefundReservationRequest{ReservationId: openID, Reason: "stuck"}
	sendLater(support.RefundReservation(ctx, refund))
	sendLater(support.RefundReservation(ctx, refund))
	sendLater(support.SetAccount(ctx, &rationv1.SetAccountRequest{Account: "acme", Plan: new("pro"), Reason: "upgrade"}))
	sendLater(o.admin.Pause(ctx, &rationv1.PauseRequest{Selector: &rationv1.Selector{Labels: acme}, Reason: "abuse"}))

	format := func(c *rationv1.Change) string {
		return strings.Join([]string{c.GetKind(), c.GetActor(), c.GetUser(), c.GetAccount(), c.GetReason()}, "|")
	}
	all := o.listAllChanges(&rationv1.ListChangesRequest{PageSize: 1})
	assertFormatted(t, "all", all, format, "pause|operator||acme|abuse", "account|support||acme|upgrade", "refund|support|bob|acme|stuck",
		"void|support|alice|acme|wrong", "override|support|alice|acme|trial", "override|support|alice|acme|trial",
		"adjust|support|acme|alice|", "grant|support||acme|paid", "policy|operator|||")
	if actual := fmt.Sprint(formatCounterName(all[4].GetCounter()), all[4].GetDetails(), all[7].GetDetails(), all[2].GetReservationId() == openID); actual !=
		"member(alice [org:acme])map[max:8 previous_max:7] map[amount:5 id:g] true" {
		t.Errorf("got the details %s", actual)
	}
	ofAlice := &rationv1.ListChangesRequest{Filter: &rationv1.ListChangesRequest_User{User: "alice"}}
	assertFormatted(t, "alice's", o.listAllChanges(ofAlice), (*rationv1.Change).GetKind, "void", "override", "override")

	// The filter continues past more changes than one page examines.
	o.Exec(`INSERT INTO ration.history (id, at, step, kind, actor, labels)
		SELECT gen_random_uuid(), $1, 0, 'grant', 'billing', '{"limit":"included","subject":"other"}' FROM generate_series(1, 5001)`, o.Now())
	ofAcme := &rationv1.ListChangesRequest{Filter: &rationv1.ListChangesRequest_Account{Account: "acme"}}
	assertFormatted(t, "acme's", o.listAllChanges(ofAcme), (*rationv1.Change).GetKind, "pause", "account", "refund", "void", "override", "override", "grant")

	history := requireSuccess(support.GetReservationHistory(ctx, &rationv1.GetReservationHistoryRequest{ReservationId: openID}))
	assertFormatted(t, "events", history.GetEvents(), func(e *rationv1.ReservationEvent) string {
		return fmt.Sprint(e.GetKind(), "|", e.GetActor(), "|", e.GetReason(), "|", e.GetTokens())
	}, "reserve|backend||1", "refund|support|stuck|0")
	o.assertStatus(getError(support.RefundReservation(ctx, &rationv1.RefundReservationRequest{ReservationId: openID})), codes.InvalidArgument, "reason is required")
	o.assertStatus(getError(support.ListChanges(ctx, &rationv1.ListChangesRequest{PageToken: "x"})), codes.InvalidArgument, "page_token is malformed")
}

func TestPolicyVersionsAndTheirDifferences(t *testing.T) {
	o := startOperator(t, adminPolicy)
	ctx := t.Context()
	requireSuccess(o.admin.ApplyPolicy(ctx, &rationv1.ApplyPolicyRequest{Yaml: strings.Replace(adminPolicy, "max: 50", "max: 60", 1), Message: "more slots"}))
	format := func(v *rationv1.PolicyVersion) string {
		return fmt.Sprint(v.GetVersion(), "|", v.GetActor(), "|", v.GetMessage())
	}
	assertFormatted(t, "versions", requireSuccess(o.admin.ListPolicyVersions(ctx, &rationv1.ListPolicyVersionsRequest{})).GetVersions(), format,
		"2|operator|more slots", "1|operator|")
	assertFormatted(t, "earlier versions", requireSuccess(o.admin.ListPolicyVersions(ctx, &rationv1.ListPolicyVersionsRequest{BeforeVersion: 2})).GetVersions(),
		format, "1|operator|")

	diff := requireSuccess(o.admin.DiffPolicies(ctx, &rationv1.DiffPoliciesRequest{}))
	assertFormatted(t, "changes", diff.GetChanges(), strings.TrimSpace, "change limit slots: max from 50 to 60")
	if !strings.HasSuffix(diff.GetUnifiedDiff(), "max: 50}\n+  slots: {per: tenant, unit: requests, window: in-flight, max: 60}\n") {
		t.Errorf("got the diff\n%s", diff.GetUnifiedDiff())
	}
	if first := requireSuccess(o.admin.DiffPolicies(ctx, &rationv1.DiffPoliciesRequest{ToVersion: 1})); len(first.GetChanges()) != 3 {
		t.Errorf("got %v, expected three added limits", first)
	}
	o.assertStatus(getError(o.admin.DiffPolicies(ctx, &rationv1.DiffPoliciesRequest{FromVersion: 3})), codes.NotFound, "version 3")
}
