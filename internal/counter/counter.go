// Package counter holds one row of ration.counters while a batch is decided, and records
// what the decision has learned about it.
//
// Replicas read counters without locks, or skip the read, so another replica can change a
// row before the batch is written. The amounts of a [Counter] are therefore private, and
// each method that reveals one records the precondition under which its answer stays true:
//
//   - [Counter.IsTotalAtMost] and [Counter.HasUsedReached] compare an amount with a bound.
//     If there is capacity left, the write requires only that the stored total stays below
//     a maximum, so replicas can add to a shared counter concurrently.
//   - [Counter.ReadTotal], [Counter.ReadState] and [Counter.EditState] reveal exact values.
//     The write then requires the revision that was read.
//   - The Peek methods record no precondition. They are for what responses display.
//
// [Counter.BuildWrite] returns the change together with its preconditions, and the
// conditional UPDATE in ration.write_batch checks them. How time changes a row is in
// window.go, and what pays for its amounts is in allocation.go.
package counter

import (
	"cmp"
	"math"
	"slices"
	"strings"

	"github.com/ration/ration/internal/account"
	"github.com/ration/ration/internal/credit"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
)

const (
	// MaxTotal is the highest used + reserved. It is below math.MaxInt64 by more than one call adds.
	MaxTotal = 9_000_000_000_000_000_000
	// MaxGranted is the highest [Row.Granted]. Added to any maximum of a policy, it is below MaxTotal.
	MaxGranted = 4_000_000_000_000_000_000
)

// Counter is a row during one batch. Set Key and Spec, then call [Counter.Load] or
// [Counter.SkipRead]; without either, the row does not exist.
type Counter struct {
	Key
	Spec *Spec

	// These are set if the spec IsPerAccount. Account is nil for an id that has no settings.
	AccountID string
	Account   *account.Account
	// PeriodEnd is the end of a calendar window. It is zero if only a hold has named the counter.
	PeriodEnd dbtime.Time

	// Storage sets these fields.
	Wallet           *credit.Wallet // nil if the subject has no credit; all its windows in a batch share it
	Override         *Override      // nil if the subject has none
	OverrideRevision int64          // of ration.settings, as of which Override is known
	Err              error          // the row cannot be decoded

	// The stored row.
	loaded        Amounts // as read or assumed; otherwise zero
	loadedMax     int64
	unread        Amounts // the difference that the write found; see Confirm
	isReadSkipped bool
	isCached      bool           // the row is from the replica's memory; see LoadCached
	assumedWallet *credit.Wallet // see AssumeCredit

	writtenRevision int64 // zero until Confirm

	// The change.
	row        Row // as the batch has changed it so far
	isChanged  bool
	isClamped  bool
	isAdvanced bool
	increase   int64 // the sum of what calls have added, whatever others have subtracted
	inactive   inactiveAmounts
	chargeRate int64 // refill: the rate at which new usage drains; zero for Timeline.Rate

	// The preconditions.
	minTotal        int64
	maxTotal        int64 // if hasMaxTotal
	hasMaxTotal     bool
	requireRevision bool
	requireRow      bool // the write must not create the row
	requireRead     bool
}

// Amounts is what a counter has charged, and what open reservations hold on it.
type Amounts struct{ Used, Reserved int64 }

// Sum returns Used + Reserved, which is what a limit's maximum applies to.
func (a Amounts) Sum() int64 { return a.Used + a.Reserved }

// CompareLockOrder orders counters as every replica locks them. Shared counters come last,
// because every batch waits for them. The counters of one subject are adjacent, so that
// they are created on one page.
func CompareLockOrder(a, b *Counter) int {
	switch {
	case a.Spec.IsPerUser && !b.Spec.IsPerUser:
		return -1
	case !a.Spec.IsPerUser && b.Spec.IsPerUser:
		return 1
	case a.Period != b.Period:
		return cmp.Compare(a.Period, b.Period)
	}
	return cmp.Or(strings.Compare(a.Subject, b.Subject), cmp.Compare(a.Limit, b.Limit))
}

// Load sets the row as it was read. The counter takes ownership of its slices.
func (c *Counter) Load(row Row) {
	c.row, c.loaded, c.loadedMax = row, Amounts{row.Used, row.Reserved}, row.Max
}

// SkipRead decides the batch as if the row were empty. That gives the right decision if
// the preconditions hold, as they do for a counter far from its maximum. Unless mayCreate
// is set, the row must exist.
func (c *Counter) SkipRead(mayCreate bool) { c.isReadSkipped, c.requireRow = true, !mayCreate }

// AssumeDetails follows [Counter.SkipRead] for a row that had details when it was last read.
// The write checks that it still has them.
func (c *Counter) AssumeDetails(d *Details) {
	c.row.Granted = d.granted
	c.row.State = State{Alerted: slices.Clip(d.alerted), AlertedMax: d.alertedMax, UsedAtGrant: d.usedAtGrant}
}

