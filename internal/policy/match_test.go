package policy_test

import (
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/pricing"
)

// buildPolicyWithConditions returns a policy with one limit for each of whens, named by its index.
func buildPolicyWithConditions(t testing.TB, whens ...string) *policy.Policy {
	t.Helper()
	var text strings.Builder
	text.WriteString("limits:\n")
	for i, when := range whens {
		fmt.Fprintf(&text, "  %d: {unit: tokens, window: day, max: 1, when: {%s}}\n", i, when)
	}
	return parsePolicy(t, text.String())
}

func TestMatchLimits(t *testing.T) {
	p := buildPolicyWithConditions(t, "model: gpt-*", "", "feature: [a, b], model: '*'", "user: anon-*", "tier: 007", "model: '*/mini'")
	for _, c := range []struct {
		user     string
		labels   map[string]string
		expected string
	}{
		{"ada", nil, "1"},
		{"ada", map[string]string{"model": "gpt-4", "feature": "b"}, "0 1 2"},
		{"ada", map[string]string{"model": "GPT-4", "feature": "A"}, "0 1 2"},
		{"ada", map[string]string{"feature": "a"}, "1"},
		{"ada", map[string]string{"feature": "a", "model": ""}, "1 2"},
		{"ada", map[string]string{"model": "a/b/mini", "tier": "007"}, "1 4 5"},
		{"ada", map[string]string{"user": "anon-1", "tier": "7"}, "1"},
		{"anon-1", nil, "1 3"},
	} {
		assertEqual(t, fmt.Sprint(c.user, c.labels), joinLimitNames(p.MatchLimits(nil, c.user, c.labels)), c.expected)
	}
	assertEqual(t, "appended to dst", joinLimitNames(p.MatchLimits([]*policy.Limit{p.GetLimit("3")}, "anon-1", nil)), "3 1 3")
}

// The index must return the same limits as a scan of all limits with path.Match.
func TestMatchAgreesWithAFullScan(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	generateText := func(letters string) string {
		text := make([]byte, random.IntN(5))
		for i := range text {
			text[i] = letters[random.IntN(len(letters))]
		}
		return string(text)
	}
	pickLabels := func() []string {
		return slices.DeleteFunc([]string{"w", "x", "y", "z"}, func(string) bool { return random.IntN(2) == 0 })
	}
	for range 100 {
		patterns, whens := make([]map[string][]string, 20), make([]string, 20)
		for i := range patterns {
			patterns[i] = map[string][]string{}
			for _, label := range pickLabels() {
				patterns[i][label] = []string{generateText("ab*"), generateText("ab*")}
				whens[i] += fmt.Sprintf("%s: [%q, %q], ", label, patterns[i][label][0], patterns[i][label][1])
			}
		}
		p := buildPolicyWithConditions(t, whens...)
		for range 50 {
			labels := map[string]string{}
			for _, label := range pickLabels() {
				labels[label] = generateText("ab")
			}
			expected := slices.DeleteFunc(slices.Clone(p.Limits), func(l *policy.Limit) bool { return !matchByFullScan(patterns[l.Index], labels) })
			if actual := p.MatchLimits(nil, "ada", labels); !slices.Equal(actual, expected) {
				t.Fatalf("%v matched %s, expected %s, in\n%s", labels, joinLimitNames(actual), joinLimitNames(expected), p.Source)
			}
		}
	}
}

func matchByFullScan(when map[string][]string, labels map[string]string) bool {
	for label, patterns := range when {
		value, ok := labels[label]
		if !ok || !slices.ContainsFunc(patterns, func(pattern string) bool {
			matched, _ := path.Match(pattern, value)
			return matched
		}) {
			return false
		}
	}
	return true
}

