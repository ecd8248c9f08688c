package engine

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

// retryTimeout bounds the attempts at one batch. It is longer than it takes to end the
// session of a frozen replica.
const retryTimeout = 5 * time.Second

// safeguards is a set of measures, each of which makes a batch slower and less likely to fail.
// No safeguard is needed for a correct result.
type safeguards uint8

const (
	// createCounters inserts the missing rows among the counters whose read is skipped.
	createCounters safeguards = 1 << iota
	// readCounters reads every counter, and the clock.
	readCounters
	// readHistory reads the reservation of every call. Otherwise a Reserve is assumed to be
	// new, and a reservation that this replica made is assumed to be unchanged.
	readHistory
	// useOneWorker keeps the replica's batches from overlapping.
	useOneWorker
	// lockCounters locks the counters before it reads them.
	lockCounters
	// skipLocked is lockCounters, but defers the jobs whose per-user counter is locked.
	skipLocked
)

// The causes of a failed attempt, besides those of package store.
var (
	errMispredicted = errors.New("a skipped read affected the decision")
	errStaleRules   = errors.New("the rules changed while the batch was read")
	errWindowEnded  = errors.New("a window ended while the batch was read")
	errJobsDeferred = errors.New("a counter of some jobs is locked")
	errTooLarge     = errors.New("the batch needs too many counters or policy versions")
	errPanicked     = errors.New("panic")
)

// retryRule says what follows an attempt that failed without writing anything.
type retryRule struct {
	cause    error
	ifMode   safeguards // the rule applies only if the attempt had all of these
	split    bool       // run each half of the batch by itself, in place of a retry
	retry    safeguards // added for the retry, which always has readCounters too
	fallback safeguards // added for the next batches; see fallbackState
}

// retryRules is searched in order. If no rule matches, the jobs fail.
var retryRules = []retryRule{
	{cause: errMispredicted, fallback: readCounters},
	{cause: store.ErrOutOfDate},
	{cause: errStaleRules},
	{cause: store.ErrStaleAccounts},
	{cause: errWindowEnded},
	{cause: errJobsDeferred},
	{cause: store.ErrDuplicate, retry: readHistory, fallback: readHistory},
	{cause: store.ErrLocked, retry: skipLocked, fallback: skipLocked | useOneWorker},

	// A violated constraint is both ErrInvalidData and ErrConflict. If nothing that was read can be
	// stale, it is the fault of one call.
	{cause: store.ErrInvalidData, ifMode: lockCounters | readHistory, split: true},
	// The retry reads the history, because a Settle on another replica can look like a
	// conflict. The first conflict may be between this replica's workers; the next is not.
	{cause: store.ErrConflict, ifMode: useOneWorker, retry: lockCounters | readHistory, fallback: useOneWorker | lockCounters},
	{cause: store.ErrConflict, retry: lockCounters | readHistory, fallback: useOneWorker},

	{cause: store.ErrInvalidData, split: true},
	{cause: errTooLarge, split: true},
	{cause: errPanicked, split: true},
}

// findRetryRule returns the first rule that matches, or nil.
func findRetryRule(err error, mode safeguards) *retryRule {
	for i := range retryRules {
		if rule := &retryRules[i]; errors.Is(err, rule.cause) && mode&rule.ifMode == rule.ifMode {
			return rule
		}
	}
	return nil
}

// isTransient reports whether err is the result of contention, and so says nothing about
// the health of the database.
func isTransient(err error) bool {
	rule := findRetryRule(err, 0)
	return rule != nil && !rule.split
}

func (e *Engine) runWorker(ctx context.Context) {
	for jobs := e.queue.popBatch(); jobs != nil; jobs = e.queue.popBatch() {
		e.runBatch(ctx, jobs)
		e.queue.finishBatch()
	}
}

// runBatch makes attempts until each job is answered or deferred.
func (e *Engine) runBatch(ctx context.Context, jobs []*Job) {
	startedAt := time.Now()
	mode := e.fallback.startBatch(startedAt)
	for now := startedAt; ; now = time.Now() {
		a := attempt{Engine: e, jobs: e.failCancelledJobs(jobs, now), mode: mode, startedAt: now}
		if len(a.jobs) == 0 {
			return
		}
		err := a.run(ctx)
		if err == nil {
			return
		}
		jobs = a.jobs
		switch rule := findRetryRule(err, mode); {
		case rule != nil && rule.split:
			e.splitBatch(ctx, jobs, err)
			return
		case rule == nil || time.Since(startedAt) > retryTimeout:
			e.failBatch(ctx, jobs, err)
			return
		default:
			mode |= readCounters | rule.retry
			e.fallback.enable(rule.fallback)
		}
	}
}

