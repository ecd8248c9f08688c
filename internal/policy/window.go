package policy

import (
	"fmt"
	"slices"
	"time"
)

// WindowKind is the rule by which usage stops counting against a limit.
type WindowKind uint8

// The kinds of window. parseWindow requires Calendar and FirstUse to be the first two.
const (
	Calendar WindowKind = iota // a period of the calendar
	FirstUse                   // a duration from the first granted call
	Rolling                    // a sliding interval
	Refill                     // a token bucket
	InFlight                   // the open reservations
	Request                    // one call
	Lifetime                   // all time
)

// Period is the part of the calendar that a Calendar window covers.
type Period uint8

// The periods. Weeks start on Monday.
const (
	Minute Period = iota
	Hour
	Day
	Week
	Month
	Year
)

const (
	day            = 24 * time.Hour
	billingKeyword = "billing"
)

var (
	periodNames = []string{Minute: "minute", Hour: "hour", Day: "day", Week: "week", Month: "month", Year: "year"}
	kindNames   = []string{
		Calendar: "calendar", FirstUse: "first-use", Rolling: "rolling", Refill: "refill",
		InFlight: "in-flight", Request: "request", Lifetime: "lifetime",
	}
	// windowKeywords are the valid first words of `window`: the periods, the other kinds, and "billing".
	windowKeywords = slices.Concat(periodNames, kindNames[FirstUse:], []string{billingKeyword})
)

// Window is the time interval that a maximum applies to.
type Window struct {
	Kind     WindowKind
	Period   Period         // Calendar only
	Length   time.Duration  // FirstUse, Rolling and Refill only: whole seconds
	Zone     *time.Location // Calendar only
	ResetDay int            // the Month period only: 1 to 31
	// IsBilling means that each account has its own periods, which package account computes.
	// Kind is Calendar, and GetBounds gives the periods of an account that has no schedule.
	IsBilling bool

	transition *zoneTransition // set by [ZoneHistory.ResolveWindows] if Zone replaced earlier data
}

// String returns the window in policy syntax, such as "day" or "rolling 24h". Equal lengths
// give equal text.
func (w Window) String() string {
	switch {
	case w.IsBilling:
		return billingKeyword + " " + periodNames[w.Period]
	case w.Kind == Calendar:
		return periodNames[w.Period]
	case w.hasLength():
		return kindNames[w.Kind] + " " + formatDuration(w.Length)
	}
	return kindNames[w.Kind]
}

func (w Window) hasLength() bool { return w.Kind == FirstUse || w.Kind == Rolling || w.Kind == Refill }

func (w Window) isMonth() bool { return w.Kind == Calendar && w.Period == Month }

var durationUnits = map[string]time.Duration{
	"ms": time.Millisecond,
	"s":  time.Second, "sec": time.Second, "second": time.Second, "seconds": time.Second,
	"m": time.Minute, "min": time.Minute, "minute": time.Minute, "minutes": time.Minute,
	"h": time.Hour, "hour": time.Hour, "hours": time.Hour,
	"d": day, "day": day, "days": day,
	"w": 7 * day, "week": 7 * day, "weeks": 7 * day,
}

// formatDuration uses the largest unit that divides d, except that one day is "24h".
func formatDuration(d time.Duration) string {
	unit := "ms"
	for _, larger := range []string{"s", "m", "h", "d"} {
		if d%durationUnits[larger] == 0 && (larger != "d" || d > day) {
			unit = larger
		}
	}
	return fmt.Sprintf("%d%s", int64(d/durationUnits[unit]), unit)
}

// GetBounds returns the calendar period that contains t, in UTC: start <= t < end. Periods
// have no gaps or overlaps, even where the zone's UTC offset changes. w.Kind must be Calendar.
func (w Window) GetBounds(t time.Time) (start, end time.Time) {
	if transition := w.transition; transition != nil && t.Before(transition.end) {
		if t.Before(transition.start) {
			return transition.previous.GetBounds(t)
		}
		return transition.start, transition.end
	}
	t = t.In(w.Zone)
	switch w.Period {
	case Minute:
		return getClockBounds(t, 60)
	case Hour:
		return getClockBounds(t, 3600)
	default:
		return w.Period.GetAnchoredBounds(CalendarAnchor.AddDate(0, 0, max(w.ResetDay, 1)-1), t)
	}
}

