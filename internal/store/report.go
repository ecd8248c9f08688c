package store

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
)

// Report reads the sums, the refusals and the alerts in one snapshot. An open
// snapshot slows down the updates of the counters, so keep it short. Each sum
// saturates at math.MaxInt64.
type Report struct {
	store *Store
	tx    pgx.Tx
}

// ReadReport runs read on one snapshot.
func (s *Store) ReadReport(ctx context.Context, read func(*Report) error) error {
	// JIT compilation takes longer than these queries, and parallel workers would take CPU from the calls.
	options := pgx.TxOptions{BeginQuery: `BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;
		SET LOCAL jit = off; SET LOCAL max_parallel_workers_per_gather = 0; SET LOCAL work_mem = '32MB'`}
	return pgx.BeginTxFunc(ctx, s.pool, options, func(tx pgx.Tx) error { return read(&Report{s, tx}) })
}

// Span is the time from Start up to End.
type Span struct{ Start, End time.Time }

// queryReport runs sql/NAME.sql, whose columns are the fields of Row in order.
func queryReport[Row any](ctx context.Context, r *Report, name string, args ...any) ([]Row, error) {
	rows, _ := r.tx.Query(ctx, r.store.loadSQL(name), args...)
	return pgx.CollectRows(rows, pgx.RowToStructByPos[Row])
}

// ByUser selects the user where a label name is expected.
const ByUser = "user"

// Spender is a user or a label's value, and its charges.
type Spender struct {
	By, Value string
	quota.Spend
	Price *int64 `db:"-"` // in nano-dollars; nil except in the reports of an account
}

// Point is one interval of a chart.
type Point struct {
	Start time.Time
	quota.Spend
	Refusals int64
}

// GetTotalSpend returns the sum of all charges in span, which must be whole hours.
func (r *Report) GetTotalSpend(ctx context.Context, span Span) (quota.Spend, error) {
	rows, _ := r.tx.Query(ctx, r.store.loadSQL("total_spend"), span.Start, span.End)
	return pgx.CollectOneRow(rows, pgx.RowToStructByPos[quota.Spend])
}

// ListPoints returns the sums of each interval of span. interval must be whole hours.
func (r *Report) ListPoints(ctx context.Context, span Span, interval time.Duration) ([]Point, error) {
	return queryReport[Point](ctx, r, "points", span.Start, span.End, int(interval.Hours()))
}

// Ranking names the charges of some whole UTC days, by user or by a label.
type Ranking struct {
	Span
	By   string
	User string // unless empty, only this user's charges count
}

// buildArgs divides the span into whole months and other days, which have separate tables.
func (r Ranking) buildArgs() pgx.NamedArgs {
	days, months := []time.Time{}, []time.Time{}
	for start := r.Start; start.Before(r.End); {
		if nextMonth := start.AddDate(0, 1, 0); start.Day() == 1 && !nextMonth.After(r.End) {
			months, start = append(months, start), nextMonth
		} else {
			days, start = append(days, start), start.AddDate(0, 0, 1)
		}
	}
	return pgx.NamedArgs{"start": r.Start, "end": r.End, "start_day": r.Start, "days": days, "months": months, "by": r.By, "user": r.User}
}

// ListTopSpenders returns the highest spenders of a ranking.
func (r *Report) ListTopSpenders(ctx context.Context, ranking Ranking, unit policy.Unit, count int) ([]Spender, error) {
	source, err := r.selectSpendersQuery(ctx, ranking)
	if err != nil {
		return nil, err
	}
	// A new month has no statistics, so the planner would underestimate its rows,
	// and read their pages in index order.
	if _, err := r.tx.Exec(ctx, "SET LOCAL enable_indexscan = off"); err != nil {
		return nil, err
	}
	args := ranking.buildArgs()
	args["unit"], args["count"] = unit.String(), count
	rows, _ := r.tx.Query(ctx, fmt.Sprintf(r.store.loadSQL("top"), r.store.loadSQL(source)), args)
	spenders, err := pgx.CollectRows(rows, pgx.RowToStructByPos[Spender])
	if err != nil {
		return nil, err
	}
	_, err = r.tx.Exec(ctx, "SET LOCAL enable_indexscan = on")
	return spenders, err
}

