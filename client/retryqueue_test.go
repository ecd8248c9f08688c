package client_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

func TestQueuedCallsAreDeliveredAfterAnOutage(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		ctx, labels, cost := t.Context(), map[string]string{"plan": "pro"}, new(int64(5))
		r := requireReserve(t, quota, aliceRequest)
		f.setNetwork(refusing)
		assertErrorIs(t, r.Settle(ctx, client.Usage{CostNanoUSD: cost}), client.ErrQueued)
		if r.Limits != nil {
			t.Errorf("the limits from before the settle remain: %v", r.Limits)
		}
		assertErrorIs(t, quota.Resume("other").Refund(ctx), client.ErrQueued)
		assertErrorIs(t, getError(quota.Record(ctx, client.Record{User: "bob", Labels: labels})), client.ErrQueued)
		labels["plan"], *cost = "reused by the caller", 0

		time.Sleep(time.Hour / 10)
		f.setNetwork(healthy)
		time.Sleep(time.Second)
		if actual := f.listMethods(); !slices.Equal(slices.Sorted(slices.Values(actual)), []string{"record", "refund", "reserve", "settle"}) {
			t.Errorf("the server got %v", actual)
		}
		for _, call := range readField(f, &f.calls) {
			if s := call.GetSettle(); s != nil && s.GetUsage().GetCostNanousd() != 5 {
				t.Errorf("settled %v", s)
			}
			if r := call.GetRecord(); r != nil && r.GetLabels()["plan"] != "pro" {
				t.Errorf("recorded %v", r)
			}
		}
		f.assertLostCount(t, 0)
	})
}

func TestAQueuedRecordKeepsItsTime(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setNetwork(refusing)
		occurredAt := timestamppb.Now()
		assertErrorIs(t, getError(quota.Record(t.Context(), client.Record{User: "bob"})), client.ErrQueued)
		time.Sleep(time.Minute)
		f.setHandlerForNext(1, failWithCode(codes.InvalidArgument)) // This simulates a local clock that is ahead.
		f.setNetwork(healthy)
		time.Sleep(time.Second)
		calls := f.assertMethods(t, "record", "record")
		assertProtoEqual(t, calls[0].GetRecord().GetOccurredAt(), occurredAt)
		if retry := calls[1].GetRecord(); retry.GetOccurredAt() != nil {
			t.Errorf("retried as %v, expected no occurred_at", retry)
		}
		f.assertLostCount(t, 0)
	})
}

func TestALostRecordKeepsTheTimeThatItWasGiven(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setNetwork(refusing)
		future := time.Now().Add(time.Hour)
		assertErrorIs(t, getError(quota.Record(t.Context(), client.Record{User: "bob", OccurredAt: future})), client.ErrQueued)
		f.setHandlerForNext(1, failWithCode(codes.InvalidArgument))
		f.setNetwork(healthy)
		time.Sleep(time.Second)
		if lost := f.assertLostCount(t, 1)[0]; !lost.OccurredAt.Equal(future) {
			t.Errorf("lost %+v", lost)
		}
	})
}

func TestASettleIsRetriedWhileTheServerIsOverloaded(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setHandlerForNext(2, failWithCode(codes.ResourceExhausted))
		assertErrorIs(t, quota.Resume("r").SettleEstimate(t.Context()), client.ErrQueued)
		requireNoError(t, quota.Close(t.Context()))
		f.assertMethods(t, "settle", "settle", "settle")
	})
}

func TestASettleBlocksOnlyUntilTheDeadline(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setHandlerForNext(1, ignoreCall)
		ctx, cancel := context.WithTimeout(t.Context(), 250*ms)
		defer cancel()
		assertDuration(t, 250*ms, 350*ms, func() { assertErrorIs(t, quota.Resume("r").SettleEstimate(ctx), client.ErrQueued) })
		f.assertMethods(t, "settle", "settle")
	})
}

