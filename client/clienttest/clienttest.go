// Package clienttest provides a real [client.Client] connected to an in-process
// fake of Ration. It needs no server, database or network, and works inside a
// [testing/synctest] bubble.
//
// The fake grants every request unless [Fake.DenyNext] was called, and enforces no limits.
package clienttest

import (
	"context"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/test/bufconn"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// By default a gRPC server disconnects a client that pings as often as Ration's does.
var allowAllPings = keepalive.EnforcementPolicy{MinTime: 1, PermitWithoutStream: true}

// Fake is the server of a test's client. It is safe for concurrent use.
type Fake struct {
	client *client.Client
	server *grpc.Server

	mu           sync.Mutex
	isDown       bool
	denials      []client.DeniedError
	limits       []*client.Limit
	calls        []Call
	reserveCount int // numbers the ids
	reservations map[string]*reservation
	byRequest    map[requestKey]*reservation
}

// New returns a client and its fake server. Both are closed when the test ends.
func New(tb testing.TB, options ...client.Option) (*client.Client, *Fake) {
	tb.Helper()
	quota, fake, err := Start(options...)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() {
		if err := fake.Close(); err != nil {
			tb.Error(err)
		}
	})
	return quota, fake
}

// Start is [New] for code without a testing.TB, such as an example. The caller must close the fake.
func Start(options ...client.Option) (*client.Client, *Fake, error) {
	listener := bufconn.Listen(64 << 10)
	dial := grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
		return listener.DialContext(ctx)
	})
	quota, err := client.New("passthrough:///localhost", append(slices.Clip(options), client.WithDialOptions(dial))...)
	if err != nil {
		return nil, nil, err
	}
	fake := &Fake{
		client:       quota,
		server:       grpc.NewServer(grpc.WaitForHandlers(true), grpc.KeepaliveEnforcementPolicy(allowAllPings)),
		reservations: map[string]*reservation{},
		byRequest:    map[requestKey]*reservation{},
	}
	rationv1.RegisterQuotaServiceServer(fake.server, service{fake: fake})
	go fake.server.Serve(listener) //nolint:errcheck // it returns when stopped
	return quota, fake, nil
}

// Close ends any outage, waits for the client's queued calls, and closes the client and the fake.
func (f *Fake) Close() error {
	defer f.server.Stop()
	f.Up()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	return f.client.Close(ctx)
}

// DenyNext denies the next Reserve, or Extend of an estimate, with denial. Several
// denials are used in order. Reason and Message default to those of an exhausted
// limit, and Limits to those of SetLimits.
func (f *Fake) DenyNext(denial client.DeniedError) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.denials = append(f.denials, denial)
}

// SetLimits sets the limits that every response reports. The fake does not update
// their amounts.
func (f *Fake) SetLimits(limits ...*client.Limit) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.limits = limits
}

// Down starts an outage. As in a real one, the client retries for a second
// before its calls fail with [client.ErrUnavailable], or [client.ErrQueued].
func (f *Fake) Down() { f.setDown(true) }

// Up ends an outage. The client's queued calls arrive shortly afterwards; closing
// the client waits for them.
func (f *Fake) Up() { f.setDown(false) }

func (f *Fake) setDown(isDown bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.isDown = isDown
}

// Calls returns the calls received so far in order, except those during an outage.
func (f *Fake) Calls() []Call {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clone(f.calls)
}

// Method names an RPC.
type Method string

// The methods of a [Call].
const (
	Reserve Method = "Reserve"
	Settle  Method = "Settle"
	Refund  Method = "Refund"
	Extend  Method = "Extend"
	Abandon Method = "Abandon"
	Record  Method = "Record"
	Status  Method = "Status"

	GetReservation Method = "GetReservation"
)

// Call is one call that the fake received.
type Call struct {
	Method Method
	// User, Labels, Metadata, RequestID and ParentID are the request's. For Settle, Refund,
	// Extend, Abandon and GetReservation they are those of the reservation.
	User      string
	Labels    map[string]string
	Metadata  map[string]string
	RequestID string
	ParentID  string
	// ReservationID is the reservation that the call created or referred to.
	ReservationID string
	// Usage is the estimate of a Reserve or Extend, or what a Settle or Record
	// charged. For a Settle of the estimate it is the estimate, marked Estimated.
	Usage client.Usage

	TTL        time.Duration
	Wait       time.Duration
	Latency    time.Duration
	Overloaded bool
	// Denied says that the call was denied through DenyNext.
	Denied bool
	// Err is the error that the fake returned, such as for a Refund
	// after a Settle. Such a call changed nothing.
	Err error
}
