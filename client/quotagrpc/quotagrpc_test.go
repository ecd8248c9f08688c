package quotagrpc_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/auth"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthv1 "google.golang.org/grpc/health/grpc_health_v1"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/clienttest"
	"github.com/ration/ration/client/internal/metering"
	"github.com/ration/ration/client/internal/rpcerror"
	"github.com/ration/ration/client/quotagrpc"
	"github.com/ration/ration/client/quotahttp"
)

// backend is a gRPC service behind the interceptors, with a fake Ration and a connection to it.
type backend struct {
	testpb.UnimplementedTestServiceServer
	quota *client.Client
	fake  *clienttest.Fake
	conn  *grpc.ClientConn
	// handler runs each RPC. sendMessage does nothing in a unary RPC.
	handler func(ctx context.Context, sendMessage func()) error
}

func (b *backend) EmptyCall(ctx context.Context, _ *testpb.Empty) (*testpb.Empty, error) {
	return &testpb.Empty{}, b.handler(ctx, func() {})
}

func (b *backend) StreamingOutputCall(_ *testpb.StreamingOutputCallRequest, stream testpb.TestService_StreamingOutputCallServer) error {
	return b.handler(stream.Context(), func() { _ = stream.Send(&testpb.StreamingOutputCallResponse{}) })
}

// startBackend installs the interceptors twice, so every test also checks that an RPC counts once.
func startBackend(tb testing.TB) *backend {
	tb.Helper()
	b := &backend{handler: func(context.Context, func()) error { return nil }}
	b.quota, b.fake = clienttest.New(tb)
	authenticateOptionally := func(ctx context.Context) (context.Context, error) {
		ctx, _ = authenticate(ctx)
		return ctx, nil
	}
	identifyWithEstimate := func(ctx context.Context, fullMethod string, message any) (client.Request, error) {
		request, err := identify(ctx, fullMethod, message)
		request.Estimate.Tokens = 100
		request.DeduplicationKey = strings.Join(metadata.ValueFromIncomingContext(ctx, "idempotency-key"), "")
		return request, err
	}
	unary, stream := quotagrpc.UnaryServerInterceptor(b.quota, identifyWithEstimate), quotagrpc.StreamServerInterceptor(b.quota, identifyWithEstimate)
	onPanic := recovery.WithRecoveryHandler(func(any) error { return status.Error(codes.Internal, "panic") })
	server := grpc.NewServer(grpc.WaitForHandlers(true),
		grpc.ChainUnaryInterceptor(recovery.UnaryServerInterceptor(onPanic), auth.UnaryServerInterceptor(authenticateOptionally), unary, unary),
		grpc.ChainStreamInterceptor(recovery.StreamServerInterceptor(onPanic), auth.StreamServerInterceptor(authenticateOptionally), stream, stream))
	testpb.RegisterTestServiceServer(server, b)
	healthv1.RegisterHealthServer(server, health.NewServer())
	listener := bufconn.Listen(64 << 10)
	go server.Serve(listener) //nolint:errcheck // It returns when stopped.
	tb.Cleanup(server.Stop)

	var err error
	b.conn, err = grpc.NewClient("passthrough:///backend", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }))
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { _ = b.conn.Close() })
	return b
}

type callFunc func(context.Context) (trailers metadata.MD, err error)

func (b *backend) callUnary(ctx context.Context) (trailers metadata.MD, err error) {
	_, err = testpb.NewTestServiceClient(b.conn).EmptyCall(ctx, &testpb.Empty{}, grpc.Trailer(&trailers))
	return trailers, err
}

func (b *backend) callStream(ctx context.Context) (trailers metadata.MD, err error) {
	stream, err := testpb.NewTestServiceClient(b.conn).StreamingOutputCall(ctx, &testpb.StreamingOutputCallRequest{}, grpc.Trailer(&trailers))
	for err == nil {
		_, err = stream.Recv()
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return trailers, err
}

// runForBothKinds runs test in a synctest bubble for a unary RPC, and again for a stream.
func runForBothKinds(t *testing.T, name string, test func(t *testing.T, b *backend, call callFunc)) {
	t.Helper()
	for kind, call := range map[string]func(*backend) callFunc{
		"unary":  func(b *backend) callFunc { return b.callUnary },
		"stream": func(b *backend) callFunc { return b.callStream },
	} {
		t.Run(kind+"/"+name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				b := startBackend(t)
				test(t, b, call(b))
			})
		})
	}
}

func withAlice(ctx context.Context) context.Context {
	return metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer alice")
}

// callModel calls a model that responds with statusCode. Like an SDK, it returns no DeniedError for a 429.
func (b *backend) callModel(ctx context.Context, statusCode int) error {
	request, _ := http.NewRequestWithContext(ctx, http.MethodPost, "http://127.0.0.1/v1/chat/completions", strings.NewReader(`{"model":"m","max_tokens":50}`))
	response, err := (&http.Client{Transport: quotahttp.Transport(b.quota, fakeProvider(statusCode))}).Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return errors.New(response.Status)
	}
	return nil
}

