package quotahttp

import (
	"cmp"
	"fmt"
	"iter"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
)

const (
	forwardedHeader    = "Forwarded"
	forwardedForHeader = "X-Forwarded-For"
)

// IPv6 ranges whose addresses embed the IPv4 address of the visitor.
var (
	nat64Prefix      = netip.MustParsePrefix("64:ff9b::/96")
	localNAT64Prefix = netip.MustParsePrefix("64:ff9b:1::/48")
	sixToFourPrefix  = netip.MustParsePrefix("2002::/16")
	teredoPrefix     = netip.MustParsePrefix("2001::/32")
)

// findNetwork returns the visitor's IPv4 address or IPv6 prefix. It reads the forwarding
// header from its end while the sender is a proxy, because earlier entries are untrusted.
func (a Anonymous) findNetwork(r *http.Request) (string, error) {
	if a.IPv6PrefixLength < 0 || a.IPv6PrefixLength > 128 {
		return "", fmt.Errorf("quotahttp: Anonymous.IPv6PrefixLength is %d, expected 0 to 128", a.IPv6PrefixLength)
	}
	addr, _ := parseAddr(r.RemoteAddr) // invalid on a Unix socket
	trusted := isUnixSocket(r) || a.isProxy(addr)
	for hop := range listHops(r.Header, a.Header) {
		sender, err := parseAddr(hop)
		if !trusted || err != nil {
			break
		}
		addr, trusted = sender, a.isProxy(sender)
	}
	if !addr.IsValid() {
		return "", fmt.Errorf("quotahttp: neither RemoteAddr %q nor a forwarding header has the visitor's IP address", r.RemoteAddr)
	}
	// The offset of the IPv4 address in localNAT64Prefix is the operator's choice.
	if addr = extractIPv4(addr); addr.Is4() || localNAT64Prefix.Contains(addr) {
		return addr.String(), nil
	}
	return netip.PrefixFrom(addr, cmp.Or(a.IPv6PrefixLength, 64)).Masked().String(), nil
}

func (a Anonymous) isProxy(addr netip.Addr) bool {
	return slices.ContainsFunc(a.Proxies, func(p netip.Prefix) bool { return p.Contains(addr) })
}

// isSharedNetwork reports whether network is that of a proxy or a translator. A cookie
// with it would keep unrelated visitors on one allowance.
func (a Anonymous) isSharedNetwork(network string) bool {
	prefix, err := netip.ParsePrefix(network)
	if err != nil {
		addr, _ := netip.ParseAddr(network)
		return a.isProxy(addr)
	}
	return slices.ContainsFunc(a.Proxies, prefix.Overlaps) ||
		slices.ContainsFunc([]netip.Prefix{nat64Prefix, localNAT64Prefix, teredoPrefix}, prefix.Overlaps)
}

func isUnixSocket(r *http.Request) bool {
	_, isUnix := r.Context().Value(http.LocalAddrContextKey).(*net.UnixAddr)
	return isUnix || r.RemoteAddr == "@" // the address of an unnamed Unix socket
}

// extractIPv4 returns the IPv4 address that addr embeds, or else addr.
func extractIPv4(addr netip.Addr) netip.Addr {
	b := addr.As16()
	switch {
	case nat64Prefix.Contains(addr):
		return netip.AddrFrom4([4]byte(b[12:]))
	case sixToFourPrefix.Contains(addr):
		return netip.AddrFrom4([4]byte(b[2:6]))
	case teredoPrefix.Contains(addr):
		return netip.AddrFrom4([4]byte{^b[12], ^b[13], ^b[14], ^b[15]})
	default:
		return addr
	}
}

// parseAddr parses an address with or without its port.
func parseAddr(s string) (netip.Addr, error) {
	if withPort, err := netip.ParseAddrPort(s); err == nil {
		return withPort.Addr().Unmap().WithZone(""), nil
	}
	addr, err := netip.ParseAddr(strings.Trim(s, "[]"))
	return addr.Unmap().WithZone(""), err
}

// listHops yields the addresses in the named header, last first. An empty name selects
// X-Forwarded-For if it is present, and otherwise Forwarded. Each proxy appends to the
// header, so it is parsed from the end, where its untrusted start cannot affect the result.
func listHops(header http.Header, name string) iter.Seq[string] {
	if name == "" {
		name = forwardedHeader
		if len(header.Values(forwardedForHeader)) > 0 {
			name = forwardedForHeader
		}
	}
	return func(yield func(string) bool) {
		for hop := range splitBackward(strings.Join(header.Values(name), ","), ',') {
			if strings.EqualFold(name, forwardedHeader) {
				hop = getForwardedParameter(hop, "for")
				hop, _, _ = strings.Cut(hop, ":_") // RFC 7239 allows an obfuscated port.
			}
			if !yield(hop) {
				return
			}
		}
	}
}

// isHTTPS reports whether r reached this server or a proxy over TLS.
func isHTTPS(r *http.Request) bool {
	elements := slices.Collect(splitBackward(strings.Join(r.Header.Values(forwardedHeader), ","), ','))
	return r.TLS != nil || r.Header.Get("X-Forwarded-Proto") == "https" ||
		slices.ContainsFunc(elements, func(element string) bool { return getForwardedParameter(element, "proto") == "https" })
}

// getForwardedParameter returns the named parameter of one element of a Forwarded
// header without its quotes, or "" if it is absent.
func getForwardedParameter(element, name string) string {
	for pair := range splitBackward(element, ';') {
		if key, value, _ := strings.Cut(pair, "="); strings.EqualFold(key, name) {
			return strings.Trim(value, `"`)
		}
	}
	return ""
}

// splitBackward yields the trimmed fields of list, last first. It ignores a
// separator inside a quoted string.
func splitBackward(list string, separator byte) iter.Seq[string] {
	return func(yield func(string) bool) {
		end, inQuotes := len(list), false
		for i := len(list) - 1; i >= 0; i-- {
			switch {
			case list[i] == '"':
				inQuotes = !inQuotes || i > 0 && list[i-1] == '\\'
			case list[i] == separator && !inQuotes:
				if !yield(strings.TrimSpace(list[i+1 : end])) {
					return
				}
				end = i
			}
		}
		yield(strings.TrimSpace(list[:end]))
	}
}