// ListUnpricedSpend returns the unpriced charges of a ranking. Each Value is for [quota.ParseMissingPrices].
func (r *Report) ListUnpricedSpend(ctx context.Context, ranking Ranking) ([]Spender, error) {
	ranking.By = missingPricesLabel
	source, err := r.selectSpendersQuery(ctx, ranking)
	if err != nil {
		return nil, err
	}
	rows, _ := r.tx.Query(ctx, fmt.Sprintf(r.store.loadSQL("unpriced_spend"), r.store.loadSQL(source)), ranking.buildArgs())
	return pgx.CollectRows(rows, pgx.RowToStructByPos[Spender])
}

// selectSpendersQuery returns the name of the fastest query that has the spenders of ranking.
func (r *Report) selectSpendersQuery(ctx context.Context, ranking Ranking) (string, error) {
	nextMonth := ranking.Start.AddDate(0, 1, 1-ranking.Start.Day())
	switch {
	case ranking.User != "":
		return "spenders_of_user", nil
	case ranking.By != ByUser:
		return "spenders_by_label", nil
	case ranking.End.After(nextMonth):
		return "spenders_by_user", nil
	case ranking.Start.Day() == 1 && ranking.End.Equal(nextMonth):
		return "spenders_of_month", nil
	}
	var hasLaterDays bool
	err := r.tx.QueryRow(ctx, r.store.loadSQL("has_sums"), ranking.Start.AddDate(0, 0, 1), nextMonth).Scan(&hasLaterDays)
	if hasLaterDays {
		return "spenders_by_user", err
	}
	return "spenders_of_last_day", err
}

// ListLabelNames returns the first count label names that have charges in span, which must be whole UTC days.
func (r *Report) ListLabelNames(ctx context.Context, span Span, count int) ([]string, error) {
	args := Ranking{Span: span}.buildArgs()
	args["count"] = count
	rows, _ := r.tx.Query(ctx, r.store.loadSQL("label_names"), args)
	return pgx.CollectRows(rows, pgx.RowTo[string])
}

// FindUserSpendStart returns the earliest time in span from which [Report.GetUserSpend] reads
// about maxRows rows at most, and whether that leaves some out.
func (r *Report) FindUserSpendStart(ctx context.Context, user string, span Span, maxRows int) (start time.Time, isPartial bool, err error) {
	err = r.tx.QueryRow(ctx, r.store.loadSQL("user_spend_start"), user, span.Start, span.End, maxRows).Scan(&start, &isPartial)
	return start, isPartial, err
}

// GetUserSpend returns a user's charges in span, and the highest perLabel values of each label.
func (r *Report) GetUserSpend(ctx context.Context, user string, span Span, perLabel int) (quota.Spend, []Spender, error) {
	rows, err := queryReport[Spender](ctx, r, "user_spend", user, span.Start, span.End, perLabel)
	if err != nil {
		return quota.Spend{}, nil, err
	}
	return rows[0].Spend, rows[1:], nil
}

// ListUserRefusals returns a user's latest refusals, up to the minute that contains until.
func (r *Report) ListUserRefusals(ctx context.Context, user string, until time.Time, count int) ([]RefusalRow, error) {
	return queryReport[RefusalRow](ctx, r, "user_refusals", user, until, count)
}

// RefusalCount is how often one limit refused for one reason.
type RefusalCount struct {
	Limit, Reason string
	Shadow        bool
	Count         int64
}

// ListRefusalCounts returns the counts of all refusals in span, in descending order.
func (r *Report) ListRefusalCounts(ctx context.Context, span Span) ([]RefusalCount, error) {
	return queryReport[RefusalCount](ctx, r, "refusal_counts", span.Start, span.End)
}

// FiredAlert is a threshold that was reached.
type FiredAlert struct {
	At                   time.Time
	Limit, Subject, Unit string
	Threshold            int32
	Used, Max            int64
}

// ListLatestAlerts returns the latest alerts.
func (r *Report) ListLatestAlerts(ctx context.Context, count int) ([]FiredAlert, error) {
	return queryReport[FiredAlert](ctx, r, "latest_alerts", count)
}
