package scan_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/scan"
	"github.com/ration/ration/internal/store"
	"github.com/ration/ration/internal/testing/historytest"
	"github.com/ration/ration/internal/testing/rationtest"
)

// The second of the three days fills more than a page of first events, and the page ends inside
// one user's. A third of the ids begin with their time, and some events have no user or are backdated.
const insertHistory = `
INSERT INTO ration.history (id, step, at, occurred_at, kind, actor, user_id)
SELECT overlay(md5(n::text) PLACING CASE WHEN n % 3 = 0 THEN lpad(to_hex(extract(epoch FROM at)::bigint * 1000), 12, '0') ELSE '' END FROM 1)::uuid,
       step, at, CASE WHEN n % 50 = 1 AND step = 0 THEN at - interval '20 hours' END, 'record', 'test',
       CASE WHEN step = 0 THEN 'u' || nullif(n % 13, 0) END
FROM generate_series(1, 13000) AS n,
     LATERAL (SELECT '2026-03-10 23:30Z'::timestamptz + n * interval '7 seconds' AS at) AS timed,
     generate_series(0, CASE WHEN n = 1001 THEN 4500 WHEN n % 10 = 0 THEN 1 ELSE 0 END) AS step`

func TestReadHistoryVisitsASelectionOnceAndLittleElse(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, historytest.DayAndCreditPolicy)
	s.Exec(insertHistory)
	s.AdvanceClock(48 * time.Hour)
	hour := func(n int) dbtime.Time {
		return dbtime.FromStd(historytest.NextMidnight.Add(time.Duration(n) * time.Hour))
	}
	for _, selection := range []scan.Selection{
		{}, {Until: hour(24)}, {Since: hour(0), Until: hour(2)}, {Since: hour(24)}, {User: "u3"}, {User: "u3", Until: hour(5)}, {User: "nobody"},
	} {
		var selectedIDCount, selectedEventCount, otherIDCount int
		visited := map[quota.ID]bool{}
		job, err := scan.NewRunner(s.Store).StartJob(t.Context(), historytest.IgnoreProgress)
		historytest.RequireNoError(t, err)
		historytest.RequireNoError(t, job.ReadHistory("", selection, scan.Visitor{
			OnEvent: func(h *scan.ReservationHistory, e *store.StoredEvent) error {
				if e.Sequence != h.EventCount {
					return fmt.Errorf("event %d of %s follows %d events", e.Sequence, e.ID, h.EventCount)
				}
				h.ApplyEvent(e)
				return nil
			},
			OnEnd: func(h *scan.ReservationHistory) error {
				switch {
				case visited[h.ID]:
					return fmt.Errorf("%s is visited twice", h.ID)
				case selection.Contains(h.GetCreatedAt()) && (selection.User == "" || selection.User == h.User):
					selectedIDCount, selectedEventCount = selectedIDCount+1, selectedEventCount+int(h.EventCount)
				default:
					otherIDCount++
				}
				visited[h.ID] = true
				return nil
			},
		}))
		expected := s.Query(`
			SELECT count(DISTINCT id), count(*) FROM ration.history WHERE id IN (
				SELECT id FROM ration.history, LATERAL (SELECT extract(epoch FROM coalesce(occurred_at, at)) * 1e6 AS micros) AS created
				WHERE step = 0 AND micros >= $1::bigint AND (micros < $2::bigint OR $2 = 0) AND ($3 = '' OR user_id = $3))`,
			int64(selection.Since), int64(selection.Until), selection.User)
		if actual := fmt.Sprint(selectedIDCount, "|", selectedEventCount); actual != expected || otherIDCount > 300 {
			t.Errorf("%+v: visited %s ids and events, expected %s; and %d other ids", selection, actual, expected, otherIDCount)
		}
	}
}
