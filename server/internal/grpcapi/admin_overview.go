package grpcapi

import (
	"context"

	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/report"
	"github.com/ration/ration/internal/store"
)

func (a *Admin) GetOverview(ctx context.Context, r *rationv1.GetOverviewRequest) (*rationv1.GetOverviewResponse, error) {
	at, err := parseTime("at", r.GetAt())
	if err != nil {
		return nil, toStatus(err)
	}
	o, err := a.reporter.GetOverview(ctx, report.Period{Window: r.GetWindow(), At: at})
	if err != nil {
		return nil, toStatus(err)
	}
	return &rationv1.GetOverviewResponse{
		Now: newTimestamp(o.Now), Start: timestamppb.New(o.Start), End: timestamppb.New(o.End),
		Total: newSpend(o.Total), Previous: newSpend(o.Previous), Points: convertEach(o.Points, newPoint),
		Refusals: convertEach(o.Refusals, newRefusalCount), HasPolicy: o.Rules.Policy != nil,
		Budgets:      convertEach(o.Budgets, func(b report.Budget) *rationv1.Budget { return newBudget(b, o.Now) }),
		Alerts:       convertEach(o.Alerts, func(a store.FiredAlert) *rationv1.FiredAlert { return newFiredAlert(a, o.Rules) }),
		Pauses:       convertEach(o.Rules.Pauses, newSelector),
		Behind:       newLag(o.Behind),
		PrunedBefore: newTimestamp(o.PrunedBefore), RefusedCalls: o.RefusedCalls, HasTraffic: o.HasTraffic,
	}, nil
}

func newPoint(p store.Point) *rationv1.Point {
	return &rationv1.Point{Start: timestamppb.New(p.Start), Spend: newSpend(p.Spend), Refusals: p.Refusals}
}

func newRefusalCount(c store.RefusalCount) *rationv1.RefusalCount {
	return &rationv1.RefusalCount{Limit: c.Limit, Reason: parseReason(c.Reason), Shadow: c.Shadow, Count: c.Count}
}

func newBudget(b report.Budget, now dbtime.Time) *rationv1.Budget {
	return &rationv1.Budget{
		Limit:   newLimitStatuses(now, b.Fullest)[0],
		Subject: b.Subject, Counters: int32(b.Counters), Exhausted: int32(b.Exhausted), Partial: b.Partial, Counter: newCounter(b.Name),
	}
}

func newFiredAlert(a store.FiredAlert, rules *quota.Rules) *rationv1.FiredAlert {
	name, _ := rules.ParseSubject(a.Limit, a.Subject)
	alert := &rationv1.FiredAlert{
		At: timestamppb.New(a.At), Limit: a.Limit, Subject: a.Subject, Threshold: a.Threshold, Unit: a.Unit, Used: a.Used, Max: a.Max,
		Counter: newCounter(name),
	}
	if limit := rules.Policy.GetLimit(a.Limit); limit != nil { // Without a policy there are no alerts.
		alert.DisplayName = limit.DisplayName
	}
	return alert
}
