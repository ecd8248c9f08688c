package server_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/rationtest"
)

// These tests cover the content of a denial: its message, its retry time and the output that fits.

func TestEveryWindowReportsAnExactRetryAfter(t *testing.T) {
	const (
		exhausted   = rationv1.Reason_REASON_EXHAUSTED
		rateLimited = rationv1.Reason_REASON_RATE_LIMITED
	)
	// The calls are made at noon on Tuesday 10 March.
	cases := []struct {
		limit      string
		calls      int
		reason     rationv1.Reason
		message    string
		retryAfter time.Duration
	}{
		{"window: minute, unit: requests, max: 2", 2, exhausted, "Per-minute limit reached (2/2). Try again in 1 minute.", time.Minute},
		{"window: hour, unit: tokens, max: 2000", 2, exhausted, "Hourly limit reached (2,000/2,000 tokens). Try again in 1 hour.", time.Hour},
		{"window: day, unit: usd, max: 0.50", 2, exhausted, "Daily limit reached ($0.50/$0.50). Resets at midnight UTC.", 12 * time.Hour},
		{
			"window: day, unit: tokens, max: 2500", 2, exhausted,
			"Daily limit is too close for this request (it needs 1,000 tokens, with 500 tokens left). Resets at midnight UTC.", 12 * time.Hour,
		},
		{"window: week, unit: requests, max: 2", 2, exhausted, "Weekly limit reached (2/2). Resets on Monday at midnight UTC.", (5*24 + 12) * time.Hour},
		{"window: month, unit: requests, max: 2", 2, exhausted, "Monthly limit reached (2/2). Resets on 1 April at midnight UTC.", (21*24 + 12) * time.Hour},
		{"window: first-use 5h, unit: requests, max: 2", 2, exhausted, "Usage limit reached (2/2). Try again in 5 hours.", 5 * time.Hour},
		{"window: rolling 50m, unit: tokens, max: 2000", 2, exhausted, "Usage limit reached (2,000/2,000 tokens). Try again in 51 minutes.", 51 * time.Minute},
		{"window: refill 1s, unit: requests, max: 5", 5, rateLimited, "Too many requests too quickly. Try again in 1 second.", 200 * time.Millisecond},
		{"window: refill 1s, unit: requests, max: 3", 3, rateLimited, "Too many requests too quickly. Try again in 1 second.", 333_334 * time.Microsecond},
		{"window: refill 1m, unit: tokens, max: 2500", 2, rateLimited, "Too many requests too quickly. Try again in 12 seconds.", 12 * time.Second},
		{"window: refill 1h, unit: usd, max: 1, burst: 0.25", 1, rateLimited, "Too many requests too quickly. Try again in 15 minutes.", 15 * time.Minute},
	}
	var text strings.Builder
	text.WriteString("prices: {'*': {per_request: 0.25}}\nlimits:\n")
	for i, c := range cases {
		fmt.Fprintf(&text, "  limit-%d: {per: user, when: {user: limit-%[1]d}, %s}\n", i, c.limit)
	}
	s := newScenario(t, text.String())
	for i, c := range cases {
		s.stopClockAt("2026-03-10T12:00:00Z")
		request := newRequest(fmt.Sprint("limit-", i)).withTokens(1000)
		s.reserveAndSettle(c.calls, request)
		denial := s.assertDenied(request, request.User, c.reason)
		s.assertDenialMessage(denial, c.message, c.retryAfter)
		s.assertRetryAfterIsExact(request, denial)
	}
}

func TestRetryAfterHeaderIsRoundedUp(t *testing.T) {
	s := newScenario(t, "limits: {rate: {per: user, unit: requests, window: refill 1s, max: 5}}")
	post := func() (code int, retryAfter string) {
		url := "http://" + s.Replicas[0].GetHTTPAddr() + "/v1/reserve"
		request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, url, strings.NewReader(`{"user": "ada"}`))
		s.requireNoError(err)
		request.Header.Set("Authorization", "Bearer "+rationtest.CallerKey)
		request.Header.Set("Content-Type", "application/json")
		request.Close = true
		response, err := http.DefaultClient.Do(request)
		s.requireNoError(err)
		defer response.Body.Close()
		return response.StatusCode, response.Header.Get("Retry-After")
	}
	s.reserveAndSettle(5, newRequest("ada"))
	if code, retryAfter := post(); code != http.StatusTooManyRequests || retryAfter != "1" {
		t.Errorf("got %d with retry-after %q, expected 429 and 1", code, retryAfter)
	}
	s.AdvanceClock(time.Second)
	if code, _ := post(); code != http.StatusOK {
		t.Errorf("a second later got %d, expected 200", code)
	}
}

