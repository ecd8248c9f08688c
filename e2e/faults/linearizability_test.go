//go:build linux

package faults

import (
	"math"
	"slices"

	"github.com/anishathalye/porcupine"
)

// totals is used + reserved for each user of a team. An expiry changes them only if it is a release.
type totals [usersPerTeam]int64

// modelInput is a call's effect on the model.
type modelInput struct {
	user    int
	amount  int64
	checked bool // it is a Reserve, whose output is whether it was granted
}

// newModel returns the sequential specification of one team's quota.
func (w workload) newModel() porcupine.Model {
	return porcupine.Model{
		Init: func() any { return totals{} },
		Step: func(state, input, output any) (bool, any) {
			users, call := state.(totals), input.(modelInput)
			if call.checked {
				var team int64
				for _, total := range users {
					team += total
				}
				fits := users[call.user]+call.amount <= w.userMax && team+call.amount <= w.teamMax
				if granted := output.(bool); !granted || !fits {
					return granted == fits, users
				}
			}
			users[call.user] += call.amount
			return true, users
		},
	}
}

// checkLinearizability uses Porcupine to find, for each team, an order of the calls that respects
// their intervals and in which model gives the same responses.
func checkLinearizability(v violationsByKind, model porcupine.Model, requests []*request, grantedLate map[*request]bool, unreplicated []span) {
	teams := map[int][]porcupine.Operation{}
	for _, r := range requests {
		add := func(s span, c modelInput, granted bool) {
			teams[r.team] = append(teams[r.team], porcupine.Operation{Input: c, Output: granted, Call: int64(s.from), Return: int64(s.to)})
		}
		open := modelInput{r.user, r.estimate, !r.isRecord}
		// A denial writes nothing, so it may depend on a commit that a failover lost.
		overlapsFailover := slices.ContainsFunc(unreplicated, func(s span) bool { return r.opened.from <= s.to && s.from <= r.opened.to })
		if r.granted || !overlapsFailover {
			add(r.opened, open, r.granted)
		}
		if grantedLate[r] {
			add(span{r.opened.from, math.MaxInt64}, open, true)
		}
		if r.isReleased {
			add(span{r.opened.from, math.MaxInt64}, modelInput{user: r.user, amount: -r.estimate}, true)
		}
		if !r.isRecord && r.state != "" {
			add(r.closed, modelInput{user: r.user, amount: r.charge - r.estimate}, true)
		}
		if r.correction != 0 {
			add(r.corrected, modelInput{user: r.user, amount: r.correction}, true)
		}
	}
	for team, calls := range teams {
		if result := porcupine.CheckOperationsTimeout(model, calls, waitTimeout); result != porcupine.Ok {
			v.add(notLinearizable, "team %d, %s: %v", team, result, calls)
		}
	}
}
