package pricing_test

import (
	"fmt"
	"maps"
	"math"
	"math/big"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ration/ration/internal/pricing"
	"github.com/ration/ration/internal/wildcard"
)

type (
	amounts = map[string]int64
	tokens  = [pricing.PartCount]int64
)

const dollar = 1_000_000_000

var (
	startTime = time.Date(2027, 2, 1, 0, 0, 0, 0, time.UTC)
	batchTier = []pricing.Condition{{Label: "service_tier", Patterns: []wildcard.Pattern{{"batch"}}, IgnoresCase: true}}
	itemNames = []string{"image", "second", "web_search"}
)

func TestCostFollowsKindsItemsAndRules(t *testing.T) {
	price := pricing.NewPrice(pricing.Rates{
		Amounts: amounts{"input": 3 * dollar, "output": 15 * dollar, "audio_input": 32 * dollar, "per_request": 7},
		PerItem: amounts{"web_search": 1e10, "pixel": 1},
	}, []pricing.Rule{
		{EffectiveFrom: startTime, Amounts: amounts{"input": 2 * dollar}},
		{MinInputTokens: 201, Amounts: amounts{"input": 6 * dollar}},
		{When: batchTier, Multiplier: big.NewRat(1, 2)},
	})
	batchLabels := map[string]string{"service_tier": "BATCH"}
	for name, c := range map[string]struct {
		quantities pricing.Quantities
		call       pricing.Call
		expected   int64
	}{
		"a cache takes the input price":     {quantities: pricing.Quantities{Tokens: tokens{1, 1, 1, 1}}, expected: 24_007},
		"a kind is within its part":         {quantities: pricing.Quantities{Tokens: tokens{3}, TokenDetails: amounts{"audio_input": 1}}, expected: 38_007},
		"cached audio is not audio_input":   {quantities: pricing.Quantities{Tokens: tokens{0, 0, 1}, TokenDetails: amounts{"audio_cache_read": 1}}, expected: 3007},
		"unsplit takes the higher price":    {quantities: pricing.Quantities{Unsplit: 2}, expected: 30_007},
		"items below a nano-dollar add up":  {quantities: pricing.Quantities{ItemCounts: amounts{"pixel": 1001}}, expected: 9},
		"at the threshold":                  {quantities: pricing.Quantities{Tokens: tokens{100, 0, 100}}, expected: 600_007},
		"above it, with cached input":       {quantities: pricing.Quantities{Tokens: tokens{100, 0, 100, 1}}, expected: 1_206_007},
		"before the date":                   {pricing.Quantities{Tokens: tokens{1}}, pricing.Call{CreatedAt: startTime.Add(-1)}, 3007},
		"on the date":                       {pricing.Quantities{Tokens: tokens{1}}, pricing.Call{CreatedAt: startTime}, 2007},
		"a multiplier scales only tokens":   {pricing.Quantities{Tokens: tokens{1}, ItemCounts: amounts{"web_search": 1}}, pricing.Call{Labels: batchLabels}, 10_001_507},
		"the served tier replaces a label":  {pricing.Quantities{Tokens: tokens{1}}, pricing.Call{Labels: batchLabels, ServiceTier: "flex"}, 3007},
		"a continuation has no per_request": {pricing.Quantities{Tokens: tokens{1}}, pricing.Call{SkipsPerRequest: true}, 3000},
	} {
		var cost pricing.Cost
		cost.AddPrice(price, &c.quantities, &c.call)
		if actual, ok := cost.RoundUp(); !ok || actual != c.expected {
			t.Errorf("%s: the cost is %d, %v, expected %d", name, actual, ok, c.expected)
		}
	}
}

func TestCostOfSeveralModelsIsRoundedOnce(t *testing.T) {
	fifth := pricing.Rates{Amounts: amounts{"input": 200_000, "output": 0}}
	var cost pricing.Cost
	for _, rules := range [][]pricing.Rule{nil, nil, {{Multiplier: big.NewRat(3, 1)}}} {
		cost.AddPrice(pricing.NewPrice(fifth, rules), &pricing.Quantities{Tokens: tokens{1}}, &pricing.Call{})
	}
	if actual, ok := cost.RoundUp(); actual != 1 || !ok {
		t.Errorf("the cost is %d, %v, expected 1", actual, ok)
	}
}