func TestDenialNamesTheLimitWithTheLongestRetryAfter(t *testing.T) {
	s := newScenario(t, `limits:
  rate: {per: user, unit: requests, window: refill 1m, max: 1}
  daily: {per: user, unit: requests, window: day, max: 1}
  hourly: {per: user, unit: requests, window: hour, max: 1}`)
	ada := newRequest("ada")
	s.reserveAndSettle(1, ada)
	s.assertRetryAfterIsExact(ada, s.assertExhausted(ada, "daily"))
}

func TestDenialMessageHasAmountsOfVisibleLimitsOnly(t *testing.T) {
	const text = "{limits: {budget: {unit: usd, window: day, max: 1234%s}}, prices: {'*': {input: 1_000_000, output: 0}}}"
	s := newScenario(t, fmt.Sprintf(text, ""))
	ada := newRequest("ada")
	s.assertDenialMessage(s.assertDenied(ada.withTokens(1235), "budget", rationv1.Reason_REASON_NEVER_FITS), "This request is too large. Try a smaller one.", 0)
	s.reserveAndSettle(1, ada.withTokens(1234))
	s.assertDenialMessage(s.assertExhausted(ada.withTokens(1), "budget"), "This service has reached its usage limit. Try again in 12 hours.", 12*time.Hour)

	s.ApplyPolicy(fmt.Sprintf(text, ", visible: true"))
	s.assertDenialMessage(s.assertExhausted(ada.withTokens(1), "budget"), "Daily limit reached ($1,234.00/$1,234.00). Resets at midnight UTC.", 12*time.Hour)
}

func TestOutputTokensThatFitIsMaximal(t *testing.T) {
	s := newScenario(t, `
limits:
  budget: {per: user, unit: usd, window: day, max: 0.01, plans: {rich: 100}}
  tokens: {per: user, unit: tokens, window: day, max: 3000}
  calls: {per: user, unit: requests, window: day, max: 2}
  trial: {per: user, unit: tokens, window: day, max: 1, shadow: true}
prices: {large: {input: 3, output: 15}}`)
	newModelRequest := func(user string, input, output int64) testRequest {
		return newRequest(user).withLabels("model", "large", "plan", user).withEstimate(client.Usage{InputTokens: input, OutputTokens: output})
	}
	// Each user has spent 1,000 input tokens ($0.003), and requests as many again.
	for _, c := range []struct {
		user, limit string
		fit         int64
	}{
		{"poor", "budget", 266}, // $0.004 at $15 a million
		{"rich", "tokens", 1000},
	} {
		s.reserveAndSettle(1, newModelRequest(c.user, 1000, 0))
		if got := s.assertExhausted(newModelRequest(c.user, 1000, c.fit+1), c.limit).OutputTokensThatFit; got != c.fit {
			t.Errorf("%s: %d output tokens fit, expected %d", c.user, got, c.fit)
		}
		s.requireNoError(s.reserve(newModelRequest(c.user, 1000, c.fit)).Refund(t.Context()))
	}

	tooMuchInput := s.assertExhausted(newModelRequest("rich", 2500, 100), "tokens")
	s.reserveAndSettle(1, newModelRequest("rich", 1, 0))
	noCallsLeft := s.assertExhausted(newModelRequest("rich", 1, 100), "calls")
	if tooMuchInput.OutputTokensThatFit != 0 || noCallsLeft.OutputTokensThatFit != 0 {
		t.Errorf("got %#v and %#v, expected OutputTokensThatFit = 0 in both", tooMuchInput, noCallsLeft)
	}
}
