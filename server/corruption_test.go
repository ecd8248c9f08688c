package server_test

import (
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/rationtest"
)

// These tests check that a corrupt or rejected row fails only the calls that use it.

func TestEditedCounterStillClosesItsHolds(t *testing.T) {
	for _, window := range []string{"day", "rolling 24h"} {
		t.Run(window, func(t *testing.T) {
			s := newScenario(t, "limits: {daily: {per: user, unit: tokens, window: "+window+", max: 100}}")
			held := s.reserve(alice.withTokens(10))
			s.reserve(alice.withTokens(20))
			s.Exec("UPDATE ration.counters SET reserved = 0")
			s.requireNoError(held.Settle(t.Context(), client.Usage{Tokens: 5}))
			s.AdvanceClock(time.Hour)
			s.WaitForExpiry()
			s.assertUsed(alice, "daily", 25)
			s.assertAuditPasses()
		})
	}
}

func TestUnreadableRowFailsItsCallsWithoutSplittingTheBatch(t *testing.T) {
	for name, damage := range map[string]string{
		"counter":     `UPDATE ration.counters SET timeline = '\x00'`,
		"reservation": `UPDATE ration.history SET terms = '\xff'`,
	} {
		t.Run(name, func(t *testing.T) {
			s := newScenario(t, "limits: {hourly: {per: user, unit: tokens, window: rolling 1h, max: 100}}")
			held := s.reserve(alice.withTokens(10))
			s.Exec(damage)
			results := newBatchStream(t, s.Service, s.AddReplica()).
				sendBatch(newReserveCall(newTenTokenReserve("bob", "")), newSettleCall(held.ID, nil), newReserveCall(newTenTokenReserve("carol", "")))
			if err := results[1].GetError(); err.GetReason() != "INTERNAL" || !strings.Contains(err.GetMessage(), "ration audit") {
				t.Errorf("got %v, expected an error that names `ration audit`", results[1])
			}
			s.AssertRows("SELECT count(*), count(DISTINCT xmin::text) FROM ration.history WHERE user_id <> 'alice'", "2|1")
		})
	}
}

func TestConstraintViolationOrPanicFailsOnlyItsCall(t *testing.T) {
	const policy = `
limits:
  daily: {per: user, unit: tokens, window: day, max: 100}
  images: {per: user, when: {feature: image}, unit: requests, window: day, max: 5}`
	s := newScenario(t, policy)
	held := s.reserve(alice.withTokens(10))
	s.Exec("ALTER TABLE ration.counters ADD CHECK (used = 0)")
	s.Exec("DELETE FROM ration.limits WHERE name = 'images'; UPDATE ration.settings SET revision = revision + 1")
	image := newTenTokenReserve("carol", "")
	image.Labels = map[string]string{"feature": "image"}

	for name, failingCall := range map[string]*rationv1.Call{
		"a row that Postgres rejects": newSettleCall(held.ID, nil),
		"a panic":                     newReserveCall(image),
	} {
		results := newBatchStream(t, s.Service, 0).sendBatch(newReserveCall(newTenTokenReserve("bob", "")), failingCall, newReserveCall(newTenTokenReserve("dave", "")))
		if !results[0].GetReserve().GetGranted() || results[1].GetError().GetReason() != "INTERNAL" || !results[2].GetReserve().GetGranted() {
			t.Errorf("%s: got %v, expected a grant, INTERNAL and a grant", name, results)
		}
	}
}

func TestCallThatPostgresRejectsFailsNoOther(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, buildDailyPolicy("requests", "9"))
	s.Exec("CREATE INDEX ON ration.history ((CASE user_id WHEN 'rejected' THEN user_id::integer END))")
	var calls []*rationv1.Call
	for user := range strings.FieldsSeq("a b rejected c d") {
		calls = append(calls, newReserveCall(&rationv1.ReserveRequest{User: user}))
	}
	for i, result := range newBatchStream(t, s, 0).sendBatch(calls...) {
		if granted := result.GetReserve().GetGranted(); granted == (i == 2) || i == 2 && codes.Code(result.GetError().GetCode()) != codes.Internal {
			t.Errorf("call %d: got %v, expected INTERNAL for call 2 and a grant for the others", i, result)
		}
	}
	s.AssertRows("SELECT string_agg(subject, ' ' ORDER BY subject) FROM ration.usage", "a b c d")
}
