package account

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
)

// This file computes billing windows. An account stores every change of its anchor or zone, and
// its windows are a function of that list, so all replicas agree on them, past ones included.
//
// A counter's key is the start of its window. Windows cover all time without overlapping, and
// start on whole seconds, so no two share a key. A change never moves the start of a window
// that has opened, so no usage is left under a key that belongs to no window.

// Transition says how the windows of a [Change] join the earlier ones.
type Transition string

// The transitions.
const (
	// AfterWindow leaves the window in progress as it is. The next one runs from its end to the
	// first new boundary.
	AfterWindow Transition = "after_window"
	// FirstAnchor ends the window in progress at the first new boundary after its start, which
	// may have passed. So the window keeps its usage if all of it is in the new period.
	FirstAnchor Transition = "first_anchor"
	// Reset ends the window in progress, and opens one that runs to the first new boundary.
	Reset Transition = "reset"

	// zoneUpdate is AfterWindow without a window of a few hours. It is for a new release of the time
	// zone data, and is stored for an account that is created with a zone and no anchor.
	zoneUpdate Transition = "zone_update"
)

// Change is one entry of an account's schedule. Its JSON is stored.
type Change struct {
	At         time.Time  `json:"at"` // a whole second, not before that of the previous change
	Transition Transition `json:"transition"`
	Anchor     Anchor     `json:"anchor,omitempty"`   // "" for the calendar
	Zone       string     `json:"timezone,omitempty"` // "" for the limit's calendar, with no Anchor
}

// ZoneVersion is the rules of one zone in one release of the time zone data.
type ZoneVersion struct {
	EffectiveAt time.Time
	Location    *time.Location
}

// Zones holds the versions of each zone by its name, oldest first.
type Zones map[string][]ZoneVersion

// AddZone adds the versions of the zone called name that history has.
func (z Zones) AddZone(name string, history policy.ZoneHistory) {
	if name == time.UTC.String() {
		z[name] = []ZoneVersion{{Location: time.UTC}}
		return
	}
	for _, update := range history {
		if location := update.Zones[name]; location != nil {
			z[name] = append(z[name], ZoneVersion{update.EffectiveAt, location})
		}
	}
}

// schedule is the compiled changes, oldest first. Its times are Unix seconds.
type schedule []segment

type segment struct {
	at         int64
	anchor     int64          // a wall-clock time
	zone       *time.Location // nil for the limit's calendar
	transition Transition
}

// compileSchedule adds a segment for each later version of a change's zone, so that new time
// zone data does not move a window that has opened.
func compileSchedule(changes []Change, zones Zones) (schedule, error) {
	s := make(schedule, 0, len(changes))
	for i, change := range changes {
		current := segment{at: change.At.Unix(), anchor: policy.CalendarAnchor.Unix(), transition: change.Transition}
		if change.Zone == "" {
			s = append(s, current)
			continue
		}
		versions := zones[change.Zone]
		if len(versions) == 0 {
			return nil, fmt.Errorf("the time zone data has no zone %q", change.Zone)
		}
		for len(versions) > 1 && versions[1].EffectiveAt.Before(change.At) {
			versions = versions[1:]
		}
		if current.zone = versions[0].Location; change.Anchor != "" {
			wallClock, err := change.Anchor.getWallClock(current.zone)
			if err != nil {
				return nil, fmt.Errorf("billing anchor: %w", err)
			}
			current.anchor = wallClock.Unix()
		}
		s = append(s, current)
		for _, version := range versions[1:] {
			if i+1 == len(changes) || version.EffectiveAt.Before(changes[i+1].At) {
				s = append(s, segment{version.EffectiveAt.Unix(), current.anchor, version.Location, zoneUpdate})
			}
		}
	}
	return s, nil
}

// HasSchedule reports whether the account's billing windows can differ from the calendar's.
func (a *Account) HasSchedule() bool { return a != nil && len(a.schedule) > 0 }

