package grpcapi_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/testing/rationtest"
)

const pricedPolicy = `limits:
  budget: {per: tenant, unit: usd, window: month, max: 100}
prices:
  small: {input: 1, output: 0}
  large: {input: 3, output: 0}
`

func (o operator) applyPolicy(request *rationv1.ApplyPolicyRequest) (*rationv1.ApplyPolicyResponse, error) {
	return o.admin.ApplyPolicy(o.t.Context(), request)
}

func (o operator) dryRunPolicy(yaml string) (*rationv1.ApplyPolicyResponse, error) {
	return o.applyPolicy(&rationv1.ApplyPolicyRequest{Yaml: yaml, DryRun: true})
}

// assertPreconditionFailed checks the code, the reason and parts of the message of err.
func (o operator) assertPreconditionFailed(err error, reason string, substrings ...string) {
	o.t.Helper()
	for _, substring := range substrings {
		o.assertStatus(err, codes.FailedPrecondition, substring)
	}
	if details := status.Convert(err).Details(); len(details) == 0 || details[0].(*errdetails.ErrorInfo).GetReason() != reason {
		o.t.Errorf("got %v with details %v, expected the reason %s", err, details, reason)
	}
}

// assertWarnings checks that there is one warning for each expected substring, in order.
func (o operator) assertWarnings(warnings []string, expected ...string) {
	o.t.Helper()
	matches := len(warnings) == len(expected)
	for i := 0; matches && i < len(expected); i++ {
		matches = strings.Contains(warnings[i], expected[i])
	}
	if !matches {
		o.t.Errorf("got the warnings %q, expected %q", warnings, expected)
	}
}

// waitForRollup waits until every charge is in the report tables.
func (o operator) waitForRollup() {
	o.t.Helper()
	o.WaitUntil("the rollup has every charge", func() bool {
		return requireSuccess(o.admin.Top(o.t.Context(), &rationv1.TopRequest{})).GetBehind() == nil
	})
}

func TestApplyRefusesToRemoveLimitWithOverridesOrGrants(t *testing.T) {
	const others = "limits:\n  total: {unit: tokens, window: month, max: 1000}\n"
	for _, window := range []string{"day", "first-use 24h", "lifetime"} {
		t.Run(window, func(t *testing.T) {
			original := others + "  credit: {per: user, unit: requests, window: " + window + ", max: 1}\n"
			renamed := strings.Replace(original, "credit", "balance", 1)
			o := startOperator(t, original)
			getCounter := func(user string) *rationv1.Counter { return &rationv1.Counter{Limit: "credit", User: user} }
			grant := func(user string) {
				requireSuccess(o.admin.Grant(t.Context(), &rationv1.GrantRequest{Counter: getCounter(user), Amount: 2}))
			}
			override := func(user string, until *timestamppb.Timestamp) {
				requireSuccess(o.admin.Override(t.Context(), &rationv1.OverrideRequest{
					Counter: getCounter(user), Change: &rationv1.OverrideRequest_Max{Max: 5}, Until: until,
				}))
			}

			override("expired", timestamppb.New(rationtest.StartTime.Add(time.Hour)))
			if window != "lifetime" {
				grant("previous-window")
			}
			o.AdvanceClock(25 * time.Hour)
			grant("spent")
			requireSuccess(o.admin.Adjust(t.Context(), &rationv1.AdjustRequest{Counter: getCounter("spent"), Used: new(int64(3))}))
			o.assertWarnings(requireSuccess(o.dryRunPolicy(renamed)).GetWarnings())

			override("alice", nil)
			override("bob", timestamppb.New(o.Now().Add(time.Hour)))
			grant("carol")
			const expected = `limit "credit" has 2 live overrides and 1 unspent grant`
			o.assertPreconditionFailed(getError(o.dryRunPolicy(others)), "POLICY_UNSAFE", expected, "--force")
			o.assertPreconditionFailed(getError(o.applyPolicy(&rationv1.ApplyPolicyRequest{Yaml: renamed})), "POLICY_UNSAFE", expected)
			o.AssertRows("SELECT max(version), (SELECT count(*) FROM ration.limits) FROM ration.policies", "1|2")

			o.assertWarnings(requireSuccess(o.applyPolicy(&rationv1.ApplyPolicyRequest{Yaml: renamed, Force: true})).GetWarnings(), expected)
			o.AssertRows("SELECT detail->>'version' FROM ration.events WHERE detail->'forced'->>0 LIKE '%2 live overrides%'", "2")
			// The limit is already removed, so the next change needs no force.
			o.assertWarnings(requireSuccess(o.dryRunPolicy(renamed + "on_expiry: release")).GetWarnings())
		})
	}
}

