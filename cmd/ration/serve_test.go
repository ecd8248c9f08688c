package main

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
)

const (
	oldCallerSecret = "old-caller-secret"
	newCallerSecret = "new-caller-secret"
	adminSecret     = "operator-admin-secret"
)

var keyFlags = []string{"--caller-keys=app:" + oldCallerSecret + ",app:" + newCallerSecret, "--admin-keys=ops:" + adminSecret}

func writeSelfSignedCertificate(t *testing.T) (certFile, keyFile string) {
	t.Helper()
	public, private, err := ed25519.GenerateKey(nil)
	requireNoError(t, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	requireNoError(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	requireNoError(t, err)
	return writeFile(t, "cert.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}))),
		writeFile(t, "key.pem", string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})))
}

func TestServeWithTLSAndKeys(t *testing.T) {
	t.Parallel()
	url := pgtest.NewDatabase(t)
	database := shell{t, []string{"--database-url", url}}
	database.assertCommand(0, "up to date", "migrate")
	cert, key := writeSelfSignedCertificate(t)
	cmd := newRationCommand("serve", "--json")
	cmd.Env = append(cmd.Environ(), "RATION_DATABASE_URL="+url,
		"RATION_CALLER_KEYS=app:"+oldCallerSecret+", app:"+newCallerSecret, "RATION_ADMIN_KEYS=ops:"+adminSecret,
		"RATION_TLS_CERT="+cert, "RATION_TLS_KEY="+key, "RATION_PLAINTEXT=false")
	serve := startProcess(t, cmd)
	sh := serve.waitForShell()

	trust, starter := "--tls-ca="+cert, writeFile(t, "policy.yaml", string(starterPolicy))
	sh.assertCommand(exitFailed, "no answer", "status", "--user=alice", "--key="+newCallerSecret)
	sh.assertCommand(exitFailed, "certificate", "status", "--user=alice", "--key="+newCallerSecret, "--tls")
	sh.assertCommand(exitFailed, "RATION_KEY", "status", "--user=alice", trust)
	sh.assertCommand(exitFailed, "no policy yet", "status", "--user=alice", "--key="+newCallerSecret, trust)
	sh.assertCommand(exitFailed, "has a caller key", "policy", "apply", starter, "--key="+newCallerSecret, trust)
	sh.assertCommand(0, "Applied version 1", "policy", "apply", starter, "--key="+adminSecret+"\n", trust)
	sh.assertCommand(0, "Settled", "settle", sh.requireReservation("--user=alice", "--key="+oldCallerSecret, trust), "--key="+newCallerSecret, trust)

	if code := serve.stopWithSignal(syscall.SIGTERM); code != 0 {
		t.Errorf("SIGTERM exited %d", code)
	}
	database.assertCommand(exitFailed, "`ration serve` has used this database", "dev", freePorts[0], freePorts[1])
}

func TestServeRejectsInvalidConfiguration(t *testing.T) {
	t.Parallel()
	url := pgtest.NewDatabase(t)
	bare := shell{t, []string{"--database-url", url}}
	bare.assertCommand(exitUsage, "--admin-keys", "serve", keyFlags[0])
	bare.assertCommand(exitFailed, "give at least one", "serve", keyFlags[0], "--admin-keys=")
	bare.assertCommand(exitFailed, "admin keys: the secret of entry 1 is shorter than 16 characters", "serve", keyFlags[0], "--admin-keys=ops:b")
	bare.assertCommand(exitFailed, "caller keys: the secret of entry 1 is shorter", "serve", "--caller-keys=app:fifteen-letters", keyFlags[1])
	bare.assertCommand(exitFailed, "missing.keys", "serve", keyFlags[0], "--admin-keys-file=missing.keys")
	bare.assertCommand(exitUsage, "can't be used together", "serve", keyFlags[0], keyFlags[1], "--admin-keys-file=missing.keys")
	sh := shell{t, append(bare.flags, keyFlags...)}
	sh.assertCommand(exitFailed, "or --plaintext", "serve", "--grpc-addr=:0")
	sh.assertCommand(exitFailed, "or --plaintext", "serve", "--http-addr=[::]:0")
	sh.assertCommand(exitFailed, "go together", "serve", "--tls-cert=cert.pem")
	sh.assertCommand(exitFailed, "missing.pem", "serve", "--tls-cert=missing.pem", "--tls-key=missing.pem")
	// This one passes the address check, and fails the schema check.
	sh.assertCommand(exitFailed, "run `ration migrate`", "serve", "--grpc-addr=:0", "--plaintext")
	shell{t: t}.assertCommand(exitFailed, "--database-url is empty", "migrate", "--database-url=")
}

