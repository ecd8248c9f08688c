package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ration/ration/internal/store"
)

// This file has the flags of the commands that connect to Postgres directly, and migrate.

// databaseFlags are the flags of a command that requires a database.
type databaseFlags struct {
	DatabaseURL string `required:"" placeholder:"URL" help:"Postgres 15 or later, such as postgres://user:password@host/db."`
	schemaFlag
}

type schemaFlag struct {
	Schema string `default:"ration" help:"The Postgres schema that holds Ration's tables."`
}

func (f *databaseFlags) openStore(ctx context.Context) (*store.Store, error) {
	// An empty URL would connect to the database that the PG* environment variables name.
	if f.DatabaseURL == "" {
		return nil, errors.New("--database-url is empty")
	}
	return store.Open(ctx, f.DatabaseURL, f.Schema)
}

// migrateProgressInterval is how often migrate prints an operation that is still running.
const migrateProgressInterval = 5 * time.Second

type migrateCommand struct{ databaseFlags }

func (*migrateCommand) Help() string {
	return "It is safe to interrupt, to run again, and to run from many processes at once. " +
		"Once it has applied a migration, replicas of older releases refuse calls."
}

func (c *migrateCommand) Run(ctx context.Context, out *console) error {
	db, err := c.openStore(ctx)
	if err != nil {
		return err
	}
	defer db.Close()
	applied, err := db.Migrate(ctx, store.WithProgress(migrateProgressInterval, out.printMigrateProgress))
	if err != nil {
		return err
	}
	out.printValue(map[string]int{"applied": applied}, func() {
		out.printLinef("Schema %s is up to date. Migrations applied now: %d.", db.GetSchema(), applied)
	})
	return nil
}

// printMigrateProgress prints a line to standard error. Under --json it prints only slow
// operations, as log records.
func (c *console) printMigrateProgress(operation string, elapsed time.Duration) {
	switch elapsed = elapsed.Round(time.Second); {
	case c.isJSON && elapsed > 0:
		c.newLogger().Info(operation, "elapsed_seconds", elapsed.Seconds())
	case c.isJSON:
	case elapsed > 0:
		fmt.Fprintf(c.stderr, "%s (%s)\n", operation, elapsed)
	default:
		fmt.Fprintln(c.stderr, operation)
	}
}
