package policy_test

import (
	"strings"
	"testing"

	"github.com/ration/ration/internal/policy"
)

func TestDescribeChangesListsEveryChange(t *testing.T) {
	text := readFullPolicy(t)
	for _, c := range []struct{ from, to, expected string }{
		{"on_expiry: charge", "on_expiry: release", "on_expiry from charge to release"},
		{"[plan]", "[plan, org]", "require_labels from plan to [org, plan]"},
		{"max: 100000", "max: unlimited", "change limit daily-tokens: max from 100000 to unlimited"},
		{"pro: 2000000", "pro: 5", "change limit daily-tokens: plans.pro from 2000000 to 5"},
		{"anonymous: 2000, ", "", "change limit daily-tokens: plans.anonymous removed (was 2000)"},
		{"feature: image", "feature: [image, vid*]", "change limit image-questions: when.feature from image to [image, vid*]"},
		{"max: 5}", "max: 5, burst: 9}", "change limit burst: burst set to 9"},
		{"max: 5}", "max: 5, weights: {a: 2}}", "change limit burst: weights.a set to 2"},
		{"max: 5}", "max: 5, visible: false}", "change limit burst: visible set to false"},
		{"shadow: true", "shadow: false", "change limit hourly-spend: shadow removed (was true)"},
		{"max: 5000", "max: 0.5", "change limit monthly-budget: max from 5000 to 0.5"},
		{"80%", "90%", "change limit monthly-budget: alert_at from [80%, 100%] to [90%, 100%]"},
		{"by: tenant", "by: user", "change limit provider-slots: share.by from tenant to user"},
		{"by: tenant", "by: [region, tenant]", "change limit provider-slots: share.by from tenant to [region, tenant]"},
		{"pro: 3", "pro: 4", "change limit provider-slots: share.weights.pro from 3 to 4"},
		{"min: 8", "min: 9", "change limit provider-slots: adaptive.min from 8 to 9"},
		{"2s", "2.5s", "change limit provider-slots: adaptive.target_latency from 2s to 2500ms"},
		{"output: 15", "output: 16", "change price large: output from 15 to 16"},
		{"  painter: {per_request: 0.04}", "", "remove price painter"},
		{"request-size", "size", "add limit size: unit tokens, window request, per everyone, max 32000\nremove limit request-size"},
	} {
		lines := policy.DescribeChanges(parsePolicy(t, text), parsePolicy(t, strings.Replace(text, c.from, c.to, 1)))
		assertEqual(t, c.to, strings.Join(lines, "\n"), c.expected)
	}
}

func TestDescribeChangesIgnoresOrder(t *testing.T) {
	const a, b = "a: {unit: usd, window: day, max: 1}", "b: {unit: usd, window: hour, max: 2}"
	old := parsePolicy(t, "limits: {"+a+", "+b+"}")
	assertEqual(t, "changes", policy.DescribeChanges(old, parsePolicy(t, "limits: {"+b+", "+a+"}")), nil)
	assertEqual(t, "changes from nothing", len(policy.DescribeChanges(nil, old)), 2)
}
