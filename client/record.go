package client

import (
	"context"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/ration/ration/client/internal/retryqueue"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// Record is usage that had no reservation.
type Record struct {
	User   string
	Labels map[string]string
	Usage  Usage
	// Metadata is as in a [Request].
	Metadata map[string]string
	// ID is an idempotency key: a duplicate record is not charged again. The ID of a
	// [Request] settles that request's reservation. If it is empty, one is generated.
	ID string
	// OccurredAt assigns the usage to an earlier calendar window; zero means now.
	OccurredAt time.Time
	// Parent makes the record a child of that reservation, open or closed, so it does not
	// count as another request.
	Parent *Reservation
	// Continuation marks a further part of a model call that is charged elsewhere, so that
	// the model's per_request price is not charged again.
	Continuation bool
}

// Record charges usage that had no reservation, and returns the limits after the charge. No
// limit or pause denies it. It is delivered as [Reservation.Settle] is, and returns no limits
// and [ErrQueued] if it is only queued. Retry it then only if it has an ID, or the usage is
// charged twice.
func (c *Client) Record(ctx context.Context, record Record) ([]*Limit, error) {
	c.conn.BeginWork()
	defer c.conn.EndWork()

	now := time.Now()
	request := &rationv1.RecordRequest{
		User: record.User, Labels: record.Labels, Metadata: record.Metadata,
		Usage: encodeUsage(record.Usage), RequestId: record.ID, Continuation: record.Continuation,
	}
	request.ParentId, request.ParentRequest = encodeParent(record.Parent)
	if record.ID == "" {
		request.RequestId = newRequestID()
	}
	if !record.OccurredAt.IsZero() {
		request.OccurredAt = timestamppb.New(record.OccurredAt)
	}
	call := &rationv1.Call{Request: &rationv1.Call_Record{Record: request}}
	outcome := c.invokeWithoutCancel(ctx, call)
	if outcome.Err != nil && shouldQueue(outcome.Err) {
		return nil, c.enqueueRecord(request, call.GetTraceContext(), now, outcome.Err)
	}
	return outcome.Result.GetRecord().GetLimits(), outcome.Err
}

// enqueueRecord is enqueueCall for a Record. A request without occurred_at gets createdAt,
// so that its time in the queue does not move it into a later window.
func (c *Client) enqueueRecord(request *rationv1.RecordRequest, traceContext *rationv1.TraceContext, createdAt time.Time, cause error) error {
	usesLocalClock := request.GetOccurredAt() == nil
	if usesLocalClock {
		request.OccurredAt = timestamppb.New(createdAt)
	}
	call := &rationv1.Call{Request: &rationv1.Call_Record{Record: request}, TraceContext: traceContext}
	return c.enqueueCall(&retryqueue.PendingCall{Call: call, RequestID: request.GetRequestId(), User: request.GetUser(), UsesLocalClock: usesLocalClock}, cause)
}
