package client_test

import (
	"context"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthv1 "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/resolver"

	"github.com/ration/ration/client"
)

// regions has the replicas of each host. It is the client's resolver and dialer, so no socket is used.
type regions map[string][]*fakeServer

func (regions) Scheme() string                        { return "dns" }
func (regions) ResolveNow(resolver.ResolveNowOptions) {}
func (regions) Close()                                {}

// Build resolves a host to addresses such as "us:7420/+", with one "+" for each earlier replica.
func (r regions) Build(target resolver.Target, conn resolver.ClientConn, _ resolver.BuildOptions) (resolver.Resolver, error) {
	var state resolver.State
	for i := range r[target.Endpoint()] {
		state.Addresses = append(state.Addresses, resolver.Address{Addr: target.Endpoint() + "/" + strings.Repeat("+", i)})
	}
	return r, conn.UpdateState(state)
}

func (r regions) dial(ctx context.Context, address string) (net.Conn, error) {
	host, suffix, _ := strings.Cut(address, "/")
	return r[host][len(suffix)].dial(ctx, address)
}

// runWithRegions runs a test with a client that prefers the replicas us to the replica eu.
func runWithRegions(t *testing.T, usCount int, test func(t *testing.T, quota *client.Client, us []*fakeServer, eu *fakeServer)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		r := regions{"eu:7420": {newFakeServer(t)}}
		for range usCount {
			r["us:7420"] = append(r["us:7420"], newFakeServer(t))
		}
		quota, err := client.New("us:7420, eu:7420", client.WithPlaintext(),
			client.WithDialOptions(grpc.WithResolvers(r), grpc.WithContextDialer(r.dial)))
		requireNoError(t, err)
		t.Cleanup(func() { requireNoError(t, quota.Close(context.Background())) })
		test(t, quota, r["us:7420"], r["eu:7420"][0])
	})
}

func (f *fakeServer) setReady(isReady bool) {
	if isReady {
		f.setHandler(grantCall)
		f.health.SetServingStatus("", healthv1.HealthCheckResponse_SERVING)
	} else {
		f.setHandler(failWithCode(codes.Unavailable))
		f.health.SetServingStatus("", healthv1.HealthCheckResponse_NOT_SERVING)
	}
}

func TestCallsMoveToTheNextAddressAndBack(t *testing.T) {
	for name, startFault := range map[string]func(*fakeServer){
		"connections are refused":   func(f *fakeServer) { f.setNetwork(refusing) },
		"the network drops packets": func(f *fakeServer) { f.setNetwork(dropping) },
		"the replica is not ready":  func(f *fakeServer) { f.setReady(false) },
	} {
		t.Run(name, func(t *testing.T) {
			runWithRegions(t, 1, func(t *testing.T, quota *client.Client, us []*fakeServer, eu *fakeServer) {
				r := requireReserve(t, quota, aliceRequest)
				us[0].assertMethods(t, "reserve")

				startFault(us[0])
				requireNoError(t, r.SettleEstimate(t.Context()))
				time.Sleep(time.Minute)
				assertDuration(t, 0, 0, func() { requireReserve(t, quota, aliceRequest) })
				if calls := eu.assertMethods(t, "settle", "reserve"); calls[0].GetSettle().GetReservationId() != r.ID {
					t.Errorf("eu got %v, expected the reservation %s", calls[0], r.ID)
				}

				// A call that is pending during the move back is still answered.
				eu.setHandler(ignoreCall)
				waitForReserve := runInBackground(func() error {
					return getError(quota.Reserve(t.Context(), client.Request{User: "bob", Wait: time.Minute}))
				})
				pending := eu.assertMethods(t, "settle", "reserve", "reserve")[2]
				us[0].setNetwork(healthy)
				us[0].setReady(true)
				time.Sleep(5 * time.Second)
				assertDuration(t, 0, 0, func() { requireReserve(t, quota, aliceRequest) })
				eu.assertMethods(t, "settle", "reserve", "reserve")
				streams := readField(eu, &eu.streams)
				streams[0].sendResult(pending, grantCall)
				requireNoError(t, waitForReserve())
				if len(streams) != 1 || !streams[0].isHalfClosed.Load() {
					t.Errorf("eu has %d streams, expected one that is half-closed", len(streams))
				}
			})
		})
	}
}

func TestRetriesAndQueuedCallsKeepTheirIDsAcrossAddresses(t *testing.T) {
	runWithRegions(t, 1, func(t *testing.T, quota *client.Client, us []*fakeServer, eu *fakeServer) {
		eu.setReady(false)
		us[0].setHandler(failWithCode(codes.Unavailable))
		assertErrorIs(t, getError(quota.Record(t.Context(), client.Record{User: "alice"})), client.ErrQueued)
		us[0].setReady(false)
		time.Sleep(10 * time.Second)
		err := getError(quota.Status(t.Context(), "alice", nil))
		if assertErrorIs(t, err, client.ErrUnavailable); !strings.Contains(err.Error(), "us:7420: ") || strings.Count(err.Error(), "NOT_SERVING") != 2 {
			t.Errorf("got %q, expected the cause for each address", err)
		}

		eu.setReady(true)
		time.Sleep(time.Second)
		sent, delivered := readField(us[0], &us[0].calls)[0].GetRecord(), eu.assertMethods(t, "record")[0].GetRecord()
		if delivered.GetRequestId() != sent.GetRequestId() {
			t.Errorf("eu got %v, expected the request id of %v", delivered, sent)
		}
	})
}

func TestStreamsSpreadOverTheReadyReplicasOfAnAddress(t *testing.T) {
	runWithRegions(t, 3, func(t *testing.T, quota *client.Client, us []*fakeServer, eu *fakeServer) {
		us[0].setReady(false)
		for range 40 {
			requireReserve(t, quota, aliceRequest)
			for _, replica := range us {
				replica.closeConnections()
			}
		}
		us[0].assertMethods(t)
		eu.assertMethods(t)
		if first, second := len(us[1].listMethods()), len(us[2].listMethods()); first == 0 || second == 0 {
			t.Errorf("the ready replicas got %d and %d calls", first, second)
		}
	})
}

func TestNewNamesTheInvalidEntryOfAList(t *testing.T) {
	for addr, expected := range map[string]string{
		"a:1,":             "entry 2 of 2 is empty",
		"a:1, ,b:1":        "entry 2 of 3 is empty",
		"a:1,b":            `entry 2 of 2 is "b"`,
		"a:1,b:":           `entry 2 of 2 is "b:"`,
		"a:99999,b:1":      `entry 1 of 2 is "a:99999"`,
		"a:1,b c:1":        `entry 2 of 2 is "b c:1"`,
		"a:1,http://b:1":   `entry 2 of 2 is "http://b:1"`,
		"dns:///a:1,b:1":   `entry 1 of 2 is "dns:///a:1"`,
		"http://a:1,b:1":   "host:port",
		"[::1]:1,::1:7420": `entry 2 of 2 is "::1:7420"`,
	} {
		if _, err := client.New(addr); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("%q: got %v, expected %q", addr, err, expected)
		}
	}
}
