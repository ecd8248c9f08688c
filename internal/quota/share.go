package quota

import (
	"iter"
	"slices"
	"time"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
)

// A limit with `share` is divided among members by weighted max-min fairness, without
// computing any shares. A call must fit after withholding, for each other member, the
// lesser of that member's demand and what would bring its load per weight up to the
// caller's. The member with the lowest load is therefore never held back, and nothing is
// withheld for a member without demand. share_demand.go estimates the demands.
//
// If `by` has two labels, the same rule applies twice: among the members of the caller's
// group, and among the groups, where a group's demand is the sum of its members'. With one
// label, all members are in the group zero.

// demandHorizon is how soon a member must be due to retry for capacity to be withheld for it.
const demandHorizon = 65 * time.Second

// isShared is false for a shadow limit, which refuses nobody and so has nothing to divide.
func isShared(limit *policy.Limit) bool { return limit.Share != nil && !limit.Shadow }

// appendMemberTargets appends a target for each of the caller's loads on a shared limit. Loads
// are then held and charged like any other counter.
func (b *Batch) appendMemberTargets(targets []target, call *Call) []target {
	for i, t := range targets {
		if isShared(t.limit) {
			memberKey, groupKey := buildLoadKeys(t.Key, t.limit.Share, call.matchUser, call.matchLabels)
			targets[i].memberLoad = b.addCounter(t.Spec.Members, memberKey, call)
			targets = append(targets, target{Counter: targets[i].memberLoad, limit: t.limit})
			if groupKey != (counter.Key{}) {
				targets[i].groupLoad = b.addCounter(t.Spec.Members, groupKey, call)
				targets = append(targets, target{Counter: targets[i].groupLoad, limit: t.limit})
			}
		}
	}
	return targets
}

// buildLoadKeys returns the keys of the caller's loads on the shared counter. groupKey is zero
// if `by` has one label.
func buildLoadKeys(shared counter.Key, share *policy.Share, user string, labels map[string]string) (memberKey, groupKey counter.Key) {
	member := share.GetMember(user, labels)
	if share.GroupBy == "" {
		return counter.BuildMemberKey(shared, member), counter.Key{}
	}
	group := share.GetGroup(user, labels)
	return counter.BuildGroupMemberKey(shared, group, member), counter.BuildMemberKey(shared, group)
}

// trimMemberTargets removes what appendMemberTargets appended.
func trimMemberTargets(targets []target) []target {
	for len(targets) > 0 && targets[len(targets)-1].Spec.CountsMembers {
		targets = targets[:len(targets)-1]
	}
	return targets
}

func (t *target) getMember(call *Call) string {
	return t.limit.Share.GetMember(call.matchUser, call.matchLabels)
}

func (t *target) getGroup(call *Call) string {
	return t.limit.Share.GetGroup(call.matchUser, call.matchLabels)
}

// newDemand returns an empty demand with the caller's hashes, weights and loads on t.
func (b *Batch) newDemand(t *target, call *Call) counter.MemberDemand {
	share, plan := t.limit.Share, call.matchLabels[LabelPlan]
	d := counter.MemberDemand{Member: hashLoadKey(t.memberLoad.Key), Load: t.memberLoad.ReadTotal()}
	if t.groupLoad != nil {
		// The members of a group can be on different plans, unless the group is an account.
		groupPlan := ""
		if share.GroupBy == b.rules.Policy.Account {
			groupPlan, plan = plan, ""
		}
		d.Group, d.GroupLoad = hashLoadKey(t.groupLoad.Key), t.groupLoad.ReadTotal()
		d.GroupWeight = share.GetGroupWeight(t.getGroup(call), groupPlan)
	}
	d.Weight = share.GetWeight(t.getMember(call), plan)
	return d
}

// withholdFairShares sets the withheld capacity of each shared target.
func (b *Batch) withholdFairShares(targets []target, call *Call) {
	horizon := b.now.Add(demandHorizon)
	for i := range targets {
		t := &targets[i]
		if !t.hasDemands() {
			continue
		}
		caller := b.newDemand(t, call)
		t.refreshDemands(&caller, b.now) // Time may have changed the loads.
		for group := range splitByGroup(t.ReadState().Demands) {
			if group[0].Group == caller.Group {
				t.withholdForMembers(group, &caller, horizon)
			} else if t.groupLoad != nil { // Otherwise the group is from an earlier policy.
				t.withholdForGroup(group, &caller, horizon)
			}
		}
	}
}

// withholdForMembers withholds capacity for each other member of the caller's group.
func (t *target) withholdForMembers(group []counter.MemberDemand, caller *counter.MemberDemand, horizon dbtime.Time) {
	for i := range group {
		if d := &group[i]; d.Member != caller.Member && d.UnmetUntil <= horizon {
			deficit := scaleAmount(caller.Load, d.Weight, caller.Weight, counter.MaxTotal) - d.Load
			t.withheld += max(0, min(d.Unmet+d.Freed, deficit, t.max-t.withheld))
		}
	}
}

// withholdForGroup withholds capacity for a group that is not the caller's.
func (t *target) withholdForGroup(group []counter.MemberDemand, caller *counter.MemberDemand, horizon dbtime.Time) {
	deficit := scaleAmount(caller.GroupLoad, group[0].GroupWeight, caller.GroupWeight, counter.MaxTotal) - group[0].GroupLoad
	for i := range group {
		if d := &group[i]; d.UnmetUntil <= horizon {
			amount := max(0, min(d.Unmet+d.Freed, deficit, t.max-t.withheld))
			t.withheld, deficit = t.withheld+amount, deficit-amount
		}
	}
}

// splitByGroup yields the demands of each group, as a subslice of demands.
func splitByGroup(demands []counter.MemberDemand) iter.Seq[[]counter.MemberDemand] {
	return func(yield func([]counter.MemberDemand) bool) {
		for start, end := 0, 0; start < len(demands); start = end {
			for end < len(demands) && demands[end].Group == demands[start].Group {
				end++
			}
			if !yield(demands[start:end]) {
				return
			}
		}
	}
}

// updateMemberDemands updates the demands after the call has changed the caller's loads.
func (b *Batch) updateMemberDemands(targets []target, call *Call) {
	for i := range targets {
		if t := &targets[i]; t.hasDemands() {
			t.refreshDemands(new(b.newDemand(t, call)), b.now)
		}
	}
}

// recordMemberDemands records a denied call on the shared limits that refused it. It does
// nothing if another limit refused it too, since withheld capacity would go unused.
func (b *Batch) recordMemberDemands(call *Call, targets []target, refusals []Refusal) {
	if slices.ContainsFunc(refusals, func(r Refusal) bool { return !r.Limit.Shadow && (!isShared(r.Limit) || r.RetryAt == 0) }) {
		return
	}
	for i := range refusals {
		if t := findTarget(targets, refusals[i].Limit); t.memberLoad != nil && t.max != policy.Unlimited {
			b.recordUnmetDemand(t, call, &refusals[i])
		}
	}
}

// scaleAmount returns amount*numerator/denominator, or ceiling if that is less.
func scaleAmount(amount, numerator, denominator, ceiling int64) int64 {
	if quotient, _, ok := counter.MulAddDiv(amount, numerator, 0, denominator); ok {
		return min(quotient, ceiling)
	}
	return ceiling
}
