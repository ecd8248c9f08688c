package counter

import (
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
)

// Grant raises the maximum of the current window by amount, and returns that window's
// slot. It changes nothing and reports false if the sum of the grants would pass [MaxGranted].
func (c *Counter) Grant(amount int64) (slot dbtime.Time, ok bool) {
	if c.requireRevision = true; c.row.Granted > MaxGranted-amount {
		return 0, false
	}
	slot = c.OpenSlot()
	c.row.Granted += amount
	c.markGrant()
	return slot, true
}

// markGrant makes the percentages of a lifetime limit refer to its balance from now on.
func (c *Counter) markGrant() {
	if state := c.EditState(); c.Spec.Window.Kind == policy.Lifetime {
		state.UsedAtGrant = c.row.Used
	}
}

// SetUsed replaces the usage, and returns the change that it made to each slot, in Used.
// It moves no allocations. It changes nothing and reports false if the total would pass [MaxTotal].
func (c *Counter) SetUsed(used int64) (changes []Slot, ok bool) {
	if c.ReadAmounts().Reserved > MaxTotal-used {
		return nil, false
	}
	state := c.EditState()
	state.UsedAtGrant = min(state.UsedAtGrant, used)
	add := func(slot dbtime.Time, delta int64) {
		changes = append(changes, Slot{End: slot, Used: delta})
		c.Add(slot, Amounts{Used: delta})
	}
	for _, s := range c.row.Timeline.Slots {
		if s.End > c.row.Timeline.At {
			add(s.End, -s.Used)
		}
	}
	if used != c.row.Used {
		c.row.Allocations.ShiftSegments(used - c.row.Used)
		add(c.OpenSlot(), used-c.row.Used)
	}
	return changes, true
}
