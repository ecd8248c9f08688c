// Package pgtest gives each test a fresh database on a real Postgres.
//
//	func TestMain(m *testing.M) { os.Exit(pgtest.Main(m)) }
//
// The tests of a package share one server, started on first use. Set
// RATION_TEST_DATABASE_URL to the URL of a role that may create roles and
// databases to use a server of your own. If that is a superuser's URL for a Citus
// coordinator, every schema that a test makes is distributed.
package pgtest

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/url"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/ration/ration/internal/localpg"
)

// settings trade durability for speed. A test that crashes Postgres starts its own server with
// package localpg.
var settings = map[string]string{"fsync": "off", "full_page_writes": "off", "max_connections": "500"}

// shared is the test binary's server; nil outside Main.
var shared *server

type server struct {
	start    func() error // runs connect once
	nodes    []*node      // the server, then its workers if it is a Citus coordinator
	template string       // empty for the default template
	dir      string
	local    *localpg.Postgres

	prepareOnce  sync.Once
	prepareErr   error
	preparedName string // of the template of [CopyDatabase], and of the role that owns its objects
}

type node struct {
	url   url.URL
	admin *pgxpool.Pool
}

// Main runs the tests, stops the server if they started one, and returns the
// exit code.
func Main(m *testing.M) int {
	shared = &server{}
	shared.start = sync.OnceValue(shared.connect)
	code := m.Run()
	if err := shared.stop(); err != nil {
		fmt.Fprintln(os.Stderr, "pgtest:", err)
		return 1
	}
	return code
}

// NewDatabase creates an empty database, owned by a new role that is not a superuser, and returns
// that role's URL. Both are dropped when the test ends.
func NewDatabase(t testing.TB) string {
	t.Helper()
	s := getServer(t)
	return s.createDatabase(t, cmp.Or(s.template, "DEFAULT"), "")
}

// CopyDatabase is [NewDatabase] for a database that prepare has initialized. On the package's own
// server and on Citus, prepare runs once and each test gets a copy, so every call must pass the same function.
func CopyDatabase(t testing.TB, prepare func(ctx context.Context, url string) error) string {
	t.Helper()
	s := getServer(t)
	if s.local == nil && !IsCitus(t) {
		databaseURL := NewDatabase(t)
		if err := prepare(t.Context(), databaseURL); err != nil {
			t.Fatalf("pgtest: %v", err)
		}
		return databaseURL
	}
	if s.prepareOnce.Do(func() { s.prepareErr = s.createPrepared(prepare) }); s.prepareErr != nil {
		t.Fatalf("pgtest: %v", s.prepareErr)
	}
	return s.createDatabase(t, s.preparedName, " IN ROLE "+s.preparedName)
}

func (s *server) createPrepared(prepare func(ctx context.Context, url string) error) error {
	ctx, name, password := context.Background(), newName(), rand.Text()
	s.preparedName = name
	err := s.execOnAllNodes(ctx, "CREATE ROLE "+name+" LOGIN PASSWORD '"+password+"'",
		"CREATE DATABASE "+name+" OWNER "+name+" TEMPLATE "+cmp.Or(s.template, "DEFAULT"))
	if err != nil {
		return err
	}
	u := s.nodes[0].url
	u.User, u.Path = url.UserPassword(name, password), name
	if err := s.enableSharding(ctx, name, u.User); err != nil {
		return err
	}
	if err := prepare(ctx, u.String()); err != nil {
		return err
	}
	return s.closeTemplate(ctx, name)
}

func (s *server) createDatabase(t testing.TB, template, roleOptions string) string {
	t.Helper()
	name, password := newName(), rand.Text()
	// Only a member of a role may create a database that the role owns.
	s.exec(t, "CREATE ROLE "+name+" LOGIN PASSWORD '"+password+"'"+roleOptions+" ROLE CURRENT_USER")
	t.Cleanup(func() { s.exec(t, "DROP ROLE "+name) })
	s.exec(t, "CREATE DATABASE "+name+" OWNER "+name+" TEMPLATE "+template)
	t.Cleanup(func() { s.exec(t, "DROP DATABASE "+name+" WITH (FORCE)") })

	u := s.nodes[0].url
	u.User, u.Path = url.UserPassword(name, password), name
	if err := s.enableSharding(t.Context(), name, u.User); err != nil {
		t.Fatalf("pgtest: %v", err)
	}
	return u.String()
}

func newName() string { return "test_" + strings.ToLower(rand.Text()) }

func getServer(t testing.TB) *server {
	t.Helper()
	if shared == nil {
		t.Fatal("pgtest: TestMain must call pgtest.Main")
	}
	if err := shared.start(); err != nil {
		t.Fatalf("pgtest: %v", err)
	}
	return shared
}

func (s *server) exec(t testing.TB, sql string) {
	t.Helper()
	// Not t.Context, which is cancelled before cleanups run.
	if err := s.execOnAllNodes(context.Background(), sql); err != nil {
		t.Fatalf("pgtest: %v", err)
	}
}

func (s *server) execOnAllNodes(ctx context.Context, statements ...string) error {
	for _, sql := range statements {
		for _, n := range s.nodes {
			if _, err := n.admin.Exec(ctx, sql); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *server) connect() (err error) {
	ctx := context.Background()
	address := os.Getenv("RATION_TEST_DATABASE_URL")
	if address == "" {
		if s.dir, err = os.MkdirTemp("", "ration-pgtest-"); err != nil {
			return err
		}
		if s.local, err = localpg.Start(ctx, localpg.Options{Dir: s.dir, Settings: settings}); err != nil {
			return err
		}
		address = s.local.URL()
	}
	u, err := url.Parse(address)
	if err != nil {
		return err
	}
	if err := s.addNode(ctx, *u); err != nil {
		return err
	}
	workers, err := s.nodes[0].listWorkers(ctx)
	if err != nil || len(workers) == 0 {
		return err
	}
	for _, u.Host = range workers {
		if err := s.addNode(ctx, *u); err != nil {
			return err
		}
	}
	return s.createCitusTemplate(ctx)
}

func (s *server) addNode(ctx context.Context, u url.URL) error {
	config, err := pgxpool.ParseConfig(u.String())
	if err != nil {
		return err
	}
	// Citus would propagate only some statements to the workers, so each node gets them directly.
	config.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
		return conn.PgConn().Exec(ctx, "SET citus.enable_ddl_propagation = off").Close()
	}
	admin, err := pgxpool.NewWithConfig(ctx, config)
	if err == nil {
		s.nodes = append(s.nodes, &node{u, admin})
	}
	return err
}

func (s *server) stop() (err error) {
	if s.template != "" {
		err = s.execOnAllNodes(context.Background(), "DROP DATABASE IF EXISTS "+s.template+" WITH (FORCE)")
	}
	if s.preparedName != "" && s.local == nil {
		err = errors.Join(err, s.execOnAllNodes(context.Background(),
			"DROP DATABASE IF EXISTS "+s.preparedName+" WITH (FORCE)", "DROP ROLE IF EXISTS "+s.preparedName))
	}
	for _, n := range s.nodes {
		n.admin.Close()
	}
	if s.local != nil {
		err = errors.Join(err, s.local.Stop())
	}
	return errors.Join(err, os.RemoveAll(s.dir))
}
