package metering

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/pricing"
)

// flushDelay is how long reports are summed before they are charged. A handler that
// returns sooner is charged by its Settle alone.
const flushDelay = 500 * time.Millisecond

// Report adds usage to the request that ctx belongs to, if there is one.
func Report(ctx context.Context, usage client.Usage) {
	s := GetState(ctx)
	if s == nil {
		return
	}
	s.mu.Lock()
	if s.isFinished {
		s.mu.Unlock()
		s.lockCharges()
		defer s.unlockCharges()
		s.recordUsage(ctx, usage, nil)
		return
	}
	defer s.mu.Unlock()
	s.pending.addReport(usage)
	s.hasReport = true
	if s.flushTimer == nil {
		s.flushTimer = time.AfterFunc(flushDelay, func() { s.flushReports(context.WithoutCancel(ctx)) })
	}
}

// CheckQuota charges the pending reports, and returns the denial that a call of no cost would get.
func (s *State) CheckQuota(ctx context.Context) error {
	if err := RejectProbeCall(ctx); err != nil {
		return err
	}
	s.flushReports(ctx)

	request := s.GetRequest()
	reservation, err := s.quota.Reserve(ctx, client.Request{
		User: request.User, Labels: request.Labels, Estimate: newZeroUsage(), Parent: s.GetOpenReservation(), FailOpen: request.FailOpen,
	})
	if err == nil {
		LogChargeError(ctx, reservation.Refund(ctx))
	}
	// Open reservations cause these two reasons, and the request's own is one of them.
	if denied, ok := errors.AsType[*client.DeniedError](err); ok &&
		(denied.Reason == rationv1.Reason_REASON_HELD || denied.Reason == rationv1.Reason_REASON_BUSY) {
		err = nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.refusalErr = err
	return err
}

// flushReports charges the pending reports, and leaves the reservation open.
func (s *State) flushReports(ctx context.Context) {
	s.lockCharges()
	defer s.unlockCharges()
	s.mu.Lock()
	pending := s.takeReports()
	// If the model has no price, only a Settle with tokens is charged the estimate's cost.
	needsToken := !s.isClosed && s.request.Estimate.CostNanoUSD != nil && isEmptyUsage(s.retainedToken)
	s.mu.Unlock()
	if needsToken {
		if s.retainedToken = pending.takeToken(); !isEmptyUsage(s.retainedToken) {
			s.markPriced(s.retainedToken)
		}
	}
	s.recordReports(ctx, pending)
}

// takeReports removes and returns the pending reports. The caller holds s.mu.
func (s *State) takeReports() (pending usageSums) {
	if s.flushTimer != nil {
		s.flushTimer.Stop()
	}
	pending, s.pending, s.flushTimer = s.pending, nil, nil
	return pending
}

// recordReports charges pending as children of the reservation. After a refund the first
// report has no parent, so that it counts as the request. The caller holds s.chargeLock.
func (s *State) recordReports(ctx context.Context, pending usageSums) {
	for _, usage := range pending {
		s.mu.Lock()
		parent := s.reservation
		if !s.isCounted {
			parent, s.isCounted = nil, true
		}
		s.mu.Unlock()
		s.recordUsage(ctx, usage, parent)
	}
}

// recordUsage charges usage with a Record call. The caller holds s.chargeLock.
func (s *State) recordUsage(ctx context.Context, usage client.Usage, parent *client.Reservation) {
	request := s.GetRequest()
	if request.User == "" { // The probe of an unidentified preflight has no user to charge.
		return
	}
	limits, err := s.quota.Record(ctx, client.Record{
		User: request.User, Labels: request.Labels, Metadata: request.Metadata,
		Usage: usage, Parent: parent, Continuation: s.isPriced(usage),
	})
	s.markPriced(usage)
	LogChargeError(ctx, err)
	if err == nil {
		s.setLimits(limits)
	}
}

// isPriced reports whether an earlier charge pays the per_request price of the model of usage. The
// caller holds s.chargeLock.
func (s *State) isPriced(usage client.Usage) bool {
	return slices.Contains(s.pricedModels, s.getPricedModel(usage))
}

// markPriced records that the charge of usage pays its model's per_request price, unless usage
// has its own cost. The caller holds s.chargeLock.
func (s *State) markPriced(usage client.Usage) {
	if usage.CostNanoUSD == nil && !s.isPriced(usage) {
		s.pricedModels = append(s.pricedModels, s.getPricedModel(usage))
	}
}

// getPricedModel returns usage.Model, or "" if that is the requested model or a snapshot of it.
func (s *State) getPricedModel(usage client.Usage) string {
	if pricing.IsSameModel(s.GetRequest().Labels[ModelLabel], usage.Model) {
		return ""
	}
	return usage.Model
}
