package pricing_test

import (
	"fmt"
	"math/big"
	"testing"

	"github.com/ration/ration/internal/pricing"
)

// newPrices returns prices that are identified by their input price. Equal ones share a pointer.
func newPrices(inputByName amounts) map[string]*pricing.Price {
	byName, byInput := map[string]*pricing.Price{}, map[int64]*pricing.Price{}
	for name, input := range inputByName {
		if byInput[input] == nil {
			byInput[input] = pricing.NewPrice(pricing.Rates{Amounts: amounts{"input": input, "output": 0}}, nil)
		}
		byName[name] = byInput[input]
	}
	return byName
}

// getInputPrice returns 0 for nil.
func getInputPrice(price *pricing.Price) int64 {
	if price == nil {
		return 0
	}
	return price.GetBase().Amounts["input"]
}

func TestFindPriceSearchesOwnThenImportedThenCatchAll(t *testing.T) {
	table := pricing.NewTable(newPrices(amounts{"big*": 1, "*": 2}), newPrices(amounts{"big-1": 3, "small": 4, "*-mini": 5, "*": 6}))
	for model, expected := range (amounts{"big-1": 1, "big-mini": 1, "Small": 4, "o-mini": 5, "other": 2, "": 2, "*": 2}) {
		price := table.FindPrice(model)
		if actual := getInputPrice(price); actual != expected || price.IsCatchAll() != (expected == 2) {
			t.Errorf("%q has price %d, IsCatchAll %v, expected %d", model, actual, price.IsCatchAll(), expected)
		}
	}
}

func TestFindServedPrice(t *testing.T) {
	table := pricing.NewTable(
		newPrices(amounts{"cheap": 1, "cheap-2*": 2, "cheap-002": 3, "big": 4, "discounted": 5, "*": 6}),
		newPrices(amounts{"discounted": 7, "discounted-2025-01-31": 7, "discounted-0613": 8, "listed*": 9, "listed-001": 10, "alias-2*": 11}),
	)
	for _, c := range []struct {
		requested, served string
		expected          int64
	}{
		{"cheap", "", 1},
		{"cheap", "BIG", 4},
		{"", "listed-x", 9},
		{"cheap", "unknown", 0},
		{"", "unknown", 0},
		{"cheap", "cheap-pro", 0},
		{"cheap", "cheap-32k", 0},
		{"cheap", "cheap.001", 0},
		{"cheap", "cheap-25", 2},
		{"cheap", "cheap-20250131", 1},
		{"cheap", "Cheap-2025-01-31", 1},
		{"cheap", "cheap@20250131", 1},
		{"cheap", "cheap-latest", 1},
		{"cheap", "cheap-001", 1},
		{"cheap", "cheap-002", 3},
		{"listed", "listed-001", 10},
		{"discounted", "discounted-2025-01-31", 5},
		{"discounted", "discounted-0613", 8},
		{"alias", "alias-20250131", 11},
		{"unknown", "unknown", 6},
		{"unknown", "unknown-20250131", 6},
	} {
		if actual := getInputPrice(table.FindServedPrice(c.requested, c.served)); actual != c.expected {
			t.Errorf("%q served as %q has price %d, expected %d", c.requested, c.served, actual, c.expected)
		}
	}
}

func TestIsFreeOnlyIfEveryAmountIsZero(t *testing.T) {
	zeros := pricing.Rates{Amounts: amounts{"input": 0, "output": 0}, PerItem: amounts{"image": 0}}
	for i, price := range []*pricing.Price{
		pricing.NewPrice(zeros, []pricing.Rule{{Rates: zeros}}),
		pricing.NewPrice(zeros, []pricing.Rule{{Amounts: amounts{"reasoning": 1}}}),
		pricing.NewPrice(pricing.Rates{Amounts: zeros.Amounts, PerItem: amounts{"image": 1}}, nil),
		nil,
	} {
		if price.IsFree() != (i == 0) {
			t.Errorf("IsFree of price %d is %v", i, price.IsFree())
		}
	}
}

// newLargeTable returns a table of 1,000 imported models, and one with each kind of rule.
func newLargeTable() pricing.Table {
	inputByName := amounts{}
	for i := range 500 {
		inputByName[fmt.Sprint("exact-", i)], inputByName[fmt.Sprint("prefix-", i, "-*")] = 3*dollar, dollar
	}
	prices := newPrices(inputByName)
	prices["ruled"] = pricing.NewPrice(prices["exact-0"].GetBase(), []pricing.Rule{
		{EffectiveFrom: startTime, Amounts: amounts{"input": dollar}},
		{MinInputTokens: 200_001, Amounts: amounts{"input": 6 * dollar}},
		{When: batchTier, Multiplier: big.NewRat(1, 2)},
	})
	return pricing.NewTable(nil, prices)
}

func computeCost(table *pricing.Table, call *pricing.Call) int64 {
	var cost pricing.Cost
	cost.AddPrice(table.FindPrice(call.Model), &pricing.Quantities{Tokens: tokens{1000, 200, 3000, 40}}, call)
	nanoUSD, _ := cost.RoundUp()
	return nanoUSD
}

func TestUsualCostsDoNotAllocate(t *testing.T) {
	table := newLargeTable()
	for _, model := range []string{"exact-7", "prefix-7-mini", "ruled"} {
		if count := testing.AllocsPerRun(10, func() { computeCost(&table, &pricing.Call{Model: model, CreatedAt: startTime, ServiceTier: "batch"}) }); count != 0 {
			t.Errorf("%s makes %v allocations, expected 0", model, count)
		}
	}
}

func BenchmarkFindPriceAndCost(b *testing.B) {
	table := newLargeTable()
	for name, call := range map[string]pricing.Call{
		"exact":      {Model: "exact-7"},
		"pattern":    {Model: "prefix-7-mini"},
		"no rule":    {Model: "ruled"},
		"dated rule": {Model: "ruled", CreatedAt: startTime},
		"multiplier": {Model: "ruled", ServiceTier: "batch"},
	} {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				computeCost(&table, &call)
			}
		})
	}
}