// getClockBounds starts a period whenever local time is a multiple of lengthSeconds, so an
// hour that occurs twice is two periods. It also starts one where the UTC offset changes by
// a fraction of lengthSeconds, as on Lord Howe Island.
func getClockBounds(t time.Time, lengthSeconds int64) (start, end time.Time) {
	offset := getOffsetSeconds(t)
	elapsedSeconds := ((t.Unix()+offset)%lengthSeconds + lengthSeconds) % lengthSeconds
	start = time.Unix(t.Unix()-elapsedSeconds, 0)
	end = time.Unix(start.Unix()+lengthSeconds, 0)

	isMisaligned := func(other time.Time) bool { return (getOffsetSeconds(other)-offset)%lengthSeconds != 0 }
	since, until := t.ZoneBounds()
	if since.After(start) && isMisaligned(since.Add(-time.Second)) {
		start = since
	}
	if until.After(t) && until.Before(end) && isMisaligned(until) {
		end = until
	}
	return start.UTC(), end.UTC()
}

// CalendarAnchor is the anchor of the ordinary calendar: midnight on a Monday, 1 January.
var CalendarAnchor = time.Date(2024, time.January, 1, 0, 0, 0, 0, time.UTC)

// GetAnchoredBounds returns the period that contains t, in UTC, by the clocks of t's location.
// Each period starts when they first reach the time of day of anchor on its weekday, day of
// the month or date. anchor is a wall-clock time in time.UTC, and p must be Day or longer.
func (p Period) GetAnchoredBounds(anchor, t time.Time) (start, end time.Time) {
	// The period of t's local date may not contain t: the anchor may be later in the period,
	// or an offset change may have moved local time back across the boundary.
	zone, n := t.Location(), 0
	start = findFirstInstant(p.getBoundary(anchor, t, n), zone)
	if t.Before(start) {
		return findFirstInstant(p.getBoundary(anchor, t, n-1), zone), start
	}
	for {
		n++
		end = findFirstInstant(p.getBoundary(anchor, t, n), zone)
		if t.Before(end) {
			return start, end
		}
		start = end
	}
}

// getBoundary returns the wall-clock time, in time.UTC, at which the nth period after the one
// of t's day, week, month or year starts.
func (p Period) getBoundary(anchor, t time.Time, n int) time.Time {
	year, month, date := t.Date()
	switch p {
	case Year:
		year, month = year+n, anchor.Month()
		date = min(anchor.Day(), countDays(year, month))
	case Month:
		month += time.Month(n)
		date = min(anchor.Day(), countDays(year, month))
	case Week:
		date += 7*n - int(t.Weekday()-anchor.Weekday()+7)%7
	default:
		date += n
	}
	hour, minute, second := anchor.Clock()
	return time.Date(year, month, date, hour, minute, second, 0, time.UTC)
}

func countDays(year int, month time.Month) int {
	return time.Date(year, month+1, 0, 0, 0, 0, 0, time.UTC).Day()
}

// findFirstInstant returns the earliest instant at which local time in zone is wall or
// later. time.Date does not specify its result for a time that is skipped or occurs twice.
func findFirstInstant(wall time.Time, zone *time.Location) time.Time {
	at := wall.Add(-day).In(zone) // no zone is a whole day ahead of UTC
	for {
		instant := wall.Add(-time.Duration(getOffsetSeconds(at)) * time.Second)
		if instant.Before(at) {
			return at.UTC() // an offset change skipped wall
		}
		_, until := at.ZoneBounds()
		if !until.IsZero() && !until.After(at) {
			// On the last day of a leap year, ZoneBounds can end the span a day early.
			until = until.Add(day)
		}
		if until.IsZero() || instant.Before(until) {
			return instant
		}
		at = until
	}
}

func getOffsetSeconds(t time.Time) int64 {
	_, offset := t.Zone()
	return int64(offset)
}
