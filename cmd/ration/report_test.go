package main

import (
	"strings"
	"testing"
)

func TestTopAndExplain(t *testing.T) {
	t.Parallel()
	sh, _ := startShell(t, shopPolicy)
	sh.assertCommand(0, "Nothing to rank by user from 2026-03-01T00:00:00Z to 2026-04-01T00:00:00Z.", "top")
	sh.assertCommand(0, `No refusal of "alice" is on record.`, "explain", "--user=alice")

	sh.assertCommand(0, "", "settle", sh.requireReservation("--user=alice", "--label=model=large", "--tokens=900"))
	sh.assertCommand(0, "", "settle", sh.requireReservation("--user=bob", "--label=model=small", "--tokens=100"))
	sh.assertCommand(exitDenied, "", "reserve", "--user=alice", "--label=model=large", "--tokens=200")

	sh.assertCommand(0, "USER USD TOKENS REQUESTS SHARE alice 0.0018 900 1 90.0% bob 0.0002 100 1 10.0% (all calls) 0.002 1000 2", "top")
	sh.assertCommand(0, "large 0.0018 900 1 90.0% (all calls)", "top", "--by=model", "--count=1", "--window=day", "--at=2026-03-10")
	sh.assertCommand(0, `No call with the label "Model" was charged`, "top", "--by=Model")
	sh.assertCommand(0, `By usd, for "bob" from 2026-03-09T00:00:00Z to 2026-04-01T00:00:00Z. MODEL USD TOKENS REQUESTS SHARE small 0.0002 100 1 100.0%`,
		"top", "--user=bob", "--since=2026-03-09", "--timezone=Asia/Tokyo")
	sh.assertCommand(0, `Nothing to rank by model for "nobody"`, "top", "--user=nobody")
	sh.assertCommand(0, "Nothing to rank by user from 2026-03-11", "top", "--since=2026-03-11")
	sh.assertCommand(0, "Nothing to rank by user from 2026-02-01", "top", "--at=2026-02")
	sh.assertCommand(exitUsage, `"03/10" is not a time`, "top", "--at=03/10")
	sh.assertCommand(0, `"value":"alice"`, "top", "--json")

	const refusal = "2026-03-10T12:00:00Z 1 exhausted tokens tokens 200 900 0 1000"
	for _, at := range []string{"2026-03", "2026-03-10", "2026-03-10 12:00", "2026-03-10T21:00:00+09:00"} {
		sh.assertCommand(0, refusal, "explain", "--user=alice", "--at", at)
	}
	sh.assertCommand(0, "No refusal", "explain", "--user=alice", "--at=2026-03-10T11:59")
	sh.assertCommand(0, "(all calls) 0.0018 900 1 caller=operator 0.0018 900 1 model=large 0.0018 900 1 Now:", "explain", "--user=alice")
}

func TestReportsEscapeUntrustedText(t *testing.T) {
	t.Parallel()
	sh, _ := startShell(t, shopPolicy)
	const text = "\x1b[2J\nforged\t\u202e"
	call := []string{"--user", text, "--label=model=m", "--label", text + "=" + text}
	sh.assertCommand(0, "", "settle", sh.requireReservation(append(call, "--tokens=900")...))
	sh.assertCommand(exitDenied, "", append([]string{"reserve", "--tokens=900"}, call...)...)
	for _, args := range [][]string{{"top"}, {"top", "--by", text}, {"top", "--by=other"}, {"explain", "--user", text}} {
		if output := sh.assertCommand(0, `\x1b[2J\nforged`, args...); strings.ContainsAny(output, "\x1b\t\u202e") || strings.Contains(output, "\nforged") {
			t.Errorf("ration %q printed %q", args, output)
		}
	}
}
