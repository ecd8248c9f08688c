package policy

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/ration/ration/internal/pricing"
)

// DescribeChanges returns one line for each change from old, which may be nil, to next. It
// returns no lines if the policies are equivalent, even if their text differs.
func DescribeChanges(old, next *Policy) []string {
	isFirst := old == nil
	if isFirst {
		old = &Policy{}
	}
	lines := slices.Concat(
		diffSettings(old.listSettings(), next.listSettings()),
		diffByName("limit", old.byName, next.byName, (*Limit).listSettings),
		diffByName("price", old.ownPrices, next.ownPrices, listPriceSettings),
	)
	if isFirst && len(next.importedPrices) > 0 {
		// No price changes, and hundreds of lines would hide the limits.
		return append(lines, fmt.Sprintf("add imported prices: %d", len(next.importedPrices)))
	}
	return append(lines, diffByName("imported price", old.importedPrices, next.importedPrices, listPriceSettings)...)
}

// CheckUnchanged returns an error if s differs from stored, the shape of the counters that
// exist under the same limit name.
func (s *Shape) CheckUnchanged(stored Shape) error {
	changes := diffSettings(stored.listSettings(), s.listSettings())
	if len(changes) == 0 {
		return nil
	}
	return fmt.Errorf("limit %s has been counted another way (%s): rename it, and it starts at zero",
		quoteText(s.Name), strings.Join(changes, "; "))
}

func diffByName[T any](entryType string, old, next map[string]T, describe func(T) settings) []string {
	var lines []string
	for _, name := range listSortedKeys(next) {
		before, existed := old[name]
		if !existed {
			lines = append(lines, fmt.Sprintf("add %s %s: %s", entryType, name, describe(next[name])))
			continue
		}
		for _, change := range diffSettings(describe(before), describe(next[name])) {
			lines = append(lines, fmt.Sprintf("change %s %s: %s", entryType, name, change))
		}
	}
	for _, name := range listSortedKeys(old) {
		if _, kept := next[name]; !kept {
			lines = append(lines, fmt.Sprintf("remove %s %s", entryType, name))
		}
	}
	return lines
}

func diffSettings(old, next settings) []string {
	before := make(map[string]string, len(old))
	for _, s := range old {
		before[s.key] = s.value
	}
	var lines []string
	for _, s := range next {
		if oldValue, existed := before[s.key]; !existed {
			lines = append(lines, fmt.Sprintf("%s set to %s", s.key, s.value))
		} else if oldValue != s.value {
			lines = append(lines, fmt.Sprintf("%s from %s to %s", s.key, oldValue, s.value))
		}
		delete(before, s.key)
	}
	for _, key := range listSortedKeys(before) {
		lines = append(lines, fmt.Sprintf("%s removed (was %s)", key, before[key]))
	}
	return lines
}

// settings is the canonical form of a part of a policy, in which two versions are compared.
type settings []setting

type setting struct{ key, value string }

func (all *settings) addValue(key, value string) { *all = append(*all, setting{key, value}) }

func (all *settings) addAmounts(prefix string, amounts map[string]int64, unit Unit) {
	for _, name := range listSortedKeys(amounts) {
		all.addValue(prefix+name, unit.FormatMaximum(amounts[name]))
	}
}

func (all settings) String() string { return all.joinPairs(" ") }

func (all settings) joinPairs(separator string) string {
	pairs := make([]string, len(all))
	for i, s := range all {
		pairs[i] = s.key + separator + s.value
	}
	return strings.Join(pairs, ", ")
}

// listSettings omits `timezone`, which appears in the settings of each limit that uses it.
func (p *Policy) listSettings() settings {
	all := settings{{"on_expiry", "charge"}}
	if p.ReleaseOnExpiry {
		all[0].value = "release"
	}
	if len(p.RequireLabels) > 0 {
		all.addValue("require_labels", formatList(slices.Sorted(slices.Values(p.RequireLabels))))
	}
	if p.Account != "" {
		all.addValue("account", p.Account)
	}
	return all
}

func (s *Shape) listSettings() settings {
	all := settings{{"unit", s.Unit.String()}, {"window", s.Window.String()}, {"per", "everyone"}}
	if len(s.Per) > 0 {
		all[2].value = formatList(s.Per)
	}
	if s.Window.Kind == Calendar {
		all.addValue("timezone", s.Window.Zone.String())
	}
	if s.Window.isMonth() && !s.Window.IsBilling {
		all.addValue("reset_day", strconv.Itoa(s.Window.ResetDay))
	}
	if s.TokenWeights != nil {
		all.addValue("token_weights", s.TokenWeights.String())
	}
	return all
}

