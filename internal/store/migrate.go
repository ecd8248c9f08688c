package store

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/sleep"
)

// After its online phase (see migrate_online.go), an upgrade is one transaction. It locks every
// table, retires the functions of earlier builds, applies the pending migrations and installs
// this build's functions. Replicas therefore see the old schema or the new one, and keep
// working if the upgrade is interrupted.
//
// A retired function keeps its signature and raises an error, which is what stops an older
// replica from writing. Without pending migrations nothing is locked or retired, so builds
// that differ only in their functions can serve side by side.

const (
	lockRetryDelay   = 500 * time.Millisecond
	lockPollInterval = 100 * time.Millisecond
)

// MigrateOption configures [Store.Migrate].
type MigrateOption func(*migrator)

// WithProgress has Migrate call report at the start of each step, and again at each interval
// while the step lasts. Calls of report do not overlap.
func WithProgress(interval time.Duration, report func(step string, elapsed time.Duration)) MigrateOption {
	return func(m *migrator) { m.progressInterval, m.report = interval, report }
}

// Migrate brings the schema up to date, and returns how many migrations that took.
// Any number of processes may call it at once. It returns [ErrSchemaNewer] if a later
// release has migrated the schema.
func (s *Store) Migrate(ctx context.Context, options ...MigrateOption) (applied int, err error) {
	return s.migrateTo(ctx, getCurrentDefinition(), options...)
}

func (s *Store) migrateTo(ctx context.Context, d *schemaDefinition, options ...MigrateOption) (applied int, err error) {
	m := &migrator{store: s, definition: d, chunkSize: defaultChunkSize}
	for _, option := range options {
		option(m)
	}
	err = m.retry(ctx, func() error {
		if err := m.transact(ctx, func(tx pgx.Tx) error { return m.createSchema(ctx, tx) }); err != nil {
			return err
		}
		if err := m.runOnlinePhase(ctx); err != nil {
			return err
		}
		return m.transact(ctx, func(tx pgx.Tx) (err error) {
			applied, err = m.upgrade(ctx, tx)
			return err
		})
	})
	if err == nil {
		delegate := func(tx pgx.Tx) error { return execScript(ctx, tx, s.loadSQL("delegate")) }
		err = m.retry(ctx, func() error { return m.transact(ctx, delegate) })
	}
	if err != nil {
		return 0, fmt.Errorf("migrate schema %s: %w", s.schema, err)
	}
	return applied, nil
}

// migrator is one run of [Store.Migrate].
type migrator struct {
	store            *Store
	definition       *schemaDefinition
	report           func(step string, elapsed time.Duration) // may be nil
	reportMutex      sync.Mutex                               // steps can be nested
	progressInterval time.Duration
	chunkSize        int // the most events in one transaction of a backfill
}

// retry runs attempt again after each failure that time or a new backfill cures. An attempt
// fails if a lock is not granted in time, so that the calls queued behind it proceed.
func (m *migrator) retry(ctx context.Context, attempt func() error) error {
	for {
		err := attempt()
		switch {
		case hasSQLState(err, "55P03", "40P01"): // lock_not_available, deadlock_detected
			err = m.waitForLockHolders(ctx)
		case errors.Is(err, errBackfillStale):
			dropProgress := func(tx pgx.Tx) error { return m.dropBackfillProgress(ctx, tx) }
			err = m.runStep("Calls continue. Starting again, because a prune or a late event changed the history that was read", func() error {
				return m.retry(ctx, func() error { return m.transact(ctx, dropProgress) })
			})
		default:
			return err
		}
		if err != nil {
			return err
		}
	}
}

// transact runs f in a transaction that excludes other migrators of the schema.
func (m *migrator) transact(ctx context.Context, f func(pgx.Tx) error) error {
	// The settings are sent with BEGIN, before any timeout of the session can elapse.
	options := pgx.TxOptions{BeginQuery: m.store.loadSQL("begin_migration")}
	return pgx.BeginTxFunc(ctx, m.store.pool, options, func(tx pgx.Tx) error {
		if err := m.lockMigrations(ctx, tx); err != nil {
			return err
		}
		return f(tx)
	})
}

