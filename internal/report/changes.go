package report

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

const (
	maxPolicyVersions    = 100
	maxReservationEvents = 200
)

// ChangeQuery selects operators' changes: those that name User or Account, or all if both are empty.
type ChangeQuery struct {
	User, Account string
	Before        *store.ChangeKey // nil starts at the newest
	Count         int
}

// Change is one change that an operator made.
type Change struct {
	store.ChangeKey
	Kind, Actor, Reason string
	Counter             *quota.CounterName
	Unit                string // of Counter
	Pause               *quota.Pause
	IsToCall            bool // ChangeKey.ID is a reservation
	User, Account       string
	Details             map[string]string
}

// ListChanges returns one page of changes, newest first, and the Before of the next page if there may be one.
func (r *Reporter) ListChanges(ctx context.Context, q ChangeQuery) (changes []Change, next *store.ChangeKey, err error) {
	if err := cmp.Or(quota.CheckText("user", q.User, false), quota.CheckText("account", q.Account, false)); err != nil {
		return nil, nil, err
	}
	err = r.runRead(ctx, func(ctx context.Context) error {
		rules, _, err := r.store.LoadRules(ctx)
		if err != nil {
			return err
		}
		query := store.ChangeQuery{Value: cmp.Or(q.User, q.Account), Before: q.Before, Count: q.Count}
		switch {
		case q.User != "":
			query.Label = store.ByUser
		case q.Account != "":
			if query.Label, err = requireAccountLabel(rules); err != nil {
				return err
			}
		}
		query.IsAccount = query.Label == rules.GetAccountLabel()
		return r.store.ReadReport(ctx, func(report *store.Report) (err error) {
			var rows []store.ChangeRow
			rows, next, err = report.ListChanges(ctx, query)
			for _, row := range rows {
				if c := newChange(rules, row); (q.User == "" || c.User == q.User) && (q.Account == "" || c.Account == q.Account) {
					changes = append(changes, c)
				}
			}
			return err
		})
	})
	return changes, next, err
}

func newChange(rules *quota.Rules, row store.ChangeRow) Change {
	details := make(map[string]string, len(row.Detail))
	for name, value := range row.Detail {
		details[name] = formatDetail(value)
	}
	takeDetail := func(name string) string {
		defer delete(details, name)
		return details[name]
	}
	c := Change{
		ChangeKey: row.ChangeKey, Kind: row.Kind, Actor: row.Actor, Details: details,
		Reason: cmp.Or(takeDetail("reason"), takeDetail("message")), Account: takeDetail("account"),
	}
	c.User = row.Scope[store.ByUser]
	labels := maps.Clone(row.Scope)
	delete(labels, store.ByUser)
	switch _, hasSubject := details["subject"]; {
	case hasSubject:
		if c.Counter, c.Unit = rules.ParseSubject(details["limit"], details["subject"]); c.Counter != nil {
			c.User, labels = c.Counter.User, c.Counter.Labels
			delete(details, "limit")
			delete(details, "subject")
		}
	case row.Kind == "pause" || row.Kind == "resume":
		c.Pause = &quota.Pause{User: c.User, Labels: labels}
		delete(details, "user")
		delete(details, "labels")
	default:
		c.IsToCall = row.ID != quota.ID{}
	}
	if rules.GetAccountLabel() == store.ByUser {
		c.User = cmp.Or(c.User, c.Account)
	}
	if rules.Policy != nil {
		c.Account = cmp.Or(c.Account, rules.Policy.GetAccountID(c.User, labels))
	}
	maps.DeleteFunc(details, func(_, value string) bool { return value == "" })
	return c
}

// formatDetail returns a JSON value as text for people. It joins the members of an array or an object.
func formatDetail(value json.RawMessage) string {
	var (
		text     string
		elements []json.RawMessage
		members  map[string]json.RawMessage
		parts    []string
	)
	switch {
	case json.Unmarshal(value, &text) == nil:
		return text
	case json.Unmarshal(value, &elements) == nil:
		for _, element := range elements {
			parts = append(parts, formatDetail(element))
		}
	case json.Unmarshal(value, &members) == nil:
		for _, name := range slices.Sorted(maps.Keys(members)) {
			parts = append(parts, name+"="+formatDetail(members[name]))
		}
	default:
		return string(value)
	}
	return strings.Join(parts, "; ")
}

// ListPolicyVersions returns the highest versions below before, or of all if that is zero.
func (r *Reporter) ListPolicyVersions(ctx context.Context, before int32) (versions []store.PolicyVersionRow, err error) {
	err = r.runRead(ctx, func(ctx context.Context) error {
		return r.store.ReadIndexedReport(ctx, func(report *store.Report) (err error) {
			versions, err = report.ListPolicyVersionRows(ctx, before, maxPolicyVersions)
			return err
		})
	})
	return versions, err
}

// ListReservationEvents returns the first event of a reservation and its latest ones, oldest first.
func (r *Reporter) ListReservationEvents(ctx context.Context, id quota.ID) (events []store.EventRow, err error) {
	err = r.runRead(ctx, func(ctx context.Context) error {
		return r.store.ReadIndexedReport(ctx, func(report *store.Report) (err error) {
			events, err = report.ListReservationEvents(ctx, id, maxReservationEvents)
			return err
		})
	})
	return events, err
}
