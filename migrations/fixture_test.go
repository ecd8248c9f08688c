package migrations_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/testing/pgtest"
	_ "github.com/ration/ration/server" // invalidates cached test results when the server changes
)

// These tests use Ration as an operator does: through its binary, its HTTP API and SQL.

const (
	callerSecret = "caller-secret-of-the-upgrade-test"
	adminSecret  = "admin-secret-of-the-upgrade-test"
	waitTimeout  = time.Minute
)

var binaryDirectory string

func TestMain(m *testing.M) {
	code := pgtest.Main(m)
	_ = os.RemoveAll(binaryDirectory) // temporary, and empty if nothing was built
	os.Exit(code)
}

var buildBinary = sync.OnceValues(func() (path string, err error) {
	if binaryDirectory, err = os.MkdirTemp("", "ration-upgrade-"); err != nil {
		return "", err
	}
	path = filepath.Join(binaryDirectory, "ration")
	build := exec.CommandContext(context.Background(), "go", "build", "-ldflags=-s -w", "-o", path, "../cmd/ration")
	if output, err := build.CombinedOutput(); err != nil {
		return "", fmt.Errorf("go build: %w: %s", err, output)
	}
	return path, nil
})

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func assertContains(t *testing.T, text, expected string) {
	t.Helper()
	if !strings.Contains(text, expected) {
		t.Errorf("got %q, expected it to contain %q", text, expected)
	}
}

func waitUntil(t *testing.T, description string, condition func() bool) {
	t.Helper()
	timeout := time.After(waitTimeout)
	for ticks := time.Tick(20 * time.Millisecond); !condition(); {
		select {
		case <-ticks:
		case <-timeout:
			t.Fatalf("timed out waiting until %s", description)
		}
	}
}

// deployment is a database, and the binary that runs commands on it.
type deployment struct {
	t                  *testing.T
	binary             string
	databaseURL        string
	conn               *pgx.Conn
	grpcAddr, httpAddr string // of the replica that was started last
}

// restoreFormat1 loads the dump that testdata/format1/generate.sh wrote. Its clock is
// stopped at 2027-01-12 20:00 UTC.
func restoreFormat1(t *testing.T) *deployment {
	t.Helper()
	t.Parallel()
	binary, err := buildBinary()
	requireNoError(t, err)
	d := &deployment{t: t, binary: binary, databaseURL: pgtest.NewDatabase(t)}
	d.conn = d.connect()

	compressed, err := os.ReadFile("testdata/format1/dump.sql.gz")
	requireNoError(t, err)
	reader, err := gzip.NewReader(bytes.NewReader(compressed))
	requireNoError(t, err)
	dump, err := io.ReadAll(reader)
	requireNoError(t, err)
	if pgtest.IsCitus(t) {
		d.restoreOnCitus(string(dump))
	} else {
		d.exec(string(dump))
	}
	d.exec("RESET ALL; SET timezone = 'UTC'")
	return d
}

// restoreOnCitus loads dump on the coordinator and then distributes it, because Citus cannot run
// it as one script on a worker. It delegates the functions as `migrate` did in stored format 1.
func (d *deployment) restoreOnCitus(dump string) {
	d.t.Helper()
	d.exec("SET citus.enable_schema_based_sharding = off")
	// Only a superuser can create a schema and its objects in one transaction.
	const createSchema = "CREATE SCHEMA ration;"
	d.exec(createSchema)
	d.exec(strings.Replace(dump, createSchema, "", 1))
	d.exec("RESET ALL")
	d.exec("SELECT citus_schema_distribute('ration')")
	delegate, err := os.ReadFile("../internal/store/sql/delegate.sql")
	requireNoError(d.t, err)
	d.exec(string(delegate))
}

func (d *deployment) connect() *pgx.Conn {
	d.t.Helper()
	conn, err := pgx.Connect(d.t.Context(), d.databaseURL)
	requireNoError(d.t, err)
	d.t.Cleanup(func() { _ = conn.Close(context.Background()) })
	return conn
}

func (d *deployment) exec(sql string) {
	d.t.Helper()
	_, err := d.conn.Exec(d.t.Context(), sql)
	requireNoError(d.t, err)
}

// queryRows returns a line for each row, with | between its columns.
func (d *deployment) queryRows(sql string) string {
	d.t.Helper()
	rows, _ := d.conn.Query(d.t.Context(), sql, pgx.QueryExecModeSimpleProtocol)
	lines, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (string, error) {
		return string(bytes.Join(row.RawValues(), []byte("|"))), nil
	})
	requireNoError(d.t, err)
	return strings.Join(lines, "\n")
}

func (d *deployment) assertRows(sql string, expected ...string) {
	d.t.Helper()
	if actual := d.queryRows(sql); actual != strings.Join(expected, "\n") {
		d.t.Errorf("%s\nreturned:\n%s\nexpected:\n%s", sql, actual, strings.Join(expected, "\n"))
	}
}

func (d *deployment) waitUntilTrue(sql string) {
	d.t.Helper()
	waitUntil(d.t, sql, func() bool { return d.queryRows(sql) == "t" })
}

