package server_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	healthv1 "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	reflectionv1 "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/status"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/netfault"
	"github.com/ration/ration/internal/testing/rationtest"
	"github.com/ration/ration/server"
)

// These tests cover shutdown, and how callers move to new replicas.

func TestIdleStreamsDoNotDelayShutdown(t *testing.T) {
	s := newScenario(t, dailyAndBudgetPolicy)
	conn := s.Dial(0, rationtest.CallerKey)
	watch, err := healthv1.NewHealthClient(conn).Watch(t.Context(), &healthv1.HealthCheckRequest{})
	s.requireNoError(err)
	s.requireNoError(getError(watch.Recv()))
	reflection, err := reflectionv1.NewServerReflectionClient(conn).ServerReflectionInfo(t.Context())
	s.requireNoError(err)
	s.requireNoError(reflection.Send(&reflectionv1.ServerReflectionRequest{MessageRequest: &reflectionv1.ServerReflectionRequest_ListServices{}}))
	s.requireNoError(getError(reflection.Recv()))
	idleConn, err := net.Dial("tcp", s.Replicas[0].GetGRPCAddr())
	s.requireNoError(err)
	defer idleConn.Close()
	s.requireNoError(getError(idleConn.Read(make([]byte, 1)))) // The server has begun its handshake.

	stopped := runInBackground(func() error { s.Replicas[0].Shutdown(t.Context()); return nil })
	s.WaitUntil("the replica has stopped", func() bool { return len(stopped) > 0 })
	if _, err := reflection.Recv(); status.Code(err) != codes.Unavailable {
		t.Errorf("the reflection stream ended with %v", err)
	}
}

// replicaResolver resolves to the addresses that it holds at the time, as DNS does.
type replicaResolver struct {
	atomic.Pointer[[]resolver.Address]
}

func (*replicaResolver) Scheme() string { return "replicas" }

func (*replicaResolver) ResolveNow(resolver.ResolveNowOptions) {}

func (*replicaResolver) Close() {}

func (r *replicaResolver) Build(_ resolver.Target, conn resolver.ClientConn, _ resolver.BuildOptions) (resolver.Resolver, error) {
	return r, conn.UpdateState(resolver.State{Addresses: *r.Load()})
}

func TestDeploySpreadsClientsOverTheNewReplicas(t *testing.T) {
	s := newScenario(t, buildDailyPolicy("requests", "unlimited"))
	var addresses replicaResolver
	addresses.Store(&[]resolver.Address{{Addr: s.Replicas[0].GetGRPCAddr()}})
	var (
		callers       sync.WaitGroup
		responseCount atomic.Int64
		stop          atomic.Bool
	)
	defer callers.Wait()
	defer stop.Store(true)
	const clients = 24 // All pick the same one of two replicas once in eight million runs.
	for range clients {
		c, err := client.New("replicas:///", client.WithKey(rationtest.CallerKey), client.WithPlaintext(),
			client.WithTimeout(time.Minute), client.WithDialOptions(grpc.WithResolvers(&addresses)))
		s.requireNoError(err)
		call := func() error {
			defer responseCount.Add(1)
			return c.Do(t.Context(), client.Request{User: "alice"}, func(context.Context) (client.Usage, error) { return client.Usage{}, nil })
		}
		s.requireNoError(call())
		callers.Go(func() {
			for err == nil && !stop.Load() {
				err = call()
			}
			if closeErr := c.Close(t.Context()); err != nil || closeErr != nil {
				t.Error(err, closeErr)
			}
		})
	}

	var next []resolver.Address
	for _, name := range []string{"new-1", "new-2"} {
		n := s.addNamedReplica(name)
		next = append(next, resolver.Address{Addr: s.Replicas[n].GetGRPCAddr()})
	}
	addresses.Store(&next)
	s.Replicas[0].Shutdown(t.Context())
	s.WaitUntil("both new replicas serve", func() bool { return s.Query("SELECT count(DISTINCT caller) FROM ration.ledger") == "3" })
	stop.Store(true)
	callers.Wait()
	s.AssertRows("SELECT state, count(*) FROM ration.ledger GROUP BY 1", fmt.Sprint("settled|", responseCount.Load()))
}

// startReplicasWithMaxConnectionAge starts a replica with a short MaxConnectionAge, and a second
// replica that records its calls under the key name "second".
func startReplicasWithMaxConnectionAge(t *testing.T) *scenario {
	t.Helper()
	s := &scenario{t: t, Service: rationtest.Start(t, "limits: {all: {unit: tokens, window: day, max: 1000000000}}",
		func(c *server.Config) { c.MaxConnectionAge = 200 * time.Millisecond })}
	s.addNamedReplica("second")
	return s
}

// reserveUntilSecondReplicaResponds fails the test if any call fails meanwhile.
func (s *scenario) reserveUntilSecondReplicaResponds(reserve func() error) {
	s.t.Helper()
	s.WaitUntil("a call reaches the second replica", func() bool {
		s.requireNoError(reserve())
		return s.Query("SELECT count(*) FROM ration.ledger WHERE caller = 'second'") != "0"
	})
}

func TestUnaryCallersMoveToANewReplicaAndStreamsSurvive(t *testing.T) {
	t.Parallel()
	s := startReplicasWithMaxConnectionAge(t)
	balancer, err := netfault.Listen(t.Context(), s.Replicas[0].GetGRPCAddr())
	s.requireNoError(err)
	defer balancer.Close()
	conn, err := grpc.NewClient(balancer.Addr(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	s.requireNoError(err)
	defer conn.Close()
	quota := rationv1.NewQuotaServiceClient(conn)
	ctx := metadata.AppendToOutgoingContext(t.Context(), "authorization", "Bearer "+rationtest.CallerKey)
	stream, err := quota.Multiplex(ctx)
	s.requireNoError(err)

	balancer.SetTarget(s.Replicas[1].GetGRPCAddr())
	s.reserveUntilSecondReplicaResponds(func() error { return getError(quota.Reserve(ctx, newTenTokenReserve("alice", ""))) })

	call := newReserveCall(newTenTokenReserve("bob", ""))
	s.requireNoError(stream.Send(&rationv1.MultiplexRequest{Calls: []*rationv1.Call{call}}))
	s.requireNoError(getError(stream.Recv()))
	s.AssertRows("SELECT caller FROM ration.ledger WHERE user_id = 'bob'", "backend")
}

func TestHTTPCallersMoveToANewReplica(t *testing.T) {
	t.Parallel()
	s := startReplicasWithMaxConnectionAge(t)
	balancer, err := netfault.Listen(t.Context(), s.Replicas[0].GetHTTPAddr())
	s.requireNoError(err)
	defer balancer.Close()
	transport := new(http.Transport)
	defer transport.CloseIdleConnections()
	reserve := func() error {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "http://"+balancer.Addr()+"/v1/reserve",
			strings.NewReader(`{"user": "alice", "estimate": {"tokens": 1}}`))
		s.requireNoError(err)
		request.Header.Set("Authorization", "Bearer "+rationtest.CallerKey)
		response, err := transport.RoundTrip(request)
		s.requireNoError(err)
		defer response.Body.Close()
		return getError(io.Copy(io.Discard, response.Body)) // An unread body would close the connection.
	}
	s.requireNoError(reserve())
	balancer.SetTarget(s.Replicas[1].GetHTTPAddr())
	s.reserveUntilSecondReplicaResponds(reserve)
}
