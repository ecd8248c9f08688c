// Package usd converts amounts of nano-dollars, the unit in which Ration stores money, to
// decimal text. It uses integer arithmetic, so every int64 converts exactly.
package usd

import (
	"strconv"
	"strings"
)

// Decimals is the number of decimal digits by which a nano-dollar is smaller than a dollar.
const Decimals = 9

// FormatDecimal returns nanoUSD in dollars, with no currency symbol and no trailing zeros
// in the fraction: "12", "0.004" or "-1.5".
func FormatDecimal(nanoUSD int64) string {
	sign, magnitude := "", uint64(nanoUSD)
	if nanoUSD < 0 {
		sign, magnitude = "-", -magnitude
	}
	text := strconv.AppendUint(append(make([]byte, 0, 24), sign...), magnitude/1e9, 10)
	point := len(text)
	text = strconv.AppendUint(text, 1e9+magnitude%1e9, 10) // The point replaces the leading 1, which keeps the zeros after it.
	text[point] = '.'
	return strings.TrimSuffix(strings.TrimRight(string(text), "0"), ".")
}

// FormatCurrency returns nanoUSD for display, with a dollar sign, thousands separators and
// at least two decimals: "$1,200.50" or "$0.004".
func FormatCurrency(nanoUSD int64) string {
	whole, fraction, _ := strings.Cut(FormatDecimal(nanoUSD), ".")
	return "$" + GroupThousands(whole) + "." + fraction + "00"[min(2, len(fraction)):]
}

// GroupThousands inserts a comma between each three digits of a decimal integer.
func GroupThousands(integer string) string {
	for i := len(integer) - 3; i > 0 && integer[i-1] != '-'; i -= 3 {
		integer = integer[:i] + "," + integer[i:]
	}
	return integer
}
