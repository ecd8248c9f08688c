package client_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// cancelReserve sends a Reserve, cancels it before its response, and returns the call that the server received.
func cancelReserve(t *testing.T, quota *client.Client, f *fakeServer, req client.Request) *rationv1.Call {
	t.Helper()
	f.setHandlerForNext(1, ignoreCall)
	ctx, cancel := context.WithCancel(t.Context())
	done := runInBackground(func() error { return getError(quota.Reserve(ctx, req)) })
	synctest.Wait()
	cancel()
	assertErrorIs(t, done(), context.Canceled)
	return f.assertMethods(t, "reserve")[0]
}

func TestACancelledReserveIsRefundedOnlyIfGranted(t *testing.T) {
	for name, c := range map[string]struct {
		id       string
		handle   handler
		expected []string
	}{
		"granted":                 {"", grantCall, []string{"reserve", "refund"}},
		"denied":                  {"", denyWithReason(rationv1.Reason_REASON_BUSY), []string{"reserve"}},
		"cancelled":               {"", failWithCode(codes.Canceled), []string{"reserve"}},
		"outcome unknown":         {"", failWithCode(codes.Unavailable), []string{"reserve", "reserve", "refund"}},
		"the caller's id":         {"mine", grantCall, []string{"reserve", "abandon"}},
		"the caller's id, denied": {"mine", denyWithReason(rationv1.Reason_REASON_BUSY), []string{"reserve"}},
	} {
		t.Run(name, func(t *testing.T) {
			runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
				call := cancelReserve(t, quota, f, client.Request{User: "alice", ID: c.id})
				if cancels := readField(f, &f.cancels); len(cancels) != 1 || cancels[0] != call.GetId() {
					t.Errorf("cancelled %v, expected %d", cancels, call.GetId())
				}
				closed := runInBackground(func() error { return quota.Close(t.Context()) })
				readField(f, &f.streams)[0].sendResult(call, c.handle)
				requireNoError(t, closed())

				calls := f.assertMethods(t, c.expected...)
				if refund := calls[len(calls)-1].GetRefund(); refund != nil && refund.GetReservationId() != "for-"+call.GetReserve().GetRequestId() {
					t.Errorf("refunded %v after %v", refund, call)
				}
			})
		})
	}
}

func TestAReserveInDoubtIsResolvedAfterTheOutage(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		labels := map[string]string{"plan": "pro"}
		call := cancelReserve(t, quota, f, client.Request{User: "alice", Labels: labels, Wait: time.Minute})
		labels["plan"] = "reused by the caller"
		f.setNetwork(refusing)
		time.Sleep(time.Minute)
		f.setNetwork(healthy)
		time.Sleep(time.Second)

		assertProtoEqual(t, f.assertMethods(t, "reserve", "reserve", "refund")[1].GetReserve(), &rationv1.ReserveRequest{
			User: "alice", Labels: map[string]string{"plan": "pro"}, RequestId: call.GetReserve().GetRequestId(),
		})
		f.assertLostCount(t, 0)
	})
}

func TestAReserveThatTimedOutIsRefunded(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setHandlerForNext(1, ignoreCall)
		assertErrorIs(t, requireReserveError(t, quota, aliceRequest), client.ErrUnavailable)
		f.assertMethods(t, "reserve", "reserve", "refund")
	})
}

func TestAReserveThatExpiredBeforeItWasResolvedIsLost(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		call := cancelReserve(t, quota, f, aliceRequest)
		f.setHandler(failWithReason(codes.FailedPrecondition, "RESERVATION_EXPIRED"))
		f.closeConnections()
		time.Sleep(time.Second)
		if lost := f.assertLostCount(t, 1)[0]; !lost.Refund || lost.User != "alice" || lost.RequestID != call.GetReserve().GetRequestId() {
			t.Errorf("lost %+v", lost)
		}
	})
}

func TestAReserveNeverSentNeedsNoRefund(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setNetwork(refusing)
		assertErrorIs(t, requireReserveError(t, quota, aliceRequest), client.ErrUnavailable)
		f.setNetwork(healthy)

		ctx, cancel := context.WithTimeout(t.Context(), ms) // This is shorter than the backoff.
		defer cancel()
		assertErrorIs(t, getError(quota.Reserve(ctx, aliceRequest)), context.DeadlineExceeded)
		assertErrorIs(t, getError(quota.Reserve(ctx, aliceRequest)), context.DeadlineExceeded)
		time.Sleep(time.Minute)
		f.assertMethods(t)
	})
}

