package store

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/quota"
)

// ErrConcurrentRepair means that another repair has committed since the audit began,
// and may already have applied the same difference.
var ErrConcurrentRepair = errors.New("another repair changed the counters during this audit")

// AuditState is what an audit reads before the counters.
type AuditState struct {
	// RepairCount is how many repairs of a counter have ever committed.
	RepairCount int64
	// FirstUseStaleUntil is when the schema was upgraded from a release that did not write
	// settlements to a first-use window after its end. It is zero if it never was.
	FirstUseStaleUntil dbtime.Time
}

// ReadAuditState reads the one row of ration.audit_state.
func (s *Store) ReadAuditState(ctx context.Context) (state AuditState, err error) {
	err = s.pool.QueryRow(ctx, s.loadSQL("audit_state")).Scan(&state.RepairCount, &state.FirstUseStaleUntil)
	return state, err
}

// CounterRepair is a change to one counter that is not an event of the history.
type CounterRepair struct {
	// Counter has the key, the spec, and what follows from the account. It is not loaded.
	*counter.Counter
	Actor string
	// ExpectedRepairCount is [AuditState.RepairCount] plus the caller's own repairs since it was read.
	ExpectedRepairCount int64
	// Correct changes the amounts of the row while it is locked. A missing row is all zeros.
	Correct func(*counter.Row)
	// HistoryAdjustment, unless empty, is added to the history as the holds of an adjustment.
	HistoryAdjustment []quota.Hold
}

// RepairCounter changes a counter and logs an event of kind "repair", in one transaction.
// It also resets a timeline, memo or allocations that cannot be decoded. It reports false if there was
// nothing to change.
func (s *Store) RepairCounter(ctx context.Context, r *CounterRepair) (isChanged bool, err error) {
	err = s.commitRepair(ctx, r.ExpectedRepairCount, func(tx pgx.Tx) error {
		var (
			before         StoredCounter
			timeline, memo []byte
			allocations    []int64
		)
		// The maximum depends on the caller's plan, so a new row has none until its next call.
		err := tx.QueryRow(ctx, s.loadSQL("repair_lock_counter"), r.Limit, r.Period.ToStd(), r.Subject, int64(counter.UnknownMax)).
			Scan(&before.Used, &before.Reserved, &before.Granted, &timeline, &memo, &allocations)
		if err != nil {
			return err
		}
		before.decodeColumns(timeline, memo, allocations)
		after := &counter.KeyedRow{Key: r.Key}
		after.Used, after.Reserved, after.Granted, after.Timeline = before.Used, before.Reserved, before.Granted, before.Timeline
		after.Timeline.Slots, after.Allocations = slices.Clone(before.Timeline.Slots), slices.Clone(before.Allocations)
		r.Correct(&after.Row)
		if isChanged = before.IsUndecodable || !before.hasAmountsOf(&after.Row) || len(r.HistoryAdjustment) > 0; !isChanged {
			return errUnchanged
		}
		if err := s.writeRepairedCounter(ctx, tx, r, after, isMemoDecodable(memo)); err != nil {
			return err
		}
		return s.logRepair(ctx, tx, r, &before, &after.Row)
	})
	return isChanged && err == nil, err
}

// commitRepair runs repair in a transaction that counts it, unless there have been others than expectedCount.
func (s *Store) commitRepair(ctx context.Context, expectedCount int64, repair func(pgx.Tx) error) error {
	return s.commitChange(ctx, func(tx pgx.Tx) error {
		tag, err := tx.Exec(ctx, s.loadSQL("repair_begin"), expectedCount)
		if err != nil {
			return err
		}
		if tag.RowsAffected() == 0 {
			return ErrConcurrentRepair
		}
		return repair(tx)
	})
}

func (c *StoredCounter) hasAmountsOf(row *counter.Row) bool {
	return c.Used == row.Used && c.Reserved == row.Reserved && c.Granted == row.Granted &&
		slices.Equal(c.Timeline.Slots, row.Timeline.Slots) && slices.Equal(c.Allocations, row.Allocations)
}

func (s *Store) writeRepairedCounter(ctx context.Context, tx pgx.Tx, r *CounterRepair, c *counter.KeyedRow, keepMemo bool) error {
	var timeline []byte
	if r.Spec.HasTimeline() {
		timeline = appendTimeline(nil, &c.Timeline)
	}
	var now int64 // Citus allows no volatile function in an UPDATE.
	if err := tx.QueryRow(ctx, s.loadSQL("clock")).Scan(&now, nil); err != nil {
		return err
	}
	_, err := tx.Exec(ctx, s.loadSQL("repair_write_counter"), pgx.NamedArgs{
		"limit_id": c.Limit, "period": c.Period.ToStd(), "subject": c.Subject,
		"account": r.AccountID, "ends_at": cmp.Or(r.PeriodEnd, r.Spec.ComputeEnd(c.Period, &c.Row)).ToStd(),
		"used": c.Used, "reserved": c.Reserved, "granted": c.Granted, "timeline": timeline, "keep_memo": keepMemo, "now": now,
		"allocations": string(appendStack(nil, c.Allocations)),
	})
	return err
}

type repairEvent struct {
	Limit       string            `json:"limit"`
	Subject     string            `json:"subject"`
	Member      bool              `json:"member,omitzero"` // the counter is one member's share of the limit
	Credit      string            `json:"credit,omitzero"` // the id of the credit that was repaired, in place of a counter
	WindowStart time.Time         `json:"window_start,omitzero"`
	Before      map[string]string `json:"before"`
	After       map[string]string `json:"after"`
}

// logRepair adds the repair to ration.events, and its adjustment, if any, to the history.
func (s *Store) logRepair(ctx context.Context, tx pgx.Tx, r *CounterRepair, before *StoredCounter, after *counter.Row) error {
	format := r.Spec.Unit.FormatAmount
	formatAmounts := func(used, reserved, granted int64) map[string]string {
		return map[string]string{"used": format(used), "reserved": format(reserved), "granted": format(granted)}
	}
	event := repairEvent{
		Limit: r.Spec.Name, Subject: r.Subject, Member: r.Spec.CountsMembers,
		Before: formatAmounts(before.Used, before.Reserved, before.Granted), After: formatAmounts(after.Used, after.Reserved, after.Granted),
	}
	if r.Period != 0 {
		event.WindowStart = r.Period.ToStd()
	}
	if err := logAction(ctx, s, tx, "repair", r.Actor, event); err != nil || len(r.HistoryAdjustment) == 0 {
		return err
	}
	labels := appendLabels(nil, map[string]string{"limit": event.Limit, "subject": event.Subject, "used": format(after.Used)})
	terms := appendTerms(nil, &quota.PricesAndHolds{Holds: r.HistoryAdjustment}, "")
	_, err := tx.Exec(ctx, s.loadSQL("repair_add_adjustment"), r.Actor, string(labels), terms)
	return err
}
