package client_test

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/keepalive"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

const ms = time.Millisecond

func TestUnavailableIsRetriedWithTheSameID(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setHandlerForNext(2, failWithCode(codes.Unavailable))
		requireReserve(t, quota, aliceRequest)
		calls := f.assertMethods(t, "reserve", "reserve", "reserve")
		assertProtoEqual(t, calls[2].GetReserve(), calls[0].GetReserve())
	})
}

func TestARetryOnANewStreamSendsTheRemainingWait(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setHandlerForNext(1, ignoreCall)
		done := runInBackground(func() error {
			return getError(quota.Reserve(t.Context(), client.Request{User: "alice", Wait: time.Minute}))
		})
		time.Sleep(40 * time.Second)
		f.closeConnections()
		requireNoError(t, done())
		calls := f.assertMethods(t, "reserve", "reserve")
		first, second := calls[0].GetReserve(), calls[1].GetReserve()
		if second.GetRequestId() != first.GetRequestId() || second.GetWait().AsDuration().Round(time.Second) != 20*time.Second {
			t.Errorf("%v was retried as %v", first, second)
		}
	})
}

func TestAWaitingCallSucceedsAcrossARollingRestart(t *testing.T) {
	for name, stop := range map[string]func(*fakeServer){
		"killed": (*fakeServer).closeConnections,
		"shut down": func(f *fakeServer) {
			calls := readField(f, &f.calls)
			streams := readField(f, &f.streams)
			streams[len(streams)-1].sendResult(calls[len(calls)-1], failWithReason(codes.Unavailable, "SHUTTING_DOWN"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
				f.setHandlerForNext(2, ignoreCall)
				done := runInBackground(func() error {
					return getError(quota.Reserve(t.Context(), client.Request{User: "alice", Wait: time.Minute}))
				})
				time.Sleep(100 * ms)
				stop(f)
				time.Sleep(20 * time.Second)
				stop(f)
				requireNoError(t, done())
			})
		})
	}
}

func TestEveryCallHasADeadline(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setHandler(ignoreCall)
		long, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		for _, ctx := range []context.Context{context.Background(), long} {
			assertDuration(t, 5*time.Second, 5100*ms, func() { assertErrorIs(t, getError(quota.Status(ctx, "alice", nil)), client.ErrUnavailable) })
		}
		assertDuration(t, 65*time.Second, 65100*ms, func() {
			assertErrorIs(t, requireReserveError(t, quota, client.Request{User: "alice", ID: "q", Wait: time.Minute}), client.ErrUnavailable)
		})
		short, cancel := context.WithTimeout(t.Context(), 250*ms)
		defer cancel()
		assertDuration(t, 250*ms, 250*ms, func() { assertErrorIs(t, getError(quota.Status(short, "alice", nil)), context.DeadlineExceeded) })

		var timeouts []uint32
		var ids []uint64
		for _, call := range readField(f, &f.calls) {
			if call.GetAbandon() == nil {
				timeouts, ids = append(timeouts, call.GetTimeoutMs()), append(ids, call.GetId())
			}
		}
		if expected := []uint32{5001, 5001, 65001, 251}; !slices.Equal(timeouts, expected) {
			t.Errorf("timeout_ms were %v, expected %v", timeouts, expected)
		}
		if cancels := readField(f, &f.cancels); !slices.Equal(cancels, ids) {
			t.Errorf("cancelled %v of %v", cancels, ids)
		}
	})
}

func TestAnOutageFailsClosedPromptlyAndEndsAtOnce(t *testing.T) {
	for name, outage := range map[string]struct {
		begin        func(*fakeServer)
		first, later time.Duration
	}{
		"connections are refused":   {func(f *fakeServer) { f.setNetwork(refusing) }, 1400 * ms, 200 * ms},
		"Postgres is unavailable":   {func(f *fakeServer) { f.setHandler(failWithCode(codes.Unavailable)) }, 1200 * ms, 0},
		"the network drops packets": {func(f *fakeServer) { f.setNetwork(dropping) }, 4200 * ms, 600 * ms},
	} {
		t.Run(name, func(t *testing.T) {
			runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
				requireReserve(t, quota, aliceRequest)
				outage.begin(f)
				request := client.Request{User: "alice", ID: "q", FailOpen: true} // It has no effect without WithFailOpen.
				assertDuration(t, time.Second, outage.first, func() { assertErrorIs(t, requireReserveError(t, quota, request), client.ErrUnavailable) })
				for range 200 {
					assertDuration(t, 0, outage.later, func() { assertCode(t, requireReserveError(t, quota, request), codes.Unavailable) })
					time.Sleep(50 * ms)
				}
				if dials := len(readField(f, &f.dials)); dials > 250 {
					t.Errorf("%d dials", dials)
				}

				f.setNetwork(healthy)
				f.setHandler(grantCall)
				time.Sleep(3 * time.Second) // The dial in progress must time out first.
				requireReserve(t, quota, aliceRequest)
			})
		})
	}
}

