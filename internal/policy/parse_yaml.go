package policy

import (
	"bytes"
	"errors"
	"io"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
	textunicode "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// This file converts the bytes of a file to a YAML tree of bounded size, and iterates over
// its mappings and lists. It does not depend on the keys of a policy.

// reader reads values from a YAML tree. It records only the first error and returns zero
// values after it, so its callers need not check each result.
type reader struct {
	filename  string
	isStrict  bool // false for a stored version, which the newer validation rules must not reject
	emptyTags map[position]bool
	err       *Error
}

// field is one key of a mapping, with its value. Its node is nil if the file omits the key.
type field struct {
	key     string
	keyNode *yaml.Node
	node    *yaml.Node // never an alias
	line    int
}

func (f field) isPresent() bool { return f.node != nil }

var lineEndings = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// normalizeSource converts data to UTF-8 with LF line endings and no byte order mark.
func (r *reader) normalizeSource(data []byte) []byte {
	if len(data) <= MaxBytes {
		decoded, _, err := transform.Bytes(textunicode.BOMOverride(transform.Nop), data)
		if err != nil {
			r.reportError(0, "cannot be read as text (%v): save it as UTF-8", err)
		}
		data = []byte(lineEndings.Replace(strings.TrimLeft(string(decoded), "\ufeff")))
	}
	if len(data) > MaxBytes {
		r.reportError(0, "is larger than 1 MiB: shorten it with patterns and plans, or use overrides for single users")
		return nil
	}
	lineNumber := 0
	for line := range bytes.Lines(data) {
		lineNumber++
		if !utf8.Valid(line) {
			r.reportError(lineNumber, "this line is not UTF-8: save the file as UTF-8")
		} else if i := bytes.IndexFunc(line, isForbiddenRune); i >= 0 {
			c, _ := utf8.DecodeRune(line[i:])
			r.reportError(lineNumber, "control character %U: remove it, and save the file as UTF-8", c)
		}
	}
	return data
}

// isForbiddenRune reports whether the YAML library rejects c without a line number, or treats
// it as a line break that editors do not display.
func isForbiddenRune(c rune) bool {
	return unicode.IsControl(c) && c != '\n' && c != '\t' || strings.ContainsRune("\u2028\u2029\ufffe\uffff", c)
}

// readDocument returns the root of the only YAML document in source.
func (r *reader) readDocument(source []byte) *yaml.Node {
	if r.err != nil {
		return nil
	}
	documents, err := decodeDocuments(source)
	switch {
	case err != nil:
		r.reportSyntaxError(err, source)
	case len(documents) == 0:
		// An editor may have truncated the file to save it, which must not remove every limit.
		r.reportError(1, "the policy is empty: for no limits at all, write `limits: {}`")
	case len(documents) > 1:
		r.reportError(documents[1].Line, "a second YAML document starts here: remove the `---` and join the two")
	default:
		return documents[0].Content[0]
	}
	return nil
}

// decodeDocuments returns the first two documents of source that are not empty.
func decodeDocuments(source []byte) ([]*yaml.Node, error) {
	var documents []*yaml.Node
	for decoder := yaml.NewDecoder(bytes.NewReader(source)); len(documents) < 2; {
		document := new(yaml.Node)
		if err := decoder.Decode(document); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, err
		}
		if !isNull(document.Content[0]) {
			documents = append(documents, document)
		}
	}
	return documents, nil
}

// These bound a file with its aliases expanded, to about what MaxBytes can hold without aliases.
const (
	maxNodes         = MaxBytes / 2
	maxExpandedBytes = 8 * MaxBytes
	maxDepth         = 64
)

// plainTags are the YAML tags that do not change how the text of a value is read.
var plainTags = map[string]bool{
	"!!str": true, "!!int": true, "!!float": true, "!!bool": true, "!!map": true, "!!seq": true, "!!merge": true,
}

