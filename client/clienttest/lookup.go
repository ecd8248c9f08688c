package clienttest

import (
	"cmp"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// storeRecord settles the reservation that has the request id of req, or else adds a settled one.
func (f *Fake) storeRecord(req *rationv1.RecordRequest) {
	key := requestKey{req.GetUser(), req.GetRequestId()}
	r := f.byRequest[key]
	if r == nil {
		r = &reservation{
			id: fmt.Sprint("record-", len(f.calls)+1),
			request: &rationv1.ReserveRequest{
				User: key.user, RequestId: key.id, Labels: req.GetLabels(), Metadata: req.GetMetadata(), ParentId: req.GetParentId(),
			},
			createdAt: time.Now(),
		}
		if req.GetOccurredAt() != nil {
			r.createdAt = req.GetOccurredAt().AsTime()
		}
		f.reservations[r.id], f.byRequest[key] = r, r
	}
	_ = r.close(Settle, req.GetUsage()) // The fake accepts every Record.
}

func (f *Fake) handleGetReservation(req *rationv1.GetReservationRequest) (Call, *rationv1.LedgerRow) {
	id := req.GetReservationId()
	if id == "" {
		r := f.byRequest[requestKey{req.GetUser(), req.GetRequestId()}]
		if r == nil {
			err := status.Errorf(codes.NotFound, "no reservation has the request_id %q", req.GetRequestId())
			return Call{Method: GetReservation, User: req.GetUser(), RequestID: req.GetRequestId(), Err: err}, nil
		}
		id = r.id
	}
	call, r := f.newReservationCall(GetReservation, id)
	if r == nil {
		return call, nil
	}
	return call, r.newLedgerRow()
}

// newLedgerRow has a cost only if the caller gave one, because the fake has no prices.
func (r *reservation) newLedgerRow() *rationv1.LedgerRow {
	row := &rationv1.LedgerRow{
		ReservationId: r.id, RequestId: r.request.GetRequestId(), UserId: r.request.GetUser(), Labels: r.request.GetLabels(),
		Metadata: r.request.GetMetadata(), ParentId: r.request.GetParentId(), CreatedAt: timestamppb.New(r.createdAt),
	}
	if !r.expiresAt.IsZero() {
		row.EstimatedTokens = new(sumTokens(r.estimate))
	}
	switch r.closedBy {
	case Settle:
		row.State, row.Charge = "settled", proto.CloneOf(cmp.Or(r.usage, r.estimate, &rationv1.Usage{}))
		row.Charge.Tokens, row.Charge.Estimated = sumTokens(row.GetCharge()), r.usage == nil || r.usage.GetEstimated()
		if row.GetParentId() == "" {
			row.Requests = 1
		}
	case Refund:
		row.State, row.Charge = "refunded", &rationv1.Usage{}
	default:
		row.State, row.ExpiresAt = "open", timestamppb.New(r.expiresAt)
		return row
	}
	row.Charge.CostNanousd, row.ClosedAt = new(row.GetCharge().GetCostNanousd()), timestamppb.New(r.closedAt)
	return row
}

func sumTokens(u *rationv1.Usage) int64 {
	return u.GetTokens() + u.GetInputTokens() + u.GetOutputTokens() + u.GetCacheReadTokens() + u.GetCacheWriteTokens()
}
