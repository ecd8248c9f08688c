package store

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"regexp"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/ration/ration/internal/dbtime"
)

// The online phase of an upgrade does the work that grows with the history, while the old
// replicas still serve. It builds the indexes of the pending migrations, and fills their new
// tables from the history in chunks of time. It only adds objects that old replicas do not
// name, and keeps its progress in the database, so any migrator can continue it.
//
// The upgrade's transaction then fills the remaining range. An event can be stored in a range
// that is already filled, after a slow commit or a clock that was set back, and a prune can
// delete one. A checksum of the filled events detects both, and the backfill starts again.

const (
	// firstReleasedVersion is the schema version of stored format 1. Earlier ones have no online phase.
	firstReleasedVersion = 10
	defaultChunkSize     = 100_000 // in events
	// commitMargin is how far the online phase stays behind the clock, so that every event
	// of a chunk has normally been committed.
	commitMargin = 10 * time.Second
)

var (
	errBackfillStale = errors.New("the history changed in a range of time that was already backfilled")

	onlineIndexStatement = regexp.MustCompile(`(?m)^CREATE INDEX (IF NOT EXISTS (\w+) ON (ration\.\w+)[^;]*);`)
)

// onlineIndex is an index that a migration creates with IF NOT EXISTS.
type onlineIndex struct{ name, table, createConcurrently string }

func findOnlineIndexes(script string) (indexes []onlineIndex) {
	for _, match := range onlineIndexStatement.FindAllStringSubmatch(script, -1) {
		indexes = append(indexes, onlineIndex{name: match[2], table: match[3], createConcurrently: "CREATE INDEX CONCURRENTLY " + match[1]})
	}
	return indexes
}

// backfill is the scripts of one migration in migrations/backfill.
type backfill struct{ tables, fill, pruned string }

// runOnlinePhase does what remains of the online phase. It does nothing on a current schema.
func (m *migrator) runOnlinePhase(ctx context.Context) error {
	var state schemaState
	err := m.transact(ctx, func(tx pgx.Tx) (err error) {
		state, err = m.store.readSchemaState(ctx, tx, m.definition)
		return err
	})
	if err != nil || state.version < firstReleasedVersion {
		return err
	}
	for _, next := range m.definition.listMigrationsAfter(state.version) {
		for _, index := range next.indexes {
			if err := m.buildIndex(ctx, index); err != nil {
				return fmt.Errorf("build index %s: %w", index.name, err)
			}
		}
		if next.backfill != nil {
			step := "Calls continue. Reading the history for " + next.formatTitle()
			if err := m.runStep(step, func() error { return m.fillOnline(ctx, next) }); err != nil {
				return fmt.Errorf("backfill for %s: %w", next.formatTitle(), err)
			}
		}
	}
	return nil
}

// buildIndex returns once the index is valid.
func (m *migrator) buildIndex(ctx context.Context, index onlineIndex) error {
	for {
		var isValid bool
		err := m.transact(ctx, func(tx pgx.Tx) (err error) {
			isValid, err = m.dropIndexIfInvalid(ctx, tx, index)
			return err
		})
		if isValid || err != nil {
			return err
		}
		err = m.runStep("Calls continue. Building the index "+index.name, func() error {
			return m.store.pool.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
				defer conn.Conn().Close(ctx) // discards the session's settings
				if _, err := conn.Exec(ctx, m.store.loadSQL("disable_session_timeouts"), conn.Conn().PgConn().PID()); err != nil {
					return err
				}
				_, err := conn.Exec(ctx, m.store.ResolveNames(index.createConcurrently))
				return err
			})
		})
		if err != nil {
			return err
		}
	}
}

// dropIndexIfInvalid drops what an interrupted build has left.
func (m *migrator) dropIndexIfInvalid(ctx context.Context, tx pgx.Tx, index onlineIndex) (isValid bool, err error) {
	name := m.store.schema + "." + index.name
	var exists bool
	readState := func() error { return tx.QueryRow(ctx, m.store.loadSQL("index_state"), name).Scan(&exists, &isValid) }
	if err := readState(); err != nil || isValid || !exists {
		return isValid, err
	}
	// An index is also invalid while it is being built. That build holds this lock, which blocks no call.
	if _, err := tx.Exec(ctx, m.store.ResolveNames("LOCK TABLE "+index.table+" IN SHARE UPDATE EXCLUSIVE MODE")); err != nil {
		return false, err
	}
	if err := readState(); err != nil || isValid {
		return isValid, err
	}
	_, err = tx.Exec(ctx, "DROP INDEX IF EXISTS "+name)
	return false, err
}

