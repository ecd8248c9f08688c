// Package server runs one replica of Ration. [Start] connects the store, the engine, the
// background tasks and the gRPC and HTTP transports, and [Server.Shutdown] stops them in
// the reverse order.
package server

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthv1 "google.golang.org/grpc/health/grpc_health_v1"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/alert"
	"github.com/ration/ration/internal/apikey"
	"github.com/ration/ration/internal/engine"
	"github.com/ration/ration/internal/httpserver"
	"github.com/ration/ration/internal/periodic"
	"github.com/ration/ration/internal/report"
	"github.com/ration/ration/internal/retention"
	"github.com/ration/ration/internal/scan"
	"github.com/ration/ration/internal/store"
	"github.com/ration/ration/server/internal/grpcapi"
	"github.com/ration/ration/server/internal/httpapi"
	"github.com/ration/ration/server/internal/metrics"
)

const (
	// healthInterval bounds how long the gRPC health service lags behind /readyz.
	healthInterval = 100 * time.Millisecond
	// fsyncInterval bounds how long a reload of Postgres's settings or a failover goes undetected.
	fsyncInterval = time.Minute
)

// Config has the settings of a replica.
type Config struct {
	DatabaseURL string
	Schema      string // empty for "ration"; it must be migrated
	GRPCAddr    string
	HTTPAddr    string // empty for no HTTP
	Keys        apikey.Keys
	TLS         *tls.Config    // nil for plaintext
	Log         *slog.Logger   // nil for the default
	Webhook     *alert.Webhook // nil to only log alerts

	// MetricsAddr serves GET /metrics with no key and no TLS; empty for none.
	MetricsAddr string
	// MaxConnectionAge is the age after which a client is asked to reconnect; zero for never.
	MaxConnectionAge time.Duration
	// Retention is how long the history is kept, at least a day; zero for ever.
	Retention time.Duration
	// TracerProvider creates the spans of QuotaService; nil for no tracing.
	TracerProvider trace.TracerProvider
}

// Server is a running replica.
type Server struct {
	log      *slog.Logger
	store    *store.Store
	engine   *engine.Engine
	reporter *report.Reporter
	jobs     *scan.Runner
	metrics  *metrics.Metrics
	tasks    *periodic.Group

	quota       *grpcapi.Quota
	health      *health.Server
	grpc        *grpc.Server
	http        *httpapi.Server
	metricsHTTP *httpserver.Server

	grpcAddr, httpAddr, metricsAddr string
	listeners                       *httpserver.Listeners

	wasFsyncOff  bool // at the last checkFsync
	isDraining   atomic.Bool
	cancel       context.CancelFunc // stops the notifier, and the health and reflection streams
	running      sync.WaitGroup
	shutdownOnce sync.Once
}

// Start connects to the database and starts serving. ctx bounds only the startup.
func Start(ctx context.Context, config Config) (_ *Server, err error) {
	if config.Retention != 0 {
		if err := retention.CheckPeriod(config.Retention); err != nil {
			return nil, err
		}
	}
	log := cmp.Or(config.Log, slog.Default())
	s := &Server{log: log, metrics: metrics.New(), health: health.NewServer(), listeners: httpserver.NewListeners()}
	if s.store, err = store.Open(ctx, config.DatabaseURL, config.Schema); err != nil {
		return nil, err
	}
	s.reporter, s.jobs = report.New(s.store, log), scan.NewRunner(s.store)
	countCalls := func(outcome engine.Outcome) { s.jobs.CountCalls(len(outcome.Jobs)) }
	if err = s.store.CheckSchema(ctx); err == nil {
		s.engine, err = engine.Start(ctx, s.store, log, s.reporter.ObserveBatch, s.metrics.ObserveBatch, countCalls)
	}
	if err != nil {
		s.store.Close()
		return nil, err
	}
	s.metrics.RegisterEngine(s.engine)
	s.metrics.RegisterRollup(s.reporter.GetRollupLag)

	runCtx, cancel := context.WithCancel(context.Background())
	s.tasks, s.cancel = periodic.NewGroup(runCtx), cancel
	s.reporter.Start(ctx)
	s.checkFsync(ctx)
	s.tasks.StartTask(fsyncInterval, s.checkFsync)
	s.updateHealth(ctx)
	s.tasks.StartTask(healthInterval, s.updateHealth)
	notifier := &alert.Notifier{Store: s.store, Log: log, Webhook: config.Webhook, CountPosts: s.metrics.CountPosts}
	s.running.Go(func() { notifier.Run(runCtx) })

	if err = s.startTransports(ctx, config, runCtx.Done()); err != nil {
		s.Shutdown(ctx)
		return nil, err
	}
	if config.Retention != 0 {
		(&retention.Scheduler{Period: config.Retention, Store: s.store, Runner: s.jobs, Log: log}).Start(s.tasks)
	}
	return s, nil
}

