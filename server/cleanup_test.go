package server_test

import (
	"testing"
	"time"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/rationtest"
)

// These tests cover the deletion of counters whose window has ended.

func TestCountersOfShortWindowsAreDeleted(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, `
limits:
  day: {per: user, unit: requests, window: day, max: 9}
  life: {per: user, unit: requests, window: lifetime, max: 9}
  minute: {per: user, unit: requests, window: minute, max: 9}
  refill: {per: user, unit: requests, window: refill 1m, max: 9}
  rolling: {per: user, unit: requests, window: rolling 1h, max: 9}
  slots: {per: user, unit: requests, window: in-flight, max: 9}`)
	quota := s.NewQuotaClient(0)
	r, err := quota.Reserve(t.Context(), &rationv1.ReserveRequest{User: "alice"})
	if err != nil {
		t.Fatal(err)
	}
	assertRowsAfterCleanup := func(d time.Duration, expectedLimits string) {
		t.Helper()
		s.AdvanceClock(d)
		s.WaitForExpiry()
		if err := s.Replicas[0].GetEngine().DeleteEndedCounters(t.Context()); err != nil {
			t.Fatal(err)
		}
		s.AssertRows("SELECT string_agg(limit_name, ' ' ORDER BY limit_name) FROM ration.usage", expectedLimits)
	}
	assertRowsAfterCleanup(15*time.Minute, "day life minute refill rolling slots")
	assertRowsAfterCleanup(90*time.Minute, "day life rolling")
	assertRowsAfterCleanup(72*time.Hour, "day life")

	if _, err := quota.Refund(t.Context(), &rationv1.RefundRequest{ReservationId: r.GetReservationId()}); err != nil {
		t.Fatal(err)
	}
	s.AssertRows("SELECT limit_name, used FROM ration.usage ORDER BY 1", "day|0", "life|0")
}

func TestRollingCounterIsDeletedAfterItsHoldExpires(t *testing.T) {
	s := newScenario(t, "limits: {rolling: {per: user, unit: requests, window: rolling 1m, max: 9}}")
	s.reserve(alice)
	s.AdvanceClock(2 * time.Hour)
	s.WaitForExpiry()
	s.requireNoError(s.Replicas[0].GetEngine().DeleteEndedCounters(t.Context()))
	s.AssertRows("SELECT count(*) FROM ration.counters", "0")
}

func TestSettleRecreatesADeletedRefillCounter(t *testing.T) {
	s := newScenario(t, "limits: {bucket: {per: user, unit: tokens, window: refill 1m, max: 100}}")
	request := newRequest("alice").withEstimate(client.Usage{Estimated: true})
	request.TTL = 3 * time.Hour
	r := s.reserve(request)
	s.AdvanceClock(2 * time.Hour)
	s.requireNoError(s.Replicas[0].GetEngine().DeleteEndedCounters(t.Context()))
	s.AssertRows("SELECT count(*) FROM ration.counters", "0")
	s.requireNoError(r.Settle(t.Context(), client.Usage{Tokens: 70}))
	s.AssertRows("SELECT used, max FROM ration.usage", "70|100")
}

func TestSharedLimitsMemberCountersAreDeleted(t *testing.T) {
	s := newWaitScenario(t, `limits: {tokens: {unit: tokens, window: rolling 24h, max: 10, share: {by: tenant}}}`)
	s.requireNoError(s.reserveOn(0, newTenantRequest("a", 10)).SettleEstimate(t.Context()))
	assertRowsAfterCleanup := func(d time.Duration, rows string) {
		t.Helper()
		s.AdvanceClock(d)
		s.requireNoError(s.Replicas[0].GetEngine().DeleteEndedCounters(t.Context()))
		s.AssertRows("SELECT count(*) FROM ration.counters", rows)
	}
	assertRowsAfterCleanup(12*time.Hour, "2")
	assertRowsAfterCleanup(14*time.Hour, "1")
}
