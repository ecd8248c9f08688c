package clienttest

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/internal/rpcerror"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// service is a separate type so that Fake does not export gRPC's methods.
type service struct {
	rationv1.UnimplementedQuotaServiceServer
	fake *Fake
}

func (s service) Multiplex(stream rationv1.QuotaService_MultiplexServer) error {
	for {
		batch, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		response := &rationv1.MultiplexResponse{}
		for _, call := range batch.GetCalls() {
			result, err := s.fake.handleCall(call)
			if st := status.Convert(err); err != nil {
				failure := &rationv1.Error{Code: uint32(st.Code()), Reason: cmp.Or(rpcerror.GetReason(err), "FAKE"), Message: st.Message()}
				result = &rationv1.Result{Response: &rationv1.Result_Error{Error: failure}}
			}
			result.Id = call.GetId()
			response.Results = append(response.Results, result)
		}
		if err := stream.Send(response); err != nil {
			return err
		}
	}
}

// handleCall executes one call and appends it to f.calls.
func (f *Fake) handleCall(msg *rationv1.Call) (*rationv1.Result, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.isDown {
		return nil, status.Error(codes.Unavailable, "the fake is down")
	}
	var call Call
	result := &rationv1.Result{}
	switch req := msg.GetRequest().(type) {
	case *rationv1.Call_Reserve:
		var resp *rationv1.ReserveResponse
		call, resp = f.handleReserve(req.Reserve)
		result.Response = &rationv1.Result_Reserve{Reserve: resp}
	case *rationv1.Call_Extend:
		var resp *rationv1.ExtendResponse
		call, resp = f.handleExtend(req.Extend)
		result.Response = &rationv1.Result_Extend{Extend: resp}
	case *rationv1.Call_Settle:
		call = f.handleSettle(req.Settle)
		result.Response = &rationv1.Result_Settle{Settle: &rationv1.SettleResponse{Limits: f.limits}}
	case *rationv1.Call_Refund:
		call = f.handleRefund(req.Refund)
		result.Response = &rationv1.Result_Refund{Refund: &rationv1.RefundResponse{Limits: f.limits}}
	case *rationv1.Call_Abandon:
		var resp *rationv1.AbandonResponse
		call, resp = f.handleAbandon(req.Abandon)
		result.Response = &rationv1.Result_Abandon{Abandon: resp}
	case *rationv1.Call_Record:
		call = newUserCall(Record, req.Record)
		call.RequestID, call.Usage = req.Record.GetRequestId(), client.DecodeUsage(req.Record.GetUsage())
		call.ParentID, call.Metadata = req.Record.GetParentId(), req.Record.GetMetadata()
		f.storeRecord(req.Record)
		result.Response = &rationv1.Result_Record{Record: &rationv1.RecordResponse{Limits: f.limits}}
	case *rationv1.Call_GetStatus:
		call = newUserCall(Status, req.GetStatus)
		result.Response = &rationv1.Result_GetStatus{GetStatus: &rationv1.GetStatusResponse{Limits: f.limits}}
	case *rationv1.Call_GetReservation:
		resp := &rationv1.GetReservationResponse{}
		call, resp.Reservation = f.handleGetReservation(req.GetReservation)
		result.Response = &rationv1.Result_GetReservation{GetReservation: resp}
	}
	f.calls = append(f.calls, call)
	return result, call.Err
}

// userRequest is a request that has a user and labels.
type userRequest interface {
	GetUser() string
	GetLabels() map[string]string
}

func newUserCall(method Method, req userRequest) Call {
	call := Call{Method: method, User: req.GetUser(), Labels: req.GetLabels()}
	if call.User == "" {
		call.Err = status.Error(codes.InvalidArgument, "user is required")
	}
	return call
}

type requestKey struct{ user, id string }

// reservation has enough state to reject the calls that the real server would reject.
type reservation struct {
	id        string
	request   *rationv1.ReserveRequest
	estimate  *rationv1.Usage
	createdAt time.Time
	closedAt  time.Time
	expiresAt time.Time // zero for a record
	closedBy  Method
	usage     *rationv1.Usage // of the Settle that closed it
}

func (f *Fake) handleReserve(req *rationv1.ReserveRequest) (Call, *rationv1.ReserveResponse) {
	call := newUserCall(Reserve, req)
	call.RequestID, call.ParentID, call.Usage = req.GetRequestId(), req.GetParentId(), client.DecodeUsage(req.GetEstimate())
	call.TTL, call.Wait, call.Metadata = req.GetTtl().AsDuration(), req.GetWait().AsDuration(), req.GetMetadata()

	key := requestKey{call.User, call.RequestID}
	r := f.byRequest[key]
	switch {
	case call.Err != nil:
		return call, nil
	case r != nil && r.closedBy != "":
		call.Err = r.newClosedError()
		return call, nil
	case r == nil && len(f.denials) > 0:
		call.Denied = true
		denial, limits := f.takeDenial()
		return call, &rationv1.ReserveResponse{Denial: denial, Limits: limits}
	case r == nil:
		f.reserveCount++
		r = &reservation{
			id:        fmt.Sprint("reservation-", f.reserveCount),
			request:   req,
			estimate:  req.GetEstimate(),
			createdAt: time.Now(),
			expiresAt: time.Now().Add(getTTL(req)),
		}
		f.reservations[r.id], f.byRequest[key] = r, r
	}
	call.ReservationID = r.id
	return call, &rationv1.ReserveResponse{
		Granted: true, ReservationId: r.id, ExpiresAt: timestamppb.New(r.expiresAt), Limits: f.limits,
		Duplicate: req.GetAttemptId() != r.request.GetAttemptId(),
	}
}

