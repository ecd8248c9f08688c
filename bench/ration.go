package main

import (
	"context"
	"fmt"
	"net/url"
	"time"

	"github.com/jackc/pgx/v5"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/testcluster"
)

func startRation(ctx context.Context, t *trial) error {
	pg, socketURL, err := t.startPostgres(ctx)
	if err != nil {
		return err
	}
	if err := testcluster.InstallSchema(ctx, pg.URL(), t.policy); err != nil {
		return err
	}
	db, err := pgx.Connect(ctx, pg.URL())
	if err != nil {
		return err
	}
	t.onClose(func() error { return db.Close(ctx) })

	replicas, err := startReplicas(ctx, t, socketURL, pg.URL())
	if err != nil {
		return err
	}
	t.db, t.runningReplicas = db, replicas
	delayed := make([]*testcluster.Replica, len(replicas))
	for i, r := range replicas {
		delayed[i] = &testcluster.Replica{Process: new(testcluster.Process), HTTPAddr: r.HTTPAddr}
		if delayed[i].Addr, err = t.startDelayProxy(ctx, r.Addr, t.callerLatency); err != nil {
			return err
		}
	}
	if t.transport, err = t.openTransport(t, delayed); err != nil {
		return err
	}
	adminConn, err := dial(t, replicas[0].Addr, withKey(testcluster.AdminKey))
	if err != nil {
		return err
	}
	t.admin = rationv1.NewAdminServiceClient(adminConn)
	if err := prepareDatabase(ctx, t); err != nil {
		return err
	}

	var startedAt time.Time
	if err := db.QueryRow(ctx, "SELECT now FROM ration.clock").Scan(&startedAt); err != nil {
		return err
	}
	before, err := readStoredTotals(ctx, db, startedAt)
	t.checkStore = func(ctx context.Context, acknowledged chargeTotals, m *measurement) error {
		after, err := readStoredTotals(ctx, db, startedAt)
		if err != nil {
			return err
		}
		return after.checkGrowth(before, acknowledged, m)
	}
	return err
}

func startReplicas(ctx context.Context, t *trial, databaseURL, tcpURL string) ([]*testcluster.Replica, error) {
	if t.addedLatency > 0 {
		u, err := url.Parse(tcpURL)
		if err != nil {
			return nil, err
		}
		if u.Host, err = t.startDelayProxy(ctx, u.Host, t.addedLatency); err != nil {
			return nil, err
		}
		databaseURL = u.String()
	}
	replicas := make([]*testcluster.Replica, t.replicas)
	for i := range replicas {
		r, err := testcluster.StartReplica(ctx, t.options.ration, databaseURL, "")
		if err != nil {
			return nil, err
		}
		t.killOnClose(r.Process)
		replicas[i], t.serverProcesses = r, append(t.serverProcesses, r.Process)
	}
	return replicas, nil
}

// storedTotals holds the sums of Ration's rows, and the database's size.
type storedTotals struct {
	history, counters chargeTotals // the counters have tokens only
	reserved          int64
	diskBytes, wal    int64
}

// readStoredTotals sums only the events from start on.
func readStoredTotals(ctx context.Context, db *pgx.Conn, start time.Time) (b storedTotals, err error) {
	err = db.QueryRow(ctx, `
		SELECT h.*, c.*, pg_database_size(current_database()), (pg_current_wal_lsn() - '0/0')::bigint
		FROM (SELECT count(*), coalesce(sum(tokens), 0) FROM ration.history WHERE at >= $1 AND kind IN ('settle', 'record')) AS h,
		     (SELECT coalesce(sum(used) FILTER (WHERE name = 'all-tokens'), 0), coalesce(sum(reserved), 0)
		      FROM ration.counters JOIN ration.limits ON id = limit_id) AS c`, start,
	).Scan(&b.history.charges, &b.history.tokens, &b.counters.tokens, &b.reserved, &b.diskBytes, &b.wal)
	return b, err
}

func (b storedTotals) checkGrowth(before storedTotals, acknowledged chargeTotals, m *measurement) error {
	stored := chargeTotals{b.history.charges - before.history.charges, b.history.tokens - before.history.tokens}
	if counted := b.counters.tokens - before.counters.tokens; stored != acknowledged || counted != acknowledged.tokens || b.reserved != 0 {
		return fmt.Errorf("the acknowledged charges are %+v, but the history has %+v, and the counters have %d tokens used and %d reserved",
			acknowledged, stored, counted, b.reserved)
	}
	if acknowledged.charges > 0 {
		m.diskBytes, m.walBytes = (b.diskBytes-before.diskBytes)/acknowledged.charges, (b.wal-before.wal)/acknowledged.charges
	}
	return nil
}
