package main

import (
	"encoding/csv"
	"encoding/json"
	"slices"
	"strings"
	"testing"
	"time"

	rationv1 "github.com/ration/ration/gen/ration/v1"
)

func TestAuditExportSimulateAndPrune(t *testing.T) {
	t.Parallel()
	sh, s := startShell(t, shopPolicy)
	sh.assertCommand(0, "Checked 0 counters against 0 steps of history: all agree.", "audit")
	sh.assertCommand(0, "reservation_id,request_id,user_id,", "export")
	for _, tenant := range []string{"acme", "acme", "other"} {
		sh.assertCommand(0, "", "settle", sh.requireReservation("--user=alice", "--label=tenant="+tenant, "--tokens=300"), "--input-tokens=200")
	}
	s.AdvanceClock(24 * time.Hour)
	sh.requireReservation("--user=bob", "--tokens=5", "--id=b")

	const settled = `alice,"{""tenant"":""other""}",operator,settled,300,200,200,0,0,0,0.0002,false,` +
		"2026-03-10T12:00:00.000000Z,2026-03-10T12:00:00.000000Z,,1"
	if actual := sh.assertCommand(0, settled, "export", "--label=tenant=other", "--since=2026-03-10", "--until=2026-03-11"); strings.Count(actual, "\n") != 2 {
		t.Errorf("more than the header and one row:\n%s", actual)
	}
	sh.assertCommand(0, "b,bob,{},operator,open,5,,,,,,,,2026-03-11T12:00:00.000000Z,,,0", "export", "--since=2026-03-11 09:00:00+09")
	sh.assertCommand(0, `"cost_usd":0.0002,`, "export", "--json")
	sh.assertCommand(exitUsage, "--user is empty", "export", "--user=")
	sh.assertCommand(exitUsage, "is not a time", "export", "--since=03/10/2026")
	if actual := sh.assertCommand(exitFailed, "must be after", "export", "--since=2026-03-10", "--until=2026-03-10"); actual != "" {
		t.Errorf("a failed export printed %q", actual)
	}

	stricter := writeFile(t, "new.yaml", strings.Replace(shopPolicy, "max: 1000", "max: 400", 1))
	sh.assertCommand(0, `Of 4 calls by 2 users, this policy would have refused 2 calls by 1 user. `+
		`LIMIT CALLS USERS MOST REFUSED tokens 2 1 "alice" (2) budget 0 0 -`, "policy", "simulate", stricter)

	sh.assertCommand(0, "Would delete 3 reservations, 1 counter and 1 other row", "prune", "--before=2026-03-11", "--dry-run")
	sh.assertCommand(0, "Deleted 3 reservations, 1 counter and 1 other row from before 2026-03-11T00:00:00Z.", "prune", "--before=2026-03-11")
	sh.assertCommand(0, "10 minutes are always kept", "prune", "--before=2026-03-11T12:00:00Z")
	sh.assertCommand(exitFailed, "is in the future", "prune", "--before=2062-03-11")
	sh.assertCommand(0, "have been pruned", "export")
	sh.assertCommand(0, "all agree", "audit")

	s.Exec("UPDATE ration.counters SET used = 0 WHERE subject = 'acme'")
	sh.assertCommand(exitFailed, `Counter budget of "acme" from 2026-03-01T00:00:00Z: has 0 usd used, but the history has 0.0004.`, "audit")
	sh.assertCommand(exitFailed, `"drifted":"1"`, "audit", "--json")
}

