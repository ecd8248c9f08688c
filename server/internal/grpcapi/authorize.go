package grpcapi

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthv1 "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/apikey"
)

// This file decides which key may call which RPC, for every transport. It takes two checks:
// [Authorize] before the request is read, and [AuthorizeRequest] once its mode is known.

const (
	admins    = apikey.Admin
	backends  = apikey.Caller | admins
	billers   = apikey.Billing | admins
	operators = apikey.Viewer | billers
	anyRole   = backends | operators
)

// permission has the roles that may call an RPC in each of its modes.
type permission struct {
	read  apikey.Role // for a request that changes nothing; zero if the RPC has no such mode
	write apikey.Role // for any other request; zero if the RPC never changes anything
}

// permissions lists every RPC. A test fails for one that is missing.
var permissions = map[string]permission{
	rationv1.QuotaService_Reserve_FullMethodName:        {write: backends},
	rationv1.QuotaService_Settle_FullMethodName:         {write: backends},
	rationv1.QuotaService_Refund_FullMethodName:         {write: backends},
	rationv1.QuotaService_Extend_FullMethodName:         {write: backends},
	rationv1.QuotaService_Abandon_FullMethodName:        {write: backends},
	rationv1.QuotaService_Record_FullMethodName:         {write: backends},
	rationv1.QuotaService_Multiplex_FullMethodName:      {write: backends},
	rationv1.QuotaService_GetStatus_FullMethodName:      {read: anyRole},
	rationv1.QuotaService_GetReservation_FullMethodName: {read: anyRole},

	rationv1.AdminService_GetSession_FullMethodName:            {read: operators},
	rationv1.AdminService_GetPolicy_FullMethodName:             {read: operators},
	rationv1.AdminService_ListPolicyVersions_FullMethodName:    {read: operators},
	rationv1.AdminService_DiffPolicies_FullMethodName:          {read: operators},
	rationv1.AdminService_SimulatePolicy_FullMethodName:        {read: operators},
	rationv1.AdminService_GetTimeZones_FullMethodName:          {read: operators},
	rationv1.AdminService_GetOverview_FullMethodName:           {read: operators},
	rationv1.AdminService_Top_FullMethodName:                   {read: operators},
	rationv1.AdminService_Explain_FullMethodName:               {read: operators},
	rationv1.AdminService_ListInvoices_FullMethodName:          {read: operators},
	rationv1.AdminService_ListUsage_FullMethodName:             {read: operators},
	rationv1.AdminService_GetAccount_FullMethodName:            {read: operators},
	rationv1.AdminService_ListAccounts_FullMethodName:          {read: operators},
	rationv1.AdminService_Search_FullMethodName:                {read: operators},
	rationv1.AdminService_GetCustomer_FullMethodName:           {read: operators},
	rationv1.AdminService_ListReservations_FullMethodName:      {read: operators},
	rationv1.AdminService_GetReservationHistory_FullMethodName: {read: operators},
	rationv1.AdminService_ListChanges_FullMethodName:           {read: operators},
	rationv1.AdminService_Export_FullMethodName:                {read: operators},

	rationv1.AdminService_Override_FullMethodName:          {read: operators, write: billers},
	rationv1.AdminService_Grant_FullMethodName:             {read: operators, write: billers},
	rationv1.AdminService_Revoke_FullMethodName:            {read: operators, write: billers},
	rationv1.AdminService_Adjust_FullMethodName:            {read: operators, write: billers},
	rationv1.AdminService_Correct_FullMethodName:           {read: operators, write: billers},
	rationv1.AdminService_RefundReservation_FullMethodName: {read: operators, write: billers},
	rationv1.AdminService_SetAccount_FullMethodName:        {read: operators, write: billers},
	rationv1.AdminService_RemoveAccount_FullMethodName:     {read: operators, write: billers},
	rationv1.AdminService_ImportAccounts_FullMethodName:    {read: operators, write: billers},
	rationv1.AdminService_UploadAccounts_FullMethodName:    {write: billers},

	rationv1.AdminService_ApplyPolicy_FullMethodName:   {read: operators, write: admins},
	rationv1.AdminService_Pause_FullMethodName:         {read: operators, write: admins},
	rationv1.AdminService_Resume_FullMethodName:        {read: operators, write: admins},
	rationv1.AdminService_Audit_FullMethodName:         {read: operators, write: admins},
	rationv1.AdminService_Prune_FullMethodName:         {read: operators, write: admins},
	rationv1.AdminService_LoadTimeZones_FullMethodName: {write: admins},

	"/grpc.reflection.v1.ServerReflection/ServerReflectionInfo":      {read: anyRole},
	"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": {read: anyRole},
}

// getPermission leaves an RPC that is not listed to admins.
func getPermission(method string) permission {
	return cmp.Or(permissions[method], permission{write: admins})
}

// isReadOnly reports whether a request to an RPC that has both modes changes nothing.
func isReadOnly(request any) bool {
	switch r := request.(type) {
	case *rationv1.AuditRequest:
		return !r.GetRepair()
	case interface{ GetDryRun() bool }:
		return r.GetDryRun()
	}
	return false
}

