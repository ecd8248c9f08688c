package store_test

import (
	"encoding/json/v2"
	"strings"
	"testing"

	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
)

// The history has 1,000 reservations on each of 40 days, and one backdated record among every
// 100. One user has a tenth of them. The others' names are long, so that a scan of the
// whole index shows in the count of pages. The last 20 are open.
const fillHistory = `
	INSERT INTO ration.history (id, step, at, occurred_at, expires_at, kind, actor, user_id)
	SELECT lpad(n::text, 32, '0')::uuid, step, at, CASE WHEN is_record THEN at - (n % 37) * interval '1 day' END,
	       CASE WHEN step = 0 AND NOT is_record THEN at + interval '1 day' END,
	       CASE WHEN is_record THEN 'record' WHEN step = 0 THEN 'reserve' ELSE 'settle' END, 'backend',
	       CASE WHEN step = 1 THEN NULL WHEN n % 10 = 1 THEN 'heavy' ELSE rpad((n % 9973)::text, 250) END
	FROM generate_series(0, 39999) AS n,
	LATERAL (SELECT timestamptz '2026-01-01Z' + n * interval '86.4 s' AS at, n % 100 = 0 AS is_record) AS r,
	generate_series(0, CASE WHEN is_record OR n >= 39980 THEN 0 ELSE 1 END) AS step`

func TestViewsReadOnlyTheSelectedRows(t *testing.T) {
	t.Parallel()
	pgtest.SkipOnCitus(t, "the plan is the worker's")
	s := rationtest.New(t, pgtest.NewDatabase(t), "")
	s.Exec(fillHistory)
	s.Exec("INSERT INTO ration.expiry_queue (at, ids, created_at) VALUES ('infinity', '{}', '2026-02-09 23:00Z')")
	s.Exec("VACUUM ANALYZE ration.history")
	s.Exec("ALTER ROLE CURRENT_USER SET cpu_index_tuple_cost = 0.25") // as if the index had 50 times the entries
	s.Exec("ALTER ROLE CURRENT_USER SET enable_seqscan = off")
	s.DB.Reset()

	const (
		user = "user_id = rpad('7', 250)"
		id   = "reservation_id = lpad('7', 32, '0')::uuid"
		hour = " >= '2026-01-20 00:00Z' AND COLUMN < '2026-01-20 01:00Z'"
	)
	// The table has about 2,200 pages, and its index by user about 2,000.
	for query, expected := range map[string]struct{ rowCount, maxPages int }{
		"ledger WHERE " + user:                                                       {5, 1000},
		"ledger WHERE state = 'open' AND " + user:                                    {0, 1000},
		"ledger WHERE created_day = '2026-01-01' AND " + user:                        {1, 400},
		"ledger WHERE created_day = '2026-01-20' AND user_id = 'heavy'":              {100, 1600},
		"ledger WHERE created_at" + strings.Replace(hour, "COLUMN", "created_at", 1): {41, 1000},
		"ledger WHERE " + id:                                                         {1, 400},
		"open_reservations WHERE user_id = 'heavy'":                                  {2, 900},
		"events WHERE at" + strings.Replace(hour, "COLUMN", "at", 1):                 {83, 300},
		"events WHERE " + id:                                                         {2, 20},
		"events WHERE reservation_id IS NULL":                                        {0, 20},
	} {
		explain := "EXPLAIN (ANALYZE, BUFFERS, TIMING OFF, FORMAT JSON) SELECT * FROM ration." + query
		s.Exec(explain) // A backend's first run also reads pages of the catalogs.
		explained := s.Query(explain)
		var plans []struct {
			Plan struct {
				Rows     float64 `json:"Actual Rows"`
				Cached   int     `json:"Shared Hit Blocks"`
				Uncached int     `json:"Shared Read Blocks"`
			}
		}
		requireNoError(t, json.Unmarshal([]byte(explained), &plans))
		plan := plans[0].Plan
		if pageCount := plan.Cached + plan.Uncached; int(plan.Rows) != expected.rowCount || pageCount > expected.maxPages {
			t.Errorf("%s returned %v rows from %d pages, expected %d from at most %d", query, plan.Rows, pageCount, expected.rowCount, expected.maxPages)
		}
	}
	s.AssertRows("SELECT count(*), count(DISTINCT reservation_id) FROM ration.ledger", "40000|40000")
}
