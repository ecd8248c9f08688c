package policy

import (
	"bytes"
	"fmt"
	"regexp"
	"sort"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/agnivade/levenshtein"
)

// Error is an invalid policy file. Its Message has the cause and the likely fix.
type Error struct {
	File    string
	Line    int // 1-based; 0 if the error applies to the whole file
	Message string
}

func (e *Error) Error() string {
	if e.Line == 0 {
		return e.File + ": " + e.Message
	}
	return fmt.Sprintf("%s:%d: %s", e.File, e.Line, e.Message)
}

// reportError sets r.err, unless an earlier error has set it.
func (r *reader) reportError(line int, format string, args ...any) {
	if r.err == nil {
		r.err = &Error{File: r.filename, Line: line, Message: fmt.Sprintf(format, args...)}
	}
}

// checkValue reports err, if it is not nil, at the line of f.
func (r *reader) checkValue(f field, err error) {
	if err != nil {
		r.reportError(f.line, "%v", err)
	}
}

// checkNumber is checkValue with the key of f before the message.
func (r *reader) checkNumber(f field, err error) {
	if err != nil {
		r.reportError(f.line, "%s: %v", quoteText(f.key), err)
	}
}

var libraryPrefix = regexp.MustCompile(`^yaml: (line \d+: )?`)

// reportSyntaxError reports the YAML library's err, with a line number and a likely fix.
func (r *reader) reportSyntaxError(err error, source []byte) {
	number, line := findErrorLine(err, source)
	cause := libraryPrefix.ReplaceAllString(err.Error(), "")
	fix := "check the indentation, brackets and quotes, and that a space follows each colon"
	switch {
	case bytes.Contains(source, []byte(":\u00a0")), bytes.HasPrefix(line, []byte("\u00a0")):
		fix = "replace the no-break spaces (U+00A0), which come from pasting, with plain ones"
	case bytes.HasPrefix(line, []byte("```")):
		fix = "remove the Markdown fence around the policy"
	case bytes.HasPrefix(bytes.TrimLeft(line, " "), []byte("\t")):
		fix = "indent with spaces, not tabs"
	case strings.Contains(cause, "unknown anchor"), strings.Contains(cause, "alphabetic or numeric"):
		fix = "define the anchor above, or put a pattern that begins with `*` in quotes"
	case strings.Contains(cause, "cannot start any token"):
		fix = "put a value that begins with a symbol in quotes"
	}
	r.reportError(number, "not valid YAML (%.100s): %s", cause, fix)
}

// findErrorLine returns the last line of the shortest prefix of source that fails with err.
// The library reports no line, or the line before the enclosing block, which can be far away.
func findErrorLine(err error, source []byte) (number int, line []byte) {
	lineOffsets := []int{0}
	for line := range bytes.Lines(source) {
		lineOffsets = append(lineOffsets, lineOffsets[len(lineOffsets)-1]+len(line))
	}
	number = 1 + sort.Search(len(lineOffsets)-2, func(i int) bool {
		_, prefixErr := decodeDocuments(source[:lineOffsets[i+1]])
		return prefixErr != nil && prefixErr.Error() == err.Error()
	})
	return number, source[lineOffsets[number-1]:lineOffsets[number]]
}

// quoteText formats text for an error message: truncated, in backquotes, and with
// non-printing characters escaped.
func quoteText(text string) string {
	const maxRunes = 64
	if utf8.RuneCountInString(text) > maxRunes {
		text = fmt.Sprintf("%.*s…", maxRunes, text)
	}
	escaped := strconv.Quote(text)
	return "`" + escaped[1:len(escaped)-1] + "`"
}

// parseEnum returns the index of value in known, ignoring letter case. The description
// names the value in the error message.
func parseEnum(description, value string, known []string) (int, error) {
	for i, candidate := range known {
		if strings.EqualFold(strings.TrimSpace(value), candidate) {
			return i, nil
		}
	}
	return 0, fmt.Errorf("unknown %s %s: %s", description, quoteText(value), formatSuggestion(value, known))
}

// formatSuggestion suggests the element of known that is nearest to unknown, or else lists them all.
func formatSuggestion(unknown string, known []string) string {
	if nearest, ok := findNearest(unknown, known); ok {
		return "did you mean " + quoteText(nearest) + "?"
	}
	last := len(known) - 1
	return "use `" + strings.Join(known[:last], "`, `") + "` or `" + known[last] + "`"
}

// findNearest returns the element of known with the smallest edit distance from unknown, if
// that distance is small enough for a typo.
func findNearest(unknown string, known []string) (nearest string, ok bool) {
	if len(unknown) > maxTextBytes {
		return "", false
	}
	unknown = strings.ToLower(unknown)
	bestDistance := min(len(unknown)/2, 2) + 1
	for _, candidate := range known {
		if distance := levenshtein.ComputeDistance(unknown, strings.ToLower(candidate)); distance < bestDistance {
			nearest, bestDistance = candidate, distance
		}
	}
	return nearest, nearest != ""
}
