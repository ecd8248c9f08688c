package store

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype/zeronull"
)

// StopClock holds the schema's clock at a time, or lets it run if that is zero. It returns the
// value that restores the previous state. It refuses a schema that is in production.
func (s *Store) StopClock(ctx context.Context, at time.Time) (previous time.Time, err error) {
	err = s.pool.QueryRow(ctx, s.loadSQL("stop_clock"), zeronull.Timestamptz(at)).Scan((*zeronull.Timestamptz)(&previous))
	if errors.Is(err, pgx.ErrNoRows) {
		err = ErrClaimedByServe
	}
	return previous, err
}