func TestAlertsReachTheWebhook(t *testing.T) {
	t.Parallel()
	receiver := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("webhook-signature") != "" {
			w.WriteHeader(http.StatusTeapot) // the test waits for this status in the log
		}
	}))
	t.Cleanup(receiver.Close)
	policy := writeFile(t, "policy.yaml", "limits: {calls: {unit: requests, window: lifetime, max: 2, alert_at: [50%]}}")
	cmd := newRationCommand("dev", "--json", "--policy", policy, "--database-url", pgtest.NewDatabase(t), "--alert-webhook", receiver.URL)
	cmd.Env = append(cmd.Environ(), "RATION_ALERT_SECRET=whsec_"+strings.Repeat("c2VjcmV0", 4))
	dev := startProcess(t, cmd)
	sh := dev.waitForShell()
	sh.assertCommand(0, "Settled", "settle", sh.requireReservation("--user=alice"))
	dev.waitForLine("status 418")
}

func TestDemoRefusesRealData(t *testing.T) {
	for _, flag := range []string{"--database-url=unused", "--policy=unused.yaml", "--alert-webhook=http://127.0.0.1:0"} {
		shell{t: t}.assertCommand(exitUsage, "--demo has a temporary database", "dev", "--demo", flag)
	}
}

func TestInvalidAlertFlags(t *testing.T) {
	for _, command := range [][]string{{"dev"}, append([]string{"serve", "--database-url=unused"}, keyFlags...)} {
		sh := shell{t, command[1:]}
		sh.assertCommand(exitUsage, "without --alert-webhook", command[0], "--alert-secret=whsec_c2VjcmV0")
		sh.assertCommand(exitUsage, "is not a URL", command[0], "--alert-webhook=hooks.example")
		sh.assertCommand(exitUsage, "24 to 64", command[0], "--alert-webhook=http://127.0.0.1:0", "--alert-secret=whsec_YQ==")
	}
}

// serveProcess is a running `ration serve` and the addresses that it logged.
type serveProcess struct {
	*process
	GRPCAddr    string `json:"grpc_addr"`
	HTTPAddr    string `json:"http_addr"`
	MetricsAddr string `json:"metrics_addr"`
}

// startServeProcess starts `ration serve` on a new database with the starter policy.
func startServeProcess(t *testing.T, flags ...string) *serveProcess {
	t.Helper()
	url := rationtest.New(t, pgtest.NewDatabase(t), string(starterPolicy)).URL
	return &serveProcess{process: startProcess(t, newRationCommand(append([]string{"serve", "--json", "--database-url", url}, flags...)...))}
}

func (p *serveProcess) waitUntilServing() *serveProcess {
	p.t.Helper()
	requireNoError(p.t, json.Unmarshal([]byte(p.waitForLine(`"grpc_addr"`)), p))
	return p
}

// assertHTTPStatus sends a request on a new keep-alive connection, and returns the
// response's body and whether the server closes the connection.
func assertHTTPStatus(t *testing.T, expected int, method, url, secret, body string) (responseBody string, closed bool) {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), method, url, strings.NewReader(body))
	requireNoError(t, err)
	if secret != "" {
		request.Header.Set("Authorization", "Bearer "+secret)
	}
	transport := new(http.Transport)
	defer transport.CloseIdleConnections()
	response, err := transport.RoundTrip(request)
	requireNoError(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	requireNoError(t, err)
	if response.StatusCode != expected {
		t.Fatalf("%s %s: got status %d, expected %d: %.200s", method, url, response.StatusCode, expected, text)
	}
	return string(text), response.Close
}

