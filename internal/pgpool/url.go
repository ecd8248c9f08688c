package pgpool

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/ration/ration/internal/loopback"
)

var (
	// unescapedAtSign matches a URL with an @ beyond the one that ends the user and password.
	// What follows a password's own @ or / would be read as the host or the database,
	// and so be looked up in DNS and quoted in errors.
	unescapedAtSign = regexp.MustCompile(`^postgres(ql)?://[^@/]*[@/][^?]*@`)

	urlScheme = regexp.MustCompile(`^postgres(ql)?://`)
	// echoedInput matches the parts of pgx's parse errors that repeat its input.
	echoedInput = regexp.MustCompile(`"(\\.|[^"])*"| value: .*`)
	settingName = regexp.MustCompile(`^[A-Za-z_][\w.]*$`)
	// misspelledKeyword matches names that pgx leaves among the server settings only if
	// they are not spelled as in libpq.
	misspelledKeyword = regexp.MustCompile(`(?i)^(host|port|user|username|password|pwd|dbname|database|sslmode)$`)
	embeddedPassword  = regexp.MustCompile(`(?i)://|(password|pwd)\s*=`)
	sslmodePrefer     = regexp.MustCompile(`\bsslmode\s*=\s*'?prefer\b`)

	errUnescapedAtSign = errors.New("an @ is out of place: in a user, password or database name, write @ as %40 and / as %2F")
	errMalformedURL    = errors.New("expected postgres://user:password@host/database or keyword=value pairs, " +
		"with lower-case keywords and no surrounding quotes or prefix")
)

// parseURL parses a connection URL or a keyword/value string, and reads the files that it
// refers to. Its errors quote none of the input: in a malformed one, any part can be the password.
func parseURL(url string) (*pgxpool.Config, error) {
	config, err := parseConnectionString(strings.TrimSpace(url))
	if err != nil {
		return nil, fmt.Errorf("database URL: %w", err)
	}
	return config, nil
}

func parseConnectionString(url string) (*pgxpool.Config, error) {
	if unescapedAtSign.MatchString(url) {
		return nil, errUnescapedAtSign
	}
	if !urlScheme.MatchString(url) && !strings.Contains(url, "=") {
		return nil, errMalformedURL
	}
	config, err := pgxpool.ParseConfig(url)
	if parseErr, ok := errors.AsType[*pgconn.ParseConfigError](err); ok {
		parseErr.ConnString = ""
		err = errors.New(echoedInput.ReplaceAllString(strings.TrimPrefix(parseErr.Error(), "cannot parse ``: "), "…"))
	}
	if err != nil {
		return nil, err
	}
	conn := &config.ConnConfig.Config
	if err := checkMisparsedFields(url, conn); err != nil {
		return nil, err
	}
	if address := conn.RuntimeParams["hostaddr"]; address != "" && isSocketDirectory(conn.Host) {
		// pgx configures no TLS for a socket directory, which is the default host.
		return parseWithHost(url, address)
	}
	tlsRequired := conn.RuntimeParams["requiressl"] == "1"
	if err := applyLibpqParameters(conn); err != nil {
		return nil, err
	}
	if tlsRequired || !sslmodePrefer.MatchString(url) && os.Getenv("PGSSLMODE") != "prefer" {
		removePlaintextFallbacks(conn)
	}
	return config, nil
}

// parseWithHost parses url with its host replaced by addresses, which must be IP addresses.
func parseWithHost(url, addresses string) (*pgxpool.Config, error) {
	if _, err := splitHostAddresses(addresses); err != nil {
		return nil, err
	}
	separator := " "
	if urlScheme.MatchString(url) {
		url, separator = strings.TrimSuffix(url, "&"), "&"
		if !strings.Contains(url, "?") {
			separator = "?"
		}
	}
	return parseConnectionString(url + separator + "host=" + addresses)
}

// checkMisparsedFields detects a URL that was parsed as something else. pgx reads any text
// that has an = as keyword/value pairs, and sends unknown keywords to the default host as
// server settings, where the error and the server's log would repeat them.
func checkMisparsedFields(url string, config *pgconn.Config) error {
	if slices.ContainsFunc([]string{config.Host, config.User, config.Database}, embeddedPassword.MatchString) {
		return errMalformedURL
	}
	for name, value := range config.RuntimeParams {
		switch {
		case name == "options", strings.HasSuffix(name, "application_name"): // These take free text.
		case !settingName.MatchString(name), misspelledKeyword.MatchString(name), embeddedPassword.MatchString(value):
			return errMalformedURL
		case urlScheme.MatchString(url) && strings.Contains(value, "@") && strings.Contains(url, value):
			return errUnescapedAtSign // The password has a ?, so its remainder was parsed as the query.
		}
	}
	return nil
}

// removePlaintextFallbacks turns sslmode=prefer into require for hosts beyond loopback.
// pgx represents prefer as a target with TLS that is followed by the same one without.
func removePlaintextFallbacks(config *pgconn.Config) {
	targets := listTargets(config)
	config.Fallbacks = nil
	for i, target := range targets[1:] {
		previous := targets[i]
		isFallback := target.TLSConfig == nil && previous.TLSConfig != nil && isSameServer(target, previous)
		if !isFallback || loopback.IsLocalAddress(target.Host) {
			config.Fallbacks = append(config.Fallbacks, target)
		}
	}
}

// listTargets returns the connection attempts of config in order. The first is a copy.
func listTargets(config *pgconn.Config) []*pgconn.FallbackConfig {
	first := &pgconn.FallbackConfig{Host: config.Host, Port: config.Port, TLSConfig: config.TLSConfig}
	return append([]*pgconn.FallbackConfig{first}, config.Fallbacks...)
}

func isSameServer(a, b *pgconn.FallbackConfig) bool { return a.Host == b.Host && a.Port == b.Port }

func isSocketDirectory(host string) bool {
	network, _ := pgconn.NetworkAddress(host, 0)
	return network == "unix"
}
