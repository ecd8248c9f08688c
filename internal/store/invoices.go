package store

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
)

// This file reads the sums by account.

// AccountWindow names one window of an account on one limit, which can be [quota.AnyLimit].
type AccountWindow struct {
	Account string
	LimitID int32
	Start   time.Time
}

// InvoiceAmounts is a row of the view ration.invoice_amounts.
type InvoiceAmounts struct {
	Account string
	Start   time.Time
	quota.Spend
	Price, Allowance, Credit, Overage, Reserved int64
}

// ListChargedAccounts returns the first count accounts after the given one that were ever charged.
func (r *Report) ListChargedAccounts(ctx context.Context, after string, count int) ([]string, error) {
	rows, _ := r.tx.Query(ctx, r.store.loadSQL("list_charged_accounts"), after, count)
	return pgx.CollectRows(rows, pgx.RowTo[string])
}

// ListInvoiceAmounts returns the windows on one limit that start in starts, of the accounts from first to
// last, by account and then by start. They include the charges that are still in the rollup queue.
func (r *Report) ListInvoiceAmounts(ctx context.Context, first, last string, limitID int32, starts Span) ([]InvoiceAmounts, error) {
	return queryReport[InvoiceAmounts](ctx, r, "list_invoice_amounts", first, limitID, starts.Start, starts.End, last)
}

// AccountRanking names the charges of an account's window, by user or by model.
type AccountRanking struct {
	AccountWindow
	By            string // [ByUser] or [quota.LabelModel]
	User          string // unless empty, only this user's charges count
	IsAccountUser bool   // the policy's accounts are users, so there are no sums by user
}

// RankAccountSpend returns the total of a ranking, and then its count highest spenders. Each has a Price.
func (r *Report) RankAccountSpend(ctx context.Context, ranking AccountRanking, unit policy.Unit, count int) ([]Spender, error) {
	source := "(SELECT *, account AS user_id FROM ration.account_spend_by_day)"
	if !ranking.IsAccountUser && (ranking.By == ByUser || ranking.User != "") {
		source = "ration.account_spend_by_user"
	}
	rows, _ := r.tx.Query(ctx, fmt.Sprintf(r.store.loadSQL("rank_account_spend"), r.store.ResolveNames(source)), pgx.NamedArgs{
		"account": ranking.Account, "limit": ranking.LimitID, "period": ranking.Start,
		"by": ranking.By, "user": ranking.User, "unit": unit.String(), "count": count,
	})
	return pgx.CollectRows(rows, func(row pgx.CollectableRow) (s Spender, err error) {
		s.By = ranking.By
		err = row.Scan(&s.Value, &s.Requests, &s.Tokens, &s.CostNanoUSD, &s.Price)
		return s, err
	})
}
