package account_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ration/ration/internal/account"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
)

var zoneNames = []string{"UTC", "America/New_York", "Australia/Lord_Howe", "Pacific/Kiritimati", "America/Vancouver"}

func requireSuccess[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// loadZones returns the built-in data, in which 2026c replaces 2025c at updatedAt.
func loadZones(updatedAt time.Time) account.Zones {
	var history policy.ZoneHistory
	for _, update := range []policy.ZoneUpdate{{Version: "2025c"}, {Version: "2026c", EffectiveAt: updatedAt}} {
		update.Zones = map[string]*time.Location{}
		for name, tzif := range requireSuccess(policy.ReadBuiltInZoneFiles(update.Version, zoneNames)) {
			update.Zones[name] = requireSuccess(time.LoadLocationFromTZData(name, tzif))
		}
		history = append(history, update)
	}
	zones := account.Zones{}
	for _, name := range zoneNames {
		zones.AddZone(name, history)
	}
	return zones
}

var testZones = loadZones(parseTime("2027-01-15 12:00"))

const timeLayout = "2006-01-02 15:04"

func parseTime(text string) time.Time { return requireSuccess(time.Parse(timeLayout, text)) }

func parseWindow(period string) *policy.Window {
	return new(requireSuccess(policy.ParseShape("limit", nil, "usd", "billing "+period, "UTC", 0)).Window)
}

// customer is an account under one billing limit.
type customer struct {
	record account.Record
	window *policy.Window
}

func (c *customer) applyUpdate(now time.Time, u account.Update) {
	env := account.Environment{Now: now, DefaultZone: "UTC", Windows: []*policy.Window{c.window}, Zones: testZones}
	next, _, err := c.record.ApplyUpdate(&u, &env)
	c.record = requireSuccess(next, err)
}

func (c *customer) compileAccount() *account.Account {
	return requireSuccess(account.New(&c.record, testZones))
}

// assertBoundaries checks that consecutive windows have these bounds, in UTC.
func (c *customer) assertBoundaries(t *testing.T, boundaries string) {
	t.Helper()
	a, expected := c.compileAccount(), strings.Split(boundaries, ", ")
	for i := range len(expected) - 1 {
		expectedStart, expectedEnd := dbtime.FromStd(parseTime(expected[i])), dbtime.FromStd(parseTime(expected[i+1]))
		for _, at := range []dbtime.Time{expectedStart, expectedEnd - 1} {
			if start, end := a.GetWindow(c.window, at); start != expectedStart || end != expectedEnd {
				t.Errorf("at %s: got %s to %s, expected %s to %s", at.ToStd(), start.ToStd(), end.ToStd(), expected[i], expected[i+1])
			}
		}
	}
}

func newAnchorUpdate(anchor, zone string) account.Update {
	return account.Update{Anchor: new(requireSuccess(account.ParseAnchor(anchor))), Zone: &zone}
}

func TestBillingPeriods(t *testing.T) {
	const newYork = "America/New_York"
	for _, c := range []struct{ name, period, anchor, zone, boundaries string }{
		{"the 29th", "month", "2026-01-29", "UTC", "2027-01-29 00:00, 2027-02-28 00:00, 2027-03-29 00:00"},
		{"the 30th", "month", "2026-01-30", "UTC", "2027-01-30 00:00, 2027-02-28 00:00, 2027-03-30 00:00"},
		{"the 31st", "month", "2026-01-31T09:30", "UTC", "2027-01-31 09:30, 2027-02-28 09:30, 2027-03-31 09:30, 2027-04-30 09:30, 2027-05-31 09:30"},
		{"the 31st in a leap year", "month", "2026-01-31", "UTC", "2028-01-31 00:00, 2028-02-29 00:00, 2028-03-31 00:00"},
		{"a leap day", "year", "2024-02-29", "UTC", "2027-02-28 00:00, 2028-02-29 00:00, 2029-02-28 00:00"},
		{"a future anchor", "week", "2030-01-03T08:00", "UTC", "2026-12-31 08:00, 2027-01-07 08:00"},
		{"summer time starts", "month", "2026-02-15T14:02", newYork, "2026-02-15 19:02, 2026-03-15 18:02"},
		{"a skipped time", "day", "2026-01-01T02:30", newYork, "2026-03-07 07:30, 2026-03-08 07:00, 2026-03-09 06:30"},
		{"a repeated time", "day", "2026-01-01T01:30", newYork, "2026-10-31 05:30, 2026-11-01 05:30, 2026-11-02 06:30"},
		{"an instant on another local date", "month", "2026-02-01T03:00:00Z", newYork, "2026-03-01 03:00, 2026-04-01 02:00, 2026-05-01 02:00"},
		{"new zone data moves midnight earlier", "day", "2026-01-01", "America/Vancouver", "2027-01-15 08:00, 2027-01-16 08:00, 2027-01-17 07:00"},
	} {
		t.Run(c.name, func(t *testing.T) {
			acme := customer{window: parseWindow(c.period)}
			acme.applyUpdate(parseTime("2025-06-01 00:00"), newAnchorUpdate(c.anchor, c.zone))
			acme.assertBoundaries(t, c.boundaries)
		})
	}
}

func TestNewZoneDataAddsNoWindow(t *testing.T) {
	versions := []account.ZoneVersion{{Location: time.FixedZone("", 3600)}, {EffectiveAt: parseTime("2026-03-10 12:00"), Location: time.UTC}}
	record := account.Record{Schedule: []account.Change{{At: parseTime("2026-01-01 00:00"), Transition: account.AfterWindow, Zone: "Z"}}}
	a := requireSuccess(account.New(&record, account.Zones{"Z": versions}))
	start, end := a.GetWindow(parseWindow("day"), dbtime.FromStd(parseTime("2026-03-10 23:30")))
	if !start.ToStd().Equal(parseTime("2026-03-10 23:00")) || end.Sub(start) != 25*time.Hour {
		t.Errorf("got %s to %s, expected 25 hours from the old midnight", start.ToStd(), end.ToStd())
	}
}

func TestChangesOfSchedule(t *testing.T) {
	fifteenth, reset := newAnchorUpdate("2026-03-15", "UTC"), newAnchorUpdate("2026-04-20", "UTC")
	reset.ResetWindow = true
	type change struct {
		at     string
		update account.Update
	}
	first := change{"2026-03-10 12:00", fifteenth}
	for _, c := range []struct {
		name       string
		changes    []change
		boundaries string
	}{
		{"a first anchor that has passed", []change{{"2026-03-20 12:00", fifteenth}}, "2026-02-01 00:00, 2026-03-01 00:00, 2026-03-15 00:00, 2026-04-15 00:00"},
		{"a first anchor to come", []change{first}, "2026-02-01 00:00, 2026-03-01 00:00, 2026-03-15 00:00, 2026-04-15 00:00"},
		{
			"another anchor",
			[]change{first, {"2026-04-20 12:00", newAnchorUpdate("2026-04-25", "UTC")}},
			"2026-03-15 00:00, 2026-04-15 00:00, 2026-05-15 00:00, 2026-05-25 00:00, 2026-06-25 00:00",
		},
		{
			"another zone",
			[]change{first, {"2026-04-20 12:00", account.Update{Zone: new("Pacific/Kiritimati")}}},
			"2026-04-15 00:00, 2026-05-15 00:00, 2026-06-14 10:00",
		},
		{
			"a new account with a zone and no anchor",
			[]change{{"2026-03-20 12:00", account.Update{Zone: new("America/New_York")}}},
			"2026-03-01 00:00, 2026-04-01 00:00, 2026-05-01 04:00, 2026-06-01 04:00",
		},
		{"a reset", []change{first, {"2026-04-20 12:00", reset}}, "2026-04-15 00:00, 2026-04-20 12:00, 2026-05-20 00:00"},
		{"a removal", []change{first, {"2026-03-20 12:00", account.Update{Remove: true}}}, "2026-03-15 00:00, 2026-04-15 00:00, 2026-05-01 00:00"},
		{
			"a removal and a new anchor",
			[]change{first, {"2026-03-20 12:00", account.Update{Remove: true}}, {"2026-03-21 12:00", newAnchorUpdate("2026-03-21", "UTC")}},
			"2026-03-15 00:00, 2026-04-15 00:00, 2026-04-21 00:00",
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			acme := customer{window: parseWindow("month")}
			for _, change := range c.changes {
				acme.applyUpdate(parseTime(change.at), change.update)
			}
			acme.assertBoundaries(t, c.boundaries)
		})
	}
}

