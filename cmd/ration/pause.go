package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	rationv1 "github.com/ration/ration/gen/ration/v1"
)

type pauseCommand struct {
	selectorFlags
	literalFlag
	requestIDFlag
	operatorFlags
}

func (*pauseCommand) Help() string {
	return "With no --user or --label, it pauses everyone. Every replica obeys within a second. " +
		"Open reservations can still be settled and refunded."
}

func (c *pauseCommand) Run(ctx context.Context, out *console) error {
	response, err := c.newAdminClient().Pause(ctx, &rationv1.PauseRequest{
		Selector: c.buildSelector(), Literal: c.Literal, RequestId: c.getID(), Reason: c.Reason, DryRun: c.DryRun,
	})
	return out.printResponse(response, c.addRetryAdvice(err), func() {
		c.printDryRunNotice(out)
		out.printPauses(response.GetPauses())
		out.printWarnings(response.GetWarnings())
	})
}

type resumeCommand struct {
	selectorFlags
	requestIDFlag
	operatorFlags
}

func (c *resumeCommand) Run(ctx context.Context, out *console) error {
	response, err := c.newAdminClient().Resume(ctx, &rationv1.ResumeRequest{
		Selector: c.buildSelector(), RequestId: c.getID(), Reason: c.Reason, DryRun: c.DryRun,
	})
	return out.printResponse(response, c.addRetryAdvice(err), func() {
		c.printDryRunNotice(out)
		scope := describeSelector(getOrZero(c.User), c.Labels)
		if response.GetLifted() {
			out.printLinef("Lifted the pause for %s.", scope)
		} else {
			out.printLinef("No pause was set for %s.", scope)
		}
		out.printPauses(response.GetPauses())
	})
}

func (c *console) printPauses(pauses []*rationv1.Selector) {
	if len(pauses) == 0 {
		c.printLinef("Nothing is paused.")
	}
	for _, p := range pauses {
		c.printLinef("Paused for %s.", describeSelector(p.GetUser(), p.GetLabels()))
	}
}

// selectorFlags select calls by user and labels. With no flags, they select every call.
type selectorFlags struct {
	User      *string `placeholder:"USER" help:"Only this user's calls."`
	labelFlag `set:"label=Only calls with this label, such as tenant=acme"`
	serverFlags
}

// Validate rejects an empty --user, so that an unset shell variable does not select every user.
func (f *selectorFlags) Validate() error {
	if f.User != nil && *f.User == "" {
		return errors.New("--user is empty: name a user, or leave it out to mean everyone")
	}
	return nil
}

func (f *selectorFlags) buildSelector() *rationv1.Selector {
	return &rationv1.Selector{User: getOrZero(f.User), Labels: f.Labels}
}

func describeSelector(user string, labels map[string]string) string {
	var parts []string
	if user != "" {
		parts = append(parts, fmt.Sprintf("user %q", user))
	}
	for _, name := range slices.Sorted(maps.Keys(labels)) {
		parts = append(parts, fmt.Sprintf("%s=%q", name, labels[name]))
	}
	if parts == nil {
		return "everyone"
	}
	return strings.Join(parts, ", ")
}
