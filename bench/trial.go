package main

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/localpg"
	"github.com/ration/ration/internal/testing/testcluster"
)

// trial is one round of one scenario. It starts and stops its own processes, so that none runs in
// the background of another trial.
type trial struct {
	*scenario
	options *options
	dir     string
	closers []func() error

	transport       transport
	serverProcesses []*testcluster.Process
	storePID        int
	pair            *testcluster.Pair           // set if the scenario has a standby
	db              *pgx.Conn                   // set for Ration only
	runningReplicas []*testcluster.Replica      // set for Ration only
	admin           rationv1.AdminServiceClient // set for Ration only
	// checkStore compares the store with the acknowledged charges, and may add sizes to the
	// measurement.
	checkStore func(context.Context, chargeTotals, *measurement) error
}

func (t *trial) onClose(f func() error) { t.closers = append(t.closers, f) }

func (t *trial) killOnClose(p *testcluster.Process) {
	t.onClose(func() error {
		p.Kill()
		return nil
	})
}

func (t *trial) close() (err error) {
	for _, f := range slices.Backward(t.closers) {
		err = errors.Join(err, f())
	}
	return err
}

// withTrial starts a scenario's processes, and stops them after use.
func withTrial(ctx context.Context, s *scenario, o *options, use func(*trial) error) (err error) {
	t := &trial{scenario: s, options: o}
	defer func() { err = errors.Join(err, t.close()) }()
	if t.dir, err = os.MkdirTemp("", "ration-bench-"); err != nil {
		return err
	}
	t.onClose(func() error { return os.RemoveAll(t.dir) })
	if err := s.start(ctx, t); err != nil {
		return err
	}
	return use(t)
}

func (t *trial) measureRound(ctx context.Context, round int) (m measurement, err error) {
	callers, iterate := newCallers(t.callers, uint64(round)), t.newIteration(&t.workload, t.transport)
	runtime.GC()
	if _, _, err := runLoad(ctx, callers, max(t.options.warmUp, t.warmUp), iterate); err != nil {
		return m, err
	}
	if err := t.waitForReports(ctx); err != nil {
		return m, err
	}
	before := t.getCPUTimes()
	m, calls, err := runLoad(ctx, callers, t.options.duration, iterate)
	if err != nil {
		return m, err
	}
	loadEndedAt := time.Now()
	if err := t.waitForReports(ctx); err != nil {
		return m, err
	}
	m.reportsTime = time.Since(loadEndedAt)
	m.rate = float64(calls) / (m.loadTime + m.reportsTime).Seconds()
	for i, after := range t.getCPUTimes() {
		m.cpu[i] = (after - before[i]) / time.Duration(calls)
	}
	if t.latencyTarget != nil {
		m.reserveP50, m.reserveP99 = computeReserveLatency(callers)
	}
	m.residentBytes = t.getResidentBytes()
	return m, t.finishRound(ctx, callers, &m)
}

// waitForReports returns when `ration top` has every charge. A peer has no reports.
func (t *trial) waitForReports(ctx context.Context) error {
	for t.admin != nil {
		top, err := t.admin.Top(ctx, &rationv1.TopRequest{})
		if err != nil || top.GetBehind() == nil {
			return err
		}
	}
	return nil
}

// finishRound settles the open reservations and checks the store.
func (t *trial) finishRound(ctx context.Context, callers []*caller, m *measurement) error {
	if err := runCallers(ctx, callers, settleOpenReservations(t.transport)); err != nil {
		return err
	}
	var acknowledged chargeTotals
	for _, c := range callers {
		acknowledged.charges, acknowledged.tokens = acknowledged.charges+c.acknowledged.charges, acknowledged.tokens+c.acknowledged.tokens
	}
	return t.checkStore(ctx, acknowledged, m)
}

func (t *trial) getResidentBytes() int64 {
	if len(t.serverProcesses) == 0 {
		return 0
	}
	return t.serverProcesses[0].GetPeakResidentBytes()
}

// getCPUTimes returns the CPU time used so far by the load generator, the server and the store.
func (t *trial) getCPUTimes() (used [3]time.Duration) {
	for _, p := range t.serverProcesses {
		used[1] += testcluster.GetCPUTime(p.PID())
	}
	used[0], used[2] = testcluster.GetOwnCPUTime(), testcluster.GetCPUTime(t.storePID)
	return used
}

// startPostgres runs Postgres with its default settings, and returns the URL of its Unix socket,
// since Envoy also reaches Redis by one. A scenario with a history keeps its database. The others
// get an empty one but share the data directory, so that Postgres recycles its WAL files as it
// does in production: creating a WAL file stalls it.
func (t *trial) startPostgres(ctx context.Context) (pg *localpg.Postgres, socketURL string, err error) {
	name := "postgres"
	if t.history > 0 {
		name = "history-" + strconv.Itoa(t.history)
	}
	if err := os.Chmod(t.dir, 0o777|os.ModeSticky); err != nil { //nolint:gosec // Under root, Postgres is another user.
		return nil, "", err
	}
	settings := map[string]string{"unix_socket_directories": t.dir}
	if t.hasStandby {
		pg, err = t.startPair(ctx, settings)
	} else if pg, err = localpg.Start(ctx, localpg.Options{Dir: filepath.Join(t.options.dataDir, name), Settings: settings}); err == nil {
		t.onClose(pg.Stop)
	}
	if err != nil {
		return nil, "", err
	}
	t.storePID = pg.PID()
	u, err := url.Parse(pg.URL())
	if err != nil {
		return nil, "", err
	}
	u.RawQuery, u.Host = url.Values{"host": {t.dir}, "port": {u.Port()}}.Encode(), ""
	if t.history > 0 {
		return pg, u.String(), nil
	}
	const empty = "DROP SCHEMA IF EXISTS ration CASCADE; DROP TABLE IF EXISTS counters, reservations"
	if out, err := pg.Command(ctx, "psql", "-qc", empty).CombinedOutput(); err != nil {
		return nil, "", fmt.Errorf("empty the database: %w: %s", err, out)
	}
	return pg, u.String(), nil
}
