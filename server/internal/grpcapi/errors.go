package grpcapi

import (
	"context"
	"errors"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

var grpcCodes = [...]codes.Code{
	quota.Invalid:       codes.InvalidArgument,
	quota.NotFound:      codes.NotFound,
	quota.AlreadyExists: codes.AlreadyExists,
	quota.Precondition:  codes.FailedPrecondition,
	quota.Overloaded:    codes.ResourceExhausted,
	quota.Unavailable:   codes.Unavailable,
	quota.Internal:      codes.Internal,
}

// classifyError assigns the code and the reason with which clients receive err.
func classifyError(err error) *rationv1.Error {
	if known, ok := errors.AsType[*quota.Error](err); ok {
		return &rationv1.Error{Code: uint32(grpcCodes[known.Code]), Reason: known.Reason, Message: known.Message}
	}
	switch {
	case errors.Is(err, context.Canceled):
		return &rationv1.Error{Code: uint32(codes.Canceled), Reason: "CANCELLED", Message: "the caller cancelled the call before it was answered"}
	case errors.Is(err, context.DeadlineExceeded):
		return &rationv1.Error{Code: uint32(codes.DeadlineExceeded), Reason: "DEADLINE_EXCEEDED", Message: "the call's deadline expired before it was answered"}
	}
	// Only AdminService calls the store directly, and operators may read the errors of Postgres.
	code, reason := codes.Internal, "DATABASE_ERROR"
	switch {
	case errors.Is(store.WrapSchemaNewer(err), store.ErrSchemaNewer):
		code, reason = codes.Unavailable, "SCHEMA_NEWER"
	case store.IsOutage(err), errors.Is(err, store.ErrLocked), errors.Is(err, store.ErrConflict):
		code, reason = codes.Unavailable, "DATABASE_UNAVAILABLE"
	}
	return &rationv1.Error{Code: uint32(code), Reason: reason, Message: "Postgres: " + err.Error()}
}

// toStatus converts an error of the engine or the store into the status of an RPC.
func toStatus(err error) error {
	e := classifyError(err)
	return NewError(codes.Code(e.GetCode()), e.GetReason(), e.GetMessage())
}

// NewError returns a gRPC status whose ErrorInfo detail has reason.
func NewError(code codes.Code, reason, message string) error {
	st := status.New(code, message)
	if detailed, err := st.WithDetails(&errdetails.ErrorInfo{Reason: reason, Domain: "ration"}); err == nil {
		st = detailed
	}
	return st.Err()
}
