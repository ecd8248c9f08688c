// Package accountcsv reads a CSV file of accounts, as spreadsheets save it, in bounded memory.
//
// [Read] validates every row and sorts the rows by id, on disk if necessary. Sorting finds the
// repeated ids, and lets the database fill its index in order. table.go finds the encoding, the
// delimiter and the columns, and cell.go reads the values.
package accountcsv

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/ration/ration/internal/account"
	"github.com/ration/ration/internal/disksort"
	"github.com/ration/ration/internal/policy"
)

const (
	sortBufferBytes = 16 << 20
	// batchSize is the number of rows between two reports of progress, and in one write.
	batchSize = 5000
	// separator joins the fields of a sorted record. No valid cell contains it.
	separator = "\x00"
)

// Error is an invalid file. Its Message has the cause and the fix.
type Error struct {
	Line    int    // 1-based
	Column  int    // 1-based; 0 if the error applies to the whole line
	Header  string // of the column
	Message string
}

func (e *Error) Error() string {
	if e.Column == 0 {
		return fmt.Sprintf("line %d: %s", e.Line, e.Message)
	}
	return fmt.Sprintf("line %d, column %d (%.64s): %s", e.Line, e.Column, e.Header, e.Message)
}

// File is the valid rows of a file. Close it after use.
type File struct {
	columns []column
	idIndex int
	// rows holds each row as its id, its line and its canonical cells, joined by separator.
	rows *disksort.Sorter
}

// Read validates the file against p, and calls reportProgress with the number of rows so far.
// An invalid file gives an [*Error].
func Read(source io.Reader, p *policy.Policy, reportProgress func(rowCount int64) error) (*File, error) {
	t, err := openTable(source, p)
	if err != nil {
		return nil, err
	}
	f := &File{columns: t.columns, idIndex: t.idIndex, rows: disksort.New(sortBufferBytes)}
	if err := f.addRows(t, newCellParser(p, t.reader.Comma), reportProgress); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

func (f *File) addRows(t *table, parser *cellParser, reportProgress func(int64) error) error {
	var (
		record   []byte
		lastID   string
		lastLine int
	)
	for {
		cells, line, err := t.readRow()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
		for i := range f.columns {
			if cells[i], err = parser.parseCell(&f.columns[i], cells[i]); err != nil {
				return f.newCellError(line, i, err.Error())
			}
		}
		lastID, lastLine = cells[f.idIndex], line
		record = fmt.Appendf(record[:0], "%s%s%010d", lastID, separator, line)
		for _, cell := range cells[:len(f.columns)] {
			record = append(append(record, separator...), cell...)
		}
		if err := f.rows.AddRecord(record); err != nil {
			return err
		}
		if f.CountRows()%batchSize == 0 {
			if err := reportProgress(f.CountRows()); err != nil {
				return err
			}
		}
	}
	if slices.Contains([]string{"total", "totals", "grand total", "sum"}, strings.ToLower(lastID)) {
		return f.newCellError(lastLine, f.idIndex, fmt.Sprintf("%q is a row of totals: delete it, or move it up if it is an account", lastID))
	}
	return nil
}

func (f *File) newCellError(line, columnIndex int, message string) *Error {
	return &Error{Line: line, Column: columnIndex + 1, Header: f.columns[columnIndex].header, Message: message}
}

// CountRows returns the number of accounts in the file.
func (f *File) CountRows() int64 { return f.rows.CountRecords() }

// Close frees the disk space.
func (f *File) Close() { f.rows.Close() }

// ReadBatches calls handleBatch with the updates, in the order of their ids. It returns an
// [*Error] at the first id that the file repeats. It may be called only once.
func (f *File) ReadBatches(handleBatch func([]account.Update) error) error {
	var (
		batch        []account.Update
		previousID   string
		previousLine int
	)
	err := f.rows.ReadSorted(func(record []byte) error {
		fields := strings.Split(string(record), separator)
		id := fields[0]
		line, _ := strconv.Atoi(fields[1]) // addRows wrote it.
		if id == previousID {
			return f.newCellError(line, f.idIndex, fmt.Sprintf("%q is repeated from line %d: keep one row for each account", id, previousLine))
		}
		previousID, previousLine = id, line
		if batch = append(batch, buildUpdate(f.columns, fields[2:])); len(batch) < batchSize {
			return nil
		}
		defer func() { batch = batch[:0] }()
		return handleBatch(batch)
	})
	if err != nil || len(batch) == 0 {
		return err
	}
	return handleBatch(batch)
}
