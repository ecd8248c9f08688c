// Package preflight checks an operator's change against the stored state and the
// recent traffic, to catch what is valid but unlikely to be meant: a policy that
// turns calls into errors or discards credit, a wildcard where none is supported,
// or a pause that matches nothing.
//
// The checks take no locks and run outside the transaction of the change, so a
// slow check delays neither calls nor another operator's pause.
package preflight

import (
	"fmt"
	"strings"
)

// maxFindings bounds each list of findings. An error message travels in an HTTP/2
// trailer, which gRPC clients limit to as little as 8 KiB.
const maxFindings = 10

// truncateFindings replaces the findings after the first maxFindings with their count.
func truncateFindings(findings []string) []string {
	if len(findings) <= maxFindings {
		return findings
	}
	return append(findings[:maxFindings:maxFindings], fmt.Sprintf("and %d more", len(findings)-maxFindings))
}

// formatSuggestion names the first candidate that differs from text only in letter
// case or surrounding white space. It returns "" if there is none.
func formatSuggestion(text string, candidates []string) string {
	for _, candidate := range candidates {
		if strings.EqualFold(strings.TrimSpace(text), strings.TrimSpace(candidate)) {
			return fmt.Sprintf(": did you mean %q?", candidate)
		}
	}
	return ""
}
