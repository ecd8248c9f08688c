// Package httpserver has what the HTTP servers of a replica and of the proxy share: TLS, the
// bounds on a slow client, the health and metrics endpoints, draining and shutdown.
package httpserver

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"
)

// These constants bound the resources that a slow client can hold.
const (
	ReadTimeout  = 30 * time.Second // for a whole request
	WriteTimeout = 30 * time.Second // for a response, or for one part of a stream

	headerTimeout = 10 * time.Second
	// idleTimeout is longer than that of common clients and load balancers, so that they
	// close first and never send a request on a connection that is being closed.
	idleTimeout    = 11 * time.Minute
	maxHeaderBytes = 64 << 10
)

// Config has the settings of a [Server].
type Config struct {
	TLS *tls.Config // nil for plaintext
	Log *slog.Logger
	// MaxConnectionAge is the age after which a connection is closed with its next response; zero for never.
	MaxConnectionAge time.Duration
	// HandlerTime is how long a handler may take before it responds, unless it sets its own write deadline.
	HandlerTime time.Duration
}

// Server serves one handler.
type Server struct {
	config     Config
	http       *http.Server
	isDraining atomic.Bool
}

type acceptedAtKey struct{}

// New returns a server that does not listen until [Server.Serve] is called.
func New(handler http.Handler, config Config) *Server {
	s := &Server{config: config}
	s.http = &http.Server{
		Handler: s.limitConnectionAge(handler),
		ConnContext: func(ctx context.Context, _ net.Conn) context.Context {
			return context.WithValue(ctx, acceptedAtKey{}, time.Now())
		},
		TLSConfig:         config.TLS.Clone(),
		ReadHeaderTimeout: headerTimeout,
		ReadTimeout:       ReadTimeout,
		WriteTimeout:      ReadTimeout + config.HandlerTime + WriteTimeout,
		IdleTimeout:       idleTimeout,
		MaxHeaderBytes:    maxHeaderBytes,
		ErrorLog:          slog.NewLogLogger(config.Log.Handler(), slog.LevelWarn),
	}
	return s
}

// limitConnectionAge closes a connection after a response once it is older than
// MaxConnectionAge, or the server is draining. Closing an idle connection instead would
// race with the client's next request. Over HTTP/2, net/http sends the header as GOAWAY.
func (s *Server) limitConnectionAge(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		acceptedAt, _ := r.Context().Value(acceptedAtKey{}).(time.Time)
		if maxAge := s.config.MaxConnectionAge; s.isDraining.Load() || maxAge > 0 && time.Since(acceptedAt) > maxAge {
			w.Header().Set("Connection", "close")
		}
		next.ServeHTTP(w, r)
	})
}

// Serve answers requests until [Server.Shutdown], and then returns nil.
func (s *Server) Serve(listener net.Listener) (err error) {
	if s.config.TLS != nil {
		err = s.http.ServeTLS(listener, "", "")
	} else {
		err = s.http.Serve(listener)
	}
	if errors.Is(err, http.ErrServerClosed) {
		return nil
	}
	return err
}

// Drain makes every further response close its connection, so that clients reconnect
// through their load balancer.
func (s *Server) Drain() { s.isDraining.Store(true) }

// IsDraining reports whether [Server.Drain] has been called.
func (s *Server) IsDraining() bool { return s.isDraining.Load() }

// Shutdown waits for the requests in progress, and closes their connections when ctx ends.
func (s *Server) Shutdown(ctx context.Context) {
	if s.http.Shutdown(ctx) != nil {
		_ = s.http.Close() // It can fail only to close the listener, which is already closed.
	}
}

// Listeners runs the accept loops of a process. Its zero value is not usable.
type Listeners struct {
	running     sync.WaitGroup
	serveErrors chan error
}

// NewListeners returns an empty set of listeners.
func NewListeners() *Listeners { return &Listeners{serveErrors: make(chan error, 1)} }

// StartListener listens on addr, stores the bound address in boundAddr, and calls serve in the background.
func (l *Listeners) StartListener(ctx context.Context, name, addr string, boundAddr *string, serve func(net.Listener) error) error {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", addr)
	if err != nil {
		return fmt.Errorf("serve %s: %w", name, err)
	}
	*boundAddr = listener.Addr().String()
	l.running.Go(func() {
		if err := serve(listener); err != nil {
			select {
			case l.serveErrors <- fmt.Errorf("serve %s: %w", name, err):
			default: // The first error already stops the process.
			}
		}
	})
	return nil
}

// GetErrors returns a channel that receives the error of the first listener that fails.
func (l *Listeners) GetErrors() <-chan error { return l.serveErrors }

// WaitForExit returns once every serve function has returned.
func (l *Listeners) WaitForExit() { l.running.Wait() }
