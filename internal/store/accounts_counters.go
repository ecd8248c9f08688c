package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/dbtime"
)

// This file updates the end and the maximum of an account's open counters after the account has
// changed. A decision computes both for a current window, but the views show the stored ones, and
// a window that has ended keeps its stored maximum for late charges and for a rollover.

const (
	// counterUpdatePageSize bounds the accounts whose counters one statement locks.
	counterUpdatePageSize = 200
	counterUpdateTimeout  = 10 * time.Minute
)

// openWindow is a row of sql/list_open_account_windows.sql.
type openWindow struct {
	Account string
	LimitID int32
	Start   time.Time
}

// updateCounters updates the open counters of the accounts with those ids. Where an account has no
// plan, its calls may send one, so a maximum that depends on the plan stays unless hadPlan is set.
func (w *accountWriter) updateCounters(ctx context.Context, db executor, ids []string, hadPlan bool) error {
	windows, err := w.listOpenWindows(ctx, db, ids)
	if err != nil || len(windows) == 0 {
		return err
	}
	accounts, _, err := w.store.readAccountsByID(ctx, db, ids)
	if err != nil {
		return err
	}
	n := len(windows)
	accountIDs, limitIDs, starts := make([]string, n), make([]int32, n), make([]time.Time, n)
	ends, maximums := make([]*time.Time, n), make([]*int64, n)
	for i, window := range windows {
		accountIDs[i], limitIDs[i], starts[i] = window.Account, window.LimitID, window.Start
		spec, settings := w.Rules.FindSpec(window.LimitID), accounts[window.Account]
		if spec.Window.IsBilling {
			ends[i] = new(spec.GetAccountPeriod(settings, dbtime.FromStd(window.Start)).End.ToStd())
		}
		if !spec.CanSkipRead || ends[i] != nil && !ends[i].After(w.env.Now) {
			continue // The row has more state than a maximum, or the change has ended its window.
		}
		if _, hasOwnMax := settings.GetMaximum(spec.Limit); hasOwnMax || hadPlan || settings.GetPlan() != "" || !spec.Limit.HasPlans() {
			_, maximum := settings.GetAllowance(spec.Limit, settings.GetPlan())
			maximums[i] = &maximum
		}
	}
	_, err = db.Exec(ctx, w.store.loadSQL("update_account_counters"), accountIDs, limitIDs, starts, ends, maximums, w.env.Now)
	return err
}

func (w *accountWriter) listOpenWindows(ctx context.Context, db executor, ids []string) ([]openWindow, error) {
	var (
		limitIDs    []int32
		firstStarts []time.Time
	)
	for _, spec := range w.Rules.ListSpecs() {
		if spec.Window.IsBilling || spec.IsPerAccount && spec.CanSkipRead {
			limitIDs, firstStarts = append(limitIDs, spec.ID), append(firstStarts, spec.GetFirstLivePeriod(dbtime.FromStd(w.env.Now)).ToStd())
		}
	}
	rows, _ := db.Query(ctx, w.store.loadSQL("list_open_account_windows"), ids, limitIDs, firstStarts, w.env.Now)
	return pgx.CollectRows(rows, pgx.RowToStructByPos[openWindow])
}

// updateImportedCounters is updateCounters after an import's commit. Within its transaction, the locks
// on counters would stop their accounts' calls. It covers every account that has changed since it last
// finished, so the next import, even of the same file, completes one that was interrupted.
func (w *accountWriter) updateImportedCounters(ctx context.Context) error {
	s := w.store
	var since, until int64
	err := s.pool.QueryRow(ctx, s.ResolveNames("SELECT account_counters_revision, accounts_revision FROM ration.settings")).Scan(&since, &until)
	if err != nil || since == until {
		return err
	}
	for lastID := ""; ; {
		var ids []string
		if err := s.pool.QueryRow(ctx, s.loadSQL("list_imported_accounts"), since, lastID, counterUpdatePageSize).Scan(&ids); err != nil {
			return err
		}
		if len(ids) == 0 {
			_, err := s.pool.Exec(ctx, s.ResolveNames("UPDATE ration.settings SET account_counters_revision = $1"), until)
			return err
		}
		if err := w.updateCounters(ctx, s.pool, ids, false); err != nil {
			return err
		}
		lastID = ids[len(ids)-1]
	}
}
