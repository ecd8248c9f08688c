package httpapi_test

import (
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/ration/ration/internal/apikey"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
	"github.com/ration/ration/server"
)

func TestExamples(t *testing.T) {
	for script, programs := range map[string][]string{"ask.sh": {"sh", "curl"}, "ask.py": {"python3"}, "ask.mjs": {"node"}} {
		t.Run(script, func(t *testing.T) {
			t.Parallel()
			for _, program := range programs {
				pgtest.RequireProgram(t, program)
			}
			s := rationtest.Start(t, "limits: {questions: {per: user, unit: requests, window: day, max: 1}}")
			run := func(key string, shouldSucceed bool, expectedOutput string) {
				cmd := exec.CommandContext(t.Context(), programs[0], "../../../examples/http/"+script)
				cmd.Env = append(cmd.Environ(), "RATION_URL="+newCallerClient(t, s).url, "RATION_KEY="+key, "no_proxy=*")
				if output, err := cmd.CombinedOutput(); (err == nil) != shouldSucceed || !strings.Contains(string(output), expectedOutput) {
					t.Errorf("expected %q, got %v:\n%s", expectedOutput, err, output)
				}
			}
			run(rationtest.CallerKey, true, "")
			run(rationtest.CallerKey, false, "Daily limit reached (1/1). Resets at midnight UTC.")
			run("", false, "KEY_MISSING")
			s.AssertRows("SELECT user_id, state, estimated_tokens, tokens FROM ration.ledger", "alice|settled|1200|950")
		})
	}
}

func TestDocumentedRequest(t *testing.T) {
	pgtest.RequireProgram(t, "curl")
	page, err := os.ReadFile("../../../docs/api.md")
	if err != nil {
		t.Fatal(err)
	}
	s := rationtest.Start(t, threePerDayPolicy, func(c *server.Config) { c.Keys = apikey.AllowAll() })
	blocks := regexp.MustCompile("(?s)```sh\n(curl .*?)```.*?```text\n(.*?)\n\n").FindStringSubmatch(string(page))
	cmd := exec.CommandContext(t.Context(), "sh", "-c", strings.ReplaceAll(blocks[1], "127.0.0.1:7421", s.Replicas[0].GetHTTPAddr()))
	cmd.Env = append(cmd.Environ(), "no_proxy=*")
	output, err := cmd.Output()
	for line := range strings.SplitSeq(blocks[2], "\n") {
		if !strings.Contains(string(output), line+"\r\n") {
			t.Errorf("expected %q, got %v:\n%s", line, err, output)
		}
	}
}
