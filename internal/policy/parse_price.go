package policy

import (
	"math/big"
	"slices"
	"strings"
	"time"

	"github.com/ration/ration/internal/pricing"
	"github.com/ration/ration/internal/usd"
	"github.com/ration/ration/internal/wildcard"
)

// This file reads `prices` and `imported_prices`. format_price.go is its inverse.

// ImportedPricesKey is the top-level key of the block that `ration prices import` writes.
const ImportedPricesKey = "imported_prices"

const (
	maxPriceUSD   = 1_000_000
	maxMultiplier = 1000
	// A lower price for a million tokens, in nano-dollars, is taken to be the price of one token.
	minTokenPrice = 1_000_000
)

var (
	tokenKeys     = slices.Concat(pricing.PartNames[:], pricing.ListKindNames())
	amountKeys    = slices.Concat(tokenKeys, []string{pricing.PerRequestKey})
	priceKeys     = slices.Concat(amountKeys, []string{"per_item", "rules"})
	ruleOnlyKeys  = []string{"effective_from", "input_tokens_above", "when", "multiplier"}
	priceRuleKeys = slices.Concat(ruleOnlyKeys, amountKeys, []string{"per_item"})
)

// readPrices reads one block of prices. Equal prices share a pointer, as [pricing.NewTable] requires.
func (r *reader) readPrices(f field) map[string]*pricing.Price {
	byName, byText := map[string]*pricing.Price{}, map[string]*pricing.Price{}
	for _, entry := range r.readEntries(f, r.readName) {
		price := r.readPrice(entry)
		if r.err != nil {
			return nil
		}
		text := FormatPrice(price)
		if byText[text] == nil {
			byText[text] = price
		}
		byName[entry.key] = byText[text]
	}
	return byName
}

func (r *reader) readPrice(f field) *pricing.Price {
	keys := indexByKey(r.readEntries(f, r.readPriceKey))
	base := r.readRates(keys)
	if len(base.Amounts)+len(base.PerItem) == 0 {
		r.reportError(f.line, "%s has no price: give it `input` and `output`, `per_request` or `per_item`", quoteText(f.key))
	}
	hasTokenPrices := r.requireInputAndOutput(f, base)
	var rules []pricing.Rule
	for _, item := range listItems(keys["rules"]) {
		if len(rules) == pricing.MaxRules {
			r.reportError(item.line, "%s has more than %d rules: remove some", quoteText(f.key), pricing.MaxRules)
			break
		}
		rule := r.readPriceRule(item)
		if !hasTokenPrices {
			r.requireInputAndOutput(field{key: f.key, line: item.line}, rule.Rates)
		}
		rules = append(rules, rule)
	}
	return pricing.NewPrice(base, rules)
}

func (r *reader) readPriceKey(key field) string {
	if name := strings.ToLower(key.node.Value); slices.Contains(ruleOnlyKeys, name) {
		r.reportError(key.line, "%s belongs to a rule: write it like `rules: [{%s: …}]`", quoteText(name), name)
	}
	return r.readKeyword(key, priceKeys)
}

// requireInputAndOutput reports whether rates has a price for any tokens, and if so rejects it
// unless it has both `input` and `output`. In a stored version it sets the missing one to 0.
func (r *reader) requireInputAndOutput(price field, rates pricing.Rates) (hasTokenPrices bool) {
	hasKey := func(key string) bool { _, isSet := rates.Amounts[key]; return isSet }
	i := slices.IndexFunc(tokenKeys, hasKey)
	for _, key := range []string{"input", "output"} {
		if i < 0 || hasKey(key) {
			continue
		}
		if r.isStrict {
			r.reportError(price.line, "%s has `%s` but no `%s`: add that price, or `%[3]s: 0` if those tokens are free",
				quoteText(price.key), tokenKeys[i], key)
		}
		rates.Amounts[key] = 0
	}
	return i >= 0
}

