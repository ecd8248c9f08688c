// Package httpapi is the HTTP transport. It serves the gRPC services as JSON by calling
// their handlers in process, so a new RPC needs no code here. It also serves the health
// checks, the metrics, the dashboard and the OpenAPI document.
package httpapi

import (
	"crypto/tls"
	_ "embed"
	"log/slog"
	"net/http"
	"time"

	"github.com/ration/ration/internal/apikey"
	"github.com/ration/ration/internal/httpserver"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/server/internal/dashboard"
	"github.com/ration/ration/server/internal/grpcapi"
)

// openAPIDocument is written by `make generate`, with tools/protoc-gen-openapi.
//
//go:embed openapi.json
var openAPIDocument []byte

// Config has the settings of a [Server].
type Config struct {
	Keys apikey.Keys
	TLS  *tls.Config // nil for plaintext
	Log  *slog.Logger
	// Metrics serves GET /metrics to requests that have any valid key.
	Metrics http.Handler
	// CheckReady returns why calls cannot be served now. /readyz shows the error without a key.
	CheckReady func() error
	// MaxConnectionAge is the age after which a connection is closed with its next response; zero for never.
	MaxConnectionAge time.Duration
}

// Server serves HTTP. It is a [google.golang.org/grpc.ServiceRegistrar].
type Server struct {
	*httpserver.Server
	config Config
	mux    *http.ServeMux
}

// New returns a server that has no RPCs until [Server.RegisterService] is called.
func New(config Config) *Server {
	s := &Server{config: config, mux: http.NewServeMux()}
	s.Server = httpserver.New(rejectCrossSite(s.mux, config.Keys.IsOpen()), httpserver.Config{
		TLS: config.TLS, Log: config.Log, MaxConnectionAge: config.MaxConnectionAge, HandlerTime: quota.MaxWait,
	})
	s.mux.HandleFunc("/v1/", func(w http.ResponseWriter, _ *http.Request) { writeError(w, errNoSuchCall) })
	httpserver.RegisterHealthRoutes(s.mux, config.CheckReady)
	s.mux.HandleFunc("GET /metrics", s.serveMetrics)
	s.mux.HandleFunc("GET /openapi.json", func(w http.ResponseWriter, _ *http.Request) { writeJSON(w, http.StatusOK, openAPIDocument) })
	dashboard.RegisterRoutes(s.mux)
	return s
}

func (s *Server) serveMetrics(w http.ResponseWriter, r *http.Request) {
	if _, err := grpcapi.Authenticate(s.config.Keys, r.Header.Get("Authorization")); err != nil {
		writeError(w, err)
		return
	}
	s.config.Metrics.ServeHTTP(w, r)
}
