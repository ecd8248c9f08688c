// Package docs_test checks the links of the manual. Its commands and snippets are
// run by the tests of the packages that they use.
package docs_test

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	repository = os.DirFS("..")

	codeBlockPattern   = regexp.MustCompile("(?s)```.*?```")
	linkPattern        = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	headingPattern     = regexp.MustCompile(`(?m)^#+ (.*)$`)
	punctuationPattern = regexp.MustCompile(`[^\pL\pN _-]`)
)

func TestEveryLinkResolves(t *testing.T) {
	linkCount := 0
	for _, page := range listPages(t) {
		for _, match := range linkPattern.FindAllStringSubmatch(readWithoutCodeBlocks(t, page), -1) {
			if !strings.Contains(match[1], "://") {
				linkCount++
				assertLinkResolves(t, page, match[1])
			}
		}
	}
	if linkCount == 0 {
		t.Fatal("found no links")
	}
}

func assertLinkResolves(t *testing.T, page, target string) {
	t.Helper()
	name, anchor, hasAnchor := strings.Cut(target, "#")
	file := page
	if name != "" {
		file = path.Join(path.Dir(page), name)
	}
	if _, err := fs.Stat(repository, file); err != nil {
		t.Errorf("%s links to %s: %v", page, target, err)
	} else if hasAnchor && !slices.Contains(listAnchors(t, file), anchor) {
		t.Errorf("%s links to %s, and there is no such heading", page, target)
	}
}

// listPages returns the Markdown files outside hidden directories, where ration dev keeps its data.
func listPages(t *testing.T) (names []string) {
	t.Helper()
	err := fs.WalkDir(repository, ".", func(name string, entry fs.DirEntry, err error) error {
		if name == "node_modules" {
			return fs.SkipDir
		}
		if err == nil && entry.IsDir() && name != "." && strings.HasPrefix(entry.Name(), ".") {
			return fs.SkipDir
		}
		if path.Ext(name) == ".md" {
			names = append(names, name)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return names
}

// listAnchors returns the anchors that GitHub generates for the headings of page.
func listAnchors(t *testing.T, page string) (names []string) {
	t.Helper()
	for _, match := range headingPattern.FindAllStringSubmatch(readWithoutCodeBlocks(t, page), -1) {
		names = append(names, strings.ReplaceAll(punctuationPattern.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-"))
	}
	return names
}

func readWithoutCodeBlocks(t *testing.T, page string) string {
	t.Helper()
	text, err := fs.ReadFile(repository, page)
	if err != nil {
		t.Fatal(err)
	}
	return codeBlockPattern.ReplaceAllString(string(text), "")
}
