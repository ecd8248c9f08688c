package store_test

import (
	"errors"
	"net/url"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
)

func startOnCitus(t *testing.T) *rationtest.Service {
	t.Helper()
	if !pgtest.IsCitus(t) {
		t.Skip("RATION_TEST_DATABASE_URL is no Citus coordinator")
	}
	return rationtest.New(t, pgtest.NewDatabase(t), formatPolicy("day"))
}

// Without this, the other tests could pass on Citus with tables that never left the coordinator.
func TestOnCitusEveryTableIsOnOneWorker(t *testing.T) {
	t.Parallel()
	s := startOnCitus(t)
	requireNoError(t, decideBatch(t, s.Store, store.Unlocked, newReserve("ann", "a", 1))())
	s.AssertRows(`
		SELECT count(DISTINCT p.groupid), bool_and(coalesce(p.groupid, 0) > 0), sum(pg_relation_size(t.oid))
		FROM pg_class AS t
		LEFT JOIN pg_dist_shard AS s ON s.logicalrelid = t.oid
		LEFT JOIN pg_dist_placement AS p USING (shardid)
		WHERE t.relnamespace = 'ration'::regnamespace AND t.relkind IN ('r', 'p')`, "1|t|0")
	s.AssertRows("SELECT result FROM run_command_on_shards('ration.history', 'SELECT user_id FROM %s')", "ann")
}

// On Citus the timeout has to reach the worker, by a different mechanism for each Locking.
func TestBatchTimesOutOnLockedRow(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	s := rationtest.New(t, pgtest.NewDatabase(t), formatPolicy("day"))
	requireNoError(t, decideBatch(t, s.Store, store.Unlocked, newReserve("ann", "a", 1))())
	holder, err := s.DB.Begin(ctx)
	requireNoError(t, err)
	defer func() { _ = holder.Rollback(ctx) }()
	// A batch with no timeout eventually locks the row, and fails the test by succeeding.
	_, err = holder.Exec(ctx, "SELECT set_config('idle_in_transaction_session_timeout', '20s', true) FROM ration.counters FOR UPDATE")
	requireNoError(t, err)

	call := newReserve("ann", "b", 1)
	if err := decideBatch(t, s.Store, store.Unlocked, call)(); !errors.Is(err, store.ErrLocked) {
		t.Errorf("the write got %v", err)
	}
	rules, now, err := s.Store.LoadRules(ctx)
	requireNoError(t, err)
	tx, err := s.Store.Begin(ctx, store.Locked)
	requireNoError(t, err)
	defer tx.Close(ctx)
	batch := quota.NewBatch(rules, now, listCalls(call), map[quota.ID]*quota.Reservation{})
	if _, err := tx.ReadCounters(ctx, batch.Counters); !errors.Is(err, store.ErrLocked) {
		t.Errorf("the locking read got %v", err)
	}
}

func TestOnCitusTheWorkerCommitsSynchronously(t *testing.T) {
	t.Parallel()
	s := startOnCitus(t)
	for _, table := range []string{"expiry_queue", "actions"} {
		s.Exec("ALTER TABLE ration." + table + " ADD CONSTRAINT durable CHECK (current_setting('synchronous_commit') = 'on') NOT VALID")
	}
	s.Exec("ALTER ROLE CURRENT_USER SET synchronous_commit = off")
	s.DB.Reset()
	reopened, err := store.Open(t.Context(), s.URL, "")
	requireNoError(t, err)
	t.Cleanup(reopened.Close)
	s.Store = reopened
	s.AssertRows("SELECT current_setting('synchronous_commit') FROM ration.settings", "off")

	requireNoError(t, decideBatch(t, s.Store, store.Unlocked, newReserve("ann", "a", 1))())
	requireNoError(t, decideBatch(t, s.Store, store.Locked, newReserve("ann", "b", 1))())
	requireNoError(t, s.Store.CommitBarrier(t.Context()))
	s.ApplyPolicy(formatPolicy("day") + "\non_expiry: release")
}

func TestCitusGuideStatementsWork(t *testing.T) {
	t.Parallel()
	s := startOnCitus(t)
	page, err := os.ReadFile("../../docs/citus.md")
	requireNoError(t, err)
	blocks := regexp.MustCompile("(?s)```sql\n(.*?)```").FindAllStringSubmatch(string(page), -1)
	distribute, findWorker, acrossSchemas := blocks[0][1], blocks[1][1], blocks[2][1]
	s.Exec("SET LOCAL citus.enable_schema_based_sharding = off;" + distribute)
	p, err := policy.Parse("policy.yaml", []byte(formatPolicy("day")+"\nprices: {'*': {per_request: 1}}"))
	requireNoError(t, err)

	workers := map[string]bool{}
	for _, schema := range []string{"east", "west"} {
		coordinator := openSchema(t, s.URL, schema)
		_, err := coordinator.Migrate(t.Context())
		requireNoError(t, err)
		_, err = coordinator.ApplyPolicy(t.Context(), p, "operator", false)
		requireNoError(t, err)

		u, err := url.Parse(s.URL)
		requireNoError(t, err)
		u.Host = strings.Replace(s.Query(strings.Replace(findWorker, "east", schema, 1)), "|", ":", 1)
		workers[u.Host] = true
		// Each schema grants the whole of the same limit.
		worker := openSchema(t, u.String(), schema)
		requireNoError(t, decideBatch(t, worker, store.Unlocked, newReserve("ann", "a", 100))())
		requireNoError(t, decideBatch(t, worker, store.Locked, &quota.Call{Op: quota.Settle, ID: quota.NewID("ann", "a")})())
	}
	if len(workers) != 2 {
		t.Errorf("the schemas are on %v", workers)
	}
	s.AssertRows(acrossSchemas, "2")
	s.AssertRows(strings.ReplaceAll(acrossSchemas, "ledger", "daily_usage"), "2")
}

func openSchema(t *testing.T, url, schema string) *store.Store {
	t.Helper()
	st, err := store.Open(t.Context(), url, schema)
	requireNoError(t, err)
	t.Cleanup(st.Close)
	return st
}
