package quota

import (
	"iter"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/policy"
)

// A Reserve with a wait may be queued in place of being denied. Package waitqueue keeps the
// queues. The decision only says which queue a call joins, and keeps later calls from
// overtaking it.

// QueueKey identifies the queue of one tenant's calls at one counter.
type QueueKey struct {
	counter.Key
	Group  string // empty unless `share.by` has two labels
	Tenant string
}

// ListQueueKeys yields the queues that the Reserve at index could join.
func (b *Batch) ListQueueKeys(index int) iter.Seq[QueueKey] {
	return func(yield func(QueueKey) bool) {
		targets := trimMemberTargets(b.targets[index])
		for i := range targets {
			if !yield(targets[i].getQueueKey(b.Calls[index], targets)) {
				return
			}
		}
	}
}

// GetTenant returns the tenant of the Reserve at index: its member on the first shared
// limit, or else its user.
func (b *Batch) GetTenant(index int) string {
	_, tenant := findTenant(b.Calls[index], b.targets[index])
	return tenant
}

func findTenant(call *Call, targets []target) (group, tenant string) {
	for i := range targets {
		if t := &targets[i]; t.memberLoad != nil {
			return t.getGroup(call), t.getMember(call)
		}
	}
	return "", call.User
}

func (t *target) getQueueKey(call *Call, targets []target) QueueKey {
	if t.memberLoad != nil {
		return QueueKey{t.Key, t.getGroup(call), t.getMember(call)}
	}
	group, tenant := findTenant(call, targets)
	return QueueKey{t.Key, group, tenant}
}

// withholdForWaiters withholds all capacity on the counters at which earlier calls of the
// same tenant wait. A child is exempt, because those calls may be waiting for its parent to end.
func (b *Batch) withholdForWaiters(call *Call, targets []target) {
	if call.Parent != (ID{}) {
		return
	}
	for i := range trimMemberTargets(targets) {
		t := &targets[i]
		if !t.limit.Shadow && (t.Limit == call.BlockedByLimit || len(b.joinedQueues) > 0 && b.joinedQueues[t.getQueueKey(call, targets)]) {
			t.withheld = t.AddGranted(t.max)
		}
	}
}

// joinQueue marks denial as waiting and reports true, if waiting can help.
func (b *Batch) joinQueue(call *Call, targets []target, denial *Denial) bool {
	switch denial.Reason {
	case Held, Busy, RateLimited:
	case Exhausted:
		// A shared rolling window is full whenever it is contended, through other members' calls.
		limit := denial.Limit
		if !isShared(limit) || limit.Window.Kind != policy.Rolling || denial.RetryAt == 0 || denial.RetryAt > b.now.Add(call.Wait) {
			return false
		}
	default:
		return false
	}
	denial.IsWaiting, denial.QueueKey = true, findTarget(targets, denial.Limit).getQueueKey(call, targets)
	// If the call is itself blocked, later calls of the batch may be ahead of it in the queue.
	if call.BlockedByLimit == 0 {
		if b.joinedQueues == nil {
			b.joinedQueues = map[QueueKey]bool{}
		}
		b.joinedQueues[denial.QueueKey] = true
	}
	return true
}
