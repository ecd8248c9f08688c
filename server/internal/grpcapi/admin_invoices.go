package grpcapi

import (
	"cmp"
	"context"

	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/report"
)

// This file has the RPCs that list invoices and counters.

func (a *Admin) ListInvoices(ctx context.Context, r *rationv1.ListInvoicesRequest) (*rationv1.ListInvoicesResponse, error) {
	at, atErr := parseTime("at", r.GetAt())
	ended, err := parseRange(r.GetEnded())
	if err = cmp.Or(atErr, err); err != nil {
		return nil, toStatus(err)
	}
	query := report.InvoiceQuery{Account: r.GetAccount(), Limit: r.GetLimit(), At: at, Size: int(r.GetPageSize()), Token: r.GetPageToken()}
	if r.GetEnded() != nil {
		query.Ended = &counter.Period{Start: ended.Since, End: ended.Until}
	}
	page, err := a.reporter.ListInvoices(ctx, query)
	if err != nil {
		return nil, toStatus(err)
	}
	return &rationv1.ListInvoicesResponse{
		Invoices:      convertEach(page.Invoices, func(i report.Invoice) *rationv1.Invoice { return newInvoice(&i, page.Spec) }),
		NextPageToken: page.NextPageToken, Limit: page.Spec.Name,
	}, nil
}

func newInvoice(i *report.Invoice, spec *counter.Spec) *rationv1.Invoice {
	invoice := &rationv1.Invoice{
		Account: i.Account, Limit: spec.Name, Unit: spec.Unit.String(), WindowStart: timestamppb.New(i.Start), WindowEnd: timestamppb.New(i.End),
		Requests: i.Requests, Tokens: i.Tokens, CostNanousd: i.CostNanoUSD,
		Price: i.Price, Allowance: i.Allowance, Credit: i.Credit, Overage: i.Overage, Reserved: i.Reserved,
	}
	if spec.Unit == policy.USD {
		invoice.MarginNanousd = new(i.Price - i.CostNanoUSD)
	}
	return invoice
}

func (a *Admin) ListUsage(ctx context.Context, r *rationv1.ListUsageRequest) (*rationv1.ListUsageResponse, error) {
	at, err := parseTime("at", r.GetAt())
	if err != nil {
		return nil, toStatus(err)
	}
	page, err := a.reporter.ListUsage(ctx, report.UsageQuery{
		Limit: r.GetLimit(), Account: r.GetAccount(), User: r.GetUser(), At: at, Size: int(r.GetPageSize()), Token: r.GetPageToken(),
	})
	if err != nil {
		return nil, toStatus(err)
	}
	response := &rationv1.ListUsageResponse{NextPageToken: page.NextPageToken, PrunedBefore: newTimestamp(page.PrunedBefore)}
	for _, u := range page.Counters {
		usage := &rationv1.CounterUsage{
			Limit: newLimitStatuses(page.Now, u.Status)[0], Subject: u.Subject, Account: u.Account, User: u.User, Labels: u.Labels,
			WindowStart: newTimestamp(u.Period.Start), WindowEnd: newTimestamp(u.Period.End),
			Allowance: u.Allowance, UnusedAllowance: u.UnusedAllowance, Granted: u.Granted, CreditAllocated: u.CreditAllocated, Overage: u.Overage,
		}
		if u.Period.End == 0 || u.Period.Start <= page.Now && page.Now < u.Period.End {
			usage.CanGrant, usage.CanCredit, usage.CanAdjust = u.Spec.AcceptsGrants(), u.Spec.AcceptsCredit, u.Spec.KeepsUsage()
		}
		if o := u.Override; o != nil {
			usage.Override = &rationv1.ActiveOverride{Unlimited: o.Max == policy.Unlimited, Until: newTimestamp(o.Until)}
			if o.Max != policy.Unlimited {
				usage.Override.Max = o.Max
			}
		}
		response.Counters = append(response.Counters, usage)
	}
	return response, nil
}
