package pgtest

import (
	"context"
	"errors"
	"net/url"
	"testing"

	"github.com/jackc/pgx/v5"
)

// Citus keeps its metadata in each database, so a test's database must be created on every node,
// and the nodes must be registered in it. The registration is done once, in a template.

// IsCitus reports whether the schemas in a test's database are distributed.
func IsCitus(t testing.TB) bool {
	t.Helper()
	return len(getServer(t).nodes) > 1
}

// SkipOnCitus skips the test on Citus, and logs reason.
func SkipOnCitus(t testing.TB, reason string) {
	t.Helper()
	if IsCitus(t) {
		t.Skip("on Citus, " + reason)
	}
}

// listWorkers returns the addresses of a Citus coordinator's workers, or nil for plain Postgres.
func (n *node) listWorkers(ctx context.Context) ([]string, error) {
	var citus bool
	if err := n.admin.QueryRow(ctx, "SELECT to_regclass('pg_dist_node') IS NOT NULL").Scan(&citus); err != nil || !citus {
		return nil, err
	}
	rows, _ := n.admin.Query(ctx, "SELECT node_name || ':' || node_port FROM citus_get_active_worker_nodes() ORDER BY 1")
	workers, err := pgx.CollectRows(rows, pgx.RowTo[string])
	if err == nil && len(workers) == 0 {
		err = errors.New("this Citus coordinator has no workers: add them with citus_add_node")
	}
	return workers, err
}

// createCitusTemplate creates the database from which each test's database is copied.
func (s *server) createCitusTemplate(ctx context.Context) error {
	s.template = newName()
	for _, n := range s.nodes {
		if _, err := n.admin.Exec(ctx, "CREATE DATABASE "+s.template); err != nil {
			return err
		}
		if err := n.execInDatabase(ctx, s.template, "CREATE EXTENSION citus"); err != nil {
			return err
		}
		if err := n.storePassword(ctx, s.template, n.url.User); err != nil {
			return err
		}
	}
	for i, n := range s.nodes {
		join := "SELECT citus_add_node($1, $2)"
		if i == 0 {
			join = "SELECT citus_set_coordinator_host($1, $2)"
		}
		if err := s.nodes[0].execInDatabase(ctx, s.template, join, n.url.Hostname(), n.admin.Config().ConnConfig.Port); err != nil {
			return err
		}
	}
	return s.closeTemplate(ctx, s.template)
}

// closeTemplate ends all sessions in database, which cannot be copied while Citus's daemon is connected to it.
func (s *server) closeTemplate(ctx context.Context, database string) error {
	return s.execOnAllNodes(ctx,
		"ALTER DATABASE "+database+" ALLOW_CONNECTIONS false",
		"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '"+database+"'")
}

// enableSharding makes Citus place each new schema of database on a worker. It does nothing on plain Postgres.
func (s *server) enableSharding(ctx context.Context, database string, owner *url.Userinfo) error {
	if len(s.nodes) == 1 {
		return nil
	}
	for _, n := range s.nodes {
		if err := n.storePassword(ctx, database, owner); err != nil {
			return err
		}
	}
	return s.execOnAllNodes(ctx, "ALTER DATABASE "+database+" SET citus.enable_schema_based_sharding = on")
}

// storePassword lets the node connect to the other nodes as role, for queries in database.
func (n *node) storePassword(ctx context.Context, database string, role *url.Userinfo) error {
	password, _ := role.Password()
	return n.execInDatabase(ctx, database, "INSERT INTO pg_dist_authinfo VALUES (0, $1, $2)", role.Username(), "password='"+password+"'")
}

func (n *node) execInDatabase(ctx context.Context, database, sql string, args ...any) error {
	u := n.url
	u.Path = database
	conn, err := pgx.Connect(ctx, u.String())
	if err != nil {
		return err
	}
	_, err = conn.Exec(ctx, sql, args...)
	return errors.Join(err, conn.Close(ctx))
}
