package report

import (
	"testing"
	"time"

	"github.com/ration/ration/internal/store"
)

func TestRollupIntervalGrowsOnlyUnderHighLoad(t *testing.T) {
	for name, c := range map[string]struct {
		backlog  store.RollupBacklog
		expected time.Duration
	}{
		"low load":         {store.RollupBacklog{ChargesPerSecond: 1000, LastRoundDuration: time.Second}, 0},
		"short rounds":     {store.RollupBacklog{ChargesPerSecond: 30_000, LastRoundDuration: 10 * time.Millisecond}, 0},
		"long rounds":      {store.RollupBacklog{ChargesPerSecond: 30_000, LastRoundDuration: 300 * time.Millisecond}, 6 * time.Second},
		"very long rounds": {store.RollupBacklog{ChargesPerSecond: 30_000, LastRoundDuration: 5 * time.Second}, 30 * time.Second},
		"clock set back":   {store.RollupBacklog{ChargesPerSecond: 30_000, LastRoundDuration: time.Second, OldestAt: time.Time{}.Add(time.Hour)}, 0},
		"overload":         {store.RollupBacklog{ChargesPerSecond: 30_000, LastRoundDuration: time.Minute}, time.Second},
	} {
		if interval := computeRollupInterval(c.backlog); interval != c.expected {
			t.Errorf("%s: the interval is %s, expected %s", name, interval, c.expected)
		}
	}
}
