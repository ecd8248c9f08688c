package main

import (
	"context"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	collectorv1 "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/tracing"
)

// otlpReceiver accepts OTLP over both gRPC and HTTP at url.
type otlpReceiver struct {
	collectorv1.UnimplementedTraceServiceServer
	url string

	mu       sync.Mutex
	received collectorv1.ExportTraceServiceRequest
}

func startOTLPReceiver(t *testing.T) *otlpReceiver {
	t.Helper()
	receiver, grpcServer := &otlpReceiver{}, grpc.NewServer()
	collectorv1.RegisterTraceServiceServer(grpcServer, receiver)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/v1/traces" {
			grpcServer.ServeHTTP(w, r)
			return
		}
		request := &collectorv1.ExportTraceServiceRequest{}
		if body, _ := io.ReadAll(r.Body); proto.Unmarshal(body, request) == nil {
			_, _ = receiver.Export(r.Context(), request)
		}
	}))
	server.Config.Protocols = new(http.Protocols)
	server.Config.Protocols.SetHTTP1(true)
	server.Config.Protocols.SetUnencryptedHTTP2(true)
	server.Start()
	t.Cleanup(server.Close)
	receiver.url = server.URL
	return receiver
}

func (r *otlpReceiver) Export(_ context.Context, request *collectorv1.ExportTraceServiceRequest) (*collectorv1.ExportTraceServiceResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	proto.Merge(&r.received, request)
	return &collectorv1.ExportTraceServiceResponse{}, nil
}

// listSpans returns the sorted "service: name" of the spans of each trace, and all that was received as protobuf.
func (r *otlpReceiver) listSpans() (namesByTraceID map[string][]string, encoded []byte) {
	r.mu.Lock()
	defer r.mu.Unlock()
	namesByTraceID = map[string][]string{}
	for _, resourceSpans := range r.received.GetResourceSpans() {
		var service string
		for _, attribute := range resourceSpans.GetResource().GetAttributes() {
			if attribute.GetKey() == "service.name" {
				service = attribute.GetValue().GetStringValue()
			}
		}
		for _, scopeSpans := range resourceSpans.GetScopeSpans() {
			for _, span := range scopeSpans.GetSpans() {
				traceID := hex.EncodeToString(span.GetTraceId())
				namesByTraceID[traceID] = append(namesByTraceID[traceID], service+": "+strings.TrimPrefix(span.GetName(), "ration.v1.QuotaService/"))
				slices.Sort(namesByTraceID[traceID])
			}
		}
	}
	encoded, _ = proto.Marshal(&r.received)
	return namesByTraceID, encoded
}

