package audit

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/scan"
	"github.com/ration/ration/internal/store"
)

// maxCommitDelay is longer than any batch takes from its decision to its commit, and too
// short for Postgres to run 2^31 transactions. An older event is therefore in every
// snapshot, even if its transaction id has wrapped around.
const maxCommitDelay = 6 * time.Hour

// cut records which events each row of a table included when it was read. An event commits
// together with its changes to counters and credits, so a row includes it if the snapshot of
// the row's page does. Each page has its own snapshot, so none has to stay open.
type cut struct {
	startedAt dbtime.Time
	pages     []page
}

// page covers the keys after the previous page, up to lastKey. The last page also covers
// all later keys.
type page struct {
	lastKey  scan.SlotKey
	snapshot *store.Snapshot
}

func (c *cut) addPage(lastKey scan.SlotKey, snapshot *store.Snapshot) {
	c.pages = append(c.pages, page{lastKey, snapshot})
}

func (c *cut) isInPage(e *store.StoredEvent, index int) bool {
	return e.At < c.startedAt.Add(-maxCommitDelay) || c.pages[index].snapshot.IsVisible(e.Writer)
}

// isInAnyRow reports whether e had committed when the last page was read.
func (c *cut) isInAnyRow(e *store.StoredEvent) bool { return c.isInPage(e, len(c.pages)-1) }

// isInRow reports whether e had committed when the row with key was read. Only the key of a credit has a Slot.
func (c *cut) isInRow(e *store.StoredEvent, key scan.SlotKey) bool {
	if c.isInPage(e, 0) {
		return true
	}
	index, _ := slices.BinarySearchFunc(c.pages[:len(c.pages)-1], key, func(p page, k scan.SlotKey) int {
		last := p.lastKey
		return cmp.Or(cmp.Compare(last.Limit, k.Limit), cmp.Compare(last.Period, k.Period), strings.Compare(last.Subject, k.Subject), cmp.Compare(last.Slot, k.Slot))
	})
	return c.isInPage(e, index)
}
