package store

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/ration/ration/internal/dbtime"
)

// This file waits for a synchronous standby after a transaction has ended. While Postgres has
// such a standby, a batch commits locally, so its rows are visible before they would survive a
// failover. A barrier is a later commit that does wait. It covers all that was committed or
// read before it, but only on the same server.

// readBarrierTimeout bounds how long a reader waits for a standby that is unreachable.
const readBarrierTimeout = 5 * time.Second

// ServerID identifies a Postgres server by its start time, to the microsecond. A primary
// must restart to become a standby, so while its id is the same it has lost no local commit.
type ServerID dbtime.Time

// ScanTimestamptz implements [pgtype.TimestamptzScanner].
func (id *ServerID) ScanTimestamptz(startedAt pgtype.Timestamptz) error {
	*id = ServerID(dbtime.FromStd(startedAt.Time))
	return nil
}

// ErrServerChanged means that a barrier reached another server than the transaction that it
// was to cover, which may therefore be lost. Behind a pooler nothing else reveals a failover.
var ErrServerChanged = errors.New("Postgres restarted or failed over before a standby confirmed the commit")

// IsOnStandby reports whether [Open] found only a read-only server. The store can read from it
// until [Store.Reconnect].
func (s *Store) IsOnStandby() bool { return s.pool.IsOnStandby() }

// WaitForStandby commits a barrier. If it succeeds, every commit that the returned server
// made before the call would survive a failover.
func (s *Store) WaitForStandby(ctx context.Context) (server ServerID, err error) {
	err = s.runReplicated(ctx, func(conn *pgxpool.Conn) error {
		return conn.QueryRow(ctx, s.ResolveNames("SELECT ration.commit_barrier()")).Scan(&server)
	})
	return server, err
}

// GetMaxBarrierCount returns how many calls of [Store.WaitForStandby] may run at a time. Each
// holds a connection, and the rest of the pool must suffice for the batches and the periodic tasks.
func (s *Store) GetMaxBarrierCount() int { return max(1, int(s.pool.Config().MaxConns)/2) }

// waitForStandbyOf is [Store.WaitForStandby], and fails unless it reaches expected.
func (s *Store) waitForStandbyOf(ctx context.Context, expected ServerID) error {
	server, err := s.WaitForStandby(ctx)
	if err == nil && server != expected {
		return ErrServerChanged
	}
	return err
}

// beginReplicatedRead precedes a read whose result confirms writes. It returns the argument for
// [Store.confirmRead], which is zero if Postgres has no synchronous standby.
func (s *Store) beginReplicatedRead(ctx context.Context) (server ServerID, err error) {
	const query = "SELECT pg_postmaster_start_time() FROM ration.settings WHERE current_setting('synchronous_standby_names') <> ''"
	if err = s.pool.QueryRow(ctx, s.ResolveNames(query)).Scan(&server); errors.Is(err, pgx.ErrNoRows) {
		return 0, nil
	}
	return server, err
}

// confirmRead returns once all that was read since [Store.beginReplicatedRead] would survive a
// failover. The caller must hold no connection.
func (s *Store) confirmRead(ctx context.Context, server ServerID) error {
	if server == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, readBarrierTimeout)
	defer cancel()
	if err := s.changing.Acquire(ctx, 1); err != nil {
		return err
	}
	defer s.changing.Release(1)
	return s.waitForStandbyOf(ctx, server)
}

// readReplicated calls read, and returns once what it has read would survive a failover.
func (s *Store) readReplicated(ctx context.Context, read func() error) error {
	server, err := s.beginReplicatedRead(ctx)
	if err != nil {
		return err
	}
	if err := read(); err != nil {
		return err
	}
	return s.confirmRead(ctx, server)
}
