// Package quota decides calls. It does no I/O and reads no clock, so the engine and
// `policy simulate` run the same code.
//
// A [Batch] of calls is used in four stages:
//
//  1. [NewBatch] matches each call against the [Rules], and lists the counters that it needs.
//  2. The caller loads those counters, or some of them after [Batch.SkipReads].
//  3. [Batch.Decide] answers the calls in order. It changes the counters, which record
//     their preconditions, and appends an [Event] for each change to a [Reservation].
//  4. The caller stores the [Decision] in one transaction, and calls [Batch.Confirm].
//
// This file has those stages. reserve.go and settle.go have the rules of an ordinary call,
// and each other operation or optional feature has a file of its own.
package quota

import (
	"math"
	"slices"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/credit"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
)

// Batch is calls that are decided together, in order. It is used once, except through [Batch.Replan].
type Batch struct {
	Calls []*Call
	// Counters is every counter that the calls may read or change, in lock order.
	Counters []*counter.Counter
	// Outage is set by the caller before the decision, if [Batch.NeedsOutage].
	Outage Outage
	// OldPrices has a key for each policy version that the calls need, other than the one in
	// force. The caller sets the values before the decision.
	OldPrices OldPrices

	rules         *Rules
	reservations  map[ID]*Reservation
	countersByKey map[counter.Key]*counter.Counter
	targets       [][]target // by call
	// validity is when the counters are those of the current windows, and no reservation
	// or override of the batch expires.
	validity counter.Period
	// isEstimateBehind means that some reservation has an event after the estimated time.
	isEstimateBehind bool

	now          dbtime.Time
	decision     Decision
	joinedQueues map[QueueKey]bool // the wait queues that calls of this batch have joined
	callTargets  []target          // of the call that is being decided
	allocations  []Allocation      // for the next event

	// One allocation for the batch replaces one for each call.
	counterSlab     slab[counter.Counter]
	targetSlab      slab[target]
	statusSlab      slab[Status]
	reservationSlab slab[Reservation]
	holdSlab        slab[Hold]
	markupSlab      slab[LimitMarkup]
	moves           []credit.Allocation // scratch space
	matchedLimits   []*policy.Limit     // scratch space
	effects         []Effect            // scratch space
}

// target is one limit that applies to one call, with the counter that the call uses.
type target struct {
	*counter.Counter
	limit *policy.Limit
	// pastCounter is where a Record is charged, if it occurred in an earlier window.
	pastCounter *counter.Counter

	max       int64 // for this caller, before grants
	policyMax int64 // as the policy or an override states it: max before a burst or an adaptive decrease
	cost      int64 // the amount that the call requests, in the limit's unit
	withheld  int64 // capacity that is kept for other members, or for calls that wait
	isExempt  bool  // the call takes nothing from it, so it cannot refuse the call
	isFree    bool  // it counts usd and the model's price is zero, so it has a hold but cannot refuse the call

	// On a shared limit:
	memberLoad *counter.Counter // the caller's part of the total
	groupLoad  *counter.Counter // the part of the caller's group, if `share.by` has two labels
}

// Decision is the results of a batch, and what must be committed with the batch's changed
// counters before any result is sent.
type Decision struct {
	At dbtime.Time
	// Preconditions is set if At is an estimate; see [Batch.DecideAtEstimate].
	Preconditions *Preconditions

	Results []Result // by call
	Events  []Event
	Alerts  []Alert
	// ChargeDeltas is what Events change in the sums of the charges.
	ChargeDeltas []ChargeDelta
	// AssumedNewIDs lists the request ids that were assumed to be new and got no event. If
	// one is in the history, its call was a duplicate, and the decision is invalid.
	AssumedNewIDs []ID

	// Refusals has one entry for each limit or pause that refused a call, shadow limits included.
	Refusals []Refusal
}

// Preconditions is what the write checks in place of a read of the clock and the rules.
type Preconditions struct {
	Deadline      dbtime.Time // the database's time must be from Decision.At and before this
	RulesRevision int64
	// KeepsTime means that Decision.At is stored as it is, because it has advanced some timeline.
	// Otherwise the database's time replaces it.
	KeepsTime bool

	CheckedAt dbtime.Time // the database's time; the write sets it
}

