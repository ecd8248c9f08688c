package client_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

var (
	failOpenRequest    = client.Request{User: "paula", Labels: map[string]string{"plan": "pro"}, Estimate: client.Usage{Tokens: 1200}, FailOpen: true}
	failOpenForAMinute = client.WithFailOpen(client.FailOpen{For: time.Minute, Alarm: func(error) {}})
)

func requireUnchecked(t *testing.T, quota *client.Client, req client.Request) *client.Reservation {
	t.Helper()
	r := requireReserve(t, quota, req)
	if !r.Unchecked || r.ID != "" {
		t.Fatalf("got %+v, expected it to be unchecked", r)
	}
	return r
}

func TestFailOpenIsForMarkedRequestsAndBoundedInEachOutage(t *testing.T) {
	var alarmCount atomic.Int64
	alarm := func(cause error) {
		if errors.Is(cause, client.ErrUnavailable) {
			alarmCount.Add(1)
		}
	}
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		for outage := range int64(2) {
			f.setNetwork(refusing)
			assertErrorIs(t, requireReserveError(t, quota, aliceRequest), client.ErrUnavailable)
			requireUnchecked(t, quota, failOpenRequest)
			time.Sleep(58 * time.Second)
			requireUnchecked(t, quota, failOpenRequest)
			time.Sleep(2 * time.Second)
			assertErrorIs(t, requireReserveError(t, quota, failOpenRequest), client.ErrUnavailable)
			if alarmCount.Load() != outage+1 {
				t.Errorf("%d alarms in %d outages", alarmCount.Load(), outage+1)
			}
			f.setNetwork(healthy)
			time.Sleep(2 * time.Second) // With no calls, only a probe can detect the recovery.
		}
	}, client.WithFailOpen(client.FailOpen{For: time.Minute, Alarm: alarm}))
}

func TestUncheckedUsageIsRecordedAfterwards(t *testing.T) {
	for name, c := range map[string]struct {
		close    func(context.Context, *client.Reservation) error
		expected *rationv1.Usage
	}{
		"usage": {func(ctx context.Context, r *client.Reservation) error {
			return r.Settle(ctx, client.Usage{Tokens: 950})
		}, &rationv1.Usage{Tokens: 950}},
		"estimate": {func(ctx context.Context, r *client.Reservation) error {
			return r.SettleEstimate(ctx)
		}, &rationv1.Usage{Tokens: 1200, Estimated: true}},
		"extended": {func(ctx context.Context, r *client.Reservation) error {
			return errors.Join(r.Extend(ctx, client.Usage{Tokens: 5000}, 0), r.SettleEstimate(ctx))
		}, &rationv1.Usage{Tokens: 5000, Estimated: true}},
	} {
		t.Run(name, func(t *testing.T) {
			runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
				f.setNetwork(refusing)
				requestedAt := time.Now()
				r := requireUnchecked(t, quota, failOpenRequest)
				requireNoError(t, c.close(t.Context(), r))
				assertCode(t, r.Refund(t.Context()), codes.FailedPrecondition)
				f.setNetwork(healthy)
				requireNoError(t, quota.Close(t.Context()))
				assertProtoEqual(t, f.assertMethods(t, "record")[0].GetRecord(), &rationv1.RecordRequest{
					User: "paula", Labels: failOpenRequest.Labels, Usage: c.expected, RequestId: r.RequestID, OccurredAt: timestamppb.New(requestedAt),
				})
			}, failOpenForAMinute)
		})
	}
}

func TestUncheckedUsageIsRecordedDespiteClockSkew(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setNetwork(refusing)
		requireNoError(t, requireUnchecked(t, quota, failOpenRequest).SettleEstimate(t.Context()))
		f.setHandlerForNext(1, failWithCode(codes.InvalidArgument))
		f.setNetwork(healthy)
		requireNoError(t, quota.Close(t.Context()))
		if retry := f.assertMethods(t, "record", "record")[1].GetRecord(); retry.GetOccurredAt() != nil {
			t.Errorf("retried as %v, expected no occurred_at", retry)
		}
	}, failOpenForAMinute)
}

func TestAnUncheckedReserveInDoubtIsRefundedOnlyOnRequest(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setHandler(failWithCode(codes.Unavailable))
		r := requireUnchecked(t, quota, failOpenRequest)
		synctest.Wait()
		f.runLocked(func() { f.handler, f.calls = grantCall, nil })
		f.assertMethods(t)
		requireNoError(t, r.Refund(t.Context()))
		if refund := f.assertMethods(t, "reserve", "refund")[1].GetRefund(); refund.GetReservationId() != "for-"+r.RequestID {
			t.Errorf("refunded %v", refund)
		}
	}, failOpenForAMinute)
}

func TestAnUncheckedReserveNeverSentIsRefundedByDoingNothing(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setNetwork(refusing)
		requireNoError(t, requireUnchecked(t, quota, failOpenRequest).Refund(t.Context()))
		f.setNetwork(healthy)
		requireNoError(t, quota.Close(t.Context()))
		f.assertMethods(t)
	}, failOpenForAMinute)
}

