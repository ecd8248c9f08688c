// Package metering charges one incoming request, for the two adapters: the HTTP middleware and
// the gRPC interceptors. A request passes through these stages:
//
//  1. [BeginRequest] reserves, and the adapter attaches the [State] to the handler's context.
//  2. An inner adapter may join that state, so that the request counts once.
//  3. The handler reports usage, which is flushed every flushDelay, and calls models, each
//     under a child reservation.
//  4. A response for which no work was done refunds the reservation.
//  5. When the handler returns, [State.Finish] closes the reservation if it is still open.
package metering

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ration/ration/client"
)

// ModelLabel is the label that selects a price.
const ModelLabel = "model"

// State is the state of one incoming request, shared by the handler's goroutines.
type State struct {
	quota       *client.Client
	isProbe     bool // a CORS preflight without a reservation
	stopRenewal func()

	// chargeLock serializes flushReports, join and Finish. It is acquired before mu. Its holder
	// may sleep between retries, so waiting on a sync.Mutex would deadlock under testing/synctest.
	chargeLock    chan struct{}
	pricedModels  []string     // those whose per_request price a charge pays; see getPricedModel
	retainedToken client.Usage // withheld from a flush for the Settle

	mu          sync.Mutex
	request     client.Request
	reservation *client.Reservation
	ancestors   []*client.Reservation // of outer adapters; they close with reservation
	limits      []*client.Limit       // the latest amounts
	innerLimits []*client.Limit       // set by PublishLimits
	pending     usageSums             // reported and not yet charged
	flushTimer  *time.Timer

	// These describe the latest model call. CheckQuota also sets refusalErr.
	refusalErr   error
	isOverloaded bool
	latency      time.Duration

	refundedCallCount int
	callCount         int // of model calls that Transport reserved, or rejected during a probe

	hasReport  bool // Report was called
	isCounted  bool // the request is held or charged on the requests limits
	isJoined   bool // an inner adapter has called Reserve
	isClosed   bool // reservation is settled or refunded
	isFinished bool // the handler has returned
}

type (
	stateKey struct{} // its value is the innermost *State

	// The value of a joinKey is a *joinToken.
	joinKey struct {
		quota *client.Client
		user  string
	}
)

// joinToken lets only one inner adapter join state. A handler that dispatches several
// subrequests is therefore charged for each of them.
type joinToken struct {
	state     *State
	isClaimed atomic.Bool
}

// BeginRequest reserves request, and keeps the reservation alive until [State.Finish]. If ctx has
// the state of an outer adapter with the same client and user, it joins that state instead, and
// the caller must not finish it.
func BeginRequest(ctx context.Context, quota *client.Client, request client.Request) (s *State, isJoined bool, err error) {
	if outer := ClaimOuterState(ctx, quota, request.User); outer != nil {
		return outer, true, outer.join(ctx, request)
	}
	if request.Estimate == (client.Usage{}) {
		request.Estimate.Estimated = true // This is an explicit zero: each model call has its own estimate.
	}
	reservation, err := quota.Reserve(ctx, request)
	if err != nil {
		return nil, false, err
	}
	return &State{
		quota: quota, request: request, reservation: reservation, limits: reservation.Limits, isCounted: true,
		chargeLock: make(chan struct{}, 1), stopRenewal: reservation.KeepAlive(),
	}, false, nil
}

func (s *State) lockCharges()   { s.chargeLock <- struct{}{} }
func (s *State) unlockCharges() { <-s.chargeLock }

// AttachState returns the context for a handler that runs under s.
func AttachState(ctx context.Context, s *State) context.Context {
	if !s.isProbe {
		ctx = context.WithValue(ctx, joinKey{s.quota, s.GetRequest().User}, &joinToken{state: s})
	}
	return context.WithValue(ctx, stateKey{}, s)
}

// GetState returns nil outside an adapter.
func GetState(ctx context.Context) *State {
	s, _ := ctx.Value(stateKey{}).(*State)
	return s
}

// GetRequest returns the request, with the fields that inner adapters added.
func (s *State) GetRequest() client.Request {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.request
}

// GetOpenReservation returns the parent for a child reservation, or nil if it is closed.
func (s *State) GetOpenReservation() *client.Reservation {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.isClosed {
		return nil
	}
	return s.reservation
}

// hasUsage reports whether the handler has reported usage or called a model. The caller holds s.mu.
func (s *State) hasUsage() bool { return s.hasReport || s.callCount > 0 }

// HasUsage reports whether the handler has reported usage or called a model.
func (s *State) HasUsage() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.hasUsage()
}

