package grpcapi

import (
	"cmp"
	"context"
	"fmt"

	"github.com/aymanbagabas/go-udiff"
	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/report"
	"github.com/ration/ration/internal/store"
)

// This file has the RPCs that say who changed what.

func (a *Admin) ListChanges(ctx context.Context, r *rationv1.ListChangesRequest) (*rationv1.ListChangesResponse, error) {
	count, sizeErr := parsePageSize(r.GetPageSize())
	before, tokenErr := decodePageToken(r.GetPageToken(), func(key *store.ChangeKey) dbtime.Time { return key.At })
	if err := cmp.Or(sizeErr, tokenErr); err != nil {
		return nil, toStatus(err)
	}
	changes, next, err := a.reporter.ListChanges(ctx, report.ChangeQuery{User: r.GetUser(), Account: r.GetAccount(), Before: before, Count: count})
	if err != nil {
		return nil, toStatus(err)
	}
	return &rationv1.ListChangesResponse{Changes: convertEach(changes, newChange), NextPageToken: encodePageToken(next)}, nil
}

func newChange(c report.Change) *rationv1.Change {
	change := &rationv1.Change{
		At: newTimestamp(c.At), Actor: c.Actor, Kind: c.Kind, Reason: c.Reason, Counter: newCounter(c.Counter), Unit: c.Unit,
		User: c.User, Account: c.Account, Details: c.Details,
	}
	if c.Pause != nil {
		change.Selector = newSelector(*c.Pause)
	}
	if c.IsToCall {
		change.ReservationId = c.ID.String()
	}
	return change
}

func (a *Admin) ListPolicyVersions(ctx context.Context, r *rationv1.ListPolicyVersionsRequest) (*rationv1.ListPolicyVersionsResponse, error) {
	if r.GetBeforeVersion() < 0 {
		return nil, toStatus(quota.NewInvalidFieldError("before_version", "is negative: give a version, or omit it"))
	}
	versions, err := a.reporter.ListPolicyVersions(ctx, r.GetBeforeVersion())
	if err != nil {
		return nil, toStatus(err)
	}
	return &rationv1.ListPolicyVersionsResponse{Versions: convertEach(versions, func(v store.PolicyVersionRow) *rationv1.PolicyVersion {
		return &rationv1.PolicyVersion{Version: v.Version, AppliedAt: timestamppb.New(v.AppliedAt), Actor: v.Actor, Message: v.Message}
	})}, nil
}

func (a *Admin) DiffPolicies(ctx context.Context, r *rationv1.DiffPoliciesRequest) (*rationv1.DiffPoliciesResponse, error) {
	to, err := a.store.GetPolicy(ctx, r.GetToVersion())
	if err != nil {
		return nil, toStatus(err)
	}
	var (
		from       store.StoredPolicy
		fromSource []byte
	)
	if version := cmp.Or(r.GetFromVersion(), to.Version-1); version != 0 {
		if from, err = a.store.GetPolicy(ctx, version); err != nil {
			return nil, toStatus(err)
		}
		fromSource = from.Policy.Source
	}
	return &rationv1.DiffPoliciesResponse{
		FromVersion: from.Version, ToVersion: to.Version, Changes: policy.DescribeChanges(from.Policy, to.Policy),
		UnifiedDiff: udiff.Unified(fmt.Sprint("version ", from.Version), fmt.Sprint("version ", to.Version), string(fromSource), string(to.Policy.Source)),
	}, nil
}
