package main

import (
	"encoding/json"
	"errors"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/alecthomas/kong"

	"github.com/ration/ration/internal/testing/rationtest"
)

const shopPolicy = `# For the shop.
limits:
  tokens: {per: user, unit: tokens, window: day, max: 1000, plans: {staff: unlimited}}
  budget: {per: tenant, unit: usd, window: month, max: 5}
prices:
  "*": {input: 1, output: 2}
`

func startShell(t *testing.T, policyYAML string) (shell, *rationtest.Service) {
	t.Helper()
	s := rationtest.Start(t, policyYAML)
	return shell{t, []string{"--addr", s.Replicas[0].GetGRPCAddr(), "--key", rationtest.AdminKey}}, s
}

func TestQuotaCommands(t *testing.T) {
	t.Parallel()
	sh, s := startShell(t, shopPolicy)
	alice := func(args ...string) string {
		return sh.requireReservation(append(args, "--user=alice", "--label=model=m", "--label", "note=a=b;c,d")...)
	}
	id := alice("--tokens=600", "--id=first")
	if duplicateID := alice("--tokens=600", "--id=first"); duplicateID != id {
		t.Errorf("the same --id gave %s, then %s", id, duplicateID)
	}
	sh.assertCommand(exitDenied, `"reason":"REASON_HELD"`, "reserve", "--user=alice", "--label=model=m", "--tokens=600", "--json")
	sh.assertCommand(0, "budget month usd 0.0005 0 5 4.9995", "settle", id, "--input-tokens=300", "--output-tokens=100")
	sh.assertCommand(exitFailed, "already settled", "refund", id)
	sh.assertCommand(0, "tokens day tokens 450 0", "settle", alice("--tokens=50"))
	sh.assertCommand(0, "tokens day tokens 450 0", "settle", alice("--tokens=50"), "--tokens=0")
	sh.assertCommand(0, "usd 1.2506 0", "settle", alice("--tokens=50"), "--cost-usd=1.25")
	sh.assertCommand(0, "tokens day tokens 450 0", "refund", alice("--tokens=50"))
	sh.assertCommand(0, "450 0 unlimited -", "status", "--user=alice", "--label=plan=staff")
	s.AssertRows("SELECT count(request_id), min(labels->>'note') FROM ration.ledger", "5|a=b;c,d")
}

func TestAmbiguousNumbersAreRejected(t *testing.T) {
	t.Parallel()
	sh, _ := startShell(t, shopPolicy)
	for number, cause := range map[string]string{"010": "leading zero", "1,000": "comma", "1.5": "whole", "-1": "negative"} {
		sh.assertCommand(exitUsage, cause, "reserve", "--user=alice", "--tokens="+number)
		sh.assertCommand(exitFailed, cause, "grant", "--limit=tokens", "--user=alice", "--amount="+number)
		sh.assertCommand(exitUsage, cause, "policy", "show", "--version="+number)
	}
	sh.assertCommand(exitUsage, "too large", "policy", "show", "--version=4294967297")
	sh.assertCommand(0, "tokens 0 1000 1000 0", "reserve", "--user=alice", "--label=model=m", "--tokens=1_000")
}

