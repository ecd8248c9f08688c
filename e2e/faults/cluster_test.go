//go:build linux

package faults

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/store"
	"github.com/ration/ration/internal/testing/netfault"
	"github.com/ration/ration/internal/testing/testcluster"
)

var (
	isLongRun = os.Getenv("RATION_FAULTS") == "long"

	binaryDir   string
	buildBinary = sync.OnceValues(func() (string, error) { return testcluster.BuildRation(context.Background(), binaryDir) })
)

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler)) // The clients log each call that a fault makes them queue.
	var err error
	if binaryDir, err = os.MkdirTemp("", "ration-faults-"); err != nil {
		panic(err)
	}
	defer os.RemoveAll(binaryDir)
	m.Run()
}

// waitTimeout bounds every wait of a test. TestLatencyBounds measures the real bounds.
const waitTimeout = 90 * time.Second

// cluster is three replicas on a primary and its synchronous standby.
type cluster struct {
	workload
	t             *testing.T
	binary        string
	pair          *testcluster.Pair
	testGateway   *testcluster.Gateway // the test's own connections, which get no faults
	replicas      [3]*replica
	deadlockCount int
}

type replica struct {
	*testcluster.Replica
	clientProxy *netfault.Proxy      // from its clients
	gateway     *testcluster.Gateway // to Postgres
}

func newCluster(t *testing.T, work workload) *cluster {
	t.Helper()
	c := &cluster{t: t, workload: work}
	settings := map[string]string{
		"synchronous_commit": "off",  // Ration must turn it on for itself
		"deadlock_timeout":   "20ms", // otherwise the lock timeout would hide every deadlock
		"max_wal_size":       "128MB", "max_connections": "300", "wal_recycle": "off", "log_min_error_statement": "panic",
	}
	if !isLongRun {
		settings["fsync"] = "off" // what a killed process has written survives either way
	}
	var err error
	c.binary, err = buildBinary()
	c.requireNoError(err)
	c.pair, err = testcluster.StartPair(t.Context(), t.TempDir(), settings)
	c.requireNoError(err)
	t.Cleanup(func() { c.requireNoError(c.pair.Stop()) })
	c.logPostgresOnFailure()
	c.testGateway, err = c.pair.NewGateway(t.Context())
	c.requireNoError(err)
	c.requireNoError(c.runRation("migrate", "--database-url", c.testGateway.URL))

	for i := range c.replicas {
		r := new(replica)
		c.replicas[i] = r
		r.gateway, err = c.pair.NewGateway(t.Context())
		c.requireNoError(err)
		r.clientProxy, err = netfault.Listen(t.Context(), "")
		c.requireNoError(err)
		t.Cleanup(r.clientProxy.Close)
		c.startReplica(r)
		t.Cleanup(func() { r.Kill() })
		c.logOnFailure(fmt.Sprint("replica ", i), func() string { return r.GetLog() })
	}
	c.applyPolicy(c.buildPolicy())
	c.requireNoError(c.pair.ExecOnPrimary(t.Context(), "CHECKPOINT")) // the migration's commits were not synchronous
	return c
}

func (c *cluster) applyPolicy(policyYAML string) {
	c.t.Helper()
	file := filepath.Join(c.t.TempDir(), "policy.yaml")
	c.requireNoError(os.WriteFile(file, []byte(policyYAML), 0o600))
	c.requireNoError(c.runRation("policy", "apply", file))
}

func (c *cluster) startReplica(r *replica) {
	c.t.Helper()
	// The replica outlives t.Context, so that the cleanup of a client can still deliver its queued calls.
	started, err := testcluster.StartReplica(context.WithoutCancel(c.t.Context()), c.binary, r.gateway.URL, "")
	c.requireNoError(err)
	r.Replica = started
	r.clientProxy.SetTarget(r.Addr)
}

// runRation runs the ration command with args, against the first replica.
func (c *cluster) runRation(args ...string) error {
	cmd := exec.CommandContext(c.t.Context(), c.binary, args...)
	if r := c.replicas[0]; r != nil {
		cmd.Env = append(os.Environ(), "RATION_ADDR="+r.Addr, "RATION_KEY="+testcluster.AdminKey)
	}
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("ration %s: %w: %.1000s", args[0], err, output)
	}
	return nil
}

// connect returns a connection to the primary. Close it.
func (c *cluster) connect() *pgx.Conn {
	c.t.Helper()
	conn, err := pgx.Connect(c.t.Context(), c.testGateway.URL+"&target_session_attrs=read-write")
	c.requireNoError(err)
	return conn
}

// patchFunction replaces old with replacement in a SQL function of the schema.
func (c *cluster) patchFunction(function, old, replacement string) {
	c.t.Helper()
	conn := c.connect()
	defer conn.Close(c.t.Context())
	var source string
	c.requireNoError(conn.QueryRow(c.t.Context(), "SELECT pg_get_functiondef($1::regproc)", "ration."+store.FunctionName(function)).Scan(&source))
	if !strings.Contains(source, old) {
		c.t.Fatalf("%s no longer has %q", function, old)
	}
	_, err := conn.Exec(c.t.Context(), strings.Replace(source, old, replacement, 1))
	c.requireNoError(err)
	c.requireNoError(c.pair.ExecOnPrimary(c.t.Context(), "CHECKPOINT"))
}

// drainLog returns the primary's log and truncates it, as the next start would. It adds the log's
// deadlocks to c.deadlockCount.
func (c *cluster) drainLog() string {
	path := filepath.Join(c.pair.GetPrimaryDir(), "postgres.log")
	log, err := os.ReadFile(path)
	c.requireNoError(err)
	c.requireNoError(os.Truncate(path, 0))
	if _, first, found := strings.Cut(string(log), "deadlock detected"); found {
		c.t.Logf("deadlock detected%.1500s", first)
		c.deadlockCount += strings.Count(string(log), "deadlock detected")
	}
	return string(log)
}

func (c *cluster) waitUntil(description string, condition func() bool) {
	c.t.Helper()
	for deadline := time.Now().Add(waitTimeout); !condition(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			c.t.Fatalf("timed out waiting until %s", description)
		}
	}
}

func (c *cluster) waitForSignal(description string, signal <-chan struct{}) {
	c.t.Helper()
	select {
	case <-signal:
	case <-time.After(waitTimeout):
		c.t.Fatalf("timed out waiting until %s", description)
	}
}

func (c *cluster) requireNoError(err error) {
	c.t.Helper()
	if err != nil {
		c.t.Fatal(err)
	}
}