// GetWindow returns the window that contains at: start <= at < end, both whole seconds. w.Kind
// must be Calendar, and w must have the zone data in force, as a counter's spec does. If w is not
// a billing window, the result is that of the calendar. GetWindow does not allocate.
func (a *Account) GetWindow(w *policy.Window, at dbtime.Time) (start, end dbtime.Time) {
	var window interval
	switch seconds := at.ToStd().Unix(); {
	case a == nil || !w.IsBilling:
		window = schedule(nil).findWindow(w, seconds)
	case w.Zone != time.UTC:
		// The windows can depend on the limit's calendar, and only those in UTC are all alike.
		window = a.schedule.findWindow(w, seconds)
	default:
		cached := &a.recentWindows[w.Period-policy.Day]
		if window = cached.loadInterval(); seconds < window.start || seconds >= window.end {
			window = a.schedule.findWindow(w, seconds)
			cached.storeInterval(window)
		}
	}
	return dbtime.FromStd(time.Unix(window.start, 0)), dbtime.FromStd(time.Unix(window.end, 0))
}

type interval struct{ start, end int64 }

// cachedInterval packs an interval's start and length into one word, so that goroutines can share
// it without a lock or an allocation. Its zero value is empty.
type cachedInterval struct{ packed atomic.Int64 }

// lengthBits holds two years of seconds, and leaves the start a range of 4,000 years around 1970.
const lengthBits = 26

func (c *cachedInterval) loadInterval() interval {
	packed := c.packed.Load()
	start := packed >> lengthBits
	return interval{start, start + packed&(1<<lengthBits-1)}
}

func (c *cachedInterval) storeInterval(window interval) {
	if shifted := window.start << lengthBits; shifted>>lengthBits == window.start {
		c.packed.Store(shifted | (window.end - window.start))
	}
}

const (
	secondsPerDay = 24 * 60 * 60
	// maxZoneShiftSeconds bounds how far new time zone data moves a boundary.
	maxZoneShiftSeconds = secondsPerDay / 2
)

// maxWindowSeconds bounds the length of a window, with a margin for changes of UTC offset.
var maxWindowSeconds = [...]int64{
	policy.Day: 4 * secondsPerDay, policy.Week: 10 * secondsPerDay, policy.Month: 34 * secondsPerDay, policy.Year: 369 * secondsPerDay,
}

// GetMaxWindowLength returns an upper bound on the length of a billing window of that period.
func GetMaxWindowLength(period policy.Period) time.Duration {
	return time.Duration(maxWindowSeconds[period]) * time.Second
}

// findWindow applies the last segment to the windows of the earlier ones.
func (s schedule) findWindow(w *policy.Window, at int64) interval {
	if len(s) == 0 {
		return (&segment{}).findPeriod(w, at)
	}
	earlier, last := s[:len(s)-1], &s[len(s)-1]
	if at < last.at && (last.transition == AfterWindow || last.transition == zoneUpdate) {
		return earlier.findWindow(w, at)
	}
	period := last.findPeriod(w, at)
	if period.start > last.at+maxWindowSeconds[w.Period] {
		return period // The transition is over.
	}

	// The earlier windows apply before boundary, and those of last from then on.
	boundary := last.at
	switch last.transition {
	case Reset:
	case FirstAnchor:
		boundary = max(earlier.findWindow(w, last.at).start, last.findPeriod(w, last.at).start)
	case AfterWindow, zoneUpdate:
		inProgress := earlier.findWindow(w, last.at)
		if boundary = inProgress.end; at < boundary {
			return inProgress
		}
	}
	if at < boundary {
		window := earlier.findWindow(w, at)
		return interval{window.start, min(window.end, boundary)}
	}
	if last.transition == zoneUpdate {
		// A boundary that the new data moves later must not add a short window with a whole allowance.
		if first := last.findPeriod(w, boundary+maxZoneShiftSeconds); at < first.end {
			return interval{boundary, first.end}
		}
	}
	return interval{max(period.start, boundary), period.end}
}

// findPeriod returns the period that contains at, as if the segment had always applied.
func (s *segment) findPeriod(w *policy.Window, at int64) interval {
	var start, end time.Time
	if s.zone == nil {
		start, end = w.GetBounds(time.Unix(at, 0))
	} else {
		start, end = w.Period.GetAnchoredBounds(time.Unix(s.anchor, 0).UTC(), time.Unix(at, 0).In(s.zone))
	}
	return interval{start.Unix(), end.Unix()}
}