func TestCostAboveTheMaximumIsReported(t *testing.T) {
	for _, multiplier := range []*big.Rat{nil, big.NewRat(1, 1)} {
		price := pricing.NewPrice(pricing.Rates{Amounts: amounts{"input": 1e15, "output": 1, "cache_read": math.MaxInt64}}, []pricing.Rule{{Multiplier: multiplier}})
		for counts, expected := range map[tokens]bool{{1e6}: true, {1e6, 1}: false, {0, 0, pricing.MaxCount}: false} {
			var cost pricing.Cost
			cost.AddPrice(price, &pricing.Quantities{Tokens: counts}, &pricing.Call{})
			if _, ok := cost.RoundUp(); ok != expected {
				t.Errorf("%v with multiplier %v: ok is %v, expected %v", counts, multiplier, ok, expected)
			}
		}
	}
	// These add up to 2^128 femto-dollars, which a sum that wraps would make free.
	var cost pricing.Cost
	for range 1 << 16 {
		cost.AddPrice(pricing.NewPrice(pricing.Rates{Amounts: amounts{"input": 1 << 62}}, nil), &pricing.Quantities{Tokens: tokens{1 << 50}}, &pricing.Call{})
	}
	if actual, ok := cost.RoundUp(); ok {
		t.Errorf("the cost is %d, expected an overflow", actual)
	}
}

// generator draws values of every magnitude, so that costs are on both sides of the maximum.
type generator struct{ *rand.Rand }

func (g generator) drawAmount(maxDigits int) int64 {
	return g.Int64N(int64(math.Pow10(g.IntN(maxDigits + 1))))
}

func (g generator) drawRates() pricing.Rates {
	rates := pricing.Rates{Amounts: amounts{}, PerItem: amounts{}}
	for _, key := range slices.Concat(pricing.PartNames[:], pricing.ListKindNames(), []string{"per_request"}) {
		if g.IntN(5) == 0 {
			rates.Amounts[key] = g.drawAmount(15)
		}
	}
	for _, name := range itemNames[:g.IntN(3)] {
		rates.PerItem[name] = g.drawAmount(18)
	}
	return rates
}

// drawPrice returns a price that a policy can have: with both input and output, or with neither
// and no other token price.
func (g generator) drawPrice() (base pricing.Rates, rules []pricing.Rule) {
	if base = g.drawRates(); g.IntN(8) == 0 {
		maps.DeleteFunc(base.Amounts, func(key string, _ int64) bool { return key != "per_request" })
		return base, nil
	}
	base.Amounts["input"], base.Amounts["output"] = g.drawAmount(15), g.drawAmount(15)
	for range g.IntN(5) {
		rule := pricing.Rule{Rates: g.drawRates(), MinInputTokens: g.drawAmount(6)}
		if g.IntN(2) == 0 {
			rule.EffectiveFrom = startTime.Add(time.Duration(g.IntN(3) - 1))
		}
		if g.IntN(3) == 0 {
			rule.When = batchTier
		}
		if g.IntN(2) == 0 {
			rule.Multiplier = big.NewRat(g.drawAmount(12), []int64{1, 2, 100, 1e9}[g.IntN(4)])
		}
		rules = append(rules, rule)
	}
	return base, rules
}

func (g generator) drawQuantities() pricing.Quantities {
	q := pricing.Quantities{TokenDetails: amounts{}, ItemCounts: amounts{}}
	for _, name := range itemNames[:g.IntN(4)] {
		q.ItemCounts[name] = g.drawAmount(12)
	}
	if g.IntN(6) == 0 {
		q.Unsplit = g.drawAmount(12)
		return q
	}
	for part := range q.Tokens {
		q.Tokens[part] = g.drawAmount(11)
	}
	for range g.IntN(4) {
		kind, count := pricing.Kinds[g.IntN(len(pricing.Kinds))], g.drawAmount(10)
		q.TokenDetails[kind.Name] += count
		q.Tokens[kind.Part] += count
	}
	return q
}

// referenceCost prices a call as the manual describes: it applies each rule to a copy of the
// price, and then fills in the defaults.
type referenceCost struct {
	nanoUSD           big.Rat
	unpricedItems     []string
	hasUnpricedTokens bool
}

func (r *referenceCost) addPrice(base pricing.Rates, rules []pricing.Rule, q *pricing.Quantities, call *pricing.Call) {
	prices, itemPrices := map[string]*big.Rat{}, amounts{}
	for _, rule := range slices.Concat([]pricing.Rule{{Rates: base}}, rules) {
		input := q.Unsplit + q.Tokens[pricing.Input] + q.Tokens[pricing.CacheRead] + q.Tokens[pricing.CacheWrite]
		if input < rule.MinInputTokens || rule.EffectiveFrom.After(call.CreatedAt) || rule.When != nil && call.ServiceTier != "batch" {
			continue
		}
		maps.Copy(itemPrices, rule.PerItem)
		for key, amount := range rule.Amounts {
			prices[key] = big.NewRat(amount, 1)
		}
		for key, price := range prices {
			if rule.Multiplier != nil && key != "per_request" {
				price.Mul(price, rule.Multiplier)
			}
		}
	}
	addTerm := func(count, divisor int64, keys ...string) {
		if i := slices.IndexFunc(keys, func(key string) bool { return prices[key] != nil }); i >= 0 {
			r.nanoUSD.Add(&r.nanoUSD, new(big.Rat).Mul(prices[keys[i]], big.NewRat(count, divisor)))
		}
	}
	remaining := q.Tokens
	for name, count := range q.TokenDetails {
		kind, _ := pricing.FindKind(name)
		addTerm(count, 1e6, name, kind.Part.String(), "input")
		remaining[kind.Part] -= count
	}
	for part, count := range remaining {
		addTerm(count, 1e6, pricing.PartNames[part], "input")
	}
	if prices["input"] != nil && prices["input"].Cmp(prices["output"]) > 0 {
		addTerm(q.Unsplit, 1e6, "input")
	} else {
		addTerm(q.Unsplit, 1e6, "output")
	}
	if !call.SkipsPerRequest {
		addTerm(1, 1, "per_request")
	}
	for name, count := range q.ItemCounts {
		if picoUSD, isSet := itemPrices[name]; isSet {
			r.nanoUSD.Add(&r.nanoUSD, new(big.Rat).Mul(big.NewRat(picoUSD, 1000), big.NewRat(count, 1)))
		} else if count > 0 {
			r.unpricedItems = append(r.unpricedItems, name)
		}
	}
	r.hasUnpricedTokens = r.hasUnpricedTokens || len(prices) == 0 && (q.Unsplit > 0 || q.Tokens != tokens{})
}

