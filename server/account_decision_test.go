package server_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

func buildSeatPolicy(markup string, inputPrice int) string {
	return fmt.Sprintf(`
account: org
prices: {big: {input: %d, output: 1}}
limits:
  included:
    {display_name: Your organisation's allowance, per: org, unit: usd, window: billing month, plans: {free: 1, pro: 20},
     per_seat: true, markup: %s, visible: true}
  member: {per: [org, user], unit: usd, window: billing month, max: unlimited, markup: 30%%}
  budget: {unit: usd, window: month, max: 1000}`, inputPrice, markup)
}

func (c *customer) assertMax(limit string, expectedDollars int64) {
	c.t.Helper()
	for _, l := range c.hold(0).Limits {
		if l.GetName() == limit && l.GetMax() != expectedDollars*dollar {
			c.t.Errorf("got %v, expected a maximum of $%d", l, expectedDollars)
		}
	}
}

// The second replica has the account in its cache, and makes no read before it decides.
func TestAccountChangeIsInForceOnEveryReplicaAtOnce(t *testing.T) {
	s := newScenario(t, buildSeatPolicy("30%", 1))
	c := &customer{s.addReplicaWithClient(), "acme"}
	c.assertDenied(c.newRequest(0), "included", rationv1.Reason_REASON_NEVER_FITS)
	c.setAccount(&rationv1.SetAccountRequest{Plan: new("pro")})
	for seats := range int64(12) {
		c.setAccount(&rationv1.SetAccountRequest{Seats: new(seats + 1)})
		c.assertMax("included", 20*(seats+1))
	}
	c.setAccount(&rationv1.SetAccountRequest{Maximums: []*rationv1.AccountMaximum{
		{Limit: "included", Value: &rationv1.AccountMaximum_Max{Max: 7 * dollar}},
		{Limit: "member", Value: &rationv1.AccountMaximum_Max{Max: 3 * dollar}},
	}})
	c.assertMax("included", 7)
	c.assertMax("member", 3)
	s.requireNoError(getError(s.NewAdminClient(0).Override(t.Context(), &rationv1.OverrideRequest{
		Counter: c.getCounter(), Change: &rationv1.OverrideRequest_Max{Max: 9 * dollar},
	})))
	c.assertMax("included", 9)
}

func TestAccountPlanIsStoredButNotCompared(t *testing.T) {
	s := newScenario(t, buildSeatPolicy("30%", 1))
	c := s.newCustomer("acme", "free")
	request := c.newRequest(0.5)
	request.ID, request.Metadata = "once", map[string]string{"trace": "4bf9"}
	first := s.reserve(request)
	c.setAccount(&rationv1.SetAccountRequest{Plan: new("pro")})
	if again := s.reserve(request); again.ID != first.ID || again.Limits[0].GetMax() != 20*dollar {
		t.Errorf("the duplicate is %s with %v, expected %s on the new plan", again.ID, again.Limits[0], first.ID)
	}
	c.settle(first, 10)
	s.reserve(c.newRequest(0).withLabels("plan", "pro"))
	s.assertDenied(c.newRequest(0).withLabels("plan", "free"), "included", rationv1.Reason_REASON_EXHAUSTED)
	s.AssertRows("SELECT labels ->> 'plan', metadata ->> 'trace' FROM ration.ledger ORDER BY 1", "free|4bf9", "pro|")
	s.AssertRows("SELECT count(*) FROM ration.counters WHERE allocations IS NOT NULL", "0")
	s.assertAuditPasses()
}

func TestMarkupIsFixedAtTheReserveAndRoundedUpOnce(t *testing.T) {
	s := newScenario(t, buildSeatPolicy("{free: 50%, pro: 0.01%}", 1))
	c := s.newCustomer("acme", "pro")
	request := alice.withLabels("org", c.id, "model", "big").withEstimate(client.Usage{InputTokens: 1})
	held := s.reserve(request)
	s.ApplyPolicy(buildSeatPolicy("200%", 5))
	s.requireNoError(held.Extend(t.Context(), client.Usage{InputTokens: 2}, 0))
	const query = "SELECT limit_name, ((used + reserved) * 1e9)::bigint FROM ration.usage ORDER BY 1"
	s.AssertRows(query, "budget|2000", "included|2001", "member|2600")
	s.requireNoError(held.Settle(t.Context(), client.Usage{InputTokens: 3}))
	s.AssertRows(query, "budget|3000", "included|3001", "member|3900")
	s.requireNoError(getError(s.NewAdminClient(0).Correct(t.Context(), &rationv1.CorrectRequest{
		ReservationId: held.ID, Reason: "recounted", Change: &rationv1.CorrectRequest_Usage{Usage: &rationv1.Usage{InputTokens: 10}},
	})))
	s.AssertRows(query, "budget|10000", "included|10001", "member|13000")
	s.assertAuditPasses()

	denial := s.assertExhausted(c.newRequest(6.666665), "included")
	if expected := "Your organisation's allowance has too little left for this request (it needs $19.9"; !strings.HasPrefix(denial.Message, expected) {
		t.Errorf("got %q, expected %q", denial.Message, expected)
	}
}

func TestCallsFollowTheAccountsBillingWindow(t *testing.T) {
	s := newScenario(t, buildSeatPolicy("0%", 1))
	s.stopClockAt("2026-03-20T12:00:00Z")
	c := s.newCustomer("acme", "pro")
	c.setAccount(&rationv1.SetAccountRequest{BillingAnchor: new("2026-01-15T14:02"), Timezone: new("America/New_York")})
	c.spend(20)
	s.requireNoError(getError(s.client.Record(t.Context(), client.Record{
		User: "alice", Labels: map[string]string{"org": c.id}, Usage: newCost(3), OccurredAt: s.Now().AddDate(0, 0, -10),
	})))
	denial := s.assertExhausted(c.newRequest(1), "included")
	s.assertDenialMessage(denial, "Your organisation's allowance is used up ($20.00/$20.00). Try again in 27 days.", (26*24+6)*time.Hour+2*time.Minute)
	s.assertRetryAfterIsExact(c.newRequest(1), denial)
	s.AssertRows(`SELECT to_char(window_end AT TIME ZONE 'UTC', 'MM-DD HH24:MI'), used FROM ration.usage WHERE limit_name = 'included' ORDER BY 1`,
		"03-15 18:02|3", "04-15 18:02|20", "05-15 18:02|1")
	s.assertAuditPasses()
}
