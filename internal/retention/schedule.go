package retention

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/periodic"
	"github.com/ration/ration/internal/scan"
	"github.com/ration/ration/internal/store"
)

const (
	day = 24 * time.Hour

	// MinPeriod is the shortest retention period. A pruned call's request id counts as new, and a
	// late Settle of it fails, so the period must outlast every caller's retries.
	MinPeriod = day

	checkInterval = time.Minute
	renewInterval = store.LeaseDuration / 6
	// scheduledActor is the actor of a scheduled prune in ration.events.
	scheduledActor = "ration"
)

// CheckPeriod returns an error if period is too short for a [Scheduler].
func CheckPeriod(period time.Duration) error {
	if period < MinPeriod {
		return fmt.Errorf("the retention period %s is shorter than 1d: a retry of a pruned call would be charged again", period)
	}
	return nil
}

// Scheduler prunes each UTC day once all of it is older than Period. Whole days keep the sums
// equal to the history that remains. Every replica can run one: a claim in the database selects
// the one that prunes, and expires if that replica stops.
type Scheduler struct {
	Period time.Duration // must pass [CheckPeriod]
	Store  *store.Store
	Runner *scan.Runner
	Log    *slog.Logger
}

// Start calls [Scheduler.PruneIfDue] at once, and then every checkInterval.
func (s *Scheduler) Start(tasks *periodic.Group) {
	tasks.StartPacedTask(periodic.PacedTask{
		Run:        func(ctx context.Context) (time.Duration, error) { return checkInterval, s.PruneIfDue(ctx) },
		RetryDelay: checkInterval, Log: s.Log, FailureMessage: "could not prune the history that is older than the retention period",
	})
}

// PruneIfDue prunes, unless the current cutoff has been pruned or another replica is pruning.
func (s *Scheduler) PruneIfDue(ctx context.Context) error {
	now, err := s.Store.ReadClock(ctx)
	if err != nil {
		return err
	}
	before := dbtime.FromStd(now.ToStd().Add(-s.Period).Truncate(day))
	if before <= 0 {
		return nil // No call is from before the Unix epoch.
	}
	if isClaimed, err := s.Store.ClaimRetention(ctx, before); !isClaimed {
		return err
	}
	startedAt := time.Now()
	renewedAt := startedAt
	summary, err := Prune(ctx, s.Runner, Options{Before: before, Actor: scheduledActor, DeletesRecentSums: true}, func(scan.Progress) error {
		if time.Since(renewedAt) < renewInterval {
			return nil
		}
		renewedAt = time.Now()
		return s.Store.RenewRetention(ctx)
	})
	if err != nil {
		return err
	}
	s.Log.InfoContext(ctx, "pruned", "before", before.ToStd(), "reservations", summary.Reservations, "counters", summary.Counters,
		"other_rows", summary.OtherRows, "kept_damaged", summary.KeptDamaged, "duration", time.Since(startedAt).Round(time.Millisecond).String())
	return s.Store.CompleteRetention(ctx, before)
}
