// Ration is a quota service for products that call language models. This command runs the
// service, calls it and administers it; see ration --help.
//
// Each command is a struct whose fields are its flags and whose Run method converts them to
// a request and prints the response. The commands are grouped in files by topic.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"reflect"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"syscall"
	"unicode/utf8"

	"github.com/alecthomas/kong"

	"github.com/ration/ration/internal/policy"
)

// commands is the grammar of the command line.
type commands struct {
	JSON bool `help:"Print JSON in place of text."`

	Dev     devCommand     `cmd:"" group:"run" help:"Run everything on this machine, Postgres included, with no keys."`
	Serve   serveCommand   `cmd:"" group:"run" help:"Run one replica in production."`
	Proxy   proxyCommand   `cmd:"" group:"run" help:"Meter the model calls of backends in any language, through their base URL."`
	Migrate migrateCommand `cmd:"" group:"run" help:"Create or upgrade the database's schema."`
	Version versionCommand `cmd:"" group:"run" help:"Say which build this is."`

	Reserve reserveCommand `cmd:"" group:"call" help:"Hold the estimated cost of a call. A denial exits 3."`
	Settle  settleCommand  `cmd:"" group:"call" help:"Close a reservation and charge what was used."`
	Refund  refundCommand  `cmd:"" group:"call" help:"Close a reservation and charge nothing."`
	Record  recordCommand  `cmd:"" group:"call" help:"Charge usage that had no reservation."`
	Status  statusCommand  `cmd:"" group:"call" help:"Show where a user stands on every limit."`

	Policy   policyCommand   `cmd:"" group:"operate" help:"Check, apply, simulate or show the policy."`
	Prices   pricesCommand   `cmd:"" group:"operate" help:"Import a public price list into a policy file."`
	Account  accountCommand  `cmd:"" group:"operate" help:"Set, show, list, remove or import customers' plans, seats and billing periods."`
	Override overrideCommand `cmd:"" group:"operate" help:"Give one counter a maximum that beats the plan's."`
	Grant    grantCommand    `cmd:"" group:"operate" help:"Raise one counter's maximum for the current window, or give it credit."`
	Revoke   revokeCommand   `cmd:"" group:"operate" help:"Take the balance of a credit."`
	Correct  correctCommand  `cmd:"" group:"operate" help:"Replace or void the charge of a settled call."`
	Adjust   adjustCommand   `cmd:"" group:"operate" help:"Reset or import one counter's usage, leaving the bill alone."`
	Pause    pauseCommand    `cmd:"" group:"operate" help:"Refuse all new calls, or the matching ones."`
	Resume   resumeCommand   `cmd:"" group:"operate" help:"Lift the pause with the same user and labels."`

	Timezones timezonesCommand `cmd:"" group:"operate" help:"Show or update the time zone data."`

	Top          topCommand          `cmd:"" group:"report" help:"Rank users, or the values of a label, by what they spent."`
	Usage        usageCommand        `cmd:"" group:"report" help:"List counters, present or past, with their overrides and credit."`
	Invoices     invoicesCommand     `cmd:"" group:"report" help:"Show the cost, price and margin of accounts in their billing windows."`
	Reservations reservationsCommand `cmd:"" group:"report" help:"List a user's reservations, or show one."`
	Explain      explainCommand      `cmd:"" group:"report" help:"Say why a user was refused, and what they had spent it on."`

	Export exportCommand `cmd:"" group:"history" help:"Print the ledger as CSV, oldest first."`
	Audit  auditCommand  `cmd:"" group:"history" help:"Recompute the counters from the history. A difference exits 1."`
	Prune  pruneCommand  `cmd:"" group:"history" help:"Delete old history and the counters of windows that have ended."`
}

const defaultAddr = "127.0.0.1:7420"

var helpGroups = kong.Groups{
	"run":     "Run the service:",
	"call":    "Call it as a backend would:",
	"operate": "Operate it:",
	"report":  "See where it goes:",
	"history": "Work with the history:",
	"server":  "Reaching the server:",
	"proxy":   "The proxy:",
	"usage":   "Tokens, as a total or in parts, and cost:",
}

const (
	exitFailed = 1
	exitUsage  = 2
	exitDenied = 3
)

