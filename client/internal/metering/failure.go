package metering

import (
	"context"
	"errors"
	"log/slog"

	"google.golang.org/grpc/codes"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/internal/rpcerror"
)

// Failure is a cause other than a denial for which a request is refused, as its end user sees it.
type Failure struct {
	Code    codes.Code
	Message string
}

// These are all the failures.
var (
	Unidentified = Failure{codes.Unauthenticated, "Please sign in to continue."}
	Duplicate    = Failure{codes.AlreadyExists, "That request was already received."}
	Unavailable  = Failure{codes.Unavailable, "We cannot check your allowance right now. Please try again in a moment."}
	Internal     = Failure{codes.Internal, "Something went wrong on our side while checking your allowance."}
)

// ClassifyFailure converts an error of the client that is not a denial. The text of err may name
// hidden limits and network addresses, so it is only logged.
func ClassifyFailure(ctx context.Context, err error) Failure {
	switch {
	case errors.Is(err, client.ErrDuplicate):
		return Duplicate
	case ctx.Err() != nil:
		return Unavailable
	}
	slog.ErrorContext(ctx, "ration: cannot check the quota", "error", err)
	if rpcerror.IsTransient(err) || errors.Is(err, client.ErrClosed) {
		return Unavailable
	}
	return Internal
}
