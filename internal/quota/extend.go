package quota

import (
	"cmp"
	"slices"

	"github.com/ration/ration/internal/policy"
)

// maxHolds bounds a reservation that is extended in one window after another.
const maxHolds = 4096

var errTooManyHolds = &Error{
	Precondition, "TOO_MANY_HOLDS",
	"estimate has grown across too many windows: settle this reservation and reserve again",
}

// decideExtend raises the reservation's estimate, its expiry or both. It never lowers either.
func (b *Batch) decideExtend(call *Call, r *Reservation, targets []target, result *Result) error {
	if r.State != Open {
		return newNotOpenError("reservation_id", r.State)
	}
	result.TTL, result.ExpiresAt = r.TTL, r.ExpiresAt
	event := Event{Kind: EventExtend, Actor: call.Actor, Usage: r.Estimate, ExpiresAt: r.ExpiresAt, PricesAndHolds: r.PricesAndHolds}
	if call.TTL != 0 {
		event.ExpiresAt = max(r.ExpiresAt, b.now.Add(call.TTL))
	}
	isIncrease := false
	if call.HasUsage {
		requested, err := new(b.newPricer(r)).priceCall(call, nil)
		if err != nil {
			return err
		}
		event.Usage = mergeEstimates(r.Estimate, requested)
		isIncrease = computeIncreases(r, &event.Usage, &requested, targets) || !event.Usage.isEqual(r.Estimate)
	}

	if isIncrease {
		if err := checkIncreases(r, targets); err != nil {
			return err
		}
		if result.Denial = b.checkCapacity(call, targets, &event); result.Denial != nil {
			return nil
		}
		event.PricesAndHolds.Holds = b.holdIncreases(r.PricesAndHolds.Holds, targets)
	}
	if isIncrease || event.ExpiresAt != r.ExpiresAt {
		b.appendEvent(r, &event)
	}
	result.ExpiresAt = r.ExpiresAt
	return nil
}

// mergeEstimates returns the estimate with more tokens, at the higher of the two costs.
func mergeEstimates(current, requested Usage) Usage {
	merged := current
	if cmp.Or(cmp.Compare(requested.SumTokens(), current.SumTokens()), cmp.Compare(requested.CostNanoUSD, current.CostNanoUSD)) > 0 {
		merged = requested
	}
	merged.CostNanoUSD = max(requested.CostNanoUSD, current.CostNanoUSD)
	return merged
}

// computeIncreases sets the cost of each target to what the new estimate adds to it, and reports
// whether any hold must grow. Limits that were added to the policy after the Reserve are skipped.
// Under token_weights, the requested estimate can count for more than the merged one.
func computeIncreases(r *Reservation, merged, requested *Usage, targets []target) (hasLargerHold bool) {
	for i := range targets {
		t := &targets[i]
		terms, spec := &r.PricesAndHolds, t.Spec
		amount := max(terms.getAmount(merged, spec), terms.getAmount(requested, spec))
		heldAmount, lastIndex := sumHolds(terms.Holds, t.Key)
		t.cost = amount - heldAmount
		t.isExempt = spec.Unit == policy.Requests || amount <= max(heldAmount, terms.getAmount(&r.Estimate, spec)) ||
			lastIndex < 0 && spec.Window.Kind != policy.Request
		hasLargerHold = hasLargerHold || !t.isExempt
	}
	return hasLargerHold
}

// checkIncreases fails if the reservation or a counter cannot store the costs of targets.
func checkIncreases(r *Reservation, targets []target) error {
	if len(r.PricesAndHolds.Holds) >= maxHolds {
		return errTooManyHolds
	}
	for i := range targets {
		if t := &targets[i]; !t.isExempt {
			if err := checkOverflow(t.Counter, t.cost); err != nil {
				return err
			}
		}
	}
	return nil
}

// holdIncreases holds the cost of each target, and returns a copy of holds that includes it.
func (b *Batch) holdIncreases(holds []Hold, targets []target) []Hold {
	holds = slices.Clone(holds)
	for i := range targets {
		t := &targets[i]
		if t.isExempt || t.Spec.Window.Kind == policy.Request {
			continue
		}
		added := b.holdCost(t)
		_, lastIndex := sumHolds(holds, added.Key)
		if last := &holds[lastIndex]; last.Key == added.Key && last.Slot == added.Slot {
			last.Amount += added.Amount
		} else {
			holds = slices.Insert(holds, lastIndex+1, added)
		}
	}
	return holds
}
