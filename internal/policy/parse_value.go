package policy

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/unicode/norm"

	"github.com/ration/ration/internal/usd"
)

// This file reads scalar values: names, booleans, numbers, durations and windows.

// readScalar returns the text of a single value. It ignores the type that YAML infers, which
// would make 010 equal 8, and money a float.
func (r *reader) readScalar(f field) string {
	switch {
	case f.node.Kind != yaml.ScalarNode:
		r.reportError(f.line, "%s needs a single value here, not a list or `key: value` pairs", quoteText(f.key))
	case isNull(f.node):
		r.reportError(f.line, "%s has no value: give it one, or remove it", quoteText(f.key))
	}
	return f.node.Value
}

// readEnumIndex returns the index in known of the value of f.
func (r *reader) readEnumIndex(f field, description string, known []string) int {
	i, err := parseEnum(description, r.readScalar(f), known)
	r.checkValue(f, err)
	return i
}

func (r *reader) readBoolean(f field, defaultValue bool) bool {
	if !f.isPresent() {
		return defaultValue
	}
	switch text := r.readScalar(f); strings.ToLower(strings.TrimSpace(text)) {
	case "true", "yes", "on":
		return true
	case "false", "no", "off":
	default:
		r.reportError(f.line, "%s cannot be %s: %s", quoteText(f.key), quoteText(text), formatSuggestion(text, []string{"true", "false"}))
	}
	return false
}

// readText reads a value that is compared with a call's user or labels. A typo in it would
// silently disable a limit, so common typos are rejected unless the value is quoted.
func (r *reader) readText(f field) string {
	text := r.readScalar(f)
	switch {
	case len(text) > maxTextBytes:
		r.reportError(f.line, "%s is longer than %d bytes, which no call can match: shorten it", quoteText(text), maxTextBytes)
	case strings.ContainsFunc(text, unicode.IsControl):
		r.reportError(f.line, "%s has a control character or a line break: remove it", quoteText(text))
	case isQuoted(f.node):
	case strings.Contains(text, ","):
		r.reportError(f.line, "%s has a comma: write several values as [a, b], or put one value in quotes", quoteText(text))
	case strings.Trim(text, "“”„‘’") != text:
		r.reportError(f.line, "%s is in curly quotes: use straight ones", quoteText(text))
	case strings.ContainsFunc(text, func(c rune) bool { return !unicode.IsPrint(c) }):
		r.reportError(f.line, "%s has an invisible character: remove it, or put the value in quotes", quoteText(text))
	}
	return text
}

// readName is readText for a value that must not be empty.
func (r *reader) readName(f field) string {
	name := r.readText(f)
	if name == "" {
		r.reportError(f.line, "%s has an empty name: fill it in, or remove it", quoteText(f.key))
	}
	return name
}

// readExactName reads the name of a plan, a feature or a member. It rejects `*` and a leading
// `!`, which are not a wildcard or a negation there.
func (r *reader) readExactName(f field) string {
	name := r.readName(f)
	if strings.Contains(name, "*") {
		r.reportError(f.line, "%s takes exact names, not patterns like %s: list each one", quoteText(f.key), quoteText(name))
	}
	if r.isStrict && strings.HasPrefix(name, "!") {
		r.reportError(f.line, "%s cannot negate the name %s: use `unless` to exclude calls from a limit, or `max` for the plans not listed", quoteText(f.key), quoteText(name))
	}
	return name
}

// readLabel reads a label's name. The names user, plan, model and feature are keywords, so
// they are accepted in any letter case.
func (r *reader) readLabel(f field) string {
	name := r.readExactName(f)
	switch lower := strings.ToLower(name); lower {
	case userKey, planLabel, modelLabel, featureLabel:
		return lower
	}
	// A misspelled `user` would be a label that no call has, so all users would share one counter.
	bare := strings.TrimFunc(strings.ToLower(norm.NFKC.String(name)), func(c rune) bool { return !unicode.IsLetter(c) && !unicode.IsDigit(c) })
	if bare == userKey || bare == userKey+"s" {
		r.reportError(f.line, "%s would be a label, not the user: did you mean `user`?", quoteText(name))
	}
	return name
}

// readLabels reads one label name, or a list of them.
func (r *reader) readLabels(f field) []string {
	var names []string
	for _, item := range listItems(f) {
		name := r.readLabel(item)
		if slices.Contains(names, name) {
			r.reportError(item.line, "%s names %s twice: keep one", quoteText(f.key), quoteText(name))
		}
		if len(names) == maxLabels {
			r.reportError(item.line, "%s names more than the %d labels that a call can carry: remove some", quoteText(f.key), maxLabels)
			break
		}
		names = append(names, name)
	}
	return names
}

