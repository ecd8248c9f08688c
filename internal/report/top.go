package report

import (
	"cmp"
	"context"
	"strings"
	"time"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

const (
	defaultTopCount = 10
	maxTopCount     = 1000
	maxLabels       = 50
)

// TopQuery says what to rank. The zero value ranks this month's users.
type TopQuery struct {
	Period
	Since dbtime.Time // unless zero, the ranking starts with this UTC day, and ends with Period
	User  string      // unless empty, only this user's charges count
	By    string      // a label's name; the default is the user, or the model if User is set
	Unit  string      // empty for the first of usd, tokens and requests that was charged
	Count int

	// Account selects its billing window that contains At, on Limit or else on the default limit.
	Account, Limit string
}

// Top is the highest spenders of some UTC days, or of an account's billing window.
type Top struct {
	store.Ranking
	Unit     policy.Unit
	Spenders []store.Spender
	Total    quota.Spend
	Labels   []string // the names of the labels that have a ranking
	Unpriced []UnpricedUsage
	Behind   time.Duration

	Limit      string // whose billing window the ranking covers, if any
	TotalPrice *int64 // as in [store.Spender]
}

// GetTop ranks users, or the values of a label.
func (r *Reporter) GetTop(ctx context.Context, q TopQuery) (top Top, err error) {
	window, err := q.parseWindow()
	if err = cmp.Or(err, q.validateFields()); err != nil {
		return top, err
	}
	if q.Account != "" {
		return r.getAccountTop(ctx, q)
	}
	top.Behind, err = r.runQuery(ctx, func(ctx context.Context) error {
		now, err := r.store.ReadClock(ctx)
		if err != nil {
			return err
		}
		if top.Ranking, err = q.buildRanking(getWindowSpan(window, cmp.Or(q.At, now).ToStd())); err != nil {
			return err
		}
		return r.store.ReadReport(ctx, func(report *store.Report) (err error) {
			if err := top.readTotalAndLabels(ctx, report); err != nil {
				return err
			}
			if top.Unpriced, err = listUnpricedUsage(ctx, report, top.Ranking, top.Total); err != nil {
				return err
			}
			top.Unit, _ = q.selectUnit(top.Total)
			top.Spenders, err = report.ListTopSpenders(ctx, top.Ranking, top.Unit, cmp.Or(q.Count, defaultTopCount))
			return err
		})
	})
	return top, err
}

func (r *Reporter) getAccountTop(ctx context.Context, q TopQuery) (top Top, err error) {
	top.Behind, err = r.runQuery(ctx, func(ctx context.Context) error {
		window, err := r.FindAccountWindow(ctx, q.Account, q.Limit, q.At)
		if err != nil {
			return err
		}
		top.Ranking = store.Ranking{Span: window.Span, By: cmp.Or(q.By, store.ByUser), User: q.User}
		if q.User != "" || window.Label == store.ByUser {
			top.By = cmp.Or(q.By, quota.LabelModel)
		}
		top.Limit, top.Labels = window.GetLimitName(), []string{quota.LabelModel}
		return r.store.ReadReport(ctx, func(report *store.Report) error {
			// The sums by model give the total, because those by user can have been pruned.
			total, _, err := window.rankSpend(ctx, report, quota.LabelModel, q.User, policy.USD, 0)
			if err != nil {
				return err
			}
			top.Total, top.TotalPrice = total.Spend, total.Price
			top.Unit, _ = q.selectUnit(top.Total)
			_, top.Spenders, err = window.rankSpend(ctx, report, top.By, q.User, top.Unit, cmp.Or(q.Count, defaultTopCount))
			return err
		})
	})
	return top, err
}

func (q *TopQuery) buildRanking(period store.Span) (store.Ranking, error) {
	ranking := store.Ranking{Span: period, By: cmp.Or(q.By, store.ByUser), User: q.User}
	if q.User != "" {
		ranking.By = cmp.Or(q.By, quota.LabelModel)
	}
	if q.Since != 0 {
		ranking.Start = getWindowSpan(utcDay, q.Since.ToStd()).Start
	}
	if !ranking.Start.Before(ranking.End) {
		return ranking, quota.NewInvalidFieldError("since", "must be before the end of the window, "+period.End.Format(time.RFC3339))
	}
	return ranking, nil
}

func (top *Top) readTotalAndLabels(ctx context.Context, report *store.Report) (err error) {
	if top.User == "" {
		if top.Total, err = report.GetTotalSpend(ctx, top.Span); err != nil {
			return err
		}
		top.Labels, err = report.ListLabelNames(ctx, top.Span, maxLabels)
		return err
	}
	var highestValues []store.Spender
	top.Total, highestValues, err = report.GetUserSpend(ctx, top.User, top.Span, 1)
	for _, s := range highestValues {
		if s.By != store.ByUser && len(top.Labels) < maxLabels {
			top.Labels = append(top.Labels, s.By)
		}
	}
	return err
}

func (q *TopQuery) validateFields() error {
	if _, ok := q.selectUnit(quota.Spend{}); !ok {
		return quota.NewInvalidFieldError("unit", `must be "usd", "tokens" or "requests"`)
	}
	if q.Count < 0 || q.Count > maxTopCount {
		return quota.NewInvalidFieldError("count", "must be from 1 to 1,000")
	}
	switch {
	case q.Account == "" && q.Limit != "":
		return quota.NewInvalidFieldError("limit", "selects the billing window of an account: add account, or leave it out")
	case q.Account == "":
	case q.Window != "" || q.Since != 0:
		return quota.NewInvalidFieldError("account", "is ranked in its billing window: leave out window and since, and select one with at")
	case q.By != "" && q.By != store.ByUser && q.By != quota.LabelModel:
		return quota.NewInvalidFieldError("by", `must be "user" or "model" for an account: group its export by any other label`)
	}
	return cmp.Or(quota.CheckText("by", q.By, false), quota.CheckText("user", q.User, false))
}

// selectUnit returns q.Unit, or if that is empty the first unit in which total is positive.
func (q *TopQuery) selectUnit(total quota.Spend) (_ policy.Unit, isValid bool) {
	switch name := strings.ToLower(q.Unit); {
	case name == policy.USD.String(), name == "" && total.CostNanoUSD > 0:
		return policy.USD, true
	case name == policy.Tokens.String(), name == "" && total.Tokens > 0:
		return policy.Tokens, true
	default:
		return policy.Requests, name == policy.Requests.String() || name == ""
	}
}
