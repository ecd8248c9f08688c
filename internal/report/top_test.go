package report_test

import (
	"context"
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/testing/rationtest"
)

func TestTopHasNoLagOnIdleService(t *testing.T) {
	s := startService(t, "limits: {day: {per: user, unit: requests, window: day, max: 9}}")
	s.recordTokens("alice", 0, nil)
	top := s.getTop(&rationv1.TopRequest{})
	assertLines(t, "with no tokens", top.GetUnit()+" "+formatLines(top.GetSpenders(), formatSpender), "requests user=alice|1|0|0")

	s.recordTokens("alice", 5, labels{"user": "a label that a policy cannot name either"})
	s.recordTokens("bob", 70, labels{"plan": "pro"})
	s.reserveTokens("carol", 1000, nil)
	top = s.getTop(&rationv1.TopRequest{})
	assertLines(t, "with no prices", top.GetUnit()+" "+formatLines(top.GetSpenders(), formatSpender), "tokens user=bob|1|70|0", "user=alice|2|5|0")
	assertLines(t, "labels and lag", fmt.Sprint(top.GetLabels(), top.GetBehind()), "[caller plan] <nil>")

	top = s.getTop(&rationv1.TopRequest{Unit: "Requests", Window: "Day", Count: 1})
	assertLines(t, "by requests", formatLines(top.GetSpenders(), formatSpender), "user=alice|2|5|0")
}

func TestInvalidQueriesNameTheirField(t *testing.T) {
	s := startService(t, "")
	for field, request := range map[string]*rationv1.TopRequest{
		"window": {Window: "week"}, "unit": {Unit: "euros"}, "count": {Count: 1001}, "by": {By: "a\x00"},
		"user": {User: "a\x00"}, "since": {Since: timestamppb.New(rationtest.StartTime.AddDate(0, 1, 0))},
		"at": {At: timestamppb.New(time.Date(9999, time.December, 31, 0, 0, 0, 0, time.UTC))},
	} {
		_, err := s.admin.Top(t.Context(), request)
		if st := status.Convert(err); st.Code() != codes.InvalidArgument || !strings.HasPrefix(st.Message(), field+" ") {
			t.Errorf("a bad %s gave %v", field, err)
		}
	}
	if _, err := s.admin.Explain(t.Context(), &rationv1.ExplainRequest{}); status.Code(err) != codes.InvalidArgument {
		t.Errorf("no user gave %v", err)
	}
}

func TestTheLargestCallsAreSummed(t *testing.T) {
	s := startService(t, "limits: {day: {per: user, unit: requests, window: day, max: 9}}")
	largest := labels{}
	for i := range quota.MaxLabels {
		largest[fmt.Sprintf("%0256d", i)] = strings.Repeat("\"\x01é", 64)
	}
	record := func() {
		mustSucceed(s.quota.Record(t.Context(), &rationv1.RecordRequest{
			User: strings.Repeat("u", 256), Labels: largest, Usage: &rationv1.Usage{CostNanousd: new(int64(quota.MaxCostNanoUSD))},
		}))
	}
	record()
	s.getTop(&rationv1.TopRequest{})
	s.Exec("UPDATE ration.total_spend_by_hour SET cost_nanousd = $1", int64(math.MaxInt64)) // as after 9,224 of them
	record()
	top := s.getTop(&rationv1.TopRequest{})
	assertLines(t, "the total", fmt.Sprint(formatSpend(top.GetTotal()), len(top.GetLabels()), top.GetBehind()), "2|0|922337203685477580717 <nil>")
}

