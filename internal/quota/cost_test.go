package quota_test

import (
	"slices"
	"testing"
	"time"

	"github.com/ration/ration/internal/quota"
)

// The write stores the database's time, which is later than the estimate. The audit would find
// the cost wrong if a dated rule took effect in between.
func TestDecisionAtAnEstimatedTimeEndsWhenItsPriceChanges(t *testing.T) {
	s := newSimulation(t, "limits: {}\nprices: {large: {input: 1, output: 1, rules: [{effective_from: 2026-03-10T12:30:00Z, input: 2}]}}")
	changesAt := simulationStart.Add(30 * time.Minute)
	now := changesAt.Add(-time.Millisecond)
	call := &quota.Call{Op: quota.Record, User: "ann", Labels: map[string]string{"model": "large"}, HasUsage: true, Usage: quota.Usage{Input: 1}}
	batch := quota.NewBatch(s.rules, now, []*quota.Call{call}, s.reservations)
	if deadline := batch.DecideAtEstimate(now, now.Add(quota.MaxWriteDelay)).Preconditions.Deadline; deadline != changesAt {
		t.Errorf("the deadline is %v, expected %v", deadline.ToStd(), changesAt.ToStd())
	}
}

func TestMissingPricesNameTheModelAndTheItem(t *testing.T) {
	s := newSimulation(t, "limits: {}\nprices: {large: {input: 1, output: 1}}")
	items, advisor := map[string]int64{"image": 1, "audio_second": 2}, []quota.ModelUsage{{Model: "advisor", Input: 1}}
	for _, c := range []struct {
		requested string
		details   quota.Details
		expected  []quota.MissingPrice
	}{
		{"large", quota.Details{}, nil},
		{"new", quota.Details{}, []quota.MissingPrice{{Model: "new"}}},
		{"new", quota.Details{Model: "new-001", ItemCounts: items}, []quota.MissingPrice{{Model: "new-001"}}},
		{"large", quota.Details{ItemCounts: items}, []quota.MissingPrice{{Model: "large", Item: "audio_second"}, {Model: "large", Item: "image"}}},
		{"new", quota.Details{Model: "large", AdditionalModels: advisor}, []quota.MissingPrice{{Model: "advisor"}}},
		{"new", quota.Details{AdditionalModels: advisor}, []quota.MissingPrice{{Model: "new"}, {Model: "advisor"}}},
	} {
		call := &quota.Call{Op: quota.Record, User: "ann", Labels: map[string]string{"model": c.requested}, HasUsage: true, Usage: quota.Usage{Input: 1}}
		call.Usage.SetDetails(&c.details)
		s.decideBatch(call)
		if actual := s.lastDecision.Events[0].Usage.ListMissingPrices(call.Labels); !slices.Equal(actual, c.expected) {
			t.Errorf("model %q with %+v lacks %v, expected %v", c.requested, c.details, actual, c.expected)
		}
	}
}

func TestEachModelOfAResponsePaysItsPerRequestPriceOnce(t *testing.T) {
	s := newSimulation(t, "limits: {}\nprices: {large: {per_request: 1}, painter: {per_request: 10}}")
	call := &quota.Call{Op: quota.Record, User: "ann", Labels: map[string]string{"model": "large"}, HasUsage: true}
	call.Usage.SetDetails(&quota.Details{Model: "large-001", AdditionalModels: []quota.ModelUsage{
		{Input: 1}, {Model: "large", Input: 1}, {Model: "painter", Input: 1}, {Model: "painter", Input: 1}, {Model: "unknown", Input: 1},
	}})
	s.decideBatch(call)
	if actual := s.lastDecision.Events[0].Usage.CostNanoUSD; actual != 11e9 {
		t.Errorf("the cost is %d nano-dollars, expected 11 USD", actual)
	}
}
