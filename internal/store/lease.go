package store

import (
	"context"
	"fmt"
	"time"
	"uuid"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/quota"
)

// LeaseDuration is how long the lease of a job that was killed blocks a prune.
const LeaseDuration = 30 * time.Second

var errLeaseExpired = &quota.Error{
	Code: quota.Unavailable, Reason: "PRUNED_MEANWHILE",
	Message: fmt.Sprintf("the job could not renew its lease for %s, because its replica or its caller stalled, "+
		"and a prune may have deleted history that it was reading: run it again after the prune has finished", LeaseDuration),
}

// Lease blocks every prune while a job reads the history. It is a row of ration.readers.
type Lease struct {
	// PrunedBefore is the latest cutoff of any prune, or zero.
	PrunedBefore dbtime.Time

	store  *Store
	id     uuid.UUID
	server ServerID // for confirmRead
}

// AcquireLease waits for a prune's current transaction, and blocks its next one.
func (s *Store) AcquireLease(ctx context.Context) (*Lease, error) {
	server, err := s.beginReplicatedRead(ctx)
	if err != nil {
		return nil, err
	}
	l := &Lease{store: s, id: uuid.New(), server: server}
	return l, s.transact(ctx, func(tx pgx.Tx) error {
		if err := tx.QueryRow(ctx, s.loadSQL("lock_pruned")).Scan(&l.PrunedBefore, nil); err != nil {
			return err
		}
		_, err := tx.Exec(ctx, s.loadSQL("add_lease"), l.id, LeaseDuration)
		return err
	})
}

// Renew extends the lease. Its success proves that nothing has been pruned so far,
// because a prune deletes an expired lease before it does anything else. It also proves that
// all that the job has read would survive a failover.
func (l *Lease) Renew(ctx context.Context) error {
	tag, err := l.store.pool.Exec(ctx, l.store.loadSQL("renew_lease"), l.id, LeaseDuration)
	if err != nil {
		return err
	}
	if tag.RowsAffected() == 0 {
		return errLeaseExpired
	}
	return l.store.confirmRead(ctx, l.server)
}

// Release ends the lease, even if ctx has ended. If that fails, the lease expires.
func (l *Lease) Release(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*time.Second)
	defer cancel()
	_, _ = l.store.pool.Exec(ctx, l.store.ResolveNames("DELETE FROM ration.readers WHERE id = $1"), l.id)
}
