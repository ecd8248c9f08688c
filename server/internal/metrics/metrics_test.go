package metrics_test

import (
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/engine"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
	"github.com/ration/ration/server/internal/metrics"
)

func TestMain(m *testing.M) { os.Exit(pgtest.Main(m)) }

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// scrapeAfterTraffic makes every metric appear.
func scrapeAfterTraffic(t *testing.T) string {
	s := rationtest.Start(t, `
limits:
  daily: {per: user, unit: tokens, window: day, max: 1000, alert_at: [50%]}
  trial: {per: team, unit: requests, window: day, max: 3, shadow: true}
`)
	q, ctx := s.NewQuotaClient(0), t.Context()
	reserve := func(tokens int64) string {
		r, err := q.Reserve(ctx, &rationv1.ReserveRequest{
			User: "private-user", Labels: map[string]string{"team": "private-team"}, Estimate: &rationv1.Usage{Tokens: tokens},
		})
		requireNoError(t, err)
		return r.GetReservationId()
	}
	settleWithUsage := &rationv1.SettleRequest{ReservationId: reserve(100), Usage: &rationv1.Usage{InputTokens: 200, OutputTokens: 50}}
	for _, request := range []*rationv1.SettleRequest{settleWithUsage, settleWithUsage, {ReservationId: reserve(300)}} {
		_, err := q.Settle(ctx, request)
		requireNoError(t, err)
	}
	if _, err := q.Refund(ctx, &rationv1.RefundRequest{ReservationId: settleWithUsage.GetReservationId()}); err == nil {
		t.Fatal("a settled reservation was refunded")
	}
	reserve(500) // denied
	reserve(1)
	reserve(1) // the fourth request
	s.AdvanceClock(time.Hour)
	s.WaitForExpiry()
	_, err := s.NewAdminClient(0).Pause(ctx, &rationv1.PauseRequest{})
	requireNoError(t, err)
	reserve(1)
	return scrapeMetrics(t, s)
}

func scrapeMetrics(t *testing.T, s *rationtest.Service) string {
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+s.Replicas[0].GetHTTPAddr()+"/metrics", nil)
	requireNoError(t, err)
	request.Header.Set("Authorization", "Bearer "+rationtest.CallerKey)
	response, err := http.DefaultClient.Do(request)
	requireNoError(t, err)
	defer response.Body.Close()
	page, err := io.ReadAll(response.Body)
	requireNoError(t, err)
	return string(page)
}

func assertLines(t *testing.T, page string, lines ...string) {
	t.Helper()
	for _, line := range lines {
		if !strings.Contains(page, "\n"+line+"\n") {
			series, _, _ := strings.Cut(line, " ")
			t.Errorf("expected %s, got %q", line, regexp.MustCompile(regexp.QuoteMeta(series)+" .*").FindString(page))
		}
	}
}

func TestMetricsCountCallsAndEvents(t *testing.T) {
	page := scrapeAfterTraffic(t)
	assertLines(t, page,
		`ration_calls_total{call="reserve",result="ok"} 4`,
		`ration_calls_total{call="reserve",result="denied"} 2`,
		`ration_calls_total{call="settle",result="ok"} 3`,
		`ration_calls_total{call="refund",result="rejected"} 1`,
		`ration_call_duration_seconds_count 10`,
		`ration_grants_total{limit="daily"} 4`,
		`ration_refusals_total{limit="daily",reason="exhausted",shadow="false"} 1`,
		`ration_refusals_total{limit="trial",reason="exhausted",shadow="true"} 1`,
		`ration_refusals_total{limit="",reason="paused",shadow="false"} 1`,
		`ration_estimated_tokens_total{caller="backend"} 100`,
		`ration_actual_tokens_total{caller="backend"} 250`,
		`ration_alerts_total{limit="daily",threshold="50"} 1`,
		`ration_expiries_total{estimate="charged"} 2`,
		`ration_expiries_total{estimate="released"} 0`,
		`ration_queue_depth 0`,
		`ration_database_up 1`,
	)
	if strings.Contains(page, "private") {
		t.Errorf("a user or a label is in the metrics:\n%s", page)
	}
}

