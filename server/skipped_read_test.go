package server_test

import (
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/netfault"
	"github.com/ration/ration/internal/testing/rationtest"
)

// In these tests, the stored state changes while a replica skips reads. Its responses must equal
// those of a replica that reads.

const highCapacityPolicy = `
limits:
  daily: {per: user, unit: tokens, window: day, max: 1000, plans: {pro: 5000}, alert_at: [50%]}
  everyone: {unit: tokens, window: month, max: unlimited}`

const firedAlertsQuery = "SELECT subject, threshold, used, max FROM ration.alerts"

// enableSkippedReads makes enough calls without a conflict that the replica starts to skip reads.
func (s *scenario) enableSkippedReads() {
	s.t.Helper()
	s.reserveAndSettle(6, newRequest("other-user").withTokens(1))
}

func (s *scenario) assertFirstLimit(limits []*client.Limit, used, reserved, maximum int64) {
	s.t.Helper()
	if l := limits[0]; l.GetUsed() != used || l.GetReserved() != reserved || l.GetMax() != maximum {
		s.t.Errorf("got %v, expected %d used and %d reserved of %d", l, used, reserved, maximum)
	}
}

func (s *scenario) overrideAliceMax(maximum int64, until *timestamppb.Timestamp) {
	s.t.Helper()
	s.requireNoError(getError(s.NewAdminClient(1).Override(s.t.Context(), &rationv1.OverrideRequest{
		Counter: aliceDaily, Change: &rationv1.OverrideRequest_Max{Max: maximum}, Until: until,
	})))
}

func TestSkippedReadsDoNotChangeResponses(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]func(s, other *scenario){
		"usage on another replica": func(s, other *scenario) {
			other.reserveAndSettle(1, alice.withTokens(100))
			other.reserve(alice.withTokens(20))
			r := s.reserve(alice.withTokens(3))
			s.assertFirstLimit(r.Limits, 100, 23, 1000)
			other.reserveAndSettle(1, alice.withTokens(50))
			s.requireNoError(r.Settle(s.t.Context(), client.Usage{Tokens: 2}))
			s.assertFirstLimit(r.Limits, 152, 20, 1000)
		},
		"a hold on another replica": func(s, other *scenario) {
			other.reserve(alice.withTokens(995))
			s.assertDenied(alice.withTokens(6), "daily", rationv1.Reason_REASON_HELD)
		},
		"a grant": func(s, _ *scenario) {
			s.requireNoError(getError(s.NewAdminClient(1).Grant(s.t.Context(), &rationv1.GrantRequest{Counter: aliceDaily, Amount: 7})))
			s.assertFirstLimit(s.reserve(alice.withTokens(1)).Limits, 0, 1, 1007)
		},
		"a grant that adds the capacity": func(s, _ *scenario) {
			s.requireNoError(getError(s.NewAdminClient(1).Grant(s.t.Context(), &rationv1.GrantRequest{Counter: aliceDaily, Amount: 7})))
			s.reserve(alice.withTokens(1007))
		},
		"an override": func(s, _ *scenario) {
			s.overrideAliceMax(5, nil)
			s.assertDenied(alice.withTokens(6), "daily", rationv1.Reason_REASON_NEVER_FITS)
		},
		"an override that is cleared": func(s, _ *scenario) {
			s.overrideAliceMax(9000, nil)
			s.reserveAndSettle(1, alice.withTokens(1))
			s.enableSkippedReads()
			s.requireNoError(getError(s.NewAdminClient(1).Override(s.t.Context(), &rationv1.OverrideRequest{
				Counter: aliceDaily, Change: &rationv1.OverrideRequest_Clear{Clear: true},
			})))
			s.assertDenied(alice.withTokens(1001), "daily", rationv1.Reason_REASON_NEVER_FITS)
		},
		"an override that a restore has lost": func(s, _ *scenario) {
			s.overrideAliceMax(9000, nil)
			s.reserve(alice.withTokens(1))
			s.Exec("DELETE FROM ration.overrides; UPDATE ration.settings SET overrides_revision = 0")
			s.enableSkippedReads()
			s.overrideAliceMax(5, nil)
			s.assertDenied(alice.withTokens(6), "daily", rationv1.Reason_REASON_NEVER_FITS)
		},
		"an alert threshold": func(s, other *scenario) {
			other.reserveAndSettle(1, alice.withTokens(499))
			s.reserveAndSettle(1, alice.withTokens(1))
			s.AssertRows(firedAlertsQuery, "alice|50|500|1000")
		},
		"a change of plan": func(s, other *scenario) {
			r := s.reserve(alice.withLabels("plan", "pro").withTokens(1))
			other.reserveAndSettle(1, alice.withTokens(1))
			s.requireNoError(r.Settle(s.t.Context(), client.Usage{Tokens: 600}))
			s.AssertRows(firedAlertsQuery, "alice|50|601|1000")
		},
		"a pause": func(s, _ *scenario) {
			s.requireNoError(getError(s.NewAdminClient(1).Pause(s.t.Context(), &rationv1.PauseRequest{})))
			s.assertDenied(alice.withTokens(1), "", rationv1.Reason_REASON_PAUSED)
		},
		"a new day": func(s, _ *scenario) {
			s.AdvanceClock(24 * time.Hour)
			s.reserveAndSettle(1, alice.withTokens(1))
			s.AssertRows("SELECT window_start::date FROM ration.usage WHERE subject = 'alice'", "2026-03-11")
		},
		"a clock set back": func(s, _ *scenario) {
			s.AdvanceClock(-24 * time.Hour)
			s.reserveAndSettle(1, alice.withTokens(1))
			s.AssertRows("SELECT window_start::date FROM ration.usage WHERE subject = 'alice'", "2026-03-09")
		},
		"a deleted row": func(s, _ *scenario) {
			r := s.reserve(alice.withEstimate(client.Usage{Estimated: true}))
			s.Exec("DELETE FROM ration.counters WHERE subject = 'alice'")
			s.requireNoError(r.Settle(s.t.Context(), client.Usage{Tokens: 2}))
			s.AssertRows("SELECT count(*) FROM ration.counters WHERE subject = 'alice'", "0")
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScenario(t, highCapacityPolicy)
			other := s.addReplicaWithClient()
			s.enableSkippedReads()
			test(s, other)
		})
	}
}

