package quotahttp

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ration/ration/internal/provider"
	"github.com/ration/ration/internal/quotaheader"
)

const (
	// idleTimeout matches the timeout for response headers of the SDKs' own HTTP clients, which
	// is lost when they are given another.
	idleTimeout       = 10 * time.Minute
	maxErrorBodyBytes = 64 << 10
	maxStrictServers  = 1024
)

var errIdleTimeout = fmt.Errorf("quotahttp: the provider sent nothing for %v: %w", idleTimeout, context.DeadlineExceeded)

// sendCall sends the call of child and closes its reservation. If the response is a stream, its
// body closes it.
func (t *transport) sendCall(child *childReservation, req *http.Request) (response *http.Response, _ error) {
	call := child.call
	outcome := call.GetEstimateOutcome() // The model may have run, so this is the default.
	isStream := false
	defer func() {
		if !isStream {
			child.closeReservation(outcome)
			setQuotaHeaders(response, child)
		}
	}()

	server := serverKey{req.URL.Host, req.URL.Path, call.Model}
	if call.HasAddedUsageOption() && t.strictServers.hasServer(server) {
		call.RemoveUsageOption()
	}
	result := sendRequest(t.base, req, call.Body)
	if result.err == nil && call.IsUsageOptionRejected(result.resp.StatusCode, result.errorBody) {
		_ = result.resp.Body.Close() // The response is discarded.
		call.RemoveUsageOption()
		if result = sendRequest(t.base, req, call.Body); result.err == nil && result.resp.StatusCode == http.StatusOK {
			t.strictServers.addServer(server)
		}
	}
	child.latency = result.latency
	resp := result.resp
	switch {
	case result.err == nil:
	case result.progress != progressConnecting && isCancelled(req.Context()):
		return nil, result.err
	case result.progress == progressSent:
		outcome = call.GetInputOutcome()
		return nil, result.err
	default:
		outcome = provider.Outcome{Refund: true}
		return nil, result.err
	}
	if resp.StatusCode >= http.StatusMultipleChoices {
		outcome = provider.ParseFailure(resp.StatusCode, result.errorBody)
		return resp, nil
	}

	switch framing := call.GetFraming(resp.Header.Get("Content-Type")); framing {
	case provider.Audio:
		outcome = call.GetAudioOutcome()
	case provider.EventStream, provider.ArrayStream:
		isStream = true
		call.ReleaseBody()
		setQuotaHeaders(resp, child)
		resp.Body, resp.ContentLength = newStreamBody(child, resp.Body, framing), -1
		resp.Header.Del("Content-Length")
	case provider.Document:
		defer resp.Body.Close()
		body, err := readAll(resp.Body, resp.ContentLength)
		if err != nil {
			return nil, err
		}
		outcome = call.ParseOutcome(body)
		resp.Body = io.NopCloser(bytes.NewReader(body))
	}
	return resp, nil
}

// setQuotaHeaders must not be called while another goroutine can close the reservation of child.
func setQuotaHeaders(resp *http.Response, child *childReservation) {
	if resp != nil && resp.Header != nil {
		quotaheader.SetHeaders(resp.Header, child.reservation.Limits, nil)
	}
}

// isCancelled also covers an http.Client's Timeout, which can abort a call just before the
// context reports its deadline.
func isCancelled(ctx context.Context) bool {
	deadline, hasDeadline := ctx.Deadline()
	return ctx.Err() != nil || hasDeadline && !time.Now().Before(deadline)
}

// The progress of a request says whether the provider may bill it if it has no response.
const (
	progressUnknown    int32 = iota // nothing is known, or the body is partly sent
	progressConnecting              // net/http has no connection for it yet
	progressSent                    // the base transport has read the whole body
)

type sendResult struct {
	resp      *http.Response
	errorBody []byte // the start of resp.Body, if the status is 400 or more
	err       error
	progress  int32
	latency   time.Duration // until the response's headers arrived
}