// listWindowStarts returns the start of each window from the one that contains from, up to and
// including the first start after until. It checks that the windows have no gap or overlap.
func listWindowStarts(t *testing.T, a *account.Account, w *policy.Window, from, until time.Time, random *rand.Rand) []dbtime.Time {
	t.Helper()
	boundary, _ := a.GetWindow(w, dbtime.FromStd(from))
	starts := []dbtime.Time{boundary}
	for boundary <= dbtime.FromStd(until) {
		start, end := a.GetWindow(w, boundary)
		if start != boundary || end <= start || end%1e6 != 0 || end.Sub(start) > account.GetMaxWindowLength(w.Period) {
			t.Fatalf("at %s: got %s to %s", boundary.ToStd(), start.ToStd(), end.ToStd())
		}
		for _, at := range []dbtime.Time{start + random.N(end-start), end - 1} {
			if otherStart, otherEnd := a.GetWindow(w, at); otherStart != start || otherEnd != end {
				t.Fatalf("at %s: got %s to %s, within %s to %s", at.ToStd(), otherStart.ToStd(), otherEnd.ToStd(), start.ToStd(), end.ToStd())
			}
		}
		boundary, starts = end, append(starts, end)
	}
	return starts
}

func drawUpdate(random *rand.Rand, now time.Time) (u account.Update) {
	if random.N(8) == 0 {
		return account.Update{Remove: true}
	}
	anchors := []string{"", now.Format(time.RFC3339), "2024-02-29T02:30:00", "2026-01-31T00:00:00", now.Add(random.N(900 * time.Hour)).Format(time.RFC3339)}
	if random.N(2) == 0 {
		u.Anchor = new(account.Anchor(anchors[random.N(len(anchors))]))
	}
	if random.N(2) == 0 {
		u.Zone = new(append(zoneNames, "")[random.N(len(zoneNames)+1)])
	}
	u.ResetWindow = random.N(4) == 0
	return u
}

