package proxy

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httputil"
	"strconv"
	"strings"
	"time"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/quotahttp"
	"github.com/ration/ration/internal/httpserver"
	"github.com/ration/ration/internal/provider"
)

// maxErrorBodyBytes bounds the body of an upstream's error, which is read whole to be redacted.
const maxErrorBodyBytes = 1 << 20

// discardLog replaces the reverse proxy's log, whose messages could quote a key.
var discardLog = log.New(io.Discard, "", 0)

// An exchange is one request for an upstream, and its response. Its methods are in the order in
// which they run.
type exchange struct {
	proxy    *Proxy
	ctx      context.Context // the caller's request's
	name     string          // the upstream's; empty if the path names none
	upstream Upstream
	path     string // decoded, below the upstream's base URL
	query    string
	endpoint provider.Endpoint
	caller   caller
	received countedBody
	body     provider.CheckedBody
	redactor provider.Redactor

	reverseProxy httputil.ReverseProxy

	isSent bool // Transport has passed the request to the upstream's transport
	result result
}

type exchangeKey struct{}

func (p *Proxy) serveExchange(w http.ResponseWriter, r *http.Request) {
	x := &exchange{proxy: p, ctx: r.Context()}
	name, path, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/")
	name, x.path = strings.ToLower(name), "/"+path
	if upstream, ok := p.config.Upstreams[name]; ok {
		x.name, x.upstream = name, upstream
	}
	x.endpoint = provider.ClassifyProxied(r, x.path)
	if !p.exchanges.TryRLock() {
		busyRefusal.writeResponse(w, x.endpoint.Format)
		return
	}
	p.metrics.openRequests.Inc()
	defer func() { // The reverse proxy panics to abort a response.
		x.received.releaseBytes()
		x.endSpan()
		p.metrics.openRequests.Dec()
		p.metrics.requests[x.name][x.result].Inc()
		p.exchanges.RUnlock()
	}()

	refused := x.checkRequest(r)
	if refused == nil && x.endpoint.Class != provider.ModelList {
		refused = x.readBody(w, r)
	}
	if refused != nil {
		x.writeRefusal(w, refused)
		return
	}
	x.forwardRequest(deadlineWriter{w}, r)
}

// checkRequest checks everything that is known before the body is read.
func (x *exchange) checkRequest(r *http.Request) (refused *refusal) {
	if x.caller, refused = x.proxy.authenticate(r); refused != nil {
		return refused
	}
	x.ctx = x.proxy.startSpan(r, "proxy", x.caller.isBackend)
	x.redactor = provider.Redactor{Format: x.endpoint.Format, Key: x.upstream.Key, HidesAccount: !x.caller.isBackend}
	var err error
	x.query, err = provider.FilterQuery(r.URL.RawQuery)
	switch {
	case x.name == "":
		return unknownUpstreamRefusal
	case x.endpoint.Class == provider.Unsupported:
		return unsupportedRefusal
	case err != nil:
		return newInvalidRefusal(err)
	case x.endpoint.Class == provider.ModelCall && x.caller.user == "":
		return noUserRefusal
	case isEncoded(r.Header):
		return newInvalidRefusal(errors.New("a compressed body is not supported: send it without Content-Encoding"))
	case r.ContentLength > x.proxy.config.MaxBodyBytes:
		return newTooLargeRefusal(x.proxy.config.MaxBodyBytes)
	default:
		return nil
	}
}

func isEncoded(header http.Header) bool {
	encoding := strings.Join(header["Content-Encoding"], ",")
	return encoding != "" && !strings.EqualFold(encoding, "identity")
}

