package account

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
)

// Settings are what an operator sets on an account. The zero value of each field means unset.
type Settings struct {
	Plan     string
	Seats    int64
	Anchor   Anchor
	Zone     string           // a canonical IANA name; always set if Anchor is
	Maximums map[string]int64 // by limit name
}

// Record is an account as it is stored. A removed account keeps its record, without settings, so
// that its past windows stay as they were, and setting it again opens no second window.
type Record struct {
	ID string
	Settings
	Exists    bool // false if it was removed, or never set
	Schedule  []Change
	UpdatedAt time.Time
}

// ListZoneNames returns the zones of r.Schedule, possibly with repeats.
func (r *Record) ListZoneNames() (names []string) {
	for _, change := range r.Schedule {
		if change.Zone != "" {
			names = append(names, change.Zone)
		}
	}
	return names
}

// Update is a validated change to one account. A nil field leaves its setting as it is, and a
// pointer to the zero value clears it.
type Update struct {
	ID       string
	Plan     *string
	Seats    *int64
	Anchor   *Anchor
	Zone     *string
	Maximums map[string]*int64 // by limit name; a nil value clears that maximum
	// ResetWindow ends the billing windows in progress, and opens empty ones.
	ResetWindow bool
	// Remove removes the account. Every other field but ID must be unset.
	Remove bool
}

// The bounds of an account. docs/accounts.md lists them too.
const (
	maxIDBytes = 256 // the longest user or label value of a call
	maxSeats   = 1_000_000_000
)

// CheckID returns an error if id cannot be that of a new account. Its text follows the field's name.
func CheckID(id string) error {
	switch {
	case id == "":
		return errors.New("is empty: give the value that calls have in the account's label")
	case len(id) > maxIDBytes:
		return fmt.Errorf("has %d bytes: shorten it to at most %d", len(id), maxIDBytes)
	case !utf8.ValidString(id) || strings.ContainsFunc(id, unicode.IsControl):
		return fmt.Errorf("%q has a control character or invalid UTF-8: remove it", id)
	case strings.TrimSpace(id) != id:
		return fmt.Errorf("%q starts or ends with white space: remove it", id)
	case strings.Trim(id, "*") == "":
		return fmt.Errorf("%q is not a wildcard: to change every account, change the policy", id)
	}
	return nil
}

// CheckSeats returns an error if seats is out of range. Its text follows the field's name.
func CheckSeats(seats int64) error {
	if seats < 1 || seats > maxSeats {
		return fmt.Errorf("is %d: give 1 to %d, or to allow nothing set the account's max to 0", seats, maxSeats)
	}
	return nil
}

// Environment is what an update depends on besides the account.
type Environment struct {
	Now time.Time
	// DefaultZone becomes the zone of an account that has an anchor and no zone.
	DefaultZone string
	// Windows are those of the policy's billing limits. Only a reset needs them, and Zones.
	Windows []*policy.Window
	Zones   Zones
}

// ApplyUpdate returns r after u, and whether that differs from r. It does not modify r.
func (r *Record) ApplyUpdate(u *Update, env *Environment) (next Record, changed bool, err error) {
	next = Record{ID: r.ID, Exists: !u.Remove, Schedule: r.Schedule, UpdatedAt: env.Now}
	if next.Exists {
		next.Settings = r.mergeSettings(u, env.DefaultZone)
	}
	if u.ResetWindow || next.Anchor != r.Anchor || next.Zone != r.Zone {
		change := Change{At: env.Now.Truncate(time.Second).UTC(), Transition: AfterWindow, Anchor: next.Anchor, Zone: next.Zone}
		if n := len(r.Schedule); n > 0 && change.At.Before(r.Schedule[n-1].At) {
			change.At = r.Schedule[n-1].At
		}
		switch {
		case u.ResetWindow:
			change.Transition = Reset
			change.At, err = r.findResetTime(change.At, env)
		case next.Anchor != "" && !slices.ContainsFunc(r.Schedule, func(c Change) bool { return c.Anchor != "" }):
			change.Transition = FirstAnchor
		case !r.Exists && len(r.Schedule) == 0:
			// A new account must not get a window of the few hours between two zones' midnights.
			change.Transition = zoneUpdate
		}
		next.Schedule = append(slices.Clip(r.Schedule), change)
		return next, true, err
	}
	if next.Exists == r.Exists && next.Plan == r.Plan && max(next.Seats, 1) == max(r.Seats, 1) && maps.Equal(next.Maximums, r.Maximums) {
		return *r, false, nil
	}
	return next, true, nil
}

func (s Settings) mergeSettings(u *Update, defaultZone string) Settings {
	assignIfSet(&s.Plan, u.Plan)
	assignIfSet(&s.Seats, u.Seats)
	assignIfSet(&s.Anchor, u.Anchor)
	assignIfSet(&s.Zone, u.Zone)
	if s.Anchor != "" && s.Zone == "" {
		s.Zone = defaultZone
	}
	if len(u.Maximums) > 0 {
		merged := make(map[string]int64, len(s.Maximums)+len(u.Maximums))
		maps.Copy(merged, s.Maximums)
		for limit, maximum := range u.Maximums {
			if delete(merged, limit); maximum != nil {
				merged[limit] = *maximum
			}
		}
		s.Maximums = merged
	}
	return s
}

func assignIfSet[T any](target, value *T) {
	if value != nil {
		*target = *value
	}
}

// findResetTime returns at, or the next second if a window has opened in this one. A window that
// started at that instant would have the same counter, which may not be empty.
func (r *Record) findResetTime(at time.Time, env *Environment) (time.Time, error) {
	a, err := New(r, env.Zones)
	if err != nil || at.After(env.Now) {
		return at, err
	}
	for _, w := range env.Windows {
		if start, _ := a.GetWindow(w, dbtime.FromStd(at)); start == dbtime.FromStd(at) {
			return at.Add(time.Second), nil
		}
	}
	return at, nil
}
