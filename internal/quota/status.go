package quota

import (
	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
)

// Status is the state of one limit for one caller.
type Status struct {
	Limit    *policy.Limit
	Window   string // as the policy writes it
	Max      int64  // with grants; or policy.Unlimited
	Used     int64
	Reserved int64
	ResetsAt dbtime.Time
	Credits  []CreditBalance

	// MaxUnknown means that the maximum depends on a plan that no call has named yet.
	// Max is then policy.Unlimited.
	MaxUnknown  bool
	usedAtGrant int64 // see counter.State.UsedAtGrant
}

// GetRemaining returns what can still be reserved.
func (s *Status) GetRemaining() int64 { return max(0, s.Max-s.Used-s.Reserved) }

// IsNearMax reports whether a fifth or less remains, or one request. On a lifetime limit it
// is a fifth of the balance after the latest grant.
func (s *Status) IsNearMax() bool {
	remaining := s.GetRemaining()
	return remaining <= (s.Max-s.usedAtGrant)/5 || remaining == 1 && s.Limit.Unit == policy.Requests
}

// resolveMaximums sets the maximum of each target for a caller on plan, and advances its
// counter to the batch's time.
func (b *Batch) resolveMaximums(targets []target, plan string) {
	for i := range targets {
		t := &targets[i]
		t.policyMax, t.max = t.getAllowance(plan, b.now)
		if o := t.Override; o != nil && o.Until > b.now {
			b.validity.End = min(b.validity.End, o.Until)
		}
		t.advance(b.now)
		if !t.IsStored() && !t.IsChanged() {
			t.SetMax(t.max)
		}
	}
}

// getAllowance returns the maximum that an override or the policy states at that time, and
// the most that may be in use at once. They differ for a bucket with a burst.
func (t *target) getAllowance(plan string, at dbtime.Time) (stated, ceiling int64) {
	if t.Spec.CountsMembers {
		return policy.Unlimited, policy.Unlimited
	}
	if o := t.Override; o.IsActive(at) {
		return o.Max, t.limit.GetCeiling(o.Max)
	}
	return t.Account.GetAllowance(t.limit, plan)
}

// dependsOnPlan reports whether callers on different plans have different allowances.
func (t *target) dependsOnPlan(at dbtime.Time) bool {
	_, hasOwnMax := t.Account.GetMaximum(t.limit)
	return t.limit.HasPlans() && !t.Override.IsActive(at) && !hasOwnMax
}

// advance applies what has changed since the row was written: the time, and the current
// value of an adaptive maximum.
func (t *target) advance(now dbtime.Time) {
	if t.limit.Adaptive != nil {
		t.applyAdaptiveMax()
	}
	switch {
	case !t.Spec.HasTimeline():
	case t.Spec.Window.Kind == policy.Refill && t.dependsOnPlan(now):
		t.AdvanceByPlan(now, t.policyMax)
	default:
		t.AdvanceAtRate(now, t.policyMax)
	}
}

func (t *target) getStatus() Status {
	amounts := t.PeekAmounts()
	s := Status{Limit: t.limit, Window: t.Spec.WindowText, Max: t.AddGranted(t.max), Used: amounts.Used, Reserved: amounts.Reserved}
	if s.usedAtGrant = min(t.PeekState().UsedAtGrant, s.Max); t.max == counter.UnknownMax {
		s.Max, s.MaxUnknown, s.usedAtGrant = policy.Unlimited, true, 0
	}
	if t.Wallet != nil {
		s.Credits = listCreditBalances(t.Wallet)
	}
	switch {
	case t.Spec.Window.Kind != policy.Refill:
		s.ResetsAt = t.PeekReturnTime(1, 0)
	case s.Used > 0:
		s.ResetsAt = t.PeekReturnTime(s.Used, t.GetRate())
	}
	return s
}

func (b *Batch) listStatuses(targets []target) []Status {
	if b.rules.hasSharedLimit {
		targets = trimMemberTargets(targets)
	}
	statuses := b.statusSlab.allocate(len(targets))
	for i := range targets {
		statuses[i] = targets[i].getStatus()
	}
	return statuses
}

// GetPlanStatus returns the status of a loaded counter for a caller on plan, as GetStatus
// would. The counter's limit must be in the policy.
func GetPlanStatus(c *counter.Counter, plan string, now dbtime.Time) Status {
	t := newReportTarget(c, plan, now)
	t.advance(now)
	return t.getStatus()
}

// GetCounterStatus is [GetPlanStatus] for a report, which does not know the plan of its callers.
// Where the maximum depends on the plan and the account has none, it is the one that the last call met.
func GetCounterStatus(c *counter.Counter, now dbtime.Time) Status {
	plan := c.Account.GetPlan()
	t := newReportTarget(c, plan, now)
	switch {
	case plan != "" || !t.dependsOnPlan(now):
	case c.IsStored():
		t.policyMax, t.max = c.GetRate(), c.GetMax()
	case t.max == 0: // The limit lists only plans.
		t.max = counter.UnknownMax
	}
	t.advance(now)
	return t.getStatus()
}

func newReportTarget(c *counter.Counter, plan string, now dbtime.Time) target {
	t := target{Counter: c, limit: c.Spec.Limit}
	if t.policyMax, t.max = t.getAllowance(plan, now); c.Wallet != nil {
		c.Wallet.Now = now
	}
	return t
}
