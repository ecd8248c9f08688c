//go:build linux

package faults

import "fmt"

// workload sets the limits, and how often replicas see conflicts and duplicates.
type workload struct {
	userWindow       string
	userMax, teamMax int64
	// duplicatePercent is the share of successful calls that are sent again. switchPercent is the
	// share of calls that go to a random replica instead of the previous one.
	duplicatePercent, switchPercent int
	// racePercent is the share of Settles and Refunds that go to two replicas at once.
	racePercent int
	// hasCredit makes half of the teams accounts with credit, and corrects some charges.
	hasCredit bool
}

var (
	// contendedWorkload causes many denials, and uses both preconditions of a write: a row's revision
	// and a maximum total.
	contendedWorkload = workload{userWindow: "rolling 24h", userMax: 700, teamMax: 1600, duplicatePercent: 3, switchPercent: 5, racePercent: 3}
	// creditWorkload is contendedWorkload with accounts, credit and corrections.
	creditWorkload = workload{
		userWindow: "rolling 24h", userMax: 700, teamMax: 1600, duplicatePercent: 3, switchPercent: 5, racePercent: 3, hasCredit: true,
	}
	// duplicateWorkload duplicates a fifth of the calls, so that replicas read the history and take
	// locks.
	duplicateWorkload = workload{userWindow: "lifetime", userMax: 700, teamMax: 1600, duplicatePercent: 20, switchPercent: 50, racePercent: 100}
	// skippedReadWorkload has few conflicts, so that most batches skip their reads.
	skippedReadWorkload = workload{userWindow: "lifetime", userMax: 10_000, teamMax: 2200, switchPercent: 2}
)

// buildPolicy returns the workload's limits, and one whose counter every call writes.
func (w workload) buildPolicy() string {
	var accounts string
	if w.hasCredit {
		accounts = "account: team"
	}
	return fmt.Sprintf(`
%s
limits:
  user: {per: user, unit: tokens, window: %s, max: %d}
  team: {per: team, unit: tokens, window: lifetime, max: %d, plans: {prepaid: %d}}
  all: {unit: tokens, window: lifetime, max: unlimited}`, accounts, w.userWindow, w.userMax, w.teamMax, w.getPart())
}
