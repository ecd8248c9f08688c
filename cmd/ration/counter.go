package main

import (
	"context"
	"errors"
	"fmt"
	"strings"

	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// This file has the commands that change one counter: override, grant, revoke and adjust.

type overrideCommand struct {
	counterFlags
	Max   string       `placeholder:"N" help:"The maximum in the limit's unit (dollars for usd), or \"unlimited\"."`
	Until boundaryTime `placeholder:"TIME" help:"When the override expires, such as 2030-01-31: the start of that day. The default is never."`
	Clear bool         `help:"Go back to the policy's maximum."`
	timezoneFlag
	requestIDFlag
	operatorFlags
}

func (*overrideCommand) Help() string { return "Give either --max or --clear." }

func (c *overrideCommand) Validate() error {
	if c.Clear == (c.Max != "") {
		return errors.New("give either --max or --clear")
	}
	return nil
}

func (c *overrideCommand) Run(ctx context.Context, out *console) error {
	c.resolveTimes(ctx, out, &c.serverFlags, &c.Until.timeArgument)
	request := &rationv1.OverrideRequest{Counter: c.buildCounter(), Until: c.Until.at, RequestId: c.getID(), Reason: c.Reason, DryRun: c.DryRun}
	switch {
	case c.Clear:
		request.Change = &rationv1.OverrideRequest_Clear{Clear: true}
	case strings.EqualFold(c.Max, "unlimited"):
		request.Change = &rationv1.OverrideRequest_Unlimited{Unlimited: true}
	default:
		maximum, err := c.parseAmount(ctx, "--max", c.Max)
		if err != nil {
			return err
		}
		request.Change = &rationv1.OverrideRequest_Max{Max: maximum}
	}
	response, err := c.newAdminClient().Override(ctx, request)
	return out.printResponse(response, c.addRetryAdvice(err), func() {
		c.printDryRunNotice(out)
		scope := describeSelector(c.User, c.Labels)
		switch {
		case c.Clear && !response.GetChanged():
			out.printLinef("%s had no override for %s.", c.Limit, scope)
		case c.Clear:
			out.printLinef("%s follows the policy for %s.", c.Limit, scope)
		default:
			if request.GetUntil() != nil {
				scope += " until " + formatTime(request.GetUntil())
			}
			out.printLinef("%s", c.formatMaximum(response, scope))
		}
	})
}

// formatMaximum describes the new maximum. If grants add to it, it includes the remaining amount.
func (c *overrideCommand) formatMaximum(response *rationv1.OverrideResponse, scope string) string {
	limit := response.GetLimit()
	if response.GetGranted() == 0 || limit.GetUnlimited() {
		return fmt.Sprintf("%s is %s for %s.", c.Limit, c.Max, scope)
	}
	formatAmount := getUnit(limit.GetUnit()).FormatAmount
	return fmt.Sprintf("%s is %s plus %s granted for %s. %s is left.",
		c.Limit, c.Max, formatAmount(response.GetGranted()), scope, formatAmount(limit.GetRemaining()))
}

type grantCommand struct {
	counterFlags
	Amount string     `required:"" placeholder:"N" help:"How much to add, in the limit's unit (dollars for usd)."`
	Until  expiryTime `env:"-" placeholder:"TIME" help:"Make it credit, which outlives the window: until a time such as 2030-01-31 (the start of that day), or \"never\"."`
	timezoneFlag
	requestIDFlag
	operatorFlags
}

// expiryTime is a boundaryTime, or "never".
type expiryTime struct {
	boundaryTime
	isNever bool
}

func (t *expiryTime) UnmarshalText(text []byte) error {
	if t.isNever = strings.EqualFold(strings.TrimSpace(string(text)), "never"); t.isNever {
		return nil
	}
	return t.boundaryTime.UnmarshalText(text)
}

func (c *grantCommand) Run(ctx context.Context, out *console) error {
	amount, err := c.parseAmount(ctx, "--amount", c.Amount)
	if err != nil {
		return err
	}
	c.resolveTimes(ctx, out, &c.serverFlags, &c.Until.timeArgument)
	request := &rationv1.GrantRequest{Counter: c.buildCounter(), Amount: amount, RequestId: c.getID(), Reason: c.Reason, DryRun: c.DryRun}
	var description string
	switch {
	case c.Until.isNever:
		request.Expiry, description = &rationv1.GrantRequest_NeverExpires{NeverExpires: true}, " as credit that never expires"
	case c.Until.at != nil:
		request.Expiry, description = &rationv1.GrantRequest_Until{Until: c.Until.at}, " as credit until "+formatTime(c.Until.at)
	}
	response, err := c.newAdminClient().Grant(ctx, request)
	return out.printResponse(response, c.addRetryAdvice(err), func() {
		c.printChangef(out, "Granted %s to %s%s.", c.Amount, describeSelector(c.User, c.Labels), description)
		out.printLimits(response.GetLimit())
	})
}

type revokeCommand struct {
	counterFlags
	ID string `required:"" placeholder:"ID" help:"The --id of the grant."`
	operatorFlags
}

func (c *revokeCommand) Run(ctx context.Context, out *console) error {
	response, err := c.newAdminClient().Revoke(ctx, &rationv1.RevokeRequest{Counter: c.buildCounter(), Id: c.ID, Reason: c.Reason, DryRun: c.DryRun})
	return out.printResponse(response, err, func() {
		balance := getUnit(response.GetLimit().GetUnit()).FormatAmount(response.GetRevoked())
		c.printChangef(out, "Revoked %s of %s, which had %s left.", c.ID, describeSelector(c.User, c.Labels), balance)
		out.printLimits(response.GetLimit())
	})
}

type adjustCommand struct {
	counterFlags
	SetUsed string `required:"" placeholder:"N" help:"The new usage, in the limit's unit (dollars for usd)."`
	requestIDFlag
	operatorFlags
}

func (c *adjustCommand) Run(ctx context.Context, out *console) error {
	used, err := c.parseAmount(ctx, "--set-used", c.SetUsed)
	if err != nil {
		return err
	}
	response, err := c.newAdminClient().Adjust(ctx, &rationv1.AdjustRequest{
		Counter: c.buildCounter(), Used: &used, RequestId: c.getID(), Reason: c.Reason, DryRun: c.DryRun,
	})
	return out.printResponse(response, c.addRetryAdvice(err), func() {
		c.printChangef(out, "Set usage to %s for %s.", c.SetUsed, describeSelector(c.User, c.Labels))
		out.printLimits(response.GetLimit())
	})
}

// operatorFlags are --reason and --dry-run.
type operatorFlags struct {
	Reason string `placeholder:"TEXT" help:"Why, for the history."`
	DryRun bool   `help:"Show the effect, and change nothing."`
}

// printChangef prints what a command has done, or in a dry run would have.
func (f *operatorFlags) printChangef(out *console, format string, args ...any) {
	f.printDryRunNotice(out)
	out.printLinef(format, args...)
}

func (f *operatorFlags) printDryRunNotice(out *console) {
	if f.DryRun {
		out.printLinef("This is a dry run, and nothing has changed.")
	}
}

// counterFlags identify one counter on a server.
type counterFlags struct {
	Limit     string `required:"" placeholder:"NAME" help:"The limit's name in the policy."`
	User      string `placeholder:"USER" help:"The user, if the limit counts per user."`
	labelFlag `set:"label=A label that the limit counts per, such as tenant=acme"`
	literalFlag
	serverFlags
}

// literalFlag is --literal.
type literalFlag struct {
	Literal bool `help:"Accept a \"*\" in --user or --label as that character. It is never a wildcard."`
}

func (f *counterFlags) buildCounter() *rationv1.Counter {
	return &rationv1.Counter{Limit: f.Limit, User: f.User, Labels: f.Labels, Literal: f.Literal}
}

// parseAmount parses text, the value of flag, in the limit's unit. It fetches the unit from
// the server, because "5" is either five tokens or five billion nano-dollars.
func (f *counterFlags) parseAmount(ctx context.Context, flag, text string) (int64, error) {
	current, err := f.newAdminClient().GetPolicy(ctx, &rationv1.GetPolicyRequest{})
	if err != nil {
		return 0, err
	}
	unit, ok := current.GetUnits()[f.Limit]
	if !ok {
		return 0, fmt.Errorf("--limit %q is not in the policy: see `ration policy show`", f.Limit)
	}
	amount, err := getUnit(unit).ParseAmount(text)
	if err != nil {
		return 0, fmt.Errorf("%s: %w", flag, err)
	}
	return amount, nil
}
