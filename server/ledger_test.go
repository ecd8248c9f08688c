package server_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/historytest"
	"github.com/ration/ration/internal/testing/rationtest"
)

// These tests cover the RPCs and the views that find single reservations.

func TestGetReservationSeesAnotherReplicasSettle(t *testing.T) {
	s, ctx := newScenario(t, dailyAndBudgetPolicy), t.Context()
	request := alice.withTokens(30)
	request.ID = "question"
	r := s.reserve(request)
	row, err := s.client.GetReservation(ctx, r.ID)
	if err != nil || row.GetState() != "open" || row.GetEstimatedTokens() != 30 || !row.GetExpiresAt().AsTime().Equal(r.ExpiresAt) {
		t.Fatalf("GetReservation returned %v, %v, expected an open row of 30 tokens until %v", row, err, r.ExpiresAt)
	}

	// The first replica still has the open reservation in its cache.
	s.requireNoError(getError(s.NewQuotaClient(s.AddReplica()).Settle(ctx, &rationv1.SettleRequest{ReservationId: r.ID, Usage: &rationv1.Usage{Tokens: 20}})))
	row, err = s.client.GetReservationByRequest(ctx, "alice", "question")
	if err != nil || row.GetReservationId() != r.ID || row.GetState() != "settled" || row.GetCharge().GetTokens() != 20 || row.GetExpiresAt() != nil {
		t.Errorf("GetReservationByRequest returned %v, %v, expected %s settled at 20 tokens", row, err, r.ID)
	}
	s.AssertRows("SELECT count(*) FROM ration.history", "2")
}

func TestGetReservationRefusesOtherRows(t *testing.T) {
	s, ctx := newScenario(t, dailyAndBudgetPolicy), t.Context()
	r := s.reserve(alice.withTokens(1))
	s.requireNoError(getError(s.NewAdminClient(0).Grant(ctx, &rationv1.GrantRequest{Counter: aliceDaily, Amount: 5})))
	for request, expected := range map[*rationv1.GetReservationRequest]codes.Code{
		{ReservationId: r.ID, User: "alice"}:                                           codes.OK,
		{ReservationId: r.ID, User: "bob"}:                                             codes.NotFound,
		{User: "bob", RequestId: r.RequestID}:                                          codes.NotFound,
		{ReservationId: s.Query("SELECT id FROM ration.history WHERE kind = 'grant'")}: codes.NotFound,
		{ReservationId: "not an id"}:                                                   codes.NotFound,
		{ReservationId: r.ID, RequestId: r.RequestID}:                                  codes.InvalidArgument,
		{RequestId: r.RequestID}:                                                       codes.InvalidArgument,
		{User: "alice"}:                                                                codes.InvalidArgument,
	} {
		if _, err := s.NewQuotaClient(0).GetReservation(ctx, request); status.Code(err) != expected {
			t.Errorf("GetReservation(%v) returned %v, expected %v", request, err, expected)
		}
	}
}

func TestListAndGetReturnTheRowsOfExport(t *testing.T) {
	t.Parallel()
	s, ctx := rationtest.Start(t, historytest.EveryWindowPolicy), t.Context()
	historytest.NewTraffic(t, s, 1).SendCalls(400)
	quota, admin := s.NewQuotaClient(0), s.NewAdminClient(0)
	for range 8 { // These have the same created_at, so a page ends between equal times.
		historytest.RequireNoError(t, getError(quota.Record(ctx, &rationv1.RecordRequest{User: "u1", Usage: &rationv1.Usage{}})))
	}
	s.WaitForExpiry()
	expected, _ := historytest.RunExport(t, s, &rationv1.ExportRequest{User: "u1"})
	slices.Reverse(expected)

	var listed []*rationv1.LedgerRow
	for request := (&rationv1.ListReservationsRequest{User: "u1", PageSize: 7}); ; {
		page, err := admin.ListReservations(ctx, request)
		historytest.RequireNoError(t, err)
		listed = append(listed, page.GetReservations()...)
		if request.PageToken = page.GetNextPageToken(); request.GetPageToken() == "" {
			break
		}
	}
	if len(listed) != len(expected) || len(listed) < 20 {
		t.Fatalf("listed %d rows, expected the export's %d, and at least 20", len(listed), len(expected))
	}
	for i, row := range expected {
		found, err := quota.GetReservation(ctx, &rationv1.GetReservationRequest{ReservationId: row.GetReservationId()})
		if !proto.Equal(listed[i], row) || !proto.Equal(found.GetReservation(), row) {
			t.Fatalf("row %d is listed as %v and found as %v, %v; expected %v", i, listed[i], found, err, row)
		}
	}
}

