package main

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/ration/ration/internal/apikey"
	"github.com/ration/ration/internal/localpg"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/store"
	"github.com/ration/ration/server"
)

type devCommand struct {
	Policy       string `placeholder:"FILE" help:"The policy, applied again whenever it is saved. The default is the stored one, or three questions a day."`
	DataDir      string `default:".ration" help:"Where its own Postgres keeps the data."`
	PostgresPort int    `placeholder:"PORT" help:"The port of its own Postgres. The default is a free one."`
	DatabaseURL  string `placeholder:"URL" help:"Use this database, and start no Postgres."`
	Demo         bool   `help:"Start with a month of fictional customers and calls, in a temporary database that is deleted on exit."`
	schemaFlag
	Clock boundaryTime `placeholder:"TIME" help:"Start the clock at this time, such as 2030-01-31T23:59, to rehearse a reset. serve then refuses the database."`
	timezoneFlag
	replicaFlags
	devProxyFlags
}

var errPostgresExited = errors.New("Postgres exited")

func (c *devCommand) Run(ctx context.Context, out *console) (err error) {
	c.Clock.resolveInZone(c.Timezone.location)
	exposedAddr, err := c.findExposedAddr()
	if err != nil {
		return err
	}
	if exposedAddr != "" {
		return fmt.Errorf("%s is beyond loopback, and dev asks for no keys: use `ration serve`", exposedAddr)
	}
	var filePolicy *policy.Policy
	if c.Policy != "" {
		if filePolicy, err = readPolicy(c.Policy); err != nil {
			return err
		}
	}
	if c.DatabaseURL != "" {
		return c.serveDatabase(ctx, out, filePolicy, c.DatabaseURL, redactDatabaseURL(c.DatabaseURL))
	}
	return c.serveLocalPostgres(ctx, out, filePolicy)
}

func (c *devCommand) serveLocalPostgres(ctx context.Context, out *console, filePolicy *policy.Policy) (err error) {
	options := localpg.Options{Dir: c.DataDir, Port: c.PostgresPort}
	if c.Demo {
		if options.Dir, err = os.MkdirTemp("", "ration-demo-"); err != nil {
			return err
		}
		defer os.RemoveAll(options.Dir)
	}
	postgres, err := localpg.Start(ctx, options)
	if errors.Is(err, localpg.ErrInUse) {
		return fmt.Errorf("%w: stop the other `ration dev`, or choose another --data-dir", err)
	}
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, postgres.Stop()) }()
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		<-postgres.Done()
		cancel(errPostgresExited)
	}()
	err = c.serveDatabase(ctx, out, filePolicy, postgres.URL(), postgres.PublicURL())
	if errors.Is(context.Cause(ctx), errPostgresExited) && !c.Demo {
		return fmt.Errorf("%w; its log is in %s. Start again to recover: nothing that was acknowledged is lost", errPostgresExited, c.DataDir)
	}
	return err
}

// serveDatabase prepares the database at url, and serves from it until ctx ends. filePolicy
// is nil without --policy, and publicURL is url without its password.
func (c *devCommand) serveDatabase(ctx context.Context, out *console, filePolicy *policy.Policy, url, publicURL string) error {
	db, err := store.Open(ctx, url, c.Schema)
	if err != nil {
		return err
	}
	defer db.Close()
	if err := c.prepareDatabase(ctx, db); err != nil {
		return err
	}
	if c.Demo {
		if err := c.fillDemo(ctx, url); err != nil {
			return err
		}
	}
	activePolicy, err := c.applyInitialPolicy(ctx, db, filePolicy)
	if err != nil {
		return err
	}
	config := server.Config{DatabaseURL: url, Schema: c.Schema, Keys: apikey.AllowAll(), Log: out.newLogger()}
	return c.runWithProxy(ctx, &c.replicaFlags, config, activePolicy, func(ctx context.Context, replica *server.Server, proxyInfo devProxyInfo) {
		c.printWelcome(out, devInfo{replica.GetGRPCAddr(), replica.GetHTTPAddr(), publicURL, db.GetSchema(), proxyInfo}, activePolicy)
		if filePolicy != nil {
			watchPolicyFile(ctx, c.Policy, filePolicy.Source, func(text []byte) { c.reloadPolicy(ctx, db, text, config.Log) })
		}
	})
}

