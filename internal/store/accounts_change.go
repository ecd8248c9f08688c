package store

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/account"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
)

// This file changes accounts. The row of ration.accounts_lock serializes the changes, so each
// can choose its revision when it starts, and revisions still rise in the order of the commits.
// ration.settings is locked only by the last statement, so an import delays no other change.

// AccountChange describes a change to accounts, other than the settings.
type AccountChange struct {
	Action                // an import has no RequestID
	Rules    *quota.Rules // against which the updates were validated; its Policy is not nil
	Filename string       // of an import
}

// AccountResult is the outcome of [Store.UpdateAccount].
type AccountResult struct {
	Before, After StoredAccount
	IsChanged     bool
	Now           time.Time
}

// ImportCounts are the numbers of updates by their effect.
type ImportCounts struct {
	Created   int64 `json:"created"`
	Updated   int64 `json:"updated"`
	Unchanged int64 `json:"unchanged"`
}

// accountEvent has the settings after a change.
type accountEvent struct {
	actionNote
	Account     string            `json:"account"`
	Plan        string            `json:"plan,omitempty"`
	Seats       int64             `json:"seats,omitempty"`
	Anchor      account.Anchor    `json:"billing_anchor,omitempty"`
	Zone        string            `json:"timezone,omitempty"`
	Max         map[string]string `json:"max,omitempty"`
	ResetWindow bool              `json:"reset_window,omitempty"`
	Removed     bool              `json:"removed,omitempty"`
	Import      string            `json:"import,omitempty"`
}

type importEvent struct {
	ImportCounts
	Filename string `json:"filename"`
	Reason   string `json:"reason,omitempty"`
}

var errPolicyChanged = &quota.Error{
	Code: quota.Unavailable, Reason: "POLICY_CHANGED",
	Message: "another policy was applied during the change, so no account was changed: send it again",
}

// UpdateAccount sets or removes one account. The change applies to the next call on every replica.
func (s *Store) UpdateAccount(ctx context.Context, u *account.Update, change AccountChange) (result AccountResult, err error) {
	w := newAccountWriter(s, change)
	err = w.runTransaction(ctx, func() error {
		records, err := w.readRecords(ctx, []account.Update{*u})
		if err != nil {
			return err
		}
		before := records[0]
		after, isChanged, err := w.addUpdate(&before, u)
		if err != nil {
			return err
		}
		isDuplicate, err := w.recordRequest(ctx, u, isChanged)
		if err != nil {
			return err
		}
		if result.IsChanged = isChanged && !isDuplicate; isDuplicate {
			after, w.pending = before, accountColumns{}
		}
		compiled, err := s.compileAccounts(ctx, w.tx, w.zoneUpdateID, before, after)
		if err != nil {
			return err
		}
		result.Before, result.After, result.Now = compiled[0], compiled[1], w.env.Now
		if err := w.flushRows(ctx); err != nil || !w.hasWritten {
			return err
		}
		return w.updateCounters(ctx, w.tx, []string{u.ID}, before.Plan != "")
	})
	return result, err
}

// ImportAccounts applies all the updates or none. readBatches must pass them to its argument in
// batches of a bounded size, with no id twice.
func (s *Store) ImportAccounts(ctx context.Context, readBatches func(func([]account.Update) error) error, change AccountChange) (counts ImportCounts, err error) {
	w := newAccountWriter(s, change)
	err = w.runTransaction(ctx, func() error {
		err := readBatches(func(updates []account.Update) error {
			records, err := w.readRecords(ctx, updates)
			if err != nil {
				return err
			}
			for i := range updates {
				switch _, isChanged, err := w.addUpdate(&records[i], &updates[i]); {
				case err != nil:
					return err
				case !isChanged:
					counts.Unchanged++
				case records[i].Exists:
					counts.Updated++
				default:
					counts.Created++
				}
			}
			return w.flushRows(ctx)
		})
		if err != nil || !w.hasWritten {
			return err
		}
		return logAction(ctx, s, w.tx, "import", change.Actor, importEvent{counts, change.Filename, change.Reason})
	})
	if err == nil && !w.DryRun {
		// The import is committed, so neither its caller's leaving nor an error here may undo or fail it.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), counterUpdateTimeout)
		defer cancel()
		_ = w.updateImportedCounters(ctx)
	}
	return counts, err
}

// runTransaction runs f in a transaction, and raises the accounts' revision if f wrote an account.
func (w *accountWriter) runTransaction(ctx context.Context, f func() error) error {
	s := w.store
	run := func(tx pgx.Tx) error {
		w.tx = tx
		// After a restore, an increment alone could reuse a revision that replicas have cached.
		query := s.ResolveNames("SELECT now, greatest(accounts_revision + 1, $1) FROM ration.clock")
		if err := tx.QueryRow(ctx, query, time.Now().UnixMicro()).Scan(&w.env.Now, &w.revision); err != nil {
			return err
		}
		return f()
	}
	if w.DryRun {
		return s.transact(ctx, run)
	}
	return s.commitAdmitted(ctx, s.changingAccounts, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, s.ResolveNames("SELECT FROM ration.accounts_lock FOR UPDATE")); err != nil {
			return err
		}
		if err := run(tx); err != nil {
			return err
		}
		if w.hasWritten {
			return w.publishRevision(ctx)
		}
		if w.hasRecordedRequest {
			return nil
		}
		return errUnchanged
	})
}