func TestListReservationsChecksItsRequestAndKey(t *testing.T) {
	s, ctx := newScenario(t, dailyAndBudgetPolicy), t.Context()
	for request, field := range map[*rationv1.ListReservationsRequest]string{
		{}:                                      "user",
		{User: "alice", PageSize: -1}:           "page_size",
		{User: "alice", PageToken: "not valid"}: "page_token",
		{User: "alice", PageToken: "f" + strings.Repeat("A", 31)}: "page_token",
	} {
		if _, err := s.NewAdminClient(0).ListReservations(ctx, request); status.Code(err) != codes.InvalidArgument || !strings.Contains(err.Error(), field) {
			t.Errorf("ListReservations(%v) returned %v, expected an invalid %s", request, err, field)
		}
	}
	asCaller := rationv1.NewAdminServiceClient(s.Dial(0, rationtest.CallerKey))
	if _, err := asCaller.ListReservations(ctx, &rationv1.ListReservationsRequest{User: "alice"}); status.Code(err) != codes.PermissionDenied {
		t.Errorf("ListReservations with a caller key returned %v, expected PermissionDenied", err)
	}
}

func TestOpenReservationsIncludeOneExtendedForDays(t *testing.T) {
	s, ctx := newScenario(t, dailyAndBudgetPolicy), t.Context()
	const ttl = 48 * time.Hour
	oldest := s.reserve(testRequest{User: "alice", TTL: ttl}.withTokens(1))
	for range 3 { // The queue's row of the Reserve is removed meanwhile.
		s.AdvanceClock(ttl - time.Hour)
		s.requireNoError(oldest.Extend(ctx, client.Usage{}, ttl))
		s.reserveAndSettle(1, alice.withTokens(1))
	}
	s.WaitForExpiry()
	newest := s.reserve(alice.withTokens(1))
	s.AssertRows("SELECT reservation_id FROM ration.open_reservations ORDER BY created_at", oldest.ID, newest.ID)

	request := &rationv1.ListReservationsRequest{User: "alice", OpenOnly: true, PageSize: 1}
	for _, expected := range []*client.Reservation{newest, oldest} {
		page, err := s.NewAdminClient(0).ListReservations(ctx, request)
		if err != nil || len(page.GetReservations()) != 1 || page.GetReservations()[0].GetReservationId() != expected.ID {
			t.Fatalf("ListReservations returned %v, %v, expected %s", page, err, expected.ID)
		}
		request.PageToken = page.GetNextPageToken()
	}

	// A replica that takes expired reservations from the queue can crash before it closes them.
	s.StopReplica(0)
	s.AdvanceClock(2 * ttl)
	_, _, err := s.Store.TakeExpired(ctx)
	s.requireNoError(err)
	s.AssertRows("SELECT count(*) FROM ration.open_reservations", "2")
}

func TestViewsShowOverridesAndPausesInForce(t *testing.T) {
	s, ctx := newScenario(t, "limits: {daily: {per: user, unit: usd, window: day, max: 1}}"), t.Context()
	admin := s.NewAdminClient(0)
	for user, maximum := range map[string]int64{"ann": 2_500_000_000, "bob": 1, "eve": 1<<63 - 1} {
		s.Exec("INSERT INTO ration.overrides SELECT id, $1, $2 FROM ration.limits", user, maximum)
	}
	s.Exec("UPDATE ration.overrides SET until = $1 WHERE subject = 'bob'", rationtest.StartTime.Add(time.Hour))
	for _, selector := range []*rationv1.Selector{{User: "ann"}, {Labels: map[string]string{"tenant": "acme"}}} {
		s.requireNoError(getError(admin.Pause(ctx, &rationv1.PauseRequest{Selector: selector})))
	}
	const overrides = "SELECT limit_name, subject, max, unit, until IS NULL FROM ration.active_overrides ORDER BY subject"
	s.AssertRows(overrides, "daily|ann|2.5|usd|t", "daily|bob|0.000000001|usd|f", "daily|eve||usd|t")
	s.AdvanceClock(time.Hour)
	s.AssertRows(overrides, "daily|ann|2.5|usd|t", "daily|eve||usd|t")
	s.AssertRows("SELECT user_id IS NULL, labels, actor FROM ration.active_pauses ORDER BY 1", "f|{}|operator", fmt.Sprintf("t|{%q: %q}|operator", "tenant", "acme"))
}
