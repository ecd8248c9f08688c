package engine

import (
	"slices"
	"sync"
	"time"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/quota"
)

const (
	// maxQueuedJobs is a fraction of a second of work, so that an overload is refused
	// quickly instead of being served late.
	maxQueuedJobs = 16384
	// maxQueuedForNewCalls leaves capacity for the calls that close a reservation. Those
	// report money that is already spent, and free what other calls wait for.
	maxQueuedForNewCalls = maxQueuedJobs * 3 / 4
	maxBatchSize         = 1024

	// A job whose row is locked is retried at this interval, until this timeout.
	deferInterval   = 50 * time.Millisecond
	deferTimeout    = 10 * time.Second
	maxDeferredJobs = maxQueuedJobs / 4

	// Much of a batch's cost does not depend on its size, so starting one whenever a worker
	// is idle would make batches small and the service slow. A second worker starts at a
	// size between these two.
	minOverlapSize = 24
	fullBatchSize  = 96
	maxBatchDelay  = 3 * time.Millisecond
)

// queue holds the jobs that wait for a worker. A single job starts at once as a batch of
// one, and batches grow by themselves while the workers are busy.
type queue struct {
	fallback *fallbackState

	mu            sync.Mutex
	isReady       sync.Cond
	jobs          []*Job
	busyCount     int // of workers
	deferredCount int
	isClosed      bool
	lastBatchSize int

	contention contentionDetector
	// While replicas contend, no batch starts until this many jobs are queued, or delayTimer fires.
	delayUntilSize int
	delayTimer     *time.Timer
}

func (q *queue) init(fallback *fallbackState) { q.fallback, q.isReady.L = fallback, &q.mu }

// CountQueued returns the number of jobs that wait for a worker.
func (e *Engine) CountQueued() int {
	e.queue.mu.Lock()
	defer e.queue.mu.Unlock()
	return len(e.queue.jobs)
}

// pushBack queues jobs, and returns those that it refuses, with their Result set.
func (q *queue) pushBack(jobs []*Job) (refused []*Job) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, j := range jobs {
		if err := q.checkCapacity(j.Call.Op); err != nil {
			j.Result = &quota.Result{Err: err}
			refused = append(refused, j)
		} else {
			q.jobs = append(q.jobs, j)
		}
	}
	q.wakeWorker()
	return refused
}

func (q *queue) checkCapacity(op quota.Op) error {
	switch {
	case q.isClosed:
		return errShuttingDown
	case op == quota.Expire: // maxQueuedExpiries bounds these.
		return nil
	case len(q.jobs) >= maxQueuedJobs, len(q.jobs) >= maxQueuedForNewCalls && (op == quota.Reserve || op == quota.GetStatus || op == quota.GetReservation):
		return errQueueFull
	}
	return nil
}

// pushFront queues jobs ahead of all others. It reports false if the queue is closed.
func (q *queue) pushFront(jobs []*Job) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.isClosed {
		q.jobs = slices.Insert(q.jobs, 0, jobs...)
		q.wakeWorker()
	}
	return !q.isClosed
}

// pushDeferred queues jobs after deferInterval, and returns those that it refuses.
func (q *queue) pushDeferred(jobs []*Job) (refused []*Job) {
	var deferred []*Job
	now := time.Now()
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, j := range jobs {
		if j.deferredAt.IsZero() {
			j.deferredAt = now
		}
		// An expiry comes due again, and deferring it would delay those of other users.
		if q.isClosed || j.Call.Op == quota.Expire || q.deferredCount >= maxDeferredJobs || now.Sub(j.deferredAt) > deferTimeout {
			refused = append(refused, j)
			continue
		}
		deferred = append(deferred, j)
		q.deferredCount++
	}
	time.AfterFunc(deferInterval, func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		q.deferredCount -= len(deferred)
		q.jobs = append(q.jobs, deferred...)
		q.isReady.Broadcast()
	})
	return refused
}

// popBatch waits for a batch, and returns nil once the queue is closed and empty. The
// worker calls finishBatch after each batch.
func (q *queue) popBatch() []*Job {
	q.mu.Lock()
	defer q.mu.Unlock()
	for !q.shouldStartBatch() {
		if q.isClosed && len(q.jobs)+q.busyCount+q.deferredCount == 0 {
			return nil
		}
		q.isReady.Wait()
	}
	size := min(len(q.jobs), maxBatchSize)
	batch := slices.Clone(q.jobs[:size])
	q.jobs = slices.Delete(q.jobs, 0, size)
	q.busyCount++
	q.lastBatchSize, q.delayUntilSize = size, 0
	q.wakeWorker()
	return batch
}

// popAll empties the queue. The caller is a worker that is running a batch.
func (q *queue) popAll() (jobs []*Job) {
	q.mu.Lock()
	defer q.mu.Unlock()
	jobs, q.jobs = q.jobs, nil
	return jobs
}

func (q *queue) finishBatch() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.busyCount--
	if q.isClosed {
		q.isReady.Broadcast()
	}
}

func (q *queue) close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.isClosed = true
	q.isReady.Broadcast()
}

func (q *queue) wakeWorker() {
	if q.busyCount < workerCount && q.shouldStartBatch() {
		q.isReady.Signal()
	}
}

func (q *queue) shouldStartBatch() bool {
	switch size := len(q.jobs); {
	case size == 0 || size < q.delayUntilSize:
		return false
	case q.busyCount == 0:
		return true
	case q.contention.isContended:
		return size >= fullBatchSize && q.fallback.mayOverlapBatches()
	default:
		return size >= min(max(q.lastBatchSize*3/4, minOverlapSize), fullBatchSize) && q.fallback.mayOverlapBatches()
	}
}

// observeCommit is called after a batch of jobCount jobs has committed, and before they are
// answered. If replicas contend for a row, a busy one delays its next batch until as many
// jobs have arrived again. Postgres runs the others' batches meanwhile, and fewer, larger
// batches leave it more time for all of them.
func (q *queue) observeCommit(jobCount int, counters []*counter.Counter) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.contention.observe(counters); !q.contention.isContended || jobCount < minOverlapSize {
		return
	}
	q.delayUntilSize = min(len(q.jobs)+jobCount, fullBatchSize)
	if q.delayTimer == nil {
		q.delayTimer = time.AfterFunc(maxBatchDelay, q.endDelay)
	} else {
		q.delayTimer.Reset(maxBatchDelay)
	}
}

func (q *queue) endDelay() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.delayUntilSize = 0
	q.wakeWorker()
}

// contentionDetector detects that other replicas write a counter of this one: its total
// changes between two consecutive batches.
type contentionDetector struct {
	key         counter.Key
	total       int64
	isContended bool
}

// observe compares the last counter of a committed batch. In lock order, that is a counter
// of several users if the batch has one.
func (d *contentionDetector) observe(counters []*counter.Counter) {
	if len(counters) == 0 {
		d.isContended = false
		return
	}
	c := counters[len(counters)-1]
	outcome := c.GetOutcome()
	*d = contentionDetector{c.Key, outcome.TotalAfter, d.key == c.Key && d.total != outcome.TotalBefore}
}
