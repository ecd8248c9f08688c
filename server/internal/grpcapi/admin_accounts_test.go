package grpcapi_test

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	rationv1 "github.com/ration/ration/gen/ration/v1"
)

const seatsPolicy = `account: org
limits:
  included: {per: org, unit: requests, window: billing month, plans: {free: 1, pro: 2}, per_seat: true}
  member: {per: [org, user], unit: requests, window: billing month, max: unlimited}
`

var acmeLabels = map[string]string{"org": "acme"}

func (o operator) setAccount(r *rationv1.SetAccountRequest) *rationv1.SetAccountResponse {
	return requireSuccess(o.admin.SetAccount(o.t.Context(), r))
}

// assertAllowance checks the maximum and the total of acme's limit "included", on another replica.
func (o operator) assertAllowance(expectedMax, expectedTotal int64) {
	o.t.Helper()
	limit := requireSuccess(o.caller.GetStatus(o.t.Context(), &rationv1.GetStatusRequest{User: "ada", Labels: acmeLabels})).GetLimits()[0]
	if limit.GetMax() != expectedMax || limit.GetUsed()+limit.GetReserved() != expectedTotal {
		o.t.Errorf("got %v, expected %d of %d", limit, expectedTotal, expectedMax)
	}
}

func (o operator) importAccounts(r *rationv1.ImportAccountsRequest) (summary *rationv1.ImportAccountsSummary, err error) {
	for stream := requireSuccess(o.admin.ImportAccounts(o.t.Context(), r)); ; {
		message, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return summary, nil
		} else if err != nil {
			return nil, err
		}
		summary = message.GetSummary()
	}
}

func TestAccountLifecycle(t *testing.T) {
	o := startOperator(t, seatsPolicy)
	o.SetTime(time.Date(2030, time.March, 10, 12, 0, 0, 0, time.UTC))
	signUp := &rationv1.SetAccountRequest{Account: "acme", Plan: new("Free"), RequestId: "sign-up", Reason: "webhook"}
	o.setAccount(signUp)
	o.assertReserves("ada", acmeLabels, granted)
	o.assertAllowance(1, 1)

	upgrade := &rationv1.SetAccountRequest{Account: "acme", Plan: new("pro"), Seats: new(int64(3)), BillingAnchor: new("2030-01-15"), DryRun: true}
	if response := o.setAccount(upgrade); response.GetAccount().GetSeats() != 3 || response.GetPrevious().GetPlan() != "free" {
		t.Errorf("the dry run gave %v", response)
	}
	o.assertAllowance(1, 1)
	upgrade.DryRun = false
	o.setAccount(upgrade)
	o.assertAllowance(6, 1)
	const windowsQuery = "SELECT DISTINCT to_char(window_start AT TIME ZONE 'UTC', 'MM-DD'), to_char(window_end AT TIME ZONE 'UTC', 'MM-DD') FROM ration.usage"
	o.AssertRows(windowsQuery, "03-01|03-15")

	// A late duplicate does not undo the upgrade.
	if o.setAccount(signUp).GetChanged() || o.setAccount(upgrade).GetChanged() {
		t.Error("a duplicate changed the account")
	}
	signUp.Plan = new("pro")
	o.assertStatus(getError(o.admin.SetAccount(t.Context(), signUp)), codes.AlreadyExists, "other arguments")

	for _, isRemoved := range []bool{true, false} {
		if response := requireSuccess(o.admin.RemoveAccount(t.Context(), &rationv1.RemoveAccountRequest{Account: "acme"})); response.GetRemoved() != isRemoved {
			t.Errorf("got %v, expected removed to be %t", response, isRemoved)
		}
	}
	o.assertStatus(getError(o.admin.GetAccount(t.Context(), &rationv1.GetAccountRequest{Account: "acme"})), codes.NotFound, "no account")
	o.assertAllowance(0, 1)
	o.setAccount(&rationv1.SetAccountRequest{Account: "acme", Plan: new("pro"), BillingAnchor: new("2030-03-10")})
	o.assertAllowance(2, 1)

	o.setAccount(&rationv1.SetAccountRequest{Account: "acme", ResetWindow: true})
	o.assertAllowance(2, 0)
	o.AssertRows(windowsQuery, "03-01|03-10")
	o.AssertRows("SELECT account, plan, seats, billing_anchor, timezone FROM ration.accounts", "acme|pro|1|2030-03-10T00:00:00|UTC")
	o.AssertRows("SELECT count(*), min(detail ->> 'reason'), count(detail -> 'removed') FROM ration.events WHERE kind = 'account'", "5|webhook|1")
}

