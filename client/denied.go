package client

import (
	"slices"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/protoadapt"
	"google.golang.org/protobuf/types/known/durationpb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// DeniedError is a denial by a limit or a pause. Nothing was charged.
type DeniedError struct {
	Reason rationv1.Reason
	// Limit is the name of the limit that denied the call; it is empty for a pause.
	Limit string
	// DisplayName is that limit's name for the end user, if it has one and is visible.
	DisplayName string
	// RetryAfter is zero if waiting cannot help.
	RetryAfter time.Duration
	// Message is suitable for the end user.
	Message string
	// OutputTokensThatFit is the largest output estimate with which the call would be
	// granted, or zero if a shorter output would not help.
	OutputTokensThatFit int64
	// Limits has every limit that applies, including those that are not visible.
	Limits []*Limit
}

// Error returns the message for the end user.
func (e *DeniedError) Error() string { return e.Message }

// GRPCStatus returns RESOURCE_EXHAUSTED, so a gRPC handler can return e to an end user. Its details
// are a QuotaFailure, which names the limit only if that is visible, an ErrorInfo with the
// reason, and a RetryInfo unless RetryAfter is zero.
func (e *DeniedError) GRPCStatus() *status.Status {
	violation := &errdetails.QuotaFailure_Violation{Subject: e.DisplayName, Description: e.Message}
	if slices.ContainsFunc(e.Limits, func(l *Limit) bool { return l.GetName() == e.Limit && l.GetVisible() }) {
		violation.QuotaId = e.Limit
	}
	details := []protoadapt.MessageV1{
		&errdetails.QuotaFailure{Violations: []*errdetails.QuotaFailure_Violation{violation}},
		&errdetails.ErrorInfo{Domain: "quota", Reason: strings.TrimPrefix(e.Reason.String(), "REASON_")},
	}
	if e.RetryAfter > 0 {
		details = append(details, &errdetails.RetryInfo{RetryDelay: durationpb.New(e.RetryAfter)})
	}
	result := status.New(codes.ResourceExhausted, e.Message)
	if detailed, err := result.WithDetails(details...); err == nil {
		return detailed
	}
	return result
}

func newDeniedError(denial *rationv1.Denial, limits []*Limit) *DeniedError {
	return &DeniedError{
		Reason:              denial.GetReason(),
		Limit:               denial.GetLimit(),
		DisplayName:         denial.GetDisplayName(),
		RetryAfter:          denial.GetRetryAfter().AsDuration(),
		Message:             denial.GetMessage(),
		OutputTokensThatFit: denial.GetOutputTokensThatFit(),
		Limits:              limits,
	}
}
