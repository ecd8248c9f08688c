package client

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/ration/ration/client/internal/rpcerror"
	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/sleep"
)

// A producer hands a reservation to a worker in another process as text. That is the ID, or for
// an Unchecked reservation uncheckedPrefix and an uncheckedText in base64. The worker
// finds the latter on the server, if it is there, by its user and request id.

const (
	uncheckedPrefix = "unchecked."

	// WaitForEnd doubles its interval between these bounds.
	minPollInterval = 50 * time.Millisecond
	maxPollInterval = time.Second
)

// uncheckedText is stored in users' queues, so its fields must stay readable.
type uncheckedText struct {
	RequestedAt time.Time       `json:"requested_at"`
	Reserve     json.RawMessage `json:"reserve"` // a ReserveRequest with the latest estimate
}

// EncodeText returns URL-safe text from which [Client.ResumeText] restores the reservation in
// another process. It is the ID, unless the reservation is Unchecked: then it contains the whole
// request. It is not signed, so it must not pass through an end user.
func (r *Reservation) EncodeText() (string, error) {
	if r.unchecked == nil {
		return r.ID, nil
	}
	r.mu.Lock()
	request := proto.CloneOf(r.unchecked.call.GetReserve())
	request.Estimate = r.unchecked.estimate
	r.mu.Unlock()
	reserve, err := protojson.Marshal(request)
	if err != nil {
		return "", fmt.Errorf("ration: encoding the reservation: %w", err)
	}
	encoded, err := json.Marshal(uncheckedText{r.requestedAt, reserve})
	return uncheckedPrefix + base64.RawURLEncoding.EncodeToString(encoded), err
}

// ResumeText is [Client.Resume] for the result of [Reservation.EncodeText]. Even if the
// reservation is Unchecked, its Settle and Refund return nil only once they are committed.
func (c *Client) ResumeText(text string) (*Reservation, error) {
	text = strings.TrimSpace(text)
	if text == "" {
		return nil, errors.New("ration: the reservation's text is empty: send the result of EncodeText, because an Unchecked reservation has no ID")
	}
	encoded, isUnchecked := strings.CutPrefix(text, uncheckedPrefix)
	if !isUnchecked {
		return c.Resume(text), nil
	}
	request, requestedAt, err := decodeUnchecked(encoded)
	if err != nil {
		return nil, fmt.Errorf("ration: the reservation's text is truncated or corrupt: %w", err)
	}
	call := &rationv1.Call{Request: &rationv1.Call_Reserve{Reserve: request}}
	return &Reservation{
		RequestID: request.GetRequestId(), Unchecked: true, client: c, requestedAt: requestedAt,
		unchecked: &uncheckedReserve{call: call, estimate: request.GetEstimate(), isResumed: true},
	}, nil
}

func decodeUnchecked(encoded string) (*rationv1.ReserveRequest, time.Time, error) {
	var text uncheckedText
	request := &rationv1.ReserveRequest{}
	decoded, err := base64.RawURLEncoding.DecodeString(encoded)
	if err == nil {
		err = json.Unmarshal(decoded, &text)
	}
	if err == nil {
		err = protojson.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(text.Reserve, request)
	}
	if err == nil && (request.GetUser() == "" || request.GetRequestId() == "" || text.RequestedAt.IsZero()) {
		err = errors.New("user, request_id or requested_at is missing")
	}
	return request, text.RequestedAt, err
}

// settleResumed sends the Record that settles a resumed Unchecked reservation. The caller holds r.mu.
func (r *Reservation) settleResumed(ctx context.Context, settle *rationv1.Call) error {
	record := r.unchecked.buildRecord(settle.GetSettle().GetUsage())
	record.OccurredAt = timestamppb.New(r.requestedAt)
	call := &rationv1.Call{Request: &rationv1.Call_Record{Record: record}}
	outcome := r.client.invokeWithoutCancel(ctx, call)
	if status.Code(outcome.Err) == codes.InvalidArgument { // The producer's clock may be ahead of the database's.
		record.OccurredAt = nil
		outcome = r.client.invokeWithoutCancel(ctx, call)
	}
	err := outcome.Err
	if err != nil && shouldQueue(err) {
		record.OccurredAt = nil
		err = r.client.enqueueRecord(record, call.GetTraceContext(), r.requestedAt, err)
	}
	if err == nil || errors.Is(err, ErrQueued) {
		r.Limits, r.queuedClose = outcome.Result.GetRecord().GetLimits(), settle
	}
	return err
}

// refundResumed refunds a resumed Unchecked reservation, if the server granted its Reserve
// after the producer had stopped waiting. The caller holds r.mu.
func (r *Reservation) refundResumed(ctx context.Context, refund *rationv1.Call) error {
	row, err := r.getLedgerRow(context.WithoutCancel(ctx))
	if err == nil {
		refund.GetRefund().ReservationId = row.GetReservationId()
		err = r.client.invokeWithoutCancel(ctx, refund).Err
	}
	if err != nil && status.Code(err) != codes.NotFound {
		return err
	}
	r.queuedClose = refund
	r.unchecked.isRefunded.Store(true)
	return nil
}

func (r *Reservation) getLedgerRow(ctx context.Context) (*LedgerRow, error) {
	if r.unchecked == nil {
		return r.client.GetReservation(ctx, r.ID)
	}
	return r.client.GetReservationByRequest(ctx, r.unchecked.call.GetReserve().GetUser(), r.RequestID)
}

// WaitForEnd waits until any process has settled or refunded the reservation, or it has expired,
// and returns its row, whose State says which. It polls at least once a second, and continues
// through an outage.
//
// An Unchecked reservation is usually unknown to the server until it is settled. It then never
// expires, and only a Refund of r itself is observed.
func (r *Reservation) WaitForEnd(ctx context.Context) (*LedgerRow, error) {
	for interval := minPollInterval; ctx.Err() == nil; interval = min(2*interval, maxPollInterval) {
		switch row, err := r.getLedgerRow(ctx); {
		case err == nil && row.GetState() != "open":
			return row, nil
		case r.unchecked != nil && status.Code(err) == codes.NotFound:
			if r.unchecked.isRefunded.Load() {
				return &LedgerRow{UserId: r.unchecked.call.GetReserve().GetUser(), RequestId: r.RequestID, State: "refunded"}, nil
			}
		case err != nil && (!rpcerror.IsServiceFault(err) || rpcerror.IsKeyRejected(err)):
			return nil, err
		}
		sleep.For(ctx, interval)
	}
	return nil, ctx.Err()
}