func TestWindowsCoverTimeUnderAnyChanges(t *testing.T) {
	for seed := range uint64(200) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			acme := customer{window: parseWindow([]string{"day", "week", "month", "year"}[seed%4])}
			if seed%5 != 0 { // Only the windows of a limit in UTC are cached.
				acme.window.Zone = testZones[zoneNames[seed%5]][0].Location
			}
			length := time.Duration([]int{1, 7, 31, 366}[seed%4]) * 24 * time.Hour
			from := parseTime([]string{"2026-03-08 00:00", "2026-11-01 00:00", "2027-01-15 00:00"}[seed%3]).Add(-2 * length)
			now := from.Add(length)
			for range 10 {
				before := acme.compileAccount()
				_, end := before.GetWindow(acme.window, dbtime.FromStd(now))
				now = []time.Time{now, now.Add(random.N(time.Second)), now.Add(random.N(length)), end.ToStd()}[random.N(4)]
				oldStarts := listWindowStarts(t, before, acme.window, from, now, random)
				opened, oldEnd := oldStarts[:len(oldStarts)-1], oldStarts[len(oldStarts)-1]

				update, changeCount := drawUpdate(random, now), len(acme.record.Schedule)
				acme.applyUpdate(now, update)
				starts := listWindowStarts(t, acme.compileAccount(), acme.window, from, now.Add(2*length), random)
				if !slices.Equal(starts[:len(opened)], opened) {
					t.Fatalf("at %s, a window that had opened has moved: %+v", now, acme.record.Schedule)
				}
				if len(acme.record.Schedule) == changeCount {
					continue
				}
				switch next, transition := starts[len(opened)], acme.record.Schedule[changeCount].Transition; {
				case transition == account.AfterWindow && next != oldEnd:
					t.Fatalf("at %s, the end of the present window has moved: %+v", now, acme.record.Schedule)
				case transition == account.Reset && next.ToStd().Sub(now).Abs() > time.Second:
					t.Fatalf("at %s, the reset opened no window: %+v", now, acme.record.Schedule)
				}
			}
		})
	}
}

func newAnchoredAccount() (*account.Account, *policy.Window, dbtime.Time) {
	acme := customer{window: parseWindow("month")}
	acme.applyUpdate(parseTime("2026-03-20 12:00"), newAnchorUpdate("2026-03-15T14:02", "America/New_York"))
	return acme.compileAccount(), acme.window, dbtime.FromStd(parseTime("2026-03-25 12:00"))
}

func TestGetWindowDoesNotAllocate(t *testing.T) {
	anchored, w, at := newAnchoredAccount()
	for _, a := range []*account.Account{nil, anchored} {
		if count := testing.AllocsPerRun(10, func() { a.GetWindow(w, at) }); count != 0 {
			t.Errorf("got %v allocations", count)
		}
	}
}

func BenchmarkGetWindow(b *testing.B) {
	a, w, at := newAnchoredAccount()
	for name, zone := range map[string]*time.Location{"cached": time.UTC, "computed": testZones["America/New_York"][0].Location} {
		b.Run(name, func(b *testing.B) {
			w.Zone = zone
			for b.Loop() {
				a.GetWindow(w, at)
			}
		})
	}
}
