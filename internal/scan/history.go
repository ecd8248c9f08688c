package scan

import (
	"cmp"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

// LoadOldPrices adds to oldPrices the policy version that verifying e needs. A job keeps every
// version that it meets, because the history is not in the order of time.
func (j *Job) LoadOldPrices(e *store.StoredEvent, rules *quota.Rules, oldPrices quota.OldPrices) (err error) {
	if version, isOld := rules.FindOldVersion(e.PricesAndHolds.PolicyVersion); isOld {
		if _, isLoaded := oldPrices[version]; !isLoaded {
			oldPrices[version], err = j.Store.LoadPrices(j.Ctx, version)
		}
	}
	return err
}

// CheckDecoded returns the error that ends a job if e could be decoded only in part.
func CheckDecoded(e *store.StoredEvent) error {
	if e.Err == nil {
		return nil
	}
	return &quota.Error{
		Code: quota.Precondition, Reason: "HISTORY_DAMAGED",
		Message: e.Err.Error() + ": run `ration audit` to list the damaged rows of the history",
	}
}

// ReservationHistory is the result of the events that have been applied so far to one
// reservation, record, grant or adjustment.
type ReservationHistory struct {
	quota.Reservation
	FirstKind quota.EventKind // empty if the first event is missing
	LatestAt  dbtime.Time

	// Problem describes the first event that failed VerifyEvent. It is empty if none has.
	Problem         string
	ProblemSequence int32
}

// ApplyEvent updates h with its next event.
func (h *ReservationHistory) ApplyEvent(e *store.StoredEvent) {
	if e.Sequence == 0 {
		h.FirstKind = e.Kind
	}
	h.LatestAt = max(h.LatestAt, e.At)
	h.Apply(&e.Event)
}

// VerifyEvent reports whether next and the events before it are consistent.
func (h *ReservationHistory) VerifyEvent(next *store.StoredEvent, rules *quota.Rules, oldPrices quota.OldPrices) bool {
	if h.Problem == "" {
		h.Problem, h.ProblemSequence = h.Verify(&next.Event, rules, oldPrices), next.Sequence
		if next.Err != nil {
			h.Problem = "its labels or terms cannot be read"
		}
	}
	return h.Problem == ""
}

// IsInLedger reports whether h is a reservation or a record, and has its first event.
func (h *ReservationHistory) IsInLedger() bool {
	return h.FirstKind == quota.EventReserve || h.FirstKind == quota.EventRecord
}

// GetCreatedAt returns the ledger's column created_at, by which a [Range] selects calls.
func (h *ReservationHistory) GetCreatedAt() dbtime.Time { return cmp.Or(h.OccurredAt, h.ReservedAt) }

// Range is the time from Since, inclusive, to Until, exclusive. Zero means unbounded.
type Range struct{ Since, Until dbtime.Time }

// Contains reports whether t is in r.
func (r Range) Contains(t dbtime.Time) bool { return r.Since <= t && (r.Until == 0 || t < r.Until) }

func (r Range) overlaps(start, end dbtime.Time) bool {
	return r.Since < end && (r.Until == 0 || start < r.Until)
}

// ClipPrunedBefore returns prunedBefore if r starts before it, and otherwise zero.
func (r Range) ClipPrunedBefore(prunedBefore dbtime.Time) dbtime.Time {
	if r.Since >= prunedBefore {
		return 0
	}
	return prunedBefore
}
