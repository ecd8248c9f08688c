// Package dbtime represents instants of the database's clock, by which every replica
// decides. A [Time] has the precision of a Postgres timestamp, so it is stored and read
// back exactly, and it is an integer, so it is cheap to compare and to use in a map key.
package dbtime

import "time"

// Time is microseconds since the Unix epoch. Zero means that there is no time.
type Time int64

// FromStd converts t, and truncates it to a microsecond.
func FromStd(t time.Time) Time { return Time(t.UnixMicro()) }

// ToStd converts t to a time in UTC.
func (t Time) ToStd() time.Time { return time.UnixMicro(int64(t)).UTC() }

// Add returns t+d.
func (t Time) Add(d time.Duration) Time { return t + Time(d.Microseconds()) }

// Sub returns t-u.
func (t Time) Sub(u Time) time.Duration { return time.Duration(t-u) * time.Microsecond }
