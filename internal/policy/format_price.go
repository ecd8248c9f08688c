package policy

import (
	"crypto/sha256"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/ration/ration/internal/pricing"
)

// FormatPrice returns price as one line of YAML, in a canonical form that parses to the same price.
func FormatPrice(price *pricing.Price) string {
	all := listRateSettings(price.GetBase())
	if rules := price.GetRules(); len(rules) > 0 {
		texts := make([]string, len(rules))
		for i := range rules {
			texts[i] = formatPriceRule(&rules[i])
		}
		all.addValue("rules", "["+strings.Join(texts, ", ")+"]")
	}
	return all.formatMapping()
}

func formatPriceRule(rule *pricing.Rule) string {
	var all, when settings
	if from := rule.EffectiveFrom; !from.IsZero() {
		all.addValue("effective_from", strings.TrimSuffix(from.Format(time.RFC3339Nano), "T00:00:00Z"))
	}
	if rule.MinInputTokens > 0 {
		all.addValue("input_tokens_above", Tokens.FormatAmount(rule.MinInputTokens-1))
	}
	for _, c := range rule.When {
		values := make([]string, len(c.Patterns))
		for i, pattern := range c.Patterns {
			values[i] = FormatName(pattern.String())
		}
		slices.Sort(values)
		when.addValue(FormatName(c.Label), "["+strings.Join(values, ", ")+"]")
	}
	if len(when) > 0 {
		all.addValue("when", when.formatMapping())
	}
	all = append(all, listRateSettings(rule.Rates)...)
	if rule.Multiplier != nil {
		decimals, _ := rule.Multiplier.FloatPrec()
		all.addValue("multiplier", rule.Multiplier.FloatString(decimals))
	}
	return all.formatMapping()
}

func listRateSettings(rates pricing.Rates) settings {
	var all, items settings
	for _, key := range amountKeys {
		if amount, isSet := rates.Amounts[key]; isSet {
			all.addValue(key, USD.FormatAmount(amount))
		}
	}
	for _, name := range listSortedKeys(rates.PerItem) {
		items.addValue(FormatName(name), formatFixedPoint(rates.PerItem[name], pricing.ItemPriceDecimals))
	}
	if len(items) > 0 {
		all.addValue("per_item", items.formatMapping())
	}
	return all
}

// formatMapping returns all as a YAML flow mapping.
func (all settings) formatMapping() string { return "{" + all.joinPairs(": ") + "}" }

var (
	plainName    = regexp.MustCompile(`^[a-zA-Z][\w./*@-]*$`)
	yamlKeywords = []string{"null", "true", "false", "yes", "no", "on", "off", "y", "n"}
)

// FormatName returns name as a YAML scalar, in quotes unless every parser reads it as that text.
func FormatName(name string) string {
	if plainName.MatchString(name) && !slices.Contains(yamlKeywords, strings.ToLower(name)) {
		return name
	}
	return strconv.Quote(name)
}

// formatFixedPoint returns value divided by 10^decimals, with no trailing zeros in the fraction.
func formatFixedPoint(value int64, decimals int) string {
	digits := fmt.Sprintf("%0*d", decimals+1, value)
	point := len(digits) - decimals
	return strings.TrimSuffix(digits[:point]+"."+strings.TrimRight(digits[point:], "0"), ".")
}

// HashPrices returns a digest that is equal for two policies only if their prices are.
func (p *Policy) HashPrices() [sha256.Size]byte {
	var text []byte
	for _, block := range []map[string]*pricing.Price{p.ownPrices, p.importedPrices} {
		for _, name := range listSortedKeys(block) {
			text = append(text, FormatName(name)+": "+FormatPrice(block[name])+"\n"...)
		}
		text = append(text, '\n')
	}
	return sha256.Sum256(text)
}
