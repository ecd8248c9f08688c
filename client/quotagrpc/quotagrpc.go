// Package quotagrpc adds Ration to a gRPC service, as package quotahttp does to a web application.
//
// Its interceptors reserve before a handler runs, keep the reservation alive, and then close it:
//
//   - Usage given to [Report] is charged.
//   - With no report, an error is refunded, unless the caller had cancelled or a stream had
//     sent a message.
//   - Otherwise the estimate is charged, unless the handler called a model through
//     quotahttp.Transport: those calls are charged instead. If they were all refunded, so is the RPC.
//
// A denial is RESOURCE_EXHAUSTED; see [client.DeniedError.GRPCStatus]. Every other error from
// Ration is a fault of the backend, so it is logged through [log/slog], and the caller gets
// UNAVAILABLE or INTERNAL with a fixed message. Both hold for errors that the handler returns.
// The quota headers are sent as trailers. Health checks and reflection are not metered.
package quotagrpc

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/internal/metering"
	"github.com/ration/ration/client/internal/rpcerror"
	"github.com/ration/ration/internal/quotaheader"
)

// ErrNotIntercepted is the error of [CheckQuota] outside the interceptors.
var ErrNotIntercepted = errors.New("quotagrpc: the context is not that of an RPC under the interceptors")

// Identify returns the user, the labels and the estimate of an RPC. fullMethod has the form
// "/package.Service/Method". message is the request of a unary RPC, and nil for a stream. An
// error or an empty user causes UNAUTHENTICATED, which does not contain the error's text.
type Identify func(ctx context.Context, fullMethod string, message any) (client.Request, error)

// UnaryServerInterceptor meters unary RPCs. Inside another interceptor with the same client and
// user, it adds its labels and its estimate to that one's request, which counts once.
func UnaryServerInterceptor(quota *client.Client, identify Identify) grpc.UnaryServerInterceptor {
	i := interceptor{quota, identify}
	return func(ctx context.Context, message any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (response any, err error) {
		err = i.meterRPC(ctx, info.FullMethod, message, func(ctx context.Context) (hasOutput bool, err error) {
			response, err = handler(ctx, message)
			return false, err
		})
		return response, err
	}
}

// StreamServerInterceptor is [UnaryServerInterceptor] for streams. A stream counts as one request.
func StreamServerInterceptor(quota *client.Client, identify Identify) grpc.StreamServerInterceptor {
	i := interceptor{quota, identify}
	return func(service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		return i.meterRPC(stream.Context(), info.FullMethod, nil, func(ctx context.Context) (hasOutput bool, err error) {
			metered := &serverStream{ServerStream: stream, ctx: ctx}
			err = handler(service, metered)
			return metered.hasOutput.Load(), err
		})
	}
}

// Report adds to the usage of the RPC that ctx belongs to. The usage is charged within a second,
// even if the handler is still running. Report is safe for concurrent use, and does nothing
// outside the interceptors.
func Report(ctx context.Context, usage client.Usage) { metering.Report(ctx, usage) }

// CheckQuota charges the pending reports of the RPC that ctx belongs to, and returns a
// [*client.DeniedError] if a limit is exhausted or a pause applies. Call it before each turn of a
// stream, and return its error. It holds nothing, so a turn can exceed a limit by its own usage.
func CheckQuota(ctx context.Context) error {
	state := metering.GetState(ctx)
	if state == nil {
		return ErrNotIntercepted
	}
	return state.CheckQuota(ctx)
}

type interceptor struct {
	quota    *client.Client
	identify Identify
}

// handlerFunc runs an RPC's handler. hasOutput says that it sent a message before any error.
type handlerFunc func(context.Context) (hasOutput bool, err error)

func (i interceptor) meterRPC(ctx context.Context, fullMethod string, message any, handler handlerFunc) error {
	if strings.HasPrefix(fullMethod, "/grpc.health.") || strings.HasPrefix(fullMethod, "/grpc.reflection.") {
		_, err := handler(ctx)
		return err
	}
	request, err := i.identify(ctx, fullMethod, message)
	if err != nil || request.User == "" {
		return status.Error(metering.Unidentified.Code, metering.Unidentified.Message)
	}
	state, isJoined, err := metering.BeginRequest(ctx, i.quota, request)
	if err != nil {
		if denied, ok := errors.AsType[*client.DeniedError](err); ok {
			setTrailers(ctx, denied.Limits)
		}
		return newRefusal(ctx, err)
	}
	if !isJoined {
		defer finishRPC(ctx, state) // It also runs after a panic.
	}
	hasOutput, err := handler(metering.AttachState(ctx, state))
	if err == nil {
		return nil
	}
	if !isJoined && !hasOutput {
		state.RefundFailed(ctx)
	}
	_, refusalErr := state.GetResult()
	return convertHandlerError(ctx, err, refusalErr)
}

func finishRPC(ctx context.Context, state *metering.State) {
	state.Finish(ctx)
	limits, _ := state.GetResult()
	setTrailers(ctx, limits)
}

// setTrailers sends the quota headers for limits, or leaves that to an outer interceptor.
func setTrailers(ctx context.Context, limits []*client.Limit) {
	if metering.GetState(ctx) != nil {
		metering.PublishLimits(ctx, limits)
		return
	}
	header, trailers := http.Header{}, metadata.MD{}
	quotaheader.SetHeaders(header, limits, nil)
	for name, values := range header {
		trailers.Set(name, values...)
	}
	_ = grpc.SetTrailer(ctx, trailers) // It fails only if the RPC has ended.
}

// convertHandlerError returns the error for the caller of a handler that failed with err.
// refusalErr is the error with which Ration refused the handler's last model call, if any.
func convertHandlerError(ctx context.Context, err, refusalErr error) error {
	if _, isDenied := errors.AsType[*client.DeniedError](err); isDenied || errors.Is(err, client.ErrDuplicate) || rpcerror.IsFromRation(err) {
		return newRefusal(ctx, err)
	}
	if refusalErr == nil {
		return err
	}
	// An SDK or the handler may have kept only the text or the code of refusalErr.
	code := status.Code(err)
	isServerFault := code == codes.Unknown || code == codes.Internal || code == codes.Unavailable || code == codes.ResourceExhausted
	if isServerFault || code == status.Code(refusalErr) || strings.Contains(err.Error(), status.Convert(refusalErr).Message()) {
		return newRefusal(ctx, refusalErr)
	}
	return err
}

// newRefusal converts an error of the client to an error for an end user.
func newRefusal(ctx context.Context, err error) error {
	if denied, ok := errors.AsType[*client.DeniedError](err); ok {
		return denied // gRPC would send the text of any wrapper as the message.
	}
	if ctx.Err() != nil {
		return status.FromContextError(ctx.Err()).Err()
	}
	failure := metering.ClassifyFailure(ctx, err)
	return status.Error(failure.Code, failure.Message)
}

// serverStream gives the handler the request's context, and records whether it sends a message.
type serverStream struct {
	grpc.ServerStream
	ctx       context.Context
	hasOutput atomic.Bool
}

func (s *serverStream) Context() context.Context { return s.ctx }

func (s *serverStream) SendMsg(message any) error {
	s.hasOutput.Store(true)
	return s.ServerStream.SendMsg(message)
}
