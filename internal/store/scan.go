package store

import (
	"context"
	"encoding/binary"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/credit"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/pgpipeline"
)

// scanPageSize bounds one statement of a scan, and so the age of its snapshot. An old
// snapshot keeps Postgres from removing the dead row versions of the hot counters.
const scanPageSize = 4000

// readPage runs sql/NAME.sql with params and the page size, and calls read for each row.
func (s *Store) readPage(ctx context.Context, name string, read func(*pgpipeline.Row), params ...pgpipeline.Param) error {
	return s.readByIndex(ctx, s.loadSQL(name), read, append(params, pgpipeline.EncodeInt32(scanPageSize))...)
}

// readByIndex runs sql with a plan that uses an index, and calls read for each row.
func (s *Store) readByIndex(ctx context.Context, sql string, read func(*pgpipeline.Row), params ...pgpipeline.Param) error {
	tx, err := s.beginUnshared(ctx)
	if err != nil {
		return err
	}
	defer tx.Close(ctx)
	// A pipeline is one transaction by itself, but not on a worker of Citus.
	tx.request.AddSQL("BEGIN ISOLATION LEVEL READ COMMITTED")
	tx.request.AddSQL(s.loadSQL("force_index_scan"))
	tx.request.AddSQL(sql, params...)
	tx.request.AddSQL("COMMIT")
	var row pgpipeline.Row // It escapes to the heap, so all rows share it.
	return tx.send(ctx, func(statement int, r pgpipeline.Row) error {
		if row = r; statement == 2 {
			read(&row)
		}
		return nil
	})
}

// EstimateRows returns the planner's estimate of the rows of table, or zero if it has none.
func (s *Store) EstimateRows(ctx context.Context, table string) (rows int64, err error) {
	err = s.pool.QueryRow(ctx, s.loadSQL("estimate_rows"), s.schema+"."+table).Scan(&rows)
	return rows, err
}

// StoredCounter is the amounts of a row of ration.counters.
type StoredCounter struct {
	counter.Key
	Used, Reserved, Granted int64
	Timeline                counter.Timeline // empty if it cannot be read
	Allocations             credit.Stack     // likewise
	IsUndecodable           bool             // one of those or the memo is corrupt, so every call on the counter fails
}

func (c *StoredCounter) decodeColumns(timeline, memo []byte, allocations []int64) {
	var timelineErr, stackErr error
	c.Timeline, timelineErr = unpackTimeline(timeline)
	c.Allocations, stackErr = decodeStack(allocations)
	c.IsUndecodable = timelineErr != nil || stackErr != nil || !isMemoDecodable(memo)
}

func isMemoDecodable(memo []byte) bool {
	if memo == nil {
		return true
	}
	_, err := decodeState(memo)
	return err == nil
}

// CounterPage is consecutive counters, and the snapshot that they were read in. The snapshot
// also covers the keys that are absent after the previous page.
type CounterPage struct {
	Counters []StoredCounter
	Snapshot *Snapshot
}

// ScanCounters sends each page of counters, in key order, and reuses the page that send returns.
// The last page is empty, and covers all later keys.
func (s *Store) ScanCounters(ctx context.Context, send func(CounterPage) (CounterPage, error)) error {
	var page CounterPage
	for after := firstKey; ; {
		page = CounterPage{Counters: page.Counters[:0]}
		err := s.readPage(ctx, "scan_counters", func(r *pgpipeline.Row) {
			if encoded := r.ReadBytes(); page.Snapshot == nil {
				page.Snapshot = readSnapshot(encoded)
			}
			if r.IsNull() {
				return
			}
			c := StoredCounter{Key: readKey(r), Used: r.ReadInt64(), Reserved: r.ReadInt64(), Granted: r.ReadInt64()}
			c.decodeColumns(r.ReadBytes(), r.ReadBytes(), readInts(r))
			page.Counters, after = append(page.Counters, c), c.Key
		}, encodeKeyParams(after)...)
		if err != nil {
			return err
		}
		isLast := len(page.Counters) == 0
		if page, err = send(page); err != nil || isLast {
			return err
		}
	}
}