func (c *devCommand) prepareDatabase(ctx context.Context, db *store.Store) error {
	// The first claim prevents the migration of a production database. Its other
	// errors mean only that there is no schema yet.
	if err := db.ClaimForDev(ctx, time.Time{}); errors.Is(err, store.ErrClaimedByServe) {
		return err
	}
	if _, err := db.Migrate(ctx); err != nil {
		return err
	}
	return db.ClaimForDev(ctx, c.Clock.getTime())
}

// devInfo holds the addresses of a running `ration dev`.
type devInfo struct {
	GRPCAddr    string `json:"grpc_addr"`
	HTTPAddr    string `json:"http_addr"`
	DatabaseURL string `json:"database_url"`
	Schema      string `json:"schema"`
	devProxyInfo
}

// printWelcome prints the addresses, and example commands that can be pasted into a shell.
func (c *devCommand) printWelcome(out *console, info devInfo, activePolicy *policy.Policy) {
	out.printValue(info, func() {
		out.printLinef("Ration is ready, with no keys. Ctrl-C stops it.")
		out.printLinef("")
		out.printTable(c.buildSummary(info, activePolicy))
		out.printLinef("")
		out.printLinef("Try these in another terminal, with the ID that the first one prints:")
		out.printLinef("")
		var addr string
		if info.GRPCAddr != defaultAddr {
			addr = " --addr " + quoteForShell(info.GRPCAddr)
		}
		ration, callFlags := getInvocation(), formatExampleFlags(activePolicy, c.Demo)
		out.printLinef("  %s reserve %s --tokens 1200%s", ration, callFlags, addr)
		out.printLinef("  %s settle ID --tokens 950%s", ration, addr)
		out.printLinef("  %s status %s%s", ration, callFlags, addr)
		out.printLinef("  psql %s -c 'TABLE %s.usage'", quoteForShell(info.DatabaseURL), info.Schema)
		out.printLinef("")
		info.printProxyExample(out)
	})
}

func (c *devCommand) buildSummary(info devInfo, activePolicy *policy.Policy) [][]string {
	policyDescription := "the stored one; see ration policy show"
	switch {
	case c.Demo:
		policyDescription = "the demo's; see ration policy show"
	case c.Policy != "":
		policyDescription = c.Policy + ", applied again whenever you save it"
	case slices.Equal(activePolicy.Source, starterPolicy):
		policyDescription = "three questions a day for each user; name your own with --policy"
	}
	rows := [][]string{{"", "gRPC", info.GRPCAddr}, {"", "Dashboard, HTTP", "http://" + info.HTTPAddr}, {"", "Policy", policyDescription}}
	if c.Demo {
		rows = append(rows, []string{"", "Data", "fictional, and deleted on exit; look up alice or acme"})
	} else if c.DatabaseURL == "" {
		rows = append(rows, []string{"", "Data", c.DataDir})
	}
	return rows
}

// formatExampleFlags returns the flags of a call that has every label that p requires.
func formatExampleFlags(p *policy.Policy, isDemo bool) string {
	flags := []string{"--user alice"}
	for _, name := range p.RequireLabels {
		flags = append(flags, "--label "+quoteForShell(name+"=example"))
	}
	if isDemo {
		flags = append(flags, "--label org=acme --label model=atlas-small")
	}
	return strings.Join(flags, " ")
}

// getInvocation returns the shell command with which the user started this program.
func getInvocation() string {
	if dir, name := filepath.Split(os.Args[0]); name == "ration" && strings.Contains(dir, "go-build") {
		return "go run ./cmd/ration"
	}
	return quoteForShell(os.Args[0])
}

var shellSafePattern = regexp.MustCompile(`^[\w@%+=:,./-]+$`)

func quoteForShell(word string) string {
	if shellSafePattern.MatchString(word) {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}

// redactDatabaseURL returns databaseURL without its password, for which psql then prompts.
// If it cannot locate the password, it returns a placeholder.
func redactDatabaseURL(databaseURL string) string {
	u, err := url.Parse(databaseURL)
	// Postgres allows # and ? in a password, but net/url treats them as delimiters.
	if err != nil || u.Scheme == "" || strings.Contains(databaseURL, "#") || strings.Contains(u.RawQuery, "@") {
		return "DATABASE_URL"
	}
	if u.User != nil {
		u.User = url.User(u.User.Username())
	}
	u.RawQuery = strings.Join(slices.DeleteFunc(strings.Split(u.RawQuery, "&"), func(parameter string) bool {
		name, _, _ := strings.Cut(parameter, "=")
		name, _ = url.QueryUnescape(name)
		// psql rejects the connection pool's parameters.
		return strings.Contains(name, "password") || strings.HasPrefix(name, "pool_")
	}), "&")
	return u.String()
}
