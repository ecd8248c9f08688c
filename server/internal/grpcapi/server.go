// Package grpcapi implements QuotaService and AdminService, and the gRPC server on which
// they run. A handler converts its request into a call for the engine or a query for the
// store, and converts the result or the error back. Package httpapi serves the same
// handlers as JSON.
//
// A request passes through the interceptors in server.go; authorize.go has the roles.
// quota.go converts the messages
// of QuotaService, both for the unary methods and for the stream in stream.go.
package grpcapi

import (
	"context"
	"crypto/tls"
	"log/slog"
	"runtime/debug"
	"strings"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/logging"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/selector"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/encoding"
	protocodec "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/reflection"
	"google.golang.org/protobuf/proto"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/apikey"
)

const (
	// MaxMessageBytes is the largest request. It is 4 KiB above the documented 1 MiB, so that
	// a policy of 1 MiB fits, and a slightly larger one gets an error that names the field.
	MaxMessageBytes = 1<<20 + 4<<10

	// Static flow-control windows avoid the pings with which gRPC estimates their size.
	streamWindowBytes     = 1 << 20
	connectionWindowBytes = 4 << 20
	// A unary call blocks its goroutine until the commit, so reusing the goroutines' grown
	// stacks takes about as many workers as a batch has calls.
	streamWorkerCount    = 256
	maxConcurrentStreams = 4096

	// Stop and GracefulStop wait for connections that are still in their handshake, by
	// default for two minutes.
	handshakeTimeout = 5 * time.Second
)

var errShuttingDown = NewError(codes.Unavailable, "SHUTTING_DOWN", "the server is shutting down")

// NewServer returns a server with reflection, on which every method except the health
// checks needs a key. tlsConfig is nil for plaintext. Close stopping before GracefulStop.
//
// A connection gets GOAWAY after maxConnectionAge, unless that is zero, so that its client
// reconnects through the load balancer. Calls and streams that have started continue.
func NewServer(keys apikey.Keys, tlsConfig *tls.Config, maxConnectionAge time.Duration, log *slog.Logger, stopping <-chan struct{}) *grpc.Server {
	logger := logging.LoggerFunc(func(ctx context.Context, level logging.Level, message string, fields ...any) {
		log.Log(ctx, slog.Level(level), message, fields...)
	})
	onFinish := logging.WithLogOnEvents(logging.FinishCall)
	// The history already records quota calls, and a log line for each would halve their rate.
	isLogged := selector.MatchFunc(func(ctx context.Context, call interceptors.CallMeta) bool {
		return call.Service == rationv1.AdminService_ServiceDesc.ServiceName || log.Enabled(ctx, slog.LevelDebug)
	})
	onPanic := recovery.WithRecoveryHandlerContext(func(ctx context.Context, p any) error { return HandlePanic(ctx, log, p) })

	options := []grpc.ServerOption{
		grpc.ChainUnaryInterceptor(
			selector.UnaryServerInterceptor(logging.UnaryServerInterceptor(logger, onFinish), isLogged),
			newUnaryAuthorizer(keys),
			recovery.UnaryServerInterceptor(onPanic)),
		grpc.ChainStreamInterceptor(
			selector.StreamServerInterceptor(logging.StreamServerInterceptor(logger, onFinish), isLogged),
			newStreamAuthorizer(keys),
			newShutdownInterceptor(stopping),
			recovery.StreamServerInterceptor(onPanic)),
		grpc.ForceServerCodecV2(lenientCodec{encoding.GetCodecV2(protocodec.Name)}),
		grpc.ConnectionTimeout(handshakeTimeout),
		grpc.MaxRecvMsgSize(MaxMessageBytes),
		grpc.StaticStreamWindowSize(streamWindowBytes),
		grpc.StaticConnWindowSize(connectionWindowBytes),
		grpc.NumStreamWorkers(streamWorkerCount),
		grpc.MaxConcurrentStreams(maxConcurrentStreams),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: 30 * time.Second, Timeout: 10 * time.Second, MaxConnectionAge: maxConnectionAge}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second, PermitWithoutStream: true}),
	}
	if tlsConfig != nil {
		options = append(options, grpc.Creds(credentials.NewTLS(tlsConfig)))
	}
	server := grpc.NewServer(options...)
	reflection.Register(server)
	return server
}

// newShutdownInterceptor ends the streams of the health and reflection services when
// stopping is closed. Their clients may never close them, and GracefulStop waits for
// every stream.
func newShutdownInterceptor(stopping <-chan struct{}) grpc.StreamServerInterceptor {
	return func(service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		if !strings.HasPrefix(info.FullMethod, "/grpc.") {
			return handler(service, stream)
		}
		done := make(chan error, 1)
		go func() { done <- handler(service, stream) }() // The handler returns once its stream has ended.
		select {
		case err := <-done:
			return err
		case <-stopping:
			return errShuttingDown
		}
	}
}

// HandlePanic logs a value that was recovered from a handler, and returns the error for the caller.
func HandlePanic(ctx context.Context, log *slog.Logger, recovered any) error {
	log.ErrorContext(ctx, "a handler panicked", "panic", recovered, "stack", string(debug.Stack()))
	return NewError(codes.Internal, "INTERNAL", "the server failed: see its log")
}

// lenientCodec is the protobuf codec, with [unmarshalLeniently] as its fallback.
type lenientCodec struct{ encoding.CodecV2 }

func (c lenientCodec) Unmarshal(data mem.BufferSlice, v any) error {
	err := c.CodecV2.Unmarshal(data, v)
	if message, ok := v.(proto.Message); ok && err != nil && unmarshalLeniently(data.Materialize(), message) == nil {
		return nil
	}
	return err
}
