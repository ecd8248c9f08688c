// Package packed appends integers and strings to byte slices, and decodes them again. An
// integer is a signed varint, and a string is its length followed by its bytes. Columns of
// ration.history are stored in this encoding, so it must not change.
package packed

import (
	"encoding/binary"
	"errors"
)

// ErrCorrupt means that a value is truncated or has an invalid length.
var ErrCorrupt = errors.New("a packed column is damaged")

// AppendInts appends each of the values.
func AppendInts(b []byte, values ...int64) []byte {
	for _, v := range values {
		b = binary.AppendVarint(b, v)
	}
	return b
}

// AppendString appends the length of s and its bytes.
func AppendString(b []byte, s string) []byte {
	return append(binary.AppendVarint(b, int64(len(s))), s...)
}

// AppendBool appends the integer 1 or 0.
func AppendBool(b []byte, v bool) []byte {
	if v {
		return AppendInts(b, 1)
	}
	return AppendInts(b, 0)
}

// Decoder reads values in the order in which they were appended. After an error, every
// method returns a zero value, so it is enough to check Err at the end.
type Decoder struct {
	Rest []byte // the bytes that have not been read
	Err  error  // nil or [ErrCorrupt]
}

// ReadInt reads one value of [AppendInts].
func (d *Decoder) ReadInt() int64 {
	v, size := binary.Varint(d.Rest)
	if size <= 0 {
		d.Rest, d.Err = nil, ErrCorrupt
		return 0
	}
	d.Rest = d.Rest[size:]
	return v
}

// ReadBytes returns the next size bytes, without copying them.
func (d *Decoder) ReadBytes(size int64) (b []byte) {
	if size < 0 || size > int64(len(d.Rest)) {
		d.Rest, d.Err = nil, ErrCorrupt
		return nil
	}
	b, d.Rest = d.Rest[:size], d.Rest[size:]
	return b
}

// ReadString reads a value of [AppendString].
func (d *Decoder) ReadString() string { return string(d.ReadBytes(d.ReadInt())) }

// ReadSubstring is [Decoder.ReadString] without an allocation. text must end with a copy of d.Rest.
func (d *Decoder) ReadSubstring(text string) string {
	size := len(d.ReadBytes(d.ReadInt()))
	end := len(text) - len(d.Rest)
	return text[end-size : end]
}

// ReadBool reads a value of [AppendBool].
func (d *Decoder) ReadBool() bool { return d.ReadInt() != 0 }
