package main

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/jackc/pgx/v5"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/testcluster"
)

// spendBudget doubles the limit "budget" by a grant, and sets its usage to 85%, which fires two alerts.
func spendBudget(ctx context.Context, t *trial) error {
	const policyMaxNanoUSD = 1e15
	budget := &rationv1.Counter{Limit: "budget"}
	if _, err := t.admin.Grant(ctx, &rationv1.GrantRequest{Counter: budget, Amount: policyMaxNanoUSD}); err != nil {
		return err
	}
	_, err := t.admin.Adjust(ctx, &rationv1.AdjustRequest{Counter: budget, Used: new(int64(2 * policyMaxNanoUSD * 0.85))})
	return err
}

// openSnapshot holds a snapshot until the trial ends, as pg_dump or a forgotten psql does.
func openSnapshot(ctx context.Context, t *trial) error {
	conn, err := pgx.ConnectConfig(ctx, t.db.Config())
	if err != nil {
		return err
	}
	t.onClose(func() error { return conn.Close(ctx) })
	_, err = conn.Exec(ctx, "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT FROM ration.clock")
	return err
}

// prepareDatabase creates the overrides, history and counters that the scenario starts with.
func prepareDatabase(ctx context.Context, t *trial) error {
	_, err := t.db.Exec(ctx, `
		WITH noted AS (UPDATE ration.settings SET overrides_revision = $1)
		INSERT INTO ration.overrides (limit_id, subject, max)
		SELECT id, 'user-' || n, 1e13 FROM ration.limits, generate_series(0, $1 - 1) AS n WHERE name = 'per-user'`, t.overrides)
	if err != nil {
		return fmt.Errorf("add overrides: %w", err)
	}
	if t.accountPlan != "" {
		if err := createAccounts(ctx, t); err != nil {
			return fmt.Errorf("create the accounts: %w", err)
		}
	}
	tr, err := openClientTransport(t, t.runningReplicas)
	if err != nil {
		return err
	}
	if err := fillHistory(ctx, t, tr); err != nil {
		return fmt.Errorf("fill the history: %w", err)
	}
	if err := createUserCounters(ctx, t, tr); err != nil {
		return fmt.Errorf("create the counters: %w", err)
	}
	// The expiry checks for those calls are not caused by the measured round.
	if _, err = t.db.Exec(ctx, "TRUNCATE ration.expiry_queue"); err != nil {
		return err
	}
	if err = t.waitForReports(ctx); err == nil && t.history > 0 {
		waitUntilIdle(t.storePID)
	}
	if err != nil || t.prepare == nil {
		return err
	}
	return t.prepare(ctx, t)
}

// historyDayCount is the number of days over which fillHistory spreads the reservations.
const historyDayCount = 90

// fillHistory creates the scenario's history with real calls, unless an earlier round has.
func fillHistory(ctx context.Context, t *trial, tr transport) error {
	var isFilled bool
	err := t.db.QueryRow(ctx, "SELECT EXISTS (SELECT FROM ration.history)").Scan(&isFilled)
	if err != nil || isFilled || t.history == 0 {
		return err
	}
	log.Printf("%s: making %d reservations first", t.name, t.history)
	const callerCount = 1024
	iterate := reserveAndSettle(&t.workload, tr)
	for daysAgo := historyDayCount - 1; daysAgo >= 0 && err == nil; daysAgo-- {
		if _, err := t.db.Exec(ctx, "UPDATE ration.settings SET clock_offset = make_interval(days => $1)", -daysAgo); err != nil {
			return err
		}
		err = runCallers(ctx, newCallers(callerCount, uint64(callerCount+daysAgo)), func(ctx context.Context, c *caller) (err error) {
			for err == nil && c.acknowledged.charges <= int64(t.history/historyDayCount/callerCount) {
				err = iterate(ctx, c)
			}
			return err
		})
	}
	return err
}

// createUserCounters gives each user a counter for today, unless they all have one, so that a round
// measures updates and not inserts. It also exhausts the limit of the users on the plan "trial".
func createUserCounters(ctx context.Context, t *trial, tr transport) error {
	var counterCount int
	err := t.db.QueryRow(ctx, "SELECT count(*) FROM ration.usage WHERE limit_name = 'per-user' AND window_start = date_trunc('day', now(), 'UTC')").
		Scan(&counterCount)
	if err != nil || t.firstCalls || counterCount >= t.users {
		return err
	}
	return t.callForEachUser(ctx, func(ctx context.Context, c *caller, n int) error {
		return tr.record(ctx, c.index, formatUserName(n), t.getLabels(n), trialTokens)
	})
}

// callForEachUser runs call concurrently, with the number of each user.
func (w *workload) callForEachUser(ctx context.Context, call func(ctx context.Context, c *caller, n int) error) error {
	callers := newCallers(newStandardWorkload().callers, 0)
	return runCallers(ctx, callers, func(ctx context.Context, c *caller) (err error) {
		for n := c.index; n < w.users && err == nil; n += len(callers) {
			err = call(ctx, c, n)
		}
		return err
	})
}

// waitUntilIdle returns when Postgres has finished the background work that fillHistory caused, or
// after a minute.
func waitUntilIdle(pid int) {
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); {
		before := testcluster.GetCPUTime(pid)
		time.Sleep(2 * time.Second)
		if testcluster.GetCPUTime(pid)-before < 60*time.Millisecond {
			return
		}
	}
}
