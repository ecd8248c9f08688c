package policy_test

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/ration/ration/internal/policy"
)

func TestDollarsAreExact(t *testing.T) {
	for text, nano := range map[string]int64{
		"0": 0, "0.000000001": 1, "0.004": 4e6, "0.29": 29e7, "10": 1e10, "1234.5": 12345e8,
		"3999999999.999999999": 4e18 - 1, "4000000000": 4e18,
	} {
		actual, err := policy.USD.ParseAmount(text)
		assertEqual(t, "error for "+text, err, nil)
		assertEqual(t, text, actual, nano)
		assertEqual(t, "formatted", policy.USD.FormatAmount(nano), text)
	}
	assertEqual(t, "negative amount", policy.USD.FormatAmount(-4e6), "-0.004")
	assertEqual(t, "minimum int64", policy.USD.FormatAmount(math.MinInt64), "-9223372036.854775808")
}

func TestParseAmountRejectsInvalidText(t *testing.T) {
	for _, text := range []string{"", ".", "1.", "_1", "1__0", "1 000", "1e99", "1e-10", "NaN", "unlimited", "4000000000000000001", "١٢"} {
		for _, unit := range []policy.Unit{policy.Tokens, policy.USD} {
			if amount, err := unit.ParseAmount(text); err == nil {
				t.Errorf("%v.Parse(%q) = %d, expected an error", unit, text, amount)
			}
		}
	}
}

func TestAmountRoundTrip(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		amount := random.Int64N(4e18) >> random.IntN(62)
		for _, unit := range []policy.Unit{policy.Requests, policy.Tokens, policy.USD} {
			if actual, err := unit.ParseAmount(unit.FormatAmount(amount)); actual != amount || err != nil {
				t.Fatalf("%d %v was parsed as %d, %v", amount, unit, actual, err)
			}
		}
	}
}
