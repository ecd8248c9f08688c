// Package waitqueue holds the Reserves that were refused and may wait for capacity.
//
// Each counter that has waiters has a counterQueue, which holds one first-in, first-out
// tenantQueue for each tenant, in a groupQueue for each group of tenants. A waiting call costs
// nothing. When there may be capacity, a round retries the first calls of some tenants through
// the engine (round.go).
//
// This package grants nothing itself, so no mistake in it can take a counter past its
// maximum. Its state is local to one replica.
package waitqueue

import (
	"container/list"
	"iter"
	"slices"
	"sync"
	"time"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/quota"
)

// capacity bounds the waiters of one replica. A tenant is admitted only while it has fewer
// waiters than there is free capacity, so one tenant takes at most half, and two a third each.
const capacity = 65536

// Executor runs the calls of waiters again. It reports each result to
// [Queues.HandleResult], and is called with no lock held.
type Executor interface {
	// Retry runs the calls ahead of newer ones, in order.
	Retry([]*Waiter)
	// RetryFinally runs a call whose wait has ended. If it is refused again it gets a
	// denial with current figures, which is logged like any other.
	RetryFinally(*Waiter)
}

// Queues is the wait queues of one replica. It is safe for concurrent use.
type Queues struct {
	executor Executor

	mu                   sync.Mutex
	byCounter            map[counter.Key]*counterQueue
	queueCountsByLimit   map[int32]int
	waiterCountsByTenant map[string]int
	waiterCount          int
	lastSequence         uint64
	isStopped            bool
}

// New returns empty queues.
func New(executor Executor) *Queues {
	return &Queues{
		executor: executor, byCounter: map[counter.Key]*counterQueue{},
		queueCountsByLimit: map[int32]int{}, waiterCountsByTenant: map[string]int{},
	}
}

// Waiter is a Reserve with a wait, from its submission until its final result.
type Waiter struct {
	Job any // for the executor

	queues    *Queues
	waitUntil time.Time
	deadline  time.Time // of the caller; zero for none

	// queues.mu guards these fields.
	sequence    uint64 // the order of arrival; zero before its first batch
	tenant      string
	isAdmitted  bool
	isCancelled bool
	queue       *tenantQueue // nil until it is refused, and during its final retry
	element     *list.Element
	isRetrying  bool // it is in a queue, and also in a batch
	rank        int  // while it is retrying: how many waiters were ahead of it
	timer       *time.Timer
}

// NewWaiter returns the waiter for a job. It is admitted by the first [Queues.Prepare] that sees it.
func (q *Queues) NewWaiter(job any, waitUntil, deadline time.Time) *Waiter {
	return &Waiter{Job: job, queues: q, waitUntil: waitUntil, deadline: deadline}
}

// Cancel ends the wait. The executor is called from another goroutine, so the caller may
// hold a lock that the executor takes.
func (w *Waiter) Cancel() {
	w.queues.mu.Lock()
	defer w.queues.mu.Unlock()
	if w.isCancelled = true; w.queue != nil {
		w.resetTimer()
	}
}

// CountWaiters returns the number of admitted waiters.
func (q *Queues) CountWaiters() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.waiterCount
}

// Prepare sets Wait, BlockedByLimit and QueuedCount on the Reserves of a batch that is about
// to be decided. getWaiter returns the waiter of the call at index, or nil.
func (q *Queues) Prepare(batch *quota.Batch, now time.Time, getWaiter func(index int) *Waiter) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for i, call := range batch.Calls {
		if call.Op != quota.Reserve {
			continue
		}
		w := getWaiter(i)
		if w != nil {
			if w.sequence == 0 {
				q.admit(w, batch.GetTenant(i))
			}
			if call.Wait = 0; w.isAdmitted {
				call.Wait = max(0, w.waitUntil.Sub(now))
			}
		}
		if len(q.byCounter) > 0 {
			q.setPosition(call, w, batch.ListQueueKeys(i))
		}
	}
}

// admit counts w against the capacity, if there is any for its tenant. Otherwise its call
// is decided without a wait.
func (q *Queues) admit(w *Waiter, tenant string) {
	q.lastSequence++
	w.sequence, w.tenant = q.lastSequence, tenant
	if w.isAdmitted = q.waiterCountsByTenant[tenant] < capacity-q.waiterCount; w.isAdmitted {
		q.waiterCountsByTenant[tenant]++
		q.waiterCount++
	}
}

// setPosition tells a call about the waiters in the queues that it could join. w is nil if it cannot wait.
func (q *Queues) setPosition(call *quota.Call, w *Waiter, keys iter.Seq[quota.QueueKey]) {
	for key := range keys {
		cq := q.byCounter[key.Key]
		if cq == nil {
			continue
		}
		switch tq := cq.findTenantQueue(key); {
		case tq == nil:
		case w != nil && w.queue == tq:
			call.QueuedCount = int32(max(0, tq.waiters.Len()-1-w.rank))
		case w == nil || getSequence(tq.waiters.Front()) < w.sequence:
			call.BlockedByLimit, call.QueuedCount = key.Limit, int32(tq.waiters.Len()-tq.retryCount)
			return
		}
	}
}

// HandleResult takes the result of a waiter's call, and reports whether it keeps waiting.
// After [Queues.Stop] it never does.
func (q *Queues) HandleResult(w *Waiter, result *quota.Result) (isWaiting bool) {
	var retries []*Waiter
	defer func() { q.retry(retries) }()
	q.mu.Lock()
	defer q.mu.Unlock()

	var retriedAt *counterQueue
	if w.isRetrying {
		w.isRetrying, retriedAt = false, w.queue.parent.parent
		retriedAt.recordResult(w.queue, result)
	}
	if isWaiting = result.IsWaiting() && !q.isStopped; isWaiting {
		retries = q.enqueue(w, result.Denial)
		w.resetTimer()
	} else {
		q.release(w)
	}
	if retriedAt != nil {
		retries = append(retries, q.scheduleNextRound(retriedAt)...)
	}
	return isWaiting
}

