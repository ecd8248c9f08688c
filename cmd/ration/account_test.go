package main

import (
	"strings"
	"testing"
)

func TestTheAccountsPage(t *testing.T) {
	t.Parallel()
	sh, s := startShell(t, readCodeBlocks(t, "accounts.md", "yaml")[0])
	runPage(t, s, "accounts.md", "")
	s.AssertRows("SELECT account, plan, seats, billing_anchor, timezone, max::text FROM ration.accounts ORDER BY 1",
		"acme|pro|45|2026-03-15T14:02:00|America/New_York|{}", `globex|free|3|2026-01-31T00:00:00|Europe/Paris|{"member": 2.5}`)
	sh.assertCommand(0, "included billing month usd 0 0 900 900", "status", "--user=ada", "--label=org=acme")
	sh.assertCommand(0, "globex - 1 - Europe/Paris member=unlimited", "account", "set", "globex", "--clear=plan,seats,billing-anchor", "--max=member=unlimited")
	sh.assertCommand(exitUsage, "use --clear plan", "account", "set", "acme", "--plan=")
	sh.assertCommand(exitFailed, "did you mean `member`?", "account", "set", "acme", "--max=membr=1")
	sh.assertCommand(0, `Removed account "acme".`, "account", "remove", "acme")

	// Blank lines make a file of several parts.
	file := writeFile(t, "large.csv", "account\n"+strings.Repeat(strings.Repeat(" ", 999)+"\n", uploadPartBytes/1000+1)+"initech\n")
	sh.assertCommand(0, "1 created", "account", "import", file)
}
