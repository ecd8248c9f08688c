package grpcapi_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"go.opentelemetry.io/otel/attribute"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/quotaotel"
	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/quotaspan"
	"github.com/ration/ration/internal/testing/rationtest"
	"github.com/ration/ration/server"
)

// tracedService is a replica and a Go client whose spans go to one recorder.
type tracedService struct {
	*rationtest.Service
	t        *testing.T
	recorder *tracetest.SpanRecorder
	tracer   trace.Tracer
	quota    *client.Client
}

func (s tracedService) startTrace() context.Context {
	ctx, _ := s.tracer.Start(s.t.Context(), "caller")
	return ctx
}

// listChildren returns the ended children of parent, in the order in which they ended.
func (s tracedService) listChildren(parent trace.SpanContext) []sdktrace.ReadOnlySpan {
	return slices.DeleteFunc(s.recorder.Ended(), func(span sdktrace.ReadOnlySpan) bool { return span.Parent().SpanID() != parent.SpanID() })
}

// formatTree describes the descendants of parent, without their ids and times.
func (s tracedService) formatTree(parent trace.SpanContext) string {
	var children []string
	for _, span := range s.listChildren(parent) {
		text, attributes := strings.TrimPrefix(span.Name(), "ration.v1.QuotaService/"), attribute.NewSet(span.Attributes()...)
		for _, key := range []attribute.Key{"ration.outcome", "error.type", "ration.denial.reason", "ration.denial.limit", "ration.wait.limit"} {
			if value, ok := attributes.Value(key); ok {
				text += fmt.Sprint(" ", value.AsInterface())
			}
		}
		if span.Status().Description != "" {
			text += " failed"
		}
		if tree := s.formatTree(span.SpanContext()); tree != "" {
			text += " (" + tree + ")"
		}
		children = append(children, text)
	}
	return strings.Join(children, ", ")
}

func (s tracedService) assertTree(ctx context.Context, expected string) {
	s.t.Helper()
	if actual := s.formatTree(trace.SpanContextFromContext(ctx)); actual != expected {
		s.t.Errorf("the trace is\n%s\nexpected\n%s", actual, expected)
	}
}

// getBatchCount returns the line of the metrics that counts the committed batches.
func (s tracedService) getBatchCount() string {
	response := requireSuccess(http.Get("http://" + s.Replicas[0].GetMetricsAddr() + "/metrics")) //nolint:bodyclose // The next line closes it.
	defer response.Body.Close()
	return regexp.MustCompile(`ration_batch_size_count \d+`).FindString(string(requireSuccess(io.ReadAll(response.Body))))
}

func TestTraces(t *testing.T) {
	t.Parallel()
	recorder := tracetest.NewSpanRecorder()
	provider := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder))
	service := rationtest.Start(t, "limits: {slots: {per: user, unit: requests, window: in-flight, max: 1}}", func(c *server.Config) {
		c.TracerProvider, c.MetricsAddr = provider, "127.0.0.1:0"
	})
	s := tracedService{service, t, recorder, provider.Tracer("test"), service.NewClient(0, quotaotel.WithTracerProvider(provider))}

	s.checkUnaryAndHTTPCalls()
	s.checkWaitingCalls()
	s.checkStreamParents()
}

func (s tracedService) checkUnaryAndHTTPCalls() {
	ctx, unary := s.startTrace(), s.NewQuotaClient(0)
	traceparent := quotaspan.EncodeParent(ctx).GetTraceparent()
	ctx = metadata.AppendToOutgoingContext(ctx, "traceparent", traceparent, "tracestate", "vendor=1")
	id := requireSuccess(unary.Reserve(ctx, &rationv1.ReserveRequest{User: "ada"})).GetReservationId()
	requireSuccess(unary.Reserve(ctx, &rationv1.ReserveRequest{User: "ada"}))
	_, _ = unary.Refund(ctx, &rationv1.RefundRequest{ReservationId: "invalid"})
	request := requireSuccess(http.NewRequest(http.MethodPost, "http://"+s.Replicas[0].GetHTTPAddr()+"/v1/settle", strings.NewReader(`{"reservation_id": "`+id+`"}`)))
	request.Header = http.Header{"Authorization": {"Bearer " + rationtest.CallerKey}, "Traceparent": {traceparent}, "Tracestate": {"vendor=1"}}
	requireSuccess(http.DefaultClient.Do(request)).Body.Close() //nolint:bodyclose // It is closed on this line.

	s.assertTree(ctx, "Reserve granted (batch), Reserve denied REASON_BUSY slots (batch), Refund error RESERVATION_NOT_FOUND, Settle ok (batch)")
	for i, span := range s.listChildren(trace.SpanContextFromContext(ctx)) {
		hasID := slices.Contains(span.Attributes(), attribute.String("ration.reservation.id", id))
		if hasID != (i == 0 || i == 3) || span.SpanKind() != trace.SpanKindServer || span.SpanContext().TraceState().String() != "vendor=1" {
			s.t.Errorf("span %d has kind %v, tracestate %q and attributes %v", i, span.SpanKind(), span.SpanContext().TraceState(), span.Attributes())
		}
	}
}