func TestInvalidAccountChanges(t *testing.T) {
	o := startOperator(t, seatsPolicy)
	maximum := func(limit string, value int64) []*rationv1.AccountMaximum {
		return []*rationv1.AccountMaximum{{Limit: limit, Value: &rationv1.AccountMaximum_Max{Max: value}}}
	}
	for expected, request := range map[string]*rationv1.SetAccountRequest{
		"account is empty":      {},
		"not a wildcard":        {Account: "*"},
		"did you mean `pro`":    {Account: "acme", Plan: new("proo")},
		"seats is 0":            {Account: "acme", Seats: new(int64(0))},
		"year first":            {Account: "acme", BillingAnchor: new("15/03/2026")},
		"unknown time zone":     {Account: "acme", Timezone: new("Mars")},
		"did you mean `member`": {Account: "acme", Maximums: maximum("members", 1)},
		"is negative":           {Account: "acme", Maximums: maximum("member", -1)},
	} {
		o.assertStatus(getError(o.admin.SetAccount(t.Context(), request)), codes.InvalidArgument, expected)
	}
	o.AssertRows("SELECT count(*) FROM ration.accounts", "0")

	o.setAccount(&rationv1.SetAccountRequest{Account: "acme", Plan: new("pro"), Maximums: maximum("member", 1)})
	for expected, policyYAML := range map[string]string{
		`plan "pro" is the plan of 1 account`:       strings.Replace(seatsPolicy, "pro:", "plus:", 1),
		`limit "member" has a maximum in 1 account`: strings.Replace(seatsPolicy, "member:", "person:", 1),
		"`account: org` names 1 account":            "limits: {}",
	} {
		o.assertStatus(getError(o.admin.ApplyPolicy(t.Context(), &rationv1.ApplyPolicyRequest{Yaml: policyYAML})), codes.FailedPrecondition, expected)
	}
	requireSuccess(o.admin.ApplyPolicy(t.Context(), &rationv1.ApplyPolicyRequest{Yaml: "limits: {}", Force: true}))
	o.assertStatus(getError(o.admin.SetAccount(t.Context(), &rationv1.SetAccountRequest{Account: "acme"})), codes.FailedPrecondition, "`account: org`")
}

func TestImportIsAllOrNothing(t *testing.T) {
	o := startOperator(t, seatsPolicy)
	o.SetTime(time.Date(2030, time.March, 10, 12, 0, 0, 0, time.UTC))
	o.setAccount(&rationv1.SetAccountRequest{Account: "acme", Plan: new("free")})
	o.assertReserves("ada", acmeLabels, granted)
	file := []byte("account,plan,billing_anchor\nacme,pro,2030-01-15\n")
	for i := range 5000 {
		file = fmt.Appendf(file, "org-%04d,free,\n", i)
	}

	// The repeated id is found after the first batch has been written.
	_, err := o.importAccounts(&rationv1.ImportAccountsRequest{Csv: append(slices.Clip(file), "org-4999,pro,\n"...)})
	o.assertStatus(err, codes.InvalidArgument, "line 5003, column 1")
	o.AssertRows("SELECT account, plan FROM ration.accounts", "acme|free")

	for i, part := range [][]byte{file[:50], file[50:]} {
		_, err = o.importAccounts(&rationv1.ImportAccountsRequest{UploadId: "upload", PartCount: 2})
		o.assertStatus(err, codes.FailedPrecondition, fmt.Sprintf("the upload has %d parts", i))
		requireSuccess(o.admin.UploadAccounts(t.Context(), &rationv1.UploadAccountsRequest{UploadId: "upload", PartNumber: int32(i + 1), Data: part}))
	}
	if summary := requireSuccess(o.importAccounts(&rationv1.ImportAccountsRequest{UploadId: "upload", PartCount: 2})); summary.GetCreated() != 5000 || summary.GetUpdated() != 1 {
		t.Errorf("got %v", summary)
	}
	o.assertAllowance(2, 1)
	o.AssertRows("SELECT DISTINCT extract(day FROM window_end AT TIME ZONE 'UTC') FROM ration.usage", "15")

	const stateQuery = "SELECT accounts_revision, (SELECT count(*) FROM ration.actions) FROM ration.clock"
	state := o.Query(stateQuery)
	if summary := requireSuccess(o.importAccounts(&rationv1.ImportAccountsRequest{Csv: file})); summary.GetUnchanged() != 5001 {
		t.Errorf("the second import gave %v", summary)
	}
	o.AssertRows(stateQuery, state)
	o.AssertRows("SELECT count(*) FROM ration.account_uploads", "0")

	var ids []string
	request := &rationv1.ListAccountsRequest{Prefix: "org-499", Plan: "FREE", PageSize: 5}
	for range 2 {
		page := requireSuccess(o.admin.ListAccounts(t.Context(), request))
		for _, a := range page.GetAccounts() {
			ids = append(ids, a.GetId())
		}
		request.PageToken = page.GetNextPageToken()
	}
	if len(ids) != 10 || ids[5] != "org-4995" || request.GetPageToken() != "" {
		t.Errorf("got %v and the token %q", ids, request.GetPageToken())
	}
}
