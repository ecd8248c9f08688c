package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/policy"
)

type accountCommand struct {
	Set    accountSetCommand    `cmd:"" help:"Create an account, or change the settings that are named."`
	Show   accountShowCommand   `cmd:"" help:"Show an account and its billing windows."`
	List   accountListCommand   `cmd:"" help:"List accounts by id."`
	Remove accountRemoveCommand `cmd:"" help:"Remove an account's settings. Its usage, credit and history stay."`
	Import accountImportCommand `cmd:"" help:"Set the accounts of a CSV file, all or none."`
}

// accountArgument names one account.
type accountArgument struct {
	Account string `arg:"" help:"The account's id: the value of the label that the policy's \"account\" names."`
}

// accountChangeFlags are the flags of each command that changes accounts.
type accountChangeFlags struct {
	Reason string `placeholder:"TEXT" help:"Why. It is kept in the event."`
	DryRun bool   `help:"Say what would change, and change nothing."`
}

// The settings read no variables: RATION_TIMEZONE, set for reports, would move billing periods.
type accountSetCommand struct {
	accountArgument
	Plan          *string  `env:"-" placeholder:"PLAN" help:"The plan of calls that have no plan label."`
	Seats         *int64   `env:"-" placeholder:"N" help:"Multiplies the plan's maximum of per_seat limits."`
	BillingAnchor *string  `env:"-" placeholder:"TIME" help:"When billing periods start, such as 2026-03-15T14:02, on the account's clocks."`
	Timezone      *string  `env:"-" placeholder:"ZONE" help:"The account's clocks, such as America/New_York."`
	Max           []string `env:"-" sep:"none" placeholder:"LIMIT=N" help:"The account's own maximum for a limit (dollars for usd), or \"unlimited\". Repeat it for each."`
	Clear         []string `env:"-" placeholder:"SETTING" help:"Clear plan, seats, billing-anchor, timezone or max.LIMIT."`
	ResetWindow   bool     `env:"-" help:"End the present billing windows, and open empty ones."`
	accountChangeFlags
	requestIDFlag
	serverFlags
}

func (*accountSetCommand) Help() string {
	return "A first anchor takes effect at once. A later anchor or zone takes effect when the present window ends."
}

func (c *accountSetCommand) Validate() error {
	// An empty value is more often an unset shell variable than a request to clear the setting.
	for flag, value := range map[string]*string{"plan": c.Plan, "billing-anchor": c.BillingAnchor, "timezone": c.Timezone} {
		if value != nil && *value == "" {
			return fmt.Errorf("--%s is empty: give a value, or use --clear %[1]s", flag)
		}
	}
	return c.addClearedSettings(c.buildRequest())
}

func (c *accountSetCommand) buildRequest() *rationv1.SetAccountRequest {
	return &rationv1.SetAccountRequest{
		Account: c.Account, Plan: c.Plan, Seats: c.Seats, BillingAnchor: c.BillingAnchor, Timezone: c.Timezone,
		ResetWindow: c.ResetWindow, Reason: c.Reason, DryRun: c.DryRun, RequestId: c.getID(),
	}
}

func (c *accountSetCommand) addClearedSettings(r *rationv1.SetAccountRequest) error {
	for _, setting := range c.Clear {
		var isAlsoSet bool
		switch strings.ReplaceAll(setting, "_", "-") {
		case "plan":
			r.Plan, isAlsoSet = new(""), c.Plan != nil
		case "seats":
			r.Seats, isAlsoSet = new(int64(1)), c.Seats != nil
		case "billing-anchor":
			r.BillingAnchor, isAlsoSet = new(""), c.BillingAnchor != nil
		case "timezone":
			r.Timezone, isAlsoSet = new(""), c.Timezone != nil
		default:
			limit, isMaximum := strings.CutPrefix(setting, "max.")
			if !isMaximum {
				return fmt.Errorf("--clear %q is not a setting: give plan, seats, billing-anchor, timezone or max.LIMIT", setting)
			}
			r.Maximums = append(r.Maximums, &rationv1.AccountMaximum{Limit: limit, Value: &rationv1.AccountMaximum_Clear{Clear: true}})
		}
		if isAlsoSet {
			return fmt.Errorf("--clear %s does not go with a value for it", setting)
		}
	}
	return nil
}

// addMaximums fetches each limit's unit from the server, because "5" is either five tokens or
// five billion nano-dollars. The server reports an unknown limit.
func (c *accountSetCommand) addMaximums(ctx context.Context, r *rationv1.SetAccountRequest) error {
	if len(c.Max) == 0 {
		return nil
	}
	current, err := c.newAdminClient().GetPolicy(ctx, &rationv1.GetPolicyRequest{})
	if err != nil {
		return err
	}
	for _, pair := range c.Max {
		limit, text, isPair := strings.CutLast(pair, "=")
		if !isPair {
			return fmt.Errorf("--max %q names no limit: write it like --max member=10", pair)
		}
		maximum, err := getUnit(cmp.Or(current.GetUnits()[limit], policy.USD.String())).ParseMaximum(text)
		if err != nil {
			return fmt.Errorf("--max %s: %w", limit, err)
		}
		m := &rationv1.AccountMaximum{Limit: limit, Value: &rationv1.AccountMaximum_Max{Max: maximum}}
		if maximum == policy.Unlimited {
			m.Value = &rationv1.AccountMaximum_Unlimited{Unlimited: true}
		}
		r.Maximums = append(r.Maximums, m)
	}
	return nil
}

