package demo

import (
	"context"
	_ "embed"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/quota"
)

//go:embed policy.yaml
var policyYAML string

const nanoUSDPerDollar = 1_000_000_000

// script is what happens beside the ordinary traffic. progress is the elapsed part of the period.
var script = []struct {
	progress float64
	run      func(*generator, context.Context) error
}{
	{0, (*generator).applyFirstPolicy},
	{0, (*generator).createAccounts},
	{0.3, (*generator).applySecondPolicy},
	{0.5, (*generator).grantCredit},
	{0.6, (*generator).overrideMaximum},
	{0.8, (*generator).correctCharge},
	{0.95, (*generator).pauseFeature},
	{0.98, (*generator).leaveReservationOpen},
	{1, (*generator).recordUnpricedUsage},
	{1, (*generator).exhaustLargeModel},
}

func (g *generator) applyFirstPolicy(ctx context.Context) error {
	_, err := g.Admin.ApplyPolicy(ctx, &rationv1.ApplyPolicyRequest{Yaml: strings.Replace(policyYAML, "pro: 20,", "pro: 15,", 1), Message: "Launch"})
	return err
}

func (g *generator) applySecondPolicy(ctx context.Context) error {
	_, err := g.Admin.ApplyPolicy(ctx, &rationv1.ApplyPolicyRequest{Yaml: policyYAML, Message: "Include $20 a seat in the pro plan"})
	return err
}

func (g *generator) createAccounts(ctx context.Context) error {
	for i, org := range organisations {
		request := &rationv1.SetAccountRequest{
			Account: org.id, Plan: &org.plan, Seats: new(int64(len(org.users))), Timezone: &org.timezone, Reason: "Signed up",
			BillingAnchor: new(g.end.AddDate(0, -2, 2+3*i).Format(time.DateOnly)),
		}
		if org.id == "northwind" {
			request.Maximums = []*rationv1.AccountMaximum{{Limit: "member", Value: &rationv1.AccountMaximum_Max{Max: 75 * nanoUSDPerDollar}}}
		}
		if _, err := g.Admin.SetAccount(ctx, request); err != nil {
			return err
		}
	}
	return nil
}

func (g *generator) grantCredit(ctx context.Context) error {
	for _, org := range []string{"acme", "kestrel-labs"} {
		_, err := g.Admin.Grant(ctx, &rationv1.GrantRequest{
			Counter: &rationv1.Counter{Limit: "included", Labels: map[string]string{"org": org}}, Amount: 50 * nanoUSDPerDollar,
			Expiry: &rationv1.GrantRequest_Until{Until: timestamppb.New(g.end.Truncate(day).Add(90 * day))}, RequestId: "payment-" + org, Reason: "Bought credit",
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (g *generator) overrideMaximum(ctx context.Context) error {
	_, err := g.Admin.Override(ctx, &rationv1.OverrideRequest{
		Counter: &rationv1.Counter{Limit: "daily-questions", User: "alice"}, Change: &rationv1.OverrideRequest_Max{Max: 500},
		Until: timestamppb.New(g.end.Truncate(day).Add(14 * day)), Reason: "She runs the pilot",
	})
	return err
}

func (g *generator) correctCharge(ctx context.Context) error {
	_, err := g.Admin.Correct(ctx, &rationv1.CorrectRequest{
		ReservationId: g.lastSettledID.String(), Reason: "The provider billed fewer tokens than it reported",
		Change: &rationv1.CorrectRequest_Usage{Usage: &rationv1.Usage{InputTokens: 2000, OutputTokens: 200}},
	})
	return err
}

func (g *generator) pauseFeature(ctx context.Context) error {
	_, err := g.Admin.Pause(ctx, &rationv1.PauseRequest{
		Selector: &rationv1.Selector{Labels: map[string]string{"org": "bluefin", "feature": "summary"}}, Reason: "Their script repeats each summary",
	})
	return err
}

// leaveReservationOpen makes a reservation whose holder has crashed.
func (g *generator) leaveReservationOpen(ctx context.Context) error {
	call := g.newReserve("acme", "alice", "atlas-medium")
	call.Actor, call.TTL = "worker", quota.MaxTTL
	_, err := g.runCalls(ctx, []*quota.Call{call})
	return err
}

func (g *generator) recordUnpricedUsage(ctx context.Context) error {
	var records []*quota.Call
	for _, user := range []string{"nadia", "oliver", "priya"} {
		call := g.newReserve("northwind", user, "atlas-preview")
		call.Op, call.Actor = quota.Record, "worker"
		records = append(records, call)
	}
	_, err := g.runCalls(ctx, records)
	return err
}

// exhaustLargeModel makes a rolling limit refuse alice.
func (g *generator) exhaustLargeModel(ctx context.Context) error {
	for range 12 {
		call := g.newReserve("acme", "alice", "atlas-large")
		call.Usage.Input = 50_000
		if err := g.reserveAndClose(ctx, []*quota.Call{call}); err != nil {
			return err
		}
	}
	return nil
}