// lockMigrations takes the schema's advisory lock until tx ends. A session lock would not
// work, because PgBouncer lends the session to other clients.
func (m *migrator) lockMigrations(ctx context.Context, tx pgx.Tx) error {
	tryLock := func() (locked bool, err error) {
		err = tx.QueryRow(ctx, m.store.loadSQL("lock_migrations"), m.store.schema).Scan(&locked)
		return locked, err
	}
	if locked, err := tryLock(); locked || err != nil {
		return err
	}
	return m.runStep("Waiting for another `ration migrate` to finish", func() error { return pollUntil(ctx, tryLock) })
}

// waitForLockHolders waits, without requesting a lock, for the end of the transactions
// that now have locks in the schema.
func (m *migrator) waitForLockHolders(ctx context.Context) error {
	var (
		transactions []string // nil selects all
		processIDs   string
	)
	haveEnded := func() (bool, error) {
		err := m.store.pool.QueryRow(ctx, m.store.loadSQL("lock_holders"), m.store.schema, transactions).Scan(&transactions, &processIDs)
		return len(transactions) == 0, err
	}
	// The queued calls run during this delay, so their short transactions are not reported.
	if _, err := haveEnded(); err != nil {
		return err
	}
	sleep.For(ctx, lockRetryDelay)
	if ended, err := haveEnded(); ended || err != nil {
		return err
	}
	step := "Calls continue. Waiting for the transactions of these Postgres process ids to end: " + processIDs
	return m.runStep(step, func() error { return pollUntil(ctx, haveEnded) })
}

// createSchema needs a transaction of its own. If the first table were created in the same one,
// Citus would copy its owner to the workers as that owner, which only a superuser may do.
func (m *migrator) createSchema(ctx context.Context, tx pgx.Tx) error {
	state, err := m.store.readSchemaState(ctx, tx, m.definition)
	switch {
	case err != nil:
		return err
	case state.isKeyword:
		return fmt.Errorf("the name %q is a keyword of SQL: choose another schema", m.store.schema)
	case !state.exists: // IF NOT EXISTS would need the right to create schemas even when it exists.
		_, err = tx.Exec(ctx, "CREATE SCHEMA "+m.store.schema)
	}
	return err
}

func (m *migrator) upgrade(ctx context.Context, tx pgx.Tx) (applied int, err error) {
	s := m.store
	state, err := s.readSchemaState(ctx, tx, m.definition)
	if err != nil {
		return 0, err
	}
	if !state.hasMigrationsTable {
		if err := execScript(ctx, tx, s.loadSQL("create_migrations")); err != nil {
			return 0, err
		}
	}
	if state.version < m.definition.getLatestVersion() {
		if applied, err = m.applyMigrations(ctx, tx, state.version); err != nil {
			return 0, err
		}
	}
	if !state.hasFunctions {
		err = m.runStep("Installing the SQL functions", func() error { return m.installFunctions(ctx, tx) })
	}
	return applied, err
}

// applyMigrations applies the migrations after fromVersion, and retires every installed function.
func (m *migrator) applyMigrations(ctx context.Context, tx pgx.Tx, fromVersion int) (applied int, err error) {
	if err := m.execGenerated(ctx, tx, "lock_tables"); err != nil {
		return 0, err
	}
	for _, next := range m.definition.listMigrationsAfter(fromVersion) {
		err := m.runStep("Applying "+next.formatTitle(), func() error {
			if next.backfill != nil {
				if err := m.finishBackfill(ctx, tx, next); err != nil {
					return err
				}
			}
			return next.apply(ctx, m.store, tx)
		})
		if err != nil {
			return 0, fmt.Errorf("%s: %w", next.formatTitle(), err)
		}
		record := m.store.ResolveNames("INSERT INTO ration.migrations (version_id, is_applied) VALUES ($1, true)")
		if _, err := tx.Exec(ctx, record, next.version); err != nil {
			return 0, err
		}
		applied++
	}
	if err := m.dropBackfillProgress(ctx, tx); err != nil {
		return 0, err
	}
	return applied, m.execGenerated(ctx, tx, "retire_functions")
}

