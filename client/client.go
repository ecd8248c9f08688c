// Package client reserves quota from Ration before a model is called, and reports the
// call's usage afterwards.
//
// [Client.Do] does both around a function. [Client.Reserve] and the methods of
// [Reservation] do them separately. A denial is a [*DeniedError], an outage matches
// [ErrUnavailable], and the server's other errors are gRPC statuses.
package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"
	"uuid"

	"github.com/ration/ration/client/internal/outage"
	"github.com/ration/ration/client/internal/retryqueue"
	"github.com/ration/ration/client/internal/stream"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// Client is a connection to Ration. It is safe for concurrent use. One is enough for a
// process, because it sends concurrent calls in batches.
type Client struct {
	timeout    time.Duration
	conn       *stream.Conn
	retryQueue *retryqueue.Queue
	outages    *outage.Detector // nil without WithFailOpen
	tracer     Tracer           // nil without WithTracer
}

// New returns a client of the server at addr, which is host:port or any gRPC target. It
// connects at the first call, with TLS unless addr is a loopback address.
//
// addr may also be a comma-separated list of host:port in order of preference. Calls go to
// the first address that has a ready replica, and move back when an earlier one has one again.
func New(addr string, options ...Option) (*Client, error) {
	cfg, err := newConfig(addr, options)
	if err != nil {
		return nil, fmt.Errorf("ration: %w", err)
	}
	c := &Client{timeout: cfg.timeout, conn: stream.NewConn(&cfg.dialer), tracer: cfg.tracer}
	c.retryQueue = &retryqueue.Queue{Conn: c.conn, Timeout: c.timeout, Capacity: cfg.queueCapacity, OnLost: cfg.reportLost, OnFinished: c.recordDelivery}
	if cfg.failOpen != nil {
		c.outages = outage.NewDetector(c.retryQueue, cfg.failOpen.For, cfg.failOpen.Alarm)
	}
	return c, nil
}

// Close waits for the calls in progress, delivers the queued calls, and disconnects. Calls
// that are undelivered when ctx ends go to the [WithOnLost] function and make Close fail.
// If ctx has no deadline, or has already ended as is usual at shutdown, Close uses the
// client's timeout.
func (c *Client) Close(ctx context.Context) error {
	if ctx.Err() != nil {
		ctx = context.Background()
	}
	if _, ok := ctx.Deadline(); !ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, c.timeout)
		defer cancel()
	}
	previousCount, _ := c.retryQueue.GetLosses()
	c.conn.Close(ctx)
	if lostCount, err := c.retryQueue.GetLosses(); lostCount > previousCount {
		return fmt.Errorf("ration: closed with %d undelivered: %w", lostCount-previousCount, err)
	}
	return nil
}

// Request describes a model call that is about to be made.
type Request struct {
	// User identifies the end user who makes the call.
	User string
	// Labels are arbitrary, but "plan" selects the maximum, "model" the price and "feature"
	// the weight.
	Labels map[string]string
	// Metadata, such as a trace id, is stored in the ledger, and is never matched or summed. It
	// has the bounds of Labels.
	Metadata map[string]string
	// Estimate is required under a tokens or usd limit. The zero value sends no estimate;
	// Usage{Estimated: true} sends an estimate of zero.
	Estimate Usage
	// ID is an idempotency key: a duplicate request gets the same reservation. It must be
	// unique per user, and must not come from an end user. If it is empty, one is generated.
	ID string
	// DeduplicationKey is an alternative to ID that may come from an end user. While a request with
	// this user and key is open or charged, another fails with [ErrDuplicate].
	DeduplicationKey string
	// ParentID makes the reservation a child of that open reservation.
	ParentID string
	// Parent is an alternative to ParentID. It also works for an Unchecked parent, which has no ID.
	Parent *Reservation
	// TTL is how long the reservation stays open; zero means 10 minutes.
	TTL time.Duration
	// Wait is how long a call that is held, busy or rate-limited may queue before it is denied.
	Wait time.Duration
	// FailOpen lets the call pass unchecked in an outage, on a client with [WithFailOpen].
	FailOpen bool
}

// Limit is the status of one limit for one user and set of labels.
type Limit = rationv1.LimitStatus

// Reserve holds the request's estimate on every limit that applies, or returns a
// [*DeniedError]. Close the reservation with Settle or Refund.
//
// After any other error nothing stays held: if the server may have granted the request,
// the client refunds it in the background. A request with an ID is not refunded, because
// another process may hold its reservation. It can be retried, and it expires without a
// charge if no attempt received the grant.
func (c *Client) Reserve(ctx context.Context, req Request) (*Reservation, error) {
	if req.DeduplicationKey != "" {
		return c.reserveOnce(ctx, req)
	}
	return c.reserve(ctx, req)
}

