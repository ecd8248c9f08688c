package audit_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/audit"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/engine"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/scan"
	"github.com/ration/ration/internal/testing/historytest"
	"github.com/ration/ration/internal/testing/rationtest"
)

func TestAuditPassesAfterEveryKindOfCallAndAfterPrune(t *testing.T) {
	t.Parallel()
	for seed := range uint64(2) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			s := rationtest.Start(t, historytest.EveryWindowPolicy)
			traffic := historytest.NewTraffic(t, s, seed)
			s.Exec("CREATE TABLE seen (kind text)")
			for round := range 12 {
				if round == 6 {
					s.ApplyPolicy("on_expiry: release" + strings.Replace(historytest.EveryWindowPolicy, "day: {", "renamed: {", 1))
				}
				traffic.SendCalls(100)
				historytest.AssertAuditPasses(t, s)
				s.Exec("INSERT INTO seen SELECT DISTINCT kind FROM ration.history")
				if round%3 == 2 {
					historytest.RunPrune(t, s, s.Now().Add(-historytest.PickOne(traffic, 0, 3*time.Hour, 20*time.Hour)), false)
					historytest.AssertAuditPasses(t, s)
				}
			}
			s.AssertRows("SELECT string_agg(DISTINCT kind, ' ') FROM seen", "abandon adjust expire extend grant record refund release repeat reserve settle")
		})
	}
}

func TestAuditPassesUnderLoad(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, historytest.DayAndCreditPolicy)
	s.AddReplica()
	const users = 2500 // so that the counters take several pages
	historytest.RecordForUsers(t, s.Replicas[0].GetEngine(), rand.Perm(users))

	historytest.StartLoad(t, s, func(e *engine.Engine, random *rand.Rand) {
		historytest.RecordForUsers(t, e, random.Perm(users + 500)[:8])
		call := &quota.Call{Op: quota.Reserve, User: fmt.Sprint("u", random.IntN(users)), HasUsage: true, Usage: historytest.NewUsage(9)}
		if _, err := e.Do(t.Context(), call); err == nil {
			_, _ = e.Do(t.Context(), &quota.Call{Op: quota.Settle, ID: call.ID, HasUsage: true, Usage: historytest.NewUsage(5)})
		}
	})
	var audits sync.WaitGroup
	for range 2 {
		audits.Go(func() {
			for range 2 {
				if _, err := audit.CheckCounters(t.Context(), scan.NewRunner(s.Store), historytest.NewStrictObserver(t, historytest.IgnoreProgress)); err != nil {
					t.Error(err)
				}
			}
		})
	}
	audits.Wait()
}

func TestAuditIgnoresCommitsAfterItsCut(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, historytest.DayAndCreditPolicy)
	open := historytest.SendCall(t, s, quota.Call{Op: quota.Reserve, User: "alice", Usage: historytest.NewUsage(50)})

	// This batch is uncommitted at the cut, and a later one has committed before it.
	historytest.SendCall(t, s, quota.Call{Op: quota.Record, User: "carol", Usage: historytest.NewUsage(5)})
	slow, err := s.DB.Begin(t.Context())
	historytest.RequireNoError(t, err)
	defer slow.Rollback(t.Context()) //nolint:errcheck // it has committed, unless the test failed
	_, err = slow.Exec(t.Context(), `UPDATE ration.counters SET used = 2 * used WHERE subject = 'carol';
		INSERT INTO ration.history (id, step, at, kind, actor, user_id, tokens, cost_nanousd, terms)
		SELECT '00000000-0000-0000-0000-000000000001', step, at, kind, actor, user_id, tokens, cost_nanousd, terms FROM ration.history WHERE user_id = 'carol'`)
	historytest.RequireNoError(t, err)
	historytest.SendCall(t, s, quota.Call{Op: quota.Record, User: "alice", Usage: historytest.NewUsage(5)})

	summary, err := audit.CheckCounters(t.Context(), scan.NewRunner(s.Store), historytest.NewStrictObserver(t, historytest.NewStageHook("Reading the history", func() {
		historytest.RequireNoError(t, slow.Commit(t.Context()))
		historytest.SendCall(t, s, quota.Call{Op: quota.Settle, ID: open, Usage: historytest.NewUsage(70)})
		s.ApplyPolicy("limits: {new: {unit: requests, window: day, max: 9}}")
		historytest.SpendTokens(t, s, "bob", 5)
	})))
	if expected := (audit.Summary{Counters: 4, Events: 3}); err != nil || summary != expected {
		t.Errorf("got %+v, %v; expected %+v", summary, err, expected)
	}
	historytest.AssertAuditPasses(t, s)
}

