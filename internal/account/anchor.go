package account

import (
	"fmt"
	"regexp"
	"strings"
	"time"
)

// Anchor is a billing anchor in canonical form. It is a wall-clock time in the account's zone,
// such as "2026-03-15T14:02:00", or an instant, such as "2026-03-15T18:02:00Z". "" is none.
type Anchor string

const (
	wallClockLayout = "2006-01-02T15:04:05"
	minAnchorYear   = 1970
	maxAnchorYear   = 2200
)

// anchorSyntax captures the year, month, day, hour, minute, second, "Z" or "UTC", and the hours
// and minutes of an offset.
var anchorSyntax = regexp.MustCompile(
	`^(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[T ] *(\d\d?):(\d\d)(?::(\d\d)(?:\.\d+)?)? *(?:(Z|UTC)|([-+]\d\d)(?::?(\d\d))?)?)?$`)

// ParseAnchor reads a date with the year first, an optional time and an optional offset. It
// drops a fraction of a second.
func ParseAnchor(text string) (Anchor, error) {
	parts := anchorSyntax.FindStringSubmatch(strings.ToUpper(strings.TrimSpace(text)))
	if parts == nil {
		return "", fmt.Errorf("%.64q is not a date with the year first: write it like 2026-03-15, 2026-03-15T14:02 or 2026-03-15T18:02:00Z", text)
	}
	offset := "Z"
	if parts[8] != "" {
		offset = fmt.Sprintf("%s:%02s", parts[8], parts[9])
	}
	t, err := time.Parse(time.RFC3339, fmt.Sprintf("%s-%02s-%02sT%02s:%02s:%02s%s", parts[1], parts[2], parts[3], parts[4], parts[5], parts[6], offset))
	switch {
	case err != nil:
		return "", fmt.Errorf("%.64q is not a valid date and time: the order is year, month, day, and hours are 0 to 23", text)
	case t.Year() < minAnchorYear || t.Year() > maxAnchorYear:
		return "", fmt.Errorf("%.64q is out of range: write a year from %d to %d", text, minAnchorYear, maxAnchorYear)
	case parts[7] == "" && parts[8] == "":
		return Anchor(t.Format(wallClockLayout)), nil
	}
	return Anchor(t.UTC().Format(time.RFC3339)), nil
}

// getWallClock returns what the clocks of zone show at the anchor, as a time in time.UTC.
func (a Anchor) getWallClock(zone *time.Location) (time.Time, error) {
	text, isInstant := strings.CutSuffix(string(a), "Z")
	t, err := time.Parse(wallClockLayout, text)
	if isInstant {
		_, offsetSeconds := t.In(zone).Zone()
		t = t.Add(time.Duration(offsetSeconds) * time.Second)
	}
	return t, err
}
