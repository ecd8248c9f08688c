package server_test

import (
	"net/url"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/localpg"
	"github.com/ration/ration/internal/store"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
	"github.com/ration/ration/internal/testing/testcluster"
)

// This file has the fixtures for connections, PgBouncer and standbys.

// openStore opens a store that is closed when the test ends.
func openStore(t *testing.T, databaseURL string) *store.Store {
	t.Helper()
	db, err := store.Open(t.Context(), databaseURL, "")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(db.Close)
	return db
}

// growPool makes a store open count connections, and leaves them idle.
func growPool(t *testing.T, db *store.Store, count int) {
	t.Helper()
	for range count {
		tx, err := db.Begin(t.Context(), store.Locked)
		if err != nil {
			t.Fatal(err)
		}
		defer tx.Close(t.Context())
	}
}

func execSQL(t *testing.T, databaseURL, sql string) {
	t.Helper()
	conn, err := pgx.Connect(t.Context(), databaseURL)
	if err == nil {
		defer conn.Close(t.Context())
		_, err = conn.Exec(t.Context(), sql)
	}
	if err != nil {
		t.Fatal(err)
	}
}

func migrateConcurrently(t *testing.T, databaseURL, schema string) {
	var migrating sync.WaitGroup
	for range 5 {
		migrating.Go(func() {
			db, err := store.Open(t.Context(), databaseURL, schema)
			if err == nil {
				defer db.Close()
				_, err = db.Migrate(t.Context())
			}
			if err != nil {
				t.Error(err)
			}
		})
	}
	migrating.Wait()
}

// startPostgres starts a server for this test alone, and returns its superuser's URL.
func startPostgres(t *testing.T) *url.URL {
	t.Helper()
	postgres, err := localpg.Start(t.Context(), localpg.Options{Dir: t.TempDir(), Settings: map[string]string{"fsync": "off"}})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = postgres.Stop() })
	u, err := url.Parse(postgres.URL())
	if err != nil {
		t.Fatal(err)
	}
	return u
}

// startPair starts a primary and its synchronous standby, and a gateway to them.
func startPair(t *testing.T) (*testcluster.Pair, *testcluster.Gateway) {
	t.Helper()
	pair, err := testcluster.StartPair(t.Context(), t.TempDir(), map[string]string{"fsync": "off"})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = pair.Stop() })
	gateway, err := pair.NewGateway(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	return pair, gateway
}

// startPgBouncer starts PgBouncer in transaction mode in front of databaseURL, and returns its URL.
// It assigns server connections round-robin, so session state does not survive a transaction.
func startPgBouncer(t *testing.T, databaseURL string) string {
	t.Helper()
	pooler, err := testcluster.StartPgBouncer(t.Context(), pgtest.RequireProgram(t, "pgbouncer"), t.TempDir(), databaseURL)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(pooler.Kill)
	return pooler.URL
}

// runWithAndWithoutPgBouncer runs test on a direct connection and behind PgBouncer. roleSetting,
// unless it is empty, becomes a default of the database's role.
func runWithAndWithoutPgBouncer(t *testing.T, roleSetting string, test func(s *scenario)) {
	t.Parallel()
	for _, route := range []string{"direct", "PgBouncer"} {
		t.Run(route, func(t *testing.T) {
			t.Parallel()
			databaseURL := pgtest.NewDatabase(t)
			if roleSetting != "" {
				execSQL(t, databaseURL, "ALTER ROLE CURRENT_USER SET "+roleSetting)
			}
			if route == "direct" {
				test(newScenarioOnDatabase(t, databaseURL))
				return
			}
			pooled := startPgBouncer(t, databaseURL)
			migrateConcurrently(t, pooled, "")
			s := &scenario{Service: rationtest.New(t, databaseURL, dailyAndBudgetPolicy), t: t}
			s.URL = pooled // Only the replicas use this; the test's own queries bypass the pooler.
			test(s.addReplicaWithClient())
		})
	}
}
