package waitqueue

import (
	"slices"
	"time"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/quota"
)

const (
	// Capacity that another replica frees is found by polling at this interval. If one limit
	// has very many counter queues, each polls less often, so that together they poll once
	// in minPollSpacing.
	pollInterval   = 25 * time.Millisecond
	minPollSpacing = 500 * time.Microsecond

	// A round retries at least this many tenants from the front of the order, and as many
	// others. On a shared limit only the decision knows which tenant is entitled to the
	// capacity. A poll is therefore wide, and so is a round after capacity was withheld.
	// Groups are selected in the same way, and divide that count among them.
	narrowTenantCount = 2
	wideTenantCount   = 16
	maxRoundSize      = 512 // waiters
)

// counterQueue is the tenant queues at one counter. It runs one round of retries at a time,
// and each round is about twice as large as the number of grants in the one before.
type counterQueue struct {
	key       counter.Key
	isShared  bool
	groups    rotation[groupQueue]
	pollTimer *time.Timer

	round round // the latest
}

// groupQueue is the tenant queues of one group at one counter. Rounds select groups before
// tenants, so that a group with few tenants is retried as often as one with many. Unless
// `share.by` has two labels, all tenants are in the group "".
type groupQueue struct {
	parent  *counterQueue
	group   string
	tenants rotation[tenantQueue]

	grantCount int // in its last round, by which the next one is sized
}

// findTenantQueue returns the queue that key names, or nil.
func (cq *counterQueue) findTenantQueue(key quota.QueueKey) *tenantQueue {
	if gq := cq.groups.findQueue(key.Group); gq != nil {
		return gq.tenants.findQueue(key.Tenant)
	}
	return nil
}

type round struct {
	isWide        bool
	pendingCount  int
	grantCount    int
	foundFull     bool          // a call found no capacity
	foundWithheld bool          // a call found capacity that was withheld for another tenant
	needsRepeat   bool          // there may be more capacity than this round found
	refillDelay   time.Duration // until time alone frees capacity; zero if it does not
}

// Wake retries waiters at those counters of a committed batch whose totals it has lowered.
func (q *Queues) Wake(counters []*counter.Counter) {
	var retries []*Waiter
	q.mu.Lock()
	for _, c := range counters {
		if cq := q.byCounter[c.Key]; cq != nil && c.IsChanged() {
			if outcome := c.GetOutcome(); outcome.TotalAfter < outcome.TotalBefore {
				retries = append(retries, cq.wake()...)
			}
		}
	}
	q.mu.Unlock()
	q.retry(retries)
}

// wake starts a round and returns its waiters. If one is running, another follows it.
func (cq *counterQueue) wake() []*Waiter {
	if cq.round.pendingCount > 0 {
		cq.round.needsRepeat = true
		return nil
	}
	return cq.startRound(cq.round.foundWithheld)
}

// startRound returns the first waiter of each selected tenant, then the second of each, and so on.
func (cq *counterQueue) startRound(isWide bool) []*Waiter {
	minCount := narrowTenantCount
	if isWide && cq.isShared {
		minCount = wideTenantCount
	}
	groups := cq.groups.selectQueues(min(minCount+2*cq.round.grantCount, maxRoundSize), minCount)
	minCount = max(1, minCount/max(1, len(groups)))
	var byRank [][]*Waiter
	for _, gq := range groups {
		maxSize := max(1, maxRoundSize/len(groups))
		tenants := gq.tenants.selectQueues(min(minCount+2*gq.grantCount, maxSize), minCount)
		maxDepth := 1
		if len(groups) == cq.groups.countQueues() && len(tenants) == gq.tenants.countQueues() {
			maxDepth = max(1, maxSize/len(tenants)) // No other tenant's first waiter comes before a second one.
		}
		gq.grantCount = 0
		for _, tq := range tenants {
			byRank = tq.startRetries(byRank, min(1+2*tq.grantCount, maxDepth))
		}
	}
	waiters := slices.Concat(byRank...)
	cq.round = round{isWide: isWide, pendingCount: len(waiters)}
	return waiters
}

// startRetries marks the first count waiters as retrying, and appends each to byRank at its rank.
func (tq *tenantQueue) startRetries(byRank [][]*Waiter, count int) [][]*Waiter {
	tq.grantCount = 0
	for rank, w := range tq.listFirst(count) {
		if rank == len(byRank) {
			byRank = append(byRank, nil)
		}
		w.isRetrying, w.rank, byRank[rank] = true, rank, append(byRank[rank], w)
		tq.retryCount++
	}
	return byRank
}

// recordResult adds the result of one waiter of tq to the round.
func (cq *counterQueue) recordResult(tq *tenantQueue, result *quota.Result) {
	r := &cq.round
	r.pendingCount--
	tq.retryCount--
	switch d := result.Denial; {
	case result.Err != nil:
	case d == nil:
		r.grantCount++
		tq.grantCount++
		tq.parent.grantCount++
		tq.parent.tenants.moveToBack(tq.tenant)
		cq.groups.moveToBack(tq.parent.group)
	case !d.IsWaiting || d.QueueKey.Key != cq.key:
		r.needsRepeat = true // This counter did not stop the call, so it may admit the next one.
	case d.GetRemaining() >= max(d.Cost, 1):
		r.foundWithheld = true
	case d.Reason == quota.Busy || d.Reason == quota.Held:
		r.foundFull = true
	default:
		if delay := max(d.RetryAt.Sub(result.At), time.Millisecond); r.refillDelay == 0 || delay < r.refillDelay {
			r.refillDelay = delay
		}
		r.foundFull = true
	}
}

// scheduleNextRound follows a finished round with another, at once or after a delay. It
// returns the waiters to retry now.
func (q *Queues) scheduleNextRound(cq *counterQueue) []*Waiter {
	r := &cq.round
	switch {
	case r.pendingCount > 0 || cq.groups.countQueues() == 0:
		return nil
	case r.needsRepeat, r.grantCount > 0 && !r.foundFull, r.foundWithheld && !r.isWide:
		return cq.wake()
	}
	// Polls are rounded to the same instants, so that they share a batch.
	pollAt := time.Now().Add(max(pollInterval, time.Duration(q.queueCountsByLimit[cq.key.Limit])*minPollSpacing))
	delay := time.Until(pollAt.Round(pollInterval))
	if r.refillDelay > 0 {
		delay = min(delay, r.refillDelay)
	}
	if cq.pollTimer == nil {
		cq.pollTimer = time.AfterFunc(delay, func() { q.poll(cq) })
	} else {
		cq.pollTimer.Reset(delay)
	}
	return nil
}

func (q *Queues) poll(cq *counterQueue) {
	var retries []*Waiter
	q.mu.Lock()
	if cq.round.pendingCount == 0 {
		retries = cq.startRound(true)
	}
	q.mu.Unlock()
	q.retry(retries)
}
