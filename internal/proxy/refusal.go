package proxy

import (
	"errors"
	"fmt"
	"net"
	"net/http"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/quotahttp"
	"github.com/ration/ration/internal/provider"
)

// A refusal is an error response of the proxy's own. A denial is not one: Transport builds that.
type refusal struct {
	status        int
	result        result
	code, message string
}

var (
	noUserRefusal          = newInvalidRefusal(errors.New("the request has a backend key and no user: name one in the header ration-user"))
	unknownUpstreamRefusal = &refusal{
		http.StatusNotFound, resultRejected, "unknown_upstream",
		"the path does not start with the name of an upstream: use a base URL such as /openai/v1",
	}
	unsupportedRefusal = &refusal{
		http.StatusForbidden, resultRejected, "unsupported_endpoint",
		"this method and path are not supported: the proxy forwards only model calls, token counting and the list of models",
	}
	noPriceRefusal = &refusal{http.StatusBadRequest, resultRejected, "no_price", "this model is not available, because it has no price"}
	busyRefusal    = &refusal{http.StatusServiceUnavailable, resultUnavailable, "unavailable", "The proxy is busy. Please try again in a moment."}

	unavailableRefusal = &refusal{
		http.StatusServiceUnavailable, resultUnavailable, "unavailable", "We cannot check your allowance right now. Please try again in a moment.",
	}
	internalRefusal = &refusal{
		http.StatusInternalServerError, resultInternal, "internal", "Something went wrong on our side while checking your allowance.",
	}
	badGatewayRefusal = &refusal{
		http.StatusBadGateway, resultUpstreamFailed, "upstream_error", "The model's provider sent no valid response. Please try again in a moment.",
	}
	timeoutRefusal = &refusal{http.StatusGatewayTimeout, resultUpstreamFailed, "upstream_timeout", "The model's provider did not respond in time."}
)

func newUnauthenticatedRefusal(message string) *refusal {
	return &refusal{http.StatusUnauthorized, resultUnauthenticated, "invalid_api_key", message}
}

func newInvalidRefusal(err error) *refusal {
	return &refusal{http.StatusBadRequest, resultRejected, "invalid_request", err.Error()}
}

func newTooLargeRefusal(maxBytes int64) *refusal {
	return &refusal{http.StatusRequestEntityTooLarge, resultRejected, "body_too_large", fmt.Sprintf("the body is larger than %d bytes", maxBytes)}
}

// convertReserveError returns the response to a call that Transport did not send. Ration's messages can
// name hidden limits and addresses, so only a backend gets one, and only if it is about the call.
func convertReserveError(err error, isBackend bool) *refusal {
	s := status.Convert(err)
	switch {
	case errors.Is(err, client.ErrUnavailable) || errors.Is(err, client.ErrClosed) || s.Code() == codes.ResourceExhausted:
		return unavailableRefusal
	case getReason(s) == "NO_PRICE":
		return noPriceRefusal
	case s.Code() == codes.InvalidArgument && isBackend:
		return newInvalidRefusal(errors.New(s.Message()))
	case s.Code() == codes.InvalidArgument:
		return newInvalidRefusal(errors.New("the model's name, or the user or the labels of the access token, are not valid: the proxy's log has the cause"))
	case errors.Is(err, quotahttp.ErrCannotMeter):
		return newInvalidRefusal(errors.New("the call cannot be metered: the proxy's log has the cause"))
	default:
		return internalRefusal
	}
}

func getReason(s *status.Status) string {
	for _, detail := range s.Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok {
			return info.GetReason()
		}
	}
	return ""
}

// convertUpstreamError returns the response to a call that got no usable response from its upstream.
func convertUpstreamError(err error) *refusal {
	if netErr, ok := errors.AsType[net.Error](err); ok && netErr.Timeout() {
		return timeoutRefusal
	}
	return badGatewayRefusal
}

// writeResponse writes r as an error of the API that has format.
func (r *refusal) writeResponse(w http.ResponseWriter, format provider.Format) {
	header := w.Header()
	header.Set("Content-Type", "application/json")
	header.Set("X-Content-Type-Options", "nosniff")
	switch r.status {
	case http.StatusUnauthorized:
		header.Set("WWW-Authenticate", "Bearer")
	case http.StatusServiceUnavailable:
		header.Set("Retry-After", "1")
	case http.StatusInternalServerError:
		header.Set("X-Should-Retry", "false")
	}
	w.WriteHeader(r.status)
	_, _ = w.Write(provider.EncodeError(format, r.status, r.code, r.message)) // It fails only if the caller has disconnected.
}
