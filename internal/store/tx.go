package store

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/pgpipeline"
	"github.com/ration/ration/internal/quota"
)

// Locking says how [Tx.ReadCounters] reads.
type Locking uint8

const (
	// Unlocked takes no locks, so [Tx.Write] can fail with [ErrConflict].
	Unlocked Locking = iota
	// Locked locks the counters until the write.
	Locked
	// SkipLocked is like Locked, but skips the per-user counters that another session has locked.
	SkipLocked
)

// Tx is one attempt at one batch: read the reservations that it names, read its counters,
// and write. Each of those is one round trip. With [Unlocked] it holds no transaction in
// between, and relies on the preconditions that ration.write_batch checks.
type Tx struct {
	conn    *pgpipeline.Conn
	request *pgpipeline.Request
	locking Locking

	isInTransaction bool // an explicit transaction holds locks
	hasReadEvents   bool // a response may depend on the history alone
	requiredEvents  []eventRef
	accounts        requiredAccounts

	// AccountsRevision is the latest one that a read or the write has seen, or zero.
	AccountsRevision int64
	// LocalCommitServer is set by [Tx.Write] if it has not waited for the synchronous standby.
	LocalCommitServer ServerID
}

type requiredAccounts struct {
	ids      []string
	revision int64
}

// ErrStaleAccounts means that an account has changed; see [Tx.RequireAccounts]. Nothing was written.
var ErrStaleAccounts = errors.New("an account changed while the batch was decided")

// RequireAccounts makes [Tx.Write] fail with [ErrStaleAccounts] if one of ids changed after revision
// and before the batch's first statement.
func (tx *Tx) RequireAccounts(ids []string, revision int64) {
	tx.accounts = requiredAccounts{ids, revision}
}

var requestPool = sync.Pool{New: func() any { return new(pgpipeline.Request) }}

// Begin starts an attempt, which the caller must close. [Unlocked] attempts share one
// connection, and an ended context aborts them all, so pass the methods of Tx a context
// that ends only if Postgres has stopped responding.
func (s *Store) Begin(ctx context.Context, locking Locking) (*Tx, error) {
	return s.begin(ctx, locking, locking == Unlocked)
}

// beginUnshared is Begin for a reader that may be slow, or may cancel its context.
func (s *Store) beginUnshared(ctx context.Context) (*Tx, error) { return s.begin(ctx, Unlocked, false) }

func (s *Store) begin(ctx context.Context, locking Locking, mayShare bool) (*Tx, error) {
	conn, err := s.pipeline.GetConn(ctx, mayShare)
	if err != nil {
		return nil, err
	}
	return &Tx{conn: conn, request: requestPool.Get().(*pgpipeline.Request), locking: locking}, nil
}

// Close releases the connection, and any locks that [Tx.Write] has not released.
func (tx *Tx) Close(ctx context.Context) {
	if tx.isInTransaction {
		tx.conn.Rollback(ctx)
	}
	tx.conn.Release(ctx)
	tx.request.Reset()
	requestPool.Put(tx.request)
}

// send runs the statements of tx.request in one round trip.
func (tx *Tx) send(ctx context.Context, handle pgpipeline.RowHandler) error {
	defer tx.request.Reset()
	err := tx.conn.RoundTrip(ctx, tx.request, handle)
	if err == nil || IsOutage(err) {
		return err
	}
	return classifyError(err)
}

// ReadReservations sets an entry of into for each of the ids, which is nil if there is no
// such reservation. It may reorder ids.
func (tx *Tx) ReadReservations(ctx context.Context, ids []quota.ID, into map[quota.ID]*quota.Reservation) error {
	slices.SortFunc(ids, quota.ID.Compare)
	ids = slices.Compact(ids)
	if err := tx.readEvents(ctx, ids, lastEventCount, into); err != nil {
		return err
	}
	var corrected []quota.ID
	for _, id := range ids {
		if r := into[id]; r != nil && len(r.Corrections) > 0 {
			corrected = append(corrected, id)
		} else if r != nil {
			tx.RequireLatestEvent(r)
		}
	}
	if len(corrected) == 0 {
		return nil
	}
	err := tx.readEvents(ctx, corrected, lastEventCount+quota.MaxCorrections, into)
	for _, id := range corrected {
		if r := into[id]; r != nil {
			tx.RequireLatestEvent(r)
		}
	}
	return err
}

// lastEventCount is how many events are read besides the first, for a reservation without corrections.
// They include the last one that left it open, even after an expiry, its release and a late Settle.
const lastEventCount = 4

// readEvents sets an entry of into for each of the ids, from its first event and its last count events.
func (tx *Tx) readEvents(ctx context.Context, ids []quota.ID, count int32, into map[quota.ID]*quota.Reservation) error {
	for _, id := range ids {
		into[id] = nil
	}
	tx.request.AddCall("read_history", encodeIDs(tx.request, ids), pgpipeline.EncodeInt32(count))
	events, decodeErrors := make([]quota.Event, 0, len(ids)), map[quota.ID]error{}
	err := tx.send(ctx, func(_ int, row pgpipeline.Row) error {
		events = append(events, quota.Event{})
		e := &events[len(events)-1]
		if err := decodeEvent(&row, e, nil); err != nil {
			decodeErrors[e.ID] = err
		}
		return nil
	})
	if err != nil {
		return err
	}

	tx.hasReadEvents = tx.hasReadEvents || len(events) > 0
	slices.SortStableFunc(events, func(a, b quota.Event) int { return cmp.Compare(a.Sequence, b.Sequence) })
	for i := range events {
		e := &events[i]
		if into[e.ID] == nil {
			into[e.ID] = &quota.Reservation{ID: e.ID, Err: decodeErrors[e.ID]}
		}
		into[e.ID].Apply(e)
	}
	return nil
}

