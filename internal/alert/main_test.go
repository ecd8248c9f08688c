package alert_test

import (
	"bytes"
	"encoding/json"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/alert"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
	"github.com/ration/ration/server"
)

func TestMain(m *testing.M) { os.Exit(pgtest.Main(m)) }

const (
	dailyTokens = "limits: {daily: {per: user, unit: tokens, window: day, max: 100, alert_at: [80%, 100%]}}"
	secret      = "whsec_YSBzZWNyZXQgb2YgdGhpcnR5LXR3byBsZXR0ZXJzISE="
	secretPath  = "/hooks/T0KEN?key=T0KEN"
)

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// fixture is a service, the receiver of its alerts, and the log of all its replicas.
type fixture struct {
	*rationtest.Service
	t     *testing.T
	url   string
	posts chan post

	mu  sync.Mutex
	log bytes.Buffer
}

type post struct {
	header http.Header
	body   []byte
}

// newFixture starts no replica. The receiver answers with respond, or else with 200.
func newFixture(t *testing.T, policy string, respond http.HandlerFunc) *fixture {
	t.Parallel()
	f := &fixture{t: t, posts: make(chan post, 1000)}
	receiver := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		body, _ := io.ReadAll(request.Body)
		f.posts <- post{request.Header, body}
		if respond != nil {
			respond(w, request)
		}
	}))
	t.Cleanup(receiver.Close)
	f.url, f.Service = receiver.URL+secretPath, rationtest.New(t, pgtest.NewDatabase(t), policy)
	return f
}

func (f *fixture) configureWebhook(c *server.Config) {
	var err error
	c.Webhook, err = alert.NewWebhook(f.url, secret)
	requireNoError(f.t, err)
	f.configureLog(c)
}

func (f *fixture) configureLog(c *server.Config) { c.Log = slog.New(slog.NewTextHandler(f, nil)) }

func (f *fixture) Write(line []byte) (int, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.log.Write(line)
}

func (f *fixture) getLog() string {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.log.String()
}

func (f *fixture) waitForLog(text string) {
	f.t.Helper()
	f.WaitUntil("the log has "+text, func() bool { return strings.Contains(f.getLog(), text) })
}

func (f *fixture) waitForDelivery() {
	f.t.Helper()
	f.WaitUntil("every alert is delivered and logged", func() bool {
		return f.Query("SELECT count(*) FROM ration.alerts WHERE delivered_at IS NULL OR NOT logged") == "0"
	})
}

func (f *fixture) receivePost() post {
	f.t.Helper()
	select {
	case p := <-f.posts:
		return p
	case <-time.After(20 * time.Second):
		f.t.Fatalf("no alert was posted:\n%s", f.getLog())
		return post{}
	}
}

func (f *fixture) receiveMessage() (m struct{ ID, Subject, Text string }) {
	f.t.Helper()
	requireNoError(f.t, json.Unmarshal(f.receivePost().body, &m))
	return m
}

func (f *fixture) recordTokens(user string, tokens int64) {
	f.t.Helper()
	_, err := f.NewQuotaClient(0).Record(f.t.Context(), &rationv1.RecordRequest{User: user, Usage: &rationv1.Usage{Tokens: tokens}})
	requireNoError(f.t, err)
}

func (f *fixture) reserveTokens(tokens int64) *rationv1.ReserveResponse {
	f.t.Helper()
	response, err := f.NewQuotaClient(0).Reserve(f.t.Context(), &rationv1.ReserveRequest{User: "ann", Estimate: &rationv1.Usage{Tokens: tokens}})
	requireNoError(f.t, err)
	return response
}

// assertFiredAlerts takes rows of threshold and used.
func (f *fixture) assertFiredAlerts(rows ...string) {
	f.t.Helper()
	f.AssertRows("SELECT threshold, used FROM ration.alerts ORDER BY window_start, threshold", rows...)
}