func (m *migrator) installFunctions(ctx context.Context, tx pgx.Tx) error {
	d := m.definition
	for _, name := range d.sortFunctions() {
		if err := execScript(ctx, tx, qualifyNames(d.functions[name], m.store.schema, d.resolveFunction)); err != nil {
			return fmt.Errorf("install function %s: %w", name, err)
		}
	}
	return nil
}

// execGenerated executes, one by one, the statements that the query in sql/NAME.sql returns.
func (m *migrator) execGenerated(ctx context.Context, tx pgx.Tx, name string) error {
	rows, _ := tx.Query(ctx, m.store.loadSQL(name), m.store.schema)
	statements, err := pgx.CollectRows(rows, pgx.RowTo[string])
	if err != nil {
		return err
	}
	for _, statement := range statements {
		if _, err := tx.Exec(ctx, statement); err != nil {
			return err
		}
	}
	return nil
}

// runStep runs f, and reports the step until f returns.
func (m *migrator) runStep(step string, f func() error) error {
	if m.report == nil {
		return f()
	}
	report := func(elapsed time.Duration) {
		m.reportMutex.Lock()
		defer m.reportMutex.Unlock()
		m.report(step, elapsed)
	}
	report(0)
	var reporter sync.WaitGroup
	defer reporter.Wait()
	done := make(chan struct{})
	defer close(done)
	reporter.Go(func() {
		start := time.Now()
		for ticks := time.Tick(m.progressInterval); ; {
			select {
			case <-done:
				return
			case <-ticks:
				report(time.Since(start))
			}
		}
	})
	return f()
}

func pollUntil(ctx context.Context, condition func() (bool, error)) error {
	for {
		sleep.For(ctx, lockPollInterval)
		if done, err := condition(); done || err != nil {
			return err
		}
	}
}

// CheckSchema fails unless the schema has exactly this program's migrations, and its
// functions. The error names the command to run, or is [ErrSchemaNewer].
func (s *Store) CheckSchema(ctx context.Context) error {
	d := getCurrentDefinition()
	state, err := s.readSchemaState(ctx, s.pool, d)
	command := "ration migrate"
	if s.schema != DefaultSchema {
		command += " --schema " + s.schema
	}
	switch {
	case err != nil:
		return fmt.Errorf("check schema %s: %w", s.schema, err)
	case !state.hasMigrationsTable:
		return fmt.Errorf("the database has no schema %s yet: run `%s`", s.schema, command)
	case state.version < d.getLatestVersion():
		return fmt.Errorf("schema %s is at version %d, and this program needs %d: run `%s`", s.schema, state.version, d.getLatestVersion(), command)
	case !state.hasFunctions:
		return fmt.Errorf("schema %s does not have this program's SQL functions: run `%s`", s.schema, command)
	}
	return nil
}

// schemaState is what the database has of a [schemaDefinition].
type schemaState struct {
	isKeyword          bool // the schema's name cannot be used without quotes
	exists             bool
	hasMigrationsTable bool
	hasFunctions       bool
	version            int // of the last migration applied
}

// schemaQuerier is a pool or a transaction.
type schemaQuerier interface {
	QueryRow(ctx context.Context, sql string, args ...any) pgx.Row
}

// readSchemaState returns [ErrSchemaNewer] if the schema has a migration later than those of d.
func (s *Store) readSchemaState(ctx context.Context, db schemaQuerier, d *schemaDefinition) (state schemaState, err error) {
	err = db.QueryRow(ctx, s.loadSQL("schema_state"), s.schema, d.resolveFunction("check_version")).
		Scan(&state.isKeyword, &state.exists, &state.hasMigrationsTable, &state.hasFunctions)
	if err != nil || !state.hasMigrationsTable {
		return state, err
	}
	err = db.QueryRow(ctx, s.ResolveNames("SELECT coalesce(max(version_id), 0) FROM ration.migrations")).Scan(&state.version)
	if err == nil && state.version > d.getLatestVersion() {
		err = fmt.Errorf("found version %d, expected %d: %w", state.version, d.getLatestVersion(), ErrSchemaNewer)
	}
	return state, err
}