// accountWriter applies updates within one transaction.
type accountWriter struct {
	AccountChange
	store        *Store
	tx           pgx.Tx
	units        map[string]policy.Unit // of every limit that was ever stored
	env          account.Environment
	zoneUpdateID int32
	revision     int64

	pending                        accountColumns
	hasWritten, hasRecordedRequest bool
}

// accountColumns holds the arrays of sql/write_accounts.sql.
type accountColumns struct {
	ids, plans, anchors, zones, maximums, schedules, events []string
	seats                                                   []int64
	areRemoved                                              []bool
}

func newAccountWriter(s *Store, change AccountChange) *accountWriter {
	w := &accountWriter{AccountChange: change, store: s, units: map[string]policy.Unit{}}
	w.env.DefaultZone = change.Rules.Policy.GetBillingZone().String()
	for _, spec := range change.Rules.ListSpecs() {
		if w.units[spec.Name] = spec.Unit; spec.Window.IsBilling {
			w.env.Windows = append(w.env.Windows, &spec.Window)
		}
	}
	return w
}

// readRecords returns the record of each update, which is empty for an account that was never set.
func (w *accountWriter) readRecords(ctx context.Context, updates []account.Update) ([]account.Record, error) {
	ids, records, indexByID := make([]string, len(updates)), make([]account.Record, len(updates)), make(map[string]int, len(updates))
	for i := range updates {
		id := updates[i].ID
		ids[i], records[i].ID, indexByID[id] = id, id, i
	}
	rows, err := w.store.readAccountRows(ctx, w.tx, "read_accounts", ids)
	if err != nil {
		return nil, err
	}
	for _, r := range rows.records {
		records[indexByID[r.ID]] = r
	}
	w.zoneUpdateID = rows.zoneUpdateID
	w.env.Zones, err = w.store.loadZones(ctx, w.tx, w.zoneUpdateID, rows.records)
	return records, err
}

// recordRequest stores the request id, and reports whether it was already stored with the same update.
func (w *accountWriter) recordRequest(ctx context.Context, u *account.Update, isChanged bool) (isDuplicate bool, err error) {
	if w.RequestID == "" {
		return false, nil
	}
	encoded, err := json.Marshal(u)
	if err != nil {
		return false, err
	}
	var isSame bool
	digest := sha256.Sum256(encoded)
	switch err := w.tx.QueryRow(ctx, w.store.loadSQL("find_action_request"), "account", w.RequestID, digest[:]).Scan(&isSame, nil); {
	case err == nil && !isSame:
		return false, errActionIDReused
	case !errors.Is(err, pgx.ErrNoRows):
		return err == nil, err
	case w.DryRun:
		return false, nil
	}
	w.hasRecordedRequest = true
	_, err = w.tx.Exec(ctx, w.store.loadSQL("add_action_request"), "account", w.RequestID, digest[:], isChanged)
	return false, err
}

// addUpdate applies u to before. If that changes it, the result and its event wait for flushRows.
func (w *accountWriter) addUpdate(before *account.Record, u *account.Update) (after account.Record, isChanged bool, err error) {
	if after, isChanged, err = before.ApplyUpdate(u, &w.env); !isChanged || err != nil || w.DryRun {
		return after, isChanged, err
	}
	event := accountEvent{
		Account: after.ID, Plan: after.Plan, Seats: after.Seats, Anchor: after.Anchor, Zone: after.Zone, Max: map[string]string{},
		ResetWindow: u.ResetWindow, Removed: u.Remove, actionNote: w.getNote(), Import: w.Filename,
	}
	for limit, maximum := range after.Maximums {
		event.Max[limit] = w.units[limit].FormatMaximum(maximum)
	}
	encodeJSON := func(value any, length int) string {
		if length == 0 {
			return ""
		}
		encoded, marshalErr := json.Marshal(value)
		err = errors.Join(err, marshalErr)
		return string(encoded)
	}
	c := &w.pending
	c.ids, c.plans, c.seats = append(c.ids, after.ID), append(c.plans, after.Plan), append(c.seats, after.Seats)
	c.anchors, c.zones, c.areRemoved = append(c.anchors, string(after.Anchor)), append(c.zones, after.Zone), append(c.areRemoved, !after.Exists)
	c.maximums = append(c.maximums, encodeJSON(after.Maximums, len(after.Maximums)))
	c.schedules = append(c.schedules, encodeJSON(after.Schedule, len(after.Schedule)))
	c.events = append(c.events, encodeJSON(&event, 1))
	return after, true, err
}

func (w *accountWriter) flushRows(ctx context.Context) error {
	c := w.pending
	if len(c.ids) == 0 {
		return nil
	}
	w.pending, w.hasWritten = accountColumns{}, true
	_, err := w.tx.Exec(ctx, w.store.loadSQL("write_accounts"), w.revision, w.env.Now, w.Actor,
		c.ids, c.plans, c.seats, c.anchors, c.zones, c.areRemoved, c.maximums, c.schedules, c.events)
	return err
}

// publishRevision makes replicas see the change. It fails if the policy is no longer the one
// against which the change was validated.
func (w *accountWriter) publishRevision(ctx context.Context) error {
	if _, err := w.tx.Exec(ctx, w.store.ResolveNames("UPDATE ration.settings SET accounts_revision = $1"), w.revision); err != nil {
		return err
	}
	var version int32
	if err := w.tx.QueryRow(ctx, w.store.ResolveNames("SELECT max(version) FROM ration.policies")).Scan(&version); err != nil {
		return err
	}
	if versions := w.Rules.PolicyVersions; version != versions[len(versions)-1].Number {
		return errPolicyChanged
	}
	return nil
}
