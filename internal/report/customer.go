package report

import (
	"cmp"
	"context"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

// This file reads the recent activity of a user or an account. customer_limits.go derives from
// it which limits and pauses apply.

const (
	maxListedCalls = 20
	// maxSampledCalls is how many recent calls supply the labels that limits and pauses are matched against.
	maxSampledCalls = 100
	spendDayCount   = 30
	maxChartModels  = 10

	maxAccountUsers = 200
	// maxAccountRows bounds the rows of the history that are examined for each day of an account.
	maxAccountRows = 20_000
)

// Customer is the present state of a user or an account.
type Customer struct {
	Now         dbtime.Time
	Open, Calls []*quota.Reservation // newest first
	Refusals    []store.RefusalRow   // latest first
	SpendStart  time.Time
	DailySpend  []store.DailySpend
	Counters    []CounterStatus
	Pauses      []quota.Pause
	Accounts    []string // of a user
	Partial     bool
	Behind      time.Duration
}

// GetCustomer describes user or, if that is empty, account.
func (r *Reporter) GetCustomer(ctx context.Context, user, account string) (c Customer, err error) {
	if err := cmp.Or(quota.CheckText("user", user, account == ""), quota.CheckText("account", account, false)); err != nil {
		return c, err
	}
	behind, err := r.runQuery(ctx, func(ctx context.Context) error {
		rules, now, err := r.store.LoadRules(ctx)
		if err != nil {
			return err
		}
		c, err = r.readCustomer(ctx, rules, now, user, account)
		return err
	})
	c.Calls, _ = truncateList(c.Calls, maxListedCalls)
	c.DailySpend, c.Behind = mergeMinorModels(c.DailySpend), behind
	return c, err
}

func (r *Reporter) readCustomer(ctx context.Context, rules *quota.Rules, now dbtime.Time, user, account string) (c Customer, err error) {
	c.Now, c.SpendStart = now, getWindowSpan(utcDay, now.ToStd()).Start.AddDate(0, 0, 1-spendDayCount)
	owner := caller{user: user}
	if user == "" {
		label, err := requireAccountLabel(rules)
		if err != nil {
			return c, err
		}
		if owner.labels = map[string]string{label: account}; label == store.ByUser {
			owner = caller{user: account}
		}
	}
	if owner.user != "" {
		err = r.readUserActivity(ctx, &c, owner.user)
	} else {
		err = r.readAccountActivity(ctx, &c, rules.GetAccountLabel(), account)
	}
	if err == nil {
		err = r.matchRules(ctx, &c, rules, owner)
	}
	return c, err
}

// readLimitsAndPauses returns the counters of user, or else of account, that have usage or an
// override, and the pauses that match its calls.
func (r *Reporter) readLimitsAndPauses(
	ctx context.Context, rules *quota.Rules, now dbtime.Time, user, account string,
) (limits []quota.Status, pauses []quota.Pause, err error) {
	c, err := r.readCustomer(ctx, rules, now, user, account)
	for _, counter := range c.Counters {
		if counter.isStored || counter.Override != nil {
			limits = append(limits, counter.Status)
		}
	}
	return limits, c.Pauses, err
}

func requireAccountLabel(rules *quota.Rules) (string, error) {
	if label := rules.GetAccountLabel(); label != "" {
		return label, nil
	}
	return "", quota.NewInvalidFieldError("account", "is set, but the policy has no `account`: name a user instead")
}

func (r *Reporter) readUserActivity(ctx context.Context, c *Customer, user string) (err error) {
	if c.Calls, _, err = r.store.ListReservations(ctx, store.ReservationQuery{User: user, Count: maxSampledCalls}); err != nil {
		return err
	}
	if c.Open, _, err = r.store.ListReservations(ctx, store.ReservationQuery{User: user, IsOpenOnly: true, Count: maxListedCalls}); err != nil {
		return err
	}
	return r.store.ReadIndexedReport(ctx, func(report *store.Report) (err error) {
		if c.Refusals, err = report.ListUserRefusals(ctx, user, c.Now.ToStd(), maxRefusals); err == nil {
			c.DailySpend, c.Partial, err = report.ListUserDailySpend(ctx, user, c.SpendStart, maxUserRows)
		}
		return err
	})
}

func (r *Reporter) readAccountActivity(ctx context.Context, c *Customer, label, account string) error {
	var callIDs, openIDs []quota.ID
	err := r.store.ReadIndexedReport(ctx, func(report *store.Report) (err error) {
		if c.Refusals, err = report.ListAccountRefusals(ctx, account, c.Now.ToStd(), maxRefusals); err != nil {
			return err
		}
		if c.DailySpend, err = report.ListAccountDailySpend(ctx, account, c.SpendStart); err != nil {
			return err
		}
		q := store.AccountCallQuery{Label: label, Account: account, Since: c.SpendStart, Count: maxSampledCalls}
		if q.Users, err = report.ListAccountUsers(ctx, q, maxAccountUsers+1); err != nil || len(q.Users) == 0 {
			return err
		}
		q.Users, c.Partial = truncateList(q.Users, maxAccountUsers)
		q.MaxRowsPerUser = maxAccountRows / len(q.Users)
		if callIDs, err = report.ListAccountCalls(ctx, q); err != nil {
			return err
		}
		q.IsOpenOnly, q.Count = true, maxListedCalls
		openIDs, err = report.ListAccountCalls(ctx, q)
		return err
	})
	if err == nil {
		c.Calls, err = r.store.ReadReservations(ctx, callIDs)
	}
	if err == nil {
		c.Open, err = r.store.ReadReservations(ctx, openIDs)
	}
	c.Open = slices.DeleteFunc(c.Open, func(r *quota.Reservation) bool { return r.State != quota.Open })
	return err
}

// mergeMinorModels clears the model of the rows beyond the maxChartModels highest models, drops
// the rows that refunds have reduced to zero, and sorts by day and model.
func mergeMinorModels(rows []store.DailySpend) []store.DailySpend {
	totals := map[string]quota.Spend{}
	for _, row := range rows {
		totals[row.Model] = addSpend(totals[row.Model], row.Spend)
	}
	delete(totals, "")
	models, _ := truncateList(slices.SortedFunc(maps.Keys(totals), func(a, b string) int {
		return cmp.Or(cmp.Compare(totals[b].CostNanoUSD, totals[a].CostNanoUSD), cmp.Compare(totals[b].Tokens, totals[a].Tokens), cmp.Compare(a, b))
	}), maxChartModels)
	for i := range rows {
		if !slices.Contains(models, rows[i].Model) {
			rows[i].Model = ""
		}
	}
	compareKeys := func(a, b store.DailySpend) int { return cmp.Or(a.Day.Compare(b.Day), cmp.Compare(a.Model, b.Model)) }
	slices.SortFunc(rows, compareKeys)
	var merged []store.DailySpend
	for _, row := range rows {
		if last := len(merged) - 1; last >= 0 && compareKeys(merged[last], row) == 0 {
			merged[last].Spend = addSpend(merged[last].Spend, row.Spend)
		} else if row.Spend != (quota.Spend{}) {
			merged = append(merged, row)
		}
	}
	return merged
}

// addSpend saturates at math.MaxInt64. No amount may be negative.
func addSpend(a, b quota.Spend) quota.Spend {
	add := func(x, y int64) int64 { return x + min(y, math.MaxInt64-x) }
	return quota.Spend{Requests: add(a.Requests, b.Requests), Tokens: add(a.Tokens, b.Tokens), CostNanoUSD: add(a.CostNanoUSD, b.CostNanoUSD)}
}
