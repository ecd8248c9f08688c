package grpcapi

import (
	"context"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/report"
	"github.com/ration/ration/internal/store"
)

// This file has the RPCs that report charges and refusals, which the dashboard shows.

func (a *Admin) Top(ctx context.Context, r *rationv1.TopRequest) (*rationv1.TopResponse, error) {
	at, err := parseTime("at", r.GetAt())
	if err != nil {
		return nil, toStatus(err)
	}
	since, err := parseTime("since", r.GetSince())
	if err != nil {
		return nil, toStatus(err)
	}
	top, err := a.reporter.GetTop(ctx, report.TopQuery{
		Window: r.GetWindow(), At: at, Since: since, User: r.GetUser(), By: r.GetBy(), Unit: r.GetUnit(), Count: int(r.GetCount()),
		Account: r.GetAccount(), Limit: r.GetLimit(),
	})
	if err != nil {
		return nil, toStatus(err)
	}
	return &rationv1.TopResponse{
		Start: timestamppb.New(top.Start), End: timestamppb.New(top.End), Unit: top.Unit.String(),
		Spenders: convertEach(top.Spenders, newSpender), Total: newPricedSpend(top.Total, top.TotalPrice), Labels: top.Labels, Limit: top.Limit,
		Behind: newLag(top.Behind), By: top.By, Unpriced: convertEach(top.Unpriced, newUnpricedUsage),
	}, nil
}

func newUnpricedUsage(u report.UnpricedUsage) *rationv1.UnpricedUsage {
	return &rationv1.UnpricedUsage{Model: u.Model, Item: u.Item, Requests: u.Requests, Tokens: u.Tokens}
}

func (a *Admin) Explain(ctx context.Context, r *rationv1.ExplainRequest) (*rationv1.ExplainResponse, error) {
	at, err := parseTime("at", r.GetAt())
	if err != nil {
		return nil, toStatus(err)
	}
	var e report.Explanation
	if r.GetAccount() != "" {
		e, err = a.reporter.ExplainAccount(ctx, r.GetAccount(), r.GetUser(), at)
	} else {
		e, err = a.reporter.ExplainUser(ctx, r.GetUser(), at)
	}
	if err != nil {
		return nil, toStatus(err)
	}
	return &rationv1.ExplainResponse{
		Refusals: convertEach(e.Refusals, newRefusal), BeforeRefusal: newSpending(e.BeforeRefusal), Month: newSpending(e.Month),
		Limits: newLimitStatuses(e.Now, e.Limits...), Pauses: convertEach(e.Pauses, newSelector),
		Behind: newLag(e.Behind),
	}, nil
}

func newSpending(s *report.Spending) *rationv1.Spending {
	if s == nil {
		return nil
	}
	return &rationv1.Spending{
		Start: timestamppb.New(s.Start), End: timestamppb.New(s.End), Limit: s.Limit, Partial: s.Partial,
		Total: newPricedSpend(s.Total, s.Price), Labels: convertEach(s.Labels, newSpender),
	}
}

func convertEach[Value, Message any](values []Value, convert func(Value) *Message) []*Message {
	messages := make([]*Message, len(values))
	for i, value := range values {
		messages[i] = convert(value)
	}
	return messages
}

func newSpend(s quota.Spend) *rationv1.Spend {
	return &rationv1.Spend{Requests: s.Requests, Tokens: s.Tokens, CostNanousd: s.CostNanoUSD}
}

func newSpender(s store.Spender) *rationv1.Spender {
	return &rationv1.Spender{By: s.By, Value: s.Value, Spend: newPricedSpend(s.Spend, s.Price)}
}

func newPricedSpend(s quota.Spend, priceNanoUSD *int64) *rationv1.Spend {
	spend := newSpend(s)
	spend.PriceNanousd = priceNanoUSD
	return spend
}

// parseReason converts a value of the column ration.denials.reason.
func parseReason(name string) rationv1.Reason {
	return rationv1.Reason(rationv1.Reason_value["REASON_"+strings.ToUpper(name)])
}

// newLag returns nil if the rollup is up to date.
func newLag(behind time.Duration) *durationpb.Duration {
	if behind == 0 {
		return nil
	}
	return durationpb.New(behind)
}
