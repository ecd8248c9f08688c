package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"time"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

const (
	// attemptTimeout is how soon a network that drops every packet is noticed.
	attemptTimeout = 2500 * time.Millisecond
	// maxBatchCounters keeps an attempt well within that, however many limits apply to a call.
	maxBatchCounters = 8192
	// maxBatchPolicyLoads does the same for the old policy versions that an attempt reads and parses.
	maxBatchPolicyLoads = 2
)

// attempt is one try at committing a batch of jobs.
type attempt struct {
	*Engine
	jobs      []*Job
	mode      safeguards
	startedAt time.Time
	isPreview bool // the decision is not stored

	rules *quota.Rules
	tx    *store.Tx
	batch *quota.Batch
	now   dbtime.Time // the database's time
	// deadline is zero if the clock was read. Otherwise now is an estimate, and the write
	// fails if the database's time has reached deadline.
	deadline     dbtime.Time
	skipsAnyRead bool
}

// run commits the jobs and answers them. If it returns an error, it has answered none of
// a.jobs, and retryRules says what to do.
func (a *attempt) run(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, attemptTimeout)
	defer cancel()
	decision, err := a.executeAndReload(ctx)
	a.recordTimings(decision, err)
	if err == nil {
		a.respondWhenReplicated(Outcome{Jobs: a.jobs, Decision: decision}, a.tx.LocalCommitServer)
	}
	return err
}

// executeAndReload is execute. If that fails on stale rules or accounts, it reloads them for the next attempt.
func (a *attempt) executeAndReload(ctx context.Context) (*quota.Decision, error) {
	decision, err := a.execute(ctx)
	switch {
	case errors.Is(err, errStaleRules):
		err = cmp.Or(a.reloadRules(ctx, a.rules), err)
	case errors.Is(err, store.ErrStaleAccounts):
		err = cmp.Or(a.speculator.accounts.removeChanged(ctx, a.store), err)
	case err == nil && a.tx.AccountsRevision != 0:
		a.speculator.accounts.observeRevision(a.tx.AccountsRevision)
	}
	return decision, err
}

// execute plans, loads, decides and commits the batch. That takes from one round trip to
// Postgres, for the commit alone, to five.
func (a *attempt) execute(ctx context.Context) (_ *quota.Decision, err error) {
	defer func() {
		// A call that crashed its replica would be retried on the next one, and crash them all.
		if p := recover(); p != nil {
			err = fmt.Errorf("%w: %v\n%s", errPanicked, p, debug.Stack())
		}
	}()
	if a.rules = a.Engine.rules.Load(); a.rules == nil {
		return nil, errStaleRules
	}
	if a.tx, err = a.store.Begin(ctx, a.mode.getLocking()); err != nil {
		return nil, err
	}
	defer a.tx.Close(ctx)

	if err := a.plan(ctx); err != nil {
		return nil, err
	}
	if keys := listTimelineKeys(a.batch.Counters); len(keys) > 0 {
		a.timelineLocks.lock(keys)
		defer a.timelineLocks.unlock(keys)
	}
	if err := a.load(ctx); err != nil {
		return nil, err
	}
	decision := a.decide()
	if a.isPreview {
		_, err = a.tx.Write(ctx, nil, &quota.Decision{At: a.now}) // It checks the accounts.
		return decision, err
	}
	if err := a.failUnconfirmableJobs(decision); err != nil {
		return nil, err
	}
	return decision, a.commit(ctx, decision)
}

// plan finds the reservations that the calls name, and the counters that they need.
func (a *attempt) plan(ctx context.Context) error {
	calls := make([]*quota.Call, len(a.jobs))
	for i, j := range a.jobs {
		calls[i] = j.Call
		j.Call.BlockedByLimit, j.Call.QueuedCount = 0, 0
	}
	reservations, err := a.speculator.loadReservations(ctx, a.tx, calls, a.mode, a.startedAt)
	if err != nil {
		return err
	}
	if err := a.loadAccounts(ctx, calls, reservations); err != nil {
		return err
	}
	a.now, a.deadline = a.speculator.clock.estimate()
	a.batch = quota.NewBatch(a.rules, a.now, calls, reservations)
	if len(a.batch.Counters) > maxBatchCounters && len(a.jobs) > 1 {
		return errTooLarge
	}
	return a.loadOldPrices(ctx)
}

