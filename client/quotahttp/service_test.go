package quotahttp_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/quotahttp"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
)

// The tests in this file run against the real service.

func TestMain(m *testing.M) {
	if addr := os.Getenv(workerVariable); addr != "" {
		log.Fatal(runWorker(addr))
	}
	os.Exit(pgtest.Main(m))
}

const dailyRequestsPolicy = `
limits:
  questions: {per: user, unit: requests, window: day, max: 3}
`

func startService(t *testing.T, policy string, options ...client.Option) (*rationtest.Service, *client.Client) {
	t.Helper()
	service := rationtest.Start(t, policy)
	return service, service.NewClient(0, options...)
}

var okHandler = http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "the answer") })

func TestDailyLimitIgnoresForgedHeaders(t *testing.T) {
	_, quota := startService(t, dailyRequestsPolicy)
	app := quotahttp.Middleware(quota, identifyAlice)(okHandler)
	for used := 1; used <= 3; used++ {
		assertHeaders(t, serveRequest(app, newPostRequest()).Header(),
			"x-quota-limit", "3", "x-quota-used", fmt.Sprint(used), "x-quota-remaining", fmt.Sprint(3-used),
			"x-quota-unit", "requests", "x-quota-window", "day", "x-quota-reset", "43200", "retry-after", "")
	}
	forged := newPostRequest()
	forged.Header.Set("x-quota-used", "0")
	forged.Header.Set("x-quota-remaining", "3")
	w := serveRequest(app, forged)
	const expected = `{"type":"error","error":{"type":"rate_limit_error","code":"exhausted",` +
		`"message":"Daily limit reached (3/3). Resets at midnight UTC."}}` + "\n"
	if w.Code != http.StatusTooManyRequests || w.Body.String() != expected {
		t.Errorf("got the response %d %s", w.Code, w.Body)
	}
	assertHeaders(t, w.Header(), "x-quota-used", "3", "x-quota-reason", "exhausted", "retry-after", "43200", "x-should-retry", "false")
}

func TestProviderErrorIsRefunded(t *testing.T) {
	service, quota := startService(t, dailyRequestsPolicy)
	model := quotahttp.Transport(quota, newFakeProvider(http.StatusInternalServerError, "{}"))
	w := serveRequest(quotahttp.Middleware(quota, identifyAlice)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if callModel(r.Context(), t, model) != http.StatusOK {
			http.Error(w, "The model is down.", http.StatusBadGateway)
		}
	})), newPostRequest())
	if w.Code != http.StatusBadGateway {
		t.Errorf("got the response %d", w.Code)
	}
	assertHeaders(t, w.Header(), "x-quota-used", "0", "x-quota-remaining", "3")
	service.AssertRows("SELECT state FROM ration.ledger", "refunded", "refunded")
	service.AssertRows("SELECT coalesce(sum(used + reserved), 0) FROM ration.usage", "0")
}

func TestDisconnectDuringStreamIsCharged(t *testing.T) {
	service, quota := startService(t, dailyRequestsPolicy)
	model := quotahttp.Transport(quota, roundTripFunc(func(r *http.Request) (*http.Response, error) {
		rest, pipeWriter := io.Pipe()
		context.AfterFunc(r.Context(), func() { pipeWriter.CloseWithError(r.Context().Err()) })
		return newResponse(http.StatusOK, "text/event-stream", io.MultiReader(strings.NewReader(chatDelta), rest)), nil
	}))
	app := httptest.NewServer(quotahttp.Middleware(quota, identifyAlice)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		resp, err := sendModelRequest(r.Context(), model, chatRequest)
		if err != nil {
			t.Error(err)
			return
		}
		defer resp.Body.Close()
		for lines := bufio.NewScanner(resp.Body); lines.Scan(); w.(http.Flusher).Flush() {
			fmt.Fprintln(w, lines.Text())
		}
	})))
	resp, err := app.Client().Get(app.URL) // It returns after the first event.
	if err != nil {
		t.Fatal(err)
	}
	resp.Body.Close()
	app.Close() // waits for the handler
	service.AssertRows("SELECT state, requests, input_tokens, output_tokens, estimated FROM ration.ledger ORDER BY requests",
		"settled|0|8|3|t", "settled|1|0|0|f")
}

