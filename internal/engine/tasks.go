package engine

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/periodic"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/sleep"
)

const (
	expiryInterval = 250 * time.Millisecond
	// expiryTimeout is when the store returns a reservation again, if it is still open.
	expiryTimeout = time.Second
	// maxQueuedExpiries leaves the queue to live calls while a backlog is expired.
	maxQueuedExpiries = 256

	// heartbeatInterval is well below the gap of one second that counts as an outage.
	heartbeatInterval = 250 * time.Millisecond

	cleanupInterval = time.Minute
	// cleanupGracePeriod keeps a counter until most reservations made in its window have closed.
	cleanupGracePeriod = time.Hour

	lockWatchInterval = 250 * time.Millisecond
	// idleLockWatchInterval applies while no batch has met a lock. A frozen replica can still block an operator.
	idleLockWatchInterval = 2 * time.Second
)

func (e *Engine) startTasks(ctx context.Context) {
	e.tasks = periodic.NewGroup(ctx)
	e.startMeasuringRoundTrip()
	e.tasks.StartTask(expiryInterval, e.expireOrProbe)
	e.tasks.StartTask(heartbeatInterval, e.writeHeartbeat)
	e.tasks.StartTask(cleanupInterval, func(ctx context.Context) {
		if err := e.DeleteEndedCounters(ctx); err != nil && ctx.Err() == nil && e.IsReady() {
			e.log.WarnContext(ctx, "could not delete the counters of ended windows", "error", err)
		}
	})
	lastWatchedAt := time.Now()
	e.tasks.StartTask(lockWatchInterval, func(ctx context.Context) {
		now := time.Now()
		if isSkipping := e.fallback.isSkippingLocked(now); isSkipping || now.Sub(lastWatchedAt) >= idleLockWatchInterval {
			lastWatchedAt = now
			e.watchLocks(ctx, isSkipping)
		}
	})
}

// expireOrProbe also serves as the health check of Postgres, whether the replica is busy or idle.
func (e *Engine) expireOrProbe(ctx context.Context) {
	if cause := e.outage.Load(); cause != nil {
		e.probeDatabase(ctx, *cause)
	} else if err := e.ExpireReservations(ctx); err != nil && ctx.Err() == nil {
		e.reportFailure(ctx, err)
	}
}

// ExpireReservations closes the reservations whose ttl has passed. The engine calls it
// several times a second.
func (e *Engine) ExpireReservations(ctx context.Context) error {
	for hasMore := true; hasMore; {
		queryCtx, cancel := context.WithTimeout(ctx, attemptTimeout)
		ids, more, err := e.store.TakeExpired(queryCtx)
		cancel()
		if hasMore = more; err != nil {
			return err
		}
		for chunk := range slices.Chunk(ids, maxQueuedExpiries) {
			if e.runExpireCalls(chunk); ctx.Err() != nil {
				return ctx.Err()
			}
		}
	}
	return nil
}

// runExpireCalls submits an Expire call for each id, and waits for the results.
func (e *Engine) runExpireCalls(ids []quota.ID) {
	var pending sync.WaitGroup
	pending.Add(len(ids))
	done, deadline := func(*Job) { pending.Done() }, time.Now().Add(expiryTimeout)
	jobs := make([]*Job, len(ids))
	for i, id := range ids {
		jobs[i] = &Job{Call: &quota.Call{Op: quota.Expire, ID: id}, Deadline: deadline, Done: done}
	}
	e.Submit(jobs...)
	pending.Wait()
}

// writeHeartbeat ignores errors, because a missing heartbeat is how an outage is recorded.
func (e *Engine) writeHeartbeat(ctx context.Context) {
	if e.IsReady() {
		ctx, cancel := context.WithTimeout(ctx, attemptTimeout)
		defer cancel()
		_ = e.store.WriteHeartbeat(ctx)
	}
}

// DeleteEndedCounters deletes the counters of short windows that ended over an hour ago.
// The engine calls it every minute.
func (e *Engine) DeleteEndedCounters(ctx context.Context) error {
	// The rules of an idle replica may be stale.
	if err := e.reloadRules(ctx, e.rules.Load()); err != nil {
		return err
	}
	for _, spec := range e.rules.Load().ListSpecs() {
		for after, hasMore := (counter.Key{Limit: spec.ID, Period: -1}), spec.IsShortLived(); hasMore; {
			startedAt := time.Now()
			pageCtx, cancel := context.WithTimeout(ctx, attemptTimeout)
			var err error
			after, hasMore, err = e.store.DeleteEndedCounters(pageCtx, after, cleanupGracePeriod)
			cancel()
			if err != nil {
				return err
			}
			if hasMore {
				sleep.For(ctx, min(10*time.Since(startedAt), time.Second)) // Use at most a tenth of Postgres's time.
			}
		}
	}
	return nil
}

// watchLocks ends the sessions of frozen replicas. If batches skip locked rows and some
// other session still holds one, it keeps them skipping.
func (e *Engine) watchLocks(ctx context.Context, isSkipping bool) {
	queryCtx, cancel := context.WithTimeout(ctx, attemptTimeout)
	defer cancel()
	switch sessionCount, err := e.store.TerminateStalledSessions(queryCtx); {
	case sessionCount > 0:
		e.log.WarnContext(ctx, "ended the sessions of a frozen replica", "sessions", sessionCount)
	case err != nil && isSkipping && e.IsReady() && ctx.Err() == nil:
		e.log.WarnContext(ctx, "could not look for frozen replicas", "error", err)
	}
	if !isSkipping {
		return
	}
	// After an error, the next batch that waits for the row enables skipping again.
	if isHeld, _ := e.store.HasLockedCounters(queryCtx); isHeld {
		e.fallback.enable(skipLocked | useOneWorker)
	}
}
