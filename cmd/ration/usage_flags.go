package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/provider"
)

// maxProviderResponseBytes bounds a response file, which may hold generated images.
const maxProviderResponseBytes = 64 << 20

// usageFlags are the estimate of reserve, or the actual usage of settle and record.
type usageFlags struct {
	Tokens           *int64           `group:"usage" placeholder:"N" help:"All the tokens, where the parts are not known."`
	InputTokens      *int64           `group:"usage" placeholder:"N" help:"Input that no cache read or wrote."`
	OutputTokens     *int64           `group:"usage" placeholder:"N" help:"Output, reasoning included."`
	CacheReadTokens  *int64           `group:"usage" placeholder:"N" help:"Input read from a cache."`
	CacheWriteTokens *int64           `group:"usage" placeholder:"N" help:"Input written to a cache."`
	TokenDetails     map[string]int64 `group:"usage" name:"token-detail" mapsep:"none" placeholder:"KIND=N" help:"Tokens of a part that have their own price, such as audio_input=300. Repeat for more."`
	Items            map[string]int64 `group:"usage" name:"item" mapsep:"none" placeholder:"NAME=N" help:"Other things that are billed, such as web_search=2. Repeat for more."`
	ServedModel      string           `group:"usage" placeholder:"MODEL" help:"The model that served the call, if it is not the label's."`
	ServedTier       string           `group:"usage" placeholder:"TIER" help:"The service tier that served the call."`
	CostUSD          *string          `group:"usage" placeholder:"USD" help:"The cost in dollars, in place of the price table's."`
	ProviderCostUSD  *string          `group:"usage" placeholder:"USD" help:"The provider's own figure, which is charged if the model or an item has no price."`

	OpenAI    string `group:"usage" xor:"response" name:"openai" placeholder:"FILE" help:"Read the usage from a JSON response of OpenAI's API; - is standard input."`
	Anthropic string `group:"usage" xor:"response" placeholder:"FILE" help:"The same for Anthropic's."`
	Gemini    string `group:"usage" xor:"response" placeholder:"FILE" help:"The same for Gemini's."`
	Bedrock   string `group:"usage" xor:"response" placeholder:"FILE" help:"The same for Bedrock's."`
}

// buildUsage returns nil if no usage flag was given, which differs from zero tokens.
func (f *usageFlags) buildUsage() (*rationv1.Usage, error) {
	usage, err := f.readResponse()
	hasTokens := cmp.Or(f.Tokens, f.InputTokens, f.OutputTokens, f.CacheReadTokens, f.CacheWriteTokens) != nil || len(f.TokenDetails) > 0
	switch {
	case err != nil:
		return nil, err
	case usage != nil && hasTokens:
		return nil, errors.New("a provider's response has the tokens: remove it, or the flags that count tokens")
	case usage != nil:
	case hasTokens || len(f.Items) > 0 || cmp.Or(f.CostUSD, f.ProviderCostUSD) != nil:
		usage = &rationv1.Usage{
			Tokens: getOrZero(f.Tokens), InputTokens: getOrZero(f.InputTokens), OutputTokens: getOrZero(f.OutputTokens),
			CacheReadTokens: getOrZero(f.CacheReadTokens), CacheWriteTokens: getOrZero(f.CacheWriteTokens), TokenDetails: f.TokenDetails,
		}
	case f.ServedModel != "" || f.ServedTier != "":
		return nil, errors.New("--served-model and --served-tier need the usage too: add --tokens or its parts")
	default:
		return nil, nil
	}
	usage.Model, usage.ServiceTier = cmp.Or(f.ServedModel, usage.GetModel()), cmp.Or(f.ServedTier, usage.GetServiceTier())
	if usage.ItemCounts == nil {
		usage.ItemCounts = map[string]int64{}
	}
	maps.Copy(usage.ItemCounts, f.Items)
	return usage, errors.Join(
		parseCostFlag("--cost-usd", f.CostUSD, &usage.CostNanousd), parseCostFlag("--provider-cost-usd", f.ProviderCostUSD, &usage.ProviderCostNanousd))
}

// parseCostFlag sets *nanoUSD if the flag was given.
func parseCostFlag(flag string, dollars *string, nanoUSD **int64) error {
	if dollars == nil {
		return nil
	}
	cost, err := policy.USD.ParseAmount(*dollars)
	if err != nil {
		return fmt.Errorf("%s: %w", flag, err)
	}
	*nanoUSD = &cost
	return nil
}

// readResponse returns the usage in the provider's response that a flag names, or nil if none
// does. Only its figures are sent, so the response may exceed the server's bound on a message.
func (f *usageFlags) readResponse() (*rationv1.Usage, error) {
	paths := map[provider.Format]string{provider.OpenAI: f.OpenAI, provider.Anthropic: f.Anthropic, provider.Gemini: f.Gemini, provider.Bedrock: f.Bedrock}
	for format, path := range paths {
		if path == "" {
			continue
		}
		text, err := readResponseFile(path)
		if err != nil {
			return nil, fmt.Errorf("--%s: %w", format, err)
		}
		usage, err := provider.ParseUsage(format, text)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		return usage, nil
	}
	return nil, nil
}

func readResponseFile(path string) (text []byte, err error) {
	file := os.Stdin
	if path != "-" {
		if file, err = os.Open(path); err != nil {
			return nil, err
		}
		defer file.Close()
	}
	text, err = io.ReadAll(io.LimitReader(file, maxProviderResponseBytes+1))
	text = bytes.TrimPrefix(text, []byte(byteOrderMark))
	switch {
	case err != nil:
		return nil, err
	case len(text) > maxProviderResponseBytes-len(byteOrderMark):
		return nil, fmt.Errorf("%s is over 64 MiB: keep only its model, tier and usage members", path)
	case !json.Valid(text):
		return nil, fmt.Errorf("%s is not one JSON value: give the whole body of a response that was not streamed", path)
	}
	return text, nil
}
