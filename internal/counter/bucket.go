package counter

import (
	"math/bits"
	"slices"
	"sort"
	"time"

	"github.com/ration/ration/internal/dbtime"
)

// A refill counter is a leaky bucket: Used drains as time passes. If the limit has plans,
// usage drains at the rate of the plan that it was charged under, so that a call on a fast
// plan does not empty the bucket for callers on a slow one. Most buckets see one plan, and
// need only Timeline.Rate. Usage at other rates is listed in State.Levels.

// maxDrainTime is reported in place of any longer time.
const maxDrainTime = 100 * 365 * 24 * time.Hour

// Level is a part of a bucket's usage that drains at one rate.
type Level struct {
	Rate  int64 `json:"rate"`
	Used  int64 `json:"used"`
	Carry int64 `json:"carry,omitempty"` // as in Timeline
}

// drain returns the level after elapsed, in a window of that length.
func (l Level) drain(elapsed dbtime.Time, length time.Duration) Level {
	drained, carry, ok := MulAddDiv(int64(elapsed), l.Rate, l.Carry, length.Microseconds())
	if !ok || drained >= l.Used {
		return Level{Rate: l.Rate}
	}
	return Level{l.Rate, l.Used - drained, carry}
}

// GetRate returns [Timeline.Rate].
func (c *Counter) GetRate() int64 { return c.row.Timeline.Rate }

// AdvanceAtRate is [Counter.Advance] for a counter whose callers all have the same rate.
func (c *Counter) AdvanceAtRate(now dbtime.Time, rate int64) {
	c.row.Timeline.Rate, c.row.State.Levels, c.chargeRate = rate, nil, 0
	c.Advance(now)
}

// AdvanceByPlan is [Counter.Advance] for a bucket whose callers have different rates.
// Usage that is added afterwards drains at callerRate.
func (c *Counter) AdvanceByPlan(now dbtime.Time, callerRate int64) {
	// A stored rate can be that of an override or a policy that no longer applies.
	row, slowest := &c.row, c.Spec.Limit.GetSlowestRate()
	row.Timeline.Rate = max(row.Timeline.Rate, slowest)
	for i := range row.State.Levels {
		row.State.Levels[i].Rate = max(row.State.Levels[i].Rate, slowest)
	}
	c.Advance(now)
	if c.chargeRate = max(callerRate, slowest); row.Used == 0 {
		row.Timeline.Rate = c.chargeRate
	}
}

// assignToLevel attributes delta, which has been added to Used, to the caller's rate.
func (c *Counter) assignToLevel(delta int64) {
	if levels := &c.row.State.Levels; c.chargeRate != 0 && c.chargeRate != c.row.Timeline.Rate {
		index := slices.IndexFunc(*levels, func(l Level) bool { return l.Rate == c.chargeRate })
		if index < 0 {
			index, *levels = len(*levels), append(*levels, Level{Rate: c.chargeRate})
		}
		(*levels)[index].Used = max(0, (*levels)[index].Used+delta)
	}
	c.row.trimLevels()
}

// getBaseLevel returns the usage that State.Levels does not list, draining at rate.
func (r *Row) getBaseLevel(rate int64) Level {
	base := Level{rate, r.Used, r.Timeline.Carry}
	for _, l := range r.State.Levels {
		base.Used -= l.Used
	}
	return base
}

func (r *Row) drain(elapsed dbtime.Time, length time.Duration) {
	r.trimLevels()
	base := r.getBaseLevel(r.Timeline.Rate).drain(elapsed, length)
	r.Used, r.Timeline.Carry = base.Used, base.Carry
	for i, l := range r.State.Levels {
		r.State.Levels[i] = l.drain(elapsed, length)
		r.Used += r.State.Levels[i].Used
	}
	r.trimLevels()
}

// trimLevels removes empty levels, and reduces the others until their sum is at most Used.
func (r *Row) trimLevels() {
	remaining := r.Used
	for i := range r.State.Levels {
		l := &r.State.Levels[i]
		l.Used = min(l.Used, remaining)
		remaining -= l.Used
	}
	r.State.Levels = slices.DeleteFunc(r.State.Levels, func(l Level) bool { return l.Used == 0 })
	if remaining == 0 {
		r.Timeline.Carry = 0 // An empty level has drained no part of its next unit.
	}
}

// findDrainTime returns when amount will have drained if the base level drains at rate,
// or zero for never.
func (r *Row) findDrainTime(amount, rate int64, length time.Duration) dbtime.Time {
	t := &r.Timeline
	switch {
	case amount <= 0:
		return t.At
	case rate == 0:
		return 0
	case len(r.State.Levels) > 0:
		levels := append(slices.Clip(r.State.Levels), r.getBaseLevel(rate))
		return t.At + dbtime.Time(sort.Search(int(maxDrainTime.Microseconds()), func(elapsed int) bool {
			var drained int64
			for _, l := range levels {
				drained += l.Used - l.drain(dbtime.Time(elapsed), length).Used
			}
			return drained >= min(amount, r.Used)
		}))
	}
	// Carry is the part of the first unit that has drained. Subtracting and adding 1 rounds up.
	micros, _, ok := MulAddDiv(amount-1, length.Microseconds(), length.Microseconds()-t.Carry-1, rate)
	if !ok || micros >= maxDrainTime.Microseconds() {
		return t.At.Add(maxDrainTime)
	}
	return t.At + dbtime.Time(micros) + 1
}

// MulAddDiv divides a*b+c by d, with 128-bit intermediate results. No argument may be
// negative. ok is false if the quotient overflows an int64.
func MulAddDiv(a, b, c, d int64) (quotient, remainder int64, ok bool) {
	hi, lo := bits.Mul64(uint64(a), uint64(b))
	lo, carry := bits.Add64(lo, uint64(c), 0)
	if hi += carry; hi >= uint64(d) {
		return 0, 0, false
	}
	q, r := bits.Div64(hi, lo, uint64(d))
	return int64(q), int64(r), int64(q) >= 0
}
