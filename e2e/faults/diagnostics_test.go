//go:build linux

package faults

import (
	"context"
	"os"
	"path/filepath"
	"time"

	"github.com/jackc/pgx/v5"
)

// maxLogBytes is how much of the end of each log a failed test prints.
const maxLogBytes = 3000

// logOnFailure prints the end of getLog's result if the test fails. Cleanups run in reverse order, so call
// it after registering the cleanup that stops the process.
func (c *cluster) logOnFailure(name string, getLog func() string) {
	c.t.Cleanup(func() {
		if c.t.Failed() {
			log := getLog()
			c.t.Logf("%s:\n%s", name, log[max(0, len(log)-maxLogBytes):])
		}
	})
}

// logPostgresOnFailure prints the primary's log and the state of its processes if the test fails.
func (c *cluster) logPostgresOnFailure() {
	c.logOnFailure("the primary", func() string {
		log, err := os.ReadFile(filepath.Join(c.pair.GetPrimaryDir(), "postgres.log"))
		if err != nil {
			return err.Error()
		}
		return string(log)
	})
	c.logOnFailure("the primary's pg_stat_activity", func() string {
		activity, err := c.describeActivity()
		if err != nil {
			return err.Error()
		}
		return activity
	})
}

func (c *cluster) describeActivity() (activity string, err error) {
	primary := c.pair.GetPrimary()
	if primary == nil {
		return "The primary is stopped.", nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second) // t.Context is cancelled before cleanups run.
	defer cancel()
	conn, err := pgx.Connect(ctx, primary.URL())
	if err != nil {
		return "", err
	}
	defer conn.Close(ctx)
	err = conn.QueryRow(ctx, `
		SELECT format(E'%s\npg_is_in_recovery() = %s, synchronous_standby_names = %L',
			string_agg(concat_ws(' | ', pid, backend_type, state, wait_event, now() - xact_start, left(query, 50)), E'\n'),
			pg_is_in_recovery(), current_setting('synchronous_standby_names'))
		FROM pg_stat_activity WHERE state IS DISTINCT FROM 'idle' AND pid <> pg_backend_pid()`).Scan(&activity)
	return activity, err
}
