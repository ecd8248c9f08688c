package store

import (
	"encoding/json"
	"maps"
	"math/rand/v2"
	"strings"
	"testing"
)

func TestPlainLabelsDecodeAsJSONDoes(t *testing.T) {
	t.Parallel()
	random := rand.New(rand.NewPCG(1, 2))
	fragments := []string{`{"`, `":"`, `","`, `"}`, `"`, `}`, `a`, `é`, `\"`, `\\`, "\n", "\xff", " "}
	var plainCount int
	for range 20_000 {
		parts := []string{`{"`, "a", `":"`, "b", `","`, "c", `":"`, "", `"}`, ""}
		for range random.IntN(3) {
			parts[random.IntN(len(parts))] = fragments[random.IntN(len(fragments))]
		}
		text := strings.Join(parts, "")
		if actual, isPlain := splitPlainLabels(text); isPlain {
			plainCount++
			var expected map[string]string
			if err := json.Unmarshal([]byte(text), &expected); err != nil || !maps.Equal(actual, expected) {
				t.Fatalf("%q gave %q, but json.Unmarshal gives %q and %v", text, actual, expected, err)
			}
		}
	}
	if plainCount < 5000 {
		t.Errorf("only %d texts were plain", plainCount)
	}
}