func (l *Limit) listSettings() settings {
	all := l.Shape.listSettings()
	all.addValue("max", l.Unit.FormatMaximum(l.maximum))
	all.addAmounts("plans.", l.plans.Exact, l.Unit)
	if l.burst != 0 {
		all.addValue("burst", l.Unit.FormatAmount(l.burst))
	}
	if l.IsPerSeat {
		all.addValue("per_seat", "true")
	}
	if l.HasMarkup() {
		all.addValue("markup", l.markups.fallback.String())
		for _, plan := range listSortedKeys(l.markups.plans.Exact) {
			all.addValue("markup."+plan, l.markups.plans.Exact[plan].String())
		}
	}
	if l.DisplayName != "" {
		all.addValue("display_name", strconv.Quote(l.DisplayName))
	}
	for _, c := range l.when {
		all.addValue("when."+c.label, c.String())
	}
	for _, c := range l.unless {
		all.addValue("unless."+c.label, c.String())
	}
	all.addAmounts("weights.", l.weights.Exact, Requests)
	if l.Shadow {
		all.addValue("shadow", "true")
	} else if l.Visible != l.IsPerUser() {
		all.addValue("visible", strconv.FormatBool(l.Visible))
	}
	if len(l.AlertAt) > 0 {
		var percents []string
		for _, percent := range l.AlertAt {
			percents = append(percents, strconv.Itoa(percent)+"%")
		}
		all.addValue("alert_at", formatList(percents))
	}
	if l.Share != nil {
		all.addValue("share.by", formatList(l.Share.listLabels()))
		all.addAmounts("share.weights.", l.Share.weights.Exact, Requests)
	}
	if l.Adaptive != nil {
		all.addValue("adaptive.min", l.Unit.FormatAmount(l.Adaptive.Min))
		if l.Adaptive.TargetLatency != NoTargetLatency {
			all.addValue("adaptive.target_latency", formatDuration(l.Adaptive.TargetLatency))
		}
	}
	return all
}

// listPriceSettings fills in the defaults of price, so that writing one out is not a change.
func listPriceSettings(price *pricing.Price) settings {
	base, rules := price.GetBase(), price.GetRules()
	flat, _ := price.GetFlat()
	isInputReplaced := slices.ContainsFunc(rules, func(rule pricing.Rule) bool { _, isSet := rule.Amounts["input"]; return isSet })
	var all settings
	if len(base.Amounts) > 0 {
		for part, amount := range [...]int64{flat.Input, flat.Output, flat.CacheRead, flat.CacheWrite} {
			key, value := pricing.PartNames[part], USD.FormatAmount(amount)
			if _, isSet := base.Amounts[key]; !isSet && isInputReplaced {
				value = "the default" // It follows the rule's `input`, and a number would not.
			}
			all.addValue(key, value)
		}
		all.addValue(pricing.PerRequestKey, USD.FormatAmount(flat.PerRequest))
	}
	for _, kind := range pricing.Kinds {
		if amount, isSet := base.Amounts[kind.Name]; isSet {
			all.addValue(kind.Name, USD.FormatAmount(amount))
		}
	}
	for _, name := range listSortedKeys(base.PerItem) {
		all.addValue("per_item."+name, formatFixedPoint(base.PerItem[name], pricing.ItemPriceDecimals))
	}
	for i := range rules {
		all.addValue("rule "+strconv.Itoa(i+1), formatPriceRule(&rules[i]))
	}
	return all
}

func (c *condition) String() string {
	var values []string
	for _, p := range c.listAlternatives() {
		values = append(values, p.String())
	}
	slices.Sort(values)
	return formatList(slices.Compact(values))
}

// formatList quotes only the values that could be misread as several values, or as none.
func formatList(values []string) string {
	formatted := slices.Clone(values)
	for i, value := range formatted {
		if value == "" || value == "everyone" || strings.ContainsAny(value, `,[]" `) {
			formatted[i] = fmt.Sprintf("%q", value)
		}
	}
	if len(formatted) == 1 {
		return formatted[0]
	}
	return "[" + strings.Join(formatted, ", ") + "]"
}
