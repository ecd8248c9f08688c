package localpg

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// The postmaster's shutdown signals. A fast shutdown ends the sessions and writes a checkpoint. An
// immediate shutdown exits at once, and the next start runs crash recovery.
const (
	fastShutdown      = syscall.SIGINT
	immediateShutdown = syscall.SIGQUIT
)

const (
	pollInterval = 5 * time.Millisecond
	stopTimeout  = time.Minute
	// startTimeout allows time for crash recovery.
	startTimeout = 5 * time.Minute
)

// pidFile has the postmaster's id on its first line, and its state on the eighth.
const pidFile = "postmaster.pid"

var errPortTaken = errors.New("the port is taken")

// process is the postmaster.
type process struct {
	cmd  *exec.Cmd
	done chan struct{}
}

// startPostmaster starts the postmaster and waits until it accepts connections.
func (p *Postgres) startPostmaster(ctx context.Context, settings map[string]string) error {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	cluster, err := os.Open(p.dir.joinPath(clusterDir))
	if err != nil {
		return err
	}
	defer cluster.Close()
	if err := p.cleanUpPreviousRun(ctx, cluster); err != nil {
		return err
	}
	log, err := os.OpenFile(p.dir.joinPath(logFile), os.O_CREATE|os.O_WRONLY|os.O_TRUNC|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()

	cmd := p.programs.newCommand(context.WithoutCancel(ctx), "postgres", "-h", host, "-p", strconv.Itoa(p.port), "-k", "")
	for name, value := range settings {
		cmd.Args = append(cmd.Args, "-c", name+"="+value)
	}
	setDataDir(cmd, cluster)
	cmd.Stdout, cmd.Stderr = log, log
	if p.process, err = startProcess(cmd); err != nil {
		return err
	}
	if err := pollUntil(ctx, p.isReady); err != nil {
		return errors.Join(err, p.process.stop())
	}
	return nil
}

// cleanUpPreviousRun stops the processes that a killed run left behind. Every Postgres process
// inherits the descriptor cluster, so its lock is free only when all have exited.
func (p *Postgres) cleanUpPreviousRun(ctx context.Context, cluster *os.File) error {
	if errors.Is(tryLock(cluster), ErrInUse) {
		if pid, _ := p.readPIDFile(); pid > 0 {
			_ = syscall.Kill(pid, fastShutdown) // It may have exited already.
		}
		if err := waitForLock(ctx, cluster); err != nil {
			return err
		}
	}
	// Postgres would trust the PID in this file, which may now belong to a zombie or an unrelated
	// process.
	if err := os.Remove(p.dir.joinPath(clusterDir, pidFile)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func waitForLock(ctx context.Context, dir *os.File) error {
	ctx, cancel := context.WithTimeout(ctx, stopTimeout)
	defer cancel()
	if err := pollUntil(ctx, func() (bool, error) { return !errors.Is(tryLock(dir), ErrInUse), nil }); err != nil {
		return fmt.Errorf("wait for the previous run's processes to exit: %w", err)
	}
	return nil
}

func (p *Postgres) readPIDFile() (pid int, state string) {
	text, _ := os.ReadFile(p.dir.joinPath(clusterDir, pidFile))
	lines := strings.Split(string(text), "\n")
	pid, _ = strconv.Atoi(lines[0])
	if len(lines) >= 8 {
		state = strings.TrimSpace(lines[7])
	}
	return pid, state
}

func (p *Postgres) isReady() (bool, error) {
	select {
	case <-p.process.done:
		log, _ := os.ReadFile(p.dir.joinPath(logFile))
		if strings.Contains(string(log), "could not bind") {
			return false, fmt.Errorf("%w: %d", errPortTaken, p.port)
		}
		return false, fmt.Errorf("the postmaster exited:\n%s", log)
	default:
		_, state := p.readPIDFile()
		return state == "ready" || state == "standby", nil
	}
}

func pollUntil(ctx context.Context, done func() (bool, error)) error {
	for {
		if ok, err := done(); ok || err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(pollInterval):
		}
	}
}

func startProcess(cmd *exec.Cmd) (*process, error) {
	// In its own process group Postgres does not receive Ctrl-C, so it serves until its parent has
	// drained.
	cmd.SysProcAttr.Setpgid = true
	stopWithParent(cmd.SysProcAttr)
	p := &process{cmd: cmd, done: make(chan struct{})}
	started := make(chan error)
	go func() {
		// Linux sends Pdeathsig when the forking thread exits, so that thread must outlive the process.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer close(p.done)
		started <- cmd.Start()
		_ = cmd.Wait() // the log has the cause
	}()
	return p, <-started
}

func (p *process) stop() error {
	_ = p.cmd.Process.Signal(fastShutdown) // It may have exited already.
	select {
	case <-p.done:
		return nil
	case <-time.After(stopTimeout):
		return errors.Join(fmt.Errorf("the fast shutdown of Postgres did not finish within %v", stopTimeout), p.cmd.Process.Signal(immediateShutdown))
	}
}
