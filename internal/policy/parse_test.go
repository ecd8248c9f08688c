package policy_test

import (
	"errors"
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"

	"github.com/ration/ration/internal/policy"
)

func parsePolicy(t testing.TB, text string) *policy.Policy {
	t.Helper()
	p, err := policy.Parse("policy.yaml", []byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return p
}

// parseLimit parses a limit whose keys are the contents of a YAML flow mapping.
func parseLimit(t testing.TB, keys string) *policy.Limit {
	t.Helper()
	return parsePolicy(t, "limits: {a: {"+keys+"}}").Limits[0]
}

func readFullPolicy(t testing.TB) string {
	t.Helper()
	text, err := os.ReadFile("testdata/full.yaml")
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func assertEqual[T any](t *testing.T, description string, actual, expected T) {
	t.Helper()
	if !reflect.DeepEqual(actual, expected) {
		t.Errorf("%s = %+v, expected %+v", description, actual, expected)
	}
}

func joinLimitNames(limits []*policy.Limit) string {
	var all []string
	for _, l := range limits {
		all = append(all, l.Name)
	}
	return strings.Join(all, " ")
}

func TestParseReadsEveryKey(t *testing.T) {
	p := parsePolicy(t, readFullPolicy(t))
	assertEqual(t, "limits", joinLimitNames(p.Limits), "daily-tokens image-questions request-size burst monthly-budget hourly-spend provider-slots")
	assertEqual(t, "RequireLabels", p.RequireLabels, []string{"plan"})
	assertEqual(t, "ReleaseOnExpiry", p.ReleaseOnExpiry, false)
	assertEqual(t, "an unknown limit", p.GetLimit("nothing"), nil)
	assertEqual(t, "on_expiry: release", parsePolicy(t, "{on_expiry: Release, limits: {}}").ReleaseOnExpiry, true)

	images := p.GetLimit("image-questions")
	assertEqual(t, "shape", images.Shape, policy.Shape{
		Name: "image-questions", Per: []string{"user"}, Unit: policy.Requests,
		Window: policy.Window{Kind: policy.Rolling, Length: 24 * time.Hour},
	})
	assertEqual(t, "index and line", []int{images.Index, images.Line}, []int{1, 11})

	budget := p.GetLimit("monthly-budget")
	assertEqual(t, "window", budget.Window, policy.Window{Kind: policy.Calendar, Period: policy.Month, Zone: time.UTC, ResetDay: 1})
	assertEqual(t, "AlertAt", budget.AlertAt, []int{80, 100})
	assertEqual(t, "Shadow", []bool{budget.Shadow, p.GetLimit("hourly-spend").Shadow}, []bool{false, true})

	inFlight := p.GetLimit("provider-slots")
	assertEqual(t, "Adaptive", *inFlight.Adaptive, policy.Adaptive{Min: 8, TargetLatency: 2 * time.Second})
	assertEqual(t, "member", inFlight.Share.GetMember("ada", map[string]string{"tenant": "acme"}), "acme")
}

func TestGetAllowance(t *testing.T) {
	const unlimited = policy.Unlimited
	for _, c := range []struct {
		keys, plan       string
		maximum, ceiling int64
	}{
		{"window: day, max: 5, plans: {pro: 9}", "free", 5, 5},
		{"window: day, max: 5, plans: {pro: 9}", "pro", 9, 9},
		{"window: day, max: 5, plans: {pro: 9}", "Pro", 9, 9},
		{"window: day, max: 5, plans: {banned: 0}", "banned", 0, 0},
		{"window: day, plans: {pro: 9}", "", 0, 0},
		{"window: day, max: unlimited", "", unlimited, unlimited},
		{"window: refill 1m, max: 5, plans: {pro: 9}", "pro", 9, 9},
		{"window: refill 1m, max: 5, burst: 20, plans: {pro: 9}", "pro", 9, 20},
		{"window: refill 1m, burst: 20, plans: {pro: 9}", "free", 0, 0},
		{"window: refill 1m, max: unlimited, burst: 20", "", unlimited, unlimited},
	} {
		maximum, ceiling := parseLimit(t, "unit: tokens, "+c.keys).GetAllowance(c.plan)
		assertEqual(t, fmt.Sprintf("{%s} for %q", c.keys, c.plan), []int64{maximum, ceiling}, []int64{c.maximum, c.ceiling})
	}
}

func TestWeights(t *testing.T) {
	l := parseLimit(t, `unit: requests, window: in-flight, max: 9, weights: {export: 500, ping: 0},
  share: {by: tenant, weights: {pro: 3, acme: 7}}`)
	assertEqual(t, "features", []int64{l.GetWeight("export"), l.GetWeight("ping"), l.GetWeight("read"), l.GetWeight("")}, []int64{500, 0, 1, 1})
	assertEqual(t, "members",
		[]int64{l.Share.GetWeight("acme", "pro"), l.Share.GetWeight("other", "pro"), l.Share.GetWeight("other", "free")},
		[]int64{7, 3, 1})
}

func TestVisible(t *testing.T) {
	for keys, expected := range map[string]bool{
		"per: user":                              true,
		"per: [model, user]":                     true,
		"per: org":                               false,
		"per: []":                                false,
		"visible: true":                          true,
		"per: user, visible: false":              false,
		"per: user, visible: true, shadow: true": false,
	} {
		assertEqual(t, keys, parseLimit(t, "unit: tokens, window: day, max: 1, "+keys).Visible, expected)
	}
}

func TestWindowSyntax(t *testing.T) {
	for text, expected := range map[string]string{
		"Day": "day", "IN-FLIGHT": "in-flight", "request": "request", "lifetime": "lifetime",
		"rolling 1d": "rolling 24h", "rolling 1440m": "rolling 24h", "Rolling  24 Hours": "rolling 24h",
		"rolling 1w": "rolling 7d", "rolling 168h": "rolling 7d", "rolling 366d": "rolling 366d",
		"refill 60s": "refill 1m", "refill 1000ms": "refill 1s",
		"first-use 1h30m": "first-use 90m", "first-use 1.5h": "first-use 90m",
	} {
		assertEqual(t, text, parseLimit(t, "unit: tokens, max: 1, window: "+text).Window.String(), expected)
	}
}

func TestEncodingsAndLineEndingsAreNormalized(t *testing.T) {
	clean := readFullPolicy(t)
	crlf := strings.ReplaceAll(clean, "\n", "\r\n")
	utf16 := func(order unicode.Endianness) string {
		text, err := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(crlf)
		if err != nil {
			t.Fatal(err)
		}
		return text
	}
	for name, saved := range map[string]string{
		"BOM": "\ufeff" + clean, "CRLF": crlf, "CR": strings.ReplaceAll(clean, "\n", "\r"),
		"UTF-16LE": utf16(unicode.LittleEndian), "UTF-16BE": utf16(unicode.BigEndian),
	} {
		assertEqual(t, name, string(parsePolicy(t, saved).Source), clean)
	}
}

func TestEquivalentSpellingsParseEqually(t *testing.T) {
	clean := readFullPolicy(t)
	for _, edits := range [][]string{
		{"100000", "100_000"},
		{"100000", `"100000"`, "0.15", "'0.15'", "true", `"true"`},
		{"100000", "1e5", "0.04", ".040", "5000", "$5000.00", "32000", "32000.0"},
		{"limits:", "Limits:", "window:", "WINDOW:", "day", "Day", "usd", "USD", "UTC", "utc", "unlimited", "Unlimited"},
		{"per: user", "per: User", "{feature:", "{Feature:", "[plan]", "PLAN", "true", "Yes"},
		{"per: user", "per: [user]", "feature: image", "feature: [image]", "[100%]", "100%", "80%, 100%", "100%, 80%"},
		{"24h", "1d", "2s", "2000ms"},
		{"timezone:", "---\ntimezone:", "0.04}\n", "0.04}\n---\n"},
		{"max: 5\n", "max: &five 5\n", "max: 5}", "max: *five}"},
		{
			"limits:", "x-money: &money {unit: usd, window: month, max: 1}\nx-hourly: &hourly {Window: hour}\nlimits:",
			"unit: usd, window: month", "<<: *money", "unit: usd, window: hour", "<<: [*hourly, *money]",
		},
	} {
		for pair := range slices.Chunk(edits, 2) {
			if !strings.Contains(clean, pair[0]) {
				t.Fatalf("the policy has no %q to edit", pair[0])
			}
		}
		typed := strings.NewReplacer(edits...).Replace(clean)
		assertEqual(t, fmt.Sprintf("changes after %q", edits), policy.DescribeChanges(parsePolicy(t, clean), parsePolicy(t, typed)), nil)
	}
}

func FuzzParse(f *testing.F) {
	f.Add(readFullPolicy(f))
	for _, c := range invalidPolicies {
		f.Add(c.text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		p, err := policy.Parse("policy.yaml", []byte(text))
		if err != nil {
			parseErr, ok := errors.AsType[*policy.Error](err)
			if !ok || parseErr.Message == "" || strings.Contains(parseErr.Message, "\n") {
				t.Fatalf("error %#v, expected a *policy.Error of one line", err)
			}
			return
		}
		// The stored Source must parse to an equivalent policy.
		reparsed := parsePolicy(t, string(p.Source))
		assertEqual(t, "source", reparsed.Source, p.Source)
		assertEqual(t, "changes", policy.DescribeChanges(p, reparsed), nil)
		for _, l := range p.Limits {
			assertEqual(t, "stored shape", l.CheckUnchanged(roundTripShape(t, l.Shape)), nil)
			if maximum, _ := l.GetAllowance(""); maximum < 0 || maximum > 4e18 && maximum != policy.Unlimited {
				t.Fatalf("maximum %d is out of bounds", maximum)
			}
		}
	})
}
