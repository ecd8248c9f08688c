package quota

import (
	"slices"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/policy"
)

// expiryActor is the actor of an expiry in the history.
const expiryActor = "ration"

// decideSettle charges the call's usage, or the estimate if it has none.
func (b *Batch) decideSettle(call *Call, r *Reservation, targets []target) (err error) {
	usage := r.getEstimateAsCharge()
	if call.HasUsage {
		if usage, err = b.priceCharge(call, r); err != nil {
			return err
		}
	}
	switch {
	case r.isCorrectable() && usage.matches(r.getSettledCharge(), r.Labels):
		return nil // The call is a duplicate.
	case r.State == Refunded:
		return newNotOpenError(call.getIDField(), r.State)
	case r.State == Settled:
		return errSettledWithOtherUsage
	}
	if err := b.checkChargeOverflow(r, &usage); err != nil {
		return err
	}
	b.closeReservation(r, &Event{Kind: EventSettle, Actor: call.Actor, Usage: usage, EstimatedTokens: r.Estimate.SumTokens()}, call, targets)
	return nil
}

// priceCharge returns the call's usage with its cost, at the prices of r.
func (b *Batch) priceCharge(call *Call, r *Reservation) (Usage, error) {
	fallbackCost := call.FallbackCost
	if r.Estimate.CostGiven {
		fallbackCost = &r.Estimate.CostNanoUSD
	}
	return new(b.newPricer(r)).priceCall(call, fallbackCost)
}

// checkChargeOverflow fails if a counter that r holds cannot store charge.
func (b *Batch) checkChargeOverflow(r *Reservation, charge *Usage) error {
	for _, h := range r.PricesAndHolds.Holds {
		if c := b.countersByKey[h.Key]; c.Spec.Unit != policy.Requests {
			if err := checkOverflow(c, r.PricesAndHolds.getAmount(charge, c.Spec)-h.Amount); err != nil {
				return err
			}
		}
	}
	return nil
}

// decideRefund removes the reservation's holds, or the charge of its expiry.
func (b *Batch) decideRefund(call *Call, r *Reservation, targets []target) error {
	switch r.State {
	case Settled:
		return newNotOpenError(call.getIDField(), r.State)
	case Refunded: // The call is a duplicate.
	default:
		event := Event{Kind: EventRefund, Actor: call.Actor}
		if call.Reason != "" {
			event.Origin = call.newOperatorOrigin(r.User, nil)
		}
		b.closeReservation(r, &event, call, targets)
	}
	return nil
}

// expireIfDue runs before any call on a reservation, so that no result depends on when the
// background task gets to it.
func (b *Batch) expireIfDue(r *Reservation) {
	if r.State != Open {
		return
	}
	expiresAt := r.ExpiresAt
	if expiresAt <= b.now {
		expiresAt = b.Outage.deferExpiry(r)
	}
	switch {
	case b.now < expiresAt:
		b.validity.End = min(b.validity.End, expiresAt)
	case b.rules.Policy.ReleaseOnExpiry || r.PricesAndHolds.IsAbandoned():
		b.applyClosingEvent(r, &Event{Kind: EventRelease, Actor: expiryActor})
	default:
		b.applyClosingEvent(r, &Event{Kind: EventExpire, Actor: expiryActor, Usage: r.getEstimateAsCharge()})
	}
}

// closeReservation applies a Settle or Refund, and updates adaptive limits from its latency or overload.
func (b *Batch) closeReservation(r *Reservation, event *Event, call *Call, targets []target) {
	for i := range targets {
		if t := &targets[i]; t.limit.Adaptive != nil {
			t.updateAdaptiveMax(call, r, b.now)
		}
	}
	b.applyClosingEvent(r, event)
}

// applyClosingEvent appends event, and changes each counter by the difference that the
// event makes to the reservation's effect on it.
func (b *Batch) applyClosingEvent(r *Reservation, event *Event) {
	b.effects = slices.AppendSeq(b.effects[:0], r.ListEffects(b.rules))
	b.appendEvent(r, event)
	b.effects = slices.AppendSeq(b.effects, r.ListEffects(b.rules))
	before, after := b.effects[:len(b.effects)/2], b.effects[len(b.effects)/2:]

	appended := &b.decision.Events[len(b.decision.Events)-1]
	for i, effect := range after {
		delta := counter.Amounts{Used: effect.Used - before[i].Used, Reserved: effect.Reserved - before[i].Reserved}
		if delta == (counter.Amounts{}) {
			continue
		}
		c := b.countersByKey[effect.Key]
		c.Advance(b.now) // The limit may no longer apply to the call.
		totalBefore := c.PeekAmounts().Sum()
		if clamped := c.AddIfStored(effect.Slot, delta); clamped > 0 {
			appended.ClampedAmounts = append(appended.ClampedAmounts, Hold{effect.Key, effect.Slot, clamped})
		}
		b.allocateChange(c, c.PeekAmounts().Sum()-totalBefore)
	}
	appended.Allocations = b.takeAllocations()
}
