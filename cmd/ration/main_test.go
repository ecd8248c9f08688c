package main

import (
	"bufio"
	"encoding/json"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ration/ration/internal/testing/pgtest"
)

// asCommandVariable makes the test binary run main, so that tests can send signals to
// ration without building a second binary.
const asCommandVariable = "BE_RATION"

func TestMain(m *testing.M) {
	if os.Getenv(asCommandVariable) != "" {
		main()
	}
	// A developer's RATION_ and OTEL_ variables would direct the commands to other servers.
	for _, variable := range os.Environ() {
		name, _, _ := strings.Cut(variable, "=")
		if strings.HasPrefix(name, "OTEL_") || strings.HasPrefix(name, "RATION_") && name != "RATION_POSTGRES_BIN" && name != "RATION_TEST_DATABASE_URL" {
			os.Unsetenv(name)
		}
	}
	os.Exit(pgtest.Main(m))
}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// shell runs commands in this process, and appends flags to each.
type shell struct {
	t     *testing.T
	flags []string
}

// assertCommand runs a command, checks its exit code and that its output contains expectedText
// after whitespace is collapsed, and returns its standard output.
func (s shell) assertCommand(code int, expectedText string, args ...string) string {
	s.t.Helper()
	var stdout, stderr strings.Builder
	actual := runCLI(s.t.Context(), append(args, s.flags...), &stdout, &stderr)
	output := stdout.String() + stderr.String()
	if actual != code || !strings.Contains(strings.Join(strings.Fields(output), " "), expectedText) {
		s.t.Fatalf("ration %q exited %d, expected %d with %q:\n%s", args, actual, code, expectedText, output)
	}
	return stdout.String()
}

// requireReservation returns the id of a reservation that must be granted.
func (s shell) requireReservation(args ...string) string {
	s.t.Helper()
	return strings.Fields(s.assertCommand(0, "Reserved", append([]string{"reserve"}, args...)...))[1]
}

func writeFile(t *testing.T, name, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	requireNoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

var freePorts = []string{"--grpc-addr=127.0.0.1:0", "--http-addr=127.0.0.1:0"}

// process is dev, serve or proxy, running as a subprocess.
type process struct {
	t     *testing.T
	cmd   *exec.Cmd
	pipe  *os.File
	lines *bufio.Scanner // of standard output and standard error
}

// startProcess runs dev or serve on free ports.
func startProcess(t *testing.T, cmd *exec.Cmd) *process {
	t.Helper()
	cmd.Args = append(cmd.Args, freePorts...)
	return startCommand(t, cmd)
}

func startCommand(t *testing.T, cmd *exec.Cmd) *process {
	t.Helper()
	r, w, err := os.Pipe()
	requireNoError(t, err)
	defer w.Close()
	cmd.Env = append(cmd.Environ(), asCommandVariable+"=1", "RATION_DRAIN_DELAY=0s")
	cmd.Stdout, cmd.Stderr = w, w
	requireNoError(t, cmd.Start())
	t.Cleanup(func() {
		// It may have exited already.
		_, _, _ = cmd.Process.Signal(syscall.SIGTERM), cmd.Wait(), r.Close()
	})
	return &process{t, cmd, r, bufio.NewScanner(r)}
}

// waitForLine returns the next output line that contains expectedText.
func (p *process) waitForLine(expectedText string) string {
	p.t.Helper()
	requireNoError(p.t, p.pipe.SetReadDeadline(time.Now().Add(2*time.Minute)))
	for p.lines.Scan() {
		p.t.Log(p.lines.Text())
		if strings.Contains(p.lines.Text(), expectedText) {
			return p.lines.Text()
		}
	}
	p.t.Fatalf("the output ended without %q: %v", expectedText, p.lines.Err())
	return ""
}

// waitForShell waits until a process started with --json is serving, and returns a shell for its address.
func (p *process) waitForShell(flags ...string) shell {
	p.t.Helper()
	var info devInfo
	requireNoError(p.t, json.Unmarshal([]byte(p.waitForLine(`"grpc_addr"`)), &info))
	return shell{p.t, append(flags, "--addr", info.GRPCAddr)}
}

// stopWithSignal sends a signal and returns the exit code.
func (p *process) stopWithSignal(signal syscall.Signal) int {
	p.t.Helper()
	requireNoError(p.t, p.cmd.Process.Signal(signal))
	return p.waitForExit()
}

func (p *process) waitForExit() int {
	_, _ = io.Copy(p.t.Output(), p.pipe)
	_ = p.cmd.Wait()
	return p.cmd.ProcessState.ExitCode()
}

func newRationCommand(args ...string) *exec.Cmd { return exec.Command(os.Args[0], args...) }
