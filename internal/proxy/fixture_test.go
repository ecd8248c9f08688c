package proxy

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/clienttest"
	"github.com/ration/ration/internal/apikey"
)

const (
	upstreamKey = "upstream-key-for-tests"
	backendKey  = "backend-key-for-tests"
	secretText  = "a-token-secret-of-32-characters!"

	chatPath     = "/local/v1/chat/completions"
	chatBody     = `{"model":"m","max_tokens":50}`
	streamBody   = `{"model":"m","max_tokens":50,"stream":true}`
	chatResponse = `{"choices":[{"message":{"content":"Hi"}}],"usage":{"prompt_tokens":7,"completion_tokens":2,"cost":0.5}}`
	chatEvent    = "data: {\"choices\":[{\"delta\":{\"content\":\"Hi\"}}]}\n\n"
)

// fixture is a proxy between a fake Ration and a local upstream. When the test ends, it checks
// that the log and the metrics have no secret.
type fixture struct {
	t      *testing.T
	proxy  *Proxy
	ration *clienttest.Fake
	token  string // of the user ada

	mu       sync.Mutex
	requests []string // as the upstream received them
	log      bytes.Buffer
}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func respondToChat(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	fmt.Fprint(w, chatResponse)
}

func sendFirstEvent(w http.ResponseWriter) {
	w.Header().Set("Content-Type", "text/event-stream")
	fmt.Fprint(w, chatEvent)
	_ = http.NewResponseController(w).Flush() // The test fails if the event does not arrive.
}

func startFixture(t *testing.T, handleUpstream http.HandlerFunc, configure ...func(*Config)) *fixture {
	t.Helper()
	f := &fixture{t: t}
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		dump, _ := httputil.DumpRequest(r, true)
		f.mu.Lock()
		f.requests = append(f.requests, fmt.Sprint(string(dump), r.Trailer))
		f.mu.Unlock()
		handleUpstream(w, r)
	}))
	t.Cleanup(upstream.Close)

	config := Config{Addr: "127.0.0.1:0", Log: slog.New(slog.NewTextHandler(f, nil)), UpstreamTimeout: time.Minute, MaxBodyBytes: 1 << 20}
	config.Quota, f.ration = clienttest.New(t, client.WithTimeout(time.Minute))
	secret, err := ParseTokenSecret(secretText + "\n")
	requireNoError(t, err)
	config.TokenSecrets = []TokenSecret{secret}
	f.token, err = secret.SignToken("ada", map[string]string{"org": "acme", "model": "free", "provider": "free"}, time.Now().Add(time.Hour))
	requireNoError(t, err)
	config.BackendKeys, err = apikey.ParseCallers([]string{"web:" + backendKey})
	requireNoError(t, err)
	config.Upstreams, err = ParseUpstreams([]string{"local=" + upstream.URL + "/base/"}, []string{"local:" + upstreamKey})
	requireNoError(t, err)
	for _, change := range configure {
		change(&config)
	}
	f.proxy, err = Start(t.Context(), config)
	requireNoError(t, err)
	t.Cleanup(func() {
		f.stopProxy()
		assertLacks(t, f.getLog()+f.getMetrics(), upstreamKey, backendKey, f.token, `"ada"`)
		assertLacks(t, strings.Join(f.listRequests(), ""), backendKey, f.token)
		if byteCount := f.proxy.bufferedBytes.Load(); byteCount != 0 {
			t.Errorf("%d bytes of bodies are still counted", byteCount)
		}
	})
	return f
}

// stopProxy interrupts the calls in progress.
func (f *fixture) stopProxy() {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	f.proxy.Shutdown(ctx)
}

// Write receives the proxy's log.
func (f *fixture) Write(p []byte) (int, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.log.Write(p)
}

func (f *fixture) getLog() string {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.log.String()
}

func (f *fixture) getMetrics() string {
	recorder := httptest.NewRecorder()
	f.proxy.metrics.handler.ServeHTTP(recorder, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	return recorder.Body.String()
}

func (f *fixture) listRequests() []string {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clone(f.requests)
}

// listCharges returns the calls that Ration has received, except the probes.
func (f *fixture) listCharges() []clienttest.Call {
	return slices.DeleteFunc(f.ration.Calls(), func(call clienttest.Call) bool { return call.Method == clienttest.Status })
}

// assertCallCounts checks how many requests reached the upstream, and which calls reached Ration.
func (f *fixture) assertCallCounts(requestCount int, methods ...clienttest.Method) {
	f.t.Helper()
	var actual []clienttest.Method
	for _, call := range f.listCharges() {
		actual = append(actual, call.Method)
	}
	if requests := f.listRequests(); len(requests) != requestCount || !slices.Equal(actual, methods) {
		f.t.Errorf("Ration got %v and the upstream %q, expected %v and %d requests", actual, requests, methods, requestCount)
	}
}

// newRequest returns a request with the fixture's token. Each of headers is "Name: value", and replaces the default.
func (f *fixture) newRequest(method, target, body string, headers ...string) *http.Request {
	f.t.Helper()
	req, err := http.NewRequestWithContext(f.t.Context(), method, "http://"+f.proxy.GetAddr()+target, strings.NewReader(body))
	requireNoError(f.t, err)
	req.Header.Set("Authorization", "Bearer "+f.token)
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		req.Header.Set(name, value)
	}
	return req
}

var asBackend = []string{"Authorization: Bearer " + backendKey, "Ration-User: bob"}

// sendRequest follows no redirect, and returns the whole response as text, with its trailers.
func (f *fixture) sendRequest(req *http.Request) string {
	f.t.Helper()
	resp, err := http.DefaultTransport.RoundTrip(req)
	requireNoError(f.t, err)
	defer resp.Body.Close()
	dump, err := httputil.DumpResponse(resp, false)
	requireNoError(f.t, err)
	body, err := io.ReadAll(resp.Body)
	requireNoError(f.t, err)
	text := fmt.Sprint(string(dump), string(body), resp.Trailer)
	assertLacks(f.t, text, upstreamKey)
	return text
}

func (f *fixture) post(target, body string, headers ...string) string {
	f.t.Helper()
	return f.sendRequest(f.newRequest(http.MethodPost, target, body, headers...))
}

func (f *fixture) get(target string, headers ...string) string {
	f.t.Helper()
	return f.sendRequest(f.newRequest(http.MethodGet, target, "", headers...))
}

// openStream returns the rest of a stream whose first event has arrived.
func (f *fixture) openStream(body string) io.ReadCloser {
	f.t.Helper()
	resp, err := http.DefaultTransport.RoundTrip(f.newRequest(http.MethodPost, chatPath, body))
	requireNoError(f.t, err)
	f.t.Cleanup(func() { _ = resp.Body.Close() })
	event := make([]byte, len(chatEvent))
	if _, err := io.ReadFull(resp.Body, event); err != nil || string(event) != chatEvent {
		f.t.Fatalf("got %q and %v, expected %q", event, err, chatEvent)
	}
	return resp.Body
}

func assertContains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("expected %q in:\n%s", part, text)
		}
	}
}

func assertLacks(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if strings.Contains(text, part) {
			t.Errorf("expected no %q in:\n%s", part, text)
		}
	}
}
