package localpg

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
)

const childVariable = "LOCALPG_TEST_CHILD_DIR"

// If childVariable is set, TestMain runs Postgres in that directory until the process is killed.
func TestMain(m *testing.M) {
	if dir := os.Getenv(childVariable); dir != "" {
		p, err := Start(context.Background(), Options{Dir: dir})
		if err != nil {
			panic(err)
		}
		fmt.Println(p.URL())
		<-p.Done()
		return
	}
	m.Run()
}

func startPostgres(t *testing.T, dir string) *Postgres {
	t.Helper()
	p, err := Start(t.Context(), Options{Dir: dir})
	requireNoError(t, err)
	t.Cleanup(func() { requireNoError(t, p.Stop()) })
	return p
}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func assertQueryResult(t *testing.T, url, sql, expected string) {
	t.Helper()
	conn, err := pgx.Connect(t.Context(), url)
	requireNoError(t, err)
	defer conn.Close(t.Context())
	results, err := conn.PgConn().Exec(t.Context(), sql).ReadAll()
	requireNoError(t, err)
	if got := string(results[len(results)-1].Rows[0][0]); got != expected {
		t.Errorf("%s = %q, expected %q", sql, got, expected)
	}
}

func TestClusterLifecycle(t *testing.T) {
	private := filepath.Join(t.TempDir(), "like root's home")
	requireNoError(t, os.Mkdir(private, 0o700))
	dir := filepath.Join(private, "my data")
	// A killed initdb leaves this directory behind.
	requireNoError(t, os.MkdirAll(filepath.Join(dir, stagingDir, "base"), 0o700))
	p := startPostgres(t, dir)
	assertQueryResult(t, p.URL(), "CREATE TABLE t AS SELECT 'kept' AS v; TABLE t", "kept")

	t.Run("is durable and requires a password", func(t *testing.T) {
		for name, expected := range map[string]string{
			"fsync": "on", "synchronous_commit": "on", "listen_addresses": "127.0.0.1", "unix_socket_directories": "",
		} {
			assertQueryResult(t, p.PublicURL(), "SHOW "+name, expected)
		}
		_, err := pgx.Connect(t.Context(), strings.Replace(p.URL(), p.password, "wrong", 1))
		if err == nil || !strings.Contains(err.Error(), "password authentication failed") {
			t.Errorf("a wrong password: %v", err)
		}
	})
	t.Run("refuses a second start", func(t *testing.T) {
		if _, err := Start(t.Context(), Options{Dir: dir}); !errors.Is(err, ErrInUse) {
			t.Errorf("got %v, expected ErrInUse", err)
		}
		assertQueryResult(t, p.URL(), "TABLE t", "kept")
	})
	t.Run("has a standby", func(t *testing.T) {
		standby := t.TempDir()
		requireNoError(t, p.Backup(t.Context(), standby, "--write-recovery-conf", "--no-sync"))
		assertQueryResult(t, startPostgres(t, standby).URL(), "SELECT v || pg_is_in_recovery() FROM t", "kepttrue")
	})
	t.Run("starts after Postgres was killed", func(t *testing.T) {
		requireNoError(t, syscall.Kill(p.PID(), syscall.SIGKILL))
		requireNoError(t, p.Stop())
		assertQueryResult(t, startPostgres(t, dir).URL(), "TABLE t", "kept")
	})
	t.Run("starts after its parent was killed", func(t *testing.T) {
		killParent(t, dir)
		assertQueryResult(t, startPostgres(t, dir).URL(), "TABLE t", "kept")
	})
	t.Run("names a bad setting", func(t *testing.T) {
		_, err := Start(t.Context(), Options{Dir: dir, Settings: map[string]string{"fsinc": "on"}})
		if err == nil || !strings.Contains(err.Error(), "fsinc") {
			t.Errorf("got %v, expected an error that contains %q", err, "fsinc")
		}
	})
}

// killParent runs Postgres from another process, and kills that process.
func killParent(t *testing.T, dir string) {
	t.Helper()
	parent := exec.CommandContext(t.Context(), os.Args[0])
	parent.Env = append(os.Environ(), childVariable+"="+dir)
	parent.Stderr = os.Stderr
	stdout, err := parent.StdoutPipe()
	requireNoError(t, err)
	requireNoError(t, parent.Start())
	_, err = bufio.NewReader(stdout).ReadString('\n')
	requireNoError(t, err)
	requireNoError(t, parent.Process.Kill())
	_ = parent.Wait()
	if runtime.GOOS != "linux" {
		return
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	if pollUntil(ctx, func() (bool, error) {
		_, err := os.Stat(filepath.Join(dir, clusterDir, pidFile))
		return err != nil, nil
	}) != nil {
		t.Error("Postgres outlived its parent")
	}
}

func TestUnlockingDoesNotWaitForAForkedChild(t *testing.T) {
	dir := t.TempDir()
	lock, err := os.Create(filepath.Join(dir, lockFile))
	requireNoError(t, err)
	requireNoError(t, tryLock(lock))
	duplicateFD, err := syscall.Dup(int(lock.Fd()))
	requireNoError(t, err)
	defer syscall.Close(duplicateFD)

	requireNoError(t, unlockAndClose(lock))
	again, err := lockDirectory(dir)
	requireNoError(t, err)
	requireNoError(t, again.unlock())
}

func TestInvalidBinVariableHasNoFallback(t *testing.T) {
	t.Setenv(binVariable, t.TempDir())
	_, err := Start(t.Context(), Options{Dir: t.TempDir()})
	if err == nil || !strings.Contains(err.Error(), binVariable) {
		t.Errorf("got %v, expected an error that contains %q", err, binVariable)
	}
}

func TestDownloadRejectsAChecksumMismatch(t *testing.T) {
	requestedPaths := make(chan string, 1)
	mirror := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		requestedPaths <- r.URL.Path
		fmt.Fprint(w, "not the pinned archive")
	}))
	defer mirror.Close()
	_, err := downloadBuild(t.Context(), 16, downloadSource{cacheDir: t.TempDir(), mirror: mirror.URL})
	if err == nil || !strings.Contains(err.Error(), "SHA-256 mismatch") {
		t.Fatalf("got %v, expected an error that contains %q", err, "SHA-256 mismatch")
	}
	if path := <-requestedPaths; !strings.Contains(path, "postgresql-16.") {
		t.Errorf("asked for %s, expected Postgres 16", path)
	}
}