// Every key, prompt, user and label in this test contains the word "private".
func TestServerAndProxyExportTraces(t *testing.T) {
	t.Parallel()
	const backendKey, secret = "private-backend-key", "private-token-secret-of-32-bytes"
	receiver := startOTLPReceiver(t)
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if headers := fmt.Sprint(r.Header); strings.Contains(headers, "Trace") || strings.Contains(headers, "Baggage") {
			t.Errorf("the upstream got the headers %s", headers)
		}
		switch body, _ := io.ReadAll(r.Body); {
		case strings.Contains(string(body), "reject"):
			http.Error(w, r.Header.Get("Authorization")+string(body), http.StatusBadRequest)
		case strings.Contains(string(body), "abort"):
			conn, _, _ := http.NewResponseController(w).Hijack()
			fmt.Fprint(conn, "private-invalid-status-line\r\n") // The transport's error quotes it.
			conn.Close()
		default:
			fmt.Fprint(w, `{"choices":[{"message":{"content":"private reply"}}],"usage":{"prompt_tokens":10,"completion_tokens":5}}`)
		}
	}))
	t.Cleanup(upstream.Close)
	// With this delay, only the flush at shutdown exports anything.
	variables := []string{"OTEL_EXPORTER_OTLP_ENDPOINT=" + receiver.url, "OTEL_BSP_SCHEDULE_DELAY=3600000"}

	policy := writeFile(t, "policy.yaml", "limits: {calls: {per: user, unit: requests, window: lifetime, max: 99}}")
	cmd := newRationCommand("dev", "--json", "--policy", policy, "--database-url", pgtest.NewDatabase(t))
	cmd.Env = slices.Concat(cmd.Environ(), variables, []string{"OTEL_EXPORTER_OTLP_PROTOCOL=grpc"})
	dev := startProcess(t, cmd)
	addrFlags := dev.waitForShell().flags

	var token accessToken
	requireNoError(t, json.Unmarshal([]byte(shell{t: t}.assertCommand(0, "", "proxy", "token", "--json", "--token-secret", secret, "--user=private-user", "--until=2999-01")), &token))
	// sendCalls starts a proxy with sampler, sends each call as {trace id, key, prompt, labels}, and stops the proxy.
	sendCalls := func(sampler string, calls ...[4]string) {
		cmd := newRationCommand(append(addrFlags, "--json", "--listen=127.0.0.1:0", "--timeout=1m", "--key=private-caller-key", "--token-secret", secret,
			"--backend-keys=app:"+backendKey, "--upstream=openai="+upstream.URL, "--upstream-keys=openai:private-upstream-key")...)
		cmd.Args = slices.Insert(cmd.Args, 1, "proxy")
		cmd.Env = slices.Concat(cmd.Environ(), variables, []string{"OTEL_TRACES_SAMPLER=" + sampler, "OTEL_TRACES_SAMPLER_ARG=1e-12"})
		p := startCommand(t, cmd)
		var info devProxyInfo
		requireNoError(t, json.Unmarshal([]byte(p.waitForLine(`"proxy_addr"`)), &info))
		for _, call := range calls {
			request, err := http.NewRequest(http.MethodPost, "http://"+info.ProxyAddr+"/openai/v1/chat/completions?key="+call[1],
				strings.NewReader(`{"model": "private-model", "messages": [{"role": "user", "content": "private `+call[2]+`"}]}`))
			requireNoError(t, err)
			request.Header = http.Header{
				"Authorization": {"Bearer " + call[1]}, "Ration-User": {"private-user"}, "Ration-Labels": {call[3]}, "Content-Type": {"application/json"},
				"Traceparent": {"00-" + expandTraceID(call[0]) + "-00f067aa0ba902b7-01"}, "Baggage": {"note=private"},
			}
			if call[1] != backendKey {
				request.Header.Set("Tracestate", "vendor=private")
			}
			response, err := http.DefaultClient.Do(request)
			requireNoError(t, err)
			requireNoError(t, response.Body.Close())
		}
		p.stopWithSignal(syscall.SIGTERM)
	}
	sendCalls("parentbased_always_on", [4]string{"a", backendKey, "prompt", "org=private"}, [4]string{"b", token.Token, "prompt"},
		[4]string{"c", backendKey, "reject"}, [4]string{"d", backendKey, "abort"}, [4]string{"e", backendKey, "prompt", "private" + strings.Repeat("x", 300) + "=1"},
		[4]string{"f", "private-wrong-key", "prompt"})
	sendCalls("parentbased_traceidratio", [4]string{"1", backendKey, "prompt"}, [4]string{"2", token.Token, "prompt"})
	sendCalls("traceidratio", [4]string{"3", token.Token, "prompt"})
	dev.stopWithSignal(syscall.SIGTERM)

	const settled = "ration-proxy: Reserve, ration-proxy: Settle, ration-proxy: proxy, ration-proxy: upstream, ration: Reserve, ration: Settle, ration: batch, ration: batch"
	expected := map[string]string{
		"a": settled, "b": settled, "1": settled, "d": settled, "e": "ration-proxy: Reserve, ration-proxy: proxy, ration: Reserve",
		"c": "ration-proxy: Refund, ration-proxy: Reserve, ration-proxy: proxy, ration-proxy: upstream, ration: Refund, ration: Reserve, ration: batch, ration: batch",
	}
	traces, encoded := receiver.listSpans()
	for digit, names := range expected {
		if actual := strings.Join(traces[expandTraceID(digit)], ", "); actual != names {
			t.Errorf("trace %s has %q, expected %q", digit, actual, names)
		}
		delete(traces, expandTraceID(digit))
	}
	if len(traces) > 0 {
		t.Errorf("a wrong key, a token or the readiness probe created the traces %v", traces)
	}
	if strings.Contains(string(encoded), "private") || strings.Contains(string(encoded), token.Token) {
		t.Errorf("the export has a key or a text of the caller's: %q", encoded)
	}
}

// expandTraceID returns a trace id whose low half is zero, which a sampler with any positive ratio selects.
func expandTraceID(digit string) string { return digit + strings.Repeat("0", 31) }

func TestTracingIsOffWithoutAValidEndpoint(t *testing.T) {
	endpoint := "OTEL_EXPORTER_OTLP_ENDPOINT=" + startOTLPReceiver(t).url
	for _, c := range [][2]string{ // variables, and the expected log
		{"", ""},
		{"OTEL_SERVICE_NAME=quota OTEL_EXPORTER_OTLP_PROTOCOL=grpc", ""},
		{endpoint + " OTEL_SDK_DISABLED=TRUE", ""},
		{endpoint + " OTEL_TRACES_EXPORTER=None", ""},
		{endpoint + " OTEL_TRACES_EXPORTER=zipkin", "give otlp or none"},
		{endpoint + " OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=udp", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL is"},
		{endpoint + " OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=http://", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT is not"},
		{strings.Replace(endpoint, "http://", "", 1), "OTEL_EXPORTER_OTLP_ENDPOINT is not"},
		{"OTEL_TRACES_EXPORTER=otlp", "no default endpoint"},
	} {
		t.Run(c[1], func(t *testing.T) {
			for variable := range strings.FieldsSeq(c[0]) {
				name, value, _ := strings.Cut(variable, "=")
				t.Setenv(name, value)
			}
			var log strings.Builder
			provider, stop := tracing.StartExport(t.Context(), "ration", slog.New(slog.NewTextHandler(&log, nil)))
			stop()
			if provider != nil || !strings.Contains(log.String(), c[1]) || c[1] == "" && log.Len() > 0 {
				t.Errorf("%s: the provider is %v and the log is %q, expected nil and %q", c[0], provider, log.String(), c[1])
			}
		})
	}
}
