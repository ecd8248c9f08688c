package main

import (
	"strings"
	"testing"
	"time"
)

func TestReservationsCommand(t *testing.T) {
	t.Parallel()
	sh, s := startShell(t, "limits: {daily: {per: user, unit: tokens, window: day, max: 1000}}\nprices: {'*': {input: 1, output: 1}}")
	settled := sh.requireReservation("--user=alice", "--tokens=300", "--id=first", "--label=model=m\x1b")
	sh.assertCommand(0, "", "settle", settled, "--tokens=200")
	s.AdvanceClock(time.Minute)
	open := sh.requireReservation("--user=alice", "--tokens=50")

	settledLine := settled + ` 2026-03-10T12:00:00Z settled 300 200 0.0002 - model=m\x1b`
	openLine := open + " 2026-03-10T12:01:00Z open 50 - - 2026-03-10T12:11:00Z -"
	sh.assertCommand(0, openLine+" "+settledLine, "reservations", "--user=alice")
	for _, flag := range []string{"--open", "--count=1"} {
		if output := sh.assertCommand(0, openLine, "reservations", "--user=alice", flag); strings.Contains(output, settled) {
			t.Errorf("%s listed the settled reservation:\n%s", flag, output)
		}
	}
	sh.assertCommand(0, "raise --count", "reservations", "--user=alice", "--count=1")
	sh.assertCommand(0, `"bob" has no open reservation`, "reservations", "--user=bob", "--open")
	sh.assertCommand(0, "Request id first User alice", "reservations", settled)
	sh.assertCommand(0, `"reservation_id":"`+settled, "reservations", "--user=alice", "--request-id=first", "--json")
	sh.assertCommand(exitFailed, "names no reservation", "reservations", "--user=alice", "--request-id=other")
	sh.assertCommand(exitUsage, "give --user", "reservations", "--open")

	s.Exec(`INSERT INTO ration.history (id, step, at, kind, actor, user_id)
		SELECT gen_random_uuid(), 0, now(), 'record', 'backend', 'carol' FROM generate_series(1, 250)`)
	if count := strings.Count(sh.assertCommand(0, "", "reservations", "--user=carol", "--count=230"), "settled"); count != 230 {
		t.Errorf("--count=230 listed %d rows", count)
	}
}
