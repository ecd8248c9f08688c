package quota

import (
	"iter"
	"slices"
	"time"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/pricing"
)

// State is the state of a reservation. docs/architecture.md has the state machine.
type State uint8

// The states of a reservation. A grant or an adjustment has the zero State.
const (
	Open State = iota + 1
	Expired
	Settled
	Refunded
)

func (s State) String() string { return [...]string{"", "open", "expired", "settled", "refunded"}[s] }

// EventKind says what an event did. The values are stored.
type EventKind string

// The kinds of event.
const (
	EventReserve EventKind = "reserve"
	EventExtend  EventKind = "extend"
	EventRepeat  EventKind = "repeat"  // another attempt at the Reserve was granted
	EventAbandon EventKind = "abandon" // an attempt did not receive the grant
	EventSettle  EventKind = "settle"
	EventRefund  EventKind = "refund"
	EventExpire  EventKind = "expire"  // it expired, and the estimate was charged
	EventRelease EventKind = "release" // it expired, and nothing was charged
	EventRecord  EventKind = "record"
	EventCorrect EventKind = "correct" // an operator replaced the charge
	EventVoid    EventKind = "void"    // an operator removed the charge
	EventGrant   EventKind = "grant"
	EventRevoke  EventKind = "revoke" // the second event of a credit's grant
	EventAdjust  EventKind = "adjust"
)

// GetNextState returns the state of a reservation after an event of this kind. An event
// that leaves it Open has the whole estimate, expiry, prices and holds.
func (k EventKind) GetNextState() State {
	switch k {
	case EventReserve, EventExtend, EventRepeat, EventAbandon:
		return Open
	case EventSettle, EventRecord, EventCorrect:
		return Settled
	case EventExpire, EventRelease:
		return Expired
	case EventRefund, EventVoid:
		return Refunded
	case EventGrant, EventRevoke, EventAdjust:
	}
	return 0
}

// IsCharge reports whether the event's Usage is what the reservation is charged. Any
// closing event replaces the charge of the one before it.
func (k EventKind) IsCharge() bool {
	return k == EventSettle || k == EventRecord || k == EventExpire || k == EventCorrect
}

// IsCorrection reports whether the event is an operator's change to a settled charge.
func (k EventKind) IsCorrection() bool { return k == EventCorrect || k == EventVoid }

// IsOnCounter reports whether the event is an operator's change to a counter, and not part of a call.
func (k EventKind) IsOnCounter() bool { return k == EventGrant || k == EventRevoke || k == EventAdjust }

// IsClosing reports whether the event sets or removes the reservation's charge.
func (k EventKind) IsClosing() bool { return k.GetNextState() > Open }

// Origin is who made a reservation. Of its later events, only an operator's has one.
type Origin struct {
	User string
	// Labels are the call's labels, with the plan of its account. In a grant, a revocation or an
	// adjustment they are the arguments instead: "limit", "subject", "amount" or "used", and
	// "until" for credit. ration.events displays them.
	Labels     map[string]string
	RequestID  string
	Parent     ID
	OccurredAt dbtime.Time
	Metadata   map[string]string // the call's; an operator's event has its "reason" here
}

// Event is one row of ration.history. Events are only appended, and the primary key
// (ID, Sequence) makes each one happen exactly once.
type Event struct {
	ID       ID
	Sequence int32 // the column step: 0 for the first event of a reservation
	Kind     EventKind
	At       dbtime.Time
	Actor    string
	Origin

	Usage          Usage          // the estimate if the event leaves the reservation open; otherwise the charge
	ExpiresAt      dbtime.Time    // set if the event leaves the reservation open
	PricesAndHolds PricesAndHolds // the column terms; set on a first event, and on any that leaves the reservation open
	// ClampedAmounts is what a lower charge could not subtract, because an operator had
	// reset the counter in the meantime. It is the column forgiven.
	ClampedAmounts []Hold
	Allocations    []Allocation // of credit and overage
	// EstimatedTokens is the estimate that a Settle replaces. It is for metrics, and is not stored.
	EstimatedTokens int64
}

// IsRepeatedExpiry reports whether e only updates the attempts of a reservation that has expired.
func (e *Event) IsRepeatedExpiry() bool {
	return e.Kind == EventExpire && len(e.PricesAndHolds.Attempts) > 0
}

// PricesAndHolds is what a reservation stores so that it can be closed under any later policy.
type PricesAndHolds struct {
	// PolicyVersion is the number of the policy whose prices it uses. Stored format 1 has zero
	// there, and the price itself in Format1Price, which is nil for none.
	PolicyVersion  int32
	NeedsPrice     bool // a usd limit applies; stored format 1 set it only if the model had no price
	IsContinuation bool // the price per request does not apply
	HasAccountPlan bool // the label "plan" is the account's, and was not sent
	Format1Price   *pricing.Flat
	Markups        []LimitMarkup

	Holds    []Hold    // grouped by limit, oldest first within each
	Attempts []Attempt // empty unless every attempt can be abandoned
}