// LoadCached follows [Counter.SkipRead] for a row with a timeline, and loads the row as this
// replica last wrote it. The write checks its revision, even if the batch does not change it.
func (c *Counter) LoadCached(row PackedRow) {
	c.CancelSkipRead()
	c.Load(row.unpack())
	c.isCached = true
}

// IsCached reports whether [Counter.LoadCached] was called.
func (c *Counter) IsCached() bool { return c.isCached }

// IsUnread reports whether the row was assumed or cached, so that the write must check its override and credit.
func (c *Counter) IsUnread() bool { return c.isReadSkipped || c.isCached }

// CancelSkipRead reverses [Counter.SkipRead].
func (c *Counter) CancelSkipRead() { c.isReadSkipped, c.requireRow = false, false }

// IsReadSkipped reports whether [Counter.SkipRead] was called.
func (c *Counter) IsReadSkipped() bool { return c.isReadSkipped }

// NeedsRead reports whether the row was not read, and the decision depends on something that
// the write would not check. The decision must then be discarded. A cached row may not refuse a
// call, because the batch's time can be an estimate, at which less has drained than really has.
func (c *Counter) NeedsRead() bool {
	return c.isReadSkipped && (c.requireRevision || c.requireRead || !c.isChanged || c.Wallet != c.assumedWallet) || c.isCached && c.requireRevision
}

// IsStored reports whether the row was read and exists.
func (c *Counter) IsStored() bool { return c.row.Revision != 0 }

// IsChanged reports whether the row must be written.
func (c *Counter) IsChanged() bool { return c.isChanged }

// IsClamped reports whether an amount was stopped at zero, which means that someone has edited the row.
func (c *Counter) IsClamped() bool { return c.isClamped }

func (c *Counter) getTotal() int64 { return c.row.Used + c.row.Reserved }

// requireGrowthAtMost requires that the stored total exceeds the loaded one by at most slack.
func (c *Counter) requireGrowthAtMost(slack int64) {
	bound := c.loaded.Sum() + min(slack, math.MaxInt64-c.loaded.Sum())
	if !c.hasMaxTotal || bound < c.maxTotal {
		c.maxTotal, c.hasMaxTotal = bound, true
	}
}

// requireShrinkageAtMost requires that the stored total is below the loaded one by at most slack.
func (c *Counter) requireShrinkageAtMost(slack int64) {
	c.minTotal = max(c.minTotal, c.loaded.Sum()-slack)
}

// IsTotalAtMost reports whether used + reserved is at most bound.
func (c *Counter) IsTotalAtMost(bound int64) bool {
	if c.getTotal() > bound {
		c.requireRevision = true
		return false
	}
	c.requireGrowthAtMost(min(bound, MaxTotal) - min(c.getTotal(), MaxTotal))
	return true
}

// HasUsedReached reports whether used is at least threshold.
func (c *Counter) HasUsedReached(threshold int64) bool {
	// Another replica can settle what is reserved without changing the total.
	if slack := threshold - 1 - c.row.Used - c.loaded.Reserved; slack >= 0 {
		c.requireGrowthAtMost(slack)
		return false
	}
	c.requireRevision = true
	return c.row.Used >= threshold
}

// ReadTotal returns used + reserved.
func (c *Counter) ReadTotal() int64 { return c.ReadAmounts().Sum() }

// ReadAmounts returns used and reserved.
func (c *Counter) ReadAmounts() Amounts {
	c.requireRevision = true
	return c.PeekAmounts()
}

// ReadInitialUsed returns used as it was before the batch.
func (c *Counter) ReadInitialUsed() int64 {
	c.requireRevision = true
	return c.loaded.Used
}

// ReadState returns the row's state. Changes to it are stored only if the row is written
// for another reason; use [Counter.EditState] for those that must be.
func (c *Counter) ReadState() *State {
	c.requireRevision = true
	return &c.row.State
}

// EditState returns the row's state, and marks the row as changed.
func (c *Counter) EditState() *State {
	c.isChanged = true
	return c.ReadState()
}

// PeekState returns a copy of the row's state, or of what was assumed if the read was skipped.
func (c *Counter) PeekState() State { return c.row.State }

// PeekAmounts returns the amounts for a response. After the commit, add
// [Counter.GetUnreadAmounts] to them.
func (c *Counter) PeekAmounts() Amounts { return Amounts{c.row.Used, c.row.Reserved} }

// PeekTotal returns used + reserved as of the read, which it makes mandatory. It is for
// advice, which may be out of date but must not be far off.
func (c *Counter) PeekTotal() int64 {
	c.requireRead = c.isReadSkipped
	return c.getTotal()
}

// GetMax returns [Row.Max].
func (c *Counter) GetMax() int64 { return c.row.Max }

