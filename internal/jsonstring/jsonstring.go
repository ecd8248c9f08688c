// Package jsonstring writes JSON strings without allocating, with escapes that never change.
//
// Stored counter keys contain its output, so the standard library cannot replace it:
// jsontext writes a newline as \n, where those keys have \u000a.
package jsonstring

// AppendQuoted appends text to dst as a JSON string, and escapes only the characters that
// JSON requires. The text must be valid UTF-8.
func AppendQuoted(dst []byte, text string) []byte {
	const hex = "0123456789abcdef"
	dst = append(dst, '"')
	written := 0
	for i := range len(text) {
		switch c := text[i]; {
		case c == '"' || c == '\\':
			dst, written = append(append(dst, text[written:i]...), '\\', c), i+1
		case c < ' ':
			dst, written = append(append(dst, text[written:i]...), '\\', 'u', '0', '0', hex[c>>4], hex[c&0xf]), i+1
		}
	}
	return append(append(dst, text[written:]...), '"')
}