func (c *Client) reserve(ctx context.Context, req Request) (*Reservation, error) {
	c.conn.BeginWork() // Close waits until any cleanup is queued.
	defer c.conn.EndWork()
	if c.conn.IsClosing() {
		return nil, ErrClosed
	}
	now := time.Now()
	parentID, parentRequest := encodeParent(req.Parent)
	request := &rationv1.ReserveRequest{
		User:          req.User,
		Labels:        req.Labels,
		Metadata:      req.Metadata,
		Estimate:      encodeOptionalUsage(req.Estimate),
		RequestId:     req.ID,
		ParentId:      cmp.Or(req.ParentID, parentID),
		ParentRequest: parentRequest,
		Ttl:           stream.EncodeDuration(req.TTL),
		Wait:          stream.EncodeDuration(req.Wait),
	}
	if req.ID == "" {
		request.RequestId = newRequestID()
	} else {
		request.AttemptId = max(rand.Uint64(), 1)
	}
	call := &rationv1.Call{Request: &rationv1.Call_Reserve{Reserve: request}}

	outcome, outageCause := c.invokeReserve(ctx, call, req.FailOpen)
	if outcome.Err != nil {
		return c.handleFailedReserve(call, outcome, outageCause, now)
	}
	response := outcome.Result.GetReserve()
	if !response.GetGranted() {
		return nil, newDeniedError(response.GetDenial(), response.GetLimits())
	}
	if req.DeduplicationKey != "" && response.GetDuplicate() {
		_ = c.retryQueue.AbandonReserve(call, outcome) // The queue reports a loss to OnLost.
		return nil, ErrDuplicate
	}
	r := &Reservation{
		ID:           response.GetReservationId(),
		RequestID:    request.GetRequestId(),
		ExpiresAt:    response.GetExpiresAt().AsTime(),
		Limits:       response.GetLimits(),
		client:       c,
		user:         req.User,
		ttl:          cmp.Or(req.TTL, defaultTTL),
		requestedAt:  now,
		traceContext: call.GetTraceContext(),
	}
	r.firstRenewalDelay = r.ttl / renewalsPerTTL
	if req.ID != "" { // An earlier attempt may have started the TTL.
		r.firstRenewalDelay = min(r.firstRenewalDelay, r.ExpiresAt.Sub(now)/renewalsPerTTL)
	}
	return r, nil
}

// invokeReserve invokes call. outageCause is set if the call fails open.
func (c *Client) invokeReserve(ctx context.Context, call *rationv1.Call, canFailOpen bool) (outcome stream.Outcome, outageCause error) {
	span := c.startSpan(ctx, call)
	if c.outages == nil {
		outcome = c.conn.Invoke(ctx, call, c.timeout)
	} else {
		outcome, outageCause = c.outages.InvokeReserve(ctx, call, canFailOpen)
	}
	span.endWithOutcome(outcome, outcome.Err != nil && outageCause != nil)
	return outcome, outageCause
}

// newRequestID returns a UUIDv7, whose leading timestamp keeps the server's index inserts adjacent.
func newRequestID() string { return uuid.NewV7().String() }

// Do reserves, calls fn while renewing the reservation, and closes the reservation:
//
//   - If fn returns usage, with or without an error, that usage is charged.
//   - If fn returns no usage and an error while ctx is live, nothing is charged. An error
//     that wraps [ErrOverloaded] also reduces adaptive limits.
//   - If fn returns no usage and succeeds, panics or is cancelled, the estimate is charged,
//     because the model may have run.
//
// A Usage that only names a model or a service tier is no usage.
//
// The duration of fn is sent as the provider's latency. Do returns the error of Reserve, in
// which case fn was not called, or the errors of fn and of closing. A Settle or Refund that
// is only queued is logged, and is not an error.
func (c *Client) Do(ctx context.Context, req Request, fn func(context.Context) (Usage, error)) (err error) {
	r, err := c.Reserve(ctx, req)
	if err != nil {
		return err
	}
	defer r.KeepAlive()()

	var usage Usage
	start := time.Now()
	defer func() {
		var closeErr error
		if usage.isMissing() {
			usage = Usage{}
		}
		if usage == (Usage{}) && err != nil && ctx.Err() == nil {
			closeErr = r.sendRefund(ctx, errors.Is(err, ErrOverloaded))
		} else {
			closeErr = r.sendSettle(ctx, encodeOptionalUsage(usage), time.Since(start))
		}
		if closeErr != nil && !errors.Is(closeErr, ErrQueued) {
			err = errors.Join(err, closeErr)
		}
	}()
	usage, err = fn(ctx)
	return err
}

// Status returns the limits that would apply to a call by user with labels. It charges nothing.
func (c *Client) Status(ctx context.Context, user string, labels map[string]string) ([]*Limit, error) {
	response, err := c.GetStatus(ctx, user, labels)
	return response.GetLimits(), err
}

// GetStatus is [Client.Status] with the whole response, which also says whether a pause applies.
func (c *Client) GetStatus(ctx context.Context, user string, labels map[string]string) (*rationv1.GetStatusResponse, error) {
	request := &rationv1.GetStatusRequest{User: user, Labels: labels}
	outcome := c.invokeUnlessClosing(ctx, &rationv1.Call{Request: &rationv1.Call_GetStatus{GetStatus: request}})
	return outcome.Result.GetGetStatus(), outcome.Err
}

// invokeUnlessClosing invokes a call that is useless without its response, and so is never queued.
func (c *Client) invokeUnlessClosing(ctx context.Context, call *rationv1.Call) stream.Outcome {
	c.conn.BeginWork()
	defer c.conn.EndWork()
	if c.conn.IsClosing() {
		return stream.Outcome{Err: ErrClosed}
	}
	span := c.startSpan(ctx, call)
	outcome := c.conn.Invoke(ctx, call, c.timeout)
	span.endWithOutcome(outcome, false)
	return outcome
}

// invokeWithoutCancel invokes a call that must be delivered even if ctx is cancelled. A
// deadline of ctx that has not passed yet still bounds how long the caller is blocked.
func (c *Client) invokeWithoutCancel(ctx context.Context, call *rationv1.Call) stream.Outcome {
	timeout := c.timeout
	if deadline, ok := ctx.Deadline(); ok {
		if remaining := time.Until(deadline); remaining > 0 {
			timeout = min(timeout, remaining)
		}
	}
	span := c.startSpan(ctx, call)
	outcome := c.conn.Invoke(context.Background(), call, timeout)
	span.endWithOutcome(outcome, false)
	return outcome
}