func TestPriceOfNameOrLongestPattern(t *testing.T) {
	p := parsePolicy(t, `limits: {}
prices:
  gpt-*: {input: 1, output: 0}
  gpt-4*: {input: 2, output: 0}
  gpt-4: {input: 3, output: 0}
  "*-mini": {input: 4, output: 0}
  "*-preview": {input: 5, output: 0}
  cached: {input: 3, output: 15, cache_read: 0, per_request: 0.04}
`)
	for model, dollars := range map[string]int64{
		"gpt-3": 1, "gpt-4o": 2, "gpt-4": 3, "o-mini": 4, "gpt-4-preview": 5,
		"gpt-4-mini": 2, // of equally long patterns, the one with the longer literal prefix wins
		"GPT-4":      3, "": 0,
	} {
		price, ok := getFlatPrice(p, model), p.Prices.FindPrice(model) != nil
		assertEqual(t, model, price.Input, dollars*1e9)
		assertEqual(t, model+" is priced", ok, dollars > 0)
	}
	price := getFlatPrice(p, "cached")
	assertEqual(t, "price", price, pricing.Flat{Input: 3e9, Output: 15e9, CacheRead: 0, CacheWrite: 3e9, PerRequest: 4e7})
}

func TestHotPathsDoNotAllocate(t *testing.T) {
	p := parsePolicy(t, readFullPolicy(t))
	labels := map[string]string{"feature": "image", "model": "small-1"}
	dst := make([]*policy.Limit, 0, 8)
	assertEqual(t, "allocations", testing.AllocsPerRun(10, func() {
		p.MatchLimits(dst, "ada", labels)
		p.Prices.FindPrice("small-1")
	}), 0)
}

// BenchmarkMatch finds two limits among a thousand that do not apply.
func BenchmarkMatch(b *testing.B) {
	labels := map[string]string{"plan": "pro", "feature": "chat", "tenant": "tenant-none"}
	for name, when := range map[string]string{
		"values":   "tenant: tenant-%d",
		"lists":    "tenant: [tenant-%[1]d, other-%[1]d]",
		"prefixes": "tenant: tenant-%d*",
		"shared":   "feature: chat, tenant: tenant-%d",
		"labels":   "label-%d: set",
	} {
		whens := []string{"", "plan: pro"}
		for i := range 1000 {
			whens = append(whens, fmt.Sprintf(when, i))
		}
		p, dst := buildPolicyWithConditions(b, whens...), make([]*policy.Limit, 0, 8)
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				p.MatchLimits(dst, "ada", labels)
			}
		})
	}
}

func TestEqualLabelValues(t *testing.T) {
	for _, c := range []struct {
		name, a, b string
		expected   bool
	}{
		{"plan", "Pro", "pro", true},
		{"model", "Vendor/Big", "vendor/BIG", true},
		{"feature", "ΛΟΓΟΣ", "λογος", true},
		{"model", "big", "bigger", false},
		{"tenant", "Acme", "acme", false},
		{"tenant", "Acme", "Acme", true},
		{"user", "Ada", "ada", false},
	} {
		assertEqual(t, fmt.Sprint(c), policy.EqualLabelValues(c.name, c.a, c.b), c.expected)
	}
}

func TestPlansAndWeightsMatchInAnyLetterCaseExactFirst(t *testing.T) {
	l := parseLimit(t, "unit: requests, window: day, max: 1, plans: {pro: 2, Team: 3, TEAM: 4, VIP: 5, vip: 6}, weights: {Search: 10}")
	for plan, expected := range map[string]int64{"Pro": 2, "Team": 3, "TEAM": 4, "team": 3, "VIP": 5, "Vip": 6, "free": 1} {
		maximum, _ := l.GetAllowance(plan)
		assertEqual(t, "maximum of "+plan, maximum, expected)
	}
	assertEqual(t, "weight", l.GetWeight("search"), 10)
}

func TestConditionsIgnoreLetterCaseOfPlanModelAndFeatureOnly(t *testing.T) {
	p := buildPolicyWithConditions(t, "model: Vendor/Big*", "plan: pro", "feature: [Chat, '*-Beta']", "tenant: Acme", "user: Ada")
	for expected, labels := range map[string]map[string]string{
		"0":   {"model": "vendor/big"},
		"0 1": {"model": "VENDOR/BIG-2", "plan": "Pro"},
		"2":   {"feature": "x-BETA", "tenant": "acme"},
		"2 3": {"feature": "chat", "tenant": "Acme"},
	} {
		assertEqual(t, fmt.Sprint(labels), joinLimitNames(p.MatchLimits(nil, "ada", labels)), expected)
	}
}

