package server_test

import (
	"fmt"
	"slices"
	"sort"
	"strings"
	"time"
)

// The model is a naive reference implementation. It keeps a list of every amount that was held or
// charged, and sums the list for each call. It shares no code with the service.

type modelLimit struct {
	name, per, unit, window string
	length                  time.Duration // of first-use, rolling and refill
	zone                    *time.Location
	feature                 string // if set, it applies to that feature only
	max, proMax             int64
	shadow                  bool
	tokenWeight             int64 // of a tokens limit
}

func (l *modelLimit) hasWindow(kind string) bool { return strings.HasPrefix(l.window, kind) }

func (l *modelLimit) getMax(c *modelCall) int64 {
	if c.plan == "pro" {
		return l.proMax
	}
	return l.max
}

func (l *modelLimit) getSubject(c *modelCall) string {
	return map[string]string{"user": c.user, "feature": c.feature, "": ""}[l.per]
}

// computeCost returns the amount of l that a call uses. price is in nanodollars per token.
func (l *modelLimit) computeCost(c *modelCall, tokens, price int64) int64 {
	switch {
	case l.unit == "tokens":
		return tokens * l.tokenWeight
	case l.unit == "usd":
		return tokens * price
	case c.feature == "export":
		return 3
	}
	return 1
}

// getPeriodEnd returns the end of the calendar period that contains t, or zero for other windows.
func (l *modelLimit) getPeriodEnd(t time.Time) time.Time {
	local := t.In(l.zone)
	y, m, d := local.Date()
	return map[string]time.Time{
		"minute": t.Truncate(time.Minute).Add(time.Minute),
		"hour":   t.Truncate(time.Hour).Add(time.Hour),
		"day":    time.Date(y, m, d+1, 0, 0, 0, 0, l.zone),
		"week":   time.Date(y, m, d+7-(int(local.Weekday())+6)%7, 0, 0, 0, 0, l.zone),
		"month":  time.Date(y, m+1, 1, 0, 0, 0, 0, l.zone),
	}[l.window]
}

type modelCall struct{ user, plan, feature string }

// modelEntry is an amount on a counter, which counts until endsAt.
type modelEntry struct {
	limit          *modelLimit
	subject        string
	endsAt         time.Time // zero if it never ends
	held           int64
	used, reserved int64
}

// modelBucket is a refill counter. To be exact, level is the amount times the window's length in
// microseconds.
type modelBucket struct {
	level int64
	at    time.Time
}

// modelPrice is in nanodollars per token. The model "big" costs bigFactor times as much.
type modelPrice struct {
	appliedAt time.Time
	amount    int64
}

const bigFactor = 3

// findPrice returns the price that was in force at t, or the present one if there was none.
func (m *model) findPrice(t time.Time) int64 {
	for _, price := range slices.Backward(m.prices) {
		if !price.appliedAt.After(t) {
			return price.amount
		}
	}
	return m.prices[len(m.prices)-1].amount
}

type model struct {
	now              time.Time
	limits           []*modelLimit // in force
	prices           []modelPrice  // one for each policy version, oldest first
	releasesOnExpiry bool

	entries      []*modelEntry
	buckets      map[string]modelBucket
	reservations map[string]*modelReservation // by user and request id
}

func (m *model) matchLimits(c *modelCall) (limits []*modelLimit) {
	for _, l := range m.limits {
		if l.feature == "" || l.feature == c.feature {
			limits = append(limits, l)
		}
	}
	return limits
}

func (m *model) sumTotals(l *modelLimit, subject string, at time.Time) (used, reserved int64) {
	for _, e := range m.entries {
		if e.limit.name == l.name && e.subject == subject && (e.endsAt.IsZero() || e.endsAt.After(at)) {
			used, reserved = used+e.used, reserved+e.reserved
		}
	}
	if l.hasWindow("refill") {
		used = (m.getBucketLevel(l, subject, at) + l.length.Microseconds() - 1) / l.length.Microseconds()
	}
	return used, reserved
}

func (m *model) getBucketLevel(l *modelLimit, subject string, at time.Time) int64 {
	b := m.buckets[l.name+subject]
	return max(0, b.level-min(at.Sub(b.at), 1000*l.length).Microseconds()*l.max)
}

func (m *model) setUsed(e *modelEntry, used int64) {
	switch l := e.limit; {
	case l.hasWindow("in-flight"):
		return
	case l.hasWindow("refill"):
		m.buckets[l.name+e.subject] = modelBucket{max(0, m.getBucketLevel(l, e.subject, m.now)+(used-e.used)*l.length.Microseconds()), m.now}
	}
	e.used = used
}

func (m *model) newEntry(l *modelLimit, subject string, occurred time.Time) *modelEntry {
	e := &modelEntry{limit: l, subject: subject, endsAt: l.getPeriodEnd(occurred)}
	switch {
	case l.hasWindow("rolling"):
		slotMicros := l.length.Microseconds() / 50
		e.endsAt = time.UnixMicro((m.now.UnixMicro()/slotMicros + 1) * slotMicros).Add(l.length)
	case l.hasWindow("first-use"):
		e.endsAt = m.now.Add(l.length)
		for _, other := range m.entries {
			if other.limit.name == l.name && other.subject == subject && other.endsAt.After(m.now) {
				e.endsAt = other.endsAt
			}
		}
	}
	if !l.hasWindow("request") {
		m.entries = append(m.entries, e)
	}
	return e
}

const infiniteWait = 400 * 24 * time.Hour

// checkLimit returns the reason for which l denies cost and the time until a retry, or "" if cost
// fits.
func (m *model) checkLimit(l *modelLimit, c *modelCall, cost int64) (reason string, wait time.Duration) {
	need, maximum := max(cost, 1), l.getMax(c)
	fitsAfter := func(micros int) bool {
		used, reserved := m.sumTotals(l, l.getSubject(c), m.now.Add(time.Duration(micros)*time.Microsecond))
		return used+reserved+need <= maximum
	}
	if l.shadow || fitsAfter(0) {
		return "", 0
	}
	used, _ := m.sumTotals(l, l.getSubject(c), m.now)
	wait = time.Duration(sort.Search(int(infiniteWait.Microseconds()), fitsAfter)) * time.Microsecond
	switch {
	case need > maximum:
		return "NEVER_FITS", infiniteWait
	case l.hasWindow("in-flight"):
		return "BUSY", time.Second
	case l.hasWindow("refill") && wait < infiniteWait:
		return "RATE_LIMITED", wait
	case l.hasWindow("refill"), l.unit != "requests" && used+need <= maximum:
		return "HELD", time.Second
	}
	return "EXHAUSTED", wait
}

// findDenial describes the denial with the longest wait, or returns "" if all costs fit.
func (m *model) findDenial(c *modelCall, costs map[*modelLimit]int64) (denial string) {
	var longest time.Duration
	for _, l := range m.matchLimits(c) {
		if cost, hasCost := costs[l]; hasCost {
			if reason, wait := m.checkLimit(l, c, cost); wait > longest {
				denial, longest = fmt.Sprintf("REASON_%s by %s for %v", reason, l.name, wait%infiniteWait), wait
			}
		}
	}
	return denial
}

func (m *model) formatStatus(c *modelCall) (text string) {
	for _, l := range m.matchLimits(c) {
		used, reserved := m.sumTotals(l, l.getSubject(c), m.now)
		text += fmt.Sprintf(" %s=%d+%d/%d", l.name, used, reserved, l.getMax(c))
	}
	return text
}
