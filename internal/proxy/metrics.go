package proxy

import (
	"maps"
	"net/http"
	"slices"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/ration/ration/internal/httpserver"
)

// result is the label of ration_proxy_requests_total that says how a request ended.
type result uint8

const (
	resultOK result = iota
	resultDenied
	resultUnauthenticated
	resultRejected // the proxy, Ration or the upstream found the request invalid
	resultCancelled
	resultUnavailable
	resultUpstreamFailed
	resultInternal
	resultCount
)

var resultNames = [resultCount]string{"ok", "denied", "unauthenticated", "rejected", "cancelled", "unavailable", "upstream_failed", "internal"}

// metrics has label values only from the code and the names of upstreams, never from a request.
type metrics struct {
	handler         http.Handler
	requests        map[string]*[resultCount]prometheus.Counter // by upstream; "" for a path that names none
	openRequests    prometheus.Gauge
	responseSeconds *prometheus.HistogramVec
}

func newMetrics(upstreams map[string]Upstream, isRationAway *atomic.Bool) *metrics {
	registry := httpserver.NewRegistry()
	factory := promauto.With(registry)
	m := &metrics{
		handler:      httpserver.NewMetricsHandler(registry),
		requests:     map[string]*[resultCount]prometheus.Counter{},
		openRequests: factory.NewGauge(prometheus.GaugeOpts{Name: "ration_proxy_open_requests", Help: "Requests in progress, including streams."}),
		responseSeconds: factory.NewHistogramVec(prometheus.HistogramOpts{
			Name: "ration_proxy_upstream_duration_seconds", Help: "Time from sending a request to an upstream until its response headers arrived.",
			Buckets: prometheus.ExponentialBuckets(0.01, 2, 17),
		}, []string{"upstream"}),
	}
	requests := factory.NewCounterVec(prometheus.CounterOpts{Name: "ration_proxy_requests_total", Help: "Requests that have ended."}, []string{"upstream", "result"})
	for _, upstream := range append(slices.Collect(maps.Keys(upstreams)), "") {
		m.requests[upstream] = new([resultCount]prometheus.Counter)
		for r, name := range resultNames {
			m.requests[upstream][r] = requests.WithLabelValues(upstream, name)
		}
	}
	factory.NewGaugeFunc(prometheus.GaugeOpts{Name: "ration_proxy_ration_up", Help: "1 if Ration could check calls at the last probe."}, func() float64 {
		if isRationAway.Load() {
			return 0
		}
		return 1
	})
	return m
}
