package scan

import (
	"slices"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

// SlotKey identifies one slot of a counter. Slot is zero if the counter has no slots.
//
// A limit that accepts credit has none, and there any other Slot is a [credit.Source]. Used is then
// what that source has allocated to the counter, or to all windows if the key is a wallet's.
type SlotKey struct {
	counter.Key
	Slot dbtime.Time // when the slot ends
}

// Amounts is the contents of a slot, or a change to them.
type Amounts struct{ Used, Reserved, Granted int64 }

// Add returns the sum of a and b.
func (a Amounts) Add(b Amounts) Amounts {
	return Amounts{a.Used + b.Used, a.Reserved + b.Reserved, a.Granted + b.Granted}
}

// Change is the amounts that some events added to one slot.
type Change struct {
	SlotKey
	Amounts
}

// Changes sums the changes of one reservation. It has few slots, so a linear search is faster than a map.
type Changes []Change

const (
	// maxChangesSearched bounds the search in a reservation with many holds.
	maxChangesSearched = 32
	// minChangesMerged is the length from which the elements are merged before the slice grows.
	minChangesMerged = 1024
)

// Add adds amounts to slot k. A slot can end up with several elements.
func (c *Changes) Add(k SlotKey, amounts Amounts) {
	for i := len(*c) - 1; i >= max(0, len(*c)-maxChangesSearched); i-- {
		if change := &(*c)[i]; change.SlotKey == k {
			change.Amounts = change.Add(amounts)
			return
		}
	}
	if len(*c) == cap(*c) && len(*c) >= minChangesMerged {
		c.mergeSlots()
	}
	*c = append(*c, Change{k, amounts})
}

// mergeSlots leaves one element for each slot, and capacity for as many more.
func (c *Changes) mergeSlots() {
	sums := map[SlotKey]Amounts{}
	for _, change := range *c {
		sums[change.SlotKey] = sums[change.SlotKey].Add(change.Amounts)
	}
	*c = slices.Grow((*c)[:0], 2*len(sums))
	for k, sum := range sums {
		*c = append(*c, Change{k, sum})
	}
}

// FoldSubjects folds the letter case of the subjects in the holds of e, so that an event
// from an earlier release names the counters that exist now.
func FoldSubjects(e *store.StoredEvent, rules *quota.Rules) {
	rules.FoldHolds(e.PricesAndHolds.Holds)
	rules.FoldHolds(e.ClampedAmounts)
}

// ApplyEffects applies e to h, and calls add with each change that e made to a counter.
// It is the one definition of how the counters follow from the history. rules must have
// a spec for every hold of e.
func (h *ReservationHistory) ApplyEffects(e *store.StoredEvent, rules *quota.Rules, add func(SlotKey, Amounts)) {
	for effect := range h.ListEffects(rules) {
		add(SlotKey{effect.Key, effect.Slot}, Amounts{Used: -effect.Used, Reserved: -effect.Reserved})
	}
	h.ApplyEvent(e)
	for effect := range h.ListEffects(rules) {
		add(SlotKey{effect.Key, effect.Slot}, Amounts{Used: effect.Used, Reserved: effect.Reserved})
	}
	for _, hold := range e.ClampedAmounts {
		add(SlotKey{hold.Key, hold.Slot}, Amounts{Used: hold.Amount})
	}
	for _, a := range e.Allocations {
		if add(SlotKey{a.Key, dbtime.Time(a.Source)}, Amounts{Used: a.Amount}); a.Source.IsCredit() {
			add(SlotKey{quota.GetWalletKey(a.Key), dbtime.Time(a.Source)}, Amounts{Used: a.Amount})
		}
	}
	for _, hold := range e.PricesAndHolds.Holds {
		switch e.Kind {
		case quota.EventAdjust:
			add(SlotKey{hold.Key, hold.Slot}, Amounts{Used: hold.Amount})
		case quota.EventGrant:
			add(SlotKey{hold.Key, hold.Slot}, Amounts{Granted: hold.Amount})
		default:
		}
	}
}

// NewPrunedTotal returns the row of ration.pruned_totals that replaces the events that
// added amounts to slot k. isNeeded is false if the slot had ended by prunedBefore,
// because an audit then no longer checks it.
func NewPrunedTotal(k SlotKey, amounts Amounts, rules *quota.Rules, prunedBefore dbtime.Time) (total store.PrunedTotal, isNeeded bool) {
	total = store.PrunedTotal{Key: k.Key, Slot: k.Slot, Used: amounts.Used, Granted: amounts.Granted}
	switch spec := rules.FindSpec(k.Limit); {
	case spec.Window.Kind == policy.Lifetime || quota.IsWalletKey(k.Key):
		return total, true
	case spec.Window.Kind == policy.Calendar:
		total.EndsAt = spec.GetLatestEnd(k.Period)
	default:
		total.EndsAt = k.Slot
	}
	return total, total.EndsAt > prunedBefore
}
