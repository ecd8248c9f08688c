package store

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/ration/ration/internal/pgpool"
)

// This file checks that Postgres can take a replica's writes, and finds the sessions that block them.

// CommitBarrier commits a write that has no other effect. If it succeeds, Postgres is taking
// writes, and every earlier commit would survive a failover.
func (s *Store) CommitBarrier(ctx context.Context) error {
	_, err := s.WaitForStandby(ctx)
	return err
}

// WriteHeartbeat records that a replica can commit. A gap between heartbeats is an outage.
func (s *Store) WriteHeartbeat(ctx context.Context) error {
	return s.execReplicated(ctx, "SELECT ration.write_heartbeat()")
}

// CheckDiskSpace fails unless Postgres can store a call and has space for more.
func (s *Store) CheckDiskSpace(ctx context.Context) error {
	return s.execReplicated(ctx, "SELECT ration.check_disk_space()")
}

func (s *Store) execReplicated(ctx context.Context, sql string) error {
	return s.runReplicated(ctx, func(conn *pgxpool.Conn) error {
		_, err := conn.Exec(ctx, s.ResolveNames(sql))
		return err
	})
}

// MeasureRoundTrip returns the shortest of several round trips, because load delays any one of them.
func (s *Store) MeasureRoundTrip(ctx context.Context) (shortest time.Duration, err error) {
	var samples [5]time.Duration
	err = s.pool.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
		for i := range samples {
			startedAt := time.Now()
			if err := conn.Ping(ctx); err != nil {
				return err
			}
			samples[i] = time.Since(startedAt)
		}
		return nil
	})
	return slices.Min(samples[:]), err
}

// IsFsyncEnabled reports whether Postgres has fsync=on.
func (s *Store) IsFsyncEnabled(ctx context.Context) (enabled bool, err error) {
	err = s.pool.QueryRow(ctx, "SELECT current_setting('fsync')::boolean").Scan(&enabled)
	return enabled, err
}

// TerminateStalledSessions terminates the sessions of replicas that have stopped in the
// middle of a transaction in this schema, and returns their count.
func (s *Store) TerminateStalledSessions(ctx context.Context) (int64, error) {
	candidates, _, err := s.findStalledSessions(ctx, nil)
	if err != nil || len(candidates) == 0 {
		return 0, err
	}
	var stalled []int32
	const query = "SELECT array_agg(pid) FROM unnest($1::integer[]) AS pid WHERE NOT ration.is_waiting_for_node(pid)"
	if err := s.pool.QueryRow(ctx, s.ResolveNames(query), candidates).Scan(&stalled); err != nil {
		return 0, err
	}
	_, terminatedCount, err := s.findStalledSessions(ctx, stalled)
	return terminatedCount, err
}

// findStalledSessions returns the pids of the sessions that appear stalled, and terminates
// those of them that are in toTerminate.
func (s *Store) findStalledSessions(ctx context.Context, toTerminate []int32) (pids []int32, terminatedCount int64, err error) {
	err = s.transactAsLogin(ctx, func(tx pgx.Tx) error {
		var (
			pid          int32
			isTerminated bool
		)
		rows, _ := tx.Query(ctx, s.loadSQL("find_stalled_sessions"), pgpool.ApplicationName, s.schema, toTerminate)
		_, err := pgx.ForEachRow(rows, []any{&pid, &isTerminated}, func() error {
			pids = append(pids, pid)
			if isTerminated {
				terminatedCount++
			}
			return nil
		})
		return err
	})
	return pids, terminatedCount, err
}

// HasLockedCounters reports whether a session has held locks on counters for longer than a batch does.
func (s *Store) HasLockedCounters(ctx context.Context) (isLocked bool, err error) {
	err = s.transactAsLogin(ctx, func(tx pgx.Tx) error {
		return tx.QueryRow(ctx, s.loadSQL("has_locked_counters"), pgpool.ApplicationName, s.schema).Scan(&isLocked)
	})
	return isLocked, err
}

// transactAsLogin runs f as the role that logged in, which alone may inspect and terminate
// the other sessions of that login. After SET role it may have no privileges on the
// schema, so f can use only the catalogs.
func (s *Store) transactAsLogin(ctx context.Context, f func(pgx.Tx) error) error {
	return pgx.BeginTxFunc(ctx, s.pool, pgx.TxOptions{BeginQuery: "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL ROLE NONE"}, f)
}
