package grpcapi

import (
	"context"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/engine"
	"github.com/ration/ration/internal/preflight"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/report"
	"github.com/ration/ration/internal/scan"
	"github.com/ration/ration/internal/store"
)

// Admin implements AdminService. Grant and Adjust change counters, so they run on the engine
// like quota calls. The other methods use the store directly.
type Admin struct {
	rationv1.UnimplementedAdminServiceServer
	store    *store.Store
	engine   *engine.Engine
	reporter *report.Reporter
	jobs     *scan.Runner
	endpoint Endpoint
}

// Endpoint describes how commands reach a replica.
type Endpoint struct {
	GetGRPCAddr func() string // The address is known only once it is bound.
	HasTLS      bool
	IsKeyless   bool
}

// NewAdmin returns the service for one replica.
func NewAdmin(s *store.Store, e *engine.Engine, r *report.Reporter, jobs *scan.Runner, endpoint Endpoint) *Admin {
	return &Admin{store: s, engine: e, reporter: r, jobs: jobs, endpoint: endpoint}
}

func (a *Admin) GetSession(ctx context.Context, _ *rationv1.GetSessionRequest) (*rationv1.GetSessionResponse, error) {
	rules, now, err := a.store.LoadRules(ctx)
	if err != nil {
		return nil, toStatus(err)
	}
	key := getPrincipal(ctx)
	session := &rationv1.GetSessionResponse{
		KeyName: key.Name, Role: key.Role.String(), Keyless: a.endpoint.IsKeyless, Methods: listAllowedMethods(key.Role),
		GrpcAddr: a.endpoint.GetGRPCAddr(), Tls: a.endpoint.HasTLS, Now: newTimestamp(now),
	}
	if p := rules.Policy; p != nil {
		session.AccountLabel, session.RequiredLabels, session.AccountLimitUnits = p.Account, p.RequireLabels, map[string]string{}
		for _, limit := range p.Limits {
			if limit.IsPerAccount {
				session.AccountLimitUnits[limit.Name] = limit.Unit.String()
			}
		}
	}
	return session, nil
}

// selection is a message that selects by user and labels, such as a Counter or a Selector.
type selection interface {
	GetUser() string
	GetLabels() map[string]string
}

// checkSelection checks the bounds of s and, unless isLiteral is set, rejects wildcards in it.
func (a *Admin) checkSelection(ctx context.Context, s selection, isLiteral bool) error {
	err := checkBounds(s)
	if err == nil && !isLiteral {
		err = preflight.RejectWildcards(ctx, a.store, s.GetUser(), s.GetLabels())
	}
	if err != nil {
		return toStatus(err)
	}
	return nil
}

// checkBounds applies the bounds of a quota call to the user and the labels of s.
func checkBounds(s selection) error {
	if err := quota.CheckText("user", s.GetUser(), false); err != nil {
		return err
	}
	return quota.CheckLabels(s.GetLabels())
}
