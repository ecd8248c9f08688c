package usd_test

import (
	"math"
	"testing"

	"github.com/ration/ration/internal/usd"
)

func TestAmountsAreFormattedExactly(t *testing.T) {
	for _, test := range []struct {
		nanoUSD                           int64
		expectedDecimal, expectedCurrency string
	}{
		{0, "0", "$0.00"},
		{1, "0.000000001", "$0.000000001"},
		{4e6, "0.004", "$0.004"},
		{100e9, "100", "$100.00"},
		{1200.5e9, "1200.5", "$1,200.50"},
		{-0.5e9, "-0.5", "$-0.50"},
		{-100e9, "-100", "$-100.00"},
		{math.MaxInt64, "9223372036.854775807", "$9,223,372,036.854775807"},
		{math.MinInt64, "-9223372036.854775808", "$-9,223,372,036.854775808"},
	} {
		if actual := usd.FormatDecimal(test.nanoUSD); actual != test.expectedDecimal {
			t.Errorf("FormatDecimal(%d) = %q, expected %q", test.nanoUSD, actual, test.expectedDecimal)
		}
		if actual := usd.FormatCurrency(test.nanoUSD); actual != test.expectedCurrency {
			t.Errorf("FormatCurrency(%d) = %q, expected %q", test.nanoUSD, actual, test.expectedCurrency)
		}
	}
}
