package client_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"log"
	"log/slog"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

var aliceRequest = client.Request{User: "alice", Estimate: client.Usage{Tokens: 1200}}

// grantedTTL is the ttl in the response to an Extend.
const grantedTTL = 5 * time.Second

// grantCall returns success for any call, with one limit that is named after the method.
func grantCall(call *rationv1.Call) *rationv1.Result {
	newLimits := func(name string) []*client.Limit { return []*client.Limit{{Name: name}} }
	result := &rationv1.Result{}
	switch req := call.GetRequest().(type) {
	case *rationv1.Call_Reserve:
		result.Response = &rationv1.Result_Reserve{Reserve: &rationv1.ReserveResponse{
			Granted: true, ReservationId: "for-" + req.Reserve.GetRequestId(), ExpiresAt: timestamppb.New(time.Unix(100, 0)), Limits: newLimits("reserve"),
		}}
	case *rationv1.Call_Extend:
		result.Response = &rationv1.Result_Extend{Extend: &rationv1.ExtendResponse{
			Granted: true, ExpiresAt: timestamppb.New(time.Unix(200, 0)), Limits: newLimits("extend"), Ttl: durationpb.New(grantedTTL),
		}}
	case *rationv1.Call_Settle:
		result.Response = &rationv1.Result_Settle{Settle: &rationv1.SettleResponse{Limits: newLimits("settle")}}
	case *rationv1.Call_Refund:
		result.Response = &rationv1.Result_Refund{Refund: &rationv1.RefundResponse{Limits: newLimits("refund")}}
	case *rationv1.Call_Abandon:
		result.Response = &rationv1.Result_Abandon{Abandon: &rationv1.AbandonResponse{}}
	case *rationv1.Call_Record:
		result.Response = &rationv1.Result_Record{Record: &rationv1.RecordResponse{Limits: newLimits("record")}}
	case *rationv1.Call_GetStatus:
		result.Response = &rationv1.Result_GetStatus{GetStatus: &rationv1.GetStatusResponse{Limits: newLimits("status")}}
	}
	return result
}

func ignoreCall(*rationv1.Call) *rationv1.Result { return nil }

func denyWithReason(reason rationv1.Reason) handler {
	return func(call *rationv1.Call) *rationv1.Result {
		denial := &rationv1.Denial{Reason: reason, Limit: "daily", RetryAfter: durationpb.New(time.Hour), Message: "No more.", OutputTokensThatFit: 7}
		limits := []*client.Limit{{Name: "daily"}}
		if call.GetExtend() != nil {
			return &rationv1.Result{Response: &rationv1.Result_Extend{Extend: &rationv1.ExtendResponse{Denial: denial, Limits: limits}}}
		}
		return &rationv1.Result{Response: &rationv1.Result_Reserve{Reserve: &rationv1.ReserveResponse{Denial: denial, Limits: limits}}}
	}
}

func failWithCode(code codes.Code) handler { return failWithReason(code, "SCRIPTED") }

func failWithReason(code codes.Code, reason string) handler {
	return func(*rationv1.Call) *rationv1.Result {
		return &rationv1.Result{Response: &rationv1.Result_Error{Error: &rationv1.Error{Code: uint32(code), Reason: reason, Message: "as scripted"}}}
	}
}

func requireNoError(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func requireReserve(t *testing.T, quota *client.Client, req client.Request) *client.Reservation {
	t.Helper()
	r, err := quota.Reserve(t.Context(), req)
	requireNoError(t, err)
	return r
}

func requireReserveError(t *testing.T, quota *client.Client, req client.Request) error {
	t.Helper()
	r, err := quota.Reserve(t.Context(), req)
	if err == nil {
		t.Fatalf("%s was granted %+v", req.User, r)
	}
	return err
}

// runInBackground starts fn, and returns a function that waits for its error.
func runInBackground(fn func() error) func() error {
	done := make(chan error, 1)
	go func() { done <- fn() }()
	return func() error { return <-done }
}

func getError[T any](_ T, err error) error { return err }

func assertErrorIs(t *testing.T, err, expected error) {
	t.Helper()
	if !errors.Is(err, expected) {
		t.Fatalf("got %v, expected %v", err, expected)
	}
}

func assertCode(t *testing.T, err error, expected codes.Code) {
	t.Helper()
	if status.Code(err) != expected {
		t.Fatalf("got %v, expected %v", err, expected)
	}
}

func assertProtoEqual(t *testing.T, actual, expected proto.Message) {
	t.Helper()
	if !proto.Equal(actual, expected) {
		t.Errorf("got  %v\nexpected %v", actual, expected)
	}
}

func assertLimitName(t *testing.T, limits []*client.Limit, name string) {
	t.Helper()
	if len(limits) != 1 || limits[0].GetName() != name {
		t.Errorf("limits are %v, expected those of %s", limits, name)
	}
}

// assertDuration checks how long fn takes on the bubble's clock.
func assertDuration(t *testing.T, minDuration, maxDuration time.Duration, fn func()) {
	t.Helper()
	start := time.Now()
	fn()
	if elapsed := time.Since(start); elapsed < minDuration || elapsed > maxDuration {
		t.Errorf("took %v, expected %v to %v", elapsed, minDuration, maxDuration)
	}
}

type loggedCall struct {
	Path string          `json:"path"`
	Body json.RawMessage `json:"body"`
}

// captureLoggedCalls replaces the default logger, so the test must not be parallel.
func captureLoggedCalls(t *testing.T) (getCalls func() []loggedCall) {
	t.Helper()
	var output bytes.Buffer
	logger, writer, flags := slog.Default(), log.Writer(), log.Flags()
	slog.SetDefault(slog.New(slog.NewJSONHandler(&output, nil)))
	t.Cleanup(func() {
		slog.SetDefault(logger)
		log.SetOutput(writer)
		log.SetFlags(flags)
	})
	return func() (calls []loggedCall) {
		for line := range bytes.Lines(output.Bytes()) {
			var call loggedCall
			requireNoError(t, json.Unmarshal(line, &call))
			calls = append(calls, call)
		}
		return calls
	}
}
