package quota

import (
	"cmp"
	"hash/fnv"
	"slices"
	"sort"
	"time"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
)

// Members do not declare their demand, so it is estimated from their refused calls. An
// estimate that is too low starves a member that obeys retry_after beside one that does
// not. One that is too high leaves capacity idle.

const (
	// maxDemands bounds the size of a row. See evictionRank.
	maxDemands = 64
	// A demand lasts between one and two of these past its member's retry time. Rounding
	// the end to this interval means that most refusals change nothing, and need no write.
	demandGracePeriod = 500 * time.Millisecond
	// freedGracePeriod lets a worker that ends one call keep the capacity for its next.
	freedGracePeriod = 100 * time.Millisecond
	// On a rolling limit, a member's demand ends after this long without a grant, or after
	// a quarter of the window if that is shorter.
	idleTimeout = 5 * time.Second
	// A member with no load starts with a demand of at most the maximum divided by this.
	initialDemandDivisor = 16
)

// hashLoadKey identifies a member or a group among the demands of a shared counter.
func hashLoadKey(key counter.Key) uint64 {
	h := fnv.New64a()
	h.Write([]byte(key.Subject))
	return h.Sum64()
}

func (t *target) hasDemands() bool { return t.memberLoad != nil && len(t.PeekState().Demands) > 0 }

// refreshDemands copies the caller's weights and loads to the demands of its member and its group.
func (t *target) refreshDemands(caller *counter.MemberDemand, now dbtime.Time) {
	demands := t.ReadState().Demands
	for i := range demands {
		d := &demands[i]
		if d.Group == caller.Group {
			d.GroupWeight, d.GroupLoad = caller.GroupWeight, caller.GroupLoad
		}
		if d.Member == caller.Member {
			d.Weight = caller.Weight
			updateDemand(d, t.memberLoad, now)
		}
	}
}

// findOrAddDemand returns the stored demand of the caller's member, and adds caller if there is
// none. It returns nil if the row is full of demands with a lower evictionRank.
func (t *target) findOrAddDemand(caller *counter.MemberDemand) *counter.MemberDemand {
	state := t.ReadState()
	for i := range state.Demands {
		if d := &state.Demands[i]; d.Member == caller.Member {
			return d
		}
	}
	if len(state.Demands) == maxDemands {
		evicted := findDemandToEvict(state.Demands, caller)
		if evicted < 0 {
			return nil
		}
		state.Demands = slices.Delete(state.Demands, evicted, evicted+1)
	}
	index := sort.Search(len(state.Demands), func(i int) bool { return state.Demands[i].Group > caller.Group })
	state.Demands = slices.Insert(state.Demands, index, *caller)
	return &state.Demands[index]
}

// evictionRank orders the demands of a full row by its fields, and the highest is evicted. The
// size of the group comes first, so that a group of many members cannot displace a smaller one.
type evictionRank struct {
	groupSize          int
	groupLoadPerWeight float64
	loadPerWeight      float64
}

func newEvictionRank(d *counter.MemberDemand, groupSize int) evictionRank {
	return evictionRank{groupSize, float64(d.GroupLoad) / float64(max(d.GroupWeight, 1)), float64(d.Load) / float64(d.Weight)}
}

func (r evictionRank) isAbove(other evictionRank) bool {
	return cmp.Or(r.groupSize-other.groupSize, cmp.Compare(r.groupLoadPerWeight, other.groupLoadPerWeight), cmp.Compare(r.loadPerWeight, other.loadPerWeight)) > 0
}

// findDemandToEvict returns the index of a demand with nothing unmet, or else of the one with the
// highest evictionRank. It returns -1 if none ranks above added.
func findDemandToEvict(demands []counter.MemberDemand, added *counter.MemberDemand) int {
	addedGroupSize := 1
	for i := range demands {
		if demands[i].Unmet == 0 {
			return i
		}
		if demands[i].Group == added.Group {
			addedGroupSize++
		}
	}
	evicted, highest, index := -1, newEvictionRank(added, addedGroupSize), 0
	for group := range splitByGroup(demands) {
		groupSize := len(group)
		if group[0].Group == added.Group {
			groupSize = addedGroupSize
		}
		for i := range group {
			if rank := newEvictionRank(&group[i], groupSize); rank.isAbove(highest) {
				evicted, highest = index+i, rank
			}
		}
		index += len(group)
	}
	return evicted
}

