package quotahttp_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/clienttest"
	"github.com/ration/ration/client/quotahttp"
)

func TestMiddlewareClosesReservation(t *testing.T) {
	type handler = func(ctx context.Context, w http.ResponseWriter, disconnect func())
	newReportingHandler := func(usages ...client.Usage) handler {
		return func(ctx context.Context, _ http.ResponseWriter, _ func()) {
			for _, usage := range usages {
				quotahttp.Report(ctx, usage)
			}
		}
	}
	const estimate = "Settle tokens=100 estimated"
	cost := int64(4)
	for name, c := range map[string]struct {
		handle   handler
		expected []string
	}{
		"no report":           {newReportingHandler(), []string{estimate}},
		"a report of nothing": {newReportingHandler(client.Usage{}), []string{"Settle"}},
		"reports add up": {
			newReportingHandler(client.Usage{InputTokens: 1, OutputTokens: 2}, client.Usage{InputTokens: 10, Estimated: true}),
			[]string{"Settle in=11 out=2 estimated"},
		},
		"a total and parts": {newReportingHandler(client.Usage{InputTokens: 1}, client.Usage{Tokens: 10}), []string{"Settle tokens=11"}},
		"costs add up": {
			newReportingHandler(client.Usage{}, client.Usage{CostNanoUSD: &cost}, client.Usage{CostNanoUSD: &cost}, client.Usage{CostNanoUSD: &cost}),
			[]string{"Settle cost=12"},
		},
		"a cost does not make other tokens free": {
			newReportingHandler(client.Usage{Tokens: 7}, client.Usage{CostNanoUSD: &cost}), []string{"Settle tokens=7", "Record cost=4"},
		},
		"concurrent reports": {func(ctx context.Context, _ http.ResponseWriter, _ func()) {
			var wg sync.WaitGroup
			for range 50 {
				wg.Go(func() { quotahttp.Report(ctx, client.Usage{Tokens: 1}) })
			}
			wg.Wait()
		}, []string{"Settle tokens=50"}},
		"an error": {func(_ context.Context, w http.ResponseWriter, _ func()) {
			w.WriteHeader(http.StatusEarlyHints)
			w.WriteHeader(http.StatusBadRequest)
		}, []string{"Refund"}},
		"an error after a report": {func(ctx context.Context, w http.ResponseWriter, _ func()) {
			quotahttp.Report(ctx, client.Usage{Tokens: 7})
			w.WriteHeader(http.StatusBadGateway)
		}, []string{"Settle tokens=7"}},
		"a report after an error": {func(ctx context.Context, w http.ResponseWriter, _ func()) {
			w.WriteHeader(http.StatusBadGateway)
			quotahttp.Report(ctx, client.Usage{Tokens: 7})
			quotahttp.Report(ctx, client.Usage{Tokens: 1})
		}, []string{"Refund", "Record tokens=8"}},
		"an error after the body": {func(_ context.Context, w http.ResponseWriter, _ func()) {
			fmt.Fprint(w, "the answer")
			w.WriteHeader(http.StatusBadGateway)
		}, []string{estimate}},
		"an error after a disconnect": {func(_ context.Context, w http.ResponseWriter, disconnect func()) {
			disconnect()
			w.WriteHeader(http.StatusBadGateway)
		}, []string{estimate}},
	} {
		t.Run(name, func(t *testing.T) {
			quota, fake := clienttest.New(t)
			ctx, disconnect := context.WithCancel(t.Context())
			defer disconnect()
			serveRequest(quotahttp.Middleware(quota, identifyAlice)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				c.handle(r.Context(), w, disconnect)
			})), newPostRequest().WithContext(ctx))
			assertClosingCalls(t, fake, c.expected...)
		})
	}
}

func TestPanicIsChargedAndPropagated(t *testing.T) {
	quota, fake := clienttest.New(t)
	defer func() {
		if recover() != "boom" {
			t.Error("the panic was not propagated")
		}
		assertClosingCalls(t, fake, "Settle tokens=100 estimated")
	}()
	serveRequest(quotahttp.Middleware(quota, identifyAlice)(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { panic("boom") })), newPostRequest())
}

func TestReportAfterTheHandlerIsNotLost(t *testing.T) {
	quota, fake := clienttest.New(t)
	var ctx context.Context
	serveRequest(quotahttp.Middleware(quota, identifyAlice)(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { ctx = r.Context() })), newPostRequest())
	quotahttp.Report(ctx, client.Usage{Tokens: 7})
	quotahttp.Report(t.Context(), client.Usage{Tokens: 1}) // outside the middleware
	assertClosingCalls(t, fake, "Settle tokens=100 estimated", "Record tokens=7")
}

