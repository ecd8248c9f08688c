package grpcapi

import (
	"cmp"
	"context"
	"encoding/base64"
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/account"
	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/sleep"
	"github.com/ration/ration/internal/store"
)

// This file has the RPCs that read accounts, and that change one.

const (
	defaultAccountPageSize = 100
	maxAccountPageSize     = 1000
)

var errNoAccountLabel = &quota.Error{
	Code: quota.Precondition, Reason: "NO_ACCOUNT_LABEL",
	Message: "the policy has no accounts: add the label that names a customer, like `account: org` or `account: user`, and apply it",
}

func (a *Admin) SetAccount(ctx context.Context, r *rationv1.SetAccountRequest) (*rationv1.SetAccountResponse, error) {
	change, err := a.beginAccountChange(ctx, r, r.GetRequestId())
	if err != nil {
		return nil, toStatus(err)
	}
	update, err := parseAccountUpdate(r, change.Rules)
	if err != nil {
		return nil, toStatus(err)
	}
	result, err := a.store.UpdateAccount(ctx, update, change)
	if err != nil {
		return nil, toStatus(err)
	}
	// A reset is deferred to the next second if a window has opened in this one.
	effectiveAt := result.Now
	if n := len(result.After.Schedule); n > 0 && result.After.Schedule[n-1].At.After(effectiveAt) {
		effectiveAt = result.After.Schedule[n-1].At
	}
	if !r.GetDryRun() {
		sleep.For(ctx, min(effectiveAt.Sub(result.Now), time.Second))
	}
	return &rationv1.SetAccountResponse{
		Account:  newAccount(&result.After, change.Rules, dbtime.FromStd(effectiveAt)),
		Previous: newAccount(&result.Before, change.Rules, dbtime.FromStd(result.Now)),
		Changed:  result.IsChanged,
	}, nil
}

func (a *Admin) RemoveAccount(ctx context.Context, r *rationv1.RemoveAccountRequest) (*rationv1.RemoveAccountResponse, error) {
	change, err := a.beginAccountChange(ctx, r, r.GetRequestId())
	if err = cmp.Or(quota.CheckText("account", r.GetAccount(), true), err); err != nil {
		return nil, toStatus(err)
	}
	result, err := a.store.UpdateAccount(ctx, &account.Update{ID: r.GetAccount(), Remove: true}, change)
	if err != nil {
		return nil, toStatus(err)
	}
	return &rationv1.RemoveAccountResponse{Removed: result.IsChanged}, nil
}

// accountChangeRequest is a request that changes accounts.
type accountChangeRequest interface {
	GetReason() string
	GetDryRun() bool
}

// beginAccountChange validates the fields that every change has, and loads the rules. The
// engine's rules may lack a policy that was just applied through another replica.
func (a *Admin) beginAccountChange(ctx context.Context, r accountChangeRequest, requestID string) (change store.AccountChange, err error) {
	change.Action = store.Action{Actor: getActor(ctx), Reason: r.GetReason(), RequestID: requestID, DryRun: r.GetDryRun()}
	if err := cmp.Or(quota.CheckReason(change.Reason), quota.CheckText("request_id", requestID, false)); err != nil {
		return change, err
	}
	if change.Rules, _, err = a.store.LoadRules(ctx); err == nil && change.Rules.Policy == nil {
		err = quota.ErrNoPolicy
	}
	return change, err
}

func parseAccountUpdate(r *rationv1.SetAccountRequest, rules *quota.Rules) (u *account.Update, err error) {
	p := rules.Policy
	if p.Account == "" {
		return nil, errNoAccountLabel
	}
	u = &account.Update{ID: r.GetAccount(), Seats: r.Seats, ResetWindow: r.GetResetWindow()}
	if err := account.CheckID(u.ID); err != nil {
		return nil, quota.NewInvalidFieldError("account", err.Error())
	}
	if err := account.CheckSeats(r.GetSeats()); r.Seats != nil && err != nil {
		return nil, quota.NewInvalidFieldError("seats", err.Error())
	}
	if u.Plan, err = parseAccountSetting("plan", r.Plan, p.FindPlan); err != nil {
		return nil, err
	}
	if u.Anchor, err = parseAccountSetting("billing_anchor", r.BillingAnchor, account.ParseAnchor); err != nil {
		return nil, err
	}
	if u.Zone, err = parseAccountSetting("timezone", r.Timezone, policy.ParseZoneName); err != nil {
		return nil, err
	}
	u.Maximums, err = parseAccountMaximums(r.GetMaximums(), rules)
	return u, err
}

// parseAccountSetting returns nil if text is nil, and the zero value, which clears the setting, if it is empty.
func parseAccountSetting[T any](field string, text *string, parse func(string) (T, error)) (*T, error) {
	switch {
	case text == nil:
		return nil, nil
	case *text == "":
		return new(T), nil
	}
	if err := quota.CheckText(field, *text, true); err != nil {
		return nil, err
	}
	value, err := parse(*text)
	if err != nil {
		return nil, quota.NewInvalidFieldError(field, "is not valid: "+err.Error())
	}
	return &value, nil
}

