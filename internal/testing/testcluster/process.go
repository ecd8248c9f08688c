// Package testcluster starts real processes on loopback for benchmarks and fault tests: replicas,
// PgBouncer, and Postgres with a standby. The functions that read /proc need Linux.
package testcluster

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
)

const startTimeout = 30 * time.Second

// Process is a server process that [StartProcess] started.
type Process struct {
	Addr   string
	cmd    *exec.Cmd
	exited chan struct{}
	output outputBuffer
}

// outputBuffer is a strings.Builder that can be read while a process writes to it.
type outputBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *outputBuffer) Write(data []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(data)
}

func (b *outputBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

// FindFreeAddr returns a loopback address that nothing listens on.
func FindFreeAddr(ctx context.Context) (string, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	defer listener.Close()
	return listener.Addr().String(), nil
}

// retryOnTakenPort calls start again if another process took a port between [FindFreeAddr] and the bind.
func retryOnTakenPort[T any](start func() (T, error)) (server T, err error) {
	for range 3 {
		if server, err = start(); err == nil || !strings.Contains(strings.ToLower(err.Error()), "address already in use") {
			break
		}
	}
	return server, err
}

// StartProcess runs a command, and returns once it accepts connections at addr.
func StartProcess(ctx context.Context, cmd *exec.Cmd, network, addr string) (*Process, error) {
	p := &Process{Addr: addr, cmd: cmd, exited: make(chan struct{})}
	cmd.Stdout, cmd.Stderr = &p.output, &p.output
	cmd.SysProcAttr = newKillWithParentAttr()
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	go func() {
		_ = cmd.Wait() // Wait reports the exit code.
		close(p.exited)
	}()
	for deadline := time.After(startTimeout); ; {
		if conn, err := new(net.Dialer).DialContext(ctx, network, addr); err == nil {
			return p, conn.Close()
		}
		select {
		case <-p.exited:
			return nil, fmt.Errorf("%s exited: %s", cmd.Path, &p.output)
		case <-deadline:
			p.Kill()
			return nil, fmt.Errorf("%s did not listen on %s: %s", cmd.Path, addr, &p.output)
		case <-time.After(10 * time.Millisecond):
		}
	}
}

// Kill ends the process as kill -9 does.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill() // it may have exited
	<-p.exited
}

// Signal sends the process a signal.
func (p *Process) Signal(signal syscall.Signal) error { return p.cmd.Process.Signal(signal) }

// Wait returns, once the process has ended, all that it printed and its exit code,
// which is -1 after a signal.
func (p *Process) Wait() (output string, code int) {
	<-p.exited
	return p.output.String(), p.cmd.ProcessState.ExitCode()
}

// GetLog returns what the process has printed so far, followed by its exit status if it has ended.
func (p *Process) GetLog() string {
	select {
	case <-p.exited:
		return p.output.String() + "The process has ended: " + p.cmd.ProcessState.String()
	default:
		return p.output.String()
	}
}

// PID is the process id.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// GetPeakResidentBytes returns the peak resident set size of the process.
func (p *Process) GetPeakResidentBytes() int64 {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID()))
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	var kilobytes int64
	_, _ = fmt.Sscan(rest, &kilobytes) // zero if the process has gone
	return kilobytes << 10
}

// GetCPUTime returns the CPU time of process pid and its children, running or exited.
func GetCPUTime(pid int) time.Duration {
	const tick = 10 * time.Millisecond
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	_, rest, _ := strings.Cut(string(stat), ") ")
	fields := strings.Fields(rest)
	if len(fields) < 15 {
		return 0
	}
	var total time.Duration
	for _, field := range fields[11:15] { // utime, stime, cutime, cstime
		ticks, _ := strconv.Atoi(field)
		total += time.Duration(ticks) * tick
	}
	for _, child := range ListChildPIDs(pid) {
		total += GetCPUTime(child)
	}
	return total
}

// ListChildPIDs returns the ids of a process's children.
func ListChildPIDs(pid int) (children []int) {
	list, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%d/children", pid, pid))
	for field := range strings.FieldsSeq(string(list)) {
		if child, err := strconv.Atoi(field); err == nil {
			children = append(children, child)
		}
	}
	return children
}

// GetOwnCPUTime returns the CPU time of the current process, without its children.
func GetOwnCPUTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // it fails only on bad arguments
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
