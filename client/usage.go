package client

import (
	"maps"

	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// Usage is the estimated or actual usage of a model call. Set either Tokens or its four
// disjoint parts. It is comparable; == compares CostNanoUSD and Details as pointers.
type Usage struct {
	// Tokens is the total, for when the parts are not known.
	Tokens int64

	InputTokens      int64 // neither read from a cache nor written to one
	OutputTokens     int64 // including reasoning tokens
	CacheReadTokens  int64
	CacheWriteTokens int64

	// CostNanoUSD, in billionths of a dollar, overrides the policy's prices.
	CostNanoUSD *int64
	// Estimated marks the amounts as an estimate in the ledger.
	Estimated bool

	// Model and ServiceTier name what served the call. They replace the labels "model" and
	// "service_tier" in its price, the ledger and the reports.
	Model       string
	ServiceTier string
	// Details is nil unless more than the four parts is billed.
	Details *UsageDetails
}

// UsageDetails is what a provider bills besides the four parts of a [Usage].
type UsageDetails struct {
	// TokenDetails says how many of a part's tokens are of a kind with its own price, such as
	// "cache_write_1h", "audio_input" or "reasoning". The part includes them.
	TokenDetails map[string]int64
	// ItemCounts counts other things by their name in the price's per_item, such as "web_search".
	ItemCounts map[string]int64
	// AdditionalModels are the further models that the same response bills, such as an
	// advisor. The parts of the Usage exclude their tokens.
	AdditionalModels []ModelUsage
	// ProviderCostNanoUSD is the provider's own figure for the whole cost. It is charged if a
	// model that served the call, or an item, has no price.
	ProviderCostNanoUSD *int64
}

// ModelUsage is the tokens of one further model that a response bills. Its fields are those of
// [Usage] and [UsageDetails].
type ModelUsage struct {
	Model            string
	InputTokens      int64
	OutputTokens     int64
	CacheReadTokens  int64
	CacheWriteTokens int64
	TokenDetails     map[string]int64
}

// isMissing reports whether u has no count and no cost, and is not an explicit estimate of zero.
func (u Usage) isMissing() bool {
	d := u.Details
	hasDetails := d != nil && (len(d.TokenDetails)+len(d.ItemCounts)+len(d.AdditionalModels) > 0 || d.ProviderCostNanoUSD != nil)
	return !hasDetails && u == Usage{Model: u.Model, ServiceTier: u.ServiceTier, Details: d}
}

// DecodeUsage converts the API's message, such as [Lost].Usage, to a Usage that shares no
// memory with it. It does not read a provider's response in the message.
func DecodeUsage(message *rationv1.Usage) Usage {
	if message == nil {
		return Usage{}
	}
	usage := Usage{
		Tokens:           message.GetTokens(),
		InputTokens:      message.GetInputTokens(),
		OutputTokens:     message.GetOutputTokens(),
		CacheReadTokens:  message.GetCacheReadTokens(),
		CacheWriteTokens: message.GetCacheWriteTokens(),
		CostNanoUSD:      cloneCost(message.CostNanousd),
		Estimated:        message.GetEstimated(),
		Model:            message.GetModel(),
		ServiceTier:      message.GetServiceTier(),
	}
	if len(message.GetTokenDetails())+len(message.GetItemCounts())+len(message.GetAdditionalModels()) == 0 && message.ProviderCostNanousd == nil {
		return usage
	}
	usage.Details = &UsageDetails{
		TokenDetails:        maps.Clone(message.GetTokenDetails()),
		ItemCounts:          maps.Clone(message.GetItemCounts()),
		ProviderCostNanoUSD: cloneCost(message.ProviderCostNanousd),
	}
	for _, m := range message.GetAdditionalModels() {
		usage.Details.AdditionalModels = append(usage.Details.AdditionalModels, ModelUsage{
			Model: m.GetModel(), InputTokens: m.GetInputTokens(), OutputTokens: m.GetOutputTokens(),
			CacheReadTokens: m.GetCacheReadTokens(), CacheWriteTokens: m.GetCacheWriteTokens(), TokenDetails: maps.Clone(m.GetTokenDetails()),
		})
	}
	return usage
}

// encodeUsage returns a message that shares no memory with usage, because it can outlive the call.
func encodeUsage(usage Usage) *rationv1.Usage {
	message := &rationv1.Usage{
		Tokens:           usage.Tokens,
		InputTokens:      usage.InputTokens,
		OutputTokens:     usage.OutputTokens,
		CacheReadTokens:  usage.CacheReadTokens,
		CacheWriteTokens: usage.CacheWriteTokens,
		CostNanousd:      cloneCost(usage.CostNanoUSD),
		Estimated:        usage.Estimated,
		Model:            usage.Model,
		ServiceTier:      usage.ServiceTier,
	}
	if details := usage.Details; details != nil {
		message.TokenDetails = maps.Clone(details.TokenDetails)
		message.ItemCounts = maps.Clone(details.ItemCounts)
		message.ProviderCostNanousd = cloneCost(details.ProviderCostNanoUSD)
		for _, m := range details.AdditionalModels {
			message.AdditionalModels = append(message.AdditionalModels, &rationv1.ModelUsage{
				Model: m.Model, InputTokens: m.InputTokens, OutputTokens: m.OutputTokens,
				CacheReadTokens: m.CacheReadTokens, CacheWriteTokens: m.CacheWriteTokens, TokenDetails: maps.Clone(m.TokenDetails),
			})
		}
	}
	return message
}

// encodeOptionalUsage returns nil for a zero Usage, so that the server can distinguish a
// missing estimate from an estimate of zero.
func encodeOptionalUsage(usage Usage) *rationv1.Usage {
	if usage == (Usage{}) {
		return nil
	}
	return encodeUsage(usage)
}

func cloneCost(cost *int64) *int64 {
	if cost == nil {
		return nil
	}
	return new(*cost)
}
