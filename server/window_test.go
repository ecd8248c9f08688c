package server_test

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// These tests cover how each kind of window changes with time.

const utcWindowsQuery = `SELECT window_start AT TIME ZONE 'UTC', used, reserved FROM ration.usage ORDER BY 1`

func TestClosingAfterMidnightChargesThePreviousDay(t *testing.T) {
	s := newScenario(t, "limits: {daily: {per: user, unit: tokens, window: day, max: 1000}}")
	ada := newRequest("ada")
	s.stopClockAt("2026-03-10T23:59:59Z")
	settled, refunded := s.reserve(ada.withTokens(100)), s.reserve(ada.withTokens(200))
	s.stopClockAt("2026-03-11T00:00:01Z")
	s.reserveAndSettle(1, ada.withTokens(7))
	s.AssertRows(utcWindowsQuery, "2026-03-10 00:00:00|0|300", "2026-03-11 00:00:00|7|0")

	s.requireNoError(settled.Settle(t.Context(), client.Usage{Tokens: 150}))
	s.requireNoError(refunded.Refund(t.Context()))
	s.AssertRows(utcWindowsQuery, "2026-03-10 00:00:00|150|0", "2026-03-11 00:00:00|7|0")
}

func TestDayResetsWhileTheReplicaIsStopped(t *testing.T) {
	s := newScenario(t, "limits: {daily: {per: user, unit: requests, window: day, max: 2}}")
	ada := newRequest("ada")
	s.reserveAndSettle(2, ada)
	s.StopReplica(0)
	s.stopClockAt("2026-03-11T06:00:00Z")
	s.RestartReplica(0)
	s.assertUsed(ada, "daily", 0)
	s.reserveAndSettle(2, ada)
	s.assertExhausted(ada, "daily")
}

func TestDayEndsAtMidnightInItsZone(t *testing.T) {
	s := newScenario(t, "{timezone: Asia/Tokyo, limits: {daily: {per: user, unit: requests, window: day, max: 1}}}")
	ada := newRequest("ada")
	s.reserveAndSettle(1, ada)
	denial := s.assertExhausted(ada, "daily")
	s.assertDenialMessage(denial, "Daily limit reached (1/1). Resets at midnight Asia/Tokyo.", 3*time.Hour)
	s.assertRetryAfterIsExact(ada, denial)
	s.AssertRows(utcWindowsQuery, "2026-03-09 15:00:00|1|0", "2026-03-10 15:00:00|1|0")
}

func TestDayHas23HoursWhenDaylightSavingStarts(t *testing.T) {
	s := newScenario(t, "limits: {daily: {unit: requests, window: day, timezone: America/New_York, max: 1}}")
	s.stopClockAt("2026-03-08T00:00:00-05:00")
	s.reserveAndSettle(1, newRequest("ada"))
	s.AssertRows("SELECT extract(epoch FROM window_end - window_start)::integer FROM ration.usage", "82800")
	s.assertRetryAfterIsExact(newRequest("ada"), s.assertExhausted(newRequest("ada"), "daily"))
}

func TestResetDay31IsClampedToShorterMonths(t *testing.T) {
	s := newScenario(t, "limits: {monthly: {per: user, unit: requests, window: month, reset_day: 31, max: 1}}")
	ada := newRequest("ada")
	s.stopClockAt("2026-01-31T00:00:00Z")
	s.reserveAndSettle(1, ada)
	for range 3 {
		s.assertRetryAfterIsExact(ada, s.assertExhausted(ada, "monthly"))
	}
	s.AssertRows(`SELECT (window_start AT TIME ZONE 'UTC')::date, (window_end AT TIME ZONE 'UTC')::date FROM ration.usage ORDER BY 1`,
		"2026-01-31|2026-02-28", "2026-02-28|2026-03-31", "2026-03-31|2026-04-30", "2026-04-30|2026-05-31")
}

