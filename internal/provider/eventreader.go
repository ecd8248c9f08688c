package provider

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
)

// maxEventBytes matches the longest line that the SDKs of OpenAI and Anthropic read.
const maxEventBytes = 32 << 20

// readBufferBytes is small, because each open stream holds a buffer, and net/http buffers the source too.
const readBufferBytes = 512

var errEventTooLarge = errors.New("quotahttp: the provider sent an event larger than 32 MiB")

type eventReader struct {
	source      *bufio.Reader
	readEvent   func() error
	filter      func(event, data []byte, err error) []byte // returns the bytes to forward
	event, data []byte                                     // the current event as received, and its JSON
	unread      []byte
	err         error
}

// NewEventReader returns a reader that forwards the events of source unchanged, each as soon as
// it is complete. It buffers one event at a time. It first calls observe with the event's data,
// which is valid only during the call, and drops the event if that returns true.
func NewEventReader(source io.Reader, framing Framing, observe func(data []byte) (shouldHide bool)) io.Reader {
	return newFilteredReader(source, framing, func(event, data []byte, err error) []byte {
		// A stream may end without the blank line after its last event.
		isComplete := err == nil || errors.Is(err, io.EOF) && json.Valid(data)
		if isComplete && len(data) > 0 && observe(data) {
			return nil
		}
		return event
	})
}

// newFilteredReader calls filter with each event, and with the error that ended it, if any.
func newFilteredReader(source io.Reader, framing Framing, filter func(event, data []byte, err error) []byte) io.Reader {
	e := &eventReader{source: bufio.NewReaderSize(source, readBufferBytes), filter: filter}
	if e.readEvent = e.readServerSentEvent; framing == ArrayStream {
		e.readEvent = e.readArrayElement
	}
	return e
}

func (e *eventReader) Read(p []byte) (int, error) {
	for len(e.unread) == 0 {
		if e.err != nil {
			return 0, e.err
		}
		e.event, e.data = e.event[:0], e.data[:0]
		e.err = e.readEvent()
		e.unread = e.filter(e.event, e.data, e.err)
	}
	n := copy(p, e.unread)
	e.unread = e.unread[n:]
	return n, nil
}

// replaceEventData returns a copy of event that has data in place of its own.
func replaceEventData(event, data []byte, framing Framing) (replaced []byte) {
	if framing == ArrayStream {
		return slices.Concat(event[:bytes.IndexByte(event, '{')], data)
	}
	for line := range bytes.Lines(event) {
		if !bytes.HasPrefix(line, []byte("data:")) {
			replaced = append(replaced, line...)
			continue
		}
		for dataLine := range bytes.Lines(data) {
			replaced = fmt.Appendf(replaced, "data: %s\n", bytes.TrimRight(dataLine, "\r\n"))
		}
		data = nil
	}
	return replaced
}

// readServerSentEvent reads up to and including a blank line.
func (e *eventReader) readServerSentEvent() error {
	for lineStart := 0; ; {
		part, err := e.source.ReadSlice('\n')
		if e.event = append(e.event, part...); len(e.event) > maxEventBytes {
			return errEventTooLarge
		} else if errors.Is(err, bufio.ErrBufferFull) {
			continue
		}
		line := bytes.TrimRight(e.event[lineStart:], "\r\n")
		if value, ok := bytes.CutPrefix(line, []byte("data:")); ok {
			e.data = append(append(e.data, bytes.TrimPrefix(value, []byte(" "))...), '\n')
		}
		if err != nil || len(line) == 0 {
			return err
		}
		lineStart = len(e.event)
	}
}

// readArrayElement reads up to the end of the next object in a JSON array.
func (e *eventReader) readArrayElement() error {
	depth, isInString, isEscaped := 0, false, false
	for len(e.event) <= maxEventBytes {
		c, err := e.source.ReadByte()
		if err != nil {
			return err
		}
		e.event = append(e.event, c)
		switch {
		case isInString:
			isInString, isEscaped = isEscaped || c != '"', !isEscaped && c == '\\'
		case c == '{':
			depth++
		case depth == 0: // the separators between elements
		case c == '"':
			isInString = true
		case c == '}':
			if depth--; depth == 0 {
				e.data = append(e.data, e.event[bytes.IndexByte(e.event, '{'):]...)
				return nil
			}
		}
	}
	return errEventTooLarge
}