func parseAccountMaximums(maximums []*rationv1.AccountMaximum, rules *quota.Rules) (map[string]*int64, error) {
	byLimit := map[string]*int64{}
	for _, m := range maximums {
		name := m.GetLimit()
		if _, isRepeated := byLimit[name]; isRepeated {
			return nil, quota.NewInvalidFieldError("maximums", fmt.Sprintf("names the limit %.64q twice: keep one", name))
		}
		// A maximum can be cleared after its limit has left the policy.
		if byLimit[name] = nil; m.GetClear() && findSpecByName(rules, name) != nil {
			continue
		}
		limit, err := rules.Policy.FindAccountLimit(name)
		if err != nil {
			return nil, quota.NewInvalidFieldError("maximums", "is not valid: "+err.Error())
		}
		_, hasMax := m.GetValue().(*rationv1.AccountMaximum_Max)
		switch _, err := limit.Unit.ParseAmount(limit.Unit.FormatAmount(m.GetMax())); {
		case m.GetUnlimited():
			byLimit[name] = new(policy.Unlimited)
		case !hasMax:
			return nil, quota.NewInvalidFieldError("maximums", fmt.Sprintf("has no value for the limit %q: give max, unlimited or clear", name))
		case err != nil || m.GetMax() < 0:
			return nil, quota.NewInvalidFieldError("maximums", fmt.Sprintf(
				"has a max for the limit %q that is negative, or more than a policy may allow: for no limit, give unlimited", name))
		default:
			byLimit[name] = new(m.GetMax())
		}
	}
	return byLimit, nil
}

func (a *Admin) GetAccount(ctx context.Context, r *rationv1.GetAccountRequest) (*rationv1.GetAccountResponse, error) {
	if err := quota.CheckText("account", r.GetAccount(), true); err != nil {
		return nil, toStatus(err)
	}
	stored, err := a.store.GetAccount(ctx, r.GetAccount())
	if err != nil {
		return nil, toStatus(err)
	}
	if !stored.Exists {
		return nil, toStatus(&quota.Error{Code: quota.NotFound, Reason: "ACCOUNT_NOT_FOUND", Message: fmt.Sprintf(
			"there is no account %q: see `ration account list`, or create it with `ration account set`", r.GetAccount())})
	}
	rules, now, err := a.store.LoadRules(ctx)
	if err != nil {
		return nil, toStatus(err)
	}
	return &rationv1.GetAccountResponse{Account: newAccount(&stored, rules, now)}, nil
}

func (a *Admin) ListAccounts(ctx context.Context, r *rationv1.ListAccountsRequest) (*rationv1.ListAccountsResponse, error) {
	after, tokenErr := base64.RawURLEncoding.DecodeString(r.GetPageToken())
	pageSize := int(cmp.Or(r.GetPageSize(), defaultAccountPageSize))
	err := cmp.Or(quota.CheckText("prefix", r.GetPrefix(), false), quota.CheckText("plan", r.GetPlan(), false))
	if tokenErr != nil || len(after) > 0 && account.CheckID(string(after)) != nil {
		err = quota.NewInvalidFieldError("page_token", "is not valid: send the next_page_token of the previous page")
	} else if pageSize < 0 || pageSize > maxAccountPageSize {
		err = quota.NewInvalidFieldError("page_size", fmt.Sprintf("is %d: give 1 to %d", pageSize, maxAccountPageSize))
	}
	if err != nil {
		return nil, toStatus(err)
	}
	page, err := a.store.ListAccounts(ctx, store.AccountFilter{Prefix: r.GetPrefix(), Plan: r.GetPlan(), After: string(after), MaxCount: pageSize + 1})
	if err != nil {
		return nil, toStatus(err)
	}
	rules, now, err := a.store.LoadRules(ctx)
	if err != nil {
		return nil, toStatus(err)
	}
	response := new(rationv1.ListAccountsResponse)
	if len(page) > pageSize {
		page = page[:pageSize]
		response.NextPageToken = base64.RawURLEncoding.EncodeToString([]byte(page[pageSize-1].ID))
	}
	for i := range page {
		response.Accounts = append(response.Accounts, newAccount(&page[i], rules, now))
	}
	return response, nil
}

// newAccount returns nil for an account that does not exist.
func newAccount(stored *store.StoredAccount, rules *quota.Rules, now dbtime.Time) *rationv1.Account {
	if !stored.Exists {
		return nil
	}
	message := &rationv1.Account{
		Id: stored.ID, Plan: stored.Plan, Seats: stored.Compiled.GetSeats(), BillingAnchor: string(stored.Anchor), Timezone: stored.Zone,
		UpdatedAt: timestamppb.New(stored.UpdatedAt),
	}
	for _, name := range slices.Sorted(maps.Keys(stored.Maximums)) {
		m := &rationv1.AccountMaximum{Limit: name, Value: &rationv1.AccountMaximum_Max{Max: stored.Maximums[name]}}
		if m.GetMax() == policy.Unlimited {
			m.Value = &rationv1.AccountMaximum_Unlimited{Unlimited: true}
		}
		if spec := findSpecByName(rules, name); spec != nil {
			m.Unit = spec.Unit.String()
		}
		message.Maximums = append(message.Maximums, m)
	}
	for _, limit := range rules.Policy.Limits {
		if spec := rules.GetSpec(limit); spec.Window.IsBilling {
			start, end := stored.Compiled.GetWindow(&spec.Window, now)
			_, nextEnd := stored.Compiled.GetWindow(&spec.Window, end)
			message.Windows = append(message.Windows, &rationv1.BillingWindow{
				Limit: limit.Name, Window: spec.WindowText, Start: newTimestamp(start), End: newTimestamp(end), NextEnd: newTimestamp(nextEnd),
			})
		}
	}
	return message
}

// findSpecByName also finds a limit that the policy no longer has. It returns nil if there was none.
func findSpecByName(rules *quota.Rules, name string) *counter.Spec {
	if limit := rules.Policy.GetLimit(name); limit != nil {
		return rules.GetSpec(limit)
	}
	for _, spec := range rules.ListSpecs() {
		if spec.Name == name {
			return spec
		}
	}
	return nil
}