// recordUnmetDemand adds a refused call to the demand of the caller's member on t.
func (b *Batch) recordUnmetDemand(t *target, call *Call, r *Refusal) {
	d := t.findOrAddDemand(new(b.newDemand(t, call)))
	if d == nil {
		return
	}
	before, needed, retryDelay := *d, max(t.cost, 1), r.RetryAt.Sub(b.now)
	if call.Wait > 0 {
		// The whole queue is counted each time that its first call is tried.
		d.Unmet = max(d.Unmet, scaleAmount(needed, int64(call.QueuedCount)+1, 1, t.max))
	} else {
		d.Unmet = max(d.Unmet, needed, min(d.Unmet+needed, t.getMaxDemand(retryDelay)))
	}
	interval := dbtime.Time(demandGracePeriod.Microseconds())
	d.UnmetUntil = r.RetryAt - r.RetryAt%interval + 2*interval

	if window := t.Spec.Window; window.Kind == policy.Rolling {
		d.RenewUntil = d.UnmetUntil.Add(window.Length)
		if r.Reason == Exhausted {
			// Callers stop calling until the retry time. Assume that they would have kept their rate.
			activeTime := max(window.Length-retryDelay, window.Length/counter.RollingSlotCount)
			d.Unmet = max(d.Unmet, scaleAmount(d.Load, int64(retryDelay), int64(activeTime), t.max))
		}
	}
	if *d != before {
		t.EditState()
	}
}

// getMaxDemand bounds the sum of a member's refused calls, because a retry cannot be told
// from a new call. On an in-flight limit the member's load may double with each retry. On a
// rolling limit the bound is what the limit grants in retryDelay.
func (t *target) getMaxDemand(retryDelay time.Duration) int64 {
	if window := t.Spec.Window; window.Kind == policy.Rolling {
		return scaleAmount(t.max, int64(retryDelay), int64(window.Length), t.max)
	}
	return min(min(t.memberLoad.ReadTotal(), t.max)+t.max/initialDemandDivisor, t.max)
}

// updateDemand adjusts d by what its member has taken or released since d was last updated.
func updateDemand(d *counter.MemberDemand, load *counter.Counter, now dbtime.Time) {
	increase := load.ReadTotal() - d.Load
	d.Load += increase
	if window := load.Spec.Window; window.Kind == policy.Rolling {
		// What expires from a member's window becomes demand again. Otherwise a member that
		// takes all capacity as soon as it returns would starve one with a steady rate.
		d.Unmet = max(0, d.Unmet-increase)
		if increase > 0 {
			d.UnmetUntil = max(d.UnmetUntil, min(now.Add(min(idleTimeout, window.Length/4)), d.RenewUntil))
		}
		return
	}
	if increase < 0 && d.Freed == 0 {
		d.FreedUntil = now.Add(freedGracePeriod)
	}
	retaken := min(increase, d.Freed) // negative if the member has released capacity
	d.Freed -= retaken
	d.Unmet -= min(increase-retaken, d.Unmet)
}

// expireDemands removes the demands that have ended, and all of them once none is unmet.
func expireDemands(c *counter.Counter, now dbtime.Time) {
	state, isContended := c.ReadState(), false
	for i := range state.Demands {
		d := &state.Demands[i]
		if d.UnmetUntil <= now {
			d.Unmet, d.UnmetUntil = 0, 0
		}
		if d.FreedUntil <= now {
			d.Freed, d.FreedUntil = 0, 0
		}
		isContended = isContended || d.UnmetUntil != 0
	}
	state.Demands = slices.DeleteFunc(state.Demands, func(d counter.MemberDemand) bool {
		hasCallsInFlight := c.Spec.Window.Kind == policy.InFlight && d.Load+d.Freed > 0
		return !isContended || d.UnmetUntil == 0 && !hasCallsInFlight
	})
}
