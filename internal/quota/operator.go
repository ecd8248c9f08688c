package quota

import (
	"fmt"
	"maps"
	"slices"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
)

// FindCounter checks that an operator has named exactly one counter of a limit in the
// policy, and returns its spec and subject.
func (r *Rules) FindCounter(limitName, user string, labels map[string]string) (*counter.Spec, string, error) {
	if r.Policy == nil {
		return nil, "", ErrNoPolicy
	}
	limit := r.Policy.GetLimit(limitName)
	switch {
	case limit == nil:
		return nil, "", &Error{NotFound, "LIMIT_NOT_FOUND", fmt.Sprintf("limit %.256q is not in the policy: see `ration policy show`", limitName)}
	case limit.IsPerUser() && user == "":
		return nil, "", NewInvalidFieldError("user", fmt.Sprintf("is required, because limit %q counts per user", limitName))
	case !limit.IsPerUser() && user != "":
		return nil, "", NewInvalidFieldError("user",
			fmt.Sprintf("must be left out: limit %q does not count per user, so this would change it for others too", limitName))
	}
	for _, name := range limit.Per {
		if _, ok := labels[name]; !ok && name != "user" {
			return nil, "", NewInvalidFieldError(fmt.Sprintf("labels[%q]", name), fmt.Sprintf("is required, because limit %q counts by it", limitName))
		}
	}
	for name := range labels {
		// The plan only selects the maximum to report.
		if !slices.Contains(limit.Per, name) && (name != LabelPlan || len(limit.Per) == 0) {
			return nil, "", NewInvalidFieldError(fmt.Sprintf("labels[%q]", name),
				fmt.Sprintf("must be left out: limit %q does not count by it, so this would change it for others too", limitName))
		}
	}
	return r.GetSpec(limit), limit.GetSubject(user, labels), nil
}

// decideOperatorCall decides a Grant or an Adjust. It is stored as a reservation with one
// event, whose holds are the amounts by which it changed Granted, a wallet or Used.
func (b *Batch) decideOperatorCall(call *Call, existing *Reservation, targets []target) error {
	spec, subject, err := b.rules.FindCounter(call.Limit, call.User, call.Labels)
	if err != nil {
		return err
	}
	event, amountName, apply := Event{Kind: EventGrant}, "amount", b.grantAllowance
	arguments := map[string]string{"limit": spec.Name, "subject": subject}
	if call.Op == Adjust {
		event.Kind, amountName, apply = EventAdjust, "used", applyAdjustment
	} else if call.IsCredit {
		arguments["until"], apply = FormatUntil(call.Until), b.grantCredit
	}
	arguments[amountName], event.Origin = spec.Unit.FormatAmount(call.Amount), call.newOperatorOrigin(call.User, arguments)

	t := &targets[0]
	if existing != nil {
		stored := maps.Clone(existing.Labels)
		if storedSubject, found := stored["subject"]; found {
			stored["subject"] = spec.FoldSubject(storedSubject)
		}
		if !maps.Equal(stored, arguments) {
			return errRequestIDReused
		}
		selectOperatorMax(call, t, b.now)
		return nil
	}
	selectOperatorMax(call, t, b.now)
	if event.PricesAndHolds.Holds, err = apply(call, t); err != nil {
		return err
	}
	t.SetMax(t.max)
	b.createReservation(call, &event)
	return nil
}

// selectOperatorMax sets the maximum of an operator's target. If neither the operator nor the
// account names a plan, it is the one that the last call met.
func selectOperatorMax(call *Call, t *target, now dbtime.Time) {
	switch _, hasPlan := call.matchLabels[LabelPlan]; {
	case hasPlan || !t.dependsOnPlan(now):
	case t.IsStored() || t.IsChanged():
		t.max = t.GetMax()
	default:
		t.max = counter.UnknownMax
	}
}

// newOperatorOrigin returns the origin of the event that an operator's call appends.
func (c *Call) newOperatorOrigin(user string, arguments map[string]string) Origin {
	origin := Origin{User: user, RequestID: c.RequestID, Labels: arguments}
	if c.Reason != "" {
		origin.Metadata = map[string]string{"reason": c.Reason}
	}
	return origin
}

var errGrantTooLarge = NewInvalidFieldError("amount", "would raise the maximum past what a counter can hold: use an unlimited override")

// grantAllowance raises the maximum of the target's window.
func (b *Batch) grantAllowance(call *Call, t *target) ([]Hold, error) {
	if !t.Spec.AcceptsGrants() {
		return nil, NewInvalidFieldError("limit", fmt.Sprintf("has the window %q, with no end at which a grant could expire: use an override", t.Spec.WindowText))
	}
	slot, ok := t.Grant(call.Amount)
	if !ok {
		return nil, errGrantTooLarge
	}
	b.recordMoves(t.Counter, t.CoverFromAllowance(b.moves[:0], call.Amount, t.max))
	return []Hold{{t.Key, slot, call.Amount}}, nil
}

func applyAdjustment(call *Call, t *target) (holds []Hold, err error) {
	c := t.Counter
	if !c.Spec.KeepsUsage() {
		return nil, NewInvalidFieldError("limit", fmt.Sprintf("has the window %q, which keeps no usage to adjust", c.Spec.WindowText))
	}
	changes, ok := c.SetUsed(call.Amount)
	if !ok {
		return nil, newCounterFullError(c.Spec)
	}
	for _, change := range changes {
		holds = append(holds, Hold{c.Key, change.End, change.Used})
	}
	return holds, nil
}
