package client_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

func reserveWithTimeout(t *testing.T, quota *client.Client, req client.Request, timeout time.Duration) (*client.Reservation, error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), timeout)
	defer cancel()
	return quota.Reserve(ctx, req)
}

// setDelayedHandler responds to each call on the latest stream after delay.
func (f *fakeServer) setDelayedHandler(delay time.Duration, handle handler) {
	f.setHandler(func(call *rationv1.Call) *rationv1.Result {
		var stream *fakeStream
		f.runLocked(func() { stream = f.streams[len(f.streams)-1] })
		time.AfterFunc(delay, func() {
			result := handle(call)
			result.Id = call.GetId()
			stream.sendResponse(&rationv1.MultiplexResponse{Results: []*rationv1.Result{result}})
		})
		return nil
	})
}

func grantOnlyStatus(otherwise handler) handler {
	return func(call *rationv1.Call) *rationv1.Result {
		if call.GetGetStatus() != nil {
			return grantCall(call)
		}
		return otherwise(call)
	}
}

func TestShortDeadlinesFailOpenOnceAProbeFails(t *testing.T) {
	for name, c := range map[string]struct {
		startOutage   func(*fakeServer)
		detectionTime time.Duration
	}{
		"Postgres is frozen":    {func(f *fakeServer) { f.setDelayedHandler(2500*ms, failWithCode(codes.Unavailable)) }, 4 * time.Second},
		"Postgres is read-only": {func(f *fakeServer) { f.setHandler(grantOnlyStatus(failWithCode(codes.Unavailable))) }, 2 * time.Second},
		"the standby is unavailable": {func(f *fakeServer) {
			f.setDelayedHandler(2500*ms, failWithCode(codes.Unavailable))
			f.runLocked(func() { f.handler = grantOnlyStatus(f.handler) })
		}, 4 * time.Second},
		"connections are refused":   {func(f *fakeServer) { f.setNetwork(refusing) }, 2 * time.Second},
		"the network drops packets": {func(f *fakeServer) { f.setNetwork(dropping) }, 5 * time.Second},
		"only pings get a response": {func(f *fakeServer) { f.setHandler(ignoreCall) }, 14 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			var alarmCount atomic.Int64
			runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
				requireReserve(t, quota, failOpenRequest)
				c.startOutage(f)
				for start := time.Now(); ; {
					_, err := reserveWithTimeout(t, quota, failOpenRequest, 500*ms)
					if err == nil {
						break
					}
					if time.Since(start) > c.detectionTime {
						t.Fatalf("Reserve still fails after %v: %v", c.detectionTime, err)
					}
				}
				for range 40 {
					assertDuration(t, 0, 0, func() { requireNoError(t, requireUnchecked(t, quota, failOpenRequest).SettleEstimate(t.Context())) })
					time.Sleep(500 * ms)
				}
				if alarmCount.Load() != 1 {
					t.Errorf("%d alarms, expected 1", alarmCount.Load())
				}

				f.setNetwork(healthy)
				f.setHandler(grantCall)
				time.Sleep(6 * time.Second)
				if requireReserve(t, quota, failOpenRequest).Unchecked {
					t.Error("a request failed open after the outage")
				}
			}, client.WithFailOpen(client.FailOpen{For: time.Minute, Alarm: func(error) { alarmCount.Add(1) }}))
		})
	}
}

func TestAReserveInFlightFailsOpenWhenAProbeFails(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setHandler(func(call *rationv1.Call) *rationv1.Result {
			if call.GetGetStatus() != nil {
				return failWithCode(codes.Unavailable)(call)
			}
			return nil
		})
		r, err := reserveWithTimeout(t, quota, failOpenRequest, 2*time.Second)
		requireNoError(t, err)
		if !r.Unchecked {
			t.Errorf("got %+v, expected it to be unchecked", r)
		}
	}, failOpenForAMinute)
}

func TestASlowReserveStartsNoOutage(t *testing.T) {
	waiting := failOpenRequest
	waiting.Wait = time.Minute
	for name, c := range map[string]struct {
		setUp   func(*fakeServer)
		request client.Request
		timeout time.Duration
	}{
		"a short deadline":        {func(f *fakeServer) { f.setDelayedHandler(20*ms, grantCall) }, failOpenRequest, 10 * ms},
		"a Wait":                  {func(f *fakeServer) { f.setHandler(grantOnlyStatus(ignoreCall)) }, waiting, 3 * time.Second},
		"a user's locked row":     {func(f *fakeServer) { f.setHandler(grantOnlyStatus(ignoreCall)) }, failOpenRequest, time.Hour},
		"a shared locked row":     {func(f *fakeServer) { f.setDelayedHandler(5500*ms, failWithReason(codes.Unavailable, "ROW_LOCKED")) }, failOpenRequest, time.Hour},
		"a probe behind that row": {func(f *fakeServer) { f.setDelayedHandler(10500*ms, failWithReason(codes.Unavailable, "ROW_LOCKED")) }, failOpenRequest, time.Hour},
	} {
		t.Run(name, func(t *testing.T) {
			runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
				c.setUp(f)
				for range 10 {
					if r, err := reserveWithTimeout(t, quota, c.request, c.timeout); err == nil {
						t.Fatalf("got %+v, expected an error", r)
					}
				}
				f.setHandler(grantCall)
				time.Sleep(10 * time.Second)
			}, client.WithFailOpen(client.FailOpen{For: time.Minute, Alarm: func(cause error) { t.Errorf("alarm: %v", cause) }}))
		})
	}
}

func TestAnUnresponsiveReplicaStartsNoOutage(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		requireReserve(t, quota, failOpenRequest)
		f.setNetwork(dropping)
		f.setNetwork(healthy) // Only the existing connection still drops writes.
		for range 20 {
			if requireReserve(t, quota, failOpenRequest).Unchecked {
				t.Fatal("a request failed open")
			}
			time.Sleep(100 * ms)
		}
	}, failOpenForAMinute)
}

func TestAServiceFaultNeverFailsOpen(t *testing.T) {
	for name, fault := range serviceFaults {
		t.Run(name, func(t *testing.T) {
			runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
				code := codes.Code(fault(nil).GetError().GetCode())
				f.setHandler(fault)
				assertCode(t, requireReserveError(t, quota, failOpenRequest), code)
				f.setHandler(grantCall)
				requireReserve(t, quota, failOpenRequest)

				// The same holds if the fault follows an outage.
				f.setNetwork(refusing)
				requireNoError(t, requireUnchecked(t, quota, failOpenRequest).SettleEstimate(t.Context()))
				f.setHandler(fault)
				f.setNetwork(healthy)
				time.Sleep(time.Second)
				assertCode(t, requireReserveError(t, quota, failOpenRequest), code)
			}, failOpenForAMinute)
		})
	}
}

func TestAnOutageDoesNotHideACallersError(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setNetwork(refusing)
		requireUnchecked(t, quota, failOpenRequest)
		assertCode(t, requireReserveError(t, quota, client.Request{User: "\xff", FailOpen: true}), codes.InvalidArgument)
		assertErrorIs(t, getError(reserveWithTimeout(t, quota, failOpenRequest, 0)), context.DeadlineExceeded)
		requireNoError(t, quota.Close(t.Context()))
		assertErrorIs(t, requireReserveError(t, quota, failOpenRequest), client.ErrClosed)
	}, failOpenForAMinute)
}