type fakeProvider int

func (statusCode fakeProvider) RoundTrip(*http.Request) (*http.Response, error) {
	body := io.NopCloser(strings.NewReader(`{"usage":{"prompt_tokens":20,"completion_tokens":9}}`))
	return &http.Response{StatusCode: int(statusCode), Header: http.Header{"Content-Type": {"application/json"}}, Body: body}, nil
}

// assertCalls checks the methods that the fake received, and the tokens of each.
func (b *backend) assertCalls(t *testing.T, expected string) {
	t.Helper()
	synctest.Wait()
	var calls []string
	for _, call := range b.fake.Calls() {
		calls = append(calls, fmt.Sprint(call.Method, " ", call.Usage.Tokens+call.Usage.InputTokens+call.Usage.OutputTokens))
	}
	if actual := strings.Join(calls, ", "); actual != expected {
		t.Errorf("Ration got %q, expected %q", actual, expected)
	}
}

func assertStatus(t *testing.T, err error, code codes.Code, message string) {
	t.Helper()
	if actual := status.Convert(err); actual.Code() != code || actual.Message() != message {
		t.Errorf("got %v, expected %v with %q", err, code, message)
	}
}

func TestCharges(t *testing.T) {
	errNotFound := status.Error(codes.NotFound, "no such document")
	for name, c := range map[string]struct {
		handler  func(context.Context, *backend) error
		code     codes.Code
		expected string
	}{
		"no report": {func(context.Context, *backend) error { return nil }, codes.OK, "Settle 100"},
		"an error":  {func(context.Context, *backend) error { return errNotFound }, codes.NotFound, "Refund 0"},
		"a panic":   {func(context.Context, *backend) error { panic("bug") }, codes.Internal, "Settle 100"},
		"reports and an error": {func(ctx context.Context, _ *backend) error {
			quotagrpc.Report(ctx, client.Usage{Tokens: 30})
			quotahttp.Report(ctx, client.Usage{Tokens: 4})
			return errNotFound
		}, codes.NotFound, "Settle 34"},
		"a model call": {
			func(ctx context.Context, b *backend) error { return b.callModel(ctx, http.StatusOK) },
			codes.OK, "Reserve 58, Settle 29, Settle 0",
		},
		"only a failed model call": {func(ctx context.Context, b *backend) error {
			_ = b.callModel(ctx, http.StatusInternalServerError)
			return nil
		}, codes.OK, "Reserve 58, Refund 0, Refund 0"},
		"longer than the TTL": {func(context.Context, *backend) error {
			time.Sleep(7 * time.Minute)
			return nil
		}, codes.OK, "Extend 0, Extend 0, Settle 100"},
	} {
		runForBothKinds(t, name, func(t *testing.T, b *backend, call callFunc) {
			b.handler = func(ctx context.Context, _ func()) error { return c.handler(ctx, b) }
			if _, err := call(withAlice(t.Context())); status.Code(err) != c.code {
				t.Errorf("got %v, expected %v", err, c.code)
			}
			b.assertCalls(t, "Reserve 100, "+c.expected)
		})
	}

	runForBothKinds(t, "cancelled", func(t *testing.T, b *backend, call callFunc) {
		ctx, cancel := context.WithCancel(withAlice(t.Context()))
		b.handler = func(ctx context.Context, _ func()) error {
			cancel()
			<-ctx.Done()
			return ctx.Err()
		}
		_, _ = call(ctx)
		b.assertCalls(t, "Reserve 100, Settle 100")
	})
}

func TestAStreamThatSentAMessageIsChargedDespiteAnError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := startBackend(t)
		b.handler = func(_ context.Context, sendMessage func()) error {
			sendMessage()
			return errors.New("failed")
		}
		_, _ = b.callStream(withAlice(t.Context()))
		b.assertCalls(t, "Reserve 100, Settle 100")
	})
}

