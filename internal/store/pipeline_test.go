package store_test

import (
	"context"
	"errors"
	"strconv"
	"sync"
	"testing"

	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
)

// Concurrent batches share one connection, so a reply could reach the wrong batch, or the
// failure of one could roll back another.
func TestConcurrentBatchesGetTheirOwnResults(t *testing.T) {
	t.Parallel()
	s := rationtest.New(t, pgtest.NewDatabase(t), formatPolicy("day"))
	const batchCount = 40
	requireNoError(t, decideBatch(t, s.Store, store.Unlocked, newReserve("ann", "made", 1))())
	var (
		writes         [batchCount]func() error
		expectedErrors [batchCount]error
		writers        sync.WaitGroup
	)
	for i := range writes {
		call := newReserve("user "+strconv.Itoa(i), "new", 1)
		if i%2 == 0 {
			call, expectedErrors[i] = newReserve("ann", "made", 1), store.ErrDuplicate
		}
		writes[i] = decideBatch(t, s.Store, store.Unlocked, call)
	}
	for i, write := range writes {
		writers.Go(func() {
			if err := write(); !errors.Is(err, expectedErrors[i]) {
				t.Errorf("batch %d: got %v, expected %v", i, err, expectedErrors[i])
			}
		})
	}
	writers.Wait()
	s.AssertRows("SELECT count(*), sum(reserved) FROM ration.usage", "21|21")
}

// The next batch would read the remainder of the reply as its own, and report a commit.
func TestPanicInRowHandlerConsumesReply(t *testing.T) {
	t.Parallel()
	s := rationtest.New(t, pgtest.NewDatabase(t), formatPolicy("day"))
	s.Exec(s.Store.ResolveNames(`CREATE OR REPLACE FUNCTION ration.read_history(ids uuid[], last_event_count integer) RETURNS SETOF ration.history LANGUAGE sql
		AS 'SELECT (NULL::ration.history).*'`)) // an event with a null step
	write := decideBatch(t, s.Store, store.Unlocked, newReserve("ann", "a", 60))
	if err := decideBatch(t, s.Store, store.Unlocked, newReserve("ann", "b", 60))(); err != nil {
		t.Error(err)
	}
	tx, err := s.Store.Begin(t.Context(), store.Unlocked)
	requireNoError(t, err)
	err = tx.ReadReservations(t.Context(), []quota.ID{{1}}, map[quota.ID]*quota.Reservation{})
	tx.Close(t.Context())
	if !errors.Is(err, store.ErrInvalidData) {
		t.Errorf("the corrupt row: got %v, expected %v", err, store.ErrInvalidData)
	}
	if err := write(); !errors.Is(err, store.ErrConflict) {
		t.Errorf("the batch that does not fit: got %v, expected %v", err, store.ErrConflict)
	}
}

func TestConnectionThatTimedOutIsNotUsedAgain(t *testing.T) {
	t.Parallel()
	pgtest.SkipOnCitus(t, "pg_sleep runs on a worker, where the test cannot observe it")
	s := rationtest.New(t, pgtest.NewDatabase(t), formatPolicy("day"))
	s.Exec(s.Store.ResolveNames(`CREATE OR REPLACE FUNCTION ration.read_history(ids uuid[], last_event_count integer) RETURNS SETOF ration.history LANGUAGE sql
		AS 'SELECT h.* FROM pg_sleep(600) LEFT JOIN ration.history AS h ON false'`))
	blocked, err := s.Store.Begin(t.Context(), store.Unlocked)
	requireNoError(t, err)
	defer blocked.Close(t.Context())

	ctx, cancel := context.WithCancel(t.Context())
	failed := make(chan error)
	go func() { failed <- blocked.ReadReservations(ctx, []quota.ID{{1}}, map[quota.ID]*quota.Reservation{}) }()
	const countSleeping = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'"
	s.WaitUntil("the read is blocked", func() bool { return s.Query(countSleeping) == "1" })
	cancel()
	if err := <-failed; !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, expected the context's error", err)
	}
	if err := decideBatch(t, s.Store, store.Unlocked, newReserve("bob", "b", 2))(); err != nil {
		t.Error(err)
	}
	s.WaitUntil("Postgres has cancelled the statement", func() bool { return s.Query(countSleeping) == "0" })
	s.AssertRows("SELECT subject, reserved FROM ration.usage", "bob|2")
}
