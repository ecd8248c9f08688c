package policy_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/pricing"
)

const ruledPricePolicy = `limits: {}
prices:
  large-*:
    input: 3
    output: 15
    cache_write_1h: 6
    per_item: {web_search: 0.01, character: 0.0000000005}
    rules:
      - {effective_from: 2027-02-01, input: 2.5}
      - {input_tokens_above: 200_000, input: 6}
      - {when: {Service_Tier: [Batch, flex], user: "bulk-*"}, multiplier: 0.5}
imported_prices:
  small: {input: 1, output: 2}
`

func TestPriceRulesApplyAsWritten(t *testing.T) {
	price := parsePolicy(t, ruledPricePolicy).Prices.FindPrice("large-1")
	date := time.Date(2027, 2, 1, 0, 0, 0, 0, time.UTC)
	for _, c := range []struct {
		inputTokens int64
		call        pricing.Call
		expected    int64
	}{
		{1, pricing.Call{CreatedAt: date.Add(-1)}, 3000},
		{1, pricing.Call{CreatedAt: date}, 2500},
		{200_000, pricing.Call{}, 600_000_000},
		{200_001, pricing.Call{}, 1_200_006_000},
		{1, pricing.Call{User: "bulk-1", ServiceTier: "batch"}, 1500},
		{1, pricing.Call{User: "Bulk-1", ServiceTier: "batch"}, 3000},
	} {
		var cost pricing.Cost
		cost.AddPrice(price, &pricing.Quantities{Tokens: [4]int64{c.inputTokens}, ItemCounts: map[string]int64{"character": 10}}, &c.call)
		actual, _ := cost.RoundUp()
		assertEqual(t, fmt.Sprint(c), actual, c.expected+5)
	}
}

func TestFormatPriceParsesToTheSamePrice(t *testing.T) {
	price := parsePolicy(t, ruledPricePolicy).Prices.FindPrice("large-1")
	text := policy.FormatPrice(price)
	assertEqual(t, "text", text, "{input: 3, output: 15, cache_write_1h: 6, per_item: {character: 0.0000000005, web_search: 0.01}, rules: ["+
		"{effective_from: 2027-02-01, input: 2.5}, {input_tokens_above: 200000, input: 6}, {when: {service_tier: [batch, flex], user: [bulk-*]}, multiplier: 0.5}]}")
	assertEqual(t, "price", parsePolicy(t, "limits: {}\nprices: {m: "+text+"}").Prices.FindPrice("m"), price)
}

func TestEffectiveFromIsUTCUnlessItHasAnOffset(t *testing.T) {
	for _, text := range []string{"2027-02-01", `"2027-02-01"`, "2027-02-01T00:00Z", "2027-02-01 00:00:00", "2027-02-01T09:00:00+09:00"} {
		p := parsePolicy(t, "timezone: Asia/Tokyo\nlimits: {}\nprices: {m: {per_request: 1, rules: [{per_request: 2, effective_from: "+text+"}]}}")
		assertEqual(t, text, p.Prices.FindPrice("m").GetRules()[0].EffectiveFrom.Format(time.RFC3339), "2027-02-01T00:00:00Z")
	}
}

