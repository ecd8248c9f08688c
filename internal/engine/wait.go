package engine

import (
	"time"

	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/waitqueue"
)

// This file connects the engine to package waitqueue, for the Reserves that have a wait.

// addWaiter gives j its waiter when it is submitted.
func (e *Engine) addWaiter(j *Job) {
	e.waiterCount.Add(1)
	w := e.waitQueues.NewWaiter(j, j.Submitted.Add(j.Call.Wait), j.Deadline)
	if j.waiter.Store(w); j.isCancelled.Load() {
		w.Cancel()
	}
}

func (e *Engine) prepareWaiters(batch *quota.Batch, jobs []*Job, now time.Time) {
	e.waitQueues.Prepare(batch, now, func(index int) *waitqueue.Waiter { return jobs[index].waiter.Load() })
}

// filterWaiterResult returns the final result of a waiter's job, or nil if it keeps waiting.
func (e *Engine) filterWaiterResult(w *waitqueue.Waiter, result *quota.Result) *quota.Result {
	if e.waitQueues.HandleResult(w, result) {
		return nil
	}
	if e.waiterCount.Add(-1); result.IsWaiting() {
		return &quota.Result{Err: errShuttingDown} // The queues have stopped.
	}
	return result
}

// CountWaiting returns the number of calls that the wait queues have admitted.
func (e *Engine) CountWaiting() int { return e.waitQueues.CountWaiters() }

// StopWaiting fails every call that waits, now or later, with UNAVAILABLE. Its caller then
// moves to another replica, and does not delay the shutdown of this one.
func (e *Engine) StopWaiting() { e.failJobs(errShuttingDown, listJobs(e.waitQueues.Stop())...) }

// waitExecutor implements [waitqueue.Executor].
type waitExecutor struct{ *Engine }

// Retry queues the jobs ahead of newer calls, which would otherwise take the capacity that
// these were woken for. A round is bounded, so a full queue does not refuse it.
func (e waitExecutor) Retry(waiters []*waitqueue.Waiter) {
	if jobs := listJobs(waiters); !e.queue.pushFront(resetSubmitted(jobs)) {
		e.failJobs(errShuttingDown, jobs...)
	}
}

// RetryFinally queues the job like a new one, unless its caller has left.
func (e waitExecutor) RetryFinally(w *waitqueue.Waiter) {
	jobs := e.failCancelledJobs([]*Job{w.Job.(*Job)}, time.Now())
	for _, refused := range e.queue.pushBack(resetSubmitted(jobs)) {
		e.failJobs(refused.Result.Err, refused)
	}
}

func listJobs(waiters []*waitqueue.Waiter) []*Job {
	jobs := make([]*Job, len(waiters))
	for i, w := range waiters {
		jobs[i] = w.Job.(*Job)
	}
	return jobs
}

// resetSubmitted keeps the time spent in a wait queue out of the jobs' latency.
func resetSubmitted(jobs []*Job) []*Job {
	now := time.Now()
	for _, j := range jobs {
		j.Submitted = now
	}
	return jobs
}
