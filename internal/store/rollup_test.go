package store_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
	"github.com/ration/ration/internal/testing/historytest"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
)

// assertViewsMatchLedger compares each view of the sums with the ledger, in one snapshot.
func assertViewsMatchLedger(t *testing.T, s *rationtest.Service) {
	t.Helper()
	const sums = "sum(requests), sum(tokens), trim_scale(sum(cost_usd))"
	differences := s.Query(`
		WITH charges AS (
			SELECT (created_at AT TIME ZONE 'UTC')::date AS day, date_trunc('hour', created_at, 'UTC') AS hour, user_id, requests, tokens, cost_usd,
			       jsonb_strip_nulls(jsonb_build_object('caller', nullif(caller, ''))) || labels AS labels
			FROM ration.ledger WHERE greatest(requests, tokens, cost_usd) > 0
		), expected (line) AS (
			SELECT (day, user_id, ` + sums + `)::text FROM charges GROUP BY day, user_id
			UNION ALL SELECT (day, hour, user_id, labels, ` + sums + `)::text FROM charges GROUP BY day, hour, user_id, labels
			UNION ALL SELECT (day, key, value, ` + sums + `)::text FROM charges, jsonb_each_text(labels) GROUP BY day, key, value
			UNION ALL SELECT (month, key, value, model, ` + sums + `)::text
			FROM (SELECT *, date_trunc('month', day)::date AS month, labels ->> 'model' AS model FROM charges) AS c, jsonb_each_text(labels)
			GROUP BY month, key, value, model
		), actual (line) AS (
			SELECT v::text FROM ration.daily_usage AS v UNION ALL SELECT v::text FROM ration.hourly_usage AS v
			UNION ALL SELECT v::text FROM ration.daily_label_usage AS v UNION ALL SELECT v::text FROM ration.monthly_label_usage AS v
		)
		SELECT 'missing', * FROM (TABLE expected EXCEPT ALL TABLE actual) AS missing
		UNION ALL SELECT 'unexpected', * FROM (TABLE actual EXCEPT ALL TABLE expected) AS unexpected`)
	if differences != "" {
		t.Fatalf("the views differ from the ledger:\n%s", differences)
	}
}

func waitForRollup(t testing.TB, s *rationtest.Service) {
	t.Helper()
	s.WaitUntil("the rollup queue is empty", func() bool {
		_, err := s.Store.RunRollup(t.Context(), time.Unix(0, 0))
		requireNoError(t, err)
		return s.Query("SELECT count(*) FROM ration.rollup_queue") == "0"
	})
}

// dumpSums returns the rows of the tables of sums, except those that are all zeros.
func dumpSums(s *rationtest.Service) (dump string) {
	for _, table := range sumTables {
		dump += s.Query("SELECT t::text FROM ration."+table+" AS t WHERE greatest(requests, tokens, cost_nanousd) > 0 ORDER BY 1") + "\n"
	}
	return dump
}

var sumTables = []string{"total_spend_by_hour", "user_spend_by_hour", "user_spend_by_month", "label_spend_by_day", "label_spend_by_month"}

func newRecord(user string, labels map[string]string, usage quota.Usage) *quota.Call {
	return &quota.Call{Op: quota.Record, User: user, Labels: labels, Actor: "backend", HasUsage: true, Usage: usage}
}

func TestViewsMatchLedgerBetweenAllStepsOfCompetingRollups(t *testing.T) {
	t.Parallel()
	for seed := range uint64(2) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			s := rationtest.Start(t, historytest.EveryWindowPolicy)
			s.SetTime(time.Date(2026, time.March, 31, 12, 0, 0, 0, time.UTC))
			// Rows commit out of order, and many have the same time.
			s.Exec("ALTER TABLE ration.rollup_queue ALTER queued_at SET DEFAULT date_bin('200 ms', now() - random() * interval '1 second', 'epoch')")
			traffic := historytest.NewTraffic(t, s, seed)
			traffic.SendCalls(40)

			var rounds []func(context.Context) (bool, error) // all but the last have lost the lease
			var resumedCount, rejectedCount int
			for range 200 {
				switch action := traffic.IntN(16); {
				case action < 2:
					traffic.SendCalls(6)
				case action < 3 || len(rounds) == 0: // The holder has crashed, or is only slow.
					s.Exec("UPDATE ration.rollup_state SET lease_renewed_at = 'epoch'")
					if s.Query("SELECT last_key IS NOT NULL FROM ration.rollup_state") == "t" {
						resumedCount++
					}
					runStep, err := s.Store.AcquireSmallRollup(t.Context())
					if requireNoError(t, err); runStep != nil {
						rounds = append(rounds, runStep)
					}
				default:
					index := historytest.PickOne(traffic, 0, len(rounds)-1, len(rounds)-1)
					isDone, err := rounds[index](t.Context())
					if store.IsLeaseLost(err) {
						isDone, err, rejectedCount = true, nil, rejectedCount+1
					}
					if requireNoError(t, err); isDone {
						rounds = slices.Delete(rounds, index, index+1)
					}
				}
				assertViewsMatchLedger(t, s)
			}
			if resumedCount == 0 || rejectedCount == 0 {
				t.Errorf("%d rounds were resumed and %d steps rejected, expected some of each", resumedCount, rejectedCount)
			}
			s.Exec("UPDATE ration.rollup_state SET lease_renewed_at = 'epoch'")
			waitForRollup(t, s)
			assertViewsMatchLedger(t, s)
		})
	}
}

