package main

import (
	"strings"
	"testing"
	"time"
)

func TestTimezoneFlag(t *testing.T) {
	t.Parallel()
	const shanghaiPolicy, shanghai = "timezone: Asia/Shanghai\n" + shopPolicy, "--timezone=Asia/Shanghai"
	sh, s := startShell(t, shanghaiPolicy)
	s.SetTime(time.Date(2026, time.March, 31, 20, 0, 0, 0, time.UTC)) // April 1, 04:00 in Shanghai
	sh.assertCommand(0, "", "settle", sh.requireReservation("--user=alice", "--tokens=1000"))
	sh.assertCommand(exitDenied, "", "reserve", "--user=alice", "--tokens=1")
	s.AdvanceClock(48 * time.Hour)

	file := writeFile(t, "new.yaml", shanghaiPolicy)
	sh.assertCommand(0, ",alice,", "export", "--since=2026-04", shanghai)
	sh.assertCommand(0, "Of 1 call", "policy", "simulate", file, "--since=2026-04", shanghai)
	sh.assertCommand(0, "Of 0 calls", "policy", "simulate", file, "--since=2026-04")
	sh.assertCommand(0, "No refusal", "explain", "--user=alice", "--at=2026-03-31", shanghai)
	sh.assertCommand(0, "from 2026-03-31T00:00:00Z", "top", "--window=day", "--at=2026-04-01T04:00", shanghai)
	sh.assertCommand(0, "from 2026-03-01T00:00:00Z", "top", "--at=2026-03", "--timezone=America/Los_Angeles")
	for _, c := range [][3]string{
		{"2026-04", "asia/shanghai", "2026-03-31T16:00:00Z"},
		{"2026-04-01T04:05", "Asia/Shanghai", "2026-03-31T20:05:00Z"},
		{"2026-04-01T04:05:00Z", "Asia/Shanghai", "2026-04-01T04:05:00Z"},
		{"2025-09-07", "America/Santiago", "2025-09-07T04:00:00Z"}, // an offset change skips this midnight
	} {
		sh.assertCommand(0, "from before "+c[2], "prune", "--dry-run", "--before="+c[0], "--timezone="+c[1])
	}
	sh.assertCommand(0, "until 2026-04-30T16:00:00Z", "override", "--limit=tokens", "--user=alice", "--max=5", "--until=2026-05", shanghai)
	sh.assertCommand(exitUsage, "did you mean", "export", "--timezone=Shanghai")

	const note = "--timezone Asia/Shanghai"
	for _, args := range [][]string{
		{"export", "--since=2026-04"},
		{"export", "--until=2026-04"},
		{"prune", "--dry-run", "--before=2026-04"},
		{"policy", "simulate", file, "--since=2026-04"},
		{"explain", "--user=alice", "--at=2026-04"},
	} {
		if stderr := captureStderr(sh, args...); !strings.Contains(stderr, note) {
			t.Errorf("ration %q printed %q, expected %q", args, stderr, note)
		}
	}
	sh.assertCommand(0, "top ranks UTC days and months, which differ from those in Asia/Shanghai", "top")
	for _, args := range [][]string{{"export"}, {"export", "--since=2026-04", "--timezone=UTC"}, {"export", "--since=2026-04-01T00:00:00Z"}} {
		if stderr := captureStderr(sh, args...); stderr != "" {
			t.Errorf("ration %q printed %q, expected no note", args, stderr)
		}
	}
}

func TestNoTimezoneNoteWhereThePolicyAgreesWithUTC(t *testing.T) {
	t.Parallel()
	sh, _ := startShell(t, "timezone: Europe/London\n"+shopPolicy)
	if stderr := captureStderr(sh, "export", "--since=2026-01", "--until=2026-02"); stderr != "" {
		t.Errorf("standard error is %q, expected no note", stderr)
	}
	sh.assertCommand(0, "--timezone Europe/London", "export", "--since=2026-03", "--until=2026-04")
}
