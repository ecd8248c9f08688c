package client_test

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

func TestReserveSendsEveryField(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		labels := map[string]string{"plan": "pro", "model": "größer", "": "", "long": strings.Repeat("x", 256)}
		r := requireReserve(t, quota, client.Request{
			User: "alice", Labels: labels, ID: "q1", ParentID: "p", TTL: time.Minute, Wait: time.Second,
			Estimate: client.Usage{Tokens: 1, InputTokens: 2, OutputTokens: 3, CacheReadTokens: 4, CacheWriteTokens: 5, CostNanoUSD: new(int64(6)), Estimated: true},
		})
		sent := f.assertMethods(t, "reserve")[0].GetReserve()
		assertProtoEqual(t, sent, &rationv1.ReserveRequest{
			AttemptId: sent.GetAttemptId(), // random
			User:      "alice", Labels: labels, RequestId: "q1", ParentId: "p", Ttl: durationpb.New(time.Minute), Wait: durationpb.New(time.Second),
			Estimate: &rationv1.Usage{Tokens: 1, InputTokens: 2, OutputTokens: 3, CacheReadTokens: 4, CacheWriteTokens: 5, CostNanousd: new(int64(6)), Estimated: true},
		})
		if r.ID != "for-q1" || r.RequestID != "q1" || r.ExpiresAt.Unix() != 100 || r.Unchecked {
			t.Errorf("got %+v", r)
		}
		assertLimitName(t, r.Limits, "reserve")
	})
}

func TestAZeroEstimateIsNotSent(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		for _, estimate := range []client.Usage{{}, {Estimated: true}, {CostNanoUSD: new(int64(0))}} {
			requireReserve(t, quota, client.Request{User: "alice", Estimate: estimate})
		}
		for i, call := range readField(f, &f.calls) {
			if sent := call.GetReserve().GetEstimate() != nil; sent != (i > 0) {
				t.Errorf("call %d: %v", i, call)
			}
		}
	})
}

func TestEachCloseMethodSendsItsRequest(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		ctx, cancel := context.WithCancel(t.Context())
		cancel() // Every method that closes a reservation ignores cancellation.

		r := quota.Resume("r")
		requireNoError(t, r.Settle(ctx, client.Usage{}))
		requireNoError(t, r.SettleTimed(ctx, client.Usage{Tokens: 950}, time.Second))
		requireNoError(t, r.SettleEstimate(ctx))
		assertLimitName(t, r.Limits, "settle")
		requireNoError(t, r.Refund(ctx))
		requireNoError(t, r.RefundOverloaded(ctx))
		assertLimitName(t, r.Limits, "refund")

		calls := f.assertMethods(t, "settle", "settle", "settle", "refund", "refund")
		assertProtoEqual(t, calls[0].GetSettle(), &rationv1.SettleRequest{ReservationId: "r", Usage: &rationv1.Usage{}})
		assertProtoEqual(t, calls[1].GetSettle(), &rationv1.SettleRequest{ReservationId: "r", Usage: &rationv1.Usage{Tokens: 950}, Latency: durationpb.New(time.Second)})
		assertProtoEqual(t, calls[2].GetSettle(), &rationv1.SettleRequest{ReservationId: "r"})
		assertProtoEqual(t, calls[3].GetRefund(), &rationv1.RefundRequest{ReservationId: "r"})
		assertProtoEqual(t, calls[4].GetRefund(), &rationv1.RefundRequest{ReservationId: "r", Overloaded: true})
	})
}

func TestExtendStatusAndRecordMatchTheirRPCs(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		ctx, labels, occurredAt := t.Context(), map[string]string{"plan": "pro"}, time.Unix(50, 0)
		r := quota.Resume("r")
		requireNoError(t, r.Extend(ctx, client.Usage{Tokens: 9}, time.Hour))
		assertLimitName(t, r.Limits, "extend")
		if r.ExpiresAt.Unix() != 200 {
			t.Errorf("expires at %v", r.ExpiresAt)
		}
		limits, err := quota.Status(ctx, "alice", labels)
		requireNoError(t, err)
		assertLimitName(t, limits, "status")
		limits, err = quota.Record(ctx, client.Record{User: "alice", Labels: labels, ID: "q1", OccurredAt: occurredAt})
		requireNoError(t, err)
		assertLimitName(t, limits, "record")

		calls := f.assertMethods(t, "extend", "get_status", "record")
		assertProtoEqual(t, calls[0].GetExtend(), &rationv1.ExtendRequest{ReservationId: "r", Estimate: &rationv1.Usage{Tokens: 9}, Ttl: durationpb.New(time.Hour)})
		assertProtoEqual(t, calls[1].GetGetStatus(), &rationv1.GetStatusRequest{User: "alice", Labels: labels})
		assertProtoEqual(t, calls[2].GetRecord(), &rationv1.RecordRequest{User: "alice", Labels: labels, RequestId: "q1", Usage: &rationv1.Usage{}, OccurredAt: timestamppb.New(occurredAt)})
	})
}

