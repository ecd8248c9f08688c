package quota

import "slices"

// A Reserve can be committed after its caller has stopped waiting for the response. If
// the request id is the caller's own, another process may hold the same reservation, so
// the caller must not refund it. Instead the reservation lists the attempts that were
// granted, and is released at expiry if every one of them has been abandoned.

// maxAttempts bounds [PricesAndHolds.Attempts]. With more attempts, expiry charges the estimate.
const maxAttempts = 32

// Attempt is one Reserve among those that share a request id.
type Attempt struct {
	ID        uint64
	Abandoned bool
}

var errNoGrantedAttempt = &Error{NotFound, "RESERVATION_NOT_FOUND", "request_id names no reservation: no attempt has been granted so far"}

// IsAbandoned reports whether no caller received the grant.
func (p *PricesAndHolds) IsAbandoned() bool {
	return len(p.Attempts) > 0 && !slices.ContainsFunc(p.Attempts, func(a Attempt) bool { return !a.Abandoned })
}

// isOwnedBy reports whether attemptID is the earliest attempt that has not been abandoned.
func (p *PricesAndHolds) isOwnedBy(attemptID uint64) bool {
	index := slices.IndexFunc(p.Attempts, func(a Attempt) bool { return !a.Abandoned })
	return index >= 0 && p.Attempts[index].ID == attemptID
}

// addAttempt returns a copy of p with attempt added or marked abandoned, and whether that
// changed it. An Abandon can arrive before its Reserve, so a mark is never removed. An
// attempt that cannot be tracked empties the list, which then stays empty.
func (p PricesAndHolds) addAttempt(attempt Attempt) (_ PricesAndHolds, isChanged bool) {
	index := slices.IndexFunc(p.Attempts, func(a Attempt) bool { return a.ID == attempt.ID })
	switch {
	case len(p.Attempts) == 0, index >= 0 && (p.Attempts[index].Abandoned || !attempt.Abandoned):
		return p, false
	case index >= 0:
		p.Attempts = slices.Clone(p.Attempts)
		p.Attempts[index] = attempt
	case attempt.ID == 0 || len(p.Attempts) == maxAttempts:
		p.Attempts = nil
	default:
		p.Attempts = append(slices.Clip(p.Attempts), attempt)
	}
	return p, true
}

// recordAttempt stores a duplicate Reserve or an Abandon of an open reservation.
func (b *Batch) recordAttempt(call *Call, r *Reservation, kind EventKind) {
	if updated, isChanged := r.PricesAndHolds.addAttempt(Attempt{call.AttemptID, kind == EventAbandon}); isChanged {
		b.appendEvent(r, &Event{Kind: kind, Actor: call.Actor, Usage: r.Estimate, ExpiresAt: r.ExpiresAt, PricesAndHolds: updated})
	}
}

// decideAbandon marks the call's attempt. After expiry, the last attempt to be abandoned
// removes the charge. An earlier one repeats the expiry with the updated attempts.
func (b *Batch) decideAbandon(call *Call, r *Reservation) {
	switch updated, isChanged := r.PricesAndHolds.addAttempt(Attempt{call.AttemptID, true}); {
	case r.State == Open:
		b.recordAttempt(call, r, EventAbandon)
	case r.State != Expired || !r.Charged || !isChanged || len(updated.Attempts) == 0:
	case updated.IsAbandoned():
		b.applyClosingEvent(r, &Event{Kind: EventRelease, Actor: call.Actor})
	default:
		b.applyClosingEvent(r, &Event{Kind: EventExpire, Actor: call.Actor, Usage: r.Charge, PricesAndHolds: updated})
	}
}
