package policy_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/ration/ration/internal/policy"
)

// buildLimitYAML returns a policy with one limit, whose keys start on line 3.
func buildLimitYAML(keys ...string) string {
	return "limits:\n  a:\n    " + strings.Join(keys, "\n    ") + "\n"
}

func buildDailyYAML(keys ...string) string {
	return buildLimitYAML(append(keys, "unit: tokens", "window: day", "max: 1")...)
}

func buildInFlightYAML(keys ...string) string {
	return buildLimitYAML(append(keys, "unit: requests", "window: in-flight", "max: 9")...)
}

func buildMaxYAML(number string) string {
	return buildLimitYAML("max: "+number, "unit: tokens", "window: day")
}

func buildWindowYAML(windowText string) string {
	return buildLimitYAML("window: "+windowText, "unit: tokens", "max: 1")
}

var invalidPolicies = []struct {
	text     string
	line     int
	expected string
}{
	{"", 1, "empty: for no limits at all, write `limits: {}`"},
	{"# soon\n", 1, "empty"},
	{"timezone: UTC\n", 1, "no `limits`"},
	{"limits:\n", 1, "needs `key: value` pairs"},
	{"limits:\n  - a: {}\n", 1, "no dashes"},
	{"limts: {}\n", 1, "did you mean `limits`?"},
	{"limits: {}\nmax: 5\n", 2, "indent it under the limit's name"},
	{"limits:\n  unit: tokens\n", 2, "indent it under the limit's name"},
	{"limits: {}\n---\nlimits: {}\n", 2, "second YAML document"},
	{"limits: {}\non_expiry: refund\n", 2, "use `charge` or `release`"},
	{"limits: {}\n#\x00\n", 2, "U+0000"},
	{"limits: {}\n# caf\xe9\n", 2, "save the file as UTF-8"},
	{"limits: {}\n#\u2028prices: {}\n", 2, "U+2028"},
	{"```yaml\nlimits: {}\n```\n", 1, "Markdown fence"},
	{"limits:\n\ta: {}\n", 2, "spaces, not tabs"},
	{"limits:\n  a: {}\n  b:\u00a0{}\n  c: {}\n", 3, "no-break spaces"},
	{buildDailyYAML() + "  b:\n    unit: tokens\n   max: 1\n  c: {}\n", 8, "check the indentation"},
	{buildDailyYAML() + "  b: {unit: tokens\n  c: {}\n", 6, "brackets"},
	{buildDailyYAML("when: {model: *-mini}"), 3, "in quotes"},
	{buildDailyYAML("when: {model: *}"), 3, "in quotes"},
	{buildDailyYAML("when: {plan: !pro }"), 3, "tag `!pro`"},
	{"limits: &a\n  <<: *a\n", 2, "alias that contains itself"},

	{buildDailyYAML() + "  a: {}\n", 6, "key `a` is repeated from line 2"},
	{buildDailyYAML("Max: 2"), 6, "key `max` is repeated from line 3"},
	{buildDailyYAML("plans: {pro: 1, pro: 2}"), 3, "repeated"},
	{buildDailyYAML("windw: day"), 3, "unknown key `windw`: did you mean `window`?"},
	{"limits:\n  a: {per: users, unit: requests, window: day, max: 1}", 2, "did you mean `user`?"},
	{"limits:\n  a: {per: user., unit: requests, window: day, max: 1}", 2, "did you mean `user`?"},
	{"limits:\n  a: {per: ｕｓｅｒ, unit: requests, window: day, max: 1}", 2, "did you mean `user`?"},
	{buildDailyYAML("colour: red"), 3, "use `unit`, `window`"},
	{"limits:\n  " + strings.Repeat("n", 65) + ": {}", 2, "longer than 64 bytes"},
	{buildLimitYAML("window: day", "max: 1"), 2, "no `unit`: use `requests`, `tokens` or `usd`"},
	{buildLimitYAML("unit: usd", "max: 1"), 2, "no `window`"},
	{buildLimitYAML("unit: usd", "window: day"), 2, "no `max` or `plans`"},
	{buildLimitYAML("unit: token", "window: day"), 3, "did you mean `tokens`?"},

	{buildMaxYAML("100,000"), 3, "has a comma"},
	{"limits:\n  a: {unit: tokens, window: day, max: 100,000}", 2, "has a comma"},
	{buildDailyYAML("plans: {pro: 1,500}"), 3, "has a comma"},
	{buildMaxYAML("100.000"), 3, "not a whole number"},
	{buildMaxYAML("1.5"), 3, "not a whole number"},
	{buildMaxYAML("0100"), 3, "leading zero"},
	{buildMaxYAML("0x10"), 3, "not a number"},
	{buildMaxYAML("100k"), 3, "not a number"},
	{buildMaxYAML("-5"), 3, "negative"},
	{buildMaxYAML("-1"), 3, "did you mean `unlimited`?"},
	{buildMaxYAML("unlimted"), 3, "did you mean `unlimited`?"},
	{buildMaxYAML("9223372036854775807"), 3, "out of range"},
	{buildMaxYAML(""), 3, "`max` has no value"},
	{buildMaxYAML("[1]"), 3, "single value"},

	{buildWindowYAML("rolling 0s"), 3, "out of range: write 1s to 366d"},
	{buildWindowYAML("rolling -1h"), 3, "out of range"},
	{buildWindowYAML("rolling 367d"), 3, "out of range"},
	{buildWindowYAML("rolling 99999999999999999999w"), 3, "out of range"},
	{buildWindowYAML("refill 1500ms"), 3, "multiple of 1s"},
	{buildWindowYAML("rolling 1M"), 3, "minutes or months"},
	{buildWindowYAML("rolling 60"), 3, "not a length of time"},
	{buildWindowYAML("rolling"), 3, "needs a length"},
	{buildWindowYAML("24h"), 3, "did you mean `rolling 24h`?"},
	{buildWindowYAML("day 2"), 3, "remove `2`"},
	{buildWindowYAML("monthly"), 3, "did you mean `month`?"},
	{buildWindowYAML("daily"), 3, "`day`"},
	{buildWindowYAML("in_flight"), 3, "did you mean `in-flight`?"},

	{buildDailyYAML("timezone: Local"), 3, "machine to machine"},
	{buildDailyYAML("timezone: Asia/Tokio"), 3, "did you mean `Asia/Tokyo`?"},
	{buildDailyYAML("timezone: New York"), 3, "did you mean `America/New_York`?"},
	{buildDailyYAML("timezone: +09:00"), 3, "IANA name"},
	{buildLimitYAML("reset_day: 32", "unit: usd", "window: month", "max: 1"), 3, "write 1 to 31"},

	{buildInFlightYAML("timezone: UTC"), 3, "needs a calendar window"},
	{buildDailyYAML("reset_day: 2"), 3, "needs `window: month`"},
	{buildDailyYAML("burst: 2"), 3, "needs a `refill` window"},
	{buildDailyYAML("weights: {a: 2}"), 3, "needs `unit: requests`"},
	{buildDailyYAML("share: {by: org}"), 3, "needs an `in-flight` or `rolling` window"},
	{buildDailyYAML("adaptive: {min: 1}"), 3, "needs `window: in-flight`"},
	{buildInFlightYAML("alert_at: [80%]"), 3, "needs a calendar"},

	{buildDailyYAML("per: user, model"), 3, "[a, b]"},
	{buildDailyYAML("per: [user, User]"), 3, "twice"},
	{buildDailyYAML("per: [a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q]"), 3, "16 labels"},
	{buildDailyYAML("when: {feature: a, b}"), 3, "[a, b]"},
	{buildDailyYAML("when: {feature: []}"), 3, "empty list"},
	{buildDailyYAML("when: {feature: “image”}"), 3, "curly quotes"},
	{buildDailyYAML("when: {feature: image\u200b}"), 3, `image\u200b` + "` has an invisible character"},
	{buildDailyYAML(`when: {feature: "a\0"}`), 3, "control character"},
	{buildDailyYAML("when: {feature: " + strings.Repeat("x", 257) + "}"), 3, "longer than 256 bytes"},
	{buildDailyYAML("plans: {pro-*: 5}"), 3, "exact names"},
	{buildDailyYAML("shadow: ture"), 3, "did you mean `true`?"},
	{buildDailyYAML("alert_at: [80]"), 3, "takes percents"},
	{buildDailyYAML("alert_at: [0%]"), 3, "write 1 to 100"},
	{buildLimitYAML("burst: 0", "unit: tokens", "window: refill 1s", "max: 1"), 3, "out of range"},
	{buildInFlightYAML("weights: {a: 1_000_000_001}"), 3, "out of range"},
	{buildInFlightYAML("share: {weights: {a: 1}}"), 3, "no `by`"},
	{buildInFlightYAML("share: {by: org, weights: {a: 0}}"), 3, "out of range"},
	{buildInFlightYAML("share: {by: org}", "per: org"), 3, "nothing to share"},
	{buildInFlightYAML("share: {by: [org, user]}", "per: org"), 3, "each `org` has a counter of its own"},
	{buildInFlightYAML("share: {by: []}"), 3, "no `by`"},
	{buildInFlightYAML("share: {by: [region, '']}"), 3, "empty name"},
	{buildInFlightYAML("share: {by: [plan, Plan]}"), 3, "`by` names `plan` twice"},
	{buildInFlightYAML("share: {by: [region, org, team, user]}"), 3, "`team` is the third"},
	{buildInFlightYAML("adaptive: {min: 10}"), 3, "write 1 to 9"},
	{buildInFlightYAML("adaptive: {min: 1}", "plans: {pro: 20}"), 3, "no `plans`"},
	{buildInFlightYAML("adaptive: {target_latency: 2}"), 3, "not a length of time"},

	{"limits: {}\nprices: {m: {}}", 2, "has no price"},
	{"limits: {}\nprices: {m: {input: 0,15}}", 2, "has a comma"},
	{"limits: {}\nprices: {m: {input: 0.0000000001}}", 2, "more than 9 decimal places"},
	{"limits: {}\nprices: {m: {input: 1000001}}", 2, "write 0 to 1000000"},
	{"limits: {}\nprices: {m: {inptu: 1}}", 2, "did you mean `input`?"},
}

