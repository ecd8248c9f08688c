// Package engine executes calls in batches. It is the only code that changes a counter
// while calls are served.
//
// [Engine.Submit] adds jobs to a queue (queue.go). A worker takes all that are queued, and
// runs them as one batch: plan, load, decide, commit, respond (batch.go). Loading skips the
// reads whose results it can predict, and the commit checks those predictions
// (speculation.go). If an attempt fails, one table says how to retry it (retry.go). If
// Postgres has a synchronous standby, the responses wait for it (standby.go).
//
// Background tasks expire reservations, delete old counters and watch the database
// (tasks.go, readiness.go). Any number of engines may share one store.
package engine

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ration/ration/internal/periodic"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
	"github.com/ration/ration/internal/waitqueue"
)

// workerCount lets one batch be decided while another is written.
const workerCount = 2

// Engine executes the calls of one replica.
type Engine struct {
	store     *store.Store
	log       *slog.Logger
	observers []Observer

	queue       queue
	waitQueues  *waitqueue.Queues
	waiterCount atomic.Int64 // unanswered jobs that have a waiter; at zero, batches bypass waitQueues

	speculator    speculator
	fallback      fallbackState
	timelineLocks keyedMutex
	standby       standbyWaiter

	rules      atomic.Pointer[quota.Rules] // nil while the stored policy cannot be read
	rulesMu    sync.Mutex                  // held during a reload
	outage     atomic.Pointer[error]       // why the replica is not ready, or nil
	roundTrip  atomic.Int64                // to Postgres, in nanoseconds
	lastLogged atomic.Int64                // see logFault

	tasks   *periodic.Group
	workers sync.WaitGroup
}

// Start loads the rules, and starts the workers and the background tasks. ctx covers only the start.
func Start(ctx context.Context, st *store.Store, log *slog.Logger, observers ...Observer) (*Engine, error) {
	e := &Engine{store: st, log: log, observers: observers}
	e.queue.init(&e.fallback)
	e.waitQueues = waitqueue.New(waitExecutor{e})
	e.speculator.init()
	e.fallback.enable(createCounters)
	e.timelineLocks.init()
	if err := e.reloadRules(ctx, nil); err != nil {
		if _, ok := errors.AsType[*quota.Error](err); !ok {
			return nil, err
		}
		// The replica must start, so that `ration policy apply` can replace the policy.
		log.ErrorContext(ctx, "calls fail until a policy is applied", "error", err)
	}
	e.startBarriers(context.WithoutCancel(ctx))
	for range workerCount {
		e.workers.Go(func() { e.runWorker(context.WithoutCancel(ctx)) })
	}
	e.startTasks(ctx)
	if st.IsOnStandby() {
		e.startOnStandby(ctx)
	}
	return e, nil
}

// Close answers the jobs that are queued, and refuses any more.
func (e *Engine) Close() {
	e.StopWaiting()
	e.tasks.Stop()
	e.queue.close()
	e.workers.Wait()
	e.standby.close()
}

// reloadRules replaces stale, unless another goroutine already has.
func (e *Engine) reloadRules(ctx context.Context, stale *quota.Rules) error {
	e.rulesMu.Lock()
	defer e.rulesMu.Unlock()
	if e.rules.Load() != stale {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, retryTimeout) // The workers may be waiting for rulesMu.
	defer cancel()
	rules, now, err := e.store.LoadRules(ctx)
	if err != nil {
		return err
	}
	e.rules.Store(rules)
	e.speculator.clock.observe(now)
	return nil
}

// GetZoneVersion returns the release of the time zone data by which the engine decides
// calls. It is empty while the stored policy cannot be read.
func (e *Engine) GetZoneVersion() string {
	if rules := e.rules.Load(); rules != nil {
		return rules.ZoneVersion
	}
	return ""
}

// Job is a call with the means to deliver its result.
type Job struct {
	Call     *quota.Call
	Deadline time.Time // a job that has not started by then is not run; zero for none
	Tag      uint64    // opaque to the engine; a stream stores the call's id in it
	// Done is called once, after Result is set. It delays other jobs, so it must not block.
	Done   func(*Job)
	Result *quota.Result

	Submitted time.Time // when the engine last queued it
	Timing    *Timing   // nil unless the job is traced

	isCancelled atomic.Bool
	waiter      atomic.Pointer[waitqueue.Waiter] // nil unless it is a Reserve with a wait
	deferredAt  time.Time                        // when it first needed a locked row
}

// Cancel keeps the job from running, unless it has started, and ends its wait.
func (j *Job) Cancel() {
	j.isCancelled.Store(true)
	if w := j.waiter.Load(); w != nil {
		w.Cancel()
	}
}

