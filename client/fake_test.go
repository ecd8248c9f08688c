package client_test

import (
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health"
	healthv1 "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// fakeServer is a scripted server and the network to it. Its tests run in a synctest
// bubble, where time passes only when everything is blocked.
type fakeServer struct {
	rationv1.UnimplementedQuotaServiceServer
	listener *bufconn.Listener
	server   *grpc.Server
	health   *health.Server

	mu         sync.Mutex
	handler    handler
	key        string
	network    network
	conns      []*faultyConn
	dials      []string
	streams    []*fakeStream
	calls      []*rationv1.Call
	batchCount int
	cancels    []uint64
	lost       []client.Lost
}

// handler returns the result of a call, or nil to send no response.
type handler func(*rationv1.Call) *rationv1.Result

type network int

const (
	healthy  network = iota
	refusing         // open connections are closed, and new ones are refused
	dropping         // the client's writes are dropped, and dials block
)

// runInBubble runs a test in a synctest bubble, with a client of a new fakeServer.
func runInBubble(t *testing.T, test func(*testing.T, *client.Client, *fakeServer), options ...client.Option) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		f := newFakeServer(t)
		test(t, f.newClient(t, "localhost", options...), f)
	})
}

func newFakeServer(t *testing.T, options ...grpc.ServerOption) *fakeServer {
	t.Helper()
	f := &fakeServer{listener: bufconn.Listen(1 << 20), health: health.NewServer(), handler: grantCall}
	f.server = grpc.NewServer(append(options, grpc.MaxRecvMsgSize(1<<20), grpc.WaitForHandlers(true),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second}))...)
	rationv1.RegisterQuotaServiceServer(f.server, f)
	healthv1.RegisterHealthServer(f.server, f.health)
	go func() { _ = f.server.Serve(f.listener) }()
	t.Cleanup(f.server.Stop)
	return f
}

func (f *fakeServer) newClient(t *testing.T, host string, options ...client.Option) *client.Client {
	t.Helper()
	onLost := func(l client.Lost) { f.runLocked(func() { f.lost = append(f.lost, l) }) }
	options = append([]client.Option{client.WithOnLost(onLost), client.WithDialOptions(grpc.WithContextDialer(f.dial))}, options...)
	quota, err := client.New("passthrough:///"+host, options...)
	requireNoError(t, err)
	t.Cleanup(func() { _ = quota.Close(context.Background()) })
	return quota
}

func (f *fakeServer) runLocked(fn func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	fn()
}

// readField returns a field of f once all other goroutines are blocked.
func readField[T any](f *fakeServer, field *T) (value T) {
	synctest.Wait()
	f.runLocked(func() { value = *field })
	return value
}

func (f *fakeServer) setHandler(handle handler) { f.runLocked(func() { f.handler = handle }) }

// setHandlerForNext uses handle for the next callCount calls, and grants those after them.
func (f *fakeServer) setHandlerForNext(callCount int64, handle handler) {
	var seen atomic.Int64
	f.setHandler(func(call *rationv1.Call) *rationv1.Result {
		if seen.Add(1) <= callCount {
			return handle(call)
		}
		return grantCall(call)
	})
}

// listMethods returns the method of each call received, such as "reserve".
func (f *fakeServer) listMethods() []string {
	var names []string
	for _, call := range readField(f, &f.calls) {
		msg := call.ProtoReflect()
		names = append(names, string(msg.WhichOneof(msg.Descriptor().Oneofs().Get(0)).Name()))
	}
	return names
}

func (f *fakeServer) assertMethods(t *testing.T, expected ...string) []*rationv1.Call {
	t.Helper()
	if actual := f.listMethods(); !slices.Equal(actual, expected) {
		t.Fatalf("the server got %v, expected %v", actual, expected)
	}
	return readField(f, &f.calls)
}

