package pgtest

import (
	"os"
	"os/exec"
	"testing"
)

// RequireProgram returns the path of the first of names that is installed. If none is, it skips the
// test, or fails it when CI=true, so that CI never passes by skipping.
func RequireProgram(t testing.TB, names ...string) string {
	t.Helper()
	for _, name := range names {
		// Debian keeps daemons, such as PgBouncer, off an ordinary user's PATH.
		for _, candidate := range []string{name, "/usr/sbin/" + name} {
			if path, err := exec.LookPath(candidate); err == nil {
				return path
			}
		}
	}
	if os.Getenv("CI") == "true" {
		t.Fatalf("%s is not installed, and CI=true", names[0])
	}
	t.Skipf("install %s to run this test", names[0])
	return ""
}
