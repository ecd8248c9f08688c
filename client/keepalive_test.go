package client_test

import (
	"context"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

func TestKeepAliveEnds(t *testing.T) {
	for name, c := range map[string]struct {
		end      func(r *client.Reservation, f *fakeServer, stop func())
		expected []string
	}{
		"when stopped": {func(_ *client.Reservation, _ *fakeServer, stop func()) { stop() }, []string{"extend", "extend"}},
		"when closed":  {func(r *client.Reservation, _ *fakeServer, _ func()) { _ = r.Refund(context.Background()) }, []string{"extend", "extend", "refund"}},
		"when it has expired": {func(_ *client.Reservation, f *fakeServer, _ func()) {
			f.setHandler(failWithCode(codes.FailedPrecondition))
		}, []string{"extend", "extend", "extend"}},
	} {
		t.Run(name, func(t *testing.T) {
			runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
				r := quota.Resume("r")
				stop := r.KeepAlive()
				f.assertMethods(t, "extend", "extend") // One reads the TTL, and one renews it.
				c.end(r, f, stop)
				time.Sleep(time.Hour)
				f.assertMethods(t, c.expected...)
			})
		})
	}
}

func TestKeepAliveContinuesAfterAnOutage(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		defer requireReserve(t, quota, client.Request{User: "alice", TTL: time.Minute}).KeepAlive()()
		f.setNetwork(refusing)
		time.Sleep(50 * time.Second)
		f.setNetwork(healthy)
		time.Sleep(2 * time.Second)
		f.assertMethods(t, "reserve", "extend")
	})
}

func TestKeepAliveRenewsSoonAfterAnyFault(t *testing.T) {
	faults := map[string]func(*fakeServer){
		"connections are refused":   func(f *fakeServer) { f.setNetwork(refusing) },
		"the network drops packets": func(f *fakeServer) { f.setNetwork(dropping) },
		"Postgres is unavailable":   func(f *fakeServer) { f.setHandler(failWithCode(codes.Unavailable)) },
	}
	for name, fault := range serviceFaults {
		faults[name] = func(f *fakeServer) { f.setHandler(fault) }
	}
	for name, startFault := range faults {
		t.Run(name, func(t *testing.T) {
			delay := 1200 * ms
			if name == "the network drops packets" {
				delay = 3700 * ms // the dial in progress must time out first
			}
			for duration := 6 * time.Second; duration < 10*time.Second; duration += 400 * ms {
				runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
					defer requireReserve(t, quota, client.Request{User: "alice", TTL: 3 * time.Second}).KeepAlive()()
					startFault(f)
					time.Sleep(duration)
					f.setNetwork(healthy)
					f.setHandler(grantCall)
					callCount := len(f.listMethods())
					time.Sleep(delay)
					if len(f.listMethods()) == callCount {
						t.Errorf("no Extend within %v of a fault of %v", delay, duration)
					}
				})
			}
		})
	}
}

func TestKeepAliveOfAResumedReservationUsesItsTTL(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		defer quota.Resume("r").KeepAlive()()
		time.Sleep(grantedTTL / 2)
		calls := f.assertMethods(t, "extend", "extend", "extend")
		assertProtoEqual(t, calls[0].GetExtend(), &rationv1.ExtendRequest{ReservationId: "r"})
		for _, call := range calls[1:] {
			if ttl := call.GetExtend().GetTtl().AsDuration(); ttl != grantedTTL {
				t.Errorf("renewed for %v, expected %v", ttl, grantedTTL)
			}
		}
	})
}

func TestKeepAliveOfADuplicateReserveRenewsBeforeItsExpiry(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		// The fake's expires_at has passed, as if an earlier attempt had used up the TTL.
		defer requireReserve(t, quota, client.Request{User: "alice", ID: "q", TTL: time.Minute}).KeepAlive()()
		f.assertMethods(t, "reserve", "extend")
	})
}
