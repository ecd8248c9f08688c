package quotahttp_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/clienttest"
	"github.com/ration/ration/client/quotahttp"
)

const (
	chatURL      = "http://127.0.0.1/v1/chat/completions" // never dialled: the base transport responds
	chatRequest  = `{"model":"m","max_tokens":50}`        // estimated at 8 tokens in and 50 out
	chatResponse = `{"usage":{"prompt_tokens":20,"completion_tokens":9}}`
	chatDelta    = `data: {"choices":[{"index":0,"delta":{"content":"Twelve bytes"}}],"usage":null}` + "\n\n"
	chatEnd      = `data: {"choices":[],"usage":{"prompt_tokens":20,"completion_tokens":9}}` + "\n\ndata: [DONE]\n\n"
)

func identifyAlice(*http.Request) (client.Request, error) {
	return client.Request{User: "alice", Labels: map[string]string{"plan": "free"}, Estimate: client.Usage{Tokens: 100}}, nil
}

func serveRequest(handler http.Handler, r *http.Request) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	handler.ServeHTTP(w, r)
	return w
}

func newPostRequest() *http.Request { return httptest.NewRequest(http.MethodPost, "/", nil) }

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

func newResponse(status int, contentType string, body io.Reader) *http.Response {
	return &http.Response{StatusCode: status, Header: http.Header{"Content-Type": {contentType}}, Body: io.NopCloser(body), ContentLength: -1}
}

// newFakeProvider returns a transport that responds to every request with status and body.
func newFakeProvider(status int, body string) roundTripFunc {
	contentType := "application/json"
	if strings.HasPrefix(body, "data:") {
		contentType = "text/event-stream; charset=utf-8"
	}
	return func(*http.Request) (*http.Response, error) {
		return newResponse(status, contentType, strings.NewReader(body)), nil
	}
}

// assertClosingCalls checks the fake's settles, refunds and records, each written like
// "Settle in=20 out=9 estimated".
func assertClosingCalls(t *testing.T, fake *clienttest.Fake, expected ...string) {
	t.Helper()
	if got := listClosingCalls(fake); !slices.Equal(got, expected) {
		t.Errorf("got the calls %q, expected %q", got, expected)
	}
}

func listClosingCalls(fake *clienttest.Fake) (lines []string) {
	for _, call := range fake.Calls() {
		if call.Method == clienttest.Reserve || call.Method == clienttest.Extend {
			continue
		}
		u, line := call.Usage, string(call.Method)
		add := func(present bool, format string, args ...any) {
			if present {
				line += fmt.Sprintf(format, args...)
			}
		}
		add(u.Tokens > 0, " tokens=%d", u.Tokens)
		add(u.InputTokens > 0, " in=%d", u.InputTokens)
		add(u.OutputTokens > 0, " out=%d", u.OutputTokens)
		if u.CostNanoUSD != nil {
			add(true, " cost=%d", *u.CostNanoUSD)
		}
		add(u.Estimated, " estimated")
		add(call.Overloaded, " overloaded")
		add(call.Err != nil, " failed: %v", call.Err)
		lines = append(lines, line)
	}
	return lines
}

func assertHeaders(t *testing.T, got http.Header, nameValuePairs ...string) {
	t.Helper()
	for pair := range slices.Chunk(nameValuePairs, 2) {
		if value := got.Get(pair[0]); value != pair[1] {
			t.Errorf("%s: %q, expected %q", pair[0], value, pair[1])
		}
	}
}

func identifyAs(request client.Request) quotahttp.Identify {
	return func(*http.Request) (client.Request, error) { return request, nil }
}

func assertStatus(t *testing.T, response *httptest.ResponseRecorder, expected int) {
	t.Helper()
	if response.Code != expected {
		t.Errorf("got status %d with body %q, expected %d", response.Code, response.Body, expected)
	}
}
