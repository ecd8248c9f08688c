package store

import (
	"cmp"
	"context"
	"encoding/json"
	"math"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/jsonstring"
	"github.com/ration/ration/internal/quota"
)

// This file reads the operators' changes. Those that move a counter are in ration.history,
// and the others in ration.actions.

// maxScannedChanges bounds the operators' rows of the history that one page examines. No index
// has them by user or account, because every batch pays for each index of the history.
const maxScannedChanges = 5000

// ChangeKey is the position of a change. Changes are listed in descending order of it.
type ChangeKey struct {
	At       dbtime.Time
	ID       quota.ID // zero for a row of ration.actions
	Sequence int64    // the column step of the history, or id of ration.actions
}

func (k ChangeKey) compare(other ChangeKey) int {
	return cmp.Or(cmp.Compare(k.At, other.At), k.ID.Compare(other.ID), cmp.Compare(k.Sequence, other.Sequence))
}

// ChangeRow is one change.
type ChangeRow struct {
	ChangeKey
	Kind, Actor string
	// Detail is a JSON object, as in ration.events.
	Detail map[string]json.RawMessage
	// Scope has the user and the labels of the call, the pause or the override, if there is one.
	Scope map[string]string

	isSelected bool // false for a row that only marks where the scan ended
	isScanEnd  bool
}

// ChangeQuery selects changes.
type ChangeQuery struct {
	// Unless Label is empty, only the changes that may have Value for that label, or for
	// [ByUser]. One whose subject has Value under another name is included.
	Label, Value string
	IsAccount    bool       // include the changes to the settings of the account Value
	Before       *ChangeKey // nil starts at the newest
	Count        int
}

// ListChanges returns up to q.Count changes, newest first. If there may be more, next is the
// Before with which to continue.
func (r *Report) ListChanges(ctx context.Context, q ChangeQuery) (changes []ChangeRow, next *ChangeKey, err error) {
	args := q.buildArgs()
	actionsQuery := "list_actions"
	if q.Label != "" {
		actionsQuery = "list_scoped_actions"
	}
	for _, name := range []string{actionsQuery, "list_operator_events"} {
		rows, _ := r.tx.Query(ctx, r.store.loadSQL(name), args)
		if changes, err = pgx.AppendRows(changes, rows, scanChange); err != nil {
			return nil, nil, err
		}
	}
	slices.SortFunc(changes, func(a, b ChangeRow) int { return b.compare(a.ChangeKey) })
	for i, change := range changes {
		if change.isScanEnd || i+1 == q.Count && len(changes) > q.Count {
			changes, next = changes[:i+1], &change.ChangeKey
			break
		}
	}
	return slices.DeleteFunc(changes, func(c ChangeRow) bool { return !c.isSelected }), next, nil
}

func (q ChangeQuery) buildArgs() pgx.NamedArgs {
	args := pgx.NamedArgs{
		"label": q.Label, "value": q.Value, "quoted_value": string(jsonstring.AppendQuoted(nil, q.Value)), "is_account": q.IsAccount,
		"count": q.Count + 1, "max_scanned": maxScannedChanges,
		"at": "infinity", "id": [16]byte{}, "step": int64(0), "action_id": int64(math.MaxInt64),
	}
	if key := q.Before; key != nil {
		args["at"], args["id"], args["step"] = key.At.ToStd(), [16]byte(key.ID), key.Sequence
		if key.ID == (quota.ID{}) {
			args["action_id"] = key.Sequence
		}
	}
	return args
}

func scanChange(row pgx.CollectableRow) (c ChangeRow, err error) {
	var at time.Time
	err = row.Scan(&at, (*[16]byte)(&c.ID), &c.Sequence, &c.Kind, &c.Actor, &c.Detail, &c.Scope, &c.isSelected, &c.isScanEnd)
	c.At = dbtime.FromStd(at)
	return c, err
}

// PolicyVersionRow says who applied one version of the policy.
type PolicyVersionRow struct {
	Version        int32
	AppliedAt      time.Time
	Actor, Message string
}

// ListPolicyVersionRows returns the count highest versions below before, or of all if that is zero.
func (r *Report) ListPolicyVersionRows(ctx context.Context, before int32, count int) ([]PolicyVersionRow, error) {
	return queryReport[PolicyVersionRow](ctx, r, "list_policy_authors", cmp.Or(before, math.MaxInt32), count)
}

// EventRow is what people need of one event of a reservation.
type EventRow struct {
	At                  time.Time
	Kind, Actor, Reason string
	Tokens, CostNanoUSD int64
}

// ListReservationEvents returns the first event of a reservation and its count-1 latest, oldest first.
func (r *Report) ListReservationEvents(ctx context.Context, id quota.ID, count int) ([]EventRow, error) {
	return queryReport[EventRow](ctx, r, "list_reservation_events", [16]byte(id), count)
}