func (d *deployment) setClock(timestamp string) {
	d.t.Helper()
	d.exec("UPDATE ration.settings SET clock_stopped_at = '" + timestamp + "'")
}

// process is a command that ends with the test at the latest.
type process struct {
	*exec.Cmd
	outputPath string // has standard output and standard error
	exited     chan struct{}
}

func (p *process) readOutput() string {
	output, _ := os.ReadFile(p.outputPath) // startCommand has created it
	return string(output)
}

func (d *deployment) startCommand(args ...string) *process {
	d.t.Helper()
	output, err := os.Create(filepath.Join(d.t.TempDir(), "output"))
	requireNoError(d.t, err)
	defer output.Close()
	p := &process{exec.CommandContext(d.t.Context(), d.binary, args...), output.Name(), make(chan struct{})}
	p.Stdout, p.Stderr = output, output
	p.Env = []string{
		"RATION_DATABASE_URL=" + d.databaseURL, "RATION_ADDR=" + d.grpcAddr, "RATION_KEY=" + adminSecret,
		"RATION_CALLER_KEYS=backend:" + callerSecret, "RATION_ADMIN_KEYS=operator:" + adminSecret,
		"RATION_GRPC_ADDR=127.0.0.1:0", "RATION_HTTP_ADDR=127.0.0.1:0",
	}
	requireNoError(d.t, p.Start())
	go func() {
		_ = p.Wait() // callers read ProcessState
		close(p.exited)
	}()
	d.t.Cleanup(func() {
		<-p.exited // the test's context has killed it
		if d.t.Failed() {
			d.t.Logf("ration %s:\n%.1000s", strings.Join(args, " "), p.readOutput())
		}
	})
	return p
}

// runCommand returns the output of a command that must exit with expectedCode.
func (d *deployment) runCommand(expectedCode int, args ...string) string {
	d.t.Helper()
	p := d.startCommand(args...)
	if <-p.exited; p.ProcessState.ExitCode() != expectedCode {
		d.t.Fatalf("ration %s: %s, expected exit status %d", strings.Join(args, " "), p.ProcessState, expectedCode)
	}
	return p.readOutput()
}

// waitForOutput returns the submatches of pattern once the running process has printed it.
func (d *deployment) waitForOutput(p *process, pattern string) (submatches []string) {
	d.t.Helper()
	compiled := regexp.MustCompile(pattern)
	waitUntil(d.t, "the output matches "+pattern, func() bool {
		select {
		case <-p.exited:
			d.t.Fatalf("%s before the output matched %s", p.ProcessState, pattern)
		default:
		}
		submatches = compiled.FindStringSubmatch(p.readOutput())
		return submatches != nil
	})
	return submatches
}

func (d *deployment) startReplica() *process {
	d.t.Helper()
	p := d.startCommand("serve", "--json")
	addresses := d.waitForOutput(p, `"grpc_addr":"([^"]+)".*"http_addr":"([^"]+)"`)
	d.grpcAddr, d.httpAddr = addresses[1], addresses[2]
	return p
}

func (d *deployment) sendRequest(method, path, body string) (status int, responseBody string) {
	d.t.Helper()
	request, err := http.NewRequestWithContext(d.t.Context(), method, "http://"+d.httpAddr+path, strings.NewReader(body))
	requireNoError(d.t, err)
	secret := callerSecret
	if strings.HasPrefix(path, "/v1/admin/") {
		secret = adminSecret
	}
	request.Header.Set("Authorization", "Bearer "+secret)
	response, err := http.DefaultClient.Do(request)
	requireNoError(d.t, err)
	defer response.Body.Close()
	content, err := io.ReadAll(response.Body)
	requireNoError(d.t, err)
	return response.StatusCode, string(content)
}

// postCall posts the members of a JSON object to /v1/name, and returns the compacted response.
func (d *deployment) postCall(expectedStatus int, name, members string) string {
	d.t.Helper()
	status, body := d.sendRequest(http.MethodPost, "/v1/"+name, "{"+members+"}")
	if status != expectedStatus {
		d.t.Fatalf("%s {%s} returned %d %.2000s, expected status %d", name, members, status, body, expectedStatus)
	}
	response := jsontext.Value(body)
	requireNoError(d.t, response.Compact())
	return string(response)
}

// getLimits returns "USED+RESERVED/MAX" for each limit of a call, by name.
func (d *deployment) getLimits(members string) map[string]string {
	d.t.Helper()
	var response struct {
		Limits []struct{ Name, Used, Reserved, Max string }
	}
	requireNoError(d.t, json.Unmarshal([]byte(d.postCall(http.StatusOK, "status", members)), &response, json.MatchCaseInsensitiveNames(true)))
	limits := map[string]string{}
	for _, limit := range response.Limits {
		limits[limit.Name] = limit.Used + "+" + limit.Reserved + "/" + limit.Max
	}
	return limits
}

func (d *deployment) assertLimits(members string, expected map[string]string) {
	d.t.Helper()
	actual := d.getLimits(members)
	for name := range expected {
		if actual[name] != expected[name] {
			d.t.Errorf("status {%s}: limit %s is %q, expected %q", members, name, actual[name], expected[name])
		}
	}
}
