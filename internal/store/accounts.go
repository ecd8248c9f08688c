package store

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/ration/ration/internal/account"
)

// This file reads accounts. accounts_change.go writes them.

// StoredAccount is a record together with its compiled form.
type StoredAccount struct {
	account.Record
	Compiled *account.Account
}

// executor is a pool or a transaction.
type executor interface {
	Exec(ctx context.Context, sql string, args ...any) (pgconn.CommandTag, error)
	Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error)
}

// ReadAccounts returns the accounts with those ids, and the accounts' revision as of which they
// were read. An id that was never set is absent. A removed account has no settings, but keeps its
// past windows. An account is compiled with the time zone data in force, so a cache must also
// drop it when the rules' revision changes.
func (s *Store) ReadAccounts(ctx context.Context, ids []string) (accounts map[string]*account.Account, revision int64, err error) {
	return s.readAccountsByID(ctx, s.pool, ids)
}

func (s *Store) readAccountsByID(ctx context.Context, db executor, ids []string) (accounts map[string]*account.Account, revision int64, err error) {
	stored, revision, err := s.readCompiledAccounts(ctx, db, "read_accounts", ids)
	accounts = make(map[string]*account.Account, len(stored))
	for i := range stored {
		accounts[stored[i].ID] = stored[i].Compiled
	}
	return accounts, revision, err
}

// GetAccount returns the account with that id. Exists is false if there is none.
func (s *Store) GetAccount(ctx context.Context, id string) (StoredAccount, error) {
	stored, _, err := s.readCompiledAccounts(ctx, s.pool, "read_accounts", []string{id})
	if len(stored) == 0 {
		return StoredAccount{}, err
	}
	return stored[0], nil
}

// AccountFilter selects a page of accounts.
type AccountFilter struct {
	Prefix   string // of the id
	Plan     string // in any letter case; "" for every plan
	After    string // the last id of the previous page
	MaxCount int
}

// ListAccounts returns the accounts that exist and match f, in the byte order of their ids.
func (s *Store) ListAccounts(ctx context.Context, f AccountFilter) ([]StoredAccount, error) {
	stored, _, err := s.readCompiledAccounts(ctx, s.pool, "list_accounts", f.Prefix, f.Plan, f.After, f.MaxCount)
	return stored, err
}

// AccountCounts says how many accounts exist, and how many have each plan and each maximum.
type AccountCounts struct {
	Total   int64
	ByPlan  map[string]int64
	ByLimit map[string]int64
}

// CountAccounts reads every account.
func (s *Store) CountAccounts(ctx context.Context) (c AccountCounts, err error) {
	err = s.pool.QueryRow(ctx, s.loadSQL("count_accounts")).Scan(&c.Total, &c.ByPlan, &c.ByLimit)
	return c, err
}

// accountRows is the result of a query with the columns of sql/read_accounts.sql.
type accountRows struct {
	records      []account.Record
	revision     int64
	zoneUpdateID int32
}

func (s *Store) readAccountRows(ctx context.Context, db executor, queryName string, args ...any) (result accountRows, err error) {
	var r account.Record
	rows, _ := db.Query(ctx, s.loadSQL(queryName), args...)
	_, err = pgx.ForEachRow(rows, []any{
		&r.ID, &r.Plan, &r.Seats, &r.Anchor, &r.Zone, &r.Maximums, &r.Exists, &r.Schedule, &r.UpdatedAt, &result.revision, &result.zoneUpdateID,
	}, func() error {
		if r.ID != "" {
			result.records = append(result.records, r)
		}
		r = account.Record{}
		return nil
	})
	return result, classifyError(err)
}

func (s *Store) readCompiledAccounts(ctx context.Context, db executor, queryName string, args ...any) (stored []StoredAccount, revision int64, err error) {
	rows, err := s.readAccountRows(ctx, db, queryName, args...)
	if err != nil {
		return nil, 0, err
	}
	stored, err = s.compileAccounts(ctx, db, rows.zoneUpdateID, rows.records...)
	return stored, rows.revision, err
}

func (s *Store) compileAccounts(ctx context.Context, db executor, zoneUpdateID int32, records ...account.Record) ([]StoredAccount, error) {
	zones, err := s.loadZones(ctx, db, zoneUpdateID, records)
	if err != nil {
		return nil, classifyError(err)
	}
	stored := make([]StoredAccount, len(records))
	for i, r := range records {
		stored[i].Record = r
		if stored[i].Compiled, err = account.New(&r, zones); err != nil {
			return nil, fmt.Errorf("%w: account %q: %w", ErrInvalidData, r.ID, err)
		}
	}
	return stored, nil
}

// ListChangedAccounts returns the accounts that were set or removed after the revision since, and
// the present revision. If there are more than maxCount, or the revision is below since, as after
// a restore, isComplete is false and any account may have changed.
func (s *Store) ListChangedAccounts(ctx context.Context, since int64, maxCount int) (ids []string, revision int64, isComplete bool, err error) {
	err = s.pool.QueryRow(ctx, s.loadSQL("list_changed_accounts"), since, maxCount+1).Scan(&revision, &ids)
	if err != nil || len(ids) > maxCount || revision < since {
		return nil, revision, false, classifyError(err)
	}
	return ids, revision, true, nil
}

// zoneCache holds the rules of the zones that accounts use, as of one update of the time zone data.
type zoneCache struct {
	mutex    sync.Mutex
	updateID int32
	zones    account.Zones // replaced, never modified
}

// loadZones returns the rules of the zones of records. updateID is the latest update of the time
// zone data. It queries only for the zones that are not cached.
func (s *Store) loadZones(ctx context.Context, db executor, updateID int32, records []account.Record) (account.Zones, error) {
	var zones account.Zones
	s.zones.mutex.Lock()
	if s.zones.updateID == updateID {
		zones = s.zones.zones
	}
	s.zones.mutex.Unlock()

	var missing []string
	for i := range records {
		for _, name := range records[i].ListZoneNames() {
			if zones[name] == nil && !slices.Contains(missing, name) {
				missing = append(missing, name)
			}
		}
	}
	if len(missing) == 0 {
		return zones, nil
	}
	history, err := s.readZoneHistory(ctx, db, missing)
	if err != nil {
		return nil, err
	}
	extended := account.Zones{}
	maps.Copy(extended, zones)
	for _, name := range missing {
		extended.AddZone(name, history)
	}
	s.zones.mutex.Lock()
	defer s.zones.mutex.Unlock()
	s.zones.updateID, s.zones.zones = updateID, extended
	return extended, nil
}