func (s tracedService) checkWaitingCalls() {
	holderCtx, waiterCtx, cancelledCtx := s.startTrace(), s.startTrace(), s.startTrace()
	// startWaiting returns after the next batch, which decides that the call must wait.
	startWaiting := func(call func()) {
		previous := s.getBatchCount()
		go call()
		s.WaitUntil("the call is waiting", func() bool { return s.getBatchCount() != previous })
	}
	held := requireSuccess(s.quota.Reserve(holderCtx, client.Request{User: "bob"}))

	ctx, cancel := context.WithCancel(metadata.AppendToOutgoingContext(cancelledCtx, "traceparent", quotaspan.EncodeParent(cancelledCtx).GetTraceparent()))
	unary := s.NewQuotaClient(0)
	startWaiting(func() {
		_, _ = unary.Reserve(ctx, &rationv1.ReserveRequest{User: "bob", Wait: durationpb.New(time.Minute)})
	})
	cancel()
	s.WaitUntil("no call is waiting", func() bool { return s.Replicas[0].GetEngine().CountWaiting() == 0 })
	s.WaitUntil("the cancelled call's span has ended", func() bool { return len(s.listChildren(trace.SpanContextFromContext(ctx))) > 0 })
	s.assertTree(ctx, "Reserve error CANCELLED (wait slots, batch)")

	done := make(chan error)
	startWaiting(func() { done <- getError(s.quota.Reserve(waiterCtx, client.Request{User: "bob", Wait: time.Minute})) })
	waitingAt := time.Now()
	requireSuccess(0, held.SettleEstimate(holderCtx))
	requireSuccess(0, <-done)
	s.assertTree(holderCtx, "Reserve granted (Reserve granted (batch)), Settle ok (Settle ok (batch))")
	s.assertTree(waiterCtx, "Reserve granted (Reserve granted (wait slots, batch))")
	serverSpan := s.listChildren(s.listChildren(trace.SpanContextFromContext(waiterCtx))[0].SpanContext())[0]
	children := s.listChildren(serverSpan.SpanContext())
	if times := []time.Time{
		serverSpan.StartTime(), children[0].StartTime(), waitingAt, children[1].StartTime(), children[1].EndTime(), serverSpan.EndTime(),
	}; !slices.IsSortedFunc(times, time.Time.Compare) || children[0].EndTime().After(children[1].StartTime()) {
		s.t.Errorf("the wait ended at %v, and the other times are %v", children[0].EndTime(), times)
	}
}

// checkStreamParents sends one message whose calls have a sampled, an unsampled and an invalid parent.
func (s tracedService) checkStreamParents() {
	streamCtx, callCtx := s.startTrace(), s.startTrace()
	traceparent := quotaspan.EncodeParent(callCtx).GetTraceparent()
	stream := requireSuccess(s.NewQuotaClient(0).Multiplex(metadata.AppendToOutgoingContext(streamCtx, "traceparent", quotaspan.EncodeParent(streamCtx).GetTraceparent())))
	message := &rationv1.MultiplexRequest{Calls: []*rationv1.Call{{Id: 9, TraceContext: &rationv1.TraceContext{Traceparent: traceparent}}}}
	for i, parent := range []string{traceparent, traceparent[:len(traceparent)-2] + "00", "invalid"} {
		message.Calls = append(message.Calls, &rationv1.Call{
			Id: uint64(i), TraceContext: &rationv1.TraceContext{Traceparent: parent}, Request: &rationv1.Call_GetStatus{GetStatus: &rationv1.GetStatusRequest{User: "eve"}},
		})
	}
	requireSuccess(0, stream.Send(message))
	for resultCount := 0; resultCount < len(message.GetCalls()); {
		resultCount += len(requireSuccess(stream.Recv()).GetResults())
	}
	s.assertTree(callCtx, "Multiplex error INVALID_FIELD, GetStatus ok (batch)")
	s.assertTree(streamCtx, "")
	if roots := s.formatTree(trace.SpanContext{}); roots != "GetStatus ok (batch)" {
		s.t.Errorf("the root spans are %q, expected only that of the call with an invalid parent", roots)
	}
	getBatchAttributes := func(call sdktrace.ReadOnlySpan) []attribute.KeyValue {
		return s.listChildren(call.SpanContext())[0].Attributes()
	}
	first, second := getBatchAttributes(s.listChildren(trace.SpanContextFromContext(callCtx))[1]), getBatchAttributes(s.listChildren(trace.SpanContext{})[0])
	if !slices.Contains(first, attribute.Int("ration.batch.size", 3)) || first[0] != second[0] {
		s.t.Errorf("the batches have the attributes %v and %v, expected one id and a size of 3", first, second)
	}
}
