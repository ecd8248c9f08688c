package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/policy"
)

// timeFormat is one accepted syntax of a time flag.
type timeFormat struct {
	layout    string
	hasOffset bool          // the text has a UTC offset, so --timezone does not apply
	isDate    bool          // the text names a whole day or month
	period    policy.Period // if isDate
}

var timeFormats = []timeFormat{
	{layout: time.RFC3339, hasOffset: true},
	{layout: "2006-01-02T15:04:05Z07", hasOffset: true}, // as psql prints it
	{layout: "2006-01-02T15:04:05"},
	{layout: "2006-01-02T15:04"},
	{layout: time.DateOnly, isDate: true, period: policy.Day},
	{layout: "2006-01", isDate: true, period: policy.Month},
}

// timeArgument is the value of a flag that takes a time.
type timeArgument struct {
	// at is nil if the flag was not given. It is read in UTC until resolveInZone is called.
	at *timestamppb.Timestamp

	timeFormat
	parsed        time.Time // in UTC unless the text has an offset
	useLastSecond bool      // a date means its last second instead of its first
}

func (a *timeArgument) parseText(text []byte) error {
	normalized := strings.ToUpper(strings.Join(strings.Fields(string(text)), "T"))
	for _, format := range timeFormats {
		if parsed, err := time.Parse(format.layout, normalized); err == nil {
			a.timeFormat, a.parsed = format, parsed
			a.at = timestamppb.New(a.computeInstant(time.UTC))
			return nil
		}
	}
	return fmt.Errorf("%q is not a time: write 2030-01, 2030-01-31 or 2030-01-31T14:05", text)
}

// dependsOnZone reports whether the flag was given, and without an offset.
func (a *timeArgument) dependsOnZone() bool { return a.at != nil && !a.hasOffset }

// resolveInZone sets a.at to the argument's instant in zone. A nil zone leaves it in UTC.
func (a *timeArgument) resolveInZone(zone *time.Location) {
	if zone != nil && a.dependsOnZone() {
		a.at = timestamppb.New(a.computeInstant(zone))
	}
}

func (a *timeArgument) computeInstant(zone *time.Location) time.Time {
	t := a.parsed
	switch {
	case a.hasOffset:
		return t
	case !a.isDate:
		return time.Date(t.Year(), t.Month(), t.Day(), t.Hour(), t.Minute(), t.Second(), t.Nanosecond(), zone)
	}
	// GetBounds gives the same bounds as a limit's window, even where an offset change skips midnight.
	noon := time.Date(t.Year(), t.Month(), t.Day(), 12, 0, 0, 0, zone)
	start, end := policy.Window{Kind: policy.Calendar, Period: a.period, Zone: zone}.GetBounds(noon)
	if a.useLastSecond {
		return end.Add(-time.Second)
	}
	return start
}

// inclusiveTime is the --at of a report. A day or month means its last second, so that the
// report includes the whole period.
type inclusiveTime struct{ timeArgument }

func (t *inclusiveTime) UnmarshalText(text []byte) error {
	t.useLastSecond = true
	return t.parseText(text)
}

// boundaryTime is one end of a half-open range. A day or month means its start, so that
// consecutive ranges have no gap or overlap.
type boundaryTime struct{ timeArgument }

func (b *boundaryTime) UnmarshalText(text []byte) error { return b.parseText(text) }

// getTime returns the zero time if the flag was not given.
func (b *boundaryTime) getTime() time.Time {
	if b.at == nil {
		return time.Time{}
	}
	return b.at.AsTime()
}

// zoneArgument is the value of --timezone. Its location is nil if the flag was not given.
type zoneArgument struct{ location *time.Location }

// UnmarshalText loads the zone as a calendar limit's is loaded, so that both have the same rules.
func (z *zoneArgument) UnmarshalText(name []byte) error {
	shape, err := policy.ParseShape("", nil, policy.Requests.String(), "day", string(name), 0)
	z.location = shape.Window.Zone
	return err
}

// timezoneFlag is --timezone, for every command that reads a time.
type timezoneFlag struct {
	Timezone zoneArgument `placeholder:"ZONE" help:"The time zone of times that have no offset, such as Asia/Shanghai. The default is UTC."`
}

// resolveTimes resolves arguments in --timezone. Without that flag they stay in UTC, and it
// warns about each time zone of the policy in which they would be different instants.
func (f *timezoneFlag) resolveTimes(ctx context.Context, out *console, server *serverFlags, arguments ...*timeArgument) {
	if f.Timezone.location != nil {
		for _, a := range arguments {
			a.resolveInZone(f.Timezone.location)
		}
		return
	}
	if !slices.ContainsFunc(arguments, (*timeArgument).dependsOnZone) {
		return
	}
	for _, zone := range fetchPolicyZones(ctx, server) {
		differs := func(a *timeArgument) bool { return a.dependsOnZone() && !a.computeInstant(zone).Equal(a.at.AsTime()) }
		if slices.ContainsFunc(arguments, differs) {
			out.getStderr().printLinef(
				"Times are read in UTC, but the policy has windows in %[1]s. To read them in that zone, add --timezone %[1]s.", zone)
		}
	}
}

// fetchPolicyZones returns the distinct time zones of the current policy's calendar limits.
// They are used only for warnings, so after an error it returns none and the command continues.
func fetchPolicyZones(ctx context.Context, server *serverFlags) (zones []*time.Location) {
	response, err := server.newAdminClient().GetPolicy(ctx, &rationv1.GetPolicyRequest{})
	if err != nil {
		return nil
	}
	p, err := policy.ParseStored("", []byte(response.GetYaml()))
	if err != nil {
		return nil
	}
	for _, l := range p.Limits {
		zone := l.Window.Zone
		if zone != nil && !slices.ContainsFunc(zones, func(other *time.Location) bool { return other.String() == zone.String() }) {
			zones = append(zones, zone)
		}
	}
	return zones
}

// rangeFlags select the calls of a time range.
type rangeFlags struct {
	Since boundaryTime `placeholder:"TIME" help:"Only calls from this time on, such as 2030-01 or 2030-01-31T14:05."`
	Until boundaryTime `placeholder:"TIME" help:"Only calls before this time; a day or month stands for its start."`
	timezoneFlag
}

// resolveRange returns the range, after [timezoneFlag.resolveTimes] on both of its ends.
func (f *rangeFlags) resolveRange(ctx context.Context, out *console, server *serverFlags) *rationv1.TimeRange {
	f.resolveTimes(ctx, out, server, &f.Since.timeArgument, &f.Until.timeArgument)
	return &rationv1.TimeRange{Since: f.Since.at, Until: f.Until.at}
}
