package grpcapi

import (
	"context"
	"strconv"
	"strings"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc/metadata"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/engine"
	"github.com/ration/ration/internal/quotaspan"
)

const tracerName = "github.com/ration/ration/server"

var serverSpanOptions = []trace.SpanStartOption{trace.WithSpanKind(trace.SpanKindServer)}

// SetTracerProvider gives each call a span, unless provider is nil. Call it before serving.
func (q *Quota) SetTracerProvider(provider trace.TracerProvider) {
	if provider != nil {
		q.tracer = provider.Tracer(tracerName)
	}
}

// callSpan is the span of one call. It is nil if tracing is off or the call is not sampled.
type callSpan struct {
	tracer trace.Tracer
	span   trace.Span
	timing engine.Timing
}

// startUnarySpan takes the parent from the metadata of gRPC, or else from ctx, where HTTP puts it.
func startUnarySpan(ctx context.Context, tracer trace.Tracer, request *rationv1.Call) *callSpan {
	if tracer == nil {
		return nil
	}
	if parents := metadata.ValueFromIncomingContext(ctx, "traceparent"); len(parents) == 1 {
		ctx = quotaspan.ExtractParent(ctx, &rationv1.TraceContext{
			Traceparent: parents[0], Tracestate: strings.Join(metadata.ValueFromIncomingContext(ctx, "tracestate"), ","),
		})
	}
	return startSpan(ctx, tracer, request)
}

// startSpan takes the parent from request, or else from ctx. tracer may be nil.
func startSpan(ctx context.Context, tracer trace.Tracer, request *rationv1.Call) *callSpan {
	if tracer == nil {
		return nil
	}
	_, span := tracer.Start(quotaspan.ExtractParent(ctx, request.GetTraceContext()), quotaspan.GetMethod(request), serverSpanOptions...)
	if !span.IsRecording() {
		return nil
	}
	quotaspan.SetRequest(span, request)
	return &callSpan{tracer: tracer, span: span}
}

// getTiming returns the value for [engine.Job.Timing].
func (s *callSpan) getTiming() *engine.Timing {
	if s == nil {
		return nil
	}
	return &s.timing
}

// endWithError ends the span of a call that failed with err, and returns the status of its RPC.
func (s *callSpan) endWithError(err error) error {
	if s != nil {
		s.endWithResult(&rationv1.Result{Response: &rationv1.Result_Error{Error: classifyError(err)}})
	}
	return toStatus(err)
}

// endWithResult ends the span. It creates the children only now, so that a call that is decided
// many times during its wait still has at most two.
func (s *callSpan) endWithResult(result *rationv1.Result) {
	if s == nil {
		return
	}
	t, now := s.timing.GetSnapshot(), time.Now()
	if !t.WaitStartedAt.IsZero() {
		waitEndedAt := t.QueuedAt
		if t.IsWaiting {
			waitEndedAt = now
		}
		s.addChild("wait", t.WaitStartedAt, waitEndedAt, attribute.String("ration.wait.limit", t.WaitLimit))
	}
	if t.AttemptCount > 0 {
		s.addChild("batch", t.BatchStartedAt, t.BatchEndedAt, attribute.String("ration.batch.id", strconv.FormatUint(t.BatchID, 16)),
			attribute.Int("ration.batch.size", t.BatchSize), attribute.Int("ration.attempt_count", t.AttemptCount))
	}
	quotaspan.SetResult(s.span, result, false)
	s.span.End()
}

func (s *callSpan) addChild(name string, start, end time.Time, attributes ...attribute.KeyValue) {
	_, child := s.tracer.Start(trace.ContextWithSpan(context.Background(), s.span), name, trace.WithTimestamp(start), trace.WithAttributes(attributes...))
	child.End(trace.WithTimestamp(end))
}