// readBody reads and checks the body, and stores it in x.body.
func (x *exchange) readBody(w http.ResponseWriter, r *http.Request) *refusal {
	maxBytes := x.proxy.config.MaxBodyBytes
	x.received = countedBody{
		source: http.MaxBytesReader(w, r.Body, maxBytes), total: &x.proxy.bufferedBytes, capacity: max(minBufferedBytes, minBufferedBodies*maxBytes),
	}
	data, err := io.ReadAll(&x.received)
	switch _, isTooLarge := errors.AsType[*http.MaxBytesError](err); {
	case isTooLarge:
		return newTooLargeRefusal(maxBytes)
	case errors.Is(err, errBuffersFull):
		return busyRefusal
	case err != nil:
		return newInvalidRefusal(fmt.Errorf("the body was truncated, or took over %v to arrive", httpserver.ReadTimeout))
	}
	if x.body, err = x.endpoint.CheckBody(r.Header.Get("Content-Type"), data, x.caller.isBackend); err != nil {
		return newInvalidRefusal(err)
	}
	return nil
}

func (x *exchange) forwardRequest(w deadlineWriter, r *http.Request) {
	x.caller.labels[providerLabel] = x.name
	ctx := quotahttp.WithRequest(context.WithValue(x.ctx, exchangeKey{}, x), client.Request{User: x.caller.user, Labels: x.caller.labels})
	if x.endpoint.Class != provider.ModelCall { // Transport bounds only the calls that it meters.
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, x.proxy.config.UpstreamTimeout)
		defer cancel()
	}
	w.clearDeadline()
	defer w.startDeadline() // The server still has to write the end of the response.
	x.result = resultCancelled
	x.reverseProxy = httputil.ReverseProxy{
		Rewrite: x.rewriteRequest, Transport: x, ErrorHandler: x.handleError, BufferPool: documentBuffers, ErrorLog: discardLog,
	}
	x.reverseProxy.ServeHTTP(w, r.WithContext(ctx))
}

// rewriteRequest builds the outgoing request from checked values alone, so that the upstream gets
// the path that was classified, and no credential, trailer or upgrade of the caller's.
func (x *exchange) rewriteRequest(r *httputil.ProxyRequest) {
	target := *x.upstream.URL
	target.Path, target.RawPath, target.RawQuery = target.Path+x.path, "", x.query
	out := &http.Request{Method: r.In.Method, URL: &target, Header: provider.FilterRequestHeader(r.In.Header, x.caller.isBackend)}
	if x.upstream.Key != "" {
		provider.SetCredential(out.Header, x.endpoint.Format, x.upstream.Key)
	}
	if data := x.body.Data; data != nil {
		out.Header.Set("Content-Type", x.body.ContentType)
		// A MultiReader drops its source at the end, so a long stream does not keep its prompt in memory.
		out.Body, out.ContentLength, x.body.Data = io.NopCloser(io.MultiReader(bytes.NewReader(data))), int64(len(data)), nil
	}
	r.Out = out.WithContext(r.Out.Context())
}

// RoundTrip sends req through Transport, and redacts the response.
func (x *exchange) RoundTrip(req *http.Request) (*http.Response, error) {
	resp, err := x.proxy.metered.RoundTrip(req)
	x.received.releaseBytes()
	switch {
	case err != nil:
		return nil, err
	case !x.isSent:
		x.result = resultDenied
		return resp, nil
	}
	redacted, err := x.redactResponse(resp)
	if err != nil {
		_ = resp.Body.Close() // The response is discarded.
	}
	return redacted, err
}

// exchangeTransport is below Transport. It lets an exchange tell the upstream's responses and errors
// from Ration's, and redacts the upstream's headers before Transport adds the quota headers.
type exchangeTransport struct{ base http.RoundTripper }

func (t exchangeTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	x := req.Context().Value(exchangeKey{}).(*exchange)
	x.isSent = true
	start := time.Now()
	resp, err := t.base.RoundTrip(req)
	if err == nil {
		x.redactor.RedactHeader(resp.Header)
		x.proxy.metrics.responseSeconds.WithLabelValues(x.name).Observe(time.Since(start).Seconds())
	}
	return resp, err
}