func TestTopOfOneUserAndSinceADay(t *testing.T) {
	s := startService(t, unlimitedPolicy)
	for _, tokens := range []int64{1, 20, 300} { // on 10 March, 30 March and 19 April
		s.recordTokens("alice", tokens, labels{"model": fmt.Sprint("m", tokens)})
		s.recordTokens("bob", 1, labels{"model": "m1", "team": "red"})
		s.AdvanceClock(20 * 24 * time.Hour)
	}
	since := timestamppb.New(time.Date(2026, time.March, 30, 23, 0, 0, 0, time.UTC))
	formatTop := func(request *rationv1.TopRequest) string {
		top := s.getTop(request)
		return fmt.Sprintln(top.GetStart().AsTime().Format(time.DateTime), top.GetBy(), top.GetLabels(), formatSpend(top.GetTotal())) +
			formatLines(top.GetSpenders(), formatSpender)
	}
	assertLines(t, "everyone", formatTop(&rationv1.TopRequest{Since: since}),
		"2026-03-30 00:00:00 user [caller model team] 4|322|322000", "user=alice|2|320|320000", "user=bob|2|2|2000")
	assertLines(t, "one user", formatTop(&rationv1.TopRequest{Since: since, User: "alice"}),
		"2026-03-30 00:00:00 model [caller model] 2|320|320000", "model=m300|1|300|300000", "model=m20|1|20|20000")
}

func TestQueriesReportLagUnderHighLoad(t *testing.T) {
	s := startService(t, unlimitedPolicy)
	// A row from the future stays among the recent ones, however slow the machine.
	s.Exec(`UPDATE ration.rollup_state SET last_duration = '1 second';
		INSERT INTO ration.rollup_queue (queued_at, label_sets, label_set, hour_number, user_id, requests, tokens, cost_nanousd)
		SELECT now() + age, '{"{}"}', ones, array_fill(492540, '{1000}'), array_fill('alice'::text, '{1000}'), ones, ones, ones
		FROM array_fill(1, '{1000}') AS ones, unnest('{-5 seconds, 1 hour}'::interval[]) AS age`)
	if top := s.getTop(&rationv1.TopRequest{}); top.GetBehind().AsDuration() < 5*time.Second || top.GetTotal().GetRequests() != 0 {
		t.Errorf("under high load got %v, expected no charges and a lag of 5 s", top)
	}

	s.Exec("DELETE FROM ration.rollup_queue WHERE queued_at > now()")
	top := s.getTop(&rationv1.TopRequest{})
	assertLines(t, "after the load", fmt.Sprint(formatSpend(top.GetTotal()), " ", top.GetBehind()), "1000|1000|1000 <nil>")
}

func TestQueryReportsLagIfRoundOutlastsItsDeadline(t *testing.T) {
	s := startService(t, unlimitedPolicy)
	s.Exec("ALTER TABLE ration.total_spend_by_hour ADD CONSTRAINT delay_write CHECK (pg_sleep(5) IS NOT NULL) NOT VALID")
	s.recordTokens("alice", 5, nil)
	ctx, cancel := context.WithTimeout(t.Context(), 4*time.Second)
	defer cancel()
	if top, err := s.admin.Top(ctx, &rationv1.TopRequest{}); err != nil || top.GetBehind() == nil {
		t.Errorf("Top returned %v and the error %v, expected a lag", top, err)
	}
}

func TestBackgroundRollupFindsDelayedCommit(t *testing.T) {
	s := startService(t, unlimitedPolicy)
	s.recordTokens("alice", 5, nil)
	s.getTop(&rationv1.TopRequest{})
	s.Exec("ALTER TABLE ration.rollup_queue ALTER queued_at SET DEFAULT now() - interval '1 minute'")
	s.recordTokens("alice", 7, nil)
	s.WaitUntil("the sums have both charges", func() bool { return s.Query("SELECT tokens FROM ration.total_spend_by_hour") == "12" })
}

func TestOldRefusalsAreDeletedAndSumsAreKept(t *testing.T) {
	s := startService(t, "limits: {none: {unit: requests, window: day, max: 0}}")
	s.recordTokens("alice", 5, nil)
	s.reserveTokens("alice", 5, nil)
	s.getOverview("")
	const day = 24 * time.Hour
	for _, c := range []struct {
		after     time.Duration
		rowCounts string
	}{{29 * day, "1|1|1"}, {2 * day, "0|1|1"}, {760 * day, "0|0|1"}} {
		s.AdvanceClock(c.after)
		mustSucceed(s.Store.DeleteOldRefusals(t.Context()))
		s.AssertRows(`SELECT (SELECT count(*) FROM ration.denials), (SELECT count(*) FROM ration.refusals_by_hour),
			(SELECT count(*) FROM ration.daily_usage)`, c.rowCounts)
	}
}
