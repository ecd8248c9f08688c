package store_test

import (
	"errors"
	"net/url"
	"strconv"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
)

// decideBatch reads and decides a batch, and returns the function that writes it, so
// that a test can put another batch in between.
func decideBatch(t *testing.T, st *store.Store, locking store.Locking, calls ...*quota.Call) (write func() error) {
	t.Helper()
	ctx := t.Context()
	rules, now, err := st.LoadRules(ctx)
	requireNoError(t, err)
	tx, err := st.Begin(ctx, locking)
	requireNoError(t, err)
	reservations := map[quota.ID]*quota.Reservation{}
	for _, call := range calls {
		requireNoError(t, call.Prepare())
		if call.Op != quota.Reserve {
			requireNoError(t, tx.ReadReservations(ctx, []quota.ID{call.ID}, reservations))
		}
	}
	batch := quota.NewBatch(rules, now, calls, reservations)
	_, err = tx.ReadCounters(ctx, batch.Counters)
	requireNoError(t, err)
	decision := batch.Decide(now)
	return func() error {
		defer tx.Close(ctx)
		_, err := tx.Write(ctx, batch.Counters, decision)
		return err
	}
}

func newReserve(user, requestID string, tokens int64) *quota.Call {
	return &quota.Call{Op: quota.Reserve, User: user, RequestID: requestID, HasUsage: true, Usage: quota.Usage{Unsplit: tokens}}
}

func formatPolicy(window string) string {
	return "limits: {l: {per: user, unit: tokens, window: " + window + ", max: 100}}"
}

func TestWriteChecksPreconditions(t *testing.T) {
	t.Parallel()
	held := quota.NewID("ann", "held")
	for name, c := range map[string]struct {
		window                 string
		calls, concurrentCalls []*quota.Call
		expected               error
		expectedReserved       string
	}{
		"both fit":                 {"day", listCalls(newReserve("ann", "a", 50)), listCalls(newReserve("ann", "b", 40)), nil, "100"},
		"only one fits":            {"day", listCalls(newReserve("ann", "a", 50)), listCalls(newReserve("ann", "b", 41)), store.ErrConflict, "51"},
		"a new row":                {"day", listCalls(newReserve("bob", "a", 60)), listCalls(newReserve("bob", "b", 60)), store.ErrConflict, "70"},
		"no capacity for zero":     {"day", listCalls(newReserve("ann", "a", 0)), listCalls(newReserve("ann", "b", 90)), store.ErrConflict, "100"},
		"a timeline changed":       {"rolling 1h", listCalls(newReserve("ann", "a", 1)), listCalls(newReserve("ann", "b", 2)), store.ErrConflict, "12"},
		"the same request":         {"day", listCalls(newReserve("ann", "a", 20)), listCalls(newReserve("ann", "a", 20)), store.ErrDuplicate, "30"},
		"a refused duplicate":      {"day", listCalls(newReserve("ann", "held", 95)), nil, store.ErrDuplicate, "10"},
		"closed twice":             {"day", listCalls(&quota.Call{Op: quota.Refund, ID: held}), listCalls(newReserve("ann", "b", 30), &quota.Call{Op: quota.Settle, ID: held}), store.ErrDuplicate, "30"},
		"a reserve, then a refund": {"day", listCalls(newReserve("ann", "a", 90), &quota.Call{Op: quota.Refund, ID: held}), listCalls(newReserve("ann", "b", 5)), store.ErrConflict, "15"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := rationtest.New(t, pgtest.NewDatabase(t), formatPolicy(c.window))
			err := decideBatch(t, s.Store, store.Unlocked, newReserve("ann", "held", 10))()
			write := decideBatch(t, s.Store, store.Unlocked, c.calls...)
			if err = errors.Join(err, decideBatch(t, s.Store, store.Unlocked, c.concurrentCalls...)()); err != nil {
				t.Error(err)
			}
			if err := write(); !errors.Is(err, c.expected) {
				t.Errorf("got %v, expected %v", err, c.expected)
			}
			s.AssertRows("SELECT sum(reserved) FROM ration.usage", c.expectedReserved)
		})
	}
}

func listCalls(calls ...*quota.Call) []*quota.Call { return calls }

func TestRefusalUnderLocksLeavesNoRow(t *testing.T) {
	t.Parallel()
	s := rationtest.New(t, pgtest.NewDatabase(t), formatPolicy("day"))
	requireNoError(t, decideBatch(t, s.Store, store.Locked, newReserve("ann", "a", 101), newReserve("bob", "b", 1))())
	s.AssertRows("SELECT subject FROM ration.counters", "bob")
}

// A call with several limits then fetches one page of each, not one for each limit.
func TestCountersOfSubjectAreAdjacent(t *testing.T) {
	t.Parallel()
	s := rationtest.New(t, pgtest.NewDatabase(t), `
limits:
  questions: {per: user, unit: requests, window: day, max: 100}
  tokens: {per: user, unit: tokens, window: day, max: 100}`)
	requireNoError(t, decideBatch(t, s.Store, store.Unlocked, newReserve("ann", "a", 1), newReserve("bob", "a", 1), newReserve("cyd", "a", 1))())
	for _, order := range []string{"ctid", "ration.locator(limit_id, period, subject)"} {
		s.AssertRows(`SELECT count(*) FROM (SELECT subject, lag(subject) OVER (ORDER BY `+order+`) AS before FROM ration.counters) AS c
			WHERE subject = before`, "3")
	}
}

