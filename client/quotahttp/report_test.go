package quotahttp_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/clienttest"
	"github.com/ration/ration/client/quotahttp"
)

// newUpgradeHandler hijacks the connection as a WebSocket library does, and
// okHandler each line that it receives with the result of handleTurn.
func newUpgradeHandler(t *testing.T, handleTurn func(context.Context) string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		conn, buffer, err := http.NewResponseController(w).Hijack()
		if err != nil {
			t.Error(err)
			return
		}
		defer conn.Close()
		fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
		for lines := bufio.NewScanner(buffer); lines.Scan(); {
			fmt.Fprintln(conn, handleTurn(r.Context()))
		}
	}
}

func TestHijackedConnectionIsChargedWhileOpen(t *testing.T) {
	service, quota := startService(t, dailyRequestsPolicy+"  tokens: {per: user, unit: tokens, window: day, max: 1000}")
	identify := identifyAs(client.Request{User: "alice", Estimate: client.Usage{Tokens: 300}})
	app := httptest.NewServer(quotahttp.Middleware(quota, identify)(newUpgradeHandler(t, func(ctx context.Context) string {
		if err := quotahttp.CheckQuota(ctx); err != nil {
			return err.Error()
		}
		quotahttp.Report(ctx, client.Usage{Tokens: 400})
		return "the answer"
	})))
	defer app.Close()
	request, _ := http.NewRequestWithContext(t.Context(), http.MethodGet, app.URL, nil)
	request.Header = http.Header{"Connection": {"Upgrade"}, "Upgrade": {"websocket"}}
	response, err := app.Client().Do(request)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	conn := response.Body.(io.Writer)
	replies := bufio.NewScanner(response.Body)

	for turn := range 10 {
		expected := "the answer"
		if turn >= 3 {
			expected = "Daily limit reached (1,500/1,000 tokens). Resets at midnight UTC." // with the estimate
		}
		fmt.Fprintln(conn, "a question")
		if replies.Scan(); replies.Text() != expected {
			t.Fatalf("turn %d: got %q, expected %q", turn, replies.Text(), expected)
		}
	}
	const usage = "SELECT limit_name, used, reserved FROM ration.usage ORDER BY 1"
	service.AssertRows(usage, "questions|0|1", "tokens|1200|300")

	response.Body.Close()
	service.WaitUntil("the request is settled", func() bool { return service.Query(usage) == "questions|1|0\ntokens|1200|0" })
	service.AssertRows("SELECT sum(requests), sum(tokens) FROM ration.ledger", "1|1200")
}

func TestReportIsChargedWithinOneSecond(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		quota, fake := clienttest.New(t)
		serveRequest(quotahttp.Middleware(quota, identifyAlice)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			var expected []string
			for range 3 {
				quotahttp.Report(r.Context(), client.Usage{Tokens: 300})
				quotahttp.Report(r.Context(), client.Usage{Tokens: 100})
				time.Sleep(time.Second)
				expected = append(expected, "Record tokens=400")
				assertClosingCalls(t, fake, expected...)
			}
			w.WriteHeader(http.StatusBadGateway) // Usage was reported, so this refunds nothing.
		})), newPostRequest())
		assertClosingCalls(t, fake, "Record tokens=400", "Record tokens=400", "Record tokens=400", "Settle cost=0")
	})
}

func TestFlushedReportKeepsCostOfEstimate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		quota, fake := clienttest.New(t)
		identify := identifyAs(client.Request{User: "alice", Estimate: client.Usage{CostNanoUSD: new(int64(5))}})
		serveRequest(quotahttp.Middleware(quota, identify)(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			for range 2 {
				quotahttp.Report(r.Context(), client.Usage{InputTokens: 400, OutputTokens: 50})
				time.Sleep(time.Second)
			}
		})), newPostRequest())
		assertClosingCalls(t, fake, "Record in=399 out=50", "Record in=400 out=50", "Settle in=1")
	})
}

func TestFlushedReportWithDetailsKeepsCostOfEstimate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		quota, fake := clienttest.New(t)
		identify := identifyAs(client.Request{User: "alice", Estimate: client.Usage{CostNanoUSD: new(int64(5))}})
		serveRequest(quotahttp.Middleware(quota, identify)(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			details := &client.UsageDetails{TokenDetails: map[string]int64{"audio_input": 400, "reasoning": 49}}
			quotahttp.Report(r.Context(), client.Usage{InputTokens: 400, OutputTokens: 50, Details: details})
			time.Sleep(time.Second)
		})), newPostRequest())
		assertClosingCalls(t, fake, "Record in=400 out=49", "Settle out=1")
	})
}

func TestReportsAfterRefundCountAsOneRequest(t *testing.T) {
	service, quota := startService(t, dailyRequestsPolicy)
	serveRequest(quotahttp.Middleware(quota, identifyAlice)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.WriteHeader(http.StatusBadGateway)
		for range 2 {
			quotahttp.Report(r.Context(), client.Usage{Tokens: 7})
			if err := quotahttp.CheckQuota(r.Context()); err != nil {
				t.Error(err)
			}
		}
	})), newPostRequest())
	service.AssertRows("SELECT used, reserved FROM ration.usage", "1|0")
	service.AssertRows("SELECT sum(tokens) FROM ration.ledger", "14")
}

func TestCheckQuotaOutsideMiddlewareFails(t *testing.T) {
	if err := quotahttp.CheckQuota(t.Context()); !errors.Is(err, quotahttp.ErrNoUser) {
		t.Errorf("got %v, expected ErrNoUser", err)
	}
}

func TestLongRequestPaysThePerRequestPriceOnce(t *testing.T) {
	service, quota := startService(t, dailyRequestsPolicy+"\nprices: {large: {input: 1, output: 0, per_request: 1}}")
	identify := identifyAs(client.Request{User: "alice", Labels: map[string]string{"model": "large"}})
	serveRequest(quotahttp.Middleware(quota, identify)(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		for range 3 {
			if err := quotahttp.CheckQuota(r.Context()); err != nil { // charges the reports so far
				t.Error(err)
			}
			quotahttp.Report(r.Context(), client.Usage{InputTokens: 1000})
		}
	})), httptest.NewRequest(http.MethodPost, "/", nil))
	service.AssertRows("SELECT sum(tokens), trim_scale(sum(cost_usd)) FROM ration.ledger", "3000|1.003")
}

func TestRequestPaysThePerRequestPriceOfEachModel(t *testing.T) {
	service, quota := startService(t, dailyRequestsPolicy+"\nprices: {large: {per_request: 1}, painter: {per_request: 10}}")
	identify := identifyAs(client.Request{User: "alice", Labels: map[string]string{"model": "large"}})
	serveRequest(quotahttp.Middleware(quota, identify)(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		for _, model := range []string{"", "large-001", "painter", "painter"} {
			if err := quotahttp.CheckQuota(r.Context()); err != nil { // charges the reports so far
				t.Error(err)
			}
			quotahttp.Report(r.Context(), client.Usage{InputTokens: 1, Model: model})
		}
	})), httptest.NewRequest(http.MethodPost, "/", nil))
	service.AssertRows("SELECT sum(tokens), trim_scale(sum(cost_usd)) FROM ration.ledger", "4|11")
}
