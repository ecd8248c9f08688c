package quotahttp

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"net/http"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/internal/metering"
	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/provider"
	"github.com/ration/ration/internal/quotaheader"
)

// A refusal is a response that replaces the handler's or the provider's. Its body has
// the format of OpenAI's and Anthropic's errors, so their SDKs parse it too.
type refusal struct {
	Type        string `json:"type"`
	Code        string `json:"code"`
	Message     string `json:"message"`
	DisplayName string `json:"display_name,omitempty"`

	status int
	denial *rationv1.Denial
	limits []*client.Limit
}

var unidentifiedRefusal = refusal{
	status: http.StatusUnauthorized, Type: "authentication_error", Code: "unidentified", Message: metering.Unidentified.Message,
}

// newRefusal converts an error of the client to a response for an end user.
func newRefusal(ctx context.Context, err error) refusal {
	if denied, ok := errors.AsType[*client.DeniedError](err); ok {
		denial := &rationv1.Denial{Reason: denied.Reason}
		if denied.RetryAfter > 0 {
			denial.RetryAfter = durationpb.New(denied.RetryAfter)
		}
		return refusal{
			Type: "rate_limit_error", Code: quotaheader.FormatReason(denied.Reason), Message: denied.Message, DisplayName: denied.DisplayName,
			status: quotaheader.GetStatusCode(denial), denial: denial, limits: denied.Limits,
		}
	}
	switch failure := metering.ClassifyFailure(ctx, err); failure {
	case metering.Duplicate:
		return refusal{status: http.StatusConflict, Type: "invalid_request_error", Code: "duplicate", Message: failure.Message}
	case metering.Unavailable:
		return refusal{status: http.StatusServiceUnavailable, Type: "api_error", Code: "unavailable", Message: failure.Message}
	default:
		return refusal{status: http.StatusInternalServerError, Type: "api_error", Code: "internal", Message: failure.Message}
	}
}

// encodeResponse sets the headers and returns the body.
func (r refusal) encodeResponse(h http.Header) []byte {
	body, _ := json.Marshal(struct { // Strings always marshal.
		Type  string  `json:"type"`
		Error refusal `json:"error"`
	}{"error", r})
	quotaheader.SetHeaders(h, r.limits, r.denial)
	if r.status == http.StatusConflict { // The model SDKs retry a 409.
		h.Set("X-Should-Retry", "false")
	}
	setJSONHeaders(h)
	return append(body, '\n')
}

func (r refusal) writeResponse(w http.ResponseWriter) {
	body := r.encodeResponse(w.Header())
	w.WriteHeader(r.status)
	_, _ = w.Write(body) // It fails only if the user has disconnected.
}

// newResponse returns r as an error of the API that has format.
func (r refusal) newResponse(req *http.Request, format provider.Format) *http.Response {
	header := http.Header{}
	body := r.encodeResponse(header)
	if format == provider.Gemini {
		body = provider.EncodeGeminiError(r.status, r.Message)
	}
	return newResponse(req, r.status, header, bytes.NewReader(body), int64(len(body)))
}

func setJSONHeaders(h http.Header) {
	h.Set("Content-Type", "application/json")
	h.Set("X-Content-Type-Options", "nosniff")
	h.Set("Cache-Control", "no-store")
}
