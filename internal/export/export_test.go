package export_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/historytest"
	"github.com/ration/ration/internal/testing/rationtest"
)

func TestExportMatchesLedgerView(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, historytest.EveryWindowPolicy)
	historytest.NewTraffic(t, s, 1).SendCalls(700)
	const ledger = `SELECT reservation_id, request_id, user_id, labels->>'tenant', caller, state, coalesce(estimated_tokens, -1),
		coalesce(tokens, -1), coalesce(output_tokens, 0), coalesce(cost_usd * 1e9, 0)::bigint, coalesce(estimated, false)::text,
		(extract(epoch FROM created_at) * 1e6)::bigint, coalesce(extract(epoch FROM closed_at) * 1e6, 0)::bigint, parent_id, requests,
		labels->>'model', labels->>'service_tier', requested_model, coalesce((item_counts->>'web_search')::int, 0), coalesce(jsonb_array_length(additional_models), 0)
		FROM ration.ledger WHERE %s ORDER BY created_at, reservation_id`
	// Rows lie exactly on both ends.
	since, until := getCreatedAt(t, s, 40), getCreatedAt(t, s, 160)
	for where, request := range map[string]*rationv1.ExportRequest{
		"true":           {},
		"user_id = 'u1'": {User: "u1"},
		`labels @> '{"tenant": "t1", "model": "small"}'`: {Labels: map[string]string{"tenant": "t1", "model": "small"}},
		fmt.Sprintf("created_at >= '%s' AND created_at < '%s'", since.Format(time.RFC3339Nano), until.Format(time.RFC3339Nano)): {
			Range: &rationv1.TimeRange{Since: timestamppb.New(since), Until: timestamppb.New(until)},
		},
	} {
		rows, summary := historytest.RunExport(t, s, request)
		var lines []string
		for _, r := range rows {
			estimate, tokens, charge := int64(-1), int64(-1), r.GetCharge()
			if r.EstimatedTokens != nil {
				estimate = r.GetEstimatedTokens()
			}
			if charge != nil {
				tokens = charge.GetTokens()
			}
			lines = append(lines, fmt.Sprintf("%s|%s|%s|%s|%s|%s|%d|%d|%d|%d|%t|%d|%d|%s|%d|%s|%s|%s|%d|%d",
				r.GetReservationId(), r.GetRequestId(), r.GetUserId(), r.GetLabels()["tenant"], r.GetCaller(), r.GetState(),
				estimate, tokens, charge.GetOutputTokens(), charge.GetCostNanousd(), charge.GetEstimated(),
				r.GetCreatedAt().AsTime().UnixMicro(), r.GetClosedAt().AsTime().UnixMicro(), r.GetParentId(), r.GetRequests(),
				r.GetLabels()["model"], r.GetLabels()["service_tier"], r.GetRequestedModel(), charge.GetItemCounts()["web_search"], len(charge.GetAdditionalModels())))
		}
		if len(rows) < 10 || summary.GetRows() != int64(len(rows)) {
			t.Errorf("where %s: %d rows, and the summary is %v", where, len(rows), summary)
		}
		s.AssertRows(fmt.Sprintf(ledger, where), lines...)
	}
}

func getCreatedAt(t *testing.T, s *rationtest.Service, n int) (at time.Time) {
	t.Helper()
	historytest.RequireNoError(t, s.DB.QueryRow(t.Context(), "SELECT created_at FROM ration.ledger ORDER BY 1 OFFSET $1 LIMIT 1", n).Scan(&at))
	return at
}

func TestExportRejectsEmptyRangeAndDamagedHistory(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, historytest.EveryWindowPolicy)
	noon := timestamppb.New(rationtest.StartTime)
	_, err := historytest.ReceiveAll(s.NewAdminClient(0).Export(t.Context(), &rationv1.ExportRequest{Range: &rationv1.TimeRange{Since: noon, Until: noon}}))
	if status.Code(err) != codes.InvalidArgument {
		t.Errorf("an empty range: %v", err)
	}
	historytest.NewTraffic(t, s, 1).SendCalls(10)
	s.Exec("UPDATE ration.history SET labels = '{' WHERE step = 0")
	if _, err = historytest.ReceiveAll(s.NewAdminClient(0).Export(t.Context(), &rationv1.ExportRequest{})); !strings.Contains(fmt.Sprint(err), "ration audit") {
		t.Errorf("unreadable labels: %v", err)
	}
}

func TestExportOverHTTPHasTheRows(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, historytest.DayAndCreditPolicy)
	id := historytest.SpendTokens(t, s, "alice", 10)
	request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "http://"+s.Replicas[0].GetHTTPAddr()+"/v1/admin/export", http.NoBody)
	historytest.RequireNoError(t, err)
	request.Header.Set("Authorization", "Bearer "+rationtest.AdminKey)
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	historytest.RequireNoError(t, err)
	defer response.Body.Close()
	if body, err := io.ReadAll(response.Body); err != nil || !strings.Contains(string(body), `"rows":[{"reservation_id":"`+id.String()) {
		t.Errorf("the body is %s, and the error %v", body, err)
	}
}