// PrunedTotal is the sum that pruned events had added to one slot of one counter.
type PrunedTotal struct {
	counter.Key
	Slot          dbtime.Time
	Used, Granted int64
	EndsAt        dbtime.Time // when the slot or window ends; zero for never
}

// ScanPrunedTotals calls f with each row of ration.pruned_totals, ordered by key and slot.
func (s *Store) ScanPrunedTotals(ctx context.Context, f func(PrunedTotal) error) error {
	var page []PrunedTotal
	for after := (PrunedTotal{Key: firstKey}); ; after = page[len(page)-1] {
		page = page[:0]
		err := s.readPage(ctx, "scan_pruned_totals", func(r *pgpipeline.Row) {
			page = append(page, PrunedTotal{readKey(r), r.ReadTime(), r.ReadInt64(), r.ReadInt64(), r.ReadTime()})
		}, append(encodeKeyParams(after.Key), pgpipeline.EncodeTime(after.Slot))...)
		for i := 0; i < len(page) && err == nil; i++ {
			err = f(page[i])
		}
		if err != nil || len(page) < scanPageSize {
			return err
		}
	}
}

// firstKey comes before the key of any row.
var firstKey = counter.Key{Limit: -1 << 31}

func readKey(r *pgpipeline.Row) counter.Key {
	return counter.Key{Limit: r.ReadInt32(), Period: r.ReadTime(), Subject: r.ReadText()}
}

func encodeKeyParams(k counter.Key) []pgpipeline.Param {
	return []pgpipeline.Param{pgpipeline.EncodeInt32(k.Limit), pgpipeline.EncodeTime(k.Period), pgpipeline.EncodeText(k.Subject)}
}

// XID identifies the transaction that wrote a row. It wraps around, so it can be
// compared only with one that is less than 2^31 transactions away.
type XID uint32

// ReadNextXID returns the id after that of the latest transaction to end on the server that has the schema.
func (s *Store) ReadNextXID(ctx context.Context) (next XID, err error) {
	err = s.pool.QueryRow(ctx, s.ResolveNames("SELECT pg_snapshot_xmax(pg_current_snapshot())::xid FROM ration.settings")).Scan((*uint32)(&next))
	return next, err
}

// Snapshot says which transactions had committed when a statement began. It is a copy,
// so keeping it does not delay vacuum.
type Snapshot struct {
	next    XID // this transaction and all later ones had not finished
	running []XID
}

// readSnapshot reads a binary pg_snapshot: the number of running transactions, xmin,
// xmax, and the id of each running one. These ids have the epoch in their upper half.
func readSnapshot(b []byte) *Snapshot {
	s := &Snapshot{next: XID(binary.BigEndian.Uint64(b[12:]))}
	for id := range slices.Chunk(b[20:], 8) {
		s.running = append(s.running, XID(binary.BigEndian.Uint64(id)))
	}
	return s
}

// IsVisible reports whether x, which has since committed, was visible to the statement.
func (s *Snapshot) IsVisible(x XID) bool {
	return int32(x-s.next) < 0 && !slices.Contains(s.running, x)
}

// OverrideChange is an operator's setting or clearing of an override.
type OverrideChange struct {
	At             dbtime.Time // zero if the action has been pruned
	Writer         XID
	Limit, Subject string
	Max            string // as an operator writes it; empty where it was cleared
	Until          dbtime.Time
}

// ScanOverrideChanges calls f with each change that has not been pruned, in any order.
func (s *Store) ScanOverrideChanges(ctx context.Context, f func(*OverrideChange) error) error {
	var (
		c         OverrideChange
		at, until time.Time
	)
	rows, _ := s.pool.Query(ctx, s.loadSQL("override_changes"))
	_, err := pgx.ForEachRow(rows, []any{&at, (*uint32)(&c.Writer), &c.Limit, &c.Subject, &c.Max, &until}, func() error {
		c.At, c.Until = dbtime.FromStd(at), dbtime.FromStd(until)
		return f(&c)
	})
	return err
}
