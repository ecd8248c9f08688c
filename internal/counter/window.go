package counter

import (
	"time"

	"github.com/ration/ration/internal/account"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
)

// This file says how each kind of window is stored. CONTRIBUTING.md lists the other code
// that depends on the kind.
//
//	Calendar            one row for each period, so no row is ever reset
//	Lifetime, InFlight  one row, which time does not change
//	FirstUse, Rolling   one row with slots that expire (slots.go)
//	Refill              one row that drains (bucket.go)
//	Request             no row

// MaxClockSkew is how far a stored time may be ahead of the database's clock before the
// clock is taken to have been set back.
const MaxClockSkew = time.Second

// HasSlots reports whether the rows keep their amounts in [Timeline.Slots].
func (s *Spec) HasSlots() bool {
	return s.Window.Kind == policy.FirstUse || s.Window.Kind == policy.Rolling
}

// HasTimeline reports whether time changes the rows. Such a row is always written whole.
func (s *Spec) HasTimeline() bool { return s.HasSlots() || s.Window.Kind == policy.Refill }

// KeepsUsage reports whether a reservation still counts after it is closed.
func (s *Spec) KeepsUsage() bool {
	return s.Window.Kind != policy.InFlight && s.Window.Kind != policy.Request
}

// AcceptsGrants reports whether the window has an end at which a grant expires, or is lifetime.
func (s *Spec) AcceptsGrants() bool {
	return s.Window.Kind == policy.Calendar || s.Window.Kind == policy.FirstUse || s.Window.Kind == policy.Lifetime
}

// IsShortLived reports whether idle rows are deleted. Rows of a day or longer are kept as a record.
func (s *Spec) IsShortLived() bool {
	switch w := s.Window; {
	case s.CountsMembers, w.Kind == policy.InFlight:
		return true
	case w.Kind == policy.Calendar:
		return w.Period == policy.Minute || w.Period == policy.Hour
	default:
		return s.HasTimeline() && w.Length < 24*time.Hour
	}
}

// Period is the interval from Start up to End.
type Period struct{ Start, End dbtime.Time }

// GetPeriod returns the calendar period that contains at, or the zero value for other windows.
func (s *Spec) GetPeriod(at dbtime.Time) Period {
	if s.Window.Kind != policy.Calendar {
		return Period{}
	}
	// Calendar arithmetic is slow, and consecutive calls ask for the same period.
	if p := s.cachedPeriod.Load(); p != nil && p.Start <= at && at < p.End {
		return *p
	}
	start, end := s.Window.GetBounds(at.ToStd())
	p := Period{dbtime.FromStd(start), dbtime.FromStd(end)}
	s.cachedPeriod.Store(&p)
	return p
}

// GetAccountPeriod is [Spec.GetPeriod] for a caller of an account, whose settings may be nil.
func (s *Spec) GetAccountPeriod(settings *account.Account, at dbtime.Time) Period {
	if !s.Window.IsBilling || !settings.HasSchedule() {
		return s.GetPeriod(at)
	}
	start, end := settings.GetWindow(&s.Window, at)
	return Period{start, end}
}

// GetLatestEnd returns the end of the calendar period that begins at start. For a billing window,
// whose end depends on the account, it returns an upper bound.
func (s *Spec) GetLatestEnd(start dbtime.Time) dbtime.Time {
	if s.Window.IsBilling {
		return start.Add(account.GetMaxWindowLength(s.Window.Period))
	}
	return s.GetPeriod(start).End
}

// GetFirstLivePeriod returns the earliest start of a period for which [Spec.GetLatestEnd] is after at.
func (s *Spec) GetFirstLivePeriod(at dbtime.Time) dbtime.Time {
	if s.Window.IsBilling {
		return at.Add(-account.GetMaxWindowLength(s.Window.Period)) + 1
	}
	return s.GetPeriod(at).Start
}

// ComputeEnd returns when everything in the row of that period will have stopped counting. It returns
// zero if time does not change the row, and for a billing window, whose end depends on the account.
func (s *Spec) ComputeEnd(period dbtime.Time, row *Row) dbtime.Time {
	switch slots := row.Timeline.Slots; {
	case s.Window.IsBilling:
		return 0
	case s.Window.Kind == policy.Calendar:
		return s.GetPeriod(period).End
	case s.Window.Kind == policy.Refill:
		return row.findDrainTime(row.Used, row.Timeline.Rate, s.Window.Length)
	case len(slots) > 0:
		return slots[len(slots)-1].End
	}
	return row.Timeline.At
}

// ComputeEnd is [Spec.ComputeEnd] for the counter as it is now. It knows the end of a billing
// window that is current or was named by its time.
func (c *Counter) ComputeEnd() dbtime.Time {
	if c.PeriodEnd != 0 {
		return c.PeriodEnd
	}
	return c.Spec.ComputeEnd(c.Period, &c.row)
}

// Advance applies the time that has passed since the row was written. Only the first call
// in a batch has an effect.
func (c *Counter) Advance(now dbtime.Time) {
	if !c.Spec.HasTimeline() || c.isAdvanced {
		return
	}
	c.isAdvanced = true
	t := &c.row.Timeline
	switch {
	case t.At > now.Add(MaxClockSkew):
		// The clock has been set back. That returns no allowance, but time counts from here.
		t.At, c.row.State.ClockResetAt, c.isChanged = now, now, true
	case c.Spec.Window.Kind == policy.Refill && now > t.At:
		c.row.drain(now-t.At, c.Spec.Window.Length)
	}
	t.At = max(t.At, now)
	if n := len(t.Slots); n == 0 || t.Slots[n-1].End <= c.getLatestSlotEnd() {
		c.row.State.ClockResetAt = 0
	}
	if c.Spec.HasSlots() {
		c.expireSlots()
	}
}

// OpenSlot returns the End of the slot that new amounts go in, and adds that slot if
// necessary. It returns zero for a window without slots.
func (c *Counter) OpenSlot() dbtime.Time {
	switch c.Spec.Window.Kind {
	case policy.Rolling:
		return c.openRollingSlot()
	case policy.FirstUse:
		return c.openFirstUseSlot()
	default:
		return 0
	}
}

// PeekReturnTime returns when at least amount will have stopped counting, or zero for
// never. A bucket is assumed to drain at rate.
func (c *Counter) PeekReturnTime(amount, rate int64) dbtime.Time {
	switch c.Spec.Window.Kind {
	case policy.Calendar:
		return c.ComputeEnd()
	case policy.Refill:
		return c.row.findDrainTime(amount, rate, c.Spec.Window.Length)
	case policy.FirstUse:
		if s := c.findActiveSlot(); s != nil {
			return c.getEffectiveEnd(s)
		}
	case policy.Rolling:
		return c.findSlotsEnd(amount)
	case policy.InFlight, policy.Request, policy.Lifetime:
	}
	return 0
}
