package main

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// baseline is the exact and durable design that a team would write without Ration: one pipelined
// transaction per call, directly on pgx, with no server in between.
type baseline struct{ pool *pgxpool.Pool }

const baselineSchema = `
	CREATE TABLE counters (
		subject text, day date, used bigint NOT NULL DEFAULT 0, reserved bigint NOT NULL DEFAULT 0,
		PRIMARY KEY (subject, day), CHECK (used + reserved <= 1e15::bigint)
	) WITH (fillfactor = 40);
	CREATE TABLE reservations (
		id uuid PRIMARY KEY, user_id text NOT NULL, labels jsonb NOT NULL, day date NOT NULL DEFAULT current_date,
		estimate bigint NOT NULL, tokens bigint, created_at timestamptz NOT NULL DEFAULT now()
	);`

const (
	baselineHold = `INSERT INTO counters AS c (subject, day, reserved) VALUES ($1, current_date, $2)
		ON CONFLICT (subject, day) DO UPDATE SET reserved = c.reserved + $2 RETURNING used, reserved`
	baselineCharge = `UPDATE counters SET reserved = reserved - $2, used = used + $3
		WHERE subject = $1 AND day = current_date RETURNING used, reserved`
)

func startBaseline(ctx context.Context, t *trial) error {
	_, socketURL, err := t.startPostgres(ctx)
	if err != nil {
		return err
	}
	config, err := pgxpool.ParseConfig(socketURL)
	if err != nil {
		return err
	}
	config.MaxConns = connections
	config.ConnConfig.RuntimeParams["enable_seqscan"] = "off" // Plans cached for the empty tables would slow it down.
	pool, err := pgxpool.NewWithConfig(ctx, config)
	if err != nil {
		return err
	}
	t.onClose(func() error {
		pool.Close()
		return nil
	})

	t.transport = peerTransport{reserver: baseline{pool}}
	t.checkStore = func(ctx context.Context, acknowledged chargeTotals, _ *measurement) error {
		var stored chargeTotals
		err := pool.QueryRow(ctx, "SELECT count(tokens), (SELECT sum(used) FROM counters WHERE subject = '') FROM reservations").
			Scan(&stored.charges, &stored.tokens)
		if err == nil && stored != acknowledged {
			err = fmt.Errorf("the acknowledged charges are %+v, but the rows have %+v", acknowledged, stored)
		}
		return err
	}
	if _, err = pool.Exec(ctx, baselineSchema); err == nil {
		_, err = pool.Exec(ctx, "INSERT INTO counters (subject, day) SELECT 'user-' || n, current_date FROM generate_series(0, $1 - 1) AS n", t.users)
	}
	return err
}

func (b baseline) reserve(ctx context.Context, _ int, user string, labels map[string]string) (reservation, error) {
	r := reservation{id: newRequestID(), user: user}
	var batch pgx.Batch
	batch.Queue("INSERT INTO reservations (id, user_id, labels, estimate) VALUES ($1, $2, $3, $4)", r.id, user, labels, estimateTokens)
	batch.Queue(baselineHold, user, estimateTokens)
	batch.Queue(baselineHold, "", estimateTokens)
	return r, b.pool.SendBatch(ctx, &batch).Close()
}

func (b baseline) settle(ctx context.Context, _ int, r reservation, tokens int64) error {
	var batch pgx.Batch
	batch.Queue("UPDATE reservations SET tokens = $2 WHERE id = $1 AND tokens IS NULL", r.id, tokens)
	batch.Queue(baselineCharge, r.user, estimateTokens, tokens)
	batch.Queue(baselineCharge, "", estimateTokens, tokens)
	return b.pool.SendBatch(ctx, &batch).Close()
}
