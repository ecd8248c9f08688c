// Package nodetest gives tests the npm packages that the repository's package.json lists.
package nodetest

import (
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/ration/ration/internal/testing/pgtest"
)

// RequirePackages installs the npm packages if they are missing or out of date, and returns the path of
// node_modules, which any script in the repository can import from. Without Node.js it skips the test, or
// fails it in CI.
func RequirePackages(t testing.TB) string {
	t.Helper()
	for _, program := range []string{"node", "npm", "make"} {
		pgtest.RequireProgram(t, program)
	}
	root := findRepositoryRoot(t)
	// The lock serializes the test binaries that run at once. Closing the file releases it.
	lock, err := os.Open(filepath.Join(root, "package.json"))
	if err != nil {
		t.Fatal(err)
	}
	defer lock.Close()
	if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX); err != nil {
		t.Fatalf("locking %s: %v", lock.Name(), err)
	}
	if output, err := exec.CommandContext(t.Context(), "make", "-C", root, "node_modules").CombinedOutput(); err != nil {
		t.Fatalf("installing the npm packages: %v\n%s", err, output)
	}
	return filepath.Join(root, "node_modules")
}

// findRepositoryRoot returns the nearest ancestor of the working directory that has a package-lock.json.
func findRepositoryRoot(t testing.TB) string {
	t.Helper()
	directory, err := os.Getwd()
	if err != nil {
		t.Fatal(err)
	}
	for ; directory != filepath.Dir(directory); directory = filepath.Dir(directory) {
		if _, err := os.Stat(filepath.Join(directory, "package-lock.json")); err == nil {
			return directory
		}
	}
	t.Fatal("no ancestor of the working directory has a package-lock.json")
	return ""
}
