package store_test

import (
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/rationtest"
)

// subjectCaseFixture writes subjects as format 1 did, with their letter case preserved. Its one
// limit counts by the case-sensitive label "engine", which applyUpgrade renames to "model".
type subjectCaseFixture struct {
	*rationtest.Service
	t           *testing.T
	modelLabel  string
	quotaClient rationv1.QuotaServiceClient
	adminClient rationv1.AdminServiceClient
}

func newSubjectCaseFixture(t *testing.T, limitKeys string) *subjectCaseFixture {
	t.Helper()
	t.Parallel()
	s := rationtest.Start(t, "limits: {cap: {unit: tokens, per: [user, engine], max: 100, "+limitKeys+"}}")
	return &subjectCaseFixture{Service: s, t: t, modelLabel: "engine", quotaClient: s.NewQuotaClient(0), adminClient: s.NewAdminClient(0)}
}

func (f *subjectCaseFixture) requireNoError(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

func (f *subjectCaseFixture) applyUpgrade() {
	f.t.Helper()
	f.StopReplica(0)
	f.Exec("UPDATE ration.limits SET per = array_replace(per, 'engine', 'model')")
	f.Exec("UPDATE ration.policies SET source = replace(source, 'engine', 'model')")
	f.requireNoError(f.Store.MigrateSubjectCase(f.t.Context()))
	replica := f.AddReplica()
	f.modelLabel, f.quotaClient, f.adminClient = "model", f.NewQuotaClient(replica), f.NewAdminClient(replica)
}

func buildModelLabels(model string) map[string]string {
	return map[string]string{"engine": model, "model": model, "tenant": "Acme"}
}

func (f *subjectCaseFixture) buildCounter(model string) *rationv1.Counter {
	return &rationv1.Counter{Limit: "cap", User: "Ada", Labels: map[string]string{f.modelLabel: model}}
}

func (f *subjectCaseFixture) recordTokens(model string, tokens int64) {
	f.t.Helper()
	_, err := f.quotaClient.Record(f.t.Context(), &rationv1.RecordRequest{User: "Ada", Labels: buildModelLabels(model), Usage: &rationv1.Usage{Tokens: tokens}})
	f.requireNoError(err)
}

func (f *subjectCaseFixture) reserveTokens(model string, tokens int64) (reservationID string) {
	f.t.Helper()
	response, err := f.quotaClient.Reserve(f.t.Context(), &rationv1.ReserveRequest{
		User: "Ada", Labels: buildModelLabels(model), Estimate: &rationv1.Usage{Tokens: tokens}, Ttl: durationpb.New(10 * time.Hour),
	})
	f.requireNoError(err)
	return response.GetReservationId()
}

func (f *subjectCaseFixture) grantTokens(model string, amount int64) {
	f.t.Helper()
	_, err := f.adminClient.Grant(f.t.Context(), &rationv1.GrantRequest{Counter: f.buildCounter(model), Amount: amount, RequestId: "payment-" + model})
	f.requireNoError(err)
}

// setOverride sets an override that lasts for duration, or with 0 until it is cleared.
func (f *subjectCaseFixture) setOverride(model string, maximum int64, duration time.Duration) {
	f.t.Helper()
	request := &rationv1.OverrideRequest{Counter: f.buildCounter(model), Change: &rationv1.OverrideRequest_Max{Max: maximum}}
	if duration > 0 {
		request.Until = timestamppb.New(f.Now().Add(duration))
	}
	_, err := f.adminClient.Override(f.t.Context(), request)
	f.requireNoError(err)
}

func (f *subjectCaseFixture) assertStatus(model string, used, reserved, maximum int64) {
	f.t.Helper()
	response, err := f.quotaClient.GetStatus(f.t.Context(), &rationv1.GetStatusRequest{User: "Ada", Labels: buildModelLabels(model)})
	f.requireNoError(err)
	if l := response.GetLimits()[0]; l.GetUsed() != used || l.GetReserved() != reserved || l.GetMax() != maximum {
		f.t.Errorf("model %s has %v, expected used:%d reserved:%d max:%d", model, l, used, reserved, maximum)
	}
}

func (f *subjectCaseFixture) assertAuditIsClean() {
	f.t.Helper()
	stream, err := f.adminClient.Audit(f.t.Context(), &rationv1.AuditRequest{})
	f.requireNoError(err)
	for {
		event, err := stream.Recv()
		f.requireNoError(err)
		if event.GetSummary() != nil {
			return
		}
		if event.GetProgress() == nil {
			f.t.Errorf("the audit found %v", event)
		}
	}
}

func TestSubjectCaseMigrationSumsUsageAndKeepsHolds(t *testing.T) {
	for limitKeys, expected := range map[string]struct{ usedAtUpgrade, usedAfterSettle int64 }{
		"window: day":                               {60, 74},
		"window: lifetime":                          {60, 74},
		"window: first-use 24h":                     {60, 74},
		"window: rolling 24h":                       {60, 74},
		"window: rolling 24h, share: {by: tenant}":  {60, 74},
		"window: refill 100h":                       {57, 71}, // each bucket drained 1 an hour
		"window: in-flight, share: {by: tenant}":    {0, 0},
		"window: first-use 24h, alert_at: [5%, 9%]": {60, 74},
	} {
		t.Run(limitKeys, func(t *testing.T) {
			f := newSubjectCaseFixture(t, limitKeys)
			f.recordTokens("Big", 10)
			first := f.reserveTokens("Big", 1)
			f.AdvanceClock(time.Hour)
			f.recordTokens("big", 20)
			f.AdvanceClock(time.Hour)
			f.recordTokens("BIG", 30)
			second, third := f.reserveTokens("BIG", 2), f.reserveTokens("Small", 4)
			alertCount := f.Query("SELECT count(*) FROM ration.alerts WHERE subject ILIKE '%big%'")

			f.applyUpgrade()
			f.AssertRows("SELECT subject FROM ration.usage ORDER BY 1", `["Ada","big"]`, `["Ada","small"]`)
			f.assertStatus("bIG", expected.usedAtUpgrade, 3, 100)
			f.assertStatus("small", 0, 4, 100)
			f.assertAuditIsClean()

			for _, id := range []string{first, second, third} {
				_, err := f.quotaClient.Settle(t.Context(), &rationv1.SettleRequest{ReservationId: id, Usage: &rationv1.Usage{Tokens: 7}})
				f.requireNoError(err)
			}
			f.assertStatus("Big", expected.usedAfterSettle, 0, 100)
			f.AssertRows("SELECT count(*) FROM ration.counters WHERE reserved <> 0", "0")
			f.AssertRows("SELECT count(*) FROM ration.alerts WHERE subject ILIKE '%big%'", alertCount)
			f.assertAuditIsClean()
		})
	}
}

func TestSubjectCaseMigrationKeepsFirstUseGrantsUntilTheLastWindowEnds(t *testing.T) {
	f := newSubjectCaseFixture(t, "window: first-use 24h")
	f.recordTokens("bIg", 50)
	f.grantTokens("bIg", 500)
	f.AdvanceClock(20 * time.Hour)
	f.recordTokens("Big", 10)
	f.grantTokens("Big", 1)
	f.AdvanceClock(10 * time.Hour) // the window of "bIg" has ended
	f.recordTokens("BIG", 20)
	f.grantTokens("BIG", 2)

	f.applyUpgrade()
	f.assertStatus("big", 30, 0, 103)
	f.recordTokens("big", 5)
	f.assertAuditIsClean()

	f.AdvanceClock(14 * time.Hour) // the window of "Big" has ended
	f.assertStatus("big", 25, 0, 103)
	f.assertAuditIsClean()
	f.recordTokens("big", 1)
	f.assertAuditIsClean()

	f.AdvanceClock(10 * time.Hour)
	f.assertStatus("big", 0, 0, 100)
	f.assertAuditIsClean()
}

func TestSubjectCaseMigrationKeepsGrantsAndPrunedTotals(t *testing.T) {
	f := newSubjectCaseFixture(t, "window: lifetime")
	for _, model := range []string{"Big", "BIG", "big"} {
		f.recordTokens(model, 10)
		f.grantTokens(model, 1000)
	}
	f.AdvanceClock(48 * time.Hour)
	stream, err := f.adminClient.Prune(t.Context(), &rationv1.PruneRequest{Before: timestamppb.New(f.Now())})
	f.requireNoError(err)
	for event := (*rationv1.PruneResponse)(nil); event.GetSummary() == nil; {
		event, err = stream.Recv()
		f.requireNoError(err)
	}
	f.AssertRows("SELECT count(*) FROM ration.pruned_totals", "3")
	f.grantTokens("biG", 5)

	f.applyUpgrade()
	f.assertStatus("big", 30, 0, 3105)
	f.assertAuditIsClean()
	f.grantTokens("biG", 5) // a duplicate request id
	f.assertStatus("big", 30, 0, 3105)
}

func TestSubjectCaseMigrationKeepsTheLowestOverrideInForce(t *testing.T) {
	f := newSubjectCaseFixture(t, "window: day")
	f.setOverride("Only", 7, 0)
	f.setOverride("Big", 1, time.Minute)
	f.setOverride("BIG", 20, 0)
	f.setOverride("big", 30, 0)
	f.setOverride("Small", 9, time.Hour)
	f.setOverride("small", 9, 0)
	f.AdvanceClock(time.Minute)

	f.applyUpgrade()
	f.assertStatus("Only", 0, 0, 7)
	f.assertStatus("Big", 0, 0, 20)
	f.AssertRows("SELECT subject, max, until FROM ration.overrides ORDER BY 1", `["Ada","big"]|20|`, `["Ada","only"]|7|`, `["Ada","small"]|9|`)
	f.AssertRows("SELECT detail->>'subject', detail->>'max' FROM ration.events WHERE (kind, actor) = ('override', 'ration') ORDER BY 2",
		`["Ada","big"]|20`, `["Ada","only"]|7`, `["Ada","small"]|9`)
}

func TestSubjectCaseMigrationKeepsOnlyTheLatestEndedFirstUseWindow(t *testing.T) {
	f := newSubjectCaseFixture(t, "window: first-use 24h")
	f.recordTokens("big", 10)
	f.AdvanceClock(time.Hour)
	f.recordTokens("Big", 20)
	f.AdvanceClock(24 * time.Hour)

	f.applyUpgrade()
	f.AssertRows("SELECT subject, used FROM ration.usage", `["Ada","big"]|20`)
	f.assertStatus("big", 0, 0, 100)
	f.assertAuditIsClean()
}

func TestSubjectCaseMigrationMergesAcrossPages(t *testing.T) {
	f := newSubjectCaseFixture(t, "window: day")
	f.Exec(`INSERT INTO ration.counters (limit_id, period, subject, used)
		SELECT l.id, date_trunc('day', clock.now) - days * interval '24h', format('["Ada","%s-%s"]', model, n), 1
		FROM ration.limits AS l, ration.clock, generate_series(0, 1) AS days, generate_series(1, 900) AS n, unnest('{BIG,Big,big}'::text[]) AS model`)
	f.applyUpgrade()
	f.AssertRows(`SELECT count(*), min(used), max(used), bool_and(subject LIKE '["Ada","big-%') FROM ration.counters`, "1800|3|3|t")
}
