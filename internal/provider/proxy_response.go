package provider

import (
	"bytes"
	"cmp"
	"encoding/json/jsontext"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strings"
)

const (
	redactedText = "[redacted]"
	// minDistinctKeyBytes is the length from which a key cannot occur in a model's output by chance.
	// Shorter ones, such as "EMPTY" for a local server, are removed only from errors and headers.
	minDistinctKeyBytes = 16

	upstreamErrorCode = "upstream_error"
	accountMessage    = "The model's provider rejected this service's account. Please tell the service's operator."
	overloadMessage   = "The model's provider is busy. Please try again in a moment."
	failureMessage    = "The model's provider failed. Please try again in a moment."
	keyMessage        = "The upstream rejected the proxy's key: check --upstream-keys."
)

var (
	// accountWords occur in the type, code or status of an error about the provider account.
	accountWords = slices.Concat(billingWords, []string{"authentication", "unauthenticated", "permission", "api_key", "failed_precondition"})
	// accountPhrases occur in the message of those that Anthropic, Google and xAI send as ordinary errors.
	accountPhrases = []string{"credit balance", "api usage limit", "spending cap", "api key"}
	// accountIDPattern matches the ids of organizations, projects and workspaces.
	accountIDPattern = regexp.MustCompile(`\b(?:org-|proj_|wrkspc_)\w{8,}|\bprojects/[\w-]+`)

	// publicHeaders are the response headers that say nothing about the provider account.
	publicHeaders = []string{
		"Content-Type", "Content-Encoding", "Content-Disposition", "Cache-Control",
		"Retry-After", "Retry-After-Ms", "X-Should-Retry", "X-Request-Id", "Request-Id",
	}
	// hostHeaderPrefixes start the response headers that apply to the upstream's host, and not to the proxy's.
	hostHeaderPrefixes = []string{"Set-Cookie", "Alt-Svc", "Strict-Transport-Security", "Access-Control-", "Www-Authenticate", "Location", "Trailer"}

	// privateWords occur in the names of the members that are removed. Gateways report cost, cost_details,
	// estimatedCost and cost_in_usd_ticks, and list models with their pricing.
	privateWords = []string{"cost", "Cost", "pric", "Pric", "is_byok", "user_id"}
	// envelopeNames are the members that can contain a usage or an error. The model's output is in
	// others, which are never changed.
	envelopeNames = []string{"response", "message", "choices", "data", "usage", "x_groq", "tool_usage"}
)

// A Redactor removes from an upstream's response what the proxy's caller must not see.
type Redactor struct {
	Format Format
	Key    string // the upstream's, or empty
	// HidesAccount also removes costs, and whatever describes the provider account.
	HidesAccount bool
}

// RedactKey replaces the key in text.
func (r Redactor) RedactKey(text string) string {
	if r.Key == "" {
		return text
	}
	return strings.ReplaceAll(text, r.Key, redactedText)
}

// RedactHeader deletes the headers that the caller must not see.
func (r Redactor) RedactHeader(header http.Header) {
	for name, values := range header {
		isPublic := slices.Contains(publicHeaders, name)
		if !isPublic && (r.HidesAccount || slices.ContainsFunc(hostHeaderPrefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) })) ||
			slices.ContainsFunc(values, func(value string) bool { return r.RedactKey(value) != value }) {
			delete(header, name)
		}
	}
}

// RedactFailure returns the status and the body to send in place of a response whose status is 400
// or more. It updates header to match.
func (r Redactor) RedactFailure(status int, header http.Header, body []byte) (int, []byte) {
	var message string
	switch isAccountFailure := IsAccountFailure(status, body); {
	case r.HidesAccount && isAccountFailure:
		status, message = http.StatusBadGateway, accountMessage
		header.Del("Retry-After")
		header.Set("X-Should-Retry", "false")
	case r.HidesAccount && isOverloadStatus(int64(status)): // The provider's message has the account's id and rate limits.
		message = overloadMessage
	case r.HidesAccount && status >= http.StatusInternalServerError:
		message = failureMessage
	case status == http.StatusUnauthorized: // The provider's message has both ends of the key.
		message = keyMessage
	default:
		// Formatting removes the optional escapes, which could hide the key from the search.
		if formatted, err := jsontext.AppendFormat(nil, body, jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true)); err == nil {
			body = formatted
		}
		if r.HidesAccount {
			body = accountIDPattern.ReplaceAllLiteral(r.removeAccountData(body), []byte(redactedText))
		}
		return status, []byte(r.RedactKey(string(body)))
	}
	header.Set("Content-Type", "application/json")
	return status, EncodeError(r.Format, status, upstreamErrorCode, message)
}

