package scan

import (
	"testing"
	"time"

	"github.com/ration/ration/internal/store"
)

func TestLoadMeter(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		callCount             int64
		xidCount, ownXIDCount int
		expected              float64
	}{
		"background tasks":       {0, 20, 0, 0},
		"own transactions":       {0, 900, 880, 0},
		"local denials":          {2500, 0, 0, 0.5},
		"another replica":        {0, 300, 0, 0.25},
		"more than full load":    {60_000, 4000, 0, 1},
		"failover that lost ids": {0, -500, 0, 0},
	} {
		var m loadMeter
		startedAt, firstXID := time.Unix(1, 0), store.XID(1<<32-10) // The ids wrap around.
		m.addSample(startedAt, 7, firstXID)
		m.ownXIDCount = c.ownXIDCount
		if m.addSample(startedAt.Add(time.Second), 7+c.callCount, firstXID+store.XID(c.xidCount)); m.load != c.expected {
			t.Errorf("%s: the load is %v, expected %v", name, m.load, c.expected)
		}
	}
}
