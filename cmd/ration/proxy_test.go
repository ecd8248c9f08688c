package main

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/ration/ration/internal/testing/nodetest"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
)

const (
	tokenSecret = "a-token-secret-of-32-characters!"
	proxyPolicy = `
limits:
  scarce-calls: {per: user, unit: requests, window: day, max: 1, when: {model: scarce}}
  allowance: {per: user, unit: usd, window: day, max: 10, markup: 100%}
  user-cost: {per: user, unit: usd, window: day, max: 7.77}
  cost-budget: {unit: usd, window: day, max: 0.000777, when: {model: budgeted}}
prices:
  small: &price {input: 1000, output: 1000}
  budgeted: *price
  failing: *price
  hanging: *price
  scarce: *price
  truncated: *price
  unauthorized: *price
`
)

// startProxy runs the command for the Ration at rationAddr, and returns its address.
func startProxy(t *testing.T, rationAddr string, flags ...string) (*process, string) {
	t.Helper()
	cmd := newRationCommand(append([]string{"proxy", "--json", "--listen=127.0.0.1:0", "--timeout=1m", "--addr", rationAddr}, flags...)...)
	cmd.Env = append(cmd.Environ(), "RATION_KEY="+rationtest.CallerKey, "RATION_TOKEN_SECRET="+tokenSecret)
	p := startCommand(t, cmd)
	var info devProxyInfo
	requireNoError(t, json.Unmarshal([]byte(p.waitForLine(`"proxy_addr"`)), &info))
	return p, info.ProxyAddr
}

func createToken(t *testing.T, user string) (token accessToken) {
	t.Helper()
	output := shell{t: t}.assertCommand(0, "", "proxy", "token", "--json", "--token-secret", tokenSecret, "--user", user, "--label=org=acme", "--until=2999-01")
	requireNoError(t, json.Unmarshal([]byte(output), &token))
	return token
}

// assertNodeOutput runs Node.js with variables, and checks its exit code and its output.
func assertNodeOutput(t *testing.T, code int, expectedText string, variables []string, args ...string) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "node", args...)
	cmd.Env = append(cmd.Environ(), variables...)
	if output, err := cmd.CombinedOutput(); cmd.ProcessState.ExitCode() != code || !strings.Contains(string(output), expectedText) {
		t.Fatalf("node %q: expected exit code %d and %q, got %v:\n%s", args, code, expectedText, err, output)
	}
}

func TestProxyWithTheNodeSDKs(t *testing.T) {
	t.Parallel()
	nodetest.RequirePackages(t)
	s := rationtest.Start(t, proxyPolicy)
	modelServerURL, flags := startModelServer(t)
	p, addr := startProxy(t, s.Replicas[0].GetGRPCAddr(), flags...)
	unreachable := httptest.NewUnstartedServer(nil)
	unreachable.Config.ConnState = func(conn net.Conn, _ http.ConnState) { _ = conn.Close() }
	unreachable.Start()
	t.Cleanup(unreachable.Close)
	_, addrWithoutRation := startProxy(t, unreachable.Listener.Addr().String(), flags...)

	assertNodeOutput(t, 0, "pass 16", []string{
		"PROXY_URL=http://" + addr, "PROXY_WITHOUT_RATION_URL=http://" + addrWithoutRation, "MODEL_SERVER_URL=" + modelServerURL, "TOKEN_SECRET=" + tokenSecret,
	}, "testdata/proxy_sdks.test.js")
	variables := []string{"RATION_PROXY_URL=http://" + addr, "RATION_TOKEN=" + createToken(t, "example").Token}
	assertNodeOutput(t, 0, "Hello there\nRemaining requests: 0", variables, "../../examples/node/proxy.js", "scarce")
	assertNodeOutput(t, 1, "Daily limit reached", variables, "../../examples/node/proxy.js", "scarce")

	if code := p.stopWithSignal(syscall.SIGTERM); code != 0 {
		t.Errorf("SIGTERM exited %d", code)
	}
	s.AssertRows(`
		SELECT split_part(user_id, '-', 1), state, estimated, output_tokens, string_agg(labels->>'provider', ' ' ORDER BY labels->>'provider')
		FROM ration.ledger WHERE labels->>'org' = 'acme' GROUP BY 1, 2, 3, 4 ORDER BY 1`,
		"cancelled|settled|t|2|anthropic gemini openai",
		"denied|settled|f|5|anthropic gemini openai",
		"example|settled|f|5|openai",
		"failing|refunded|f|0|anthropic gemini openai",
		"hanging|settled|t|100|anthropic gemini openai",
		"plain|settled|f|5|anthropic gemini openai",
		"streamed|settled|f|5|anthropic gemini openai",
		"truncated|settled|t|2|anthropic gemini openai",
		"unauthorized|refunded|f|0|anthropic gemini openai",
		"upload|settled|f|5|openai")
}