func TestAReserveThatCouldNotHaveBeenGrantedIsNotLost(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		cancelReserve(t, quota, f, aliceRequest)
		f.setHandler(failWithReason(codes.FailedPrecondition, "NO_PRICE"))
		f.closeConnections()
		requireNoError(t, quota.Close(t.Context()))
		f.assertMethods(t, "reserve", "reserve")
	})
}

func TestAQueuedRefundOfAnUnansweredReserveSurvivesAServiceFault(t *testing.T) {
	for name, fault := range serviceFaults {
		t.Run(name, func(t *testing.T) {
			runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
				cancelReserve(t, quota, f, aliceRequest)
				f.setHandler(fault)
				f.closeConnections()
				time.Sleep(time.Minute)
				f.setHandler(grantCall)
				requireNoError(t, quota.Close(t.Context()))
				if received := f.listMethods(); received[len(received)-1] != "refund" {
					t.Errorf("the last call is %s, expected refund", received[len(received)-1])
				}
			})
		})
	}
}

func TestAttemptIDsAreSentOnlyWithTheCallersID(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setHandlerForNext(1, failWithCode(codes.Unavailable))
		for _, id := range []string{"mine", "mine", ""} {
			requireReserve(t, quota, client.Request{User: "alice", ID: id})
		}
		var ids []uint64
		for _, call := range f.assertMethods(t, "reserve", "reserve", "reserve", "reserve") {
			ids = append(ids, call.GetReserve().GetAttemptId())
		}
		if ids[0] == 0 || ids[1] != ids[0] || ids[2] == 0 || ids[2] == ids[0] || ids[3] != 0 {
			t.Errorf("attempt ids of a call, its retry, its duplicate and a call without an ID: %v", ids)
		}
	})
}

func TestAbandonIsRetriedUntilTheAttemptHasRun(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		attempt := cancelReserve(t, quota, f, client.Request{User: "alice", ID: "mine"}).GetReserve()
		f.setNetwork(refusing)
		time.Sleep(time.Minute) // an outage does not count towards the bound
		f.setHandlerForNext(2, failWithCode(codes.NotFound))
		f.setNetwork(healthy)
		time.Sleep(time.Minute)
		assertProtoEqual(t, f.assertMethods(t, "reserve", "abandon", "abandon", "abandon")[3].GetAbandon(),
			&rationv1.AbandonRequest{User: "alice", RequestId: "mine", AttemptId: attempt.GetAttemptId()})
	})
}

func TestAbandonOfAnAttemptThatNeverRunsEnds(t *testing.T) {
	for name, stop := range map[string]func(*testing.T, *client.Client){
		"after a bounded time": func(*testing.T, *client.Client) { time.Sleep(30 * time.Second) },
		"at Close": func(t *testing.T, quota *client.Client) {
			assertDuration(t, 0, time.Second, func() { requireNoError(t, quota.Close(t.Context())) })
		},
	} {
		t.Run(name, func(t *testing.T) {
			runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
				cancelReserve(t, quota, f, client.Request{User: "alice", ID: "mine"})
				f.setHandler(failWithCode(codes.NotFound))
				f.closeConnections()
				stop(t, quota)
				callCount := len(f.listMethods())
				time.Sleep(time.Minute)
				if received := f.listMethods(); len(received) != callCount || received[callCount-1] != "abandon" {
					t.Errorf("the server got %v, expected %d calls that end with an Abandon", received, callCount)
				}
				f.assertLostCount(t, 0)
			})
		})
	}
}

func TestAnUndeliveredAbandonIsNotPassedToOnLost(t *testing.T) {
	getLoggedCalls := captureLoggedCalls(t)
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		cancelReserve(t, quota, f, client.Request{User: "alice", ID: "mine"})
		f.setNetwork(refusing)
		if err := quota.Close(t.Context()); !errors.Is(err, client.ErrUnavailable) {
			t.Errorf("Close returned %v", err)
		}
		f.assertLostCount(t, 0)
		if logged := getLoggedCalls(); len(logged) != 1 || logged[0].Path != "/v1/abandon" {
			t.Errorf("logged %s, expected the Abandon", logged)
		}
	})
}

func TestAnUncheckedReserveWithTheCallersIDIsNeverRefunded(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setHandler(failWithCode(codes.Unavailable))
		r := requireUnchecked(t, quota, client.Request{User: "alice", ID: "mine", FailOpen: true})
		f.runLocked(func() { f.handler, f.calls = grantCall, nil })
		requireNoError(t, r.Refund(t.Context()))
		f.assertMethods(t, "abandon")
	}, failOpenForAMinute)
}
