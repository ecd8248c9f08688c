package store

import (
	"context"
	"time"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/quota"
)

const (
	// expiryPageSize bounds the rows of one TakeExpired. A row has the reservations of one batch.
	expiryPageSize = 16
	// cleanupPageSize bounds the rows, and so the locks, of one DeleteEndedCounters.
	cleanupPageSize = 1000
)

// TakeExpired returns some open reservations that have expired, and whether there may be
// more. Any that are not closed within a second are returned again.
func (s *Store) TakeExpired(ctx context.Context) (expired []quota.ID, hasMore bool, err error) {
	var (
		rowCount int
		ids      [][16]byte
	)
	if err := s.pool.QueryRow(ctx, s.ResolveNames("SELECT * FROM ration.take_expired($1)"), expiryPageSize).Scan(&rowCount, &ids); err != nil {
		return nil, false, classifyError(err)
	}
	for _, id := range ids {
		expired = append(expired, id)
	}
	return expired, rowCount == expiryPageSize, nil
}

// DeleteEndedCounters examines the next page of a limit's counters after the given key, and
// deletes those that have nothing reserved and ended more than grace ago. It returns the
// last key of the page, and whether there may be another page.
func (s *Store) DeleteEndedCounters(ctx context.Context, after counter.Key, grace time.Duration) (last counter.Key, hasMore bool, err error) {
	now, err := s.ReadClock(ctx) // Citus allows no volatile function in a DELETE.
	if err != nil {
		return after, false, err
	}
	var (
		rowCount int
		period   time.Time
	)
	err = s.pool.QueryRow(ctx, s.loadSQL("delete_ended_counters"), after.Limit, after.Period.ToStd(), after.Subject, now.ToStd().Add(-grace), cleanupPageSize).
		Scan(&rowCount, &period, &last.Subject)
	last.Limit, last.Period = after.Limit, dbtime.FromStd(period)
	return last, rowCount == cleanupPageSize, classifyError(err)
}