func TestUnpricedChargesAreCounted(t *testing.T) {
	s := rationtest.Start(t, "limits: {}\nprices: {large: {input: 3, output: 15}}")
	for _, usage := range []*rationv1.Usage{
		{Model: "large", InputTokens: 1}, {Model: "new", InputTokens: 1}, {Model: "large", ItemCounts: map[string]int64{"image": 1}},
	} {
		_, err := s.NewQuotaClient(0).Record(t.Context(), &rationv1.RecordRequest{User: "ann", Usage: usage})
		requireNoError(t, err)
		_, err = s.NewQuotaClient(0).Reserve(t.Context(), &rationv1.ReserveRequest{User: "ann", Estimate: usage})
		requireNoError(t, err)
	}
	assertLines(t, scrapeMetrics(t, s), `ration_unpriced_charges_total 2`)
}

func TestWaitingCallIsCountedOnce(t *testing.T) {
	s := rationtest.Start(t, "limits: {slots: {unit: requests, window: in-flight, max: 1}}")
	for range 2 {
		_, err := s.NewQuotaClient(0).Reserve(t.Context(), &rationv1.ReserveRequest{User: "ann", Wait: durationpb.New(100 * time.Millisecond)})
		requireNoError(t, err)
	}
	assertLines(t, scrapeMetrics(t, s),
		`ration_calls_total{call="reserve",result="denied"} 1`,
		`ration_refusals_total{limit="slots",reason="busy",shadow="false"} 1`)
}

func TestFailuresAreCounted(t *testing.T) {
	s := rationtest.Start(t, "limits: {daily: {unit: requests, window: day, max: 1}}")
	m := metrics.New()
	e, err := engine.Start(t.Context(), s.Store, slog.New(slog.DiscardHandler), m.ObserveBatch)
	requireNoError(t, err)
	call := func(op quota.Op) {
		if _, err := e.Do(t.Context(), &quota.Call{Op: op, User: "ann", HasUsage: true}); err == nil {
			t.Fatalf("%s succeeded", op)
		}
	}
	s.Exec("ALTER TABLE ration.counters RENAME TO gone")
	call(quota.Reserve)
	e.Close()
	call(quota.Record)

	page := httptest.NewRecorder()
	m.NewHandler().ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	assertLines(t, page.Body.String(),
		`ration_calls_total{call="reserve",result="internal"} 1`,
		`ration_calls_total{call="record",result="unavailable"} 1`,
		`ration_batch_size_count 0`)
}

func TestDocsAndRulesNameExistingMetrics(t *testing.T) {
	page := scrapeAfterTraffic(t)
	docs, err := os.ReadFile("../../../docs/monitoring.md")
	requireNoError(t, err)
	rules, err := os.ReadFile("../../../docs/prometheus-rules.yaml")
	requireNoError(t, err)
	for _, reference := range regexp.MustCompile(`\b(ration_\w+)(?:\{(\w+="\w+")\})?`).FindAllStringSubmatch(string(docs)+string(rules), -1) {
		if !regexp.MustCompile(`(?m)^(# TYPE )?` + reference[1] + `\b.*` + reference[2]).MatchString(page) {
			t.Errorf("there is no series %s", reference[0])
		}
	}
	for _, metric := range regexp.MustCompile(`# TYPE (ration_\w+)`).FindAllStringSubmatch(page, -1) {
		if !strings.Contains(string(docs), "| `"+metric[1]+"` |") {
			t.Errorf("%s is not documented", metric[1])
		}
	}
}

// BenchmarkObserveBatch counts a batch of reserves and settles under four limits.
func BenchmarkObserveBatch(b *testing.B) {
	const calls = 128
	var limits []quota.Status
	for _, name := range []string{"daily", "burst", "budget", "slots"} {
		limits = append(limits, quota.Status{Limit: &policy.Limit{Name: name}})
	}
	o := engine.Outcome{Decision: new(quota.Decision)}
	for i := range calls {
		op, kind := quota.Reserve, quota.EventReserve
		if i%2 == 1 {
			op, kind = quota.Settle, quota.EventSettle
		}
		o.Jobs = append(o.Jobs, &engine.Job{Call: &quota.Call{Op: op}, Submitted: time.Now()})
		o.Decision.Results = append(o.Decision.Results, quota.Result{Limits: limits})
		o.Decision.Events = append(o.Decision.Events, quota.Event{Kind: kind, Actor: "backend"})
	}
	m := metrics.New()
	for b.Loop() {
		m.ObserveBatch(o)
	}
	b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N)/calls, "ns/call")
}