// NewBatch plans calls for a time near estimatedNow, and takes ownership of reservations.
//
// A nil entry of reservations means that the id is known not to exist. The map must cover
// every call that names a reservation, and every Parent. A Reserve or Record whose ID it
// does not cover is assumed to be new.
func NewBatch(rules *Rules, estimatedNow dbtime.Time, calls []*Call, reservations map[ID]*Reservation) *Batch {
	n := len(calls)
	b := &Batch{
		Calls: calls, Counters: make([]*counter.Counter, 0, n+4),
		rules: rules, reservations: reservations,
		countersByKey: make(map[counter.Key]*counter.Counter, n+4),
		targets:       make([][]target, n),
	}
	b.counterSlab.chunkSize, b.reservationSlab.chunkSize = n+1, (n+1)/2
	b.targetSlab.chunkSize, b.statusSlab.chunkSize, b.holdSlab.chunkSize, b.markupSlab.chunkSize = 2*n, 2*n, n+1, n+1
	b.decision.Results = make([]Result, n)
	b.planCalls(estimatedNow)
	return b
}

// Replan makes b a new batch of its Calls, which the caller has replaced with as many others,
// and of its map of reservations. It reuses the memory of the counters and of the decision.
func (b *Batch) Replan(estimatedNow dbtime.Time) {
	d := &b.decision
	clear(d.Results)
	clear(b.countersByKey)
	*d = Decision{Results: d.Results, Events: d.Events[:0], ChargeDeltas: d.ChargeDeltas[:0]}
	b.Counters, b.Outage, b.OldPrices, b.joinedQueues = b.Counters[:0], Outage{}, nil, nil
	b.counterSlab.reset()
	b.targetSlab.reset()
	b.statusSlab.reset()
	b.planCalls(estimatedNow)
}

func (b *Batch) planCalls(estimatedNow dbtime.Time) {
	b.validity, b.isEstimateBehind = counter.Period{Start: math.MinInt64, End: math.MaxInt64}, false
	for i, call := range b.Calls {
		b.targets[i], b.decision.Results[i].Err = b.planCall(call, estimatedNow)
	}
	slices.SortFunc(b.Counters, counter.CompareLockOrder)
}

// planCall returns the call's targets, and adds the counters that it needs to the batch.
func (b *Batch) planCall(call *Call, estimatedNow dbtime.Time) ([]target, error) {
	if b.rules.Policy == nil {
		return nil, ErrNoPolicy
	}
	if call.Op == GetReservation { // It needs no counter.
		return nil, nil
	}
	if err := b.planReservation(call); err != nil {
		return nil, err
	}
	if err := b.matchLimits(call); err != nil {
		return nil, err
	}
	if r := b.reservations[call.ID]; r != nil && r.UpdatedAt > estimatedNow {
		b.isEstimateBehind = true
	}

	targets := b.targetSlab.allocate(len(b.matchedLimits))
	for i, limit := range b.matchedLimits {
		targets[i] = b.planTarget(call, limit, estimatedNow)
	}
	if b.rules.hasSharedLimit {
		targets = b.appendMemberTargets(targets, call)
	}
	return targets, nil
}

// planTarget adds the counters of one limit that applies to the call.
func (b *Batch) planTarget(call *Call, limit *policy.Limit, estimatedNow dbtime.Time) (t target) {
	spec := b.rules.GetSpec(limit)
	key := counter.Key{Limit: spec.ID, Subject: spec.GetSubject(call.matchUser, call.matchLabels)}
	addWindow := func(period counter.Period) *counter.Counter {
		key.Period = period.Start
		c := b.addCounter(spec, key, call)
		c.PeriodEnd = period.End
		return c
	}
	period := spec.GetAccountPeriod(call.Account, estimatedNow)
	if spec.Window.Kind == policy.Calendar {
		b.validity = counter.Period{Start: max(b.validity.Start, period.Start), End: min(b.validity.End, period.End)}
		if call.OccurredAt != 0 && call.OccurredAt < period.Start {
			t.pastCounter = addWindow(spec.GetAccountPeriod(call.Account, call.OccurredAt))
		}
	}
	t.Counter, t.limit = addWindow(period), limit
	return t
}

// planReservation adds the counters that the call's reservation holds, and sets the
// call's matchUser and matchLabels.
func (b *Batch) planReservation(call *Call) error {
	r, parent := b.reservations[call.ID], b.reservations[call.Parent]
	for _, named := range [...]*Reservation{r, parent} {
		if named == nil {
			continue
		}
		if named.Err != nil {
			return newUndecodableError(named.Err)
		}
		b.rules.FoldHolds(named.PricesAndHolds.Holds)
	}

	switch {
	case r != nil && r.State != 0:
		for _, h := range r.PricesAndHolds.Holds {
			spec := b.rules.FindSpec(h.Limit)
			if spec == nil {
				return errUnknownLimit // If the rules are stale, the batch is retried.
			}
			b.addCounter(spec, h.Key, call)
		}
	case call.Op == Abandon:
		return errNoGrantedAttempt
	case call.namesReservation():
		return newNotFoundError("reservation_id")
	}
	b.planPrices(call, r)
	user, labels, actor := call.getCaller(r)
	if call.hasAccountPlan = false; call.AccountID != "" {
		labels, call.hasAccountPlan = call.addAccountPlan(labels, call.usesOriginOf(r) && r.PricesAndHolds.HasAccountPlan)
	}
	call.matchUser, call.storedLabels, call.matchLabels = user, labels, b.rules.ResolveLabels(labels, actor)
	return nil
}

