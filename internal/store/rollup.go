package store

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/ration/ration/internal/dbtime"
	pg "github.com/ration/ration/internal/pgpipeline"
)

// The rollup moves the deltas that each batch leaves in ration.rollup_queue into the tables of
// sums. It works in rounds, and a round that sums many batches writes few rows for each charge:
//
//  1. Acquire the lease in ration.rollup_state, so that one replica works at a time.
//  2. Read rows of the queue, and sum them in memory.
//  3. Record the ids of those rows.
//  4. Add the sums to the tables in key order. Each page also records its last key.
//  5. Delete the rows, and release the lease.
//
// Each page of each step is a short transaction, because a long one would keep Postgres from
// pruning the old versions of the counters. A delta is in the tables if and only if its row has
// a recorded id and its key is at most the recorded one. By that rule the views are exact at any
// moment, and the next holder of the lease resumes an interrupted round: it sums the same rows,
// and skips the keys that are done.

// rollupLimits bounds the transactions and the memory of a round.
type rollupLimits struct {
	queuePageSize, sumsPageSize int
	maxBatches, maxSumsBytes    int
}

var defaultRollupLimits = rollupLimits{queuePageSize: 256, sumsPageSize: 1000, maxBatches: 100_000, maxSumsBytes: 96 << 20}

const (
	// sqlStateLeaseLost is raised by ration.renew_rollup_lease.
	sqlStateLeaseLost = "RA002"
	// leaseReleaseTimeout is short because a lease that is not released expires.
	leaseReleaseTimeout = 250 * time.Millisecond
)

// RunRollup runs one round, on the rows that were queued from start on. It finishes an
// interrupted round instead, if there is one. isDone is false if another replica has the lease.
func (s *Store) RunRollup(ctx context.Context, start time.Time) (isDone bool, err error) {
	r, err := s.acquireRollup(ctx, dbtime.FromStd(start), defaultRollupLimits)
	if r == nil {
		return false, err
	}
	for !isDone && err == nil {
		isDone, err = r.runStep(ctx)
	}
	if hasSQLState(err, sqlStateLeaseLost) {
		return false, nil
	} else if err != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), leaseReleaseTimeout)
		defer cancel()
		_ = r.releaseLease(ctx, pg.EncodeNull(pg.Int64))
	}
	return err == nil, err
}

// rollupRound is a round whose lease this replica holds.
type rollupRound struct {
	store     *Store
	limits    rollupLimits
	token     int64 // of the lease; each step increments it
	startedAt time.Time

	// These are set if the round was interrupted after step 3.
	recordedIDs map[[16]byte]bool
	recordedEnd dbtime.Time
	lastKey     string

	position queueKey // of the last row that was read
	isRead   bool
	sums     roundSums
	isBegun  bool       // the ids of batches are recorded
	pending  []keyedSum // not in the tables yet
	batches  []queueKey // summed, and not deleted yet
}

