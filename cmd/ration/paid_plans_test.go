package main

import (
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
)

// The page sets the clock in comments. A block of text is the end of the output of the shell block before it.
func TestThePaidPlansPage(t *testing.T) {
	t.Parallel()
	pgtest.RequireProgram(t, "jq")
	sh, s := startShell(t, "")
	setupScript := "cp " + quoteForShell(writeFile(t, "policy", readCodeBlocks(t, "paid-plans.md", "yaml")[0])) + " policy.yaml\n"
	steps := regexp.MustCompile("(?s)<!-- clock: (\\S+) -->|```sh\n(.*?)```(?:\n\n```text\n(.*?)```)?")
	for _, step := range steps.FindAllStringSubmatch(readPage(t, "paid-plans.md"), -1) {
		clock, script, expectedOutput := step[1], step[2], step[3]
		if clock != "" {
			now, err := time.Parse(time.RFC3339, clock)
			requireNoError(t, err)
			s.SetTime(now)
			continue
		}
		if strings.Contains(script, "rollover-") {
			script += script
		}
		outputPath := writeFile(t, "output", "")
		runScript(t, setupScript+"exec >"+quoteForShell(outputPath)+"\n"+script, "RATION_ADDR="+s.Replicas[0].GetGRPCAddr(), "RATION_KEY="+rationtest.AdminKey)
		output, err := os.ReadFile(outputPath)
		if requireNoError(t, err); !strings.HasSuffix(string(output), expectedOutput) {
			t.Errorf("%sprinted:\n%sexpected it to end with:\n%s", script, output, expectedOutput)
		}
	}
	sh.assertCommand(0, "", "audit")

	t.Run("other flags", func(t *testing.T) {
		sh := shell{t, sh.flags}
		sh.assertCommand(0, "acme,2026-03-15T14:02:00Z,2026-04-15T14:02:00Z,4,40.8,51,10.2,40,11,0,0,included,usd", "invoices", "--account=acme", "--at=2026-03-20", "--csv")
		sh.assertCommand(0, `"margin_nanousd":"2000000000"`, "invoices", "--at=2026-05-01", "--json")
		sh.assertCommand(0, "user=bob 11 8.8 550000 2", "explain", "--account=acme", "--at=2026-04-10")
		sh.assertCommand(0, "from 2026-05-15T14:02:00Z to 2026-06-15T14:02:00Z", "export", "--account=acme")
		sh.assertCommand(0, ",{},true", "export", "--account=acme", "--since=2026-04")
		sh.assertCommand(exitUsage, "--account: is empty", "invoices", "--account=")
	})
}