func TestApplyChecksRecentTraffic(t *testing.T) {
	labels := map[string]string{"tenant": "acme", "model": "large"}
	record := func(o operator) {
		requireSuccess(o.caller.Record(o.t.Context(), &rationv1.RecordRequest{User: "alice", Labels: labels, Usage: &rationv1.Usage{Tokens: 5}}))
	}
	for name, sendTraffic := range map[string]func(operator){
		"open": func(o operator) { o.assertReserves("alice", labels, granted) },
		"aggregated": func(o operator) {
			record(o)
			o.waitForRollup()
			o.AdvanceClock(6 * 24 * time.Hour)
		},
		"in the rollup queue": func(o operator) {
			// Without the state's row, no replica can run the rollup.
			o.Exec("DELETE FROM ration.rollup_state")
			record(o)
		},
	} {
		t.Run(name, func(t *testing.T) {
			o := startOperator(t, pricedPolicy)
			sendTraffic(o)
			requiresTeam := pricedPolicy + "require_labels: [tenant, team]\n"
			withoutLarge := strings.Replace(pricedPolicy, "  large: {input: 3, output: 0}\n", "", 1)
			for yaml, expected := range map[string]string{requiresTeam: `labels["team"] is missing`, withoutLarge: `"large", which has no price`} {
				o.assertPreconditionFailed(getError(o.dryRunPolicy(yaml)), "POLICY_UNSAFE", expected, `user "alice"`)
				o.assertPreconditionFailed(getError(o.applyPolicy(&rationv1.ApplyPolicyRequest{Yaml: yaml})), "POLICY_UNSAFE", expected)
			}
			o.assertAdminEvents("policy|operator|1")

			for yaml, expected := range map[string][]string{
				pricedPolicy + "require_labels: [tenant, caller]":                                nil,
				strings.Replace(pricedPolicy, "  small: {input: 1, output: 0}\n", "", 1):         nil,
				strings.Replace(pricedPolicy, "budget: {per: tenant", "other: {per: tennant", 1): {`label "tennant"`},
				strings.Replace(pricedPolicy, "max: 100", "max: 100, when: {Tenant: acme}", 1):   {`label "Tenant": did you mean "tenant"?`},
				strings.Replace(withoutLarge, "max: 100", "max: 100, when: {model: small}", 1):   {`model "large" loses its price`},
			} {
				o.assertWarnings(requireSuccess(o.dryRunPolicy(yaml)).GetWarnings(), expected...)
			}

			forced := requireSuccess(o.applyPolicy(&rationv1.ApplyPolicyRequest{Yaml: requiresTeam, Force: true}))
			o.assertWarnings(forced.GetWarnings(), `labels["team"] is missing`, `label "team"`)
			// Calls that the policy in force already rejects do not block the next change.
			o.assertWarnings(requireSuccess(o.dryRunPolicy(requiresTeam+"on_expiry: release")).GetWarnings(), `label "team"`)
		})
	}
}

func TestApplyFindsTheDroppedPriceOfAModelThatServedUnderADatedName(t *testing.T) {
	o := startOperator(t, pricedPolicy)
	labels, usage := map[string]string{"tenant": "acme", "model": "large"}, &rationv1.Usage{Tokens: 5, Model: "large-2027-01-15"}
	requireSuccess(o.caller.Record(t.Context(), &rationv1.RecordRequest{User: "alice", Labels: labels, Usage: usage}))
	o.waitForRollup()
	withoutLarge := strings.Replace(pricedPolicy, "  large: {input: 3, output: 0}\n", "", 1)
	o.assertPreconditionFailed(getError(o.dryRunPolicy(withoutLarge)), "POLICY_UNSAFE", `"large", which has no price`)
}

