package client

import (
	"errors"
	"maps"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/ration/ration/client/internal/stream"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// FailOpen configures how requests with Request.FailOpen pass in an outage. They get an
// Unchecked reservation, and their usage is recorded when Ration recovers.
//
// A request never fails open after a denial, a rejected key, a database error, an unreadable
// policy, a locked row, a full queue (the server's or the client's), or a pause that this
// client has observed.
type FailOpen struct {
	// For is how long requests fail open, from the start of an outage.
	For time.Duration
	// Alarm is required. It is called once in each outage, on a new goroutine, when the
	// first request fails open.
	Alarm func(cause error)
}

// uncheckedReserve is the state needed to charge or refund a Reserve that failed open.
type uncheckedReserve struct {
	call        *rationv1.Call
	outcome     stream.Outcome  // of call, which the server may have granted
	estimate    *rationv1.Usage // as of the latest Extend
	outageCause error
	isResumed   bool // by ResumeText, so outcome and outageCause are unknown
	isRefunded  atomic.Bool
}

// handleFailedReserve returns an Unchecked reservation if outageCause is set. Otherwise it
// releases whatever the call may have left held, and returns the call's error.
func (c *Client) handleFailedReserve(call *rationv1.Call, outcome stream.Outcome, outageCause error, requestedAt time.Time) (*Reservation, error) {
	request := call.GetReserve()
	// The request now outlives Reserve.
	request.Labels, request.Metadata, request.Wait = maps.Clone(request.GetLabels()), maps.Clone(request.GetMetadata()), nil
	if outageCause == nil {
		_ = c.retryQueue.AbandonReserve(call, outcome) // The queue reports a loss to OnLost.
		return nil, outcome.Err
	}
	return &Reservation{
		RequestID:    request.GetRequestId(),
		Unchecked:    true,
		client:       c,
		requestedAt:  requestedAt,
		traceContext: call.GetTraceContext(),
		unchecked:    &uncheckedReserve{call: call, outcome: outcome, estimate: request.GetEstimate(), outageCause: outageCause},
	}, nil
}

// closeUnchecked queues the equivalent of call, a Settle or Refund, without trying to send
// it first, because Ration was recently unreachable.
func (r *Reservation) closeUnchecked(call *rationv1.Call) (err error) {
	switch u := r.unchecked; {
	case r.queuedClose != nil: // The call is a duplicate.
	case call.GetRefund() != nil:
		err = r.client.retryQueue.AbandonReserve(u.call, u.outcome)
	default:
		err = r.client.enqueueRecord(u.buildRecord(call.GetSettle().GetUsage()), r.traceContext, r.requestedAt, u.outageCause)
	}
	if err != nil && !errors.Is(err, ErrQueued) {
		return err
	}
	r.queuedClose = call
	r.unchecked.isRefunded.Store(call.GetRefund() != nil)
	return nil
}

// buildRecord returns the Record that charges usage, or the estimate if usage is nil. It has
// the Reserve's request id, so it settles the reservation if the server did grant one.
func (u *uncheckedReserve) buildRecord(usage *rationv1.Usage) *rationv1.RecordRequest {
	if usage == nil {
		usage = &rationv1.Usage{Estimated: true}
		proto.Merge(usage, u.estimate)
	}
	reserve := u.call.GetReserve()
	record := &rationv1.RecordRequest{
		User:          reserve.GetUser(),
		Labels:        reserve.GetLabels(),
		Metadata:      reserve.GetMetadata(),
		Usage:         usage,
		RequestId:     reserve.GetRequestId(),
		ParentId:      reserve.GetParentId(),
		ParentRequest: reserve.GetParentRequest(),
	}
	if u.estimate != nil && usage.CostNanousd == nil {
		record.FallbackCostNanousd = u.estimate.CostNanousd
	}
	return record
}
