package main

import (
	"context"
	"fmt"

	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// This file has the commands that maintain the history: audit and prune.

type auditCommand struct {
	Repair bool `help:"Set each counter that differs to what its history adds up to. Exits 0 if nothing is left wrong."`
	serverFlags
}

func (*auditCommand) Help() string {
	return "It is safe while calls go on. With --json, each finding is a line, and the summary is the last."
}

func (c *auditCommand) Run(ctx context.Context, out *console) error {
	stream, err := c.newAdminClient().Audit(ctx, &rationv1.AuditRequest{Repair: c.Repair})
	if err != nil {
		return err
	}
	var hasFailed bool
	err = receiveStream(&c.serverFlags, out, stream, func(message *rationv1.AuditResponse) {
		summary := message.GetSummary()
		hasFailed = summary.GetDrifted()+summary.GetDamaged() > 0
		out.printValue(message, func() {
			if summary.GetRepaired() > 0 {
				out.printLinef("Made %s.", formatCount(summary.GetRepaired(), "repair"))
			}
			out.printLinef("%s", describeAudit(message))
			if summary.GetDrifted() > 0 && !c.Repair {
				out.printLinef("To set the counters from the history, run `ration audit --repair`.")
			}
		})
	})
	if err == nil && hasFailed {
		return exitCodeError(exitFailed)
	}
	return err
}

func describeAudit(message *rationv1.AuditResponse) string {
	if d := message.GetDamage(); d != nil {
		return fmt.Sprintf("Reservation %s, step %d: %s.", d.GetReservationId(), d.GetStep(), d.GetProblem())
	}
	if d := message.GetDrift(); d.GetRepaired() {
		return describeDrift(d) + " Repaired."
	} else if d != nil {
		return describeDrift(d)
	}
	s := message.GetSummary()
	checked := fmt.Sprintf("Checked %s against %s of history", formatCount(s.GetCounters(), "counter"), formatCount(s.GetSteps(), "step"))
	if s.GetDrifted()+s.GetDamaged() == 0 {
		return checked + ": all agree."
	}
	return fmt.Sprintf("%s: FAILED, with %s and %s.", checked, formatCount(s.GetDrifted(), "drifted counter"), formatCount(s.GetDamaged(), "damaged reservation"))
}

func describeDrift(d *rationv1.Drift) string {
	counter := "Counter " + d.GetLimit()
	if d.GetCredit() != "" {
		counter = fmt.Sprintf("Credit %q on %s", d.GetCredit(), d.GetLimit())
	}
	if d.GetSubject() != "" {
		counter += fmt.Sprintf(" of %q", d.GetSubject())
	}
	if d.GetWindowStart() != nil {
		counter += " from " + formatTime(d.GetWindowStart())
	}
	if d.GetLapsesAt() != nil {
		counter += ", in the part that expires at " + formatTime(d.GetLapsesAt())
	}
	switch d.GetFigure() {
	case "encoding":
		return counter + ": its row cannot be decoded."
	case "expiry":
		return counter + ": its expiry or revocation is not that of the history."
	}
	formatAmount := getUnit(d.GetUnit()).FormatAmount
	if d.GetMissing() {
		return fmt.Sprintf("%s: has no row, but the history has %s %s %s.", counter, formatAmount(d.GetExpected()), d.GetUnit(), d.GetFigure())
	}
	return fmt.Sprintf("%s: has %s %s %s, but the history has %s.", counter, formatAmount(d.GetStored()), d.GetUnit(), d.GetFigure(), formatAmount(d.GetExpected()))
}

type pruneCommand struct {
	Before boundaryTime `required:"" placeholder:"TIME" help:"Delete what had ended by this time, such as 2030-01-31: the start of that day."`
	timezoneFlag
	DryRun bool `help:"Count what would be deleted, and delete nothing."`
	serverFlags
}

func (*pruneCommand) Help() string {
	return "Live counters and open reservations are never changed. What is deleted can no longer be exported, " +
		"and its request ids count as new, except those of grants and adjustments. It is safe to interrupt, and to run again."
}

func (c *pruneCommand) Run(ctx context.Context, out *console) error {
	c.resolveTimes(ctx, out, &c.serverFlags, &c.Before.timeArgument)
	stream, err := c.newAdminClient().Prune(ctx, &rationv1.PruneRequest{Before: c.Before.at, DryRun: c.DryRun})
	if err != nil {
		return err
	}
	return receiveStream(&c.serverFlags, out, stream, func(message *rationv1.PruneResponse) {
		s := message.GetSummary()
		out.printValue(s, func() {
			verb := "Deleted"
			if c.DryRun {
				verb = "Would delete"
			}
			out.printLinef("%s %s, %s and %s from before %s.", verb, formatCount(s.GetReservations(), "reservation"),
				formatCount(s.GetCounters(), "counter"), formatCount(s.GetOtherRows(), "other row"), formatTime(s.GetBefore()))
			if s.GetBefore().AsTime().Unix() < c.Before.at.GetSeconds() {
				out.printLinef("The last 10 minutes are always kept.")
			}
			if n := s.GetKeptDamaged(); n > 0 {
				out.printLinef("Kept %s: see `ration audit`.", formatCount(n, "damaged reservation"))
			}
		})
	})
}
