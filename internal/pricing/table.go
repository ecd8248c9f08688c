package pricing

import (
	"maps"
	"slices"
	"strings"

	"github.com/ration/ration/internal/wildcard"
)

// Table holds the prices of a policy, by model name or pattern. Its zero value is empty.
type Table struct {
	own, imported priceIndex
}

// NewTable returns the table of a policy's `prices` and `imported_prices`. Equal prices in
// imported must be the same pointer.
func NewTable(own, imported map[string]*Price) Table {
	return Table{newPriceIndex(own), newPriceIndex(imported)}
}

// FindPrice returns the price of a requested model, or nil if it has none. It searches `prices`,
// then `imported_prices`, and then uses "*". In each block an exact name is preferred to the
// longest pattern. Letter case only breaks a tie.
func (t *Table) FindPrice(model string) *Price {
	if price := t.findNamedPrice(model); price != nil {
		return price
	}
	if t.own.catchAll != nil {
		return t.own.catchAll
	}
	return t.imported.catchAll
}

// FindServedPrice returns the price of the model that served a call for requested, or nil if it
// has none. served is empty if it is not known.
//
// The served name does not match "*". But if it is requested, or a snapshot of requested with no
// exact entry, the result is the price of requested, which may be "*". A provider's own figure
// is to be preferred to that one; see [Price.IsCatchAll].
func (t *Table) FindServedPrice(requested, served string) *Price {
	if served == "" || served == requested {
		return t.FindPrice(requested)
	}
	if !IsSameModel(requested, served) {
		return t.findNamedPrice(served)
	}
	if price := t.own.findExact(served); price != nil {
		return price
	}
	// The imported list names most snapshots at the price of their model. Such an entry must not
	// replace the policy's own price for that model.
	if price := t.imported.findExact(served); price != nil && price != t.imported.findPrice(requested) {
		return t.findNamedPrice(served)
	}
	if price := t.findNamedPrice(requested); price != nil {
		return price
	}
	return t.FindPrice(served)
}

// InferRequestedModel returns the model of which served is a snapshot, if only that model's name
// has a price. Otherwise it returns served.
func (t *Table) InferRequestedModel(served string) string {
	if t.findNamedPrice(served) != nil {
		return served
	}
	for _, form := range snapshotSuffixes {
		model := served[:max(0, len(served)-len("-")-len(form))]
		if IsSameModel(model, served) && t.findNamedPrice(model) != nil {
			return model
		}
	}
	return served
}

func (t *Table) findNamedPrice(model string) *Price {
	if price := t.own.findPrice(model); price != nil {
		return price
	}
	return t.imported.findPrice(model)
}

// snapshotSuffixes are the forms of a date or a revision after a model's name. Each 0 is a digit.
var snapshotSuffixes = []string{"latest", "000", "0000", "00-00", "00-0000", "00000000", "0000-00-00"}

// IsSameModel reports whether served is requested, in any letter case, alone or followed by - or
// @ and a date, "latest" or a revision.
func IsSameModel(requested, served string) bool {
	suffix, hasPrefix := strings.CutPrefix(wildcard.FoldCase(served), wildcard.FoldCase(requested))
	if !hasPrefix || suffix == "" {
		return hasPrefix
	}
	return (suffix[0] == '-' || suffix[0] == '@') &&
		slices.ContainsFunc(snapshotSuffixes, func(form string) bool { return matchesForm(suffix[1:], form) })
}

func matchesForm(text, form string) bool {
	if len(text) != len(form) {
		return false
	}
	for i := range len(form) {
		if c := text[i]; c != form[i] && (form[i] != '0' || c < '0' || c > '9') {
			return false
		}
	}
	return true
}

// priceIndex is one block of prices.
type priceIndex struct {
	byName   wildcard.NameTable[*Price]    // by the file's key, pattern or not
	patterns wildcard.Index[pricedPattern] // by the folded pattern
	catchAll *Price
}

type pricedPattern struct {
	spelled, folded wildcard.Pattern
	// Of the patterns that match, the one of the highest rank is used. Those of one rank are in
	// byte order in the index, so the order of the file has no effect.
	rank  int
	price *Price
}

func newPriceIndex(prices map[string]*Price) (index priceIndex) {
	byName := maps.Clone(prices)
	for _, name := range slices.Sorted(maps.Keys(prices)) {
		pattern := wildcard.NewPattern(name)
		literalBytes := len(name) - strings.Count(name, "*")
		switch {
		case pattern.IsExact():
		case literalBytes == 0:
			catchAll := *prices[name]
			catchAll.isCatchAll, index.catchAll = true, &catchAll
			delete(byName, name)
		default:
			// The count of literal bytes decides first, then the index of the first wildcard.
			folded := wildcard.NewPattern(wildcard.FoldCase(name))
			index.patterns.AddItem(folded, pricedPattern{pattern, folded, literalBytes<<16 + len(pattern[0]), prices[name]})
		}
	}
	index.byName = wildcard.NewNameTable(byName)
	return index
}

func (x *priceIndex) findExact(model string) *Price {
	price, _ := x.byName.GetValue(model)
	return price
}

func (x *priceIndex) findPrice(model string) *Price {
	if price := x.findExact(model); price != nil {
		return price
	}
	var best pricedPattern
	folded := wildcard.FoldCase(model)
	for group := range x.patterns.FindCandidates(folded) {
		for i := range group {
			c := &group[i]
			if c.rank < best.rank || !c.folded.MatchesValue(folded) {
				continue
			}
			if c.rank > best.rank || c.spelled.MatchesValue(model) || !best.spelled.MatchesValue(model) {
				best = *c
			}
		}
	}
	return best.price
}
