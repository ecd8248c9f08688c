package store

import "context"

// AcquireSmallRollup starts a round that has many short steps, and returns the function that
// runs the next one. It returns nil if another round has the lease.
func (s *Store) AcquireSmallRollup(ctx context.Context) (runStep func(context.Context) (isDone bool, err error), err error) {
	r, err := s.acquireRollup(ctx, 0, rollupLimits{queuePageSize: 4, sumsPageSize: 3, maxBatches: 10, maxSumsBytes: 4000})
	if r == nil {
		return nil, err
	}
	return r.runStep, nil
}

// IsLeaseLost reports whether a step failed because another round has taken the lease.
func IsLeaseLost(err error) bool { return hasSQLState(err, sqlStateLeaseLost) }
