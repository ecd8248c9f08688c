package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quotaheader"
	"github.com/ration/ration/internal/usd"
)

// This file has the commands that print reports: top and explain.

type topCommand struct {
	By          string        `placeholder:"LABEL" help:"What to rank: user, or a label such as tenant. The default is user, or model with --user."`
	User        string        `placeholder:"USER" help:"Rank only the charges of this user."`
	Window      string        `placeholder:"WINDOW" help:"The UTC day or month. The default is month."`
	At          inclusiveTime `placeholder:"TIME" help:"Any time in that day or month, such as 2030-01-31. The default is now."`
	Since       boundaryTime  `placeholder:"TIME" help:"Start with this UTC day instead, such as 2030-01-15. The ranking still ends with that day or month."`
	Unit        string        `placeholder:"UNIT" help:"Rank by usd, tokens or requests. The default is the first of these that was charged."`
	Count       int32         `default:"10" placeholder:"N" help:"How many to show, from 1 to 1000. The default is 10."`
	accountFlag `set:"account=Rank this account's users or models, in its billing window that contains --at."`
	Limit       string `placeholder:"LIMIT" help:"With --account: the limit whose window and price to show."`
	timezoneFlag
	serverFlags
}

func (c *topCommand) Run(ctx context.Context, out *console) error {
	// A date names a UTC day or month in any zone, because the rollups are by UTC day and month.
	for _, argument := range []*timeArgument{&c.At.timeArgument, &c.Since.timeArgument} {
		if !argument.isDate || c.Account != nil {
			argument.resolveInZone(c.Timezone.location)
		}
	}
	response, err := c.newAdminClient().Top(ctx, &rationv1.TopRequest{
		By: c.By, User: c.User, Window: c.Window, At: c.At.at, Since: c.Since.at, Unit: c.Unit, Count: c.Count,
		Account: c.getAccount(), Limit: c.Limit,
	})
	if err != nil {
		return err
	}
	out.printValue(response, func() {
		c.printRanking(response, out)
		out.printUnpricedUsage(response.GetUnpriced())
		out.printRollupLag(response.GetBehind())
	})
	if response.GetLimit() == "" {
		c.warnAboutOtherZones(ctx, out, response.GetStart().AsTime(), response.GetEnd().AsTime())
	}
	return nil
}

// warnAboutOtherZones warns if start and end are not midnight in --timezone or, without that
// flag, in each time zone of the policy.
func (c *topCommand) warnAboutOtherZones(ctx context.Context, out *console, start, end time.Time) {
	zones := []*time.Location{c.Timezone.location}
	if c.Timezone.location == nil {
		zones = fetchPolicyZones(ctx, &c.serverFlags)
	}
	for _, zone := range zones {
		_, startOffset := start.In(zone).Zone()
		_, endOffset := end.In(zone).Zone()
		if startOffset != 0 || endOffset != 0 {
			out.getStderr().printLinef(
				"top ranks UTC days and months, which differ from those in %[1]s. For those, use `ration export --timezone %[1]s`.", zone)
		}
	}
}

func (c *topCommand) printRanking(response *rationv1.TopResponse, out *console) {
	period := fmt.Sprintf("from %s to %s", formatTime(response.GetStart()), formatTime(response.GetEnd()))
	if c.Account != nil {
		period = fmt.Sprintf("in account %q %s", c.getAccount(), period)
	}
	if c.User != "" {
		period = fmt.Sprintf("for %q %s", c.User, period)
	}
	by := response.GetBy()
	switch {
	case len(response.GetSpenders()) > 0:
	case by != "user" && c.Account == nil && len(response.GetLabels()) > 0:
		out.printLinef("No call with the label %q was charged %s. Try --by %s.", by, period, strings.Join(response.GetLabels(), ", "))
		return
	default:
		out.printLinef("Nothing to rank by %s %s.", by, period)
		return
	}
	out.printLinef("By %s, %s.", response.GetUnit(), period)
	rows := [][]string{slices.Concat([]string{strings.ToUpper(by)}, listSpendHeadings(response.GetTotal()), []string{"SHARE"})}
	for _, s := range response.GetSpenders() {
		share := emptyCell
		if total := getAmount(response.GetUnit(), response.GetTotal()); total > 0 {
			share = fmt.Sprintf("%.1f%%", 100*float64(getAmount(response.GetUnit(), s.GetSpend()))/float64(total))
		}
		rows = append(rows, slices.Concat([]string{s.GetValue()}, formatSpendCells(s.GetSpend()), []string{share}))
	}
	out.printTable(append(rows, slices.Concat([]string{"(all calls)"}, formatSpendCells(response.GetTotal()))))
}

func (c *console) printUnpricedUsage(unpriced []*rationv1.UnpricedUsage) {
	if len(unpriced) == 0 {
		return
	}
	c.printLinef("")
	c.printLinef("The costs omit this usage, which had no price:")
	rows := [][]string{{"MODEL", "NO PRICE FOR", "TOKENS", "REQUESTS"}}
	for _, u := range unpriced {
		missing := "tokens"
		if u.GetItem() != "" {
			missing = "per_item." + u.GetItem()
		}
		rows = append(rows, []string{cmp.Or(u.GetModel(), emptyCell), missing, strconv.FormatInt(u.GetTokens(), 10), strconv.FormatInt(u.GetRequests(), 10)})
	}
	c.printTable(rows)
}