func (s *Server) startTransports(ctx context.Context, config Config, stopping <-chan struct{}) (err error) {
	s.grpc = grpcapi.NewServer(config.Keys, config.TLS, config.MaxConnectionAge, s.log, stopping)
	s.http = httpapi.New(httpapi.Config{
		Keys: config.Keys, TLS: config.TLS, Log: s.log, Metrics: s.metrics.NewHandler(),
		CheckReady: s.checkReady, MaxConnectionAge: config.MaxConnectionAge,
	})
	s.metricsHTTP = httpserver.NewMetricsServer(s.metrics.NewHandler(), s.log)
	s.quota = grpcapi.NewQuota(s.engine)
	s.quota.SetTracerProvider(config.TracerProvider)
	admin := grpcapi.NewAdmin(s.store, s.engine, s.reporter, s.jobs, grpcapi.Endpoint{
		GetGRPCAddr: s.GetGRPCAddr, HasTLS: config.TLS != nil, IsKeyless: config.Keys.IsOpen(),
	})
	for _, transport := range []grpc.ServiceRegistrar{s.grpc, s.http} {
		rationv1.RegisterQuotaServiceServer(transport, s.quota)
		rationv1.RegisterAdminServiceServer(transport, admin)
	}
	healthv1.RegisterHealthServer(s.grpc, s.health)

	err = s.listeners.StartListener(ctx, "gRPC", config.GRPCAddr, &s.grpcAddr, s.grpc.Serve)
	if err == nil && config.HTTPAddr != "" {
		err = s.listeners.StartListener(ctx, "HTTP", config.HTTPAddr, &s.httpAddr, s.http.Serve)
	}
	if err == nil && config.MetricsAddr != "" {
		err = s.listeners.StartListener(ctx, "metrics", config.MetricsAddr, &s.metricsAddr, s.metricsHTTP.Serve)
	}
	return err
}

// GetGRPCAddr returns the bound address of gRPC.
func (s *Server) GetGRPCAddr() string { return s.grpcAddr }

// GetHTTPAddr returns the bound address of HTTP, or "" if there is none.
func (s *Server) GetHTTPAddr() string { return s.httpAddr }

// GetMetricsAddr returns the bound address that serves only metrics, or "" if there is none.
func (s *Server) GetMetricsAddr() string { return s.metricsAddr }

// GetStore returns the replica's store, for tests.
func (s *Server) GetStore() *store.Store { return s.store }

// GetEngine returns the replica's engine, for tests.
func (s *Server) GetEngine() *engine.Engine { return s.engine }

// GetListenerErrors returns a channel that receives the error of the first listener that fails.
func (s *Server) GetListenerErrors() <-chan error { return s.listeners.GetErrors() }

// Drain makes the readiness checks fail while calls are still served. Call it long enough
// before [Server.Shutdown] for load balancers to stop sending new connections.
func (s *Server) Drain() {
	s.isDraining.Store(true)
	s.http.Drain()
	s.health.Shutdown()
}

// Shutdown asks clients to reconnect, and answers the calls in progress. When ctx ends it
// closes the remaining connections, but still finishes a batch that has started.
func (s *Server) Shutdown(ctx context.Context) {
	s.shutdownOnce.Do(func() {
		s.Drain()
		s.cancel()
		s.quota.Drain()
		defer context.AfterFunc(ctx, s.grpc.Stop)()
		s.running.Go(s.tasks.Stop)
		s.running.Go(func() { s.http.Shutdown(ctx) })
		s.running.Go(func() { s.metricsHTTP.Shutdown(ctx) })
		s.grpc.GracefulStop()
		s.running.Wait()
		s.listeners.WaitForExit()
		s.engine.Close()
		s.reporter.Close()
		s.store.Close()
	})
}

// checkReady returns why the replica should get no calls, or nil.
func (s *Server) checkReady() error {
	if s.isDraining.Load() {
		return errors.New("the server is shutting down")
	}
	return s.engine.CheckReady()
}

func (s *Server) updateHealth(context.Context) {
	status := healthv1.HealthCheckResponse_NOT_SERVING
	if s.checkReady() == nil {
		status = healthv1.HealthCheckResponse_SERVING
	}
	s.health.SetServingStatus("", status)
	s.health.SetServingStatus(rationv1.QuotaService_ServiceDesc.ServiceName, status)
}

// checkFsync updates the metric of Postgres's fsync setting, and logs when it becomes off.
// That is only a warning, because some hosted services are durable without fsync.
func (s *Server) checkFsync(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, fsyncInterval)
	defer cancel()
	isEnabled, err := s.store.IsFsyncEnabled(ctx)
	if err != nil {
		return // The engine reports outages.
	}
	s.metrics.SetFsync(isEnabled)
	if !isEnabled && !s.wasFsyncOff {
		s.log.WarnContext(ctx, "Postgres has fsync=off: unless its storage is durable without fsync, a power failure can lose acknowledged calls")
	}
	s.wasFsyncOff = !isEnabled
}
