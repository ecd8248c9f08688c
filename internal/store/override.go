package store

import (
	"cmp"
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype/zeronull"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/quota"
)

type overrideEvent struct {
	Limit   string    `json:"limit"`
	Subject string    `json:"subject"`
	Max     string    `json:"max,omitempty"`
	Until   time.Time `json:"until,omitzero"`
	Cleared bool      `json:"cleared,omitempty"`

	PreviousMax string `json:"previous_max,omitempty"` // of the override that was in force
	actionNote
}

// SetOverride gives one subject of a limit its own maximum, or clears it if o is nil. The
// change applies to the next call on every replica.
func (s *Store) SetOverride(ctx context.Context, spec *counter.Spec, subject string, o *counter.Override, action Action) (ActionResult, error) {
	event := overrideEvent{Limit: spec.Name, Subject: subject, Cleared: true}
	sql, args := s.loadSQL("clear_override"), []any{spec.ID, subject}
	if o != nil {
		event.Cleared, event.Max = false, spec.Unit.FormatMaximum(o.Max)
		if o.Until != 0 {
			event.Until = o.Until.ToStd()
		}
		sql, args = s.loadSQL("set_override"), append(args, o.Max, zeronull.Timestamptz(event.Until))
	}
	name := cmp.Or(quota.ParseCounterName(spec.Name, spec.Per, subject), &quota.CounterName{})
	return s.commitAction(ctx, action, actionSpec{
		kind: "override", revisionColumn: "overrides_revision", arguments: event, user: name.User, labels: name.Labels,
		apply: func(tx pgx.Tx) (any, error) {
			var previous *int64
			if err := tx.QueryRow(ctx, s.loadSQL("get_override"), spec.ID, subject).Scan(&previous); err != nil {
				return nil, err
			}
			if tag, err := tx.Exec(ctx, sql, args...); tag.RowsAffected() == 0 {
				return nil, err
			}
			if event.actionNote = action.getNote(); previous != nil {
				event.PreviousMax = spec.Unit.FormatMaximum(*previous)
			}
			return event, nil
		},
	})
}

// CountOverridesAndGrants returns how many of a limit's overrides are in force at now,
// and how many of its credits and counters have part of a grant left.
func (s *Store) CountOverridesAndGrants(ctx context.Context, spec *counter.Spec, now dbtime.Time) (overrideCount, grantCount int64, err error) {
	period := spec.GetFirstLivePeriod(now)
	err = s.pool.QueryRow(ctx, s.loadSQL("count_overrides_and_grants"), spec.ID, period.ToStd(), now.ToStd()).Scan(&overrideCount, &grantCount)
	return overrideCount, grantCount, err
}