// matchLimits sets b.matchedLimits to the limits that apply to the call.
func (b *Batch) matchLimits(call *Call) error {
	b.matchedLimits = b.matchedLimits[:0]
	if !call.isOperatorCall() {
		b.matchedLimits = b.rules.Policy.MatchLimits(b.matchedLimits, call.matchUser, call.matchLabels)
	} else if limit := b.rules.Policy.GetLimit(call.Limit); limit != nil {
		b.matchedLimits = append(b.matchedLimits, limit)
	}
	if len(b.matchedLimits) > policy.MaxLimitsPerCall {
		if !call.namesReservation() || call.Op == Extend {
			return errTooManyLimits
		}
		// Closing a reservation changes its holds, and only reports these limits.
		b.matchedLimits = b.matchedLimits[:policy.MaxLimitsPerCall]
	}
	return nil
}

// addCounter returns the batch's counter for key, and creates it on its first use, which is by call.
func (b *Batch) addCounter(spec *counter.Spec, key counter.Key, call *Call) *counter.Counter {
	c := b.countersByKey[key]
	if c == nil {
		c = &b.counterSlab.allocate(1)[0]
		if c.Key, c.Spec = key, spec; spec.IsPerAccount {
			c.AccountID, c.Account = call.AccountID, call.Account
		}
		b.countersByKey[key] = c
		if spec.Window.Kind != policy.Request { // That window has no row.
			b.Counters = append(b.Counters, c)
		}
	}
	return c
}

// IsValidAt reports whether the planned counters are those of the windows that contain
// now. If not, plan the calls again.
func (b *Batch) IsValidAt(now dbtime.Time) bool {
	return b.validity.Start <= now && now < b.validity.End
}

// UsesAny reports whether the call at index may read or change one of counters.
func (b *Batch) UsesAny(index int, counters []*counter.Counter) bool {
	for _, t := range b.targets[index] {
		if slices.Contains(counters, t.Counter) || slices.Contains(counters, t.pastCounter) {
			return true
		}
	}
	r := b.reservations[b.Calls[index].ID]
	return r != nil && slices.ContainsFunc(r.PricesAndHolds.Holds, func(h Hold) bool {
		return slices.Contains(counters, b.countersByKey[h.Key])
	})
}

// SkipReads calls [counter.Counter.SkipRead] on the counters whose totals are unlikely to
// affect the decision, and returns the others. mustRead selects the counters that the
// caller expects to be near their maximum, and hasRow those for which it will call
// [counter.Counter.LoadCached].
//
// If needsClock is false, the batch needs no read at all; use [Batch.DecideAtEstimate].
func (b *Batch) SkipReads(mustRead, hasRow func(*counter.Counter) bool, mayCreate bool) (toRead []*counter.Counter, needsClock bool) {
	var readTargets []target
	for i, call := range b.Calls {
		// A denial reports all the call's limits, so a call that may be denied reads them all.
		if !call.canSkipReads() || slices.ContainsFunc(b.targets[i], func(t target) bool { return mustRead(t.Counter) }) {
			readTargets, needsClock = append(readTargets, b.targets[i]...), true
			continue
		}
		for j := range b.targets[i] {
			if c := b.targets[i][j].Counter; c.Spec.CanSkipRead || c.Spec.CanCacheRow && !b.isEstimateBehind && hasRow(c) {
				c.SkipRead(mayCreate)
			}
		}
	}
	for i := range readTargets {
		readTargets[i].CancelSkipRead()
	}
	for _, c := range b.Counters {
		if !c.IsReadSkipped() {
			toRead = append(toRead, c)
		}
	}
	return toRead, needsClock || len(toRead) > 0
}

// DecideAtEstimate is [Batch.Decide] without a read of the clock. The decision can be
// stored only while the database's time is from estimatedNow and before deadline.
func (b *Batch) DecideAtEstimate(estimatedNow, deadline dbtime.Time) *Decision {
	decision := b.Decide(estimatedNow)
	decision.Preconditions = &Preconditions{
		Deadline: min(deadline, b.validity.End), RulesRevision: b.rules.Revision,
		KeepsTime: slices.ContainsFunc(b.Counters, (*counter.Counter).IsCached),
	}
	return decision
}

