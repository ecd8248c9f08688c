package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"strings"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/policy"
)

// maxUsersShown is the number of most refused users that simulate prints for each limit.
const maxUsersShown = 3

type policyCommand struct {
	Check    policyCheckCommand    `cmd:"" help:"Check a policy file. It needs no server."`
	Apply    policyApplyCommand    `cmd:"" help:"Put a policy file in force on every replica."`
	Simulate policySimulateCommand `cmd:"" help:"Replay the ledger under a policy file: who would have been refused."`
	Show     policyShowCommand     `cmd:"" help:"Print the policy in force."`
}

type policyCheckCommand struct{ policyFileArg }

func (c *policyCheckCommand) Run(out *console) error {
	p, err := readPolicy(c.File)
	if err != nil {
		return err
	}
	// The parsed settings let the author find values that are valid but unintended.
	changes := append([]string{}, policy.DescribeChanges(nil, p)...)
	out.printValue(map[string][]string{"changes": changes}, func() {
		out.printLinef("The policy is valid. Applied to an empty database, it would change:")
		out.printChanges(changes)
	})
	return nil
}

type policyApplyCommand struct {
	policyFileArg
	DryRun    bool   `help:"Run the checks and print what would change, and change nothing."`
	Force     bool   `help:"Apply it even if recent calls would fail, or it removes a limit with live overrides or unspent grants."`
	IfVersion *int32 `placeholder:"N" help:"Apply it only if version N is in force; 0 means that there is no policy."`
	Message   string `placeholder:"TEXT" help:"Why the policy changes. It is kept in the event."`
	serverFlags
}

func (c *policyApplyCommand) Run(ctx context.Context, out *console) error {
	p, err := readPolicy(c.File)
	if err != nil {
		return err
	}
	response, err := c.newAdminClient().ApplyPolicy(ctx, &rationv1.ApplyPolicyRequest{
		Yaml: string(p.Source), Filename: c.File, DryRun: c.DryRun, Force: c.Force, IfVersion: c.IfVersion, Message: c.Message,
	})
	return out.printResponse(response, err, func() {
		switch {
		case !response.GetChanged():
			out.printLinef("Nothing to change: this is version %d.", response.GetVersion())
			return
		case c.DryRun:
			out.printLinef("This would be version %d. Nothing was applied.", response.GetVersion())
		default:
			out.printLinef("Applied version %d.", response.GetVersion())
		}
		if len(response.GetChanges()) == 0 {
			out.printLinef("  Only the text differs, not the meaning.")
		}
		out.printChanges(response.GetChanges())
		out.printWarnings(response.GetWarnings())
	})
}

func (c *console) printChanges(lines []string) {
	for _, line := range lines {
		c.printLinef("  %s", line)
	}
}

type policySimulateCommand struct {
	policyFileArg
	rangeFlags
	serverFlags
}

func (*policySimulateCommand) Help() string {
	return "It changes nothing. The ledger has only the calls that were granted, so it shows what a stricter policy " +
		"would refuse, not what a looser one would let in. Calls before --since still fill the counters. " +
		"It exits 1 if any call would have been an error."
}

func (c *policySimulateCommand) Run(ctx context.Context, out *console) error {
	p, err := readPolicy(c.File)
	if err != nil {
		return err
	}
	timeRange := c.resolveRange(ctx, out, &c.serverFlags)
	stream, err := c.newAdminClient().SimulatePolicy(ctx, &rationv1.SimulatePolicyRequest{Yaml: string(p.Source), Filename: c.File, Range: timeRange})
	if err != nil {
		return err
	}
	var hasErrors bool
	err = receiveStream(&c.serverFlags, out, stream, func(message *rationv1.SimulatePolicyResponse) {
		s := message.GetSummary()
		out.printValue(s, func() { out.printSimulation(s) })
		out.warnIfPruned(s.GetPrunedBefore())
		hasErrors = s.GetFailed().GetCalls() > 0
	})
	if err == nil && hasErrors {
		return exitCodeError(exitFailed)
	}
	return err
}

func (c *console) printSimulation(s *rationv1.Simulation) {
	formatCalls := func(calls, users int64) string {
		return formatCount(calls, "call") + " by " + formatCount(users, "user")
	}
	c.printLinef("Of %s, this policy would have refused %s.",
		formatCalls(s.GetCalls(), s.GetUsers()), formatCalls(s.GetRefused().GetCalls(), s.GetRefused().GetUsers()))
	if failed := s.GetFailed(); failed.GetCalls() > 0 {
		c.printLinef("%s would have been errors. The first: %s.", formatCalls(failed.GetCalls(), failed.GetUsers()), s.GetFirstFailure())
	}
	rows := [][]string{{"LIMIT", "CALLS", "USERS", "MOST REFUSED"}}
	for _, l := range s.GetLimits() {
		name, refused := l.GetLimit(), l.GetRefused()
		if l.GetShadow() {
			name += " (shadow)"
		}
		var topUsers []string
		for _, u := range refused.GetTopUsers()[:min(maxUsersShown, len(refused.GetTopUsers()))] {
			topUsers = append(topUsers, fmt.Sprintf("%q (%d)", u.GetUser(), u.GetCalls()))
		}
		rows = append(rows, []string{name, fmt.Sprint(refused.GetCalls()), fmt.Sprint(refused.GetUsers()), cmp.Or(strings.Join(topUsers, ", "), emptyCell)})
	}
	c.printTable(rows)
}

type policyShowCommand struct {
	Version int32 `placeholder:"N" help:"Print this earlier version."`
	serverFlags
}

func (*policyShowCommand) Help() string {
	return "Standard output is the file as it was applied, so it can be edited and applied again. " +
		"Its version, and any pause, go to standard error."
}

func (c *policyShowCommand) Run(ctx context.Context, out *console) error {
	response, err := c.newAdminClient().GetPolicy(ctx, &rationv1.GetPolicyRequest{Version: c.Version})
	return out.printResponse(response, err, func() {
		stderr := out.getStderr()
		stderr.printLinef("Version %d, applied by %s at %s.", response.GetVersion(), response.GetActor(), formatTime(response.GetAppliedAt()))
		if len(response.GetPauses()) > 0 {
			stderr.printPauses(response.GetPauses())
		}
		// The text is not escaped, so that it equals the applied file. A policy has no control characters.
		out.writeText(response.GetYaml())
	})
}

// policyFileArg is the file that a policy command reads.
type policyFileArg struct {
	File string `arg:"" help:"The policy, in YAML."`
}

func readPolicy(path string) (*policy.Policy, error) {
	text, err := readPolicyText(path)
	if err != nil {
		return nil, err
	}
	return policy.Parse(path, text)
}

// readPolicyText reads at most policy.MaxBytes+1 bytes, enough for Parse to reject a larger file.
func readPolicyText(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(io.LimitReader(f, policy.MaxBytes+1))
}
