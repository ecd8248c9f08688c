package report

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

// This file decides which limit, and so which window, a report of an account is about.

var (
	errNoAccounts = &quota.Error{
		Code: quota.Precondition, Reason: "NO_ACCOUNTS",
		Message: "the policy has no accounts: add the label that names a customer, like `account: org` or `account: user`",
	}
	errNoBillingLimit = &quota.Error{
		Code: quota.Precondition, Reason: "NO_BILLING_LIMIT",
		Message: "no limit of the policy has a billing window: add one with `unit: usd` and `window: billing month`, whose `max` can be unlimited",
	}
)

func checkHasAccounts(rules *quota.Rules) error {
	switch {
	case rules.Policy == nil:
		return quota.ErrNoPolicy
	case rules.Policy.Account == "":
		return errNoAccounts
	}
	return nil
}

// findBillingSpec returns the billing limit called name, even if the policy no longer has it. If
// name is empty, it returns the default, which is nil if the policy has no billing limit.
func findBillingSpec(rules *quota.Rules, name string) (*counter.Spec, error) {
	if name == "" {
		return selectDefaultBillingSpec(rules), nil
	}
	specs := rules.ListSpecs()
	switch i := slices.IndexFunc(specs, func(s *counter.Spec) bool { return s.Name == name && !s.CountsMembers }); {
	case i < 0:
		return nil, newLimitNotFoundError(name)
	case !specs[i].Window.IsBilling:
		return nil, quota.NewInvalidFieldError("limit", fmt.Sprintf("has the window %q: name a limit with a billing window", specs[i].WindowText))
	default:
		return specs[i], nil
	}
}

func selectDefaultBillingSpec(rules *quota.Rules) *counter.Spec {
	specs := slices.DeleteFunc(listCounterSpecs(rules), func(s *counter.Spec) bool { return !s.Window.IsBilling })
	if len(specs) == 0 {
		return nil
	}
	// The first difference decides, and MinFunc returns the first of equal elements.
	getSortKey := func(s *counter.Spec) []bool {
		return []bool{s.Limit.Shadow, s.Unit != policy.USD, !s.Limit.HasMarkup(), len(s.Per) > 1, s.Window.Period != policy.Month}
	}
	return slices.MinFunc(specs, func(a, b *counter.Spec) int {
		return slices.CompareFunc(getSortKey(a), getSortKey(b), func(x, y bool) int {
			return cmp.Compare(convertToInt(x), convertToInt(y))
		})
	})
}

func convertToInt(b bool) int {
	if b {
		return 1
	}
	return 0
}

func newLimitNotFoundError(name string) error {
	return &quota.Error{Code: quota.NotFound, Reason: "LIMIT_NOT_FOUND", Message: fmt.Sprintf("limit %.256q is not in the policy: see `ration policy show`", name)}
}

// AccountWindow is one billing window of an account, or a UTC month if the policy has no billing limit.
type AccountWindow struct {
	store.Span
	Account string
	Label   string        // the policy's label for accounts, or "user"
	Spec    *counter.Spec // nil for a UTC month
}

// FindAccountWindow returns the account's window that contains at on the limit called limitName.
// Zero means now, and an empty name the default limit.
func (r *Reporter) FindAccountWindow(ctx context.Context, accountID, limitName string, at dbtime.Time) (w AccountWindow, err error) {
	if err := cmp.Or(quota.CheckText("account", accountID, true), checkAt(at)); err != nil {
		return w, err
	}
	rules, now, err := r.store.LoadRules(ctx)
	if err != nil {
		return w, err
	}
	if err := checkHasAccounts(rules); err != nil {
		return w, err
	}
	at = cmp.Or(at, now)
	w = AccountWindow{Span: getWindowSpan(utcMonth, at.ToStd()), Account: accountID, Label: rules.Policy.Account}
	if w.Spec, err = findBillingSpec(rules, limitName); w.Spec == nil {
		return w, err
	}
	accounts, _, err := r.store.ReadAccounts(ctx, []string{accountID})
	period := w.Spec.GetAccountPeriod(accounts[accountID], at)
	w.Span = store.Span{Start: period.Start.ToStd(), End: period.End.ToStd()}
	return w, err
}

// GetLimitName returns the name of the window's limit, or "" for a UTC month.
func (w *AccountWindow) GetLimitName() string {
	if w.Spec == nil {
		return ""
	}
	return w.Spec.Name
}

// rankSpend returns the window's total and its highest spenders. They have a price only on a usd limit.
func (w *AccountWindow) rankSpend(
	ctx context.Context, report *store.Report, by, user string, unit policy.Unit, count int,
) (total store.Spender, spenders []store.Spender, err error) {
	ranking := store.AccountRanking{Account: w.Account, LimitID: quota.AnyLimit, Start: w.Start, By: by, User: user, IsAccountUser: w.Label == store.ByUser}
	if w.Spec != nil {
		ranking.LimitID = w.Spec.ID
	}
	if spenders, err = report.RankAccountSpend(ctx, ranking, unit, count); err != nil {
		return total, nil, err
	}
	for i := range spenders {
		if w.Spec == nil || w.Spec.Unit != policy.USD {
			spenders[i].Price = nil
		}
	}
	return spenders[0], spenders[1:], nil
}
