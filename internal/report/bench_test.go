package report_test

import (
	"flag"
	"os"
	"strconv"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
)

var (
	reservations = flag.Int("reservations", 100_000, "the size of BenchmarkQueries; 10 million fill a month, and 10 GB")
	database     = flag.String("database", "", "the URL of a scratch database, in which BenchmarkQueries keeps its rows for the next run")
)

// BenchmarkQueries times each RPC, through gRPC, on generated history.
func BenchmarkQueries(b *testing.B) {
	url := *database
	if url == "" {
		url = pgtest.NewDatabase(b)
	}
	r := rationtest.New(b, url, `
limits:
  monthly: {per: user, unit: tokens, window: month, max: 100000}
  budget: {unit: usd, window: month, max: 50000}`+prices)
	generateHistory(b, r)
	r.SetTime(time.Date(2026, time.March, 31, 12, 0, 0, 0, time.UTC))
	s := service{r, b, nil, r.NewAdminClient(r.AddReplica())}
	firstDay := timestamppb.New(time.Date(2026, time.March, 1, 0, 0, 0, 0, time.UTC))

	for _, query := range []struct {
		name string
		run  func()
	}{
		{"top users of the month", func() { s.getTop(&rationv1.TopRequest{}) }},
		{"top users by requests", func() { s.getTop(&rationv1.TopRequest{Unit: "requests", Count: 1000}) }},
		{"top users of a day", func() { s.getTop(&rationv1.TopRequest{Window: "day", At: firstDay}) }},
		{"top tenants", func() { s.getTop(&rationv1.TopRequest{By: "tenant"}) }},
		{"explain a typical user", func() { s.explainUser("user-791900") }},
		{"explain the heaviest user", func() { s.explainUser("user-0") }},
		{"overview", func() { s.getOverview("month") }},
	} {
		b.Run(query.name, func(b *testing.B) {
			var slowest time.Duration
			for b.Loop() {
				startedAt := time.Now()
				query.run()
				slowest = max(slowest, time.Since(startedAt))
			}
			b.ReportMetric(slowest.Seconds()*1000, "slowest-ms")
		})
	}
}

func generateHistory(b *testing.B, s *rationtest.Service) {
	const chunkSize = 50_000
	sql := string(mustSucceed(os.ReadFile("testdata/reservations.sql")))
	first := mustSucceed(strconv.Atoi(s.Query("SELECT coalesce(sum(requests), 0) FROM ration.total_spend_by_hour")))
	var rollupTime time.Duration
	for n := first; n < *reservations; n += chunkSize {
		s.Exec(sql, n, n+chunkSize-1)
		startedAt := time.Now()
		mustSucceed(s.Store.RunRollup(b.Context(), time.Unix(0, 0)))
		rollupTime += time.Since(startedAt)
	}
	if createdCount := *reservations - first; createdCount > 0 {
		b.Logf("summing took %s for each of %d charges", rollupTime/time.Duration(createdCount), createdCount)
	}
}
