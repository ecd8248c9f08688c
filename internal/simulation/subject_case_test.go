package simulation_test

import (
	"strings"
	"testing"
	"time"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/testing/historytest"
	"github.com/ration/ration/internal/testing/rationtest"
)

func TestHistoryWithMixedCaseSubjectsCountsTowardTheLowerCaseCounter(t *testing.T) {
	t.Parallel()
	const yaml = "limits: {credit: {per: model, unit: tokens, window: lifetime, max: 1}}"
	s := rationtest.Start(t, yaml)
	labels := map[string]string{"model": "Large"}
	_, err := s.NewAdminClient(0).Override(t.Context(), &rationv1.OverrideRequest{
		Counter: &rationv1.Counter{Limit: "credit", Labels: labels}, Change: &rationv1.OverrideRequest_Max{Max: 10},
	})
	historytest.RequireNoError(t, err)
	historytest.SendCall(t, s, quota.Call{Op: quota.Grant, Labels: labels, RequestID: "payment", Limit: "credit", Amount: 90})
	s.AdvanceClock(time.Second)
	historytest.SendCall(t, s, quota.Call{Op: quota.Settle, ID: historytest.SendCall(t, s, quota.Call{Op: quota.Reserve, User: "alice", Labels: labels, Usage: historytest.NewUsage(60)}), Usage: historytest.NewUsage(60)})

	// Stored format 1 kept the letter case in holds and in events.
	s.Exec("UPDATE ration.history SET terms = decode(replace(encode(terms, 'escape'), 'large', 'Large'), 'escape')")
	s.Exec("UPDATE ration.actions SET detail = replace(detail::text, 'large', 'Large')::jsonb")
	assertSimulation := func(expected string) {
		t.Helper()
		if actual := historytest.FormatSimulation(historytest.RunSimulation(t, s, yaml, nil)); !strings.HasPrefix(actual, expected) {
			t.Errorf("the outcome is %s, expected %s", actual, expected)
		}
	}
	assertSimulation("1/1 0/0")
	s.AdvanceClock(time.Hour)
	pruneBefore := s.Now()
	s.AdvanceClock(time.Hour)
	historytest.SendCall(t, s, quota.Call{Op: quota.Reserve, User: "alice", Labels: labels, Usage: historytest.NewUsage(40), TTL: time.Hour})
	assertSimulation("2/1 0/0")
	historytest.AssertAuditPasses(t, s)

	if summary := historytest.RunPrune(t, s, pruneBefore, false); summary.GetReservations() != 1 {
		t.Errorf("summary is %v, expected 1 reservation", summary)
	}
	s.AssertRows("SELECT subject, used FROM ration.pruned_totals", "large|60")
	assertSimulation("1/1 0/0")
	historytest.AssertAuditPasses(t, s)
}
