package store

import (
	"testing"

	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/pricing"
	"github.com/ration/ration/internal/quota"
)

func TestPriceCacheIsBoundedAndKeepsTheLatestEntry(t *testing.T) {
	var s Store
	large := &policy.Policy{Source: make([]byte, maxPriceCacheBytes/4-priceEntryBytes)}
	for number := range int32(20) {
		version := quota.PolicyVersion{Number: number / 2}
		s.prices.addPolicy(version, large)
		if _, found := s.FindCachedPrices(version); !found || len(s.prices.entries) != min(int(version.Number)+1, 4) {
			t.Fatalf("after adding version %d, found is %t and the cache has %d entries", version.Number, found, len(s.prices.entries))
		}
	}
	if _, found := s.FindCachedPrices(quota.PolicyVersion{Number: 9, AppliedAt: 1}); found {
		t.Error("the cache has version 9 with another applied_at")
	}
}

func TestVersionsWithEqualPricesShareOneTable(t *testing.T) {
	var s Store
	addVersion := func(number int32, source string) *pricing.Table {
		p, err := policy.Parse("policy.yaml", []byte(source))
		if err != nil {
			t.Fatal(err)
		}
		return s.prices.addPolicy(quota.PolicyVersion{Number: number}, p)
	}
	first := addVersion(1, "limits: {}\nprices: {large: {input: 1, output: 2}}")
	if addVersion(2, "limits: {daily: {unit: requests, window: day, max: 5}}\nprices: {large: {output: 2, input: 1}}") != first {
		t.Error("a version that changes only a limit has its own table")
	}
	for i, prices := range []string{
		"prices: {large: {input: 1, output: 3}}",
		"prices: {small: {input: 1, output: 2}}",
		"prices: {large: {input: 1, output: 2, rules: [{when: {plan: pro}, multiplier: 2}]}}",
		"imported_prices: {large: {input: 1, output: 2}}",
	} {
		if addVersion(int32(3+i), "limits: {}\n"+prices) == first {
			t.Errorf("%s shares the table of other prices", prices)
		}
	}
}