// checkExpansion traverses the tree with every alias expanded, and stops as soon as it
// exceeds a bound. Later traversals therefore need no bounds.
func (r *reader) checkExpansion(root *yaml.Node) {
	var nodeCount, byteCount int
	var visitNode func(n *yaml.Node, depth, aliasLine int)
	visitNode = func(n *yaml.Node, depth, aliasLine int) {
		nodeCount, byteCount = nodeCount+1, byteCount+len(n.Value)
		line := max(aliasLine, n.Line) // an alias comes after its anchor
		switch {
		case r.err != nil:
		case depth > maxDepth:
			r.reportError(line, "nested more than %d deep: look for an alias that contains itself", maxDepth)
		case nodeCount > maxNodes || byteCount > maxExpandedBytes:
			r.reportError(line, "the policy is too large with its aliases written out: repeat less")
		case n.Style&yaml.TaggedStyle != 0 && strings.HasPrefix(n.Tag, "!") && !strings.HasPrefix(n.Tag, "!!"):
			r.reportError(n.Line, "YAML tag %s has no meaning here: remove it, and use `unless` to exclude a value from a limit", quoteText(n.Tag))
		case n.Style&yaml.TaggedStyle != 0 && !plainTags[n.Tag]:
			r.reportError(n.Line, "YAML tag %s has no meaning here: remove it, or put the value in quotes", quoteText(n.Tag))
		case n.Kind == yaml.AliasNode:
			visitNode(n.Alias, depth+1, line)
		default:
			for _, child := range n.Content {
				visitNode(child, depth+1, aliasLine)
			}
		}
	}
	visitNode(root, 0, 0)
}

// readEntries returns the entries of the mapping f in order, with each key converted by
// readKey. As YAML specifies, a mapping's own keys override those merged with `<<`, and an
// earlier merge overrides a later one.
func (r *reader) readEntries(f field, readKey func(key field) string) []field {
	if !f.isPresent() || r.err != nil {
		return nil
	}
	if f.node.Kind != yaml.MappingNode {
		r.reportError(f.line, "%s needs `key: value` pairs: indent them under it, with no dashes and a space after each colon", quoteText(f.key))
		return nil
	}
	var all, merged []field
	linesByKey := map[string]int{}
	for pair := range slices.Chunk(f.node.Content, 2) {
		entry := field{key: "<<", keyNode: resolveAlias(pair[0]), node: resolveAlias(pair[1]), line: pair[0].Line}
		r.checkNumberNotSplit(f, entry)
		if entry.keyNode.ShortTag() == "!!merge" {
			for _, source := range listItems(entry) {
				merged = append(merged, r.readEntries(source, readKey)...)
			}
		} else {
			entry.key = readKey(field{key: f.key, node: entry.keyNode, line: entry.line})
			all = append(all, entry)
		}
		if firstLine, isDuplicate := linesByKey[entry.key]; isDuplicate {
			r.reportError(entry.line, "key %s is repeated from line %d: keep one of them", quoteText(entry.key), firstLine)
		}
		if r.err != nil {
			return nil
		}
		linesByKey[entry.key] = entry.line
	}
	for _, entry := range merged {
		if _, isOverridden := linesByKey[entry.key]; !isOverridden {
			all, linesByKey[entry.key] = append(all, entry), entry.line
		}
	}
	return all
}

// checkNumberNotSplit rejects {max: 100,000}, which YAML reads as a maximum of 100 and a
// key 000 without a value.
func (r *reader) checkNumberNotSplit(parent, entry field) {
	key := entry.keyNode.Value
	if parent.node.Style&yaml.FlowStyle != 0 && isNull(entry.node) && key != "" && strings.Trim(key, "0123456789.") == "" {
		r.reportError(entry.line, "the number that ends in %s %v", quoteText(","+key), errComma)
	}
}

// readFields reads a mapping whose keys must be in known, in any letter case.
func (r *reader) readFields(f field, known ...string) map[string]field {
	return indexByKey(r.readEntries(f, func(key field) string { return r.readKeyword(key, known) }))
}

func (r *reader) readKeyword(key field, known []string) string {
	return known[r.readEnumIndex(key, "key", known)]
}

func indexByKey(entries []field) map[string]field {
	all := make(map[string]field, len(entries))
	for _, entry := range entries {
		all[entry.key] = entry
	}
	return all
}

// listItems returns the elements of the list f, or f itself if it is a single value.
func listItems(f field) []field {
	if !f.isPresent() {
		return nil
	}
	if f.node.Kind != yaml.SequenceNode {
		return []field{f}
	}
	all := make([]field, len(f.node.Content))
	for i, n := range f.node.Content {
		all[i] = field{key: f.key, node: resolveAlias(n), line: n.Line}
	}
	return all
}

func resolveAlias(n *yaml.Node) *yaml.Node {
	if n.Kind == yaml.AliasNode {
		return n.Alias
	}
	return n
}

func isQuoted(n *yaml.Node) bool { return n.Style&(yaml.SingleQuotedStyle|yaml.DoubleQuotedStyle) != 0 }

func isNull(n *yaml.Node) bool { return n.Kind == yaml.ScalarNode && n.ShortTag() == "!!null" }
