// Package report answers the queries of `ration top`, `ration explain` and the dashboard:
// who spent the most, how full the limits are, and why a user was refused.
//
// Calls pay almost nothing for this. A background rollup sums their charges (rollup.go), and
// their refusals are counted in memory and written once a second (refusals.go).
package report

import (
	"context"
	"log/slog"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/ration/ration/internal/periodic"
	"github.com/ration/ration/internal/store"
)

const (
	// maxConcurrentQueries leaves the store's other connections to the calls.
	maxConcurrentQueries = 2
	queryTimeout         = 20 * time.Second

	taskInterval = time.Second
	taskTimeout  = 30 * time.Second
)

// Reporter runs the queries and background tasks of one replica. Any number may share a store.
type Reporter struct {
	store   *store.Store
	log     *slog.Logger
	queries *semaphore.Weighted
	tasks   *periodic.Group // nil before Start

	nextFullScanAt atomic.Pointer[time.Time] // of the rollup queue; nil means now
	rollupLag      atomic.Int64              // a time.Duration

	refusals refusalBuffer
	flushMu  sync.Mutex
}

// New returns a reporter that runs no background tasks until [Reporter.Start].
func New(s *store.Store, log *slog.Logger) *Reporter {
	return &Reporter{store: s, log: log, queries: semaphore.NewWeighted(maxConcurrentQueries)}
}

// Start starts the background tasks.
func (r *Reporter) Start(ctx context.Context) {
	r.tasks = periodic.NewGroup(ctx)
	r.startTask(r.runRollup, rollupTimeout, "the rollup of charges failed, so reports lag until a retry succeeds")
	r.startTask(r.deleteOldRefusals, taskTimeout, "deleting old refusals failed, and will be retried")
	r.startTask(func(ctx context.Context) (time.Duration, error) {
		return taskInterval, r.flushRefusals(ctx, maxRowsPerFlush)
	}, taskTimeout, "writing refusals failed, and will be retried")
}

func (r *Reporter) startTask(run func(context.Context) (delay time.Duration, err error), timeout time.Duration, failureMessage string) {
	r.tasks.StartPacedTask(periodic.PacedTask{
		InitialDelay: taskInterval, RetryDelay: taskInterval, Log: r.log, FailureMessage: failureMessage,
		Run: func(ctx context.Context) (time.Duration, error) {
			ctx, cancel := context.WithTimeout(ctx, timeout)
			defer cancel()
			return run(ctx)
		},
	})
}

// Close stops the background tasks, and writes the refusals that are still in memory.
func (r *Reporter) Close() {
	if r.tasks != nil {
		r.tasks.Stop()
	}
	if err := r.flushRefusals(context.Background(), math.MaxInt); err != nil {
		r.log.Warn("writing refusals at shutdown failed, so ration.denials lacks them", "error", err)
	}
}

// runRead calls read, with a timeout, once fewer than maxConcurrentQueries are running.
func (r *Reporter) runRead(ctx context.Context, read func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	if err := r.queries.Acquire(ctx, 1); err != nil {
		return err
	}
	defer r.queries.Release(1)
	_ = r.flushRefusals(ctx, maxRowsPerFlush) // The background task retries, and logs a failure.
	return read(ctx)
}

// runQuery brings the sums up to date as far as that is quick, and calls query. It
// returns the age of the oldest charge that they still lack.
func (r *Reporter) runQuery(ctx context.Context, query func(context.Context) error) (lag time.Duration, err error) {
	err = r.runRead(ctx, func(ctx context.Context) (err error) {
		if lag, err = r.drainBacklog(ctx); err != nil {
			return err
		}
		return query(ctx)
	})
	return lag, err
}
