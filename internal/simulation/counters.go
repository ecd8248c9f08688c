package simulation

import (
	"maps"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/credit"
	"github.com/ration/ration/internal/dbtime"
)

// minRowsForCleanup is the size below which a counterTable deletes nothing.
const minRowsForCleanup = 1024

// counterTable replaces ration.counters. It is most of a simulation's memory.
type counterTable struct {
	rows             map[counter.Key]*compactRow
	sizeAfterCleanup int
}

// compactRow stores a [counter.Row] that has only amounts in a third of the space.
type compactRow struct {
	used, reserved, max, granted int64
	endsAt                       dbtime.Time
	extra                        *extraFields // nil if they are all zero
}

type extraFields struct {
	timeline    counter.Timeline
	state       counter.State
	allocations credit.Stack
}

// expandRow returns the zero row if c is nil.
func (c *compactRow) expandRow() counter.Row {
	if c == nil {
		return counter.Row{}
	}
	row := counter.Row{Revision: 1, Used: c.used, Reserved: c.reserved, Max: c.max, Granted: c.granted}
	if c.extra != nil {
		row.Timeline, row.State, row.Allocations = c.extra.timeline, c.extra.state, c.extra.allocations
	}
	return row
}

// putRow stores row under key. c must be t.rows[key].
func (t *counterTable) putRow(key counter.Key, c *compactRow, row *counter.Row, endsAt dbtime.Time) {
	if c == nil {
		c = new(compactRow)
		t.rows[key] = c
	}
	*c = compactRow{used: row.Used, reserved: row.Reserved, max: row.Max, granted: row.Granted, endsAt: endsAt}
	if row.Timeline.At != 0 || len(row.Timeline.Slots)+len(row.Allocations) > 0 || !row.State.IsZero() {
		c.extra = &extraFields{row.Timeline, row.State, row.Allocations}
	}
}

// deleteEndedRows deletes the counters that have ended, once the table has grown by a
// quarter. An amount that is reserved in a slot expires with the slot.
func (t *counterTable) deleteEndedRows(now dbtime.Time) {
	if len(t.rows) < minRowsForCleanup+t.sizeAfterCleanup*5/4 {
		return
	}
	maps.DeleteFunc(t.rows, func(_ counter.Key, c *compactRow) bool {
		return c.endsAt != 0 && c.endsAt <= now && (c.reserved == 0 || c.extra != nil && len(c.extra.timeline.Slots) > 0)
	})
	t.sizeAfterCleanup = len(t.rows)
}
