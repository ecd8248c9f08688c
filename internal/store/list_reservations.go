package store

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/quota"
)

// LedgerKey is the position of a row in the ledger, which is ordered by created_at and then by id.
type LedgerKey struct {
	CreatedAt dbtime.Time
	ID        quota.ID
}

// ReservationQuery selects one user's newest rows of the ledger.
type ReservationQuery struct {
	User       string
	IsOpenOnly bool
	Before     *LedgerKey // nil starts at the newest row
	Count      int
}

// ListReservations returns up to q.Count reservations and records, newest first. If there are
// more, next is the Before with which to continue.
func (s *Store) ListReservations(ctx context.Context, q ReservationQuery) (reservations []*quota.Reservation, next *LedgerKey, err error) {
	err = s.readReplicated(ctx, func() error {
		reservations, next, err = s.readReservationPage(ctx, q)
		return err
	})
	return reservations, next, err
}

func (s *Store) readReservationPage(ctx context.Context, q ReservationQuery) (reservations []*quota.Reservation, next *LedgerKey, err error) {
	keys, err := s.listLedgerKeys(ctx, q)
	if err != nil || len(keys) == 0 {
		return nil, nil, err
	}
	if len(keys) > q.Count {
		keys, next = keys[:q.Count], &keys[q.Count-1]
	}
	ids := make([]quota.ID, len(keys))
	for i, key := range keys {
		ids[i] = key.ID
	}
	tx, err := s.beginUnshared(ctx)
	if err != nil {
		return nil, nil, err
	}
	defer tx.Close(ctx)
	byID := map[quota.ID]*quota.Reservation{}
	if err := tx.ReadReservations(ctx, slices.Clone(ids), byID); err != nil {
		return nil, nil, err
	}
	for _, id := range ids {
		// It may have been pruned or closed since its key was read.
		if r := byID[id]; r != nil && (r.State == quota.Open || !q.IsOpenOnly) {
			reservations = append(reservations, r)
		}
	}
	return reservations, next, nil
}

// listLedgerKeys returns one key more than q.Count, if there is one.
func (s *Store) listLedgerKeys(ctx context.Context, q ReservationQuery) (keys []LedgerKey, err error) {
	name := "list_reservations"
	if q.IsOpenOnly {
		name = "list_open_reservations"
	}
	beforeTime, beforeID := any("infinity"), quota.ID{}
	if q.Before != nil {
		beforeTime, beforeID = q.Before.CreatedAt.ToStd(), q.Before.ID
	}
	err = s.transact(ctx, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, s.loadSQL("force_index_scan")); err != nil {
			return err
		}
		rows, _ := tx.Query(ctx, s.loadSQL(name), q.User, beforeTime, [16]byte(beforeID), q.Count+1)
		keys, err = pgx.CollectRows(rows, func(row pgx.CollectableRow) (key LedgerKey, err error) {
			var createdAt time.Time
			err = row.Scan(&createdAt, (*[16]byte)(&key.ID))
			key.CreatedAt = dbtime.FromStd(createdAt)
			return key, err
		})
		return err
	})
	return keys, err
}
