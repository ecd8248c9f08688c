package simulation_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/testing/historytest"
	"github.com/ration/ration/internal/testing/rationtest"
)

func TestSimulationCountsByLimit(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, historytest.DayAndCreditPolicy)
	for range 2 {
		for user, calls := range map[string]int{"alice": 5, "bob": 3, "carol": 1} {
			for range calls {
				historytest.SpendTokens(t, s, user, 100)
			}
		}
		s.AdvanceClock(24 * time.Hour)
	}
	day2 := timestamppb.New(historytest.NextMidnight)
	for _, c := range []struct {
		yaml, expected string
		timeRange      *rationv1.TimeRange
	}{
		{yaml: historytest.DayAndCreditPolicy, expected: "18/3 0/0 0/0"},
		{yaml: "limits: {a: {per: user, unit: requests, window: day, max: 2}}", expected: "18/3 8/2 0/0 a=8/2:alice"},
		{yaml: "limits: {day: {per: user, unit: tokens, window: week, max: 600}}", expected: "18/3 4/1 0/0 day=4/1:alice"},
		{yaml: "limits: {a: {per: user, unit: requests, window: day, max: 4, shadow: true}}", expected: "18/3 0/0 0/0 a=2/1:alice"},
		{yaml: "limits: {a: {unit: requests, window: in-flight, max: 1}}", expected: "18/3 0/0 0/0"},
		{
			yaml:     "limits: {a: {per: user, unit: usd, window: lifetime, max: 0.9}}\nprices: {'*': {input: 1000, output: 1000}}",
			expected: "18/3 1/1 0/0 a=1/1:alice",
		},
		{yaml: "require_labels: [plan]" + historytest.DayAndCreditPolicy, expected: "18/3 0/0 18/3"},
		{
			yaml:      "limits: {a: {per: user, unit: requests, window: month, max: 4}}",
			timeRange: &rationv1.TimeRange{Since: day2}, expected: "9/3 7/2 0/0 a=7/2:alice",
		},
		{
			yaml:      "limits: {a: {per: user, unit: requests, window: month, max: 4}}",
			timeRange: &rationv1.TimeRange{Until: day2}, expected: "9/3 1/1 0/0 a=1/1:alice",
		},
	} {
		if actual := historytest.FormatSimulation(historytest.RunSimulation(t, s, c.yaml, c.timeRange)); actual != c.expected {
			t.Errorf("%s in %v\ngot %s, expected %s", c.yaml, c.timeRange, actual, c.expected)
		}
	}
	s.AssertRows("SELECT (SELECT count(*) FROM ration.policies), count(*) FROM ration.limits", "1|2")
}

func TestSimulationAgreesWithTheService(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, historytest.EveryWindowPolicy)
	historytest.NewTraffic(t, s, 3).SendCalls(900)
	actual := historytest.RunSimulation(t, s, historytest.EveryWindowPolicy, nil)
	if actual.GetCalls() < 300 || actual.GetRefused().GetCalls()+actual.GetFailed().GetCalls() > 0 {
		t.Errorf("the policy that granted the calls: %s", historytest.FormatSimulation(actual))
	}
	if actual = historytest.RunSimulation(t, s, strings.Replace(historytest.EveryWindowPolicy, "max: 3000", "max: 2500", 1), nil); actual.GetRefused().GetCalls() == 0 {
		t.Errorf("a stricter one: %s", historytest.FormatSimulation(actual))
	}
}

func TestSimulationKeepsLiveCountersDuringCleanup(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, "limits: {a: {unit: requests, window: day, max: unlimited}}")
	users := make([]int, 1500)
	for i := range users {
		users[i] = i
	}
	historytest.RecordForUsers(t, s.Replicas[0].GetEngine(), users)
	historytest.SpendTokens(t, s, "u1", 1)
	s.AdvanceClock(24 * time.Hour)
	historytest.SpendTokens(t, s, "u1", 1)
	const expected = "1502/1500 1/1 0/0 a=1/1:u1"
	if actual := historytest.FormatSimulation(historytest.RunSimulation(t, s, "limits: {a: {per: user, unit: requests, window: day, max: 1}}", nil)); actual != expected {
		t.Errorf("got %s, expected %s", actual, expected)
	}
}