func TestDenialsHaveDetailsAndNameOnlyVisibleLimits(t *testing.T) {
	for name, handler := range map[string]func(context.Context, *backend) error{
		"by the interceptor": nil,
		"of a model call":    func(ctx context.Context, b *backend) error { return b.callModel(ctx, http.StatusOK) },
		"by CheckQuota":      func(ctx context.Context, _ *backend) error { return quotagrpc.CheckQuota(ctx) },
		"wrapped by the handler": func(ctx context.Context, b *backend) error {
			_, err := b.quota.Reserve(ctx, client.Request{User: "bob"})
			return fmt.Errorf("reserving for bob: %w", err)
		},
	} {
		for limit, expectedID := range map[string]string{"daily": "daily", "hidden-budget": ""} {
			runForBothKinds(t, name+"/"+limit, func(t *testing.T, b *backend, call callFunc) {
				b.fake.SetLimits(
					&client.Limit{Name: "hidden-budget", DisplayName: "Secret", Unit: "usd", Window: "month", Max: 9},
					&client.Limit{Name: "daily", Unit: "requests", Window: "day", Visible: true, Max: 3, Used: 1, Remaining: 2})
				denial := client.DeniedError{Limit: limit, Message: "No more.", RetryAfter: time.Hour}
				if handler == nil {
					b.fake.DenyNext(denial)
				}
				b.handler = func(ctx context.Context, _ func()) error {
					b.fake.DenyNext(denial)
					return handler(ctx, b)
				}
				trailers, err := call(withAlice(t.Context()))
				assertStatus(t, err, codes.ResourceExhausted, "No more.")
				details := status.Convert(err).Details()
				if len(details) != 3 || details[0].(*errdetails.QuotaFailure).GetViolations()[0].GetQuotaId() != expectedID ||
					details[1].(*errdetails.ErrorInfo).GetReason() != "EXHAUSTED" || details[2].(*errdetails.RetryInfo).GetRetryDelay().AsDuration() != time.Hour {
					t.Errorf("the details are %v", details)
				}
				if actual := fmt.Sprint(trailers["x-quota-remaining"], trailers["x-quota-display-name"]); actual != "[2] []" {
					t.Errorf("the trailers are %v", trailers)
				}
			})
		}
	}
}

func TestTheBackendsFaultsAreNotTheCallers(t *testing.T) {
	errStaleKey := rpcerror.New(codes.Unauthenticated, "KEY_INVALID", "the key is wrong")
	for name, c := range map[string]struct {
		err      error
		expected metering.Failure
	}{
		"a stale key":             {errStaleKey, metering.Internal},
		"no price":                {fmt.Errorf("asking: %w", rpcerror.New(codes.FailedPrecondition, "NO_PRICE", "no price")), metering.Internal},
		"a full queue":            {rpcerror.New(codes.ResourceExhausted, "QUEUE_FULL", "full"), metering.Unavailable},
		"an address":              {rpcerror.NewUnreachable("no connection to ration.test:7420"), metering.Unavailable},
		"after the handler's own": {errors.Join(status.Error(codes.NotFound, "no such document"), errStaleKey), metering.Internal},
	} {
		runForBothKinds(t, name, func(t *testing.T, b *backend, call callFunc) {
			b.handler = func(context.Context, func()) error { return c.err }
			_, err := call(withAlice(t.Context()))
			assertStatus(t, err, c.expected.Code, c.expected.Message)
		})
	}

	runForBothKinds(t, "an outage", func(t *testing.T, b *backend, call callFunc) {
		b.handler = func(ctx context.Context, _ func()) error {
			b.fake.Down()
			return status.Errorf(codes.InvalidArgument, "the model failed: %v", b.callModel(ctx, http.StatusOK))
		}
		for range 2 { // The first call fails in the handler, and the second before it.
			_, err := call(withAlice(t.Context()))
			assertStatus(t, err, codes.Unavailable, metering.Unavailable.Message)
		}
	})
}

func TestOnlyHealthChecksNeedNoUser(t *testing.T) {
	runForBothKinds(t, "no user", func(t *testing.T, b *backend, call callFunc) {
		_, err := call(t.Context())
		assertStatus(t, err, codes.Unauthenticated, metering.Unidentified.Message)
		if _, err := healthv1.NewHealthClient(b.conn).Check(t.Context(), &healthv1.HealthCheckRequest{}); err != nil {
			t.Error(err)
		}
		b.assertCalls(t, "")
	})
}

func TestARepeatedRPCDoesNotRun(t *testing.T) {
	runForBothKinds(t, "repeat", func(t *testing.T, _ *backend, call callFunc) {
		ctx := metadata.AppendToOutgoingContext(withAlice(t.Context()), "idempotency-key", "k")
		_, err := call(ctx)
		assertStatus(t, err, codes.OK, "")
		_, err = call(ctx)
		assertStatus(t, err, codes.AlreadyExists, metering.Duplicate.Message)
	})
}

// BenchmarkUnaryInterceptor reports the time that the interceptor adds to a bare Reserve and Settle.
func BenchmarkUnaryInterceptor(b *testing.B) {
	quota, _ := clienttest.New(b)
	ctx, info := context.WithValue(b.Context(), userKey{}, "alice"), &grpc.UnaryServerInfo{FullMethod: "/chat.Chat/Ask"}
	request, _ := identify(ctx, info.FullMethod, nil)
	intercept := quotagrpc.UnaryServerInterceptor(quota, identify)
	var overhead time.Duration
	for b.Loop() {
		start := time.Now()
		bareErr := quota.Do(ctx, request, func(context.Context) (client.Usage, error) { return client.Usage{}, nil })
		middle := time.Now()
		_, err := intercept(ctx, nil, info, func(context.Context, any) (any, error) { return nil, nil })
		overhead += time.Since(middle) - middle.Sub(start)
		if err := errors.Join(bareErr, err); err != nil {
			b.Fatal(err)
		}
	}
	b.ReportMetric(float64(overhead.Microseconds())/float64(b.N), "added-µs/op")
}
