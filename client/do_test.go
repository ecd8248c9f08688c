package client_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

var errModel = errors.New("the model failed")

func TestDoCharges(t *testing.T) {
	settle := func(usage *rationv1.Usage) *rationv1.Call {
		return &rationv1.Call{Request: &rationv1.Call_Settle{Settle: &rationv1.SettleRequest{ReservationId: "for-q", Usage: usage, Latency: durationpb.New(time.Second)}}}
	}
	refund := func(overloaded bool) *rationv1.Call {
		return &rationv1.Call{Request: &rationv1.Call_Refund{Refund: &rationv1.RefundRequest{ReservationId: "for-q", Overloaded: overloaded}}}
	}
	used, charged := client.Usage{Tokens: 950}, &rationv1.Usage{Tokens: 950}
	named, items := client.Usage{Model: "large", ServiceTier: "flex", Details: &client.UsageDetails{}}, map[string]int64{"image": 1}
	for name, c := range map[string]struct {
		usage           client.Usage
		err             error
		cancels, panics bool
		expected        *rationv1.Call
	}{
		"usage":                {usage: used, expected: settle(charged)},
		"usage and an error":   {usage: used, err: errModel, expected: settle(charged)},
		"usage, but cancelled": {usage: used, err: context.Canceled, cancels: true, expected: settle(charged)},
		"a failure":            {err: errModel, expected: refund(false)},
		"an overload":          {err: fmt.Errorf("529: %w", client.ErrOverloaded), expected: refund(true)},
		"success":              {expected: settle(nil)},
		"only a model":         {usage: named, expected: settle(nil)},
		"a model and an error": {usage: named, err: errModel, expected: refund(false)},
		"only an item":         {usage: client.Usage{Details: &client.UsageDetails{ItemCounts: items}}, expected: settle(&rationv1.Usage{ItemCounts: items})},
		"cancelled":            {err: errModel, cancels: true, expected: settle(nil)},
		"a panic":              {panics: true, expected: settle(nil)},
	} {
		t.Run(name, func(t *testing.T) {
			runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
				defer func() {
					if panicked := recover() != nil; panicked != c.panics {
						t.Errorf("panicked: %v", panicked)
					}
					calls := readField(f, &f.calls)
					assertProtoEqual(t, &rationv1.Call{Request: calls[len(calls)-1].GetRequest()}, c.expected)
				}()
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				assertErrorIs(t, quota.Do(ctx, client.Request{User: "alice", ID: "q"}, func(context.Context) (client.Usage, error) {
					time.Sleep(time.Second)
					if c.cancels {
						cancel()
					}
					if c.panics {
						panic("boom")
					}
					return c.usage, c.err
				}), c.err)
			})
		})
	}
}

func TestDoDoesNotRunADeniedCall(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setHandler(denyWithReason(rationv1.Reason_REASON_EXHAUSTED))
		err := quota.Do(t.Context(), aliceRequest, func(context.Context) (client.Usage, error) { return client.Usage{}, errModel })
		if _, denied := errors.AsType[*client.DeniedError](err); !denied {
			t.Errorf("got %v", err)
		}
		f.assertMethods(t, "reserve")
	})
}

func TestDoReportsAFailureToClose(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		err := quota.Do(t.Context(), aliceRequest, func(context.Context) (client.Usage, error) {
			f.setHandler(failWithCode(codes.InvalidArgument))
			return client.Usage{Tokens: -1}, errModel
		})
		assertErrorIs(t, err, errModel)
		assertCode(t, err, codes.InvalidArgument)
	})
}

func TestDoRenewsTheTTLWhileItRuns(t *testing.T) {
	for ttl, expected := range map[time.Duration]time.Duration{0: 10 * time.Minute, time.Second: time.Second} {
		runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
			requireNoError(t, quota.Do(t.Context(), client.Request{User: "alice", TTL: ttl}, func(context.Context) (client.Usage, error) {
				time.Sleep(expected + expected/10)
				return client.Usage{}, nil
			}))
			time.Sleep(expected)
			calls := f.assertMethods(t, "reserve", "extend", "extend", "extend", "settle")
			assertProtoEqual(t, calls[1].GetExtend(), &rationv1.ExtendRequest{ReservationId: "for-" + calls[0].GetReserve().GetRequestId(), Ttl: durationpb.New(expected)})
		})
	}
}
