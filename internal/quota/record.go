package quota

import (
	"cmp"

	"github.com/ration/ration/internal/counter"
)

// decideRecord charges usage without checking capacity. If existing has the call's request
// id, the call settles that reservation.
func (b *Batch) decideRecord(call *Call, existing *Reservation, targets []target) error {
	if call.OccurredAt > b.now {
		return NewInvalidFieldError("occurred_at", "is in the future by the database's clock: leave it out to mean now")
	}
	if existing != nil {
		// The labels may be omitted, since the reservation has its own.
		if existing.User != call.User || len(call.Labels) > 0 && !existing.wasSentWith(call.Labels) {
			return errRequestIDReused
		}
		return b.decideSettle(call, existing, targets)
	}

	event := Event{Kind: EventRecord}
	if err := b.computeCosts(call, targets, &event); err != nil {
		return err
	}
	holds := b.holdSlab.allocate(len(targets))[:0]
	for i := range targets {
		switch t := &targets[i]; {
		case !t.Spec.KeepsUsage():
		case t.isExempt:
			holds = append(holds, Hold{Key: t.Key}) // The empty hold exempts its own children too.
		default:
			holds = append(holds, b.chargeCost(t))
		}
	}
	event.PricesAndHolds.Holds = holds
	b.createReservation(call, &event)
	return nil
}

// chargeCost adds the cost to used, in the window in which the usage occurred.
func (b *Batch) chargeCost(t *target) Hold {
	c := cmp.Or(t.pastCounter, t.Counter)
	if t.pastCounter == nil || !c.IsStored() {
		c.SetMax(t.max)
	}
	h := Hold{Key: c.Key, Slot: c.OpenSlot(), Amount: t.cost}
	c.Add(h.Slot, counter.Amounts{Used: h.Amount})
	b.allocateChange(c, h.Amount)
	return h
}