func (r *reader) readRates(keys map[string]field) pricing.Rates {
	rates := pricing.Rates{Amounts: map[string]int64{}}
	for _, key := range amountKeys {
		f := keys[key]
		if !f.isPresent() {
			continue
		}
		amount := r.readAmount(f, USD, 0, maxPriceUSD*1e9)
		if r.isStrict && key != pricing.PerRequestKey && 0 < amount && amount < minTokenPrice {
			r.reportError(f.line, "`%s` is dollars per million tokens, and %s is below %s: if it is the price of one token, write %s",
				key, usd.FormatDecimal(amount), usd.FormatDecimal(minTokenPrice), usd.FormatDecimal(amount*1_000_000))
		}
		rates.Amounts[key] = amount
	}
	for _, item := range r.readEntries(keys["per_item"], r.readItemName) {
		if rates.PerItem == nil {
			rates.PerItem = map[string]int64{}
		}
		rates.PerItem[item.key] = r.readDecimal(item, "$", pricing.ItemPriceDecimals, maxPriceUSD)
	}
	return rates
}

func (r *reader) readItemName(key field) string {
	name := r.readExactName(key)
	if slices.Contains(amountKeys, strings.ToLower(name)) {
		r.reportError(key.line, "%s is not an item: move it out of `per_item`", quoteText(name))
	}
	return name
}

func (r *reader) readPriceRule(f field) pricing.Rule {
	keys := r.readFields(f, priceRuleKeys...)
	rule := pricing.Rule{Rates: r.readRates(keys), EffectiveFrom: r.readTime(keys["effective_from"])}
	if threshold := keys["input_tokens_above"]; threshold.isPresent() {
		rule.MinInputTokens = r.readAmount(threshold, Tokens, 0, pricing.MaxCount) + 1
	}
	for _, c := range r.readConditions(keys["when"], "") {
		rule.When = append(rule.When, newPriceCondition(c))
	}
	slices.SortFunc(rule.When, func(a, b pricing.Condition) int { return strings.Compare(a.Label, b.Label) })
	if multiplier := keys["multiplier"]; multiplier.isPresent() {
		rule.Multiplier = big.NewRat(r.readDecimal(multiplier, "", usd.Decimals, maxMultiplier), 1e9)
	} else if len(rule.Amounts)+len(rule.PerItem) == 0 {
		r.reportError(f.line, "this rule changes no price: give it a key such as `input`, or a `multiplier`")
	}
	return rule
}

// newPriceCondition converts c. Providers spell a service tier in either letter case, so in a
// price it matches both.
func newPriceCondition(c condition) pricing.Condition {
	converted := pricing.Condition{Label: c.label, IgnoresCase: isCaseInsensitive(c.label), Patterns: c.listAlternatives()}
	if strings.EqualFold(c.label, pricing.ServiceTierLabel) {
		converted.Label, converted.IgnoresCase = pricing.ServiceTierLabel, true
		for i, pattern := range converted.Patterns {
			converted.Patterns[i] = wildcard.NewPattern(wildcard.FoldCase(pattern.String()))
		}
	}
	return converted
}

// timeLayouts are the forms of `effective_from`. One without an offset is in UTC.
var timeLayouts = []string{time.DateOnly, time.RFC3339, "2006-01-02T15:04Z07:00", "2006-01-02T15:04:05", "2006-01-02T15:04"}

// readTime returns the zero time if f is absent.
func (r *reader) readTime(f field) time.Time {
	if !f.isPresent() {
		return time.Time{}
	}
	text := r.readScalar(f)
	for _, layout := range timeLayouts {
		if t, err := time.Parse(layout, strings.Replace(strings.ToUpper(strings.TrimSpace(text)), " ", "T", 1)); err == nil {
			return t.UTC()
		}
	}
	r.reportError(f.line, "%s: %s is not a date: write it like 2027-02-01 or 2027-02-01T08:00:00Z", quoteText(f.key), quoteText(text))
	return time.Time{}
}