// failCancelledJobs answers the jobs whose callers have left, and returns the others.
func (e *Engine) failCancelledJobs(jobs []*Job, now time.Time) []*Job {
	return slices.DeleteFunc(jobs, func(j *Job) bool {
		err := j.checkCancelled(now)
		if err != nil {
			e.failJobs(err, j)
		}
		return err != nil
	})
}

// splitBatch runs each half by itself, so that one bad call never fails another.
func (e *Engine) splitBatch(ctx context.Context, jobs []*Job, cause error) {
	if len(jobs) == 1 {
		e.log.ErrorContext(ctx, "a call could not be stored", "call", jobs[0].Call.Op, "reservation", jobs[0].Call.ID, "error", cause)
		e.failJobs(errInternal, jobs...)
		return
	}
	half := len(jobs) / 2
	e.runBatch(ctx, jobs[:half])
	e.runBatch(ctx, jobs[half:])
}

// failBatch answers the jobs of a batch that will not be retried.
func (e *Engine) failBatch(ctx context.Context, jobs []*Job, cause error) {
	e.reportFailure(ctx, cause)
	if errors.Is(cause, context.DeadlineExceeded) {
		// Each queued batch would otherwise wait as long for the same result.
		jobs = append(slices.Clip(jobs), e.queue.popAll()...)
	}
	e.failJobs(convertBatchError(cause), jobs...)
}

// convertBatchError returns what a call is told about the failure of its batch.
func convertBatchError(cause error) *quota.Error {
	err, isCallError := errors.AsType[*quota.Error](cause)
	switch {
	case isCallError:
	case errors.Is(cause, store.ErrLocked):
		err = errRowLocked
	case errors.Is(cause, store.ErrSchemaNewer):
		err = errSchemaNewer
	case store.IsOutage(cause), isTransient(cause):
		err = errDatabaseUnavailable
	default:
		err = errDatabaseError
	}
	return err
}

func (s safeguards) getLocking() store.Locking {
	switch {
	case s&skipLocked != 0:
		return store.SkipLocked
	case s&lockCounters != 0:
		return store.Locked
	}
	return store.Unlocked
}

// fallbackBatchCounts is for how many batches each safeguard stays on. A failed attempt
// costs a whole batch, and a safeguard only a fraction of one.
var fallbackBatchCounts = [...]struct {
	safeguard safeguards
	count     int64
}{{createCounters, 64}, {readCounters, 8}, {readHistory, 16}, {useOneWorker, 512}, {lockCounters, 32}}

// skipLockedDuration is how long skipLocked stays on, unless watchLocks still finds a lock
// holder. Always skipping would starve a busy user whose calls reach several replicas.
const skipLockedDuration = time.Second

// fallbackState holds the safeguards with which new batches start.
type fallbackState struct {
	batchCount      atomic.Int64
	lastBatch       [len(fallbackBatchCounts)]atomic.Int64 // by safeguard: the last batch that has it
	skipLockedUntil atomic.Int64                           // in Unix nanoseconds
}

func (f *fallbackState) enable(s safeguards) {
	for i, entry := range fallbackBatchCounts {
		if s&entry.safeguard != 0 {
			f.lastBatch[i].Store(f.batchCount.Load() + entry.count)
		}
	}
	if s&skipLocked != 0 {
		f.skipLockedUntil.Store(time.Now().Add(skipLockedDuration).UnixNano())
	}
}

// startBatch counts a batch, and returns its safeguards.
func (f *fallbackState) startBatch(now time.Time) safeguards {
	s := f.getSafeguards(f.batchCount.Add(1))
	if f.isSkippingLocked(now) {
		s |= skipLocked
	}
	return s
}

func (f *fallbackState) getSafeguards(batchNumber int64) (s safeguards) {
	for i, entry := range fallbackBatchCounts {
		if batchNumber <= f.lastBatch[i].Load() {
			s |= entry.safeguard
		}
	}
	return s
}

func (f *fallbackState) isSkippingLocked(now time.Time) bool {
	return now.UnixNano() < f.skipLockedUntil.Load()
}

// mayOverlapBatches reports whether the next batch may start while another is running.
func (f *fallbackState) mayOverlapBatches() bool {
	return f.getSafeguards(f.batchCount.Load()+1)&useOneWorker == 0
}