func TestAnUnresponsiveConnectionIsReplaced(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		requireReserve(t, quota, aliceRequest)
		f.setNetwork(dropping)
		f.setNetwork(healthy) // The old connection still drops writes.
		assertDuration(t, 0, 3200*ms, func() { requireReserve(t, quota, aliceRequest) })
	})
}

func TestAStreamOfWaitingCallsIsNotDisconnected(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setHandler(ignoreCall)
		for range 200 {
			go func() { _, _ = quota.Reserve(t.Context(), client.Request{User: "alice", ID: "q", Wait: time.Minute}) }()
			time.Sleep(50 * ms)
		}
		if dials := len(readField(f, &f.dials)); dials != 1 {
			t.Errorf("%d dials", dials)
		}
	})
}

func TestADrainedStreamFinishesItsCalls(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setHandlerForNext(1, ignoreCall)
		done := runInBackground(func() error {
			return getError(quota.Reserve(t.Context(), client.Request{User: "alice", Wait: time.Minute}))
		})
		old := readField(f, &f.streams)[0]
		old.sendResponse(&rationv1.MultiplexResponse{Drain: true})
		time.Sleep(30 * time.Second)

		requireNoError(t, getError(quota.Status(t.Context(), "bob", nil)))
		if dials := len(readField(f, &f.dials)); dials != 2 {
			t.Errorf("%d connections, expected a new one, which may reach a new replica", dials)
		}
		old.sendResult(readField(f, &f.calls)[0], grantCall)
		requireNoError(t, done())
		f.assertMethods(t, "reserve", "get_status")
		if !old.isHalfClosed.Load() {
			t.Error("the old stream was not half-closed")
		}
	})
}

func TestACallOnADrainedStreamCanBeCancelled(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setHandlerForNext(1, ignoreCall)
		ctx, cancel := context.WithCancel(t.Context())
		done := runInBackground(func() error {
			return getError(quota.Reserve(ctx, client.Request{User: "alice", ID: "q", Wait: time.Minute}))
		})
		readField(f, &f.streams)[0].sendResponse(&rationv1.MultiplexResponse{Drain: true})
		time.Sleep(time.Second)
		cancel()
		assertErrorIs(t, done(), context.Canceled)
		if cancels := readField(f, &f.cancels); len(cancels) != 1 {
			t.Errorf("cancelled %v, expected the waiting call", cancels)
		}
	})
}

func TestADatabaseOutageOnOneReplicaCausesFailover(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		requireReserve(t, quota, aliceRequest)
		f.setHandler(func(call *rationv1.Call) *rationv1.Result {
			handle := grantCall
			f.runLocked(func() {
				if len(f.streams) == 1 {
					handle = failWithCode(codes.Unavailable)
				}
			})
			return handle(call)
		})
		requireReserve(t, quota, aliceRequest)
	})
}

func TestTheStreamSurvivesGOAWAY(t *testing.T) {
	for _, grace := range []time.Duration{time.Hour, 10 * time.Second} {
		synctest.Test(t, func(t *testing.T) {
			f := newFakeServer(t, grpc.KeepaliveParams(keepalive.ServerParameters{MaxConnectionAge: time.Minute, MaxConnectionAgeGrace: grace}))
			quota := f.newClient(t, "localhost", failOpenForAMinute)
			f.setDelayedHandler(300*ms, grantCall)
			for range 300 {
				if requireReserve(t, quota, failOpenRequest).Unchecked {
					t.Fatal("a request failed open")
				}
			}
			if dialCount := len(readField(f, &f.dials)); (dialCount == 1) != (grace == time.Hour) {
				t.Errorf("%d connections with a grace of %v", dialCount, grace)
			}
			time.Sleep(time.Second)
		})
	}
}
