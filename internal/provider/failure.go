package provider

import (
	"bytes"
	"cmp"
	"encoding/json"
	"net/http"
	"slices"
	"strings"
)

const statusAnthropicOverloaded = 529

// Words in the type, code or status of an error object.
var (
	// Lower concurrency does not prevent these errors.
	billingWords  = []string{"insufficient_quota", "billing", "spend_limit", "usage_limit", "credit_balance"}
	overloadWords = []string{"overloaded", "rate_limit", "too_many_requests", "slow_down", "resource_exhausted", "unavailable"}
)

// ParseFailure returns the outcome of a response whose status is 300 or more. The start of its
// body is enough.
func ParseFailure(status int, body []byte) Outcome {
	return Outcome{Refund: true, Overloaded: isOverload(status, parseJSON(body).Get("error"))}
}

// isOverload classifies an error object, and the status of the response that contains it.
func isOverload(status int, cause jsonValue) bool {
	kind := getErrorKind(cause)
	return !containsAny(kind, billingWords) &&
		(isOverloadStatus(int64(status)) || isOverloadStatus(cause.Get("code").Int()) || containsAny(kind, overloadWords))
}

// getErrorKind joins the members that classify an error object, in lower case.
func getErrorKind(cause jsonValue) string {
	return strings.ToLower(cause.Get("type").Str + " " + cause.Get("code").Str + " " + cause.Get("status").Str + " " + cause.Get("details.error_code").Str)
}

func containsAny(text string, words []string) bool {
	return slices.ContainsFunc(words, func(word string) bool { return strings.Contains(text, word) })
}

func isOverloadStatus(status int64) bool {
	return status == http.StatusTooManyRequests || status == http.StatusServiceUnavailable || status == statusAnthropicOverloaded
}

// IsUsageOptionRejected reports whether a response rejects the stream_options that ParseCall added.
func (c *Call) IsUsageOptionRejected(status int, body []byte) bool {
	return c.HasAddedUsageOption() && (status == http.StatusBadRequest || status == http.StatusUnprocessableEntity) &&
		(bytes.Contains(body, []byte("stream_options")) || bytes.Contains(body, []byte("include_usage")))
}

// errorNames has the type that Anthropic's API gives to an HTTP status, and the name that Google's does.
var errorNames = map[int]struct{ anthropic, google string }{
	http.StatusBadRequest:            {"invalid_request_error", "INVALID_ARGUMENT"},
	http.StatusUnauthorized:          {"authentication_error", "UNAUTHENTICATED"},
	http.StatusForbidden:             {"permission_error", "PERMISSION_DENIED"},
	http.StatusNotFound:              {"not_found_error", "NOT_FOUND"},
	http.StatusRequestEntityTooLarge: {"request_too_large", "INVALID_ARGUMENT"},
	http.StatusTooManyRequests:       {"rate_limit_error", "RESOURCE_EXHAUSTED"},
	http.StatusBadGateway:            {"api_error", "UNAVAILABLE"},
	http.StatusServiceUnavailable:    {"api_error", "UNAVAILABLE"},
	http.StatusGatewayTimeout:        {"timeout_error", "DEADLINE_EXCEEDED"},
	statusAnthropicOverloaded:        {"overloaded_error", "UNAVAILABLE"},
}

// EncodeError returns the body of an error response that the SDKs of format parse. OpenAI's and
// Anthropic's SDKs parse the same body. Google's format has no member for code.
func EncodeError(format Format, status int, code, message string) []byte {
	if format == Gemini {
		return EncodeGeminiError(status, message)
	}
	cause := map[string]string{"type": cmp.Or(errorNames[status].anthropic, "api_error"), "code": code, "message": message}
	body, _ := json.Marshal(map[string]any{"type": "error", "error": cause}) // It cannot fail.
	return body
}

// EncodeGeminiError returns the body of an error response in Google's format, whose code is a number.
func EncodeGeminiError(status int, message string) []byte {
	cause := map[string]any{"code": status, "message": message, "status": cmp.Or(errorNames[status].google, "INTERNAL")}
	body, _ := json.Marshal(map[string]any{"error": cause}) // It cannot fail.
	return body
}
