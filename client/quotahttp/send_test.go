package quotahttp_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ration/ration/client/clienttest"
	"github.com/ration/ration/client/quotahttp"
)

const inputEstimate = "Settle in=8 estimated"

// newPipeTransport returns a real HTTP transport whose connections handleConnection serves in memory.
func newPipeTransport(handleConnection func(net.Conn)) *http.Transport {
	return &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) {
		clientEnd, serverEnd := net.Pipe()
		go func() {
			defer serverEnd.Close()
			handleConnection(serverEnd)
		}()
		return clientEnd, nil
	}}
}

// readRequest reads up to the end of chatRequest.
func readRequest(conn net.Conn) {
	for b := []byte{0}; b[0] != '}'; {
		if _, err := conn.Read(b); err != nil {
			return
		}
	}
}

func discardInput(conn net.Conn) { _, _ = io.Copy(io.Discard, conn) }

func TestCallWithoutResponse(t *testing.T) {
	newRefusedTransport := func() *http.Transport {
		return &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) { return nil, errors.New("refused") }}
	}
	for name, c := range map[string]struct {
		newBase  func() http.RoundTripper
		timeout  time.Duration // of the context; zero for none
		elapsed  time.Duration
		expected string
	}{
		"the connection drops after the request": {func() http.RoundTripper { return newPipeTransport(readRequest) }, 0, 0, inputEstimate},
		"the headers time out": {func() http.RoundTripper {
			base := newPipeTransport(discardInput)
			base.ResponseHeaderTimeout = time.Minute
			return base
		}, 0, time.Minute, inputEstimate},
		"the provider never answers": {func() http.RoundTripper { return newPipeTransport(discardInput) }, 0, 10 * time.Minute, inputEstimate},
		"the caller has a longer deadline": {
			func() http.RoundTripper { return newPipeTransport(discardInput) }, 20 * time.Minute, 20 * time.Minute, "Settle in=8 out=50 estimated",
		},
		"the stream stalls": {func() http.RoundTripper {
			return newPipeTransport(func(conn net.Conn) {
				readRequest(conn)
				time.Sleep(9 * time.Minute)
				fmt.Fprint(conn, "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
				time.Sleep(9 * time.Minute)
				fmt.Fprint(conn, chatDelta)
				discardInput(conn)
			})
		}, 0, 28 * time.Minute, "Settle in=8 out=3 estimated"},
		"a base without a trace reads the body": {func() http.RoundTripper {
			return roundTripFunc(func(r *http.Request) (*http.Response, error) {
				_, _ = io.Copy(io.Discard, r.Body)
				return nil, io.ErrUnexpectedEOF
			})
		}, 0, 0, inputEstimate},
		"the connection is refused": {func() http.RoundTripper { return newRefusedTransport() }, 0, 0, "Refund"},
		"the connection is refused after signing": {func() http.RoundTripper {
			return roundTripFunc(func(r *http.Request) (*http.Response, error) {
				body, _ := r.GetBody()
				_, _ = io.Copy(io.Discard, body)
				return newRefusedTransport().RoundTrip(r)
			})
		}, 0, 0, "Refund"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				quota, fake := clienttest.New(t)
				ctx, start := withAlice(t.Context()), time.Now()
				if c.timeout > 0 {
					var cancel func()
					ctx, cancel = context.WithTimeout(ctx, c.timeout)
					defer cancel()
				}
				req, _ := http.NewRequestWithContext(ctx, http.MethodPost, chatURL, strings.NewReader(chatRequest))
				resp, err := quotahttp.Transport(quota, c.newBase()).RoundTrip(req)
				if err == nil {
					defer resp.Body.Close()
					_, err = io.Copy(io.Discard, resp.Body)
				}
				if elapsed := time.Since(start); err == nil || elapsed != c.elapsed || errors.Is(err, context.DeadlineExceeded) != (elapsed > 0) {
					t.Errorf("got the error %v after %v, expected one after %v", err, elapsed, c.elapsed)
				}
				assertClosingCalls(t, fake, c.expected)
			})
		})
	}
}

func TestServerThatRejectsStreamOptions(t *testing.T) {
	quota, fake := clienttest.New(t)
	var hadOptions []bool
	transport := quotahttp.Transport(quota, roundTripFunc(func(r *http.Request) (*http.Response, error) {
		body, _ := io.ReadAll(r.Body)
		hasOptions := strings.Contains(string(body), "stream_options")
		if hadOptions = append(hadOptions, hasOptions); hasOptions || strings.Contains(string(body), "invalid") {
			return newFakeProvider(http.StatusUnprocessableEntity, `{"detail":[{"type":"extra_forbidden","loc":["body","stream_options"]}]}`)(r)
		}
		return newFakeProvider(http.StatusOK, chatDelta+chatEnd)(r)
	}))
	for _, c := range []struct {
		body       string
		status     int
		hadOptions []bool
	}{
		{`{"model":"m","stream":true,"invalid":1}`, 422, []bool{true, false}},
		{`{"model":"m","stream":true}`, 200, []bool{true, false}},
		{`{"model":"m","stream":true}`, 200, []bool{false}},
		{`{"model":"m","stream":true,"stream_options":{"include_usage":true}}`, 422, []bool{true}},
	} {
		hadOptions = nil
		if status := callModelWithBody(withAlice(t.Context()), t, transport, c.body); status != c.status || !slices.Equal(hadOptions, c.hadOptions) {
			t.Errorf("%s: got the status %d, and the requests had stream_options %v", c.body, status, hadOptions)
		}
	}
	assertClosingCalls(t, fake, "Refund", "Settle in=20 out=9", "Settle in=20 out=9", "Refund")
}

func TestErrorBodyReachesTheCallerWhole(t *testing.T) {
	quota, _ := clienttest.New(t)
	expected := strings.Repeat("a long page ", 10_000)
	resp, err := quotahttp.Transport(quota, newFakeProvider(http.StatusBadGateway, expected)).
		RoundTrip(httptest.NewRequestWithContext(withAlice(t.Context()), http.MethodPost, chatURL, strings.NewReader(chatRequest)))
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	if body, err := io.ReadAll(resp.Body); err != nil || string(body) != expected {
		t.Errorf("got %d bytes and the error %v, expected %d", len(body), err, len(expected))
	}
}
