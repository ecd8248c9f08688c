package main

import (
	"os"
	"strings"
	"testing"
	"time"
)

const smallPriceList = `[{"id": "openai", "models": [
	{"id": "small", "match": {"equals": "small"}, "prices": {"input_mtok": 0.15, "output_mtok": 0.6}},
	{"id": "nightly", "match": {"equals": "nightly"}, "prices": [{"constraint": {"start_time": "00:00:00Z"}, "prices": {}}]}
]}]`

func TestPricesImportPrintsTheBlockAndListsOmissionsApart(t *testing.T) {
	var stdout, stderr strings.Builder
	code := runCLI(t.Context(), []string{"prices", "import", writeFile(t, "data.json", smallPriceList), "--provider=openai"}, &stdout, &stderr)
	if code != 0 || !strings.HasPrefix(stdout.String(), "imported_prices:\n") || !strings.HasSuffix(stdout.String(), "  small: {input: 0.15, output: 0.6}\n") {
		t.Errorf("exit code %d, and the output:\n%s", code, &stdout)
	}
	if expected := "Not imported: openai model \"nightly\": its price depends on the time of day.\n"; stderr.String() != expected {
		t.Errorf("standard error is %q, expected %q", &stderr, expected)
	}
}

func TestPricesImportOfAnUnreadableListOverwritesNothing(t *testing.T) {
	const text = "limits: {}\nimported_prices: {old: {per_request: 1}}\n"
	path := writeFile(t, "policy.yaml", text)
	for _, list := range []string{smallPriceList[:100], "[]", `[{"id": "openai", "models": []}]`} {
		shell{t: t}.assertCommand(1, "ration: the price list", "prices", "import", writeFile(t, "data.json", list), "--into", path)
		if actual, err := os.ReadFile(path); string(actual) != text {
			t.Errorf("after %q the file is %q, %v", list, actual, err)
		}
	}
}

func TestThePricesPage(t *testing.T) {
	t.Parallel()
	sh, s := startShell(t, "")
	s.SetTime(time.Date(2027, 2, 10, 0, 0, 0, 0, time.UTC))
	example := readCodeBlocks(t, "prices.md", "yaml")[0]
	path := writeFile(t, "policy.yaml", example)
	runPage(t, s, "prices.md", "ln -s "+quoteForShell(path)+" "+quoteForShell(writeFile(t, "data.json", smallPriceList))+" .\n")

	for _, model := range []string{"large-1", "small"} {
		sh.assertCommand(0, "", "settle", sh.requireReservation("--user=ada", "--label=model="+model, "--label=service_tier=batch", "--tokens=1"),
			"--input-tokens=300_000", "--output-tokens=1000")
	}
	s.AssertRows(readCodeBlocks(t, "prices.md", "sql")[0], "large-1|batch|300000|1000|0|0|0.91125|0|0", "small|batch|300000|1000|0|0|0.0456|0|0")

	shell{t: t}.assertCommand(0, "1 model", "prices", "import", writeFile(t, "data.json", strings.Replace(smallPriceList, "0.6", "0.4", 1)), "--into", path)
	sh.assertCommand(0, strings.TrimSpace(readCodeBlocks(t, "prices.md", "text")[1]), "policy", "apply", "--dry-run", path)
}
