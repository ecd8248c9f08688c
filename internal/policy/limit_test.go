package policy_test

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/ration/ration/internal/policy"
)

// roundTripShape converts s to its stored columns and back.
func roundTripShape(t *testing.T, s policy.Shape) policy.Shape {
	t.Helper()
	zone := ""
	if s.Window.Zone != nil {
		zone = s.Window.Zone.String()
	}
	restored, err := policy.ParseShape(s.Name, s.Per, s.Unit.String(), s.Window.String(), zone, s.Window.ResetDay)
	if err != nil {
		t.Fatal(err)
	}
	return restored
}

func TestShapeRoundTrip(t *testing.T) {
	billing := parseLimit(t, "unit: usd, max: 1, window: month, timezone: asia/tokyo, reset_day: 31, per: [org, user]")
	for _, l := range append(parsePolicy(t, readFullPolicy(t)).Limits, billing) {
		assertEqual(t, l.Name, roundTripShape(t, l.Shape), l.Shape)
	}
}

func TestCheckUnchanged(t *testing.T) {
	const keys = "per: user, unit: tokens, window: month, timezone: UTC, reset_day: 1, max: 5"
	stored := parseLimit(t, keys).Shape
	for _, c := range []struct{ from, to, expected string }{
		{"max: 5", "max: 6, shadow: true, when: {a: b}", ""},
		{"timezone: UTC, reset_day: 1, ", "", ""},
		{"per: user", "per: [user, org]", "per from user to [user, org]"},
		{"per: user, ", "", "per from user to everyone"},
		{"tokens", "usd", "unit from tokens to usd"},
		{"month, timezone: UTC, reset_day: 1", "day", "window from month to day"},
		{"UTC", "Asia/Tokyo", "timezone from UTC to Asia/Tokyo"},
		{"reset_day: 1", "reset_day: 2", "reset_day from 1 to 2"},
	} {
		err := parseLimit(t, strings.Replace(keys, c.from, c.to, 1)).CheckUnchanged(stored)
		if c.expected == "" {
			assertEqual(t, "error", err, nil)
		} else if err == nil || !strings.Contains(err.Error(), c.expected) || !strings.Contains(err.Error(), "rename") {
			t.Errorf("got %v, expected %q and the advice to rename", err, c.expected)
		}
	}
}

func TestGetSubject(t *testing.T) {
	labels := map[string]string{"org": "acme", "user": "label named user"}
	for per, expected := range map[string]string{
		"[]": "", "user": "ada", "org": "acme", "team": "", "[org, user, team]": `["acme","ada",""]`,
	} {
		l := parseLimit(t, "unit: tokens, window: day, max: 1, per: "+per)
		assertEqual(t, per, l.GetSubject("ada", labels), expected)
		if len(l.Per) < 2 {
			assertEqual(t, "allocations", testing.AllocsPerRun(10, func() { l.GetSubject("ada", labels) }), 0)
		}
	}
}

func TestSubjectEscapesSeparators(t *testing.T) {
	shape := policy.Shape{Per: []string{"user", "org"}}
	for _, user := range []string{`a","b`, `\`, "line\nbreak\x1f", "<é😀\u2028>"} {
		var values []string
		assertEqual(t, "error", json.Unmarshal([]byte(shape.GetSubject(user, map[string]string{"org": "c"})), &values), nil)
		assertEqual(t, "values", values, []string{user, "c"})
	}
}

// A subject is a stored key, so different escapes would restart its counter at zero.
func TestSubjectEscapesAreStable(t *testing.T) {
	shape := policy.Shape{Per: []string{"user", "org"}}
	for user, expected := range map[string]string{
		`a","b\`:              `["a\",\"b\\",""]`,
		"\b\t\n\f\r\x1f":      `["\u0008\u0009\u000a\u000c\u000d\u001f",""]`,
		"</&é😀\u2028\x7f>\n.": "[\"</&é😀\u2028\x7f>\\u000a.\",\"\"]",
	} {
		assertEqual(t, "subject", shape.GetSubject(user, nil), expected)
	}
}

// Subjects are the keys of stored counters. If one changed, its usage would restart at zero.
func TestSubjectsMatchStoredKeys(t *testing.T) {
	longestValue := strings.Repeat("x", 2038)
	for _, c := range []struct {
		per              []string
		tenant, expected string
	}{
		{nil, "acme", ""},
		{[]string{"user"}, "acme", "ann"},
		{[]string{"tenant"}, "Acme \"\n", "Acme \"\n"},
		{[]string{"absent"}, "acme", ""},
		{[]string{"user", "tenant"}, "Acme", `["ann","Acme"]`},
		{[]string{"tenant", "absent", "user"}, "acme", `["acme","","ann"]`},
		{[]string{"user", "tenant"}, "\"\\\b\t\n\f\r\x1f", `["ann","\"\\\u0008\u0009\u000a\u000c\u000d\u001f"]`},
		{[]string{"user", "tenant"}, "</&é😀\u2028\x7f>", "[\"ann\",\"</&é😀\u2028\x7f>\"]"},
		{[]string{"user", "tenant"}, longestValue, `["ann","` + longestValue + `"]`},
		{[]string{"user", "tenant"}, longestValue + "x", `["sha256:9d04f468af18e79b2a1250fc613a01579c6394528313dfaf6ac483db3967acc6"]`},
	} {
		shape, err := policy.ParseShape("limit", c.per, "tokens", "lifetime", "", 0)
		if err != nil {
			t.Fatal(err)
		}
		if actual := shape.GetSubject("ann", map[string]string{"tenant": c.tenant}); actual != c.expected {
			t.Errorf("per %v: subject %q, expected %q", c.per, actual, c.expected)
		}
	}
}
