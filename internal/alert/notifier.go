// Package alert logs the thresholds that have fired, and posts them to a webhook.
// It polls the table ration.alerts, which batches write, so no call waits for it.
package alert

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"sync"
	"time"

	"github.com/ration/ration/internal/periodic"
	"github.com/ration/ration/internal/store"
)

const (
	pollInterval       = 500 * time.Millisecond
	storeTimeout       = 5 * time.Second
	logBatchSize       = 500
	maxConcurrentPosts = 16

	// claimDuration is how long an alert stays claimed if its replica dies while posting it.
	claimDuration = postTimeout + 3*storeTimeout
	// A replica with no webhook leaves an alert for maxUnclaimedAge to one that has a webhook.
	// Without that bound, a webhook that is added later would get every alert that ever fired.
	maxUnclaimedAge = time.Hour
)

// Notifier delivers alerts for one replica. Any number may share a store.
type Notifier struct {
	Store      *store.Store
	Log        *slog.Logger
	Webhook    *Webhook // nil to only log
	CountPosts func(deliveredCount, failedCount int)

	hasLoggedDisabled bool // used only by postAlerts
}

// Run logs and posts alerts until ctx ends.
func (n *Notifier) Run(ctx context.Context) {
	tasks := periodic.NewGroup(ctx)
	n.startTask(tasks, n.logAlerts) // a separate task, so that a slow webhook does not delay the log
	if n.Webhook != nil {
		defer n.Webhook.client.CloseIdleConnections()
		n.startTask(tasks, n.postAlerts)
	} else {
		n.startTask(tasks, n.expireAlerts)
	}
	<-ctx.Done()
	tasks.Stop()
}

// startTask calls run every pollInterval, or without a delay while it has more to do.
func (n *Notifier) startTask(tasks *periodic.Group, run func(context.Context) (hasMore bool, err error)) {
	tasks.StartPacedTask(periodic.PacedTask{
		RetryDelay: pollInterval, Log: n.Log, FailureMessage: "alerts are delayed by a database error, and will be retried",
		Run: func(ctx context.Context) (time.Duration, error) {
			hasMore, err := run(ctx)
			if hasMore {
				return 0, err
			}
			return pollInterval, err
		},
	})
}

// newStoreContext ignores the cancellation of ctx, because a cancelled update may still commit.
func newStoreContext(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), storeTimeout)
}

func (n *Notifier) logAlerts(ctx context.Context) (hasMore bool, err error) {
	ctx, cancel := newStoreContext(ctx)
	defer cancel()
	alerts, err := n.Store.TakeUnloggedAlerts(ctx, logBatchSize)
	for _, a := range alerts {
		n.Log.WarnContext(ctx, "alert", "id", a.ID, "limit", a.Limit, "subject", a.Subject, "threshold", a.Threshold,
			"used", a.Unit.FormatAmount(a.Used), "max", a.Unit.FormatAmount(a.Max), "unit", a.Unit.String(), "shadow", a.Shadow)
	}
	return len(alerts) == logBatchSize, err
}

func (n *Notifier) expireAlerts(ctx context.Context) (hasMore bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	return false, n.Store.ExpireAlerts(ctx, maxUnclaimedAge)
}

// postAlerts holds no connection to Postgres while it posts. After a failed post, hasMore
// is false, so that a backlog for an unreachable webhook puts no load on the database.
func (n *Notifier) postAlerts(ctx context.Context) (hasMore bool, err error) {
	claimCtx, cancel := newStoreContext(ctx)
	defer cancel()
	if isEnabled, err := n.checkEndpoint(claimCtx); !isEnabled || err != nil {
		return false, err
	}
	alerts, err := n.Store.ClaimAlerts(claimCtx, maxConcurrentPosts, claimDuration)
	if err != nil || len(alerts) == 0 {
		return false, err
	}

	results := make([]postResult, len(alerts))
	var posting sync.WaitGroup
	for i, a := range alerts {
		posting.Go(func() { results[i] = n.Webhook.postAlert(ctx, a) })
	}
	posting.Wait()
	failedCount, err := n.recordResults(ctx, alerts, results)
	return len(alerts) == maxConcurrentPosts && failedCount == 0, err
}

// checkEndpoint reports whether the webhook may be posted to now. While it is disabled,
// alerts expire as they do on a replica with no webhook.
func (n *Notifier) checkEndpoint(ctx context.Context) (isEnabled bool, err error) {
	isDisabled, isThrottled, err := n.Store.GetWebhookState(ctx, n.Webhook.urlHash)
	if err != nil {
		return false, err
	}
	if isDisabled && !n.hasLoggedDisabled {
		n.Log.ErrorContext(ctx, "the webhook is disabled because it answered 410 Gone: change --alert-webhook, or delete its row from the table webhook_endpoints")
	}
	if n.hasLoggedDisabled = isDisabled; isDisabled {
		return false, n.Store.ExpireAlerts(ctx, maxUnclaimedAge)
	}
	return !isThrottled, nil
}

// recordResults stores the result of each of alerts, and any restriction of the whole endpoint.
func (n *Notifier) recordResults(ctx context.Context, alerts []store.Alert, results []postResult) (failedCount int, err error) {
	posts := make([]store.Post, len(alerts))
	var disable bool
	var throttleDelay time.Duration
	for i, result := range results {
		var delay time.Duration
		posts[i], delay = scheduleRetry(alerts[i], result)
		disable, throttleDelay = disable || result.statusCode == http.StatusGone, max(throttleDelay, delay)
	}
	failedCount = n.logFailures(ctx, posts)

	ctx, cancel := newStoreContext(ctx)
	defer cancel()
	if disable || throttleDelay > 0 {
		err = n.Store.RestrictWebhook(ctx, n.Webhook.urlHash, disable, throttleDelay)
	}
	return failedCount, errors.Join(err, n.Store.RecordPosts(ctx, posts))
}

func (n *Notifier) logFailures(ctx context.Context, posts []store.Post) (failedCount int) {
	var lastRetried store.Post
	for _, p := range posts {
		if p.Failure == "" {
			continue
		}
		if failedCount++; p.RetryIn == 0 {
			n.Log.ErrorContext(ctx, "an alert was not delivered and will not be posted again", "id", p.ID, "error", p.Failure)
		} else {
			lastRetried = p
		}
	}
	n.CountPosts(len(posts)-failedCount, failedCount)
	if lastRetried.RetryIn > 0 && ctx.Err() == nil {
		n.Log.WarnContext(ctx, "posting alerts to the webhook failed, and will be retried", "alerts", failedCount, "error", lastRetried.Failure, "retry_in", lastRetried.RetryIn.Round(time.Second))
	}
	return failedCount
}