// readAmount reads an amount of unit from minimum to maximum. It returns 0 if f is absent.
func (r *reader) readAmount(f field, unit Unit, minimum, maximum int64) int64 {
	if !f.isPresent() {
		return 0
	}
	amount, err := unit.parseInRange(r.readScalar(f), minimum, maximum)
	r.checkNumber(f, err)
	return amount
}

// readDecimal reads a number from 0 to maximum, which may start with symbol, and returns it times
// 10^decimals.
func (r *reader) readDecimal(f field, symbol string, decimals int, maximum int64) int64 {
	text := r.readScalar(f)
	value, err := parseDecimal(strings.TrimPrefix(strings.TrimSpace(text), symbol), decimals)
	if err == nil && value > maximum*int64(math.Pow10(decimals)) {
		err = fmt.Errorf("is out of range: write 0 to %d", maximum)
	}
	if err != nil {
		r.checkNumber(f, fmt.Errorf("%s %w", quoteText(text), err))
	}
	return value
}

func (r *reader) readMaximum(f field, unit Unit) int64 {
	maximum, err := unit.ParseMaximum(r.readScalar(f))
	r.checkNumber(f, err)
	return maximum
}

// ParseUnit returns the unit called name in a policy file.
func ParseUnit(name string) (Unit, error) {
	i, err := parseEnum("unit", name, unitNames)
	return Unit(i), err
}

// ParseAmount reads a non-negative amount in the syntax of a policy file.
func (u Unit) ParseAmount(text string) (int64, error) { return u.parseInRange(text, 0, maxAmount) }

// ParseMaximum reads an amount or the keyword "unlimited".
func (u Unit) ParseMaximum(text string) (int64, error) {
	if strings.EqualFold(strings.TrimSpace(text), unlimitedKeyword) {
		return Unlimited, nil
	}
	if _, isTypo := findNearest(text, []string{unlimitedKeyword}); isTypo || slices.Contains(unlimitedSynonyms, strings.ToLower(text)) {
		return 0, fmt.Errorf("%s is not a maximum: did you mean `unlimited`?", quoteText(text))
	}
	return u.ParseAmount(text)
}

// unlimitedSynonyms are the values that mean "no limit" in other systems.
var unlimitedSynonyms = []string{"-1", "none", "inf", ".inf", "infinite", "infinity"}

func (u Unit) parseInRange(text string, minimum, maximum int64) (int64, error) {
	number, decimals := strings.TrimSpace(text), 0
	if u == USD {
		number, decimals = strings.TrimPrefix(number, "$"), usd.Decimals
	}
	amount, err := parseDecimal(number, decimals)
	if err != nil {
		return 0, fmt.Errorf("%s %w", quoteText(text), err)
	}
	if amount < minimum || amount > maximum {
		return 0, fmt.Errorf("%s is out of range: write %s to %s", quoteText(text), u.FormatAmount(minimum), u.FormatAmount(maximum))
	}
	return amount, nil
}

var decimalSyntax = regexp.MustCompile(`^\+?(\d+(?:_\d+)*)?(?:\.(\d+(?:_\d+)*))?(?:[eE]([-+]?\d{1,2}))?$`)

// Each of these messages is printed after the invalid number.
var (
	errComma       = errors.New("has a comma, which could mark thousands or decimals: write numbers like 100_000 or 0.5")
	errNegative    = errors.New("is negative: write 0 or more")
	errNotNumber   = errors.New("is not a number: write digits, like 100_000")
	errLeadingZero = errors.New("has a leading zero, which could mean octal: remove it")
	errNotWhole    = errors.New("is not a whole number: write it without a point, like 1_500")
)

// parseDecimal returns the exact value of text times 10^decimals. If that overflows an
// int64, it returns math.MaxInt64, which is outside every caller's range.
func parseDecimal(text string, decimals int) (int64, error) {
	parts := decimalSyntax.FindStringSubmatch(text)
	switch {
	case strings.Contains(text, ","):
		return 0, errComma
	case strings.HasPrefix(text, "-"):
		return 0, errNegative
	case parts == nil || parts[1]+parts[2] == "":
		return 0, errNotNumber
	}
	whole, fraction := strings.ReplaceAll(parts[1], "_", ""), strings.ReplaceAll(parts[2], "_", "")
	exponent, _ := strconv.Atoi(parts[3]) // 0 if there is none
	if len(whole) > 1 && whole[0] == '0' {
		return 0, errLeadingZero
	}
	// In many locales 100.000 means 100000, so it is not read as 100.
	if decimals == 0 && exponent == 0 && len(fraction) == 3 {
		return 0, errNotWhole
	}
	return shiftDecimalPoint(whole+fraction, decimals+exponent-len(fraction), decimals)
}