// Decide answers the calls as of now. The result depends only on the rules, the calls, the
// reservations and the counters' rows.
func (b *Batch) Decide(now dbtime.Time) *Decision {
	b.now, b.decision.At = now, now
	b.decision.Events = slices.Grow(b.decision.Events, len(b.Calls))
	for _, c := range b.Counters {
		if c.Err != nil {
			b.failCallsOn(c)
		} else if len(c.PeekState().Demands) > 0 {
			expireDemands(c, now)
		}
	}
	b.shareWallets()
	for i, call := range b.Calls {
		result := &b.decision.Results[i]
		if result.Err != nil {
			continue
		}
		if err := b.decideCall(call, b.targets[i], result); err != nil {
			*result = Result{Err: err}
		} else {
			result.At, result.Limits = now, b.listStatuses(b.targets[i])
		}
		if call.RequestID != "" && b.reservations[call.ID] == nil {
			b.decision.AssumedNewIDs = append(b.decision.AssumedNewIDs, call.ID)
		}
	}
	for _, c := range b.Counters {
		if limit := c.Spec.Limit; c.IsChanged() && limit != nil && len(limit.AlertAt) > 0 {
			b.fireUsageAlerts(c)
		}
	}
	return &b.decision
}

// failCallsOn fails the calls that need a counter which storage could not decode.
func (b *Batch) failCallsOn(c *counter.Counter) {
	for i := range b.Calls {
		if b.UsesAny(i, []*counter.Counter{c}) {
			b.decision.Results[i].Err = newUndecodableError(c.Err)
		}
	}
}

func (b *Batch) decideCall(call *Call, targets []target, result *Result) error {
	r := b.reservations[call.ID]
	if call.Op == GetReservation {
		return decideGetReservation(call, r, result)
	}
	b.callTargets = targets
	b.resolveMaximums(targets, call.matchLabels[LabelPlan])
	if r != nil {
		b.expireIfDue(r)
	}
	if b.rules.hasSharedLimit {
		b.withholdFairShares(targets, call)
		defer b.updateMemberDemands(targets, call)
	}

	switch call.Op {
	case Reserve:
		return b.decideReserve(call, r, targets, result)
	case Settle:
		return b.decideSettle(call, r, targets)
	case Refund:
		return b.decideRefund(call, r, targets)
	case Extend:
		return b.decideExtend(call, r, targets, result)
	case Record:
		return b.decideRecord(call, r, targets)
	case Abandon:
		b.decideAbandon(call, r)
	case Correct:
		return b.decideCorrect(call, r, result)
	case Revoke:
		return b.decideRevoke(call, r, targets, result)
	case Grant, Adjust:
		return b.decideOperatorCall(call, r, targets)
	case GetStatus:
		result.IsPaused = b.rules.isPaused(call.matchUser, call.matchLabels)
	case Expire, GetReservation: // Expire needs only expireIfDue.
	}
	return nil
}

// appendEvent applies e to r as its next event, and adds it to the decision.
func (b *Batch) appendEvent(r *Reservation, e *Event) {
	e.ID, e.Sequence, e.At, e.Allocations = r.ID, r.EventCount, b.now, b.takeAllocations()
	b.appendChargeDelta(r, -1)
	r.Apply(e)
	b.appendChargeDelta(r, +1)
	b.decision.Events = append(b.decision.Events, *e)
}

// createReservation adds the call's reservation, with e as its first event.
func (b *Batch) createReservation(call *Call, e *Event) {
	r := &b.reservationSlab.allocate(1)[0]
	r.ID, e.Actor = call.ID, call.Actor
	b.reservations[r.ID] = r
	b.appendEvent(r, e)
}

// Confirm updates the decision after its commit: it sets the time to storedAt, and adds to
// each status what its counter had beyond what was read.
func (b *Batch) Confirm(storedAt dbtime.Time) {
	b.decision.At = storedAt
	for i := range b.decision.Events {
		b.decision.Events[i].At = storedAt
	}
	for i := range b.decision.Results {
		result := &b.decision.Results[i]
		result.At = storedAt
		for j := range result.Limits {
			result.Limits[j].addUnread(b.targets[i][j].Counter)
		}
	}
}

// slab allocates zeroed slices from larger chunks.
type slab[T any] struct {
	chunkSize   int
	chunk, free []T // free is the end of chunk
}

func (s *slab[T]) allocate(length int) []T {
	if len(s.free) < length {
		s.chunk = make([]T, max(length, s.chunkSize))
		s.free = s.chunk
	}
	allocated := s.free[:length:length]
	s.free = s.free[length:]
	return allocated
}

// reset invalidates the allocated slices, and reuses the latest chunk if it suffices for one call.
func (s *slab[T]) reset() {
	clear(s.chunk[:len(s.chunk)-len(s.free)])
	if s.free = s.chunk; len(s.chunk) < policy.MaxLimitsPerCall {
		s.free, s.chunk, s.chunkSize = nil, nil, max(s.chunkSize, policy.MaxLimitsPerCall)
	}
}