func TestSimulationAppliesOperatorActionsBeforeAndAfterPrune(t *testing.T) {
	t.Parallel()
	const yaml = "limits: {credit: {per: [user, tenant], unit: tokens, window: lifetime, max: 10}}"
	s := rationtest.Start(t, yaml)
	labels := map[string]string{"tenant": ""}
	override := func(r *rationv1.OverrideRequest, user string) {
		r.Counter = &rationv1.Counter{Limit: "credit", User: user, Labels: labels}
		_, err := s.NewAdminClient(0).Override(t.Context(), r)
		historytest.RequireNoError(t, err)
	}
	historytest.SendCall(t, s, quota.Call{Op: quota.Grant, User: "alice", Labels: labels, Limit: "credit", Amount: 90})
	override(&rationv1.OverrideRequest{Change: &rationv1.OverrideRequest_Max{Max: 100}}, "bob")
	override(&rationv1.OverrideRequest{Change: &rationv1.OverrideRequest_Unlimited{Unlimited: true}}, "carol")
	for _, user := range []string{"alice", "bob", "carol"} {
		historytest.SpendTokens(t, s, user, 50)
	}
	override(&rationv1.OverrideRequest{Change: &rationv1.OverrideRequest_Clear{Clear: true}}, "carol")
	s.AdvanceClock(24 * time.Hour)
	historytest.SpendTokens(t, s, "alice", 50)
	historytest.SpendTokens(t, s, "bob", 50)

	stricter := strings.Replace(yaml, "max: 10", "max: 9", 1)
	assertSimulation := func(yaml, expected string) {
		t.Helper()
		if actual := historytest.FormatSimulation(historytest.RunSimulation(t, s, yaml, nil)); actual != expected {
			t.Errorf("%s\ngot %s, expected %s", yaml, actual, expected)
		}
	}
	assertSimulation(yaml, "5/3 0/0 0/0")
	assertSimulation(stricter, "5/3 1/1 0/0 credit=1/1:alice")
	historytest.RunPrune(t, s, historytest.NextMidnight, false)
	assertSimulation(yaml, "2/2 0/0 0/0")
	assertSimulation(stricter, "2/2 1/1 0/0 credit=1/1:alice")
}

func TestSimulationOmitsChildrenOfRefusedCall(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, historytest.DayAndCreditPolicy)
	for range 2 {
		parent := historytest.SendCall(t, s, quota.Call{Op: quota.Reserve, User: "alice"})
		for range 3 {
			historytest.SendCall(t, s, quota.Call{Op: quota.Reserve, User: "alice", Parent: parent})
		}
	}
	const expected = "5/1 1/1 0/0 a=1/1:alice"
	if actual := historytest.FormatSimulation(historytest.RunSimulation(t, s, "limits: {a: {per: user, unit: requests, window: day, max: 1}}", nil)); actual != expected {
		t.Errorf("got %s, expected %s", actual, expected)
	}
}

func TestSimulationSelectsTheSameCallsAsExport(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, historytest.DayAndCreditPolicy)
	historytest.SpendTokens(t, s, "alice", 1)
	s.AdvanceClock(24 * time.Hour)
	historytest.SpendTokens(t, s, "bob", 1)
	for range 2 {
		historytest.SendCall(t, s, quota.Call{Op: quota.Record, User: "carol", Usage: historytest.NewUsage(1), OccurredAt: dbtime.FromStd(rationtest.StartTime)})
	}
	for _, timeRange := range []*rationv1.TimeRange{{Since: timestamppb.New(historytest.NextMidnight)}, {Until: timestamppb.New(historytest.NextMidnight)}} {
		rows, _ := historytest.RunExport(t, s, &rationv1.ExportRequest{Range: timeRange})
		if callCount := historytest.RunSimulation(t, s, historytest.DayAndCreditPolicy, timeRange).GetCalls(); callCount != int64(len(rows)) {
			t.Errorf("in %v, simulate has %d calls and export has %d", timeRange, callCount, len(rows))
		}
	}
}

