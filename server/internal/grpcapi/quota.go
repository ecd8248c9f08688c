package grpcapi

import (
	"context"
	"sync"
	"time"

	"go.opentelemetry.io/otel/trace"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/engine"
	"github.com/ration/ration/internal/export"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
)

// Quota implements QuotaService. A unary method wraps its request as the stream does, so
// [parseCall] converts every request, and [newResult] every response.
type Quota struct {
	rationv1.UnimplementedQuotaServiceServer
	engine    *engine.Engine
	tracer    trace.Tracer // nil if tracing is off
	draining  chan struct{}
	drainOnce sync.Once
}

// NewQuota returns a service that runs its calls on e.
func NewQuota(e *engine.Engine) *Quota { return &Quota{engine: e, draining: make(chan struct{})} }

// Drain asks the client of every current and future stream to reconnect, and fails the
// calls that are waiting for capacity, so that their clients retry on another replica.
func (q *Quota) Drain() {
	q.drainOnce.Do(func() { close(q.draining) })
	q.engine.StopWaiting()
}

func (q *Quota) Reserve(ctx context.Context, r *rationv1.ReserveRequest) (*rationv1.ReserveResponse, error) {
	result, err := q.runCall(ctx, &rationv1.Call{Request: &rationv1.Call_Reserve{Reserve: r}})
	return result.GetReserve(), err
}

func (q *Quota) Settle(ctx context.Context, r *rationv1.SettleRequest) (*rationv1.SettleResponse, error) {
	result, err := q.runCall(ctx, &rationv1.Call{Request: &rationv1.Call_Settle{Settle: r}})
	return result.GetSettle(), err
}

func (q *Quota) Refund(ctx context.Context, r *rationv1.RefundRequest) (*rationv1.RefundResponse, error) {
	result, err := q.runCall(ctx, &rationv1.Call{Request: &rationv1.Call_Refund{Refund: r}})
	return result.GetRefund(), err
}

func (q *Quota) Extend(ctx context.Context, r *rationv1.ExtendRequest) (*rationv1.ExtendResponse, error) {
	result, err := q.runCall(ctx, &rationv1.Call{Request: &rationv1.Call_Extend{Extend: r}})
	return result.GetExtend(), err
}

func (q *Quota) Abandon(ctx context.Context, r *rationv1.AbandonRequest) (*rationv1.AbandonResponse, error) {
	result, err := q.runCall(ctx, &rationv1.Call{Request: &rationv1.Call_Abandon{Abandon: r}})
	return result.GetAbandon(), err
}

func (q *Quota) Record(ctx context.Context, r *rationv1.RecordRequest) (*rationv1.RecordResponse, error) {
	result, err := q.runCall(ctx, &rationv1.Call{Request: &rationv1.Call_Record{Record: r}})
	return result.GetRecord(), err
}

func (q *Quota) GetStatus(ctx context.Context, r *rationv1.GetStatusRequest) (*rationv1.GetStatusResponse, error) {
	result, err := q.runCall(ctx, &rationv1.Call{Request: &rationv1.Call_GetStatus{GetStatus: r}})
	return result.GetGetStatus(), err
}

func (q *Quota) GetReservation(ctx context.Context, r *rationv1.GetReservationRequest) (*rationv1.GetReservationResponse, error) {
	result, err := q.runCall(ctx, &rationv1.Call{Request: &rationv1.Call_GetReservation{GetReservation: r}})
	return result.GetGetReservation(), err
}

func (q *Quota) runCall(ctx context.Context, request *rationv1.Call) (*rationv1.Result, error) {
	call, span := &quota.Call{Actor: getActor(ctx)}, startUnarySpan(ctx, q.tracer, request)
	if err := parseCall(request, call); err != nil {
		return nil, span.endWithError(err)
	}
	result, err := q.engine.DoTimed(ctx, call, span.getTiming())
	if err != nil {
		return nil, span.endWithError(err)
	}
	response := newResult(0, call, result)
	span.endWithResult(response)
	return response, nil
}