func TestApplyIgnoresTrafficOlderThanSevenDays(t *testing.T) {
	o := startOperator(t, pricedPolicy)
	requireSuccess(o.caller.Record(t.Context(), &rationv1.RecordRequest{User: "alice", Usage: &rationv1.Usage{}}))
	o.waitForRollup()
	o.AdvanceClock(9 * 24 * time.Hour)
	o.assertWarnings(requireSuccess(o.dryRunPolicy(pricedPolicy+"require_labels: [team]")).GetWarnings(), `not checked: "team", "tenant"`)
}

func TestApplyAcceptsUnpricedModelWhoseCallsSendTheirCost(t *testing.T) {
	o := startOperator(t, pricedPolicy)
	labels, usage := map[string]string{"tenant": "acme", "model": "custom"}, &rationv1.Usage{Tokens: 5, CostNanousd: new(int64(7))}
	requireSuccess(o.caller.Record(t.Context(), &rationv1.RecordRequest{User: "alice", Labels: labels, Usage: usage}))
	o.waitForRollup()
	o.assertWarnings(requireSuccess(o.dryRunPolicy(pricedPolicy + "on_expiry: release")).GetWarnings())
	o.assertPreconditionFailed(getError(o.dryRunPolicy(pricedPolicy+"require_labels: [team]")), "POLICY_UNSAFE", `labels["team"]`)
}

func TestApplyWarnsOfCallsWithoutEstimate(t *testing.T) {
	const requestsOnly = "limits:\n  daily: {per: user, unit: requests, window: day, max: 5}\n"
	o := startOperator(t, requestsOnly)
	requireSuccess(o.caller.Reserve(t.Context(), &rationv1.ReserveRequest{User: "alice"}))
	response := requireSuccess(o.dryRunPolicy(requestsOnly + "  total: {unit: tokens, window: day, max: 5}\n"))
	o.assertWarnings(response.GetWarnings(), `estimate is required, because limit "total"`)
}

func TestApplyFindsModelsAndLabelsOutsideTheSample(t *testing.T) {
	o := startOperator(t, pricedPolicy)
	requireSuccess(o.caller.Record(t.Context(), &rationv1.RecordRequest{
		User: "zoe", Labels: map[string]string{"model": "large", "region": "eu"}, Usage: &rationv1.Usage{Tokens: 5},
	}))
	o.waitForRollup()
	// These users sort before zoe, and fill the sample of that day.
	o.Exec(`INSERT INTO ration.user_spend_by_hour (day, hour, labels_hash, user_id, labels, requests, tokens, cost_nanousd)
		SELECT $1, $2, gen_random_uuid(), 'user-' || n, '{"model":"small","tenant":"acme"}', 1, 1, 1 FROM generate_series(1, 7000) AS n`,
		rationtest.StartTime, rationtest.StartTime)

	withoutLarge := strings.Replace(pricedPolicy, "  large: {input: 3, output: 0}\n", "", 1)
	o.assertPreconditionFailed(getError(o.dryRunPolicy(withoutLarge)), "POLICY_UNSAFE", `"large", which has no price`)
	o.assertWarnings(requireSuccess(o.dryRunPolicy(strings.Replace(pricedPolicy, "max: 100", "max: 100, when: {region: eu}", 1))).GetWarnings())
	zoe := &rationv1.Selector{User: "zoe"}
	o.assertWarnings(requireSuccess(o.admin.Pause(t.Context(), &rationv1.PauseRequest{Selector: zoe})).GetWarnings())
}

func TestApplyRefusalHasBoundedLength(t *testing.T) {
	const wildcardPrice = "  \"*\": {input: 1, output: 0}\n"
	o := startOperator(t, pricedPolicy+wildcardPrice)
	for i := range 30 {
		o.assertReserves("alice", map[string]string{"tenant": "acme", "model": fmt.Sprint("model-", i)}, granted)
	}
	o.assertPreconditionFailed(getError(o.dryRunPolicy(pricedPolicy)), "POLICY_UNSAFE", "and 20 more")
}

