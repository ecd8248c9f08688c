package main

import (
	"context"
	_ "embed"
	"os"
	"time"

	"github.com/ration/ration/client"
	"github.com/ration/ration/internal/apikey"
	"github.com/ration/ration/internal/localpg"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/store"
	"github.com/ration/ration/server"
)

//go:embed policy.yaml
var policyYAML []byte

// withRation calls use with the client of a temporary Ration server. A real app needs
// only client.New and the address of `ration serve`.
func withRation(ctx context.Context, startTime time.Time, use func(*client.Client) error) error {
	dataDirectory, err := os.MkdirTemp("", "ration-chat-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dataDirectory)
	postgres, err := localpg.Start(ctx, localpg.Options{Dir: dataDirectory})
	if err != nil {
		return err
	}
	defer postgres.Stop() //nolint:errcheck // Its data is about to be deleted.
	if err := prepareDatabase(ctx, postgres.URL(), startTime); err != nil {
		return err
	}
	replica, err := server.Start(ctx, server.Config{DatabaseURL: postgres.URL(), GRPCAddr: "127.0.0.1:0", Keys: apikey.AllowAll()})
	if err != nil {
		return err
	}
	defer replica.Shutdown(ctx)
	quota, err := client.New(replica.GetGRPCAddr())
	if err != nil {
		return err
	}
	defer quota.Close(context.WithoutCancel(ctx))
	return use(quota)
}

func prepareDatabase(ctx context.Context, databaseURL string, startTime time.Time) error {
	rules, err := policy.Parse("policy.yaml", policyYAML)
	if err != nil {
		return err
	}
	db, err := store.Open(ctx, databaseURL, "")
	if err != nil {
		return err
	}
	defer db.Close()
	if _, err := db.Migrate(ctx); err != nil {
		return err
	}
	if err := db.ClaimForDev(ctx, startTime); err != nil {
		return err
	}
	_, err = db.ApplyPolicy(ctx, rules, "chat", false)
	return err
}