// loadOldPrices gives the batch the prices of the earlier policy versions that its calls use.
func (a *attempt) loadOldPrices(ctx context.Context) (err error) {
	loadedCount := 0
	for version := range a.batch.OldPrices {
		table, isCached := a.store.FindCachedPrices(version)
		if !isCached {
			if loadedCount++; loadedCount > maxBatchPolicyLoads {
				return errTooLarge
			}
			if table, err = a.store.LoadPrices(ctx, version); err != nil {
				return err
			}
		}
		a.batch.OldPrices[version] = table
	}
	return nil
}

// listTimelineKeys returns the keys of the rows that are written whole. If both workers
// read such a row, one of their writes fails, so it is cheaper for one to wait.
func listTimelineKeys(counters []*counter.Counter) (keys []counter.Key) {
	for _, c := range counters {
		if c.Spec.HasTimeline() {
			keys = append(keys, c.Key)
		}
	}
	return keys
}

// load reads the clock and the counters, except for what the speculator predicts.
func (a *attempt) load(ctx context.Context) error {
	toRead, needsClock := a.speculator.skipReads(a.batch, a.mode)
	if a.skipsAnyRead = len(toRead) < len(a.batch.Counters); !needsClock {
		return nil
	}
	reading, err := a.tx.ReadCounters(ctx, toRead)
	if err != nil {
		return err
	}
	a.now, a.deadline = reading.Now, 0
	a.speculator.clock.observe(a.now)
	switch {
	case reading.Revision != a.rules.Revision:
		return errStaleRules
	case !a.batch.IsValidAt(a.now):
		return errWindowEnded
	case len(reading.Skipped) > 0:
		a.deferJobsOn(reading.Skipped)
		return errJobsDeferred
	case a.batch.NeedsOutage(a.now):
		a.batch.Outage, err = a.tx.ReadOutage(ctx)
	}
	return err
}

// deferJobsOn removes the jobs that need one of the locked counters from the batch, and
// queues them again after a delay.
func (a *attempt) deferJobsOn(locked []*counter.Counter) {
	var blocked, remaining []*Job
	for i, j := range a.jobs {
		if a.batch.UsesAny(i, locked) {
			blocked = append(blocked, j)
		} else {
			remaining = append(remaining, j)
		}
	}
	a.jobs = remaining
	a.failJobs(errRowLocked, a.queue.pushDeferred(blocked)...)
}

func (a *attempt) decide() *quota.Decision {
	if a.waiterCount.Load() > 0 {
		a.prepareWaiters(a.batch, a.jobs, a.startedAt)
	}
	if a.deadline != 0 {
		return a.batch.DecideAtEstimate(a.now, a.deadline)
	}
	return a.batch.Decide(a.now)
}

// commit stores the decision if its preconditions hold, and updates it with what was stored.
func (a *attempt) commit(ctx context.Context, decision *quota.Decision) error {
	counters := a.batch.Counters
	if slices.ContainsFunc(counters, (*counter.Counter).NeedsRead) {
		return errMispredicted
	}
	storedAt, err := a.tx.Write(ctx, counters, decision)
	switch {
	case errors.Is(err, store.ErrConflict) && a.skipsAnyRead:
		return errMispredicted
	case errors.Is(err, store.ErrOutOfDate) && time.Since(a.startedAt) > quota.MaxWriteDelay/2:
		return errMispredicted // Postgres is too slow for the next batch's estimate too.
	case err != nil:
		return err
	}

	a.batch.Confirm(storedAt)
	a.fallback.enable(a.speculator.observeCommit(counters, decision, a.startedAt))
	a.queue.observeCommit(len(a.jobs), counters)
	if a.waiterCount.Load() > 0 {
		a.waitQueues.Wake(counters)
	}
	for _, c := range counters {
		if c.IsClamped() && c.IsChanged() {
			a.logFault(ctx, "a counter has less than its reservations hold: run `ration audit --repair`", "limit", c.Spec.Name, "subject", c.Subject)
		}
	}
	return nil
}
