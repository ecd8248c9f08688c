package client_test

import (
	"context"
	"net/url"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// handOverUnchecked returns a reservation that failed open, and the same one resumed from its text.
func handOverUnchecked(t *testing.T, quota *client.Client, f *fakeServer) (produced, resumed *client.Reservation) {
	t.Helper()
	request := failOpenRequest
	request.Metadata = map[string]string{"trace": "t1"}
	f.setNetwork(refusing)
	produced = requireUnchecked(t, quota, request)
	request.Metadata["trace"] = "changed by the caller"
	requireNoError(t, produced.Extend(t.Context(), client.Usage{Tokens: 2000}, 0))
	text, err := produced.EncodeText()
	requireNoError(t, err)
	if url.QueryEscape(text) != text {
		t.Errorf("%q is not URL-safe", text)
	}
	for length := len("unchecked."); length < len(text); length++ {
		if _, err := quota.ResumeText(text[:length]); err == nil || !strings.Contains(err.Error(), "truncated") {
			t.Fatalf("%d of %d bytes: got %v", length, len(text), err)
		}
	}
	resumed, err = quota.ResumeText(text + "\r\n")
	requireNoError(t, err)
	return produced, resumed
}

func TestAResumedUncheckedSettleReturnsNilOnlyOnceCommitted(t *testing.T) {
	getLoggedCalls := captureLoggedCalls(t)
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		requestedAt := time.Now()
		produced, resumed := handOverUnchecked(t, quota, f)
		assertErrorIs(t, resumed.SettleEstimate(t.Context()), client.ErrQueued)
		assertCode(t, resumed.Refund(t.Context()), codes.FailedPrecondition)
		f.setNetwork(healthy)
		time.Sleep(time.Second)
		requireNoError(t, resumed.SettleEstimate(t.Context()))
		for _, call := range f.assertMethods(t, "record", "record") {
			assertProtoEqual(t, call.GetRecord(), &rationv1.RecordRequest{
				User: "paula", Labels: failOpenRequest.Labels, Metadata: map[string]string{"trace": "t1"}, RequestId: produced.RequestID,
				Usage: &rationv1.Usage{Tokens: 2000, Estimated: true}, OccurredAt: timestamppb.New(requestedAt),
			})
		}
	}, failOpenForAMinute)
	if calls := getLoggedCalls(); len(calls) != 1 || !strings.Contains(string(calls[0].Body), `"metadata":{"trace":"t1"}`) {
		t.Errorf("logged %s, expected one call with its metadata", calls)
	}
}

func TestAResumedUncheckedSettleSurvivesTheProducersClock(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		_, resumed := handOverUnchecked(t, quota, f)
		f.setNetwork(healthy)
		f.setHandlerForNext(1, failWithCode(codes.InvalidArgument))
		requireNoError(t, resumed.SettleEstimate(t.Context()))
		if record := f.assertMethods(t, "record", "record")[1].GetRecord(); record.GetOccurredAt() != nil {
			t.Errorf("the retry is %v, expected no occurred_at", record)
		}
	}, failOpenForAMinute)
}

// respondWithState answers GetReservation with a row in state, and grants other calls.
func respondWithState(state string) handler {
	return func(call *rationv1.Call) *rationv1.Result {
		if call.GetGetReservation() == nil {
			return grantCall(call)
		}
		response := &rationv1.GetReservationResponse{Reservation: &client.LedgerRow{ReservationId: "r", State: state}}
		return &rationv1.Result{Response: &rationv1.Result_GetReservation{GetReservation: response}}
	}
}

func TestAResumedUncheckedRefundReleasesALateGrant(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		_, resumed := handOverUnchecked(t, quota, f)
		assertErrorIs(t, resumed.Refund(t.Context()), client.ErrUnavailable)
		f.setNetwork(healthy)
		f.setHandler(respondWithState("open"))
		requireNoError(t, resumed.Refund(t.Context()))
		assertProtoEqual(t, f.assertMethods(t, "get_reservation", "refund")[1].GetRefund(), &rationv1.RefundRequest{ReservationId: "r"})
	}, failOpenForAMinute)
}

func TestWaitForEnd(t *testing.T) {
	waitForState := func(t *testing.T, r *client.Reservation, expected string) {
		t.Helper()
		assertDuration(t, time.Minute, time.Minute+2*time.Second, func() {
			if row, err := r.WaitForEnd(t.Context()); row.GetState() != expected {
				t.Errorf("got %v and %v, expected %s", row, err, expected)
			}
		})
	}
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setHandler(respondWithState("open"))
		time.AfterFunc(20*time.Second, func() { f.setHandler(failWithCode(codes.Unavailable)) })
		time.AfterFunc(time.Minute, func() { f.setHandler(respondWithState("expired")) })
		waitForState(t, quota.Resume("r"), "expired")

		produced, resumed := handOverUnchecked(t, quota, f)
		f.setNetwork(healthy)
		f.setHandler(failWithCode(codes.NotFound))
		for _, r := range []*client.Reservation{produced, resumed} {
			time.AfterFunc(time.Minute, func() { _ = r.Refund(context.Background()) })
			waitForState(t, r, "refunded")
		}
		assertCode(t, getError(quota.Resume("unknown").WaitForEnd(t.Context())), codes.NotFound)

		f.setHandler(respondWithState("open"))
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		assertErrorIs(t, getError(quota.Resume("r").WaitForEnd(ctx)), context.DeadlineExceeded)
	}, failOpenForAMinute)
}

func TestRequestsThatFailOpenWithOneKeyAreEachCharged(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		request := failOpenRequest
		request.DeduplicationKey = "k"
		f.setNetwork(refusing)
		if first, second := requireUnchecked(t, quota, request), requireUnchecked(t, quota, request); first.RequestID == second.RequestID {
			t.Errorf("both have the request id %q", first.RequestID)
		}
	}, failOpenForAMinute)
}
