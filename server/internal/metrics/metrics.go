// Package metrics defines the Prometheus metrics of one replica, and updates them from the
// outcome of each batch. Label values come from the code, the policy and the names of keys,
// never from a call, so their number is bounded and they reveal no user.
package metrics

import (
	"errors"
	"net/http"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/ration/ration/internal/engine"
	"github.com/ration/ration/internal/httpserver"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
)

// result is the label of ration_calls_total that says how a call ended.
type result uint8

const (
	ok result = iota
	denied
	rejected // the call was invalid
	abandoned
	overloaded
	unavailable
	internal
	resultCount
)

var resultNames = [resultCount]string{"ok", "denied", "rejected", "abandoned", "overloaded", "unavailable", "internal"}

// Metrics is one replica's metrics.
type Metrics struct {
	registry *prometheus.Registry

	calls               [quota.OpCount][resultCount]prometheus.Counter
	duration, batchSize prometheus.Histogram
	grants, refusals    *prometheus.CounterVec
	charged, released   prometheus.Counter
	unpriced            prometheus.Counter
	estimated, actual   *prometheus.CounterVec
	alerts              *prometheus.CounterVec
	delivered, failed   prometheus.Counter
	fsync               prometheus.Gauge
}

// New returns metrics at zero. Series whose labels are known exist from the start,
// so that increase() sees their first event.
func New() *Metrics {
	m := &Metrics{registry: httpserver.NewRegistry()}

	calls := m.addCounter("ration_calls_total", "Well-formed calls that were answered.", "call", "result")
	for op := quota.Reserve; op < quota.OpCount; op++ {
		for r, name := range resultNames {
			m.calls[op][r] = calls.WithLabelValues(op.String(), name)
		}
	}
	m.duration = m.addHistogram("ration_call_duration_seconds", "Time from enqueueing a call to its response, excluding calls that have a wait.",
		prometheus.ExponentialBuckets(0.00025, 2, 16))
	m.batchSize = m.addHistogram("ration_batch_size", "Calls in each committed batch.", prometheus.ExponentialBuckets(1, 2, 11))
	m.grants = m.addCounter("ration_grants_total", "Granted calls to Reserve, under each limit that applied.", "limit")
	m.refusals = m.addCounter("ration_refusals_total", "Refusals of calls, by each limit that refused. A pause has no limit.", "limit", "reason", "shadow")
	expiries := m.addCounter("ration_expiries_total", "Reservations that expired before they were closed.", "estimate")
	m.charged, m.released = expiries.WithLabelValues("charged"), expiries.WithLabelValues("released")
	m.unpriced = m.addCounter("ration_unpriced_charges_total", "Charges whose cost omits a model or an item that had no price.").WithLabelValues()
	m.estimated = m.addCounter("ration_estimated_tokens_total", "Tokens estimated for reservations that were settled with real usage.", "caller")
	m.actual = m.addCounter("ration_actual_tokens_total", "Tokens with which those reservations were settled.", "caller")
	m.alerts = m.addCounter("ration_alerts_total", "Thresholds of alert_at that fired.", "limit", "threshold")
	posts := m.addCounter("ration_alert_posts_total", "Attempts to post an alert to the webhook.", "result")
	m.delivered, m.failed = posts.WithLabelValues("delivered"), posts.WithLabelValues("failed")
	m.fsync = promauto.With(m.registry).NewGauge(prometheus.GaugeOpts{Name: "ration_database_fsync", Help: "0 if Postgres had fsync=off at the last check, otherwise 1."})
	m.fsync.Set(1)
	return m
}

// RegisterEngine adds the gauges that are read from e at each scrape.
func (m *Metrics) RegisterEngine(e *engine.Engine) {
	m.addGauge("ration_queue_depth", "Calls that are waiting for a batch.", func() float64 { return float64(e.CountQueued()) })
	m.addGauge("ration_waiting_calls", "Calls that were refused and are waiting for capacity.", func() float64 { return float64(e.CountWaiting()) })
	m.addGauge("ration_database_up", "1 if Postgres responded to the last query.", func() float64 { return toFloat(e.IsReady()) })
	m.addGauge("ration_database_round_trip_seconds", "The round trip to Postgres at the last measurement.", func() float64 { return e.GetRoundTrip().Seconds() })
	tzdata := prometheus.NewDesc("ration_tzdata_info", "The release of the time zone data that the replica uses.", []string{"version"}, nil)
	m.registry.MustRegister(prometheus.CollectorFunc(func(metrics chan<- prometheus.Metric) {
		metrics <- prometheus.MustNewConstMetric(tzdata, prometheus.GaugeValue, 1, e.GetZoneVersion())
	}))
}

// RegisterRollup adds the gauge that is read from getLag at each scrape.
func (m *Metrics) RegisterRollup(getLag func() time.Duration) {
	m.addGauge("ration_rollup_lag_seconds", "Age of the oldest charge that the reports lack.", func() float64 { return getLag().Seconds() })
}

// SetFsync records Postgres's fsync setting.
func (m *Metrics) SetFsync(isEnabled bool) { m.fsync.Set(toFloat(isEnabled)) }

func toFloat(b bool) float64 {
	if b {
		return 1
	}
	return 0
}

