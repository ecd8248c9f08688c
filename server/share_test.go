package server_test

import (
	"os"
	"regexp"
	"testing"
	"time"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/policy"
)

// These tests cover fair shares and adaptive limits across replicas. Package quota tests the
// algorithms.

func TestSharesAreTheSameOnEveryReplica(t *testing.T) {
	s := newWaitScenario(t, `limits: {slots: {per: model, unit: requests, window: in-flight, max: 12, share: {by: tenant}}}`)
	var held []*client.Reservation
	for range 12 {
		held = append(held, s.reserveOn(0, newTenantRequest("batch", 0)))
	}
	for range 20 {
		s.startWaitingCall(t.Context(), 0, "batch", newTenantRequest("batch", 0))
	}
	for _, tenant := range []string{"app", "app", "app", "app", "app", "chat"} {
		s.startWaitingCall(t.Context(), 1, tenant, newTenantRequest(tenant, 0))
	}
	got := map[string]int{}
	for _, r := range held {
		s.refund(r)
		w := <-s.results
		s.requireNoError(w.err)
		got[w.name]++
	}
	if got["batch"] != 6 || got["app"] != 5 || got["chat"] != 1 {
		t.Errorf("got %v, expected 6, 5 and 1", got)
	}
	s.AssertRows("SELECT limit_name, subject, reserved, max FROM ration.usage", "slots||12|12")
}

func TestShareDemandExpiresWhenItsTenantStopsCalling(t *testing.T) {
	s := newWaitScenario(t, `limits: {slots: {unit: requests, window: in-flight, max: 2, share: {by: tenant}}}`)
	held := s.reserveOn(0, newTenantRequest("batch", 0))
	s.reserveOn(0, newTenantRequest("batch", 0))
	s.assertDeniedOn(1, newTenantRequest("chat", 0), rationv1.Reason_REASON_BUSY)
	s.refund(held)
	s.assertDeniedOn(0, newTenantRequest("batch", 0), rationv1.Reason_REASON_BUSY)
	s.AdvanceClock(2 * time.Second)
	s.reserveOn(0, newTenantRequest("batch", 0))
}

func TestAdaptiveLimitIsOneValueForAllReplicas(t *testing.T) {
	s := newWaitScenario(t, `limits: {slots: {unit: requests, window: in-flight, max: 4, adaptive: {target_latency: 2s}}}`)
	assertMax := func(expected string) {
		t.Helper()
		s.AssertRows("SELECT max FROM ration.usage", expected)
	}
	first, second := s.reserveOn(0, newTenantRequest("a", 0)), s.reserveOn(1, newTenantRequest("a", 0))
	s.AdvanceClock(time.Second)
	s.requireNoError(first.RefundOverloaded(t.Context()))
	s.requireNoError(second.RefundOverloaded(t.Context()))
	assertMax("2")

	s.AdvanceClock(time.Second)
	first, second = s.reserveOn(0, newTenantRequest("a", 0)), s.reserveOn(1, newTenantRequest("a", 0))
	if denied := s.assertDeniedOn(1, newTenantRequest("a", 0), rationv1.Reason_REASON_BUSY); denied.Limits[0].GetMax() != 2 {
		t.Errorf("the other replica reports %v, expected a maximum of 2", denied.Limits[0])
	}
	s.startWaitingCall(t.Context(), 0, "third", newTenantRequest("a", 0))
	s.requireNoError(first.SettleTimed(t.Context(), client.Usage{}, time.Second))
	third := s.assertNextGranted("third")
	s.requireNoError(second.SettleTimed(t.Context(), client.Usage{}, time.Second))
	assertMax("3")

	// The replica that settles it must read the time at which it was reserved.
	s.requireNoError(s.clients[1].Resume(third.ID).SettleTimed(t.Context(), client.Usage{}, 3*time.Second))
	assertMax("2")
}

func TestPoliciesOnTheSharingPageAreValid(t *testing.T) {
	t.Parallel()
	page, err := os.ReadFile("../docs/sharing.md")
	if err != nil {
		t.Fatal(err)
	}
	blocks := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllSubmatch(page, -1)
	if len(blocks) == 0 {
		t.Error("the page has no policy")
	}
	for _, block := range blocks {
		if _, err := policy.Parse("sharing.md", block[1]); err != nil {
			t.Error(err)
		}
	}
}
