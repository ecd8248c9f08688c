package server_test

import (
	"strconv"
	"testing"

	"github.com/ration/ration/client"
)

func formatSharePolicy(by string) string {
	return `limits: {slots: {per: model, unit: requests, window: in-flight, max: 12, share: {by: ` + by + `}}}`
}

func newRegionRequest(region, tenant string) client.Request {
	return client.Request{User: tenant, Labels: map[string]string{"region": region, "tenant": tenant, "model": "Large"}}
}

func TestTwoLevelSharesAreTheSameOnEveryReplica(t *testing.T) {
	s := newWaitScenario(t, formatSharePolicy("tenant"))
	var held []*client.Reservation
	for range 12 {
		held = append(held, s.reserveOn(0, newRegionRequest("us", "earlier")))
	}
	s.ApplyPolicy(formatSharePolicy("[region, tenant]"))
	for range 7 {
		for _, tenant := range []string{"a", "b", "c"} {
			s.startWaitingCall(t.Context(), 0, tenant, newRegionRequest("us", tenant))
		}
		s.startWaitingCall(t.Context(), 1, "eu", newRegionRequest("eu", "a"))
	}
	got := map[string]int{}
	for i, r := range held {
		s.refund(r)
		w := <-s.results
		s.requireNoError(w.err)
		got[w.name]++
		held[i] = w.Reservation
	}
	if got["a"] != 2 || got["b"] != 2 || got["c"] != 2 || got["eu"] != 6 {
		t.Errorf("got %v, expected 2, 2, 2 and 6", got)
	}
	s.AssertRows("SELECT limit_name, subject, reserved, max FROM ration.usage", "slots|large|12|12")
	s.assertAuditPasses()
}

func TestTwoLevelHoldsCloseAfterTheLabelsChange(t *testing.T) {
	s := newWaitScenario(t, formatSharePolicy("[region, tenant]"))
	var held []*client.Reservation
	for i, by := range []string{"region", "[tenant, region]", "tenant"} {
		held = append(held, s.reserveOn(i%2, newRegionRequest("eu", "Tenant "+strconv.Itoa(i))))
		s.ApplyPolicy(formatSharePolicy(by))
	}
	s.assertAuditPasses()
	for _, r := range held {
		s.requireNoError(r.Settle(t.Context(), client.Usage{}))
	}
	s.AssertRows("SELECT count(*), sum(reserved) FROM ration.counters", "5|0")
	s.assertAuditPasses()
}