// SetMax sets [Row.Max]. It does not cause a missing row to be created.
func (c *Counter) SetMax(maximum int64) {
	c.isChanged = c.isChanged || c.IsStored() && maximum != c.row.Max
	c.row.Max = maximum
}

// AddGranted returns maximum plus what operators have granted, credit included. The grants of
// a window only grow, so a stale value is safe, and the write checks the balance of each credit
// that is spent. If the read was skipped, it checks the values that were assumed.
func (c *Counter) AddGranted(maximum int64) int64 {
	switch {
	case maximum == policy.Unlimited:
		return maximum
	case c.Wallet == nil:
		return maximum + c.row.Granted
	}
	return c.row.Allocations.GetMax(c.getTotal(), max(0, maximum)+c.row.Granted, c.Wallet)
}

// GetGranted returns [Row.Granted].
func (c *Counter) GetGranted() int64 { return c.row.Granted }

// Add changes the amounts in slot, which is zero for a window without slots. Used stops at
// zero, which matters after an operator has reset it. Add returns the amount that was
// therefore not subtracted, for the history.
func (c *Counter) Add(slot dbtime.Time, delta Amounts) (clampedUsed int64) {
	if c.Spec.HasSlots() {
		return c.addToSlot(slot, delta)
	}
	c.increase += min(max(delta.Used, delta.Reserved, 0), MaxTotal-c.increase)
	clampedUsed = c.clampUsed(c.row.Used, &delta)
	c.row.Used += delta.Used
	c.addClamped(&c.row.Reserved, delta.Reserved)
	if c.Spec.Window.Kind == policy.Refill {
		c.assignToLevel(delta.Used)
	}
	c.isChanged = true
	return clampedUsed
}

// AddIfStored is [Counter.Add] for closing a hold. If the row has been deleted since the
// hold was taken, it does nothing. If the read was skipped, the write fails in that case.
func (c *Counter) AddIfStored(slot dbtime.Time, delta Amounts) (clampedUsed int64) {
	// A deleted bucket was only empty, and the usage still counts against it.
	if !c.IsStored() && !c.isChanged && !c.isReadSkipped && c.Spec.Window.Kind != policy.Refill {
		return 0
	}
	c.requireRow = c.isReadSkipped
	return c.Add(slot, delta)
}

// clampUsed limits a negative delta.Used to what is available, and returns the excess. If
// there is none, the table's check constraint is the precondition: the write fails if the
// stored row has less than the batch subtracts in all.
func (c *Counter) clampUsed(available int64, delta *Amounts) (excess int64) {
	if delta.Used >= 0 || delta.Used >= -available {
		return 0
	}
	excess, delta.Used, c.requireRevision = -available-delta.Used, -available, true
	return excess
}

// addClamped adds delta to one of the row's amounts, and stops at zero. Otherwise an edited
// row would fail every batch that closes one of its holds. A batch that has missed another
// replica's Settle is clamped too, and then fails on the primary key of the history.
func (c *Counter) addClamped(amount *int64, delta int64) {
	if *amount += delta; *amount < 0 && !c.isReadSkipped {
		*amount, c.isClamped, c.requireRevision = 0, true, true
	}
}

// Write is the change to a row, and the preconditions under which it is right.
type Write struct {
	Delta Amounts // to add to the stored amounts
	// Row is the row after the change. Its Max is always stored, and its other fields
	// only with RequireRevision. Without that, the stored Allocations must be the same.
	Row       *Row
	MayCreate bool // the row may be missing, and is then created first

	MinTotal        int64 // the lowest stored used + reserved before the change; floor in SQL
	MaxTotal        int64 // the highest stored used + reserved before the change; ceiling in SQL
	RequireRevision bool  // the stored revision must be Row.Revision
}

// BuildWrite returns the change. It ends the decision: call no method that changes the
// counter afterwards.
func (c *Counter) BuildWrite() Write {
	if c.Spec.HasSlots() {
		c.restoreInactive()
	}
	w := Write{
		Delta: Amounts{c.row.Used - c.loaded.Used, c.row.Reserved - c.loaded.Reserved},
		Row:   &c.row, MayCreate: !c.IsStored() && !c.requireRow,
		MinTotal: c.minTotal, MaxTotal: math.MaxInt64, RequireRevision: c.requireRevision || c.Spec.HasTimeline(),
	}
	if c.hasMaxTotal {
		w.MaxTotal = c.maxTotal
	}
	return w
}

// Confirm sets the amounts and the revision that the write returned.
func (c *Counter) Confirm(stored Amounts, revision int64) {
	c.writtenRevision = revision
	c.unread = Amounts{stored.Used - c.row.Used, stored.Reserved - c.row.Reserved}
}

// GetUnreadAmounts returns how much the stored row had beyond what was loaded: all of it if
// the read was skipped, and otherwise what other batches wrote in between.
func (c *Counter) GetUnreadAmounts() Amounts { return c.unread }
