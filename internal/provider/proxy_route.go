package provider

import (
	"cmp"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
)

// BaseURLs has the address of each provider's own API, by the name of its format.
var BaseURLs = map[string]string{
	string(OpenAI):    "https://api.openai.com",
	string(Anthropic): "https://api.anthropic.com",
	string(Gemini):    "https://generativelanguage.googleapis.com",
}

// These expressions admit no dot segment, delimiter or resource id, with which a path that ends
// like a model call could name another endpoint.
const (
	versionExpression = `^(?:/(?:api|openai|v\d[a-z\d]*))*`
	modelExpression   = `/\w[\w.@-]*`
)

var (
	versionPattern   = regexp.MustCompile(versionExpression + `$`)
	modelPattern     = regexp.MustCompile(versionExpression + `/models` + modelExpression + `$`)
	modelListPattern = regexp.MustCompile(versionExpression + `/models(?:` + modelExpression + `)?$`)
)

// ClassifyProxied classifies a request to the proxy, given its decoded path below the upstream's
// base URL. The class is ModelCall, TokenCount, ModelList or Unsupported. The format is always set,
// since even an unsupported request needs an error that its SDK parses.
func ClassifyProxied(req *http.Request, path string) Endpoint {
	if req.Method == http.MethodGet && modelListPattern.MatchString(path) {
		return Endpoint{Class: ModelList, Format: detectFormat(req)}
	}
	endpoint, prefixPattern := classifyPost(path), versionPattern
	if endpoint.Format == Gemini {
		prefixPattern = modelPattern
	}
	if req.Method == http.MethodPost && (endpoint.Class == ModelCall || endpoint.Class == TokenCount) && prefixPattern.MatchString(endpoint.prefix) {
		return endpoint
	}
	return Endpoint{Format: cmp.Or(endpoint.Format, detectFormat(req))}
}

// detectFormat recognizes an API by the headers that it requires.
func detectFormat(req *http.Request) Format {
	switch {
	case req.Header.Get("X-Goog-Api-Key") != "" || req.URL.Query().Has("key"):
		return Gemini
	case req.Header.Get("Anthropic-Version") != "":
		return Anthropic
	default:
		return OpenAI
	}
}

// ListCredentials returns the API keys of req, from wherever an SDK puts one. Anthropic's SDKs
// send two if both of their environment variables are set.
func ListCredentials(req *http.Request) []string {
	header := req.Header
	credentials := []string{"", header.Get("X-Api-Key"), header.Get("X-Goog-Api-Key"), header.Get("Api-Key"), req.URL.Query().Get("key")}
	if scheme, token, _ := strings.Cut(header.Get("Authorization"), " "); strings.EqualFold(scheme, "Bearer") {
		credentials[0] = strings.TrimSpace(token)
	}
	return slices.DeleteFunc(credentials, func(credential string) bool { return credential == "" })
}

// SetCredential puts key in the header that the API of format reads.
func SetCredential(header http.Header, format Format, key string) {
	switch format {
	case Anthropic:
		header.Set("X-Api-Key", key)
	case Gemini:
		header.Set("X-Goog-Api-Key", key)
	default:
		header.Set("Authorization", "Bearer "+key)
	}
}

// Only listed request headers are forwarded, because others can override the method or remove the
// usage from the response. The lists omit the headers by which [FindNoRetryStatus] recognizes a Go SDK,
// so Transport returns its errors to the proxy as errors.
var (
	requestHeaders = []string{"Accept", "User-Agent", "Anthropic-Version", "Anthropic-Beta", "Openai-Beta", "X-Client-Request-Id"}
	// backendRequestHeaders adds those that select a part of the provider account.
	backendRequestHeaders = slices.Concat(requestHeaders,
		[]string{"Openai-Organization", "Openai-Project", "Anthropic-Workspace-Id", "Anthropic-User-Profile-Id"})
)

// FilterRequestHeader returns the headers that may be forwarded. isBackend says whether the caller
// is trusted with the provider account.
func FilterRequestHeader(header http.Header, isBackend bool) http.Header {
	names, filtered := requestHeaders, http.Header{}
	if isBackend {
		names = backendRequestHeaders
	}
	for _, name := range names {
		if values := header[name]; values != nil {
			filtered[name] = values
		}
	}
	return filtered
}

// queryParameters are those that the SDKs send to the supported endpoints. Google's API would take
// others as fields of the body, as another method, or as a mask that removes the usage.
var queryParameters = []string{"alt", "beta", "api-version", "limit", "after_id", "before_id", "pageSize", "pageToken"}

// FilterQuery returns query without its credential. It fails if query has an unsupported parameter.
func FilterQuery(query string) (string, error) {
	if query == "" {
		return "", nil
	}
	values, err := url.ParseQuery(query)
	if err != nil {
		return "", fmt.Errorf("the query is invalid: %w", err)
	}
	values.Del("key")
	for name, list := range values {
		switch {
		case !slices.Contains(queryParameters, name):
			return "", fmt.Errorf("the query parameter %.32q is not supported: use only %s", name, strings.Join(queryParameters, ", "))
		case name == "alt" && (len(list) > 1 || list[0] != "sse" && list[0] != "json"):
			return "", fmt.Errorf("the query parameter %q must be sse or json", name)
		}
	}
	return values.Encode(), nil
}
