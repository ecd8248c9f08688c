// Package quotaotel traces the calls of a [client.Client] with OpenTelemetry:
//
//	quota, err := client.New(addr, quotaotel.WithTracerProvider(otel.GetTracerProvider()))
//
// Each call gets one span, including its retries, and sends that span's context to the server. No
// span has a user, a label, metadata or an error message.
package quotaotel

import (
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc/status"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/internal/rpcerror"
	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/quotaspan"
)

const tracerName = "github.com/ration/ration/client/quotaotel"

var clientSpanOptions = []trace.SpanStartOption{trace.WithSpanKind(trace.SpanKindClient)}

// WithTracerProvider creates the client's spans with provider. If provider is nil, nothing is traced.
func WithTracerProvider(provider trace.TracerProvider) client.Option {
	if provider == nil {
		return client.WithTracer(nil)
	}
	return client.WithTracer(callTracer{provider.Tracer(tracerName)})
}

// callTracer implements [client.Tracer].
type callTracer struct{ tracer trace.Tracer }

// StartCall starts a child of the span in ctx. If ctx has none, as in a renewal by KeepAlive, the
// parent is the span of the call's Reserve.
func (t callTracer) StartCall(ctx context.Context, call *rationv1.Call) func(client.CallOutcome) {
	if !trace.SpanContextFromContext(ctx).IsValid() {
		ctx = quotaspan.ExtractParent(ctx, call.GetTraceContext())
	}
	ctx, span := t.tracer.Start(ctx, quotaspan.GetMethod(call), clientSpanOptions...)
	call.TraceContext = quotaspan.EncodeParent(ctx) // It also tells the server that a call is not sampled.
	if !span.IsRecording() {
		return func(client.CallOutcome) {}
	}
	quotaspan.SetRequest(span, call)
	return func(outcome client.CallOutcome) {
		quotaspan.SetResult(span, newResult(outcome.Result, outcome.Err), true)
		span.SetAttributes(attribute.Int("ration.attempt_count", outcome.AttemptCount))
		if outcome.IsUnchecked {
			span.SetAttributes(quotaspan.OutcomeKey.String("unchecked"))
		}
		span.End()
	}
}

// RecordDelivery adds one span for the call's whole time in the retry queue, which can retry it for hours.
func (t callTracer) RecordDelivery(call *rationv1.Call, queuedAt time.Time, err error) {
	_, span := t.tracer.Start(quotaspan.ExtractParent(context.Background(), call.GetTraceContext()), "retry queue", trace.WithTimestamp(queuedAt))
	quotaspan.SetRequest(span, call)
	quotaspan.SetResult(span, newResult(nil, err), true)
	span.End()
}

// newResult returns result, or the code and the reason of err if it is not nil.
func newResult(result *rationv1.Result, err error) *rationv1.Result {
	if err == nil {
		return result
	}
	failure := &rationv1.Error{Code: uint32(status.Code(err)), Reason: rpcerror.GetReason(err)}
	if errors.Is(err, client.ErrClosed) {
		failure.Reason = "CLIENT_CLOSED"
	} else if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		failure.Code = uint32(status.FromContextError(err).Code())
	}
	return &rationv1.Result{Response: &rationv1.Result_Error{Error: failure}}
}
