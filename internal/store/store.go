// Package store keeps Ration's state in Postgres, and holds all the SQL that is not in
// package migrations. A batch of calls uses a [Tx]; everything else is a method of [Store].
//
// Behind a pooler it keeps no session state, so it works through PgBouncer in transaction
// mode without any setting.
package store

import (
	"cmp"
	"context"
	"embed"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/semaphore"

	"github.com/ration/ration/internal/pgpipeline"
	"github.com/ration/ration/internal/pgpool"
)

// DefaultSchema is the schema that the SQL files name.
const DefaultSchema = "ration"

var (
	schemaName    = regexp.MustCompile(`^[a-z_][a-z0-9_]{0,62}$`)
	qualifiedName = regexp.MustCompile(`\b` + DefaultSchema + `\.\w*`)

	//go:embed sql/*.sql
	sqlFiles embed.FS
)

// Store is one schema of one database.
type Store struct {
	pool     *pgpool.Pool
	pipeline pgpipeline.Client
	schema   string
	// changing admits one operator's change or reader's barrier at a time, so that those that wait
	// for a lock or a standby cannot take every connection.
	changing *semaphore.Weighted
	// sampling does the same for SampleCalls, which can read 50,000 rows.
	sampling *semaphore.Weighted
	prices   priceCache
	// changingAccounts is like changing. It is separate so that an import does not delay a pause.
	changingAccounts *semaphore.Weighted
	zones            zoneCache
}

// Open connects to the database. An empty schema means [DefaultSchema].
func Open(ctx context.Context, url, schema string) (*Store, error) {
	schema = cmp.Or(schema, DefaultSchema)
	if !schemaName.MatchString(schema) {
		return nil, fmt.Errorf("schema %q: use up to 63 lower-case letters, digits and underscores", schema)
	}
	pool, err := pgpool.Open(ctx, url)
	if err != nil {
		return nil, err
	}
	return &Store{
		pool: pool, schema: schema, changing: semaphore.NewWeighted(1), sampling: semaphore.NewWeighted(1),
		changingAccounts: semaphore.NewWeighted(1),
		pipeline:         pgpipeline.Client{Acquire: pool.Acquire, QualifyFunction: func(name string) string { return schema + "." + FunctionName(name) }},
	}, nil
}

// Close waits for the connections in use, and closes them all.
func (s *Store) Close() { s.pool.Close() }

// Reconnect is called after a connection has failed. It drops the others if they have failed
// too, or lead to a server that is no longer the primary. It does not block.
func (s *Store) Reconnect() {
	s.pipeline.StopSharing()
	s.pool.StartRevalidation()
}

// GetSchema returns the name of the schema.
func (s *Store) GetSchema() string { return s.schema }

// loadSQL returns sql/NAME.sql with its names resolved.
func (s *Store) loadSQL(name string) string {
	text, err := sqlFiles.ReadFile("sql/" + name + ".sql")
	if err != nil {
		panic(err) // The names are constants, and the files are embedded.
	}
	return s.ResolveNames(string(text))
}

// ResolveNames rewrites each ration.NAME in sql to use this store's schema and, if NAME is
// in migrations/functions, this program's version of the function or type.
func (s *Store) ResolveNames(sql string) string { return qualifyNames(sql, s.schema, FunctionName) }

// FunctionName returns the name under which [Store.Migrate] installs the function or type in
// migrations/functions/NAME.sql. It returns any other name unchanged.
func FunctionName(name string) string { return getCurrentDefinition().resolveFunction(name) }

// qualifyNames replaces each ration.NAME in sql with schema.rename(NAME).
func qualifyNames(sql, schema string, rename func(string) string) string {
	return qualifiedName.ReplaceAllStringFunc(sql, func(match string) string {
		return schema + "." + rename(strings.TrimPrefix(match, DefaultSchema+"."))
	})
}

var readCommitted = pgx.TxOptions{IsoLevel: pgx.ReadCommitted}

// transact runs f in a transaction whose statements each see the latest commits, whatever
// the database's default isolation level is.
func (s *Store) transact(ctx context.Context, f func(pgx.Tx) error) error {
	return classifyError(pgx.BeginTxFunc(ctx, s.pool, readCommitted, f))
}

// errUnchanged makes [Store.commitChange] roll back and succeed.
var errUnchanged = errors.New("nothing to change")

// commitChange commits an operator's change as durably as a batch. If f returns errUnchanged, the
// rows that f read are made durable instead.
func (s *Store) commitChange(ctx context.Context, f func(pgx.Tx) error) error {
	return s.commitAdmitted(ctx, s.changing, f)
}

// commitAdmitted is commitChange for the changes that admission limits.
func (s *Store) commitAdmitted(ctx context.Context, admission *semaphore.Weighted, f func(pgx.Tx) error) error {
	if err := admission.Acquire(ctx, 1); err != nil {
		return err
	}
	defer admission.Release(1)
	var server ServerID
	err := s.runReplicated(ctx, func(conn *pgxpool.Conn) error {
		return pgx.BeginTxFunc(ctx, conn, readCommitted, func(tx pgx.Tx) error {
			const query = "SELECT pg_postmaster_start_time(), ration.commit_durably() FROM ration.settings"
			if err := tx.QueryRow(ctx, s.ResolveNames(query)).Scan(&server, nil); err != nil {
				return err
			}
			return f(tx)
		})
	})
	if errors.Is(err, errUnchanged) {
		return s.waitForStandbyOf(ctx, server)
	}
	return err
}

// runReplicated runs commit, and fails if its wait for a synchronous standby was cancelled.
func (s *Store) runReplicated(ctx context.Context, commit func(*pgxpool.Conn) error) error {
	return s.pool.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
		return errors.Join(classifyError(commit(conn)), pgpipeline.TakeReplicationError(conn))
	})
}