func TestUnidentifiedIs401(t *testing.T) {
	quota, fake := clienttest.New(t)
	for _, err := range []error{nil, errors.New("secret")} {
		identify := func(*http.Request) (client.Request, error) { return client.Request{}, err }
		for _, handler := range []http.Handler{quotahttp.Middleware(quota, identify)(nil), quotahttp.StatusHandler(quota, identify)} {
			if w := serveRequest(handler, newPostRequest()); w.Code != http.StatusUnauthorized || strings.Contains(w.Body.String(), "secret") {
				t.Errorf("got the response %d %s", w.Code, w.Body)
			}
		}
	}
	if calls := fake.Calls(); len(calls) > 0 {
		t.Errorf("got the calls %+v, expected none", calls)
	}
}

func TestOutageIs503WithUserMessage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		quota, fake := clienttest.New(t)
		fake.Down()
		for _, handler := range []http.Handler{quotahttp.Middleware(quota, identifyAlice)(nil), quotahttp.StatusHandler(quota, identifyAlice)} {
			const expected = `{"type":"error","error":{"type":"api_error","code":"unavailable",` +
				`"message":"We cannot check your allowance right now. Please try again in a moment."}}` + "\n"
			if w := serveRequest(handler, newPostRequest()); w.Code != http.StatusServiceUnavailable || w.Body.String() != expected {
				t.Errorf("got the response %d %s", w.Code, w.Body)
			}
		}
	})
}

func TestLongHandlerAndCallAreRenewed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		quota, fake := clienttest.New(t)
		slowTransport := quotahttp.Transport(quota, roundTripFunc(func(r *http.Request) (*http.Response, error) {
			time.Sleep(11 * time.Minute)
			return newFakeProvider(http.StatusOK, chatResponse)(r)
		}))
		serveRequest(quotahttp.Middleware(quota, identifyAlice)(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			callModel(r.Context(), t, slowTransport)
		})), newPostRequest())
		time.Sleep(time.Hour)
		renewals := map[string]int{}
		for _, call := range fake.Calls() {
			if call.Method == clienttest.Extend {
				renewals[call.ReservationID]++
			}
		}
		if got := fmt.Sprint(renewals); got != "map[reservation-1:3 reservation-2:3]" {
			t.Errorf("renewals: %s, expected three of each", got)
		}
	})
}

func TestStreamingAndHijackingWork(t *testing.T) {
	quota, fake := clienttest.New(t)
	fake.SetLimits(&client.Limit{Unit: "requests", Window: "day", Visible: true, Max: 3, Reserved: 1, Remaining: 2})
	received := make(chan struct{})
	app := httptest.NewServer(quotahttp.Middleware(quota, identifyAlice)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if err := http.NewResponseController(w).SetWriteDeadline(time.Now().Add(time.Minute)); err != nil {
			t.Error(err)
		}
		if r.URL.Path == "/hijack" {
			conn, _, _ := w.(http.Hijacker).Hijack()
			defer conn.Close()
			fmt.Fprint(conn, "HTTP/1.1 200 OK\r\n\r\nfirst\n")
		} else {
			w.(http.Flusher).Flush()
			fmt.Fprintln(w, "first")
			w.(http.Flusher).Flush()
		}
		<-received
	})))
	defer app.Close()
	defer close(received)
	for path, remaining := range map[string]string{"/flush": "2", "/hijack": ""} {
		resp, err := app.Client().Get(app.URL + path)
		if err != nil {
			t.Fatal(err)
		}
		if line, err := bufio.NewReader(resp.Body).ReadString('\n'); line != "first\n" {
			t.Errorf("%s: read %q, %v", path, line, err)
		}
		resp.Body.Close()
		assertHeaders(t, resp.Header, "x-quota-remaining", remaining)
	}
}

func TestMeterScriptIsRevalidated(t *testing.T) {
	r := httptest.NewRequest(http.MethodGet, "/", nil)
	first := serveRequest(quotahttp.MeterScript(), r)
	assertHeaders(t, first.Header(), "content-type", "text/javascript; charset=utf-8")
	r.Header.Set("If-None-Match", first.Header().Get("ETag"))
	if again := serveRequest(quotahttp.MeterScript(), r); first.Code != http.StatusOK || again.Code != http.StatusNotModified {
		t.Errorf("got the response %d, then %d", first.Code, again.Code)
	}
}

func TestARequestIsRefundedIfEveryModelCallIs(t *testing.T) {
	for name, c := range map[string]struct {
		statuses []int
		expected []string
	}{
		"all fail":      {[]int{500, 500}, []string{"Refund", "Refund", "Refund"}},
		"one is served": {[]int{500, 200}, []string{"Refund", "Settle in=20 out=9", "Settle cost=0"}},
	} {
		t.Run(name, func(t *testing.T) {
			quota, fake := clienttest.New(t)
			defer func() {
				_ = recover()
				assertClosingCalls(t, fake, c.expected...)
			}()
			serveRequest(quotahttp.Middleware(quota, identifyAlice)(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				for _, status := range c.statuses {
					callModel(r.Context(), t, quotahttp.Transport(quota, newFakeProvider(status, chatResponse)))
				}
				panic(http.ErrAbortHandler)
			})), newPostRequest())
		})
	}
}
