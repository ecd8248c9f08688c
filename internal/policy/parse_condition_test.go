package policy_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/ration/ration/internal/policy"
)

func parseStoredPolicy(t *testing.T, text string) *policy.Policy {
	t.Helper()
	p, err := policy.ParseStored("policy version 1", []byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func TestUnlessIsTheOppositeOfWhen(t *testing.T) {
	const conditions = "{model: [local, Own/*], tenant: acme}"
	p := parsePolicy(t, `limits:
  when: {unit: tokens, window: day, max: 1, when: `+conditions+`}
  unless: {unit: tokens, window: day, max: 1, unless: `+conditions+`}
  both: {unit: tokens, window: day, max: 1, when: {model: own/*}, unless: {user: root}}
`)
	for _, c := range []struct {
		user     string
		labels   map[string]string
		expected string
	}{
		{"ada", nil, "unless"},
		{"ada", map[string]string{"model": "local"}, "unless"},
		{"ada", map[string]string{"model": "big", "tenant": "acme"}, "unless"},
		{"ada", map[string]string{"model": "LOCAL", "tenant": "acme"}, "when"},
		{"ada", map[string]string{"model": "own/1", "tenant": "acme"}, "when both"},
		{"root", map[string]string{"model": "own/1"}, "unless"},
	} {
		assertEqual(t, fmt.Sprint(c.user, c.labels), joinLimitNames(p.MatchLimits(nil, c.user, c.labels)), c.expected)
	}
}

func TestUnlessIsInChangesAndLabelNames(t *testing.T) {
	next := parsePolicy(t, buildDailyYAML("unless: {model: [Local, own/*], user: root}"))
	assertEqual(t, "labels", next.ListLabelNames(), []string{"model"})
	assertEqual(t, "changes", policy.DescribeChanges(parsePolicy(t, buildDailyYAML()), next), []string{
		"change limit a: unless.model set to [local, own/*]",
		"change limit a: unless.user set to root",
	})
}

func TestConditionThatDisablesALimitIsRejectedButLoadsIfStored(t *testing.T) {
	for keys, expected := range map[string]string{
		`when: {model: "!local"}`:                            "`unless: {model: local}`",
		`when: {model: [big, "!= local"]}`:                   "`unless: {model: local}`",
		`when: {model: ! local}`:                             "`unless: {model: local}`",
		`when: {model: not local}`:                           "`unless: {model: local}`",
		`unless: {model: "!local"}`:                          "`when: {model: local}`",
		`when: {"!model": local}`:                            "`unless`",
		`when: {model!: local}`:                              "`unless`",
		`plans: {"!free": 5}`:                                "`max`",
		`when: {model: "^gpt-4"}`:                            "regular expression",
		`when: {model: "gpt-.*"}`:                            "regular expression",
		`when: {tenant: ".*"}`:                               "regular expression",
		`when: {model: big|small}`:                           "[a, b]",
		`when: {beta: True}`:                                 "`true`",
		`unless: {beta: [x, FALSE]}`:                         "`false`",
		`when: {user: ""}`:                                   "every call has a user",
		`unless: {user: "*"}`:                                "applies to no call",
		"unless: {model: Big*}\n    when: {model: [big-1*]}": "applies to no call",
	} {
		assertParseError(t, buildDailyYAML(keys), 3, expected)
		parseStoredPolicy(t, buildDailyYAML(keys))
	}
	assertParseError(t, buildDailyYAML("when: {model: !local }"), 3, "`unless`")
	assertParseError(t, buildDailyYAML("unless: {org: '*'}")+"require_labels: org", 3, "applies to no call")
}

func TestConditionThatCanMatchIsAccepted(t *testing.T) {
	for _, keys := range []string{
		"when: {model: gpt-4.*}", "when: {user: auth0|123}", `when: {feature: "a|b"}`, `when: {state: "not started"}`,
		"when: {feature: wow!}", "when: {beta: true}", "when: {beta: 'True'}", "when: {feature: True}",
		"when: {org: ''}", "unless: {}", "unless: {org: '*'}",
		"when: {model: [a, b]}\n    unless: {model: a}", "when: {model: a}\n    unless: {model: a, plan: pro}",
	} {
		parsePolicy(t, buildDailyYAML(keys))
	}
}

func TestStoredNegationStillMatchesLiterally(t *testing.T) {
	p := parseStoredPolicy(t, buildDailyYAML(`when: {model: "!local"}`))
	assertEqual(t, "limits of another model", joinLimitNames(p.MatchLimits(nil, "ada", map[string]string{"model": "big"})), "")
	assertEqual(t, "limits of the literal", joinLimitNames(p.MatchLimits(nil, "ada", map[string]string{"model": "!local"})), "a")
}

// repeatLimit returns limitCount limits that have the extra keys, in which # is the limit's index.
func repeatLimit(prefix string, limitCount int, keys string) string {
	var text strings.Builder
	for i := range limitCount {
		fmt.Fprintf(&text, "  %s%d: {unit: tokens, window: day, max: 1, %s}\n", prefix, i, strings.ReplaceAll(keys, "#", fmt.Sprint(i)))
	}
	return text.String()
}

func TestPolicyOverMaxLimitsPerCallIsRejectedButLoadsIfStored(t *testing.T) {
	const bound = policy.MaxLimitsPerCall
	for _, keys := range []string{"", "when: {user: '*'}", "when: {model: big, org: a*}", "unless: {org: org-#}", "when: {org: [org-#, acme]}"} {
		parsePolicy(t, "limits:\n"+repeatLimit("a", bound-1, keys)+repeatLimit("b", 1, ""))
		text := "limits:\n" + repeatLimit("a", bound, keys) + repeatLimit("b", 1, "")
		assertParseError(t, text, bound+2, fmt.Sprintf("more than %d limits apply to", bound))
		parseStoredPolicy(t, text)
	}
	parsePolicy(t, "limits:\n"+repeatLimit("a", 4*bound, "when: {org: org-#}"))
}

func TestMatchStopsOnePastMaxLimitsPerCall(t *testing.T) {
	const bound = policy.MaxLimitsPerCall
	labels := map[string]string{"org": "acme", "user": "ada"}
	for _, keys := range []string{"", "unless: {org: other}", "when: {org: [acme, a*, ac*, a*e]}", "when: {user: ada}"} {
		// The conditions on unused labels make MatchLimits iterate over the call's labels.
		others := repeatLimit("b", 5, "when: {label-#: x}")
		for limitCount, expected := range map[int]int{bound: bound, 4 * bound: bound + 1} {
			p := parseStoredPolicy(t, "limits:\n"+repeatLimit("a", limitCount, keys)+others)
			assertEqual(t, "limits with "+keys, len(p.MatchLimits(nil, "ada", labels)), expected)
		}
	}
}
