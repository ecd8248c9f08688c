package pricelist

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/ration/ration/internal/wildcard"
)

// clause is a condition on a model's name. Exactly one field is set.
type clause struct {
	Equals     string   `json:"equals"`
	StartsWith string   `json:"starts_with"`
	EndsWith   string   `json:"ends_with"`
	Contains   string   `json:"contains"`
	Regex      string   `json:"regex"`
	Or         []clause `json:"or"`
	And        []clause `json:"and"`
}

// listPatterns returns the names and patterns that c matches, in lower case, and an error for
// each alternative of c that has no such form.
func (c *clause) listPatterns() (patterns []string, errs []error) {
	var prefix, literal, suffix string
	switch {
	case len(c.Or) > 0:
		for _, alternative := range c.Or {
			morePatterns, moreErrs := alternative.listPatterns()
			patterns, errs = append(patterns, morePatterns...), append(errs, moreErrs...)
		}
		return patterns, errs
	case len(c.And) == 1:
		return c.And[0].listPatterns()
	case len(c.And) > 1:
		return nil, []error{errors.New("a pattern cannot express `and`")}
	case c.Regex != "":
		if patterns = convertRegex(c.Regex); patterns == nil {
			return nil, []error{fmt.Errorf("a pattern cannot express the regular expression %.100q", c.Regex)}
		}
		return patterns, nil
	case c.Equals != "":
		literal = c.Equals
	case c.StartsWith != "":
		literal, suffix = c.StartsWith, "*"
	case c.EndsWith != "":
		prefix, literal = "*", c.EndsWith
	case c.Contains != "":
		prefix, literal, suffix = "*", c.Contains, "*"
	default:
		return nil, []error{errors.New("`match` has an empty or unknown clause")}
	}
	if !literalSyntax.MatchString(literal) {
		return nil, []error{fmt.Errorf("%.100q is not 1 to 250 printable ASCII characters other than `*`", literal)}
	}
	return []string{prefix + wildcard.FoldCase(literal) + suffix}, nil
}

// literalSyntax matches a text that a policy accepts in a pattern, and in which nothing is a wildcard.
var literalSyntax = regexp.MustCompile(`^[ -)+-~]{1,250}$`)

// regexSyntax matches a regular expression that starts with ^ and a literal text.
var regexSyntax = regexp.MustCompile(`^\^((?:[\w/:@-]|\\[./-])+)(.*)$`)

// regexSuffixes has the patterns for what may follow that text. Those for a date also match a
// few names that no provider uses.
var regexSuffixes = map[string][]string{
	``:                   {"*"},
	`.*`:                 {"*"},
	`$`:                  {""},
	`\d`:                 {"0*", "1*", "2*", "3*", "4*", "5*", "6*", "7*", "8*", "9*"},
	`\d{8}$`:             {"20*"},
	`\d{4}-\d{2}-\d{2}$`: {"20*-*-*"},
}

// convertRegex returns nil if expression has no known form.
func convertRegex(expression string) (patterns []string) {
	parts := regexSyntax.FindStringSubmatch(expression)
	if parts == nil {
		return nil
	}
	for _, suffix := range regexSuffixes[parts[2]] {
		patterns = append(patterns, wildcard.FoldCase(strings.ReplaceAll(parts[1], `\`, ""))+suffix)
	}
	return patterns
}

// nameAssigner decides which names each model is listed under. In the list the first model that
// matches a name takes it, but in a policy the longest pattern does.
type nameAssigner struct {
	assigned wildcard.Index[assignment]
	count    int
}

type assignment struct {
	pattern wildcard.Pattern
	entry   *entry
	index   int // in the order of assignment
}

// assignPatterns adds to e.names each of patterns that no earlier one covers.
func (a *nameAssigner) assignPatterns(e *entry, patterns []string) {
	for _, text := range patterns {
		if a.findFirstCover(text) != nil {
			continue
		}
		// A pattern such as *big-2* would beat an earlier and shorter big* for the name big-2. The
		// earlier model therefore also gets big-2*, which beats both.
		if anchored, isUnanchored := strings.CutPrefix(text, "*"); isUnanchored {
			if earlier := a.findFirstCover(anchored); earlier != nil && earlier.entry != e && !slices.Contains(earlier.entry.names, anchored) {
				earlier.entry.names = append(earlier.entry.names, anchored)
			}
		}
		pattern := wildcard.NewPattern(text)
		a.assigned.AddItem(pattern, assignment{pattern, e, a.count})
		e.names, a.count = append(e.names, text), a.count+1
	}
}

// findFirstCover returns the earliest assignment that matches every name that text does, or nil.
// The text of a pattern, wildcards included, matches only the patterns that cover it.
func (a *nameAssigner) findFirstCover(text string) (first *assignment) {
	for group := range a.assigned.FindCandidates(text) {
		for i := range group {
			if c := &group[i]; (first == nil || c.index < first.index) && c.pattern.MatchesValue(text) {
				first = c
			}
		}
	}
	return first
}