func TestAServerResponseNeverFailsOpen(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		for _, handle := range []handler{denyWithReason(rationv1.Reason_REASON_EXHAUSTED), failWithCode(codes.ResourceExhausted), failWithCode(codes.InvalidArgument), failWithCode(codes.Internal)} {
			f.setHandler(handle)
			if err := requireReserveError(t, quota, failOpenRequest); errors.Is(err, client.ErrUnavailable) {
				t.Errorf("got %v", err)
			}
		}
	}, failOpenForAMinute)
}

func TestARejectedKeyNeverFailsOpen(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.runLocked(func() { f.key = "right" })
		assertCode(t, requireReserveError(t, quota, failOpenRequest), codes.Unauthenticated)
		f.setNetwork(refusing)
		assertErrorIs(t, requireReserveError(t, quota, failOpenRequest), client.ErrUnavailable)
	}, failOpenForAMinute, client.WithKey("wrong"))
}

func TestFailOpenStopsWhenTheRetryQueueIsFull(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setNetwork(refusing)
		requireNoError(t, requireUnchecked(t, quota, failOpenRequest).SettleEstimate(t.Context()))
		assertErrorIs(t, requireReserveError(t, quota, failOpenRequest), client.ErrUnavailable)
	}, failOpenForAMinute, client.WithMaxOwed(1))
}

func TestAnObservedPauseNeverFailsOpen(t *testing.T) {
	request := func(user, model string) client.Request {
		return client.Request{User: user, Labels: map[string]string{"model": model}, FailOpen: true}
	}
	paused := request("mallory", "large")
	for name, c := range map[string]struct {
		grantedAfterPause, denied, allowed []client.Request
	}{
		"of everything": {denied: []client.Request{paused, request("bob", "small")}},
		"of a user": {
			grantedAfterPause: []client.Request{request("carol", "large")},
			denied:            []client.Request{request("mallory", "small")},
			allowed:           []client.Request{request("bob", "large")},
		},
		"of a label": {
			grantedAfterPause: []client.Request{request("carol", "small")},
			denied:            []client.Request{request("bob", "large")},
			allowed:           []client.Request{request("bob", "small")},
		},
		"that was removed": {grantedAfterPause: []client.Request{paused}, allowed: []client.Request{paused}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := newFakeServer(t)
				quota := f.newClient(t, "localhost", failOpenForAMinute)
				f.setHandlerForNext(1, denyWithReason(rationv1.Reason_REASON_PAUSED))
				_ = requireReserveError(t, quota, paused)
				for _, req := range c.grantedAfterPause {
					requireReserve(t, quota, req)
				}
				f.setNetwork(refusing)
				for _, req := range c.denied {
					assertErrorIs(t, requireReserveError(t, quota, req), client.ErrUnavailable)
				}
				for _, req := range c.allowed {
					requireUnchecked(t, quota, req)
				}
			})
		})
	}
}

func TestALockedRowIsNotAnOutage(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setHandler(failWithReason(codes.Unavailable, "ROW_LOCKED"))
		assertCode(t, requireReserveError(t, quota, failOpenRequest), codes.Unavailable)
	}, failOpenForAMinute)
}

func TestAReadOnlyDatabaseDoesNotProlongFailOpen(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setHandler(func(call *rationv1.Call) *rationv1.Result {
			if call.GetGetStatus() != nil {
				return grantCall(call)
			}
			return failWithCode(codes.Unavailable)(call)
		})
		requireNoError(t, requireUnchecked(t, quota, failOpenRequest).SettleEstimate(t.Context()))
		time.Sleep(time.Minute)
		requireNoError(t, getError(quota.Status(t.Context(), "paula", nil)))
		assertErrorIs(t, requireReserveError(t, quota, failOpenRequest), client.ErrUnavailable)
	}, failOpenForAMinute)
}

func TestUncheckedUsageWithNoPriceTakesTheEstimatesCost(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setNetwork(refusing)
		priced := failOpenRequest
		priced.Estimate.CostNanoUSD = new(int64(700))
		requireNoError(t, requireUnchecked(t, quota, priced).Settle(t.Context(), client.Usage{Tokens: 950}))
		f.setNetwork(healthy)
		time.Sleep(time.Minute)
		if cost := f.assertMethods(t, "record")[0].GetRecord().GetFallbackCostNanousd(); cost != 700 {
			t.Errorf("the fallback cost is %d, expected 700", cost)
		}
		f.assertLostCount(t, 0)
	}, failOpenForAMinute)
}

func TestAnUncheckedReservationCopiesTheCallersLabels(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setNetwork(refusing)
		labels := map[string]string{"plan": "pro"}
		r := requireUnchecked(t, quota, client.Request{User: "alice", Labels: labels, FailOpen: true})
		labels["plan"] = "reused by the caller"
		requireNoError(t, r.SettleEstimate(t.Context()))
		f.setNetwork(healthy)
		requireNoError(t, quota.Close(t.Context()))
		if plan := f.assertMethods(t, "record")[0].GetRecord().GetLabels()["plan"]; plan != "pro" {
			t.Errorf("the recorded plan is %q, expected pro", plan)
		}
	}, failOpenForAMinute)
}