func TestSkippedReadStillLogsAShadowDenial(t *testing.T) {
	s := newScenario(t, "limits: {trial: {per: user, unit: tokens, window: day, max: 100, shadow: true}}")
	s.addReplicaWithClient().reserveAndSettle(1, alice.withTokens(100))
	s.enableSkippedReads()
	s.reserve(alice.withTokens(1))
	s.WaitUntil("the denial is logged", func() bool { return s.Query("SELECT user_id, used FROM ration.denials") == "alice|100" })
}

func TestCallsWithCapacitySkipAllReads(t *testing.T) {
	s := newScenario(t, highCapacityPolicy)
	s.addReplicaWithClient()
	s.overrideAliceMax(9000, timestamppb.New(rationtest.StartTime.Add(time.Hour)))
	replica, proxy := s.addProxiedReplica()
	calls := newBatchStream(t, s.Service, replica)
	reserve := func(user string) string {
		return calls.sendBatch(newReserveCall(newTenTokenReserve(user, "")))[0].GetReserve().GetReservationId()
	}
	for range 12 {
		reserve("alice")
	}

	read := proxy.InterceptRequest("\x00read_", netfault.Deliver, nil)
	// The Refund makes an unread total negative under a maximum of math.MaxInt64, which must not
	// overflow.
	results := calls.sendBatch(newRefundCall(reserve("alice")), newSettleCall(reserve("new-user"), nil), newReserveCall(newTenTokenReserve("bob", "")))
	if got, expected := formatResult(results[0]), "ok daily=0+120/9000 everyone=0+130/0"; got != expected {
		t.Errorf("got %s, expected %s", got, expected)
	}
	assertNoRead(t, read)
}

func assertNoRead(t *testing.T, read <-chan struct{}) {
	t.Helper()
	select {
	case <-read:
		t.Error("a counter or a reservation was read")
	default:
	}
}

func TestSpentBudgetWithAGrantAndAnAlertIsNotRead(t *testing.T) {
	s := newScenario(t, "limits: {budget: {unit: tokens, window: month, max: 50000, alert_at: [80%, 90%]}}")
	other, admin, budget := s.addReplicaWithClient(), s.NewAdminClient(1), &rationv1.Counter{Limit: "budget"}
	s.requireNoError(getError(admin.Grant(t.Context(), &rationv1.GrantRequest{Counter: budget, Amount: 50000})))
	other.reserveAndSettle(1, alice.withTokens(85000))
	replica, proxy := s.addProxiedReplica()
	stream := newBatchStream(t, s.Service, replica)
	reserveUntilSkipping := func() {
		for range 12 {
			stream.sendBatch(newReserveCall(newTenTokenReserve("bob", "")))
		}
	}
	assertReserve := func(expected string) {
		t.Helper()
		if got := formatResult(stream.sendBatch(newReserveCall(newTenTokenReserve("bob", "")))[0]); !strings.HasSuffix(got, expected) {
			t.Errorf("got %s, expected %s", got, expected)
		}
	}

	reserveUntilSkipping()
	read := proxy.InterceptRequest("\x00read_", netfault.Deliver, nil)
	assertReserve("budget=85000+130/100000")
	assertNoRead(t, read)

	s.requireNoError(getError(admin.Grant(t.Context(), &rationv1.GrantRequest{Counter: budget, Amount: 1})))
	assertReserve("budget=85000+140/100001")

	// A restore can lose an alert that the replica has seen.
	reserveUntilSkipping()
	s.Exec("DELETE FROM ration.alerts; UPDATE ration.counters SET memo = NULL")
	assertReserve("budget=85000+270/100001")
	s.AssertRows("SELECT threshold FROM ration.alerts", "80")
}
