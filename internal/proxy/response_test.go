package proxy

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/clienttest"
)

func TestTokenHolderSeesNoCostOrAccount(t *testing.T) {
	f := startFixture(t, func(w http.ResponseWriter, r *http.Request) {
		for _, name := range []string{"Openai-Organization", "X-Ratelimit-Remaining-Tokens", "X-Litellm-Response-Cost", "X-Quota-Account"} {
			w.Header().Set(name, "PRIVATE")
		}
		w.Header().Set("Set-Cookie", "HOST")
		w.Header().Set("Request-Id", r.Header.Get("Authorization"))
		w.Header().Set("X-Request-Id", "request-1")
		w.WriteHeader(http.StatusEarlyHints)
		w.Header().Set(http.TrailerPrefix+"X-Cost", "TRAILER")
		if body, _ := io.ReadAll(r.Body); strings.Contains(string(body), "stream") {
			sendFirstEvent(w)
			fmt.Fprintf(w, ": %s\n\ndata: %s\n\ndata: [DONE]\n\n", upstreamKey, chatResponse)
		} else {
			respondToChat(w, r)
		}
	})
	for _, body := range []string{chatBody, streamBody} {
		var informationalCount int
		req := f.newRequest(http.MethodPost, chatPath, body)
		response := f.sendRequest(req.WithContext(countInformational(req.Context(), &informationalCount)))
		assertContains(t, response, "200 OK", "X-Request-Id: request-1", `"completion_tokens":2}`)
		assertLacks(t, response, "PRIVATE", "HOST", "TRAILER", "cost")
		if informationalCount != 0 {
			t.Errorf("got %d informational responses, whose headers are not redacted", informationalCount)
		}
		if cost := f.listCharges()[len(f.listCharges())-1].Usage.Details.ProviderCostNanoUSD; *cost != 5e8 {
			t.Errorf("Ration got the cost %d, expected 5e8", *cost)
		}

		response = f.post(chatPath, body, asBackend...)
		assertContains(t, response, "Openai-Organization: PRIVATE", `"cost":0.5`)
		assertLacks(t, response, "HOST", "TRAILER")
	}
}

func TestUpstreamFailures(t *testing.T) {
	respondWith := func(status int, header, body string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set(header, "5")
			w.WriteHeader(status)
			fmt.Fprint(w, body)
		}
	}
	for name, c := range map[string]struct {
		handleUpstream       http.HandlerFunc
		closeMethod          clienttest.Method
		forToken, forBackend string
	}{
		"a rejected key": {respondWith(401, "A", `{"error":{"message":"upstream-***ests"}}`), clienttest.Refund, "502 Bad Gateway", "401 Unauthorized"},
		"an echoed key":  {respondWith(400, "A", "bad "+upstreamKey), clienttest.Refund, "bad [redacted]", "bad [redacted]"},
		"a rate limit":   {respondWith(429, "Retry-After", "the account's limit"), clienttest.Refund, "Retry-After: 5", "the account's limit"},
		"a redirect":     {respondWith(307, "Location", ""), clienttest.Refund, "502 Bad Gateway", "502 Bad Gateway"},
		"an encoding":    {respondWith(200, "Content-Encoding", "?"), clienttest.Settle, "502 Bad Gateway", "502 Bad Gateway"},
		"a short body":   {respondWith(200, "Content-Length", "{"), clienttest.Settle, "502 Bad Gateway", "502 Bad Gateway"},
		"a key in place of HTTP": {func(w http.ResponseWriter, _ *http.Request) {
			conn, _, _ := http.NewResponseController(w).Hijack()
			defer conn.Close()
			fmt.Fprintln(conn, upstreamKey)
		}, clienttest.Settle, "502 Bad Gateway", "502 Bad Gateway"},
	} {
		t.Run(name, func(t *testing.T) {
			f := startFixture(t, c.handleUpstream)
			forToken, forBackend := f.post(chatPath, chatBody), f.post(chatPath, chatBody, asBackend...)
			assertContains(t, forToken, c.forToken)
			assertContains(t, forBackend, c.forBackend)
			assertLacks(t, forToken+forBackend, "upstream-***", "Location", "127.0.0.1")
			assertLacks(t, forToken, "account's limit")
			f.assertCallCounts(2, clienttest.Reserve, c.closeMethod, clienttest.Reserve, c.closeMethod)
		})
	}
}

