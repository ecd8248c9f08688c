package server_test

import (
	"testing"

	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// These tests cover when an alert fires.

const alertsQuery = "SELECT threshold, used, max FROM ration.alerts ORDER BY max, threshold"

func buildAlertPolicy(settings string) string {
	return "limits: {daily: {per: user, unit: tokens, alert_at: [80%, 100%], " + settings + "}}"
}

func (s *scenario) grantToAlice(amount int64) {
	s.t.Helper()
	s.requireNoError(getError(s.NewAdminClient(0).Grant(s.t.Context(), &rationv1.GrantRequest{Counter: aliceDaily, Amount: amount})))
}

func TestAdjustWithoutAPlanSetsNoMaximum(t *testing.T) {
	s := newScenario(t, buildAlertPolicy("window: day, plans: {pro: 10}"))
	assertNoBudgetIsFull := func() {
		t.Helper()
		overview, err := s.NewAdminClient(0).GetOverview(t.Context(), &rationv1.GetOverviewRequest{})
		s.requireNoError(err)
		if b := overview.GetBudgets()[0]; b.GetExhausted() > 0 || b.GetLimit().GetState() != rationv1.State_STATE_OK {
			t.Errorf("the budget is %v, expected it not to be full", b)
		}
	}
	assertNoBudgetIsFull()
	s.requireNoError(getError(s.NewAdminClient(0).Adjust(t.Context(), &rationv1.AdjustRequest{Counter: aliceDaily, Used: new(int64(3))})))
	s.AssertRows(alertsQuery)
	s.AssertRows("SELECT used, max FROM ration.usage", "3|")
	assertNoBudgetIsFull()

	s.reserveAndSettle(1, alice.withLabels("plan", "pro").withTokens(7))
	s.AssertRows(alertsQuery, "80|10|10", "100|10|10")
}

func TestEachGrantOfCreditAlertsAgain(t *testing.T) {
	s := newScenario(t, buildAlertPolicy("window: lifetime, max: 0"))
	for range 7 {
		s.grantToAlice(10)
		s.reserveAndSettle(1, alice.withTokens(7))
		if state := s.getLimitStatus(alice, "daily").GetState(); state != rationv1.State_STATE_OK {
			t.Errorf("with 3 of 10 left the state is %v", state)
		}
		s.reserveAndSettle(3, alice.withTokens(1))
	}
	s.AssertRows("SELECT count(*) FROM ration.alerts", "14")
	s.AssertRows(alertsQuery+" OFFSET 12", "80|68|70", "100|70|70")
}

func TestRaisedMaximumAlertsAgain(t *testing.T) {
	s := newScenario(t, buildAlertPolicy("window: day, max: 10, plans: {pro: 20}"))
	s.reserveAndSettle(1, alice.withTokens(10))
	s.grantToAlice(1) // Usage is still over 80%, so that alert does not fire again.
	s.reserveAndSettle(1, alice.withTokens(1))
	s.reserveAndSettle(10, alice.withLabels("plan", "pro").withTokens(1))
	s.assertExhausted(alice.withTokens(1), "daily")
	s.AssertRows(alertsQuery, "80|10|10", "100|10|10", "100|11|11", "80|17|21", "100|21|21")
}

func TestOnlyADenialNearTheMaximumFiresTheLastAlert(t *testing.T) {
	s := newScenario(t, buildAlertPolicy("window: day, max: 1000"))
	s.reserveAndSettle(1, alice.withTokens(200))
	s.assertExhausted(alice.withTokens(900), "daily")
	s.AssertRows(alertsQuery)
	s.reserveAndSettle(1, alice.withTokens(790))
	s.assertExhausted(alice.withTokens(30), "daily")
	s.AssertRows(alertsQuery, "80|990|1000", "100|990|1000")
}