func TestAuditReportsManualChanges(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, `
limits:
  day: {per: user, unit: tokens, window: day, max: 1000}
  credit: {per: user, unit: usd, window: lifetime, max: 100}
  rolling: {per: user, unit: tokens, window: rolling 50m, max: 1000}
  slots: {per: model, unit: requests, window: in-flight, max: 9}
  bucket: {per: user, unit: tokens, window: refill 1h, max: 1000}
  hour: {per: user, unit: tokens, window: hour, max: 1000}
prices: {"*": {input: 1, output: 1}}`)
	labels := map[string]string{"model": "m"}
	id := historytest.SendCall(t, s, quota.Call{Op: quota.Reserve, User: "alice", Labels: labels, RequestID: "first", Usage: historytest.NewUsage(100)})
	historytest.SendCall(t, s, quota.Call{Op: quota.Settle, ID: id, Usage: quota.Usage{Input: 50, Output: 20}})
	historytest.SendCall(t, s, quota.Call{Op: quota.Grant, User: "alice", Limit: "day", Amount: 5})
	s.AdvanceClock(2 * time.Minute)
	historytest.SendCall(t, s, quota.Call{Op: quota.Reserve, User: "alice", Labels: labels, Usage: historytest.NewUsage(30)})
	historytest.SendCall(t, s, quota.Call{Op: quota.Record, User: "carol", Usage: quota.Usage{CostGiven: true, CostNanoUSD: 7}})
	s.Exec("CREATE TABLE saved_history AS TABLE ration.history; CREATE TABLE saved_counters AS TABLE ration.counters")

	onCounter := func(limit, change string) string {
		return change + " WHERE subject <> 'carol' AND limit_id = (SELECT id FROM ration.limits WHERE name = '" + limit + "')"
	}
	const set, edit = "UPDATE ration.counters SET ", "UPDATE ration.history SET "
	for change, expected := range map[string]string{
		onCounter("day", set+"used = 71"):                                               "day alice used 71 70\n",
		onCounter("day", set+"granted = 0"):                                             "day alice granted 0 5\n",
		onCounter("hour", set+"used = 0"):                                               "hour alice used 0 70\n",
		onCounter("credit", set+"reserved = 0"):                                         "credit alice reserved 0 30000\n",
		onCounter("rolling", set+"used = 0"):                                            "rolling alice used 0 70\n",
		onCounter("slots", set+"reserved = 2"):                                          "slots m reserved 2 1\n",
		onCounter("bucket", set+"reserved = 2"):                                         "bucket alice reserved 2 30\n",
		onCounter("day", "DELETE FROM ration.counters"):                                 "day alice used 0 70 missing\n",
		onCounter("day", set+"subject = 'eve'"):                                         "day eve used 70 0\n",
		onCounter("rolling", set+`timeline = overlay(timeline PLACING '\x00' FROM 40)`): "rolling alice used 0 70 in a slot\n",

		edit + "tokens = 60, input_tokens = 40, cost_nanousd = 60000 WHERE kind = 'settle'": "day alice used 70 60\n",
		edit + "cost_nanousd = 8 WHERE kind = 'record'":                                     "credit carol used 7 8\n",
		edit + "cost_nanousd = 1 WHERE kind = 'settle'":                                     "1: its cost is not",
		edit + `details = '{"p":1}' WHERE kind = 'settle'`:                                  "1: its cost is not",
		edit + `details = '{' WHERE kind = 'settle'`:                                        "1: its labels or terms",
		edit + "input_tokens = 1 WHERE kind = 'settle'":                                     "1: its tokens are",
		edit + "tokens = 1, cost_nanousd = 1000 WHERE request_id = 'first'":                 "0: its tokens or cost",
		edit + "user_id = 'eve' WHERE request_id = 'first'":                                 "0: its user or request id",
		edit + "user_id = 'eve' WHERE kind = 'record'":                                      "credit eve used 0 7 missing\n",
		edit + `labels = '{"model": "x"}' WHERE request_id = 'first'`:                       "0: its user or labels",
		edit + "kind = 'refund' WHERE kind = 'settle'":                                      "1: it has a charge",
		edit + "kind = 'expire' WHERE kind = 'settle'":                                      "1: its charge is not",
		edit + "kind = 'gift' WHERE kind = 'settle'":                                        "1: it cannot be of this kind",
		edit + "expires_at = at WHERE kind = 'settle'":                                      "1: its expiry",
		edit + `terms = '\xff' WHERE request_id = 'first'`:                                  "0: its labels or terms",
		edit + `terms = '\x007e00000001' WHERE request_id = 'first'`:                        "0: it holds a limit",
		"DELETE FROM ration.history WHERE kind = 'settle'":                                  "day alice reserved 30 130\n",
		"DELETE FROM ration.history WHERE request_id = 'first'":                             "1: the step before it",
		"DELETE FROM ration.history WHERE kind = 'grant'":                                   "day alice granted 5 0\n",
	} {
		s.Exec(change)
		findings, summary := historytest.RunAudit(t, s)
		if actual := historytest.FormatFindings(findings); !strings.Contains(actual, expected) || summary.GetDrifted()+summary.GetDamaged() == 0 {
			t.Errorf("after %s\ngot %v:\n%sexpected %s", change, summary, actual, expected)
		}
		s.Exec(`DELETE FROM ration.history; INSERT INTO ration.history TABLE saved_history;
			DELETE FROM ration.counters; INSERT INTO ration.counters TABLE saved_counters`)
	}
	historytest.AssertAuditPasses(t, s)
}

