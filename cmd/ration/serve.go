package main

import (
	"bytes"
	"context"
	"log/slog"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/ration/ration/internal/apikey"
	"github.com/ration/ration/server"
)

type serveCommand struct {
	databaseFlags
	CallerKeys      []string `required:"" xor:"caller" placeholder:"NAME:SECRET" help:"Keys for backends, with secrets of at least 16 characters. A name may repeat, for rotation."`
	CallerKeysFile  string   `required:"" xor:"caller" placeholder:"FILE" help:"Read the backends' keys from this file, one on each line, and again whenever it changes."`
	AdminKeys       []string `required:"" xor:"admin" placeholder:"NAME:SECRET" help:"Keys for operators, in the same form."`
	AdminKeysFile   string   `required:"" xor:"admin" placeholder:"FILE" help:"Read the operators' keys from this file, in the same way."`
	ViewerKeys      []string `xor:"viewer" placeholder:"NAME:SECRET" help:"Keys that may only read, and preview changes."`
	ViewerKeysFile  string   `xor:"viewer" placeholder:"FILE" help:"Read the viewer keys from this file."`
	BillingKeys     []string `xor:"billing" placeholder:"NAME:SECRET" help:"Keys that may also change accounts, grants, overrides and charges."`
	BillingKeysFile string   `xor:"billing" placeholder:"FILE" help:"Read the billing keys from this file."`

	listenerFlags

	Retention retentionPeriod `placeholder:"DAYS" help:"Prune the history that is older than this, such as 400d, once a day. The default keeps everything."`
	replicaFlags
}

func (*serveCommand) Help() string {
	return "Any number of replicas may share a database; run ration migrate first. " +
		"Give secrets in the variables: other users can see a command line."
}

func (c *serveCommand) Run(ctx context.Context, out *console) error {
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	defer signal.Stop(hangups)

	config := server.Config{
		DatabaseURL: c.DatabaseURL, Schema: c.Schema, Log: out.newLogger(), MetricsAddr: c.MetricsAddr, MaxConnectionAge: c.MaxConnectionAge,
		Retention: c.Retention.duration,
	}
	keyReloader, err := c.loadKeys(&config)
	if err != nil {
		return err
	}
	exposedAddr, err := c.findExposedAddr()
	if err != nil {
		return err
	}
	var reloaders []*fileReloader
	if config.TLS, reloaders, err = c.loadTLS(exposedAddr); err != nil {
		return err
	}
	if err := c.claimDatabase(ctx); err != nil {
		return err
	}
	return c.runReplica(ctx, config, func(running context.Context, replica *server.Server) {
		config.Log.Info("serving", "grpc_addr", replica.GetGRPCAddr(), "http_addr", replica.GetHTTPAddr(),
			"metrics_addr", replica.GetMetricsAddr(), "tls", config.TLS != nil)
		c.watchThenDrain(ctx, running, replica, config.Log, hangups, append(reloaders, keyReloader))
	})
}

// claimDatabase checks the schema version, and marks the database so that dev rejects it.
func (c *serveCommand) claimDatabase(ctx context.Context) error {
	db, err := c.openStore(ctx)
	if err != nil {
		return err
	}
	defer db.Close()
	if err := db.CheckSchema(ctx); err != nil {
		return err
	}
	return db.ClaimForServe(ctx)
}

// loadKeys sets config.Keys, and returns the reloader that updates them.
func (c *serveCommand) loadKeys(config *server.Config) (*fileReloader, error) {
	keys := &config.Keys
	paths := []string{c.CallerKeysFile, c.ViewerKeysFile, c.BillingKeysFile, c.AdminKeysFile}
	reloader := &fileReloader{setting: "keys", paths: paths, apply: func(contents [][]byte) error {
		next, err := apikey.Parse(apikey.Entries{
			apikey.Caller:  slices.Concat(c.CallerKeys, splitKeyFile(contents[0])),
			apikey.Viewer:  slices.Concat(c.ViewerKeys, splitKeyFile(contents[1])),
			apikey.Billing: slices.Concat(c.BillingKeys, splitKeyFile(contents[2])),
			apikey.Admin:   slices.Concat(c.AdminKeys, splitKeyFile(contents[3])),
		})
		switch {
		case err != nil:
		case *keys == (apikey.Keys{}):
			*keys = next
		default:
			keys.Replace(next)
		}
		return err
	}}
	_, err := reloader.loadFiles()
	return reloader, err
}

// splitKeyFile returns the entries of a key file, which newlines or commas separate.
func splitKeyFile(contents []byte) []string {
	entries := strings.FieldsFunc(strings.TrimPrefix(string(contents), "\uFEFF"), func(r rune) bool { return r == '\n' || r == ',' })
	return slices.DeleteFunc(entries, func(entry string) bool { return strings.TrimSpace(entry) == "" })
}

const reloadInterval = 2 * time.Second

// fileReloader keeps a setting up to date with the files that it comes from. It compares
// their contents, because a mounted secret is replaced through a symbolic link.
type fileReloader struct {
	setting string
	paths   []string // An empty path has nil contents.
	apply   func(contents [][]byte) error

	applied   [][]byte
	lastError string
}

// loadFiles reads the files, and applies their contents if they differ from those in use.
func (r *fileReloader) loadFiles() (changed bool, err error) {
	contents := make([][]byte, len(r.paths))
	for i, path := range r.paths {
		if path == "" {
			continue
		}
		if contents[i], err = os.ReadFile(path); err != nil { //nolint:gosec // The operator names the file.
			return false, err
		}
	}
	if slices.EqualFunc(contents, r.applied, bytes.Equal) {
		return false, nil
	}
	if err := r.apply(contents); err != nil {
		return false, err
	}
	r.applied = contents
	return true, nil
}

// reloadFiles calls loadFiles and logs a change, or an error that differs from the last.
func (r *fileReloader) reloadFiles(ctx context.Context, log *slog.Logger) {
	changed, err := r.loadFiles()
	switch {
	case err == nil:
		r.lastError = ""
		if changed {
			log.InfoContext(ctx, "reloaded", "setting", r.setting)
		}
	case err.Error() != r.lastError:
		r.lastError = err.Error()
		log.ErrorContext(ctx, "reload failed, so the previous value stays in use", "setting", r.setting, "error", err)
	}
}

// watchFiles reloads at every reloadInterval and at every signal, until ctx ends.
func watchFiles(ctx context.Context, log *slog.Logger, signals <-chan os.Signal, reloaders []*fileReloader) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-signals:
		case <-time.After(reloadInterval):
		}
		for _, reloader := range reloaders {
			reloader.reloadFiles(ctx, log)
		}
	}
}