func TestADeferredRefundDoesNotOvertakeAQueuedSettle(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		ctx, r := t.Context(), quota.Resume("r")
		f.setNetwork(refusing)
		assertErrorIs(t, r.Settle(ctx, client.Usage{Tokens: 950}), client.ErrQueued)
		f.setNetwork(healthy)
		assertCode(t, r.Refund(ctx), codes.FailedPrecondition)
		assertCode(t, r.Settle(ctx, client.Usage{Tokens: 1}), codes.FailedPrecondition)
		assertCode(t, r.Extend(ctx, client.Usage{}, time.Hour), codes.FailedPrecondition)
		requireNoError(t, quota.Close(ctx))
		f.assertMethods(t, "settle")
	})
}

func TestTheQueueIsBounded(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setNetwork(refusing)
		assertErrorIs(t, quota.Resume("1").Refund(t.Context()), client.ErrQueued)
		assertErrorIs(t, quota.Resume("2").Refund(t.Context()), client.ErrQueued)
		assertErrorIs(t, quota.Resume("3").Settle(t.Context(), client.Usage{Tokens: 950}), client.ErrUnavailable)
		lost := f.assertLostCount(t, 1)[0]
		if lost.ReservationID != "3" || lost.Refund || lost.Err == nil {
			t.Errorf("lost %+v", lost)
		}
		assertProtoEqual(t, lost.Usage, &rationv1.Usage{Tokens: 950})

		f.setNetwork(healthy)
		time.Sleep(time.Second)
		f.setNetwork(refusing)
		assertErrorIs(t, quota.Resume("4").Refund(t.Context()), client.ErrQueued) // The queue has capacity again.
	}, client.WithMaxOwed(2))
}

func TestAnErrorGoesToTheCallerOrElseToOnLost(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setHandler(failWithCode(codes.NotFound))
		assertCode(t, quota.Resume("now").Refund(t.Context()), codes.NotFound)
		f.assertLostCount(t, 0)

		f.setNetwork(refusing)
		assertErrorIs(t, quota.Resume("later").Refund(t.Context()), client.ErrQueued)
		f.setNetwork(healthy)
		time.Sleep(time.Second)
		assertCode(t, f.assertLostCount(t, 1)[0].Err, codes.NotFound)
	})
}

func TestCloseDeliversQueuedCalls(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		const queuedCount = 1000
		f.setHandler(failWithCode(codes.Unavailable))
		for range queuedCount {
			assertErrorIs(t, quota.Resume("r").SettleEstimate(t.Context()), client.ErrQueued)
		}
		delivered := 0
		time.AfterFunc(2*time.Second, func() {
			f.setHandler(func(call *rationv1.Call) *rationv1.Result {
				f.runLocked(func() { delivered++ })
				return grantCall(call)
			})
		})
		ctx, cancel := context.WithCancel(t.Context())
		cancel() // A signal's context is also cancelled at shutdown.
		requireNoError(t, quota.Close(ctx))
		if actual := readField(f, &delivered); actual != queuedCount {
			t.Errorf("delivered %d of %d", actual, queuedCount)
		}
	})
}

func TestCloseReportsUndeliveredCalls(t *testing.T) {
	for _, state := range []network{refusing, dropping} {
		runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
			f.setNetwork(state)
			assertErrorIs(t, quota.Resume("1").Refund(t.Context()), client.ErrQueued)
			assertErrorIs(t, quota.Resume("2").Refund(t.Context()), client.ErrQueued)
			assertDuration(t, 5*time.Second, 5200*ms, func() {
				err := quota.Close(context.Background())
				assertErrorIs(t, err, client.ErrUnavailable)
				if !strings.Contains(err.Error(), "2 undelivered") {
					t.Error(err)
				}
			})
			f.assertLostCount(t, 2)
		})
	}
}

