package pricelist_test

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/pricelist"
)

const newBlock = "imported_prices:\n  new: {per_request: 1}\n"

func writeFile(t *testing.T, text string) (path string) {
	t.Helper()
	path = filepath.Join(t.TempDir(), "policy.yaml")
	requireNoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func assertOnlyFile(t *testing.T, path, expected string) {
	t.Helper()
	actual, err := os.ReadFile(path)
	requireNoError(t, err)
	if string(actual) != expected {
		t.Errorf("the file is\n%.300q, expected\n%.300q", actual, expected)
	}
	if entries, _ := os.ReadDir(filepath.Dir(path)); len(entries) != 1 {
		t.Errorf("the directory has %v, expected one file", entries)
	}
}

func TestUpdateFileKeepsEveryOtherByte(t *testing.T) {
	encodeUTF16 := func(text string) string {
		encoded, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
		return encoded
	}
	for _, c := range []struct{ before, oldBlock, after string }{
		{"limits: {}  # é\n\n# the end\n", "", ""},
		{"---\nlimits: {}\n", "", "...\n# after the document\n"},
		{"x-note: |\n  imported_prices:\n  # text\nlimits: {}\n# imported_prices:\n", "", ""},
		{"", "imported_prices: {}\n", "limits: {}"},
		{"# top\nlimits:   {}\n# mine\n", "imported_prices:\n  a: {input: oops}\n\n# inside\n  b:\n    per_request: 1\n", "\n# about prices\nprices: {a: {input: 1}}\n"},
		{"limits: {}\n", "\"Imported_Prices\": {\n  a: {per_request: 1}\n}\n", "\n# the end"},
	} {
		for _, encode := range []func(string) string{
			strings.Clone,
			strings.NewReplacer("\n", "\r\n").Replace,
			strings.NewReplacer("\n", "\r").Replace,
			func(text string) string { return "\ufeff" + text },
			encodeUTF16,
		} {
			path := writeFile(t, encode(c.before+c.oldBlock+c.after))
			for _, expected := range []bool{true, false} {
				if isChanged, err := pricelist.UpdateFile(path, newBlock); err != nil || isChanged != expected {
					t.Fatalf("%q: isChanged is %v, %v, expected %v", c, isChanged, err, expected)
				}
				assertOnlyFile(t, path, encode(c.before+newBlock+c.after))
			}
		}
	}
}

func TestUpdateFileAppendsAtTheIndentationOfTheKeys(t *testing.T) {
	path := writeFile(t, "  limits: {}")
	_, err := pricelist.UpdateFile(path, newBlock)
	requireNoError(t, err)
	assertOnlyFile(t, path, "  limits: {}\n  imported_prices:\n    new: {per_request: 1}\n")
}

func TestUpdateFileWritesNothingIfTheResultIsNoPolicy(t *testing.T) {
	for text, expected := range map[string]string{
		"":                   "the policy is empty",
		"kind: Deployment\n": "policy.yaml:1: unknown key",
		"limits: {\n":        "not valid YAML",
		`{"limits": {}}`:     "each top-level key on its own line",

		"limits: {}\nimported_prices: {a: &a {per_request: 1}}\nprices: {b: *a}\n": "unknown anchor",
		"limits: {}\n#" + strings.Repeat("x", policy.MaxBytes-20):                  "larger than 1 MiB",
	} {
		path := writeFile(t, text)
		_, err := pricelist.UpdateFile(path, newBlock)
		assertErrorContains(t, err, expected)
		assertOnlyFile(t, path, text)
	}
}

func TestUpdateFileReplacesTheTargetOfALinkAtomicallyWithItsMode(t *testing.T) {
	const oldText = "limits: {}\n"
	path, link := writeFile(t, oldText), filepath.Join(t.TempDir(), "link")
	requireNoError(t, errors.Join(os.Chmod(path, 0o664), os.Symlink(path, link)))
	openFile, err := os.Open(path)
	requireNoError(t, err)
	defer openFile.Close()

	_, err = pricelist.UpdateFile(link, newBlock)
	requireNoError(t, err)
	assertOnlyFile(t, path, oldText+newBlock)
	if info, err := os.Stat(path); err != nil || info.Mode() != 0o664 {
		t.Errorf("the file is %v, %v, expected mode 0664", info, err)
	}
	if text, err := io.ReadAll(openFile); string(text) != oldText {
		t.Errorf("an earlier reader gets %q, %v, expected the old file", text, err)
	}
}
