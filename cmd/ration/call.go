package main

import (
	"context"
	"errors"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// This file has the commands that call the quota API: reserve, settle, refund, record and status.

type reserveCommand struct {
	User string `required:"" placeholder:"USER" help:"Whose call it is."`
	labelFlag
	requestIDFlag
	TTL    time.Duration `default:"10m" help:"How long the reservation stays open."`
	Wait   time.Duration `placeholder:"DURATION" help:"How long to wait for capacity, such as 30s, if held, busy or rate-limited."`
	Parent string        `placeholder:"ID" help:"Make the call one step of this open reservation."`
	metadataFlag
	usageFlags
	serverFlags
}

func (*reserveCommand) Help() string {
	return "The tokens are an estimate, which a limit on tokens or money needs. Close the reservation with settle or refund."
}

func (c *reserveCommand) Run(ctx context.Context, out *console) error {
	estimate, err := c.buildUsage()
	if err != nil {
		return err
	}
	c.Timeout += max(0, c.Wait)
	response, err := c.newQuotaClient().Reserve(ctx, &rationv1.ReserveRequest{
		User: c.User, Labels: c.Labels, Estimate: estimate, RequestId: c.getID(),
		Ttl: durationpb.New(c.TTL), Wait: durationpb.New(c.Wait), ParentId: c.Parent, Metadata: c.Metadata,
	})
	if err != nil {
		return c.addRetryAdvice(err)
	}
	out.printValue(response, func() {
		if response.GetGranted() {
			out.printLinef("Reserved %s until %s.", response.GetReservationId(), formatTime(response.GetExpiresAt()))
		} else {
			out.printLinef("Denied: %s", response.GetDenial().GetMessage())
		}
		out.printLimits(response.GetLimits()...)
	})
	if !response.GetGranted() {
		return exitCodeError(exitDenied)
	}
	return nil
}

type settleCommand struct {
	ID string `arg:"" help:"The reservation, as reserve printed it."`
	usageFlags
	serverFlags
}

func (*settleCommand) Help() string { return "With no usage given, the estimate is charged." }

func (c *settleCommand) Run(ctx context.Context, out *console) error {
	usage, err := c.buildUsage()
	if err != nil {
		return err
	}
	response, err := c.newQuotaClient().Settle(ctx, &rationv1.SettleRequest{ReservationId: c.ID, Usage: usage})
	return out.printResponse(response, err, func() {
		out.printLinef("Settled %s.", c.ID)
		out.printLimits(response.GetLimits()...)
	})
}

type refundCommand struct {
	ID string `arg:"" help:"The reservation, as reserve printed it."`
	serverFlags
}

func (c *refundCommand) Run(ctx context.Context, out *console) error {
	response, err := c.newQuotaClient().Refund(ctx, &rationv1.RefundRequest{ReservationId: c.ID})
	return out.printResponse(response, err, func() {
		out.printLinef("Refunded %s.", c.ID)
		out.printLimits(response.GetLimits()...)
	})
}

type recordCommand struct {
	User string `required:"" placeholder:"USER" help:"Whose usage it is."`
	labelFlag
	requestIDFlag
	At boundaryTime `placeholder:"TIME" help:"When the usage occurred, such as 2030-01-31T14:05. The default is now."`
	timezoneFlag
	metadataFlag
	usageFlags
	serverFlags
}

func (c *recordCommand) Run(ctx context.Context, out *console) error {
	usage, err := c.buildUsage()
	if err != nil {
		return err
	} else if usage == nil {
		return errors.New("the usage is missing: give --tokens, its parts or a provider's response")
	}
	c.resolveTimes(ctx, out, &c.serverFlags, &c.At.timeArgument)
	response, err := c.newQuotaClient().Record(ctx, &rationv1.RecordRequest{
		User: c.User, Labels: c.Labels, Usage: usage, RequestId: c.getID(), OccurredAt: c.At.at, Metadata: c.Metadata,
	})
	return out.printResponse(response, c.addRetryAdvice(err), func() {
		out.printLinef("Recorded %s.", c.ID)
		out.printLimits(response.GetLimits()...)
	})
}

type statusCommand struct {
	User string `required:"" placeholder:"USER" help:"Whose limits to show."`
	labelFlag
	serverFlags
}

func (c *statusCommand) Run(ctx context.Context, out *console) error {
	response, err := c.newQuotaClient().GetStatus(ctx, &rationv1.GetStatusRequest{User: c.User, Labels: c.Labels})
	return out.printResponse(response, err, func() { out.printLimits(response.GetLimits()...) })
}

func (c *console) printLimits(limits ...*rationv1.LimitStatus) {
	if len(limits) == 0 {
		c.printLinef("No limit applies.")
		return
	}
	rows := [][]string{{"LIMIT", "WINDOW", "UNIT", "USED", "RESERVED", "MAX", "REMAINING", "RESETS"}}
	for _, l := range limits {
		formatAmount := getUnit(l.GetUnit()).FormatAmount
		name, maximum, remaining := l.GetName(), formatAmount(l.GetMax()), formatAmount(l.GetRemaining())
		if l.GetUnlimited() {
			maximum, remaining = "unlimited", emptyCell
		}
		if l.GetMaxUnknown() {
			maximum, remaining = "by plan", emptyCell
		}
		if l.GetShadow() {
			name += " (shadow)"
		}
		rows = append(rows, []string{
			name, l.GetWindow(), l.GetUnit(), formatAmount(l.GetUsed()), formatAmount(l.GetReserved()),
			maximum, remaining, formatTime(l.GetResetsAt()),
		})
	}
	c.printTable(rows)
	for _, l := range limits {
		for _, credit := range l.GetCredits() {
			expiry := "never expires"
			if credit.GetUntil() != nil {
				expiry = "expires " + formatTime(credit.GetUntil())
			}
			c.printLinef("Credit %s on %s has %s left, and %s.", credit.GetId(), l.GetName(), getUnit(l.GetUnit()).FormatAmount(credit.GetRemaining()), expiry)
		}
	}
}

// metadataFlag is --metadata, which may be repeated.
type metadataFlag struct {
	Metadata map[string]string `mapsep:"none" placeholder:"NAME=VALUE" help:"A value for the ledger only, such as trace=4bf92f35. Repeat for more."`
}

// labelFlag is --label, which may be repeated.
type labelFlag struct {
	Labels map[string]string `name:"label" mapsep:"none" placeholder:"NAME=VALUE" help:"${label=A label of the call, such as plan=pro}. Repeat for more."`
}