// ClaimOuterState returns the open state of an outer adapter for quota and user, or nil.
func ClaimOuterState(ctx context.Context, quota *client.Client, user string) *State {
	token, _ := ctx.Value(joinKey{quota, user}).(*joinToken)
	if token == nil || token.isClaimed.Swap(true) || token.state.GetOpenReservation() == nil {
		return nil
	}
	return token.state
}

// join checks the limits that an inner adapter's request adds. It replaces the
// reservation, or else reserves a child of it. The outer adapter still writes the
// headers and closes the reservations.
func (s *State) join(ctx context.Context, inner client.Request) error {
	s.lockCharges() // Finish must see the new reservation.
	defer s.unlockCharges()

	s.mu.Lock()
	outer, current := s.request, s.reservation
	merged := InheritFields(outer, inner) // FailOpen is not inherited.
	merged.Estimate = cmp.Or(inner.Estimate, outer.Estimate)
	merged.Parent, merged.ParentID = cmp.Or(inner.Parent, outer.Parent), cmp.Or(inner.ParentID, outer.ParentID)
	if merged.ID == outer.ID { // One ID cannot name two reservations.
		merged.ID = ""
	}
	if merged.ID == "" { // A replacement takes over the key, which the refund releases.
		merged.DeduplicationKey = cmp.Or(inner.DeduplicationKey, outer.DeduplicationKey)
	}
	hasSameKey := merged.DeduplicationKey == outer.DeduplicationKey
	s.request = merged
	if hasSameKey && isCoveredBy(merged, outer) && (merged.FailOpen || !current.Unchecked) {
		s.mu.Unlock()
		return nil
	}
	// A child skips the requests limits, whose maximum and weight depend on these labels.
	changesCost := outer.Labels["plan"] != merged.Labels["plan"] || outer.Labels["feature"] != merged.Labels["feature"]
	shouldReplace := !s.hasUsage() && (changesCost || !slices.ContainsFunc(s.limits, isRequestRate))
	if shouldReplace {
		s.refundReservations(ctx)
	} else {
		merged.Parent, merged.ParentID = current, ""
		if hasSameKey {
			merged.DeduplicationKey = ""
		}
	}
	s.isJoined = true
	s.mu.Unlock()

	reservation, err := s.quota.Reserve(ctx, merged)
	if err != nil {
		return err
	}
	reservation.KeepAlive() // Closing the reservation stops the renewal.

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.isClosed && !shouldReplace || s.isFinished { // An http.TimeoutHandler between the two has responded.
		LogChargeError(ctx, reservation.Refund(ctx))
		return http.ErrHandlerTimeout
	}
	if !shouldReplace {
		s.ancestors = append(s.ancestors, current)
	}
	s.reservation, s.limits, s.isClosed, s.isCounted = reservation, reservation.Limits, false, true
	return nil
}

// isCoveredBy reports whether a reservation for outer has everything that merged asks for.
func isCoveredBy(merged, outer client.Request) bool {
	return merged.ID == "" && merged.TTL == outer.TTL && isEqualUsage(merged.Estimate, outer.Estimate) &&
		maps.Equal(merged.Labels, outer.Labels) && maps.Equal(merged.Metadata, outer.Metadata)
}

// InheritFields returns inner, with the labels, metadata, TTL and Wait that it omits taken from
// outer. The result has its own label map.
func InheritFields(outer, inner client.Request) client.Request {
	inner.Labels = mergeMaps(outer.Labels, inner.Labels)
	if len(outer.Metadata) > 0 {
		inner.Metadata = mergeMaps(outer.Metadata, inner.Metadata)
	}
	inner.TTL, inner.Wait = cmp.Or(inner.TTL, outer.TTL), cmp.Or(inner.Wait, outer.Wait)
	return inner
}

func mergeMaps(base, overrides map[string]string) map[string]string {
	merged := map[string]string{}
	maps.Copy(merged, base)
	maps.Copy(merged, overrides)
	return merged
}

// isRequestRate reports whether limit keeps the charge of a refunded request, so that a
// replacement reservation would count twice on it.
func isRequestRate(limit *client.Limit) bool {
	return limit.GetUnit() == "requests" && strings.HasPrefix(limit.GetWindow(), "refill")
}

// PublishLimits passes limits to the outer adapter of ctx, if there is one. That one
// writes the quota headers last, for the tightest of its own limits and these.
func PublishLimits(ctx context.Context, limits []*client.Limit) {
	if outer := GetState(ctx); outer != nil {
		outer.mu.Lock()
		defer outer.mu.Unlock()
		outer.innerLimits = limits
	}
}

// ObserveChildReserve stores the result of the Reserve for a model call.
func (s *State) ObserveChildReserve(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.refusalErr = err; err == nil {
		s.callCount++
	}
}