// IsAccountFailure reports whether a response rejects the provider account: its key, its permissions or its credit.
func IsAccountFailure(status int, body []byte) bool {
	root := parseJSON(body)
	if root.IsArray() { // Google wraps the error of a call that could have streamed.
		root = root.Get("0")
	}
	return isAccountStatus(int64(status)) || isAccountError(root) || isAccountError(root.Get("error"))
}

func isAccountStatus(status int64) bool {
	return status == http.StatusUnauthorized || status == http.StatusPaymentRequired || status == http.StatusForbidden || status == http.StatusProxyAuthRequired
}

// isAccountError classifies an error object, or an error that is only a message.
func isAccountError(cause jsonValue) bool {
	return isAccountStatus(cause.Get("code").Int()) || containsAny(getErrorKind(cause), accountWords) ||
		containsAny(strings.ToLower(cmp.Or(cause.Str, cause.Get("message").Str)), accountPhrases)
}

// RedactDocument redacts the whole body of a successful response.
func (r Redactor) RedactDocument(body []byte) []byte {
	return r.removeDistinctKey(r.removeAccountData(body))
}

// RedactStream returns a reader that forwards each event of source as soon as it is complete.
func (r Redactor) RedactStream(source io.Reader, framing Framing) io.Reader {
	return newFilteredReader(source, framing, func(event, data []byte, _ error) []byte {
		if redacted := r.removeAccountData(data); !bytes.Equal(redacted, data) {
			event = replaceEventData(event, redacted, framing)
		}
		return r.removeDistinctKey(event)
	})
}

func (r Redactor) removeDistinctKey(data []byte) []byte {
	if len(r.Key) < minDistinctKeyBytes || !bytes.Contains(data, []byte(r.Key)) {
		return data
	}
	return []byte(r.RedactKey(string(data)))
}

// removeAccountData returns data itself unless HidesAccount is set and data has something to hide.
func (r Redactor) removeAccountData(data []byte) []byte {
	root := parseJSON(data)
	if !r.HidesAccount || !containsAny(root.Raw, privateWords) && !strings.Contains(root.Raw, `"error"`) {
		return data
	}
	if root.Get("type").Str == "error" { // The Responses API can send an error's members in the event itself.
		if replacement := r.replaceError(root); replacement != nil {
			return replacement
		}
	}
	if redacted, isChanged := r.redactValue(root); isChanged {
		return []byte(redacted)
	}
	return data
}

// replaceError returns an error response in place of cause, or nil if cause is about the call itself.
func (r Redactor) replaceError(cause jsonValue) []byte {
	switch {
	case isAccountError(cause):
		return EncodeError(r.Format, http.StatusBadGateway, upstreamErrorCode, accountMessage)
	case !isOverload(0, cause):
		return nil
	case r.Format == Anthropic:
		return EncodeError(r.Format, statusAnthropicOverloaded, upstreamErrorCode, overloadMessage)
	default:
		return EncodeError(r.Format, http.StatusServiceUnavailable, upstreamErrorCode, overloadMessage)
	}
}

// redactValue returns the JSON text of value without its private members. It allocates only if there are any.
func (r Redactor) redactValue(value jsonValue) (text string, isChanged bool) {
	if !value.IsObject() && !value.IsArray() {
		return value.Raw, false
	}
	var replacements map[int]string // by the index of the member or element; "" removes it
	index := 0
	for key, child := range value.ForEach {
		if replacement, isReplaced := r.redactChild(key.Str, child, value.IsArray()); isReplaced {
			if replacements == nil {
				replacements = map[int]string{}
			}
			replacements[index] = replacement
		}
		index++
	}
	if replacements == nil {
		return value.Raw, false
	}
	var parts []string
	index = 0
	for key, child := range value.ForEach {
		replacement, isReplaced := replacements[index]
		if index++; !isReplaced {
			replacement = child.Raw
		}
		if replacement != "" && value.IsObject() {
			parts = append(parts, key.Raw+":"+replacement)
		} else if replacement != "" {
			parts = append(parts, replacement)
		}
	}
	if value.IsArray() {
		return "[" + strings.Join(parts, ",") + "]", true
	}
	return "{" + strings.Join(parts, ",") + "}", true
}

// redactChild returns the text that replaces a member or an element, which is empty if it is to be removed.
func (r Redactor) redactChild(name string, child jsonValue, isElement bool) (replacement string, isReplaced bool) {
	switch {
	case isElement || slices.Contains(envelopeNames, name):
		return r.redactValue(child)
	case name == "error":
		if response := r.replaceError(child); response != nil {
			return parseJSON(response).Get("error").Raw, true
		}
		return "", false
	default:
		return "", containsAny(name, privateWords)
	}
}
