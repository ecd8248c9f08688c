package main

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"

	limitv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rlsv3 "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"

	"github.com/ration/ration/internal/testing/testcluster"
)

// envoy is Envoy's rate limit service on Redis, with a descriptor for each of Ration's limits.
// It cannot hold an estimate, so a reserve and a settle are each one call that adds to them all.
type envoy struct {
	clients      [connections]rlsv3.RateLimitServiceClient
	hasSixLimits bool
}

const envoyConfig = `
domain: bench
descriptors:
  - {key: user, rate_limit: {unit: day, requests_per_unit: 4000000000}}
  - {key: budget, value: all, rate_limit: {unit: month, requests_per_unit: 4000000000}}
  - {key: questions, rate_limit: {unit: day, requests_per_unit: 4000000000}}
  - {key: burst, rate_limit: {unit: second, requests_per_unit: 4000000000}}
  - {key: money, value: all, rate_limit: {unit: month, requests_per_unit: 4000000000}}
  - {key: model, rate_limit: {unit: second, requests_per_unit: 4000000000}}
`

// envoyTuned is the fastest configuration that was found.
var envoyTuned = []string{"REDIS_POOL_SIZE=1", "REDIS_PIPELINE_WINDOW=500us", "GOGC=1500", "DISABLE_STATS=true"}

func startEnvoy(ctx context.Context, t *trial) error {
	socket := filepath.Join(t.dir, "redis.sock")
	redis, err := testcluster.StartProcess(ctx,
		exec.CommandContext(ctx, "redis-server", "--port", "0", "--unixsocket", socket, "--save", "", "--dir", t.dir), "unix", socket)
	if err != nil {
		return err
	}
	t.killOnClose(redis)
	service, err := startEnvoyService(ctx, t, socket)
	if err != nil {
		return err
	}
	t.killOnClose(service)

	e := &envoy{hasSixLimits: t.policy == sixLimitsPolicy}
	for i := range e.clients {
		conn, err := dial(t, service.Addr)
		if err != nil {
			return err
		}
		e.clients[i] = rlsv3.NewRateLimitServiceClient(conn)
	}
	t.transport, t.serverProcesses, t.storePID = peerTransport{reserver: e}, []*testcluster.Process{service}, redis.PID()
	t.checkStore = func(ctx context.Context, acknowledged chargeTotals, _ *measurement) error {
		const sum = "local n = 0 for _, k in ipairs(redis.call('keys', 'bench_budget_*')) do n = n + redis.call('get', k) end return n"
		out, err := exec.CommandContext(ctx, "redis-cli", "-s", socket, "eval", sum, "0").Output()
		if expected := strconv.FormatInt(2*acknowledged.charges, 10); err == nil && strings.TrimSpace(string(out)) != expected {
			err = fmt.Errorf("the callers made %s calls, but Redis counted %s", expected, out)
		}
		return err
	}
	return nil
}

func startEnvoyService(ctx context.Context, t *trial, redisSocket string) (*testcluster.Process, error) {
	configDir := filepath.Join(t.dir, "runtime", "bench", "config")
	if err := os.MkdirAll(configDir, 0o700); err != nil {
		return nil, err
	}
	if err := os.WriteFile(filepath.Join(configDir, "bench.yaml"), []byte(envoyConfig), 0o600); err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, t.options.envoy)
	cmd.Env = append([]string{
		"RUNTIME_ROOT=" + filepath.Join(t.dir, "runtime"), "RUNTIME_SUBDIRECTORY=bench", "USE_STATSD=false",
		"REDIS_SOCKET_TYPE=unix", "REDIS_URL=" + redisSocket,
	}, t.envoySettings...)

	// The service listens on every interface unless each listener's host is set.
	var addr string
	for _, prefix := range []string{"", "DEBUG_", "GRPC_"} {
		var err error
		if addr, err = testcluster.FindFreeAddr(ctx); err != nil {
			return nil, err
		}
		host, port, _ := net.SplitHostPort(addr)
		cmd.Env = append(cmd.Env, prefix+"HOST="+host, prefix+"PORT="+port)
	}
	return testcluster.StartProcess(ctx, cmd, "tcp", addr)
}

func newDescriptor(key, value string) *limitv3.RateLimitDescriptor {
	return &limitv3.RateLimitDescriptor{Entries: []*limitv3.RateLimitDescriptor_Entry{{Key: key, Value: value}}}
}

var budgetDescriptor, moneyDescriptor, modelDescriptor = newDescriptor("budget", "all"), newDescriptor("money", "all"), newDescriptor("model", "large")

func (e *envoy) addHit(ctx context.Context, callerIndex int, user string) error {
	descriptors := []*limitv3.RateLimitDescriptor{newDescriptor("user", user), budgetDescriptor}
	if e.hasSixLimits {
		descriptors = append(descriptors, newDescriptor("questions", user), newDescriptor("burst", user), moneyDescriptor, modelDescriptor)
	}
	response, err := e.clients[callerIndex%connections].ShouldRateLimit(ctx, &rlsv3.RateLimitRequest{Domain: "bench", Descriptors: descriptors})
	if err == nil && response.GetOverallCode() != rlsv3.RateLimitResponse_OK {
		err = errDenied
	}
	return err
}

func (e *envoy) reserve(ctx context.Context, callerIndex int, user string, _ map[string]string) (reservation, error) {
	return reservation{user: user}, e.addHit(ctx, callerIndex, user)
}

func (e *envoy) settle(ctx context.Context, callerIndex int, r reservation, _ int64) error {
	return e.addHit(ctx, callerIndex, r.user)
}
