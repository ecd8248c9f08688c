package report

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/jsonstring"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

// This file lists counters. For each limit it reads the stored ones in key order, and then the
// subjects that have an override or credit but no row in the window.

// UsageQuery selects counters. The zero value selects all the present ones.
type UsageQuery struct {
	Limit, Account, User string
	At                   dbtime.Time // unless zero, only calendar windows that contain it
	Page
}

// UsagePage is one page of counters.
type UsagePage struct {
	Now           dbtime.Time
	Counters      []CounterUsage
	NextPageToken string
	PrunedBefore  dbtime.Time // zero unless the query is for an earlier time
}

// CounterUsage is one counter in one window.
type CounterUsage struct {
	quota.Status
	Spec                   *counter.Spec
	Subject, Account, User string
	Labels                 map[string]string
	Period                 counter.Period    // zero unless the window is a calendar one
	Override               *counter.Override // nil unless one is in force

	// Allowance is Max without credit. It and UnusedAllowance are nil if there is no maximum.
	Allowance, UnusedAllowance        *int64
	Granted, CreditAllocated, Overage int64
}

// usageCursor is the position after which a page starts.
type usageCursor struct {
	counter.Key
	IsPastStored bool // the limit's stored counters have all been read
}

type usageLister struct {
	UsagePage
	store  *store.Store
	policy *policy.Policy
	// values has the value that the query gives each name of a `per`.
	values  map[string]string
	account string
	at      dbtime.Time
}

// ListUsage returns one page of counters.
func (r *Reporter) ListUsage(ctx context.Context, q UsageQuery) (page UsagePage, err error) {
	err = r.runRead(ctx, func(ctx context.Context) (err error) {
		page, err = r.readUsagePage(ctx, q)
		return err
	})
	return page, err
}

func (r *Reporter) readUsagePage(ctx context.Context, q UsageQuery) (UsagePage, error) {
	var cursor usageCursor
	size, err := q.parseCursor(&cursor)
	if checkAt(cursor.Period) != nil || cursor.Period.ToStd().Year() < 0 || strings.Contains(cursor.Subject, "\x00") {
		err = errMalformedPageToken
	}
	if err = cmp.Or(err, quota.CheckText("account", q.Account, false), quota.CheckText("user", q.User, false), checkAt(q.At)); err != nil {
		return UsagePage{}, err
	}
	rules, now, err := r.store.LoadRules(ctx)
	if err != nil {
		return UsagePage{}, err
	}
	specs, values, err := q.selectSpecs(rules)
	if err != nil {
		return UsagePage{}, err
	}
	l := usageLister{Now: now, store: r.store, policy: rules.Policy, values: values, account: q.Account, at: cmp.Or(q.At, now)}
	if cut, err := r.store.ReadPruneCut(ctx); err != nil {
		return UsagePage{}, err
	} else if l.at < cut {
		l.PrunedBefore = cut
	}
	if q.Token != "" {
		i := slices.IndexFunc(specs, func(s *counter.Spec) bool { return s.ID == cursor.Limit })
		if i < 0 {
			return UsagePage{}, quota.NewInvalidFieldError("page_token", "is for a limit that the request no longer selects: start again without it")
		}
		specs = specs[i:]
	}
	err = l.fillPage(ctx, specs, cursor, size)
	return l.UsagePage, err
}

// selectSpecs returns the limits that have the counters of q, and the value that q gives each name of a `per`.
func (q *UsageQuery) selectSpecs(rules *quota.Rules) (specs []*counter.Spec, values map[string]string, err error) {
	if err := checkHasAccounts(rules); rules.Policy == nil || err != nil && q.Account != "" {
		return nil, nil, err
	}
	values = map[string]string{}
	if q.User != "" {
		values[store.ByUser] = q.User
	}
	if label := rules.Policy.Account; q.Account != "" {
		if values[label] != "" && values[label] != q.Account {
			return nil, nil, quota.NewInvalidFieldError("user", "differs from account, but the policy's accounts are users: give one of them")
		}
		values[label] = q.Account
	}
	if q.Limit != "" && rules.Policy.GetLimit(q.Limit) == nil {
		return nil, nil, newLimitNotFoundError(q.Limit)
	}
	for _, limit := range rules.Policy.Limits {
		spec := rules.GetSpec(limit)
		if err := q.checkApplies(spec); err != nil && q.Limit == spec.Name {
			return nil, nil, err
		} else if err == nil && (q.Limit == "" || q.Limit == spec.Name) {
			specs = append(specs, spec)
		}
	}
	return specs, values, nil
}