func getAmount(unit string, s *rationv1.Spend) int64 {
	switch unit {
	case policy.USD.String():
		return s.GetCostNanousd()
	case policy.Tokens.String():
		return s.GetTokens()
	}
	return s.GetRequests()
}

type explainCommand struct {
	User        string `placeholder:"USER" help:"Whose refusals to explain."`
	accountFlag `set:"account=Explain this account's refusals, and its billing window that contains --at."`
	At          inclusiveTime `placeholder:"TIME" help:"Show the refusals up to this time, such as 2030-01-31T14:05. The default is now."`
	timezoneFlag
	serverFlags
}

func (c *explainCommand) Validate() error {
	if c.User == "" && c.Account == nil {
		return errors.New("give --user or --account")
	}
	return nil
}

func (c *explainCommand) Run(ctx context.Context, out *console) error {
	c.resolveTimes(ctx, out, &c.serverFlags, &c.At.timeArgument)
	response, err := c.newAdminClient().Explain(ctx, &rationv1.ExplainRequest{User: c.User, Account: c.getAccount(), At: c.At.at})
	return out.printResponse(response, err, func() {
		if len(response.GetRefusals()) == 0 {
			out.printLinef("No refusal of %q is on record. They are kept for 30 days.", cmp.Or(c.User, c.getAccount()))
		} else {
			out.printLinef("Refusals of %q, latest first:", cmp.Or(c.User, c.getAccount()))
			out.printRefusals(response.GetRefusals(), c.User == "")
		}
		if s := response.GetBeforeRefusal(); s != nil {
			out.printSpending("Spent in the window of "+s.GetLimit(), s)
		} else {
			out.printSpending("Spent", response.GetMonth())
		}
		if len(response.GetLimits()) > 0 {
			out.writeText("\nNow:\n")
			out.printLimits(response.GetLimits()...)
		}
		if len(response.GetPauses()) > 0 {
			out.writeText("\n")
			out.printPauses(response.GetPauses())
		}
		out.printRollupLag(response.GetBehind())
	})
}

func (c *console) printRefusals(refusals []*rationv1.Refusal, showsUsers bool) {
	rows := [][]string{{"TIME", "USER", "CALLS", "REASON", "LIMIT", "UNIT", "ASKED", "USED", "RESERVED", "MAX", "COUNTER", "RETRY AT"}}
	for _, r := range refusals {
		reason := quotaheader.FormatReason(r.GetReason())
		name, formatAmount := r.GetLimit(), getUnit(r.GetUnit()).FormatAmount
		if r.GetShadow() {
			name += " (shadow: let through)"
		}
		counter := map[string]string{}
		if maps.Copy(counter, r.GetCounter().GetLabels()); r.GetCounter().GetUser() != "" {
			counter["user"] = r.GetCounter().GetUser()
		}
		limitCells := []string{
			name, r.GetUnit(), formatAmount(r.GetCost()), formatAmount(r.GetUsed()), formatAmount(r.GetReserved()), formatAmount(r.GetMax()),
			formatPairs(counter), formatTime(r.GetRetryAt()),
		}
		if r.GetLimit() == "" {
			limitCells = slices.Repeat([]string{emptyCell}, len(limitCells))
		}
		rows = append(rows, append([]string{formatTime(r.GetAt()), cmp.Or(r.GetUser(), emptyCell), strconv.FormatInt(r.GetCount(), 10), reason}, limitCells...))
	}
	for i := 0; i < len(rows) && !showsUsers; i++ {
		rows[i] = slices.Delete(rows[i], 1, 2)
	}
	c.printTable(rows)
}

func (c *console) printSpending(title string, s *rationv1.Spending) {
	if s.GetPartial() {
		title += " (earlier hours left out)"
	}
	c.writeText("\n")
	c.printLinef("%s, from %s to %s:", title, formatTime(s.GetStart()), formatTime(s.GetEnd()))
	rows := [][]string{append([]string{"ON"}, listSpendHeadings(s.GetTotal())...), append([]string{"(all calls)"}, formatSpendCells(s.GetTotal())...)}
	for _, l := range s.GetLabels() {
		rows = append(rows, append([]string{l.GetBy() + "=" + l.GetValue()}, formatSpendCells(l.GetSpend())...))
	}
	c.printTable(rows)
}

func listSpendHeadings(total *rationv1.Spend) []string {
	if total != nil && total.PriceNanousd != nil {
		return []string{"PRICE", "COST", "TOKENS", "REQUESTS"}
	}
	return []string{"USD", "TOKENS", "REQUESTS"}
}

func formatSpendCells(s *rationv1.Spend) []string {
	cells := []string{usd.FormatDecimal(s.GetCostNanousd()), strconv.FormatInt(s.GetTokens(), 10), strconv.FormatInt(s.GetRequests(), 10)}
	if s != nil && s.PriceNanousd != nil {
		return slices.Insert(cells, 0, usd.FormatDecimal(s.GetPriceNanousd()))
	}
	return cells
}

// printRollupLag prints how far a report lags behind the charges, unless lag is nil.
func (c *console) printRollupLag(lag *durationpb.Duration) {
	if lag != nil {
		c.printLinef("The service is busy: the charges of the last %s are not counted yet.", (lag.AsDuration() + time.Second).Truncate(time.Second))
	}
}
