package grpcapi

import (
	"cmp"
	"context"
	"strings"

	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/export"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/report"
	"github.com/ration/ration/internal/store"
)

// This file has the RPCs with which the console finds and describes a user or an account.

func (a *Admin) Search(ctx context.Context, r *rationv1.SearchRequest) (*rationv1.SearchResponse, error) {
	m, err := a.reporter.SearchIDs(ctx, r.GetQuery())
	if err != nil {
		return nil, toStatus(err)
	}
	return &rationv1.SearchResponse{
		Users: m.Users, Accounts: m.Accounts, ReservationId: m.ReservationID, HasMoreUsers: m.HasMoreUsers, HasMoreAccounts: m.HasMoreAccounts,
	}, nil
}

func (a *Admin) GetCustomer(ctx context.Context, r *rationv1.GetCustomerRequest) (*rationv1.GetCustomerResponse, error) {
	c, err := a.reporter.GetCustomer(ctx, r.GetUser(), r.GetAccount())
	if err != nil {
		return nil, toStatus(err)
	}
	return &rationv1.GetCustomerResponse{
		Now: newTimestamp(c.Now), Pauses: convertEach(c.Pauses, newSelector), Accounts: c.Accounts,
		Counters:         convertEach(c.Counters, func(s report.CounterStatus) *rationv1.CounterStatus { return newCounterStatus(s, c.Now) }),
		OpenReservations: convertEach(c.Open, export.NewLedgerRow), RecentCalls: convertEach(c.Calls, export.NewLedgerRow),
		Refusals: convertEach(c.Refusals, newRefusal), SpendStart: timestamppb.New(c.SpendStart),
		DailySpend: convertEach(c.DailySpend, newDailySpend), Partial: c.Partial, Behind: newLag(c.Behind),
	}, nil
}

func newCounterStatus(s report.CounterStatus, now dbtime.Time) *rationv1.CounterStatus {
	status := &rationv1.CounterStatus{
		Counter: newCounter(s.Name), Limit: newLimitStatuses(now, s.Status)[0], Granted: s.Granted,
		CanGrant: s.Spec.AcceptsGrants(), CanCredit: s.Spec.AcceptsCredit, CanAdjust: s.Spec.KeepsUsage(),
	}
	if o := s.Override; o != nil {
		status.Override = &rationv1.ActiveOverride{Unlimited: o.Max == policy.Unlimited, Until: newTimestamp(o.Until)}
		if o.Max != policy.Unlimited {
			status.Override.Max = o.Max
		}
	}
	return status
}

// newCounter sets literal, because the values are those of real calls.
func newCounter(name *quota.CounterName) *rationv1.Counter {
	if name == nil {
		return nil
	}
	return &rationv1.Counter{Limit: name.Limit, User: name.User, Labels: name.Labels, Literal: true}
}

func newDailySpend(d store.DailySpend) *rationv1.DailySpend {
	return &rationv1.DailySpend{Day: timestamppb.New(d.Day), Model: d.Model, Spend: newSpend(d.Spend)}
}

func newRefusal(r store.RefusalRow) *rationv1.Refusal {
	refusal := &rationv1.Refusal{
		At: timestamppb.New(r.LastAt), Limit: r.Limit, Reason: parseReason(r.Reason), Shadow: r.Shadow, Count: r.Count,
		Unit: r.Unit, Cost: r.Cost, Used: r.Used, Reserved: r.Reserved, Max: r.Max,
		Counter: newCounter(r.GetCounterName()), User: r.User, Labels: r.Labels,
	}
	if r.RetryAt != nil {
		refusal.RetryAt = timestamppb.New(*r.RetryAt)
	}
	return refusal
}

func (a *Admin) GetReservationHistory(
	ctx context.Context, r *rationv1.GetReservationHistoryRequest,
) (*rationv1.GetReservationHistoryResponse, error) {
	id, err := quota.ParseID("reservation_id", r.GetReservationId())
	if err != nil {
		return nil, toStatus(err)
	}
	result, err := a.engine.Do(ctx, &quota.Call{Op: quota.GetReservation, ID: id})
	if err != nil {
		return nil, toStatus(err)
	}
	events, err := a.reporter.ListReservationEvents(ctx, id)
	if err != nil {
		return nil, toStatus(err)
	}
	return &rationv1.GetReservationHistoryResponse{Reservation: export.NewLedgerRow(result.Reservation), Events: convertEach(events, newEvent)}, nil
}

func newEvent(e store.EventRow) *rationv1.ReservationEvent {
	return &rationv1.ReservationEvent{
		At: timestamppb.New(e.At), Kind: e.Kind, Actor: e.Actor, Reason: e.Reason, Tokens: e.Tokens, CostNanousd: e.CostNanoUSD,
	}
}

func (a *Admin) RefundReservation(ctx context.Context, r *rationv1.RefundReservationRequest) (*rationv1.RefundReservationResponse, error) {
	id, err := quota.ParseID("reservation_id", r.GetReservationId())
	// The reason is also what marks the event as an operator's.
	if strings.TrimSpace(r.GetReason()) == "" {
		err = cmp.Or[error](err, quota.NewInvalidFieldError("reason", "is required: say why the reservation is refunded"))
	}
	if err != nil {
		return nil, toStatus(err)
	}
	run := a.engine.Do
	if r.GetDryRun() {
		run = a.engine.PreviewCall
	}
	result, err := run(ctx, &quota.Call{Op: quota.Refund, ID: id, Actor: getActor(ctx), Reason: r.GetReason()})
	if err != nil {
		return nil, toStatus(err)
	}
	return &rationv1.RefundReservationResponse{Limits: newLimitStatuses(result.At, result.Limits...)}, nil
}
