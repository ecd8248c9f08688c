package store

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	pg "github.com/ration/ration/internal/pgpipeline"
	"github.com/ration/ration/internal/quota"
)

// This file converts between a batch's values and the columns of its SQL functions. Each
// argument of ration.write_batch has one encoder here, and a type in migrations/functions
// that documents the fields. The encoder lists the fields in the order of the type.

// encodeHeader returns a ration.batch_header.
func encodeHeader(r *pg.Request, d *quota.Decision, accounts requiredAccounts) pg.Param {
	storeAt, deadline, rulesRevision := pg.EncodeTime(d.At), pg.EncodeNull(pg.Time), pg.EncodeNull(pg.Int64)
	if p := d.Preconditions; p != nil {
		deadline, rulesRevision = pg.EncodeTime(p.Deadline), pg.EncodeInt64(p.RulesRevision)
		if !p.KeepsTime {
			storeAt = pg.EncodeNull(pg.Time)
		}
	}
	accountIDs, accountsRevision := r.NewArray(pg.Text), pg.EncodeNull(pg.Int64)
	for _, id := range accounts.ids {
		accountIDs.AppendText(id)
	}
	if len(accounts.ids) > 0 {
		accountsRevision = pg.EncodeInt64(accounts.revision)
	}
	return r.EncodeRecord(pg.EncodeTime(d.At), storeAt, deadline, rulesRevision, encodeIDs(r, d.AssumedNewIDs), accountIDs.Encode(), accountsRevision)
}

func encodeIDs(r *pg.Request, ids []quota.ID) pg.Param {
	array := r.NewArray(pg.UUID)
	for _, id := range ids {
		array.AppendUUIDOrNull(id)
	}
	return array.Encode()
}

func encodeKeys(r *pg.Request, counters []*counter.Counter) (limitID, period, subject *pg.Array) {
	limitID, period, subject = r.NewArray(pg.Int32), r.NewArray(pg.Time), r.NewArray(pg.Text)
	for _, c := range counters {
		limitID.AppendInt32(c.Limit)
		period.AppendTime(c.Period)
		subject.AppendText(c.Subject)
	}
	return limitID, period, subject
}

