package main

import (
	"net"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/ration/ration/internal/testing/pgtest"
)

func TestDevKeepsChargesThroughKills(t *testing.T) {
	t.Parallel()
	assertChargesSurviveKills(t, t.TempDir(), newRationCommand)
}

func TestDevAsNonRootUser(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("the other tests already run as a non-root user")
	}
	// Not parallel: a fork while the copy is being written would make exec fail with ETXTBSY.
	nobody, err := user.Lookup("nobody")
	requireNoError(t, err)
	id, err := strconv.Atoi(nobody.Uid)
	requireNoError(t, err)
	home := t.TempDir()
	self, err := os.ReadFile(os.Args[0])
	requireNoError(t, err)
	copied := filepath.Join(home, "ration")
	requireNoError(t, os.WriteFile(copied, self, 0o755))
	requireNoError(t, os.Chmod(filepath.Dir(home), 0o755))
	requireNoError(t, os.Chown(home, id, id))
	t.Parallel()
	assertChargesSurviveKills(t, home, func(args ...string) *exec.Cmd {
		cmd := exec.Command(copied, args...)
		cmd.Env = append(os.Environ(), "HOME="+home)
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uint32(id), Gid: uint32(id)}}
		return cmd
	})
}

func assertChargesSurviveKills(t *testing.T, home string, command func(...string) *exec.Cmd) {
	dataDirectory := filepath.Join(home, "my data")
	start := func() *process {
		cmd := command("dev", "--json", "--data-dir", dataDirectory, "--clock=2030-01-01T12:00")
		cmd.Dir = home
		return startProcess(t, cmd)
	}
	killPostgres := func() {
		text, err := os.ReadFile(filepath.Join(dataDirectory, "postgres", "postmaster.pid"))
		requireNoError(t, err)
		pid, err := strconv.Atoi(strings.Fields(string(text))[0])
		requireNoError(t, err)
		requireNoError(t, syscall.Kill(pid, syscall.SIGKILL))
	}
	chargeRequest := func(dev *process, expected string) {
		sh := dev.waitForShell()
		sh.assertCommand(0, expected, "settle", sh.requireReservation("--user=alice"))
	}

	dev := start()
	chargeRequest(dev, "requests 1 0 3 2")
	second := start()
	second.waitForLine("stop the other `ration dev`")
	if code := second.waitForExit(); code != exitFailed {
		t.Errorf("a second dev exited %d", code)
	}
	dev.stopWithSignal(syscall.SIGKILL)

	dev = start()
	chargeRequest(dev, "requests 2 0 3 1")
	killPostgres()
	dev.waitForLine("Postgres exited")
	dev.waitForExit()

	dev = start()
	chargeRequest(dev, "requests 3 0 3 0")
	requireNoError(t, dev.cmd.Process.Signal(syscall.SIGSTOP)) // so that neither process observes the other's exit
	killPostgres()
	dev.stopWithSignal(syscall.SIGKILL)

	dev = start()
	dev.waitForShell().assertCommand(exitDenied, "Daily limit reached (3/3)", "reserve", "--user=alice")
	if code := dev.stopWithSignal(syscall.SIGINT); code != 0 {
		t.Errorf("Ctrl-C exited %d", code)
	}
	if _, err := os.Stat(filepath.Join(dataDirectory, "postgres", "postmaster.pid")); err == nil {
		t.Error("Postgres did not stop cleanly")
	}
}

func TestDevSuggestsCommandsThatWork(t *testing.T) {
	t.Parallel()
	pgtest.RequireProgram(t, "psql")
	dev := startProcess(t, newRationCommand("dev", "--data-dir", filepath.Join(t.TempDir(), "it's $mine & 100%")))
	runInShell := func(line string) string {
		cmd := exec.Command("sh", "-c", line)
		cmd.Env = append(os.Environ(), asCommandVariable+"=1")
		output, err := cmd.CombinedOutput()
		if err != nil {
			t.Fatalf("%s: %v\n%s", line, err, output)
		}
		return string(output)
	}
	id := strings.Fields(runInShell(dev.waitForLine(" reserve ")))[1]
	runInShell(strings.Replace(dev.waitForLine(" settle "), " ID ", " "+id+" ", 1))
	runInShell(dev.waitForLine(" status "))
	if rows := runInShell(dev.waitForLine("psql ")); !strings.Contains(rows, "daily-questions | alice") {
		t.Errorf("psql printed:\n%s", rows)
	}
}

