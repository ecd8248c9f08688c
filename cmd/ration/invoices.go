package main

import (
	"cmp"
	"context"
	"encoding/csv"
	"errors"
	"slices"
	"strconv"
	"strings"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/usd"
)

// This file has the commands that list by customer: invoices and usage.

// accountFlag is --account. It is a pointer, so that an unset shell variable does not select every account.
type accountFlag struct {
	Account *accountID `placeholder:"ACCOUNT" help:"${account=Only this account.}"`
}

func (f *accountFlag) getAccount() string { return string(getOrZero(f.Account)) }

type accountID string

func (id *accountID) UnmarshalText(text []byte) error {
	if *id = accountID(text); len(text) == 0 {
		return errors.New("is empty: name an account, or leave the flag out")
	}
	return nil
}

type invoicesCommand struct {
	accountFlag
	Limit string        `placeholder:"LIMIT" help:"A limit with a billing window. The default prefers usd, a markup, and one counter for each account."`
	At    inclusiveTime `placeholder:"TIME" help:"The windows that contain this time, such as 2030-01-31. The default is now."`
	Since boundaryTime  `placeholder:"TIME" help:"In place of --at: the windows that ended after this time, such as 2030-01."`
	Until boundaryTime  `placeholder:"TIME" help:"In place of --at: the windows that had ended by this time. With --since, the default is now."`
	CSV   bool          `name:"csv" help:"Print CSV in place of a table."`
	timezoneFlag
	serverFlags
}

func (*invoicesCommand) Help() string {
	return "The price has the markup, and no adjustments or open reservations. --json prints JSON Lines, one invoice on each."
}

func (c *invoicesCommand) Run(ctx context.Context, out *console) error {
	c.resolveTimes(ctx, out, &c.serverFlags, &c.At.timeArgument, &c.Since.timeArgument, &c.Until.timeArgument)
	request := &rationv1.ListInvoicesRequest{Account: c.getAccount(), Limit: c.Limit, At: c.At.at, PageSize: maxListPageSize}
	if c.Since.at != nil || c.Until.at != nil {
		request.Ended = &rationv1.TimeRange{Since: c.Since.at, Until: c.Until.at}
	}
	switch {
	case request.GetAt() != nil && request.GetEnded() != nil:
		return errors.New("--at cannot be combined with --since or --until")
	case c.CSV && out.isJSON:
		return errors.New("--csv cannot be combined with --json")
	}
	// Nothing is printed before the last page, so that an error does not leave a plausible part of a bill.
	var (
		invoices []*rationv1.Invoice
		limit    string
	)
	for client := c.newAdminClient(); limit == "" || request.GetPageToken() != ""; {
		page, err := client.ListInvoices(ctx, request)
		if err != nil {
			return err
		}
		invoices, limit = append(invoices, page.GetInvoices()...), page.GetLimit()
		request.Limit, request.PageToken = limit, page.GetNextPageToken()
	}
	c.printInvoices(out, limit, invoices)
	return nil
}

// maxListPageSize is the largest page of ListInvoices and ListUsage.
const maxListPageSize = 1000

var invoiceColumns = strings.Fields("account window_start window_end requests cost_usd price margin_usd allowance credit overage reserved limit_name unit")

func (c *invoicesCommand) printInvoices(out *console, limit string, invoices []*rationv1.Invoice) {
	switch {
	case out.isJSON:
		for _, invoice := range invoices {
			out.printValue(invoice, nil)
		}
	case c.CSV:
		table := csv.NewWriter(out.stdout)
		_ = table.Write(invoiceColumns) // Error returns the first failure.
		for _, invoice := range invoices {
			_ = table.Write(append(formatInvoiceCells(invoice, formatTextCell(invoice.GetAccount()), ""), formatTextCell(limit), invoice.GetUnit()))
		}
		table.Flush()
		out.err = cmp.Or(out.err, table.Error())
	case len(invoices) == 0:
		out.printLinef("No account was charged on the limit %q in such a window.", limit)
	default:
		out.printLinef("On the limit %q, in %s:", limit, invoices[0].GetUnit())
		rows := [][]string{strings.Fields("ACCOUNT FROM TO REQUESTS COST PRICE MARGIN ALLOWANCE CREDIT OVERAGE RESERVED")}
		for _, invoice := range invoices {
			rows = append(rows, formatInvoiceCells(invoice, invoice.GetAccount(), emptyCell))
		}
		out.printTable(rows)
	}
	if slices.ContainsFunc(invoices, func(i *rationv1.Invoice) bool { return i.GetReserved() > 0 }) {
		out.getStderr().printLinef("Some reservations are still open, so the amounts of their accounts will change.")
	}
}

