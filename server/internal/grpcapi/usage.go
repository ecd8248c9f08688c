package grpcapi

import (
	"cmp"
	"errors"
	"maps"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/structpb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/provider"
	"github.com/ration/ration/internal/quota"
)

// parseUsage converts the message in the named request field. [quota.Call.Prepare] checks the
// bounds afterwards.
func parseUsage(field string, u *rationv1.Usage) (usage quota.Usage, err error) {
	if u.GetResponse() != nil {
		if u, err = parseResponse(field, u); err != nil {
			return usage, err
		}
	}
	usage = quota.Usage{
		Unsplit: u.GetTokens(), Input: u.GetInputTokens(), Output: u.GetOutputTokens(),
		CacheRead: u.GetCacheReadTokens(), CacheWrite: u.GetCacheWriteTokens(),
		CostNanoUSD: u.GetCostNanousd(), CostGiven: u.CostNanousd != nil, Estimated: u.GetEstimated(),
	}
	if u.GetModel() == "" && u.GetServiceTier() == "" && u.ProviderCostNanousd == nil &&
		len(u.GetTokenDetails())+len(u.GetItemCounts())+len(u.GetAdditionalModels()) == 0 {
		return usage, nil
	}
	details := &quota.Details{
		Model: u.GetModel(), ServiceTier: u.GetServiceTier(),
		TokenDetails: u.GetTokenDetails(), ItemCounts: u.GetItemCounts(), ProviderCostNanoUSD: u.ProviderCostNanousd,
	}
	for _, m := range u.GetAdditionalModels() {
		details.AdditionalModels = append(details.AdditionalModels, quota.ModelUsage{
			Model: m.GetModel(), Input: m.GetInputTokens(), Output: m.GetOutputTokens(),
			CacheRead: m.GetCacheReadTokens(), CacheWrite: m.GetCacheWriteTokens(), TokenDetails: m.GetTokenDetails(),
		})
	}
	usage.SetDetails(details)
	return usage, nil
}

// parseResponse returns the figures of the provider's response in u, overridden by u's other fields.
func parseResponse(field string, u *rationv1.Usage) (*rationv1.Usage, error) {
	format, response := getResponse(u)
	responseField := field + "." + string(format)
	if u.GetTokens()|u.GetInputTokens()|u.GetOutputTokens()|u.GetCacheReadTokens()|u.GetCacheWriteTokens() != 0 ||
		len(u.GetTokenDetails())+len(u.GetAdditionalModels()) > 0 {
		return nil, quota.NewInvalidFieldError(responseField, "conflicts with token counts, token_details and additional_models: send the response or those")
	}
	text, err := protojson.Marshal(response)
	if err != nil {
		return nil, quota.NewInvalidFieldError(responseField, "is not a JSON object: it has a number that is not finite, or a value of no kind")
	}
	parsed, err := provider.ParseUsage(format, text)
	if fieldErr, ok := errors.AsType[*provider.FieldError](err); ok {
		return nil, quota.NewInvalidFieldError(field+"."+fieldErr.Field, fieldErr.Problem)
	} else if err != nil {
		return nil, err
	}

	parsed.Model, parsed.ServiceTier = cmp.Or(u.GetModel(), parsed.GetModel()), cmp.Or(u.GetServiceTier(), parsed.GetServiceTier())
	parsed.CostNanousd, parsed.ProviderCostNanousd = u.CostNanousd, cmp.Or(u.ProviderCostNanousd, parsed.ProviderCostNanousd)
	parsed.Estimated = parsed.GetEstimated() || u.GetEstimated()
	if parsed.ItemCounts == nil {
		parsed.ItemCounts = u.GetItemCounts()
	} else {
		maps.Copy(parsed.ItemCounts, u.GetItemCounts())
	}
	return parsed, nil
}

func getResponse(u *rationv1.Usage) (provider.Format, *structpb.Struct) {
	switch u.GetResponse().(type) {
	case *rationv1.Usage_Anthropic:
		return provider.Anthropic, u.GetAnthropic()
	case *rationv1.Usage_Gemini:
		return provider.Gemini, u.GetGemini()
	case *rationv1.Usage_Bedrock:
		return provider.Bedrock, u.GetBedrock()
	}
	return provider.OpenAI, u.GetOpenai()
}
