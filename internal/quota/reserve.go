package quota

import (
	"cmp"
	"fmt"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/policy"
)

// decideReserve holds the call's cost on every target, or on none. existing is the
// reservation that has the call's request id, or nil.
func (b *Batch) decideReserve(call *Call, existing *Reservation, targets []target, result *Result) error {
	if existing != nil {
		return b.decideDuplicateReserve(call, existing, result)
	}
	event := Event{Kind: EventReserve, ExpiresAt: b.now.Add(cmp.Or(call.TTL, DefaultTTL))}
	if err := b.computeCosts(call, targets, &event); err != nil {
		return err
	}
	if call.BlockedByLimit != 0 || b.joinedQueues != nil {
		b.withholdForWaiters(call, targets)
	}
	if result.Denial = b.checkCapacity(call, targets, &event); result.Denial != nil {
		return nil
	}

	holds := b.holdSlab.allocate(len(targets))[:0]
	for i := range targets {
		switch t := &targets[i]; {
		case t.Spec.Window.Kind == policy.Request:
		case t.isExempt:
			holds = append(holds, Hold{Key: t.Key}) // The empty hold exempts its own children too.
		default:
			holds = append(holds, b.holdCost(t))
		}
	}
	event.PricesAndHolds.Holds = holds
	if call.AttemptID != 0 && call.RequestID != "" {
		event.PricesAndHolds.Attempts = []Attempt{{ID: call.AttemptID}}
	}
	b.createReservation(call, &event)
	result.ExpiresAt = event.ExpiresAt
	return nil
}

func (b *Batch) decideDuplicateReserve(call *Call, r *Reservation, result *Result) error {
	if r.User != call.User || r.Parent != call.Parent || !r.wasSentWith(call.Labels) || !r.FirstEstimate.matches(call.Usage, r.Labels) {
		return errRequestIDReused
	}
	if r.State != Open {
		return newNotOpenError("request_id", r.State)
	}
	b.recordAttempt(call, r, EventRepeat)
	result.ExpiresAt, result.IsDuplicate = r.ExpiresAt, !r.PricesAndHolds.isOwnedBy(call.AttemptID)
	return nil
}

// computeCosts sets the cost of a new Reserve or Record on each target, and sets the
// origin, price and usage of its first event.
func (b *Batch) computeCosts(call *Call, targets []target, event *Event) error {
	if err := b.checkRequiredLabels(call); err != nil {
		return err
	}
	event.Origin = Origin{call.User, call.storedLabels, call.RequestID, call.Parent, call.OccurredAt, call.Metadata}
	event.PricesAndHolds.HasAccountPlan = call.hasAccountPlan
	if b.rules.hasMarkup {
		event.PricesAndHolds.Markups = b.listMarkups(targets, call.matchLabels[LabelPlan])
	}
	for i := range targets {
		limit := targets[i].limit
		if limit.Shadow || limit.Unit == policy.Requests {
			continue
		}
		if !call.HasUsage {
			return NewInvalidFieldError("estimate", fmt.Sprintf("is required, because limit %q counts %s", limit.Name, limit.Unit))
		}
		event.PricesAndHolds.NeedsPrice = event.PricesAndHolds.NeedsPrice || limit.Unit == policy.USD
	}
	isFree, err := b.priceFirstEvent(call, event)
	if err != nil {
		return err
	}

	for i := range targets {
		t := &targets[i]
		t.isFree = isFree && t.limit.Unit == policy.USD
		if t.cost = event.PricesAndHolds.getAmount(&event.Usage, t.Spec); t.limit.Unit == policy.Requests {
			t.cost = t.limit.GetWeight(call.Labels[LabelFeature])
		}
		if err := checkOverflow(t.Counter, t.cost); err != nil {
			return err
		}
	}
	if call.Parent != (ID{}) {
		return b.exemptParentCounters(call, targets)
	}
	return nil
}

// checkRequiredLabels applies the policy's require_labels to a Reserve or Record.
// GetStatus is exempt, because a status page does not know the model of a future call.
func (b *Batch) checkRequiredLabels(call *Call) error {
	for _, name := range b.rules.Policy.RequireLabels {
		if call.matchLabels[name] == "" && (name != LabelModel || call.needsModel()) {
			return NewInvalidFieldError(fmt.Sprintf("labels[%q]", name), "is missing: the policy requires it on every call")
		}
	}
	return nil
}

// needsModel reports whether a required [LabelModel] applies to c. It does not apply to
// an explicit usage of zero, as in a parent whose children name their models. Nor does
// it apply to a Record under a parent, whose Settle would accept the same usage.
func (c *Call) needsModel() bool {
	isZeroUsage := c.HasUsage && !c.Usage.hasQuantities() && c.Usage.CostNanoUSD == 0
	isChildRecord := c.Op == Record && c.Parent != ID{}
	return !isZeroUsage && !isChildRecord
}

// checkOverflow fails if adding increase would take the total of c past [counter.MaxTotal].
func checkOverflow(c *counter.Counter, increase int64) error {
	if !c.IsTotalAtMost(counter.MaxTotal - increase) {
		return newCounterFullError(c.Spec)
	}
	return nil
}

// checkCapacity returns nil if no pause applies and every target has capacity for its
// cost. event is the Reserve or Extend that the call would append.
func (b *Batch) checkCapacity(call *Call, targets []target, event *Event) *Denial {
	if len(b.rules.Pauses) > 0 && b.rules.isPaused(call.matchUser, call.matchLabels) {
		return b.denyPaused(call)
	}
	refusalCount := len(b.decision.Refusals)
	for i := range targets {
		t := &targets[i]
		if t.isExempt || t.isFree {
			continue
		}
		if t.limit.Adaptive != nil {
			t.raiseIdleAdaptiveMax()
		}
		if !t.hasCapacity() {
			b.addRefusal(call, t)
		}
	}
	if len(b.decision.Refusals) == refusalCount {
		return nil
	}
	return b.buildDenial(call, targets, event, refusalCount)
}

// hasCapacity is the rule that every limit enforces: the total must leave the cost free.
func (t *target) hasCapacity() bool {
	bound := t.getHighestTotal(t.cost)
	if t.limit.Shadow && !t.IsReadSkipped() {
		return t.PeekTotal() <= bound // A shadow limit only logs its refusals, so a stale total does no harm.
	}
	return t.IsTotalAtMost(bound)
}

// getHighestTotal returns the highest total at which the target admits cost. A cost of zero
// needs one unit of capacity too, because a granted call can go on to use any amount.
func (t *target) getHighestTotal(cost int64) int64 {
	return t.AddGranted(t.max) - t.withheld - max(cost, 1)
}

// holdCost adds the cost of a granted call to the counter.
func (b *Batch) holdCost(t *target) Hold {
	t.SetMax(t.max)
	h := Hold{Key: t.Key, Slot: t.OpenSlot()}
	if t.Spec.Window.Kind == policy.Refill && t.Spec.Unit == policy.Requests {
		// A rate limit counts attempts, so they are charged at once and a Refund returns none.
		t.Add(h.Slot, counter.Amounts{Used: t.cost})
		return h
	}
	h.Amount = t.cost
	t.Add(h.Slot, counter.Amounts{Reserved: t.cost})
	b.allocateChange(t.Counter, t.cost)
	return h
}
