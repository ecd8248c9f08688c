package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/policy"
)

// Alert is a threshold that has fired.
type Alert struct {
	ID          string
	At          time.Time
	Limit       string
	DisplayName string // of the limit in the policy in force, if it has one
	Unit        policy.Unit
	Shadow      bool
	Subject     string
	WindowStart *time.Time // nil for a lifetime limit
	Threshold   int        // percent
	Used, Max   int64
	Attempts    int // to post it, including the current one
	// RetryDuration is the time since the first attempt.
	RetryDuration time.Duration
}

// Post is the result of an attempt to post an alert.
type Post struct {
	ID      string        `json:"id"`
	Failure string        `json:"failure,omitempty"` // empty if it was delivered
	RetryIn time.Duration `json:"retry_in_ns"`       // zero if it is not posted again
}

// TakeUnloggedAlerts returns up to maxCount alerts that no replica has taken for logging.
func (s *Store) TakeUnloggedAlerts(ctx context.Context, maxCount int) ([]Alert, error) {
	return s.takeAlerts(ctx, "SELECT id FROM ration.alerts WHERE NOT logged ORDER BY at LIMIT $1", maxCount, "take_unlogged_alerts")
}

// ClaimAlerts returns up to maxCount alerts that are due to be posted, and hides them from
// other replicas until [Store.RecordPosts] or the end of the lease.
func (s *Store) ClaimAlerts(ctx context.Context, maxCount int, lease time.Duration) ([]Alert, error) {
	return s.takeAlerts(ctx, "SELECT id FROM ration.alerts WHERE post_at <= now() ORDER BY post_at LIMIT $1", maxCount, "claim_alerts", lease)
}

// RecordPosts marks claimed alerts as delivered, or sets their next attempt.
func (s *Store) RecordPosts(ctx context.Context, posts []Post) error {
	_, err := s.pool.Exec(ctx, s.loadSQL("record_posts"), posts)
	return err
}

// GetWebhookState returns what [Store.RestrictWebhook] has set for the URL with urlHash.
func (s *Store) GetWebhookState(ctx context.Context, urlHash []byte) (isDisabled, isThrottled bool, err error) {
	err = s.pool.QueryRow(ctx, s.loadSQL("get_webhook_endpoint"), urlHash).Scan(&isDisabled, &isThrottled)
	return isDisabled, isThrottled, err
}

// RestrictWebhook stops every replica's posts to the URL with urlHash: for throttleDelay, or
// with disable until an operator deletes its row.
func (s *Store) RestrictWebhook(ctx context.Context, urlHash []byte, disable bool, throttleDelay time.Duration) error {
	_, err := s.pool.Exec(ctx, s.loadSQL("restrict_webhook_endpoint"), urlHash, disable, throttleDelay)
	return err
}

// ExpireAlerts cancels the posts that have been due for maxAge with no replica claiming them.
func (s *Store) ExpireAlerts(ctx context.Context, maxAge time.Duration) error {
	_, err := s.pool.Exec(ctx, s.loadSQL("expire_alerts"), maxAge)
	return err
}

// takeAlerts selects up to maxCount ids with dueQuery, and waits until those alerts would survive
// a failover. It then passes the ids and args to update, which returns rows of ration.alerts.
func (s *Store) takeAlerts(ctx context.Context, dueQuery string, maxCount int, update string, args ...any) ([]Alert, error) {
	server, err := s.beginReplicatedRead(ctx)
	if err != nil {
		return nil, err
	}
	rows, _ := s.pool.Query(ctx, s.ResolveNames(dueQuery), maxCount)
	ids, err := pgx.CollectRows(rows, pgx.RowTo[[16]byte])
	if err != nil || len(ids) == 0 {
		return nil, err
	}
	if err := s.confirmRead(ctx, server); err != nil {
		return nil, err
	}
	stored, err := s.GetPolicy(ctx, 0)
	if err != nil && !IsPolicyUnreadable(err) {
		return nil, err
	}
	rows, _ = s.pool.Query(ctx, "WITH taken AS ("+s.loadSQL(update)+")\n"+s.loadSQL("describe_alerts"), append([]any{ids}, args...)...)
	return pgx.CollectRows(rows, func(row pgx.CollectableRow) (a Alert, err error) {
		var unit string
		err = row.Scan(&a.ID, &a.At, &a.Limit, &unit, &a.Shadow, &a.Subject, &a.WindowStart, &a.Threshold, &a.Used, &a.Max, &a.Attempts, &a.RetryDuration)
		if err == nil {
			a.Unit, err = policy.ParseUnit(unit)
		}
		if stored.Policy != nil && stored.Policy.GetLimit(a.Limit) != nil {
			a.DisplayName = stored.Policy.GetLimit(a.Limit).DisplayName
		}
		return a, err
	})
}