func TestAdminCommands(t *testing.T) {
	t.Parallel()
	sh, s := startShell(t, "")
	file := writeFile(t, "policy.yaml", "\uFEFF"+strings.ReplaceAll(shopPolicy, "\n", "\r\n"))
	shell{t: t}.assertCommand(0, "add limit budget", "policy", "check", file)
	sh.assertCommand(0, "Nothing was applied", "policy", "apply", "--dry-run", file)
	sh.assertCommand(0, "Applied version 1", "policy", "apply", file)
	shown := sh.assertCommand(0, "Version 1, applied by operator", "policy", "show")
	sh.assertCommand(0, "Nothing to change", "policy", "apply", writeFile(t, "shown.yaml", shown))
	sh.assertCommand(exitFailed, "renamed.yaml:4", "policy", "apply", writeFile(t, "renamed.yaml", strings.Replace(shown, "month", "week", 1)))

	acme := []string{"--limit=budget", "--label=tenant=acme"}
	sh.assertCommand(0, `budget is 7.50 for tenant="acme"`, append([]string{"override", "--max=7.50"}, acme...)...)
	sh.assertCommand(0, "until 2027-01-31T00:00:00Z", append([]string{"override", "--max=7.50", "--until=2027-01-31"}, acme...)...)
	sh.assertCommand(0, "usd 0 0 9.5 9.5", append([]string{"grant", "--amount=2"}, acme...)...)
	sh.assertCommand(0, "usd 0.25 0 9.5 9.25", append([]string{"adjust", "--set-used=0.25"}, acme...)...)
	sh.assertCommand(0, "follows the policy", append([]string{"override", "--clear"}, acme...)...)
	sh.assertCommand(0, "usd 0.25 0 7 6.75", "status", "--user=alice", acme[1])
	sh.assertCommand(exitUsage, "either --max or --clear", append([]string{"override"}, acme...)...)
	sh.assertCommand(exitFailed, "not in the policy", "grant", "--limit=bugdet", "--amount=1")

	sh.assertCommand(exitUsage, "--user is empty", "pause", "--user=")
	sh.assertCommand(0, "Paused for everyone", "pause")
	sh.assertCommand(exitDenied, "Denied", "reserve", "--user=alice", "--label=model=m", "--tokens=1")
	sh.assertCommand(0, `No pause was set for user "alice". Paused for everyone`, "resume", "--user=alice")
	sh.assertCommand(0, "Nothing is paused", "resume")
	s.AssertRows("SELECT string_agg(kind, ' ' ORDER BY kind) FROM ration.events WHERE actor = 'operator'",
		"adjust grant override override override pause policy resume")
}

func TestOutputEscapesUntrustedText(t *testing.T) {
	t.Parallel()
	sh, _ := startShell(t, shopPolicy)
	const untrustedText = "zoë\x1b[2J\nPaused\u009b\u202e\U000e0001"
	text := sh.assertCommand(0, "zoë", "pause", "--user", untrustedText, "--label", untrustedText+"=x")
	encoded := sh.assertCommand(0, "zoë", "pause", "--user", untrustedText, "--label", untrustedText+"=x", "--json")
	for _, output := range []string{text, encoded} {
		if strings.ContainsAny(strings.TrimSuffix(output, "\n"), "\x1b\n\u009b\u202e\U000e0001") {
			t.Errorf("the output has unescaped control characters: %q", output)
		}
	}
	var response struct{ Pauses []struct{ User string } }
	requireNoError(t, json.Unmarshal([]byte(encoded), &response))
	if actual := response.Pauses[0].User; actual != untrustedText {
		t.Errorf("the JSON holds %q", actual)
	}
	sh.assertCommand(exitUsage, "not valid UTF-8", "status", "--user=\xff")
}

func TestDatabaseErrorIsNotReportedAsConnectionError(t *testing.T) {
	t.Parallel()
	sh, s := startShell(t, shopPolicy)
	s.Exec("ALTER TABLE ration.pauses RENAME TO away")
	var stderr strings.Builder
	runCLI(t.Context(), append([]string{"pause"}, sh.flags...), io.Discard, &stderr)
	if actual := stderr.String(); !strings.Contains(actual, "Postgres") || strings.Contains(actual, "running there") || strings.Contains(actual, "no answer") {
		t.Errorf("the error does not name Postgres as the cause: %s", actual)
	}
	s.StopReplica(0)
	sh.assertCommand(exitFailed, "running there, and does it use TLS? To repeat the call safely, use --id", "reserve", "--user=alice")
}

type failingWriter struct{}

func (failingWriter) Write([]byte) (int, error) { return 0, errors.New("no space left") }

func TestWriteErrorFailsTheCommand(t *testing.T) {
	var stderr strings.Builder
	if code := runCLI(t.Context(), []string{"version"}, failingWriter{}, &stderr); code != exitFailed || !strings.Contains(stderr.String(), "no space") {
		t.Errorf("exited %d: %s", code, &stderr)
	}
}