// sendRequest sends a copy of req that has body.
func sendRequest(base http.RoundTripper, req *http.Request, body []byte) sendResult {
	var progress atomic.Int32
	ctx, timer := startIdleTimer(httptrace.WithClientTrace(req.Context(), &httptrace.ClientTrace{
		GetConn: func(string) { progress.Store(progressConnecting) }, // A wrapper may have read the body to sign it.
		GotConn: func(httptrace.GotConnInfo) { progress.Store(progressUnknown) },
		WroteRequest: func(info httptrace.WroteRequestInfo) {
			if info.Err == nil {
				progress.Store(progressSent)
			}
		},
	}))
	outgoing := req.Clone(ctx)
	// The base transport keeps outgoing until a stream ends, and the body must not stay in memory with it.
	var unsent atomic.Pointer[[]byte]
	unsent.Store(&body)
	defer unsent.Store(nil)
	outgoing.GetBody = func() (io.ReadCloser, error) {
		if data := unsent.Load(); data != nil {
			return io.NopCloser(requestBody{bytes.NewReader(*data), &progress}), nil
		}
		return nil, http.ErrBodyReadAfterClose
	}
	outgoing.Body, _ = outgoing.GetBody()
	outgoing.ContentLength = int64(len(body))
	// Without this header net/http requests gzip and decodes it, so the usage can be read.
	outgoing.Header.Del("Accept-Encoding")

	start := time.Now()
	resp, err := base.RoundTrip(outgoing) //nolint:bodyclose // The caller closes it.
	result := sendResult{resp: resp, err: timer.stopWaiting(err), progress: progress.Load(), latency: time.Since(start)}
	if err != nil {
		return result
	}
	if resp.Body == nil {
		resp.Body = http.NoBody
	}
	source := &idleBody{resp.Body, timer}
	resp.Body, resp.Request = source, req
	if resp.StatusCode >= http.StatusBadRequest {
		var rest io.Reader = source
		if result.errorBody, err = io.ReadAll(io.LimitReader(source, maxErrorBodyBytes)); err != nil {
			rest = failingReader{err}
		}
		resp.Body = struct {
			io.Reader
			io.Closer
		}{io.MultiReader(bytes.NewReader(result.errorBody), rest), source}
	}
	return result
}

// requestBody records that it has been read to its end, for a base transport that has no trace.
type requestBody struct {
	reader   *bytes.Reader
	progress *atomic.Int32
}

func (b requestBody) Read(p []byte) (int, error) {
	n, err := b.reader.Read(p)
	if b.reader.Len() == 0 {
		b.reader.Reset(nil)
		b.progress.Store(progressSent)
	}
	return n, err
}

// idleTimer cancels a request that has no deadline after it has waited for idleTimeout. Without
// it, the reservation of a call that is never answered would be renewed indefinitely.
type idleTimer struct {
	ctx    context.Context
	cancel context.CancelCauseFunc
	timer  *time.Timer // nil if the request has a deadline
}

func startIdleTimer(parent context.Context) (context.Context, *idleTimer) {
	ctx, cancel := context.WithCancelCause(parent)
	t := &idleTimer{ctx: ctx, cancel: cancel}
	if _, hasDeadline := parent.Deadline(); !hasDeadline {
		t.timer = time.AfterFunc(idleTimeout, func() { cancel(errIdleTimeout) })
	}
	return ctx, t
}

func (t *idleTimer) startWaiting() {
	if t.timer != nil {
		t.timer.Reset(idleTimeout)
	}
}

// stopWaiting returns err, the result of the wait, or errIdleTimeout if that caused it. Any
// error, even io.EOF, ends the request.
func (t *idleTimer) stopWaiting(err error) error {
	if t.timer != nil {
		t.timer.Stop()
	}
	if err == nil {
		return nil
	}
	t.cancel(nil)
	if err != io.EOF && context.Cause(t.ctx) == errIdleTimeout { //nolint:errorlint // The parent's cause must not match.
		return errIdleTimeout
	}
	return err
}

// idleBody runs the timer only during a Read, so a slow reader is not a timeout.
type idleBody struct {
	source io.ReadCloser
	timer  *idleTimer
}

func (b *idleBody) Read(p []byte) (int, error) {
	b.timer.startWaiting()
	n, err := b.source.Read(p)
	return n, b.timer.stopWaiting(err)
}

func (b *idleBody) Close() error {
	defer b.timer.cancel(nil)
	return b.source.Close()
}

type serverKey struct{ host, path, model string }

// strictServers are those that have rejected stream_options, and accepted the call without it.
type strictServers struct {
	mu   sync.Mutex
	keys map[serverKey]bool
}

func (s *strictServers) hasServer(key serverKey) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.keys[key]
}

func (s *strictServers) addServer(key serverKey) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.keys == nil || len(s.keys) >= maxStrictServers {
		s.keys = map[serverKey]bool{}
	}
	s.keys[key] = true
}