func TestADenialIsADeniedError(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setHandler(denyWithReason(rationv1.Reason_REASON_HELD))
		for _, err := range []error{requireReserveError(t, quota, aliceRequest), quota.Resume("r").Extend(t.Context(), aliceRequest.Estimate, 0)} {
			d, ok := errors.AsType[*client.DeniedError](err)
			if !ok || d.Reason != rationv1.Reason_REASON_HELD || d.Limit != "daily" || d.RetryAfter != time.Hour ||
				d.Message != "No more." || d.Error() != d.Message || d.OutputTokensThatFit != 7 {
				t.Fatalf("got %#v", err)
			}
			assertLimitName(t, d.Limits, "daily")
		}
	})
}

func TestAServerErrorIsAStatusWithItsReason(t *testing.T) {
	for _, code := range []codes.Code{codes.InvalidArgument, codes.FailedPrecondition, codes.ResourceExhausted, codes.Unavailable} {
		runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
			f.setHandler(failWithCode(code))
			err := requireReserveError(t, quota, aliceRequest)
			st := status.Convert(err)
			if st.Code() != code || st.Message() != "as scripted" || errors.Is(err, client.ErrUnavailable) != (code == codes.Unavailable) {
				t.Errorf("%v: got %v", code, err)
			}
			info, _ := st.Details()[0].(*errdetails.ErrorInfo)
			assertProtoEqual(t, info, &errdetails.ErrorInfo{Domain: "ration", Reason: "SCRIPTED"})
			if code != codes.Unavailable {
				f.assertMethods(t, "reserve") // It is not retried.
			}
		})
	}
}

func TestRequestIDsAreUUIDv7(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		time.Sleep(1000 * time.Hour) // Ids increase within a second, so use one that no other test reaches.
		ms := time.Now().UnixMilli()
		pattern := regexp.MustCompile(fmt.Sprintf(`^%08x-%04x-7[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$`, ms>>16, ms&0xffff))
		for range 100 {
			requireReserve(t, quota, aliceRequest)
			requireNoError(t, getError(quota.Record(t.Context(), client.Record{User: "alice"})))
		}
		seen := map[string]bool{}
		for _, call := range readField(f, &f.calls) {
			id := call.GetReserve().GetRequestId() + call.GetRecord().GetRequestId()
			if !pattern.MatchString(id) || seen[id] {
				t.Fatalf("id %q is a duplicate or does not match %v", id, pattern)
			}
			seen[id] = true
		}
	})
}

func TestAnUnencodableCallDoesNotFailItsBatch(t *testing.T) {
	oversized := strings.Repeat("x", 1<<20)
	manyLabels := map[string]string{}
	for i := range 20_000 {
		manyLabels[fmt.Sprint(i)] = ""
	}
	for _, invalid := range []struct {
		request  client.Request
		expected string
	}{
		{client.Request{User: "\xff", ID: "a longer id"}, "user is not valid UTF-8"},
		{client.Request{User: "alice", ID: "\xff"}, "request_id is not valid UTF-8"},
		{client.Request{User: "alice", Labels: map[string]string{"plan": "\xff"}}, "labels is not valid UTF-8"},
		{client.Request{User: "alice", Labels: map[string]string{"\xff": "pro"}}, "labels is not valid UTF-8"},
		{client.Request{User: oversized}, "user is too large"},
		{client.Request{User: "alice", ParentID: oversized}, "parent_id is too large"},
		{client.Request{User: "alice", Labels: map[string]string{"plan": oversized}}, "labels is too large"},
		{client.Request{User: "alice", Labels: manyLabels}, "labels is too large"},
	} {
		runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
			waitForValid := runInBackground(func() error { return getError(quota.Reserve(t.Context(), aliceRequest)) })
			err := requireReserveError(t, quota, invalid.request)
			assertCode(t, err, codes.InvalidArgument)
			if !strings.Contains(err.Error(), invalid.expected) {
				t.Errorf("got %v, expected %q", err, invalid.expected)
			}
			requireNoError(t, waitForValid())
			f.assertMethods(t, "reserve")
		})
	}
}

// The fake, like the server, ends a stream at a message over 1 MiB.
func TestCallsShareOneStreamInBoundedBatches(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		const callers = 200
		f.setNetwork(refusing)
		assertErrorIs(t, requireReserveError(t, quota, aliceRequest), client.ErrUnavailable)
		f.setNetwork(healthy) // The calls queue during the backoff before the next dial.

		var wg sync.WaitGroup
		for i := range callers {
			wg.Go(func() {
				id := fmt.Sprint(i)
				r, err := quota.Reserve(t.Context(), client.Request{User: strings.Repeat("x", 60_000), ID: id})
				if err != nil || r.ID != "for-"+id {
					t.Errorf("caller %s got %+v, %v", id, r, err)
				}
			})
		}
		wg.Wait()
		if streams, batchCount := len(readField(f, &f.streams)), readField(f, &f.batchCount); streams != 1 || batchCount > callers/8 {
			t.Errorf("%d streams and %d batches", streams, batchCount)
		}
	})
}

func TestAResponseMayBeLarge(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setHandler(func(call *rationv1.Call) *rationv1.Result {
			result := grantCall(call)
			result.GetReserve().Limits[0].Window = strings.Repeat("x", 8<<20)
			return result
		})
		assertLimitName(t, requireReserve(t, quota, aliceRequest).Limits, "reserve")
	})
}