func assertParseError(t *testing.T, text string, line int, expected string) {
	t.Helper()
	_, err := policy.Parse("policy.yaml", []byte(text))
	parseErr, ok := errors.AsType[*policy.Error](err)
	if !ok || parseErr.File != "policy.yaml" || parseErr.Line != line || !strings.Contains(parseErr.Message, expected) {
		t.Errorf("%.300q:\n got %v\nwant line %d and %q", text, err, line, expected)
	}
}

func TestParseErrorHasLineCauseAndFix(t *testing.T) {
	for _, c := range invalidPolicies {
		assertParseError(t, c.text, c.line, c.expected)
	}
}

func TestSizeLimit(t *testing.T) {
	largest := "limits: {}\n#" + strings.Repeat("x", policy.MaxBytes-12)
	parsePolicy(t, largest)
	assertParseError(t, largest+"x", 0, "larger than 1 MiB")
	// Two bytes in UTF-16 can become three in UTF-8, which is what is stored.
	assertParseError(t, "\xff\xfe"+strings.Repeat("\x00\x4e", policy.MaxBytes/2-1), 0, "larger than 1 MiB")
}

func TestAliasExpansionIsBounded(t *testing.T) {
	for _, level := range []string{"[*a%[1]d, *a%[1]d]", "{<<: [*a%[1]d, *a%[1]d]}"} {
		var text strings.Builder
		text.WriteString("{x-0: &a0 {}")
		for i := range 60 {
			fmt.Fprintf(&text, ", x-%[2]d: &a%[2]d "+level, i, i+1)
		}
		assertParseError(t, text.String()+", limits: *a60}", 1, "too large with its aliases written out")
	}
}