// parseCall copies request into c. [quota.Call.Prepare] checks the bounds afterwards.
func parseCall(request *rationv1.Call, c *quota.Call) (err error) {
	var usage *rationv1.Usage
	switch request.GetRequest().(type) {
	case *rationv1.Call_Reserve:
		r := request.GetReserve()
		c.Op, c.User, c.Labels, c.RequestID = quota.Reserve, r.GetUser(), r.GetLabels(), r.GetRequestId()
		usage, c.Metadata = r.GetEstimate(), r.GetMetadata()
		c.TTL, c.Wait, c.AttemptID = parseTTL(r.GetTtl()), r.GetWait().AsDuration(), r.GetAttemptId()
		err = parseParent(r.GetParentId(), r.GetParentRequest(), c)
	case *rationv1.Call_Settle:
		r := request.GetSettle()
		c.Op, c.Latency = quota.Settle, r.GetLatency().AsDuration()
		usage = r.GetUsage()
		c.ID, err = quota.ParseID("reservation_id", r.GetReservationId())
	case *rationv1.Call_Refund:
		r := request.GetRefund()
		c.Op, c.Overloaded = quota.Refund, r.GetOverloaded()
		c.ID, err = quota.ParseID("reservation_id", r.GetReservationId())
	case *rationv1.Call_Extend:
		r := request.GetExtend()
		c.Op, c.TTL = quota.Extend, parseTTL(r.GetTtl())
		usage = r.GetEstimate()
		c.ID, err = quota.ParseID("reservation_id", r.GetReservationId())
	case *rationv1.Call_Abandon:
		r := request.GetAbandon()
		c.Op, c.User, c.RequestID, c.AttemptID = quota.Abandon, r.GetUser(), r.GetRequestId(), r.GetAttemptId()
	case *rationv1.Call_Record:
		r := request.GetRecord()
		c.Op, c.User, c.Labels, c.RequestID = quota.Record, r.GetUser(), r.GetLabels(), r.GetRequestId()
		usage, c.Metadata = r.GetUsage(), r.GetMetadata()
		c.FallbackCost, c.IsContinuation = r.FallbackCostNanousd, r.GetContinuation()
		if c.OccurredAt, err = parseTime("occurred_at", r.GetOccurredAt()); err == nil {
			err = parseParent(r.GetParentId(), r.GetParentRequest(), c)
		}
	case *rationv1.Call_GetStatus:
		r := request.GetGetStatus()
		c.Op, c.User, c.Labels = quota.GetStatus, r.GetUser(), r.GetLabels()
	case *rationv1.Call_GetReservation:
		r := request.GetGetReservation()
		c.Op, c.User, c.RequestID = quota.GetReservation, r.GetUser(), r.GetRequestId()
		if r.GetReservationId() != "" {
			c.ID, err = quota.ParseID("reservation_id", r.GetReservationId())
		}
	default:
		err = quota.NewInvalidFieldError("request", "is missing, or has a type that this server does not support")
	}
	if c.HasUsage = usage != nil; c.HasUsage && err == nil {
		c.Usage, err = parseUsage(c.GetUsageField(), usage)
	}
	return err
}

// parseTTL returns zero only if ttl is absent. An explicit zero becomes 1 ns, which
// validation rejects as too short.
func parseTTL(ttl *durationpb.Duration) time.Duration {
	if ttl == nil {
		return 0
	}
	return max(ttl.AsDuration(), time.Nanosecond)
}

func parseParent(id string, request *rationv1.ParentRequest, c *quota.Call) (err error) {
	switch {
	case id != "" && request != nil:
		return quota.NewInvalidFieldError("parent_request", "conflicts with parent_id: set only one of them")
	case id != "":
		c.Parent, err = quota.ParseID("parent_id", id)
	case request != nil:
		c.ParentRequest = &quota.ParentRequest{RequestID: request.GetRequestId(), Labels: request.GetLabels()}
	}
	return err
}

// parseTime returns zero if t is absent. An error names field.
func parseTime(field string, t *timestamppb.Timestamp) (dbtime.Time, error) {
	if t == nil {
		return 0, nil
	}
	if !t.IsValid() || t.GetSeconds() <= 0 {
		return 0, quota.NewInvalidFieldError(field, "must be a time from 1970 to 9999: correct it or omit it")
	}
	return dbtime.FromStd(t.AsTime()), nil
}

