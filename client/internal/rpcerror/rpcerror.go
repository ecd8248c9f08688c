// Package rpcerror creates the errors of the client's calls and classifies them: whether
// an error is an outage, whether a retry can succeed, and whether a Reserve can have left a
// hold. Every error other than [ErrClosed] and a context's error has a gRPC status.
package rpcerror

import (
	"errors"
	"slices"
	"strings"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Package client exports and documents these errors.
var (
	ErrUnavailable = errors.New("ration is unreachable")
	ErrClosed      = errors.New("ration: the client is closed")
)

// domain is that of the ErrorInfo of the server's errors, and of the client's.
const domain = "ration"

// New returns a status error with reason in its ErrorInfo. If code is Unavailable, the
// error also matches [ErrUnavailable].
func New(code codes.Code, reason, message string) error {
	result := status.New(code, message)
	if detailed, err := result.WithDetails(&errdetails.ErrorInfo{Domain: domain, Reason: reason}); err == nil {
		result = detailed
	}
	if code == codes.Unavailable {
		return unavailableError{result}
	}
	return result.Err()
}

// NewUnreachable returns the error of a call that no server answered.
func NewUnreachable(message string) error { return New(codes.Unavailable, "UNREACHABLE", message) }

type unavailableError struct{ status *status.Status }

func (e unavailableError) Error() string              { return ErrUnavailable.Error() + ": " + e.status.Message() }
func (e unavailableError) Is(target error) bool       { return target == ErrUnavailable }
func (e unavailableError) GRPCStatus() *status.Status { return e.status }

// GetReason returns the reason in the ErrorInfo of err, or "" if it has none.
func GetReason(err error) string {
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok {
			return info.GetReason()
		}
	}
	return ""
}

// IsFromRation reports whether err, or any error that it wraps, is the error of a call to Ration.
func IsFromRation(err error) bool {
	switch err := err.(type) { //nolint:errorlint // errors.As would find only the first status.
	case interface{ GRPCStatus() *status.Status }:
		return slices.ContainsFunc(err.GRPCStatus().Details(), func(detail any) bool {
			info, _ := detail.(*errdetails.ErrorInfo)
			return info.GetDomain() == domain
		})
	case interface{ Unwrap() []error }:
		return slices.ContainsFunc(err.Unwrap(), IsFromRation)
	case interface{ Unwrap() error }:
		return IsFromRation(err.Unwrap())
	}
	return errors.Is(err, ErrClosed)
}

// IsOutage reports whether err says that the server or its database is unavailable. A
// locked row is not an outage, because it blocks only the calls that use that row.
func IsOutage(err error) bool {
	return errors.Is(err, ErrUnavailable) && GetReason(err) != "ROW_LOCKED"
}

// IsDatabaseOutage reports whether err is a server's response that its database is unavailable.
func IsDatabaseOutage(err error) bool {
	return IsOutage(err) && GetReason(err) != "UNREACHABLE" && GetReason(err) != "SHUTTING_DOWN"
}

// IsKeyRejected reports whether the server rejected the caller key.
func IsKeyRejected(err error) bool {
	code := status.Code(err)
	return code == codes.Unauthenticated || code == codes.PermissionDenied
}

// IsTransient reports whether err says that the service is unavailable or overloaded.
func IsTransient(err error) bool {
	return errors.Is(err, ErrUnavailable) || status.Code(err) == codes.ResourceExhausted
}

// IsServiceFault reports whether err is a fault of the service and not of the call: an
// outage, overload, mismatched keys, a database error or an unreadable policy.
func IsServiceFault(err error) bool {
	return IsTransient(err) || IsKeyRejected(err) || status.Code(err) == codes.Internal || GetReason(err) == "POLICY_UNREADABLE"
}

// IsPermanent reports whether no retry of a call that failed with err can succeed,
// whatever an operator does.
func IsPermanent(err error) bool {
	if status.Code(err) == codes.FailedPrecondition {
		return strings.HasPrefix(GetReason(err), "RESERVATION_") // It is expired, settled or refunded.
	}
	return isInvalidCall(err) || errors.Is(err, ErrClosed)
}

// IsNothingHeld reports whether err, the error of a Reserve, proves that no attempt with
// its request id has left a hold or a charge to refund.
func IsNothingHeld(err error) bool {
	if status.Code(err) == codes.FailedPrecondition {
		return GetReason(err) != "RESERVATION_EXPIRED" && !IsServiceFault(err)
	}
	return isInvalidCall(err)
}

func isInvalidCall(err error) bool {
	code := status.Code(err)
	return code == codes.InvalidArgument || code == codes.NotFound || code == codes.AlreadyExists
}