func TestPricesMatchInAnyLetterCaseExactFirst(t *testing.T) {
	p := parsePolicy(t, `limits: {}
prices:
  "*": {input: 1, output: 0}
  Vendor/Big*: {input: 2, output: 0}
  VENDOR/BIG*: {input: 3, output: 0}
  Vendor/Big-1: {input: 4, output: 0}
  vendor/big-1: {input: 5, output: 0}
  Small: {input: 6, output: 0}
`)
	for model, dollars := range map[string]int64{
		"other": 1, "Vendor/Big-2": 2, "VENDOR/BIG-2": 3, "vendor/big-2": 2,
		"Vendor/Big-1": 4, "vendor/big-1": 5, "VENDOR/BIG-1": 5, "small": 6,
	} {
		price := getFlatPrice(p, model)
		assertEqual(t, model, price.Input, dollars*1e9)
	}
}

func TestShareIgnoresLetterCaseOfPlansAndModels(t *testing.T) {
	const keys = "unit: requests, window: in-flight, max: 9, "
	byModel := parseLimit(t, keys+"share: {by: model, weights: {Big: 3}}").Share
	member := byModel.GetMember("ada", map[string]string{"model": "BIG"})
	assertEqual(t, "member", member, "big")
	assertEqual(t, "weight of the model", byModel.GetWeight(member, ""), 3)

	byTenant := parseLimit(t, keys+"share: {by: tenant, weights: {Acme: 5, pro: 2}}").Share
	assertEqual(t, "member", byTenant.GetMember("ada", map[string]string{"tenant": "Acme"}), "Acme")
	assertEqual(t, "weight of the tenant", byTenant.GetWeight("Acme", "pro"), 5)
	assertEqual(t, "weight of another tenant's plan", byTenant.GetWeight("acme", "Pro"), 2)
}

// Each case has a subject as it was stored with its letter case preserved.
func TestSubjectAndFoldSubjectAgree(t *testing.T) {
	labels := map[string]string{"model": "Vendor/Big", "plan": "Pro", "feature": "É\n", "org": "Acme"}
	for _, c := range []struct{ per, stored, expected string }{
		{"model", "Vendor/Big", "vendor/big"},
		{"plan", "Pro", "pro"},
		{"org", "Acme", "Acme"},
		{"user org", `["Ada","Acme"]`, `["Ada","Acme"]`},
		{"user model feature", `["Ada","Vendor/Big","É\u000a"]`, `["Ada","vendor/big","é\u000a"]`},
	} {
		shape := policy.Shape{Per: strings.Fields(c.per)}
		assertEqual(t, "Subject", shape.GetSubject("Ada", labels), c.expected)
		assertEqual(t, "FoldSubject", shape.FoldSubject(c.stored), c.expected)
		assertEqual(t, "FoldSubject twice", shape.FoldSubject(c.expected), c.expected)
	}
}

func TestHashedSubjectKeepsItsStoredDigest(t *testing.T) {
	long, escaped := strings.Repeat("\n", 256), strings.Repeat(`\u000a`, 256)
	stored := fmt.Sprintf(`["sha256:%x"]`, sha256.Sum256([]byte(`["`+escaped+`","`+escaped+`","Big"]`)))
	shape := policy.Shape{Per: []string{"user", "org", "model"}}
	assertEqual(t, "Subject", shape.GetSubject(long, map[string]string{"org": long, "model": "Big"}), stored)
	assertEqual(t, "FoldSubject", shape.FoldSubject(stored), stored)
}

func TestLowerCaseValuesDoNotAllocate(t *testing.T) {
	p := parsePolicy(t, `limits:
  a: {unit: requests, window: day, per: model, plans: {Pro: 1}, weights: {Été: 2}, when: {model: Big*}, unless: {plan: Staff}}
prices: {Big*: {input: 1, output: 0}}`)
	labels, l := map[string]string{"model": "big-1", "plan": "pro", "feature": "été"}, p.GetLimit("a")
	dst := make([]*policy.Limit, 0, 1)
	assertEqual(t, "allocations", testing.AllocsPerRun(10, func() {
		p.MatchLimits(dst, "Ada", labels)
		p.Prices.FindPrice("big-1")
		l.GetAllowance("pro")
		l.GetWeight("été")
		l.FoldSubject(l.GetSubject("Ada", labels))
	}), 0)
}
