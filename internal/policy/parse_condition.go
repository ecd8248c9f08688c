package policy

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/ration/ration/internal/wildcard"
)

// This file reads and validates `when` and `unless`. A condition in another language's
// syntax would be compared as literal text and match no call, so Parse rejects it.

// A value such as gpt-4.* is a valid pattern, so only a .* that starts a word is reported.
var regexpSyntax = regexp.MustCompile(`^\^|(^|[-/_])\.\*`)

// readConditions reads `when` or `unless`. oppositeKey is the other one, or "" in a price, which
// has only `when`.
func (r *reader) readConditions(f field, oppositeKey string) []condition {
	var conditions []condition
	for _, entry := range r.readEntries(f, r.readLabel) {
		if isNull(entry.node) {
			r.reportError(entry.line, "%s has no value: give it one, or write several values as [a, b]", quoteText(entry.key))
		}
		if r.isStrict && strings.HasSuffix(entry.key, "!") {
			fix := "and move the label to `" + oppositeKey + "`"
			if oppositeKey == "" {
				fix = "and list the values that the rule applies to"
			}
			r.reportError(entry.line, "label %s is not negated by `!`: remove the `!`, %s", quoteText(entry.key), fix)
		}
		c := condition{label: entry.key, values: map[string]bool{}}
		for _, item := range listItems(entry) {
			if p := wildcard.NewPattern(FoldLabelValue(c.label, r.readText(item))); p.IsExact() {
				c.values[p[0]] = true
			} else {
				c.patterns = append(c.patterns, p)
			}
			if r.isStrict {
				r.checkConditionValue(f.key, oppositeKey, item)
			}
		}
		if len(c.values)+len(c.patterns) == 0 {
			r.reportError(entry.line, "%s has an empty list, which no call matches: add a value", quoteText(entry.key))
		}
		conditions = append(conditions, c)
	}
	return conditions
}

// checkConditionValue validates one value of the label item.key under key, which
// is "when" or "unless".
func (r *reader) checkConditionValue(key, oppositeKey string, item field) {
	label, value := item.key, item.node.Value
	switch operand, negated := r.cutNegation(item.node); {
	case negated && oppositeKey == "":
		r.reportError(item.line, "`%s` cannot negate the value %s: list the values that the rule applies to", key, quoteText(operand))
	case negated:
		r.reportError(item.line, "`%s` cannot negate the value %s: write %s",
			key, quoteText(operand), quoteText(oppositeKey+": {"+label+": "+operand+"}"))
	case regexpSyntax.MatchString(value):
		r.reportError(item.line, "%s is a regular expression, which `%s` compares as literal text: write a pattern in which `*` is any text", quoteText(value), key)
	case isCaseInsensitive(label) && !isQuoted(item.node) && strings.Contains(value, "|"):
		r.reportError(item.line, "%s has a `|`: write several values as [a, b], or put one value in quotes", quoteText(value))
	case !isCaseInsensitive(label) && item.node.ShortTag() == "!!bool" && value != strings.ToLower(value):
		r.reportError(item.line, "%s is compared as text, in exactly this letter case: write %s, or put it in quotes", quoteText(value), quoteText(strings.ToLower(value)))
	case label == userKey && value == "":
		r.reportError(item.line, "`user` cannot be empty, because every call has a user: name one, or write a pattern like `anon-*`")
	}
}

// cutNegation returns x for a scalar written as "!x", "!= x", ! x or not x.
func (r *reader) cutNegation(n *yaml.Node) (operand string, negated bool) {
	if strings.HasPrefix(n.Value, "!") {
		return strings.TrimLeft(n.Value, "!= "), true
	}
	if word, rest, found := strings.Cut(n.Value, " "); found && !isQuoted(n) && strings.EqualFold(word, "not") {
		return rest, true
	}
	return n.Value, r.emptyTags[position{n.Line, n.Column}]
}

// position is a 1-based line and column in characters, as in a yaml.Node.
type position struct{ line, column int }

