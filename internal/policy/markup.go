package policy

import (
	"math"
	"math/bits"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/ration/ration/internal/wildcard"
)

// Markup is the part of a cost that is added to it to make a price, in millionths: 30% is 300_000.
type Markup int64

const (
	markupScale       = 1_000_000
	markupDecimals    = 4 // of a percent
	maxMarkupPercent  = 100_000
	defaultMarkupName = "default"
)

// AddToCost returns the price for a cost that is not negative. It rounds up, and saturates at
// math.MaxInt64.
func (m Markup) AddToCost(costNanoUSD int64) int64 {
	high, low := bits.Mul64(uint64(costNanoUSD), uint64(markupScale+m))
	low, carry := bits.Add64(low, markupScale-1, 0)
	if high += carry; high >= markupScale {
		return math.MaxInt64
	}
	price, _ := bits.Div64(high, low, markupScale)
	return int64(min(price, math.MaxInt64))
}

// String returns the markup in policy syntax, such as "12.5%".
func (m Markup) String() string { return formatFixedPoint(int64(m), markupDecimals) + "%" }

// markupTable is a limit's `markup`.
type markupTable struct {
	plans    wildcard.NameTable[Markup]
	fallback Markup // for a plan that is not in plans
}

// HasMarkup reports whether the limit has the key `markup`, even if it is 0%.
func (l *Limit) HasMarkup() bool { return l.markups != nil }

// GetMarkup returns the markup for plan, which is 0 if the limit has none.
func (l *Limit) GetMarkup(plan string) Markup {
	if l.markups == nil {
		return 0
	}
	if markup, listed := l.markups.plans.GetValue(plan); listed {
		return markup
	}
	return l.markups.fallback
}

// readMarkups reads one percent, or percents by plan. Without `default`, an unlisted plan gets
// the highest, so that omitting a plan never sells at cost.
func (r *reader) readMarkups(f field) *markupTable {
	if !f.isPresent() {
		return nil
	}
	if f.node.Kind != yaml.MappingNode {
		return &markupTable{fallback: r.readMarkup(f)}
	}
	plans, highest, fallback := map[string]Markup{}, Markup(0), Markup(-1)
	for _, entry := range r.readEntries(f, r.readExactName) {
		if markup := r.readMarkup(entry); strings.EqualFold(entry.key, defaultMarkupName) {
			fallback = markup
		} else {
			plans[entry.key], highest = markup, max(highest, markup)
		}
	}
	if fallback < 0 {
		if fallback = highest; len(plans) == 0 {
			r.reportError(f.line, "`markup` lists no plan: write it like 30%%, or like {free: 50%%, pro: 30%%}")
		}
	}
	return &markupTable{wildcard.NewNameTable(plans), fallback}
}

func (r *reader) readMarkup(f field) Markup {
	// Without the percent sign, 1.3 could mean a factor.
	number, hasSign := strings.CutSuffix(strings.TrimSpace(r.readScalar(f)), "%")
	if !hasSign {
		r.reportError(f.line, "`markup` takes a percent, and %s has no sign: write it like 30%%", quoteText(number))
	}
	f.node = &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: number}
	return Markup(r.readDecimal(f, "", markupDecimals, maxMarkupPercent))
}
