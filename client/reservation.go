package client

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	"github.com/ration/ration/client/internal/retryqueue"
	"github.com/ration/ration/client/internal/rpcerror"
	"github.com/ration/ration/client/internal/stream"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

const (
	// defaultTTL equals the server's default.
	defaultTTL     = 10 * time.Minute
	renewalsPerTTL = 3
	// renewalRetryDelay is well below the 5 s for which the server postpones expiry after a
	// database outage.
	renewalRetryDelay = 500 * time.Millisecond
)

// Reservation is a granted request. Its methods are safe for concurrent use, but they
// update ExpiresAt and Limits, so read those fields only while no method is running.
type Reservation struct {
	// ID is the argument of [Client.Resume] and Request.ParentID. It is empty if Unchecked, so
	// give another process the result of [Reservation.EncodeText].
	ID string
	// RequestID is the request's ID, or the one that was generated for it.
	RequestID string
	// ExpiresAt is as of Reserve or Extend; KeepAlive does not update it.
	ExpiresAt time.Time
	// Limits is from the latest response to Reserve, Extend, Settle or Refund. It is nil
	// while a Settle or Refund is queued.
	Limits []*Limit
	// Unchecked says that Ration was unreachable and the request failed open.
	Unchecked bool

	client            *Client
	user              string
	ttl               time.Duration // zero if resumed
	requestedAt       time.Time
	firstRenewalDelay time.Duration          // from requestedAt to the first Extend by KeepAlive
	unchecked         *uncheckedReserve      // nil unless Unchecked
	traceContext      *rationv1.TraceContext // of the Reserve; nil without a tracer

	mu          sync.Mutex
	renewal     *renewal
	queuedClose *rationv1.Call          // a Settle or Refund that the server may not have received
	pendingCall *retryqueue.PendingCall // the queue's entry for queuedClose, unless Unchecked
}

// Resume returns the reservation with this ID, which another process may have made. It
// does not contact the server.
func (c *Client) Resume(id string) *Reservation {
	return &Reservation{ID: id, client: c}
}

// encodeParent returns the fields with which a child refers to parent, which may be nil.
func encodeParent(parent *Reservation) (id string, request *rationv1.ParentRequest) {
	switch {
	case parent == nil:
		return "", nil
	case parent.unchecked != nil:
		return "", &rationv1.ParentRequest{RequestId: parent.RequestID, Labels: parent.unchecked.call.GetReserve().GetLabels()}
	}
	return parent.ID, nil
}

// Settle closes the reservation and charges usage; a zero Usage charges no tokens.
//
// Like the other methods that close a reservation, it proceeds even if ctx is cancelled. It
// returns nil once the charge is committed. If Ration does not respond by ctx's deadline, or
// has a fault that an operator can fix, the call is logged and queued for delivery, and the
// error matches [ErrQueued]. An Unchecked reservation that was not resumed always queues the
// call, and returns nil.
func (r *Reservation) Settle(ctx context.Context, usage Usage) error {
	return r.SettleTimed(ctx, usage, 0)
}

// SettleTimed is Settle with the provider's latency, which controls adaptive limits.
func (r *Reservation) SettleTimed(ctx context.Context, usage Usage, latency time.Duration) error {
	return r.sendSettle(ctx, encodeUsage(usage), latency)
}

// SettleEstimate closes the reservation and charges its estimate.
func (r *Reservation) SettleEstimate(ctx context.Context) error { return r.sendSettle(ctx, nil, 0) }

// Refund closes the reservation and charges nothing.
func (r *Reservation) Refund(ctx context.Context) error { return r.sendRefund(ctx, false) }

// RefundOverloaded is Refund for a call that the provider rejected because of overload. It
// reduces adaptive limits.
func (r *Reservation) RefundOverloaded(ctx context.Context) error { return r.sendRefund(ctx, true) }

func (r *Reservation) sendSettle(ctx context.Context, usage *rationv1.Usage, latency time.Duration) error {
	request := &rationv1.SettleRequest{ReservationId: r.ID, Usage: usage, Latency: stream.EncodeDuration(latency)}
	return r.sendClose(ctx, &rationv1.Call{Request: &rationv1.Call_Settle{Settle: request}})
}

func (r *Reservation) sendRefund(ctx context.Context, isOverloaded bool) error {
	request := &rationv1.RefundRequest{ReservationId: r.ID, Overloaded: isOverloaded}
	return r.sendClose(ctx, &rationv1.Call{Request: &rationv1.Call_Refund{Refund: request}})
}

