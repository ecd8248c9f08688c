// Package scan runs the jobs that read large parts of the history: audit, export, prune and
// simulation.
//
// A [Job] reads one page at a time, so it holds no snapshot for long (reader.go), and reads
// the next page while it processes one (pipeline.go). What it needs in another order goes
// through a [Sorter] on the replica's disk, so its memory does not grow with the history.
// It also reports its progress, and sleeps in proportion to the live calls (load.go).
package scan

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/sleep"
	"github.com/ration/ration/internal/store"
)

const (
	maxJobs = 4

	// At full load, all of a replica's jobs together work for one part in dutyCycleDivisor of
	// the time. While a job works, it and Postgres keep up to two cores busy.
	dutyCycleDivisor = 4
	// A job sleeps after it has worked for minWorkTime.
	minWorkTime = 20 * time.Millisecond
	// Time beyond maxWorkTime is assumed to be spent waiting for Postgres or for the caller.
	maxWorkTime = 500 * time.Millisecond
	// Reading the clock for every row would show in a CPU profile.
	rowsPerThrottle = 256

	progressInterval = 200 * time.Millisecond
	renewInterval    = store.LeaseDuration / 6
)

var errTooManyJobs = &quota.Error{
	Code: quota.Overloaded, Reason: "TOO_MANY_JOBS",
	Message: fmt.Sprintf("this replica is already running %d audits, exports, prunes or simulations: wait for one to end", maxJobs),
}

// Runner starts the jobs of one replica, and limits their number.
type Runner struct {
	store     *store.Store
	jobCount  atomic.Int32
	callCount atomic.Int64 // of the replica, since it started
}

// NewRunner returns a runner for jobs that read s.
func NewRunner(s *store.Store) *Runner { return &Runner{store: s} }

// Progress is how much of one stage a job has done.
type Progress struct {
	Stage       string
	Done, Total int64 // Total is an estimate, or zero if there is none
}

// Job is one running audit, export, prune or simulation. It is not safe for concurrent use.
type Job struct {
	Ctx   context.Context
	Store *store.Store
	// OnProgress receives the job's progress. An error ends the job.
	OnProgress func(Progress) error

	runner   *Runner
	progress Progress
	meter    loadMeter
	lease    *store.Lease // nil outside RunWithLease

	resumedAt, reportedAt, renewedAt time.Time
}

// StartJob returns a job that the caller must close, or an error if maxJobs are running.
func (r *Runner) StartJob(ctx context.Context, onProgress func(Progress) error) (*Job, error) {
	if r.jobCount.Add(1) > maxJobs {
		r.jobCount.Add(-1)
		return nil, errTooManyJobs
	}
	return &Job{Ctx: ctx, Store: r.store, OnProgress: onProgress, runner: r, resumedAt: time.Now()}, nil
}

// Close lets another job start.
func (j *Job) Close() { j.runner.jobCount.Add(-1) }

// RunWithLease calls read while a lease blocks every prune. It fails if the lease expired
// and a prune ran. The history before prunedBefore may be incomplete.
func (j *Job) RunWithLease(read func(prunedBefore dbtime.Time) error) error {
	lease, err := j.Store.AcquireLease(j.Ctx)
	if err != nil {
		return err
	}
	j.lease, j.renewedAt = lease, time.Now()
	defer func() {
		lease.Release(j.Ctx)
		j.lease = nil
	}()
	if err := read(lease.PrunedBefore); err != nil {
		return err
	}
	return lease.Renew(j.Ctx)
}

// BeginStage reports the start of a stage that has total rows, or zero if that is unknown.
func (j *Job) BeginStage(name string, total int64) error {
	j.progress, j.reportedAt = Progress{Stage: name, Total: total}, time.Now()
	return j.OnProgress(j.progress)
}

// BeginTableStage is [Job.BeginStage] for a stage that reads every row of table.
func (j *Job) BeginTableStage(name, table string) error {
	total, err := j.Store.EstimateRows(j.Ctx, table)
	if err != nil {
		return err
	}
	return j.BeginStage(name, total)
}

// CountRow is [Job.CountRows] for one row that took little work.
func (j *Job) CountRow() error {
	if j.progress.Done++; j.progress.Done%rowsPerThrottle != 0 {
		return nil
	}
	return j.Throttle()
}

// CountRows adds rowCount to the progress of the stage, and calls [Job.Throttle].
func (j *Job) CountRows(rowCount int64) error {
	j.progress.Done += rowCount
	return j.Throttle()
}

// Throttle sleeps in proportion to the load and to the time worked since the last sleep.
// It then renews the lease and reports the progress, if either is due.
func (j *Job) Throttle() error {
	workTime := time.Since(j.resumedAt)
	if workTime < minWorkTime {
		return nil
	}
	if err := j.sampleLoad(); err != nil {
		return err
	}
	sleepRatio := j.GetLoad() * float64(dutyCycleDivisor*j.runner.jobCount.Load()-1)
	if err := j.Sleep(time.Duration(sleepRatio * float64(min(workTime, maxWorkTime)))); err != nil {
		return err
	}
	if j.lease != nil && j.resumedAt.Sub(j.renewedAt) >= renewInterval {
		j.renewedAt = j.resumedAt
		if err := j.lease.Renew(j.Ctx); err != nil {
			return err
		}
	}
	if j.resumedAt.Sub(j.reportedAt) < progressInterval {
		return nil
	}
	j.reportedAt = j.resumedAt
	return j.OnProgress(j.progress)
}

// Sleep waits for d, which does not count as work. It fails if j.Ctx ends.
func (j *Job) Sleep(d time.Duration) error {
	sleep.For(j.Ctx, d)
	j.resumedAt = time.Now()
	return j.Ctx.Err()
}
