package server_test

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/rationtest"
)

// These tests cover the calls on an existing reservation: Settle, Refund, Extend and Abandon.

// The table has each call on a reservation in each state, sent through the unary RPCs.
func TestReservationStateTransitions(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, buildDailyPolicy("tokens", "1000"))
	quota, ctx := s.NewQuotaClient(0), t.Context()
	newUsage := func(n int64) *rationv1.Usage { return &rationv1.Usage{Tokens: n} }
	reserve := func(user string, estimate int64) (*rationv1.ReserveResponse, error) {
		return quota.Reserve(ctx, &rationv1.ReserveRequest{User: user, RequestId: "r", Estimate: newUsage(estimate), Ttl: durationpb.New(time.Second)})
	}
	calls := map[string]func(user, id string) error{
		"settle 70": func(_, id string) error {
			return getError(quota.Settle(ctx, &rationv1.SettleRequest{ReservationId: id, Usage: newUsage(70)}))
		},
		"settle 60": func(_, id string) error {
			return getError(quota.Settle(ctx, &rationv1.SettleRequest{ReservationId: id, Usage: newUsage(60)}))
		},
		"record 60": func(user, _ string) error {
			return getError(quota.Record(ctx, &rationv1.RecordRequest{User: user, RequestId: "r", Usage: newUsage(60)}))
		},
		"refund": func(_, id string) error {
			return getError(quota.Refund(ctx, &rationv1.RefundRequest{ReservationId: id}))
		},
		"extend": func(_, id string) error {
			return getError(quota.Extend(ctx, &rationv1.ExtendRequest{ReservationId: id, Estimate: newUsage(150)}))
		},
		"reserve":       func(user, _ string) error { return getError(reserve(user, 100)) },
		"reserve other": func(user, _ string) error { return getError(reserve(user, 101)) },
		"wait": func(string, string) error {
			s.AdvanceClock(time.Second)
			s.WaitForExpiry()
			return nil
		},
		"": func(string, string) error { return nil },
	}

	const ok, closed, reused = codes.OK, codes.FailedPrecondition, codes.AlreadyExists
	for _, c := range []struct {
		first, then string
		code        codes.Code
		row         string // state, used, reserved
	}{
		{"", "settle 70", ok, "settled|70|0"},
		{"", "record 60", ok, "settled|60|0"},
		{"", "refund", ok, "refunded|0|0"},
		{"", "extend", ok, "open|0|150"},
		{"", "reserve", ok, "open|0|100"},
		{"", "reserve other", reused, "open|0|100"},
		{"extend", "reserve", ok, "open|0|150"},
		{"extend", "wait", ok, "expired|150|0"},
		{"wait", "settle 70", ok, "settled|70|0"},
		{"wait", "refund", ok, "refunded|0|0"},
		{"wait", "extend", closed, "expired|100|0"},
		{"wait", "reserve", closed, "expired|100|0"},
		{"settle 70", "settle 70", ok, "settled|70|0"},
		{"settle 70", "settle 60", closed, "settled|70|0"},
		{"settle 60", "record 60", ok, "settled|60|0"},
		{"settle 70", "refund", closed, "settled|70|0"},
		{"settle 70", "extend", closed, "settled|70|0"},
		{"settle 70", "reserve", closed, "settled|70|0"},
		{"refund", "settle 70", closed, "refunded|0|0"},
		{"refund", "record 60", closed, "refunded|0|0"},
		{"refund", "refund", ok, "refunded|0|0"},
		{"refund", "extend", closed, "refunded|0|0"},
		{"refund", "reserve", closed, "refunded|0|0"},
	} {
		user := c.first + ", then " + c.then
		r, err := reserve(user, 100)
		if err == nil {
			err = calls[c.first](user, r.GetReservationId())
		}
		if err != nil {
			t.Fatalf("%s: %v", user, err)
		}
		if err := calls[c.then](user, r.GetReservationId()); status.Code(err) != c.code || (getErrorReason(err) == "") != (c.code == ok) {
			t.Errorf("%s: got %v with reason %q, expected %v", user, err, getErrorReason(err), c.code)
		}
		s.AssertRows(fmt.Sprintf("SELECT state, used, reserved FROM ration.ledger JOIN ration.usage ON subject = user_id WHERE user_id = '%s'", user), c.row)
	}

	for _, id := range []string{"not-a-uuid", "018f0000-0000-7000-8000-000000000000"} {
		if err := calls["refund"]("", id); status.Code(err) != codes.NotFound || getErrorReason(err) != "RESERVATION_NOT_FOUND" {
			t.Errorf("refund of %s: got %v, expected RESERVATION_NOT_FOUND", id, err)
		}
	}
}

func TestUsageAboveTheEstimateIsRecordedInFull(t *testing.T) {
	s := newScenario(t, buildDailyPolicy("tokens", "500"))
	s.requireNoError(s.reserve(alice.withTokens(100)).Settle(t.Context(), client.Usage{Tokens: 700}))
	if l := s.getLimitStatus(alice, "daily"); l.GetUsed() != 700 || l.GetRemaining() != 0 || l.GetState() != rationv1.State_STATE_EXHAUSTED {
		t.Errorf("got %v, expected 700 used, none remaining and STATE_EXHAUSTED", l)
	}
	s.assertExhausted(alice.withTokens(1), "daily")
	s.assertExhausted(alice.withEstimate(client.Usage{Estimated: true}), "daily")
}

