package metering

import (
	"cmp"
	"maps"
	"slices"

	"github.com/ration/ration/client"
	"github.com/ration/ration/internal/pricing"
)

// maxSummedInputTokens is the lowest size of input above which providers raise their prices. A
// sum of several calls' input must not be priced as one long prompt.
const maxSummedInputTokens = 32_000

// usageSums holds a request's reports, summed where that does not change their price.
type usageSums []client.Usage

func (s *usageSums) addReport(usage client.Usage) {
	usage = cloneUsage(usage)
	for i, sum := range slices.Backward(*s) {
		if canSum(sum, usage) {
			(*s)[i] = addUsage(sum, usage)
			return
		}
	}
	*s = append(*s, usage)
}

func canSum(a, b client.Usage) bool {
	switch {
	case a.Model != b.Model || a.ServiceTier != b.ServiceTier || a.Details != nil || b.Details != nil:
		return false
	case isEmptyUsage(a) || isEmptyUsage(b):
		return true
	case a.CostNanoUSD != nil || b.CostNanoUSD != nil: // Tokens without a cost would be free in a sum that has one.
		return a.CostNanoUSD != nil && b.CostNanoUSD != nil
	default:
		return min(sumInput(a), sumInput(b)) == 0 || sumInput(a)+sumInput(b) <= maxSummedInputTokens
	}
}

func sumInput(u client.Usage) int64 {
	return u.Tokens + u.InputTokens + u.CacheReadTokens + u.CacheWriteTokens
}

// cloneUsage returns a copy that shares no memory with usage, which its caller may reuse.
func cloneUsage(usage client.Usage) client.Usage {
	if usage.CostNanoUSD != nil {
		usage.CostNanoUSD = new(*usage.CostNanoUSD)
	}
	if usage.Details != nil {
		details := *usage.Details
		details.TokenDetails, details.ItemCounts = maps.Clone(details.TokenDetails), maps.Clone(details.ItemCounts)
		details.AdditionalModels = slices.Clone(details.AdditionalModels)
		for i, model := range details.AdditionalModels {
			details.AdditionalModels[i].TokenDetails = maps.Clone(model.TokenDetails)
		}
		if details.ProviderCostNanoUSD != nil {
			details.ProviderCostNanoUSD = new(*details.ProviderCostNanoUSD)
		}
		usage.Details = &details
	}
	return usage
}

// takeToken removes one token of no kind in TokenDetails from a sum without a cost, and returns
// it. It returns empty usage if there is no such token.
func (s usageSums) takeToken() (token client.Usage) {
	for i := range s {
		details := cmp.Or(s[i].Details, &client.UsageDetails{})
		if s[i].CostNanoUSD != nil || details.ProviderCostNanoUSD != nil {
			continue
		}
		var detailCounts [1 + pricing.PartCount]int64 // parallel to listTokenCounts
		for name, count := range details.TokenDetails {
			kind, _ := pricing.FindKind(name)
			detailCounts[1+kind.Part] += count
		}
		for index, count := range listTokenCounts(&s[i]) {
			if *count > detailCounts[index] {
				*count--
				*listTokenCounts(&token)[index] = 1
				token.Model, token.ServiceTier = s[i].Model, s[i].ServiceTier
				return token
			}
		}
	}
	return token
}

// listTokenCounts returns the total, and then the parts in the order of [pricing.Part].
func listTokenCounts(u *client.Usage) [1 + pricing.PartCount]*int64 {
	return [...]*int64{&u.Tokens, &u.InputTokens, &u.OutputTokens, &u.CacheReadTokens, &u.CacheWriteTokens}
}

func addUsage(a, b client.Usage) client.Usage {
	var totalTokens int64
	for index, count := range listTokenCounts(&a) {
		*count += *listTokenCounts(&b)[index]
		totalTokens += *count
	}
	if a.Tokens != 0 { // Ration accepts a total or its parts, not both.
		a.Tokens, a.InputTokens, a.OutputTokens, a.CacheReadTokens, a.CacheWriteTokens = totalTokens, 0, 0, 0, 0
	}
	if a.CostNanoUSD == nil {
		a.CostNanoUSD = b.CostNanoUSD
	} else if b.CostNanoUSD != nil {
		*a.CostNanoUSD += *b.CostNanoUSD
	}
	a.Estimated = a.Estimated || b.Estimated
	return a
}

func isEmptyUsage(u client.Usage) bool { return u == client.Usage{Estimated: u.Estimated} }

func isEqualUsage(a, b client.Usage) bool {
	if a.CostNanoUSD != nil && b.CostNanoUSD != nil && *a.CostNanoUSD == *b.CostNanoUSD {
		a.CostNanoUSD = b.CostNanoUSD
	}
	return a == b
}

// newZeroUsage returns usage that costs nothing, even at a price per request.
func newZeroUsage() client.Usage { return client.Usage{CostNanoUSD: new(int64)} }