// fillOnline fills one chunk in each transaction, until it is within commitMargin of the clock.
func (m *migrator) fillOnline(ctx context.Context, next migration) error {
	var width dbtime.Time // of the previous chunk
	for isDone := false; !isDone; {
		err := m.transact(ctx, func(tx pgx.Tx) error {
			// Another migrator may have applied the migration. Its tables are then in use.
			state, err := m.store.readSchemaState(ctx, tx, m.definition)
			if isDone = state.version >= next.version; isDone || err != nil {
				return err
			}
			var now dbtime.Time
			if err := tx.QueryRow(ctx, m.store.loadSQL("clock")).Scan(&now, nil); err != nil {
				return err
			}
			target := now.Add(-commitMargin)
			from, err := m.openBackfill(ctx, tx, next)
			if err != nil {
				return err
			}
			if isDone = from >= target; isDone {
				return m.fillPruned(ctx, tx, next)
			}
			if width = 2 * width; width == 0 || width > target-from {
				width = target - from
			}
			if width, err = m.shrinkChunk(ctx, tx, from, width); err != nil {
				return err
			}
			isDone = from+width == target
			if err := m.fillChunk(ctx, tx, next, from, from+width); err != nil || !isDone {
				return err
			}
			return m.fillPruned(ctx, tx, next)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// openBackfill returns the time before which the events are filled in. It creates empty tables
// unless there are some from the same scripts.
func (m *migrator) openBackfill(ctx context.Context, tx pgx.Tx, next migration) (dbtime.Time, error) {
	s := m.store
	if err := execScript(ctx, tx, s.loadSQL("backfill_create_progress")); err != nil {
		return 0, err
	}
	hash := sha256.Sum256([]byte(next.backfill.tables + next.backfill.fill + next.backfill.pruned))
	var filledUntil time.Time
	err := tx.QueryRow(ctx, s.loadSQL("backfill_read_progress"), next.version, hash[:]).Scan(&filledUntil)
	if !errors.Is(err, pgx.ErrNoRows) {
		return dbtime.FromStd(filledUntil), err
	}
	if err := execScript(ctx, tx, s.ResolveNames(next.backfill.tables)); err != nil {
		return 0, err
	}
	err = tx.QueryRow(ctx, s.loadSQL("backfill_start"), next.version, hash[:]).Scan(&filledUntil)
	return dbtime.FromStd(filledUntil), err
}

// shrinkChunk halves width until that much time after from has at most chunkSize events.
func (m *migrator) shrinkChunk(ctx context.Context, tx pgx.Tx, from, width dbtime.Time) (dbtime.Time, error) {
	if err := m.setPlannerFlags(ctx, tx, "off"); err != nil {
		return 0, err
	}
	for ; width > 1; width /= 2 {
		var isTooLarge bool
		err := tx.QueryRow(ctx, m.store.loadSQL("backfill_is_chunk_too_large"), from.ToStd(), (from + width).ToStd(), m.chunkSize).Scan(&isTooLarge)
		if !isTooLarge || err != nil {
			return width, err
		}
	}
	return width, nil
}

// fillChunk records the chunk's checksum before it runs the script. An event that is committed
// in between is then missing from the checksum, which is the safe error.
func (m *migrator) fillChunk(ctx context.Context, tx pgx.Tx, next migration, from, to dbtime.Time) error {
	if _, err := tx.Exec(ctx, m.store.loadSQL("backfill_advance"), from.ToStd(), to.ToStd(), next.version); err != nil {
		return err
	}
	return execScript(ctx, tx, m.store.ResolveNames(next.backfill.fill), from.ToStd(), to.ToStd())
}

// fillPruned runs the script for the pruned events once, if there are any. It follows the last
// chunk, so that finishBackfill detects any event that is pruned after it.
func (m *migrator) fillPruned(ctx context.Context, tx pgx.Tx, next migration) error {
	tag, err := tx.Exec(ctx, m.store.loadSQL("backfill_record_cut"), next.version)
	if err != nil || tag.RowsAffected() == 0 || next.backfill.pruned == "" {
		return err
	}
	if err := m.setPlannerFlags(ctx, tx, nil); err != nil {
		return err
	}
	return execScript(ctx, tx, m.store.ResolveNames(next.backfill.pruned))
}

// finishBackfill runs in the upgrade's transaction. It returns errBackfillStale, or else
// leaves every event of the history in the migration's tables exactly once.
func (m *migrator) finishBackfill(ctx context.Context, tx pgx.Tx, next migration) error {
	from, err := m.openBackfill(ctx, tx, next)
	if err != nil {
		return err
	}
	var isIntact bool
	if err := tx.QueryRow(ctx, m.store.loadSQL("backfill_verify"), from.ToStd(), next.version).Scan(&isIntact); err != nil {
		return err
	}
	if !isIntact {
		return errBackfillStale
	}
	if err := m.setPlannerFlags(ctx, tx, "off"); err != nil {
		return err
	}
	if err := execScript(ctx, tx, m.store.ResolveNames(next.backfill.fill), from.ToStd(), "infinity"); err != nil {
		return err
	}
	return m.setPlannerFlags(ctx, tx, nil)
}

// setPlannerFlags sets the flags that would allow a scan of the whole history. A nil value resets them.
func (m *migrator) setPlannerFlags(ctx context.Context, tx pgx.Tx, value any) error {
	_, err := tx.Exec(ctx, m.store.loadSQL("backfill_set_planner_flags"), value)
	return err
}

// dropBackfillProgress makes every backfill that is still pending start again.
func (m *migrator) dropBackfillProgress(ctx context.Context, tx pgx.Tx) error {
	return execScript(ctx, tx, m.store.loadSQL("backfill_drop_progress"))
}
