package quotahttp_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/clienttest"
	"github.com/ration/ration/client/quotahttp"
)

func sendModelRequest(ctx context.Context, transport http.RoundTripper, body string) (*http.Response, error) {
	return transport.RoundTrip(httptest.NewRequestWithContext(ctx, http.MethodPost, chatURL, strings.NewReader(body)))
}

// callModel sends chatRequest, reads the whole response, and returns its status.
func callModel(ctx context.Context, tb testing.TB, transport http.RoundTripper) int {
	tb.Helper()
	return callModelWithBody(ctx, tb, transport, chatRequest)
}

func callModelWithBody(ctx context.Context, tb testing.TB, transport http.RoundTripper, body string) int {
	tb.Helper()
	resp, err := sendModelRequest(ctx, transport, body)
	if err != nil {
		tb.Fatal(err)
	}
	defer resp.Body.Close()
	if _, err := io.Copy(io.Discard, resp.Body); err != nil {
		tb.Fatal(err)
	}
	return resp.StatusCode
}

func withAlice(ctx context.Context) context.Context {
	return quotahttp.WithRequest(ctx, client.Request{User: "alice", ID: "the same every time"})
}

func TestTransportClosesReservation(t *testing.T) {
	newInterruptedProvider := func(contentType, start string) roundTripFunc {
		return func(*http.Request) (*http.Response, error) {
			return newResponse(http.StatusOK, contentType, io.MultiReader(strings.NewReader(start), iotest.ErrReader(io.ErrUnexpectedEOF))), nil
		}
	}
	const estimate = "Settle in=8 out=50 estimated"
	for name, c := range map[string]struct {
		base     roundTripFunc
		expected string
	}{
		"a response":              {newFakeProvider(200, chatResponse), "Settle in=20 out=9"},
		"no usage":                {newFakeProvider(200, `{}`), estimate},
		"a stream":                {newFakeProvider(200, chatDelta+chatEnd), "Settle in=20 out=9"},
		"an error as a 200":       {newFakeProvider(200, `{"error":{"code":"rate_limit_exceeded"},"usage":null}`), "Refund overloaded"},
		"a redirect":              {newFakeProvider(307, ""), "Refund"},
		"a 400":                   {newFakeProvider(400, "{}"), "Refund"},
		"a 429":                   {newFakeProvider(429, "{}"), "Refund overloaded"},
		"a 529":                   {newFakeProvider(529, "{}"), "Refund overloaded"},
		"a 503":                   {newFakeProvider(503, "<html>"), "Refund overloaded"},
		"a 500":                   {newFakeProvider(500, `{"error":{"type":"server_error"}}`), "Refund"},
		"no credit":               {newFakeProvider(429, `{"error":{"type":"insufficient_quota","code":"insufficient_quota"}}`), "Refund"},
		"a numeric code":          {newFakeProvider(200, `{"error":{"code":429}}`), "Refund overloaded"},
		"a nested error event":    {newFakeProvider(200, `data: {"type":"error","error":{"code":"rate_limit_exceeded"}}`+"\n\n"), "Refund overloaded"},
		"an interrupted response": {newInterruptedProvider("application/json", `{"usage":{"prompt_tokens":2`), estimate},
		"an interrupted stream":   {newInterruptedProvider("text/event-stream", chatDelta), "Settle in=8 out=3 estimated"},
		"no connection":           {func(*http.Request) (*http.Response, error) { return nil, errors.New("refused") }, "Refund"},
	} {
		t.Run(name, func(t *testing.T) {
			quota, fake := clienttest.New(t)
			for range 2 {
				if resp, err := sendModelRequest(withAlice(t.Context()), quotahttp.Transport(quota, c.base), chatRequest); err == nil { //nolint:bodyclose // Reading to EOF must close the reservation.
					_, _ = io.Copy(io.Discard, resp.Body)
				}
			}
			assertClosingCalls(t, fake, c.expected, c.expected)
		})
	}
}

