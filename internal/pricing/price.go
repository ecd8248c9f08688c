package pricing

import (
	"math"
	"math/big"
	"math/bits"
	"slices"
	"time"

	"github.com/ration/ration/internal/wildcard"
)

// MaxRules is the highest number of rules in a price. It is the width of a ruleSet.
const MaxRules = 64

// ItemPriceDecimals is the number of decimal digits by which the unit of [Rates].PerItem is
// smaller than a dollar.
const ItemPriceDecimals = 12

// ServiceTierLabel is the label that [Call].ServiceTier replaces.
const ServiceTierLabel = "service_tier"

// PerRequestKey is the key in [Rates].Amounts of the price of the call itself.
const PerRequestKey = "per_request"

// Rates are the amounts that a price or one of its rules names. None is negative.
type Rates struct {
	// Amounts is keyed by the name of a Part or a Kind, in nano-dollars per million tokens, and
	// by PerRequestKey, in nano-dollars.
	Amounts map[string]int64
	// PerItem is keyed by the name of an item, in pico-dollars (10^-12) for each.
	PerItem map[string]int64
}

// Rule changes a price for the calls that meet all of its conditions. It first replaces the
// rates that it names, and then multiplies every token price by Multiplier.
type Rule struct {
	EffectiveFrom  time.Time // zero for any time
	MinInputTokens int64     // input_tokens_above plus 1; zero for any count
	When           []Condition

	Rates
	Multiplier *big.Rat // nil for none
}

// Condition requires that a call's label, or its user, matches one of Patterns.
type Condition struct {
	Label       string
	Patterns    []wildcard.Pattern // in lower case, with IgnoresCase
	IgnoresCase bool
}

// Call is what the rules of a price are compared with, other than the quantities.
type Call struct {
	CreatedAt time.Time
	User      string
	Labels    map[string]string
	// DefaultCaller is the value of the label "caller" if Labels lacks it.
	DefaultCaller string
	// Model and ServiceTier name what served the call. Unless empty, they replace the labels.
	Model, ServiceTier string
	// SkipsPerRequest is set if per_request is charged elsewhere: for a continuation, and for
	// a further attempt of one model in a response.
	SkipsPerRequest bool
}

// Flat is a price with no kinds, items or rules, which is how stored format 1 holds every price.
// PerRequest is in nano-dollars, and the other fields are in nano-dollars per million tokens.
type Flat struct {
	Input, Output, CacheRead, CacheWrite, PerRequest int64
}

// Price is what a model costs. It is immutable.
type Price struct {
	base  Rates
	rules []Rule

	flat       Flat // base, with its defaults filled in
	hasTokens  bool // base has a price for tokens, or a per_request that covers them
	isFlat     bool
	isFree     bool
	isCatchAll bool
}

// NewPrice returns the price that is base, changed in order by each of rules that applies. It
// retains its arguments. There must be at most [MaxRules] rules.
func NewPrice(base Rates, rules []Rule) *Price {
	p := &Price{base: base, rules: rules, hasTokens: len(base.Amounts) > 0}
	getAmount := func(part Part) int64 { return p.findPartRate(0, part).amount }
	p.flat = Flat{getAmount(Input), getAmount(Output), getAmount(CacheRead), getAmount(CacheWrite), base.Amounts[PerRequestKey]}
	p.isFlat = p.hasTokens && len(rules) == 0 && len(base.PerItem) == 0 &&
		!slices.ContainsFunc(Kinds, func(kind Kind) bool { return p.findTokenRate(0, kind.Name).isSet })
	p.isFree = base.isZero() && !slices.ContainsFunc(rules, func(rule Rule) bool { return !rule.isZero() })
	return p
}

// GetBase returns the rates of p before its rules. The caller must not change them.
func (p *Price) GetBase() Rates { return p.base }

// GetRules returns the rules of p. The caller must not change them.
func (p *Price) GetRules() []Rule { return p.rules }

// GetFlat returns the five base prices of p. If isComplete is true, they give the same cost as p
// for every call.
func (p *Price) GetFlat() (_ Flat, isComplete bool) { return p.flat, p.isFlat }

// IsFree reports whether every amount of p is zero, in its rules too. It is false for nil.
func (p *Price) IsFree() bool { return p != nil && p.isFree }

// IsCatchAll reports whether p is the entry "*" of a [Table]. It is false for nil.
func (p *Price) IsCatchAll() bool { return p != nil && p.isCatchAll }