// ObserveChildClose stores how a model call ended, and copies the newer amounts in childLimits to
// the request's limits. It skips a limit per model, for which the child has a different counter.
func (s *State) ObserveChildClose(childLimits []*client.Limit, latency time.Duration, isRefunded, isOverloaded bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if isRefunded {
		s.refundedCallCount++
	}
	s.isOverloaded, s.latency = isOverloaded, latency
	s.limits = slices.Clone(s.limits)
	for _, newer := range childLimits {
		i := slices.IndexFunc(s.limits, func(l *client.Limit) bool { return l.GetName() == newer.GetName() })
		if i >= 0 && !slices.Contains(newer.GetPer(), ModelLabel) {
			s.limits[i] = newer
		}
	}
}

// RefundFailed refunds a request whose response is an error, unless it has reported usage
// or its client has disconnected.
func (s *State) RefundFailed(ctx context.Context) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.hasReport || ctx.Err() != nil {
		return
	}
	s.refundReservations(ctx)
	if s.isJoined && s.limits != nil {
		// A refund returns the limits for the outermost request's labels only.
		if limits, err := s.quota.Status(ctx, s.request.User, s.request.Labels); err == nil {
			s.limits, s.innerLimits = limits, nil
		}
	}
}

// RefundUnused refunds the request unless it has usage.
func (s *State) RefundUnused(ctx context.Context) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.hasUsage() {
		s.refundReservations(ctx)
	}
}

// refundReservations does nothing if s is closed. The caller holds s.mu.
func (s *State) refundReservations(ctx context.Context) {
	if s.isClosed {
		return
	}
	for _, reservation := range append(s.ancestors, s.reservation) {
		RefundReservation(ctx, reservation, s.isOverloaded)
	}
	s.isClosed, s.isCounted, s.ancestors, s.limits = true, false, nil, s.reservation.Limits
}

// GetResult returns the limits for the response's headers, and the error with which the
// latest model call or CheckQuota was refused.
func (s *State) GetResult() (limits []*client.Limit, refusalErr error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return append(slices.Clip(s.limits), s.innerLimits...), s.refusalErr
}

// Finish closes the open reservations and charges the pending reports, after the handler has
// returned. It refunds a request that has no report and whose model calls were all refunded.
func (s *State) Finish(ctx context.Context) {
	defer s.stopRenewal()
	s.lockCharges()
	defer s.unlockCharges()
	var pending usageSums
	hasRetainedToken := !isEmptyUsage(s.retainedToken)
	if hasRetainedToken {
		pending.addReport(s.retainedToken)
	}
	s.mu.Lock()
	for _, usage := range s.takeReports() {
		pending.addReport(usage)
	}
	if !s.hasReport && s.callCount > 0 && s.callCount == s.refundedCallCount && ctx.Err() == nil {
		s.refundReservations(ctx)
	}
	isOpen, hasUsage, latency := !s.isClosed, s.hasUsage(), s.latency
	s.isClosed, s.isFinished = true, true
	s.mu.Unlock()

	switch {
	case !isOpen:
	case len(pending) > 0 && (hasRetainedToken || !s.isPriced(pending[0])): // A Settle always pays the per_request price.
		s.markPriced(pending[0])
		LogChargeError(ctx, s.reservation.SettleTimed(ctx, pending[0], latency))
		pending = pending[1:]
	case hasUsage:
		LogChargeError(ctx, s.reservation.SettleTimed(ctx, newZeroUsage(), latency))
	default:
		LogChargeError(ctx, s.reservation.SettleEstimate(ctx))
	}
	for _, ancestor := range s.ancestors {
		LogChargeError(ctx, ancestor.SettleTimed(ctx, newZeroUsage(), latency))
	}
	if isOpen && s.reservation.Limits != nil {
		s.setLimits(s.reservation.Limits)
	}
	s.recordReports(ctx, pending)
}

func (s *State) setLimits(limits []*client.Limit) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.limits = limits
}

// RefundReservation refunds reservation, and logs a failure.
func RefundReservation(ctx context.Context, reservation *client.Reservation, isOverloaded bool) {
	if isOverloaded {
		LogChargeError(ctx, reservation.RefundOverloaded(ctx))
	} else {
		LogChargeError(ctx, reservation.Refund(ctx))
	}
}

// LogChargeError logs a charge or refund that the client could neither deliver nor queue.
// The response is still sent, and the reservation expires. The client logs a queued call itself.
func LogChargeError(ctx context.Context, err error) {
	if err != nil && !errors.Is(err, client.ErrQueued) {
		slog.ErrorContext(ctx, "ration: Ration did not accept a charge or refund", "error", err)
	}
}