// checkCancelled returns the context error that the job's caller has got, if any.
func (j *Job) checkCancelled(now time.Time) error {
	switch {
	case j.isCancelled.Load():
		return context.Canceled
	case !j.Deadline.IsZero() && now.After(j.Deadline):
		return context.DeadlineExceeded
	}
	return nil
}

// Submit queues jobs whose calls have passed [quota.Call.Prepare]. A job's Done may be
// called before Submit returns.
func (e *Engine) Submit(jobs ...*Job) {
	now := time.Now()
	for _, j := range jobs {
		if j.Submitted = now; j.Call.Wait > 0 && j.Call.Op == quota.Reserve {
			e.addWaiter(j)
		}
	}
	for _, refused := range e.queue.pushBack(jobs) {
		e.failJobs(refused.Result.Err, refused)
	}
}

// Do validates and executes one call. If ctx ends first, the call may still take effect,
// but a Reserve that has no request id is then refunded.
func (e *Engine) Do(ctx context.Context, call *quota.Call) (*quota.Result, error) {
	return e.DoTimed(ctx, call, nil)
}

// DoTimed is Do, and fills timing unless it is nil.
func (e *Engine) DoTimed(ctx context.Context, call *quota.Call, timing *Timing) (*quota.Result, error) {
	if err := call.Prepare(); err != nil {
		return nil, err
	}
	done := make(chan struct{})
	job := &Job{Call: call, Timing: timing, Done: func(*Job) { close(done) }}
	e.Submit(job)
	select {
	case <-done:
		if ctx.Err() == nil {
			return job.Result, job.Result.Err
		}
	case <-ctx.Done():
		job.Cancel()
	}
	if call.Op == quota.Reserve && call.RequestID == "" {
		go func() {
			// Without a request id, the caller can never find the reservation to close it.
			if <-done; job.Result.Err == nil && job.Result.Denial == nil {
				e.Submit(&Job{Call: &quota.Call{Op: quota.Refund, ID: call.ID, Actor: call.Actor}, Done: func(*Job) {}})
			}
		}()
	}
	return nil, ctx.Err()
}

// Outcome is the result of some jobs: a committed decision, or one error for all of them.
type Outcome struct {
	Jobs []*Job
	// Decision has a result for each job; one that IsWaiting is not final. It is nil if Err is set.
	Decision *quota.Decision
	Err      error
}

// Observer is called with each outcome, just before its jobs are answered. It is called
// concurrently and delays the responses, so it must be quick and must not modify the outcome.
type Observer func(Outcome)

// respond notifies the observers of outcome, and answers its jobs.
func (e *Engine) respond(outcome Outcome) {
	for _, observe := range e.observers {
		observe(outcome)
	}
	for i, j := range outcome.Jobs {
		var result *quota.Result
		if outcome.Err != nil {
			result = &quota.Result{Err: outcome.Err}
		} else {
			result = &outcome.Decision.Results[i]
		}
		if w := j.waiter.Load(); w != nil {
			if result = e.filterWaiterResult(w, result); result == nil {
				continue
			}
		}
		j.Result = result
		j.Done(j)
	}
}

func (e *Engine) failJobs(err error, jobs ...*Job) {
	if len(jobs) > 0 {
		e.respond(Outcome{Jobs: jobs, Err: err})
	}
}

// The errors that the engine itself gives to calls.
var (
	errQueueFull = &quota.Error{
		Code: quota.Overloaded, Reason: "QUEUE_FULL",
		Message: "the server has more calls waiting than it can serve, and did not run this one: slow down, or add replicas",
	}
	errShuttingDown = &quota.Error{
		Code: quota.Unavailable, Reason: "SHUTTING_DOWN",
		Message: "the server is shutting down, and did not run this call: repeat it",
	}
	errDatabaseUnavailable = &quota.Error{
		Code: quota.Unavailable, Reason: "DATABASE_UNAVAILABLE",
		Message: "Postgres did not answer, so the outcome is unknown: repeat the call",
	}
	errDatabaseError = &quota.Error{
		Code: quota.Internal, Reason: "DATABASE_ERROR",
		Message: "Postgres rejected this call's transaction: the server's log has the error",
	}
	errSchemaNewer = &quota.Error{Code: quota.Unavailable, Reason: "SCHEMA_NEWER", Message: store.ErrSchemaNewer.Error()}
	errRowLocked   = &quota.Error{
		Code: quota.Unavailable, Reason: "ROW_LOCKED",
		Message: "another Postgres session keeps a counter of this call locked: end its transaction, and repeat the call",
	}
	errInternal = &quota.Error{
		Code: quota.Internal, Reason: "INTERNAL",
		Message: "this call could not be stored, and changed nothing: see the server's log",
	}
)