// checkApplies returns an error that says why no counter of spec can match q, or nil.
func (q *UsageQuery) checkApplies(spec *counter.Spec) error {
	switch {
	case spec.Window.Kind == policy.Request:
		return quota.NewInvalidFieldError("limit", `has the window "request", which has no counters`)
	case q.At != 0 && spec.Window.Kind != policy.Calendar:
		return quota.NewInvalidFieldError("at", fmt.Sprintf("must be left out: the window %q of limit %q keeps only its present usage", spec.WindowText, spec.Name))
	case q.User != "" && !spec.IsPerUser:
		return quota.NewInvalidFieldError("user", fmt.Sprintf("must be left out: limit %q does not count per user", spec.Name))
	case q.Account != "" && !spec.IsPerAccount:
		return quota.NewInvalidFieldError("account", fmt.Sprintf("must be left out: limit %q does not count per account", spec.Name))
	}
	return nil
}

// fillPage appends up to size counters, from cursor on, which is in the first of specs or is zero.
func (l *usageLister) fillPage(ctx context.Context, specs []*counter.Spec, cursor usageCursor, size int) (err error) {
	for readCount := 0; len(specs) > 0; {
		if cursor.Limit != specs[0].ID {
			cursor = usageCursor{Limit: specs[0].ID, Period: specs[0].GetFirstLivePeriod(l.at)}
		}
		if len(l.Counters) == size || readCount == maxReadsPerPage {
			l.NextPageToken = formatPageToken(cursor)
			return nil
		}
		count := size - len(l.Counters)
		keys, isNamed, err := l.listKeys(ctx, specs[0], cursor, count)
		if err == nil {
			err = l.appendCounters(ctx, specs[0], keys, isNamed, cursor.IsPastStored)
		}
		switch {
		case err != nil:
			return err
		case !isNamed && len(keys) == count:
			cursor.Key, readCount = keys[count-1], readCount+1
		case isNamed || cursor.IsPastStored:
			specs = specs[1:]
		default:
			cursor.Subject, cursor.IsPastStored = "", true
		}
	}
	return nil
}

// listKeys returns the next keys that may match the query. isNamed means that the query names the only one.
func (l *usageLister) listKeys(ctx context.Context, spec *counter.Spec, cursor usageCursor, count int) (keys []counter.Key, isNamed bool, err error) {
	quoteValue := func(name string) string {
		if value, isGiven := l.values[name]; isGiven {
			return string(jsonstring.AppendQuoted(nil, value))
		}
		return ""
	}
	q := store.CounterQuery{
		After: cursor.Key, LastPeriod: spec.GetPeriod(l.at).Start, User: quoteValue(store.ByUser), Account: quoteValue(l.policy.Account), Count: count,
	}
	if len(spec.Per) > 1 {
		q.Prefix = "[" + quoteValue(spec.Per[0])
	}
	switch {
	case !slices.ContainsFunc(spec.Per, func(name string) bool { return l.values[name] == "" }):
		return []counter.Key{{Subject: spec.GetSubject(l.values[store.ByUser], l.values)}}, true, nil
	case cursor.IsPastStored:
		keys, err = l.store.ListOverrideAndCreditKeys(ctx, q)
		return keys, false, err
	case spec.Window.IsBilling && l.account != "":
		accounts, _, err := l.store.ReadAccounts(ctx, []string{l.account})
		if err != nil {
			return nil, false, err
		}
		q.LastPeriod = spec.GetAccountPeriod(accounts[l.account], l.at).Start
		q.After.Period = q.LastPeriod
	case spec.Window.IsBilling:
		q.LastPeriod = l.at
	}
	keys, err = l.store.ListCounterKeys(ctx, q)
	return keys, false, err
}

