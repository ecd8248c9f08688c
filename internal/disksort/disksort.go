// Package disksort is an external merge sort, for more byte strings than fit in memory.
package disksort

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"slices"
)

// Sorter collects records and returns them in the order of [bytes.Compare].
// Whenever its buffer is full it sorts that and writes it, as a run, to a temporary
// file. Records that fit in the buffer need no file.
type Sorter struct {
	bufferBytes int
	buffer      []byte
	spans       []span
	count       int64

	file *os.File
	runs []*io.SectionReader
}

// span is the position of a record in the buffer.
type span struct {
	start, end uint32
	key        uint64 // keyBytes of the record, so that most comparisons need not read the buffer
}

const (
	keyBytes  = 8
	spanBytes = 16
)

// New returns a Sorter with a buffer of about bufferBytes. Close it after use.
func New(bufferBytes int) *Sorter { return &Sorter{bufferBytes: bufferBytes} }

// CountRecords returns the number of records added.
func (s *Sorter) CountRecords() int64 { return s.count }

// AddRecord adds a copy of record.
func (s *Sorter) AddRecord(record []byte) error {
	if len(s.spans) > 0 && len(s.buffer)+len(record)+spanBytes*len(s.spans) > s.bufferBytes {
		if err := s.writeRun(); err != nil {
			return err
		}
	}
	start := len(s.buffer)
	s.buffer = append(s.buffer, record...)
	s.spans = append(s.spans, span{start: uint32(start), end: uint32(len(s.buffer))})
	s.count++
	return nil
}

// ReadSorted calls f with every record, in order, until f fails. A record is valid only
// during the call. Nothing may be added afterwards.
func (s *Sorter) ReadSorted(f func(record []byte) error) error {
	if s.file == nil {
		return s.readSortedBuffer(f)
	}
	if err := s.writeRun(); err != nil {
		return err
	}
	s.buffer, s.spans = nil, nil
	return mergeRuns(s.runs, s.bufferBytes, f)
}

// Close frees the disk space.
func (s *Sorter) Close() {
	if s.file != nil {
		_ = s.file.Close()
		_ = os.Remove(s.file.Name()) // for systems that cannot remove an open file
	}
}

func (s *Sorter) readSortedBuffer(f func([]byte) error) error {
	s.sortSpans(s.spans, 0)
	for _, position := range s.spans {
		if err := f(s.buffer[position.start:position.end]); err != nil {
			return err
		}
	}
	return nil
}

// sortSpans sorts records whose first offset bytes are equal, if zeros pad the shorter ones.
// It sorts them by the next keyBytes, and then each group with equal keys by the bytes after those.
func (s *Sorter) sortSpans(spans []span, offset uint32) {
	var maxLength uint32
	for i := range spans {
		var key [keyBytes]byte
		position := &spans[i]
		copy(key[:], s.buffer[min(position.start+offset, position.end):position.end])
		position.key, maxLength = binary.BigEndian.Uint64(key[:]), max(maxLength, position.end-position.start)
	}
	if maxLength <= offset {
		slices.SortFunc(spans, func(a, b span) int { return cmp.Compare(a.end-a.start, b.end-b.start) })
		return
	}
	slices.SortFunc(spans, func(a, b span) int { return cmp.Compare(a.key, b.key) })
	for len(spans) > 0 {
		groupSize := 1
		for groupSize < len(spans) && spans[groupSize].key == spans[0].key {
			groupSize++
		}
		if groupSize > 1 {
			s.sortSpans(spans[:groupSize], offset+keyBytes)
		}
		spans = spans[groupSize:]
	}
}

func (s *Sorter) writeRun() (err error) {
	if s.file == nil {
		if s.file, err = os.CreateTemp("", "ration-sort-"); err != nil {
			return err
		}
		// An unlinked file is deleted when the process exits, even if it is killed.
		_ = os.Remove(s.file.Name())
	}
	start, err := s.file.Seek(0, io.SeekCurrent)
	if err != nil {
		return err
	}
	w, size := bufio.NewWriterSize(s.file, 64<<10), 0
	err = s.readSortedBuffer(func(record []byte) error {
		n, err := w.Write(append(binary.AppendUvarint(w.AvailableBuffer(), uint64(len(record))), record...))
		size += n
		return err
	})
	if err != nil {
		return err
	}
	s.runs = append(s.runs, io.NewSectionReader(s.file, start, int64(size)))
	s.buffer, s.spans = s.buffer[:0], s.spans[:0]
	return w.Flush()
}

// cursor is a run and its smallest record that has not been returned.
type cursor struct {
	run    *bufio.Reader
	record []byte
}

// mergeRuns reads all the runs at once, sharing bufferBytes between them.
func mergeRuns(runs []*io.SectionReader, bufferBytes int, f func([]byte) error) error {
	var cursors []*cursor // in descending order of record
	advanceCursor := func(c *cursor) error {
		size, err := binary.ReadUvarint(c.run)
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		c.record = slices.Grow(c.record[:0], int(size))[:size]
		_, err = io.ReadFull(c.run, c.record)
		index, _ := slices.BinarySearchFunc(cursors, c, func(a, b *cursor) int { return bytes.Compare(b.record, a.record) })
		cursors = slices.Insert(cursors, index, c)
		return err
	}
	for _, run := range runs {
		if err := advanceCursor(&cursor{run: bufio.NewReaderSize(run, bufferBytes/len(runs))}); err != nil {
			return err
		}
	}
	for len(cursors) > 0 {
		smallest := cursors[len(cursors)-1]
		cursors = cursors[:len(cursors)-1]
		if err := f(smallest.record); err != nil {
			return err
		}
		if err := advanceCursor(smallest); err != nil {
			return err
		}
	}
	return nil
}