// exitCodeError sets the exit code of a command that has already printed its result.
type exitCodeError int

func (c exitCodeError) Error() string { return fmt.Sprintf("exit code %d", int(c)) }

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal terminates the process immediately
	os.Exit(runCLI(ctx, os.Args[1:], os.Stdout, os.Stderr))
}

// runCLI runs the command line args and returns its exit code.
func runCLI(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	out := &console{stdout: stdout, stderr: stderr}
	command, err := parseArgs(args, out)
	if err != nil {
		return out.reportError(err, exitUsage)
	}
	command.BindTo(ctx, (*context.Context)(nil))
	return out.reportError(errors.Join(command.Run(out), out.err), exitFailed)
}

func parseArgs(args []string, out *console) (*kong.Context, error) {
	args = expandAliases(args)
	for i, arg := range args {
		// The parser would replace the invalid bytes, so the argument could name another user.
		if !utf8.ValidString(arg) {
			return nil, fmt.Errorf("argument %d is not valid UTF-8", i+1)
		}
	}
	var cli commands
	var isHelpPrinted bool
	command, err := newParser(&cli, kong.Writers(out.stdout, out.stderr), kong.Exit(func(int) { isHelpPrinted = true })).Parse(args)
	if isHelpPrinted {
		return nil, exitCodeError(0)
	}
	if parseErr, ok := errors.AsType[*kong.ParseError](err); ok {
		commandPath := "ration"
		if selected := parseErr.Context.Selected(); selected != nil {
			commandPath = selected.FullPath()
		}
		return nil, fmt.Errorf("%w\nSee: %s --help", err, strings.TrimSpace(commandPath))
	}
	out.isJSON = cli.JSON
	return command, err
}

// expandAliases translates an empty command line, "help", "--version", and "proxy" without a subcommand.
func expandAliases(args []string) []string {
	switch {
	case len(args) == 0:
		return []string{"--help"}
	case args[0] == "help":
		return expandAliases(slices.Concat(args[1:], []string{"--help"}))
	case args[0] == "proxy" && len(args) > 1 && strings.HasPrefix(args[1], "-"): // The parser's default command would not get --help.
		return slices.Concat([]string{"proxy", "serve"}, args[1:])
	case args[0] == "--version":
		return slices.Concat([]string{"version"}, args[1:])
	}
	return args
}

func newParser(cli *commands, options ...kong.Option) *kong.Kong {
	return kong.Must(cli, append(options,
		kong.Name("ration"),
		kong.Description("Ration keeps quotas and budgets for products that call language models.\n\nStart with: ration dev"),
		kong.DefaultEnvars("RATION"),
		kong.KindMapper(reflect.Int, kong.MapperFunc(decodeCount)),
		kong.KindMapper(reflect.Int32, kong.MapperFunc(decodeCount)),
		kong.KindMapper(reflect.Int64, kong.MapperFunc(decodeCount)),
		kong.ConfigureHelp(kong.HelpOptions{Compact: true, FlagsLast: true}),
		kong.Vars{"addr": defaultAddr},
		helpGroups,
	)...)
}

// decodeCount parses an integer flag in the syntax of a policy. Kong would parse 010 as octal.
func decodeCount(ctx *kong.DecodeContext, target reflect.Value) error {
	var text string
	if err := ctx.Scan.PopValueInto("number", &text); err != nil {
		return err
	}
	n, err := policy.Tokens.ParseAmount(text)
	if target.OverflowInt(n) {
		return fmt.Errorf("%s is too large", text)
	}
	target.SetInt(n)
	return err
}

type versionCommand struct{}

func (versionCommand) Run(out *console) error {
	build := struct {
		Version  string `json:"version"`
		Go       string `json:"go"`
		Platform string `json:"platform"`
		Tzdata   string `json:"tzdata"`
	}{"(devel)", runtime.Version(), runtime.GOOS + "/" + runtime.GOARCH, policy.BuiltInZoneVersion}
	// The go command sets Main.Version to the tag, or to the commit's time and hash.
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		build.Version = info.Main.Version
	}
	out.printValue(build, func() {
		out.printLinef("ration %s %s %s tzdata %s", build.Version, build.Go, build.Platform, build.Tzdata)
	})
	return nil
}
