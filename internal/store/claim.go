package store

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5/pgtype/zeronull"
)

var (
	// ErrClaimedByServe is the error of [Store.ClaimForDev] for a schema that is in production.
	ErrClaimedByServe = errors.New("`ration serve` has used this database, and dev would open it without keys: use another database or --schema")

	errClockMoved = errors.New("this database's clock was moved by `ration dev --clock`: serve from another database or --schema")
)

// ClaimForServe marks the schema as in production. It refuses a schema whose clock has been
// moved, because its rows may be dated in the future. On a standby it only checks the clock,
// and leaves the mark to the replicas of the primary.
func (s *Store) ClaimForServe(ctx context.Context) error {
	if s.IsOnStandby() {
		return s.claimSchema(ctx, errClockMoved, s.ResolveNames("SELECT FROM ration.settings WHERE clock_offset = '0'"))
	}
	return s.claimSchema(ctx, errClockMoved, s.ResolveNames("UPDATE ration.settings SET served = true WHERE clock_offset = '0'"))
}

// ClaimForDev refuses a schema that is in production, because dev requires no keys. Unless
// clock is zero, the schema's clock continues from that instant.
func (s *Store) ClaimForDev(ctx context.Context, clock time.Time) error {
	return s.claimSchema(ctx, ErrClaimedByServe, s.loadSQL("claim_for_dev"), zeronull.Timestamptz(clock))
}

// claimSchema runs sql, and returns refusal if it matches no row.
func (s *Store) claimSchema(ctx context.Context, refusal error, sql string, args ...any) error {
	tag, err := s.pool.Exec(ctx, sql, args...)
	if err != nil {
		return fmt.Errorf("claim schema %s: %w", s.schema, err)
	}
	if tag.RowsAffected() == 0 {
		return refusal
	}
	return nil
}