func dialPlaintext(t *testing.T, addr string) rationv1.QuotaServiceClient {
	t.Helper()
	conn, err := grpc.NewClient(addr, grpc.WithTransportCredentials(insecure.NewCredentials()))
	requireNoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return rationv1.NewQuotaServiceClient(conn)
}

// openStatusStream opens a Multiplex stream, and returns a function that makes one call on it.
func openStatusStream(t *testing.T, quota rationv1.QuotaServiceClient, secret string) (getStatus func(user string) error) {
	t.Helper()
	stream, err := quota.Multiplex(metadata.AppendToOutgoingContext(t.Context(), "authorization", "Bearer "+secret))
	requireNoError(t, err)
	return func(user string) error {
		call := &rationv1.Call{Id: 1, Request: &rationv1.Call_GetStatus{GetStatus: &rationv1.GetStatusRequest{User: user}}}
		_ = stream.Send(&rationv1.MultiplexRequest{Calls: []*rationv1.Call{call}}) // Recv returns the stream's error.
		_, err := stream.Recv()
		return err
	}
}

func TestServeReloadsTheCertificate(t *testing.T) {
	t.Parallel()
	cert, key := writeSelfSignedCertificate(t)
	serve := startServeProcess(t, append([]string{"--tls-cert", cert, "--tls-key", key}, keyFlags...)...).waitUntilServing()
	sh := shell{t, []string{"--addr", serve.GRPCAddr, "--key", adminSecret, "--user=alice"}}
	oldCert := filepath.Join(t.TempDir(), "old.pem")
	newCert, newKey := writeSelfSignedCertificate(t)

	// The new certificate does not match the old private key, so the old pair stays in use.
	requireNoError(t, os.Rename(cert, oldCert))
	requireNoError(t, os.Rename(newCert, cert))
	requireNoError(t, serve.cmd.Process.Signal(syscall.SIGHUP))
	serve.waitForLine("reload failed")
	sh.assertCommand(0, "", "status", "--tls-ca", oldCert)

	requireNoError(t, os.Rename(newKey, key)) // No signal follows.
	serve.waitForLine("reloaded")
	sh.assertCommand(0, "", "status", "--tls-ca", cert)
}

func TestServeReloadsKeyFiles(t *testing.T) {
	t.Parallel()
	const keptSecret = "kept-caller-secret"
	callerFile := writeFile(t, "caller.keys", "app:"+oldCallerSecret+"\r\n\njobs:"+keptSecret+"\n")
	const staffSecret = "staff-secret-for-tests"
	viewerFile, billingFile := writeFile(t, "viewer.keys", "dana:"+staffSecret), writeFile(t, "billing.keys", "")
	serve := startServeProcess(t, "--caller-keys-file", callerFile, "--admin-keys-file", writeFile(t, "admin.keys", "ops:"+adminSecret),
		"--viewer-keys-file", viewerFile, "--billing-keys-file", billingFile).waitUntilServing()
	replaceKeys := func(path, text, expectedLog string) {
		requireNoError(t, os.Rename(writeFile(t, "next.keys", text), path))
		requireNoError(t, serve.cmd.Process.Signal(syscall.SIGHUP))
		serve.waitForLine(expectedLog)
	}
	quota, url := dialPlaintext(t, serve.GRPCAddr), "http://"+serve.HTTPAddr+"/v1/reserve"
	revokedStream, keptStream := openStatusStream(t, quota, oldCallerSecret), openStatusStream(t, quota, keptSecret)

	replaceKeys(callerFile, "app:short", "shorter than 16")
	requireNoError(t, revokedStream("alice"))
	requireNoError(t, keptStream("alice"))

	replaceKeys(callerFile, "app:"+newCallerSecret+",jobs:"+keptSecret, "reloaded")
	assertHTTPStatus(t, http.StatusOK, http.MethodPost, url, newCallerSecret, `{"user": "alice"}`)
	assertHTTPStatus(t, http.StatusUnauthorized, http.MethodPost, url, oldCallerSecret, `{"user": "alice"}`)
	requireNoError(t, keptStream("alice"))
	if err := revokedStream("alice"); status.Code(err) != codes.Unauthenticated {
		t.Errorf("the stream of the removed key got %v, expected UNAUTHENTICATED", err)
	}

	staff := shell{t, []string{"--addr", serve.GRPCAddr, "--key", staffSecret, "--user=alice"}}
	override := []string{"override", "--limit=daily-questions", "--max=9", "--reason=a trial"}
	staff.assertCommand(0, "nothing has changed", append(override, "--dry-run")...)
	staff.assertCommand(exitFailed, "needs the role billing or admin", override...)
	replaceKeys(viewerFile, "", "reloaded")
	staff.assertCommand(exitFailed, "unknown key", override...)
	replaceKeys(billingFile, "dana:"+staffSecret, "reloaded")
	staff.assertCommand(0, "is 9", override...)
	staff.assertCommand(exitFailed, "needs the role admin", "pause")
}

