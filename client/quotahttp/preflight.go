package quotahttp

import (
	"context"
	"hash/maphash"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/internal/metering"
)

// A CORS preflight is free if the handler only answers it, which is known only after
// the handler has run. So a preflight is reserved like any request, and refunded.
//
// One that cannot be reserved must still reach the CORS handler, since a browser sends
// it without credentials. It runs as a probe: without a reservation, with Transport
// disabled and the response withheld. Probes of unknown routes run one at a time. A
// route whose probe does work is not probed again, and suspends the probes of unknown
// routes for probeBackoff.

const (
	probeTimeout       = 5 * time.Second
	probeBackoff       = time.Minute
	maxPreflightRoutes = 4096
)

func isPreflight(r *http.Request) bool {
	return r.Method == http.MethodOptions && r.ContentLength == 0 &&
		r.Header.Get("Origin") != "" && r.Header.Get("Access-Control-Request-Method") != ""
}

// isPreflightResponse reports whether status and header are those of a CORS handler.
// One that rejects the origin may set only Vary.
func isPreflightResponse(status int, header http.Header) bool {
	return (status == http.StatusOK || status == http.StatusNoContent) &&
		(header.Get("Access-Control-Allow-Origin") != "" ||
			slices.ContainsFunc(header.Values("Vary"), func(v string) bool { return strings.Contains(v, "Access-Control-Request-Method") }))
}

// stripInput returns a copy of r without the body, query and credentials on which a
// handler that ignores the method could do work.
func stripInput(ctx context.Context, r *http.Request) *http.Request {
	r = r.Clone(ctx)
	r.Body, r.Form, r.PostForm = http.NoBody, nil, nil
	r.URL.RawQuery = ""
	r.RequestURI, _, _ = strings.Cut(r.RequestURI, "?")
	r.Header.Del("Cookie")
	r.Header.Del("Authorization")
	return r
}

type routeState int

const (
	routeUnknown routeState = iota
	routeAnswersPreflight
	routeDoesWork
)

// preflightRoutes records how one handler has responded to preflights.
type preflightRoutes struct {
	seed           maphash.Seed
	probeSemaphore chan struct{} // held during the probe of an unknown route

	mu           sync.Mutex
	states       map[uint64]routeState
	backoffUntil time.Time
}

func newPreflightRoutes() *preflightRoutes {
	return &preflightRoutes{seed: maphash.MakeSeed(), probeSemaphore: make(chan struct{}, 1), states: map[uint64]routeState{}}
}

func (p *preflightRoutes) hashRoute(r *http.Request) uint64 {
	return maphash.Comparable(p.seed, [...]string{r.Host, r.URL.Path, r.Header.Get("Origin"), r.Header.Get("Access-Control-Request-Method")})
}

// getState returns routeDoesWork for an unknown route during the backoff.
func (p *preflightRoutes) getState(r *http.Request) routeState {
	p.mu.Lock()
	defer p.mu.Unlock()
	state := p.states[p.hashRoute(r)]
	if state == routeUnknown && time.Now().Before(p.backoffUntil) {
		return routeDoesWork
	}
	return state
}

// recordResult stores what a preflight showed about its route, where routeDoesWork is
// final. Any result but routeAnswersPreflight starts the backoff.
func (p *preflightRoutes) recordResult(r *http.Request, result routeState) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.states) >= maxPreflightRoutes {
		clear(p.states)
	}
	if route := p.hashRoute(r); p.states[route] != routeDoesWork {
		p.states[route] = result
	}
	if result != routeAnswersPreflight {
		p.backoffUntil = time.Now().Add(probeBackoff)
	}
}

// classifyResponse returns what a handler's response to a preflight shows about the
// route. An error shows nothing, since it may be transient.
func classifyResponse(state *metering.State, status int, header http.Header, hasBody bool) routeState {
	switch {
	case state.HasUsage():
		return routeDoesWork
	case status >= http.StatusBadRequest || isRoutingStatus(status):
		return routeUnknown
	case !hasBody && isPreflightResponse(status, header):
		return routeAnswersPreflight
	default:
		return routeDoesWork
	}
}

// serveReservedPreflight runs the handler under a reservation, and refunds it if the
// handler only answers the preflight.
func (m *middleware) serveReservedPreflight(w *responseWriter, r *http.Request) {
	m.next.ServeHTTP(w, stripInput(metering.AttachState(r.Context(), w.state), r))
	w.prepareHeaders(http.StatusOK)
	result := classifyResponse(w.state, w.status, w.Header(), w.hasBody)
	if result == routeAnswersPreflight {
		w.state.RefundUnused(r.Context())
	}
	if result != routeUnknown {
		m.preflights.recordResult(r, result)
	}
}

// probeRefusedPreflight probes a preflight that could not be reserved, if its route
// allows that. It reports whether it wrote a response.
func (m *middleware) probeRefusedPreflight(w http.ResponseWriter, r *http.Request) bool {
	select {
	case m.preflights.probeSemaphore <- struct{}{}:
		defer func() { <-m.preflights.probeSemaphore }()
	case <-r.Context().Done():
		return false
	}
	return m.preflights.getState(r) != routeDoesWork && m.probePreflight(w, r)
}

// probePreflight runs the handler without a reservation. If it answers the preflight,
// probePreflight writes that response and returns true. If it does work instead, the
// user, if there is one, is charged a request.
func (m *middleware) probePreflight(w http.ResponseWriter, r *http.Request) bool {
	ctx, cancel := context.WithTimeout(r.Context(), probeTimeout)
	defer cancel()
	request, err := m.identify(r)
	if err != nil {
		request = client.Request{}
	}
	state := metering.NewProbe(m.quota, request)
	response := &probeWriter{header: w.Header().Clone(), cancel: cancel}

	result := routeDoesWork // This remains after a panic.
	defer func() {
		if result != routeUnknown || !isRoutingStatus(response.status) {
			m.preflights.recordResult(r, result)
		}
		state.FinishProbe(r.Context(), result == routeDoesWork)
	}()
	m.next.ServeHTTP(response, stripInput(metering.AttachState(ctx, state), r))
	response.WriteHeader(http.StatusOK)

	if result = classifyResponse(state, response.status, response.header, response.hasBody); result != routeAnswersPreflight {
		return false
	}
	maps.Copy(w.Header(), response.header)
	w.WriteHeader(response.status)
	return true
}

// isRoutingStatus reports whether status is that of a router or a CORS handler that
// did not call the application's handler.
func isRoutingStatus(status int) bool {
	return status == http.StatusTemporaryRedirect || status == http.StatusPermanentRedirect ||
		status == http.StatusForbidden || status == http.StatusNotFound || status == http.StatusMethodNotAllowed
}

// probeWriter keeps the status and the headers. A body cancels the handler's context.
type probeWriter struct {
	header  http.Header
	cancel  context.CancelFunc
	status  int
	hasBody bool
}

func (w *probeWriter) Header() http.Header { return w.header }

func (w *probeWriter) WriteHeader(status int) {
	if w.status < http.StatusOK {
		w.status = status
	}
}

func (w *probeWriter) Write(p []byte) (int, error) {
	w.WriteHeader(http.StatusOK)
	if len(p) == 0 {
		return 0, nil
	}
	w.hasBody = true
	w.cancel()
	return 0, metering.ErrProbeWork
}

// Flush is for handlers that assert http.Flusher.
func (w *probeWriter) Flush() { w.WriteHeader(http.StatusOK) }

// rejectProbeCall returns an error if ctx is that of a probe.
func rejectProbeCall(ctx context.Context) error { return metering.RejectProbeCall(ctx) }
