package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"
)

// rowQueries have the shapes of those in docs/rows.md. :user, :id, :day and :time are
// replaced by those of one reservation.
var rowQueries = []struct{ title, sql string }{
	{"A user's counters", "SELECT * FROM ration.usage WHERE subject = :user"},
	{"A user's 30 days", "SELECT * FROM ration.daily_usage WHERE user_id = :user AND day > date :day - 30"},
	{"A user's calls of one day", "SELECT * FROM ration.ledger WHERE user_id = :user AND created_day = :day ORDER BY created_at"},
	{"All of a user's calls", "SELECT * FROM ration.ledger WHERE user_id = :user"},
	{"A user's open reservations", "SELECT * FROM ration.open_reservations WHERE user_id = :user"},
	{"A reservation's events", "SELECT * FROM ration.events WHERE reservation_id = :id"},
	{"The calls of one second", "SELECT sum(cost_usd) FROM ration.ledger WHERE created_at >= :time AND created_at < timestamptz :time + '1 second'"},
	{"A month's bill by tenant and model", "SELECT * FROM ration.monthly_label_usage WHERE month = date_trunc('month', timestamp :day)::date AND label = 'tenant'"},
	{"A user's month by model", `SELECT labels->>'model', sum(cost_usd) FROM ration.hourly_usage
		WHERE user_id = :user AND day >= date_trunc('month', timestamp :day)::date AND day <= :day GROUP BY 1`},
}

// querySampleCount is how many reservations each query is timed for.
const querySampleCount = 21

// timeQueries runs rowQueries on the scenario's database, with the privileges and settings of ration_reports.
func timeQueries(ctx context.Context, t *trial) error {
	samples, err := sampleReservations(ctx, t)
	if err != nil {
		return err
	}
	// The role is not committed, because a large database is kept between runs.
	tx, err := t.db.Begin(ctx)
	if err != nil {
		return err
	}
	defer tx.Rollback(ctx) //nolint:errcheck // closing the connection also rolls it back
	_, err = tx.Exec(ctx, `
		CREATE ROLE bench_reports;
		GRANT USAGE ON SCHEMA ration TO bench_reports;
		GRANT SELECT ON ration.usage, ration.ledger, ration.open_reservations, ration.events,
			ration.daily_usage, ration.hourly_usage, ration.monthly_label_usage TO bench_reports;
		SET LOCAL ROLE bench_reports;
		SET LOCAL jit = off`)
	if err != nil {
		return err
	}
	fmt.Printf("%s\n\n| Query | Rows, mean | Median ms | Highest ms |\n|---|--:|--:|--:|\n", t.title)
	for _, query := range rowQueries {
		var (
			milliseconds []float64
			rowCount     int64
		)
		for _, sample := range samples {
			startedAt := time.Now()
			tag, err := tx.Exec(ctx, sample.Replace(query.sql))
			if err != nil {
				return fmt.Errorf("%s: %w", query.title, err)
			}
			milliseconds, rowCount = append(milliseconds, time.Since(startedAt).Seconds()*1000), rowCount+tag.RowsAffected()
		}
		slices.Sort(milliseconds)
		fmt.Printf("| %s | %d | %.1f | %.1f |\n", query.title, rowCount/int64(len(samples)), milliseconds[len(samples)/2], slices.Max(milliseconds))
	}
	return nil
}

// sampleReservations returns, for each of some random reservations, the replacer of the placeholders in rowQueries.
func sampleReservations(ctx context.Context, t *trial) (samples []*strings.Replacer, err error) {
	rows, _ := t.db.Query(ctx, `
		SELECT quote_literal(user_id), quote_literal(id), quote_literal((at AT TIME ZONE 'UTC')::date), quote_literal(at)
		FROM ration.history TABLESAMPLE SYSTEM (5) WHERE step = 0 AND user_id IS NOT NULL ORDER BY random() LIMIT $1`, querySampleCount)
	defer rows.Close()
	for rows.Next() {
		var user, id, day, createdAt string
		if err := rows.Scan(&user, &id, &day, &createdAt); err != nil {
			return nil, err
		}
		samples = append(samples, strings.NewReplacer(":user", user, ":id", id, ":day", day, ":time", createdAt))
	}
	if rows.Err() == nil && len(samples) == 0 {
		return nil, fmt.Errorf("-rows: scenario %s starts with no history", t.name)
	}
	return samples, rows.Err()
}
