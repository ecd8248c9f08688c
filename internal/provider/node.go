package provider

import (
	"fmt"
	"iter"
	"math"
	"math/big"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/tidwall/gjson"

	"github.com/ration/ration/internal/pricing"
)

const (
	maxNameBytes    = 256 // the limit of a label's value
	maxDecimalBytes = 64
	nanoUSDPerUSD   = 1e9
)

// A node is a value in a response, with its path. Its methods record an invalid value as the
// report's error, and return zero for it. A null is the same as an absent member.
type node struct {
	value  jsonValue
	path   string
	report *report
}

func (n node) isPresent() bool { return n.value.Type != gjson.Null }

func (n node) recordError(problem string) {
	if n.report.err == nil {
		n.report.err = &FieldError{n.path, problem}
	}
}

// getMember returns the first of the named members that exists. It ignores letter case and
// underscores, because SDKs serialize a response with their own language's field names.
func (n node) getMember(names ...string) node {
	child, rank := node{report: n.report}, len(names)
	if !n.isPresent() && n.path != "" {
		return n // A member of an absent value is absent too.
	}
	name := names[0]
	if n.value.IsObject() {
		for key, value := range n.value.ForEach {
			for i, candidate := range names[:rank] {
				if value.Type != gjson.Null && isSameName(key.Str, candidate) {
					child.value, name, rank = value, candidate, i
					break
				}
			}
			if rank == 0 {
				break
			}
		}
	}
	if child.path = name; n.path != "" {
		child.path = n.path + "." + name
	}
	return child
}

func isSameName(a, b string) bool {
	for {
		switch {
		case a != "" && a[0] == '_':
			a = a[1:]
		case b != "" && b[0] == '_':
			b = b[1:]
		case a == "" || b == "":
			return a == b
		case a[0]|0x20 != b[0]|0x20:
			return false
		default:
			a, b = a[1:], b[1:]
		}
	}
}

// listElements yields nothing unless n is an array.
func (n node) listElements() iter.Seq[node] {
	return func(yield func(node) bool) {
		if !n.value.IsArray() {
			return
		}
		for index, value := range n.value.ForEach {
			if !yield(node{value, n.path + "[" + strconv.Itoa(int(index.Num)) + "]", n.report}) {
				return
			}
		}
	}
}

// parseNumber returns a number from 0 to limit.
func (n node) parseNumber(limit float64) float64 {
	switch number := n.value.Num; {
	case !n.isPresent():
	case n.value.Type != gjson.Number:
		n.recordError("is not a number")
	case number < 0:
		n.recordError(fmt.Sprintf("is %.32s: it cannot be negative", n.value.Raw))
	case number <= limit:
		return number
	default:
		n.recordError(fmt.Sprintf("is %.32s: expected at most %.0f", n.value.Raw, limit))
	}
	return 0
}

func (n node) parseCount() int64 {
	number := n.parseNumber(pricing.MaxCount)
	if number != math.Trunc(number) {
		n.recordError(fmt.Sprintf("is %.32s: expected a whole number", n.value.Raw))
		return 0
	}
	return int64(number)
}

// parseSeconds rounds up to whole seconds.
func (n node) parseSeconds() int64 { return int64(math.Ceil(n.parseNumber(pricing.MaxCount))) }

// parseDollars converts the decimal text of n to nano-dollars. It rounds to the nearest,
// because a provider's floating-point sum can be slightly above the true figure.
func (n node) parseDollars() int64 {
	// The range and the length bound the exponent, and so the time that big.Rat takes.
	if n.parseNumber(pricing.MaxCostNanoUSD/nanoUSDPerUSD) < 0.1/nanoUSDPerUSD {
		return 0
	}
	amount, ok := new(big.Rat), len(n.value.Raw) <= maxDecimalBytes
	if ok {
		_, ok = amount.SetString(n.value.Raw)
	}
	if !ok {
		n.recordError(fmt.Sprintf("is not a decimal number of at most %d characters", maxDecimalBytes))
		return 0
	}
	amount.Mul(amount, big.NewRat(nanoUSDPerUSD, 1)).Add(amount, big.NewRat(1, 2))
	return new(big.Int).Quo(amount.Num(), amount.Denom()).Int64()
}

// parseName returns a copy of a string that is valid as a label's value.
func (n node) parseName() string {
	if n.isPresent() && !isValidName(n.value) {
		n.recordError(fmt.Sprintf("is not a name of at most %d bytes of UTF-8 text", maxNameBytes))
		return ""
	}
	return strings.Clone(n.value.Str)
}

func isValidName(value jsonValue) bool {
	return value.Type == gjson.String && len(value.Str) <= maxNameBytes && !strings.ContainsRune(value.Str, 0) && utf8.ValidString(value.Str)
}