// newResult converts r, the result of c, for the call with that id on a stream.
func newResult(id uint64, c *quota.Call, r *quota.Result) *rationv1.Result {
	if r.Err != nil {
		return &rationv1.Result{Id: id, Response: &rationv1.Result_Error{Error: classifyError(r.Err)}}
	}
	result, limits := &rationv1.Result{Id: id}, newLimitStatuses(r.At, r.Limits...)
	switch c.Op {
	case quota.Reserve:
		response := &rationv1.ReserveResponse{Granted: r.Denial == nil, Limits: limits, Denial: newDenial(r), Duplicate: r.IsDuplicate}
		if r.Denial == nil {
			response.ReservationId, response.ExpiresAt = c.ID.String(), newTimestamp(r.ExpiresAt)
		}
		result.Response = &rationv1.Result_Reserve{Reserve: response}
	case quota.Settle:
		result.Response = &rationv1.Result_Settle{Settle: &rationv1.SettleResponse{Limits: limits}}
	case quota.Refund:
		result.Response = &rationv1.Result_Refund{Refund: &rationv1.RefundResponse{Limits: limits}}
	case quota.Extend:
		result.Response = &rationv1.Result_Extend{Extend: &rationv1.ExtendResponse{
			Granted: r.Denial == nil, ExpiresAt: newTimestamp(r.ExpiresAt), Limits: limits, Denial: newDenial(r), Ttl: durationpb.New(r.TTL),
		}}
	case quota.Abandon:
		result.Response = &rationv1.Result_Abandon{Abandon: &rationv1.AbandonResponse{}}
	case quota.Record:
		result.Response = &rationv1.Result_Record{Record: &rationv1.RecordResponse{Limits: limits}}
	case quota.GetStatus:
		result.Response = &rationv1.Result_GetStatus{GetStatus: &rationv1.GetStatusResponse{Limits: limits, Paused: r.IsPaused}}
	case quota.GetReservation:
		result.Response = &rationv1.Result_GetReservation{GetReservation: &rationv1.GetReservationResponse{Reservation: export.NewLedgerRow(r.Reservation)}}
	default: // parseCall sets no other Op.
	}
	return result
}

// newLimitStatuses converts statuses, with resets_in counted from now.
func newLimitStatuses(now dbtime.Time, statuses ...quota.Status) []*rationv1.LimitStatus {
	// This is one allocation, instead of three for each limit.
	storage := make([]struct {
		status   rationv1.LimitStatus
		resetsAt timestamppb.Timestamp
		resetsIn durationpb.Duration
	}, len(statuses))
	messages := make([]*rationv1.LimitStatus, len(statuses))
	for i := range statuses {
		s, m := &statuses[i], &storage[i].status
		m.Name, m.Per, m.Unit, m.Window = s.Limit.Name, s.Limit.Per, s.Limit.Unit.String(), s.Window
		m.Shadow, m.Visible, m.DisplayName = s.Limit.Shadow, s.Limit.Visible, s.Limit.DisplayName
		m.Used, m.Reserved = s.Used, s.Reserved
		for _, c := range s.Credits {
			m.Credits = append(m.Credits, &rationv1.Credit{Id: c.ID, Remaining: c.Balance, Until: newTimestamp(c.Until)})
		}
		if s.ResetsAt != 0 {
			m.ResetsAt, m.ResetsIn = &storage[i].resetsAt, &storage[i].resetsIn
			m.ResetsAt.Seconds, m.ResetsAt.Nanos = splitMicroseconds(s.ResetsAt)
			m.ResetsIn.Seconds, m.ResetsIn.Nanos = splitMicroseconds(s.ResetsAt - now)
		}
		m.Unlimited, m.MaxUnknown = s.Max == policy.Unlimited && !s.MaxUnknown, s.MaxUnknown
		if s.Max != policy.Unlimited {
			m.Max, m.Remaining = s.Max, s.GetRemaining()
		}
		switch {
		case s.GetRemaining() == 0:
			m.State = rationv1.State_STATE_EXHAUSTED
		case s.Max != policy.Unlimited && s.IsNearMax():
			m.State = rationv1.State_STATE_NEAR
		default:
			m.State = rationv1.State_STATE_OK
		}
		messages[i] = m
	}
	return messages
}

func splitMicroseconds(t dbtime.Time) (seconds int64, nanos int32) {
	return int64(t / 1e6), int32(t % 1e6 * 1e3)
}

func newDenial(r *quota.Result) *rationv1.Denial {
	d := r.Denial
	if d == nil {
		return nil
	}
	denial := &rationv1.Denial{Reason: rationv1.Reason(d.Reason), Message: d.Message, OutputTokensThatFit: d.OutputTokensThatFit}
	if d.RetryAt != 0 {
		denial.RetryAfter = durationpb.New(d.RetryAt.Sub(r.At))
	}
	if d.Limit != nil {
		denial.Limit, denial.DisplayName = d.Limit.Name, d.Limit.DisplayName
	}
	return denial
}

// newTimestamp returns nil if t is zero.
func newTimestamp(t dbtime.Time) *timestamppb.Timestamp {
	if t == 0 {
		return nil
	}
	return timestamppb.New(t.ToStd())
}
