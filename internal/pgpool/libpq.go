package pgpool

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

// This file handles the client parameters of libpq that pgx does not know, and would send
// to the server as settings: https://www.postgresql.org/docs/current/libpq-connect.html.

// ignoredParameters have no effect on a connection that uses no GSSAPI, sets its own
// application_name and timeouts, and accepts only the one host that takes writes.
var ignoredParameters = []string{
	"fallback_application_name", "gssdelegation", "gsslib", "load_balance_hosts", "requiressl", "sslcompression", "tcp_user_timeout",
}

// unsupportedParameters request something that pgx cannot do, unless they have one of the
// listed values. Ignoring them would make the connection less secure than was requested.
var unsupportedParameters = map[string][]string{
	"gssencmode": {"disable", "prefer"}, "replication": {"false", "off", "no", "0"},
	"requirepeer": nil, "sslcrl": nil, "sslcrldir": nil, "sslkeylogfile": nil, "scram_client_key": nil, "scram_server_key": nil,
	"oauth_issuer": nil, "oauth_client_id": nil, "oauth_client_secret": nil, "oauth_scope": nil,
}

var tlsVersions = map[string]uint16{
	"": 0, "tlsv1": tls.VersionTLS10, "tlsv1.1": tls.VersionTLS11, "tlsv1.2": tls.VersionTLS12, "tlsv1.3": tls.VersionTLS13,
}

// applyLibpqParameters applies libpq's client parameters and removes them from config.RuntimeParams.
func applyLibpqParameters(config *pgconn.Config) error {
	for _, name := range ignoredParameters {
		takeParameter(config, name)
	}
	for name, allowed := range unsupportedParameters {
		if value := takeParameter(config, name); value != "" && !slices.Contains(allowed, value) {
			return fmt.Errorf("the parameter %s requests a feature that is not supported: remove it", name)
		}
	}
	return errors.Join(applyKeepalives(config), applyTLSVersions(config), applyHostAddresses(config))
}

func takeParameter(config *pgconn.Config, name string) string {
	defer delete(config.RuntimeParams, name)
	return config.RuntimeParams[name]
}

func applyKeepalives(config *pgconn.Config) error {
	values := map[string]int{"keepalives": 1}
	for _, name := range []string{"keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count"} {
		if text := takeParameter(config, name); text != "" {
			value, err := strconv.Atoi(text)
			if err != nil {
				return fmt.Errorf("%s must be an integer", name)
			}
			values[name] = value
		}
	}
	// A negative KeepAlive disables the probes unless KeepAliveConfig enables them.
	dialer := &net.Dialer{Timeout: config.ConnectTimeout, KeepAlive: -1, KeepAliveConfig: net.KeepAliveConfig{
		Enable:   values["keepalives"] != 0,
		Idle:     time.Duration(values["keepalives_idle"]) * time.Second,
		Interval: time.Duration(values["keepalives_interval"]) * time.Second,
		Count:    values["keepalives_count"],
	}}
	config.DialFunc = dialer.DialContext
	return nil
}

func applyTLSVersions(config *pgconn.Config) error {
	minVersion, minKnown := tlsVersions[strings.ToLower(takeParameter(config, "ssl_min_protocol_version"))]
	maxVersion, maxKnown := tlsVersions[strings.ToLower(takeParameter(config, "ssl_max_protocol_version"))]
	if !minKnown || !maxKnown {
		return errors.New("ssl_min_protocol_version and ssl_max_protocol_version must be TLSv1, TLSv1.1, TLSv1.2 or TLSv1.3")
	}
	for _, target := range listTargets(config) {
		if target.TLSConfig != nil {
			target.TLSConfig.MinVersion, target.TLSConfig.MaxVersion = minVersion, maxVersion
		}
	}
	return nil
}

// applyHostAddresses replaces each host with its hostaddr. The host's name remains in its
// TLS configuration, for the verification of the certificate.
func applyHostAddresses(config *pgconn.Config) error {
	list := takeParameter(config, "hostaddr")
	if list == "" {
		return nil
	}
	addresses, err := splitHostAddresses(list)
	if err != nil {
		return err
	}
	targets := listTargets(config)
	servers := slices.CompactFunc(slices.Clone(targets), isSameServer)
	if len(servers) != len(addresses) {
		return fmt.Errorf("hostaddr has %d addresses for %d hosts", len(addresses), len(servers))
	}
	index := -1
	for _, target := range targets {
		if slices.Contains(servers, target) {
			index++
		}
		target.Host = addresses[index]
	}
	config.Host = addresses[0]
	return nil
}

func splitHostAddresses(list string) ([]string, error) {
	addresses := strings.Split(list, ",")
	for _, address := range addresses {
		if _, err := netip.ParseAddr(address); err != nil {
			return nil, errors.New("hostaddr must be a comma-separated list of IP addresses")
		}
	}
	return addresses, nil
}
