package scan

import (
	"testing"

	"github.com/ration/ration/internal/policy"
)

func TestChangesGrowWithSlotsAndNotWithEvents(t *testing.T) {
	const eventCount = 200
	var changes Changes
	for range eventCount {
		for limit := range int32(policy.MaxLimitsPerCall) {
			changes.Add(SlotKey{Limit: limit}, Amounts{Used: int64(limit)})
		}
	}
	if len(changes) > 16*policy.MaxLimitsPerCall {
		t.Errorf("%d slots have %d elements", policy.MaxLimitsPerCall, len(changes))
	}
	var usedByLimit [policy.MaxLimitsPerCall]int
	for _, change := range changes {
		usedByLimit[change.Limit] += int(change.Used)
	}
	for limit, used := range usedByLimit {
		if expected := limit * eventCount; used != expected {
			t.Errorf("limit %d has used %d, expected %d", limit, used, expected)
		}
	}
}
