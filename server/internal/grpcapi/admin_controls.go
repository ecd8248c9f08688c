package grpcapi

import (
	"cmp"
	"context"
	"slices"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/preflight"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

// This file has the RPCs with which an operator controls one counter, or pauses calls.

// actionRequest is a request to change an override or a pause.
type actionRequest interface {
	GetReason() string
	GetRequestId() string
	GetDryRun() bool
}

func parseAction(ctx context.Context, r actionRequest) (store.Action, error) {
	err := cmp.Or(quota.CheckReason(r.GetReason()), quota.CheckText("request_id", r.GetRequestId(), false))
	if err != nil {
		return store.Action{}, toStatus(err)
	}
	return store.Action{Actor: getActor(ctx), Reason: r.GetReason(), RequestID: r.GetRequestId(), DryRun: r.GetDryRun()}, nil
}

func (a *Admin) Override(ctx context.Context, r *rationv1.OverrideRequest) (*rationv1.OverrideResponse, error) {
	target := r.GetCounter()
	action, err := parseAction(ctx, r)
	if err = cmp.Or(err, a.checkSelection(ctx, target, target.GetLiteral() || r.GetClear())); err != nil {
		return nil, err
	}
	response, err := a.setOverride(ctx, r, quota.CounterName{Limit: target.GetLimit(), User: target.GetUser(), Labels: target.GetLabels()}, action)
	if err != nil {
		return nil, toStatus(err)
	}
	return response, nil
}

func (a *Admin) setOverride(
	ctx context.Context, r *rationv1.OverrideRequest, name quota.CounterName, action store.Action,
) (*rationv1.OverrideResponse, error) {
	// The engine's rules may lack a change that was just made through another replica.
	rules, now, err := a.store.LoadRules(ctx)
	if err != nil {
		return nil, err
	}
	before, err := a.reporter.ReadCounter(ctx, rules, name, now)
	if err != nil {
		return nil, err
	}
	override, err := parseOverride(r, before.Spec.Unit, now)
	if err != nil {
		return nil, err
	}
	result, err := a.store.SetOverride(ctx, before.Spec, before.Subject, override, action)
	if err != nil {
		return nil, err
	}
	after, err := a.reporter.ReadCounter(ctx, rules, name, now)
	if err != nil {
		return nil, err
	}
	if action.DryRun && !result.IsDuplicate {
		after.Override = override
	}
	getStatus := func(c *counter.Counter) *rationv1.LimitStatus {
		if plan, hasPlan := name.Labels[quota.LabelPlan]; hasPlan {
			return newLimitStatuses(now, quota.GetPlanStatus(c, plan, now))[0]
		}
		return newLimitStatuses(now, quota.GetCounterStatus(c, now))[0]
	}
	response := &rationv1.OverrideResponse{Changed: result.IsChanged, PreviousLimit: getStatus(before), Limit: getStatus(after)}
	response.Granted = after.GetGranted() // getStatus has reset it if the window has ended.
	// The row's maximum is that of the last call, which may have met the override.
	if _, hasPlan := name.Labels[quota.LabelPlan]; override == nil && !hasPlan && after.Account.GetPlan() == "" && after.Spec.Limit.HasPlans() {
		response.Limit = nil
	}
	return response, nil
}

// parseOverride returns nil if r clears the override.
func parseOverride(r *rationv1.OverrideRequest, unit policy.Unit, now dbtime.Time) (*counter.Override, error) {
	until, err := parseTime("until", r.GetUntil())
	_, hasMax := r.GetChange().(*rationv1.OverrideRequest_Max)
	switch {
	case err != nil:
		return nil, err
	case r.GetClear() && until != 0:
		return nil, quota.NewInvalidFieldError("until", "conflicts with clear: omit it")
	case r.GetClear():
		return nil, nil
	case until != 0 && until <= now:
		return nil, quota.NewInvalidFieldError("until", "has passed: give a time in the future")
	case r.GetUnlimited():
		return &counter.Override{Max: policy.Unlimited, Until: until}, nil
	case !hasMax:
		return nil, quota.NewInvalidFieldError("change", "is missing: give max, unlimited or clear")
	}
	// An override has the same bounds as the max of a policy.
	if _, err := unit.ParseAmount(unit.FormatAmount(r.GetMax())); err != nil || r.GetMax() < 0 {
		return nil, quota.NewInvalidFieldError("max", "is negative, or more than a policy may allow: for no limit, give unlimited")
	}
	return &counter.Override{Max: r.GetMax(), Until: until}, nil
}

func (a *Admin) Pause(ctx context.Context, r *rationv1.PauseRequest) (*rationv1.PauseResponse, error) {
	action, err := parseAction(ctx, r)
	if err = cmp.Or(err, a.checkSelection(ctx, r.GetSelector(), r.GetLiteral())); err != nil {
		return nil, err
	}
	var result store.ActionResult
	pause, err := parsePause(r.GetSelector()).Normalize()
	if err == nil {
		result, err = a.store.AddPause(ctx, pause, action)
	}
	if err != nil {
		return nil, toStatus(err)
	}
	pauses, err := a.listPauses(ctx)
	if err != nil {
		return nil, err
	}
	if action.DryRun && result.IsChanged && !result.IsDuplicate {
		pauses = append(pauses, newSelector(pause))
	}
	return &rationv1.PauseResponse{Changed: result.IsChanged, Pauses: pauses, Warnings: preflight.CheckPause(ctx, a.store, pause)}, nil
}

func (a *Admin) Resume(ctx context.Context, r *rationv1.ResumeRequest) (*rationv1.ResumeResponse, error) {
	action, err := parseAction(ctx, r)
	if err = cmp.Or(err, a.checkSelection(ctx, r.GetSelector(), true)); err != nil {
		return nil, err
	}
	pause, _ := parsePause(r.GetSelector()).Normalize() // Stored format 1 has pauses that it rejects.
	result, err := a.store.RemovePause(ctx, pause, action)
	if err != nil {
		return nil, toStatus(err)
	}
	pauses, err := a.listPauses(ctx)
	if err != nil {
		return nil, err
	}
	if action.DryRun && !result.IsDuplicate {
		pauses = slices.DeleteFunc(pauses, func(s *rationv1.Selector) bool { return pause.Equal(parsePause(s)) })
	}
	return &rationv1.ResumeResponse{Lifted: result.IsChanged, Pauses: pauses}, nil
}

func (a *Admin) listPauses(ctx context.Context) ([]*rationv1.Selector, error) {
	pauses, err := a.store.ListPauses(ctx)
	if err != nil {
		return nil, toStatus(err)
	}
	return convertEach(pauses, newSelector), nil
}

func parsePause(s *rationv1.Selector) quota.Pause {
	return quota.Pause{User: s.GetUser(), Labels: s.GetLabels()}
}

func newSelector(p quota.Pause) *rationv1.Selector {
	return &rationv1.Selector{User: p.User, Labels: p.Labels}
}
