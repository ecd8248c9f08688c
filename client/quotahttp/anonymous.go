package quotahttp

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"net/http"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/ration/ration/client"
)

const (
	visitorCookie      = "ration_visitor"
	visitorCookieTTL   = 30 * 24 * time.Hour
	minCookieKeyLength = 32
)

// Anonymous identifies visitors who are not signed in by their network address.
// The zero value suits a server that visitors reach directly.
type Anonymous struct {
	// Proxies are the app's own reverse proxies and load balancers. Header is read
	// only from them, since anyone can send it, and from the peer of a Unix socket.
	Proxies []netip.Prefix
	// Header names the header in which the proxies send the visitor's address, such as
	// "Forwarded" or "X-Real-IP". If empty, it is X-Forwarded-For, or Forwarded where
	// that is absent. Set it unless the proxies set X-Forwarded-For, or visitors can
	// choose their address by sending that header.
	Header string
	// IPv6PrefixLength is the number of leading bits that identify an IPv6 visitor,
	// from 1 to 128. Zero means 64, the usual size of a subscriber's network.
	IPv6PrefixLength int
	// CookieKey, at least 32 secret bytes, signs the cookie of [Anonymous.Remember].
	CookieKey []byte
}

// Identify is an [Identify]. The user is "anonymous:" followed by the visitor's
// IPv4 address or IPv6 prefix, and the plan is "anonymous".
func (a Anonymous) Identify(r *http.Request) (client.Request, error) {
	network, hasCookie := a.verifyCookie(r)
	if !hasCookie {
		var err error
		if network, err = a.findNetwork(r); err != nil {
			return client.Request{}, err
		}
	}
	return client.Request{User: "anonymous:" + network, Labels: map[string]string{"plan": "anonymous"}}, nil
}

// Remember gives visitors a signed cookie that names their first network, so that
// changing networks does not reset their quota for 30 days. Deleting the cookie does not
// reset it either. Remember panics if CookieKey is shorter than 32 bytes.
func (a Anonymous) Remember(next http.Handler) http.Handler {
	if len(a.CookieKey) < minCookieKeyLength {
		panic("quotahttp: Anonymous.Remember needs a CookieKey of at least 32 bytes")
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, hasCookie := a.verifyCookie(r); !hasCookie {
			if network, err := a.findNetwork(r); err == nil && !a.isSharedNetwork(network) {
				http.SetCookie(w, a.newCookie(network, isHTTPS(r)))
			}
		}
		next.ServeHTTP(w, r)
	})
}

func (a Anonymous) newCookie(network string, isSecure bool) *http.Cookie {
	claim := fmt.Sprintf("%d|%s", time.Now().Add(visitorCookieTTL).Unix(), network)
	return &http.Cookie{
		Name: visitorCookie, Value: a.signClaim(claim) + "|" + claim, Path: "/",
		MaxAge: int(visitorCookieTTL.Seconds()), HttpOnly: true, Secure: isSecure, SameSite: http.SameSiteLaxMode,
	}
}

// verifyCookie returns the network in the cookie of r, and whether the cookie is valid.
func (a Anonymous) verifyCookie(r *http.Request) (network string, ok bool) {
	if len(a.CookieKey) < minCookieKeyLength {
		return "", false
	}
	cookie, err := r.Cookie(visitorCookie)
	if err != nil {
		return "", false
	}
	signature, claim, _ := strings.Cut(cookie.Value, "|")
	expiry, network, _ := strings.Cut(claim, "|")
	expiryUnix, err := strconv.ParseInt(expiry, 10, 64)
	return network, err == nil && !a.isSharedNetwork(network) &&
		time.Now().Unix() < expiryUnix && hmac.Equal([]byte(signature), []byte(a.signClaim(claim)))
}

func (a Anonymous) signClaim(claim string) string {
	mac := hmac.New(sha256.New, a.CookieKey)
	mac.Write([]byte(visitorCookie + "|" + claim)) // The app may sign other things with this key.
	return base64.RawURLEncoding.EncodeToString(mac.Sum(nil))
}
