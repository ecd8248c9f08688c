// Package loopback recognizes the addresses whose traffic stays on this machine, and which
// therefore need no TLS or key.
package loopback

import (
	"net/netip"
	"net/url"
	"strings"
)

// IsLocalAddress reports whether a host, with or without a port, is certain to be this machine.
func IsLocalAddress(hostport string) bool {
	if ip, err := netip.ParseAddr(hostport); err == nil { // The colons of an IPv6 address do not start a port.
		return ip.IsLoopback()
	}
	host := (&url.URL{Host: hostport}).Hostname()
	ip, err := netip.ParseAddr(host)
	return err == nil && ip.IsLoopback() || strings.EqualFold(host, "localhost")
}