func TestMetricsNeedAKey(t *testing.T) {
	t.Parallel()
	url := "http://" + startServeProcess(t, keyFlags...).waitUntilServing().HTTPAddr + "/metrics"
	assertHTTPStatus(t, http.StatusUnauthorized, http.MethodGet, url, "", "")
	assertHTTPStatus(t, http.StatusUnauthorized, http.MethodGet, url, "unknown", "")
	assertHTTPStatus(t, http.StatusOK, http.MethodGet, url, newCallerSecret, "")
}

func TestMetricsAddrServesOnlyMetricsAndReportsFsync(t *testing.T) {
	t.Parallel()
	if os.Getenv("RATION_TEST_DATABASE_URL") != "" {
		t.Skip("only pgtest's own server is known to have fsync=off")
	}
	serve := startServeProcess(t, append([]string{"--metrics-addr=127.0.0.1:0"}, keyFlags...)...)
	serve.waitForLine("fsync=off")
	url := "http://" + serve.waitUntilServing().MetricsAddr
	if page, _ := assertHTTPStatus(t, http.StatusOK, http.MethodGet, url+"/metrics", "", ""); !strings.Contains(page, "\nration_database_fsync 0\n") {
		t.Error("ration_database_fsync is not 0")
	}
	assertHTTPStatus(t, http.StatusNotFound, http.MethodPost, url+"/v1/reserve", newCallerSecret, `{"user": "alice"}`)
}

func TestServeHandlesCallsWhileNotReadyAfterSIGTERM(t *testing.T) {
	t.Parallel()
	serve := startServeProcess(t, append([]string{"--drain-delay=1h"}, keyFlags...)...).waitUntilServing()
	defer serve.stopWithSignal(syscall.SIGKILL)
	url := "http://" + serve.HTTPAddr
	if _, closed := assertHTTPStatus(t, http.StatusOK, http.MethodGet, url+"/readyz", "", ""); closed {
		t.Error("a new connection was closed before SIGTERM")
	}
	requireNoError(t, serve.cmd.Process.Signal(syscall.SIGTERM))
	serve.waitForLine("draining")

	assertHTTPStatus(t, http.StatusServiceUnavailable, http.MethodGet, url+"/readyz", "", "")
	if _, closed := assertHTTPStatus(t, http.StatusOK, http.MethodPost, url+"/v1/reserve", newCallerSecret, `{"user": "alice"}`); !closed {
		t.Error("the response lacks Connection: close")
	}
	shell{t, []string{"--addr", serve.GRPCAddr, "--key", newCallerSecret}}.requireReservation("--user=alice")
}