func (f *fakeServer) assertLostCount(t *testing.T, expected int) []client.Lost {
	t.Helper()
	lost := readField(f, &f.lost)
	if len(lost) != expected {
		t.Fatalf("lost %+v, expected %d", lost, expected)
	}
	return lost
}

func (f *fakeServer) setNetwork(state network) {
	synctest.Wait()
	f.runLocked(func() {
		f.network = state
		for _, l := range f.conns {
			switch state {
			case refusing:
				_ = l.Close()
			case dropping:
				l.dropsWrites.Store(true)
			case healthy:
			}
		}
	})
	synctest.Wait()
}

// closeConnections closes all open connections.
func (f *fakeServer) closeConnections() {
	synctest.Wait()
	f.runLocked(func() {
		for _, l := range f.conns {
			_ = l.Close()
		}
	})
}

func (f *fakeServer) dial(ctx context.Context, addr string) (net.Conn, error) {
	var state network
	f.runLocked(func() { state, f.dials = f.network, append(f.dials, addr) })
	switch state {
	case refusing:
		return nil, errors.New("connection refused")
	case dropping:
		<-ctx.Done()
		return nil, ctx.Err()
	case healthy:
	}
	conn, err := f.listener.DialContext(ctx)
	if err != nil {
		return nil, err
	}
	l := &faultyConn{Conn: conn}
	f.runLocked(func() { f.conns = append(f.conns, l) })
	return l, nil
}

// faultyConn is a connection that can drop the client's writes.
type faultyConn struct {
	net.Conn
	dropsWrites atomic.Bool
}

func (l *faultyConn) Write(p []byte) (int, error) {
	if l.dropsWrites.Load() {
		return len(p), nil
	}
	return l.Conn.Write(p)
}

type fakeStream struct {
	rpc          rationv1.QuotaService_MultiplexServer
	sendLock     chan struct{} // a lock on which synctest recognizes a goroutine as blocked
	isHalfClosed atomic.Bool
}

func (s *fakeStream) sendResponse(msg *rationv1.MultiplexResponse) {
	s.sendLock <- struct{}{}
	_ = s.rpc.Send(msg)
	<-s.sendLock
}

// sendResult responds to a call for which the handler returned nil.
func (s *fakeStream) sendResult(call *rationv1.Call, handle handler) {
	result := handle(call)
	result.Id = call.GetId()
	s.sendResponse(&rationv1.MultiplexResponse{Results: []*rationv1.Result{result}})
	synctest.Wait()
}

func (f *fakeServer) Multiplex(rpc rationv1.QuotaService_MultiplexServer) error {
	s := &fakeStream{rpc: rpc, sendLock: make(chan struct{}, 1)}
	var key string
	f.runLocked(func() { key, f.streams = f.key, append(f.streams, s) })
	if actual := metadata.ValueFromIncomingContext(rpc.Context(), "authorization"); key != "" && !slices.Equal(actual, []string{"Bearer " + key}) {
		return status.Error(codes.Unauthenticated, "the key is wrong")
	}
	for {
		batch, err := rpc.Recv()
		if errors.Is(err, io.EOF) {
			s.isHalfClosed.Store(true)
			<-rpc.Context().Done() // The test may still call sendResult.
			return nil
		} else if err != nil {
			return err
		}
		isPing := len(batch.GetCalls()) == 0 && len(batch.GetCancel()) == 0
		if results := f.handleBatch(batch); isPing || len(results) > 0 {
			s.sendResponse(&rationv1.MultiplexResponse{Results: results})
		}
	}
}

func (f *fakeServer) handleBatch(batch *rationv1.MultiplexRequest) (results []*rationv1.Result) {
	var handle handler
	f.runLocked(func() {
		handle = f.handler
		f.batchCount++
		f.calls = append(f.calls, batch.GetCalls()...)
		f.cancels = append(f.cancels, batch.GetCancel()...)
	})
	for _, call := range batch.GetCalls() {
		if result := handle(call); result != nil {
			result.Id = call.GetId()
			results = append(results, result)
		}
	}
	return results
}
