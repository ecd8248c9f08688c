package clienttest_test

import (
	"context"
	"errors"
	"reflect"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/clienttest"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var request = client.Request{User: "alice", ID: "q1", Estimate: client.Usage{Tokens: 1200}}

func requireReserve(t *testing.T, quota *client.Client) *client.Reservation {
	t.Helper()
	r, err := quota.Reserve(t.Context(), request)
	if err != nil {
		t.Fatal(err)
	}
	return r
}

func TestCallsAreListed(t *testing.T) {
	quota, fake := clienttest.New(t)
	ctx := t.Context()
	r := requireReserve(t, quota)
	_, recordErr := quota.Record(ctx, client.Record{User: "bob", ID: "q2", Usage: client.Usage{InputTokens: 7}})
	_, statusErr := quota.Status(ctx, "bob", map[string]string{"plan": "pro"})
	if err := errors.Join(recordErr, statusErr, r.Extend(ctx, client.Usage{Tokens: 2000}, time.Hour), r.SettleEstimate(ctx)); err != nil {
		t.Fatal(err)
	}
	expected := []clienttest.Call{
		{Method: clienttest.Reserve, User: "alice", RequestID: "q1", ReservationID: r.ID, Usage: request.Estimate},
		{Method: clienttest.Record, User: "bob", RequestID: "q2", Usage: client.Usage{InputTokens: 7}},
		{Method: clienttest.Status, User: "bob", Labels: map[string]string{"plan": "pro"}},
		{Method: clienttest.Extend, User: "alice", RequestID: "q1", ReservationID: r.ID, Usage: client.Usage{Tokens: 2000}, TTL: time.Hour},
		{Method: clienttest.Settle, User: "alice", RequestID: "q1", ReservationID: r.ID, Usage: client.Usage{Tokens: 2000, Estimated: true}},
	}
	if actual := fake.Calls(); !reflect.DeepEqual(actual, expected) {
		t.Errorf("calls:\n got %+v\nexpected %+v", actual, expected)
	}
}

func TestDenyNextDeniesOneCall(t *testing.T) {
	quota, fake := clienttest.New(t)
	fake.SetLimits(&client.Limit{Name: "daily"})
	fake.DenyNext(client.DeniedError{RetryAfter: time.Hour})

	_, err := quota.Reserve(t.Context(), request)
	denied, ok := errors.AsType[*client.DeniedError](err)
	if !ok || denied.Reason != rationv1.Reason_REASON_EXHAUSTED || denied.RetryAfter != time.Hour || denied.Limits[0].GetName() != "daily" {
		t.Fatalf("got %#v", err)
	}
	requireReserve(t, quota)
	if calls := fake.Calls(); !calls[0].Denied || calls[1].Denied {
		t.Errorf("calls: %+v", calls)
	}
}

func TestDownAndUpSimulateAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		quota, fake := clienttest.New(t)
		r := requireReserve(t, quota)
		fake.Down()
		if _, err := quota.Status(t.Context(), "alice", nil); !errors.Is(err, client.ErrUnavailable) {
			t.Errorf("Status while down: %v", err)
		}
		if err := r.RefundOverloaded(t.Context()); !errors.Is(err, client.ErrQueued) {
			t.Error(err)
		}
		fake.Up()
		if err := quota.Close(context.Background()); err != nil {
			t.Error(err)
		}
		if calls := fake.Calls(); len(calls) != 2 || calls[1].Method != clienttest.Refund || !calls[1].Overloaded {
			t.Errorf("calls: %+v", calls)
		}
	})
}

func TestInvalidCallsFailAsOnTheServer(t *testing.T) {
	quota, _ := clienttest.New(t)
	ctx := t.Context()
	r := requireReserve(t, quota)
	if duplicate := requireReserve(t, quota); duplicate.ID != r.ID {
		t.Errorf("the same request got %s and %s", r.ID, duplicate.ID)
	}
	_, noUser := quota.Reserve(ctx, client.Request{})
	for _, c := range []struct {
		name     string
		err      error
		expected codes.Code
	}{
		{"no user", noUser, codes.InvalidArgument},
		{"unknown id", quota.Resume("nothing").Refund(ctx), codes.NotFound},
		{"settle", r.Settle(ctx, client.Usage{Tokens: 1}), codes.OK},
		{"same settle", r.Settle(ctx, client.Usage{Tokens: 1}), codes.OK},
		{"other settle", r.Settle(ctx, client.Usage{Tokens: 2}), codes.FailedPrecondition},
		{"refund", r.Refund(ctx), codes.FailedPrecondition},
		{"extend", r.Extend(ctx, client.Usage{}, time.Hour), codes.FailedPrecondition},
	} {
		if status.Code(c.err) != c.expected {
			t.Errorf("%s: got %v, expected %v", c.name, c.err, c.expected)
		}
	}
}

func TestKeepAliveOfAResumedReservationUsesItsTTL(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		quota, fake := clienttest.New(t)
		r, err := quota.Reserve(t.Context(), client.Request{User: "alice", TTL: 5 * time.Second})
		if err != nil {
			t.Fatal(err)
		}
		defer quota.Resume(r.ID).KeepAlive()()
		synctest.Wait()
		if calls := fake.Calls(); len(calls) != 3 || calls[2].TTL != 5*time.Second {
			t.Errorf("got %+v, expected a renewal for 5 s", calls)
		}
	})
}

func TestAnUnansweredReserveIsAbandoned(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		quota, fake := clienttest.New(t)
		r := requireReserve(t, quota)
		fake.Down()
		for _, id := range []string{request.ID, "never granted"} {
			if _, err := quota.Reserve(t.Context(), client.Request{User: "alice", ID: id}); !errors.Is(err, client.ErrUnavailable) {
				t.Fatalf("got %v, expected ErrUnavailable", err)
			}
		}
		if err := fake.Close(); err != nil {
			t.Fatal(err)
		}
		actual := map[string]codes.Code{}
		for _, call := range fake.Calls() {
			if call.Method == clienttest.Abandon {
				actual[call.ReservationID] = status.Code(call.Err)
			}
		}
		if expected := map[string]codes.Code{r.ID: codes.OK, "": codes.NotFound}; !reflect.DeepEqual(actual, expected) {
			t.Errorf("Abandons by reservation: %v, expected %v", actual, expected)
		}
	})
}

func TestGetReservationFollowsTheCalls(t *testing.T) {
	quota, _ := clienttest.New(t)
	ctx := t.Context()
	r := requireReserve(t, quota)
	if row, err := quota.GetReservation(ctx, r.ID); err != nil || row.GetState() != "open" || row.GetEstimatedTokens() != 1200 {
		t.Errorf("GetReservation returned %v, %v, expected an open row of 1200 tokens", row, err)
	}
	usage := client.Usage{InputTokens: 7, OutputTokens: 3}
	_, recordErr := quota.Record(ctx, client.Record{User: "alice", ID: "q2", Usage: usage})
	if err := errors.Join(recordErr, r.Settle(ctx, usage)); err != nil {
		t.Fatal(err)
	}
	for _, requestID := range []string{"q1", "q2"} {
		if row, err := quota.GetReservationByRequest(ctx, "alice", requestID); err != nil || row.GetState() != "settled" || row.GetCharge().GetTokens() != 10 {
			t.Errorf("request %s has the row %v, %v, expected it settled at 10 tokens", requestID, row, err)
		}
	}
	if _, err := quota.GetReservationByRequest(ctx, "bob", "q1"); status.Code(err) != codes.NotFound {
		t.Errorf("another user's request returned %v, expected NotFound", err)
	}
}