func TestInvalidPricesAreRejected(t *testing.T) {
	const base = "input: 1, output: 1, "
	for keys, expected := range map[string]string{
		"input: 1":                            "has `input` but no `output`: add that price, or `output: 0`",
		"output: 1":                           "has `output` but no `input`",
		"per_request: 1, audio_input: 1":      "has `audio_input` but no `input`",
		"per_request: 1, rules: [{input: 1}]": "has `input` but no `output`",
		"per_item: {}":                        "has no price",
		"input: 0.000003, output: 1":          "0.000003 is below 0.001: if it is the price of one token, write 3",
		base + "rules: [{reasoning: 0.0009}]": "is below 0.001",
		base + "audio_imput: 1":               "did you mean `audio_input`?",
		base + "multiplier: 2":                "belongs to a rule",
		base + "per_item: {reasoning: 1}":     "is not an item",
		base + "per_item: {a: 1e-13}":         "more than 12 decimal places",
		base + "per_item: {a: 1_000_001}":     "write 0 to 1000000",
		base + "rules: [{multiplier: -1}]":    "is negative",
		base + "rules: [{multiplier: 50%}]":   "is not a number",
		base + "rules: [{when: {a: b}}]":      "changes no price",

		base + "rules: [{when: {a: '!b'}, input: 2}]":                "list the values that the rule applies to",
		base + "rules: [{effective_from: 01/02/2027, input: 2}]":     "is not a date",
		base + "rules: [{effective_from: 2027-02-30, input: 2}]":     "is not a date",
		base + "rules: [{input_tokens_above: 200,000, input: 2}]":    "has a comma",
		base + "rules: [" + strings.Repeat("{input: 2}, ", 65) + "]": "more than 64 rules",
	} {
		assertParseError(t, "limits: {}\nprices: {m: {"+keys+"}}", 2, expected)
		assertParseError(t, "limits: {}\nimported_prices: {m: {"+keys+"}}", 2, expected)
	}
	parsePolicy(t, "limits: {}\nprices: {m: {input: 0.001, output: 0, per_request: 0.000001}}")
}

func TestStoredPricesLoadWithTheirEarlierMeaning(t *testing.T) {
	p, err := policy.ParseStored("version 1", []byte("limits: {}\nprices: {a: {input: 0.000003}, b: {output: 2}, c: {per_request: 1, cache_read: 2}}"))
	if err != nil {
		t.Fatal(err)
	}
	for model, expected := range map[string]pricing.Flat{
		"a": {Input: 3000, CacheRead: 3000, CacheWrite: 3000}, "b": {Output: 2e9}, "c": {PerRequest: 1e9, CacheRead: 2e9},
	} {
		assertEqual(t, model, getFlatPrice(p, model), expected)
	}
}

func TestImportedSnapshotKeepsTheOwnPriceOfItsModel(t *testing.T) {
	p := parsePolicy(t, "limits: {}\nprices: {m: {input: 1, output: 1}}\nimported_prices: {m: {input: 2, output: 2}, m-001: {output: 2.0, input: 2}}")
	assertEqual(t, "price", policy.FormatPrice(p.Prices.FindServedPrice("m", "m-001")), "{input: 1, output: 1}")
}

func TestDescribeChangesListsThePricesThatMoved(t *testing.T) {
	for _, c := range []struct{ from, to, expected string }{
		{"output: 2", "output: 2.5", "change imported price small: output from 2 to 2.5"},
		{"output: 2", "output: 2.0, cache_read: 1", ""},
		{"  small: {input: 1, output: 2}", "  {}", "remove imported price small"},
		{"cache_write_1h: 6", "reasoning: 6", "change price large-*: reasoning set to 6\nchange price large-*: cache_write_1h removed (was 6)"},
		{"web_search: 0.01", "web_search: 0.02", "change price large-*: per_item.web_search from 0.01 to 0.02"},
		{"output: 15", "output: 15\n    cache_read: 3", "change price large-*: cache_read from the default to 3"},
		{"[Batch, flex]", "[flex, batch]", ""},
		{"2027-02-01", "2027-03-01", "change price large-*: rule 1 from {effective_from: 2027-02-01, input: 2.5} to {effective_from: 2027-03-01, input: 2.5}"},
	} {
		lines := policy.DescribeChanges(parsePolicy(t, ruledPricePolicy), parsePolicy(t, strings.Replace(ruledPricePolicy, c.from, c.to, 1)))
		assertEqual(t, c.to, strings.Join(lines, "\n"), c.expected)
	}
	assertEqual(t, "first version", policy.DescribeChanges(nil, parsePolicy(t, ruledPricePolicy))[1:], []string{"add imported prices: 1"})
}

// getFlatPrice returns zeros if model has no price.
func getFlatPrice(p *policy.Policy, model string) (flat pricing.Flat) {
	if price := p.Prices.FindPrice(model); price != nil {
		flat, _ = price.GetFlat()
	}
	return flat
}