// CountPosts counts attempts to deliver alerts.
func (m *Metrics) CountPosts(delivered, failed int) {
	m.delivered.Add(float64(delivered))
	m.failed.Add(float64(failed))
}

// NewHandler returns the handler of GET /metrics.
func (m *Metrics) NewHandler() http.Handler {
	return httpserver.NewMetricsHandler(m.registry)
}

func (m *Metrics) addCounter(name, help string, labels ...string) *prometheus.CounterVec {
	return promauto.With(m.registry).NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
}

func (m *Metrics) addHistogram(name, help string, buckets []float64) prometheus.Histogram {
	return promauto.With(m.registry).NewHistogram(prometheus.HistogramOpts{Name: name, Help: help, Buckets: buckets})
}

func (m *Metrics) addGauge(name, help string, read func() float64) {
	promauto.With(m.registry).NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, read)
}

// ObserveBatch is an [engine.Observer]. It sums the batch before it updates a series, because
// looking up a series for each call would cost more than deciding the call.
func (m *Metrics) ObserveBatch(o engine.Outcome) {
	m.countCalls(o)
	if d := o.Decision; d != nil {
		m.batchSize.Observe(float64(len(o.Jobs)))
		m.countGrants(o.Jobs, d.Results)
		m.countRefusals(d.Refusals)
		m.countEvents(d.Events)
		for _, a := range d.Alerts {
			m.alerts.WithLabelValues(a.Name, strconv.Itoa(a.Threshold)).Inc()
		}
	}
}

func (m *Metrics) countCalls(o engine.Outcome) {
	var counts [quota.OpCount][resultCount]int
	now := time.Now()
	for i, j := range o.Jobs {
		if o.Decision != nil && o.Decision.Results[i].IsWaiting() {
			continue // The call is counted when it is answered.
		}
		r := classifyResult(o, i)
		counts[j.Call.Op][r]++
		// A full queue rejects a call immediately, which would lower the latency during overload.
		if j.Call.Wait == 0 && j.Call.Op != quota.Expire && r != overloaded {
			m.duration.Observe(now.Sub(j.Submitted).Seconds())
		}
	}
	for op := range counts {
		for r, n := range &counts[op] {
			if n > 0 {
				m.calls[op][r].Add(float64(n))
			}
		}
	}
}

func classifyResult(o engine.Outcome, jobIndex int) result {
	err := o.Err
	if o.Decision != nil {
		switch r := &o.Decision.Results[jobIndex]; {
		case r.Err != nil:
			err = r.Err
		case r.Denial != nil:
			return denied
		default:
			return ok
		}
	}
	switch quotaErr, isQuotaErr := errors.AsType[*quota.Error](err); {
	case !isQuotaErr:
		return abandoned // The engine's only other errors are those of a context.
	case quotaErr.Code == quota.Overloaded:
		return overloaded
	case quotaErr.Code == quota.Unavailable:
		return unavailable
	case quotaErr.Code == quota.Internal:
		return internal
	default:
		return rejected
	}
}

func (m *Metrics) countGrants(jobs []*engine.Job, results []quota.Result) {
	counts := map[*policy.Limit]int{}
	for i, j := range jobs {
		if r := &results[i]; j.Call.Op == quota.Reserve && r.Denial == nil {
			for k := range r.Limits {
				counts[r.Limits[k].Limit]++
			}
		}
	}
	for limit, n := range counts {
		m.grants.WithLabelValues(limit.Name).Add(float64(n))
	}
}

func (m *Metrics) countRefusals(refusals []quota.Refusal) {
	type seriesKey struct {
		limit  *policy.Limit
		reason quota.Reason
	}
	counts := map[seriesKey]int{}
	for i := range refusals {
		counts[seriesKey{refusals[i].Limit, refusals[i].Reason}]++
	}
	for k, n := range counts {
		name, shadow := "", false
		if k.limit != nil {
			name, shadow = k.limit.Name, k.limit.Shadow
		}
		m.refusals.WithLabelValues(name, k.reason.String(), strconv.FormatBool(shadow)).Add(float64(n))
	}
}

func (m *Metrics) countEvents(events []quota.Event) {
	type tokens struct{ estimated, actual int64 }
	byCaller, unpricedCount := map[string]tokens{}, 0
	for i := range events {
		e := &events[i]
		if e.Usage.Unpriced && e.Kind.IsCharge() && !e.IsRepeatedExpiry() {
			unpricedCount++
		}
		switch {
		case e.Kind == quota.EventSettle && !e.Usage.Estimated:
			sum := byCaller[e.Actor]
			byCaller[e.Actor] = tokens{sum.estimated + e.EstimatedTokens, sum.actual + e.Usage.SumTokens()}
		case e.Kind == quota.EventExpire && !e.IsRepeatedExpiry():
			m.charged.Inc()
		case e.Kind == quota.EventRelease:
			m.released.Inc()
		}
	}
	m.unpriced.Add(float64(unpricedCount))
	for caller, sum := range byCaller {
		m.estimated.WithLabelValues(caller).Add(float64(sum.estimated))
		m.actual.WithLabelValues(caller).Add(float64(sum.actual))
	}
}
