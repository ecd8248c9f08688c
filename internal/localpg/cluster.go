package localpg

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
)

// runInitdb creates a cluster with a random password.
func (p *Postgres) runInitdb(ctx context.Context, durable bool) error {
	password := rand.Text()
	secret, w, err := os.Pipe()
	if err != nil {
		return err
	}
	defer secret.Close()
	_, err = fmt.Fprintln(w, password)
	if err := errors.Join(err, w.Close(), p.programs.account.chown(secret)); err != nil {
		return err
	}
	cmd := p.programs.newCommand(ctx, "initdb", "--username="+superuser, "--auth=scram-sha-256",
		"--pwfile=/dev/stdin", "--encoding=UTF8", "--locale=C")
	if !durable {
		cmd.Args = append(cmd.Args, "--no-sync")
	}
	cmd.Stdin = secret
	return p.createCluster(ctx, p.dir, password, cmd)
}

// Backup copies the running cluster into dir, where Start can run it. args go
// to pg_basebackup: "--write-recovery-conf" makes the copy a standby.
func (p *Postgres) Backup(ctx context.Context, dir string, args ...string) error {
	target, err := lockDirectory(dir)
	if err != nil {
		return err
	}
	if target.hasCluster() {
		return errors.Join(fmt.Errorf("%s already holds a cluster", dir), target.unlock())
	}
	cmd := p.Command(ctx, "pg_basebackup", append([]string{"--checkpoint=fast"}, args...)...)
	return errors.Join(p.createCluster(ctx, target, p.password, cmd), target.unlock())
}

// createCluster runs cmd to write a cluster into stagingDir, and renames it when it is complete, so
// that an interrupted run leaves no partial cluster.
func (p *Postgres) createCluster(ctx context.Context, dir *directory, password string, cmd *exec.Cmd) error {
	path := dir.joinPath(stagingDir)
	if err := clearStaging(ctx, path); err != nil {
		return err
	}
	if err := errors.Join(os.Mkdir(path, 0o700), dir.writePassword(password)); err != nil {
		return err
	}
	staging, err := os.Open(path)
	if err != nil {
		return err
	}
	defer staging.Close()
	if err := errors.Join(tryLock(staging), p.programs.account.chown(staging)); err != nil {
		return err
	}
	setDataDir(cmd, staging)
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", cmd.Path, cmp.Or(ctx.Err(), err), output)
	}
	return os.Rename(path, dir.joinPath(clusterDir))
}

// clearStaging removes an incomplete cluster, after waiting for any program of a killed run that is
// still writing it.
func clearStaging(ctx context.Context, path string) error {
	if old, err := os.Open(path); err == nil {
		defer old.Close()
		if err := waitForLock(ctx, old); err != nil {
			return err
		}
	}
	return os.RemoveAll(path)
}

// setDataDir points cmd at a data directory, which it also inherits as
// descriptor 3.
func setDataDir(cmd *exec.Cmd, dir *os.File) {
	path := dir.Name()
	if cmd.SysProcAttr.Credential != nil && inheritedDirPath != "" {
		path = inheritedDirPath
	}
	cmd.Args = append(cmd.Args, "-D", path)
	cmd.ExtraFiles = []*os.File{dir}
}