// encodeCounterWrites returns a ration.counter_writes.
func encodeCounterWrites(r *pg.Request, changed []*counter.Counter) (pg.Param, error) {
	var (
		limitID, period, subject                     = encodeKeys(r, changed)
		isUnchanged                                  = r.NewArray(pg.Bool)
		mayCreate, endsAt                            = r.NewArray(pg.Bool), r.NewArray(pg.Time)
		usedDelta, reservedDelta, maximum            = r.NewArray(pg.Int64), r.NewArray(pg.Int64), r.NewArray(pg.Int64)
		granted, timeline, memo                      = r.NewArray(pg.Int64), r.NewArray(pg.Bytea), r.NewArray(pg.JSON)
		ceiling, revision, isReadSkipped             = r.NewArray(pg.Int64), r.NewArray(pg.Int64), r.NewArray(pg.Bool)
		overrideMax, overrideUntil, overrideRevision = r.NewArray(pg.Int64), r.NewArray(pg.Time), r.NewArray(pg.Int64)
		allocations, account, floor                  = r.NewArray(pg.Text), r.NewArray(pg.Text), r.NewArray(pg.Int64)
		walletChecksum                               = r.NewArray(pg.Int64)
		packedTimeline, stack                        []byte
	)
	for _, c := range changed {
		w := c.BuildWrite()
		var (
			end       dbtime.Time
			stateJSON []byte
			override  counter.Override
			accountID string
			err       error
		)
		if w.RequireRevision || w.MayCreate {
			end = c.ComputeEnd()
		}
		if w.MayCreate || !c.IsUnread() {
			accountID = c.AccountID
		}
		if packedTimeline = packedTimeline[:0]; c.Spec.HasTimeline() && c.IsChanged() {
			packedTimeline = appendTimeline(packedTimeline, &w.Row.Timeline)
		}
		if (w.RequireRevision || c.IsReadSkipped()) && !w.Row.State.IsZero() {
			if stateJSON, err = json.Marshal(&w.Row.State); err != nil {
				return pg.Param{}, err
			}
		}
		assumesOverride := c.IsUnread() && c.Override != nil
		if assumesOverride {
			override = *c.Override
		}

		isUnchanged.AppendTrueOrNull(!c.IsChanged())
		mayCreate.AppendTrueOrNull(w.MayCreate)
		usedDelta.AppendInt64(w.Delta.Used)
		reservedDelta.AppendInt64(w.Delta.Reserved)
		maximum.AppendInt64(w.Row.Max)
		granted.AppendInt64If(w.RequireRevision || c.IsReadSkipped() && w.Row.Granted != 0, w.Row.Granted)
		endsAt.AppendTimeOrNull(end)
		timeline.AppendBytesOrNull(packedTimeline)
		memo.AppendBytesOrNull(stateJSON)
		stack = appendStack(stack[:0], w.Row.Allocations)
		allocations.AppendBytesOrNull(stack)
		account.AppendTextOrNull(accountID)

		floor.AppendInt64OrNull(w.MinTotal)
		ceiling.AppendInt64(w.MaxTotal)
		revision.AppendInt64If(w.RequireRevision, w.Row.Revision)
		isReadSkipped.AppendTrueOrNull(c.IsReadSkipped())
		overrideMax.AppendInt64If(assumesOverride, override.Max)
		overrideUntil.AppendTimeOrNull(override.Until)
		overrideRevision.AppendInt64If(c.IsUnread(), c.OverrideRevision)
		walletChecksum.AppendInt64If(c.IsUnread() && c.Wallet != nil, c.Wallet.ComputeChecksum())
	}
	return r.EncodeColumns(
		limitID, period, subject,
		isUnchanged, mayCreate, usedDelta, reservedDelta, maximum, granted, endsAt, timeline, memo, allocations, account,
		floor, ceiling, revision, isReadSkipped, overrideMax, overrideUntil, overrideRevision, walletChecksum,
	), nil
}

// decodeCounter loads c from the columns of ration.read_counters that follow credit_granted_at.
func decodeCounter(row *pg.Row, c *counter.Counter) error {
	stored := counter.Row{Revision: row.ReadInt64(), Used: row.ReadInt64(), Max: row.ReadInt64()}
	overrideUntil := row.ReadTime()
	*row = (*row)[2:] // Only a credit has these.
	stored.Reserved, stored.Granted = row.ReadInt64(), row.ReadInt64()
	var timelineErr, stateErr, stackErr error
	stored.Timeline, timelineErr = unpackTimeline(row.ReadBytes())
	if memo := row.ReadBytes(); memo != nil {
		stored.State, stateErr = decodeState(memo)
	}
	stored.Allocations, stackErr = decodeStack(readInts(row))
	c.Load(stored)
	if !row.IsNull() {
		c.Override = &counter.Override{Max: row.ReadInt64(), Until: overrideUntil}
	}
	if err := errors.Join(timelineErr, stateErr, stackErr); err != nil {
		return fmt.Errorf("%w: a counter of limit %s: %w", ErrInvalidData, c.Spec.Name, err)
	}
	return nil
}

func decodeState(memo []byte) (state counter.State, err error) {
	err = json.Unmarshal(memo, &state)
	return state, err
}

