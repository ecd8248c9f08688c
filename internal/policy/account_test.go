package policy_test

import (
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/ration/ration/internal/policy"
)

const accountsYAML = `account: org
limits:
  included: {per: org, unit: usd, window: Billing Month, plans: {Free: 1, pro: 20}, per_seat: true, markup: {pro: 12.5%, team: 40%}, display_name: "Yours, in all"}
  member: {per: [org, user], unit: usd, window: year, max: 5, markup: {pro: 1%, default: 0%}, when: {plan: trial-*}}
  cost: {per: user, unit: usd, window: day, max: 5}
  shown-cost: {per: user, unit: usd, window: day, max: 5, visible: true}
  questions: {per: user, unit: requests, window: hour, max: 5}
`

func parseAccountsPolicy(t *testing.T, source string) *policy.Policy {
	t.Helper()
	p, err := policy.Parse("policy.yaml", []byte(source))
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func TestMarkupHidesTheCost(t *testing.T) {
	p := parseAccountsPolicy(t, accountsYAML)
	for name, expected := range map[string]bool{"included": false, "member": true, "cost": false, "shown-cost": true, "questions": true} {
		if actual := p.GetLimit(name).Visible; actual != expected {
			t.Errorf("%s: Visible is %t, expected %t", name, actual, expected)
		}
	}
}

func TestMarkupByPlan(t *testing.T) {
	p := parseAccountsPolicy(t, accountsYAML)
	for _, c := range [][3]string{{"included", "PRO", "12.5%"}, {"included", "", "40%"}, {"member", "free", "0%"}, {"cost", "pro", "0%"}} {
		if actual := p.GetLimit(c[0]).GetMarkup(c[1]).String(); actual != c[2] {
			t.Errorf("%s for plan %q: got %s, expected %s", c[0], c[1], actual, c[2])
		}
	}
}

func TestMarkupRoundsUpAndSaturates(t *testing.T) {
	for _, c := range [][3]int64{
		{300_000, 0, 0},
		{300_000, 1, 2},
		{300_000, 10, 13},
		{1, 1_000_001, 1_000_003},
		{0, math.MaxInt64, math.MaxInt64},
		{300_000, 4e18, 5.2e18},
		{300_000, 8e18, math.MaxInt64},
		{1e9, math.MaxInt64, math.MaxInt64},
	} {
		if actual := policy.Markup(c[0]).AddToCost(c[1]); actual != c[2] {
			t.Errorf("markup %d on %d: got %d, expected %d", c[0], c[1], actual, c[2])
		}
	}
}

func TestFindPlan(t *testing.T) {
	p := parseAccountsPolicy(t, accountsYAML)
	for plan, expected := range map[string]string{"free": "Free", "PRO": "pro", "team": "team", "Trial-7": "trial-7"} {
		if actual, err := p.FindPlan(plan); actual != expected || err != nil {
			t.Errorf("%s: got %q, %v, expected %q", plan, actual, err, expected)
		}
	}
	if _, err := p.FindPlan("proo"); err == nil || !strings.Contains(err.Error(), "did you mean `pro`?") {
		t.Errorf("got %v, expected a suggestion", err)
	}
}

func TestAccountKeysInTheDiff(t *testing.T) {
	next := strings.NewReplacer("12.5%", "15%", "per_seat: true, ", "", "Yours, in all", "Ours").Replace(accountsYAML)
	expected := []string{
		"change limit included: markup.pro from 12.5% to 15%",
		`change limit included: display_name from "Yours, in all" to "Ours"`,
		"change limit included: per_seat removed (was true)",
	}
	if actual := policy.DescribeChanges(parseAccountsPolicy(t, accountsYAML), parseAccountsPolicy(t, next)); !slices.Equal(actual, expected) {
		t.Errorf("got %q, expected %q", actual, expected)
	}
}

func TestABillingWindowHasItsOwnShape(t *testing.T) {
	limit := parseAccountsPolicy(t, accountsYAML).GetLimit("included")
	for window, isSame := range map[string]bool{limit.Window.String(): true, "month": false} {
		stored, err := policy.ParseShape("included", []string{"org"}, "usd", window, "UTC", 1)
		if err != nil || (limit.CheckUnchanged(stored) == nil) != isSame {
			t.Errorf("%s: got %v, %v", window, err, limit.CheckUnchanged(stored))
		}
	}
}

func TestInvalidAccountKeys(t *testing.T) {
	for _, c := range [][3]string{
		{"account: org\n", "", "like `account: org`"},
		{"account: org", "account: Plan", "`account` cannot be `plan`"},
		{"{per: org,", "{per: user,", "add `org` to `per`"},
		{"window: hour,", "window: hour, per_seat: true,", "`per_seat` needs a counter for each account"},
		{"Billing Month", "billing", "needs a period"},
		{"Billing Month", "billing hour", "use `day`, `week`, `month` or `year`"},
		{"Billing Month", "billing month, reset_day: 5", "`reset_day` needs `window: month`"},
		{"window: hour,", "window: hour, markup: 5%,", "`markup` needs `unit: usd`"},
		{"12.5%", "1.3", "has no sign"},
		{"12.5%", "-5%", "is negative"},
		{"12.5%", "0.00001%", "4 decimal places"},
		{"{pro: 12.5%, team: 40%}", "{}", "lists no plan"},
		{"Yours, in all", `a\nb`, "control character"},
	} {
		_, err := policy.Parse("policy.yaml", []byte(strings.Replace(accountsYAML, c[0], c[1], 1)))
		if err == nil || !strings.Contains(err.Error(), c[2]) {
			t.Errorf("%q: got %v, expected %q", c[1], err, c[2])
		}
	}
}
