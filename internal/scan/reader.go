package scan

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/packed"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

// Most ids begin with the time at which they were made, so one range of the primary key has
// most of the reservations of a range of time, and is the fastest way to read them. The others
// are found day by day in the index of first events, and then read by id. So are a user's.

// idsPerPage is the most ids that one statement looks up.
const idsPerPage = 1000

// Selection is the reservations, records, grants and adjustments that were created in Range
// and belong to User, if it is set. The zero value is the whole history.
type Selection struct {
	Range
	User string
}

// Visitor receives the events of one id after another. An id can have any number of events,
// so they are never collected.
type Visitor struct {
	// OnEvent must apply the event to the history if it is to count. The event is valid only during the call.
	OnEvent func(*ReservationHistory, *store.StoredEvent) error
	// OnEnd is called after the last event of each id.
	OnEnd func(*ReservationHistory) error
}

// ReadHistory runs a stage that visits each id in selection once. It can visit other ids too.
func (j *Job) ReadHistory(stage string, selection Selection, visitor Visitor) error {
	total, err := j.Store.EstimateRows(j.Ctx, "history")
	if err != nil {
		return err
	}
	read := (*pageReader).readAll
	if selection != (Selection{}) {
		days, err := j.Store.ListHistoryDays(j.Ctx)
		if err != nil {
			return err
		}
		allDayCount := int64(max(1, len(days)))
		days = slices.DeleteFunc(days, func(day dbtime.Time) bool { return !selection.overlaps(day, day.Add(24*time.Hour)) })
		if total = total * int64(len(days)) / allDayCount; selection.User != "" {
			total = 0
		}
		read = func(r *pageReader) error { return r.readSelection(selection, days) }
	}
	if err := j.BeginStage(stage, total); err != nil {
		return err
	}
	return j.visitPages(visitor, read)
}

// ReadIDs visits those of ids that exist. It sorts ids.
func (j *Job) ReadIDs(ids []quota.ID, visitor Visitor) error {
	slices.SortFunc(ids, quota.ID.Compare)
	return j.visitPages(visitor, func(r *pageReader) error { return r.readIDs(ids) })
}

// visitPages runs read in another goroutine, and passes the events that it sends to visitor.
func (j *Job) visitPages(visitor Visitor, read func(*pageReader) error) error {
	var (
		h         ReservationHistory
		hasEvents bool
	)
	err := RunPipeline(j.Ctx, func(ctx context.Context, send SendFunc[[]store.StoredEvent]) error {
		return read(&pageReader{ctx: ctx, store: j.Store, send: send})
	}, func(page []store.StoredEvent) error {
		for i := range page {
			e := &page[i]
			if hasEvents && e.ID != h.ID {
				if err := visitor.OnEnd(&h); err != nil {
					return err
				}
				h = ReservationHistory{}
			}
			h.ID, hasEvents = e.ID, true
			if err := visitor.OnEvent(&h, e); err != nil {
				return err
			}
		}
		return j.CountRows(int64(len(page)))
	})
	if err != nil || !hasEvents {
		return err
	}
	return visitor.OnEnd(&h)
}

// pageReader sends pages of events, in which those of each id are adjacent and in order.
// It holds no connection while it waits for the consumer.
type pageReader struct {
	ctx   context.Context
	store *store.Store
	send  SendFunc[[]store.StoredEvent]
	page  []store.StoredEvent
}

func (r *pageReader) readAll() error {
	// Without an upper bound, a slow scan might never catch up with new ids.
	lastID, err := r.store.ReadLastID(r.ctx)
	if err != nil {
		return err
	}
	return r.readPages(store.EventCursor{Last: lastID})
}

// readSelection reads selection, which lies within days.
func (r *pageReader) readSelection(selection Selection, days []dbtime.Time) error {
	filter := store.FirstEventFilter{Since: selection.Since, Until: selection.Until, User: selection.User}
	if selection.User == "" {
		// Beyond the present, the range would have only random ids, and nearly all of them.
		now, err := r.store.ReadClock(r.ctx)
		if err != nil {
			return err
		}
		filter.Excluded = store.IDRange{First: newTimeID(selection.Since), Last: newTimeID(min(now, cmp.Or(selection.Until, now)))}
	}
	// A prune deletes what it is sent, and dead rows are slow to list, so the range comes last.
	for _, day := range days {
		if err := r.readDay(day, &filter); err != nil {
			return err
		}
	}
	if selection.User != "" {
		return nil
	}
	return r.readPages(store.EventCursor{IDRange: filter.Excluded})
}

// newTimeID returns the lowest id that begins with the millisecond of t, as a UUIDv7 does.
func newTimeID(t dbtime.Time) (id quota.ID) {
	for i, millis := 5, max(0, t)/1000; i >= 0; i, millis = i-1, millis>>8 {
		id[i] = byte(millis)
	}
	return id
}

// readDay reads the ids of one UTC day that match filter, in ascending order.
func (r *pageReader) readDay(day dbtime.Time, filter *store.FirstEventFilter) error {
	sorter := NewSorter()
	defer sorter.Close()
	err := r.store.ScanFirstEvents(r.ctx, day, filter, func(id quota.ID) error {
		return sorter.AddRecord(append(sorter.NewRecord(), id[:]...))
	}, func() error {
		r.page = r.page[:0]
		return r.sendPage() // An empty page lets the job renew its lease and sleep.
	})
	if err != nil {
		return err
	}
	var (
		ids        []quota.ID
		previousID quota.ID
	)
	err = sorter.readRecords(func(d *packed.Decoder) (err error) {
		if id := quota.ID(d.Rest); id != previousID {
			ids, previousID = append(ids, id), id
		}
		if len(ids) == idsPerPage {
			ids, err = ids[:0], r.readIDs(ids)
		}
		return err
	})
	if err != nil {
		return err
	}
	return r.readIDs(ids)
}

// readIDs reads ids, which must be in ascending order.
func (r *pageReader) readIDs(ids []quota.ID) error {
	for chunk := range slices.Chunk(ids, idsPerPage) {
		if err := r.readPages(store.EventCursor{First: chunk[0], IDs: chunk}); err != nil {
			return err
		}
	}
	return nil
}

func (r *pageReader) readPages(cursor store.EventCursor) (err error) {
	for !cursor.IsDone && err == nil {
		if r.page, err = r.store.ReadEventPage(r.ctx, &cursor, r.page[:0]); err == nil {
			err = r.sendPage()
		}
	}
	return err
}

func (r *pageReader) sendPage() (err error) {
	r.page, err = r.send(r.page)
	return err
}