func (r *referenceCost) assertEqual(t *testing.T, cost *pricing.Cost, seed uint64) (isInRange bool) {
	t.Helper()
	expected := new(big.Int).Neg(r.nanoUSD.Num())
	expected.Neg(expected.Div(expected, r.nanoUSD.Denom()))
	actual, ok := cost.RoundUp()
	if ok != (expected.Cmp(big.NewInt(pricing.MaxCostNanoUSD)) <= 0) || ok && actual != expected.Int64() {
		t.Fatalf("seed %d: the cost is %d, %v, expected %v", seed, actual, ok, expected)
	}
	slices.Sort(r.unpricedItems)
	if items := slices.Compact(r.unpricedItems); !slices.Equal(cost.UnpricedItems, items) || cost.HasUnpricedTokens != r.hasUnpricedTokens {
		t.Fatalf("seed %d: unpriced are %v, %v, expected %v, %v", seed, cost.UnpricedItems, cost.HasUnpricedTokens, items, r.hasUnpricedTokens)
	}
	return ok
}

func TestCostEqualsTheBigNumberModel(t *testing.T) {
	countsByRange := map[bool]int{}
	for seed := range uint64(5000) {
		g := generator{rand.New(rand.NewPCG(seed, 1))}
		var cost pricing.Cost
		var reference referenceCost
		for i := range 1 + g.IntN(3) {
			base, rules := g.drawPrice()
			price := pricing.NewPrice(base, rules)
			if g.IntN(10) == 0 {
				price, base, rules = nil, pricing.Rates{}, nil
			}
			q, call := g.drawQuantities(), pricing.Call{CreatedAt: startTime, ServiceTier: []string{"", "batch"}[g.IntN(2)], SkipsPerRequest: i > 0}
			cost.AddPrice(price, &q, &call)
			reference.addPrice(base, rules, &q, &call)
		}
		countsByRange[reference.assertEqual(t, &cost, seed)]++
	}
	if countsByRange[true] < 500 || countsByRange[false] < 500 {
		t.Errorf("counts by whether the cost is in range are %v, expected 500 or more of each", countsByRange)
	}
}

func TestFiveStoredPricesEqualTheBigNumberModel(t *testing.T) {
	for seed := range uint64(2000) {
		g := generator{rand.New(rand.NewPCG(seed, 2))}
		f := pricing.Flat{Input: g.drawAmount(15), Output: g.drawAmount(15), CacheRead: g.drawAmount(15), CacheWrite: g.drawAmount(15), PerRequest: g.drawAmount(15)}
		base := pricing.Rates{Amounts: amounts{"input": f.Input, "output": f.Output, "cache_read": f.CacheRead, "cache_write": f.CacheWrite, "per_request": f.PerRequest}}
		var cost pricing.Cost
		var reference referenceCost
		q := g.drawQuantities()
		cost.AddFlat(&f, &q)
		reference.addPrice(base, nil, &q, &pricing.Call{})
		reference.assertEqual(t, &cost, seed)
	}
}

func TestCheckTokenDetails(t *testing.T) {
	for expected, details := range map[string]amounts{
		"<nil>":                      {"audio_input": 4, "image_input": 6, "reasoning": 0},
		`unknown kind "audio"`:       {"audio": 1},
		"has -1 for reasoning":       {"reasoning": -1},
		"input_tokens add up":        {"audio_input": 5, "image_input": 6},
		"cache_read_tokens add up":   {"audio_cache_read": 1},
		"has 9223372036854775807 fo": {"audio_input": 1, "image_input": math.MaxInt64},
	} {
		q := pricing.Quantities{Tokens: tokens{10}, TokenDetails: details}
		if actual := fmt.Sprint(q.CheckTokenDetails()); !strings.Contains(actual, expected) {
			t.Errorf("%v: the error is %s, expected %s", details, actual, expected)
		}
	}
}
