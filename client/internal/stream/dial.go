package stream

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/ration/ration/client/internal/rpcerror"
	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/failover"
	"github.com/ration/ration/internal/loopback"
	"github.com/ration/ration/internal/sleep"
)

const (
	connectTimeout = 3 * time.Second
	// A fixed flow-control window avoids the pings with which gRPC estimates bandwidth.
	windowBytes = 4 << 20
	// A batch of results lists every limit of every call, so it can be large.
	maxResponseBytes    = 256 << 20
	randomReplicaConfig = `{"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": true}}]}`
)

// Dialer opens each stream on a new connection. So the target is resolved again, new
// replicas get their share of clients even behind a TCP load balancer, and an unresponsive
// connection can be dropped, which gRPC would take over 10 s to do.
type Dialer struct {
	Targets   []string // in order of preference
	Key       string
	TLS       *tls.Config // if nil, a loopback target uses plaintext
	Plaintext bool
	Options   []grpc.DialOption
}

// stream is one Multiplex RPC and its connection.
type stream struct {
	ctx      context.Context
	cancel   context.CancelCauseFunc
	conn     *grpc.ClientConn
	rpc      rationv1.QuotaService_MultiplexClient
	openedAt time.Time
	// targetIndex is the index in Dialer.Targets of the connection's target.
	targetIndex int

	// mux.mu guards these fields.
	pending      map[uint64]*attempt
	cancelIDs    []uint64 // not yet sent
	hasResponded bool
	needsPing    bool
	isHalfClosed bool
	idleTicks    int // ticks with pending attempts since the last response
}

// ValidateTargets checks Targets and Options without connecting.
func (d *Dialer) ValidateTargets() error {
	for _, target := range d.Targets {
		if target == "" || strings.HasPrefix(target, "http://") || strings.HasPrefix(target, "https://") {
			return errors.New("expected the host:port of the gRPC listener, such as 127.0.0.1:7420")
		}
		conn, err := d.newClientConn(target)
		if err != nil {
			return err
		}
		_ = conn.Close() // Only a second Close fails.
	}
	return nil
}

func (d *Dialer) newClientConn(target string, options ...grpc.DialOption) (*grpc.ClientConn, error) {
	security := credentials.NewTLS(d.TLS)
	if d.Plaintext || d.TLS == nil && isLocalTarget(target) {
		security = insecure.NewCredentials()
	}
	return grpc.NewClient(target, slices.Concat([]grpc.DialOption{
		grpc.WithTransportCredentials(security),
		grpc.WithDisableServiceConfig(),
		grpc.WithDefaultServiceConfig(randomReplicaConfig),
		grpc.WithStaticStreamWindowSize(windowBytes),
		grpc.WithStaticConnWindowSize(windowBytes),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxResponseBytes)),
		// The multiplexer does not ping a stream that is idle or draining, so gRPC does.
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 5 * time.Second}),
	}, options, d.Options)...)
}

// isLocalTarget reports whether a gRPC target is certain to be on this machine.
func isLocalTarget(target string) bool {
	address := strings.TrimPrefix(strings.TrimPrefix(target, "dns:///"), "passthrough:///")
	host, _, err := net.SplitHostPort(address)
	hasEmptyHost := err == nil && host == "" // gRPC reads that as localhost.
	return strings.HasPrefix(target, "unix:/") || loopback.IsLocalAddress(address) || hasEmptyHost
}

// openStream returns a stream that lasts until ctx ends or the stream is cancelled.
func (d *Dialer) openStream(ctx context.Context) (*stream, error) {
	conn, targetIndex, err := d.connect(ctx)
	if err != nil {
		return nil, cmp.Or(context.Cause(ctx), rpcerror.NewUnreachable(status.Convert(err).Message()))
	}
	return d.startStream(ctx, conn, targetIndex)
}

// connect returns a connection and the index of its target. A single target needs no health check.
func (d *Dialer) connect(ctx context.Context) (*grpc.ClientConn, int, error) {
	if len(d.Targets) == 1 {
		conn, err := d.newClientConn(d.Targets[0])
		return conn, 0, err
	}
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	return failover.List{Addresses: d.Targets, NewConn: d.newClientConn}.Connect(ctx)
}

// openPreferredStream waits until a target before that of current is ready, and opens a stream
// to it as openStream does. It returns nil if current ends first.
func (d *Dialer) openPreferredStream(ctx context.Context, current *stream) *stream {
	preferred := failover.List{Addresses: d.Targets[:current.targetIndex], NewConn: d.newClientConn}
	for current.ctx.Err() == nil {
		if conn, targetIndex, err := preferred.WaitForReady(current.ctx); err == nil {
			if s, err := d.startStream(ctx, conn, targetIndex); err == nil {
				return s
			}
		}
		sleep.For(current.ctx, RetryPeriod)
	}
	return nil
}

// startStream starts the RPC on conn, which the stream then owns.
func (d *Dialer) startStream(ctx context.Context, conn *grpc.ClientConn, targetIndex int) (_ *stream, err error) {
	if d.Key != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+d.Key)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	s := &stream{ctx: ctx, cancel: cancel, conn: conn, openedAt: time.Now(), targetIndex: targetIndex, pending: map[uint64]*attempt{}}
	defer time.AfterFunc(connectTimeout, func() {
		cancel(rpcerror.NewUnreachable("no connection to " + d.Targets[targetIndex] + " within " + connectTimeout.String()))
	}).Stop()
	if s.rpc, err = rationv1.NewQuotaServiceClient(conn).Multiplex(ctx); err != nil {
		return nil, s.close(err)
	}
	return s, nil
}

// close releases a stream that ended with err, and returns the error for its calls.
func (s *stream) close(err error) error {
	switch {
	case errors.Is(err, io.EOF):
		err = rpcerror.NewUnreachable("the server ended the stream")
	case !isStreamRejected(err):
		err = rpcerror.NewUnreachable(status.Convert(err).Message())
	case rpcerror.GetReason(err) == "": // A proxy or another service rejected it.
		err = rpcerror.New(status.Code(err), "STREAM_REJECTED", status.Convert(err).Message())
	}
	s.cancel(err)      // An earlier cause takes precedence.
	_ = s.conn.Close() // Only a second Close fails.
	return context.Cause(s.ctx)
}

// isStreamRejected reports whether a server rejected the stream, which is not an outage.
func isStreamRejected(err error) bool {
	code := status.Code(err)
	return rpcerror.IsKeyRejected(err) || code == codes.Unimplemented || code == codes.ResourceExhausted
}