func TestSettleWithZeroTokensOrWithNoUsage(t *testing.T) {
	s := newScenario(t, buildDailyPolicy("tokens", "1000"))
	s.requireNoError(s.reserve(alice.withTokens(100)).Settle(t.Context(), client.Usage{}))
	s.assertUsed(alice, "daily", 0)
	s.requireNoError(s.reserve(alice.withTokens(100)).SettleEstimate(t.Context()))
	s.assertUsed(alice, "daily", 100)
	s.AssertRows("SELECT tokens, estimated FROM ration.ledger ORDER BY 1", "0|f", "100|t")
}

func TestExtensionIsHeldInTheCurrentWindowAndChargedOldestFirst(t *testing.T) {
	s := newScenario(t, buildDailyPolicy("tokens", "100"))
	const usageQuery = "SELECT used, reserved FROM ration.usage ORDER BY window_start"
	s.stopClockAt("2026-03-10T23:59:00Z")
	r := s.reserve(alice.withTokens(80))
	s.stopClockAt("2026-03-11T00:01:00Z")
	s.requireNoError(r.Extend(t.Context(), client.Usage{Tokens: 150}, 0))
	s.requireNoError(r.Extend(t.Context(), client.Usage{Tokens: 10}, time.Second))
	if _, denied := errors.AsType[*client.DeniedError](r.Extend(t.Context(), client.Usage{Tokens: 181}, time.Hour)); !denied {
		t.Error("an extension past the limit was granted, expected a denial")
	}
	s.AssertRows(usageQuery, "0|80", "0|70")
	s.AssertRows("SELECT estimated_tokens, expires_at = '2026-03-11 00:09Z' FROM ration.ledger", "150|t")
	s.requireNoError(r.Settle(t.Context(), client.Usage{Tokens: 95}))
	s.AssertRows(usageQuery, "80|0", "15|0")
}

func TestAbandonedReservationExpiresUncharged(t *testing.T) {
	// "+N" is a Reserve with attempt_id N, and "-N" is its Abandon.
	for calls, expectedTokens := range map[string]string{
		"+1":                  "10",
		"+1 -1":               "0",
		"+1 +1 -1 -1":         "0",
		"+1 -2":               "10",
		"+1 +2 -1":            "10",
		"+1 +2 -1 -2":         "0",
		"+1 -1 +2":            "10",
		"+1 -1 +0":            "10",
		"+0 +1 -1":            "10",
		"+1 -2 +2 -1":         "0",
		"+1 -1 settle":        "4",
		"+1 expire -1":        "0",
		"+1 expire -1 settle": "4",
		"+1 +2 expire -1":     "10",
		"+1 +2 expire -1 -2":  "0",
		"+1 +2 +3 +4 +5 expire -1 -2 -3 -4 settle": "4",
		"+1 settle -1": "4",
	} {
		t.Run(calls, func(t *testing.T) {
			s := newScenario(t, buildDailyPolicy("tokens", "10"))
			quota, reservationID := s.NewQuotaClient(0), ""
			expire := func() {
				s.AdvanceClock(time.Hour)
				s.WaitForExpiry()
			}
			for call := range strings.FieldsSeq(calls) {
				attemptID, _ := strconv.ParseUint(call[1:], 10, 64)
				switch {
				case call == "expire":
					expire()
				case call == "settle":
					s.requireNoError(getError(quota.Settle(t.Context(), &rationv1.SettleRequest{ReservationId: reservationID, Usage: &rationv1.Usage{Tokens: 4}})))
				case call[0] == '-':
					s.requireNoError(getError(quota.Abandon(t.Context(), &rationv1.AbandonRequest{User: "alice", RequestId: "job", AttemptId: attemptID})))
				default:
					request := newTenTokenReserve("alice", "job")
					request.AttemptId = attemptID
					response, err := quota.Reserve(t.Context(), request)
					if reservationID = response.GetReservationId(); reservationID == "" {
						t.Fatalf("%s returned %v, %v", call, response, err)
					}
					s.AssertRows("SELECT state, estimated_tokens FROM ration.ledger", "open|10")
				}
			}
			expire()
			s.AssertRows("SELECT tokens FROM ration.ledger", expectedTokens)
			s.AssertRows("SELECT used, reserved FROM ration.usage", expectedTokens+"|0")
			s.WaitUntil("the rollup includes the charge", func() bool {
				return s.Query("SELECT coalesce(sum(tokens), 0) FROM ration.total_spend_by_hour WHERE NOT EXISTS (SELECT FROM ration.rollup_queue)") == expectedTokens
			})
			s.assertAuditPasses()
		})
	}
}

func TestAbandonNeedsAGrantedRequest(t *testing.T) {
	s := newScenario(t, buildDailyPolicy("tokens", "10"))
	for request, expected := range map[*rationv1.AbandonRequest]codes.Code{
		{User: "alice", RequestId: "job", AttemptId: 1}: codes.NotFound,
		{User: "alice", RequestId: "job"}:               codes.InvalidArgument,
		{User: "alice", AttemptId: 1}:                   codes.InvalidArgument,
	} {
		if _, err := s.NewQuotaClient(0).Abandon(t.Context(), request); status.Code(err) != expected {
			t.Errorf("%v returned %v, expected %v", request, err, expected)
		}
	}
}
