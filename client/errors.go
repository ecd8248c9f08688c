package client

import (
	"cmp"
	"encoding/json"
	"errors"
	"log/slog"
	"time"

	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/ration/ration/client/internal/retryqueue"
	"github.com/ration/ration/client/internal/rpcerror"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

var (
	// ErrUnavailable matches, with [errors.Is], the error of a call to which Ration or its
	// database did not respond. That error's gRPC code is UNAVAILABLE.
	ErrUnavailable = rpcerror.ErrUnavailable

	// ErrQueued matches, with [errors.Is], the error of a Settle, Refund or Record that is not
	// known to be committed and is queued in this process's memory. The client delivers it
	// later, unless the process ends first. The error has the gRPC status of its cause, and
	// does not match [ErrUnavailable].
	ErrQueued = errors.New("ration: the call is queued for delivery and not yet committed")

	// ErrClosed is the error of a call on a closed [Client].
	ErrClosed = rpcerror.ErrClosed

	// ErrDuplicate is the error of a request whose DeduplicationKey belongs to an earlier request.
	// Nothing was charged for it, so its work must not be done.
	ErrDuplicate = errors.New("ration: the request is a duplicate of one that is running or was charged")

	// ErrOverloaded says that the provider rejected a call because of overload. If the function
	// given to [Client.Do] wraps it in its error, the refund reduces adaptive limits.
	ErrOverloaded = errors.New("the provider is overloaded")
)

// queuedError matches ErrQueued and has the gRPC status of its cause.
type queuedError struct{ cause error }

func (e queuedError) Error() string              { return ErrQueued.Error() + ": " + e.cause.Error() }
func (e queuedError) Is(target error) bool       { return target == ErrQueued }
func (e queuedError) GRPCStatus() *status.Status { return status.Convert(e.cause) }

// shouldQueue reports whether a Settle, Refund or Record that failed with err must still be
// delivered. After Close, the queue reports it as lost.
func shouldQueue(err error) bool { return rpcerror.IsServiceFault(err) || errors.Is(err, ErrClosed) }

// enqueueCall queues a Settle, Refund or Record that failed with cause. It logs the call, so
// that an operator can replay it if the process ends first. The error matches ErrQueued
// unless the call is lost.
func (c *Client) enqueueCall(pending *retryqueue.PendingCall, cause error) error {
	path, body := encodeHTTPRequest(pending.Call)
	if err := c.retryQueue.Add(pending); err != nil {
		return err
	}
	slog.Warn("ration: a call is queued for delivery", "path", path, "body", body, "error", cause)
	return queuedError{cause}
}

// Lost is a Settle, Refund or Record that the client has stopped trying to deliver. Its ids
// make it safe to send again. A reservation that stays open expires.
type Lost struct {
	// ReservationID is empty for a Record, and for a Reserve that had no response.
	ReservationID string
	// RequestID and User are empty for a resumed reservation.
	RequestID string
	User      string
	// Labels, Metadata and OccurredAt are set for a Record.
	Labels     map[string]string
	Metadata   map[string]string
	OccurredAt time.Time
	// ParentID or ParentRequest is set for a Record that has a parent.
	ParentID      string
	ParentRequest *rationv1.ParentRequest
	// Usage is the usage to charge. It is nil for a Refund, and for a Settle of the estimate.
	Usage  *rationv1.Usage
	Refund bool
	// Path and Body are the call as a POST to the HTTP API. They are empty for the refund of
	// a Reserve whose caller received no response.
	Path string
	Body json.RawMessage
	// Err is the reason that the call was lost.
	Err error
}

func (cfg *config) reportLost(pending *retryqueue.PendingCall, err error) {
	call, record := pending.Call, pending.Call.GetRecord()
	lost := Lost{
		ReservationID: pending.ReservationID, RequestID: pending.RequestID, User: pending.User,
		Labels: record.GetLabels(), Metadata: record.GetMetadata(),
		ParentID: record.GetParentId(), ParentRequest: record.GetParentRequest(),
		Usage:  cmp.Or(record.GetUsage(), call.GetSettle().GetUsage()),
		Refund: call.GetRefund() != nil || call.GetReserve() != nil,
		Err:    err,
	}
	if record != nil {
		lost.OccurredAt = record.GetOccurredAt().AsTime()
	}
	lost.Path, lost.Body = encodeHTTPRequest(call)
	if call.GetAbandon() != nil {
		logLost(lost) // The WithOnLost function would read an Abandon as a Settle of the estimate.
	} else {
		cfg.onLost(lost)
	}
}

func logLost(l Lost) {
	slog.Error("ration: a call was not delivered", "reservation_id", l.ReservationID, "request_id", l.RequestID,
		"user", l.User, "labels", l.Labels, "occurred_at", l.OccurredAt, "usage", l.Usage,
		"refund", l.Refund, "path", l.Path, "body", l.Body, "error", l.Err)
}

// encodeHTTPRequest returns a queued call as a request to the HTTP API, or nothing for a Reserve.
func encodeHTTPRequest(call *rationv1.Call) (path string, body json.RawMessage) {
	var message proto.Message
	switch request := call.GetRequest().(type) {
	case *rationv1.Call_Settle:
		path, message = "/v1/settle", request.Settle
	case *rationv1.Call_Refund:
		path, message = "/v1/refund", request.Refund
	case *rationv1.Call_Record:
		path, message = "/v1/record", request.Record
	case *rationv1.Call_Abandon:
		path, message = "/v1/abandon", request.Abandon
	default:
		return "", nil
	}
	// Only invalid UTF-8 fails to encode, and such a call is rejected before it is queued.
	body, _ = protojson.MarshalOptions{UseProtoNames: true}.Marshal(message)
	return path, body
}