// appendCounters loads the counters that the subjects of keys have at l.at, and appends those that match.
func (l *usageLister) appendCounters(ctx context.Context, spec *counter.Spec, keys []counter.Key, isNamed, isPastStored bool) error {
	var (
		entries    = make([]CounterUsage, len(keys))
		accountIDs []string
	)
	for i, key := range keys {
		if entries[i] = l.parseSubject(spec, key.Subject); entries[i].Account != "" {
			accountIDs = append(accountIDs, entries[i].Account)
		}
	}
	accounts, _, err := l.store.ReadAccounts(ctx, accountIDs)
	if err != nil {
		return err
	}
	var counters []*counter.Counter
	for i, entry := range entries {
		c := spec.NewAccountCounter(entry.Subject, l.at, entry.Account, accounts[entry.Account])
		isInWindow := isNamed || isPastStored || c.Period == keys[i].Period
		isPruned := c.PeriodEnd != 0 && c.PeriodEnd <= l.PrunedBefore
		isMatch := cmp.Or(l.account, entry.Account) == entry.Account && cmp.Or(l.values[store.ByUser], entry.User) == entry.User
		if isInWindow && isMatch && !isPruned {
			entries[len(counters)], counters = entry, append(counters, c)
		}
	}
	if err := l.store.PeekCounters(ctx, counters); err != nil {
		return err
	}
	for i, c := range counters {
		entry := &entries[i]
		entry.setAmounts(c, l.Now)
		if spec.IsShortLived() && !c.IsStored() && c.PeriodEnd != 0 && c.PeriodEnd <= l.Now {
			continue // Its row may have been deleted, so its usage is unknown.
		}
		if !isPastStored || !c.IsStored() && (entry.Override != nil || len(entry.Credits) > 0) {
			l.Counters = append(l.Counters, *entry)
		}
	}
	return nil
}

// parseSubject returns the entry of a subject, without its amounts.
func (l *usageLister) parseSubject(spec *counter.Spec, subject string) CounterUsage {
	entry := CounterUsage{Spec: spec, Subject: subject}
	if name := quota.ParseCounterName(spec.Name, spec.Per, subject); name != nil {
		entry.User, entry.Labels = name.User, name.Labels
	}
	entry.Account = l.policy.GetAccountID(entry.User, entry.Labels)
	return entry
}

func (u *CounterUsage) setAmounts(c *counter.Counter, now dbtime.Time) {
	u.Period = counter.Period{Start: c.Period, End: c.PeriodEnd}
	hasEnded := c.PeriodEnd != 0 && c.PeriodEnd <= now
	if hasEnded {
		c.Wallet = nil
	} else if c.Override.IsActive(now) {
		u.Override = c.Override
	}
	u.Status, u.Granted = quota.GetCounterStatus(c, now), c.GetGranted()
	if hasEnded && c.IsStored() && c.GetMax() != counter.UnknownMax {
		// The present plan and override may not be those of that window.
		u.Max, u.MaxUnknown = c.AddGranted(c.GetMax()), false
	}
	total, stack := u.Used+u.Reserved, c.PeekAllocations()
	if _, u.CreditAllocated, u.Overage = stack.SplitTotal(total); u.Max == policy.Unlimited {
		return
	}
	if c.Wallet == nil && u.CreditAllocated > 0 {
		u.Max = stack.GetMax(total, u.Max, nil)
	}
	allowance := u.Max - u.CreditAllocated - c.Wallet.SumBalances()
	u.Allowance, u.UnusedAllowance = &allowance, new(max(0, allowance-(total-u.CreditAllocated)))
}
