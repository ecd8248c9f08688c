package quotahttp_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/clienttest"
	"github.com/ration/ration/client/quotahttp"
)

// benchmarkOverhead alternates between the metered work and the same work with a
// bare Reserve and Settle, and reports the difference.
func benchmarkOverhead(b *testing.B, quota *client.Client, bare, metered func()) {
	b.Helper()
	request, _ := identifyAlice(nil)
	var overhead time.Duration
	for b.Loop() {
		start := time.Now()
		r, err := quota.Reserve(b.Context(), request)
		if err != nil {
			b.Fatal(err)
		}
		bare()
		if err := r.Settle(b.Context(), client.Usage{Tokens: 29}); err != nil {
			b.Fatal(err)
		}
		middle := time.Now()
		metered()
		overhead += time.Since(middle) - middle.Sub(start)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(overhead.Microseconds())/float64(b.N), "added-µs/op")
}

func BenchmarkMiddleware(b *testing.B) {
	quota, fake := clienttest.New(b)
	fake.SetLimits(&client.Limit{Unit: "usd", Window: "day", Visible: true, Max: 5e9, Remaining: 45e8, Used: 5e8})
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		quotahttp.Report(r.Context(), client.Usage{Tokens: 29})
		fmt.Fprint(w, "the answer")
	})
	wrapped, r := quotahttp.Middleware(quota, identifyAlice)(handler), newPostRequest()
	benchmarkOverhead(b, quota, func() { serveRequest(handler, r) }, func() { serveRequest(wrapped, r) })
}

func BenchmarkTransport(b *testing.B) {
	newRequestBody := func(size int, stream bool) string {
		text := strings.Repeat(`Tell me, \"in brief\", about the history of rationing.\n\n  `, size/60)
		return fmt.Sprintf(`{"messages":[{"role":"user","content":"%s"}],"model":"m","stream":%t}`, text, stream)
	}
	for _, c := range []struct{ name, request, response string }{
		{"body=2kB", newRequestBody(2e3, false), chatResponse},
		{"body=200kB", newRequestBody(200e3, false), chatResponse},
		{"body=2MB", newRequestBody(2e6, false), chatResponse},
		{"body=20MB", newRequestBody(20e6, false), chatResponse},
		{"events=10", newRequestBody(2e3, true), strings.Repeat(chatDelta, 10) + chatEnd},
		{"events=1000", newRequestBody(2e3, true), strings.Repeat(chatDelta, 1000) + chatEnd},
		{"events=10000", newRequestBody(2e3, true), strings.Repeat(chatDelta, 10_000) + chatEnd},
		{"events=100000", newRequestBody(2e3, true), strings.Repeat(chatDelta, 100_000) + chatEnd},
	} {
		b.Run(c.name, func(b *testing.B) {
			quota, _ := clienttest.New(b)
			ctx, base := withAlice(b.Context()), newFakeProvider(http.StatusOK, c.response)
			metered := quotahttp.Transport(quota, base)
			benchmarkOverhead(b, quota, func() { callModelWithBody(ctx, b, base, c.request) }, func() { callModelWithBody(ctx, b, metered, c.request) })
		})
	}
}
