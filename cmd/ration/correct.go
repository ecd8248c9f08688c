package main

import (
	"context"
	"errors"

	rationv1 "github.com/ration/ration/gen/ration/v1"
)

type correctCommand struct {
	Reservation string `arg:"" help:"The reservation or record, as the ledger names it."`
	Void        bool   `help:"Charge nothing."`
	usageFlags
	requestIDFlag
	operatorFlags
	serverFlags
}

func (*correctCommand) Help() string {
	return "Give --reason, and either all that the call used or --void. The original prices and markup apply."
}

func (c *correctCommand) Run(ctx context.Context, out *console) error {
	request := &rationv1.CorrectRequest{ReservationId: c.Reservation, Reason: c.Reason, RequestId: c.getID(), DryRun: c.DryRun}
	switch usage, err := c.buildUsage(); {
	case err != nil:
		return err
	case c.Void == (usage != nil):
		return errors.New("give either the call's usage, such as --tokens, or --void")
	case c.Void:
		request.Change = &rationv1.CorrectRequest_Void{Void: true}
	default:
		request.Change = &rationv1.CorrectRequest_Usage{Usage: usage}
	}
	response, err := c.newAdminClient().Correct(ctx, request)
	return out.printResponse(response, c.addRetryAdvice(err), func() {
		c.printChangef(out, "Corrected %s.", c.Reservation)
		out.printReservation(response.GetReservation())
		out.printLimits(response.GetLimits()...)
	})
}
