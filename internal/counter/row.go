package counter

import (
	"github.com/ration/ration/internal/credit"
	"github.com/ration/ration/internal/dbtime"
)

// Key is the primary key of a row.
type Key struct {
	Limit   int32       // a [Spec.ID]
	Period  dbtime.Time // the start of a calendar window; zero for the other windows
	Subject string
}

// UnknownMax is the [Row.Max] of a counter whose maximum depends on the plan, until a call
// names one. An operator can create such a row with a grant or an adjustment.
const UnknownMax = -1

// Row is a counter as it is stored. A row that does not exist is the zero value.
type Row struct {
	// Revision rises with every write. It is at least the time of that write in
	// microseconds, so it does not repeat after the row is deleted and created again.
	Revision int64
	Used     int64
	Reserved int64
	Max      int64 // the maximum that applied to the last call, before grants
	Granted  int64 // what operators have added to Max in the current window
	Timeline Timeline
	State    State
	// Allocations says what pays for Used + Reserved, if the spec AcceptsCredit.
	Allocations credit.Stack
}

// Timeline is the part of a row that time changes, for first-use, rolling and refill windows.
type Timeline struct {
	At    dbtime.Time // the time to which the row has been advanced
	Rate  int64       // refill: how much drains in one window length
	Carry int64       // refill: the fraction of a unit that has drained, times that length in microseconds
	Slots []Slot      // first-use and rolling: sorted by End
}

// Slot is amounts that stop counting at the same time.
type Slot struct {
	End      dbtime.Time
	Used     int64
	Reserved int64
}

// State is what some rows store besides amounts, as JSON in the column memo.
type State struct {
	Alerted  []int          `json:"alerted,omitempty"` // the thresholds, in percent, that have fired in this window
	Demands  []MemberDemand `json:"wants,omitempty"`
	Adaptive *AdaptiveState `json:"adapted,omitempty"` // nil unless an adaptive limit is below its maximum

	AlertedMax int64 `json:"alerted_max,omitempty"` // the maximum that Alerted refers to
	// UsedAtGrant is Used at the latest grant on a lifetime limit. Percentages there are
	// of the balance after that grant.
	UsedAtGrant int64 `json:"used_at_grant,omitempty"`
	// Levels are the parts of a refill bucket that drain at another rate than Timeline.Rate.
	Levels []Level `json:"levels,omitempty"`
	// ClockResetAt is when the clock was found to have been set back, while there are
	// slots that were opened before that.
	ClockResetAt dbtime.Time `json:"clock_reset_at,omitempty"`
}

// IsZero reports whether there is nothing to store.
func (s *State) IsZero() bool {
	return len(s.Alerted)+len(s.Demands)+len(s.Levels) == 0 && s.Adaptive == nil && s.UsedAtGrant == 0 && s.ClockResetAt == 0
}

// MemberDemand is what a shared counter stores about a member that it has refused, so that
// every replica withholds capacity for that member.
type MemberDemand struct {
	Member uint64 `json:"member"` // a hash, which bounds the size of the row
	Weight int64  `json:"weight"`
	Load   int64  `json:"load,omitempty"` // the member's total, as of its last call

	Unmet      int64       `json:"unmet,omitempty"` // the cost of its refused and waiting calls
	UnmetUntil dbtime.Time `json:"unmet_until,omitempty"`

	// On an in-flight limit: what the member has just released, and may take again.
	Freed      int64       `json:"freed,omitempty"`
	FreedUntil dbtime.Time `json:"freed_until,omitempty"`
	// On a rolling limit: until when the member's granted calls extend UnmetUntil.
	RenewUntil dbtime.Time `json:"renew_until,omitempty"`

	// These are zero unless `share.by` has two labels. They are equal in all the demands of
	// one group, and [State.Demands] is sorted by Group.
	Group       uint64 `json:"group,omitempty"` // a hash, like Member
	GroupWeight int64  `json:"group_weight,omitempty"`
	GroupLoad   int64  `json:"group_load,omitempty"` // includes the members that have no demand
}

// AdaptiveState is the current maximum of an adaptive limit.
type AdaptiveState struct {
	Max           int64       `json:"value"`
	DecreasedAt   dbtime.Time `json:"cut_at"`
	SuccessAmount int64       `json:"good,omitempty"` // settled within the target latency since Max last changed
}

// Override replaces the plan's maximum for one subject.
type Override struct {
	Max   int64
	Until dbtime.Time // zero: until it is cleared
}

// IsActive reports whether o applies at that time. o may be nil.
func (o *Override) IsActive(at dbtime.Time) bool { return o != nil && (o.Until == 0 || at < o.Until) }