func TestHistoryCommandsEscapeUntrustedText(t *testing.T) {
	t.Parallel()
	sh, s := startShell(t, shopPolicy)
	cells := map[string]string{
		"=1+2": "'=1+2", "+1": "'+1", "-1": "'-1", "@A1": "'@A1", "  =1": "'  =1", "＝1": "'＝1", "'=1+2": "''=1+2",
		"\t=1": `'\t=1`, "a\r\n=1": `'a\r\n=1`, "a;=1": `'a\x3b=1`, "\x1b[2J\u202e\\": `'\x1b[2J\u202e\\`,
		`a\r\n=1`: `a\r\n=1`, `a",=1`: `a",=1`, "<script>": "<script>", "zoë-1@example.com": "zoë-1@example.com",
	}
	for user := range cells {
		s.AdvanceClock(time.Second)
		sh.requireReservation("--user="+user, "--id="+user, "--label=note="+user, "--tokens=1")
	}
	table, err := csv.NewReader(strings.NewReader(assertNoControlCharacters(t, sh.assertCommand(0, "", "export")))).ReadAll()
	requireNoError(t, err)
	lines := slices.Collect(strings.Lines(assertNoControlCharacters(t, sh.assertCommand(0, "", "export", "--json"))))
	if len(lines) != len(cells) || len(table) != len(cells)+1 {
		t.Fatalf("%d JSON lines and %d CSV rows", len(lines), len(table))
	}
	for i, line := range lines {
		var (
			exact struct {
				UserID string `json:"user_id"`
				Labels map[string]string
			}
			fields map[string]json.RawMessage
			labels map[string]string
		)
		row := table[i+1]
		requireNoError(t, json.Unmarshal([]byte(line), &exact))
		requireNoError(t, json.Unmarshal([]byte(line), &fields))
		requireNoError(t, json.Unmarshal([]byte(row[3]), &labels))
		user := exact.UserID
		if row[1] != cells[user] || row[2] != cells[user] || labels["note"] != user || exact.Labels["note"] != user || strings.Contains(row[3], ";") {
			t.Errorf("user %q is in the CSV as %q", user, row)
		}
		if len(fields) != len(table[0]) || slices.ContainsFunc(table[0], func(name string) bool { return fields[name] == nil }) {
			t.Fatalf("the columns differ: %q and %s", table[0], line)
		}
	}

	assertNoControlCharacters(t, sh.assertCommand(0, `\x1b[2J`, "policy", "simulate", writeFile(t, "p.yaml", "limits: {a: {unit: requests, window: day, max: 0}}")))
	s.Exec("UPDATE ration.counters SET used = 9")
	assertNoControlCharacters(t, sh.assertCommand(exitFailed, `"a\r\n=1"`, "audit"))
}

func assertNoControlCharacters(t *testing.T, output string) string {
	t.Helper()
	if strings.ContainsAny(output, "\x1b\r\t\u202e") {
		t.Errorf("the output has unescaped control characters: %q", output)
	}
	return output
}

func TestProgressIsDrawnOnlyOnATerminal(t *testing.T) {
	t.Parallel()
	var terminal, file strings.Builder
	for _, line := range []*progressLine{{terminal: &terminal}, newProgressLine(&file)} {
		line.drawProgress(&rationv1.Progress{Stage: "Reading", Done: 1, Total: 4})
		line.drawProgress(&rationv1.Progress{Stage: "Reading", Done: 5, Total: 4})
		line.eraseProgress()
	}
	if expected := "\r\x1b[KReading: 1 of 4 (25%)\r\x1b[KReading: 5\r\x1b[K"; terminal.String() != expected || file.Len() > 0 {
		t.Errorf("a terminal got %q, and a file %q", &terminal, &file)
	}
}

func TestAuditRepairExitCodes(t *testing.T) {
	t.Parallel()
	sh, s := startShell(t, shopPolicy)
	id := sh.requireReservation("--user=alice", "--tokens=300")
	s.Exec("UPDATE ration.counters SET reserved = 0 WHERE subject = 'alice'")
	sh.assertCommand(exitFailed, "ration audit --repair", "audit")
	sh.assertCommand(0, "has 0 tokens reserved, but the history has 300. Repaired. Made 1 repair. Checked 2 counters against 1 step of history: all agree.",
		"audit", "--repair")
	sh.assertCommand(0, "", "settle", id)
	sh.assertCommand(0, `"repaired":"0"`, "audit", "--repair", "--json")
	s.Exec("UPDATE ration.history SET expires_at = at WHERE kind = 'settle'")
	sh.assertCommand(exitFailed, "1 damaged reservation", "audit", "--repair")
}

func TestExportCountsOpenReservations(t *testing.T) {
	t.Parallel()
	sh, _ := startShell(t, shopPolicy)
	sh.assertCommand(0, "", "settle", sh.requireReservation("--user=alice", "--tokens=1"))
	sh.requireReservation("--user=bob", "--tokens=1")
	if stdout := sh.assertCommand(0, "1 of 2 rows is open", "export"); strings.Count(stdout, "\n") != 3 {
		t.Errorf("standard output is not only the CSV:\n%s", stdout)
	}
	if stderr := captureStderr(sh, "export", "--user=alice"); stderr != "" {
		t.Errorf("with no open row, standard error is %q", stderr)
	}
}

