package client

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"strings"
	"time"

	"google.golang.org/grpc"

	"github.com/ration/ration/client/internal/stream"
	"github.com/ration/ration/internal/failover"
)

// Option configures a [Client].
type Option func(*config)

type config struct {
	dialer        stream.Dialer
	timeout       time.Duration
	queueCapacity int
	onLost        func(Lost)
	failOpen      *FailOpen
	tracer        Tracer
}

// WithKey sets the caller key, which is the secret without its name. Surrounding
// whitespace, such as the newline that ends a file, is ignored.
func WithKey(secret string) Option {
	return func(c *config) { c.dialer.Key = strings.TrimSpace(secret) }
}

// WithTLS uses TLS with this configuration, even for a loopback address.
func WithTLS(cfg *tls.Config) Option {
	return func(c *config) { c.dialer.TLS = cmp.Or(cfg, &tls.Config{}) }
}

// WithPlaintext disables TLS, for a network that encrypts by other means.
func WithPlaintext() Option {
	return func(c *config) { c.dialer.Plaintext = true }
}

// WithDialOptions passes options to gRPC, such as a dialer or a resolver.
func WithDialOptions(options ...grpc.DialOption) Option {
	return func(c *config) { c.dialer.Options = append(c.dialer.Options, options...) }
}

// WithTimeout sets how long Ration has to respond to a call, in addition to the request's
// Wait, before it counts as unreachable. The default is 5 seconds.
func WithTimeout(timeout time.Duration) Option {
	return func(c *config) { c.timeout = timeout }
}

// WithMaxOwed sets the capacity of the retry queue, in which Settle, Refund and Record
// calls wait until Ration recovers. The default is 100,000.
func WithMaxOwed(calls int) Option {
	return func(c *config) { c.queueCapacity = calls }
}

// WithOnLost sets the function that receives each Settle, Refund or Record that the client
// has stopped trying to deliver. It may be called concurrently, and Close waits for it. The
// default logs an error through [log/slog].
func WithOnLost(onLost func(Lost)) Option {
	return func(c *config) { c.onLost = onLost }
}

// WithFailOpen lets requests with Request.FailOpen pass unchecked while Ration is unreachable.
func WithFailOpen(policy FailOpen) Option {
	return func(c *config) { c.failOpen = &policy }
}

func newConfig(addr string, options []Option) (*config, error) {
	c := &config{timeout: 5 * time.Second, queueCapacity: 100_000, onLost: logLost}
	for _, option := range options {
		option(c)
	}
	switch {
	case strings.ContainsFunc(c.dialer.Key, func(r rune) bool { return r < ' ' || r > '~' }):
		return nil, errors.New("WithKey: the key must be printable ASCII")
	case c.dialer.TLS != nil && c.dialer.Plaintext:
		return nil, errors.New("use WithTLS or WithPlaintext, not both")
	case c.timeout <= 0:
		return nil, fmt.Errorf("WithTimeout: timeout must be positive, but is %v", c.timeout)
	case c.queueCapacity <= 0:
		return nil, fmt.Errorf("WithMaxOwed: calls must be positive, but is %d", c.queueCapacity)
	case c.onLost == nil:
		return nil, errors.New("WithOnLost: onLost must not be nil")
	case c.failOpen != nil && c.failOpen.Alarm == nil:
		return nil, errors.New("WithFailOpen: Alarm is required, so that an operator learns that limits are not enforced")
	case c.failOpen != nil && c.failOpen.For <= 0:
		return nil, fmt.Errorf("WithFailOpen: For must be positive, but is %v", c.failOpen.For)
	}
	var err error
	if c.dialer.Targets, err = failover.ParseList(addr); err == nil {
		err = c.dialer.ValidateTargets()
	}
	if err != nil {
		return nil, fmt.Errorf("address %q: %w", addr, err)
	}
	return c, nil
}