// findEmptyTags returns the position of each "! " in source. YAML reads `! x` as x
// with an empty tag, and the library does not record that tag in the node.
func findEmptyTags(source []byte) map[position]bool {
	found, next, previous := map[position]bool{}, position{1, 1}, rune(0)
	for _, c := range string(source) {
		if previous == '!' && c == ' ' {
			found[position{next.line, next.column - 1}] = true
		}
		if previous, next.column = c, next.column+1; c == '\n' {
			next = position{next.line + 1, 1}
		}
	}
	return found
}

// checkUnlessLeavesCalls rejects an `unless` that matches every call that the
// limit's `when` matches.
func (r *reader) checkUnlessLeavesCalls(f field, l *Limit, requiredLabels []string) {
	if !r.isStrict || len(l.unless) == 0 {
		return
	}
	for _, excluded := range l.unless {
		// The text of a pattern, wildcards included, matches only patterns that cover it.
		included := []wildcard.Pattern{wildcard.NewPattern("*")}
		if i := slices.IndexFunc(l.when, func(c condition) bool { return c.label == excluded.label }); i >= 0 {
			included = l.when[i].listAlternatives()
		} else if excluded.label != userKey && !slices.Contains(requiredLabels, excluded.label) {
			return // The limit applies to a call without this label.
		}
		if slices.ContainsFunc(included, func(p wildcard.Pattern) bool { return !excluded.matchesValue(p.String()) }) {
			return
		}
	}
	r.reportError(f.line, "limit %s applies to no call, because `unless` excludes all of them: narrow `unless`, or remove the limit", quoteText(l.Name))
}

// maxSampleCalls bounds the work of checkLimitsPerCall.
const maxSampleCalls = 64

// checkLimitsPerCall rejects p if more than MaxLimitsPerCall limits apply to one of
// its sample calls. Finding the worst call is NP-hard, so an accepted policy can
// still exceed the bound for a call that combines the conditions of many limits.
func (r *reader) checkLimitsPerCall(p *Policy) {
	if !r.isStrict || len(p.Limits) <= MaxLimitsPerCall {
		return
	}
	for _, labels := range buildSampleCalls(p) {
		if limits := p.MatchLimits(nil, labels[userKey], labels); len(limits) > MaxLimitsPerCall {
			r.reportError(limits[MaxLimitsPerCall].Line,
				"more than %d limits apply to a call with %s: merge limits by using `per` and `plans`, or narrow them with `when`",
				MaxLimitsPerCall, formatSampleCall(labels))
			return
		}
	}
}

// buildSampleCalls builds a call that satisfies the `when` of each limit, and returns
// the calls that the most limits have in common. A call's user is under userKey.
func buildSampleCalls(p *Policy) []map[string]string {
	const anyText = "x"
	type labelValue struct{ label, value string }
	useCounts := map[labelValue]int{}
	for _, l := range p.Limits {
		for _, c := range l.when {
			for _, alternative := range c.listAlternatives() {
				useCounts[labelValue{c.label, alternative.String()}]++
			}
		}
	}

	callsByText, limitCounts := map[string]map[string]string{}, map[string]int{}
	for _, l := range p.Limits {
		call := map[string]string{userKey: anyText}
		for _, name := range p.RequireLabels {
			call[name] = anyText
		}
		for _, c := range l.when {
			mostUsed := slices.MaxFunc(c.listAlternatives(), func(a, b wildcard.Pattern) int {
				return cmp.Compare(useCounts[labelValue{c.label, a.String()}], useCounts[labelValue{c.label, b.String()}])
			})
			call[c.label] = strings.Join(mostUsed, anyText)
		}
		text := formatSampleCall(call)
		callsByText[text] = call
		limitCounts[text]++
	}

	texts := listSortedKeys(callsByText)
	slices.SortStableFunc(texts, func(a, b string) int { return cmp.Compare(limitCounts[b], limitCounts[a]) })
	calls := make([]map[string]string, min(len(texts), maxSampleCalls))
	for i := range calls {
		calls[i] = callsByText[texts[i]]
	}
	return calls
}

func formatSampleCall(call map[string]string) string {
	var pairs []string
	for _, name := range listSortedKeys(call) {
		pairs = append(pairs, fmt.Sprintf("%s=%q", name, call[name]))
	}
	return strings.Join(pairs, " ")
}
