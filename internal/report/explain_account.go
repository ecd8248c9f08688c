package report

import (
	"cmp"
	"context"
	"slices"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

// ExplainAccount returns the refusals of an account up to at (zero means now), and its spending in the
// billing window that contains that time. Unless user is empty, only that member's calls count.
func (r *Reporter) ExplainAccount(ctx context.Context, accountID, user string, at dbtime.Time) (e Explanation, err error) {
	if err := quota.CheckText("user", user, false); err != nil {
		return e, err
	}
	e.Behind, err = r.runQuery(ctx, func(ctx context.Context) error {
		window, err := r.FindAccountWindow(ctx, accountID, "", at)
		if err != nil {
			return err
		}
		if window.Label == store.ByUser {
			user = cmp.Or(user, accountID)
		}
		var rules *quota.Rules
		if rules, e.Now, err = r.store.LoadRules(ctx); err != nil {
			return err
		}
		if e.Limits, e.Pauses, err = r.readLimitsAndPauses(ctx, rules, e.Now, user, accountID); err != nil {
			return err
		}
		return r.store.ReadReport(ctx, func(report *store.Report) (err error) {
			if until := cmp.Or(at, e.Now).ToStd(); user == "" {
				e.Refusals, err = report.ListAccountRefusals(ctx, accountID, until, maxRefusals)
			} else {
				e.Refusals, err = report.ListUserRefusals(ctx, user, until, maxRefusals)
				e.Refusals = slices.DeleteFunc(e.Refusals, func(r store.RefusalRow) bool { return r.Account != accountID })
			}
			if err == nil {
				e.Month, err = window.readSpending(ctx, report, user)
			}
			return err
		})
	})
	return e, err
}

// readSpending returns the window's total, with its highest models and, unless user is set, users.
func (w *AccountWindow) readSpending(ctx context.Context, report *store.Report, user string) (*Spending, error) {
	total, models, err := w.rankSpend(ctx, report, quota.LabelModel, user, policy.USD, maxValuesPerLabel)
	s := &Spending{Span: w.Span, Limit: w.GetLimitName(), Total: total.Spend, Price: total.Price, Labels: models}
	if err != nil || user != "" {
		return s, err
	}
	_, users, err := w.rankSpend(ctx, report, store.ByUser, "", policy.USD, maxValuesPerLabel)
	s.Labels = append(s.Labels, users...)
	return s, err
}