func TestAClosedClientRejectsCalls(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		r := requireReserve(t, quota, aliceRequest)
		requireNoError(t, quota.Close(t.Context()))
		requireNoError(t, quota.Close(t.Context()))
		assertErrorIs(t, requireReserveError(t, quota, aliceRequest), client.ErrClosed)
		assertErrorIs(t, r.SettleEstimate(t.Context()), client.ErrClosed)
		f.assertLostCount(t, 1)
	})
}

func TestAQueuedCallIsReportedLoggedAndDelivered(t *testing.T) {
	usage := client.Usage{Tokens: 90_000}
	for name, c := range map[string]struct {
		call        func(*testing.T, *client.Client, *fakeServer) error
		expectedErr error
		path        string
	}{
		"Settle": {func(t *testing.T, quota *client.Client, f *fakeServer) error {
			f.setNetwork(refusing)
			return quota.Resume("r").Settle(t.Context(), usage)
		}, client.ErrQueued, "/v1/settle"},
		"Refund": {func(t *testing.T, quota *client.Client, f *fakeServer) error {
			f.setNetwork(refusing)
			return quota.Resume("r").RefundOverloaded(t.Context())
		}, client.ErrQueued, "/v1/refund"},
		"Record": {func(t *testing.T, quota *client.Client, f *fakeServer) error {
			f.setNetwork(refusing)
			return getError(quota.Record(t.Context(), client.Record{User: `"张" <b>`, Labels: failOpenRequest.Labels, Usage: usage}))
		}, client.ErrQueued, "/v1/record"},
		"Do": {func(t *testing.T, quota *client.Client, f *fakeServer) error {
			return quota.Do(t.Context(), aliceRequest, func(context.Context) (client.Usage, error) {
				f.setNetwork(refusing)
				return usage, nil
			})
		}, nil, "/v1/settle"},
		"unchecked": {func(t *testing.T, quota *client.Client, f *fakeServer) error {
			f.setNetwork(refusing)
			return requireUnchecked(t, quota, failOpenRequest).Settle(t.Context(), usage)
		}, nil, "/v1/record"},
	} {
		t.Run(name, func(t *testing.T) {
			getLoggedCalls := captureLoggedCalls(t)
			runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
				err := c.call(t, quota, f)
				assertErrorIs(t, err, c.expectedErr)
				if errors.Is(err, client.ErrUnavailable) {
					t.Errorf("%v matches ErrUnavailable, which means that a call was not queued", err)
				}
				logged := getLoggedCalls()
				if len(logged) != 1 || logged[0].Path != c.path {
					t.Fatalf("logged %s, expected one call to %s", logged, c.path)
				}

				f.setNetwork(healthy)
				requireNoError(t, quota.Close(t.Context()))
				calls := readField(f, &f.calls)
				last := calls[len(calls)-1]
				delivered := map[string]proto.Message{"/v1/settle": last.GetSettle(), "/v1/refund": last.GetRefund(), "/v1/record": last.GetRecord()}[c.path]
				body := delivered.ProtoReflect().New().Interface()
				requireNoError(t, protojson.Unmarshal(logged[0].Body, body))
				assertProtoEqual(t, body, delivered)
			}, failOpenForAMinute)
		})
	}
}

func TestADuplicateSettleReturnsNilOnlyOnceCommitted(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		r := quota.Resume("r")
		f.setNetwork(refusing)
		for range 3 { // the queue has capacity for one, so duplicates must share the entry
			assertErrorIs(t, r.SettleEstimate(t.Context()), client.ErrQueued)
		}
		f.setHandler(failWithCode(codes.NotFound))
		f.setNetwork(healthy)
		time.Sleep(time.Second)
		f.assertLostCount(t, 1)
		assertCode(t, r.SettleEstimate(t.Context()), codes.NotFound)

		f.setHandler(grantCall)
		requireNoError(t, r.SettleEstimate(t.Context()))
		assertLimitName(t, r.Limits, "settle")
	}, client.WithMaxOwed(1))
}