func (c *accountSetCommand) Run(ctx context.Context, out *console) error {
	request := c.buildRequest()
	if err := cmp.Or(c.addClearedSettings(request), c.addMaximums(ctx, request)); err != nil {
		return err
	}
	response, err := c.newAdminClient().SetAccount(ctx, request)
	return out.printResponse(response, c.addRetryAdvice(err), func() {
		switch {
		case !response.GetChanged():
			out.printLinef("Account %q is unchanged.", c.Account)
		case response.GetPrevious() == nil:
			out.printLinef("%s account %q.", c.chooseVerb("Created", "Would create"), c.Account)
		default:
			out.printLinef("%s account %q.", c.chooseVerb("Changed", "Would change"), c.Account)
		}
		if response.GetAccount() != nil {
			out.printAccount(response.GetAccount())
		}
	})
}

func (f *accountChangeFlags) chooseVerb(verb, dryRunVerb string) string {
	if f.DryRun {
		return dryRunVerb
	}
	return verb
}

type accountShowCommand struct {
	accountArgument
	serverFlags
}

func (c *accountShowCommand) Run(ctx context.Context, out *console) error {
	response, err := c.newAdminClient().GetAccount(ctx, &rationv1.GetAccountRequest{Account: c.Account})
	return out.printResponse(response, err, func() { out.printAccount(response.GetAccount()) })
}

type accountListCommand struct {
	Prefix string `arg:"" optional:"" help:"List only the ids that start with this text."`
	Plan   string `env:"-" placeholder:"PLAN" help:"List only the accounts with this plan."`
	Count  int32  `default:"100" placeholder:"N" help:"How many to list at most. The default is 100."`
	serverFlags
}

func (c *accountListCommand) Validate() error {
	if c.Count < 1 {
		return errors.New("--count must be at least 1")
	}
	return nil
}

func (c *accountListCommand) Run(ctx context.Context, out *console) error {
	response, err := c.fetchPages(ctx)
	return out.printResponse(response, err, func() {
		if len(response.GetAccounts()) == 0 {
			out.printLinef("No account matches.")
			return
		}
		out.printAccountTable(response.GetAccounts()...)
		if response.GetNextPageToken() != "" {
			out.getStderr().printLinef("There are more: raise --count, or give the start of an id.")
		}
	})
}

// fetchPages merges pages until it has c.Count accounts or the last one.
func (c *accountListCommand) fetchPages(ctx context.Context) (*rationv1.ListAccountsResponse, error) {
	const maxPageSize = 1000
	merged := new(rationv1.ListAccountsResponse)
	for remainingCount := c.Count; ; {
		page, err := c.newAdminClient().ListAccounts(ctx, &rationv1.ListAccountsRequest{
			Prefix: c.Prefix, Plan: c.Plan, PageSize: min(remainingCount, maxPageSize), PageToken: merged.GetNextPageToken(),
		})
		merged.Accounts, merged.NextPageToken = append(merged.Accounts, page.GetAccounts()...), page.GetNextPageToken()
		if remainingCount -= int32(len(page.GetAccounts())); remainingCount <= 0 || page.GetNextPageToken() == "" {
			return merged, err
		}
	}
}

type accountRemoveCommand struct {
	accountArgument
	accountChangeFlags
	requestIDFlag
	serverFlags
}

func (c *accountRemoveCommand) Run(ctx context.Context, out *console) error {
	request := &rationv1.RemoveAccountRequest{Account: c.Account, Reason: c.Reason, DryRun: c.DryRun, RequestId: c.getID()}
	response, err := c.newAdminClient().RemoveAccount(ctx, request)
	return out.printResponse(response, c.addRetryAdvice(err), func() {
		if response.GetRemoved() {
			out.printLinef("%s account %q.", c.chooseVerb("Removed", "Would remove"), c.Account)
		} else {
			out.printLinef("Nothing changed: there is no account %q, or --id was used before.", c.Account)
		}
	})
}

func (c *console) printAccount(a *rationv1.Account) {
	c.printAccountTable(a)
	if len(a.GetWindows()) == 0 {
		return
	}
	rows := [][]string{{"LIMIT", "WINDOW", "START", "END", "NEXT END"}}
	for _, w := range a.GetWindows() {
		rows = append(rows, []string{w.GetLimit(), w.GetWindow(), formatTime(w.GetStart()), formatTime(w.GetEnd()), formatTime(w.GetNextEnd())})
	}
	c.printLinef("")
	c.printTable(rows)
}

func (c *console) printAccountTable(accounts ...*rationv1.Account) {
	rows := [][]string{{"ACCOUNT", "PLAN", "SEATS", "BILLING ANCHOR", "TIMEZONE", "MAX"}}
	for _, a := range accounts {
		var maximums []string
		for _, m := range a.GetMaximums() {
			maximum := m.GetMax()
			if m.GetUnlimited() {
				maximum = policy.Unlimited
			}
			maximums = append(maximums, m.GetLimit()+"="+getUnit(m.GetUnit()).FormatMaximum(maximum))
		}
		rows = append(rows, []string{
			a.GetId(), cmp.Or(a.GetPlan(), emptyCell), strconv.FormatInt(a.GetSeats(), 10), cmp.Or(a.GetBillingAnchor(), emptyCell),
			cmp.Or(a.GetTimezone(), emptyCell), cmp.Or(strings.Join(maximums, " "), emptyCell),
		})
	}
	c.printTable(rows)
}
