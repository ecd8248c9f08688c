package client_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.opentelemetry.io/otel/attribute"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/stats"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/quotaotel"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// runTraced runs test below a span named "caller". It then checks that every call that reached the
// server is in that trace, and that the client's spans are the expected ones.
func runTraced(t *testing.T, test func(context.Context, *client.Client, *fakeServer), expected ...string) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		recorder, f := tracetest.NewSpanRecorder(), newFakeServer(t)
		provider := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder))
		quota := f.newClient(t, "localhost", quotaotel.WithTracerProvider(provider), client.WithFailOpen(client.FailOpen{For: time.Hour, Alarm: func(error) {}}))
		ctx, caller := provider.Tracer("test").Start(t.Context(), "caller")
		test(ctx, quota, f)
		requireNoError(t, quota.Close(t.Context()))

		names := map[string]string{caller.SpanContext().SpanID().String(): "caller"}
		var actual []string
		for _, span := range recorder.Ended() {
			name, attributes := strings.TrimPrefix(span.Name(), "ration.v1.QuotaService/"), attribute.NewSet(span.Attributes()...)
			names[span.SpanContext().SpanID().String()] = name
			line := fmt.Sprintf("%s > %s", names[span.Parent().SpanID().String()], name)
			if outcome, ok := attributes.Value("ration.outcome"); ok {
				line += " " + outcome.AsString()
			}
			if count, _ := attributes.Value("ration.attempt_count"); count.AsInt64() > 1 {
				line += " retried"
			}
			actual = append(actual, strings.TrimSpace(line+" "+span.Status().Description))
		}
		if !slices.Equal(actual, expected) {
			t.Errorf("the spans are %q, expected %q", actual, expected)
		}
		for _, call := range readField(f, &f.calls) {
			fields := strings.Split(call.GetTraceContext().GetTraceparent(), "-")
			if isProbe := call.GetGetStatus() != nil; !isProbe && (len(fields) != 4 || fields[1] != caller.SpanContext().TraceID().String() || names[fields[2]] == "") {
				t.Errorf("the parent of %v is not a span of the caller's trace", call)
			}
		}
	})
}

func TestRetriedCallHasOneSpan(t *testing.T) {
	runTraced(t, func(ctx context.Context, quota *client.Client, f *fakeServer) {
		f.setHandlerForNext(2, failWithCode(codes.Unavailable))
		_, _ = quota.Reserve(ctx, client.Request{User: "ada"})
		f.setHandler(denyWithReason(rationv1.Reason_REASON_EXHAUSTED))
		_, _ = quota.Reserve(ctx, client.Request{User: "ada"})
	}, "caller > Reserve granted retried", "caller > Reserve denied")
}

func TestCallsWithoutASpanJoinTheTraceOfTheirReserve(t *testing.T) {
	runTraced(t, func(ctx context.Context, quota *client.Client, _ *fakeServer) {
		r, _ := quota.Reserve(ctx, client.Request{User: "ada", TTL: time.Minute})
		r.KeepAlive()
		time.Sleep(30 * time.Second) // The bubble's clock advances at once.
		_ = r.SettleEstimate(context.Background())
	}, "caller > Reserve granted", "Reserve > Extend granted", "Reserve > Settle ok")
}

func TestQueuedCallHasOneSpanForAllItsRetries(t *testing.T) {
	runTraced(t, func(ctx context.Context, quota *client.Client, f *fakeServer) {
		r, _ := quota.Reserve(ctx, client.Request{User: "ada"})
		f.setHandler(failWithCode(codes.Unavailable))
		_ = r.SettleEstimate(ctx)
		time.Sleep(10 * time.Second)
		f.setHandler(grantCall)
	}, "caller > Reserve granted", "caller > Settle error retried SCRIPTED", "Settle > retry queue ok")
}

func TestUncheckedReserveIsTracedToItsRecord(t *testing.T) {
	runTraced(t, func(ctx context.Context, quota *client.Client, f *fakeServer) {
		f.setNetwork(refusing)
		r, _ := quota.Reserve(ctx, client.Request{User: "ada", FailOpen: true})
		_ = r.SettleEstimate(ctx)
		f.setNetwork(healthy)
	}, "caller > Reserve unchecked retried UNREACHABLE", "Reserve > retry queue ok")
}

func TestCleanupJoinsTheTraceOfItsReserve(t *testing.T) {
	for _, requestID := range []string{"", "job-1"} { // The cleanup is a Refund, or an Abandon.
		runTraced(t, func(ctx context.Context, quota *client.Client, f *fakeServer) {
			f.setHandler(failWithCode(codes.Unavailable))
			_, _ = quota.Reserve(ctx, client.Request{User: "ada", ID: requestID})
			f.setHandler(grantCall)
		}, "caller > Reserve error retried SCRIPTED", "Reserve > retry queue ok")
	}
}

// endRecorder is a [stats.Handler] that receives the error of each RPC, from which otelgrpc sets a span's status.
type endRecorder chan error

func (endRecorder) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context   { return ctx }
func (endRecorder) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (endRecorder) HandleConn(context.Context, stats.ConnStats)                       {}

func (r endRecorder) HandleRPC(_ context.Context, event stats.RPCStats) {
	if end, ok := event.(*stats.End); ok {
		r <- end.Error
	}
}

func TestCloseEndsTheStreamWithoutAnError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// Unlike the fake server's own handler, this one ends the stream at EOF, as the real server does.
		f := newFakeServer(t, grpc.StreamInterceptor(func(_ any, rpc grpc.ServerStream, _ *grpc.StreamServerInfo, _ grpc.StreamHandler) error {
			if err := new(grantingServer).Multiplex(&grpc.GenericServerStream[rationv1.MultiplexRequest, rationv1.MultiplexResponse]{ServerStream: rpc}); !errors.Is(err, io.EOF) {
				return err
			}
			return nil
		}))
		streamErrors := make(endRecorder, 1)
		quota := f.newClient(t, "localhost", client.WithDialOptions(grpc.WithStatsHandler(streamErrors)))
		requireReserve(t, quota, client.Request{User: "ada"})
		assertDuration(t, 0, 0, func() { requireNoError(t, quota.Close(t.Context())) })
		requireNoError(t, <-streamErrors)
	})
}
