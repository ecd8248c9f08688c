package server_test

import (
	"math/rand/v2"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/rationtest"
)

// These tests cover how labels select limits, plans and counters.

func TestRequiredLabelsAndUnlistedPlans(t *testing.T) {
	s := newScenario(t, `
require_labels: [plan]
limits: {daily: {per: user, unit: requests, window: day, plans: {pro: 5}}}`)
	ada := newRequest("ada")
	s.assertReserveFails(ada, codes.InvalidArgument, `labels["plan"] is missing`)
	s.assertReserveFails(ada.withLabels("plan", ""), codes.InvalidArgument, `labels["plan"] is missing`)
	s.assertDenialMessage(s.assertDenied(ada.withLabels("plan", "premium"), "daily", rationv1.Reason_REASON_NEVER_FITS), "This is not available on your plan.", 0)
	s.reserveAndSettle(1, ada.withLabels("plan", "pro"))
	s.assertUsed(ada.withLabels("plan", "pro"), "daily", 1)
}

func TestPlanMatchesInAnyLetterCase(t *testing.T) {
	s := newScenario(t, "limits: {daily: {per: user, unit: requests, window: day, max: 1, plans: {pro: 3}}}")
	ada := newRequest("ada").withLabels("plan", "Pro")
	s.reserveAndSettle(3, ada)
	s.assertExhausted(ada, "daily")
}

func TestModelNamesInAnyLetterCaseShareOneCounter(t *testing.T) {
	s := newScenario(t, "limits: {big: {per: [user, model], unit: requests, window: day, max: 2, when: {model: Vendor/Big*}}}")
	ada := newRequest("Ada")
	s.reserveAndSettle(1, ada.withLabels("model", "vendor/big"))
	s.reserveAndSettle(1, ada.withLabels("model", "VENDOR/BIG"))
	s.assertExhausted(ada.withLabels("model", "Vendor/Big"), "big")
	s.reserveAndSettle(1, newRequest("ada").withLabels("model", "Vendor/Big"))
	s.AssertRows("SELECT subject, used FROM ration.usage ORDER BY used", `["ada","vendor/big"]|1`, `["Ada","vendor/big"]|2`)
	s.AssertRows("SELECT count(DISTINCT labels->>'model') FROM ration.ledger", "3")
	s.assertAuditPasses()
}

func TestLimitCountsByLabelsOfMaximumLength(t *testing.T) {
	names := strings.Split("abcdefghijklmnop", "")
	s := newScenario(t, "limits: {daily: {unit: requests, window: day, max: 1, per: ["+strings.Join(names, ", ")+"]}}")
	ada, random := newRequest("ada"), rand.New(rand.NewPCG(9, 10))
	for _, name := range names {
		value := make([]byte, 256) // random, so that Postgres cannot compress it
		for i := range value {
			value[i] = byte(1 + random.IntN(127))
		}
		ada = ada.withLabels(name, string(value))
	}
	s.reserveAndSettle(1, ada)
	s.assertExhausted(ada, "daily")
	s.reserveAndSettle(1, ada.withLabels("p", "differs only at the end"))
}

func TestSpecialCharactersAreStoredUnchanged(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, "limits: {pair: {per: [user, note], unit: requests, window: day, max: 9}}")
	other := s.AddReplica()
	const text = "'\"\\ {é},\n\t\x1b\x7f\u2028<&>😀 ration.usage"
	request := &rationv1.ReserveRequest{User: text, RequestId: text, Labels: map[string]string{"note": text, text: ""}}
	first := newBatchStream(t, s, 0).sendBatch(newReserveCall(request))[0].GetReserve()
	if duplicate := newBatchStream(t, s, other).sendBatch(newReserveCall(request))[0]; !first.GetGranted() || duplicate.GetReserve().GetReservationId() != first.GetReservationId() {
		t.Errorf("got %v, then %v", first, duplicate)
	}
	got := s.Query(`SELECT user_id = $1, request_id = $1, labels = jsonb_build_object('note', $1, $1, ''), subject::jsonb = jsonb_build_array($1, $1)
		FROM ration.ledger, ration.usage`, text)
	if got != "t|t|t|t" {
		t.Errorf("the comparisons with the sent text returned %s, expected all true", got)
	}
}

func TestCallerLabelDefaultsToTheKeyName(t *testing.T) {
	s := newScenario(t, `
limits:
  backends: {per: caller, unit: requests, window: day, max: 2}
  operators: {when: {caller: operator}, unit: requests, window: day, max: 1}`)
	operator := rationv1.NewQuotaServiceClient(s.Dial(0, rationtest.AdminKey))
	request := &rationv1.ReserveRequest{User: "bob", RequestId: "one"}
	first, err := operator.Reserve(t.Context(), request)
	s.requireNoError(err)
	s.reserveAndSettle(2, alice)
	s.assertExhausted(alice, "backends")
	s.reserveAndSettle(1, alice.withLabels("caller", "cron"))

	// Another key sends a duplicate of the request and settles it, on the counters of the first key.
	duplicate, err := s.NewQuotaClient(0).Reserve(t.Context(), request)
	s.requireNoError(err)
	if duplicate.GetReservationId() != first.GetReservationId() || !duplicate.GetGranted() {
		t.Errorf("the duplicate got %v, expected %v", duplicate, first)
	}
	settled, err := s.NewQuotaClient(0).Settle(t.Context(), &rationv1.SettleRequest{ReservationId: first.GetReservationId()})
	s.requireNoError(err)
	if len(settled.GetLimits()) != 2 {
		t.Errorf("Settle reported %v, expected both limits", settled.GetLimits())
	}
	s.AssertRows("SELECT limit_name, subject, used FROM ration.usage ORDER BY 1, 2",
		"backends|backend|2", "backends|cron|1", "backends|operator|1", "operators||1")
	s.AssertRows("SELECT labels FROM ration.ledger WHERE user_id = 'bob'", "{}")
	s.assertAuditPasses()

	s.WaitUntil("top ranks the callers", func() bool {
		top, err := s.NewAdminClient(0).Top(t.Context(), &rationv1.TopRequest{By: "caller", Unit: "requests"})
		s.requireNoError(err)
		return len(top.GetSpenders()) == 3 && top.GetSpenders()[0].GetValue() == "backend"
	})
}

func TestPauseMatchesTheKeyName(t *testing.T) {
	s := newScenario(t, buildDailyPolicy("requests", "10"))
	s.reserveAndSettle(1, alice)
	s.requireNoError(getError(s.NewAdminClient(0).Pause(t.Context(), &rationv1.PauseRequest{Selector: &rationv1.Selector{Labels: map[string]string{"caller": "backend"}}})))
	s.assertDenied(alice, "", rationv1.Reason_REASON_PAUSED)
	s.reserveAndSettle(1, alice.withLabels("caller", "cron"))
}
