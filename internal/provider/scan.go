package provider

import (
	"bytes"
	"iter"
)

// minBlobBytes keeps words and identifiers from being classified as encoded data.
const minBlobBytes = 256

// A member is a name and its value, in any object of a JSON text.
type member struct {
	name, stringValue   []byte // still escaped, without quotes; stringValue is nil for other types
	fromName, fromValue []byte // the JSON text from the start of each, for parseJSON
	depth               int    // the count of enclosing objects and arrays
}

// parseScalar returns the value of m, unless it is an object or an array.
func (m *member) parseScalar() jsonValue {
	if value := parseJSON(m.fromValue); !value.IsObject() && !value.IsArray() {
		return value
	}
	return jsonValue{}
}

// isBlob reports whether the value of m is base64 or a data URL.
func (m *member) isBlob() bool {
	if len(m.stringValue) < minBlobBytes {
		return false
	}
	const base64Characters = `ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/-_=\`
	start := m.stringValue[:minBlobBytes]
	return len(bytes.TrimLeft(start, base64Characters)) == 0 || bytes.HasPrefix(start, []byte("data:")) && bytes.Contains(start, []byte(";base64,"))
}

// scanMembers yields the members of data in order. It skips from string to string, so a
// long prompt is neither copied nor unescaped, and deep nesting uses no stack.
func scanMembers(data []byte) iter.Seq[member] {
	return func(yield func(member) bool) {
		for depth := 0; ; {
			before, name, after, ok := cutString(data)
			if !ok {
				return
			}
			for _, c := range before {
				switch c {
				case '{', '[':
					depth++
				case '}', ']':
					depth--
				}
			}
			m := member{name: name, depth: depth, fromName: data[len(before):]}
			if data, ok = bytes.CutPrefix(skipSpace(after), []byte(":")); !ok {
				continue // The string is an array element.
			}
			if m.fromValue = skipSpace(data); bytes.HasPrefix(m.fromValue, []byte(`"`)) {
				_, m.stringValue, data, _ = cutString(m.fromValue)
			}
			if !yield(m) {
				return
			}
		}
	}
}

// cutString splits a JSON text around its first string.
func cutString(data []byte) (before, text, after []byte, ok bool) {
	before, data, ok = bytes.Cut(data, []byte(`"`))
	for end := 0; ok; end++ {
		i := bytes.IndexByte(data[end:], '"')
		if i < 0 {
			break
		}
		end += i
		if backslashCount := end - len(bytes.TrimRight(data[:end], `\`)); backslashCount%2 == 0 {
			return before, data[:end], data[end+1:], true
		}
	}
	return nil, nil, nil, false
}

func skipSpace(data []byte) []byte {
	for len(data) > 0 && data[0] <= ' ' {
		data = data[1:]
	}
	return data
}
