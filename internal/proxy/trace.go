package proxy

import (
	"context"
	"crypto/rand"
	"io"
	"net/http"
	"strconv"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"
)

// No span in this file gets a path, query, header, body or error message, because each of those can
// contain a key or a prompt. No trace header is sent to an upstream.

const tracerName = "github.com/ration/ration/proxy"

// addUnsampledParent returns a context in which a parent-based sampler drops every span. It keeps
// the readiness probe, which runs every second, out of the traces.
func addUnsampledParent(ctx context.Context) context.Context {
	var parent trace.SpanContextConfig
	rand.Read(parent.TraceID[:])
	rand.Read(parent.SpanID[:])
	return trace.ContextWithSpanContext(ctx, trace.NewSpanContext(parent))
}

// startSpan returns the context of r with a new span, if tracing is on. The caller is authenticated.
//
// A backend's trace context is trusted. The holder of a token could force sampling with a flag or
// with a chosen trace id, so the sampler first decides on a new root span. Only if that is sampled
// does the request join the holder's trace.
func (p *Proxy) startSpan(r *http.Request, name string, isBackend bool) context.Context {
	if p.config.TracerProvider == nil {
		return r.Context()
	}
	tracer, kind := p.config.TracerProvider.Tracer(tracerName), trace.WithSpanKind(trace.SpanKindServer)
	callerCtx := propagation.TraceContext{}.Extract(r.Context(), propagation.HeaderCarrier(r.Header))
	if isBackend {
		ctx, _ := tracer.Start(callerCtx, name, kind)
		return ctx
	}
	rootCtx, root := tracer.Start(r.Context(), name, kind)
	if parent := trace.SpanContextFromContext(callerCtx); root.IsRecording() && parent.IsSampled() {
		// tracestate is dropped, because it is the holder's text and can also control sampling.
		ctx, span := tracer.Start(trace.ContextWithSpanContext(r.Context(), parent.WithTraceState(trace.TraceState{})), name, kind)
		if span.IsRecording() {
			return ctx // root is never ended, so it is never exported.
		}
	}
	return rootCtx
}

// endSpan ends the exchange's span, if it has one.
func (x *exchange) endSpan() {
	span := trace.SpanFromContext(x.ctx)
	if !span.IsRecording() {
		return
	}
	span.SetAttributes(attribute.String("ration.upstream", x.name), attribute.String("ration.outcome", resultNames[x.result]))
	if x.result == resultUnavailable || x.result == resultUpstreamFailed || x.result == resultInternal {
		span.SetAttributes(semconv.ErrorTypeKey.String(resultNames[x.result]))
		span.SetStatus(codes.Error, resultNames[x.result])
	}
	span.End()
}

// tracingTransport gives each request to an upstream a span, which lasts until its response is closed.
type tracingTransport struct{ base http.RoundTripper }

func (t tracingTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	parent := trace.SpanFromContext(req.Context())
	if !parent.IsRecording() {
		return t.base.RoundTrip(req)
	}
	_, span := parent.TracerProvider().Tracer(tracerName).Start(req.Context(), "upstream", trace.WithSpanKind(trace.SpanKindClient),
		trace.WithAttributes(semconv.HTTPRequestMethodKey.String(req.Method), semconv.ServerAddress(req.URL.Hostname())))
	resp, err := t.base.RoundTrip(req)
	if err != nil {
		span.SetAttributes(semconv.ErrorTypeKey.String("no_response"))
		span.SetStatus(codes.Error, "")
		span.End()
		return nil, err
	}
	span.AddEvent("response headers")
	span.SetAttributes(semconv.HTTPResponseStatusCode(resp.StatusCode))
	if resp.StatusCode >= http.StatusBadRequest {
		span.SetAttributes(semconv.ErrorTypeKey.String(strconv.Itoa(resp.StatusCode)))
		span.SetStatus(codes.Error, "")
	}
	resp.Body = tracedBody{resp.Body, span}
	return resp, nil
}

// tracedBody ends span when it is closed.
type tracedBody struct {
	io.ReadCloser
	span trace.Span
}

func (b tracedBody) Close() error {
	b.span.End()
	return b.ReadCloser.Close()
}