// redactResponse returns a new response, because net/http later adds the upstream's trailers to resp.
func (x *exchange) redactResponse(resp *http.Response) (*http.Response, error) {
	status, header := resp.StatusCode, resp.Header
	isFailure := status >= http.StatusBadRequest
	switch {
	case status < http.StatusOK || status >= http.StatusMultipleChoices && !isFailure: // An SDK would follow a redirect with its key.
		return nil, fmt.Errorf("the upstream responded with status %d, which is not forwarded", status)
	case isEncoded(header):
		return nil, errors.New("the upstream compressed its response, although the request did not allow that")
	}
	framing := x.endpoint.GetFraming(x.body.IsStream, header.Get("Content-Type"))
	header.Set("X-Content-Type-Options", "nosniff")
	body := &responseBody{exchange: x, reader: resp.Body, Closer: resp.Body}
	redacted := &http.Response{StatusCode: status, Header: header, Body: body, ContentLength: -1}
	if !isFailure && framing != provider.Document {
		if framing != provider.Audio {
			body.reader, x.reverseProxy.BufferPool = x.redactor.RedactStream(resp.Body, framing), streamBuffers
		}
		header.Set("X-Accel-Buffering", "no") // Otherwise nginx delays the events.
		return redacted, nil
	}

	if isFailure {
		body.reader = http.MaxBytesReader(nil, resp.Body, maxErrorBodyBytes)
	}
	data, err := io.ReadAll(body.reader)
	if err != nil {
		return nil, fmt.Errorf("reading the response with status %d: %w", status, err)
	}
	if isFailure {
		body.result = x.observeFailure(status, data)
		redacted.StatusCode, data = x.redactor.RedactFailure(status, header, data)
	} else {
		data = x.redactor.RedactDocument(data)
	}
	body.reader, redacted.ContentLength = bytes.NewReader(data), int64(len(data))
	header.Set("Content-Length", strconv.Itoa(len(data)))
	return redacted, nil
}

// observeFailure classifies an upstream's error response, and logs one that an operator must fix.
// It does not log the body, which can quote a prompt or a part of the key.
func (x *exchange) observeFailure(status int, body []byte) result {
	switch {
	case provider.IsAccountFailure(status, body):
		x.proxy.config.Log.ErrorContext(x.ctx, "the upstream rejected the account: check its key, permissions and credit", "upstream", x.name, "status", status)
	case status != http.StatusTooManyRequests && status < http.StatusInternalServerError:
		return resultRejected
	}
	return resultUpstreamFailed
}

// responseBody sets the result of its exchange when it ends. If it is not read to its end, the
// result stays resultCancelled.
type responseBody struct {
	io.Closer
	reader   io.Reader
	exchange *exchange
	result   result // if it is read to its end
}

func (b *responseBody) Read(p []byte) (int, error) {
	n, err := b.reader.Read(p)
	if x := b.exchange; errors.Is(err, io.EOF) {
		x.result = b.result
	} else if err != nil && x.ctx.Err() == nil {
		x.result = resultUpstreamFailed
		x.logWarning("the upstream's stream was interrupted", err)
	}
	return n, err
}

// handleError responds to an exchange that has no response to forward.
func (x *exchange) handleError(w http.ResponseWriter, _ *http.Request, err error) {
	switch {
	case x.ctx.Err() != nil:
		panic(http.ErrAbortHandler) // A caller that has only closed its side of the connection would otherwise get a 200.
	case x.isSent:
		x.logWarning("the upstream failed", err)
		x.writeRefusal(w, convertUpstreamError(err))
	default:
		refused := convertReserveError(err, x.caller.isBackend)
		if refused != unavailableRefusal || !x.proxy.isRationAway.Load() { // probeRation logs an outage once.
			x.logWarning("Ration did not accept a call", err)
		}
		x.writeRefusal(w, refused)
	}
}

func (x *exchange) writeRefusal(w http.ResponseWriter, refused *refusal) {
	x.result = refused.result
	refused.writeResponse(w, x.endpoint.Format)
}

func (x *exchange) logWarning(message string, err error) {
	x.proxy.config.Log.WarnContext(x.ctx, message, "upstream", x.name, "error", x.redactor.RedactKey(err.Error()))
}