func TestApplyIfVersionAndMessage(t *testing.T) {
	o := startOperator(t, "")
	apply := func(maximum int, ifVersion int32, message string) error {
		yaml := fmt.Sprintf("limits: {daily: {unit: requests, window: day, max: %d}}", maximum)
		return getError(o.applyPolicy(&rationv1.ApplyPolicyRequest{Yaml: yaml, IfVersion: &ifVersion, Message: message, Force: true}))
	}
	o.assertPreconditionFailed(apply(1, 1, ""), "POLICY_VERSION_MISMATCH", "no policy")
	requireSuccess(0, apply(1, 0, ""))
	for range 2 { // a retry after a lost response succeeds
		requireSuccess(0, apply(3, 1, "Raise the limit\n\nTicket 7"))
	}
	o.assertPreconditionFailed(apply(2, 1, "older"), "POLICY_VERSION_MISMATCH", "version 2 is in force")
	o.assertPreconditionFailed(apply(2, 0, "older"), "POLICY_VERSION_MISMATCH", "version 2 is in force")
	o.assertStatus(apply(2, -1, ""), codes.InvalidArgument, "if_version")
	o.assertStatus(apply(2, 2, "a\x00"), codes.InvalidArgument, "message")
	o.assertStatus(apply(2, 2, strings.Repeat("a", 4097)), codes.InvalidArgument, "message")
	o.AssertRows("SELECT detail->>'version', detail->>'message' FROM ration.events ORDER BY 1", "1|", "2|Raise the limit\n\nTicket 7")
}

func TestConcurrentAppliesWithTheSameIfVersion(t *testing.T) {
	o := startOperator(t, adminPolicy)
	countSuccesses := func(ifVersion *int32, comment string) (successCount int) {
		const applyCount = 6
		results := make(chan error, applyCount)
		for i := range applyCount {
			admin, yaml := o.NewAdminClient(i%2), fmt.Sprintf("%s# %s %d", adminPolicy, comment, i)
			go func() {
				results <- getError(admin.ApplyPolicy(t.Context(), &rationv1.ApplyPolicyRequest{Yaml: yaml, IfVersion: ifVersion}))
			}()
		}
		for range applyCount {
			if <-results == nil {
				successCount++
			}
		}
		return successCount
	}
	if conditional, unconditional := countSuccesses(new(int32(1)), "conditional"), countSuccesses(nil, "plain"); conditional != 1 || unconditional != 6 {
		t.Errorf("%d applies with if_version and %d without succeeded, expected 1 and 6", conditional, unconditional)
	}
}

func TestApplyReplacesUnreadablePolicy(t *testing.T) {
	o := startOperator(t, adminPolicy)
	o.Exec(`INSERT INTO ration.policies (version, applied_at, actor, source) VALUES (2, now(), 'operator', 'future_key: 1');
		UPDATE ration.settings SET revision = revision + 1`)
	o.assertPreconditionFailed(getError(o.admin.GetPolicy(t.Context(), &rationv1.GetPolicyRequest{})),
		"POLICY_UNREADABLE", "version 2", "future_key", "ration policy apply")

	// Pause and the earlier versions do not depend on the policy in force.
	requireSuccess(o.admin.Pause(t.Context(), &rationv1.PauseRequest{Selector: &rationv1.Selector{User: "bob"}}))
	previous := requireSuccess(o.admin.GetPolicy(t.Context(), &rationv1.GetPolicyRequest{Version: 1}))
	response := requireSuccess(o.applyPolicy(&rationv1.ApplyPolicyRequest{Yaml: previous.GetYaml(), IfVersion: new(int32(2))}))
	if response.GetVersion() != 3 {
		t.Errorf("got %v, expected version 3", response)
	}
	o.assertWarnings(response.GetWarnings(), "version 2 cannot be read")
	o.WaitUntil("calls are granted", func() bool {
		response, _ := o.caller.Reserve(t.Context(), &rationv1.ReserveRequest{User: "alice", Estimate: &rationv1.Usage{}})
		return response.GetGranted()
	})
}

