package policy

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// $ZONEINFO has a file Europe/Paris with the rules of Asia/Tokyo. Package time reads the
// variable once, so the assertion runs in a subprocess.
func TestSystemZoneFilesAreIgnored(t *testing.T) {
	const subprocessVariable = "RATION_TEST_WRONG_ZONES"
	if os.Getenv(subprocessVariable) != "" {
		start, _ := newCalendarWindow(t, "day", "Europe/Paris", 0).GetBounds(parseInstant(t, "2026-01-15 12:00Z"))
		if expected := parseInstant(t, "2026-01-15 00:00+01:00"); !start.Equal(expected) {
			t.Fatalf("the day starts at %v, expected %v", start, expected)
		}
		return
	}
	archive, err := openBuiltInZones(BuiltInZoneVersion)
	requireNoError(t, err)
	tokyo, err := fs.ReadFile(archive, "Asia/Tokyo")
	requireNoError(t, err)
	directory := t.TempDir()
	requireNoError(t, os.Mkdir(filepath.Join(directory, "Europe"), 0o700))
	requireNoError(t, os.WriteFile(filepath.Join(directory, "Europe", "Paris"), tokyo, 0o600))

	command := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	command.Env = append(os.Environ(), subprocessVariable+"=1", "ZONEINFO="+directory)
	if output, err := command.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// newFixedHistory returns updates of Asia/Tokyo to fixed offsets, all at effectiveAt and all
// after limit 1 was created.
func newFixedHistory(effectiveAt time.Time, offsets ...time.Duration) (history ZoneHistory) {
	for _, offset := range offsets {
		zones := map[string]*time.Location{"Asia/Tokyo": time.FixedZone("Asia/Tokyo", int(offset.Seconds()))}
		history = append(history, ZoneUpdate{EffectiveAt: effectiveAt, LastLimitID: 1, Zones: zones})
	}
	return history
}

func TestZoneUpdateKeepsThePeriodInProgressAndAddsNoPeriod(t *testing.T) {
	for _, period := range periodNames {
		for _, shifts := range [][]time.Duration{{0}, {time.Hour}, {-time.Hour}, {30 * time.Minute}, {-15 * time.Minute}, {time.Hour, -time.Hour}} {
			for _, at := range []string{"2027-01-15 12:00Z", "2027-01-31 23:59Z", "2027-02-01 00:00Z"} {
				effectiveAt, base := parseInstant(t, at), newCalendarWindow(t, period, "Asia/Tokyo", 1)
				history := newFixedHistory(effectiveAt, append([]time.Duration{0}, shifts...)...)
				before, after := history[:1].resolveWindow(1, base), history.resolveWindow(1, base)
				newLimit := history.resolveWindow(2, base)

				cursor, _ := before.GetBounds(effectiveAt)
				cursor, _ = before.GetBounds(cursor.Add(-time.Second))
				for index := range 5 { // the previous period, the one in progress, the transition, and two more
					start, end := after.GetBounds(cursor)
					lastStart, lastEnd := after.GetBounds(end.Add(-time.Microsecond))
					oldStart, oldEnd := before.GetBounds(start.Add(end.Sub(start) / 2))
					newStart, newEnd := newLimit.GetBounds(end.Add(-time.Microsecond))
					switch name := fmt.Sprint(period, shifts, " at ", at, ", period ", index); {
					case !start.Equal(cursor) || !lastStart.Equal(start) || !lastEnd.Equal(end):
						t.Errorf("%s: %v to %v is not contiguous from %v", name, start, end, cursor)
					case index <= 1 && (!start.Equal(oldStart) || !end.Equal(oldEnd)):
						t.Errorf("%s: %v to %v, expected %v to %v", name, start, end, oldStart, oldEnd)
					case index >= 2 && !end.Equal(newEnd), index >= 3 && !start.Equal(newStart):
						t.Errorf("%s: %v to %v, but the new data has %v to %v", name, start, end, newStart, newEnd)
					case end.Sub(start) < oldEnd.Sub(oldStart)/2:
						t.Errorf("%s: lasts only %v", name, end.Sub(start))
					}
					cursor = end
				}
			}
		}
	}
}

// Stored counter keys depend on these bytes.
func TestBuiltInZoneArchivesAreUnchanged(t *testing.T) {
	for version, expected := range map[string]string{
		"2025c": "e37233eeff37643bf04128c4f723f0bd3c7c84de2a4572efff52ff9e6868f1c3",
		"2026c": "b2d18a7c8fa8142097a48c99609fb3c92db5ee98bc740294e57eab8ae9f94779",
	} {
		data, err := zoneArchives.ReadFile("zoneinfo/" + version + ".zip")
		requireNoError(t, err)
		if hash := fmt.Sprintf("%x", sha256.Sum256(data)); hash != expected {
			t.Errorf("%s has SHA-256 %s, expected %s", version, hash, expected)
		}
	}
}

// newFixedTZif returns a version 1 TZif file with one time type and no transitions.
func newFixedTZif(offsetSeconds uint32) []byte {
	data := append([]byte("TZif"), make([]byte, 16)...)
	for _, value := range []uint32{0, 0, 0, 0, 1, 2, offsetSeconds} {
		data = binary.BigEndian.AppendUint32(data, value)
	}
	return append(data, 0, 0, 'X', 0)
}

func TestCheckZoneDataNamesTheCause(t *testing.T) {
	type files = map[string][]byte
	valid := newFixedTZif(3600)
	requireNoError(t, CheckZoneData("2027a", files{"Asia/Tokyo": valid}))
	for expected, err := range map[string]error{
		"version `latest`":  CheckZoneData("latest", files{"Asia/Tokyo": valid}),
		"has no zones":      CheckZoneData("2027a", nil),
		"zone `asia/tokyo`": CheckZoneData("2027a", files{"asia/tokyo": valid}),
		"not a TZif file":   CheckZoneData("2027a", files{"Asia/Tokyo": valid[:30]}),
		"is 48h0m0s":        CheckZoneData("2027a", files{"Asia/Tokyo": newFixedTZif(48 * 3600)}),
	} {
		if err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("got %v, expected an error with %q", err, expected)
		}
	}
}
