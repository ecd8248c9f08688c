package accountcsv

import (
	"bufio"
	"bytes"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/runes"
	"golang.org/x/text/transform"

	"github.com/ration/ration/internal/policy"
)

const (
	// maxRowBytes bounds the memory that an unclosed quote can take.
	maxRowBytes = 64 << 10
	delimiters  = ",;\t|"

	columnAdvice  = "name the columns account, plan, seats, billing_anchor, timezone and max.LIMIT"
	notUTF8Advice = `the text is not UTF-8: save the file as "CSV UTF-8"`
)

type columnKind uint8

const (
	unnamedColumn columnKind = iota
	idColumn
	planColumn
	seatsColumn
	anchorColumn
	zoneColumn
	maximumColumn
)

// kindsByHeader is keyed by the results of foldHeader.
var kindsByHeader = map[string]columnKind{
	"": unnamedColumn, "account": idColumn, "accountid": idColumn, "id": idColumn,
	"plan": planColumn, "seats": seatsColumn, "billinganchor": anchorColumn, "timezone": zoneColumn,
}

var headerSeparators = strings.NewReplacer(" ", "", "\u00a0", "", "\n", "", "_", "", "-", "", ".", "", ":", "")

func foldHeader(header string) string { return headerSeparators.Replace(strings.ToLower(header)) }

type column struct {
	header string
	kind   columnKind
	limit  *policy.Limit // maximumColumn only
}

// table reads the rows under a header.
type table struct {
	reader     *csv.Reader
	input      *io.LimitedReader // of reader; its bound is renewed for each row
	lineOffset int               // the lines that reader has not seen
	line       int               // of the last row
	columns    []column
	idIndex    int
}

func openTable(source io.Reader, p *policy.Policy) (*table, error) {
	text := bufio.NewReaderSize(transform.NewReader(source, unicode.BOMOverride(transform.Nop)), maxRowBytes)
	head, err := text.Peek(maxRowBytes)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	if !bytes.Contains(head, []byte("\n")) { // Excel's "CSV (Macintosh)" ends lines with a carriage return.
		text = bufio.NewReader(transform.NewReader(text, runes.Map(replaceCarriageReturn)))
	}
	t := &table{input: &io.LimitedReader{R: text}}
	t.reader = csv.NewReader(t.input)
	t.reader.FieldsPerRecord, t.reader.ReuseRecord = -1, true

	firstLine, _, _ := bytes.Cut(bytes.TrimLeft(head, "\r\n"), []byte("\n"))
	if i := bytes.IndexAny(firstLine, delimiters); i >= 0 {
		t.reader.Comma = rune(firstLine[i])
	}
	if bytes.HasPrefix(bytes.ToLower(head[:min(len(head), 4)]), []byte("sep=")) { // Excel's declaration of the delimiter
		_, _ = text.ReadSlice('\n')
		t.lineOffset = 1
	}
	t.reader.TrimLeadingSpace = t.reader.Comma != '\t'
	return t, t.readHeader(p)
}

func replaceCarriageReturn(r rune) rune {
	if r == '\r' {
		return '\n'
	}
	return r
}

// readRecord returns the trimmed cells of the next line that is not blank, or io.EOF.
func (t *table) readRecord() ([]string, error) {
	for {
		t.input.N = 2 * maxRowBytes // The reader's buffer may already hold part of the next row.
		cells, err := t.reader.Read()
		parseErr, isParseError := errors.AsType[*csv.ParseError](err)
		switch {
		case t.input.N == 0:
			return nil, &Error{Line: t.line + 1, Message: fmt.Sprintf("the row is longer than %d KiB: look for a quote that is not closed", maxRowBytes>>10)}
		case isParseError && t.columns == nil:
			return nil, &Error{Line: parseErr.StartLine + t.lineOffset, Message: `this is not the header of a CSV file: save the file as "CSV UTF-8", and ` + columnAdvice}
		case isParseError:
			return nil, &Error{Line: parseErr.StartLine + t.lineOffset, Message: fmt.Sprintf(
				"cell %d has a misplaced quote: enclose the cell in quotes, and double each quote within it", len(cells)+1)}
		case err != nil:
			return nil, err
		}
		line, _ := t.reader.FieldPos(0)
		t.line = line + t.lineOffset
		isBlank := true
		for i := range cells {
			cells[i] = strings.TrimSpace(cells[i])
			isBlank = isBlank && cells[i] == ""
		}
		if !isBlank {
			return cells, nil
		}
	}
}

func (t *table) readHeader(p *policy.Policy) error {
	headers, err := t.readRecord()
	if errors.Is(err, io.EOF) {
		return &Error{Line: 1, Message: "the file is empty: start it with a header, and " + columnAdvice}
	} else if err != nil {
		return err
	}
	if slices.ContainsFunc(headers, isMisencoded) {
		return &Error{Line: t.line, Message: notUTF8Advice}
	}
	var firstErr error
	t.idIndex = -1
	for i, header := range headers {
		c, err := parseColumn(header, p)
		if j := slices.IndexFunc(t.columns, func(other column) bool { return other.kind == c.kind && other.limit == c.limit }); j >= 0 && c.kind != unnamedColumn {
			err = fmt.Errorf("column %d has the same setting: keep one of them", j+1)
		}
		if err != nil && firstErr == nil {
			firstErr = &Error{Line: t.line, Column: i + 1, Header: header, Message: err.Error()}
		}
		if t.columns = append(t.columns, c); c.kind == idColumn {
			t.idIndex = i
		}
	}
	if t.idIndex < 0 {
		return &Error{Line: t.line, Message: "the first line must be a header with the column account: delete any title above it, and " + columnAdvice}
	}
	return firstErr
}

func parseColumn(header string, p *policy.Policy) (c column, err error) {
	c.header = header
	folded := foldHeader(header)
	if kind, isKnown := kindsByHeader[folded]; isKnown {
		c.kind = kind
		return c, nil
	}
	if folded == foldHeader(p.Account) {
		c.kind = idColumn
		return c, nil
	}
	if !strings.HasPrefix(strings.ToLower(header), "max") || folded == "max" {
		return c, errors.New("the column is unknown: delete it, or " + columnAdvice)
	}
	name := strings.TrimLeft(header[len("max"):], " ._-:")
	if p.GetLimit(name) == nil {
		// A header in another letter case names a limit if it matches only one.
		matches := slices.DeleteFunc(slices.Clone(p.Limits), func(l *policy.Limit) bool { return foldHeader(l.Name) != foldHeader(name) })
		if len(matches) == 1 {
			name = matches[0].Name
		}
	}
	c.kind = maximumColumn
	c.limit, err = p.FindAccountLimit(name)
	return c, err
}

// readRow returns the next row, which has a cell for each column, or io.EOF.
func (t *table) readRow() (cells []string, line int, err error) {
	if cells, err = t.readRecord(); err != nil {
		return nil, 0, err
	}
	// A short row may be the end of a truncated file, and a long one may have an unquoted delimiter.
	if len(cells) != len(t.columns) {
		return nil, 0, &Error{Line: t.line, Message: fmt.Sprintf(
			"the header has %d cells, and this row has %d: give each column a cell, and put a value that contains %q in quotes",
			len(t.columns), len(cells), t.reader.Comma)}
	}
	return cells, t.line, nil
}

// isMisencoded reports whether text is not UTF-8, or was damaged by an earlier conversion.
func isMisencoded(text string) bool {
	return strings.ContainsRune(text, utf8.RuneError) || strings.Contains(text, "\x00")
}