func TestDevReloadsItsPolicyFile(t *testing.T) {
	t.Parallel()
	const head = "limits:\n  mine: {per: user, unit: requests, "
	url, file := pgtest.NewDatabase(t), writeFile(t, "policy.yaml", head+"window: day, max: 1}")
	dev := startProcess(t, newRationCommand("dev", "--json", "--database-url", url, "--policy", file, "--clock=2031-05-07T07:08:09", "--timezone=Asia/Shanghai"))
	sh := dev.waitForShell()
	sh.assertCommand(0, "mine day requests 0 0 1 1 2031-05-07T00:00:00Z", "status", "--user=alice")
	for _, save := range []struct{ text, logged, status string }{
		{"window: day, max: 7}", "policy applied", "0 0 7 7"},
		{"windw: day, max: 8}", "policy.yaml:2", "0 0 7 7"},
		{"window: week, max: 8}", "policy.yaml:2", "0 0 7 7"},
		{"window: day, max: 9}", "policy applied", "0 0 9 9"},
	} {
		requireNoError(t, os.Rename(writeFile(t, "saved", head+save.text), file))
		dev.waitForLine(save.logged)
		sh.assertCommand(0, save.status, "status", "--user=alice")
	}
	dev.stopWithSignal(syscall.SIGTERM)

	// With no file named, the stored policy is not replaced by the starter.
	startProcess(t, newRationCommand("dev", "--json", "--database-url", url)).waitForShell().assertCommand(0, "mine day requests 0 0 9 9", "status", "--user=alice")
	shell{t, append([]string{"--database-url", url}, keyFlags...)}.assertCommand(exitFailed, "ration dev --clock", "serve", freePorts[0], freePorts[1])
}

func TestDevValidatesFlagsBeforeCreatingFiles(t *testing.T) {
	t.Parallel()
	dataDirectory := filepath.Join(t.TempDir(), "data")
	sh := shell{t, []string{"--data-dir", dataDirectory}}
	sh.assertCommand(exitFailed, "--grpc-addr :0 is beyond loopback", "dev", "--grpc-addr=:0")
	sh.assertCommand(exitFailed, "--http-addr 0.0.0.0:0 is beyond loopback", "dev", "--http-addr=0.0.0.0:0")
	sh.assertCommand(exitFailed, "give a host and a port", "dev", "--grpc-addr=7420")
	sh.assertCommand(exitFailed, "bad.yaml:1", "dev", "--policy", writeFile(t, "bad.yaml", "limts: {}"))
	if _, err := os.Stat(dataDirectory); err == nil {
		t.Error("the data directory was created")
	}
}

func TestDevReportsAddressInUse(t *testing.T) {
	t.Parallel()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(t, err)
	defer listener.Close()
	shell{t: t}.assertCommand(exitFailed, "choose another --grpc-addr",
		"dev", "--database-url", pgtest.NewDatabase(t), "--grpc-addr", listener.Addr().String(), freePorts[1])
}

func TestPrintedURLsHaveNoPassword(t *testing.T) {
	for url, expected := range map[string]string{
		"postgres://me:secret@db/app?sslmode=require":        "postgres://me@db/app?sslmode=require",
		"postgres://db/app?password=secret&pool_max_conns=3": "postgres://db/app",
		"postgres://me:12#secret@db/app":                     "DATABASE_URL",
		"postgres://me:?secret@db/app":                       "DATABASE_URL",
		"postgres://db/app?password=a#secret":                "DATABASE_URL",
		"postgres://db/app?pass%77ord=secret":                "postgres://db/app",
		"host=db password=secret":                            "DATABASE_URL",
	} {
		if actual := redactDatabaseURL(url); actual != expected {
			t.Errorf("%s became %s, expected %s", url, actual, expected)
		}
	}
}