func formatInvoiceCells(i *rationv1.Invoice, account, noMargin string) []string {
	formatAmount, margin := getUnit(i.GetUnit()).FormatAmount, noMargin
	if i.MarginNanousd != nil {
		margin = usd.FormatDecimal(i.GetMarginNanousd())
	}
	return []string{
		account, formatTime(i.GetWindowStart()), formatTime(i.GetWindowEnd()), strconv.FormatInt(i.GetRequests(), 10),
		usd.FormatDecimal(i.GetCostNanousd()), formatAmount(i.GetPrice()), margin,
		formatAmount(i.GetAllowance()), formatAmount(i.GetCredit()), formatAmount(i.GetOverage()), formatAmount(i.GetReserved()),
	}
}

type usageCommand struct {
	Limit string `placeholder:"LIMIT" help:"Only the counters of this limit."`
	accountFlag
	User      *string       `placeholder:"USER" help:"Only this user, on the limits that count per user."`
	At        inclusiveTime `placeholder:"TIME" help:"The calendar and billing windows that contain this time, such as 2030-01-31. The default is every window, now."`
	Count     int32         `default:"100" placeholder:"N" help:"How many to list at most. The default is 100."`
	PageToken string        `placeholder:"TOKEN" help:"Continue where an earlier list with the same flags ended."`
	timezoneFlag
	serverFlags
}

func (*usageCommand) Help() string {
	return "UNUSED is the allowance that is left, and CREDIT the balance of the credits. REMAINING has both."
}

func (c *usageCommand) Validate() error {
	switch {
	case c.Count < 1:
		return errors.New("--count must be at least 1")
	case c.User != nil && *c.User == "":
		return errors.New("--user is empty: name a user, or leave it out to mean everyone")
	}
	return nil
}

func (c *usageCommand) Run(ctx context.Context, out *console) error {
	c.resolveTimes(ctx, out, &c.serverFlags, &c.At.timeArgument)
	request := &rationv1.ListUsageRequest{Limit: c.Limit, Account: c.getAccount(), User: getOrZero(c.User), At: c.At.at, PageSize: c.Count, PageToken: c.PageToken}
	merged := new(rationv1.ListUsageResponse)
	for client := c.newAdminClient(); ; {
		page, err := client.ListUsage(ctx, request)
		if err != nil {
			return err
		}
		page.Counters, merged = slices.Concat(merged.GetCounters(), page.GetCounters()), page
		if request.PageSize, request.PageToken = c.Count-int32(len(page.GetCounters())), page.GetNextPageToken(); request.PageSize == 0 || request.PageToken == "" {
			break
		}
	}
	out.printValue(merged, func() {
		out.printCounters(merged.GetCounters())
		if token := merged.GetNextPageToken(); token != "" {
			out.getStderr().printLinef("There may be more: raise --count, or add --page-token %s", token)
		}
	})
	if before := merged.GetPrunedBefore(); before != nil {
		out.getStderr().printLinef("Windows that had ended by %s have been pruned, and are missing from this.", formatTime(before))
	}
	return nil
}

func (c *console) printCounters(counters []*rationv1.CounterUsage) {
	if len(counters) == 0 {
		c.printLinef("No counter matches.")
		return
	}
	rows := [][]string{strings.Fields("LIMIT SUBJECT FROM TO UNIT USED RESERVED MAX REMAINING UNUSED CREDIT OVERRIDE")}
	credits := [][]string{strings.Fields("LIMIT SUBJECT CREDIT REMAINING UNTIL")}
	for _, u := range counters {
		l, subject, balance := u.GetLimit(), cmp.Or(u.GetSubject(), emptyCell), int64(0)
		formatAmount := getUnit(l.GetUnit()).FormatAmount
		for _, credit := range l.GetCredits() {
			until := "never"
			if credit.GetUntil() != nil {
				until = formatTime(credit.GetUntil())
			}
			credits, balance = append(credits, []string{l.GetName(), subject, credit.GetId(), formatAmount(credit.GetRemaining()), until}), balance+credit.GetRemaining()
		}
		bounds := []string{formatAmount(l.GetMax()), formatAmount(l.GetRemaining()), formatAmount(u.GetUnusedAllowance())}
		if l.GetUnlimited() {
			bounds = []string{"unlimited", emptyCell, emptyCell}
		} else if l.GetMaxUnknown() {
			bounds = []string{"by plan", emptyCell, emptyCell}
		}
		rows = append(rows, slices.Concat(
			[]string{l.GetName(), subject, formatTime(u.GetWindowStart()), formatTime(u.GetWindowEnd()), l.GetUnit()},
			[]string{formatAmount(l.GetUsed()), formatAmount(l.GetReserved())}, bounds, []string{formatAmount(balance), formatOverrideCell(u)},
		))
	}
	c.printTable(rows)
	if len(credits) > 1 {
		c.writeText("\n")
		c.printTable(credits)
	}
}

func formatOverrideCell(u *rationv1.CounterUsage) string {
	o := u.GetOverride()
	if o == nil {
		return emptyCell
	}
	text := getUnit(u.GetLimit().GetUnit()).FormatAmount(o.GetMax())
	if o.GetUnlimited() {
		text = "unlimited"
	}
	if o.GetUntil() != nil {
		text += " until " + formatTime(o.GetUntil())
	}
	return text
}
