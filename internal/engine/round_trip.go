package engine

import (
	"context"
	"time"

	"github.com/ration/ration/internal/periodic"
)

const (
	roundTripInterval = 10 * time.Second
	// maxRoundTrip is the longest round trip to Postgres that causes no warning. A batch that
	// locks rows holds them for one round trip, so a distant replica slows all the others.
	maxRoundTrip = 10 * time.Millisecond
	// A busy machine can delay one measurement, so the warning needs several in a row.
	slowMeasurementsToWarn = 5
	remeasureDelay         = 200 * time.Millisecond
)

// GetRoundTrip returns the latest measurement of the round trip to Postgres, or zero before the first.
func (e *Engine) GetRoundTrip() time.Duration { return time.Duration(e.roundTrip.Load()) }

// startMeasuringRoundTrip measures repeatedly, because a failover can move the primary. It logs
// a round trip above maxRoundTrip once.
func (e *Engine) startMeasuringRoundTrip() {
	slowCount, hasWarned := 0, false
	e.tasks.StartPacedTask(periodic.PacedTask{Run: func(ctx context.Context) (time.Duration, error) {
		queryCtx, cancel := context.WithTimeout(ctx, attemptTimeout)
		defer cancel()
		roundTrip, err := e.store.MeasureRoundTrip(queryCtx)
		if err == nil { // expireOrProbe reports outages.
			e.roundTrip.Store(int64(roundTrip))
		}
		if err != nil || roundTrip <= maxRoundTrip || hasWarned {
			slowCount = 0
		} else if slowCount++; slowCount < slowMeasurementsToWarn {
			return remeasureDelay, nil
		} else {
			hasWarned = true
			e.log.WarnContext(ctx, "Postgres is far from this replica, which slows the calls of every replica: run it in the primary's region",
				"round_trip", roundTrip.Round(100*time.Microsecond).String(), "max_round_trip", maxRoundTrip.String())
		}
		return roundTripInterval, nil
	}})
}