func TestEveryCommandHasHelpAndEveryFlagAVariable(t *testing.T) {
	for _, command := range newParser(&commands{}).Model.Leaves(true) {
		shell{t: t}.assertCommand(0, command.Help, append(strings.Fields(command.Path()), "--help")...)
		for _, flag := range command.Flags {
			assertFlagHasHelpAndVariable(t, command, flag)
		}
	}
}

func TestHelpAndVersionAliases(t *testing.T) {
	sh := shell{t: t}
	sh.assertCommand(0, "Start with: ration dev", "help")
	sh.assertCommand(0, "Usage: ration policy apply", "help", "policy", "apply")
	sh.assertCommand(0, `"platform":`, "--version", "--json")
}

func assertFlagHasHelpAndVariable(t *testing.T, command *kong.Node, flag *kong.Flag) {
	t.Helper()
	expected := []string{"RATION_" + strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))}
	// A variable that was set for other commands must not change an account, or make a grant credit.
	isAccountSetting := strings.HasPrefix(command.Path(), "account ") &&
		slices.Contains([]string{"plan", "seats", "billing-anchor", "timezone", "max", "clear", "reset-window"}, flag.Name)
	if isAccountSetting || command.Path() == "grant" && flag.Name == "until" {
		expected = nil
	}
	if flag.Help == "" || !slices.Equal(flag.Envs, expected) {
		t.Errorf("%s --%s has the help %q and the variables %v", command.Path(), flag.Name, flag.Help, flag.Envs)
	}
}

func TestPolicyApplyFlags(t *testing.T) {
	t.Parallel()
	sh, s := startShell(t, shopPolicy)
	sh.requireReservation("--user=alice", "--label=tenant=acme", "--tokens=1")
	requiresTeam := writeFile(t, "policy.yaml", shopPolicy+"require_labels: [team]\n")
	sh.assertCommand(exitFailed, `labels["team"] is missing`, "policy", "apply", "--dry-run", requiresTeam)
	sh.assertCommand(exitFailed, "version 1 is in force", "policy", "apply", "--force", "--if-version=0", requiresTeam)
	sh.assertCommand(0, "Warning: recent calls would fail", "policy", "apply", "--force", "--if-version=1", "--message=Ticket 7", requiresTeam)
	s.AssertRows("SELECT detail->>'message' FROM ration.events WHERE detail->>'version' = '2'", "Ticket 7")
}

func TestCommandsReportIneffectiveChanges(t *testing.T) {
	t.Parallel()
	sh, _ := startShell(t, shopPolicy)
	sh.assertCommand(0, "Granted", "grant", "--limit=budget", "--label=tenant=acme", "--amount=20")
	sh.assertCommand(0, `budget is 0 plus 20 granted for tenant="acme". 20 is left.`, "override", "--limit=budget", "--label=tenant=acme", "--max=0")

	sh.assertCommand(exitFailed, "not a wildcard", "override", "--limit=tokens", "--user=*", "--max=1")
	sh.assertCommand(0, `tokens is 1 for user "*"`, "override", "--limit=tokens", "--user=*", "--max=1", "--literal")
	sh.assertCommand(0, `Paused for user "*"`, "pause", "--user=*", "--literal")

	sh.requireReservation("--user=alice", "--label=tenant=acme", "--tokens=1")
	sh.assertCommand(0, `Warning: the pause matches nothing seen: no call of the last 7 days has the label "Tenant"`, "pause", "--label=Tenant=acme")
}

func TestUnknownMaximumIsNotPrintedAsZero(t *testing.T) {
	t.Parallel()
	sh, _ := startShell(t, "limits: {daily: {per: user, unit: requests, window: day, plans: {free: 5, pro: 50}}}")
	sh.assertCommand(0, "requests 3 0 by plan -", "adjust", "--limit=daily", "--user=alice", "--set-used=3")
	sh.assertCommand(0, "requests 0 0 by plan -", "grant", "--limit=daily", "--user=bob", "--amount=2")
	sh.assertCommand(0, "requests 3 0 50 47", "adjust", "--limit=daily", "--user=alice", "--set-used=3", "--label=plan=pro")
}
