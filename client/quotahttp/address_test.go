package quotahttp_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ration/ration/client/quotahttp"
)

var proxyNetworks = []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")}

func newProxiedRequest(header http.Header) *http.Request {
	r := newRequestFrom("10.0.0.1:999")
	r.Header = header
	return r
}

func TestAnonymousOnUnixSocket(t *testing.T) {
	socketPath := filepath.Join(t.TempDir(), "s")
	listener, err := net.Listen("unix", socketPath)
	if err != nil {
		t.Fatal(err)
	}
	app := &httptest.Server{Listener: listener, Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		request, _ := quotahttp.Anonymous{}.Identify(r)
		fmt.Fprint(w, request.User)
	})}}
	app.Start()
	defer app.Close()
	proxy := &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) { return net.Dial("unix", socketPath) }}
	defer proxy.CloseIdleConnections()

	for hops, expected := range map[string]string{
		"192.0.2.1":               "anonymous:192.0.2.1",
		"198.51.100.7, 192.0.2.2": "anonymous:192.0.2.2",
		"":                        "",
	} {
		request, _ := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://localhost/", nil)
		request.Header.Set("X-Forwarded-For", hops)
		response, err := proxy.RoundTrip(request)
		if err != nil {
			t.Fatal(err)
		}
		user, _ := io.ReadAll(response.Body)
		response.Body.Close()
		if string(user) != expected {
			t.Errorf("X-Forwarded-For %q: got the user %q, expected %q", hops, user, expected)
		}
	}
}

func TestAnonymousReadsForwarded(t *testing.T) {
	visitors := quotahttp.Anonymous{Proxies: proxyNetworks}
	for value, expected := range map[string]string{
		`for=192.0.2.1`: "192.0.2.1",
		`proto=https;For="192.0.2.1:4711";by=10.0.0.1`:   "192.0.2.1",
		`for="[2001:db8:cafe::17]:_port"`:                "2001:db8:cafe::/64",
		`for=198.51.100.7, for=192.0.2.1, for=10.0.0.2`:  "192.0.2.1",
		`for="198.51.100.7, for=192.0.2.1`:               "192.0.2.1",
		`for=192.0.2.1;host="a\",for=198.51.100.7;b=\\"`: "192.0.2.1",
		`for=198.51.100.7, for=unknown`:                  "10.0.0.1",
		`for=198.51.100.7, proto=https`:                  "10.0.0.1",
	} {
		assertVisitor(t, visitors, newProxiedRequest(http.Header{"Forwarded": {value}}), expected)
	}
	assertVisitor(t, quotahttp.Anonymous{}, newProxiedRequest(http.Header{"Forwarded": {"for=192.0.2.1"}}), "10.0.0.1")
}

func TestAnonymousReadsOnlyChosenHeader(t *testing.T) {
	r := newProxiedRequest(http.Header{"X-Forwarded-For": {"192.0.2.1"}, "Forwarded": {"for=192.0.2.2"}, "X-Real-Ip": {"192.0.2.3"}})
	for header, expected := range map[string]string{
		"": "192.0.2.1", "forwarded": "192.0.2.2", "X-Real-IP": "192.0.2.3", "CF-Connecting-IP": "10.0.0.1",
	} {
		assertVisitor(t, quotahttp.Anonymous{Proxies: proxyNetworks, Header: header}, r, expected)
	}
}

func TestAnonymousReadsEmbeddedIPv4Address(t *testing.T) {
	for address, expected := range map[string]string{
		"64:ff9b::192.0.2.1":                   "192.0.2.1",
		"64:ff9b::192.0.2.4":                   "192.0.2.4",
		"64:ff9b:1::192.0.2.1":                 "64:ff9b:1::c000:201",
		"2002:c000:201:7::1":                   "192.0.2.1",
		"2001:0:4136:e378:8000:63bf:3fff:fdd2": "192.0.2.45",
	} {
		assertVisitor(t, quotahttp.Anonymous{}, newRequestFrom("["+address+"]:999"), expected)
	}
}

func TestAnonymousIPv6PrefixLength(t *testing.T) {
	r := newRequestFrom("[2001:db8:1:2ff::1]:999")
	assertVisitor(t, quotahttp.Anonymous{IPv6PrefixLength: 56}, r, "2001:db8:1:200::/56")
	assertVisitor(t, quotahttp.Anonymous{IPv6PrefixLength: 128}, r, "2001:db8:1:2ff::1/128")
	if _, err := (quotahttp.Anonymous{IPv6PrefixLength: 129}).Identify(r); err == nil || !strings.Contains(err.Error(), "IPv6PrefixLength") {
		t.Errorf("got %v, expected an error that names IPv6PrefixLength", err)
	}
}

func TestAnonymousIgnoresCookieThatNamesProxy(t *testing.T) {
	visitors := quotahttp.Anonymous{CookieKey: []byte(strings.Repeat("k", 32))}
	r := newProxiedRequest(http.Header{"Forwarded": {"for=192.0.2.1;proto=https"}})
	setCookie := serveRequest(visitors.Remember(okHandler), r).Header().Get("Set-Cookie")
	cookie, attributes, _ := strings.Cut(setCookie, ";")
	if !strings.Contains(attributes, "Secure") {
		t.Errorf("the cookie %q is not Secure under proto=https", setCookie)
	}
	r.Header.Set("Cookie", cookie)
	visitors.Proxies = proxyNetworks
	assertVisitor(t, visitors, r, "192.0.2.1")
}
