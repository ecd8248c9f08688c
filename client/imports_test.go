package client_test

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

// The linter checks only direct imports, but an application also links the indirect ones.
func TestTheClientLinksOnlyGRPCAndProtobuf(t *testing.T) {
	t.Parallel()
	listModules := func(packages ...string) []string {
		args := append([]string{"list", "-deps", "-f", "{{with .Module}}{{.Path}}{{end}}"}, packages...)
		output, err := exec.CommandContext(t.Context(), "go", args...).Output()
		requireNoError(t, err)
		return slices.Compact(slices.Sorted(strings.FieldsSeq(string(output))))
	}
	expected := append(listModules("google.golang.org/grpc", "google.golang.org/protobuf/proto"), "github.com/ration/ration")
	slices.Sort(expected)
	if actual := listModules(".", "./clienttest"); !slices.Equal(actual, expected) {
		t.Errorf("the client links %v, expected %v", actual, expected)
	}
}
