package store

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype/zeronull"

	"github.com/ration/ration/internal/quota"
)

// This file has the queries that find a user or an account, and read its recent activity.

// SearchUsers returns the first count users whose ids start with prefix, in byte order.
func (r *Report) SearchUsers(ctx context.Context, prefix string, count int) ([]string, error) {
	return r.queryStrings(ctx, "search_users", prefix, count)
}

// SearchAccounts is [Report.SearchUsers] for the accounts that have settings or charges.
func (r *Report) SearchAccounts(ctx context.Context, prefix string, count int) ([]string, error) {
	return r.queryStrings(ctx, "search_accounts", prefix, count)
}

func (r *Report) queryStrings(ctx context.Context, name string, args ...any) ([]string, error) {
	rows, _ := r.tx.Query(ctx, r.store.loadSQL(name), args...)
	return pgx.CollectRows(rows, pgx.RowTo[string])
}

// ReadIndexedReport is [Store.ReadReport] for queries that must use indexes, however stale the statistics are.
func (s *Store) ReadIndexedReport(ctx context.Context, read func(*Report) error) error {
	return s.ReadReport(ctx, func(r *Report) error {
		if _, err := r.tx.Exec(ctx, s.loadSQL("force_index_scan")); err != nil {
			return err
		}
		return read(r)
	})
}

// DailySpend is the charges of one model on one UTC day.
type DailySpend struct {
	Day   time.Time
	Model string
	quota.Spend
}

// ListUserDailySpend returns a user's charges from the UTC day of start on. It reads at most
// maxRows of the latest sums, and reports whether that left some out.
func (r *Report) ListUserDailySpend(ctx context.Context, user string, start time.Time, maxRows int) (days []DailySpend, isPartial bool, err error) {
	rows, _ := r.tx.Query(ctx, r.store.loadSQL("user_daily_spend"), user, start, maxRows)
	days, err = pgx.CollectRows(rows, func(row pgx.CollectableRow) (d DailySpend, err error) {
		err = row.Scan(&d.Day, &d.Model, &d.Requests, &d.Tokens, &d.CostNanoUSD, &isPartial)
		return d, err
	})
	return days, isPartial, err
}

// ListAccountDailySpend returns an account's charges from the UTC day of start on.
func (r *Report) ListAccountDailySpend(ctx context.Context, account string, start time.Time) ([]DailySpend, error) {
	rows, _ := r.tx.Query(ctx, r.store.loadSQL("account_daily_spend"), account, start)
	return pgx.CollectRows(rows, func(row pgx.CollectableRow) (d DailySpend, err error) {
		err = row.Scan(&d.Day, &d.Model, &d.Requests, &d.Tokens, &d.CostNanoUSD)
		return d, err
	})
}

// ListAccountRefusals is [Report.ListUserRefusals] for the calls of an account.
func (r *Report) ListAccountRefusals(ctx context.Context, account string, until time.Time, count int) ([]RefusalRow, error) {
	return queryReport[RefusalRow](ctx, r, "account_refusals", account, until, count)
}

// AccountCallQuery selects the newest calls of an account. No index has calls by account, so
// they are found through its users.
type AccountCallQuery struct {
	Label, Account string
	Since          time.Time // the start of a UTC day
	Users          []string
	// MaxRowsPerUser bounds the latest calls that are examined for each user and day.
	MaxRowsPerUser int
	IsOpenOnly     bool
	Count          int
}

// ListAccountUsers returns the count users that called most recently for q.Account since q.Since.
func (r *Report) ListAccountUsers(ctx context.Context, q AccountCallQuery, count int) ([]string, error) {
	return r.queryStrings(ctx, "account_users", q.Label, q.Account, q.Since, count)
}

// ListAccountCalls returns the ids of the calls that q selects, newest first.
func (r *Report) ListAccountCalls(ctx context.Context, q AccountCallQuery) ([]quota.ID, error) {
	rows, _ := r.tx.Query(ctx, r.store.loadSQL("account_calls"), q.Label, q.Account, q.Since, q.Users, q.MaxRowsPerUser, q.IsOpenOnly, q.Count)
	return pgx.CollectRows(rows, func(row pgx.CollectableRow) (id quota.ID, err error) {
		err = row.Scan((*[16]byte)(&id))
		return id, err
	})
}

// GetRetention returns the time before which history was pruned, or the zero time, and whether any
// call has ever been granted or refused.
func (r *Report) GetRetention(ctx context.Context) (prunedBefore time.Time, hasTraffic bool, err error) {
	err = r.tx.QueryRow(ctx, r.store.loadSQL("get_retention")).Scan((*zeronull.Timestamptz)(&prunedBefore), &hasTraffic)
	return prunedBefore, hasTraffic, err
}

// ReadReservations returns the reservations and records that have those ids, in the same order.
func (s *Store) ReadReservations(ctx context.Context, ids []quota.ID) (reservations []*quota.Reservation, err error) {
	if len(ids) == 0 {
		return nil, nil
	}
	tx, err := s.beginUnshared(ctx)
	if err != nil {
		return nil, err
	}
	defer tx.Close(ctx)
	byID := map[quota.ID]*quota.Reservation{}
	if err := tx.ReadReservations(ctx, slices.Clone(ids), byID); err != nil {
		return nil, err
	}
	for _, id := range ids {
		if r := byID[id]; r != nil && (r.State != 0 || r.Err != nil) { // A grant has no state.
			reservations = append(reservations, r)
		}
	}
	return reservations, nil
}
