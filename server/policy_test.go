package server_test

import (
	"fmt"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/policy"
)

// These tests cover a missing, invalid or changed policy.

func TestReserveFailsUntilAPolicyIsApplied(t *testing.T) {
	s := newScenario(t, "")
	s.assertReserveFails(alice, codes.FailedPrecondition, "ration policy apply")
	s.ApplyPolicy(buildDailyPolicy("requests", "1"))
	s.reserve(alice)
}

func TestInvalidWindowLengthIsRejectedAndTheOldPolicyStays(t *testing.T) {
	const text = "limits:\n  recent:\n    window: rolling %s\n    unit: requests\n    max: 1\n"
	s := newScenario(t, fmt.Sprintf(text, "1h"))
	for _, length := range []string{"0s", "-1h"} {
		_, err := s.NewAdminClient(0).ApplyPolicy(t.Context(), &rationv1.ApplyPolicyRequest{Yaml: fmt.Sprintf(text, length), Filename: "new.yaml"})
		if status.Code(err) != codes.InvalidArgument || !strings.Contains(err.Error(), "new.yaml:3: length `"+length+"`") {
			t.Errorf("rolling %s: got %v, expected INVALID_ARGUMENT with the line and the length", length, err)
		}
	}
	s.reserveAndSettle(1, newRequest("ada"))
	s.assertExhausted(newRequest("ada"), "recent")
}

func TestReapplyingAPolicyPreservesUsage(t *testing.T) {
	const (
		calls  = "  calls: {per: user, unit: requests, window: rolling 1h, max: 9}\n"
		tokens = "  tokens: {per: user, unit: tokens, window: day, max: 1000}\n"
	)
	s := newScenario(t, "limits:\n"+calls+tokens)
	ada := newRequest("ada").withTokens(100)
	s.reserveAndSettle(2, ada)
	open := s.reserve(ada)
	for _, limits := range []string{calls + tokens, tokens + calls, calls, tokens + calls} {
		s.ApplyPolicy("limits:\n" + limits)
	}
	s.requireNoError(open.Settle(t.Context(), client.Usage{Tokens: 50}))
	s.assertUsed(ada, "calls", 3)
	s.assertUsed(ada, "tokens", 250)
}

func TestCallWithTooManyLimitsIsRejected(t *testing.T) {
	// No single condition selects too many limits, so the policy is accepted.
	var limits strings.Builder
	for i := range policy.MaxLimitsPerCall + 1 {
		fmt.Fprintf(&limits, "\n  l%d: {when: {%c: x}, unit: requests, window: day, max: 5}", i, 'a'+i%2)
	}
	s := newScenario(t, buildDailyPolicy("requests", "5"))
	both := alice.withLabels("a", "x", "b", "x")
	held := s.reserve(both)
	s.ApplyPolicy("limits:" + limits.String())
	s.assertReserveFails(both, codes.FailedPrecondition, "more than 256 limits apply")
	s.requireNoError(held.Settle(t.Context(), client.Usage{}))
	s.reserveAndSettle(1, alice.withLabels("a", "x"))
}
