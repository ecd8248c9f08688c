package server_test

import (
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// These tests cover reservations that have a parent.

func TestChildrenAndTheirParentCountAsOneRequest(t *testing.T) {
	s := newScenario(t, `
limits:
  daily: {per: user, unit: requests, window: day, max: 1}
  models: {per: model, when: {model: "*"}, unit: requests, window: day, max: 9}`)
	parent := s.reserve(alice)
	child := newRequest("alice").withLabels("model", "small")
	child.ParentID = parent.ID
	s.reserveAndSettle(2, child)
	s.requireNoError(parent.Settle(t.Context(), client.Usage{}))
	s.AssertRows("SELECT limit_name, used FROM ration.usage ORDER BY 1", "daily|1", "models|2")
	s.AssertRows("SELECT requests FROM ration.daily_usage", "1")

	s.assertReserveFails(child, codes.FailedPrecondition, "parent_id names a reservation that is already settled")
	child.User = "bob"
	s.assertReserveFails(child, codes.InvalidArgument, "parent_id names a reservation of another user")
}

func TestChildrenAndTheirParentAreRecordedInAnyOrder(t *testing.T) {
	s := newScenario(t, `
limits:
  requests: {per: user, unit: requests, window: day, max: 10}
  images: {per: user, when: {feature: image}, unit: requests, window: day, max: 10}
  shared: {unit: requests, window: rolling 1h, max: 10, share: {by: user}}`)
	record := func(r *rationv1.RecordRequest) error {
		r.User, r.Usage = "ada", &rationv1.Usage{Tokens: 10}
		return getError(s.NewQuotaClient(0).Record(t.Context(), r))
	}
	image, parent := newRequest("ada").withLabels("feature", "image"), &rationv1.ParentRequest{RequestId: "parent"}
	for range 2 {
		s.requireNoError(record(&rationv1.RecordRequest{RequestId: "before", Labels: image.Labels, ParentRequest: parent}))
		s.requireNoError(record(&rationv1.RecordRequest{RequestId: "parent"}))
		s.requireNoError(record(&rationv1.RecordRequest{RequestId: "after", Labels: image.Labels, ParentRequest: parent}))
	}
	s.assertUsed(image, "requests", 1)
	s.assertUsed(image, "shared", 1)
	s.assertUsed(image, "images", 2)
	s.AssertRows("SELECT used FROM ration.counters WHERE limit_id < 0", "1") // Ada's member counter
	s.AssertRows("SELECT count(*) FROM ration.ledger AS child JOIN ration.ledger AS p ON p.reservation_id = child.parent_id", "2")
	s.AssertRows("SELECT requests, tokens FROM ration.daily_usage", "1|30")
	s.assertAuditPasses()

	for name, r := range map[string]*rationv1.RecordRequest{
		"no id":          {ParentRequest: &rationv1.ParentRequest{}},
		"its own parent": {RequestId: "parent", ParentRequest: parent},
		"two parents":    {ParentId: s.reserve(image).ID, ParentRequest: parent},
		"another user's": {ParentId: s.reserve(newRequest("bob")).ID},
	} {
		if err := record(r); status.Code(err) != codes.InvalidArgument {
			t.Errorf("%s: got %v, expected INVALID_ARGUMENT", name, err)
		}
	}
}
