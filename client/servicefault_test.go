package client_test

import (
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// serviceFaults are errors that are not outages, and that an operator can fix.
var serviceFaults = map[string]handler{
	"DATABASE_ERROR":    failWithReason(codes.Internal, "DATABASE_ERROR"),
	"POLICY_UNREADABLE": failWithReason(codes.FailedPrecondition, "POLICY_UNREADABLE"),
	"KEY_INVALID":       failWithReason(codes.Unauthenticated, "KEY_INVALID"),
}

func TestAQueuedSettleSurvivesWrongKeys(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.setNetwork(refusing)
		_ = quota.Resume("r").SettleEstimate(t.Context())
		f.runLocked(func() { f.key = "other" })
		f.setNetwork(healthy)
		time.Sleep(time.Second)
		f.runLocked(func() { f.key = "secret" })
		time.Sleep(time.Second)
		f.assertMethods(t, "settle")
		f.assertLostCount(t, 0)
	}, client.WithKey("secret"))
}

func TestUsageSurvivesAServiceFault(t *testing.T) {
	for name, fault := range serviceFaults {
		t.Run(name, func(t *testing.T) {
			runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
				f.setHandler(fault)
				code := codes.Code(fault(nil).GetError().GetCode())
				for _, err := range []error{quota.Resume("r").SettleEstimate(t.Context()), getError(quota.Record(t.Context(), client.Record{User: "bob"}))} {
					assertErrorIs(t, err, client.ErrQueued)
					assertCode(t, err, code)
				}
				time.Sleep(time.Minute)
				failedCount := len(f.listMethods())
				f.setHandler(grantCall)
				requireNoError(t, quota.Close(t.Context()))
				if deliveredCount := len(f.listMethods()) - failedCount; deliveredCount != 2 {
					t.Errorf("delivered %d calls, expected 2", deliveredCount)
				}
				f.assertLostCount(t, 0)
			})
		})
	}
}

func TestRejectedCallsStayQueuedWithoutDelayingOthers(t *testing.T) {
	for _, reason := range []string{"NO_POLICY", "NO_PRICE", "COUNTER_FULL"} {
		runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
			f.setHandler(failWithCode(codes.ResourceExhausted))
			for range 300 {
				_ = getError(quota.Record(t.Context(), client.Record{User: "bob"}))
			}
			f.setHandler(failWithReason(codes.FailedPrecondition, reason))
			time.Sleep(2 * time.Second)

			f.setHandler(failWithCode(codes.ResourceExhausted))
			_ = quota.Resume("r").SettleEstimate(t.Context())
			var settled bool
			f.setHandler(func(call *rationv1.Call) *rationv1.Result {
				if call.GetSettle() == nil {
					return failWithReason(codes.FailedPrecondition, reason)(call)
				}
				f.runLocked(func() { settled = true })
				return grantCall(call)
			})
			time.Sleep(time.Second)
			if !readField(f, &settled) {
				t.Errorf("the Settle waits behind records that fail with %s", reason)
			}
			f.setHandler(grantCall)
			requireNoError(t, quota.Close(t.Context()))
			f.assertLostCount(t, 0)
		})
	}
}