func TestProxyWithTLSAndKeys(t *testing.T) {
	t.Parallel()
	sh, s := startShell(t, proxyPolicy)
	cert, key := writeSelfSignedCertificate(t)
	keyFile := writeFile(t, "backends.keys", "web:"+oldCallerSecret)
	_, flags := startModelServer(t)
	p, addr := startProxy(t, s.Replicas[0].GetGRPCAddr(), append(flags, "--tls-cert", cert, "--tls-key", key, "--backend-keys-file", keyFile)...)

	certificate, err := os.ReadFile(cert)
	requireNoError(t, err)
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: x509.NewCertPool()}, ForceAttemptHTTP2: true}
	transport.TLSClientConfig.RootCAs.AppendCertsFromPEM(certificate)
	assertResponse := func(credential, path, body string, expectedTexts ...string) {
		t.Helper()
		method := map[bool]string{true: http.MethodGet, false: http.MethodPost}[body == ""]
		req, err := http.NewRequestWithContext(t.Context(), method, "https://"+addr+path, strings.NewReader(body))
		requireNoError(t, err)
		req.Header = http.Header{"Authorization": {"Bearer " + credential}, "Ration-User": {"bob"}}
		resp, err := transport.RoundTrip(req)
		requireNoError(t, err)
		defer resp.Body.Close()
		dump, err := httputil.DumpResponse(resp, true)
		requireNoError(t, err)
		isMissing := func(text string) bool { return !strings.Contains(string(dump), text) }
		if slices.ContainsFunc(expectedTexts, isMissing) {
			t.Errorf("expected %q in:\n%s", expectedTexts, dump)
		}
		// The call costs $0.015, and the limits without a markup have these names and maximums.
		for _, private := range []string{"cost", "0.015", "7.77", "0.000777"} {
			if !isMissing(private) && strings.Contains(credential, ".") {
				t.Errorf("a token's holder sees %q in:\n%s", private, dump)
			}
		}
	}
	const chatPath, chatBody = "/openai/v1/chat/completions", `{"model":"small","max_tokens":10}`
	token := createToken(t, "ada")
	assertResponse(token.Token, chatPath, chatBody, "HTTP/2.0 200", "Hello there", "X-Quota-Used: 0.03\r\n")
	assertResponse(token.Token, "/quota", "", `"name":"allowance"`, `"used":0.03,`)
	assertResponse(token.Token, chatPath, `{"model":"small","max_tokens":10,"stream":true,"stream_options":{"include_usage":true}}`, `"completion_tokens":5}`)
	assertResponse(token.Token, chatPath, `{"model":"budgeted","max_tokens":10}`, " 429 ", "This request is too large.")
	sh.assertCommand(0, "", "pause", "--label", "token_id="+token.TokenID)
	assertResponse(token.Token, chatPath, chatBody, " 503 ", "paused")
	assertResponse(createToken(t, "ada").Token, chatPath, chatBody, " 200 ")

	assertResponse(oldCallerSecret, chatPath, chatBody, " 200 ", `"cost":0.25`)
	requireNoError(t, os.WriteFile(keyFile, []byte("web:"+newCallerSecret), 0o600))
	requireNoError(t, p.cmd.Process.Signal(syscall.SIGHUP))
	p.waitForLine("reloaded")
	assertResponse(oldCallerSecret, chatPath, chatBody, " 401 ")
	assertResponse(newCallerSecret, "/metrics", "", `ration_proxy_requests_total{result="denied",upstream="openai"} 2`)
	transport.CloseIdleConnections()
}

