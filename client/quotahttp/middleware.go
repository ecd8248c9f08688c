package quotahttp

import (
	"bufio"
	"net"
	"net/http"
	"path"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/internal/metering"
	"github.com/ration/ration/internal/quotaheader"
)

// Identify returns the user, the labels and the estimate of an HTTP request. An error
// or an empty user causes a 401 response, which does not contain the error's text.
type Identify func(*http.Request) (client.Request, error)

// Middleware reserves before the handler runs, responds to a denial itself, and
// writes the quota headers on every response. It keeps the reservation alive
// while the handler runs, and then closes it:
//
//   - Usage given to [Report] is charged.
//   - With no report, a status of 400 or more is refunded unless the user had disconnected.
//   - With no report or model call, a CORS preflight that is only answered is refunded,
//     as are 304, 307, 308 and a 301 that adds or removes a slash.
//   - Otherwise the estimate is charged, unless the handler called a model through
//     [Transport]: those calls are charged instead. If they were all refunded, so is the request.
//
// A request whose DeduplicationKey repeats that of an earlier one gets 409, and the handler
// does not run.
//
// If Ration refused the handler's last model call and the handler responds with 429 or
// 5xx, the user gets that refusal instead, with its message and its Retry-After.
//
// Inside another Middleware with the same client and user, it adds its labels and its
// estimate to that one's request, which counts once.
func Middleware(quota *client.Client, identify Identify) func(http.Handler) http.Handler {
	return func(next http.Handler) http.Handler {
		return &middleware{quota: quota, identify: identify, next: next, preflights: newPreflightRoutes()}
	}
}

type middleware struct {
	quota      *client.Client
	identify   Identify
	next       http.Handler
	preflights *preflightRoutes
}

func (m *middleware) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	ctx := r.Context()
	if outer := metering.GetState(ctx); outer != nil && outer.IsProbe() {
		m.next.ServeHTTP(w, r)
		return
	}
	// A known route needs no reservation, which a rate limit would not refund.
	if isPreflight(r) && m.preflights.getState(r) == routeAnswersPreflight {
		if !m.probePreflight(w, r) {
			w.WriteHeader(http.StatusForbidden)
		}
		return
	}
	request, err := m.identify(r)
	if err != nil || request.User == "" {
		m.refuseRequest(w, r, unidentifiedRefusal)
		return
	}
	state, isJoined, err := metering.BeginRequest(ctx, m.quota, request)
	if err != nil {
		m.refuseRequest(w, r, newRefusal(ctx, err))
		return
	}
	if isJoined {
		m.next.ServeHTTP(w, r.WithContext(metering.AttachState(ctx, state)))
		return
	}
	defer state.Finish(ctx) // It also runs after a panic.

	response := &responseWriter{ResponseWriter: w, request: r, state: state, outerEncoding: w.Header()["Content-Encoding"]}
	if isPreflight(r) {
		m.serveReservedPreflight(response, r)
		return
	}
	m.next.ServeHTTP(response, r.WithContext(metering.AttachState(ctx, state)))
	response.prepareHeaders(http.StatusOK)
}

// refuseRequest writes response, unless r is a preflight that the handler answers.
func (m *middleware) refuseRequest(w http.ResponseWriter, r *http.Request, response refusal) {
	if isPreflight(r) && m.probeRefusedPreflight(w, r) {
		return
	}
	metering.PublishLimits(r.Context(), response.limits)
	response.writeResponse(w)
}

// responseWriter acts on the handler's status just before the headers are sent. It buffers nothing.
type responseWriter struct {
	http.ResponseWriter
	request       *http.Request
	state         *metering.State
	outerEncoding []string // the Content-Encoding that outer handlers set
	status        int      // zero until the headers are written
	hasBody       bool
	isReplaced    bool // a refusal was sent, so the handler's body is discarded
}

// prepareHeaders refunds the request if status calls for that, and sets the quota headers or
// sends a refusal instead of the response. Only its first call has an effect.
func (w *responseWriter) prepareHeaders(status int) {
	if w.status != 0 {
		return
	}
	w.status = status
	ctx := w.request.Context()
	if status >= http.StatusBadRequest {
		w.state.RefundFailed(ctx)
	} else if isResendOrNotModified(w.request, status, w.Header()) {
		w.state.RefundUnused(ctx)
	}
	limits, refusalErr := w.state.GetResult()
	metering.PublishLimits(ctx, limits)
	if refusalErr == nil || status != http.StatusTooManyRequests && status < http.StatusInternalServerError {
		quotaheader.SetHeaders(w.Header(), limits, nil)
		return
	}
	w.isReplaced = true
	w.Header().Del("Content-Length")
	w.Header()["Content-Encoding"] = w.outerEncoding
	refusal := newRefusal(ctx, refusalErr)
	refusal.limits = limits
	refusal.writeResponse(w.ResponseWriter)
}

// isResendOrNotModified reports whether a response asks the client to send r again, or
// says that the resource is unchanged. Other redirects may follow work, as 303 does.
func isResendOrNotModified(r *http.Request, status int, header http.Header) bool {
	if status != http.StatusMovedPermanently {
		return status == http.StatusNotModified || status == http.StatusTemporaryRedirect || status == http.StatusPermanentRedirect
	}
	// Routers and file servers send 301 to add or remove a trailing slash.
	target, err := r.URL.Parse(header.Get("Location"))
	return err == nil && (target.Host == "" || target.Host == r.Host) && target.RawQuery == r.URL.RawQuery &&
		target.Path != r.URL.Path && path.Clean(target.Path) == path.Clean(r.URL.Path)
}

func (w *responseWriter) WriteHeader(status int) {
	if status >= http.StatusOK || status == http.StatusSwitchingProtocols {
		w.prepareHeaders(status)
	}
	if !w.isReplaced {
		w.ResponseWriter.WriteHeader(status)
	}
}

func (w *responseWriter) Write(p []byte) (int, error) {
	w.prepareHeaders(http.StatusOK)
	w.hasBody = w.hasBody || len(p) > 0
	if w.isReplaced {
		return len(p), nil
	}
	return w.ResponseWriter.Write(p)
}

func (w *responseWriter) Flush() { _ = w.FlushError() }

// FlushError is the method that [http.ResponseController] prefers to Flush.
func (w *responseWriter) FlushError() error {
	w.prepareHeaders(http.StatusOK)
	return http.NewResponseController(w.ResponseWriter).Flush()
}

// Hijack is for WebSocket libraries that do not use Unwrap.
func (w *responseWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	w.hasBody = true
	return http.NewResponseController(w.ResponseWriter).Hijack()
}

func (w *responseWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
