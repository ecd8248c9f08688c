// Package policy parses the YAML file that defines limits and prices, and evaluates it:
// which limits apply to a call, and when a calendar period starts and ends. Package pricing
// evaluates its prices. A [Policy] is immutable once parsed, so goroutines may share it.
//
// Evaluation runs for every call, and uses no YAML:
//
//   - match.go finds the limits for a call's user and labels.
//   - limit.go gives a limit's maximum, and the subject of the counter that a call uses.
//   - window.go computes calendar periods.
//   - account.go has what a policy says about customers, and markup.go what they pay.
//
// Parsing runs once for each policy version. parse.go has the schema, and the other parse_
// files read prices, conditions, scalar values and the YAML structure, and format errors.
// diff.go compares two versions, and zone.go holds the time zone data.
package policy

import (
	"maps"
	"slices"
	"time"

	"github.com/ration/ration/internal/pricing"
)

// Policy is one parsed policy file.
type Policy struct {
	// Source is the file's text as UTF-8, with LF line endings and no byte order mark.
	Source []byte
	// Limits are in the order of the file.
	Limits []*Limit
	// ReleaseOnExpiry makes an expired reservation free instead of charging its estimate.
	ReleaseOnExpiry bool
	// RequireLabels are the labels that every call must have.
	RequireLabels []string
	// Account is the label, or "user", that names a customer. It is "" if there are no accounts.
	Account string
	// Zone is the top-level `timezone`.
	Zone *time.Location
	// Prices holds `prices` and `imported_prices`.
	Prices pricing.Table

	byName                    map[string]*Limit
	matcher                   matcher
	ownPrices, importedPrices map[string]*pricing.Price
}

// GetLimit returns the limit called name, or nil if there is none.
func (p *Policy) GetLimit(name string) *Limit { return p.byName[name] }

// ListLabelNames returns the sorted names of the labels in `per`, `share`, `when`, `unless`,
// `require_labels` and `account`. The user is not a label.
func (p *Policy) ListLabelNames() []string {
	names := slices.Clone(p.RequireLabels)
	if p.Account != "" {
		names = append(names, p.Account)
	}
	for _, l := range p.Limits {
		names = append(names, l.Per...)
		for _, c := range slices.Concat(l.when, l.unless) {
			names = append(names, c.label)
		}
		if l.Share != nil {
			names = append(names, l.Share.listLabels()...)
		}
	}
	slices.Sort(names)
	return slices.DeleteFunc(slices.Compact(names), isUserKey)
}

func isUserKey(name string) bool { return name == userKey }

func listSortedKeys[T any](m map[string]T) []string { return slices.Sorted(maps.Keys(m)) }
