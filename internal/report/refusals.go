package report

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/ration/ration/internal/engine"
	"github.com/ration/ration/internal/store"
)

const (
	// maxRowsPerFlush bounds the rows that a replica writes each second, however many calls it refuses.
	maxRowsPerFlush = 500
	// maxBufferedRows absorbs a burst. Beyond it, refusals are counted without their users,
	// in one row for each limit and reason.
	maxBufferedRows = 10 * maxRowsPerFlush
	flushTimeout    = 5 * time.Second
)

// noLabels tells a call without labels from one whose labels are not known. It is never modified.
var noLabels = map[string]string{}

// ObserveBatch is an [engine.Observer] that counts refusals. A batch without any runs no
// other code of this package.
func (r *Reporter) ObserveBatch(o engine.Outcome) {
	d := o.Decision
	if d == nil || len(d.Refusals) == 0 {
		return
	}
	r.refusals.mu.Lock()
	defer r.refusals.mu.Unlock()
	at := d.At.ToStd()
	for i := range d.Refusals {
		refusal := &d.Refusals[i]
		row := store.RefusalRow{
			LastAt: at, User: refusal.User, Reason: refusal.Reason.String(), Count: 1,
			Cost: refusal.Cost, Used: refusal.Used, Reserved: refusal.Reserved, Max: refusal.Max,
			Labels: refusal.Labels, Account: refusal.Account, HasAccountPlan: refusal.HasAccountPlan,
		}
		if row.Labels == nil {
			row.Labels = noLabels
		}
		if refusal.RetryAt != 0 {
			row.RetryAt = new(refusal.RetryAt.ToStd())
		}
		if refusal.IsDenial {
			row.CallCount = 1
		}
		if refusal.Limit != nil {
			row.Limit, row.Shadow = refusal.Limit.Name, refusal.Limit.Shadow
		}
		r.refusals.addRowLocked(row)
	}
}

// flushRefusals writes the oldest maxRows buffered rows. If that fails, they stay buffered.
func (r *Reporter) flushRefusals(ctx context.Context, maxRows int) error {
	// The lock makes a query wait for the rows that another flush is writing.
	r.flushMu.Lock()
	defer r.flushMu.Unlock()
	rows := r.refusals.takeRows(maxRows)
	if len(rows) == 0 {
		return nil
	}
	// A cancelled write may still commit, and its rows would then be counted twice.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), flushTimeout)
	defer cancel()
	err := r.store.AddRefusals(ctx, rows)
	if err != nil {
		r.refusals.mu.Lock()
		defer r.refusals.mu.Unlock()
		for _, row := range rows {
			r.refusals.addRowLocked(row)
		}
	}
	return err
}

// refusalBuffer holds the rows of ration.denials that have not been written yet.
type refusalBuffer struct {
	mu    sync.Mutex
	byKey map[refusalKey]*store.RefusalRow
	queue []*store.RefusalRow // oldest first
}

type refusalKey struct {
	minute              int64
	user, limit, reason string
	isShadow            bool
}

func getRefusalKey(r *store.RefusalRow) refusalKey {
	return refusalKey{r.LastAt.Unix() / 60, r.User, r.Limit, r.Reason, r.Shadow}
}

// addRowLocked merges row into the buffered row with its key, which keeps the amounts of the later one.
func (b *refusalBuffer) addRowLocked(row store.RefusalRow) {
	buffered := b.byKey[getRefusalKey(&row)]
	if buffered == nil && len(b.queue) >= maxBufferedRows {
		row.User, row.Account, row.Labels = "", "", nil
		buffered = b.byKey[getRefusalKey(&row)]
	}
	switch {
	case buffered == nil:
		if b.byKey == nil {
			b.byKey = map[refusalKey]*store.RefusalRow{}
		}
		buffered = new(row)
		b.byKey[getRefusalKey(buffered)], b.queue = buffered, append(b.queue, buffered)
	case row.LastAt.Before(buffered.LastAt):
		buffered.Count += row.Count
		buffered.CallCount += row.CallCount
	default:
		row.Count += buffered.Count
		row.CallCount += buffered.CallCount
		*buffered = row
	}
}

func (b *refusalBuffer) takeRows(maxRows int) []store.RefusalRow {
	b.mu.Lock()
	defer b.mu.Unlock()
	rows := make([]store.RefusalRow, min(maxRows, len(b.queue)))
	for i := range rows {
		rows[i] = *b.queue[i]
		delete(b.byKey, getRefusalKey(&rows[i]))
	}
	b.queue = slices.Delete(b.queue, 0, len(rows))
	return rows
}
