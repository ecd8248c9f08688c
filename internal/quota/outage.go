package quota

import "github.com/ration/ration/internal/dbtime"

// Outage is the latest interval in which no replica could commit. A holder cannot renew
// its reservation during one, so expiry is deferred until GraceEnd.
type Outage struct{ Start, End, GraceEnd dbtime.Time }

// deferExpiry returns the time at which the open reservation r expires.
func (o Outage) deferExpiry(r *Reservation) dbtime.Time {
	if r.ExpiresAt > o.Start && r.ReservedAt < o.End {
		return max(r.ExpiresAt, o.GraceEnd)
	}
	return r.ExpiresAt
}

// NeedsOutage reports whether a reservation of the batch is due to expire at now, in
// which case the decision depends on [Batch.Outage].
func (b *Batch) NeedsOutage(now dbtime.Time) bool {
	for _, r := range b.reservations {
		if r != nil && r.State == Open && r.ExpiresAt <= now {
			return true
		}
	}
	return false
}
