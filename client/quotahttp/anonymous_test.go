package quotahttp_test

import (
	"net/http"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ration/ration/client/quotahttp"
)

func newRequestFrom(addr string, forwarded ...string) *http.Request {
	r := newPostRequest()
	r.RemoteAddr, r.Header["X-Forwarded-For"] = addr, forwarded
	return r
}

func assertVisitor(t *testing.T, visitors quotahttp.Anonymous, r *http.Request, network string) {
	t.Helper()
	got, err := visitors.Identify(r)
	if err != nil || got.User != "anonymous:"+network || got.Labels["plan"] != "anonymous" {
		t.Errorf("%s %v is %+v, %v; expected %s", r.RemoteAddr, r.Header, got, err, network)
	}
}

func TestAnonymousByAddress(t *testing.T) {
	visitors := quotahttp.Anonymous{Proxies: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")}}
	for r, expected := range map[*http.Request]string{
		newRequestFrom("192.0.2.1:999"):                                       "192.0.2.1",
		newRequestFrom("[::ffff:192.0.2.1]:999"):                              "192.0.2.1",
		newRequestFrom("[2001:db8:1:2:aaaa::1%eth0]:999"):                     "2001:db8:1:2::/64",
		newRequestFrom("192.0.2.1:999", "198.51.100.7"):                       "192.0.2.1",
		newRequestFrom("10.0.0.1:999"):                                        "10.0.0.1",
		newRequestFrom("10.0.0.1:999", "198.51.100.7, 192.0.2.1"):             "192.0.2.1",
		newRequestFrom("10.0.0.1:999", "198.51.100.7", "192.0.2.1 ,10.0.0.2"): "192.0.2.1",
		newRequestFrom("10.0.0.1:999", "192.0.2.1:5555"):                      "192.0.2.1",
		newRequestFrom("10.0.0.1:999", "[2001:DB8::9]"):                       "2001:db8::/64",
		newRequestFrom("10.0.0.1:999", "198.51.100.7, unknown"):               "10.0.0.1",
		newRequestFrom("10.0.0.1:999", "10.0.0.2"):                            "10.0.0.2",
	} {
		assertVisitor(t, visitors, r, expected)
	}
	assertVisitor(t, quotahttp.Anonymous{}, newRequestFrom("127.0.0.1:999", "192.0.2.1"), "127.0.0.1")
	if _, err := visitors.Identify(newRequestFrom("@")); err == nil {
		t.Error("a visitor with no address was identified")
	}
}

func TestAnonymousCookie(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		visitors := quotahttp.Anonymous{CookieKey: []byte(strings.Repeat("k", 32))}
		page := visitors.Remember(http.NotFoundHandler())
		cookie, _, _ := strings.Cut(serveRequest(page, newRequestFrom("192.0.2.1:999")).Header().Get("Set-Cookie"), ";")
		newMovedRequest := func(cookie string) *http.Request {
			r := newRequestFrom("198.51.100.7:999")
			r.Header.Set("Cookie", cookie)
			return r
		}
		assertVisitor(t, visitors, newMovedRequest(cookie), "192.0.2.1")
		assertHeaders(t, serveRequest(page, newMovedRequest(cookie)).Header(), "set-cookie", "")
		assertVisitor(t, visitors, newRequestFrom("192.0.2.1:999"), "192.0.2.1")
		assertVisitor(t, visitors, newMovedRequest(strings.Replace(cookie, "192.0.2.1", "192.0.2.2", 1)), "198.51.100.7")
		assertVisitor(t, quotahttp.Anonymous{CookieKey: []byte(strings.Repeat("x", 32))}, newMovedRequest(cookie), "198.51.100.7")
		time.Sleep(31 * 24 * time.Hour)
		assertVisitor(t, visitors, newMovedRequest(cookie), "198.51.100.7")
	})
}

func TestRememberRefusesAShortKey(t *testing.T) {
	defer func() {
		if recover() == nil {
			t.Error("a short key was accepted")
		}
	}()
	quotahttp.Anonymous{CookieKey: []byte("short")}.Remember(nil)
}