func (q *Queues) retry(waiters []*Waiter) {
	if len(waiters) > 0 {
		q.executor.Retry(waiters)
	}
}

// release removes a waiter that has its final result.
func (q *Queues) release(w *Waiter) {
	q.dequeue(w)
	if w.timer != nil {
		w.timer.Stop()
	}
	if w.isAdmitted {
		q.waiterCount--
		decrementCount(q.waiterCountsByTenant, w.tenant)
	}
}

// resetTimer schedules the end of a queued waiter's wait.
func (w *Waiter) resetTimer() {
	remaining := time.Until(w.waitUntil)
	if !w.deadline.IsZero() {
		remaining = min(remaining, time.Until(w.deadline))
	}
	if w.isCancelled {
		remaining = 0
	}
	if w.timer == nil {
		w.timer = time.AfterFunc(remaining, w.endWait)
	} else {
		w.timer.Reset(remaining)
	}
}

func (w *Waiter) endWait() {
	q := w.queues
	q.mu.Lock()
	isIdle := w.queue != nil && !w.isRetrying // After a retry, HandleResult resets the timer.
	if isIdle {
		q.dequeue(w)
	}
	q.mu.Unlock()
	if isIdle {
		q.executor.RetryFinally(w)
	}
}

// Stop removes and returns the waiters that are not in a batch. The caller must pass a
// final result for each to [Queues.HandleResult].
func (q *Queues) Stop() (removed []*Waiter) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.isStopped = true
	for _, cq := range q.byCounter {
		for _, gq := range cq.groups.listQueues() {
			for _, tq := range gq.tenants.listQueues() {
				removed = append(removed, tq.listFirst(tq.waiters.Len())...)
			}
		}
	}
	removed = slices.DeleteFunc(removed, func(w *Waiter) bool { return w.isRetrying })
	for _, w := range removed {
		q.dequeue(w)
	}
	return removed
}

// tenantQueue is the waiters of one tenant at one counter, in order of arrival.
type tenantQueue struct {
	parent  *groupQueue
	tenant  string
	waiters list.List

	retryCount int // of its waiters that are retrying
	grantCount int // in its last round, by which the next one is sized
}

func (tq *tenantQueue) getKey() quota.QueueKey {
	return quota.QueueKey{Key: tq.parent.parent.key, Group: tq.parent.group, Tenant: tq.tenant}
}

func getSequence(e *list.Element) uint64 { return e.Value.(*Waiter).sequence }

// listFirst returns the first count waiters, or all if there are fewer.
func (tq *tenantQueue) listFirst(count int) []*Waiter {
	first := make([]*Waiter, 0, min(count, tq.waiters.Len()))
	for e := tq.waiters.Front(); len(first) < cap(first); e = e.Next() {
		first = append(first, e.Value.(*Waiter))
	}
	return first
}

// insert searches from both ends. A waiter is usually the newest, or else it comes from the
// front of another queue and is among the oldest.
func (tq *tenantQueue) insert(w *Waiter) {
	w.queue = tq
	for front, back := tq.waiters.Front(), tq.waiters.Back(); front != nil; front, back = front.Next(), back.Prev() {
		if getSequence(back) < w.sequence {
			w.element = tq.waiters.InsertAfter(w, back)
			return
		}
		if getSequence(front) > w.sequence {
			w.element = tq.waiters.InsertBefore(w, front)
			return
		}
	}
	w.element = tq.waiters.PushBack(w)
}

// enqueue moves w to the queue that its denial names, and returns waiters to retry.
func (q *Queues) enqueue(w *Waiter, denial *quota.Denial) []*Waiter {
	key := denial.QueueKey
	if w.queue != nil && w.queue.getKey() == key {
		return nil
	}
	q.dequeue(w)
	cq := q.byCounter[key.Key]
	if cq == nil {
		cq = &counterQueue{key: key.Key, isShared: denial.Limit.Share != nil}
		q.byCounter[cq.key] = cq
		q.queueCountsByLimit[cq.key.Limit]++
	}
	if tq := cq.findTenantQueue(key); tq != nil {
		tq.insert(w)
		return nil
	}
	gq := cq.groups.findQueue(key.Group)
	if gq == nil {
		gq = &groupQueue{parent: cq, group: key.Group}
		cq.groups.addQueue(gq.group, gq)
	}
	tq := &tenantQueue{parent: gq, tenant: key.Tenant}
	gq.tenants.addQueue(tq.tenant, tq)
	tq.insert(w)
	return cq.wake() // Capacity may have been freed since the refusal, when there was no queue to wake.
}

// dequeue removes w from its queue, if it is in one, and removes queues that become empty.
func (q *Queues) dequeue(w *Waiter) {
	tq := w.queue
	if tq == nil {
		return
	}
	tq.waiters.Remove(w.element)
	if w.queue, w.element = nil, nil; tq.waiters.Len() > 0 {
		return
	}
	gq, cq := tq.parent, tq.parent.parent
	if gq.tenants.removeQueue(tq.tenant); gq.tenants.countQueues() > 0 {
		return
	}
	if cq.groups.removeQueue(gq.group); cq.groups.countQueues() > 0 {
		return
	}
	if cq.pollTimer != nil {
		cq.pollTimer.Stop()
	}
	delete(q.byCounter, cq.key)
	decrementCount(q.queueCountsByLimit, cq.key.Limit)
}

func decrementCount[K comparable](counts map[K]int, key K) {
	if counts[key]--; counts[key] == 0 {
		delete(counts, key)
	}
}
