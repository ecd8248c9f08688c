package quota

import (
	"fmt"
	"slices"
)

// MaxCorrections bounds the corrections of one reservation, since a call on it reads them all.
const MaxCorrections = 100

// Correction is an operator's replacement of a charge.
type Correction struct {
	RequestID string
	IsVoid    bool
	Charge    Usage
	Replaced  Usage // the charge before it
}

// decideCorrect replaces the charge of a settled reservation, or voids it if the call has no usage.
func (b *Batch) decideCorrect(call *Call, r *Reservation, result *Result) (err error) {
	event := Event{Kind: EventVoid, Actor: call.Actor, Origin: call.newOperatorOrigin(r.User, nil)}
	if call.HasUsage {
		event.Kind = EventCorrect
		if event.Usage, err = b.priceCharge(call, r); err != nil {
			return err
		}
	}
	isSameChange := func(c Correction) bool { return c.IsVoid != call.HasUsage && event.Usage.matches(c.Charge, r.Labels) }
	index := slices.IndexFunc(r.Corrections, func(c Correction) bool { return c.RequestID == call.RequestID })
	if call.RequestID == "" { // Only the latest correction can then be recognized.
		if index = len(r.Corrections) - 1; index >= 0 && !isSameChange(r.Corrections[index]) {
			index = -1
		}
	}
	switch {
	case !r.isCorrectable():
		return &Error{Precondition, "NOT_SETTLED", fmt.Sprintf("reservation_id names a call that is %s, and only a settled one can be corrected%s",
			r.State, [...]string{Open: ": settle or refund it", Expired: ": settle or refund it", Refunded: ""}[r.State])}
	case index >= 0 && !isSameChange(r.Corrections[index]):
		return errRequestIDReused
	case index >= 0: // The call is a duplicate.
	case len(r.Corrections) >= MaxCorrections:
		return &Error{Precondition, "TOO_MANY_CORRECTIONS", fmt.Sprintf("reservation_id names a call that has been corrected %d times, which is the most", MaxCorrections)}
	case slices.ContainsFunc(r.PricesAndHolds.Holds, b.hasPrunedAllocations):
		return &Error{Precondition, "WINDOW_PRUNED", "reservation_id names a call whose window has been pruned, so its credit cannot be moved: grant credit instead"}
	default:
		if err := b.checkChargeOverflow(r, &event.Usage); err != nil {
			return err
		}
		b.applyClosingEvent(r, &event)
	}
	result.Reservation = new(*r)
	return nil
}

// hasPrunedAllocations reports whether the counter of h has been deleted, and credit may have paid for it.
func (b *Batch) hasPrunedAllocations(h Hold) bool {
	c := b.countersByKey[h.Key]
	return c.Wallet != nil && !c.IsStored() && !c.IsChanged()
}

// isCorrectable reports whether r is settled, or was until an operator voided it.
func (r *Reservation) isCorrectable() bool { return r.State == Settled || len(r.Corrections) > 0 }

// getSettledCharge returns what the Settle or the Record of a correctable reservation charged.
func (r *Reservation) getSettledCharge() Usage {
	if len(r.Corrections) > 0 {
		return r.Corrections[0].Replaced
	}
	return r.Charge
}
