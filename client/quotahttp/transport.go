package quotahttp

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/ration/ration/client"
	"github.com/ration/ration/internal/provider"
)

const modelLabel = "model"

var (
	// ErrNoUser is the error of a model call whose context names no user.
	ErrNoUser = errors.New("quotahttp: the call has no user: pass the context of a request under Middleware, or one from WithRequest or Unmetered")

	// ErrCannotMeter is the error of a call whose cost [Transport] cannot determine.
	ErrCannotMeter = errors.New("quotahttp: cannot meter the call")
)

// Transport charges the calls of the OpenAI, Anthropic and Google SDKs, streamed or not: chat
// completions, responses, embeddings, images, audio, messages and generateContent, also on
// Vertex AI. It sends them through base, or through [http.DefaultTransport] if base is nil.
//
// Each attempt reserves its input and its maximum output under the label "model", and is
// charged the usage that the provider reports, at the price of the model and the service tier
// that served it. A provider error is refunded. An interrupted stream is charged its input and
// the output received, and a response without valid usage is charged at least its estimate. A
// denial is a 429 response, which the SDKs retry only if Retry-After is short. If the context
// has no deadline, a call fails once the provider has sent nothing for ten minutes. The
// provider's response gets the quota headers.
//
// The user comes from [Middleware] or [WithRequest]. Token counting and sign-in are free. Any
// other POST, and a WebSocket, fails with [ErrCannotMeter] unless its context is [Unmetered].
func Transport(quota *client.Client, base http.RoundTripper) http.RoundTripper {
	return &transport{quota: quota, base: cmp.Or(base, http.DefaultTransport)}
}

type (
	requestKey   struct{}
	unmeteredKey struct{}
)

// WithRequest sets the user and labels that [Transport] charges for calls made with the
// context. The Estimate and ID of request are ignored, since each attempt has its own.
//
// Under [Middleware] it is optional. There it adds to the HTTP request's labels, and
// inherits the fields that it leaves empty, unless it names another user.
func WithRequest(ctx context.Context, request client.Request) context.Context {
	return context.WithValue(ctx, requestKey{}, request)
}

// Unmetered makes [Transport] send the calls made with the context unchecked and uncharged.
func Unmetered(ctx context.Context) context.Context {
	return context.WithValue(ctx, unmeteredKey{}, true)
}

type transport struct {
	quota         *client.Client
	base          http.RoundTripper
	strictServers strictServers
}

func (t *transport) RoundTrip(req *http.Request) (*http.Response, error) {
	ctx := req.Context()
	if err := rejectProbeCall(ctx); err != nil {
		if req.Body != nil {
			_ = req.Body.Close() // A RoundTripper always closes the body.
		}
		return failWithoutRetry(req, err)
	}
	endpoint := provider.Classify(req)
	if class := endpoint.Class; ctx.Value(unmeteredKey{}) != nil || class == provider.NotPost || class == provider.TokenCount || class == provider.SignIn {
		return t.base.RoundTrip(req)
	}
	call, err := readCall(req, endpoint)
	if err != nil {
		return failWithoutRetry(req, err)
	}
	child, err := reserveChild(ctx, t.quota, call)
	if denied, ok := errors.AsType[*client.DeniedError](err); ok {
		return newRefusal(ctx, denied).newResponse(req, endpoint.Format), nil
	} else if isPermanentError(err) {
		return failWithoutRetry(req, err)
	} else if err != nil {
		return nil, err
	}
	return t.sendCall(child, req)
}

// CloseIdleConnections keeps [http.Client.CloseIdleConnections] working.
func (t *transport) CloseIdleConnections() {
	(&http.Client{Transport: t.base}).CloseIdleConnections()
}

// isPermanentError reports whether a retry of a Reserve that failed with err would fail too.
func isPermanentError(err error) bool {
	code := status.Code(err)
	return errors.Is(err, ErrNoUser) || errors.Is(err, client.ErrClosed) ||
		code == codes.InvalidArgument || code == codes.FailedPrecondition || code == codes.Unauthenticated || code == codes.PermissionDenied
}

// failWithoutRetry returns err to the caller. An SDK would retry that, so it gets a response
// instead, whose body fails with err. The SDK then returns err at once.
func failWithoutRetry(req *http.Request, err error) (*http.Response, error) {
	statusCode, isGoSDK := provider.FindNoRetryStatus(req.Header)
	if !isGoSDK {
		return nil, err
	}
	return newResponse(req, statusCode, http.Header{"X-Should-Retry": {"false"}}, failingReader{err}, -1), nil
}

type failingReader struct{ err error }

func (r failingReader) Read([]byte) (int, error) { return 0, r.err }

func newResponse(req *http.Request, statusCode int, header http.Header, body io.Reader, length int64) *http.Response {
	return &http.Response{
		Status: strconv.Itoa(statusCode) + " " + http.StatusText(statusCode), StatusCode: statusCode,
		Proto: "HTTP/1.1", ProtoMajor: 1, ProtoMinor: 1,
		Header: header, Body: io.NopCloser(body), ContentLength: length, Request: req,
	}
}

// readCall consumes and closes the body of req.
func readCall(req *http.Request, endpoint provider.Endpoint) (call *provider.Call, err error) {
	if req.Body != nil {
		defer req.Body.Close()
	}
	switch {
	case endpoint.Class == provider.WebSocket:
		err = errors.New("the messages of a WebSocket cannot be read")
	case endpoint.Class != provider.ModelCall:
		err = errors.New("only chat completions, responses, embeddings, images, audio, messages and generateContent are supported")
	case req.Body == nil:
		err = errors.New("the request has no body")
	default:
		var body []byte
		if body, err = readAll(req.Body, req.ContentLength); err != nil {
			return nil, fmt.Errorf("quotahttp: reading the request: %w", err)
		}
		call, err = endpoint.ParseCall(req.Header.Get("Content-Type"), body)
	}
	if err != nil {
		return nil, fmt.Errorf("%w %s %s: %w; use Unmetered to send it uncharged", ErrCannotMeter, req.Method, req.URL.Path, err)
	}
	return call, nil
}

// readAll allocates once if length is known and at most 64 MiB.
func readAll(r io.Reader, length int64) ([]byte, error) {
	buffer := bytes.NewBuffer(make([]byte, 0, min(max(length, 0), 64<<20)+bytes.MinRead))
	_, err := buffer.ReadFrom(r)
	return buffer.Bytes(), err
}
