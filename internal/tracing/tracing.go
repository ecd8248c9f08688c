// Package tracing configures the export of spans by OTLP from the standard OTEL_ variables. The SDK
// reads most of them. This package decides whether to export at all, and by which protocol.
package tracing

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"
)

const (
	// flushTimeout bounds how long an unreachable collector delays the exit of the process.
	flushTimeout = 3 * time.Second
	// errorLogInterval is the minimum time between two logged errors of the SDK.
	errorLogInterval = time.Minute
)

// StartExport returns a provider that exports the spans of serviceName, and a function that flushes
// and stops it. The provider is nil unless the variables name an endpoint.
//
// An invalid variable is logged and disables tracing. It does not stop the process, because a
// platform often sets these variables for all its services.
func StartExport(ctx context.Context, serviceName string, log *slog.Logger) (_ trace.TracerProvider, stop func()) {
	protocol, err := selectProtocol()
	var exporter sdktrace.SpanExporter
	if protocol != "" {
		otel.SetLogger(logr.FromSlogHandler(log.Handler()))
		otel.SetErrorHandler(newErrorHandler(log))
		exporter, err = newExporter(ctx, protocol)
	}
	if err != nil {
		log.ErrorContext(ctx, "tracing is disabled", "error", err)
	}
	if err != nil || exporter == nil {
		return nil, func() {}
	}
	provider := sdktrace.NewTracerProvider(sdktrace.WithBatcher(exporter), sdktrace.WithResource(newResource(ctx, serviceName)))
	log.InfoContext(ctx, "exporting traces", "service", serviceName, "protocol", protocol)
	return provider, func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), flushTimeout)
		defer cancel()
		if err := provider.Shutdown(ctx); err != nil {
			log.WarnContext(ctx, "the last spans were not exported", "error", err)
		}
	}
}

// selectProtocol returns the OTLP protocol that the variables ask for, or "" for no export.
func selectProtocol() (string, error) {
	exporters := strings.Fields(strings.ToLower(strings.ReplaceAll(os.Getenv("OTEL_TRACES_EXPORTER"), ",", " ")))
	endpointName, endpoint := findExporterVariable("ENDPOINT")
	switch {
	case strings.EqualFold(strings.TrimSpace(os.Getenv("OTEL_SDK_DISABLED")), "true"), slices.Contains(exporters, "none"):
		return "", nil
	case len(exporters) > 0 && !slices.Contains(exporters, "otlp"):
		return "", fmt.Errorf("OTEL_TRACES_EXPORTER is %q: give otlp or none", strings.Join(exporters, ","))
	case len(exporters) > 0 && endpoint == "":
		return "", errors.New("OTEL_TRACES_EXPORTER is otlp, but there is no default endpoint: set OTEL_EXPORTER_OTLP_ENDPOINT")
	case endpoint == "":
		return "", nil
	}
	// The SDK would replace an invalid endpoint with localhost. The value is not quoted, because it can have a password.
	if u, err := url.Parse(endpoint); err != nil || u.Hostname() == "" || u.Scheme != "http" && u.Scheme != "https" {
		return "", fmt.Errorf("%s is not an http or https URL, such as http://collector:4318", endpointName)
	}
	switch name, protocol := findExporterVariable("PROTOCOL"); strings.ToLower(protocol) {
	case "":
		return "http/protobuf", nil
	case "grpc", "http/protobuf", "http/json":
		return strings.ToLower(protocol), nil
	default:
		return "", fmt.Errorf("%s is %q: give grpc, http/protobuf or http/json", name, protocol)
	}
}

// findExporterVariable returns the variable for traces that ends in suffix, or else the one for all signals.
func findExporterVariable(suffix string) (name, value string) {
	for _, prefix := range []string{"OTEL_EXPORTER_OTLP_TRACES_", "OTEL_EXPORTER_OTLP_"} {
		if value := strings.TrimSpace(os.Getenv(prefix + suffix)); value != "" {
			return prefix + suffix, value
		}
	}
	return "", ""
}

func newExporter(ctx context.Context, protocol string) (sdktrace.SpanExporter, error) {
	switch protocol {
	case "grpc":
		return otlptracegrpc.New(ctx)
	case "http/json":
		return otlptracehttp.New(ctx, otlptracehttp.WithEncoding(otlptracehttp.EncodingJSON))
	default:
		return otlptracehttp.New(ctx)
	}
}

// newResource describes the process. It omits the command line, which can contain keys.
func newResource(ctx context.Context, serviceName string) *resource.Resource {
	version := "(devel)"
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		version = info.Main.Version
	}
	described, err := resource.New(ctx, resource.WithAttributes(semconv.ServiceName(serviceName), semconv.ServiceVersion(version)),
		resource.WithHost(), resource.WithTelemetrySDK(), resource.WithFromEnv())
	if err != nil {
		otel.Handle(err) // described still has every valid attribute.
	}
	return described
}

// newErrorHandler logs at most one error in each errorLogInterval, because every batch of spans
// fails while the collector is unreachable.
func newErrorHandler(log *slog.Logger) otel.ErrorHandlerFunc {
	var loggedAt atomic.Pointer[time.Time]
	return func(err error) {
		if last := loggedAt.Load(); (last == nil || time.Since(*last) >= errorLogInterval) && loggedAt.CompareAndSwap(last, new(time.Now())) {
			log.Warn("tracing failed", "error", err)
		}
	}
}
