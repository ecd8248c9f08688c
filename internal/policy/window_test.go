package policy

import (
	"math/rand/v2"
	"testing"
	"time"
)

func newCalendarWindow(t *testing.T, period, zone string, resetDay int) Window {
	t.Helper()
	s, err := ParseShape("a", nil, "tokens", period, zone, resetDay)
	if err != nil {
		t.Fatal(err)
	}
	return s.Window
}

func parseInstant(t *testing.T, text string) time.Time {
	t.Helper()
	at, err := time.Parse("2006-01-02 15:04Z07:00", text)
	if err != nil {
		t.Fatal(err)
	}
	return at
}

func TestGetBounds(t *testing.T) {
	for _, c := range []struct {
		name, period, zone, at, start string
		length                        time.Duration
	}{
		{"ends at 15:00 UTC", "day", "Asia/Tokyo", "2026-03-01 14:59Z", "2026-02-28 15:00Z", day},
		{"offset increases", "day", "America/New_York", "2026-03-08 12:00Z", "2026-03-08 00:00-05:00", 82_800 * time.Second},
		{"offset decreases", "day", "America/New_York", "2026-11-01 12:00Z", "2026-11-01 00:00-04:00", 25 * time.Hour},
		{"no midnight", "day", "America/Sao_Paulo", "2018-11-04 12:00Z", "2018-11-04 01:00-02:00", 23 * time.Hour},
		{"two midnights", "day", "America/Havana", "2026-11-01 00:30-05:00", "2026-11-01 00:00-04:00", 25 * time.Hour},
		{"offset decreases across midnight", "day", "America/St_Johns", "2010-11-06 23:30-03:30", "2010-11-07 00:00-02:30", 25 * time.Hour},
		{"before a skipped day", "day", "Pacific/Apia", "2011-12-29 23:59-10:00", "2011-12-29 00:00-10:00", day},
		{"after a skipped day", "day", "Pacific/Apia", "2011-12-31 00:00+14:00", "2011-12-31 00:00+14:00", day},
		{"end of a leap year", "day", "Europe/Paris", "2040-12-31 12:00Z", "2040-12-31 00:00+01:00", day},
		{"permanent summer time", "day", "America/Vancouver", "2027-01-15 12:00Z", "2027-01-15 00:00-07:00", day},
		{"permanent summer time", "day", "America/Edmonton", "2027-01-15 12:00Z", "2027-01-15 00:00-06:00", day},
		{"permanent UTC", "day", "Africa/Casablanca", "2027-01-15 12:00Z", "2027-01-15 00:00Z", day},
		{"repeated hour, first", "hour", "America/New_York", "2026-11-01 01:30-04:00", "2026-11-01 01:00-04:00", time.Hour},
		{"repeated hour, second", "hour", "America/New_York", "2026-11-01 01:30-05:00", "2026-11-01 01:00-05:00", time.Hour},
		{"odd offset", "hour", "Asia/Kathmandu", "2026-03-01 12:00Z", "2026-03-01 11:15Z", time.Hour},
		{"half-hour shift", "hour", "Australia/Lord_Howe", "2026-10-04 02:45+11:00", "2026-10-04 02:30+11:00", 30 * time.Minute},
		{"minute", "minute", "UTC", "2026-03-01 12:07Z", "2026-03-01 12:07Z", time.Minute},
		{"Sunday", "week", "UTC", "2027-01-03 23:59Z", "2026-12-28 00:00Z", 7 * day},
		{"Monday", "week", "UTC", "2027-01-04 00:00Z", "2027-01-04 00:00Z", 7 * day},
		{"leap February", "month", "UTC", "2028-02-29 12:00Z", "2028-02-01 00:00Z", 29 * day},
	} {
		start, end := newCalendarWindow(t, c.period, c.zone, 0).GetBounds(parseInstant(t, c.at))
		if !start.Equal(parseInstant(t, c.start)) || end.Sub(start) != c.length {
			t.Errorf("%s: from %v for %v, expected from %s for %v", c.name, start, end.Sub(start), c.start, c.length)
		}
	}
}

func TestResetDayDoesNotDrift(t *testing.T) {
	w := newCalendarWindow(t, "month", "UTC", 31)
	at := parseInstant(t, "2026-01-15 00:00Z")
	for _, expected := range []string{"2026-01-31", "2026-02-28", "2026-03-31", "2026-04-30", "2026-05-31"} {
		if _, at = w.GetBounds(at); !at.Equal(parseInstant(t, expected+" 00:00Z")) {
			t.Fatalf("a period starts at %v, expected %s", at, expected)
		}
	}
}

// Every zone is tested around each change of its UTC offset, and at random times.
func TestPeriodsHaveNoGapsOrOverlaps(t *testing.T) {
	all, err := loadZoneIndex()
	if err != nil || len(all) < 500 {
		t.Fatalf("%d zones, %v", len(all), err)
	}
	random := rand.New(rand.NewPCG(5, 6))
	from, to := parseInstant(t, "1970-01-01 00:00Z"), parseInstant(t, "2045-01-01 00:00Z")
	for _, zone := range listSortedKeys(all) {
		var windows []Window
		for _, period := range periodNames {
			windows = append(windows, newCalendarWindow(t, period, zone, 1+random.IntN(31)))
		}
		for at := from.In(windows[0].Zone); at.Before(to); at = findNextOffsetChange(at) {
			nearChange := at.Add(time.Duration(random.Int64N(int64(4*time.Hour))) - 2*time.Hour)
			randomTime := from.Add(time.Duration(random.Int64N(int64(to.Sub(from)))))
			for _, w := range windows {
				assertPeriodIsContiguous(t, w, at)
				assertPeriodIsContiguous(t, w, nearChange)
			}
			assertPeriodIsContiguous(t, windows[random.IntN(len(windows))], randomTime)
		}
	}
}

func findNextOffsetChange(at time.Time) time.Time {
	switch _, until := at.ZoneBounds(); {
	case until.IsZero():
		return at.AddDate(10, 0, 0)
	case until.After(at):
		return until
	}
	return at.Add(day)
}

func assertPeriodIsContiguous(t *testing.T, w Window, at time.Time) {
	start, end := w.GetBounds(at)
	first, firstEnd := w.GetBounds(start)
	last, lastEnd := w.GetBounds(end.Add(-1))
	_, endBefore := w.GetBounds(start.Add(-1))
	startAfter, _ := w.GetBounds(end)
	local, justBefore := start.In(w.Zone), start.Add(-1).In(w.Zone)
	var violation string
	switch {
	case at.Before(start) || !at.Before(end):
		violation = "does not contain that time"
	case !first.Equal(start) || !firstEnd.Equal(end) || !last.Equal(start) || !lastEnd.Equal(end):
		violation = "differs when computed from its first or last instant"
	case !endBefore.Equal(start) || !startAfter.Equal(end):
		violation = "is not contiguous with the adjacent periods"
	case w.Period >= Day && local.Day() == justBefore.Day():
		violation = "does not start with a new date"
	case w.Period == Week && local.Weekday() != time.Monday:
		violation = "does not start on Monday"
	default:
		return
	}
	t.Fatalf("the %v (reset day %d) in %v around %v is %v to %v, which %s", w, w.ResetDay, w.Zone, at, start, end, violation)
}
