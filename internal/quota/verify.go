package quota

import (
	"slices"

	"github.com/ration/ration/internal/policy"
)

// Verify returns why no batch can have written e as the next event of r, or "" if one can.
// It checks the facts that the history stores redundantly. The audit checks the others
// against the counters. oldPrices must have the reservation's policy version, if that is an old one.
func (r *Reservation) Verify(e *Event, rules *Rules, oldPrices OldPrices) (problem string) {
	switch {
	case e.Sequence != r.EventCount:
		return "the step before it is missing"
	case !r.acceptsEvent(e.Kind):
		return "it cannot be of this kind after the steps before it"
	case (e.ExpiresAt != 0) != (e.Kind.GetNextState() == Open):
		return "its expiry does not suit its kind"
	case !rules.HasSpecsFor(e):
		return "it holds a limit that is missing from the table of limits"
	case e.Kind.IsOnCounter():
		return ""
	case e.Sequence == 0 && e.RequestID != "" && e.ID != NewID(e.User, e.RequestID):
		return "its user or request id is not the one that it was made with"
	case e.Sequence == 0 && !e.holdsOwnCounters(rules):
		return "its user or labels are not those of the counters that it holds"
	case e.Usage.checkBounds("") != nil:
		return "its tokens are out of range, or are not the sum of their parts"
	}
	return r.verifyUsage(e, rules, oldPrices)
}

// HasSpecsFor reports whether the rules have a spec for every limit that e names.
func (r *Rules) HasSpecsFor(e *Event) bool {
	isUnknown := func(h Hold) bool { return r.FindSpec(h.Limit) == nil }
	return !slices.ContainsFunc(e.PricesAndHolds.Holds, isUnknown) && !slices.ContainsFunc(e.ClampedAmounts, isUnknown) &&
		!slices.ContainsFunc(e.Allocations, func(a Allocation) bool { return isUnknown(Hold{Key: a.Key}) })
}

// acceptsEvent reports whether the state machine has a transition of that kind from r's state.
func (r *Reservation) acceptsEvent(kind EventKind) bool {
	switch kind {
	case EventReserve, EventRecord, EventGrant, EventAdjust:
		return r.EventCount == 0
	case EventExtend, EventRepeat, EventAbandon:
		return r.State == Open
	case EventExpire, EventRelease:
		return r.State == Open || r.State == Expired && r.Charged
	case EventSettle, EventRefund:
		return r.State == Open || r.State == Expired
	case EventCorrect, EventVoid:
		return r.isCorrectable()
	case EventRevoke:
		_, isCredit := r.GetCreditHold()
		return isCredit && r.EventCount == 1
	}
	return false
}

func (e *Event) holdsOwnCounters(rules *Rules) bool {
	return !slices.ContainsFunc(e.PricesAndHolds.Holds, func(h Hold) bool {
		spec := rules.FindSpec(h.Limit)
		// A member depends on the policy of that time. Stored format 1 had no default caller label.
		return !spec.CountsMembers && h.Subject != spec.GetSubject(e.User, e.Labels) &&
			h.Subject != spec.GetSubject(e.User, AddDefaultCaller(e.Labels, e.Actor))
	})
}

func (r *Reservation) verifyUsage(e *Event, rules *Rules, oldPrices OldPrices) (problem string) {
	switch {
	case e.Kind.IsClosing() && !e.Kind.IsCharge():
		if e.Usage != (Usage{}) {
			return "it has a charge, which its kind never has"
		}
	case e.Kind == EventRepeat || e.Kind == EventAbandon:
		if !e.Usage.isEqual(r.Estimate) {
			return "it changes the estimate, which its kind never does"
		}
	case e.Kind == EventExtend: // It keeps the highest cost so far, whatever its tokens.
	case e.Sequence > 0 && e.Usage.isEqual(r.getEstimateAsCharge()):
	case e.Kind == EventExpire:
		return "its charge is not the estimate"
	case !r.hasCorrectCost(e, rules, oldPrices):
		return "its cost is not that of its tokens at its prices"
	case e.Sequence == 0 && !e.holdsOwnUsage(rules):
		return "its tokens or cost are not what it holds"
	}
	return ""
}

func (r *Reservation) hasCorrectCost(e *Event, rules *Rules, oldPrices OldPrices) bool {
	terms, origin, actor, reservedAt := &r.PricesAndHolds, &r.Origin, r.Actor, r.ReservedAt
	if e.Sequence == 0 {
		terms, origin, actor, reservedAt = &e.PricesAndHolds, &e.Origin, e.Actor, e.At
	}
	p := rules.newPricer(terms, origin, actor, reservedAt, oldPrices)
	return e.Usage.CostGiven || p.hasPrices() && p.priceUsage(e.Usage).CostNanoUSD == e.Usage.CostNanoUSD
}

func (e *Event) holdsOwnUsage(rules *Rules) bool {
	return !slices.ContainsFunc(e.PricesAndHolds.Holds, func(h Hold) bool {
		spec := rules.FindSpec(h.Limit)
		return spec.Unit != policy.Requests && h.Amount != e.PricesAndHolds.getAmount(&e.Usage, spec)
	})
}
