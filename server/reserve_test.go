package server_test

import (
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// These tests cover what Reserve grants and counts.

func TestFiftiethCallIsGrantedAndTheNextDenied(t *testing.T) {
	s := newScenario(t, buildDailyPolicy("requests", "50"))
	s.reserveAndSettle(49, alice)
	if l := s.getLimitStatus(alice, "daily"); l.GetRemaining() != 1 || l.GetState() != rationv1.State_STATE_NEAR {
		t.Errorf("after 49 calls got %v, expected 1 remaining and STATE_NEAR", l)
	}
	s.reserveAndSettle(1, alice)
	s.assertDenialMessage(s.assertExhausted(alice, "daily"), "Daily limit reached (50/50). Resets at midnight UTC.", 12*time.Hour)
	s.AssertRows("SELECT limit_name, subject, used, reserved, max, unit FROM ration.usage", "daily|alice|50|0|50|requests")
}

func TestNewUserStartsAtZeroAndIsLimited(t *testing.T) {
	s, newUser := newScenario(t, buildDailyPolicy("requests", "2")), newRequest("new-user")
	s.assertUsed(newUser, "daily", 0)
	s.AssertRows("SELECT count(*) FROM ration.usage", "0")
	s.reserveAndSettle(2, newUser)
	s.assertExhausted(newUser, "daily")
}

func TestFirstCallAboveTheLimitCountsNothing(t *testing.T) {
	s := newScenario(t, buildDailyPolicy("tokens", "100"))
	denial := s.assertDenied(alice.withTokens(101), "daily", rationv1.Reason_REASON_NEVER_FITS)
	s.assertDenialMessage(denial, "This request is too large (it needs 101 tokens, and the limit is 100 tokens). Try a smaller one.", 0)
	s.AssertRows("SELECT (SELECT count(*) FROM ration.usage), (SELECT count(*) FROM ration.ledger)", "0|0")
}

func TestDenialBySecondLimitLeavesTheFirstUnchanged(t *testing.T) {
	s := newScenario(t, `
limits:
  daily: {per: user, unit: requests, window: day, max: 10}
  team: {per: team, unit: tokens, window: month, max: 100}`)
	member := alice.withLabels("team", "red")
	s.reserveAndSettle(1, member.withTokens(80))
	s.assertExhausted(member.withTokens(30), "team")
	s.AssertRows("SELECT limit_name, subject, used, reserved FROM ration.usage ORDER BY 1", "daily|alice|1|0", "team|red|80|0")
}

func TestZeroNeverMeansUnlimited(t *testing.T) {
	s := newScenario(t, buildDailyPolicy("tokens", "0"))
	s.assertDenied(alice.withTokens(1), "daily", rationv1.Reason_REASON_NEVER_FITS)
	s.assertDenied(alice.withEstimate(client.Usage{Estimated: true}), "daily", rationv1.Reason_REASON_NEVER_FITS)
}

func TestReservedTokensDenyAsHeld(t *testing.T) {
	s := newScenario(t, buildDailyPolicy("tokens", "100"))
	s.reserveAndSettle(1, alice.withTokens(10))
	s.reserve(alice.withTokens(90))
	denial := s.assertDenied(alice.withTokens(20), "daily", rationv1.Reason_REASON_HELD)
	s.assertDenialMessage(denial, "Other requests in progress are using the remaining allowance. Try again in a moment.", time.Second)
}

func TestWeightedRequestMustFitInFull(t *testing.T) {
	s := newScenario(t, "limits: {credits: {per: user, unit: requests, window: day, max: 511, weights: {search: 10, export: 500}}}")
	ada := newRequest("ada")
	read, search, export := ada.withLabels("feature", "read"), ada.withLabels("feature", "search"), ada.withLabels("feature", "export")
	s.reserveAndSettle(2, read)
	s.reserveAndSettle(1, export)
	s.assertDenialMessage(s.assertExhausted(search, "credits"),
		"Daily limit is too close for this request (it needs 10, with 9 left). Resets at midnight UTC.", 12*time.Hour)
	s.reserveAndSettle(9, read)
	s.assertExhausted(read, "credits")
	s.assertUsed(ada, "credits", 511)
}

func TestShadowLimitNeverDeniesOrFails(t *testing.T) {
	s := newScenario(t, `
limits:
  budget: {per: user, unit: usd, window: day, max: 0.01, shadow: true}
  nothing: {per: user, unit: tokens, window: request, max: 0, shadow: true, visible: true}
  calls: {per: user, unit: requests, window: hour, max: 4}
prices: {painter: {per_request: 0.04}}`)
	ada := newRequest("ada")
	s.reserveAndSettle(2, ada.withLabels("model", "painter").withTokens(1))
	s.reserveAndSettle(1, ada.withLabels("model", "unpriced").withTokens(1))
	s.reserveAndSettle(1, ada) // with no estimate
	s.assertUsed(ada, "budget", 8e7)
	if l := s.getLimitStatus(ada, "nothing"); !l.GetShadow() || l.GetVisible() {
		t.Errorf("got %v, expected it shadow and not visible", l)
	}
	s.assertDenialMessage(s.assertExhausted(ada.withTokens(1), "calls"), "Hourly limit reached (4/4). Try again in 1 hour.", time.Hour)
}

func TestCounterTotalDoesNotOverflow(t *testing.T) {
	s := newScenario(t, "limits: {spend: {unit: usd, window: lifetime, max: unlimited}}")
	largest := newRequest("alice").withEstimate(client.Usage{CostNanoUSD: new(int64(1e15))})
	s.reserveAndSettle(1, largest)
	s.Exec("UPDATE ration.counters SET used = 9e18 - 1e15")
	s.reserveAndSettle(1, largest)
	s.assertReserveFails(largest, codes.FailedPrecondition, "cannot count any higher")
	s.AssertRows("SELECT used FROM ration.usage", "9000000000")
}
