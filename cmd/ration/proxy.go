package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"slices"
	"syscall"
	"time"

	"google.golang.org/grpc"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/quotaotel"
	"github.com/ration/ration/internal/apikey"
	"github.com/ration/ration/internal/loopback"
	"github.com/ration/ration/internal/proxy"
	"github.com/ration/ration/internal/tracing"
)

// maxProxyBodyBytes is the highest --max-body-bytes.
const maxProxyBodyBytes = 1 << 30

const (
	// proxyGCPercent replaces the default of 100. Most of the proxy's heap is the buffers of open streams,
	// whose size the default would double.
	proxyGCPercent = 30
	// proxyBallastBytes is added to heapFloorBytes, so that a small heap is collected no more often than at the default.
	proxyBallastBytes = heapFloorBytes * (100 - proxyGCPercent) / proxyGCPercent
)

type proxyCommand struct {
	Serve proxyServeCommand `cmd:"" default:"withargs" help:"Run the proxy. The word serve may be omitted."`
	Token proxyTokenCommand `cmd:"" help:"Print an access token: the API key of one user of the proxy."`
}

// proxyFlags are the flags of the proxy that dev has too.
type proxyFlags struct {
	Upstream        []string      `group:"proxy" placeholder:"NAME=URL" help:"Forward /NAME/… to this base URL. openai, anthropic and gemini are built in, and need only a key."`
	UpstreamKeys    []string      `group:"proxy" placeholder:"NAME:KEY" help:"The API keys of the upstreams."`
	UpstreamTimeout time.Duration `group:"proxy" default:"10m" help:"How long an upstream has to start its response, up to 10m."`
	MaxBodyBytes    int64         `group:"proxy" default:"33554432" placeholder:"N" help:"Refuse a request with a larger body. The default is 32 MiB."`

	TokenSecret         string   `group:"proxy" placeholder:"SECRET" help:"Accept the access tokens that this secret signs. It has at least 32 characters."`
	PreviousTokenSecret string   `group:"proxy" placeholder:"SECRET" help:"Accept those of this secret too, during a rotation."`
	BackendKeys         []string `group:"proxy" xor:"backend" placeholder:"NAME:SECRET" help:"Keys for trusted backends, which name the user in the header ration-user."`
	BackendKeysFile     string   `group:"proxy" xor:"backend" placeholder:"FILE" help:"Read the backends' keys from this file, one on each line, and again whenever it changes."`
}

// loadProxyConfig returns the settings that f has, and the reloader of the backends' keys if there are any.
func (f *proxyFlags) loadProxyConfig(log *slog.Logger) (config *proxy.Config, reloaders []*fileReloader, err error) {
	config = &proxy.Config{Log: log, UpstreamTimeout: f.UpstreamTimeout, MaxBodyBytes: f.MaxBodyBytes}
	switch config.Upstreams, err = proxy.ParseUpstreams(f.Upstream, f.UpstreamKeys); {
	case err != nil:
		return nil, nil, err
	case len(config.Upstreams) == 0:
		return nil, nil, errors.New("there is no upstream: give --upstream-keys, such as openai:KEY, or --upstream")
	case f.UpstreamTimeout <= 0 || f.UpstreamTimeout > proxy.MaxUpstreamTimeout:
		return nil, nil, fmt.Errorf("--upstream-timeout is %v: give a positive time of at most %v", f.UpstreamTimeout, proxy.MaxUpstreamTimeout)
	case f.MaxBodyBytes <= 0 || f.MaxBodyBytes > maxProxyBodyBytes:
		return nil, nil, fmt.Errorf("--max-body-bytes is %d: give a number from 1 to %d", f.MaxBodyBytes, maxProxyBodyBytes)
	}
	for _, flag := range [][2]string{{"--token-secret", f.TokenSecret}, {"--previous-token-secret", f.PreviousTokenSecret}} {
		if flag[1] == "" {
			continue
		}
		secret, err := proxy.ParseTokenSecret(flag[1])
		if err != nil {
			return nil, nil, fmt.Errorf("%s: %w", flag[0], err)
		}
		config.TokenSecrets = append(config.TokenSecrets, secret)
	}
	if len(f.BackendKeys) == 0 && f.BackendKeysFile == "" {
		return config, nil, nil
	}
	reloader := &fileReloader{setting: "backend keys", paths: []string{f.BackendKeysFile}, apply: func(contents [][]byte) error {
		next, err := apikey.ParseCallers(slices.Concat(f.BackendKeys, splitKeyFile(contents[0])))
		switch {
		case err != nil:
		case config.BackendKeys == (apikey.Keys{}):
			config.BackendKeys = next
		default:
			config.BackendKeys.Replace(next)
		}
		return err
	}}
	if _, err := reloader.loadFiles(); err != nil {
		return nil, nil, fmt.Errorf("backend keys: %w", err)
	}
	return config, []*fileReloader{reloader}, nil
}

