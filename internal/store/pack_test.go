package store_test

import (
	"reflect"
	"testing"

	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

func TestPackedReservationRoundTrips(t *testing.T) {
	t.Parallel()
	for name, s := range map[string]quota.Event{
		"minimal": {Origin: quota.Origin{User: "ann"}},
		"full": {
			At: 11, ExpiresAt: 12, Actor: "web",
			Origin: quota.Origin{User: "bob", Labels: map[string]string{"plan": "pro", "empty": "", "é": "\n"}, Parent: quota.ID{9}},
			Usage:  quota.Usage{Unsplit: 1, Input: 2, Output: 3, CacheRead: 4, CacheWrite: 5, CostNanoUSD: 1e15, CostGiven: true, Estimated: true, Unpriced: true, Details: &quota.Details{ModelSuffix: "-001", ItemCounts: map[string]int64{"image": 2}}},
			PricesAndHolds: quota.PricesAndHolds{PolicyVersion: 6, NeedsPrice: true, Attempts: []quota.Attempt{{ID: 1 << 63}, {ID: 2, Abandoned: true}}, Holds: []quota.Hold{
				{Limit: 1, Period: 3e6, Subject: "bob", Amount: 15},
				{Limit: -2, Subject: "other", Slot: 13, Amount: 1},
			}},
		},
	} {
		s.ID, s.Kind = quota.ID{1}, quota.EventReserve
		var expected quota.Reservation
		expected.Apply(&s)
		if actual := store.PackReservation(&s).Unpack(s.ID); !reflect.DeepEqual(actual, &expected) {
			t.Errorf("%s: got %+v\nwant %+v", name, actual, &expected)
		}
	}
}