// Hold is an amount in one slot of one counter.
type Hold struct {
	counter.Key
	Slot   dbtime.Time
	Amount int64
}

// Reservation is the result of applying its events in order.
type Reservation struct {
	ID ID
	Origin
	Actor          string // the name of the key that made it
	EventCount     int32
	State          State
	ReservedAt     dbtime.Time
	UpdatedAt      dbtime.Time   // the time of the latest event
	TTL            time.Duration // of the first event
	ExpiresAt      dbtime.Time
	PricesAndHolds PricesAndHolds
	FirstEstimate  Usage // a duplicate Reserve must match it
	Estimate       Usage
	Charge         Usage
	Charged        bool // false while it is open, and after a refund or a release
	Corrections    []Correction

	Err error // set by storage if an event cannot be decoded
}

// MaxWriteDelay is how much later than its estimated time a decision may be stored. Only
// ExpiresAt keeps the estimate; every other stored time is the database's own.
const MaxWriteDelay = 100 * time.Millisecond

// Apply applies the next event. An event that leaves the reservation open may be omitted
// if a later one does too.
func (r *Reservation) Apply(e *Event) {
	if e.Sequence == 0 {
		r.ID, r.Origin, r.Actor, r.ReservedAt = e.ID, e.Origin, e.Actor, e.At
		r.PricesAndHolds, r.FirstEstimate = e.PricesAndHolds, e.Usage
		r.TTL = (max(0, e.ExpiresAt.Sub(e.At)) + MaxWriteDelay - 1).Truncate(MaxWriteDelay)
	}
	r.EventCount, r.UpdatedAt, r.State = e.Sequence+1, e.At, e.Kind.GetNextState()
	if r.State == Open {
		r.ExpiresAt, r.PricesAndHolds, r.Estimate = e.ExpiresAt, e.PricesAndHolds, e.Usage
	}
	if e.IsRepeatedExpiry() {
		r.PricesAndHolds, r.Estimate = e.PricesAndHolds, e.Usage
	}
	if e.Kind.IsCorrection() {
		r.Corrections = append(slices.Clip(r.Corrections), Correction{e.RequestID, e.Kind == EventVoid, e.Usage, r.Charge})
	}
	if r.Charge, r.Charged = (Usage{}), e.Kind.IsCharge(); r.Charged {
		r.Charge = e.Usage
	}
}

// Effect is what a reservation, in its current state, adds to one slot of one counter.
type Effect struct {
	counter.Key
	Slot     dbtime.Time
	Used     int64
	Reserved int64
}

// ListEffects yields the effect of each hold, in order. It is the one rule by which counters
// follow from the history, for both the decision and the audit.
//
// A limit has several holds if an Extend added to it in a later window. The charge fills
// them oldest first, and the last one takes any excess.
func (r *Reservation) ListEffects(rules *Rules) iter.Seq[Effect] {
	return func(yield func(Effect) bool) {
		var unassigned int64
		holds := r.PricesAndHolds.Holds
		for i, h := range holds {
			spec, effect := rules.FindSpec(h.Limit), Effect{Key: h.Key, Slot: h.Slot}
			switch {
			case r.State == Open:
				effect.Reserved = h.Amount
			case !r.Charged || !spec.KeepsUsage():
			case spec.Unit == policy.Requests:
				effect.Used = h.Amount
			default:
				if i == 0 || holds[i-1].Limit != h.Limit {
					unassigned = r.PricesAndHolds.getAmount(&r.Charge, spec)
				}
				effect.Used = unassigned
				if i+1 < len(holds) && holds[i+1].Limit == h.Limit {
					effect.Used = min(unassigned, h.Amount)
				}
				unassigned -= effect.Used
			}
			if !yield(effect) {
				return
			}
		}
	}
}

func (r *Reservation) getEstimateAsCharge() Usage {
	charge := r.Estimate
	charge.Estimated = true
	return charge
}

// sumHolds returns the sum of the holds on the limit and subject of key, in any period, and
// the index of the last of them; -1 if there is none.
func sumHolds(holds []Hold, key counter.Key) (amount int64, lastIndex int) {
	lastIndex = -1
	for i, h := range holds {
		if h.Limit == key.Limit && h.Subject == key.Subject {
			amount, lastIndex = amount+h.Amount, i
		}
	}
	return amount, lastIndex
}
