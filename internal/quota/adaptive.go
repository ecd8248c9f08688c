package quota

import (
	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
)

// An adaptive in-flight limit follows what the provider can take, by additive increase and
// multiplicative decrease. Its current maximum is in counter.State.Adaptive, which is nil
// while that is the policy's maximum, so a healthy limit costs no more than a fixed one.

// adaptiveDecreasePercent is the part of the maximum that remains after a decrease.
const adaptiveDecreasePercent = 70

// applyAdaptiveMax lowers t.max to the stored value, within the bounds of the current policy.
func (t *target) applyAdaptiveMax() {
	if state := t.PeekState().Adaptive; state != nil && t.max != policy.Unlimited {
		t.max = min(t.max, max(state.Max, t.limit.Adaptive.Min))
	}
}

// updateAdaptiveMax changes the maximum by the Settle or Refund that is about to close r.
func (t *target) updateAdaptiveMax(call *Call, r *Reservation, now dbtime.Time) {
	heldAmount, lastIndex := sumHolds(r.PricesAndHolds.Holds, t.Key)
	switch {
	case t.Spec.CountsMembers || t.max == policy.Unlimited:
	case lastIndex < 0: // It was reserved before the limit applied.
	case call.Overloaded || call.Latency > t.limit.Adaptive.TargetLatency:
		t.decreaseAdaptiveMax(r.ReservedAt, now)
	case call.Op != Refund && t.PeekState().Adaptive != nil:
		t.recordSuccess(heldAmount)
	}
}

// decreaseAdaptiveMax ignores a call that was granted before the last decrease. All the
// calls of one overload report it, and it must count once.
func (t *target) decreaseAdaptiveMax(reservedAt, now dbtime.Time) {
	if s := t.PeekState().Adaptive; s != nil && reservedAt <= s.DecreasedAt && s.DecreasedAt <= now.Add(counter.MaxClockSkew) {
		return
	}
	t.EditState().Adaptive = &counter.AdaptiveState{DecreasedAt: now}
	t.setAdaptiveMax(max(scaleAmount(t.max, adaptiveDecreasePercent, 100, t.max), t.limit.Adaptive.Min))
}

// recordSuccess counts a Settle within the target latency, and raises the maximum by one
// call after a whole maximum of them.
func (t *target) recordSuccess(heldAmount int64) {
	if t.IsTotalAtMost(t.max - t.max/2 - 1) {
		return // A limit that is less than half used shows nothing about the provider.
	}
	callAmount := heldAmount
	if t.Spec.Unit == policy.Requests {
		callAmount = 1
	}
	state := t.EditState()
	if state.Adaptive.SuccessAmount += callAmount; state.Adaptive.SuccessAmount < t.max {
		return
	}
	state.Adaptive.SuccessAmount = 0
	if t.setAdaptiveMax(t.max + callAmount); t.max == t.policyMax {
		state.Adaptive = nil
	}
}

// raiseIdleAdaptiveMax raises an unused limit whose maximum is below the cost of one call.
// Otherwise no call would be granted, and nothing would ever raise it.
func (t *target) raiseIdleAdaptiveMax() {
	if t.PeekState().Adaptive != nil && t.max < t.cost && t.cost <= t.policyMax && t.IsTotalAtMost(0) {
		t.setAdaptiveMax(t.cost)
	}
}

func (t *target) setAdaptiveMax(maximum int64) {
	t.max = min(maximum, t.policyMax)
	t.EditState().Adaptive.Max = t.max
	t.SetMax(t.max)
}
