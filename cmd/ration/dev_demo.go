package main

import (
	"context"
	"errors"
	"log/slog"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/apikey"
	"github.com/ration/ration/internal/demo"
	"github.com/ration/ration/server"
)

const demoDays = 35

// Validate keeps the demo away from real data and real webhooks. The variables count too.
func (c *devCommand) Validate() error {
	if c.Demo && (c.DatabaseURL != "" || c.Policy != "" || c.AlertWebhook != "") {
		return errors.New("--demo has a temporary database and a policy of its own, and posts no alerts: " +
			"omit --database-url, --policy and --alert-webhook, and unset their RATION_ variables")
	}
	return nil
}

// fillDemo fills the database through a replica of its own, whose log is discarded.
func (c *devCommand) fillDemo(ctx context.Context, url string) error {
	replica, err := server.Start(ctx, server.Config{
		DatabaseURL: url, Schema: c.Schema, GRPCAddr: "127.0.0.1:0", Keys: apikey.AllowAll(), Log: slog.New(slog.DiscardHandler),
	})
	if err != nil {
		return err
	}
	defer replica.Shutdown(ctx)
	conn, err := grpc.NewClient(replica.GetGRPCAddr(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()
	return demo.Fill(ctx, demo.Target{Store: replica.GetStore(), Engine: replica.GetEngine(), Admin: rationv1.NewAdminServiceClient(conn)}, demoDays)
}