var (
	errKeyMissing       = NewError(codes.Unauthenticated, "KEY_MISSING", "authorization is missing: send `authorization: Bearer SECRET`")
	errKeyInvalid       = NewError(codes.Unauthenticated, "KEY_INVALID", "authorization has an unknown key: send one that is configured on this server")
	errAdminKeyRequired = NewError(codes.PermissionDenied, "ADMIN_KEY_REQUIRED",
		"authorization has a caller key: this method needs a viewer, billing or admin key")
)

// Authenticate returns the identity of the key in an authorization header, or an
// UNAUTHENTICATED status.
func Authenticate(keys apikey.Keys, header string) (apikey.Identity, error) {
	scheme, secret, _ := strings.Cut(header, " ")
	if secret = strings.TrimSpace(secret); !strings.EqualFold(scheme, "bearer") {
		secret = ""
	}
	switch identity, ok := keys.GetIdentity(secret); {
	case ok:
		return identity, nil
	case secret == "":
		return identity, errKeyMissing
	default:
		return identity, errKeyInvalid
	}
}

// principal is the key of a request, and what [AuthorizeRequest] must still check.
type principal struct {
	apikey.Identity
	method     string
	isReadOnly bool // the key may send only requests that change nothing, and the RPC has others
}

type principalKey struct{}

// getPrincipal returns the zero value for a health check, which has no key.
func getPrincipal(ctx context.Context) principal {
	p, _ := ctx.Value(principalKey{}).(principal)
	return p
}

// getActor returns the name of the key that [Authorize] accepted.
func getActor(ctx context.Context) string { return getPrincipal(ctx).Name }

// Authorize checks that the key in an authorization header may call method, such as
// "/ration.v1.QuotaService/Reserve", in some mode. It returns the context for the handler.
func Authorize(ctx context.Context, keys apikey.Keys, method, header string) (context.Context, error) {
	if service, _, _ := strings.Cut(strings.TrimPrefix(method, "/"), "/"); service == healthv1.Health_ServiceDesc.ServiceName {
		return ctx, nil
	}
	identity, err := Authenticate(keys, header)
	if err != nil {
		return nil, err
	}
	allowed := getPermission(method)
	p := principal{Identity: identity, method: method, isReadOnly: allowed.write != 0 && allowed.write&identity.Role == 0}
	switch {
	case (allowed.read|allowed.write)&identity.Role != 0:
		return context.WithValue(ctx, principalKey{}, p), nil
	case identity.Role == apikey.Caller:
		return nil, errAdminKeyRequired
	default:
		return nil, p.newRoleError()
	}
}

// AuthorizeRequest checks the mode of a decoded request. ctx must come from [Authorize].
func AuthorizeRequest(ctx context.Context, request any) error {
	if p := getPrincipal(ctx); p.isReadOnly && !isReadOnly(request) {
		return p.newRoleError()
	}
	return nil
}

func (p principal) newRoleError() error {
	return NewError(codes.PermissionDenied, "ROLE_NOT_ALLOWED", fmt.Sprintf(
		"the key %q has the role %v: a change through %s needs the role %v", p.Name, p.Role, path.Base(p.method), getPermission(p.method).write))
}

// listAllowedMethods returns the methods of AdminService that role may call in every mode.
func listAllowedMethods(role apikey.Role) (names []string) {
	for method, allowed := range permissions {
		if name, isAdmin := strings.CutPrefix(method, "/"+rationv1.AdminService_ServiceDesc.ServiceName+"/"); isAdmin && cmp.Or(allowed.write, allowed.read)&role != 0 {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

func authorizeRPC(ctx context.Context, keys apikey.Keys) (context.Context, error) {
	method, _ := grpc.Method(ctx)
	var header string
	if values := metadata.ValueFromIncomingContext(ctx, "authorization"); len(values) > 0 {
		header = values[0]
	}
	return Authorize(ctx, keys, method, header)
}

func newUnaryAuthorizer(keys apikey.Keys) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (_ any, err error) {
		if ctx, err = authorizeRPC(ctx, keys); err == nil {
			err = AuthorizeRequest(ctx, request)
		}
		if err != nil {
			return nil, err
		}
		return handler(ctx, request)
	}
}

func newStreamAuthorizer(keys apikey.Keys) grpc.StreamServerInterceptor {
	return func(service any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		version := keys.GetVersion()
		ctx, err := authorizeRPC(stream.Context(), keys)
		if err != nil {
			return err
		}
		return handler(service, &authorizedStream{ServerStream: stream, ctx: ctx, keys: keys, checkedVersion: version, checkedCtx: ctx})
	}
}

// authorizedStream checks the mode of each message. It fails at the first one that arrives
// after its key was removed, or given a role that may not send it.
type authorizedStream struct {
	grpc.ServerStream
	ctx  context.Context
	keys apikey.Keys

	checkedVersion apikey.Version  // of keys, when the stream was last authorized
	checkedCtx     context.Context // the result of that check
}

func (s *authorizedStream) Context() context.Context { return s.ctx }

func (s *authorizedStream) RecvMsg(message any) error {
	if err := s.ServerStream.RecvMsg(message); err != nil {
		return err
	}
	if version := s.keys.GetVersion(); version != s.checkedVersion {
		ctx, err := authorizeRPC(s.ctx, s.keys)
		if err != nil {
			return err
		}
		s.checkedVersion, s.checkedCtx = version, ctx
	}
	return AuthorizeRequest(s.checkedCtx, message)
}
