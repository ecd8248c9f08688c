package report_test

import (
	"testing"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/rationtest"
)

// BenchmarkAccountReports has 300,000 accounts with a period each, and one with 10,000 users and
// 5 models. The reports read no history, so its size does not matter.
func BenchmarkAccountReports(b *testing.B) {
	r := rationtest.Start(b, accountsPolicy)
	s := service{r, b, r.NewQuotaClient(0), r.NewAdminClient(0)}
	s.Exec(`
		CREATE TABLE spenders AS
		SELECT 'org-' || n AS account, 'ann' AS user_id, timestamptz '2026-03-01Z' + n * interval '1 second' AS period FROM generate_series(1, 300000) AS n
		UNION ALL SELECT 'large', 'user-' || n, '2026-03-01Z' FROM generate_series(1, 10000) AS n;
		INSERT INTO ration.account_records
		SELECT 1, now(), 1, false, account, '', '', 'UTC', NULL, json_build_array(json_build_object(
			'at', '2026-01-01T00:00:00Z', 'transition', 'first_anchor', 'timezone', 'UTC', 'anchor', to_char(period AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS')))
		FROM spenders WHERE account <> 'large';
		INSERT INTO ration.counters (limit_id, period, subject, account, used, max, revision, ends_at)
		SELECT DISTINCT id, period, CASE name WHEN 'member' THEN format('["%s","%s"]', account, user_id) ELSE account END, account, 2, 9, 1, period + '31 days'
		FROM spenders, ration.limits WHERE name IN ('member', 'included');
		INSERT INTO ration.account_spend_by_day
		SELECT period, 1, date '2026-03-01' + d, account, 'model-' || m, '{0,1,2}', 1, 1, 2
		FROM (SELECT DISTINCT account, period FROM spenders) AS s,
		     generate_series(0, CASE account WHEN 'large' THEN 30 ELSE 1 END) AS d, generate_series(1, CASE account WHEN 'large' THEN 5 ELSE 1 END) AS m;
		INSERT INTO ration.account_spend_by_user
		SELECT period, 1, '2026-03-10', account, user_id, 'model-' || m, '{0,1,2}', 1, 1, 2
		FROM spenders, generate_series(1, CASE account WHEN 'large' THEN 5 ELSE 1 END) AS m ORDER BY random();
		ANALYZE`)
	for name, countRows := range map[string]func() int{
		"invoice": func() int {
			return len(mustSucceed(s.admin.ListInvoices(b.Context(), &rationv1.ListInvoicesRequest{Account: "large"})).GetInvoices())
		},
		"invoices": func() int {
			return len(mustSucceed(s.admin.ListInvoices(b.Context(), &rationv1.ListInvoicesRequest{PageSize: 1000})).GetInvoices())
		},
		"top": func() int { return len(s.getTop(&rationv1.TopRequest{Account: "large"}).GetSpenders()) },
		"explain": func() int {
			return len(mustSucceed(s.admin.Explain(b.Context(), &rationv1.ExplainRequest{Account: "large"})).GetMonth().GetLabels())
		},
		"usage":            func() int { return s.countUsageRows(&rationv1.ListUsageRequest{PageSize: 1000}) },
		"usage-of-account": func() int { return s.countUsageRows(&rationv1.ListUsageRequest{Account: "org-77777"}) },
		"usage-of-user":    func() int { return s.countUsageRows(&rationv1.ListUsageRequest{User: "user-7"}) },
		"view-by-account":  func() int { return len(s.Query("SELECT * FROM ration.usage WHERE account = 'org-7'")) },
		"view-by-subject":  func() int { return len(s.Query("SELECT * FROM ration.usage WHERE subject = 'org-7'")) },
		"view-of-invoices": func() int { return len(s.Query("SELECT * FROM ration.invoices WHERE account = 'org-7'")) },
	} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				if countRows() == 0 {
					b.Fatal("the result is empty")
				}
			}
		})
	}
}

func (s service) countUsageRows(r *rationv1.ListUsageRequest) int {
	return len(mustSucceed(s.admin.ListUsage(s.t.Context(), r)).GetCounters())
}
