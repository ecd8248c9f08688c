package engine

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

// This file delays responses until a synchronous standby has their batch. A commit that waits
// for the standby keeps its rows locked for the whole round trip, so all the batches that
// share a budget would wait in series. While Postgres has such a standby, a batch therefore
// commits locally, and its worker continues. The jobs are answered after the next barrier,
// which is a commit that locks no row and does wait.

const (
	// maxUnconfirmedJobs and maxUnconfirmedBatches bound the memory of the jobs that wait for a
	// barrier. At either bound the workers block, and the queue then refuses new calls.
	maxUnconfirmedJobs    = maxQueuedJobs
	maxUnconfirmedBatches = 1024
	// maxBarrierInterval keeps one slow barrier from delaying the next ones.
	maxBarrierInterval = 100 * time.Millisecond
)

// errStandbyUnavailable has the reason of errDatabaseUnavailable, because callers treat them alike.
var errStandbyUnavailable = &quota.Error{
	Code: errDatabaseUnavailable.Code, Reason: errDatabaseUnavailable.Reason,
	Message: "no synchronous standby of Postgres confirmed the call, so the outcome is unknown: repeat the call",
}

// standbyWaiter holds the batches that are committed locally and not yet answered.
type standbyWaiter struct {
	commits       chan *localCommit // not yet covered by a running barrier
	jobCapacity   *semaphore.Weighted
	hasCommitted  atomic.Bool  // some batch has committed locally
	lastRoundTrip atomic.Int64 // the duration of the latest barrier, in nanoseconds
	running       sync.WaitGroup
}

// localCommit is the jobs of one batch that wait for a barrier.
type localCommit struct {
	outcome  Outcome
	server   store.ServerID
	deadline time.Time
}

// needsStandby reports whether the result of j may confirm a write. Even an error may, such as
// that of a Refund whose reservation is settled.
func needsStandby(j *Job, result *quota.Result) bool {
	return result.Denial == nil && j.Call.Op != quota.GetStatus
}

// respondWhenReplicated answers the jobs of a committed batch. Unless server is zero, the commit
// was local to that server, and the jobs that need the standby are answered after a barrier.
func (e *Engine) respondWhenReplicated(outcome Outcome, server store.ServerID) {
	if server == 0 {
		e.respond(outcome)
		return
	}
	e.standby.hasCommitted.Store(true)
	immediate, delayed := splitOutcome(outcome)
	for i, j := range delayed.Jobs {
		// The result is final, so the calls behind j in its wait queue need not wait for the barrier.
		if w := j.waiter.Swap(nil); w != nil {
			e.filterWaiterResult(w, &delayed.Decision.Results[i])
		}
	}
	if len(immediate.Jobs) > 0 {
		e.respond(immediate)
	}
	if len(delayed.Jobs) > 0 {
		_ = e.standby.jobCapacity.Acquire(context.Background(), int64(len(delayed.Jobs))) // It fails only if its context ends.
		e.standby.commits <- &localCommit{delayed, server, time.Now().Add(attemptTimeout)}
	}
}

// splitOutcome separates the jobs that need the standby from the others. Each of the decision's
// refusals, events and alerts is in exactly one part that has jobs.
func splitOutcome(outcome Outcome) (immediate, delayed Outcome) {
	d := outcome.Decision
	delayedCount := 0
	for i, j := range outcome.Jobs {
		if needsStandby(j, &d.Results[i]) {
			delayedCount++
		}
	}
	switch delayedCount {
	case 0:
		return outcome, Outcome{}
	case len(outcome.Jobs):
		return Outcome{}, outcome
	}
	immediate.Decision, delayed.Decision = &quota.Decision{At: d.At, Refusals: d.Refusals}, new(*d)
	delayed.Decision.Results, delayed.Decision.Refusals = make([]quota.Result, 0, delayedCount), nil
	for i, j := range outcome.Jobs {
		part := &immediate
		if needsStandby(j, &d.Results[i]) {
			part = &delayed
		}
		part.Jobs, part.Decision.Results = append(part.Jobs, j), append(part.Decision.Results, d.Results[i])
	}
	return immediate, delayed
}

// startBarriers starts the goroutine that runs barriers until [standbyWaiter.close].
//
// A barrier covers only the commits before its start, so with one at a time a batch would wait
// for up to two round trips. Several therefore overlap, evenly spaced over one round trip.
func (e *Engine) startBarriers(ctx context.Context) {
	s := &e.standby
	s.commits, s.jobCapacity = make(chan *localCommit, maxUnconfirmedBatches), semaphore.NewWeighted(maxUnconfirmedJobs)
	barrierSlots := make(chan struct{}, e.store.GetMaxBarrierCount())
	s.running.Go(func() {
		for first := range s.commits {
			barrierSlots <- struct{}{}
			commits := []*localCommit{first}
			for range len(s.commits) {
				commits = append(commits, <-s.commits)
			}
			s.running.Go(func() {
				e.confirmCommits(ctx, commits)
				<-barrierSlots
			})
			// The period is an eighth longer than the round trip, so that a barrier starts shortly after
			// another has ended, and covers the next calls of the callers that were then answered.
			period := time.Duration(s.lastRoundTrip.Load()) * 9 / 8
			time.Sleep(min(period/time.Duration(cap(barrierSlots)), maxBarrierInterval))
		}
	})
}

// confirmCommits runs one barrier, and answers the jobs of commits.
func (e *Engine) confirmCommits(ctx context.Context, commits []*localCommit) {
	ctx, cancel := context.WithDeadline(ctx, commits[0].deadline)
	defer cancel()
	startedAt := time.Now()
	server, err := e.store.WaitForStandby(ctx)
	for isTransient(err) {
		server, err = e.store.WaitForStandby(ctx)
	}
	if err == nil {
		e.standby.lastRoundTrip.Store(int64(time.Since(startedAt)))
	}
	for _, c := range commits {
		if err == nil && c.server == server {
			e.respond(c.outcome)
		} else {
			e.reportFailure(ctx, cmp.Or(err, store.ErrServerChanged))
			e.failJobs(errStandbyUnavailable, c.outcome.Jobs...)
		}
		e.standby.jobCapacity.Release(int64(len(c.outcome.Jobs)))
	}
}

// close returns once every job is answered. The workers must have stopped.
func (s *standbyWaiter) close() {
	close(s.commits)
	s.running.Wait()
}

// failUnconfirmableJobs keeps a batch from writing during an outage of the standby, when its
// reservations would use capacity although their callers get an error. It fails the jobs that
// need the standby, and returns an error if the others must be decided again without them.
func (a *attempt) failUnconfirmableJobs(decision *quota.Decision) error {
	if cause := a.outage.Load(); cause == nil || !a.standby.hasCommitted.Load() || !store.IsOutage(*cause) {
		return nil
	}
	immediate, delayed := splitOutcome(Outcome{Jobs: a.jobs, Decision: decision})
	switch {
	case len(delayed.Jobs) == 0:
		return nil
	case a.skipsAnyRead:
		return errMispredicted // A counter that was not read may refuse some of them.
	}
	a.jobs = immediate.Jobs
	a.failJobs(errStandbyUnavailable, delayed.Jobs...)
	return errJobsDeferred
}