func TestApplyReplacesPolicyWithUnreadableLimit(t *testing.T) {
	o := startOperator(t, adminPolicy)
	o.Exec(`UPDATE ration.limits SET timezone = 'Future/Zone' WHERE name = 'daily'`)
	o.assertPreconditionFailed(getError(o.admin.GetOverview(t.Context(), &rationv1.GetOverviewRequest{})), "POLICY_UNREADABLE", `limit "daily"`)
	o.assertStatus(getError(o.dryRunPolicy(adminPolicy+"on_expiry: release")), codes.InvalidArgument, "rename the limit")
	requireSuccess(o.applyPolicy(&rationv1.ApplyPolicyRequest{Yaml: strings.Replace(adminPolicy, "daily", "renamed", 1)}))
	o.assertReserves("alice", nil, granted, rationv1.Reason_REASON_EXHAUSTED)
}

func TestCallsReportUnreadablePolicy(t *testing.T) {
	o := startOperator(t, adminPolicy)
	o.Exec(`INSERT INTO ration.policies (version, applied_at, actor, source) VALUES (2, now(), 'operator', 'future_key: 1');
		UPDATE ration.settings SET revision = revision + 1`)
	startedLater := o.NewQuotaClient(o.AddReplica())
	for _, caller := range []rationv1.QuotaServiceClient{o.caller, startedLater} {
		_, err := caller.Reserve(t.Context(), &rationv1.ReserveRequest{User: "alice", Estimate: &rationv1.Usage{}})
		o.assertPreconditionFailed(err, "POLICY_UNREADABLE", "version 2")
	}
}

func TestApplyPolicy(t *testing.T) {
	o := startOperator(t, "")
	apply := func(yaml string, dryRun bool) (*rationv1.ApplyPolicyResponse, error) {
		return o.admin.ApplyPolicy(t.Context(), &rationv1.ApplyPolicyRequest{Yaml: yaml, DryRun: dryRun, Filename: "mine.yaml"})
	}
	o.assertStatus(getError(o.admin.GetPolicy(t.Context(), &rationv1.GetPolicyRequest{})), codes.FailedPrecondition, "no policy")
	requireSuccess(apply(adminPolicy, false))
	if duplicate := requireSuccess(apply(adminPolicy, false)); duplicate.GetChanged() || duplicate.GetVersion() != 1 {
		t.Errorf("the same file again: %v", duplicate)
	}
	raised := strings.Replace(adminPolicy, "max: 1,", "max: 2,", 1)
	if preview := requireSuccess(apply(raised, true)); !preview.GetChanged() || len(preview.GetChanges()) != 1 {
		t.Errorf("a dry run: %v", preview)
	}
	o.assertStatus(getError(apply(strings.Replace(raised, "window: month", "windw: month", 1), false)), codes.InvalidArgument, "mine.yaml:3")
	o.assertStatus(getError(apply(strings.Replace(raised, "window: month", "window: week", 1), false)), codes.InvalidArgument, "mine.yaml:3")
	o.assertStatus(getError(apply(raised+strings.Repeat("#", policy.MaxBytes-len(raised)+1), false)), codes.InvalidArgument, "1 MiB")
	o.assertReserves("alice", nil, granted, rationv1.Reason_REASON_EXHAUSTED)

	largest := raised + strings.Repeat("#", policy.MaxBytes-len(raised))
	requireSuccess(apply(largest, false))
	o.assertReserves("alice", nil, granted, rationv1.Reason_REASON_EXHAUSTED)
	for version, expected := range map[int32]string{0: largest, 1: adminPolicy} {
		actual := requireSuccess(o.admin.GetPolicy(t.Context(), &rationv1.GetPolicyRequest{Version: version}))
		if actual.GetYaml() != expected || actual.GetActor() != "operator" || actual.GetUnits()["total"] != "tokens" {
			t.Errorf("version %d: %.300s", version, actual.String())
		}
	}
	o.assertAdminEvents("policy|operator|2")
}
