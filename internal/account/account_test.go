package account_test

import (
	"strings"
	"testing"

	"github.com/ration/ration/internal/account"
	"github.com/ration/ration/internal/policy"
)

func TestGetAllowance(t *testing.T) {
	p := requireSuccess(policy.Parse("", []byte(`account: org
limits:
  seated: {per: org, unit: tokens, window: day, plans: {pro: 20, large: 1e18, staff: unlimited}, per_seat: true}
  flat: {per: org, unit: tokens, window: day, max: 7}
  own: {per: org, unit: tokens, window: day, max: 7, per_seat: true}
`)))
	acme := requireSuccess(account.New(&account.Record{Seats: 40, Maximums: map[string]int64{"own": 3}}, nil))
	for _, c := range []struct {
		account     *account.Account
		limit, plan string
		expected    int64
	}{
		{nil, "seated", "pro", 20},
		{acme, "seated", "pro", 800},
		{acme, "seated", "large", 4e18},
		{acme, "seated", "staff", policy.Unlimited},
		{acme, "flat", "pro", 7},
		{acme, "own", "pro", 3},
	} {
		if maximum, ceiling := c.account.GetAllowance(p.GetLimit(c.limit), c.plan); maximum != c.expected || ceiling != c.expected {
			t.Errorf("%s on %s: got %d and %d, expected %d", c.limit, c.plan, maximum, ceiling, c.expected)
		}
	}
}

func TestParseAnchor(t *testing.T) {
	for text, expected := range map[string]account.Anchor{
		"2026-03-15": "2026-03-15T00:00:00", "2026/3/5 9:02": "2026-03-05T09:02:00", "2026-03-15t14:02:03.999z": "2026-03-15T14:02:03Z",
		"2026-03-15 14:02:00-04": "2026-03-15T18:02:00Z", "2026-03-15T14:02+0530": "2026-03-15T08:32:00Z",
	} {
		if actual, err := account.ParseAnchor(text); actual != expected || err != nil {
			t.Errorf("%s: got %q, %v, expected %q", text, actual, err, expected)
		}
	}
	for text, expected := range map[string]string{
		"3/4/2026": "year first", "46096": "year first", "2026-03-15 2:02 PM": "year first",
		"2026-02-30": "not a valid date", "2026-15-03": "year, month, day", "1900-01-01": "out of range",
	} {
		if _, err := account.ParseAnchor(text); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("%s: got %v, expected %q", text, err, expected)
		}
	}
}
