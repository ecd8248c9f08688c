package proxy

import (
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/ration/ration/internal/provider"
)

// An Upstream is a model API that the proxy forwards to.
type Upstream struct {
	URL *url.URL // its path has no trailing slash
	Key string   // empty if it needs none
}

var (
	namePattern = regexp.MustCompile(`^[a-z0-9][a-z0-9_-]{0,63}$`)
	// keyPattern admits what is the same in a header and in a JSON string, so that an echo of a key can be found.
	keyPattern    = regexp.MustCompile(`^[!#-\[\]-~]+$`)
	reservedNames = []string{"quota", "healthz", "readyz", "metrics"}
)

// ParseUpstreams returns the upstreams of addresses, each NAME=URL, with keys, each NAME:KEY. A key
// alone adds a provider whose address is built in. Errors quote no entry, since it may be a secret.
func ParseUpstreams(addresses, keys []string) (map[string]Upstream, error) {
	upstreams := map[string]Upstream{}
	for i, entry := range addresses {
		name, address := cutEntry(entry, "=")
		target, err := parseBaseURL(address)
		switch _, isRepeated := upstreams[name]; {
		case address == "" || !namePattern.MatchString(name):
			err = errors.New("write NAME=URL, with a name of letters, digits, - and _")
		case slices.Contains(reservedNames, name):
			err = fmt.Errorf("/%s is one of the proxy's own paths: choose another name", name)
		case isRepeated:
			err = fmt.Errorf("%s already has an address", name)
		}
		if err != nil {
			return nil, fmt.Errorf("--upstream, entry %d: %w", i+1, err)
		}
		upstreams[name] = Upstream{URL: target}
	}
	for i, entry := range keys {
		name, key := cutEntry(entry, ":")
		upstream, err := upstreams[name], error(nil)
		switch {
		case !keyPattern.MatchString(key):
			err = errors.New("write NAME:KEY, with a key of printable ASCII and no space, quote or backslash")
		case upstream.Key != "":
			err = fmt.Errorf("%s already has a key", name)
		case upstream.URL == nil && provider.BaseURLs[name] == "":
			err = errors.New("its name is not openai, anthropic, gemini or that of an --upstream")
		case upstream.URL == nil:
			upstream.URL, err = parseBaseURL(provider.BaseURLs[name])
		}
		if err != nil {
			return nil, fmt.Errorf("--upstream-keys, entry %d: %w", i+1, err)
		}
		upstreams[name] = Upstream{upstream.URL, key}
	}
	return upstreams, nil
}

func cutEntry(entry, separator string) (name, value string) {
	name, value, _ = strings.Cut(entry, separator)
	return strings.ToLower(strings.TrimSpace(name)), strings.TrimSpace(value)
}

func parseBaseURL(address string) (*url.URL, error) {
	target, err := url.Parse(strings.TrimRight(address, "/"))
	switch {
	case err != nil || target.Scheme != "http" && target.Scheme != "https" || target.Hostname() == "":
		return nil, errors.New("the URL must start with http:// or https:// and a host")
	case target.User != nil || target.RawQuery != "" || target.Fragment != "":
		return nil, errors.New("the URL must have no user, query or fragment: give a key in --upstream-keys")
	default:
		return target, nil
	}
}
