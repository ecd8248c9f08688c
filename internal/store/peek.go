package store

import (
	"cmp"
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
)

// LiveSubject is the subject of a counter, and its account if it has one.
type LiveSubject struct{ Subject, Account string }

// ListLiveSubjects returns up to count subjects that have a counter of spec in the window that contains now.
// A subject is repeated if its billing window was reset.
func (s *Store) ListLiveSubjects(ctx context.Context, spec *counter.Spec, now dbtime.Time, count int) ([]LiveSubject, error) {
	first, last := spec.GetFirstLivePeriod(now), spec.GetPeriod(now).Start
	if spec.Window.IsBilling {
		last = now
	}
	rows, _ := s.pool.Query(ctx, s.loadSQL("list_subjects"), spec.ID, first.ToStd(), last.ToStd(), spec.Window.IsBilling, count)
	return pgx.CollectRows(rows, pgx.RowToStructByPos[LiveSubject])
}

// PeekCounters loads counters for display, outside any batch.
func (s *Store) PeekCounters(ctx context.Context, counters []*counter.Counter) error {
	tx, err := s.beginUnshared(ctx)
	if err != nil {
		return err
	}
	defer tx.Close(ctx)
	_, err = tx.ReadCounters(ctx, counters)
	for _, c := range counters {
		err = cmp.Or(err, c.Err)
	}
	return err
}
