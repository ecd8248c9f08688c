package main

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"github.com/ration/ration/internal/alert"
	"github.com/ration/ration/internal/loopback"
	"github.com/ration/ration/internal/tracing"
	"github.com/ration/ration/server"
)

// replicaFlags are the flags that dev and serve share.
type replicaFlags struct {
	GRPCAddr string `default:"${addr}" help:"Where to serve gRPC."`
	HTTPAddr string `default:"127.0.0.1:7421" help:"Where to serve HTTP."`
	shutdownFlag
	AlertWebhook string `placeholder:"URL" help:"Post the policy's alerts here, as JSON. They are logged in any case."`
	AlertSecret  string `placeholder:"SECRET" help:"Sign the posts in the Standard Webhooks form: whsec_ and then base64."`

	webhook *alert.Webhook
}

// AfterApply validates the webhook flags during parsing, before anything starts.
func (f *replicaFlags) AfterApply() (err error) {
	switch {
	case f.AlertWebhook != "":
		f.webhook, err = alert.NewWebhook(f.AlertWebhook, f.AlertSecret)
	case f.AlertSecret != "":
		err = errors.New("--alert-secret signs nothing without --alert-webhook: give both")
	}
	return err
}

// findExposedAddr returns the first listen flag and its value that is not a loopback
// address, or "" if there is none.
func (f *replicaFlags) findExposedAddr() (string, error) {
	for _, flag := range [][2]string{{"--grpc-addr", f.GRPCAddr}, {"--http-addr", f.HTTPAddr}} {
		if err := checkAddr(flag[0], flag[1]); err != nil {
			return "", err
		}
		if !loopback.IsLocalAddress(flag[1]) {
			return flag[0] + " " + flag[1], nil
		}
	}
	return "", nil
}

// runReplica starts a replica, and runs it with [shutdownFlag.runService].
func (f *replicaFlags) runReplica(ctx context.Context, config server.Config, whileServing func(context.Context, *server.Server)) error {
	config.GRPCAddr, config.HTTPAddr, config.Webhook = f.GRPCAddr, f.HTTPAddr, f.webhook
	var stopTracing func()
	config.TracerProvider, stopTracing = tracing.StartExport(ctx, "ration", config.Log)
	defer stopTracing()
	replica, err := server.Start(ctx, config)
	if errors.Is(err, syscall.EADDRINUSE) {
		return fmt.Errorf("%w: stop what is listening there, or choose another --grpc-addr and --http-addr", err)
	}
	if err != nil {
		return err
	}
	return f.runService(ctx, replica, config.Log, func(running context.Context) { whileServing(running, replica) })
}
