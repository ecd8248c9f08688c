package policy

import (
	"slices"

	"github.com/ration/ration/internal/wildcard"
)

// This file looks up the limits of a policy by a call's values.

// MaxLimitsPerCall is the highest number of limits that may apply to one call. Each one is
// a counter in the call's batch, so it adds to the latency of every call in that batch.
const MaxLimitsPerCall = 256

// The names that have a meaning in a policy. Wherever a policy names a label, userKey
// refers to the call's user.
const (
	userKey      = "user"
	planLabel    = "plan"
	modelLabel   = "model"
	featureLabel = "feature"
)

// MatchLimits appends the limits that apply to a call to dst, in the order of the file. It
// stops after MaxLimitsPerCall+1 limits, and the caller must then reject the call. It
// allocates only to grow dst, or to fold a value to lower case.
func (p *Policy) MatchLimits(dst []*Limit, user string, labels map[string]string) []*Limit {
	m, start := &p.matcher, len(dst)
	call, maxLength := newCallValues(user, labels), start+MaxLimitsPerCall+1
	dst = appendApplicable(dst, maxLength, m.always, &call)
	sortedLength := len(dst)
	// Iterate over the indexed labels or the call's labels, whichever are fewer.
	if len(m.labels) <= len(labels)+1 {
		for _, name := range m.labels {
			dst = m.appendIndexed(dst, maxLength, name, &call)
		}
	} else {
		dst = m.appendIndexed(dst, maxLength, userKey, &call)
		for name := range labels {
			if name != userKey {
				dst = m.appendIndexed(dst, maxLength, name, &call)
			}
		}
	}
	if len(dst) > sortedLength {
		slices.SortFunc(dst[start:], func(a, b *Limit) int { return a.Index - b.Index })
	}
	return dst
}

// matcher indexes each limit by one of its `when` conditions, so that a call evaluates only
// the limits that can apply to it.
type matcher struct {
	always  []*Limit // the limits with no `when`
	labels  []string // the keys of byLabel
	byLabel map[string]*wildcard.Index[*Limit]
}

func newMatcher(limits []*Limit) matcher {
	type bucket struct{ label, prefix string }
	bucketSizes := map[bucket]int{} // if every limit were indexed by all of its conditions
	for _, l := range limits {
		for _, c := range l.when {
			for _, p := range c.listAlternatives() {
				bucketSizes[bucket{c.label, p[0]}]++
			}
		}
	}
	m := matcher{byLabel: map[string]*wildcard.Index[*Limit]{}}
	for _, l := range limits {
		if len(l.when) == 0 {
			m.always = append(m.always, l)
			continue
		}
		// The most selective condition is the one whose largest bucket is smallest.
		sizes := make([]int, len(l.when))
		for i, c := range l.when {
			for _, p := range c.listAlternatives() {
				sizes[i] = max(sizes[i], bucketSizes[bucket{c.label, p[0]}])
			}
		}
		c := l.when[slices.Index(sizes, slices.Min(sizes))]
		if m.byLabel[c.label] == nil {
			m.byLabel[c.label] = &wildcard.Index[*Limit]{}
			m.labels = append(m.labels, c.label)
		}
		m.byLabel[c.label].AddItemOnce(c.listAlternatives(), l)
	}
	return m
}

// appendIndexed calls appendApplicable for the limits that are indexed by the label name.
func (m *matcher) appendIndexed(dst []*Limit, maxLength int, name string, call *callValues) []*Limit {
	index := m.byLabel[name]
	value, present := call.getFolded(name)
	if index == nil || !present {
		return dst
	}
	for limits := range index.FindCandidates(value) {
		dst = appendApplicable(dst, maxLength, limits, call)
	}
	return dst
}

// appendApplicable appends the candidates that apply to call, until dst has maxLength elements.
func appendApplicable(dst []*Limit, maxLength int, candidates []*Limit, call *callValues) []*Limit {
	for _, l := range candidates {
		if len(dst) == maxLength {
			break
		}
		if call.matchesAll(l.when) && (len(l.unless) == 0 || !call.matchesAll(l.unless)) {
			dst = append(dst, l)
		}
	}
	return dst
}

// condition is one entry of a limit's `when` or `unless`. Its values and patterns
// are in the form that FoldLabelValue returns.
type condition struct {
	label    string
	values   map[string]bool // the alternatives without a wildcard
	patterns []wildcard.Pattern
}

// listAlternatives returns c.patterns in the order of the file, then c.values sorted.
func (c *condition) listAlternatives() []wildcard.Pattern {
	all := slices.Clone(c.patterns)
	for _, value := range listSortedKeys(c.values) {
		all = append(all, wildcard.Pattern{value})
	}
	return all
}

func (c *condition) matchesValue(folded string) bool {
	return c.values[folded] || wildcard.MatchesAny(c.patterns, folded)
}

// callValues is a call's user and labels. The case-insensitive labels are folded
// once, however many conditions read them.
type callValues struct {
	user                 string
	labels               map[string]string
	plan, model, feature string
}

func newCallValues(user string, labels map[string]string) callValues {
	return callValues{
		user: user, labels: labels,
		plan: wildcard.FoldCase(labels[planLabel]), model: wildcard.FoldCase(labels[modelLabel]), feature: wildcard.FoldCase(labels[featureLabel]),
	}
}

// getFolded returns the call's value under name in the form that conditions hold.
func (v *callValues) getFolded(name string) (value string, present bool) {
	value, present = getCallValue(name, v.user, v.labels)
	switch name {
	case planLabel:
		value = v.plan
	case modelLabel:
		value = v.model
	case featureLabel:
		value = v.feature
	}
	return value, present
}

// matchesAll reports whether the call has a matching value for every condition.
func (v *callValues) matchesAll(conditions []condition) bool {
	for i := range conditions {
		if value, present := v.getFolded(conditions[i].label); !present || !conditions[i].matchesValue(value) {
			return false
		}
	}
	return true
}

// getCallValue returns user if name is userKey, and otherwise the value of the label name.
func getCallValue(name, user string, labels map[string]string) (value string, ok bool) {
	if name == userKey {
		return user, true
	}
	value, ok = labels[name]
	return value, ok
}

// isCaseInsensitive reports whether the values of the label match in any letter case.
func isCaseInsensitive(label string) bool {
	return label == planLabel || label == modelLabel || label == featureLabel
}

// FoldLabelValue returns the canonical form of a value of the label name: lower
// case for plan, model and feature, and value itself for any other label.
func FoldLabelValue(name, value string) string {
	if isCaseInsensitive(name) {
		return wildcard.FoldCase(value)
	}
	return value
}

// EqualLabelValues reports whether a and b are the same value of the label name.
// It ignores letter case for plan, model and feature, and compares exactly otherwise.
func EqualLabelValues(name, a, b string) bool {
	return a == b || FoldLabelValue(name, a) == FoldLabelValue(name, b)
}