// acquireRollup returns nil if another replica has the lease.
func (s *Store) acquireRollup(ctx context.Context, start dbtime.Time, limits rollupLimits) (r *rollupRound, err error) {
	token := rand.Int64N(1 << 62)
	err = s.runRequest(ctx, func(request *pg.Request) {
		request.AddCall("acquire_rollup_lease", pg.EncodeInt64(token))
	}, func(_ int, row pg.Row) error {
		r = &rollupRound{store: s, limits: limits, token: token, startedAt: time.Now(), position: queueKey{queuedAt: start}}
		if r.isBegun = !row.IsNull(); r.isBegun {
			r.position.queuedAt, r.recordedEnd, r.recordedIDs = row.ReadTime(), row.ReadTime(), map[[16]byte]bool{}
			for _, id := range row.ReadArray() {
				r.recordedIDs[[16]byte(id)] = true
			}
			r.lastKey = row.ReadText()
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return r, nil
}

// runStep runs the round's next transaction. After an error, the round cannot continue.
func (r *rollupRound) runStep(ctx context.Context) (isDone bool, err error) {
	switch {
	case !r.isRead:
		err = r.readQueuePage(ctx)
	case !r.isBegun && len(r.batches) > 0:
		err = r.recordBatches(ctx)
	case len(r.pending) > 0:
		err = r.addSumsPage(ctx)
	case len(r.batches) > 0:
		err = r.deleteQueuePage(ctx)
	default:
		isDone, err = true, r.releaseLease(ctx, pg.EncodeInt64(time.Since(r.startedAt).Microseconds()))
	}
	if err == nil {
		r.token++
	}
	return isDone, err
}

func (r *rollupRound) readQueuePage(ctx context.Context) error {
	var rowCount int
	err := r.store.runRequest(ctx, func(request *pg.Request) {
		request.AddCall("read_rollup_queue", pg.EncodeTime(r.position.queuedAt), pg.EncodeUUID(r.position.id), pg.EncodeInt32(int32(r.limits.queuePageSize)))
		// The renewal follows the rows in the WAL, so a failover that loses one of them loses the lease too.
		request.AddCall("renew_rollup_lease", pg.EncodeInt64(r.token))
	}, func(statementIndex int, row pg.Row) error {
		if statementIndex > 0 || r.hasReadEnough() {
			return nil
		}
		rowCount++
		if r.position = (queueKey{row.ReadTime(), row.ReadUUID()}); r.isBegun && !r.recordedIDs[r.position.id] {
			return nil
		}
		r.batches = append(r.batches, r.position)
		return sumQueueRow(&row, &r.sums)
	})
	if r.isRead = rowCount < r.limits.queuePageSize; r.isRead {
		r.pending = r.sums.takeSumsAfter(r.lastKey)
	}
	return err
}

func (r *rollupRound) hasReadEnough() bool {
	if r.isBegun {
		return r.position.queuedAt > r.recordedEnd
	}
	return len(r.batches) >= r.limits.maxBatches || r.sums.sizeBytes >= r.limits.maxSumsBytes || r.sums.magnitude >= maxMagnitude
}

func (r *rollupRound) recordBatches(ctx context.Context) error {
	r.isBegun = true
	return r.store.runRequest(ctx, func(request *pg.Request) {
		_, ids := encodeQueueKeys(request, r.batches)
		request.AddCall("begin_rollup_round", pg.EncodeInt64(r.token), pg.EncodeTime(r.batches[0].queuedAt), pg.EncodeTime(r.position.queuedAt), ids)
	}, nil)
}

func (r *rollupRound) addSumsPage(ctx context.Context) error {
	prefix, size := r.pending[0].key[:keyPrefixSize], 1
	for size < min(len(r.pending), r.limits.sumsPageSize) && r.pending[size].key[:keyPrefixSize] == prefix {
		size++
	}
	page := r.pending[:size]
	r.pending = r.pending[size:]
	return r.store.runRequest(ctx, func(request *pg.Request) {
		function, params := encodeSumsPage(request, page)
		request.AddCall(function, append([]pg.Param{pg.EncodeInt64(r.token)}, params...)...)
	}, nil)
}

func (r *rollupRound) deleteQueuePage(ctx context.Context) error {
	page := r.batches[:min(len(r.batches), r.limits.queuePageSize)]
	r.batches = r.batches[len(page):]
	return r.store.runRequest(ctx, func(request *pg.Request) {
		times, ids := encodeQueueKeys(request, page)
		request.AddCall("delete_rollup_batches", pg.EncodeInt64(r.token), times, ids)
	}, nil)
}

func (r *rollupRound) releaseLease(ctx context.Context, durationMicros pg.Param) error {
	return r.store.runRequest(ctx, func(request *pg.Request) {
		request.AddCall("release_rollup_lease", pg.EncodeInt64(r.token), durationMicros)
	}, nil)
}

func encodeQueueKeys(r *pg.Request, keys []queueKey) (times, ids pg.Param) {
	timeArray, idArray := r.NewArray(pg.Time), r.NewArray(pg.UUID)
	for _, key := range keys {
		timeArray.AppendTime(key.queuedAt)
		idArray.AppendUUIDOrNull(key.id)
	}
	return timeArray.Encode(), idArray.Encode()
}

// runRequest runs the statements that build adds in one transaction, on a connection that no batch uses.
// handle may be nil.
func (s *Store) runRequest(ctx context.Context, build func(*pg.Request), handle pg.RowHandler) error {
	tx, err := s.beginUnshared(ctx)
	if err != nil {
		return err
	}
	defer tx.Close(ctx)
	if build(tx.request); handle == nil {
		handle = func(int, pg.Row) error { return nil }
	}
	return tx.send(ctx, handle)
}
