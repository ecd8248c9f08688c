package report_test

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/quota"
)

func (s service) formatUnpriced(request *rationv1.TopRequest) string {
	return formatLines(s.getTop(request).GetUnpriced(), func(u *rationv1.UnpricedUsage) string {
		return fmt.Sprintf("%s|%s|%d|%d", u.GetModel(), u.GetItem(), u.GetRequests(), u.GetTokens())
	})
}

func TestTopNamesWhatHadNoPrice(t *testing.T) {
	s := startService(t, "limits: {}\nprices: {large: {input: 3, output: 15, per_item: {web_search: 0.01}}}")
	record := func(user, parentID string, usage *rationv1.Usage) {
		mustSucceed(s.quota.Record(t.Context(), &rationv1.RecordRequest{User: user, Usage: usage, ParentId: parentID}))
	}
	s.recordTokens("alice", 7, nil)
	assertLines(t, "with no models and no costs", s.formatUnpriced(&rationv1.TopRequest{}))

	record("alice", "", &rationv1.Usage{Model: "large", InputTokens: 1, ItemCounts: map[string]int64{"web_search": 1}})
	record("alice", "", &rationv1.Usage{Model: "large", InputTokens: 10, ItemCounts: map[string]int64{"image": 1, "file_search": 1}})
	record("bob", "", &rationv1.Usage{Model: "large", InputTokens: 20, ItemCounts: map[string]int64{"image": 1}})
	record("bob", "", &rationv1.Usage{Model: "new", InputTokens: 100, AdditionalModels: []*rationv1.ModelUsage{{Model: "advisor", InputTokens: 1}}})
	refunded := s.reserveTokens("bob", 1000, labels{"model": "refunded"})
	record("bob", refunded.GetReservationId(), &rationv1.Usage{Model: "large", ItemCounts: map[string]int64{"character": 5}})
	s.AdvanceClock(time.Hour)
	s.WaitForExpiry()
	mustSucceed(s.quota.Refund(t.Context(), &rationv1.RefundRequest{ReservationId: refunded.GetReservationId()}))

	for _, window := range []string{"day", "month"} {
		assertLines(t, window, s.formatUnpriced(&rationv1.TopRequest{Window: window}),
			"advisor||1|101", "new||1|101", "large|image|2|30", "large|file_search|1|10", "||1|7", "large|character|0|0")
	}
	assertLines(t, "of one user", s.formatUnpriced(&rationv1.TopRequest{User: "alice"}), "large|file_search|1|10", "large|image|1|10", "||1|7")
	assertLines(t, "the labels", fmt.Sprint(s.getTop(&rationv1.TopRequest{}).GetLabels(), s.getTop(&rationv1.TopRequest{User: "alice"}).GetLabels()), "[caller model] [caller model]")
	s.AssertRows(`SELECT (SELECT count(*) FROM ration.hourly_usage WHERE labels ? ''), (SELECT count(*) FROM ration.daily_label_usage WHERE label = ''),
		(SELECT count(*) FROM ration.monthly_label_usage WHERE label = '')`, "0|0|0")
}

// Random names do not compress, so all of them would be too long for the key of an index.
func TestTheLongestMissingPricesAreSummed(t *testing.T) {
	s := startService(t, "limits: {}\nprices: {'*': {input: 3, output: 15}}")
	random := rand.New(rand.NewPCG(1, 2))
	newName := func() string {
		name := make([]byte, quota.MaxTextBytes)
		for i := range name {
			name[i] = byte(1 + random.IntN(127))
		}
		return string(name)
	}
	usage := &rationv1.Usage{InputTokens: 1, ItemCounts: map[string]int64{}}
	for range quota.MaxItemCounts {
		usage.ItemCounts[newName()] = 1
	}
	mustSucceed(s.quota.Record(t.Context(), &rationv1.RecordRequest{User: "alice", Labels: labels{"model": newName()}, Usage: usage}))
	if top := s.getTop(&rationv1.TopRequest{}); len(top.GetUnpriced()) != 1 || top.GetBehind() != nil {
		t.Errorf("top has %d missing prices and the lag %v, expected 1 and none", len(top.GetUnpriced()), top.GetBehind())
	}
}
