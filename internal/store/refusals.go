package store

import (
	"context"
	"slices"
	"time"

	"github.com/ration/ration/internal/quota"
)

// DeleteOldRefusals deletes a bounded number of the refusals that are past their retention.
func (s *Store) DeleteOldRefusals(ctx context.Context) (hasMore bool, err error) {
	now, err := s.ReadClock(ctx) // Citus allows nothing volatile in a DELETE
	if err != nil {
		return false, err
	}
	err = s.pool.QueryRow(ctx, s.loadSQL("delete_old_refusals"), cleanupPageSize, now.ToStd()).Scan(&hasMore)
	return hasMore, err
}

// RefusalRow is the calls of one user that one limit refused in one minute, with the
// amounts of the last one.
type RefusalRow struct {
	LastAt   time.Time `json:"last_at"`
	User     string    `json:"user_id"`    // empty if the replica's buffer was full
	Limit    string    `json:"limit_name"` // empty for a pause
	Reason   string    `json:"reason"`
	Shadow   bool      `json:"shadow"`
	Count    int64     `json:"count"`
	Cost     int64     `json:"cost"`
	Used     int64     `json:"used"`
	Reserved int64     `json:"reserved"`
	Max      int64     `json:"max"`

	RetryAt *time.Time        `json:"retry_at"`
	Labels  map[string]string `json:"labels"` // nil if they are not known
	Account string            `json:"account,omitempty"`

	// These are set only when it is read.
	Unit string   `json:"-"`
	Per  []string `json:"-"`

	// These are used only when it is written.
	CallCount      int64 `db:"-" json:"call_count"`       // how many of the calls' denials named this limit
	HasAccountPlan bool  `db:"-" json:"has_account_plan"` // the plan in Labels was not sent, so it is not stored
}

// GetCounterName returns whose counter refused. It returns nil for a pause, or if that is not known.
func (r *RefusalRow) GetCounterName() *quota.CounterName {
	if r.Limit == "" || r.Labels == nil && slices.ContainsFunc(r.Per, func(name string) bool { return name != ByUser }) {
		return nil
	}
	return quota.NewCounterName(r.Limit, r.Per, r.User, r.Labels)
}

// AddRefusals adds to ration.denials. No two of the rows may have the same key.
func (s *Store) AddRefusals(ctx context.Context, rows []RefusalRow) error {
	_, err := s.pool.Exec(ctx, s.loadSQL("add_refusals"), rows)
	return err
}
