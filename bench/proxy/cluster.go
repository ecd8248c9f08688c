package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/testing/testcluster"
)

const (
	policyYAML = `
limits:
  daily-tokens: {per: user, unit: tokens, window: day, max: 1_000_000_000}
  monthly-budget: {unit: usd, window: month, max: 1_000_000}
prices:
  small: {input: 0.15, output: 0.60}
`
	tokenSecret = "a-token-secret-for-the-benchmarks"
	userCount   = 1000

	// bareTargetVariable makes this program the bare proxy, for the URL that is its value.
	bareTargetVariable = "BARE_PROXY_TARGET"
	maxIdleConnections = 1024
)

// cluster is the processes under measurement, and the model server, which runs in this one.
type cluster struct {
	*options
	databaseURL string
	replica     *testcluster.Replica
	model       *modelServer
	modelURL    string
	tokens      []string // one for each user
	client      *http.Client

	chargeCount atomic.Int64 // the calls that the ledger must have
	cleanups    []func() error
}

func (c *cluster) startServers(ctx context.Context) error {
	directory, err := os.MkdirTemp("", "ration-bench-")
	if err != nil {
		return err
	}
	c.cleanups = append(c.cleanups, func() error { return os.RemoveAll(directory) })
	if c.ration == "" {
		if c.ration, err = testcluster.BuildRation(ctx, directory); err != nil {
			return err
		}
	}
	postgres, err := testcluster.StartDatabase(ctx, directory, policyYAML)
	if err != nil {
		return err
	}
	c.databaseURL, c.cleanups = postgres.URL(), append(c.cleanups, postgres.Stop)
	if c.replica, err = testcluster.StartReplica(ctx, c.ration, c.databaseURL, ""); err != nil {
		return err
	}
	c.model = &modelServer{endStreams: make(chan struct{})}
	server := httptest.NewServer(c.model)
	c.modelURL, c.cleanups = server.URL, append(c.cleanups, func() error {
		c.replica.Kill()
		server.Close()
		return nil
	})

	c.client = &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: maxIdleConnections, DisableCompression: true}}
	c.tokens = make([]string, userCount)
	for i := 0; i < userCount && err == nil; i++ {
		claims := jwt.MapClaims{"sub": fmt.Sprint("user-", i), "labels": map[string]string{"org": "acme"}, "exp": time.Now().Add(24 * time.Hour).Unix()}
		c.tokens[i], err = jwt.NewWithClaims(jwt.SigningMethodHS256, claims).SignedString([]byte(tokenSecret))
	}
	return err
}

func (c *cluster) stopAll() (err error) {
	for _, cleanup := range slices.Backward(c.cleanups) {
		err = errors.Join(err, cleanup())
	}
	return err
}

// startProxy runs `ration proxy` on its default flags.
func (c *cluster) startProxy(ctx context.Context) (*testcluster.Process, error) {
	return startListening(ctx, []string{c.ration, "proxy", "--addr", c.replica.Addr, "--upstream", "local=" + c.modelURL + "/local", "--listen"},
		"RATION_KEY="+testcluster.CallerKey, "RATION_TOKEN_SECRET="+tokenSecret, "RATION_UPSTREAM_KEYS=local:an-upstream-key-for-the-benchmarks")
}

func (c *cluster) startBareProxy(ctx context.Context) (*testcluster.Process, error) {
	return startListening(ctx, os.Args[:1], bareTargetVariable+"="+c.modelURL)
}

// startListening runs a command whose last argument is a free address.
func startListening(ctx context.Context, args []string, variables ...string) (*testcluster.Process, error) {
	addr, err := testcluster.FindFreeAddr(ctx)
	if err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, args[0], slices.Concat(args[1:], []string{addr})...)
	cmd.Env = append(os.Environ(), variables...)
	return testcluster.StartProcess(ctx, cmd, "tcp", addr)
}

// serveBareProxy changes only the number of idle connections, since the default of two would make it reconnect for most calls.
func serveBareProxy(addr, targetURL string) error {
	target, err := url.Parse(targetURL)
	if err != nil {
		return err
	}
	return http.ListenAndServe(addr, &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) { r.SetURL(target) }, Transport: &http.Transport{MaxIdleConnsPerHost: maxIdleConnections},
	})
}

// startCall sends a chat completion to addr, and returns the body of a successful response.
func (c *cluster) startCall(ctx context.Context, addr string, userIndex int, body string) (io.ReadCloser, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+addr+"/local/v1/chat/completions", strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	req.Header = http.Header{"Authorization": {"Bearer " + c.tokens[userIndex%userCount]}, "Content-Type": {"application/json"}}
	resp, err := c.client.Do(req)
	if err != nil {
		return nil, err
	}
	if resp.StatusCode != http.StatusOK {
		defer resp.Body.Close()
		text, _ := io.ReadAll(resp.Body)
		return nil, fmt.Errorf("%s responded with %s: %s", addr, resp.Status, text)
	}
	return resp.Body, nil
}

func (c *cluster) completeCall(ctx context.Context, addr string, userIndex int, body string) error {
	response, err := c.startCall(ctx, addr, userIndex, body)
	if err != nil {
		return err
	}
	defer response.Close()
	_, err = io.Copy(io.Discard, response)
	return err
}

// checkLedger fails unless each metered call was charged exactly the usage that the model server reported.
func (c *cluster) checkLedger(ctx context.Context) error {
	db, err := pgx.Connect(ctx, c.databaseURL)
	if err != nil {
		return err
	}
	defer db.Close(ctx)
	var count int64
	err = db.QueryRow(ctx, "SELECT count(*) FROM ration.history WHERE kind = 'settle' AND tokens = $1", inputTokens+outputTokens).Scan(&count)
	if expected := c.chargeCount.Load(); err == nil && count != expected {
		return fmt.Errorf("the history has %d exact charges, expected %d", count, expected)
	}
	return err
}
