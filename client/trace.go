package client

import (
	"context"
	"time"

	"github.com/ration/ration/client/internal/retryqueue"
	"github.com/ration/ration/client/internal/stream"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// Tracer observes the calls of a [Client]. Package quotaotel implements it for OpenTelemetry. Its
// methods are called concurrently.
type Tracer interface {
	// StartCall is called once before call is sent, however often it is then retried. It may set
	// call.TraceContext, which starts as that of the call's Reserve, if any.
	StartCall(ctx context.Context, call *rationv1.Call) (end func(CallOutcome))
	// RecordDelivery is called when call leaves the retry queue. err is nil if it was delivered.
	RecordDelivery(call *rationv1.Call, queuedAt time.Time, err error)
}

// CallOutcome tells a [Tracer] how a call ended. Either Result or Err is set.
type CallOutcome struct {
	Result *rationv1.Result
	Err    error
	// AttemptCount is the number of times that the client tried to send the call.
	AttemptCount int
	// IsUnchecked says that a Reserve failed open.
	IsUnchecked bool
}

// WithTracer reports each call to tracer, unless it is nil.
func WithTracer(tracer Tracer) Option {
	return func(c *config) { c.tracer = tracer }
}

// callSpan is the end function of [Tracer.StartCall], or nil without a tracer.
type callSpan func(CallOutcome)

func (c *Client) startSpan(ctx context.Context, call *rationv1.Call) callSpan {
	if c.tracer == nil {
		return nil
	}
	return c.tracer.StartCall(ctx, call)
}

func (s callSpan) endWithOutcome(outcome stream.Outcome, isUnchecked bool) {
	if s != nil {
		s(CallOutcome{Result: outcome.Result, Err: outcome.Err, AttemptCount: outcome.AttemptCount, IsUnchecked: isUnchecked})
	}
}

func (c *Client) recordDelivery(pending *retryqueue.PendingCall, err error) {
	if c.tracer != nil {
		c.tracer.RecordDelivery(pending.Call, pending.QueuedAt, err)
	}
}
