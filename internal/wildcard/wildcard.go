// Package wildcard matches the names in a policy: patterns with *, and names in any letter case.
// Limits and prices both use it, so their rules are the same.
package wildcard

import (
	"cmp"
	"iter"
	"maps"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Pattern is a value in which each * is a wildcard for any text. It holds the literal parts
// around the wildcards.
type Pattern []string

// NewPattern parses text.
func NewPattern(text string) Pattern { return strings.Split(text, "*") }

func (p Pattern) String() string { return strings.Join(p, "*") }

// IsExact reports whether p has no wildcard.
func (p Pattern) IsExact() bool { return len(p) == 1 }

// MatchesValue uses the first occurrence of each literal part, which needs no backtracking.
func (p Pattern) MatchesValue(value string) bool {
	if p.IsExact() {
		return value == p[0]
	}
	rest, ok := strings.CutPrefix(value, p[0])
	for i := 1; ok && i < len(p)-1; i++ {
		_, rest, ok = strings.Cut(rest, p[i])
	}
	return ok && strings.HasSuffix(rest, p[len(p)-1])
}

// MatchesAny reports whether one of patterns matches value.
func MatchesAny(patterns []Pattern, value string) bool {
	return slices.ContainsFunc(patterns, func(p Pattern) bool { return p.MatchesValue(value) })
}

// Index finds the items whose patterns can match a value. The cost of a lookup does
// not grow with the number of other items.
type Index[T any] struct {
	exact    map[string][]T
	prefixes map[string][]T // by the text before the first wildcard
	lengths  []int          // of the prefixes, ascending
}

// AddItem indexes item by p.
func (x *Index[T]) AddItem(p Pattern, item T) {
	if x.exact == nil {
		x.exact, x.prefixes = map[string][]T{}, map[string][]T{}
	}
	if p.IsExact() {
		x.exact[p[0]] = append(x.exact[p[0]], item)
		return
	}
	x.prefixes[p[0]] = append(x.prefixes[p[0]], item)
	if i, found := slices.BinarySearch(x.lengths, len(p[0])); !found {
		x.lengths = slices.Insert(x.lengths, i, len(p[0]))
	}
}

// AddItemOnce indexes item so that FindCandidates yields it at most once for any value. It
// omits each pattern that starts with the prefix of another, and it reorders patterns.
func (x *Index[T]) AddItemOnce(patterns []Pattern, item T) {
	// A prefix sorts directly before the texts that start with it, the equal exact value included.
	slices.SortFunc(patterns, func(a, b Pattern) int { return cmp.Or(strings.Compare(a[0], b[0]), len(b)-len(a)) })
	var previous Pattern
	for _, p := range patterns {
		if previous == nil || previous.IsExact() || !strings.HasPrefix(p[0], previous[0]) {
			x.AddItem(p, item)
			previous = p
		}
	}
}

// FindCandidates yields the groups of items whose exact value or prefix matches value. The
// caller must still match each item's whole pattern.
func (x *Index[T]) FindCandidates(value string) iter.Seq[[]T] {
	return func(yield func([]T) bool) {
		more := yield(x.exact[value])
		for i := 0; more && i < len(x.lengths) && x.lengths[i] <= len(value); i++ {
			more = yield(x.prefixes[value[:x.lengths[i]]])
		}
	}
}

// NameTable holds values under the names of plans, models or features.
type NameTable[T any] struct {
	Exact  map[string]T // by the name as the file spells it
	folded map[string]T
}

// NewNameTable indexes exact by folded name. Of names that differ only in letter
// case, the last in byte order, which is the one nearest to lower case, is used for the
// spellings that exact does not list. The order of the file has no effect.
func NewNameTable[T any](exact map[string]T) NameTable[T] {
	table := NameTable[T]{Exact: exact, folded: make(map[string]T, len(exact))}
	for _, name := range slices.Sorted(maps.Keys(exact)) {
		table.folded[FoldCase(name)] = exact[name]
	}
	return table
}

// GetValue returns the value under name as it is spelled, or else in any letter case.
func (t NameTable[T]) GetValue(name string) (value T, found bool) {
	if value, found = t.Exact[name]; found || len(t.Exact) == 0 {
		return value, found
	}
	value, found = t.folded[FoldCase(name)]
	return value, found
}

// FoldCase returns the lower-case form that all letter cases of text share. It
// does not allocate if text is already in that form. Stored counter subjects
// hold its results, so a change to the mapping requires a migration.
func FoldCase(text string) string {
	for i := range len(text) {
		if c := text[i]; c >= utf8.RuneSelf || 'A' <= c && c <= 'Z' {
			return strings.Map(foldRune, text)
		}
	}
	return text
}

// foldRune maps to upper case first, so that letters with two lower-case forms,
// such as σ and ς, have one result.
func foldRune(c rune) rune { return unicode.ToLower(unicode.ToUpper(c)) }