// sendClose sends call, which is a Settle or a Refund, and queues it if that fails.
func (r *Reservation) sendClose(ctx context.Context, call *rationv1.Call) error {
	c := r.client
	call.TraceContext = r.traceContext
	c.conn.BeginWork()
	defer c.conn.EndWork()
	r.mu.Lock()
	defer r.mu.Unlock()

	// Queued calls arrive in any order, and a deferred Refund must not overtake the Settle
	// before it. So once a call is queued, only its duplicates are accepted.
	isRefund := call.GetRefund() != nil
	if first := r.queuedClose; first != nil &&
		((first.GetRefund() != nil) != isRefund || !proto.Equal(first.GetSettle().GetUsage(), call.GetSettle().GetUsage())) {
		return r.newClosedError()
	}
	switch {
	case r.unchecked == nil:
	case !r.unchecked.isResumed:
		return r.closeUnchecked(call)
	case isRefund:
		return r.refundResumed(ctx, call)
	default:
		return r.settleResumed(ctx, call)
	}
	r.renewal.stop() // If the call fails, the reservation is left to expire.

	outcome := c.invokeWithoutCancel(ctx, call)
	switch {
	case outcome.Err == nil && isRefund:
		r.Limits = outcome.Result.GetRefund().GetLimits()
	case outcome.Err == nil:
		r.Limits = outcome.Result.GetSettle().GetLimits()
	case !shouldQueue(outcome.Err):
	case r.pendingCall != nil && !r.pendingCall.IsFinished():
		return queuedError{outcome.Err} // An identical call is still queued.
	default:
		pending := &retryqueue.PendingCall{Call: call, ReservationID: r.ID, RequestID: r.RequestID, User: r.user}
		err := c.enqueueCall(pending, outcome.Err)
		if errors.Is(err, ErrQueued) {
			r.Limits, r.queuedClose, r.pendingCall = nil, call, pending
		}
		return err
	}
	return outcome.Err
}

// newClosedError returns the error that the server would return after r.queuedClose.
func (r *Reservation) newClosedError() error {
	if r.queuedClose.GetRefund() != nil {
		return rpcerror.New(codes.FailedPrecondition, "RESERVATION_REFUNDED", "the reservation is already refunded")
	}
	return rpcerror.New(codes.FailedPrecondition, "RESERVATION_SETTLED", "the reservation is already settled")
}

// Extend increases the estimate to a new total, postpones expiry to ttl from now, or both. A
// zero argument changes nothing. After a [*DeniedError] the reservation is open and unchanged.
func (r *Reservation) Extend(ctx context.Context, estimate Usage, ttl time.Duration) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.queuedClose != nil {
		return r.newClosedError()
	}
	if r.unchecked != nil {
		r.unchecked.estimate = cmp.Or(encodeOptionalUsage(estimate), r.unchecked.estimate)
		return nil
	}
	response, err := r.sendExtend(ctx, estimate, ttl)
	if err != nil {
		return err
	}
	if r.Limits = response.GetLimits(); !response.GetGranted() {
		return newDeniedError(response.GetDenial(), r.Limits)
	}
	r.ExpiresAt = response.GetExpiresAt().AsTime()
	return nil
}

func (r *Reservation) sendExtend(ctx context.Context, estimate Usage, ttl time.Duration) (*rationv1.ExtendResponse, error) {
	request := &rationv1.ExtendRequest{ReservationId: r.ID, Estimate: encodeOptionalUsage(estimate), Ttl: stream.EncodeDuration(ttl)}
	outcome := r.client.invokeUnlessClosing(ctx, &rationv1.Call{Request: &rationv1.Call_Extend{Extend: request}, TraceContext: r.traceContext})
	return outcome.Result.GetExtend(), outcome.Err
}

// KeepAlive renews the reservation's TTL each time a third of it has passed, until the
// reservation is closed or stop is called. A short TTL can then cover a long call, and still
// release its hold soon after this process crashes. A resumed reservation is renewed
// immediately, with the TTL of its Reserve.
//
// A failed renewal is retried, even after ExpiresAt, until the server responds that the
// reservation is closed.
func (r *Reservation) KeepAlive() (stop func()) {
	if r.unchecked != nil {
		return func() {}
	}
	n := &renewal{reservation: r, ttl: r.ttl}
	n.mu.Lock()
	n.timer = time.AfterFunc(time.Until(r.requestedAt.Add(r.firstRenewalDelay)), n.renewTTL)
	n.mu.Unlock()

	r.mu.Lock()
	defer r.mu.Unlock()
	r.renewal.stop()
	r.renewal = n
	return n.stop
}

// renewal is a timer that extends a reservation and then resets itself.
type renewal struct {
	reservation *Reservation
	ttl         time.Duration // zero until the server reports it; used only by renewTTL

	mu    sync.Mutex
	timer *time.Timer // nil once stopped
}

func (n *renewal) renewTTL() {
	sentAt := time.Now()
	response, err := n.reservation.sendExtend(context.Background(), Usage{}, n.ttl)
	var delay time.Duration
	switch {
	case rpcerror.IsServiceFault(err):
		delay = renewalRetryDelay
		if n.ttl > 0 {
			delay = min(delay, n.ttl/renewalsPerTTL)
		}
	case err != nil:
		return // The reservation is expired or closed. A late Settle still corrects the charge.
	case n.ttl == 0: // This Extend only read the TTL, so the next one follows immediately.
		n.ttl = cmp.Or(response.GetTtl().AsDuration(), defaultTTL)
	default:
		delay = n.ttl/renewalsPerTTL - time.Since(sentAt)
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.timer != nil {
		n.timer.Reset(delay)
	}
}

func (n *renewal) stop() {
	if n == nil {
		return
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.timer != nil {
		n.timer.Stop()
		n.timer = nil
	}
}
