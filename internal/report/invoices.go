package report

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

// InvoiceQuery selects billing windows of one limit.
type InvoiceQuery struct {
	Account string // empty for every account that was charged
	Limit   string // empty for the default
	// At selects the windows that contain it, unless Ended is set. Zero means now.
	At dbtime.Time
	// Ended selects the windows whose last instant it contains. A zero End means now.
	Ended *counter.Period
	Page
}

// Invoice is what one account was charged in one billing window.
type Invoice struct {
	store.InvoiceAmounts
	End time.Time
}

// InvoicePage is one page of invoices, by account and then oldest first.
type InvoicePage struct {
	Spec          *counter.Spec
	Invoices      []Invoice
	NextPageToken string
}

// ListInvoices returns one page of invoices. They include the charges that the rollup has not
// reached, and each is read in one snapshot with its counters, so it is exact at any load.
func (r *Reporter) ListInvoices(ctx context.Context, q InvoiceQuery) (page InvoicePage, err error) {
	var lastAccount string
	size, err := q.parseCursor(&lastAccount)
	if err = cmp.Or(err, q.validateFields(), quota.CheckText("page_token", lastAccount, false)); err != nil {
		return page, err
	}
	_, err = r.runQuery(ctx, func(ctx context.Context) error {
		rules, now, err := r.store.LoadRules(ctx)
		if err != nil {
			return err
		}
		if page.Spec, err = findBillingSpec(rules, q.Limit); page.Spec == nil {
			return cmp.Or(err, error(errNoBillingLimit))
		}
		if q.At = cmp.Or(q.At, now); q.Ended != nil {
			q.Ended = &counter.Period{Start: q.Ended.Start, End: cmp.Or(q.Ended.End, now)}
		}
		for readCount := 0; readCount == 0 || lastAccount != "" && len(page.Invoices) < size && readCount < maxReadsPerPage; readCount++ {
			var invoices []Invoice
			if invoices, lastAccount, err = r.readInvoices(ctx, &q, page.Spec, lastAccount, size); err != nil {
				return err
			}
			page.Invoices = append(page.Invoices, invoices...)
		}
		return nil
	})
	// A page ends after the last invoice of an account.
	for ; size < len(page.Invoices); size++ {
		if account := page.Invoices[size-1].Account; account != page.Invoices[size].Account {
			page.Invoices, lastAccount = page.Invoices[:size], account
		}
	}
	if lastAccount != "" {
		page.NextPageToken = formatPageToken(lastAccount)
	}
	return page, err
}

func (q *InvoiceQuery) validateFields() error {
	if q.Ended != nil && q.At != 0 {
		return quota.NewInvalidFieldError("at", "cannot be combined with ended: give one of them")
	}
	return cmp.Or(quota.CheckText("account", q.Account, false), checkAt(q.At))
}

// readInvoices returns the invoices of the next count accounts after the given one, and the last
// of those accounts if there may be more.
func (r *Reporter) readInvoices(ctx context.Context, q *InvoiceQuery, spec *counter.Spec, after string, count int) (invoices []Invoice, next string, err error) {
	starts := store.Span{Start: spec.GetFirstLivePeriod(q.At).ToStd(), End: (q.At + 1).ToStd()}
	if q.Ended != nil {
		starts = store.Span{Start: spec.GetFirstLivePeriod(q.Ended.Start).ToStd(), End: q.Ended.End.ToStd()}
	}
	var rows []store.InvoiceAmounts
	ids := []string{q.Account}
	err = r.store.ReadIndexedReport(ctx, func(report *store.Report) (err error) {
		if q.Account == "" {
			if ids, err = report.ListChargedAccounts(ctx, after, count); err != nil || len(ids) == 0 {
				return err
			} else if len(ids) == count {
				next = ids[count-1]
			}
		}
		rows, err = report.ListInvoiceAmounts(ctx, ids[0], ids[len(ids)-1], spec.ID, starts)
		return err
	})
	if err != nil {
		return nil, "", err
	}
	// The range can also have accounts that have only open reservations, and so are not in ids.
	rows = slices.DeleteFunc(rows, func(row store.InvoiceAmounts) bool {
		_, isListed := slices.BinarySearch(ids, row.Account)
		return !isListed
	})
	accounts, _, err := r.store.ReadAccounts(ctx, ids)
	for _, row := range rows {
		start := dbtime.FromStd(row.Start)
		end := spec.GetAccountPeriod(accounts[row.Account], start).End
		isSelected := start <= q.At && q.At < end
		if q.Ended != nil {
			isSelected = q.Ended.Start < end && end <= q.Ended.End
		}
		if isSelected && (row.Spend != quota.Spend{} || row.Price != 0 || row.Reserved != 0) {
			invoices = append(invoices, Invoice{row, end.ToStd()})
		}
	}
	if q.Account != "" && q.Ended == nil && len(invoices) == 0 {
		period := spec.GetAccountPeriod(accounts[q.Account], q.At)
		invoices = []Invoice{{store.InvoiceAmounts{Account: q.Account, Start: period.Start.ToStd()}, period.End.ToStd()}}
	}
	return invoices, next, err
}
