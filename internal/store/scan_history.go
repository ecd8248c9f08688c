package store

import (
	"cmp"
	"context"
	"encoding/binary"
	"math"
	"time"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/pgpipeline"
	"github.com/ration/ration/internal/quota"
)

// StoredEvent is a row of the history.
type StoredEvent struct {
	quota.Event
	Writer   XID
	Location Location
	Err      error // why the row could be read only in part
}

// Location is a row's ctid: its block in the upper bits, and its index in the lowest 16.
// Rewriting the table, as VACUUM FULL does, changes it.
type Location uint64

func readLocation(r *pgpipeline.Row) Location {
	tid := r.ReadBytes()
	return Location(binary.BigEndian.Uint32(tid))<<16 | Location(binary.BigEndian.Uint16(tid[4:]))
}

// IDRange is the ids from First to Last, inclusive.
type IDRange struct{ First, Last quota.ID }

// EventCursor is the position of a scan, which is ordered by id and sequence.
type EventCursor struct {
	IDRange
	IDs    []quota.ID // if not nil, only these are read, and Last is ignored
	IsDone bool

	lastSequence *int32 // of the last event read, whose id is First; nil if there is none
}

// ReadLastID returns the highest id in the history, or zero.
func (s *Store) ReadLastID(ctx context.Context) (last quota.ID, err error) {
	err = s.pool.QueryRow(ctx, s.loadSQL("last_history_id")).Scan((*[16]byte)(&last))
	return last, err
}

// ReadEventPage appends the next events of c to page, which must be empty, and advances c.
func (s *Store) ReadEventPage(ctx context.Context, c *EventCursor, page []StoredEvent) ([]StoredEvent, error) {
	name, bound, afterSequence := "scan_history", pgpipeline.EncodeUUID(c.Last), int32(math.MinInt32)
	if c.IDs != nil {
		name, bound = "scan_history_by_id", encodeIDs(new(pgpipeline.Request), c.IDs)
	}
	if c.lastSequence != nil {
		afterSequence = *c.lastSequence
	}
	labels := labelCache{}
	err := s.readPage(ctx, name, func(r *pgpipeline.Row) {
		page = append(page, StoredEvent{Writer: XID(r.ReadInt32()), Location: readLocation(r)})
		event := &page[len(page)-1]
		event.Err = decodeEvent(r, &event.Event, labels)
	}, pgpipeline.EncodeUUID(c.First), pgpipeline.EncodeInt32(afterSequence), bound)
	if c.IsDone = len(page) < scanPageSize; !c.IsDone {
		last := &page[len(page)-1]
		c.First, c.lastSequence = last.ID, new(last.Sequence)
	}
	return page, err
}

// ListHistoryDays returns the start of each UTC day on which an id was created, in ascending order.
func (s *Store) ListHistoryDays(ctx context.Context) (days []dbtime.Time, err error) {
	err = s.readByIndex(ctx, s.ResolveNames("SELECT day::timestamp AT TIME ZONE 'UTC' FROM ration.history_days WHERE day IS NOT NULL ORDER BY 1"),
		func(r *pgpipeline.Row) { days = append(days, r.ReadTime()) })
	return days, err
}

// FirstEventFilter selects ids by their first events.
type FirstEventFilter struct {
	Since, Until dbtime.Time // bounds of created_at; Until is exclusive, or zero for none
	User         string      // empty for any
	Excluded     IDRange
}

// firstEventPageSize is larger than scanPageSize, because these rows are only filtered.
const firstEventPageSize = 10_000

// ScanFirstEvents calls onID at least once with each id that was created on a UTC day and matches
// filter, in any order. It holds a connection during onID, but not during onPageEnd.
//
// The index has no column after the user, so one statement lists all of a user's ids of that day.
func (s *Store) ScanFirstEvents(ctx context.Context, day dbtime.Time, filter *FirstEventFilter, onID func(quota.ID) error, onPageEnd func() error) error {
	var idErr error
	readID := func(r *pgpipeline.Row) {
		if id := r.ReadUUID(); idErr == nil {
			idErr = onID(id)
		}
	}
	query := func(name, user string, read func(*pgpipeline.Row)) error {
		err := s.readByIndex(ctx, s.loadSQL(name), read,
			pgpipeline.EncodeTime(day), pgpipeline.EncodeText(user),
			pgpipeline.EncodeTime(filter.Since), pgpipeline.EncodeTime(cmp.Or(filter.Until, day.Add(24*time.Hour))),
			pgpipeline.EncodeUUID(filter.Excluded.First), pgpipeline.EncodeUUID(filter.Excluded.Last),
			pgpipeline.EncodeInt32(firstEventPageSize))
		return cmp.Or(err, idErr)
	}
	// Each iteration completes the last user of the previous page, and then reads the next page.
	// With no user in the filter, the first one covers the events that have none.
	for user := filter.User; ; {
		if err := query("scan_user_ids", user, readID); err != nil {
			return err
		}
		if err := onPageEnd(); err != nil || filter.User != "" {
			return err
		}
		err := query("scan_day_ids", user, func(r *pgpipeline.Row) {
			user = r.ReadText()
			for ids := r.ReadArray(); len(ids) > 0; {
				readID(&ids)
			}
		})
		if err != nil || user == "" {
			return err
		}
	}
}