// encodeEvents returns a ration.event_rows. A zero value is stored as null, which takes no space in a row.
func encodeEvents(r *pg.Request, events []quota.Event) pg.Param {
	// Inserting in key order keeps two replicas that write the same events from deadlocking.
	sorted := make([]*quota.Event, len(events))
	for i := range events {
		sorted[i] = &events[i]
	}
	slices.SortFunc(sorted, func(a, b *quota.Event) int {
		return cmp.Or(a.ID.Compare(b.ID), cmp.Compare(a.Sequence, b.Sequence))
	})

	var (
		id, step, kind, actor           = r.NewArray(pg.UUID), r.NewArray(pg.Int32), r.NewArray(pg.Text), r.NewArray(pg.Text)
		userID, requestID, labels       = r.NewArray(pg.Text), r.NewArray(pg.Text), r.NewArray(pg.Text)
		parentID, occurredAt, expiresAt = r.NewArray(pg.UUID), r.NewArray(pg.Time), r.NewArray(pg.Time)
		tokens, input, output           = r.NewArray(pg.Int64), r.NewArray(pg.Int64), r.NewArray(pg.Int64)
		cacheRead, cacheWrite, cost     = r.NewArray(pg.Int64), r.NewArray(pg.Int64), r.NewArray(pg.Int64)
		costGiven, estimated, unpriced  = r.NewArray(pg.Bool), r.NewArray(pg.Bool), r.NewArray(pg.Bool)
		terms, forgiven, details        = r.NewArray(pg.Bytea), r.NewArray(pg.Bytea), r.NewArray(pg.Text)
		metadata, allocations           = r.NewArray(pg.Text), r.NewArray(pg.Text)
		buffer                          = make([]byte, 0, 256)
	)
	for _, e := range sorted {
		id.AppendUUIDOrNull(e.ID)
		step.AppendInt32(e.Sequence)
		kind.AppendText(string(e.Kind))
		actor.AppendText(e.Actor)
		userID.AppendTextOrNull(e.User)
		requestID.AppendTextOrNull(e.RequestID)
		labels.AppendBytesOrNull(appendLabels(buffer, e.Labels))
		parentID.AppendUUIDOrNull(e.Parent)
		occurredAt.AppendTimeOrNull(e.OccurredAt)
		expiresAt.AppendTimeOrNull(e.ExpiresAt)
		tokens.AppendInt64OrNull(e.Usage.SumTokens())
		input.AppendInt64OrNull(e.Usage.Input)
		output.AppendInt64OrNull(e.Usage.Output)
		cacheRead.AppendInt64OrNull(e.Usage.CacheRead)
		cacheWrite.AppendInt64OrNull(e.Usage.CacheWrite)
		cost.AppendInt64OrNull(e.Usage.CostNanoUSD)
		costGiven.AppendTrueOrNull(e.Usage.CostGiven)
		estimated.AppendTrueOrNull(e.Usage.Estimated)
		unpriced.AppendTrueOrNull(e.Usage.Unpriced)
		terms.AppendBytesOrNull(appendTerms(buffer, &e.PricesAndHolds, e.User))
		forgiven.AppendBytesOrNull(appendHolds(buffer, e.ClampedAmounts, e.User))
		details.AppendBytesOrNull(appendDetails(buffer, e.Usage.Details))
		metadata.AppendBytesOrNull(appendLabels(buffer, e.Metadata))
		allocations.AppendBytesOrNull(appendAllocations(buffer, e.Allocations))
	}
	return r.EncodeColumns(
		id, step, kind, actor, userID, requestID, labels, parentID, occurredAt, expiresAt,
		tokens, input, output, cacheRead, cacheWrite, cost, costGiven, estimated, unpriced, terms, forgiven, details,
		metadata, allocations,
	)
}

