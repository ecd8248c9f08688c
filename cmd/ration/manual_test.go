package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ration/ration/internal/testing/rationtest"
)

func TestTheCommandsPage(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, string(starterPolicy))
	runPage(t, s, "commands.md", "")
	s.AssertRows("SELECT string_agg(DISTINCT kind, ' ') FROM ration.events", "adjust grant override pause policy record refund reserve resume settle")
}

func TestTheCommandsPageListsEveryCommand(t *testing.T) {
	contents, _, _ := strings.Cut(readPage(t, "commands.md"), "\n## ")
	for _, command := range newParser(&commands{}).Model.Leaves(true) {
		if !strings.Contains(contents, "`"+command.Path()+"`") {
			t.Errorf("the table lacks %s", command.Path())
		}
	}
}

func TestThePolicyPage(t *testing.T) {
	t.Parallel()
	sh, s := startShell(t, "")
	runPage(t, s, "policy.md", "cp "+quoteForShell(writeFile(t, "saved", readCodeBlocks(t, "policy.md", "yaml")[0]))+" policy.yaml\n")
	sh.assertCommand(0, "daily-tokens day tokens 0 0 2000 2000", "status", "--user=ada", "--label=plan=anonymous")
}

func TestTheRecipesPage(t *testing.T) {
	t.Parallel()
	recipes := readCodeBlocks(t, "recipes.md", "yaml")
	sh, s := startShell(t, recipes[slices.IndexFunc(recipes, func(r string) bool { return strings.Contains(r, "lifetime") })])
	for range 2 { // the payment is reported twice
		runPage(t, s, "recipes.md", "")
	}
	sh.assertCommand(0, "credit lifetime usd 0 0 21 21", "status", "--user=ada")
}

func TestTheAuditPage(t *testing.T) {
	t.Parallel()
	sh, s := startShell(t, shopPolicy)
	sh.assertCommand(0, "", "settle", sh.requireReservation("--user=alice", "--tokens=300"))
	s.AdvanceClock(400 * 24 * time.Hour)
	runPage(t, s, "audit.md", "")
	s.AssertRows("SELECT count(*) FROM ration.ledger", "0")
}

func TestTheDashboardPage(t *testing.T) {
	t.Parallel()
	runPage(t, rationtest.Start(t, shopPolicy), "dashboard.md", "")
}

func TestTheReadmesPolicy(t *testing.T) {
	shell{t: t}.assertCommand(0, "add limit daily-tokens", "policy", "check", writeFile(t, "policy.yaml", readCodeBlocks(t, "../README.md", "yaml")[0]))
}

// runPage runs the shell blocks of a page against a service, after setupScript.
func runPage(t *testing.T, s *rationtest.Service, page, setupScript string) {
	t.Helper()
	runScript(t, setupScript+strings.Join(readCodeBlocks(t, page, "sh"), ""), "RATION_ADDR="+s.Replicas[0].GetGRPCAddr(), "RATION_KEY="+rationtest.AdminKey)
}

func readPage(t *testing.T, page string) string {
	t.Helper()
	text, err := os.ReadFile("../../docs/" + page)
	requireNoError(t, err)
	return string(text)
}

// readCodeBlocks returns the blocks in one language on a page of the manual.
func readCodeBlocks(t *testing.T, page, language string) (blocks []string) {
	t.Helper()
	for _, match := range regexp.MustCompile("(?s)```"+language+"\n(.*?)```").FindAllStringSubmatch(readPage(t, page), -1) {
		blocks = append(blocks, match[1])
	}
	if len(blocks) == 0 {
		t.Fatalf("%s has no block of %s", page, language)
	}
	return blocks
}

// runScript runs a shell script in an empty directory, with ration on its PATH.
func runScript(t *testing.T, script string, variables ...string) {
	t.Helper()
	cmd := exec.Command("sh", "-exc", script)
	cmd.Dir = t.TempDir()
	requireNoError(t, os.Symlink(os.Args[0], filepath.Join(cmd.Dir, "ration")))
	cmd.Env = append(append(os.Environ(), asCommandVariable+"=1", "PATH="+cmd.Dir+":"+os.Getenv("PATH")), variables...)
	if output, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
}