// shiftDecimalPoint returns digits times 10^shift, which must be an integer.
func shiftDecimalPoint(digits string, shift, decimals int) (int64, error) {
	digits = "0" + digits + strings.Repeat("0", max(shift, 0))
	point := max(len(digits)+min(shift, 0), 1)
	if strings.Trim(digits[point:], "0") != "" {
		if decimals == 0 {
			return 0, errNotWhole
		}
		return 0, fmt.Errorf("has more than %d decimal places: round it", decimals)
	}
	amount, err := strconv.ParseInt(digits[:point], 10, 64)
	if errors.Is(err, strconv.ErrRange) {
		return math.MaxInt64, nil
	}
	return amount, err
}

var durationTerm = regexp.MustCompile(`^([\d_.]+) *([a-zA-Z]+) *`)

// parseDuration reads a duration such as 90s, 1h30m, 7d or "24 hours", which must be a
// multiple of resolution. time.ParseDuration does not accept days.
func parseDuration(text string, resolution time.Duration) (time.Duration, error) {
	const decimals, thousand = 3, 1000
	errOutOfRange := fmt.Errorf("length %s is out of range: write %s to %s",
		quoteText(text), formatDuration(resolution), formatDuration(maxWindowLength))
	if strings.HasPrefix(text, "-") {
		return 0, errOutOfRange
	}
	var total time.Duration
	for rest := strings.TrimSpace(text); rest != ""; {
		term := durationTerm.FindStringSubmatch(rest)
		if term == nil || durationUnits[strings.ToLower(term[2])] == 0 {
			return 0, fmt.Errorf("%s is not a length of time: write it like 30s, 5m, 24h or 7d", quoteText(text))
		}
		if term[2] == "M" {
			return 0, fmt.Errorf("%s could be minutes or months: write `m` for minutes, or days like 30d", quoteText(text))
		}
		thousandths, err := parseDecimal(term[1], decimals)
		if err != nil {
			return 0, fmt.Errorf("length %s %w", quoteText(text), err)
		}
		unitThousandth := durationUnits[strings.ToLower(term[2])] / thousand
		if thousandths > int64((maxWindowLength-total)/unitThousandth) {
			return 0, errOutOfRange
		}
		total += time.Duration(thousandths) * unitThousandth
		rest = rest[len(term[0]):]
	}
	if total < resolution {
		return 0, errOutOfRange
	}
	if total%resolution != 0 {
		return 0, fmt.Errorf("length %s is too fine: round it to a multiple of %s", quoteText(text), formatDuration(resolution))
	}
	return total, nil
}

// parseWindow reads the value of `window`. A calendar window gets the defaults of UTC and,
// for a month, reset day 1.
func parseWindow(text string) (Window, error) {
	keyword, length, _ := strings.Cut(strings.Join(strings.Fields(text), " "), " ")
	i, err := parseEnum("window", keyword, windowKeywords)
	if err != nil {
		if duration, durationErr := parseDuration(text, time.Second); durationErr == nil {
			err = fmt.Errorf("window %s names no kind: did you mean `rolling %s`?", quoteText(text), formatDuration(duration))
		}
		return Window{}, err
	}
	w := Window{Kind: Calendar, Period: Period(i), Zone: time.UTC}
	if w.IsBilling = windowKeywords[i] == billingKeyword; w.IsBilling {
		if length == "" {
			return Window{}, errors.New("window `billing` needs a period, like `billing month`")
		}
		i, err = parseEnum("billing period", length, periodNames[Day:])
		w.Period, length = Day+Period(i), ""
	} else if i >= len(periodNames) {
		w = Window{Kind: FirstUse + WindowKind(i-len(periodNames))}
	}
	switch {
	case w.hasLength() && length == "":
		err = fmt.Errorf("window %s needs a length, like `%s 1h`", quoteText(keyword), windowKeywords[i])
	case w.hasLength():
		w.Length, err = parseDuration(length, time.Second)
	case length != "":
		err = fmt.Errorf("window %s takes nothing after it: remove %s", quoteText(keyword), quoteText(length))
	case w.isMonth():
		w.ResetDay = 1
	}
	return w, err
}
