package counter

import (
	"slices"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/packed"
)

// Outcome summarizes a counter after its batch has committed, for predicting the next batch.
type Outcome struct {
	TotalBefore, TotalAfter int64
	// Details is nil if the row has none, or if its read can never be skipped.
	Details *Details
	Credit  PackedCredit // nil unless the next batch can assume it
	// NeededRead means that the batch would have failed if it had skipped the read.
	NeededRead bool
	// IsNearMax means that one of the next batches is likely to lack capacity.
	IsNearMax bool
	// WasEmpty means that the batch wrote a row that was missing or had no amounts.
	WasEmpty bool
}

// Details is what grants and alerts have stored in a row. It changes a few times in a window,
// so a batch can assume it; see [Counter.AssumeDetails]. It is immutable.
type Details struct {
	granted, usedAtGrant, alertedMax int64
	alerted                          []int
}

// Equal reports whether d and other are the same. Either may be nil.
func (d *Details) Equal(other *Details) bool {
	if d == nil || other == nil {
		return d == other
	}
	return d.granted == other.granted && d.usedAtGrant == other.usedAtGrant &&
		d.alertedMax == other.alertedMax && slices.Equal(d.alerted, other.alerted)
}

// nearMaxBatchCount is how many more batches like the last one a counter must have capacity for,
// once it has a fifth or less left.
const nearMaxBatchCount = 64

// GetOutcome returns the summary.
func (c *Counter) GetOutcome() Outcome {
	o := Outcome{
		TotalBefore: c.loaded.Sum() + c.unread.Sum(),
		TotalAfter:  c.getTotal() + c.unread.Sum(),
		NeededRead:  c.requireRevision,
		WasEmpty:    c.isChanged && !c.IsStored() && c.unread == Amounts{},
	}
	if !c.Spec.CanSkipRead {
		return o
	}
	row, state := &c.row, &c.row.State
	if row.Granted != 0 || !state.IsZero() {
		o.Details = &Details{row.Granted, state.UsedAtGrant, state.AlertedMax, state.Alerted}
	}
	// Demands and an adaptive maximum are left from an earlier policy, and are not among the details.
	o.Credit = c.PackCredit()
	o.NeededRead = o.NeededRead || c.HasAllocations() && o.Credit == nil || c.IsStored() && row.Max != c.loadedMax || len(state.Demands) > 0 || state.Adaptive != nil

	maximum := c.AddGranted(row.Max)
	remaining := maximum - o.TotalAfter
	o.IsNearMax = remaining/2 < o.TotalAfter-o.TotalBefore ||
		remaining <= maximum/5 && (c.increase == 0 || remaining/nearMaxBatchCount < c.increase)
	return o
}

// PackedRow is a row with a timeline and no [State], in about 50 bytes. It is never stored.
type PackedRow []byte

// PackWrittenRow returns the row that the batch wrote, or nil if it has a [State].
func (c *Counter) PackWrittenRow() PackedRow {
	row, t := &c.row, &c.row.Timeline
	if !row.State.IsZero() {
		return nil
	}
	b := packed.AppendInts(make([]byte, 0, 256), c.writtenRevision, row.Used, row.Reserved, row.Max, row.Granted,
		int64(t.At), t.Rate, t.Carry, int64(len(t.Slots)))
	for _, s := range t.Slots {
		b = packed.AppendInts(b, int64(s.End), s.Used, s.Reserved)
	}
	return append(PackedRow(nil), b...)
}

// WasLoadedFrom reports whether the row that the batch started from has the revision of cached.
func (c *Counter) WasLoadedFrom(cached PackedRow) bool {
	d := packed.Decoder{Rest: cached}
	return d.ReadInt() == c.row.Revision
}

func (p PackedRow) unpack() Row {
	d := packed.Decoder{Rest: p}
	row := Row{Revision: d.ReadInt(), Used: d.ReadInt(), Reserved: d.ReadInt(), Max: d.ReadInt(), Granted: d.ReadInt()}
	row.Timeline = Timeline{At: dbtime.Time(d.ReadInt()), Rate: d.ReadInt(), Carry: d.ReadInt()}
	if slotCount := d.ReadInt(); slotCount > 0 {
		row.Timeline.Slots = make([]Slot, slotCount, slotCount+1)
	}
	for i := range row.Timeline.Slots {
		row.Timeline.Slots[i] = Slot{dbtime.Time(d.ReadInt()), d.ReadInt(), d.ReadInt()}
	}
	return row
}