func TestMislabelledStreamIsMetered(t *testing.T) {
	quota, fake := clienttest.New(t)
	callModelWithBody(withAlice(t.Context()), t, quotahttp.Transport(quota, roundTripFunc(func(*http.Request) (*http.Response, error) {
		return newResponse(http.StatusOK, "text/plain", strings.NewReader(chatDelta+chatEnd)), nil
	})), `{"model":"m","stream":true}`)
	assertClosingCalls(t, fake, "Settle in=20 out=9")
}

func TestClientTimeoutIsChargedTheEstimate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		quota, fake := clienttest.New(t)
		timeoutClient := &http.Client{Timeout: time.Second, Transport: quotahttp.Transport(quota, roundTripFunc(func(r *http.Request) (*http.Response, error) {
			<-r.Cancel //nolint:staticcheck // It is how http.Client stops a transport that it does not know.
			return nil, errors.New("cancelled")
		}))}
		req, _ := http.NewRequestWithContext(withAlice(t.Context()), http.MethodPost, chatURL, strings.NewReader(chatRequest))
		if _, err := timeoutClient.Do(req); err == nil { //nolint:bodyclose // There is no body.
			t.Error("the call did not time out")
		}
		assertClosingCalls(t, fake, "Settle in=8 out=50 estimated")
	})
}

func TestUnfinishedStreamIsCharged(t *testing.T) {
	for name, stop := range map[string]func(body io.Closer, cancel func()){
		"closed":    func(body io.Closer, _ func()) { body.Close() },
		"cancelled": func(body io.Closer, cancel func()) { cancel(); t.Cleanup(func() { body.Close() }) },
		"leaked":    func(io.Closer, func()) {},
	} {
		t.Run(name, func(t *testing.T) {
			quota, fake := clienttest.New(t)
			ctx, cancel := context.WithCancel(withAlice(t.Context()))
			defer cancel()
			resp, err := sendModelRequest(ctx, quotahttp.Transport(quota, newFakeProvider(200, chatDelta+chatDelta+chatEnd)), chatRequest) //nolint:bodyclose // The test leaves the body open.
			if err != nil {
				t.Fatal(err)
			}
			if _, err := io.ReadFull(resp.Body, make([]byte, len(chatDelta))); err != nil {
				t.Fatal(err)
			}
			stop(resp.Body, cancel)
			for deadline := time.Now().Add(30 * time.Second); len(listClosingCalls(fake)) == 0 && time.Now().Before(deadline); {
				runtime.GC()
			}
			assertClosingCalls(t, fake, "Settle in=8 out=3 estimated")
		})
	}
}

func TestUnmeteredCalls(t *testing.T) {
	quota, fake := clienttest.New(t)
	const videos = "http://127.0.0.1/v1/videos"
	for name, c := range map[string]struct {
		ctx                        context.Context
		method, url, body, upgrade string
		expected                   error
	}{
		"no user":        {t.Context(), "POST", chatURL, chatRequest, "", quotahttp.ErrNoUser},
		"another API":    {withAlice(t.Context()), "POST", videos, chatRequest, "", quotahttp.ErrCannotMeter},
		"no model":       {withAlice(t.Context()), "POST", chatURL, "{}", "", quotahttp.ErrCannotMeter},
		"a WebSocket":    {withAlice(t.Context()), "GET", "http://127.0.0.1/v1/responses", "", "websocket", quotahttp.ErrCannotMeter},
		"sign-in":        {t.Context(), "POST", "http://127.0.0.1/v1/oauth/token", "{}", "", nil},
		"token counting": {t.Context(), "POST", "http://127.0.0.1/v1/messages/count_tokens", "{}", "", nil},
		"a GET":          {t.Context(), "GET", chatURL, "", "", nil},
		"Unmetered":      {quotahttp.Unmetered(t.Context()), "POST", videos, chatRequest, "", nil},
	} {
		sent := false
		req := httptest.NewRequestWithContext(c.ctx, c.method, c.url, strings.NewReader(c.body))
		req.Header.Set("Upgrade", c.upgrade)
		_, err := quotahttp.Transport(quota, roundTripFunc(func(*http.Request) (*http.Response, error) {
			sent = true
			return &http.Response{}, nil
		})).RoundTrip(req) //nolint:bodyclose // There is no body.
		if !errors.Is(err, c.expected) || sent != (c.expected == nil) {
			t.Errorf("%s: sent = %v with error %v, expected %v", name, sent, err, c.expected)
		}
	}
	if calls := fake.Calls(); len(calls) > 0 {
		t.Errorf("got the calls %+v, expected none", calls)
	}
}

