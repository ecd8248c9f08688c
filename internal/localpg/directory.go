package localpg

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
)

// The entries of Options.Dir.
const (
	clusterDir   = "postgres"
	stagingDir   = "postgres.new"
	lockFile     = "postgres.lock"
	logFile      = "postgres.log"
	passwordFile = "postgres.pgpass"
)

// passwordPrefix gives passwordFile the pgpass format, which libpq and pgx read.
const passwordPrefix = "*:*:*:" + superuser + ":"

// directory is Options.Dir, locked against other processes.
type directory struct {
	path   string
	unlock func() error
}

func lockDirectory(path string) (*directory, error) {
	if path == "" {
		return nil, errors.New("the path of the data directory is empty")
	}
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	if err := makeDirectory(path); err != nil {
		return nil, fmt.Errorf("make the data directory: %w", err)
	}
	lock, err := os.OpenFile(filepath.Join(path, lockFile), os.O_CREATE|os.O_RDWR, 0o600)
	if err == nil {
		if err = tryLock(lock); err != nil {
			_ = lock.Close()
		}
	}
	if err != nil {
		return nil, fmt.Errorf("data directory %s: %w", path, err)
	}
	return &directory{path: path, unlock: sync.OnceValue(func() error { return unlockAndClose(lock) })}, nil
}

// makeDirectory creates path if it is missing, with a .gitignore, since it will hold a password.
func makeDirectory(path string) error {
	if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := os.MkdirAll(path, 0o700); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(path, ".gitignore"), []byte("*\n"), 0o600)
}

// tryLock takes a lock that the kernel drops when the last process holding f
// closes it or dies, so that it is never stale.
func tryLock(f *os.File) error {
	err := syscall.Flock(int(f.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
	if errors.Is(err, syscall.EWOULDBLOCK) {
		return ErrInUse
	}
	return err
}

// unlockAndClose unlocks f explicitly. Close alone would keep the lock while a child process,
// between fork and exec, has a copy of the descriptor.
func unlockAndClose(f *os.File) error {
	return errors.Join(syscall.Flock(int(f.Fd()), syscall.LOCK_UN), f.Close())
}

func (d *directory) joinPath(names ...string) string {
	return filepath.Join(d.path, filepath.Join(names...))
}

func (d *directory) hasCluster() bool {
	_, err := os.Stat(d.joinPath(clusterDir))
	return err == nil
}

func (d *directory) readPassword() (string, error) {
	line, err := os.ReadFile(d.joinPath(passwordFile))
	return strings.TrimPrefix(strings.TrimSpace(string(line)), passwordPrefix), err
}

func (d *directory) writePassword(password string) error {
	f, err := os.OpenFile(d.joinPath(passwordFile), os.O_CREATE|os.O_WRONLY|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = fmt.Fprintln(f, passwordPrefix+password)
	return errors.Join(err, f.Sync(), f.Close())
}