// RequireLatestEvent makes [Tx.Write] fail with [ErrDuplicate] unless the history still has
// the latest event of r. An asynchronous failover can lose that event, and behind a pooler
// the replica sees no error when it happens.
func (tx *Tx) RequireLatestEvent(r *quota.Reservation) {
	tx.requiredEvents = append(tx.requiredEvents, eventRef{r.ID, r.EventCount - 1, r.UpdatedAt})
}

// ReadResult is what [Tx.ReadCounters] reads besides the counters.
type ReadResult struct {
	Now      dbtime.Time
	Revision int64              // of the rules
	Skipped  []*counter.Counter // not locked, so the batch must not change them
}

// ReadCounters loads the counters with their credits. They must be in lock order. It sets Err
// on those that cannot be decoded.
func (tx *Tx) ReadCounters(ctx context.Context, counters []*counter.Counter) (result ReadResult, err error) {
	limitIDs, periods, subjects := encodeKeys(tx.request, counters)
	const lockStatementIndex = 1
	if tx.locking != Unlocked {
		var skippableCount int32
		for tx.locking == SkipLocked && int(skippableCount) < len(counters) && counters[skippableCount].Spec.IsPerUser {
			skippableCount++
		}
		tx.isInTransaction = true
		tx.request.AddSQL("BEGIN ISOLATION LEVEL READ COMMITTED")
		tx.request.AddCall("lock_counters", limitIDs.Encode(), periods.Encode(), subjects.Encode(), pgpipeline.EncodeInt32(skippableCount))
	}
	acceptsCredit := tx.request.NewArray(pgpipeline.Bool)
	for _, c := range counters {
		acceptsCredit.AppendTrueOrNull(c.Spec.AcceptsCredit)
	}
	tx.request.AddCall("read_counters", limitIDs.Encode(), periods.Encode(), subjects.Encode(), acceptsCredit.Encode())

	err = tx.send(ctx, func(statementIndex int, row pgpipeline.Row) error {
		if statementIndex == lockStatementIndex {
			result.Skipped = append(result.Skipped, counters[row.ReadInt32()-1])
			return nil
		}
		now, overridesRevision := row.ReadTime(), row.ReadInt64()
		if now == 0 {
			c := counters[row.ReadInt32()-1]
			if grantedAt := row.ReadTime(); grantedAt != 0 {
				decodeCredit(&row, grantedAt, c)
			} else {
				c.Err = decodeCounter(&row, c)
			}
			return nil
		}
		row = row[2:] // The row with the clock has no position, and is no credit.
		result.Now, result.Revision, tx.AccountsRevision = now, row.ReadInt64(), row.ReadInt64()
		if tx.AccountsRevision == tx.accounts.revision {
			tx.accounts.ids = nil
		}
		for _, c := range counters {
			c.OverrideRevision = overridesRevision
		}
		return nil
	})
	return result, err
}

// ReadOutage returns the latest outage, or the zero value if there has been none.
func (tx *Tx) ReadOutage(ctx context.Context) (outage quota.Outage, err error) {
	tx.request.AddCall("read_outage")
	err = tx.send(ctx, func(_ int, row pgpipeline.Row) error {
		outage = quota.Outage{Start: row.ReadTime(), End: row.ReadTime(), GraceEnd: row.ReadTime()}
		return nil
	})
	return outage, err
}

// Write commits d and the counters that it changed, if their preconditions hold. It passes
// each counter its stored amounts, and returns the time that the history has for d.
func (tx *Tx) Write(ctx context.Context, counters []*counter.Counter, d *quota.Decision) (storedAt dbtime.Time, err error) {
	changed := make([]*counter.Counter, 0, len(counters))
	var unused []*counter.Counter // created only to be locked; a refused call must leave no row
	for _, c := range counters {
		if c.IsChanged() || c.IsCached() {
			changed = append(changed, c)
		} else if tx.isInTransaction && !c.IsStored() {
			unused = append(unused, c)
		}
	}
	r := tx.request
	if len(changed)+len(d.Events) == 0 {
		if tx.hasReadEvents {
			// A duplicate is answered from a commit that a standby may not have yet.
			r.AddCall("commit_barrier")
		} else if len(d.AssumedNewIDs)+len(tx.accounts.ids) == 0 && d.Preconditions == nil {
			return d.At, nil
		}
	}

	counterWrites, err := encodeCounterWrites(r, changed)
	if err != nil {
		return 0, err
	}
	r.AddCall("write_batch", encodeHeader(r, d, tx.accounts), counterWrites, encodeCreditWrites(r, changed), encodeEvents(r, d.Events),
		encodeChargeDeltas(r, d.ChargeDeltas), encodeEventRefs(r, tx.requiredEvents), encodeAlerts(r, d.Alerts))
	if len(unused) > 0 {
		limitIDs, periods, subjects := encodeKeys(r, unused)
		r.AddCall("delete_unused_counters", limitIDs.Encode(), periods.Encode(), subjects.Encode())
	}
	if tx.isInTransaction {
		r.AddSQL("COMMIT")
	}
	err = tx.send(ctx, func(_ int, row pgpipeline.Row) (err error) {
		if len(row) > 1 { // The other functions return one column.
			storedAt, err = tx.decodeWriteResult(&row, changed, d.Preconditions)
		}
		return err
	})
	tx.isInTransaction = tx.isInTransaction && err != nil
	return storedAt, err
}
