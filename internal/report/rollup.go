package report

import (
	"context"
	"time"

	"github.com/ration/ration/internal/sleep"
	"github.com/ration/ration/internal/store"
)

// This file decides when the rollup runs. Its cost grows with the distinct users and labels
// of a round, and hardly with the charges, so under high load the rounds are less frequent.

const (
	// Summing fewer charges a second than highLoadCharges takes a few percent of a core.
	highLoadCharges = 2000
	// Under high load, the interval between rounds is intervalFactor times the duration of the
	// last one, unless a charge would then take longer than maxRollupLag to reach the sums.
	intervalFactor = 20
	maxRollupLag   = 35 * time.Second
	// rollupTimeout allows for the largest round on a slow disk.
	rollupTimeout = 2 * time.Minute

	// A query starts no round after it has waited for maxDrainTime.
	maxDrainTime      = 2 * time.Second
	drainPollInterval = 10 * time.Millisecond

	// A task that yields sleeps yieldFactor times as long as it worked, so it uses 2% of the time.
	yieldFactor         = 49
	maxFullScanInterval = 2 * time.Minute
	cleanupInterval     = 10 * time.Minute
)

// computeRollupInterval returns the age that the backlog must reach before the next round.
// It is zero unless the rollup must leave the CPU to the calls.
func computeRollupInterval(b store.RollupBacklog) time.Duration {
	interval := intervalFactor * b.LastRoundDuration
	// After the clock is set back, the rows look recent and do not age, even if no call arrives.
	isClockSetBack := b.OldestAt.Sub(b.Now) > taskInterval
	if b.ChargesPerSecond < highLoadCharges || isClockSetBack || interval <= taskInterval {
		return 0
	}
	return max(taskInterval, min(interval, maxRollupLag-b.LastRoundDuration))
}

// readBacklog scans the whole queue, which finds delayed commits too, unless a recent full scan
// was slow. That happens when someone's open snapshot keeps the deleted rows in the queue.
func (r *Reporter) readBacklog(ctx context.Context) (store.RollupBacklog, error) {
	startedAt, nextFullScanAt := time.Now(), r.nextFullScanAt.Load()
	isFullScan := nextFullScanAt == nil || startedAt.After(*nextFullScanAt)
	backlog, err := r.store.GetRollupBacklog(ctx, isFullScan)
	if err != nil {
		return backlog, err
	}
	if isFullScan {
		r.nextFullScanAt.Store(new(time.Now().Add(min(yieldFactor*time.Since(startedAt), maxFullScanInterval))))
	}
	r.rollupLag.Store(int64(backlog.GetAge()))
	return backlog, nil
}

// GetRollupLag returns the age that the oldest charge outside the sums had at the last check.
func (r *Reporter) GetRollupLag() time.Duration { return time.Duration(r.rollupLag.Load()) }

// runRollup runs a round if one is due.
func (r *Reporter) runRollup(ctx context.Context) (delay time.Duration, err error) {
	backlog, err := r.readBacklog(ctx)
	if age := backlog.GetAge(); err != nil || age == 0 || age < computeRollupInterval(backlog) {
		return taskInterval, err
	}
	isDone, err := r.store.RunRollup(ctx, backlog.OldestAt)
	if isDone && backlog.GetAge() > maxRollupLag {
		return 0, err // One round may not have emptied the queue.
	}
	return taskInterval, err
}

// drainBacklog runs the rollup until the sums have the charges that were queued before the
// call. If that would slow the calls or take too long, it returns the age of the backlog.
//
// ctx must have a deadline. A round is interrupted halfway to it, which leaves time for the
// query, and the background task resumes that round.
func (r *Reporter) drainBacklog(ctx context.Context) (lag time.Duration, err error) {
	queryDeadline, _ := ctx.Deadline()
	roundTimeout := time.Until(queryDeadline) / 2
	roundCtx, cancel := context.WithTimeout(ctx, roundTimeout)
	defer cancel()
	deadline := time.Now().Add(min(maxDrainTime, roundTimeout))
	backlog, err := r.readBacklog(ctx)
	for calledAt := backlog.Now; err == nil && backlog.GetAge() > 0 && !backlog.OldestAt.After(calledAt); backlog, err = r.readBacklog(ctx) {
		if computeRollupInterval(backlog) > 0 || time.Now().After(deadline) {
			return backlog.GetAge(), nil
		}
		if isDone, err := r.store.RunRollup(roundCtx, backlog.OldestAt); err != nil {
			return backlog.GetAge(), nil //nolint:nilerr // The query reports its lag, and the background task logs the error.
		} else if !isDone {
			sleep.For(ctx, drainPollInterval)
		}
	}
	return 0, err
}

func (r *Reporter) deleteOldRefusals(ctx context.Context) (delay time.Duration, err error) {
	startedAt := time.Now()
	if hasMore, err := r.store.DeleteOldRefusals(ctx); !hasMore {
		return cleanupInterval, err
	}
	return yieldFactor * time.Since(startedAt), nil
}