func TestInFlightRequestAndLifetimeWindowsNeverReset(t *testing.T) {
	s := newScenario(t, `limits:
  slots: {per: user, unit: requests, window: in-flight, max: 1}
  size: {per: user, unit: tokens, window: request, max: 1000}
  credit: {per: user, unit: tokens, window: lifetime, max: 2000}`)
	ada := newRequest("ada").withTokens(1000)
	s.assertDenialMessage(s.assertDenied(ada.withTokens(1001), "size", rationv1.Reason_REASON_NEVER_FITS),
		"This request is too large (it needs 1,001 tokens, and the limit is 1,000 tokens). Try a smaller one.", 0)

	open := s.reserve(ada)
	s.assertDenialMessage(s.assertDenied(ada, "slots", rationv1.Reason_REASON_BUSY),
		"Too much is in progress at once (1/1). Try again in a moment.", time.Second)
	s.requireNoError(open.SettleEstimate(t.Context()))

	s.reserveAndSettle(1, ada)
	s.stopClockAt("2036-03-10T12:00:00Z")
	s.assertDenialMessage(s.assertExhausted(ada, "credit"), "Credit limit reached (2,000/2,000 tokens).", 0)
}

func TestFirstUseStartsWithAGrantedCall(t *testing.T) {
	s := newScenario(t, "limits: {session: {per: user, unit: tokens, window: first-use 5h, max: 10}}")
	ada := newRequest("ada").withTokens(5)
	s.assertDenied(ada.withTokens(11), "session", rationv1.Reason_REASON_NEVER_FITS)
	s.AdvanceClock(time.Hour)
	s.reserveAndSettle(1, ada)
	s.AdvanceClock(4 * time.Hour)
	s.reserveAndSettle(1, ada)
	s.assertDenialMessage(s.assertExhausted(ada, "session"), "Usage limit reached (10/10 tokens). Try again in 1 hour.", time.Hour)
	s.AdvanceClock(time.Hour)
	s.assertUsed(ada, "session", 0)
}

func TestLateSettleMovesAnEndedFirstUseWindow(t *testing.T) {
	s := newScenario(t, "limits: {session: {per: user, unit: tokens, window: first-use 1m, max: 100}}")
	held := s.reserve(alice.withTokens(40))
	s.AdvanceClock(2 * time.Minute)
	s.requireNoError(held.Settle(t.Context(), client.Usage{Tokens: 30}))

	s.AssertRows("SELECT window_end AT TIME ZONE 'UTC', used, reserved FROM ration.usage", "2026-03-10 12:01:00|30|0")
	s.assertUsed(alice, "session", 0)
	s.assertAuditPasses()
	s.reserveAndSettle(1, alice.withTokens(100))
	s.AssertRows("SELECT window_end AT TIME ZONE 'UTC', used, reserved FROM ration.usage", "2026-03-10 12:03:00|100|0")
}

func TestRollingAllowanceReturnsCallByCall(t *testing.T) {
	s := newScenario(t, "limits: {recent: {per: user, unit: requests, window: rolling 24h, max: 3}}")
	ada, random := newRequest("ada"), rand.New(rand.NewPCG(7, 8))
	var callTimes []time.Time
	for range 3 {
		s.AdvanceClock(time.Hour + time.Duration(random.Int64N(int64(5*time.Hour))))
		s.reserveAndSettle(1, ada)
		callTimes = append(callTimes, s.Now())
	}
	for i := range 6 {
		s.assertRetryAfterIsExact(ada, s.assertExhausted(ada, "recent"))
		callTimes = append(callTimes, s.Now())
		if late := s.Now().Sub(callTimes[i]) - 24*time.Hour; late < 0 || late > 24*time.Hour/50 {
			t.Errorf("the allowance of call %d returned %v late, expected at most a fiftieth of the window", i, late)
		}
	}
}

func TestRefillSpendsRequestsButHoldsTokens(t *testing.T) {
	s := newScenario(t, `limits:
  calls: {per: user, unit: requests, window: refill 1h, max: 10}
  tokens: {per: user, unit: tokens, window: refill 1m, max: 600}`)
	ada := newRequest("ada").withTokens(600)
	s.requireNoError(s.reserve(ada).Refund(t.Context()))
	s.assertUsed(ada, "calls", 1)
	s.assertUsed(ada, "tokens", 0)

	open := s.reserve(ada)
	s.AdvanceClock(5 * time.Minute)
	s.assertDenied(ada, "tokens", rationv1.Reason_REASON_HELD)
	s.requireNoError(open.Settle(t.Context(), client.Usage{Tokens: 900}))
	denial := s.assertDenied(ada, "tokens", rationv1.Reason_REASON_RATE_LIMITED)
	s.assertDenialMessage(denial, "Too many requests too quickly. Try again in 2 minutes.", 90*time.Second)
	s.assertRetryAfterIsExact(ada, denial)
}

