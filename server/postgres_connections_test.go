package server_test

import (
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/store"
	"github.com/ration/ration/internal/testing/netfault"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
)

// These tests cover how a replica connects and reconnects to Postgres.

func TestReplicaServesOnRemainingConnectionsAtTheConnectionLimit(t *testing.T) {
	t.Parallel()
	pgtest.SkipOnCitus(t, "the limit would apply to the coordinator's own connections")
	s := newScenarioOnDatabase(t, pgtest.NewDatabase(t))
	conn, err := pgx.Connect(t.Context(), s.URL)
	s.requireNoError(err)
	defer conn.Close(t.Context())
	s.Store.Close()
	db := s.Replicas[0].GetStore()
	growPool(t, db, 3)
	_, err = conn.Exec(t.Context(), "ALTER DATABASE "+conn.Config().Database+" CONNECTION LIMIT 0")
	s.requireNoError(err)

	// Terminate all connections but one, so that concurrent users of the pool must wait for each
	// other.
	_, err = conn.Exec(t.Context(), `SELECT pg_terminate_backend(pid, 30000) FROM (SELECT pid FROM pg_stat_activity
		WHERE datname = current_database() AND application_name = 'ration' ORDER BY backend_start DESC OFFSET 1) AS others`)
	s.requireNoError(err)
	db.Reconnect()
	s.WaitUntil("a commit succeeds", func() bool { return db.CommitBarrier(t.Context()) == nil })
	s.WaitUntil("the replica is ready", s.Replicas[0].GetEngine().IsReady)

	var results []<-chan error
	for i := range 10 {
		quota := s.NewQuotaClient(0)
		results = append(results,
			runInBackground(func() error {
				return getError(quota.Reserve(t.Context(), newTenTokenReserve("user "+strconv.Itoa(i), "")))
			}),
			runInBackground(func() error { return getError(db.ReadClock(t.Context())) }),
			runInBackground(func() error { return db.CommitBarrier(t.Context()) }))
	}
	for _, result := range results {
		s.requireNoError(<-result)
	}
}

// Another client could take the slot of any connection that is closed.
func TestReconnectKeepsWorkingConnectionsToTheSameServer(t *testing.T) {
	t.Parallel()
	s := &scenario{Service: rationtest.New(t, pgtest.NewDatabase(t), dailyAndBudgetPolicy), t: t}
	growPool(t, s.Store, 3)
	const sessions = "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'ration'"
	s.Exec("SELECT pg_terminate_backend(max(pid), 30000) " + sessions)
	remainingPIDs := s.Query("SELECT string_agg(pid::text, ',') " + sessions)

	s.Store.Reconnect()
	for range 3 {
		s.requireNoError(s.Store.CommitBarrier(t.Context()))
	}
	s.AssertRows("SELECT count(*) >= 2 "+sessions+" AND pid IN ("+remainingPIDs+")", "t")
}

func TestReconnectLeavesAWritableServerThatTheAddressNoLongerReaches(t *testing.T) {
	t.Parallel()
	secondURL := startPostgres(t)
	formerURL := pgtest.NewDatabase(t)
	former, err := url.Parse(formerURL)
	if err != nil {
		t.Fatal(err)
	}
	// The second server gets the same login and database, and no schema.
	name := former.User.Username()
	password, _ := former.User.Password()
	s := &scenario{Service: rationtest.New(t, formerURL, dailyAndBudgetPolicy), t: t}
	execSQL(t, secondURL.String(), "CREATE ROLE "+name+" LOGIN PASSWORD '"+password+"'")
	execSQL(t, secondURL.String(), "CREATE DATABASE "+name)
	proxy, err := netfault.Listen(t.Context(), former.Host)
	s.requireNoError(err)
	t.Cleanup(proxy.Close)
	former.Host = proxy.Addr()
	db := openStore(t, former.String())
	growPool(t, db, 8)

	proxy.SetTarget(secondURL.Host)
	db.Reconnect()
	for range 8 {
		if err := db.CommitBarrier(t.Context()); err == nil || !strings.Contains(err.Error(), "does not exist") {
			t.Fatalf("got %v, expected the error of the server that has no schema", err)
		}
	}
}

func TestPassfileIsReadForEachConnection(t *testing.T) {
	t.Parallel()
	pgtest.SkipOnCitus(t, "the workers keep the old password")
	databaseURL := pgtest.NewDatabase(t)
	u, err := url.Parse(databaseURL)
	if err != nil {
		t.Fatal(err)
	}
	passfile := filepath.Join(t.TempDir(), "pgpass")
	writePassword := func(password string) {
		if err := os.WriteFile(passfile, []byte("*:*:*:*:"+password+"\n"), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	password, _ := u.User.Password()
	writePassword(password)
	u.User, u.RawQuery = url.User(u.User.Username()), "passfile="+url.QueryEscape(passfile)
	db := openStore(t, u.String())

	execSQL(t, databaseURL, "ALTER ROLE CURRENT_USER PASSWORD 'rotated'")
	writePassword("rotated")
	growPool(t, db, 2)
}

func TestConnectionUsesPreviousSettingsWhileAFileIsMissing(t *testing.T) {
	t.Parallel()
	serviceFile := filepath.Join(t.TempDir(), "pg_service.conf")
	if err := os.WriteFile(serviceFile, []byte("[ration]\nconnect_timeout=30\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	u, err := url.Parse(pgtest.NewDatabase(t))
	if err != nil {
		t.Fatal(err)
	}
	u.RawQuery = "service=ration&servicefile=" + url.QueryEscape(serviceFile)
	db := openStore(t, u.String())
	if err := os.Remove(serviceFile); err != nil {
		t.Fatal(err)
	}
	growPool(t, db, 2)
}

func TestLibpqClientParametersAreAccepted(t *testing.T) {
	t.Parallel()
	u, err := url.Parse(pgtest.NewDatabase(t))
	if err != nil {
		t.Fatal(err)
	}
	for _, query := range []string{
		"keepalives=1&keepalives_idle=30&keepalives_interval=5&keepalives_count=3&tcp_user_timeout=9000",
		"keepalives=0&fallback_application_name=other&load_balance_hosts=random&replication=false",
		"gssencmode=prefer&gsslib=gssapi&gssdelegation=0&sslcompression=0&requiressl=0",
		"ssl_min_protocol_version=TLSv1.2&ssl_max_protocol_version=TLSv1.3",
		"host=/no/such/directory&hostaddr=" + u.Hostname() + "&sslmode=prefer",
	} {
		u.RawQuery = query
		db, err := store.Open(t.Context(), u.String(), "")
		if err != nil {
			t.Errorf("%s: %v", query, err)
			continue
		}
		db.Close()
	}
}
