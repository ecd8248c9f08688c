package store

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/quota"
)

type pauseEvent struct {
	User   string            `json:"user,omitempty"`
	Labels map[string]string `json:"labels,omitempty"`
	actionNote
}

// AddPause refuses the calls that p matches from now on. It changes nothing if an equal pause exists.
func (s *Store) AddPause(ctx context.Context, p quota.Pause, action Action) (result ActionResult, err error) {
	if p, err = p.Normalize(); err != nil {
		return result, err
	}
	if p.Labels == nil {
		p.Labels = map[string]string{}
	}
	return s.changePause(ctx, "pause", p, action, func(tx pgx.Tx, stored []quota.Pause) (isChanged bool, err error) {
		if len(stored) == 0 {
			_, err = tx.Exec(ctx, s.loadSQL("add_pause"), p.User, p.Labels, action.Actor)
		}
		return len(stored) == 0, err
	})
}

// RemovePause deletes the pause with the selector of p, if there is one.
func (s *Store) RemovePause(ctx context.Context, p quota.Pause, action Action) (ActionResult, error) {
	return s.changePause(ctx, "resume", normalizeStoredPause(p), action, func(tx pgx.Tx, stored []quota.Pause) (isChanged bool, err error) {
		for _, row := range stored {
			if _, err := tx.Exec(ctx, s.loadSQL("remove_pause"), row.User, row.Labels); err != nil {
				return false, err
			}
		}
		return len(stored) > 0, nil
	})
}

// changePause calls change with the stored pauses that equal p.
func (s *Store) changePause(
	ctx context.Context, kind string, p quota.Pause, action Action, change func(pgx.Tx, []quota.Pause) (isChanged bool, err error),
) (ActionResult, error) {
	return s.commitAction(ctx, action, actionSpec{
		kind: kind, revisionColumn: "revision", arguments: pauseEvent{User: p.User, Labels: p.Labels}, user: p.User, labels: p.Labels,
		apply: func(tx pgx.Tx) (any, error) {
			stored, err := s.findEqualPauses(ctx, tx, p)
			if err != nil {
				return nil, err
			}
			if isChanged, err := change(tx, stored); err != nil || !isChanged {
				return nil, err
			}
			return pauseEvent{p.User, p.Labels, action.getNote()}, nil
		},
	})
}

// ListPauses returns the pauses in force. Unlike [Store.LoadRules], it does not parse the policy.
func (s *Store) ListPauses(ctx context.Context) (pauses []quota.Pause, err error) {
	err = s.transact(ctx, func(tx pgx.Tx) error {
		pauses, err = s.readPauses(ctx, tx)
		return err
	})
	return pauses, err
}

func (s *Store) readPauses(ctx context.Context, tx pgx.Tx) ([]quota.Pause, error) {
	rows, _ := tx.Query(ctx, s.ResolveNames("SELECT user_id, labels FROM ration.pauses"))
	pauses, err := pgx.CollectRows(rows, pgx.RowToStructByPos[quota.Pause])
	for i := range pauses {
		pauses[i] = normalizeStoredPause(pauses[i])
	}
	return pauses, err
}

// findEqualPauses returns the rows, as stored, that match the same calls as the normalized p.
func (s *Store) findEqualPauses(ctx context.Context, tx pgx.Tx, p quota.Pause) ([]quota.Pause, error) {
	rows, _ := tx.Query(ctx, s.ResolveNames("SELECT user_id, labels FROM ration.pauses WHERE user_id IN ($1, '')"), p.User)
	stored, err := pgx.CollectRows(rows, pgx.RowToStructByPos[quota.Pause])
	return slices.DeleteFunc(stored, func(row quota.Pause) bool { return !p.Equal(normalizeStoredPause(row)) }), err
}

// normalizeStoredPause leaves a selector that Normalize rejects unchanged, because
// stored format 1 has such rows, and RemovePause must be able to delete them.
func normalizeStoredPause(p quota.Pause) quota.Pause {
	normalized, _ := p.Normalize()
	return normalized
}