func getTTL(req *rationv1.ReserveRequest) time.Duration {
	return cmp.Or(req.GetTtl().AsDuration(), 10*time.Minute)
}

func (f *Fake) handleAbandon(req *rationv1.AbandonRequest) (Call, *rationv1.AbandonResponse) {
	r := f.byRequest[requestKey{req.GetUser(), req.GetRequestId()}]
	if r == nil {
		err := status.Errorf(codes.NotFound, "no reservation has the request_id %q", req.GetRequestId())
		return Call{Method: Abandon, User: req.GetUser(), RequestID: req.GetRequestId(), Err: err}, nil
	}
	call, _ := f.newReservationCall(Abandon, r.id)
	return call, &rationv1.AbandonResponse{}
}

func (f *Fake) handleExtend(req *rationv1.ExtendRequest) (Call, *rationv1.ExtendResponse) {
	call, r := f.newReservationCall(Extend, req.GetReservationId())
	call.Usage, call.TTL = client.DecodeUsage(req.GetEstimate()), req.GetTtl().AsDuration()
	switch {
	case r == nil:
		return call, nil
	case r.closedBy != "":
		call.Err = r.newClosedError()
		return call, nil
	}
	ttl := durationpb.New(getTTL(r.request))
	if req.GetEstimate() != nil && len(f.denials) > 0 {
		call.Denied = true
		denial, limits := f.takeDenial()
		return call, &rationv1.ExtendResponse{Denial: denial, ExpiresAt: timestamppb.New(r.expiresAt), Limits: limits, Ttl: ttl}
	}
	r.estimate = cmp.Or(req.GetEstimate(), r.estimate)
	if until := time.Now().Add(call.TTL); until.After(r.expiresAt) {
		r.expiresAt = until
	}
	return call, &rationv1.ExtendResponse{Granted: true, ExpiresAt: timestamppb.New(r.expiresAt), Limits: f.limits, Ttl: ttl}
}

func (f *Fake) handleSettle(req *rationv1.SettleRequest) Call {
	call, r := f.newReservationCall(Settle, req.GetReservationId())
	call.Usage, call.Latency = client.DecodeUsage(req.GetUsage()), req.GetLatency().AsDuration()
	if r == nil {
		return call
	}
	if req.GetUsage() == nil {
		call.Usage = client.DecodeUsage(r.estimate)
		call.Usage.Estimated = true
	}
	call.Err = r.close(Settle, req.GetUsage())
	return call
}

func (f *Fake) handleRefund(req *rationv1.RefundRequest) Call {
	call, r := f.newReservationCall(Refund, req.GetReservationId())
	call.Overloaded = req.GetOverloaded()
	if r != nil {
		call.Err = r.close(Refund, nil)
	}
	return call
}

func (r *reservation) newClosedError() error {
	if r.closedBy == Refund {
		return rpcerror.New(codes.FailedPrecondition, "RESERVATION_REFUNDED", "the reservation is already refunded")
	}
	return rpcerror.New(codes.FailedPrecondition, "RESERVATION_SETTLED", "the reservation is already settled")
}

func (r *reservation) close(method Method, usage *rationv1.Usage) error {
	if r.closedBy != "" && (r.closedBy != method || !proto.Equal(r.usage, usage)) {
		return r.newClosedError()
	}
	if r.closedBy == "" {
		r.closedBy, r.usage, r.closedAt = method, usage, time.Now()
	}
	return nil
}

// newReservationCall returns a Call for the reservation with this id, and that reservation, or nil if there is none.
func (f *Fake) newReservationCall(method Method, id string) (Call, *reservation) {
	r := f.reservations[id]
	if r == nil {
		return Call{Method: method, ReservationID: id, Err: status.Errorf(codes.NotFound, "no reservation has the id %q", id)}, nil
	}
	call := newUserCall(method, r.request)
	call.ReservationID, call.RequestID, call.ParentID = id, r.request.GetRequestId(), r.request.GetParentId()
	call.Metadata = r.request.GetMetadata()
	return call, r
}

func (f *Fake) takeDenial() (*rationv1.Denial, []*client.Limit) {
	next := f.denials[0]
	f.denials = f.denials[1:]
	denial := &rationv1.Denial{
		Reason:              cmp.Or(next.Reason, rationv1.Reason_REASON_EXHAUSTED),
		Limit:               next.Limit,
		DisplayName:         next.DisplayName,
		Message:             cmp.Or(next.Message, "Limit reached."),
		OutputTokensThatFit: next.OutputTokensThatFit,
	}
	if next.RetryAfter > 0 {
		denial.RetryAfter = durationpb.New(next.RetryAfter)
	}
	if next.Limits == nil {
		return denial, f.limits
	}
	return denial, next.Limits
}
