package grpcapi

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/preflight"
	"github.com/ration/ration/internal/quota"
)

// This file has the RPCs that read and replace the policy and the time zone data.

func (a *Admin) ApplyPolicy(ctx context.Context, r *rationv1.ApplyPolicyRequest) (*rationv1.ApplyPolicyResponse, error) {
	var applied preflight.ApplyResult
	p, err := policy.Parse("", []byte(r.GetYaml()))
	if err == nil {
		applied, err = preflight.ApplyPolicy(ctx, a.store, p, preflight.ApplyOptions{
			Actor: getActor(ctx), Message: r.GetMessage(), IfVersion: r.IfVersion, DryRun: r.GetDryRun(), Force: r.GetForce(),
		})
	}
	if err != nil {
		return nil, toPolicyStatus(r.GetFilename(), err)
	}
	return &rationv1.ApplyPolicyResponse{
		Version: applied.Version, Changed: !applied.IsUnchanged, Changes: applied.Changes,
		Warnings: slices.Concat(applied.Hazards, applied.Warnings),
	}, nil
}

// toPolicyStatus is toStatus, except that a mistake in the policy is INVALID_POLICY and names filename.
func toPolicyStatus(filename string, err error) error {
	if policyErr, ok := errors.AsType[*policy.Error](err); ok {
		policyErr.File = cmp.Or(policyErr.File, filename, "yaml")
		err = &quota.Error{Code: quota.Invalid, Reason: "INVALID_POLICY", Message: policyErr.Error()}
	}
	return toStatus(err)
}

func (a *Admin) GetPolicy(ctx context.Context, r *rationv1.GetPolicyRequest) (*rationv1.GetPolicyResponse, error) {
	stored, err := a.store.GetPolicy(ctx, r.GetVersion())
	if err != nil {
		return nil, toStatus(err)
	}
	pauses, err := a.listPauses(ctx)
	if err != nil {
		return nil, err
	}
	units := make(map[string]string, len(stored.Policy.Limits))
	for _, l := range stored.Policy.Limits {
		units[l.Name] = l.Unit.String()
	}
	return &rationv1.GetPolicyResponse{
		Version: stored.Version, Yaml: string(stored.Policy.Source), Units: units, Pauses: pauses,
		AppliedAt: timestamppb.New(stored.AppliedAt), Actor: stored.Actor,
	}, nil
}

func (a *Admin) GetTimeZones(ctx context.Context, _ *rationv1.GetTimeZonesRequest) (*rationv1.GetTimeZonesResponse, error) {
	history, err := a.store.LoadZoneHistory(ctx, nil)
	if err != nil {
		return nil, toStatus(err)
	}
	latest := history.GetLatestUpdate()
	return &rationv1.GetTimeZonesResponse{Version: latest.Version, EffectiveAt: timestamppb.New(latest.EffectiveAt)}, nil
}

func (a *Admin) LoadTimeZones(ctx context.Context, r *rationv1.LoadTimeZonesRequest) (*rationv1.LoadTimeZonesResponse, error) {
	changed, err := a.store.UpdateTimeZones(ctx, r.GetVersion(), r.GetZones(), r.GetForce(), getActor(ctx))
	if err != nil {
		return nil, toStatus(err)
	}
	return &rationv1.LoadTimeZonesResponse{Changed: changed}, nil
}