// captureStderr runs a command that must succeed, and returns its standard error.
func captureStderr(sh shell, args ...string) string {
	sh.t.Helper()
	var stdout, stderr strings.Builder
	if code := runCLI(sh.t.Context(), append(args, sh.flags...), &stdout, &stderr); code != 0 {
		sh.t.Fatalf("ration %q exited %d: %s", args, code, &stderr)
	}
	return stderr.String()
}

func TestExportForExcel(t *testing.T) {
	t.Parallel()
	sh, s := startShell(t, shopPolicy)
	const uuid = "019cd79e-3a00-7000-8000-000000000000"
	cases := [][2]string{
		{"张三", "张三"},
		{"user1", "user1"},
		{"mark2", "mark2"},
		{"1@example.com", "1@example.com"},
		{uuid, uuid},
		{"=1+2", "'=1+2"},
		{"007", "'007"},
		{"'007", "''007"},
		{"80351110224678912", "'80351110224678912"},
		{"1e5", "'1e5"},
		{"3/4", "'3/4"},
		{"$5", "'$5"},
		{"３月４日", "'３月４日"},
		{"Sept2", "'Sept2"},
		{"true", "'true"},
		{"#N/A", "'#N/A"},
	}
	for _, c := range cases {
		s.AdvanceClock(time.Second)
		sh.requireReservation("--user="+c[0], "--id="+c[0], "--tokens=1")
	}
	text, hasByteOrderMark := strings.CutPrefix(sh.assertCommand(0, "", "export", "--excel"), "\xef\xbb\xbf")
	table, err := csv.NewReader(strings.NewReader(text)).ReadAll()
	requireNoError(t, err)
	if !hasByteOrderMark || len(table) != len(cases)+1 {
		t.Fatalf("byte order mark: %t, row count: %d", hasByteOrderMark, len(table))
	}
	for i, c := range cases {
		if row := table[i+1]; row[1] != c[1] || row[2] != c[1] {
			t.Errorf("%q has the cells %q, expected %q", c[0], row[1:3], c[1])
		}
	}
	if plain := sh.assertCommand(0, ",007,007,", "export"); !strings.HasPrefix(plain, "reservation_id,") {
		t.Errorf("without --excel, the output starts with %.20q", plain)
	}
	sh.assertCommand(exitFailed, "--excel cannot be combined with --json", "export", "--excel", "--json")
}

func TestSimulateFailsIfCallsWouldBeErrors(t *testing.T) {
	t.Parallel()
	sh, _ := startShell(t, shopPolicy)
	sh.requireReservation("--user=alice", "--tokens=1")
	file := writeFile(t, "new.yaml", "require_labels: [team]\n"+shopPolicy)
	sh.assertCommand(exitFailed, "1 call by 1 user would have been errors", "policy", "simulate", file)
	sh.assertCommand(exitFailed, `"first_failure"`, "policy", "simulate", file, "--json")
}

func TestExportMarksUnpricedUsage(t *testing.T) {
	t.Parallel()
	sh, s := startShell(t, strings.Replace(shopPolicy, `"*"`, "small", 1))
	for user, model := range map[string]string{"alice": "small", "bob": "unknown"} {
		_, err := s.NewQuotaClient(0).Record(t.Context(), &rationv1.RecordRequest{
			User: user, Labels: map[string]string{"model": model}, Usage: &rationv1.Usage{Tokens: 1},
		})
		requireNoError(t, err)
	}
	sh.requireReservation("--user=carol", "--label=model=small", "--tokens=1")
	for user, expected := range map[string][2]string{"alice": {"false", "false"}, "bob": {"true", "true"}, "carol": {"", "null"}} {
		table, err := csv.NewReader(strings.NewReader(sh.assertCommand(0, "", "export", "--user="+user))).ReadAll()
		requireNoError(t, err)
		if table[1][slices.Index(table[0], "unpriced")] != expected[0] {
			t.Errorf("the table is %q, expected %q in the column unpriced", table, expected[0])
		}
		sh.assertCommand(0, `"unpriced":`+expected[1], "export", "--json", "--user="+user)
	}
}
