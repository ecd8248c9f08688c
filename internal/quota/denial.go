package quota

import (
	"slices"
	"sort"
	"time"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/pricing"
)

// shortRetryDelay is the advice where capacity returns whenever another call ends.
const shortRetryDelay = time.Second

// Reason is the kind of a refusal. The values are those of the API's enum.
type Reason uint8

// The kinds of refusal; quota.proto documents them.
const (
	Exhausted Reason = iota + 1
	Held
	RateLimited
	Busy
	NeverFits
	Paused
)

func (r Reason) String() string {
	return [...]string{"", "exhausted", "held", "rate_limited", "busy", "never_fits", "paused"}[r]
}

// Refusal says that one limit, or a pause, has no capacity for one call.
type Refusal struct {
	Status  // Limit is nil for a pause
	User    string
	Account string
	Labels  map[string]string // that the call was matched with; read-only
	// HasAccountPlan means that the label "plan" is the account's, and was not sent.
	HasAccountPlan bool
	Reason         Reason
	Cost           int64
	RetryAt        dbtime.Time // zero if waiting cannot help
	// IsDenial marks the one refusal that the call's response reports.
	IsDenial bool
}

// Denial is the response to a call that was refused. Of the call's refusals, it has the
// one with the latest RetryAt.
type Denial struct {
	Refusal
	Message             string
	OutputTokensThatFit int64

	IsWaiting bool     // see [Result.IsWaiting]
	QueueKey  QueueKey // if IsWaiting
}

func (c *Call) newRefusal() Refusal {
	return Refusal{User: c.matchUser, Account: c.AccountID, Labels: c.matchLabels, HasAccountPlan: c.hasAccountPlan}
}

func (b *Batch) denyPaused(call *Call) *Denial {
	refusal := call.newRefusal()
	refusal.Reason, refusal.IsDenial = Paused, true
	b.decision.Refusals = append(b.decision.Refusals, refusal)
	return &Denial{Refusal: refusal, Message: refusal.formatMessage(b.now)}
}

// addRefusal adds to the decision why t has no capacity for the call.
func (b *Batch) addRefusal(call *Call, t *target) {
	r := call.newRefusal()
	r.Status, r.Cost = t.getStatus(), t.cost
	needed, kind := max(t.cost, 1), t.Spec.Window.Kind
	switch {
	case needed > r.Max && (kind != policy.InFlight || needed > t.policyMax): // An adaptive maximum can rise again.
		r.Reason = NeverFits
	case kind == policy.InFlight || needed <= r.GetRemaining(): // In the second case, the capacity is withheld.
		r.Reason, r.RetryAt = Busy, b.now.Add(shortRetryDelay)
	case kind == policy.Refill && needed <= r.Max-r.Reserved:
		r.Reason, r.RetryAt = RateLimited, b.findRetryTime(call, t)
	case kind == policy.Refill || t.Spec.Unit != policy.Requests && needed <= r.Max-r.Used:
		r.Reason, r.RetryAt = Held, b.now.Add(shortRetryDelay)
	default:
		r.Reason, r.RetryAt = Exhausted, b.findRetryTime(call, t)
	}
	b.decision.Refusals = append(b.decision.Refusals, r)

	// On a shared counter, a plan that allows nothing is not the plan of the whole subject.
	if r.Reason != NeverFits || t.Spec.IsPerUser {
		t.SetMax(t.max)
	}
	if r.Reason == Exhausted && r.IsNearMax() {
		b.fireExhaustedAlert(t)
	}
}

// findRetryTime returns the first time at which the cost fits if no other call is made, or
// zero for never. It accounts for an override that ends before then.
func (b *Batch) findRetryTime(call *Call, t *target) dbtime.Time {
	fitTime := t.findFitTime(t.GetRate(), t.max)
	o := t.Override
	if o == nil || o.Until <= b.now || fitTime != 0 && fitTime < o.Until {
		return fitTime
	}
	rate, maximum := t.getAllowance(call.matchLabels[LabelPlan], o.Until)
	if t.PeekTotal() <= t.AddGranted(maximum)-max(t.cost, 1) {
		return o.Until
	}
	if fitTime = t.findFitTime(rate, maximum); fitTime == 0 {
		return 0
	}
	return max(fitTime, o.Until)
}