func TestUpstreamThatHangsTimesOut(t *testing.T) {
	f := startFixture(t, func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }, func(c *Config) { c.UpstreamTimeout = time.Millisecond })
	assertContains(t, f.post(chatPath, chatBody), "504 Gateway", "upstream_timeout")
	assertContains(t, f.get("/local/v1/models"), "504 Gateway")
	if calls := f.listCharges(); len(calls) != 2 || calls[1].Method != clienttest.Settle || calls[1].Usage.InputTokens == 0 {
		t.Errorf("got %+v, expected a charge of the input", calls)
	}
}

func TestDenialIsNotSent(t *testing.T) {
	f := startFixture(t, respondToChat)
	f.ration.DenyNext(client.DeniedError{Message: "Daily limit reached.", RetryAfter: time.Hour})
	assertContains(t, f.post(chatPath, chatBody), "429 Too", "Daily limit reached.", "X-Should-Retry: false", "Retry-After: 3600")
	f.assertCallCounts(0, clienttest.Reserve)
	f.stopProxy()
	assertContains(t, f.getMetrics(), `{result="denied",upstream="local"} 1`)
}

// Transport answers a Go SDK with a response whose body fails, which the proxy must not forward.
func TestGoSDKGetsTheProxysError(t *testing.T) {
	f := startFixture(t, respondToChat)
	for _, headers := range [][]string{{"X-Stainless-Lang: go"}, {"X-Stainless-Lang: go", "Anthropic-Version: 1"}, {"X-Goog-Api-Client: google-genai-sdk/1 gl-go/1"}} {
		assertContains(t, f.post(chatPath, chatBody, append(headers, asBackend[0], "Ration-User: \xff")...), "400 Bad", "invalid_request", "UTF-8")
	}
	f.assertCallCounts(0)
}

func TestOutageRefusesCallsAndQueuesCharges(t *testing.T) {
	t.Parallel()
	isDown := make(chan struct{})
	f := startFixture(t, func(w http.ResponseWriter, _ *http.Request) {
		sendFirstEvent(w)
		<-isDown
		fmt.Fprintf(w, "data: %s\n\ndata: [DONE]\n\n", chatResponse)
	})
	assertContains(t, f.get("/readyz"), "200 OK")
	stream := f.openStream(streamBody)
	f.ration.Down()
	close(isDown)
	rest, err := io.ReadAll(stream)
	requireNoError(t, err)
	assertContains(t, string(rest), "[DONE]")
	assertContains(t, f.post(chatPath, chatBody), "503 Service", "Retry-After: 1")
	f.proxy.probeRation(t.Context())
	assertContains(t, f.get("/readyz"), "503 Service")
	assertContains(t, f.get("/healthz"), "200 OK")

	f.stopProxy()
	requireNoError(t, f.ration.Close())
	var outputTokens int64
	for _, call := range f.listCharges() {
		if call.Method == clienttest.Settle {
			outputTokens += call.Usage.OutputTokens
		}
	}
	if requestCount := len(f.listRequests()); outputTokens != 2 || requestCount != 1 {
		t.Errorf("got %d output tokens and %d requests, expected 2 and 1", outputTokens, requestCount)
	}
}

func TestShutdownChargesTheStreamsThatItInterrupts(t *testing.T) {
	f := startFixture(t, func(w http.ResponseWriter, r *http.Request) {
		sendFirstEvent(w)
		<-r.Context().Done()
	})
	stream := f.openStream(streamBody)
	f.proxy.Drain()
	assertContains(t, f.get("/readyz"), "503 Service", "shutting down")
	f.stopProxy()
	f.assertCallCounts(1, clienttest.Reserve, clienttest.Settle)
	if _, err := io.ReadAll(stream); err == nil {
		t.Error("the interrupted stream ended without an error")
	}
}

func TestOpenStreamDoesNotHoldItsPrompt(t *testing.T) {
	const streamCount, promptBytes = 8, 512 << 10
	measureHeap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC() // The second collection empties the pools.
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	f := startFixture(t, func(w http.ResponseWriter, r *http.Request) {
		r.Body = http.NoBody // The fixture has replaced the body with a copy.
		sendFirstEvent(w)
		<-r.Context().Done()
	})
	body := `{"model":"m","stream":true,"input":"` + strings.Repeat("word", promptBytes/4) + `"}`
	before := measureHeap()
	for range streamCount {
		f.openStream(body)
	}
	f.mu.Lock()
	f.requests = nil
	f.mu.Unlock()
	if growth := measureHeap() - before; growth > streamCount*promptBytes/2 {
		t.Errorf("%d streams with prompts of %d bytes hold %d bytes", streamCount, promptBytes, growth)
	}
}

func countInformational(ctx context.Context, count *int) context.Context {
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{Got1xxResponse: func(int, textproto.MIMEHeader) error {
		*count++
		return nil
	}})
}