// startProxyTracing sets config.TracerProvider, and returns the option for config.Quota. Call stop after runProxy.
func startProxyTracing(ctx context.Context, config *proxy.Config) (_ client.Option, stop func()) {
	config.TracerProvider, stop = tracing.StartExport(ctx, "ration-proxy", config.Log)
	return quotaotel.WithTracerProvider(config.TracerProvider), stop
}

// runProxy starts a proxy, and runs it with [shutdownFlag.runService]. It then closes config.Quota,
// which delivers the queued charges. addrFlag is the flag that set config.Addr.
func (f *shutdownFlag) runProxy(ctx context.Context, config *proxy.Config, addrFlag string, whileServing func(context.Context, *proxy.Proxy)) (err error) {
	defer func() { err = errors.Join(err, config.Quota.Close(ctx)) }()
	running, err := proxy.Start(ctx, *config)
	if errors.Is(err, syscall.EADDRINUSE) {
		return fmt.Errorf("%w: stop what is listening there, or choose another %s", err, addrFlag)
	}
	if err != nil {
		return err
	}
	slog.SetDefault(config.Log) // The client logs the charges that it queues or loses there.
	return f.runService(ctx, running, config.Log, func(ctx context.Context) { whileServing(ctx, running) })
}

type proxyServeCommand struct {
	Listen string `default:"127.0.0.1:7422" help:"Where to serve the proxy."`
	listenerFlags
	shutdownFlag
	proxyFlags

	// These are serverFlags, but for --plaintext, which is about the listener as it is for serve.
	Addr          string        `group:"server" default:"${addr}" help:"The gRPC address of Ration, or several separated by commas."`
	Key           string        `group:"server" placeholder:"SECRET" help:"The secret of one of serve's caller keys; dev needs none."`
	TLS           bool          `group:"server" xor:"tls" help:"Use TLS to Ration on loopback too. Beyond loopback it is the default."`
	TLSCA         string        `group:"server" xor:"ca" name:"tls-ca" placeholder:"FILE" help:"Use TLS to Ration, and trust the certificates in this PEM file."`
	AddrPlaintext bool          `group:"server" xor:"tls,ca" help:"Use no TLS to Ration, even beyond loopback."`
	Timeout       time.Duration `group:"server" default:"5s" help:"How long Ration has to answer a call."`
}

func (*proxyServeCommand) Help() string {
	return "Set an SDK's base URL to the proxy, such as http://127.0.0.1:7422/openai/v1, and its API key to a backend key, " +
		"or to an access token from ration proxy token. Give secrets in the variables: other users can see a command line."
}

func (c *proxyServeCommand) Run(ctx context.Context, out *console) error {
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	defer signal.Stop(hangups)

	config, keyReloaders, err := c.loadProxyConfig(out.newLogger())
	if err != nil {
		return err
	}
	if c.TokenSecret == "" && keyReloaders == nil {
		return errors.New("no caller could authenticate: give --token-secret, --backend-keys or both")
	}
	if err := checkAddr("--listen", c.Listen); err != nil {
		return err
	}
	var exposedAddr string
	if !loopback.IsLocalAddress(c.Listen) {
		exposedAddr = "--listen " + c.Listen
	}
	var reloaders []*fileReloader
	if config.TLS, reloaders, err = c.loadTLS(exposedAddr); err != nil {
		return err
	}
	tracingOption, stopTracing := startProxyTracing(ctx, config)
	defer stopTracing()
	if config.Quota, err = c.newClient(tracingOption); err != nil {
		return err
	}
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(proxyGCPercent)
		defer runtime.KeepAlive(make([]byte, proxyBallastBytes))
	}
	config.Addr, config.MetricsAddr, config.MaxConnectionAge = c.Listen, c.MetricsAddr, c.MaxConnectionAge
	return c.runProxy(ctx, config, "--listen or --metrics-addr", func(running context.Context, p *proxy.Proxy) {
		config.Log.Info("serving", "proxy_addr", p.GetAddr(), "metrics_addr", p.GetMetricsAddr(), "tls", config.TLS != nil)
		c.watchThenDrain(ctx, running, p, config.Log, hangups, append(reloaders, keyReloaders...))
	})
}

func (c *proxyServeCommand) newClient(options ...client.Option) (*client.Client, error) {
	options = append(options, client.WithKey(c.Key), client.WithTimeout(c.Timeout))
	if c.TLS || c.TLSCA != "" || c.AddrPlaintext {
		credentials, err := (&serverFlags{TLS: c.TLS, TLSCA: c.TLSCA, Plaintext: c.AddrPlaintext}).loadCredentials(c.Addr)
		if err != nil {
			return nil, err
		}
		options = append(options, client.WithDialOptions(grpc.WithTransportCredentials(credentials)))
	}
	return client.New(c.Addr, options...)
}