func TestCannotMeterNamesTheCause(t *testing.T) {
	quota, _ := clienttest.New(t)
	for _, c := range []struct{ method, path, upgrade, expected string }{
		{"GET", "/v1/responses", "websocket", "WebSocket"},
		{"POST", "/v1/batches/b1/cancel", "", "only chat completions"},
		{"POST", "/v1/responses", "", "no body"},
	} {
		req, _ := http.NewRequestWithContext(withAlice(t.Context()), c.method, "http://127.0.0.1"+c.path, nil)
		req.Header.Set("Upgrade", c.upgrade)
		_, err := quotahttp.Transport(quota, newFakeProvider(200, chatResponse)).RoundTrip(req) //nolint:bodyclose // There is no body.
		if !strings.Contains(fmt.Sprint(err), c.expected) {
			t.Errorf("%s %s: %v, expected %q in it", c.method, c.path, err, c.expected)
		}
	}
}

func TestModelCallsAreChildrenOfRequest(t *testing.T) {
	quota, fake := clienttest.New(t)
	model := quotahttp.Transport(quota, newFakeProvider(200, chatResponse))
	var finishedCtx context.Context
	serveRequest(quotahttp.Middleware(quota, identifyAlice)(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		finishedCtx = r.Context()
		callModel(r.Context(), t, model)
		callModel(quotahttp.WithRequest(r.Context(), client.Request{Labels: map[string]string{"feature": "search"}}), t, model)
		callModel(quotahttp.WithRequest(r.Context(), client.Request{User: "system"}), t, model)
	})), newPostRequest())
	callModel(finishedCtx, t, model)

	var got strings.Builder
	for _, call := range fake.Calls() {
		if call.Method == clienttest.Reserve {
			fmt.Fprintf(&got, "%s %v %q\n", call.User, call.Labels, call.ParentID)
		}
	}
	const expected = `alice map[plan:free] ""
alice map[model:m plan:free] "reservation-1"
alice map[feature:search model:m plan:free] "reservation-1"
system map[model:m] ""
alice map[model:m plan:free] ""
`
	if got.String() != expected {
		t.Errorf("reserved:\n%sexpected:\n%s", &got, expected)
	}
	const childSettle = "Settle in=20 out=9"
	assertClosingCalls(t, fake, childSettle, childSettle, childSettle, "Settle cost=0", childSettle)
}

func TestRefusedModelCallReachesUser(t *testing.T) {
	for handlerStatus, expected := range map[int]string{200: "200 the handler's", 404: "404 the handler's", 502: `429 {"type":"error"`} {
		quota, fake := clienttest.New(t)
		w := serveRequest(quotahttp.Middleware(quota, identifyAlice)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			fake.DenyNext(client.DeniedError{RetryAfter: time.Hour, Message: "No tokens left."})
			if status := callModel(r.Context(), t, quotahttp.Transport(quota, newFakeProvider(200, chatResponse))); status != http.StatusTooManyRequests {
				t.Errorf("the model call got status %d", status)
			}
			w.Header().Set("Content-Encoding", "gzip")
			http.Error(w, "the handler's", handlerStatus)
		})), newPostRequest())
		if got := fmt.Sprint(w.Code, " ", w.Body); !strings.HasPrefix(got, expected) {
			t.Errorf("got the response %s, expected %s", got, expected)
		}
		if handlerStatus == http.StatusBadGateway {
			assertHeaders(t, w.Header(), "retry-after", "3600", "x-quota-reason", "exhausted", "content-encoding", "")
			assertClosingCalls(t, fake, "Refund")
			if !strings.HasSuffix(w.Body.String(), `"No tokens left."}}`+"\n") {
				t.Errorf("body: %s", w.Body)
			}
		}
	}
}
