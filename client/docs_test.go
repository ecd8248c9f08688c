package client_test

import (
	"os"
	"regexp"
	"strings"
	"testing"
)

func TestDocumentationSnippetsMatchExamples(t *testing.T) {
	readText := func(path string) string {
		text, err := os.ReadFile(path)
		requireNoError(t, err)
		return strings.Join(strings.Fields(string(text)), " ")
	}
	examples := readText("example_test.go") + readText("clienttest/example_test.go")
	snippets := regexp.MustCompile("```go (.*?) ```").FindAllStringSubmatch(readText("../docs/client.md")+readText("../README.md"), -1)
	if len(snippets) == 0 {
		t.Fatal("the manual has no snippets")
	}
	for _, snippet := range snippets {
		if !strings.Contains(examples, snippet[1]) {
			t.Errorf("no example has: %s", snippet[1])
		}
	}
}
