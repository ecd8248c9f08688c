package proxy

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"strings"

	"go.opentelemetry.io/otel/trace"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/quotahttp"
	"github.com/ration/ration/internal/provider"
)

const (
	userHeader   = "Ration-User"
	labelsHeader = "Ration-Labels"

	providerLabel = "provider"
	callerLabel   = "caller"
)

var errNoCredential = errors.New("the request has no API key: give an access token or a backend key as the API key of your SDK")

// IsReservedLabel reports whether the proxy sets the label, so that no token or header can.
func IsReservedLabel(name string) bool { return name == "model" || name == providerLabel }

// caller is whom a request is charged to.
type caller struct {
	user      string
	labels    map[string]string // not nil
	isBackend bool              // it has a backend key, and not an access token
}

// authenticate returns the caller that the first valid credential of r names.
func (p *Proxy) authenticate(r *http.Request) (caller, *refusal) {
	err := errNoCredential
	for i, credential := range provider.ListCredentials(r) {
		if identity, ok := p.config.BackendKeys.GetIdentity(credential); ok {
			return parseBackendHeaders(r.Header, identity.Name)
		}
		claims, tokenErr := p.tokens.verifyToken(credential)
		if tokenErr == nil {
			return caller{user: claims.Subject, labels: removeReservedLabels(maps.Clone(claims.Labels))}, nil
		}
		if i == 0 || errors.Is(err, errUnknownCredential) {
			err = tokenErr
		}
	}
	return caller{}, newUnauthenticatedRefusal(err.Error())
}

// parseBackendHeaders returns the caller that the backend with the key keyName names. Its user may be empty.
func parseBackendHeaders(header http.Header, keyName string) (caller, *refusal) {
	if len(header[userHeader]) > 1 {
		return caller{}, newInvalidRefusal(errors.New("the header ration-user is repeated"))
	}
	labels := map[string]string{}
	for pair := range strings.SplitSeq(strings.Join(header[labelsHeader], ","), ",") {
		if strings.TrimSpace(pair) == "" {
			continue
		}
		encodedName, encodedValue, hasValue := strings.Cut(pair, "=")
		name, nameErr := url.PathUnescape(strings.TrimSpace(encodedName))
		value, valueErr := url.PathUnescape(strings.TrimSpace(encodedValue))
		if _, isRepeated := labels[name]; !hasValue || isRepeated || nameErr != nil || valueErr != nil {
			return caller{}, newInvalidRefusal(fmt.Errorf(
				"the header ration-labels has the invalid or repeated entry %.64q: write name=value pairs, percent-encoded, with commas between", pair))
		}
		labels[name] = value
	}
	if labels[callerLabel] == "" {
		labels[callerLabel] = keyName
	}
	return caller{user: header.Get(userHeader), labels: removeReservedLabels(labels), isBackend: true}, nil
}

func removeReservedLabels(labels map[string]string) map[string]string {
	if labels == nil {
		return map[string]string{}
	}
	maps.DeleteFunc(labels, func(name, _ string) bool { return IsReservedLabel(name) })
	return labels
}

// serveQuota responds with the quotas that the caller's user may see.
func (p *Proxy) serveQuota(w http.ResponseWriter, r *http.Request) {
	c, refused := p.authenticate(r)
	if refused == nil && c.user == "" {
		refused = noUserRefusal
	}
	if refused != nil {
		refused.writeResponse(w, provider.OpenAI)
		return
	}
	identify := func(*http.Request) (client.Request, error) {
		return client.Request{User: c.user, Labels: c.labels}, nil
	}
	ctx := p.startSpan(r, "GET /quota", c.isBackend)
	defer trace.SpanFromContext(ctx).End()
	quotahttp.StatusHandler(p.config.Quota, identify).ServeHTTP(w, r.WithContext(ctx))
}

// serveMetrics requires a backend key, because the metrics describe every user's traffic.
func (p *Proxy) serveMetrics(w http.ResponseWriter, r *http.Request) {
	if c, _ := p.authenticate(r); !c.isBackend {
		newUnauthenticatedRefusal("/metrics needs a backend key: give one, or use --metrics-addr").writeResponse(w, provider.OpenAI)
		return
	}
	p.metrics.handler.ServeHTTP(w, r)
}
