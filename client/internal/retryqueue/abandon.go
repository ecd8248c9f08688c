package retryqueue

import (
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/ration/ration/client/internal/rpcerror"
	"github.com/ration/ration/client/internal/stream"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// An Abandon can arrive before its Reserve, which may still be queued on another replica.
// So it is retried for longer than the server retries a Reserve behind a locked row.
const (
	abandonInterval = time.Second
	maxAbandonCount = 15
)

// AbandonReserve releases whatever a Reserve that ended with outcome may have left held.
// The caller must not modify call afterwards. An error is that of [Queue.Add].
func (q *Queue) AbandonReserve(call *rationv1.Call, outcome stream.Outcome) error {
	if outcome.IsInFlight() {
		q.Conn.BeginWork()
		go func() {
			defer q.Conn.EndWork()
			_ = q.AbandonReserve(call, q.Conn.WaitForOutcome(call, outcome)) // Add reports a loss to OnLost.
		}()
		return nil
	}
	request, response := call.GetReserve(), outcome.Result.GetReserve()
	if !response.GetGranted() && (outcome.Err == nil || !outcome.IsInDoubt || rpcerror.IsNothingHeld(outcome.Err)) {
		return nil
	}
	p := &PendingCall{RequestID: request.GetRequestId(), User: request.GetUser()}
	if request.GetAttemptId() == 0 {
		p.Call, p.ReservationID = call, response.GetReservationId()
	} else { // The caller chose the request id, so another process may hold the reservation.
		abandon := &rationv1.AbandonRequest{User: p.User, RequestId: p.RequestID, AttemptId: request.GetAttemptId()}
		p.Call = &rationv1.Call{Request: &rationv1.Call_Abandon{Abandon: abandon}, TraceContext: call.GetTraceContext()}
	}
	return q.Add(p)
}

// refundReserve refunds the reservation of p.Call. If its id is unknown, a duplicate of the
// Reserve returns it.
func (q *Queue) refundReserve(p *PendingCall) error {
	if p.ReservationID == "" {
		outcome := q.invoke(p.Call)
		if rpcerror.IsNothingHeld(outcome.Err) {
			return nil
		}
		if !outcome.Result.GetReserve().GetGranted() {
			return outcome.Err
		}
		p.ReservationID = outcome.Result.GetReserve().GetReservationId()
	}
	refund := &rationv1.RefundRequest{ReservationId: p.ReservationID}
	return q.invoke(&rationv1.Call{Request: &rationv1.Call_Refund{Refund: refund}, TraceContext: p.Call.GetTraceContext()}).Err
}

// sendAbandon sends p.Call. If the server has not run the Reserve yet, it queues the Abandon
// again after abandonInterval, up to maxAbandonCount times in total or until Close.
func (q *Queue) sendAbandon(p *PendingCall) error {
	if err := q.invoke(p.Call).Err; status.Code(err) != codes.NotFound {
		return err
	}
	if count := p.notFoundCount + 1; count < maxAbandonCount {
		time.AfterFunc(abandonInterval, func() {
			if !q.Conn.IsClosing() {
				_ = q.Add(&PendingCall{Call: p.Call, RequestID: p.RequestID, User: p.User, notFoundCount: count}) // Add reports a loss to OnLost.
			}
		})
	}
	return nil
}