// FindNextChange returns the earliest EffectiveFrom of p's rules that is later than after.
func (p *Price) FindNextChange(after time.Time) (next time.Time, found bool) {
	for i := range p.rules {
		if from := p.rules[i].EffectiveFrom; from.After(after) && (!found || from.Before(next)) {
			next, found = from, true
		}
	}
	return next, found
}

func (r *Rates) isZero() bool {
	for _, amounts := range [...]map[string]int64{r.Amounts, r.PerItem} {
		for _, amount := range amounts {
			if amount != 0 {
				return false
			}
		}
	}
	return true
}

// ruleSet has bit i set if the rule at index i applies.
type ruleSet uint64

func (s ruleSet) hasIndex(i int) bool { return s>>i&1 != 0 }

func (p *Price) matchRules(q *Quantities, call *Call) (applied ruleSet) {
	for i := range p.rules {
		rule := &p.rules[i]
		if q.sumInput() >= rule.MinInputTokens && !call.CreatedAt.Before(rule.EffectiveFrom) && call.matchesAll(rule.When) {
			applied |= 1 << i
		}
	}
	return applied
}

func (c *Call) matchesAll(conditions []Condition) bool {
	for _, condition := range conditions {
		value, isPresent := c.getValue(condition.Label)
		if condition.IgnoresCase {
			value = wildcard.FoldCase(value)
		}
		if !isPresent || !wildcard.MatchesAny(condition.Patterns, value) {
			return false
		}
	}
	return true
}

func (c *Call) getValue(label string) (value string, isPresent bool) {
	switch {
	case label == "user":
		return c.User, true
	case label == "model" && c.Model != "":
		return c.Model, true
	case label == ServiceTierLabel && c.ServiceTier != "":
		return c.ServiceTier, true
	}
	if value, isPresent = c.Labels[label]; !isPresent && label == "caller" {
		return c.DefaultCaller, c.DefaultCaller != ""
	}
	return value, isPresent
}

// rate is one amount of a price after its rules.
type rate struct {
	amount     int64
	multiplier *big.Rat // the product of those that scale amount; nil for none
	isSet      bool
}

// findTokenRate returns the last amount under key in the base and the applied rules, with the
// multipliers of that rule and of the later ones.
func (p *Price) findTokenRate(applied ruleSet, key string) (r rate) {
	for i := len(p.rules) - 1; i >= 0; i-- {
		if !applied.hasIndex(i) {
			continue
		}
		rule := &p.rules[i]
		if r.multiplier == nil {
			r.multiplier = rule.Multiplier
		} else if rule.Multiplier != nil {
			r.multiplier = new(big.Rat).Mul(r.multiplier, rule.Multiplier)
		}
		if r.amount, r.isSet = rule.Amounts[key]; r.isSet {
			return r
		}
	}
	r.amount, r.isSet = p.base.Amounts[key]
	return r
}

// findPartRate is findTokenRate with the default of a cache price, which is the input price.
func (p *Price) findPartRate(applied ruleSet, part Part) rate {
	r := p.findTokenRate(applied, part.String())
	if !r.isSet && (part == CacheRead || part == CacheWrite) {
		return p.findTokenRate(applied, Input.String())
	}
	return r
}

// findItemPrice returns the last price of the item called name in the base and the applied rules.
func (p *Price) findItemPrice(applied ruleSet, name string) (picoUSD int64, isSet bool) {
	for i, rule := range slices.Backward(p.rules) {
		if picoUSD, isSet = rule.PerItem[name]; isSet && applied.hasIndex(i) {
			return picoUSD, true
		}
	}
	picoUSD, isSet = p.base.PerItem[name]
	return picoUSD, isSet
}

// toInt64 returns the scaled amount. isExact is false if only toRat can compute it.
func (r rate) toInt64() (amount int64, isExact bool) {
	if r.multiplier == nil {
		return r.amount, true
	}
	numerator, denominator := r.multiplier.Num(), r.multiplier.Denom()
	if !numerator.IsUint64() || !denominator.IsUint64() {
		return 0, false
	}
	high, low := bits.Mul64(uint64(r.amount), numerator.Uint64())
	return int64(low / denominator.Uint64()), high == 0 && low <= math.MaxInt64 && low%denominator.Uint64() == 0
}

func (r rate) toRat() *big.Rat {
	value := new(big.Rat).SetInt64(r.amount)
	if r.multiplier != nil {
		value.Mul(value, r.multiplier)
	}
	return value
}

func maxRate(a, b rate) rate {
	if a.multiplier == b.multiplier && a.amount < b.amount || a.multiplier != b.multiplier && a.toRat().Cmp(b.toRat()) < 0 {
		return b
	}
	return a
}
