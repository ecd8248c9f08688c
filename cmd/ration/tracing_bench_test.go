//go:build unix

package main

import (
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/quotaotel"
	"github.com/ration/ration/internal/testing/rationtest"
	"github.com/ration/ration/internal/tracing"
	"github.com/ration/ration/server"
)

// BenchmarkTracing has 256 callers on 4 clients. An op is a Reserve and its Settle. Its allocations
// and CPU time are those of the clients, the replica and the exporter, without Postgres.
func BenchmarkTracing(b *testing.B) {
	defer runtime.KeepAlive(make([]byte, heapFloorBytes))
	collector := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { _, _ = io.Copy(io.Discard, r.Body) }))
	defer collector.Close()
	for _, ratio := range []string{"off", "0.01", "1"} {
		b.Run("sampled="+ratio, func(b *testing.B) {
			b.Setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.URL)
			b.Setenv("OTEL_SDK_DISABLED", strconv.FormatBool(ratio == "off"))
			b.Setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
			b.Setenv("OTEL_TRACES_SAMPLER_ARG", ratio)
			b.Setenv("OTEL_BSP_MAX_QUEUE_SIZE", "1000000") // A dropped span would hide the cost of its export.
			provider, stop := tracing.StartExport(b.Context(), "ration", slog.New(slog.DiscardHandler))
			defer stop()
			s := rationtest.Start(b, "limits: {daily: {per: user, unit: tokens, window: day, max: 1000000000}, total: {unit: tokens, window: month, max: 1000000000000}}",
				func(c *server.Config) { c.TracerProvider, c.Log = provider, slog.New(slog.DiscardHandler) })
			s.UseRealClock()
			var clients []*client.Client
			for range 4 {
				clients = append(clients, s.NewClient(0, quotaotel.WithTracerProvider(provider)))
			}
			b.ReportAllocs()
			b.ResetTimer()
			startNanoseconds := getCPUNanoseconds()
			runCallers(b, clients)
			stop()
			b.StopTimer()
			b.ReportMetric(float64(getCPUNanoseconds()-startNanoseconds)/float64(b.N), "cpu-ns/op")
		})
	}
}

func runCallers(b *testing.B, clients []*client.Client) {
	var startedCount atomic.Int64
	var callers sync.WaitGroup
	labels := map[string]string{"plan": "pro", "model": "large", "feature": "chat"}
	for i := range 256 {
		callers.Go(func() {
			for n := startedCount.Add(1); n <= int64(b.N); n = startedCount.Add(1) {
				r, err := clients[i%len(clients)].Reserve(b.Context(), client.Request{User: strconv.FormatInt(n%1000, 10), Labels: labels, Estimate: client.Usage{Tokens: 1200}})
				if err == nil {
					err = r.Settle(b.Context(), client.Usage{Tokens: 950})
				}
				if err != nil {
					b.Error(err)
					return
				}
			}
		})
	}
	callers.Wait()
}

func getCPUNanoseconds() int64 {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // It fails only for an invalid argument.
	return usage.Utime.Nano() + usage.Stime.Nano()
}
