// Package pricelist converts the price list of genai-prices (github.com/pydantic/genai-prices,
// MIT licence), in its format v2, to the `imported_prices` block of a policy.
//
//   - source.go reads the list from a file or an address.
//   - names.go converts the clauses that match a model's name to patterns.
//   - prices.go converts a model's prices, with their dates and tiers, to a price with rules.
//   - block.go replaces the block in a policy file.
package pricelist

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/pricing"
)

// DefaultProviders are the providers that are imported if none is named.
var DefaultProviders = []string{"anthropic", "openai", "google"}

// allProviders stands for the default providers and then the others, in the order of the list.
const allProviders = "all"

// Result is a converted list.
type Result struct {
	// Block is the YAML of `imported_prices`, with LF line endings.
	Block string
	// ModelCount is the number of models that have a name in Block.
	ModelCount int
	// Omissions has one line for each model or name that Block lacks, with the cause.
	Omissions []string
}

type provider struct {
	ID     string  `json:"id"`
	Models []model `json:"models"`
}

type model struct {
	ID     string         `json:"id"`
	Match  clause         `json:"match"`
	Prices jsontext.Value `json:"prices"`
}

// Convert converts the models of the providers with providerIDs, or if that is empty those of
// [DefaultProviders]. If two models match a name, the earlier one takes it.
func Convert(list []byte, providerIDs []string) (result Result, err error) {
	var providers []provider
	if err := json.Unmarshal(list, &providers); err != nil {
		return Result{}, fmt.Errorf("is not the data.json of genai-prices, a JSON array of providers: %w", err)
	}
	if providers, result.Omissions, err = selectProviders(providers, providerIDs); err != nil {
		return Result{}, err
	}
	var names nameAssigner
	var entries []*entry
	for _, p := range providers {
		for _, m := range p.Models {
			e := &entry{providerID: p.ID}
			patterns, clauseErrs := m.Match.listPatterns()
			if e.price, err = convertPrices(m.Prices); err != nil {
				result.Omissions = append(result.Omissions, fmt.Sprintf("%s model %q: %v", p.ID, m.ID, err))
			} else {
				for _, err := range clauseErrs {
					result.Omissions = append(result.Omissions, fmt.Sprintf("some names of %s model %q: %v", p.ID, m.ID, err))
				}
			}
			// A model with no price still takes its names, so that they do not get a reseller's price.
			names.assignPatterns(e, patterns)
			entries = append(entries, e)
		}
	}
	entries = slices.DeleteFunc(entries, func(e *entry) bool { return e.price == nil || len(e.names) == 0 })
	if len(entries) == 0 {
		return result, errors.New("has no model whose price can be imported")
	}
	result.Block, result.ModelCount = formatBlock(entries), len(entries)
	if _, err := policy.Parse(policy.ImportedPricesKey, []byte("limits: {}\n"+result.Block)); err != nil {
		return result, fmt.Errorf("does not convert to a valid policy: %w", err)
	}
	return result, nil
}

// selectProviders returns the providers with ids, in that order. Only a default one may be missing.
func selectProviders(all []provider, ids []string) (selected []provider, omissions []string, err error) {
	byID := make(map[string]provider, len(all))
	var knownIDs []string
	for _, p := range all {
		byID[strings.ToLower(p.ID)], knownIDs = p, append(knownIDs, p.ID)
	}
	isSelected := map[string]bool{}
	addProviders := func(ids ...string) (missingIDs []string) {
		for _, id := range ids {
			id = strings.ToLower(strings.TrimSpace(id))
			if p, found := byID[id]; !found {
				missingIDs = append(missingIDs, id)
			} else if !isSelected[id] {
				selected, isSelected[id] = append(selected, p), true
			}
		}
		return missingIDs
	}
	if len(ids) == 0 {
		for _, id := range addProviders(DefaultProviders...) {
			omissions = append(omissions, fmt.Sprintf("provider %s: it is not in the list", id))
		}
	}
	for _, id := range ids {
		if strings.EqualFold(strings.TrimSpace(id), allProviders) {
			addProviders(slices.Concat(DefaultProviders, knownIDs)...)
		} else if addProviders(id) != nil {
			return nil, nil, fmt.Errorf("has no provider %q: use `%s`, or some of %.1000s", id, allProviders, strings.Join(knownIDs, ", "))
		}
	}
	return selected, omissions, nil
}

// entry is a converted model.
type entry struct {
	providerID string
	names      []string
	price      *pricing.Price // nil if a policy cannot express it
}

// formatBlock writes one line for each name, and no date, so that a diff of the file shows only
// the prices that changed. It uses no anchors, which could redefine those of the policy.
func formatBlock(entries []*entry) string {
	var b strings.Builder
	b.WriteString(policy.ImportedPricesKey + ":\n")
	b.WriteString("  # From genai-prices (MIT licence). `ration prices import` replaces this block: put changes in `prices`.\n")
	for i, e := range entries {
		if i == 0 || e.providerID != entries[i-1].providerID {
			fmt.Fprintf(&b, "  # %s\n", policy.FormatName(e.providerID))
		}
		for _, name := range e.names {
			fmt.Fprintf(&b, "  %s: %s\n", policy.FormatName(name), policy.FormatPrice(e.price))
		}
	}
	return b.String()
}
