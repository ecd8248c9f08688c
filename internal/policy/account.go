package policy

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ration/ration/internal/pricing"
	"github.com/ration/ration/internal/wildcard"
)

// This file has what a policy says about accounts. Package account holds their settings.

// GetAccountID returns the account that a call belongs to, or "" if it has none.
func (p *Policy) GetAccountID(user string, labels map[string]string) string {
	if p.Account == "" {
		return ""
	}
	id, _ := getCallValue(p.Account, user, labels)
	return id
}

// GetBillingZone returns the zone of the first billing limit, or else the top-level one.
func (p *Policy) GetBillingZone() *time.Location {
	for _, l := range p.Limits {
		if l.Window.IsBilling {
			return l.Window.Zone
		}
	}
	return p.Zone
}

// AcceptsCredit reports whether the window is lifetime, or a calendar or billing one of a day or longer.
func (w Window) AcceptsCredit() bool {
	return w.Kind == Lifetime || w.Kind == Calendar && w.Period >= Day
}

// MultiplyBySeats returns maximum times seats, which must be positive. The result is Unlimited
// only if maximum is, and otherwise at most the highest maximum that a policy can have.
func MultiplyBySeats(maximum, seats int64) int64 {
	switch {
	case maximum == Unlimited:
		return Unlimited
	case maximum > maxAmount/seats:
		return maxAmount
	}
	return maximum * seats
}

// FindPlan returns the policy's spelling of plan. It returns an error unless the policy names the
// plan, in any letter case: in `plans`, `markup` or the weights of `share`, or by a condition of
// a limit or a price.
func (p *Policy) FindPlan(plan string) (string, error) {
	names, patterns := p.listPlans()
	folded := wildcard.FoldCase(plan)
	if slices.Contains(names, plan) {
		return plan, nil
	}
	// The last spelling is the one that a NameTable uses for a spelling that it lacks.
	for _, name := range slices.Backward(names) {
		if wildcard.FoldCase(name) == folded {
			return name, nil
		}
	}
	if wildcard.MatchesAny(patterns, folded) {
		return folded, nil
	}
	for _, pattern := range patterns {
		names = append(names, pattern.String())
	}
	slices.Sort(names)
	return "", newUnknownNameError("plan", plan, slices.Compact(names), "add it to a limit's `plans`")
}

// listPlans returns the sorted plans in the policy's tables, and the patterns of its conditions on the plan.
func (p *Policy) listPlans() (names []string, patterns []wildcard.Pattern) {
	for _, l := range p.Limits {
		names = append(names, listSortedKeys(l.plans.Exact)...)
		if l.HasMarkup() {
			names = append(names, listSortedKeys(l.markups.plans.Exact)...)
		}
		if l.Share != nil {
			names = append(names, listSortedKeys(l.Share.weights.Exact)...)
		}
		for _, c := range slices.Concat(l.when, l.unless) {
			if c.label == planLabel {
				patterns = append(patterns, c.listAlternatives()...)
			}
		}
	}
	for _, price := range p.ownPrices {
		for _, rule := range price.GetRules() {
			if i := slices.IndexFunc(rule.When, func(c pricing.Condition) bool { return c.Label == planLabel }); i >= 0 {
				patterns = append(patterns, rule.When[i].Patterns...)
			}
		}
	}
	slices.Sort(names)
	return names, patterns
}

// FindAccountLimit returns the limit called name, if an account can have its own maximum for it.
func (p *Policy) FindAccountLimit(name string) (*Limit, error) {
	l := p.GetLimit(name)
	switch {
	case l == nil:
		var names []string
		for _, other := range p.Limits {
			if other.IsPerAccount {
				names = append(names, other.Name)
			}
		}
		return nil, newUnknownNameError("limit", name, names, "add it to the policy")
	case !l.IsPerAccount:
		return nil, fmt.Errorf("limit %s does not have %s in `per`, so its counters belong to no account: use `ration override`",
			quoteText(name), quoteText(p.Account))
	}
	return l, nil
}

// newUnknownNameError suggests one of known, or else fix.
func newUnknownNameError(description, name string, known []string, fix string) error {
	const maxListedNames = 10
	message := fmt.Sprintf("the policy has no %s %s: ", description, quoteText(name))
	if nearest, ok := findNearest(name, known); ok {
		return errors.New(message + "did you mean " + quoteText(nearest) + "?")
	}
	if len(known) > 0 && len(known) <= maxListedNames {
		fix += ", or use " + quoteText(known[0])
		for _, other := range known[1:] {
			fix += " or " + quoteText(other)
		}
	}
	return errors.New(message + fix)
}

func (r *reader) readAccountLabel(f field) string {
	if !f.isPresent() {
		return ""
	}
	label := r.readLabel(f)
	if isCaseInsensitive(label) {
		r.reportError(f.line, "`account` cannot be %s, which has another meaning: name the label of a customer, like `org`, or `user`", quoteText(label))
	}
	return label
}

// readAccountKeys reads `per_seat`, and rejects what needs an account if l is not counted by account.
func (r *reader) readAccountKeys(l *Limit, keys map[string]field, accountLabel string) {
	l.IsPerAccount, l.IsPerSeat = slices.Contains(l.Per, accountLabel), r.readBoolean(keys["per_seat"], false)
	feature, line := "per_seat", keys["per_seat"].line
	if l.Window.IsBilling {
		feature, line = "window: "+l.Window.String(), keys["window"].line
	}
	switch {
	case !l.IsPerSeat && !l.Window.IsBilling:
	case accountLabel == "":
		r.reportError(line, "`%s` needs accounts: add the label that names a customer at the top level, like `account: org` or `account: user`", feature)
	case !l.IsPerAccount:
		r.reportError(line, "`%s` needs a counter for each account: add %s to `per`", feature, quoteText(accountLabel))
	case l.Adaptive != nil:
		r.reportError(line, "`adaptive` needs one number to start from: remove `per_seat`")
	}
}