func TestProxyRejectsInvalidConfiguration(t *testing.T) {
	t.Parallel()
	// No case gets as far as connecting to the upstream or to Ration.
	const upstream, secret = "--upstream=local=http://127.0.0.1:1", "--token-secret=" + tokenSecret
	sh := shell{t: t}
	sh.assertCommand(0, "--upstream-keys", "proxy", "--help")
	sh.assertCommand(exitFailed, "there is no upstream", "proxy")
	sh.assertCommand(exitFailed, "no caller could authenticate", "proxy", upstream)
	sh.assertCommand(exitFailed, "shorter than 32", "proxy", upstream, "--token-secret=short")
	sh.assertCommand(exitFailed, "backend keys: the secret of entry 1 is shorter", "proxy", upstream, "--backend-keys=web:short")
	sh.assertCommand(exitFailed, "beyond loopback", "proxy", upstream, secret, "--listen=:7422")
	sh.assertCommand(exitFailed, "--upstream-timeout is", "proxy", upstream, secret, "--upstream-timeout=1h")
	sh.assertCommand(exitFailed, "--max-body-bytes is 0", "proxy", upstream, secret, "--max-body-bytes=0")
	sh.assertCommand(exitUsage, "must not be negative", "proxy", upstream, secret, "--drain-delay=-1s")

	sh.assertCommand(exitUsage, "--until", "proxy", "token", secret, "--user=ada")
	sh.assertCommand(exitFailed, "has passed", "proxy", "token", secret, "--user=ada", "--until=2020-01-01")
	sh.assertCommand(exitFailed, "--user is empty", "proxy", "token", secret, "--user=", "--until=2999-01")
	sh.assertCommand(exitFailed, "sets the label model", "proxy", "token", secret, "--user=ada", "--until=2999-01", "--label=model=free")
}

func TestDevPrintsProxyCallsThatWork(t *testing.T) {
	t.Parallel()
	pgtest.RequireProgram(t, "curl")
	_, flags := startModelServer(t)
	p := startProcess(t, newRationCommand(append([]string{"dev", "--proxy-addr=127.0.0.1:0", "--database-url", pgtest.NewDatabase(t)}, flags...)...))
	script := p.waitForLine("TOKEN=")
	for range modelAPIs {
		script += "\n" + p.waitForLine("curl") + " --noproxy '*' | grep 'Hello there'"
	}
	runScript(t, script)
	if code := p.stopWithSignal(syscall.SIGTERM); code != 0 {
		t.Errorf("SIGTERM exited %d", code)
	}
}

// The first response to each call is lost after its commit, so the example must retry with the same ids.
func TestDirectNodeExampleRetriesSafely(t *testing.T) {
	t.Parallel()
	pgtest.RequireProgram(t, "node")
	s := rationtest.Start(t, "limits: {questions: {per: user, unit: requests, window: day, max: 1}}")
	var seenPaths sync.Map
	lossy := httptest.NewServer(&httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) { r.Out.URL.Scheme, r.Out.URL.Host = "http", s.Replicas[0].GetHTTPAddr() },
		ModifyResponse: func(resp *http.Response) error {
			if _, isSeen := seenPaths.LoadOrStore(resp.Request.URL.Path, true); !isSeen {
				return io.ErrUnexpectedEOF
			}
			return nil
		},
		ErrorHandler: func(http.ResponseWriter, *http.Request, error) { panic(http.ErrAbortHandler) },
	})
	defer lossy.Close()
	variables := []string{"RATION_URL=" + lossy.URL, "RATION_KEY=" + rationtest.CallerKey}
	assertNodeOutput(t, 0, "Forty-two.", variables, "../../examples/node/direct.js")
	assertNodeOutput(t, 1, "Daily limit reached (1/1).", variables, "../../examples/node/direct.js")
	s.AssertRows("SELECT user_id, state, estimated_tokens, tokens FROM ration.ledger", "alice|settled|1200|950")
}