func TestCountersWithEqualLocatorsAreDistinct(t *testing.T) {
	t.Parallel()
	s := rationtest.New(t, pgtest.NewDatabase(t), formatPolicy("day"))
	s.Exec(`CREATE OR REPLACE FUNCTION ration.locator(limit_id integer, period timestamptz, subject text) RETURNS bigint
		LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN length(subject)`)
	err := errors.Join(
		decideBatch(t, s.Store, store.Unlocked, newReserve("ann", "a", 100))(),
		decideBatch(t, s.Store, store.Locked, newReserve("bob", "a", 2))(),
		decideBatch(t, s.Store, store.Unlocked, newReserve("bob", "b", 3), newReserve("cyd", "a", 4))())
	if err != nil {
		t.Error(err)
	}
	s.AssertRows("SELECT subject, reserved FROM ration.usage ORDER BY 1", "ann|100", "bob|5", "cyd|4")
}

// Plans are made while the tables have one row, and must not read more than they
// need once the tables have grown.
func TestPlansForSmallTablesUseIndexes(t *testing.T) {
	t.Parallel()
	pgtest.SkipOnCitus(t, "plans are not kept, and the statistics are on a worker")
	s := rationtest.New(t, pgtest.NewDatabase(t), formatPolicy("day"))
	s.Exec("ALTER TABLE ration.counters SET (autovacuum_enabled = off); ALTER TABLE ration.history SET (autovacuum_enabled = off)")
	oneConnection, err := url.Parse(s.URL)
	requireNoError(t, err)
	query := oneConnection.Query()
	query.Set("pool_max_conns", "1")
	oneConnection.RawQuery = query.Encode()
	st, err := store.Open(t.Context(), oneConnection.String(), "")
	requireNoError(t, err)
	defer st.Close()
	runAllStatements := func(user string) {
		err := errors.Join(
			decideBatch(t, st, store.SkipLocked, newReserve(user, "a", 1), newReserve("refused "+user, "b", 101))(),
			decideBatch(t, st, store.Locked, &quota.Call{Op: quota.Settle, ID: quota.NewID(user, "a")})())
		if _, _, expiryErr := st.TakeExpired(t.Context()); errors.Join(err, expiryErr) != nil {
			t.Fatal(err, expiryErr)
		}
	}
	runAllStatements("first")
	s.Exec("VACUUM ANALYZE ration.counters, ration.history, ration.expiry_queue, ration.overrides")
	runAllStatements("second")

	const rowCount = 3000
	calls := make([]*quota.Call, rowCount)
	for i := range calls {
		calls[i] = newReserve(strconv.Itoa(i), "a", 1)
	}
	requireNoError(t, decideBatch(t, st, store.Unlocked, calls...)())
	runAllStatements("third")

	st.Close() // a backend reports its statistics when it ends
	const statistics = `FROM pg_stat_user_tables WHERE relname IN ('counters', 'history')`
	s.WaitUntil("the statistics are reported", func() bool { return s.Query("SELECT sum(n_tup_upd) "+statistics) == strconv.Itoa(rowCount+6) })
	if read, _ := strconv.Atoi(s.Query("SELECT sum(seq_tup_read + idx_tup_fetch) " + statistics)); read > rowCount+100 {
		t.Errorf("%d rows were read to write %d", read, rowCount)
	}
}

func TestLookupOfCounterSkipsTheVersionsThatASnapshotKeeps(t *testing.T) {
	t.Parallel()
	pgtest.SkipOnCitus(t, "the buffers are on a worker")
	s := rationtest.New(t, pgtest.NewDatabase(t), formatPolicy("lifetime"))
	requireNoError(t, decideBatch(t, s.Store, store.Unlocked, newReserve("ann", "a", 1))())
	reader, err := pgx.Connect(t.Context(), s.URL)
	requireNoError(t, err)
	defer reader.Close(t.Context())
	lookup := s.Store.ResolveNames("SELECT * FROM ration.read_counters('{1}', '{epoch}', '{ann}', NULL)")
	_, err = reader.Exec(t.Context(), "BEGIN ISOLATION LEVEL REPEATABLE READ; "+lookup)
	requireNoError(t, err)
	s.Exec("DO $$ BEGIN FOR i IN 1..2000 LOOP UPDATE ration.counters SET used = i; END LOOP; END $$") // 25 pages

	_, err = reader.Exec(t.Context(), "COMMIT AND CHAIN")
	requireNoError(t, err)
	// EXPLAIN would also count the catalogs, which other tests' DDL makes a backend read again.
	countFetchedPages := func() (pageCount int) {
		requireNoError(t, reader.QueryRow(t.Context(), "SELECT pg_stat_get_xact_blocks_fetched('ration.counters'::regclass)").Scan(&pageCount))
		return pageCount
	}
	before := countFetchedPages()
	_, err = reader.Exec(t.Context(), lookup)
	requireNoError(t, err)
	if pageCount := countFetchedPages() - before; pageCount == 0 || pageCount > 10 {
		t.Errorf("the lookup read %d pages, expected from 1 to 10", pageCount)
	}
}
