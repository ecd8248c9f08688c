package report

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/ration/ration/internal/account"
	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

const maxAlerts = 20

// Overview is the charges and refusals of a day or month, and the current state of the limits.
type Overview struct {
	store.Span
	Total, Previous quota.Spend
	Points          []store.Point
	Refusals        []store.RefusalCount
	RefusedCalls    int64
	PrunedBefore    dbtime.Time // zero unless it is after the start of the span
	HasTraffic      bool        // in any period

	Now     dbtime.Time
	Rules   *quota.Rules
	Budgets []Budget
	Alerts  []store.FiredAlert
	Behind  time.Duration
}

// GetOverview reads what the dashboard shows.
func (r *Reporter) GetOverview(ctx context.Context, p Period) (o Overview, err error) {
	window, err := p.parseWindow()
	if err != nil {
		return o, err
	}
	o.Behind, err = r.runQuery(ctx, func(ctx context.Context) (err error) {
		if o.Rules, o.Now, err = r.store.LoadRules(ctx); err != nil {
			return err
		}
		if o.Budgets, err = r.readBudgets(ctx, o.Rules, o.Now); err != nil {
			return err
		}
		o.Span = getWindowSpan(window, cmp.Or(p.At, o.Now).ToStd())
		return r.store.ReadReport(ctx, func(report *store.Report) error { return o.readReport(ctx, report, window) })
	})
	return o, err
}

func (o *Overview) readReport(ctx context.Context, report *store.Report, window policy.Window) (err error) {
	interval := 24 * time.Hour
	if window.Period == policy.Day {
		interval = time.Hour
	}
	if o.Points, err = report.ListPoints(ctx, o.Span, interval); err != nil {
		return err
	}
	for _, point := range o.Points {
		o.RefusedCalls += point.Refusals
	}
	var prunedBefore time.Time
	if prunedBefore, o.HasTraffic, err = report.GetRetention(ctx); err != nil {
		return err
	}
	if prunedBefore.After(o.Start) {
		o.PrunedBefore = dbtime.FromStd(prunedBefore)
	}
	if o.Total, err = report.GetTotalSpend(ctx, o.Span); err != nil {
		return err
	}
	if o.Previous, err = report.GetTotalSpend(ctx, getWindowSpan(window, o.Start.Add(-interval))); err != nil {
		return err
	}
	if o.Refusals, err = report.ListRefusalCounts(ctx, o.Span); err != nil {
		return err
	}
	o.Alerts, err = report.ListLatestAlerts(ctx, maxAlerts)
	return err
}

const (
	maxBudgets = 50
	// maxBudgetCounters bounds the counters read for all limits together. No index ranks
	// counters by utilization, because every call would have to update it.
	maxBudgetCounters = 20_000
	// budgetSampleSize is how many counters are read of a limit that has more than its part.
	budgetSampleSize = 1000
)

// Budget is the utilization of one limit.
type Budget struct {
	Fullest             quota.Status
	Subject             string             // of the fullest counter
	Name                *quota.CounterName // of the same; nil if the limit has no counter
	Counters, Exhausted int
	Partial             bool // the limit has more counters than were read
}

func (r *Reporter) readBudgets(ctx context.Context, rules *quota.Rules, now dbtime.Time) ([]Budget, error) {
	specs := listCounterSpecs(rules)
	slices.SortStableFunc(specs, func(a, b *counter.Spec) int { return cmp.Compare(getScopeRank(a), getScopeRank(b)) })
	budgets, remainingCounters := make([]Budget, min(len(specs), maxBudgets)), maxBudgetCounters
	for i := range budgets {
		var err error
		if budgets[i], err = r.readBudget(ctx, specs[i], now, remainingCounters/(len(budgets)-i)); err != nil {
			return nil, err
		}
		remainingCounters -= budgets[i].Counters
	}
	return budgets, nil
}

func (r *Reporter) readBudget(ctx context.Context, spec *counter.Spec, now dbtime.Time, maxCounters int) (b Budget, err error) {
	counters, isPartial, err := r.listLiveCounters(ctx, spec, now, maxCounters)
	if err != nil {
		return b, err
	}
	if err := r.store.PeekCounters(ctx, counters); err != nil {
		return b, err
	}
	b = Budget{Fullest: quota.GetCounterStatus(spec.NewCounter("", now), now), Counters: len(counters), Partial: isPartial}
	for i, c := range counters {
		status := quota.GetCounterStatus(c, now)
		if status.GetRemaining() == 0 {
			b.Exhausted++
		}
		if i == 0 || computeUtilization(&status) > computeUtilization(&b.Fullest) {
			b.Fullest, b.Subject = status, c.Subject
		}
	}
	if len(counters) > 0 {
		b.Name = quota.ParseCounterName(spec.Name, spec.Per, b.Subject)
	}
	return b, nil
}

// listLiveCounters returns the counters of the windows that contain now, for storage to load.
// If there are more than maxCount, it returns a sample.
func (r *Reporter) listLiveCounters(
	ctx context.Context, spec *counter.Spec, now dbtime.Time, maxCount int,
) (counters []*counter.Counter, isPartial bool, err error) {
	if len(spec.Per) == 0 {
		return []*counter.Counter{spec.NewCounter("", now)}, false, nil
	}
	subjects, err := r.store.ListLiveSubjects(ctx, spec, now, maxCount+1)
	if err != nil {
		return nil, false, err
	}
	if isPartial = len(subjects) > maxCount; isPartial {
		subjects = subjects[:min(maxCount, budgetSampleSize)]
	}
	slices.SortFunc(subjects, func(a, b store.LiveSubject) int { return cmp.Compare(a.Subject, b.Subject) })
	subjects = slices.Compact(subjects)
	var accounts map[string]*account.Account
	if spec.IsPerAccount {
		ids := make([]string, len(subjects))
		for i, s := range subjects {
			ids[i] = s.Account
		}
		slices.Sort(ids)
		if accounts, _, err = r.store.ReadAccounts(ctx, slices.Compact(ids)); err != nil {
			return nil, false, err
		}
	}
	counters = make([]*counter.Counter, len(subjects))
	for i, s := range subjects {
		counters[i] = spec.NewAccountCounter(s.Subject, now, s.Account, accounts[s.Account])
	}
	return counters, isPartial, nil
}

func computeUtilization(s *quota.Status) float64 {
	if s.Max == 0 {
		return 1
	}
	return float64(s.Used+s.Reserved) / float64(s.Max)
}

// getScopeRank orders global limits first, then limits per label, then limits per user.
func getScopeRank(spec *counter.Spec) int {
	if spec.IsPerUser {
		return 2
	}
	return min(len(spec.Per), 1)
}

// listCounterSpecs returns the specs of the policy's limits that have counters, in its order.
func listCounterSpecs(rules *quota.Rules) (specs []*counter.Spec) {
	if rules.Policy == nil {
		return nil
	}
	for _, l := range rules.Policy.Limits {
		if l.Window.Kind != policy.Request {
			specs = append(specs, rules.GetSpec(l))
		}
	}
	return specs
}
