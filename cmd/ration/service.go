package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

// heapFloorBytes is the size of a heap ballast. The live heap is a few megabytes, so the
// garbage collector would otherwise run almost continuously. It counts the ballast, whose
// pages are never touched and use no memory. A higher GOGC would also multiply the peak heap.
const heapFloorBytes = 56 << 20

// service is a running replica or proxy.
type service interface {
	GetListenerErrors() <-chan error
	Drain()
	Shutdown(context.Context)
}

// shutdownFlag is --shutdown-timeout, for every command that runs a service.
type shutdownFlag struct {
	ShutdownTimeout time.Duration `default:"20s" help:"How long calls in progress may take after SIGTERM or Ctrl-C."`
}

// runService calls whileServing in a goroutine. When ctx ends or a listener fails, it waits for
// whileServing to return, then shuts s down gracefully.
func (f *shutdownFlag) runService(ctx context.Context, s service, log *slog.Logger, whileServing func(context.Context)) (err error) {
	defer runtime.KeepAlive(make([]byte, heapFloorBytes))
	running, stop := context.WithCancel(ctx)
	var work sync.WaitGroup
	work.Go(func() { whileServing(running) })
	select {
	case <-ctx.Done():
	case err = <-s.GetListenerErrors():
	}
	stop()
	work.Wait()

	log.Info("shutting down")
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), f.ShutdownTimeout)
	defer cancel()
	s.Shutdown(ctx)
	return err
}

// listenerFlags are the flags that serve and proxy share.
type listenerFlags struct {
	TLSCert   string `placeholder:"FILE" help:"The certificate chain, in PEM. It is read again whenever it changes."`
	TLSKey    string `placeholder:"FILE" help:"The certificate's private key, in PEM."`
	Plaintext bool   `help:"Serve beyond loopback with no TLS, where a mesh or a load balancer encrypts."`

	MetricsAddr      string        `placeholder:"HOST:PORT" help:"Also serve /metrics here, with no key and no TLS."`
	DrainDelay       time.Duration `default:"5s" help:"How long to keep serving after SIGTERM while not ready, so that load balancers notice."`
	MaxConnectionAge time.Duration `default:"3m" help:"Ask a client to reconnect after this long, so that it finds new replicas. 0 means never."`
}

// Validate checks the flags that the parser accepts with any value of their type.
func (f *listenerFlags) Validate() error {
	if f.DrainDelay < 0 || f.MaxConnectionAge < 0 {
		return errors.New("--drain-delay and --max-connection-age must not be negative")
	}
	if f.MetricsAddr != "" {
		return checkAddr("--metrics-addr", f.MetricsAddr)
	}
	return nil
}

// loadTLS returns the TLS configuration and the reloader of its certificate, or nothing for
// plaintext. exposedAddr is a listen flag and its value that is not a loopback address, or "".
func (f *listenerFlags) loadTLS(exposedAddr string) (*tls.Config, []*fileReloader, error) {
	switch hasTLS := f.TLSCert != ""; {
	case hasTLS != (f.TLSKey != ""):
		return nil, nil, errors.New("--tls-cert and --tls-key go together")
	case hasTLS && f.Plaintext:
		return nil, nil, errors.New("--plaintext does not go with --tls-cert")
	case !hasTLS && exposedAddr != "" && !f.Plaintext:
		return nil, nil, fmt.Errorf("%s is beyond loopback, where keys would travel in the clear: give --tls-cert and --tls-key, or --plaintext", exposedAddr)
	case !hasTLS:
		return nil, nil, nil
	}
	var current atomic.Pointer[tls.Certificate]
	reloader := &fileReloader{setting: "TLS certificate", paths: []string{f.TLSCert, f.TLSKey}, apply: func(contents [][]byte) error {
		certificate, err := tls.X509KeyPair(contents[0], contents[1])
		if err == nil {
			current.Store(&certificate)
		}
		return err
	}}
	if _, err := reloader.loadFiles(); err != nil {
		return nil, nil, fmt.Errorf("--tls-cert and --tls-key: %w", err)
	}
	return &tls.Config{GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return current.Load(), nil }}, []*fileReloader{reloader}, nil
}

// watchThenDrain reloads files until running ends. If ctx has ended too, which means that no
// listener has failed, it then drains s for --drain-delay.
func (f *listenerFlags) watchThenDrain(ctx, running context.Context, s service, log *slog.Logger, hangups <-chan os.Signal, reloaders []*fileReloader) {
	watchFiles(running, log, hangups, reloaders)
	if ctx.Err() != nil {
		s.Drain()
		log.Info("draining", "delay", f.DrainDelay.String())
		time.Sleep(f.DrainDelay)
	}
}