// decodeEvent sets e from the columns of ration.history, in the table's order. cache may be nil.
func decodeEvent(row *pg.Row, e *quota.Event, cache labelCache) error {
	e.ID, e.At, e.ExpiresAt, e.OccurredAt = row.ReadUUID(), row.ReadTime(), row.ReadTime(), row.ReadTime()
	u, tokens := &e.Usage, row.ReadInt64()
	u.Input, u.Output, u.CacheRead, u.CacheWrite, u.CostNanoUSD = row.ReadInt64(), row.ReadInt64(), row.ReadInt64(), row.ReadInt64(), row.ReadInt64()
	u.Unsplit = tokens - u.SumTokens()
	e.Sequence, u.CostGiven, u.Estimated, e.Parent = row.ReadInt32(), row.ReadBool(), row.ReadBool(), row.ReadUUID()
	e.Kind, e.Actor, e.User, e.RequestID = quota.EventKind(row.ReadText()), row.ReadText(), row.ReadText(), row.ReadText()

	var labelsErr, termsErr, clampedErr, detailsErr, metadataErr, allocationsErr error
	if labels := row.ReadBytes(); labels != nil {
		e.Labels, labelsErr = cache.decode(labels)
	}
	e.PricesAndHolds, termsErr = unpackTerms(row.ReadBytes(), e.User)
	e.ClampedAmounts, clampedErr = unpackHolds(row.ReadBytes(), e.User)
	u.Unpriced = row.ReadBool()
	u.Details, detailsErr = decodeDetails(row.ReadBytes())
	if metadata := row.ReadBytes(); metadata != nil {
		e.Metadata, metadataErr = labelCache(nil).decode(metadata)
	}
	e.Allocations, allocationsErr = decodeAllocations(row.ReadBytes())
	if err := errors.Join(labelsErr, termsErr, clampedErr, detailsErr, metadataErr, allocationsErr); err != nil {
		return fmt.Errorf("%w: step %d of reservation %s: %w", ErrInvalidData, e.Sequence, e.ID, err)
	}
	return nil
}

// eventRef identifies a row of ration.history.
type eventRef struct {
	id       quota.ID
	sequence int32
	at       dbtime.Time
}

// encodeEventRefs returns a ration.event_refs.
func encodeEventRefs(r *pg.Request, refs []eventRef) pg.Param {
	id, step, at := r.NewArray(pg.UUID), r.NewArray(pg.Int32), r.NewArray(pg.Time)
	for _, ref := range refs {
		id.AppendUUIDOrNull(ref.id)
		step.AppendInt32(ref.sequence)
		at.AppendTime(ref.at)
	}
	return r.EncodeColumns(id, step, at)
}

// encodeAlerts returns a ration.alert_rows.
func encodeAlerts(r *pg.Request, alerts []quota.Alert) pg.Param {
	limitID, subject, windowStart := r.NewArray(pg.Int32), r.NewArray(pg.Text), r.NewArray(pg.Time)
	threshold, used, maximum, shadow := r.NewArray(pg.Int32), r.NewArray(pg.Int64), r.NewArray(pg.Int64), r.NewArray(pg.Bool)
	for _, a := range alerts {
		limitID.AppendInt32(a.Limit)
		subject.AppendText(a.Subject)
		windowStart.AppendTime(a.WindowStart)
		threshold.AppendInt32(int32(a.Threshold))
		used.AppendInt64(a.Used)
		maximum.AppendInt64(a.Max)
		shadow.AppendBool(a.Shadow)
	}
	return r.EncodeColumns(limitID, subject, windowStart, threshold, used, maximum, shadow)
}

// decodeWriteResult reads the result of ration.write_batch, and passes each counter its stored amounts.
func (tx *Tx) decodeWriteResult(row *pg.Row, changed []*counter.Counter, p *quota.Preconditions) (storedAt dbtime.Time, err error) {
	tx.LocalCommitServer = ServerID(row.ReadTime())
	switch failure := row.ReadText(); failure {
	case "out of date":
		return 0, ErrOutOfDate
	case "conflict":
		return 0, ErrConflict
	case "stale accounts":
		return 0, ErrStaleAccounts
	}
	storedAt, checkedAt, overridesRevision := row.ReadTime(), row.ReadTime(), row.ReadInt64()
	if tx.AccountsRevision = row.ReadInt64(); p != nil {
		p.CheckedAt = checkedAt
	}
	positions, used, reserved, revisions := row.ReadArray(), row.ReadArray(), row.ReadArray(), row.ReadArray()
	for _, c := range changed {
		if c.IsUnread() {
			c.OverrideRevision = overridesRevision
		}
		if c.IsChanged() { // There is one position for each of these, in any order.
			changed[positions.ReadInt32()-1].Confirm(counter.Amounts{Used: used.ReadInt64(), Reserved: reserved.ReadInt64()}, revisions.ReadInt64())
		}
	}
	return storedAt, nil
}
