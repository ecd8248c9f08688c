package report

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/ration/ration/internal/account"
	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

// Limits and pauses apply to calls, not to users. This file finds those of a customer by
// matching the rules against the labels of its recent calls and refusals.

const maxCustomerCounters = 100

// CounterStatus is one counter, and its status under the plan in Name.Labels.
type CounterStatus struct {
	Name     *quota.CounterName
	Spec     *counter.Spec
	Status   quota.Status
	Override *counter.Override // nil unless it is in force
	Granted  int64

	subject  string
	isStored bool
}

// caller is the user and the labels of a call.
type caller struct {
	user   string
	labels map[string]string
	at     dbtime.Time // zero if no call was seen, and only the customer's id is known

	accountID string
	account   *account.Account
}

// listCallers returns the callers of c's calls and refusals, latest first, without any plan
// that came from an account. The last one is owner.
func listCallers(c *Customer, rules *quota.Rules, owner caller) (callers []caller) {
	for _, r := range slices.Concat(c.Calls, c.Open) {
		callers = append(callers, caller{user: r.User, labels: rules.ResolveLabels(r.GetSentLabels(), r.Actor), at: r.ReservedAt})
	}
	for _, r := range c.Refusals {
		if r.Labels != nil {
			callers = append(callers, caller{user: r.User, labels: r.Labels, at: dbtime.FromStd(r.LastAt)})
		}
	}
	slices.SortStableFunc(callers, func(a, b caller) int { return cmp.Compare(b.at, a.at) })
	return append(callers, owner)
}

// resolveAccounts sets the account of each caller, and adds its present plan where the caller sent none.
func (r *Reporter) resolveAccounts(ctx context.Context, rules *quota.Rules, callers []caller) (ids []string, err error) {
	if rules.GetAccountLabel() == "" {
		return nil, nil
	}
	for i := range callers {
		c := &callers[i]
		if c.accountID = rules.Policy.GetAccountID(c.user, c.labels); c.accountID != "" && !slices.Contains(ids, c.accountID) {
			ids = append(ids, c.accountID)
		}
	}
	accounts, _, err := r.store.ReadAccounts(ctx, ids)
	for i := range callers {
		c := &callers[i]
		c.account = accounts[c.accountID]
		if _, hasPlan := c.labels[quota.LabelPlan]; !hasPlan && c.account.GetPlan() != "" {
			labels := map[string]string{quota.LabelPlan: c.account.GetPlan()}
			maps.Copy(labels, c.labels)
			c.labels = labels
		}
	}
	return ids, err
}

// matchRules sets the accounts, the pauses and the counters of c. owner has only the customer's id.
func (r *Reporter) matchRules(ctx context.Context, c *Customer, rules *quota.Rules, owner caller) (err error) {
	callers := listCallers(c, rules, owner)
	if c.Accounts, err = r.resolveAccounts(ctx, rules, callers); err != nil {
		return err
	}
	for _, pause := range rules.Pauses {
		// An account is not paused because one of its users is.
		isOwn := owner.user != "" && pause.User == owner.user
		if isOwn || pause.User == "" && slices.ContainsFunc(callers, func(c caller) bool { return pause.Matches(c.user, c.labels) }) {
			c.Pauses = append(c.Pauses, pause)
		}
	}
	candidates, isPartial := truncateList(listCandidates(rules, callers, owner, c.Now), maxCustomerCounters)
	if err := r.loadCandidates(ctx, candidates); err != nil {
		return err
	}
	for _, candidate := range candidates {
		if candidate.isMatched || candidate.IsStored() || candidate.Override.IsActive(c.Now) {
			c.Counters = append(c.Counters, candidate.getStatus(c.Now))
		}
	}
	slices.SortFunc(c.Counters, func(a, b CounterStatus) int {
		return cmp.Or(cmp.Compare(a.Spec.Limit.Index, b.Spec.Limit.Index), cmp.Compare(a.subject, b.subject))
	})
	c.Partial = c.Partial || isPartial
	return nil
}

// candidate is a counter that may concern a customer, and the latest caller that uses it.
type candidate struct {
	*counter.Counter
	caller    caller
	isMatched bool // otherwise it is listed only if it has usage or an override
}

// listCandidates returns the counters that callers use, and then owner's on any other limit.
func listCandidates(rules *quota.Rules, callers []caller, owner caller, now dbtime.Time) (candidates []candidate) {
	if rules.Policy == nil {
		return nil
	}
	isListed := map[counter.Key]bool{}
	addCandidate := func(limit *policy.Limit, c caller, isMatched bool) {
		isUnknown := func(label string) bool { _, has := c.labels[label]; return !has && label != store.ByUser }
		if owner.user == "" && limit.IsPerUser() || c.at == 0 && slices.ContainsFunc(limit.Per, isUnknown) {
			return
		}
		added := rules.GetSpec(limit).NewAccountCounter(limit.GetSubject(c.user, c.labels), now, c.accountID, c.account)
		if !isListed[added.Key] {
			isListed[added.Key], candidates = true, append(candidates, candidate{added, c, isMatched})
		}
	}
	for _, c := range callers {
		if c.at != 0 || len(callers) == 1 {
			for _, limit := range rules.Policy.MatchLimits(nil, c.user, c.labels) {
				addCandidate(limit, c, true)
			}
		}
	}
	for _, limit := range rules.Policy.Limits {
		if limit.IsPerUser() || limit.IsPerAccount {
			addCandidate(limit, callers[len(callers)-1], false)
		}
	}
	return candidates
}

func (r *Reporter) loadCandidates(ctx context.Context, candidates []candidate) error {
	var counters []*counter.Counter
	for _, c := range candidates {
		if c.Spec.Window.Kind != policy.Request { // That window has no row.
			counters = append(counters, c.Counter)
		}
	}
	return r.store.PeekCounters(ctx, counters)
}

func (c candidate) getStatus(now dbtime.Time) CounterStatus {
	s := CounterStatus{Name: quota.NewCounterName(c.Spec.Name, c.Spec.Per, c.caller.user, c.caller.labels), Spec: c.Spec, subject: c.Subject, isStored: c.IsStored()}
	if plan, hasPlan := c.caller.labels[quota.LabelPlan]; hasPlan || c.caller.at != 0 {
		if s.Status = quota.GetPlanStatus(c.Counter, plan, now); c.Spec.Limit.HasPlans() && len(c.Spec.Per) > 0 {
			s.Name.Labels[quota.LabelPlan] = plan
		}
	} else {
		s.Status = quota.GetCounterStatus(c.Counter, now)
	}
	if s.Granted = c.GetGranted(); c.Override.IsActive(now) {
		s.Override = c.Override
	}
	return s
}

// ReadCounter loads the counter that an operator has named, in the window that contains now.
func (r *Reporter) ReadCounter(ctx context.Context, rules *quota.Rules, name quota.CounterName, now dbtime.Time) (*counter.Counter, error) {
	spec, subject, err := rules.FindCounter(name.Limit, name.User, name.Labels)
	if err != nil {
		return nil, err
	}
	callers := []caller{{user: name.User, labels: name.Labels}}
	if _, err := r.resolveAccounts(ctx, rules, callers); err != nil {
		return nil, err
	}
	c := spec.NewAccountCounter(subject, now, callers[0].accountID, callers[0].account)
	return c, r.store.PeekCounters(ctx, []*counter.Counter{c})
}
