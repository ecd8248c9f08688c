package report

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

const (
	maxRefusals       = 20
	maxValuesPerLabel = 5
	// maxUserRows bounds the rows read for a user whose calls all have different labels.
	maxUserRows = 50_000
)

// Explanation is one user's refusals, spending and current limits.
type Explanation struct {
	Now           dbtime.Time
	Refusals      []store.RefusalRow // latest first
	BeforeRefusal *Spending          // nil if no limit was exhausted
	Month         *Spending
	Limits        []quota.Status // as of now
	Pauses        []quota.Pause  // those that can match the user
	Behind        time.Duration
}

// Spending is what a user was charged in some whole hours.
type Spending struct {
	store.Span
	Limit   string // the limit whose window Span is, if any
	Partial bool   // earlier hours are left out
	Total   quota.Spend
	Price   *int64 // as in [store.Spender]
	Labels  []store.Spender
}

// ExplainUser returns the refusals of user up to at (zero means now), and the spending before them.
func (r *Reporter) ExplainUser(ctx context.Context, user string, at dbtime.Time) (e Explanation, err error) {
	if err := cmp.Or(quota.CheckText("user", user, true), checkAt(at)); err != nil {
		return e, err
	}
	e.Behind, err = r.runQuery(ctx, func(ctx context.Context) (err error) {
		var rules *quota.Rules
		if rules, e.Now, err = r.store.LoadRules(ctx); err != nil {
			return err
		}
		if e.Limits, e.Pauses, err = r.readLimitsAndPauses(ctx, rules, e.Now, user, ""); err != nil {
			return err
		}
		return r.store.ReadReport(ctx, func(report *store.Report) error {
			return e.readReport(ctx, report, rules, user, cmp.Or(at, e.Now).ToStd())
		})
	})
	return e, err
}

func (e *Explanation) readReport(ctx context.Context, report *store.Report, rules *quota.Rules, user string, at time.Time) (err error) {
	if e.Refusals, err = report.ListUserRefusals(ctx, user, at, maxRefusals); err != nil {
		return err
	}
	if refusal, spec := findLastExhaustion(e.Refusals, rules); spec != nil {
		if e.BeforeRefusal, err = readSpending(ctx, report, user, getWindowStart(spec.Window, refusal.LastAt), refusal.LastAt); err != nil {
			return err
		}
		e.BeforeRefusal.Limit = refusal.Limit
	}
	e.Month, err = readSpending(ctx, report, user, getWindowSpan(utcMonth, at).Start, at)
	return err
}

// readSpending sums the whole hours that overlap from..to. It leaves out the earliest ones
// if they exceed maxUserRows.
func readSpending(ctx context.Context, report *store.Report, user string, from, to time.Time) (_ *Spending, err error) {
	s := &Spending{Start: from.Truncate(time.Hour), End: to.Truncate(time.Hour).Add(time.Hour)}
	if s.Start, s.Partial, err = report.FindUserSpendStart(ctx, user, s.Span, maxUserRows); err != nil {
		return nil, err
	}
	s.Total, s.Labels, err = report.GetUserSpend(ctx, user, s.Span, maxValuesPerLabel)
	return s, err
}

// findLastExhaustion returns the latest refusal with the reason "exhausted", and its limit's
// spec. It prefers an enforced limit to a shadow limit.
func findLastExhaustion(refusals []store.RefusalRow, rules *quota.Rules) (store.RefusalRow, *counter.Spec) {
	specs := rules.ListSpecs()
	for _, isShadow := range [...]bool{false, true} {
		for _, refusal := range refusals {
			i := slices.IndexFunc(specs, func(spec *counter.Spec) bool { return spec.Name == refusal.Limit })
			if i >= 0 && refusal.Shadow == isShadow && refusal.Reason == quota.Exhausted.String() {
				return refusal, specs[i]
			}
		}
	}
	return store.RefusalRow{}, nil
}

// getWindowStart returns the earliest time whose charges w can count at t.
func getWindowStart(w policy.Window, t time.Time) time.Time {
	switch w.Kind {
	case policy.Calendar:
		return getWindowSpan(w, t).Start
	case policy.Lifetime:
		return time.Time{}
	default:
		return t.Add(-w.Length)
	}
}