func TestHeadersIncludeChildCharges(t *testing.T) {
	_, quota := startService(t, "limits: {tokens: {per: user, unit: tokens, window: day, max: 80}}")
	noEstimate := func(*http.Request) (client.Request, error) { return client.Request{User: "alice"}, nil }
	app := quotahttp.Middleware(quota, noEstimate)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if callModel(r.Context(), t, quotahttp.Transport(quota, newFakeProvider(http.StatusOK, chatResponse))) != http.StatusOK {
			http.Error(w, "The model is down.", http.StatusBadGateway)
		}
	}))
	assertHeaders(t, serveRequest(app, newPostRequest()).Header(), "x-quota-used", "29", "x-quota-reason", "")
	assertHeaders(t, serveRequest(app, newPostRequest()).Header(), "x-quota-used", "29", "x-quota-reason", "exhausted", "retry-after", "43200")
}

func TestOnlyVisibleLimitsReachTheUser(t *testing.T) {
	_, quota := startService(t, `
limits:
  credit: {per: user, unit: usd, window: lifetime, max: 2.5}
  questions: {per: user, unit: requests, window: day, max: unlimited}
  secret-total: {unit: tokens, window: day, max: 7177}
  secret-own: {per: user, unit: tokens, window: day, max: 7277, visible: false}
  secret-shadow: {per: user, unit: tokens, window: day, max: 77, shadow: true}
prices:
  large: {input: 100, output: 100}
`)
	identifyWithModel := func(model string) quotahttp.Identify {
		return func(*http.Request) (client.Request, error) {
			return client.Request{User: "alice", Labels: map[string]string{"model": model}, Estimate: client.Usage{Tokens: 5000}}, nil
		}
	}
	granted := serveRequest(quotahttp.Middleware(quota, identifyWithModel("large"))(okHandler), newPostRequest())
	denied := serveRequest(quotahttp.Middleware(quota, identifyWithModel("large"))(okHandler), newPostRequest())
	unpriced := serveRequest(quotahttp.Middleware(quota, identifyWithModel("secret-model"))(okHandler), newPostRequest())
	status := serveRequest(quotahttp.StatusHandler(quota, identifyWithModel("large")), newPostRequest())
	for w, code := range map[*httptest.ResponseRecorder]string{granted: "200", denied: "429", unpriced: "500", status: "200"} {
		seen := fmt.Sprint(w.Code, w.Header(), w.Body)
		if !strings.HasPrefix(seen, code) || strings.Contains(seen, "secret") || strings.Contains(seen, "77") || strings.Contains(seen, "000") {
			t.Errorf("expected %s with nothing hidden, got %s", code, seen)
		}
	}
	const expected = `{"quotas":[` +
		`{"name":"credit","unit":"usd","window":"lifetime","state":"ok","unlimited":false,"limit":2.5,"used":0.5,"remaining":2},` +
		`{"name":"questions","unit":"requests","window":"day","state":"ok","unlimited":true,"used":1,"reset":43200}]}` + "\n"
	if status.Body.String() != expected {
		t.Errorf("status: %sexpected: %s", status.Body, expected)
	}
	assertHeaders(t, status.Header(), "x-quota-remaining", "2", "x-quota-unit", "usd", "cache-control", "no-store")
}

func TestOutageAdmitsOnlyFailOpenRequests(t *testing.T) {
	var alarmCount atomic.Int32
	service, quota := startService(t, dailyRequestsPolicy, client.WithFailOpen(client.FailOpen{For: time.Hour, Alarm: func(error) { alarmCount.Add(1) }}))
	handler := http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { quotahttp.Report(r.Context(), client.Usage{Tokens: 29}) })
	identifyFailOpen := func(*http.Request) (client.Request, error) { return client.Request{User: "alice", FailOpen: true}, nil }

	service.UseRealClock()
	service.StopReplica(0)
	visitor := serveRequest(quotahttp.Middleware(quota, quotahttp.Anonymous{}.Identify)(handler), newPostRequest())
	failOpenResponse := serveRequest(quotahttp.Middleware(quota, identifyFailOpen)(handler), newPostRequest())
	if visitor.Code != http.StatusServiceUnavailable || failOpenResponse.Code != http.StatusOK {
		t.Errorf("got status %d without FailOpen and %d with it", visitor.Code, failOpenResponse.Code)
	}
	service.RestartReplica(0)
	if err := quota.Close(t.Context()); err != nil {
		t.Fatal(err)
	}
	service.AssertRows("SELECT user_id, tokens FROM ration.ledger WHERE state <> 'refunded'", "alice|29")
	if got := alarmCount.Load(); got != 1 {
		t.Errorf("%d alarms, expected 1", got)
	}
}