// findFitTime returns when the cost fits under maximum, or zero for never.
func (t *target) findFitTime(rate, maximum int64) dbtime.Time {
	needed := max(t.cost, 1)
	if needed-t.Wallet.SumBalances() > maximum {
		return 0 // It could fit only with the grants that end with the window.
	}
	return t.PeekReturnTime(t.PeekTotal()+needed-t.AddGranted(maximum), rate)
}

// buildDenial returns the denial for the refusals from firstIndex on, or nil if they are
// all of shadow limits.
func (b *Batch) buildDenial(call *Call, targets []target, event *Event, firstIndex int) *Denial {
	refusals := b.decision.Refusals[firstIndex:]
	var latest *Refusal
	for i := range refusals {
		if r := &refusals[i]; !r.Limit.Shadow && (latest == nil || r.hasLaterRetry(latest)) {
			latest = r
		}
	}
	if latest == nil {
		return nil
	}
	latest.IsDenial = true
	denial := &Denial{Refusal: *latest}
	if b.rules.hasSharedLimit {
		b.recordMemberDemands(call, targets, refusals)
	}
	if call.Wait > 0 && b.joinQueue(call, targets, denial) {
		b.decision.Refusals = b.decision.Refusals[:firstIndex] // A waiting call has not been refused yet.
		return denial
	}
	denial.Message, denial.OutputTokensThatFit = denial.formatMessage(b.now), b.findMaxOutputTokens(call, targets, event)
	return denial
}

func (r *Refusal) hasLaterRetry(other *Refusal) bool {
	return other.RetryAt != 0 && (r.RetryAt == 0 || r.RetryAt > other.RetryAt)
}

// findMaxOutputTokens returns the most output tokens with which the estimate of event would be
// granted. It reduces only the main model's output that is of no kind in token_details.
func (b *Batch) findMaxOutputTokens(call *Call, targets []target, event *Event) int64 {
	p := b.rules.newPricer(&event.PricesAndHolds, &event.Origin, call.Actor, b.now, b.OldPrices)
	if call.Op == Extend {
		p = b.newPricer(b.reservations[call.ID])
	}
	estimate := &event.Usage
	reducibleCount := estimate.getMainQuantities().Tokens[pricing.Output]
	for name, count := range estimate.GetDetails().TokenDetails {
		if kind, _ := pricing.FindKind(name); kind.Part == pricing.Output {
			reducibleCount -= count
		}
	}
	fixedCount := estimate.Output - reducibleCount
	isRefusedAbove := func(outputTokens int) bool {
		reduced := *estimate
		reduced.Output = fixedCount + int64(outputTokens) + 1
		reduced = p.priceUsage(reduced).Usage
		for i := range targets {
			t := &targets[i]
			if t.isExempt || t.isFree || t.limit.Shadow {
				continue
			}
			cost := t.cost
			if terms := &event.PricesAndHolds; t.Spec.Unit != policy.Requests {
				cost -= terms.getAmount(estimate, t.Spec) - terms.getAmount(&reduced, t.Spec)
			}
			if t.PeekTotal() > t.getHighestTotal(cost) {
				return true
			}
		}
		return false
	}
	if reducibleCount == 0 || isRefusedAbove(0) {
		return 0
	}
	// The result is a value for output_tokens, which excludes the additional models.
	additionalCount := estimate.Output - estimate.getMainQuantities().Tokens[pricing.Output]
	return fixedCount - additionalCount + int64(sort.Search(int(reducibleCount), isRefusedAbove))
}

// findTarget returns the target of a limit that applies to the call.
func findTarget(targets []target, limit *policy.Limit) *target {
	return &targets[slices.IndexFunc(targets, func(t target) bool { return t.limit == limit })]
}
