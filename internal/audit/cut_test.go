package audit

import (
	"testing"
	"time"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/scan"
	"github.com/ration/ration/internal/store"
)

func TestCutHandlesTransactionIDWraparound(t *testing.T) {
	t.Parallel()
	now := dbtime.FromStd(time.Date(2026, time.March, 10, 12, 0, 0, 0, time.UTC))
	c := cut{startedAt: now}
	c.addPage(scan.SlotKey{}, new(store.Snapshot)) // taken just as the ids wrapped to zero
	for _, event := range []struct {
		age      time.Duration
		writer   store.XID
		expected bool
	}{
		{time.Second, 1<<32 - 5, true},
		{time.Second, 5, false},
		{30 * 24 * time.Hour, 5, true}, // from before the previous wraparound
	} {
		s := &store.StoredEvent{At: now.Add(-event.age), Writer: event.writer}
		if actual := c.isInRow(s, scan.SlotKey{}); actual != event.expected {
			t.Errorf("%+v: got %t", event, actual)
		}
	}
}
