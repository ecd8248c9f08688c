package quotahttp_test

import (
	"os"
	"regexp"
	"strings"
	"testing"
)

func TestSnippetsInTheDocsAreExamples(t *testing.T) {
	readNormalizedFile := func(path string) string {
		text, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		return strings.Join(strings.Fields(string(text)), " ")
	}
	examples := readNormalizedFile("example_test.go") + readNormalizedFile("../quotagrpc/example_test.go")
	snippets := regexp.MustCompile("```go (.*?) ```").FindAllStringSubmatch(readNormalizedFile("../../docs/app.md"), -1)
	if len(snippets) == 0 {
		t.Fatal("found no snippets")
	}
	for _, snippet := range snippets {
		if !strings.Contains(examples, snippet[1]) {
			t.Errorf("no example has %s", snippet[1])
		}
	}
}
