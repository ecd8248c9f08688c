package server_test

import (
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// These tests cover the details of a usage: what served the call, kinds of token, items, and
// providers' responses. A price of 0.001 is one nano-dollar for each token.

const servedUsagePolicy = `
limits:
  budget: {per: user, unit: usd, window: day, max: 1}
  tokens: {per: [user, model], unit: tokens, window: day, max: 1_000_000}
prices:
  cheap: {input: 0.001, output: 0.002}
  big:
    input: 0.01
    output: 0.02
    cache_write_1h: 0.05
    per_item: {web_search: 0.000001}
    rules:
      - {input_tokens_above: 1000, input: 0.03}
      - {when: {service_tier: batch}, multiplier: 0.5}
      - {when: {caller: backend, feature: trial}, input: 0}
  painter: {per_item: {image: 0.04}}
  local: {input: 0, output: 0}`

func parseUsageJSON(t *testing.T, text string) *rationv1.Usage {
	t.Helper()
	usage := new(rationv1.Usage)
	if err := protojson.Unmarshal([]byte(text), usage); err != nil {
		t.Fatal(err)
	}
	return usage
}

func (s *scenario) settleWithJSON(r *client.Reservation, usageJSON string) error {
	return getError(s.NewQuotaClient(0).Settle(s.t.Context(), &rationv1.SettleRequest{ReservationId: r.ID, Usage: parseUsageJSON(s.t, usageJSON)}))
}

func TestCostComesFromTheFirstSourceThatHasOne(t *testing.T) {
	s := newScenario(t, servedUsagePolicy)
	const advisor = `"additional_models": [{"model": "%s", "input_tokens": 10, "output_tokens": 1}]`
	for i, c := range []struct {
		requested, usage string
		expected         string // the ledger's model, tokens, nano-dollars, estimated and unpriced
	}{
		{"cheap", `"input_tokens": 100, "model": "big", "provider_cost_nanousd": 5, "cost_nanousd": 7`, "big|100|7|f|f"},
		{"cheap", `"input_tokens": 100, "model": "big", "provider_cost_nanousd": 5`, "big|100|1000|f|f"},
		{"cheap", `"input_tokens": 100, "model": "new", "provider_cost_nanousd": 5`, "new|100|5|f|f"},
		{"cheap", `"input_tokens": 100, "model": "new"`, "new|100|100|t|f"},
		{"cheap", `"input_tokens": 100, "model": "cheap-2026-01-31"`, "cheap-2026-01-31|100|100|f|f"},
		{"cheap", `"input_tokens": 100, "model": "cheaper"`, "cheaper|100|100|t|f"},
		{"", `"input_tokens": 100, "model": "big"`, "big|100|1000|f|f"},
		{"", `"input_tokens": 100, "model": "new"`, "new|100|0|f|t"},

		{"big", `"input_tokens": 1001`, "big|1001|30030|f|f"},
		{"big", `"input_tokens": 100, "service_tier": "batch"`, "big|100|500|f|f"},
		{"big", `"cache_write_tokens": 100, "token_details": {"cache_write_1h": 40}`, "big|100|2600|f|f"},
		{"big", `"item_counts": {"web_search": 3, "image": 0}`, "big|0|3000|f|f"},
		{"big", `"input_tokens": 100, "item_counts": {"image": 1}`, "big|100|1000|f|t"},
		{"big", `"input_tokens": 100, "item_counts": {"image": 1}, "provider_cost_nanousd": 5000`, "big|100|5000|f|f"},

		{"cheap", `"input_tokens": 100, ` + fmt.Sprintf(advisor, "big"), "cheap|111|220|f|f"},
		{"cheap", `"input_tokens": 100, ` + fmt.Sprintf(advisor, "new"), "cheap|111|112|t|f"},
		{"big", `"input_tokens": 1000, ` + fmt.Sprintf(advisor, ""), "big|1011|10120|f|f"}, // each is below the threshold
		{"", `"input_tokens": 100, "model": "big", ` + fmt.Sprintf(advisor, "new"), "big|111|1000|f|t"},
		{"", `"input_tokens": 100, "model": "new", ` + fmt.Sprintf(advisor, "big"), "new|111|120|f|t"},

		{"cheap", `"anthropic": {"model": "big", "usage": {"input_tokens": 100, "output_tokens": 10, "cache_read_input_tokens": 1}}`, "big|111|1210|f|f"},
		{"cheap", `"openai": {"model": "big", "usage": {"prompt_tokens": 100, "completion_tokens": 10}}, "item_counts": {"web_search": 1}`, "big|110|2200|f|f"},
		{"cheap", `"openai": {"model": "new", "usage": {"prompt_tokens": 100, "completion_tokens": 10, "cost": 0.00000033}}`, "new|110|330|f|f"},
		{"cheap", `"gemini": {"modelVersion": "big", "usageMetadata": {"promptTokenCount": 100, "candidatesTokenCount": 10}}`, "big|110|1200|f|f"},
		{"cheap", `"bedrock": {"usage": {"inputTokens": 100, "outputTokens": 10}}, "model": "big"`, "big|110|1200|f|f"},
	} {
		request := newRequest(fmt.Sprint("user-", i)).withLabels("model", c.requested).withEstimate(client.Usage{Estimated: true})
		r := s.reserve(request)
		for range 2 {
			s.requireNoError(s.settleWithJSON(r, "{"+c.usage+"}"))
		}
		if actual := s.Query(`SELECT labels->>'model', tokens, (cost_usd * 1e9)::bigint, estimated, unpriced FROM ration.ledger WHERE reservation_id = $1`, r.ID); actual != c.expected {
			t.Errorf("model %q and usage {%s}: the ledger has %s, expected %s", c.requested, c.usage, actual, c.expected)
		}
	}
	s.assertAuditPasses()
}

func TestServedModelDoesNotMatchTheCatchAllPrice(t *testing.T) {
	s := newScenario(t, "limits: {}\nprices: {cheap: {input: 0.001, output: 0}, '*': {input: 0.009, output: 0}}")
	for _, c := range [][3]string{
		{"a", "cheap", `{"input_tokens": 1, "model": "new"}`},
		{"b", "new", `{"input_tokens": 1, "model": "new"}`},
		{"c", "new", `{"input_tokens": 1, "model": "new", "provider_cost_nanousd": 4}`},
	} {
		s.requireNoError(s.settleWithJSON(s.reserve(newRequest(c[0]).withLabels("model", c[1])), c[2]))
	}
	s.AssertRows("SELECT user_id, (cost_usd * 1e9)::bigint, estimated FROM ration.ledger ORDER BY 1", "a|1|t", "b|9|f", "c|4|f")
}

func TestPriceRuleMatchesTheDefaultCaller(t *testing.T) {
	s := newScenario(t, servedUsagePolicy)
	s.reserveAndSettle(1, alice.withLabels("model", "big", "feature", "trial").withEstimate(client.Usage{InputTokens: 100, OutputTokens: 1}))
	s.assertUsed(alice, "budget", 20)
	s.assertAuditPasses()
}

func TestLedgerShowsWhatServedAndCountersAreThoseHeld(t *testing.T) {
	s := newScenario(t, servedUsagePolicy)
	request := alice.withLabels("model", "cheap", "service_tier", "auto").withTokens(10)
	s.requireNoError(s.reserve(request).Settle(t.Context(), client.Usage{
		InputTokens: 100, OutputTokens: 8, Model: "big", ServiceTier: "batch",
		Details: &client.UsageDetails{
			TokenDetails: map[string]int64{"reasoning": 5}, ItemCounts: map[string]int64{"web_search": 2}, ProviderCostNanoUSD: new(int64(9)),
			AdditionalModels: []client.ModelUsage{{Model: "cheap", InputTokens: 7}},
		},
	}))
	s.assertUsed(request, "tokens", 115)
	s.assertUsed(alice.withLabels("model", "big"), "tokens", 0)
	s.assertUsed(request, "budget", 580+2000+7)
	s.AssertRows("SELECT labels, requested_model, input_tokens, token_details, item_counts, additional_models, provider_cost_usd FROM ration.ledger",
		`{"model": "big", "service_tier": "batch"}|cheap|107|{"reasoning": 5}|{"web_search": 2}|[{"model": "cheap", "input_tokens": 7}]|0.000000009`)

	s.requireNoError(s.reserve(request).Settle(t.Context(), client.Usage{Tokens: 1, Model: "cheap-latest"}))
	s.requireNoError(s.reserve(request).Settle(t.Context(), client.Usage{Tokens: 2, Model: "cheap", ServiceTier: "auto"}))
	s.AssertRows("SELECT details FROM ration.history WHERE kind = 'settle' AND tokens < 3 ORDER BY tokens", `{"s":"-latest"}`, "")
	s.AssertRows("SELECT detail->>'model', detail->>'service_tier', detail->'item_counts' FROM ration.events WHERE kind = 'settle' ORDER BY detail->'tokens'",
		"cheap-latest||", "||", `big|batch|{"web_search": 2}`)
}

func TestDuplicatesCompareTheDetails(t *testing.T) {
	s := newScenario(t, servedUsagePolicy)
	const first = `{"input_tokens": 10, "model": "big", "item_counts": {"image": 1}}`
	request := alice.withLabels("model", "cheap").withTokens(10)
	r := s.reserve(request)
	s.requireNoError(s.settleWithJSON(r, first))
	s.requireNoError(s.settleWithJSON(r, `{"input_tokens": 10, "model": "big", "item_counts": {"image": 1, "web_search": 0}}`))
	for _, other := range []string{
		`{"input_tokens": 10}`,
		strings.Replace(first, `"big"`, `"big-001"`, 1),
		strings.Replace(first, `"image": 1`, `"image": 2`, 1),
		strings.Replace(first, `{`, `{"service_tier": "batch", `, 1),
		strings.Replace(first, `{`, `{"token_details": {"audio_input": 1}, `, 1),
		strings.Replace(first, `{`, `{"provider_cost_nanousd": 0, `, 1),
		strings.Replace(first, `: 10`, `: 9, "additional_models": [{"input_tokens": 1}]`, 1),
	} {
		if err := s.settleWithJSON(r, other); getErrorReason(err) != "RESERVATION_SETTLED" {
			t.Errorf("after %s, %s gave %v, expected RESERVATION_SETTLED", first, other, err)
		}
	}

	newSearches := func(count int64) testRequest {
		searches := alice.withLabels("model", "big").withEstimate(client.Usage{Details: &client.UsageDetails{ItemCounts: map[string]int64{"web_search": count}}})
		searches.ID = "searches"
		return searches
	}
	if original, duplicate := s.reserve(newSearches(1)), s.reserve(newSearches(1)); original.ID != duplicate.ID {
		t.Errorf("a duplicate got reservation %s, expected %s", duplicate.ID, original.ID)
	}
	s.assertReserveFails(newSearches(2), codes.AlreadyExists, "request_id was used")
}

func TestEstimateWithItemsIsHeldExtendedAndExpired(t *testing.T) {
	s := newScenario(t, servedUsagePolicy)
	newEstimate := func(item string, count int64) client.Usage {
		return client.Usage{InputTokens: 10, Details: &client.UsageDetails{ItemCounts: map[string]int64{item: count}}}
	}
	request := alice.withLabels("model", "big")
	s.assertReserveFails(request.withEstimate(newEstimate("image", 1)), codes.FailedPrecondition, `item_counts has "image", which has no price`)
	s.assertReserveFails(alice.withLabels("model", "painter").withEstimate(newEstimate("image", 1)), codes.FailedPrecondition, `"painter", which has no price for tokens`)

	r := s.reserve(request.withEstimate(newEstimate("web_search", 1)))
	if err := r.Extend(t.Context(), newEstimate("image", 1), 0); getErrorReason(err) != "NO_PRICE" {
		t.Errorf("an Extend with an unpriced item gave %v, expected NO_PRICE", err)
	}
	for range 2 {
		s.requireNoError(r.Extend(t.Context(), newEstimate("web_search", 3), 0))
	}
	s.AdvanceClock(time.Hour)
	s.WaitForExpiry()
	s.assertUsed(request, "budget", 3100)
	s.AssertRows("SELECT state, item_counts, estimated FROM ration.ledger", `expired|{"web_search": 3}|t`)
	s.AssertRows("SELECT count(*) FROM ration.events WHERE kind = 'extend'", "1")
	s.assertAuditPasses()
}

func TestUSDLimitDoesNotRefuseAFreeModel(t *testing.T) {
	s := newScenario(t, servedUsagePolicy)
	s.reserveAndSettle(1, alice.withEstimate(client.Usage{CostNanoUSD: new(int64(1e9))}))
	s.assertExhausted(alice.withLabels("model", "cheap").withEstimate(client.Usage{Estimated: true}), "budget")
	free := alice.withLabels("model", "local").withTokens(10)
	s.assertExhausted(free.withEstimate(client.Usage{CostNanoUSD: new(int64(1))}), "budget")
	s.assertDenied(free.withTokens(1_000_001), "tokens", rationv1.Reason_REASON_NEVER_FITS)

	r := s.reserve(free)
	s.requireNoError(r.Extend(t.Context(), client.Usage{Tokens: 20}, 0))
	s.requireNoError(r.Settle(t.Context(), client.Usage{InputTokens: 10, Model: "big"}))
	s.assertUsed(alice, "budget", 1e9+100)
	s.assertAuditPasses()
}

func TestTokenWeights(t *testing.T) {
	s := newScenario(t, `
limits:
  weighted: {per: user, unit: tokens, window: day, max: 1000, token_weights: {cache_read: 0.1, output: 5}}
  plain: {per: user, unit: tokens, window: day, max: 100_000}`)
	if denial := s.assertDenied(alice.withEstimate(client.Usage{InputTokens: 500, OutputTokens: 101}), "weighted", rationv1.Reason_REASON_NEVER_FITS); denial.OutputTokensThatFit != 100 {
		t.Errorf("OutputTokensThatFit is %d, expected 100", denial.OutputTokensThatFit)
	}
	r := s.reserve(alice.withEstimate(client.Usage{InputTokens: 100}))
	for _, c := range []struct {
		estimate        client.Usage
		weighted, plain int64
	}{
		{client.Usage{OutputTokens: 50}, 250, 100}, // fewer tokens that count for more
		{client.Usage{CacheReadTokens: 900}, 250, 900},
		{client.Usage{InputTokens: 300, CacheReadTokens: 901}, 391, 1201},
	} {
		s.requireNoError(r.Extend(t.Context(), c.estimate, 0))
		if weighted, plain := r.Limits[0].GetReserved(), r.Limits[1].GetReserved(); weighted != c.weighted || plain != c.plain {
			t.Errorf("after %+v, %d and %d are reserved, expected %d and %d", c.estimate, weighted, plain, c.weighted, c.plain)
		}
	}

	// The weights are stored with the limit, so they outlive its entry in the policy.
	s.ApplyPolicy("limits: {reweighted: {per: user, unit: tokens, window: day, max: 1000, token_weights: {output: 2}}}")
	s.RestartReplica(0)
	s.requireNoError(r.Settle(t.Context(), client.Usage{InputTokens: 1, OutputTokens: 10, CacheReadTokens: 100}))
	s.AssertRows("SELECT limit_name, used, reserved FROM ration.usage ORDER BY 1", "plain|111|0", "weighted|61|0")
	s.assertAuditPasses()
}

func TestBackdatedRecordUsesThePolicyOfItsTime(t *testing.T) {
	s := newScenario(t, "limits: {}\nprices: {old: {input: 0.001, output: 0}}")
	firstAppliedAt := s.Now()
	const versionCount = 6
	for version := 2; version <= versionCount; version++ {
		s.AdvanceClock(time.Hour)
		s.ApplyPolicy(fmt.Sprintf("limits: {}\nprices: {old: {input: 0.00%d, output: 0}}", version))
	}
	s.AdvanceClock(time.Hour)
	s.ApplyPolicy("limits: {}\nprices: {old: {input: 0.009, output: 0}, new: {input: 0.008, output: 0}}")
	s.Exec("UPDATE ration.policies SET source = 'unknown_key: 1' WHERE version = 5")
	s.RestartReplica(0) // One batch then needs more versions than an attempt loads.

	var calls []*rationv1.Call
	for i, c := range []struct {
		model string
		after time.Duration
	}{
		{"old", -time.Microsecond},
		{"old", 0},
		{"old", time.Hour - time.Microsecond},
		{"old", time.Hour},
		{"old", 2 * time.Hour},
		{"old", 3 * time.Hour},
		{"old", 4 * time.Hour},
		{"old", 5 * time.Hour},
		{"old", 6 * time.Hour},
		{"new", 0},
	} {
		calls = append(calls, newRecordCall(&rationv1.RecordRequest{
			User: "ann", RequestId: fmt.Sprint(i), Labels: map[string]string{"model": c.model},
			Usage: &rationv1.Usage{InputTokens: 1}, OccurredAt: timestamppb.New(firstAppliedAt.Add(c.after)),
		}))
	}
	for _, result := range newBatchStream(t, s.Service, 0).sendBatch(append(calls, calls[1])...) {
		if result.GetError() != nil {
			t.Error(result)
		}
	}
	s.AssertRows("SELECT string_agg((cost_usd * 1e9)::bigint::text, ' ' ORDER BY request_id) FROM ration.ledger", "9 1 1 2 3 4 9 6 9 8")
	s.assertAuditPasses()
}

func TestDatedRuleIsComparedWithTheTimeOfTheReserve(t *testing.T) {
	s := newScenario(t, "limits: {}\nprices: {large: {input: 0.001, output: 0, rules: [{effective_from: 2026-04-01, input: 0.002}]}}")
	request := alice.withLabels("model", "large").withTokens(1)
	s.stopClockAt("2026-03-31T23:59:59Z")
	early := s.reserve(request)
	s.stopClockAt("2026-04-01T00:00:00Z")
	s.requireNoError(early.Settle(t.Context(), client.Usage{InputTokens: 10}))
	s.reserveAndSettle(1, request)
	s.AssertRows("SELECT (cost_usd * 1e9)::bigint FROM ration.ledger ORDER BY created_at", "10", "2")
	s.assertAuditPasses()
}

func TestSettleUnderAnUnreadablePolicyVersionNeedsItsCost(t *testing.T) {
	s := newScenario(t, servedUsagePolicy)
	r := s.reserve(alice.withLabels("model", "big").withTokens(1))
	s.ApplyPolicy(servedUsagePolicy + "\n# changed")
	s.Exec("UPDATE ration.policies SET source = 'unknown_key: 1' WHERE version = 1")
	s.RestartReplica(0)
	if err := s.settleWithJSON(r, `{"tokens": 5}`); getErrorReason(err) != "POLICY_UNREADABLE" {
		t.Errorf("got %v, expected POLICY_UNREADABLE", err)
	}
	s.requireNoError(s.settleWithJSON(r, `{"tokens": 5, "cost_nanousd": 3}`))
	s.assertUsed(alice, "budget", 3)
}

func TestReservationOfStoredFormat1KeepsItsPrice(t *testing.T) {
	s := newScenario(t, "limits: {}\nprices: {large: {input: 9, output: 9}, big: {input: 9, output: 9}}")
	request := alice.withLabels("model", "large")
	plain, served := s.reserve(request), s.reserve(request)
	// The flag for a price; then 1,000,000 and 2,000,000 nano-dollars for a million tokens, and three zeros.
	s.Exec(`UPDATE ration.history SET terms = '\x02' || '\x80897a'::bytea || '\x8092f401'::bytea || '\x000000'::bytea`)
	s.RestartReplica(0)
	s.requireNoError(plain.Extend(t.Context(), client.Usage{InputTokens: 5}, 0))
	s.requireNoError(plain.Settle(t.Context(), client.Usage{InputTokens: 1, OutputTokens: 10, Model: "large-001"}))
	s.requireNoError(served.Settle(t.Context(), client.Usage{InputTokens: 100, Model: "big"}))
	s.AssertRows("SELECT (cost_usd * 1e9)::bigint, estimated FROM ration.ledger ORDER BY 1", "21|f", "100|t")
	s.assertAuditPasses()
}

func TestInvalidUsageNamesItsFieldAndLeavesTheReservationOpen(t *testing.T) {
	s := newScenario(t, servedUsagePolicy)
	r := s.reserve(alice.withLabels("model", "big").withTokens(1))
	var manyItems []string
	for i := range 17 {
		manyItems = append(manyItems, fmt.Sprintf(`"item-%d": 1`, i))
	}
	for usage, expected := range map[string]string{
		`"model": "` + strings.Repeat("m", 257) + `"`:                                                "usage.model has 257 bytes",
		`"service_tier": "\u0000"`:                                                                   "usage.service_tier contains a NUL",
		`"token_details": {"smell": 1}`:                                                              `usage.token_details has the unknown kind "smell"`,
		`"input_tokens": 1, "token_details": {"audio_input": 2}`:                                     "usage.token_details has 2 for audio_input",
		`"tokens": 5, "token_details": {"reasoning": 2}`:                                             "usage.token_details has 2 for reasoning",
		`"item_counts": {"image": -1}`:                                                               `usage.item_counts["image"] is -1`,
		`"item_counts": {"": 1}`:                                                                     "usage.item_counts has a name that is empty",
		`"item_counts": {` + strings.Join(manyItems, ",") + `}`:                                      "usage.item_counts has 17 entries",
		`"provider_cost_nanousd": -1`:                                                                "usage.provider_cost_nanousd is -1",
		`"additional_models": [{}` + strings.Repeat(",{}", 16) + `]`:                                 "usage.additional_models has 17 entries",
		`"additional_models": [{}, {"output_tokens": -1}]`:                                           "usage.additional_models[1].output_tokens is -1",
		`"additional_models": [{"token_details": {"reasoning": 1}}]`:                                 "usage.additional_models[0].token_details has 1",
		`"input_tokens": -1, "additional_models": [{"input_tokens": 1}]`:                             "usage.input_tokens is -1",
		`"input_tokens": 1e12, "additional_models": [{"input_tokens": 1}]`:                           "usage adds up to more than 10^12",
		fmt.Sprintf(`"input_tokens": %d, "additional_models": [{"input_tokens": 1}]`, math.MaxInt64): "usage.input_tokens is 9223372036854775807",

		`"openai": {}`:                 "usage.openai.usage is missing",
		`"gemini": {"candidates": []}`: "usage.gemini.usageMetadata is missing",
		`"anthropic": {"usage": {"input_tokens": 1, "output_tokens": -5}}`: "usage.anthropic.usage.output_tokens",
		`"input_tokens": 1, "bedrock": {"usage": {"inputTokens": 1}}`:      "usage.bedrock conflicts with token counts",
	} {
		if err := s.settleWithJSON(r, "{"+usage+"}"); status.Code(err) != codes.InvalidArgument || !strings.Contains(err.Error(), expected) {
			t.Errorf("usage {%.80s} gave %v, expected %q", usage, err, expected)
		}
	}
	if err := r.Settle(t.Context(), client.Usage{Model: "\xff"}); !strings.Contains(fmt.Sprint(err), "usage is not valid UTF-8") {
		t.Errorf("a model that is not UTF-8 gave %v", err)
	}
	s.AssertRows("SELECT state FROM ration.ledger", "open")
}
