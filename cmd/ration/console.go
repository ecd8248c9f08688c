package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode/utf16"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/ration/ration/internal/policy"
)

// emptyCell is printed in a table cell that has no value.
const emptyCell = "-"

// console prints the output of commands. It escapes the characters that a terminal would
// interpret, because user ids and labels are untrusted input.
type console struct {
	stdout, stderr io.Writer
	isJSON         bool
	err            error // the first write error, which fails the command
}

// printResponse takes the results of an RPC. It returns err if that is not nil. Otherwise it
// prints response as one line of JSON under --json, or else calls printText.
func (c *console) printResponse(response proto.Message, err error, printText func()) error {
	if err == nil {
		c.printValue(response, printText)
	}
	return err
}

// printValue prints value as one line of JSON under --json, or else calls printText.
func (c *console) printValue(value any, printText func()) {
	if !c.isJSON {
		printText()
		return
	}
	if message, ok := value.(proto.Message); ok {
		encoded, err := protojson.MarshalOptions{UseProtoNames: true, EmitDefaultValues: true}.Marshal(message)
		value, c.err = json.RawMessage(encoded), cmp.Or(c.err, err)
	}
	var encoded bytes.Buffer
	encoder := json.NewEncoder(&encoded)
	encoder.SetEscapeHTML(false)
	c.err = cmp.Or(c.err, encoder.Encode(value))
	c.writeText(replaceNonGraphic(strings.TrimSpace(encoded.String()), escapeJSONRune) + "\n")
}

// printLinef prints exactly one line, because it escapes any line break in args.
func (c *console) printLinef(format string, args ...any) {
	c.writeText(escapeText(fmt.Sprintf(format, args...)) + "\n")
}

// printTable prints rows in aligned columns.
func (c *console) printTable(rows [][]string) {
	var text strings.Builder
	w := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = escapeText(cell)
		}
		fmt.Fprintln(w, strings.Join(cells, "\t"))
	}
	_ = w.Flush() // writing to a Builder cannot fail
	c.writeText(text.String())
}

func (c *console) writeText(text string) {
	_, err := io.WriteString(c.stdout, text)
	c.err = cmp.Or(c.err, err)
}

// getStderr returns a console that prints text to standard error, and ignores write errors.
func (c *console) getStderr() *console { return &console{stdout: c.stderr} }

// printWarnings prints each warning as one line on standard error.
func (c *console) printWarnings(warnings []string) {
	for _, warning := range warnings {
		c.getStderr().printLinef("Warning: %s", warning)
	}
}

// warnIfPruned warns that a result lacks the calls earlier than before, unless that is nil.
func (c *console) warnIfPruned(before *timestamppb.Timestamp) {
	if before != nil {
		c.getStderr().printLinef("Calls before %s have been pruned, and are missing from this.", formatTime(before))
	}
}

// newLogger returns a logger that writes to standard error, in JSON under --json.
func (c *console) newLogger() *slog.Logger {
	if c.isJSON {
		return slog.New(slog.NewJSONHandler(c.stderr, nil))
	}
	return slog.New(slog.NewTextHandler(c.stderr, nil))
}

// reportError prints err and returns code. It prints nothing for nil, and returns 0, or for
// an exitCodeError, and returns its value.
func (c *console) reportError(err error, code int) int {
	if err == nil {
		return 0
	}
	if exitCode, ok := errors.AsType[exitCodeError](err); ok {
		return int(exitCode)
	}
	for line := range strings.Lines("ration: " + err.Error()) {
		c.getStderr().printLinef("%s", strings.TrimSuffix(line, "\n"))
	}
	return code
}

// escapeText replaces non-printing characters with Go escapes, such as \n, \x1b and \u202e.
func escapeText(text string) string {
	return replaceNonGraphic(text, func(r rune) string { return strings.Trim(strconv.QuoteRune(r), "'") })
}

func escapeJSONRune(r rune) (escaped string) {
	for _, unit := range utf16.AppendRune(nil, r) {
		escaped += fmt.Sprintf(`\u%04x`, unit)
	}
	return escaped
}

// isGraphic reports whether every character of text is printable or a space.
func isGraphic(text string) bool {
	for _, r := range text {
		if (r < ' ' || r > '~') && !strconv.IsGraphic(r) {
			return false
		}
	}
	return true
}

func replaceNonGraphic(text string, replace func(rune) string) string {
	var b strings.Builder
	for _, r := range text {
		if strconv.IsGraphic(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(replace(r))
		}
	}
	return b.String()
}

func formatTime(t *timestamppb.Timestamp) string {
	if t == nil {
		return emptyCell
	}
	return t.AsTime().Format(time.RFC3339)
}

// formatCount returns text such as "1 user" or "2 users".
func formatCount(n int64, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprintf("%d %s", n, noun)
}

// getUnit returns the unit in which to parse and format the amounts of the unit called name.
// Every unit but usd is a plain integer, so an unknown name is not an error.
func getUnit(name string) policy.Unit {
	if name == policy.USD.String() {
		return policy.USD
	}
	return policy.Tokens
}

// getOrZero returns *p, or the zero value if p is nil.
func getOrZero[T any](p *T) (value T) {
	if p != nil {
		value = *p
	}
	return value
}
