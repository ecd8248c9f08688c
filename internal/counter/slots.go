package counter

import (
	"cmp"
	"slices"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
)

// A rolling or first-use counter keeps its amounts in slots. Two kinds of slot stay in the
// row without counting, so that a late Settle can still update them:
//
//   - A first-use window that has ended, until the next one opens.
//   - A slot that was opened while the clock was ahead. It counts for one window length
//     after the clock is set back, and again when the clock really reaches it.
//
// During a decision, the amounts of these inactive slots are moved out of the row's totals.

// RollingSlotCount is the number of slots in one rolling window. Allowance returns late by
// at most one slot, which is 2% of the window.
const RollingSlotCount = 50

// inactiveAmounts is what expireSlots has moved out of the row.
type inactiveAmounts struct {
	Amounts
	granted int64
	alerted []int
}

// findSlot returns the slot with that End, or nil.
func (t *Timeline) findSlot(end dbtime.Time) *Slot {
	for i := range slices.Backward(t.Slots) {
		if t.Slots[i].End == end {
			return &t.Slots[i]
		}
	}
	return nil
}

// insertSlot returns the slot with that End, and adds it if necessary.
func (t *Timeline) insertSlot(end dbtime.Time) *Slot {
	index, found := slices.BinarySearchFunc(t.Slots, end, func(s Slot, end dbtime.Time) int { return cmp.Compare(s.End, end) })
	if !found {
		t.Slots = slices.Insert(t.Slots, index, Slot{End: end})
	}
	return &t.Slots[index]
}

// getLatestSlotEnd returns the latest End of a slot that was opened at or before Timeline.At.
func (c *Counter) getLatestSlotEnd() dbtime.Time {
	length := c.Spec.Window.Length
	return c.row.Timeline.At.Add(length + length/RollingSlotCount)
}

// getEffectiveEnd returns when the amounts in s stop counting.
func (c *Counter) getEffectiveEnd(s *Slot) dbtime.Time {
	if resetAt := c.row.State.ClockResetAt; resetAt != 0 && s.End > c.getLatestSlotEnd() {
		return resetAt.Add(c.Spec.Window.Length)
	}
	return s.End
}

func (c *Counter) isActive(s *Slot) bool { return c.getEffectiveEnd(s) > c.row.Timeline.At }

// findActiveSlot returns the last slot that counts, or nil. A first-use counter has several
// only after [Spec.MergeRows].
func (c *Counter) findActiveSlot() *Slot {
	for i := range slices.Backward(c.row.Timeline.Slots) {
		if s := &c.row.Timeline.Slots[i]; c.isActive(s) {
			return s
		}
	}
	return nil
}

// expireSlots subtracts the slots that no longer count from the totals.
func (c *Counter) expireSlots() {
	row := &c.row
	if c.Spec.Window.Kind == policy.Rolling {
		c.removeEndedSlots(&row.Used, &row.Reserved)
	} else if c.findActiveSlot() == nil {
		c.inactive.granted, c.inactive.alerted, row.Granted, row.State.Alerted = row.Granted, row.State.Alerted, 0, nil
	}
	for i := range row.Timeline.Slots {
		if s := &row.Timeline.Slots[i]; !c.isActive(s) {
			c.addClamped(&row.Used, -s.Used)
			c.addClamped(&row.Reserved, -s.Reserved)
			c.inactive.Used += s.Used
			c.inactive.Reserved += s.Reserved
		}
	}
}

// removeEndedSlots removes the slots that have ended, and subtracts them from the totals given.
func (c *Counter) removeEndedSlots(used, reserved *int64) {
	for t := &c.row.Timeline; len(t.Slots) > 0 && t.Slots[0].End <= t.At; t.Slots = t.Slots[1:] {
		c.addClamped(used, -t.Slots[0].Used)
		c.addClamped(reserved, -t.Slots[0].Reserved)
	}
}

// restoreInactive reverses expireSlots for the slots that remain, so that the row can be stored.
func (c *Counter) restoreInactive() {
	c.row.Used += c.inactive.Used
	c.row.Reserved += c.inactive.Reserved
	c.row.Granted += c.inactive.granted
	c.row.State.Alerted = append(c.row.State.Alerted, c.inactive.alerted...)
	c.inactive = inactiveAmounts{}
}

func (c *Counter) openRollingSlot() dbtime.Time {
	t, length := &c.row.Timeline, c.Spec.Window.Length
	slotLength := dbtime.Time(length.Microseconds() / RollingSlotCount)
	return t.insertSlot((t.At - t.At%slotLength + slotLength).Add(length)).End
}

func (c *Counter) openFirstUseSlot() dbtime.Time {
	if s := c.findActiveSlot(); s != nil {
		return s.End
	}
	c.removeEndedSlots(&c.inactive.Used, &c.inactive.Reserved)
	c.inactive.granted, c.inactive.alerted = 0, nil
	return c.row.Timeline.insertSlot(c.row.Timeline.At.Add(c.Spec.Window.Length)).End
}

func (c *Counter) addToSlot(end dbtime.Time, delta Amounts) (clampedUsed int64) {
	s := c.row.Timeline.findSlot(end)
	if s == nil {
		return 0 // The slot has expired, and its allowance has returned.
	}
	totalUsed, totalReserved := &c.row.Used, &c.row.Reserved
	if !c.isActive(s) {
		totalUsed, totalReserved = &c.inactive.Used, &c.inactive.Reserved
	}
	clampedUsed = c.clampUsed(s.Used, &delta)
	s.Used += delta.Used
	c.addClamped(&s.Reserved, delta.Reserved)
	c.addClamped(totalUsed, delta.Used)
	c.addClamped(totalReserved, delta.Reserved)
	c.isChanged = true
	return clampedUsed
}

// findSlotsEnd returns when at least amount will have stopped counting, or zero for never.
func (c *Counter) findSlotsEnd(amount int64) dbtime.Time {
	slots := c.row.Timeline.Slots
	if c.row.State.ClockResetAt != 0 {
		slots = slices.SortedFunc(slices.Values(slots), func(a, b Slot) int {
			return cmp.Compare(c.getEffectiveEnd(&a), c.getEffectiveEnd(&b))
		})
	}
	for i := range slots {
		if s := &slots[i]; c.isActive(s) {
			if amount -= s.Used + s.Reserved; amount <= 0 {
				return c.getEffectiveEnd(s)
			}
		}
	}
	return 0
}
