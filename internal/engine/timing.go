package engine

import (
	"math/rand/v2"
	"sync"
	"time"

	"github.com/ration/ration/internal/quota"
)

// Timing records how a job spends its time, for its trace. It can be read at any time, because
// a caller that has cancelled does not wait for the job.
type Timing struct {
	mu       sync.Mutex
	snapshot TimingSnapshot
}

// TimingSnapshot describes a job's wait for capacity, and the latest batch attempt that included it.
type TimingSnapshot struct {
	WaitStartedAt time.Time // zero if the job has not waited for capacity
	WaitLimit     string    // the name of the limit that it last waited for
	IsWaiting     bool      // its latest decision was to wait

	QueuedAt       time.Time // the end of the wait, or else the time of Submit
	BatchStartedAt time.Time
	BatchEndedAt   time.Time // at the commit, before any wait for a standby
	BatchID        uint64
	BatchSize      int
	AttemptCount   int // zero if no batch has included the job
}

// GetSnapshot returns what has been recorded so far.
func (t *Timing) GetSnapshot() TimingSnapshot {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.snapshot
}

// recordTimings updates the jobs that have a Timing, after an attempt that returned decision and err.
func (a *attempt) recordTimings(decision *quota.Decision, err error) {
	batchID, now := rand.Uint64(), time.Now()
	for i, j := range a.jobs {
		if j.Timing == nil {
			continue
		}
		j.Timing.mu.Lock()
		s := &j.Timing.snapshot
		s.QueuedAt, s.BatchStartedAt, s.BatchEndedAt = j.Submitted, a.startedAt, now
		s.BatchID, s.BatchSize = batchID, len(a.jobs)
		s.AttemptCount++
		if s.IsWaiting = err == nil && decision.Results[i].IsWaiting(); s.IsWaiting {
			if s.WaitStartedAt.IsZero() {
				s.WaitStartedAt = now
			}
			if limit := decision.Results[i].Denial.Limit; limit != nil {
				s.WaitLimit = limit.Name
			}
		}
		j.Timing.mu.Unlock()
	}
}
