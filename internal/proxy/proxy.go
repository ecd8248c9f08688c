// Package proxy meters the model calls of backends in any language. It is [quotahttp.Transport]
// behind a reverse proxy, and a caller of Ration like any other. Package provider has all that it
// knows about the model APIs.
//
//   - proxy.go starts and stops it, and builds its handler and its upstream transport.
//   - upstream.go parses the upstreams; token.go and caller.go authenticate a request.
//   - exchange.go follows one request from its checks to the end of its response.
//   - refusal.go has the responses that the proxy sends in place of the upstream's.
//   - stream.go bounds the memory and the time that a request can hold.
//   - trace.go creates the spans.
package proxy

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/quotahttp"
	"github.com/ration/ration/internal/apikey"
	"github.com/ration/ration/internal/httpserver"
	"github.com/ration/ration/internal/periodic"
)

const (
	// MaxUpstreamTimeout is the time after which Transport itself ends a call that is not answered.
	MaxUpstreamTimeout = 10 * time.Minute

	probeInterval = time.Second
	probeUser     = "ration-proxy"

	connectTimeout = 10 * time.Second
	// idleConnectionTimeout is shorter than that of common load balancers, so that a call is rarely
	// sent on a connection that the upstream is closing.
	idleConnectionTimeout = 50 * time.Second
	maxIdleConnections    = 1024 // for each upstream
)

// Config has the settings of a proxy.
type Config struct {
	Addr string
	// MetricsAddr serves GET /metrics with no key and no TLS; empty for none.
	MetricsAddr      string
	TLS              *tls.Config // nil for plaintext
	Log              *slog.Logger
	MaxConnectionAge time.Duration        // zero for no limit
	TracerProvider   trace.TracerProvider // nil for no tracing

	// Quota is the client of Ration. Close it after [Proxy.Shutdown], which can queue charges.
	Quota     *client.Client
	Upstreams map[string]Upstream // by name
	// UpstreamTimeout is how long an upstream has to start its response.
	UpstreamTimeout time.Duration
	MaxBodyBytes    int64

	BackendKeys  apikey.Keys   // the zero value accepts none
	TokenSecrets []TokenSecret // empty to accept no access token
}

// Proxy is a running proxy.
type Proxy struct {
	config    Config
	metrics   *metrics
	tokens    tokenVerifier
	transport *http.Transport
	metered   http.RoundTripper // transport, behind quotahttp.Transport

	http, metricsHTTP *httpserver.Server
	listeners         *httpserver.Listeners
	addr, metricsAddr string
	tasks             *periodic.Group

	isRationAway  atomic.Bool
	bufferedBytes atomic.Int64 // of the request bodies in memory
	// exchanges is held for reading during each exchange, so that Shutdown can wait for their charges.
	exchanges    sync.RWMutex
	shutdownOnce sync.Once
}

// Start starts serving, even if Ration is unreachable. ctx bounds only the startup.
func Start(ctx context.Context, config Config) (*Proxy, error) {
	p := &Proxy{config: config, transport: newUpstreamTransport(config), listeners: httpserver.NewListeners(), tasks: periodic.NewGroup(ctx)}
	p.tokens.secrets = config.TokenSecrets
	p.metrics = newMetrics(config.Upstreams, &p.isRationAway)
	p.metered = quotahttp.Transport(config.Quota, exchangeTransport{tracingTransport{p.transport}})
	p.http = httpserver.New(p.newHandler(), httpserver.Config{TLS: config.TLS, Log: config.Log, MaxConnectionAge: config.MaxConnectionAge})
	p.metricsHTTP = httpserver.NewMetricsServer(p.metrics.handler, config.Log)
	p.probeRation(ctx)
	p.tasks.StartTask(probeInterval, p.probeRation)

	err := p.listeners.StartListener(ctx, "the proxy", config.Addr, &p.addr, p.http.Serve)
	if err == nil && config.MetricsAddr != "" {
		err = p.listeners.StartListener(ctx, "metrics", config.MetricsAddr, &p.metricsAddr, p.metricsHTTP.Serve)
	}
	if err != nil {
		p.Shutdown(ctx)
		return nil, err
	}
	return p, nil
}

// newHandler returns the handler of every request.
func (p *Proxy) newHandler() http.Handler {
	mux := http.NewServeMux()
	httpserver.RegisterHealthRoutes(mux, p.checkReady)
	mux.HandleFunc("GET /metrics", p.serveMetrics)
	mux.HandleFunc("GET /quota", p.serveQuota)
	mux.HandleFunc("/", p.serveExchange)
	return mux
}

// newUpstreamTransport returns the transport of every request to an upstream.
func newUpstreamTransport(config Config) *http.Transport {
	return &http.Transport{
		Proxy:                 http.ProxyFromEnvironment,
		DialContext:           (&net.Dialer{Timeout: connectTimeout}).DialContext,
		ForceAttemptHTTP2:     true,
		HTTP2:                 &http.HTTP2Config{SendPingTimeout: idleConnectionTimeout / 2},
		TLSHandshakeTimeout:   connectTimeout,
		ResponseHeaderTimeout: config.UpstreamTimeout,
		IdleConnTimeout:       idleConnectionTimeout,
		MaxIdleConnsPerHost:   maxIdleConnections,
		ReadBufferSize:        connectionBufferBytes,
		WriteBufferSize:       connectionBufferBytes,
		DisableCompression:    true, // A compressor delays events, and a decompressor doubles the memory of a stream.
	}
}

// probeRation updates isRationAway, and logs when it changes. An overloaded Ration is not away,
// because taking every proxy out of service would turn its overload into an outage.
func (p *Proxy) probeRation(ctx context.Context) {
	_, err := p.config.Quota.Status(addUnsampledParent(ctx), probeUser, nil)
	isAway := err != nil && status.Code(err) != codes.ResourceExhausted
	switch {
	case ctx.Err() != nil || p.isRationAway.Swap(isAway) == isAway:
	case isAway:
		p.config.Log.ErrorContext(ctx, "Ration cannot check calls, so the proxy refuses them", "error", err)
	default:
		p.config.Log.InfoContext(ctx, "Ration can check calls again")
	}
}

// checkReady returns why the proxy should get no calls, or nil. Anyone can read the error.
func (p *Proxy) checkReady() error {
	switch {
	case p.http.IsDraining():
		return errors.New("the proxy is shutting down")
	case p.isRationAway.Load():
		return errors.New("Ration cannot check calls: see the proxy's log")
	default:
		return nil
	}
}

// GetAddr returns the bound address of the proxy.
func (p *Proxy) GetAddr() string { return p.addr }

// GetMetricsAddr returns the bound address that serves only metrics, or "" if there is none.
func (p *Proxy) GetMetricsAddr() string { return p.metricsAddr }

// GetListenerErrors returns a channel that receives the error of the first listener that fails.
func (p *Proxy) GetListenerErrors() <-chan error { return p.listeners.GetErrors() }

// Drain makes the readiness check fail while calls are still served.
func (p *Proxy) Drain() { p.http.Drain() }

// Shutdown waits for the calls in progress. When ctx ends it interrupts them, and still waits
// until each has sent or queued its charge.
func (p *Proxy) Shutdown(ctx context.Context) {
	p.shutdownOnce.Do(func() {
		p.Drain()
		p.http.Shutdown(ctx)
		p.exchanges.Lock() // It is never unlocked, so no further exchange starts.
		p.metricsHTTP.Shutdown(ctx)
		p.listeners.WaitForExit()
		p.tasks.Stop()
		p.transport.CloseIdleConnections()
	})
}
