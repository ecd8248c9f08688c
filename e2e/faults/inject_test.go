//go:build linux

package faults

import (
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/ration/ration/internal/testing/netfault"
	"github.com/ration/ration/internal/testing/testcluster"
)

// fault is one kind of failure. inject causes it, and returns after undoing it.
type fault struct {
	name         string
	longRunCount int
	inject       func(*injector, *replica)
}

var faults = []fault{
	{"replica killed", 40, (*injector).killReplica},
	{"replica frozen in a transaction", 12, func(in *injector, r *replica) { in.freezeReplica(r, netfault.Deliver) }},
	{"replica frozen with a pipeline half sent", 10, func(in *injector, r *replica) { in.freezeReplica(r, netfault.Truncate) }},
	{"connection closed before the commit", 35, func(in *injector, r *replica) { in.closeConnectionAtWrite(r, netfault.CloseBeforeRequest) }},
	{"connection closed after the commit", 35, func(in *injector, r *replica) { in.closeConnectionAtWrite(r, netfault.CloseBeforeResponse) }},
	{"clients' connections closed", 25, func(_ *injector, r *replica) { r.clientProxy.CloseConnections() }},
	{"traffic dropped between a replica and Postgres", 10, func(in *injector, r *replica) { in.dropTraffic(in.pair.GetPrimaryProxy(r.gateway)) }},
	{"traffic dropped between clients and a replica", 6, func(in *injector, r *replica) { in.dropTraffic(r.clientProxy) }},
	{"Postgres killed", 12, (*injector).killPostgres},
	{"disk writes fail", 6, (*injector).failDiskWrites},
	{"rolling restart", 6, (*injector).restartAllReplicas},
	{"standby disconnected, then promoted", 3, (*injector).failOver},
}

// The names of a batch's prepared statements, as they appear in Postgres's protocol.
const (
	lockStatement  = "\x00lock_counters\x00"
	writeStatement = "\x00write_batch\x00"
)

type injector struct {
	*load
	random *rand.Rand
	// unreplicated has the intervals in which Postgres may have exposed commits that a failover then
	// lost.
	unreplicated []span
}

func (in *injector) killReplica(r *replica) {
	// Kill the replica as it sends a batch, so that the batch commits and its response is lost.
	process := r.Process
	in.waitForSignal("a batch is written", in.pair.GetPrimaryProxy(r.gateway).InterceptRequest(writeStatement, netfault.Deliver, process.Kill))
	in.assertExitCode(r, -1)
	in.startReplica(r)
}

func (in *injector) restartAllReplicas(*replica) {
	for _, r := range in.replicas {
		in.requireNoError(r.Signal(syscall.SIGTERM))
		in.assertExitCode(r, 0)
		in.startReplica(r)
	}
}

func (in *injector) assertExitCode(r *replica, expectedCode int) {
	output, code := r.Wait()
	r.clientProxy.SetTarget("")
	if code != expectedCode || strings.Contains(output, "panic") {
		in.t.Errorf("a replica exited with %d, expected %d:\n%s", code, expectedCode, output)
	}
}

// freezeReplica stops r while it holds locks, and resumes it only after the other replicas have
// served calls.
func (in *injector) freezeReplica(r *replica, action netfault.FaultAction) {
	stop := func() { _ = r.Signal(syscall.SIGSTOP) } // If the process has exited, SIGCONT fails the test.
	in.waitUntil("the replica is frozen with locks", func() bool {
		in.requireNoError(r.Signal(syscall.SIGCONT)) // In the previous attempt, the wait for the locks timed out.
		in.waitForSignal("a batch takes locks", in.pair.GetPrimaryProxy(r.gateway).InterceptRequest(lockStatement, action, stop))
		time.Sleep(300 * time.Millisecond) // Let the earlier batches commit.
		conn := in.connect()
		defer conn.Close(in.t.Context())
		var holds bool
		in.requireNoError(conn.QueryRow(in.t.Context(), `SELECT count(*) > 0 FROM pg_stat_activity
			WHERE backend_xid IS NOT NULL AND wait_event = 'ClientRead' AND state_change < now() - interval '150 ms'`).Scan(&holds))
		return holds
	})
	in.waitForResponses(20, r)
	in.requireNoError(r.Signal(syscall.SIGCONT))
}

func (in *injector) closeConnectionAtWrite(r *replica, action netfault.FaultAction) {
	in.waitForSignal("a batch is written", in.pair.GetPrimaryProxy(r.gateway).InterceptRequest(writeStatement, action, nil))
}

// dropTraffic drops p's traffic for up to 2 s. Neither side is told that the old connections are
// dead.
func (in *injector) dropTraffic(p *netfault.Proxy) {
	p.DropTraffic()
	time.Sleep(time.Duration(in.random.Int64N(int64(2 * time.Second))))
	p.RestoreTraffic()
}

func (in *injector) killPostgres(*replica) {
	in.crashPrimary(syscall.SIGKILL)
	in.requireNoError(in.pair.RestartPrimary(in.t.Context()))
}

// finalCrashSignal lets a postmaster that is never restarted free its shared memory.
const finalCrashSignal = syscall.SIGQUIT

// crashPrimary kills every process of the primary. The postmaster gets signal.
func (in *injector) crashPrimary(signal syscall.Signal) {
	primary := in.pair.GetPrimary()
	in.requireNoError(syscall.Kill(primary.PID(), syscall.SIGSTOP)) // so that it forks no more children
	for _, child := range testcluster.ListChildPIDs(primary.PID()) {
		_ = syscall.Kill(child, syscall.SIGKILL) // it may have ended
	}
	in.requireNoError(syscall.Kill(primary.PID(), signal))
	if signal != syscall.SIGKILL {
		in.requireNoError(syscall.Kill(primary.PID(), syscall.SIGCONT))
	}
	in.waitForSignal("Postgres has died", primary.Done())
	in.drainLog()
}

// failDiskWrites prevents Postgres from creating the next WAL file, as a full disk does. Postgres
// panics with commits in progress.
func (in *injector) failDiskWrites(*replica) {
	log := filepath.Join(in.pair.GetPrimaryDir(), "postgres", "pg_wal")
	in.requireNoError(os.Chmod(log, 0o500))
	in.waitUntil("Postgres fails", func() bool { return in.pair.ExecOnPrimary(in.t.Context(), "SELECT pg_switch_wal()") != nil })
	time.Sleep(500 * time.Millisecond)
	in.requireNoError(os.Chmod(log, 0o700))
	if !strings.Contains(in.drainLog(), "PANIC") {
		in.t.Error("Postgres did not panic")
	}
	// The postmaster may be in crash recovery, where a fast shutdown can hang; or it may have exited.
	_ = syscall.Kill(in.pair.GetPrimary().PID(), syscall.SIGQUIT)
	in.waitForSignal("Postgres has exited", in.pair.GetPrimary().Done())
	in.requireNoError(in.pair.RestartPrimary(in.t.Context()))
}

// failOver first disconnects the standby for longer than a batch waits for it, so that the primary
// has visible commits that the standby lacks.
func (in *injector) failOver(*replica) {
	from := in.getElapsed()
	in.pair.ReplicationProxy.DropTraffic()
	time.Sleep(3500 * time.Millisecond)
	in.crashPrimary(finalCrashSignal)
	in.unreplicated = append(in.unreplicated, span{from, in.getElapsed()})
	in.pair.ReplicationProxy.CloseConnections()
	in.pair.ReplicationProxy.RestoreTraffic()
	in.requireNoError(in.pair.PromoteStandby(in.t.Context()))
	in.requireNoError(in.pair.ReplaceStandby(in.t.Context()))
}