func TestBackfillWritesTheSameSumsAsTheRollup(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, historytest.EveryWindowPolicy)
	s.SetTime(time.Date(2026, time.March, 31, 0, 0, 0, 0, time.UTC))
	traffic := historytest.NewTraffic(t, s, 3)
	traffic.OmitsDetails = true
	traffic.SendCalls(300)
	for _, labels := range []map[string]string{{"caller": "own", "model": "small"}, {"é\"": "\\\n", "empty": "", "model": "small"}} {
		_, err := s.Replicas[0].GetEngine().Do(t.Context(), newRecord("u0", labels, quota.Usage{Unsplit: 5}))
		requireNoError(t, err)
	}
	s.AssertRows("SELECT count(*) > 0 FROM ration.history AS a JOIN ration.history AS b ON (b.id, b.step) = (a.id, a.step + 1) WHERE a.kind = 'expire'", "t")
	waitForRollup(t, s)
	assertViewsMatchLedger(t, s)
	expected := dumpSums(s)

	fill, err := os.ReadFile("../../migrations/backfill/023_sums.fill.sql")
	requireNoError(t, err)
	s.Exec("TRUNCATE ration." + strings.Join(sumTables, ", ration."))
	// The later range comes first, as it can after the clock was set back.
	s.Exec(string(fill), "2026-04-01 03:30Z", "infinity")
	s.Exec(string(fill), "-infinity", "2026-04-01 03:30Z")
	if actual := dumpSums(s); actual != expected {
		t.Errorf("the backfill wrote:\n%s\nexpected:\n%s", actual, expected)
	}
}

func TestRollupSumsMoreThanAnInt64(t *testing.T) {
	t.Parallel()
	s := rationtest.New(t, pgtest.NewDatabase(t), "")
	s.Exec(`INSERT INTO ration.rollup_queue (label_sets, label_set, hour_number, user_id, requests, tokens, cost_nanousd)
		SELECT '{"{}"}', ones, ones, array_fill('ann'::text, '{1000}'), ones, ones, array_fill($1::bigint, '{1000}')
		FROM array_fill(1, '{1000}') AS ones, generate_series(1, 20)`, quota.MaxCostNanoUSD)
	waitForRollup(t, s)
	s.AssertRows("SELECT requests, cost_usd FROM ration.daily_usage", "20000|20000000000")
}

func TestChargeAtAnEstimatedTimeIsStoredOnlyInTheSameHour(t *testing.T) {
	t.Parallel()
	s := rationtest.New(t, pgtest.NewDatabase(t), "limits: {}")
	rules, now, err := s.Store.LoadRules(t.Context()) // exactly noon
	requireNoError(t, err)
	call, estimate := newRecord("ann", nil, quota.Usage{Unsplit: 1}), now.Add(-time.Millisecond)
	requireNoError(t, call.Prepare())
	batch := quota.NewBatch(rules, estimate, []*quota.Call{call}, map[quota.ID]*quota.Reservation{})
	tx, err := s.Store.Begin(t.Context(), store.Unlocked)
	requireNoError(t, err)
	defer tx.Close(t.Context())
	if _, err = tx.Write(t.Context(), batch.Counters, batch.DecideAtEstimate(estimate, estimate.Add(quota.MaxWriteDelay))); !errors.Is(err, store.ErrOutOfDate) {
		t.Errorf("got %v, expected %v", err, store.ErrOutOfDate)
	}
}

func TestBacklogSkipsTheDeletedRowsUnlessTheScanIsFull(t *testing.T) {
	t.Parallel()
	s := rationtest.New(t, pgtest.NewDatabase(t), "limits: {}")
	requireNoError(t, decideBatch(t, s.Store, store.Unlocked, newRecord("ann", nil, quota.Usage{}))())
	waitForRollup(t, s)
	requireNoError(t, decideBatch(t, s.Store, store.Unlocked, newRecord("ann", nil, quota.Usage{}))())
	s.Exec("UPDATE ration.rollup_queue SET queued_at = now() - interval '1 hour'")
	for _, isFullScan := range []bool{false, true} {
		backlog, err := s.Store.GetRollupBacklog(t.Context(), isFullScan)
		if requireNoError(t, err); (backlog.GetAge() > 0) != isFullScan {
			t.Errorf("with isFullScan %t, the age is %s", isFullScan, backlog.GetAge())
		}
	}
}

func TestPruneSumsKeepsTheDayAndMonthOfTheCut(t *testing.T) {
	t.Parallel()
	s := rationtest.New(t, pgtest.NewDatabase(t), "limits: {}")
	for _, day := range []int{-20, -1, 0} { // 18 February, 9 March and 10 March
		s.SetTime(rationtest.StartTime.AddDate(0, 0, day))
		requireNoError(t, decideBatch(t, s.Store, store.Unlocked, newRecord("ann", nil, quota.Usage{Unsplit: 1, CostGiven: true}))())
	}
	waitForRollup(t, s)
	for _, table := range store.SumTables {
		_, _, err := s.Store.PruneSums(t.Context(), table, new(time.Time), dbtime.FromStd(rationtest.StartTime.Add(time.Hour)))
		requireNoError(t, err)
	}
	s.AssertRows("SELECT day, tokens FROM ration.daily_usage UNION ALL SELECT day, tokens FROM ration.daily_label_usage", "2026-03-10|1", "2026-03-10|1")
	s.AssertRows(`SELECT month, tokens, (SELECT sum(tokens) FROM ration.user_spend_by_month), (SELECT sum(tokens) FROM ration.total_spend_by_hour)
		FROM ration.monthly_label_usage`, "2026-03-01|2|2|2")
}