func buildRefillPolicy(per, staffMax string) string {
	return "limits: {burst: {per: " + per + ", unit: requests, window: refill 1h, max: 5, plans: {staff: " + staffMax + `}},
  closed: {when: {feature: closed}, unit: requests, window: day, max: 0}}`
}

func TestOnePlanDoesNotRefillAnother(t *testing.T) {
	freeLabels, staffLabels := map[string]string{"tenant": "acme"}, map[string]string{"tenant": "acme", "plan": "staff"}
	for name, staffCall := range map[string]*rationv1.Call{
		"status":  newStatusCall("ann", staffLabels),
		"denied":  newReserveCall(&rationv1.ReserveRequest{User: "ann", Labels: map[string]string{"tenant": "acme", "plan": "staff", "feature": "closed"}}),
		"granted": newReserveCall(&rationv1.ReserveRequest{User: "ann", Labels: staffLabels}),
	} {
		for _, staffMax := range []string{"unlimited", "1_000_000"} {
			t.Run(name+" "+staffMax, func(t *testing.T) {
				s := newScenario(t, buildRefillPolicy("tenant", staffMax))
				calls, grantCount := newBatchStream(t, s.Service, 0), 0
				for range 20 {
					s.AdvanceClock(time.Second)
					free := newReserveCall(&rationv1.ReserveRequest{User: "ann", Labels: freeLabels})
					if calls.sendBatch(newStatusCall("ann", staffLabels), free, staffCall)[1].GetReserve().GetGranted() {
						grantCount++
					}
				}
				if grantCount != 5 {
					t.Errorf("granted %d calls on the free plan, expected 5", grantCount)
				}
			})
		}
	}
}

func TestUsageDrainsAtTheRateOfItsOwnPlan(t *testing.T) {
	s := newScenario(t, buildRefillPolicy("user", "60"))
	staff := alice.withLabels("plan", "staff")
	s.reserveAndSettle(5, alice)
	s.reserveAndSettle(30, staff)

	s.AdvanceClock(12 * time.Minute) // one call of the free plan, and twelve of the staff plan
	s.assertUsed(staff, "burst", 22)
	s.AssertRows("SELECT used FROM ration.usage WHERE limit_name = 'burst'", "22")
	denial := s.assertDenied(alice, "burst", rationv1.Reason_REASON_RATE_LIMITED)
	if denial.RetryAfter != 17*time.Minute {
		t.Errorf("retry after %v, expected 17m", denial.RetryAfter)
	}
	s.assertRetryAfterIsExact(alice, denial)
}

func TestWindowsRecoverFromAClockThatWasAhead(t *testing.T) {
	for window, reason := range map[string]rationv1.Reason{
		"refill 1m":    rationv1.Reason_REASON_RATE_LIMITED,
		"rolling 1m":   rationv1.Reason_REASON_EXHAUSTED,
		"first-use 1m": rationv1.Reason_REASON_EXHAUSTED,
	} {
		t.Run(window, func(t *testing.T) {
			s := newScenario(t, "limits: {rate: {per: user, unit: requests, window: "+window+", max: 1}}")
			s.AdvanceClock(24 * time.Hour)
			held := s.reserve(alice)
			s.AdvanceClock(-24 * time.Hour)

			// Setting the clock back returns no allowance by itself.
			denial := s.assertDenied(alice, "rate", reason)
			if denial.RetryAfter != time.Minute {
				t.Errorf("retry after %v, expected 1m", denial.RetryAfter)
			}
			s.assertRetryAfterIsExact(alice, denial)
			s.requireNoError(held.Settle(t.Context(), client.Usage{}))
			s.assertRetryAfterIsExact(alice, s.assertDenied(alice, "rate", reason))
			s.assertAuditPasses()
			s.AdvanceClock(23*time.Hour + 58*time.Minute)
			s.assertAuditPasses()
		})
	}
}
