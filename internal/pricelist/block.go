package pricelist

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"

	"github.com/ration/ration/internal/policy"
)

// UpdateFile puts block into the policy file at path, and keeps every other byte. A reader sees
// either the old file or the new one. If the result is not a policy, it writes nothing.
func UpdateFile(path, block string) (isChanged bool, err error) {
	target, err := filepath.EvalSymlinks(path)
	if err != nil {
		return false, err
	}
	info, err := os.Stat(target)
	if err != nil {
		return false, err
	}
	if !info.Mode().IsRegular() || info.Size() > 2*policy.MaxBytes {
		return false, fmt.Errorf("%s is not a policy: it must be a regular file of at most 1 MiB", path)
	}
	old, err := os.ReadFile(target)
	if err != nil {
		return false, err
	}
	updated, err := replaceEncodedBlock(old, block)
	if err == nil {
		// The newer validation rules do not apply, so that a policy can be corrected after the import.
		_, err = policy.ParseStored(path, updated)
	}
	if err != nil {
		// An error in the old file is the likely cause, and its line number is the one in the editor.
		if _, oldErr := policy.ParseStored(path, old); oldErr != nil {
			return false, oldErr
		}
		return false, fmt.Errorf("cannot put `%s` into %s: %w", policy.ImportedPricesKey, path, err)
	}
	if bytes.Equal(old, updated) {
		return false, nil
	}
	return true, replaceFile(target, updated, info)
}

// encodingsByMark has the encodings of a policy file that start with a byte order mark.
var encodingsByMark = map[string]encoding.Encoding{
	"\xef\xbb\xbf": unicode.UTF8BOM,
	"\xff\xfe":     unicode.UTF16(unicode.LittleEndian, unicode.UseBOM),
	"\xfe\xff":     unicode.UTF16(unicode.BigEndian, unicode.UseBOM),
}

// replaceEncodedBlock is replaceBlock for a file in any encoding that a policy can have.
func replaceEncodedBlock(file []byte, block string) ([]byte, error) {
	fileEncoding := encoding.Nop
	for mark, e := range encodingsByMark {
		if bytes.HasPrefix(file, []byte(mark)) {
			fileEncoding = e
		}
	}
	text, err := fileEncoding.NewDecoder().String(string(file))
	if err == nil {
		text, err = replaceBlock(text, block)
	}
	if err != nil {
		return nil, err
	}
	return fileEncoding.NewEncoder().Bytes([]byte(text))
}

var (
	lineSyntax     = regexp.MustCompile(`[^\r\n]*(\r\n|\r|\n)|[^\r\n]+`)
	documentMarker = regexp.MustCompile(`^(---|\.\.\.)(\s|$)`)
)

// replaceBlock returns text with block in place of its `imported_prices`, or else after its last
// key. The block takes the file's line ending and the indentation of its keys.
func replaceBlock(text, block string) (string, error) {
	var document yaml.Node
	if err := yaml.Unmarshal([]byte(text), &document); err != nil {
		return "", err
	}
	if len(document.Content) == 0 || document.Content[0].Kind != yaml.MappingNode || document.Content[0].Style&yaml.FlowStyle != 0 {
		return "", errors.New("the file must have each top-level key on its own line, with no braces around them")
	}
	root, lines := document.Content[0], lineSyntax.FindAllString(text, -1)
	indent := strings.Repeat(" ", root.Content[0].Column-1)
	start, end := findBlockLines(root, lines)

	lineEnding := cmp.Or(lines[0][len(strings.TrimRight(lines[0], "\r\n")):], "\n")
	var b strings.Builder
	b.WriteString(strings.Join(lines[:start], ""))
	if start > 0 && strings.TrimRight(lines[start-1], "\r\n") == lines[start-1] {
		b.WriteString(lineEnding)
	}
	for line := range strings.Lines(block) {
		b.WriteString(indent + strings.TrimSuffix(line, "\n") + lineEnding)
	}
	b.WriteString(strings.Join(lines[end:], ""))
	return b.String(), nil
}

// findBlockLines returns the range of lines that `imported_prices` has in root. If root lacks
// that key, the range is empty and at the end of the document.
func findBlockLines(root *yaml.Node, lines []string) (start, end int) {
	end = root.Content[len(root.Content)-2].Line
	for end < len(lines) && !documentMarker.MatchString(lines[end]) {
		end++
	}
	for i := 0; i < len(root.Content); i += 2 {
		if !strings.EqualFold(root.Content[i].Value, policy.ImportedPricesKey) {
			continue
		}
		start = root.Content[i].Line - 1
		if i+2 < len(root.Content) {
			end = root.Content[i+2].Line - 1
		}
		// Blank lines and comments after the last value are not part of the block.
		for end > start+1 && isBlankOrComment(lines[end-1]) {
			end--
		}
		return start, end
	}
	return end, end
}

func isBlankOrComment(line string) bool {
	line = strings.TrimSpace(line)
	return line == "" || line[0] == '#'
}

// replaceFile atomically replaces the file at path, which old describes, with data.
func replaceFile(path string, data []byte, old fs.FileInfo) error {
	temporary, err := os.CreateTemp(filepath.Dir(path), ".ration-*")
	if err != nil {
		return err
	}
	_, err = temporary.Write(data)
	copyOwner(temporary, old)
	if err = errors.Join(err, temporary.Chmod(old.Mode()), temporary.Sync(), temporary.Close()); err == nil {
		err = os.Rename(temporary.Name(), path)
	}
	if err != nil {
		return errors.Join(err, os.Remove(temporary.Name()))
	}
	return nil
}
