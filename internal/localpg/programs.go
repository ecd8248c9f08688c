package localpg

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// binVariable is the environment variable that names the directory of the Postgres programs.
const binVariable = "RATION_POSTGRES_BIN"

const oldestMajor = 15

// installPatterns match the directories of packages that do not put postgres on the PATH.
var installPatterns = []string{
	"/usr/lib/postgresql/*/bin",                          // Debian, Ubuntu
	"/usr/pgsql-*/bin",                                   // Red Hat
	"/usr/libexec/postgresql*",                           // Alpine
	"/opt/homebrew/opt/postgresql*/bin",                  // Homebrew on Apple silicon
	"/usr/local/opt/postgresql*/bin",                     // Homebrew on Intel
	"/Applications/Postgres.app/Contents/Versions/*/bin", // Postgres.app
}

// programs is an installation of Postgres, and the account that runs it.
type programs struct {
	bin     string
	account account
}

// findPrograms finds an installation that can run the cluster in dir.
func findPrograms(ctx context.Context, dir *directory) (*programs, error) {
	account, err := findAccount(dir)
	if err != nil {
		return nil, err
	}
	// A cluster runs only on the major version that created it. major is 0 if there is no cluster yet.
	var major int
	if version, err := os.ReadFile(dir.joinPath(clusterDir, "PG_VERSION")); err == nil {
		_, _ = fmt.Sscan(string(version), &major)
	}
	if bin := os.Getenv(binVariable); bin != "" {
		if bin, err = filepath.Abs(bin); err != nil {
			return nil, err
		}
		named := &programs{bin, account}
		if err := named.checkVersion(ctx, major); err != nil {
			return nil, fmt.Errorf("%s: %w", binVariable, err)
		}
		return named, nil
	}
	for _, bin := range listInstalledDirs() {
		if installed := (&programs{bin, account}); installed.checkVersion(ctx, major) == nil {
			return installed, nil
		}
	}
	bin, err := downloadBuild(ctx, major, getDefaultSource())
	if err != nil {
		return nil, fmt.Errorf("no suitable Postgres is installed (install one, or set %s), and a download failed: %w", binVariable, err)
	}
	return &programs{bin, account}, nil
}

// listInstalledDirs returns the candidate directories: the one on the PATH, then the others, newest
// first.
func listInstalledDirs() []string {
	var dirs []string
	if path, err := exec.LookPath("postgres"); err == nil {
		// The other programs are in the directory of the symlink's target.
		if path, err = filepath.EvalSymlinks(path); err == nil {
			dirs = append(dirs, filepath.Dir(path))
		}
	}
	for _, pattern := range installPatterns {
		matches, _ := filepath.Glob(pattern)
		slices.Reverse(matches)
		dirs = append(dirs, matches...)
	}
	return dirs
}

// checkVersion returns an error if the installation cannot run a cluster of requiredMajor, or a new
// cluster if requiredMajor is 0.
func (p *programs) checkVersion(ctx context.Context, requiredMajor int) error {
	output, err := p.newCommand(ctx, "postgres", "--version").Output()
	if err != nil {
		return err
	}
	var major int
	if _, err := fmt.Sscanf(string(output), "postgres (PostgreSQL) %d", &major); err != nil {
		return fmt.Errorf("read the version %q: %w", output, err)
	}
	switch {
	case major < oldestMajor:
		return fmt.Errorf("%s is Postgres %d, and Ration needs %d or later", p.bin, major, oldestMajor)
	case requiredMajor != 0 && major != requiredMajor:
		return fmt.Errorf("%s is Postgres %d, and the data is from Postgres %d", p.bin, major, requiredMajor)
	}
	return nil
}

func (p *programs) newCommand(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, filepath.Join(p.bin, program), args...)
	cmd.Dir = "/" // The account may lack access to the current directory.
	// The user's PG* variables describe some other database.
	cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "PG") })
	cmd.Env = append(cmd.Env, "LC_ALL=C", "TZ=UTC")
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: p.account.credential}
	return cmd
}
