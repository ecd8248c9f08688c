package quotahttp

import (
	"context"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/internal/metering"
)

// Report adds to the usage of the request that ctx belongs to. The usage is charged
// within a second, even if the handler is still running; see [CheckQuota]. Report is
// safe for concurrent use, and does nothing outside [Middleware].
//
// Report before writing an error status, because that refunds the request.
// Usage reported after the refund, or after the handler has returned, is still
// charged, but as a separate request.
func Report(ctx context.Context, usage client.Usage) { metering.Report(ctx, usage) }

// CheckQuota charges the pending reports of the request that ctx belongs to, and returns
// a [*client.DeniedError] if a limit is exhausted or a pause applies. Call it before each turn
// of a long-lived handler. It holds nothing and counts no request, so a turn can exceed a
// limit by its own usage. Outside [Middleware] it returns [ErrNoUser].
func CheckQuota(ctx context.Context) error {
	state := metering.GetState(ctx)
	if state == nil {
		return ErrNoUser
	}
	return state.CheckQuota(ctx)
}