func TestAuditAcceptsDeletedAndRecreatedCounters(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, "limits: {hour: {per: user, unit: tokens, window: hour, max: 1000}}")
	historytest.SpendTokens(t, s, "alice", 50)
	s.AdvanceClock(3 * time.Hour)
	historytest.RequireNoError(t, s.Replicas[0].GetEngine().DeleteEndedCounters(t.Context()))
	historytest.AssertAuditPasses(t, s)
	historytest.SendCall(t, s, quota.Call{Op: quota.Record, User: "alice", Usage: historytest.NewUsage(7), OccurredAt: dbtime.FromStd(rationtest.StartTime)})
	s.AssertRows("SELECT used FROM ration.usage", "7")
	historytest.AssertAuditPasses(t, s)
}

func TestJobCountIsLimitedAndLeasesAreReleased(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, historytest.DayAndCreditPolicy)
	runner := scan.NewRunner(s.Store)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var (
		startNestedAudit func(scan.Progress) error
		startedCount     int
	)
	startNestedAudit = func(scan.Progress) error {
		startedCount++
		_, err := audit.CheckCounters(ctx, runner, historytest.NewStrictObserver(t, startNestedAudit))
		cancel()
		return err
	}
	_, err := audit.CheckCounters(ctx, runner, historytest.NewStrictObserver(t, startNestedAudit))
	if busy, ok := errors.AsType[*quota.Error](err); !ok || busy.Code != quota.Overloaded || startedCount != 4 {
		t.Errorf("%d jobs started, and then: %v", startedCount, err)
	}
	s.AssertRows("SELECT count(*) FROM ration.readers", "0")
	_, err = audit.CheckCounters(t.Context(), runner, historytest.NewStrictObserver(t, historytest.IgnoreProgress))
	historytest.RequireNoError(t, err)
}

func TestCallerKeyCannotStartJobs(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, historytest.DayAndCreditPolicy)
	admin, ctx := rationv1.NewAdminServiceClient(s.Dial(0, rationtest.CallerKey)), t.Context()
	var errs [4]error
	_, errs[0] = historytest.ReceiveAll(admin.Audit(ctx, &rationv1.AuditRequest{}))
	_, errs[1] = historytest.ReceiveAll(admin.Prune(ctx, &rationv1.PruneRequest{}))
	_, errs[2] = historytest.ReceiveAll(admin.Export(ctx, &rationv1.ExportRequest{}))
	_, errs[3] = historytest.ReceiveAll(admin.SimulatePolicy(ctx, &rationv1.SimulatePolicyRequest{}))
	for i, err := range errs {
		if status.Code(err) != codes.PermissionDenied {
			t.Errorf("RPC %d: %v", i, err)
		}
	}
}