func TestAbandonedReservationIsUnchargedInEveryCommand(t *testing.T) {
	// "+N" is a Reserve with attempt_id N, and "-N" is its Abandon.
	for calls, isCharged := range map[string]bool{
		"+1 -1 expire": false, "+1 +2 -2 expire -1": false, "+1 -1 +2 expire": true, "+1 expire -1 settle": true,
	} {
		t.Run(calls, func(t *testing.T) {
			t.Parallel()
			const yaml = "limits: {credit: {per: user, unit: tokens, window: lifetime, max: 100}}"
			s := rationtest.Start(t, yaml)
			for call := range strings.FieldsSeq(calls) {
				switch s.AdvanceClock(time.Second); call {
				case "expire":
					s.AdvanceClock(time.Hour)
					s.WaitForExpiry()
				case "settle":
					historytest.SendCall(t, s, quota.Call{Op: quota.Settle, ID: quota.NewID("alice", "job"), Usage: historytest.NewUsage(10)})
				default:
					op := map[byte]quota.Op{'+': quota.Reserve, '-': quota.Abandon}[call[0]]
					historytest.SendCall(t, s, quota.Call{Op: op, User: "alice", RequestID: "job", AttemptID: uint64(call[1] - '0'), Usage: historytest.NewUsage(10)})
				}
				historytest.AssertAuditPasses(t, s)
			}
			s.AdvanceClock(time.Second)
			historytest.SpendTokens(t, s, "alice", 10)

			expectedOutcome, expectedTokens := "2/1 0/0 0/0", int64(0)
			if isCharged {
				expectedOutcome, expectedTokens = "2/1 1/1 0/0 credit=1/1:alice", 10
			}
			if actual := historytest.FormatSimulation(historytest.RunSimulation(t, s, strings.Replace(yaml, "100", "10", 1), nil)); actual != expectedOutcome {
				t.Errorf("the outcome is %s, expected %s", actual, expectedOutcome)
			}
			if rows, _ := historytest.RunExport(t, s, &rationv1.ExportRequest{}); rows[0].GetCharge().GetTokens() != expectedTokens {
				t.Errorf("the row is %v, expected %d tokens", rows[0], expectedTokens)
			}
			s.AdvanceClock(time.Hour)
			if summary := historytest.RunPrune(t, s, s.Now(), false); summary.GetReservations() != 2 {
				t.Errorf("summary is %v, expected 2 reservations", summary)
			}
			historytest.AssertAuditPasses(t, s)
		})
	}
}

func TestCallerLabelDefaultsToTheKeyNameInSimulateAndExport(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, historytest.DayAndCreditPolicy)
	for _, call := range []quota.Call{
		{Actor: "web", User: "alice"},
		{Actor: "worker", User: "bob"},
		{Actor: "web", User: "carol", Labels: map[string]string{"caller": "worker"}},
	} {
		s.AdvanceClock(time.Second)
		call.Op = quota.Record
		historytest.SendCall(t, s, call)
		call.Op = quota.Reserve
		s.AdvanceClock(time.Second)
		historytest.SendCall(t, s, call)
	}
	const expected = "6/3 1/1 0/0 a=1/1:carol"
	if actual := historytest.FormatSimulation(historytest.RunSimulation(t, s, "limits: {a: {per: caller, unit: requests, window: day, max: 2}}", nil)); actual != expected {
		t.Errorf("the outcome is %s, expected %s", actual, expected)
	}
	if rows, _ := historytest.RunExport(t, s, &rationv1.ExportRequest{Labels: map[string]string{"caller": "worker"}}); len(rows) != 4 {
		t.Errorf("rows are %v, expected the 4 of bob and carol", rows)
	}
}

func TestSimulationRepricesWhatServed(t *testing.T) {
	t.Parallel()
	const policyFormat = "limits: {budget: {per: user, unit: usd, window: day, max: 1}}\nprices: {cheap: {input: 1, output: 1}, big: {input: 1, output: 1, per_item: {web_search: %s}}}"
	s := rationtest.Start(t, fmt.Sprintf(policyFormat, "0.01"))
	reserve := quota.Call{Op: quota.Reserve, User: "ann", Labels: map[string]string{"model": "cheap"}, Usage: historytest.NewUsage(1)}
	served := quota.Usage{Details: &quota.Details{Model: "big", ItemCounts: map[string]int64{"web_search": 2}}}
	historytest.SendCall(t, s, quota.Call{Op: quota.Settle, ID: historytest.SendCall(t, s, reserve), Usage: served})
	s.AdvanceClock(time.Second)
	historytest.SendCall(t, s, reserve)
	for searchPrice, expectedCount := range map[string]int64{"0.49": 0, "0.5": 1} {
		if actual := historytest.RunSimulation(t, s, fmt.Sprintf(policyFormat, searchPrice), nil); actual.GetRefused().GetCalls() != expectedCount {
			t.Errorf("at %s for each search: %s, expected %d refused", searchPrice, historytest.FormatSimulation(actual), expectedCount)
		}
	}
}
