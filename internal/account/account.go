// Package account holds the settings of a customer, and computes its billing windows. It does
// no I/O and reads no clock.
//
// A [Record] is an account as it is stored, and an [Update] changes one. An [Account] is a record
// compiled for the decision. schedule.go computes billing windows.
package account

import (
	"unique"

	"github.com/ration/ration/internal/policy"
)

// Account is what a decision needs of one customer. Its settings are immutable, and goroutines may share it.
// A nil *Account is valid, and has no settings.
type Account struct {
	plan     string
	seats    int64
	maximums []limitMaximum
	schedule schedule
	// recentWindows caches the last result of GetWindow for each period from a day to a year.
	recentWindows [policy.Year - policy.Day + 1]cachedInterval
}

type limitMaximum struct {
	limit   string
	maximum int64
}

// New compiles r. zones must have the rules of each name in [Record.ListZoneNames].
func New(r *Record, zones Zones) (*Account, error) {
	// Interning keeps one copy of each name, however many accounts are cached.
	a := &Account{plan: unique.Make(r.Plan).Value(), seats: r.Seats, maximums: make([]limitMaximum, 0, len(r.Maximums))}
	for limit, maximum := range r.Maximums {
		a.maximums = append(a.maximums, limitMaximum{unique.Make(limit).Value(), maximum})
	}
	var err error
	a.schedule, err = compileSchedule(r.Schedule, zones)
	return a, err
}

// GetPlan returns the plan of the calls that name none, or "".
func (a *Account) GetPlan() string {
	if a == nil {
		return ""
	}
	return a.plan
}

// GetSeats returns the number of seats, which is at least 1.
func (a *Account) GetSeats() int64 {
	if a == nil {
		return 1
	}
	return max(a.seats, 1)
}

// GetMaximum returns the account's own maximum for l, if it has one.
func (a *Account) GetMaximum(l *policy.Limit) (maximum int64, found bool) {
	if a == nil || !l.IsPerAccount {
		return 0, false
	}
	for _, m := range a.maximums {
		if m.limit == l.Name {
			return m.maximum, true
		}
	}
	return 0, false
}

// GetAllowance is [policy.Limit.GetAllowance] for a call of the account. The maximum is the
// account's own, or else that of plan, times the seats if l is per seat.
func (a *Account) GetAllowance(l *policy.Limit, plan string) (maximum, ceiling int64) {
	maximum, found := a.GetMaximum(l)
	if !found {
		if maximum, ceiling = l.GetAllowance(plan); !l.IsPerSeat {
			return maximum, ceiling
		}
		maximum = policy.MultiplyBySeats(maximum, a.GetSeats())
	}
	return maximum, l.GetCeiling(maximum)
}
