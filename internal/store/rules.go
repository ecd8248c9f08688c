package store

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
)

// LoadRules reads the policy and the pauses as of one revision, and the time.
func (s *Store) LoadRules(ctx context.Context) (rules *quota.Rules, now dbtime.Time, err error) {
	options := pgx.TxOptions{IsoLevel: pgx.RepeatableRead, AccessMode: pgx.ReadOnly}
	err = pgx.BeginTxFunc(ctx, s.pool, options, func(tx pgx.Tx) error {
		var revision int64
		if err := tx.QueryRow(ctx, s.loadSQL("clock")).Scan(&now, &revision); err != nil {
			return err
		}
		stored, err := s.readPolicy(ctx, tx, 0)
		if err != nil && !errors.Is(err, quota.ErrNoPolicy) {
			return err
		}
		shapes, unreadable, err := s.readShapes(ctx, tx)
		if err != nil {
			return err
		}
		// An unreadable limit is fatal only while the policy has it, so an apply can fix it.
		for name, cause := range unreadable {
			if stored.Policy != nil && stored.Policy.GetLimit(name) != nil {
				return newUnreadablePolicyError(stored.Version, fmt.Errorf("limit %q: %w", name, cause))
			}
		}
		zoneHistory, err := s.readZoneHistory(ctx, tx, listZoneNames(maps.Values(shapes)))
		if err != nil {
			return err
		}
		zoneHistory.ResolveWindows(shapes)
		pauses, err := s.readPauses(ctx, tx)
		if err != nil {
			return err
		}
		rules = quota.NewRules(revision, stored.Policy, shapes, pauses)
		rules.ZoneVersion = zoneHistory.GetLatestUpdate().Version
		rules.PolicyVersions, err = s.readPolicyVersions(ctx, tx, stored.Policy)
		return err
	})
	if err != nil {
		return nil, 0, fmt.Errorf("load the policy: %w", err)
	}
	return rules, now, nil
}

// ReadClock reads the time by which calls are decided.
func (s *Store) ReadClock(ctx context.Context) (now dbtime.Time, err error) {
	err = s.pool.QueryRow(ctx, s.loadSQL("clock")).Scan(&now, nil)
	return now, err
}

// readShapes returns the stored limits by id, and by name the error of each that does not parse.
func (s *Store) readShapes(ctx context.Context, tx pgx.Tx) (map[int32]policy.Shape, map[string]error, error) {
	var (
		shapes, unreadable       = map[int32]policy.Shape{}, map[string]error{}
		id                       int32
		name, unit, window, zone string
		per                      []string
		resetDay                 int
		tokenWeights             []int64
	)
	rows, _ := tx.Query(ctx, s.ResolveNames(`SELECT id, name, per, unit, "window", timezone, reset_day, token_weights FROM ration.limits`))
	_, err := pgx.ForEachRow(rows, []any{&id, &name, &per, &unit, &window, &zone, &resetDay, &tokenWeights}, func() error {
		if shape, err := policy.ParseShape(name, per, unit, window, zone, resetDay); err != nil {
			unreadable[name] = err
		} else {
			if tokenWeights != nil {
				shape.TokenWeights = new(policy.TokenWeights(tokenWeights))
			}
			shapes[id] = shape
		}
		return nil
	})
	return shapes, unreadable, err
}

// changeRules commits an operator's change with a new revision, which makes every replica
// reload its rules. The lock on ration.settings serializes such changes across replicas.
func (s *Store) changeRules(ctx context.Context, change func(pgx.Tx) error) error {
	return s.commitChange(ctx, func(tx pgx.Tx) error {
		if err := s.advanceRevision(ctx, tx, "revision"); err != nil {
			return err
		}
		return change(tx)
	})
}

// advanceRevision raises a column of ration.settings to at least the current time. After a
// restore, an increment alone could reuse a revision that replicas still have cached.
func (s *Store) advanceRevision(ctx context.Context, tx pgx.Tx, column string) error {
	_, err := tx.Exec(ctx, s.ResolveNames("UPDATE ration.settings SET "+column+" = greatest("+column+" + 1, $1)"), time.Now().UnixMicro())
	return err
}

// logAction adds an operator's change to ration.events. The detail becomes JSON.
func logAction[Detail any](ctx context.Context, s *Store, tx pgx.Tx, kind, actor string, detail Detail) error {
	_, err := tx.Exec(ctx, s.loadSQL("log_scoped_action"), kind, actor, detail, nil)
	return err
}
