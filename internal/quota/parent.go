package quota

import (
	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/policy"
)

// A call with a parent is a child: one of several model calls that serve one request. It
// counts its tokens and its cost, but not as another request.

// ParentRequest names a parent that went ahead without a response, and so has no
// reservation id. It may be recorded before its children or after them.
type ParentRequest struct {
	RequestID string
	Labels    map[string]string
}

func (c *Call) deriveParent() error {
	p := c.ParentRequest
	if err := CheckText("parent_request.request_id", p.RequestID, true); err != nil {
		return err
	}
	if err := CheckLabels(p.Labels); err != nil {
		return NewInvalidFieldError("parent_request", "has bad labels: "+err.Error())
	}
	if p.RequestID == c.RequestID {
		return NewInvalidFieldError("parent_request.request_id", "is the call's own: give each step an id of its own")
	}
	c.Parent = NewID(c.User, p.RequestID)
	return nil
}

// exemptParentCounters exempts the call from the requests counters that the parent holds, in any window. A
// request that began before midnight does not count again after it.
func (b *Batch) exemptParentCounters(call *Call, targets []target) error {
	parentHolds, err := b.getParentHolds(call)
	if err != nil {
		return err
	}
	for i := range targets {
		if t := &targets[i]; t.Spec.Unit == policy.Requests {
			_, lastIndex := sumHolds(parentHolds, t.Key)
			t.isExempt = lastIndex >= 0
		}
	}
	return nil
}

func (b *Batch) getParentHolds(call *Call) ([]Hold, error) {
	parent := b.reservations[call.Parent]
	switch {
	case call.ParentRequest != nil && (parent == nil || parent.State != Open):
		labels, _ := call.addAccountPlan(call.ParentRequest.Labels, false)
		return b.predictRecordHolds(call.User, b.rules.ResolveLabels(labels, call.Actor)), nil
	case parent == nil || parent.State == 0:
		return nil, newNotFoundError("parent_id")
	case parent.User != call.User:
		return nil, NewInvalidFieldError("parent_id", "names a reservation of another user: a step is made for its parent's user")
	case call.Op == Record || call.ParentRequest != nil: // These may arrive after the parent is closed.
	case parent.State != Open:
		return nil, newNotOpenError("parent_id", parent.State)
	case b.Outage.deferExpiry(parent) <= b.now:
		return nil, newNotOpenError("parent_id", Expired)
	}
	return parent.PricesAndHolds.Holds, nil
}

// predictRecordHolds returns empty holds on the counters that a Record with user and labels would charge.
func (b *Batch) predictRecordHolds(user string, labels map[string]string) (holds []Hold) {
	for _, limit := range b.rules.Policy.MatchLimits(nil, user, labels) {
		spec := b.rules.GetSpec(limit)
		if !spec.KeepsUsage() {
			continue
		}
		key := counter.Key{Limit: spec.ID, Subject: spec.GetSubject(user, labels)}
		holds = append(holds, Hold{Key: key})
		if isShared(limit) {
			memberKey, groupKey := buildLoadKeys(key, limit.Share, user, labels)
			if holds = append(holds, Hold{Key: memberKey}); groupKey != (counter.Key{}) {
				holds = append(holds, Hold{Key: groupKey})
			}
		}
	}
	return holds
}
