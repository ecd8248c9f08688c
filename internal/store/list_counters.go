package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
)

// CounterQuery selects keys of one limit's counters. Its filters can select more than was asked for.
type CounterQuery struct {
	After      counter.Key // its Limit is that of the query
	LastPeriod dbtime.Time
	Prefix     string // of each subject
	// User and Account are substrings of each subject.
	User, Account string
	Count         int
}

// ListCounterKeys returns the first keys of stored counters after q.After, up to q.LastPeriod.
func (s *Store) ListCounterKeys(ctx context.Context, q CounterQuery) ([]counter.Key, error) {
	return s.queryKeys(ctx, "list_counter_keys", q)
}

// ListOverrideAndCreditKeys returns the first subjects after q.After that have an override or a balance
// of credit, which may have expired. Each key has the period of q.After.
func (s *Store) ListOverrideAndCreditKeys(ctx context.Context, q CounterQuery) ([]counter.Key, error) {
	return s.queryKeys(ctx, "list_override_and_credit_keys", q)
}

func (s *Store) queryKeys(ctx context.Context, name string, q CounterQuery) ([]counter.Key, error) {
	// This mode plans each query for its arguments, which decide whether the prefix bounds the index scan.
	rows, _ := s.pool.Query(ctx, s.loadSQL(name), pgx.QueryExecModeExec, pgx.NamedArgs{
		"limit": q.After.Limit, "period": q.After.Period.ToStd(), "subject": q.After.Subject, "last_period": q.LastPeriod.ToStd(),
		"prefix": q.Prefix, "user": q.User, "account": q.Account, "count": q.Count,
	})
	return pgx.CollectRows(rows, func(row pgx.CollectableRow) (counter.Key, error) {
		var period time.Time
		key := counter.Key{Limit: q.After.Limit}
		err := row.Scan(&period, &key.Subject)
		key.Period = dbtime.FromStd(period)
		return key, err
	})
}

// ReadPruneCut returns the time of the latest prune's cut, or zero if there was none.
func (s *Store) ReadPruneCut(ctx context.Context) (dbtime.Time, error) {
	var before time.Time
	err := s.pool.QueryRow(ctx, s.ResolveNames("SELECT coalesce(pruned_before, 'epoch') FROM ration.pruned")).Scan(&before)
	return dbtime.FromStd(before), err
}
