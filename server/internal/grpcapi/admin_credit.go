package grpcapi

import (
	"context"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/export"
	"github.com/ration/ration/internal/quota"
)

// This file has the operators' RPCs that run on the engine: they change a counter's amounts or a charge.

func (a *Admin) Grant(ctx context.Context, r *rationv1.GrantRequest) (*rationv1.GrantResponse, error) {
	until, err := parseTime("until", r.GetUntil())
	if err != nil {
		return nil, toStatus(err)
	}
	result, err := a.changeCounter(ctx, r, &quota.Call{
		Op: quota.Grant, Amount: r.GetAmount(), RequestID: r.GetRequestId(), IsCredit: until != 0 || r.GetNeverExpires(), Until: until,
	})
	if err != nil {
		return nil, err
	}
	return &rationv1.GrantResponse{Limit: newLimitStatuses(result.At, result.Limits...)[0]}, nil
}

func (a *Admin) Revoke(ctx context.Context, r *rationv1.RevokeRequest) (*rationv1.RevokeResponse, error) {
	result, err := a.changeCounter(ctx, r, &quota.Call{Op: quota.Revoke, RequestID: r.GetId()})
	if err != nil {
		return nil, err
	}
	return &rationv1.RevokeResponse{Limit: newLimitStatuses(result.At, result.Limits...)[0], Revoked: result.Amount}, nil
}

func (a *Admin) Adjust(ctx context.Context, r *rationv1.AdjustRequest) (*rationv1.AdjustResponse, error) {
	if r.Used == nil {
		return nil, toStatus(quota.NewInvalidFieldError("used", "is required: send 0 to reset the counter"))
	}
	result, err := a.changeCounter(ctx, r, &quota.Call{Op: quota.Adjust, Amount: r.GetUsed(), RequestID: r.GetRequestId()})
	if err != nil {
		return nil, err
	}
	return &rationv1.AdjustResponse{Limit: newLimitStatuses(result.At, result.Limits...)[0]}, nil
}

func (a *Admin) Correct(ctx context.Context, r *rationv1.CorrectRequest) (*rationv1.CorrectResponse, error) {
	call := &quota.Call{Op: quota.Correct, RequestID: r.GetRequestId(), HasUsage: r.GetUsage() != nil}
	var err error
	switch call.ID, err = quota.ParseID("reservation_id", r.GetReservationId()); {
	case err != nil:
	case call.HasUsage:
		call.Usage, err = parseUsage("usage", r.GetUsage())
	case !r.GetVoid():
		err = quota.NewInvalidFieldError("change", "is missing: give usage or void")
	}
	if err != nil {
		return nil, toStatus(err)
	}
	result, err := a.runOperatorCall(ctx, r, call)
	if err != nil {
		return nil, err
	}
	return &rationv1.CorrectResponse{Reservation: export.NewLedgerRow(result.Reservation), Limits: newLimitStatuses(result.At, result.Limits...)}, nil
}

// operatorRequest is a request for a change that takes a reason, and can be previewed.
type operatorRequest interface {
	GetReason() string
	GetDryRun() bool
}

// counterRequest is an operatorRequest that names a counter.
type counterRequest interface {
	operatorRequest
	GetCounter() *rationv1.Counter
}

// changeCounter runs call on the counter of r. The result has the status of that counter afterwards.
func (a *Admin) changeCounter(ctx context.Context, r counterRequest, call *quota.Call) (*quota.Result, error) {
	target := r.GetCounter()
	if err := a.checkSelection(ctx, target, target.GetLiteral() || call.Op == quota.Revoke); err != nil {
		return nil, err
	}
	call.Limit, call.User, call.Labels = target.GetLimit(), target.GetUser(), target.GetLabels()
	return a.runOperatorCall(ctx, r, call)
}

func (a *Admin) runOperatorCall(ctx context.Context, r operatorRequest, call *quota.Call) (*quota.Result, error) {
	call.Actor, call.Reason = getActor(ctx), r.GetReason()
	run := a.engine.Do
	if r.GetDryRun() {
		run = a.engine.PreviewCall
	}
	result, err := run(ctx, call)
	if err != nil {
		return nil, toStatus(err)
	}
	return result, nil
}
