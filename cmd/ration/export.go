package main

import (
	"bytes"
	"context"
	"encoding/csv"
	"errors"
	"regexp"
	"runtime"
	"strings"
	"unicode"
	"unicode/utf8"

	rationv1 "github.com/ration/ration/gen/ration/v1"
)

type exportCommand struct {
	rangeFlags
	Excel       bool `help:"Write CSV for Excel: with a byte order mark, and with an apostrophe before an id that it would read as a number or a date."`
	accountFlag `set:"account=Only this account's calls. Without --since and --until, those of its present billing window."`
	selectorFlags
}

func (*exportCommand) Help() string {
	return "The columns are those of ration.ledger. A cell that a spreadsheet or a terminal would obey is escaped, " +
		"and starts with an apostrophe. --json prints JSON Lines, with every value exact."
}

func (c *exportCommand) Run(ctx context.Context, out *console) error {
	if c.Excel && out.isJSON {
		return errors.New("--excel cannot be combined with --json: it is a format of CSV")
	}
	header, encodeRows := c.selectFormat(out.isJSON)
	timeRange := c.resolveRange(ctx, out, &c.serverFlags)
	stream, err := c.newAdminClient().Export(ctx, &rationv1.ExportRequest{Range: timeRange, User: getOrZero(c.User), Labels: c.Labels, Account: c.getAccount()})
	if err != nil {
		return err
	}
	defer runtime.KeepAlive(make([]byte, heapFloorBytes))
	var text bytes.Buffer // one write for each message
	// The header is written with the first response, so that an error does not leave a valid empty CSV file.
	text.WriteString(header)
	return receiveStream(&c.serverFlags, out, stream, func(message *rationv1.ExportResponse) {
		encodeRows(&text, message.GetRows().GetRows())
		_, out.err = text.WriteTo(out.stdout)
		if exported := message.GetSummary().GetRange(); c.Account != nil && c.Since.at == nil && c.Until.at == nil && exported != nil {
			out.getStderr().printLinef("These are the calls from %s to %s.", formatTime(exported.GetSince()), formatTime(exported.GetUntil()))
		}
		out.warnIfPruned(message.GetSummary().GetPrunedBefore())
		out.warnAboutOpenRows(message.GetSummary())
	})
}

// selectFormat returns the text before the first row, and the function that appends rows.
func (c *exportCommand) selectFormat(isJSON bool) (header string, encodeRows func(*bytes.Buffer, []*rationv1.LedgerRow)) {
	if isJSON {
		return "", encodeJSONLines
	}
	names := make([]string, len(ledgerColumns))
	for i, column := range ledgerColumns {
		names[i] = column.name
	}
	header, formatText := strings.Join(names, ",")+"\n", formatTextCell
	if c.Excel {
		header, formatText = byteOrderMark+header, formatExcelText
	}
	return header, func(text *bytes.Buffer, rows []*rationv1.LedgerRow) { encodeCSV(text, rows, formatText) }
}

// warnAboutOpenRows warns if the export has open reservations, whose charges are not final.
func (c *console) warnAboutOpenRows(summary *rationv1.ExportSummary) {
	if summary.GetOpenRows() == 0 {
		return
	}
	verb := "are"
	if summary.GetOpenRows() == 1 {
		verb = "is"
	}
	c.getStderr().printLinef("%d of %s %s open, with no tokens or cost yet. Export again after the reservations have closed.",
		summary.GetOpenRows(), formatCount(summary.GetRows(), "row"), verb)
}

// encodeJSONLines appends one JSON object for each row.
func encodeJSONLines(text *bytes.Buffer, rows []*rationv1.LedgerRow) {
	for _, row := range rows {
		line, separator := text.AvailableBuffer(), byte('{')
		for _, column := range ledgerColumns {
			line = append(append(append(line, separator, '"'), column.name...), '"', ':')
			switch c := column.getCell(row); c.kind {
			case nullCell:
				line = append(line, "null"...)
			case literalCell, objectCell:
				line = append(line, c.text...)
			case generatedCell, untrustedCell:
				line = appendJSONString(line, c.text)
			}
			separator = ','
		}
		text.Write(append(line, '}', '\n'))
	}
}

// objectEscaper replaces characters that a JSON object has only inside its strings.
var objectEscaper = strings.NewReplacer(";", `\u003b`, "<", `\u003c`, ">", `\u003e`, "&", `\u0026`)

// encodeCSV appends one record for each row. It passes each untrustedCell through formatText.
func encodeCSV(text *bytes.Buffer, rows []*rationv1.LedgerRow, formatText func(string) string) {
	table, record := csv.NewWriter(text), make([]string, len(ledgerColumns))
	for _, row := range rows {
		for i, column := range ledgerColumns {
			switch c := column.getCell(row); c.kind {
			case untrustedCell:
				record[i] = formatText(c.text)
			case objectCell:
				record[i] = objectEscaper.Replace(c.text)
			default:
				record[i] = c.text
			}
		}
		_ = table.Write(record) // Writing to a Buffer cannot fail.
	}
	table.Flush()
}

// formulaPrefixes are the characters that start a spreadsheet formula, and the apostrophe,
// which is escaped so that different texts never produce the same cell.
const formulaPrefixes = "=+-@＝＋－＠'"

// formatTextCell prevents formula and terminal injection. Unsafe text gets a leading
// apostrophe and Go escapes. A semicolon is unsafe too, because some spreadsheets start a
// new cell there even inside quotes.
func formatTextCell(text string) string {
	first, _ := utf8.DecodeRuneInString(strings.TrimLeftFunc(text, unicode.IsSpace))
	if !strings.ContainsRune(formulaPrefixes, first) && !strings.Contains(text, ";") && isGraphic(text) {
		return text
	}
	return escapeCell(text)
}

func escapeCell(text string) string {
	return "'" + strings.ReplaceAll(escapeText(strings.ReplaceAll(text, `\`, `\\`)), ";", `\x3b`)
}

// byteOrderMark makes Excel read a file as UTF-8, and not in the system's code page.
const byteOrderMark = "\ufeff"

var (
	// excelValuePattern matches text that Excel may convert, even in quotes: a number, date or
	// time, which has a digit before any letter or starts with a month; a boolean; or an error.
	excelValuePattern = regexp.MustCompile(`(?i)^\PL*\p{Nd}|^\s*(#|(true|false)\s*$|` +
		`(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|nov(ember)?|dec(ember)?)\PL*\p{Nd})`)
	// excelTextPattern matches common ids that can start with a digit and are never
	// converted: email addresses and UUIDs.
	excelTextPattern = regexp.MustCompile(`@|^[[:xdigit:]]{8}(-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}$`)
)

// formatExcelText is [formatTextCell] that also escapes text that Excel would convert to a
// value. Excel would drop the zeros of 007, and round an id of more than 15 digits.
func formatExcelText(text string) string {
	if excelValuePattern.MatchString(text) && !excelTextPattern.MatchString(text) {
		return escapeCell(text)
	}
	return formatTextCell(text)
}
