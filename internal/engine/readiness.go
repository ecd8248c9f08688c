package engine

import (
	"context"
	"errors"
	"time"

	"github.com/ration/ration/internal/store"
)

var errOnStandby = errors.New("Postgres is a standby")

// IsReady reports whether Postgres accepted writes at the last check, which is made several times a second.
func (e *Engine) IsReady() bool { return e.outage.Load() == nil }

// CheckReady returns nil if [Engine.IsReady], and otherwise the reason, in words that a
// caller without a key may see.
func (e *Engine) CheckReady() error {
	switch cause := e.outage.Load(); {
	case cause == nil:
		return nil
	case errors.Is(*cause, store.ErrSchemaNewer):
		return store.ErrSchemaNewer
	case errors.Is(*cause, errOnStandby):
		return errOnStandby
	}
	return errors.New("Postgres is away")
}

// startOnStandby makes the replica not ready until probeDatabase can commit, as after a promotion.
func (e *Engine) startOnStandby(ctx context.Context) {
	e.outage.Store(&errOnStandby)
	e.store.Reconnect()
	e.log.InfoContext(ctx, "Postgres is a standby: this replica becomes ready when it is promoted")
}

// reportFailure logs an error of the store, and makes the replica not ready if another
// replica or a later attempt could succeed. An outage is logged once.
func (e *Engine) reportFailure(ctx context.Context, err error) {
	switch {
	case isTransient(err):
	case errors.Is(err, store.ErrSchemaNewer):
		if previous := e.outage.Swap(&err); previous == nil || !errors.Is(*previous, store.ErrSchemaNewer) {
			e.log.ErrorContext(ctx, "this replica refuses calls", "error", err)
		}
	case !store.IsOutage(err):
		e.logFault(ctx, "a transaction failed", "error", err)
	case e.outage.CompareAndSwap(nil, &err):
		e.log.ErrorContext(ctx, "Postgres is away", "error", err)
		e.store.Reconnect()
		e.speculator.forgetStoredData() // What comes back may be a backup, or a standby that was behind.
	}
}

// probeDatabase ends the outage that cause began, if a commit succeeds. A query is not
// enough, because a primary that is read-only or lacks its standby still answers one.
func (e *Engine) probeDatabase(ctx context.Context, cause error) {
	queryCtx, cancel := context.WithTimeout(ctx, attemptTimeout)
	defer cancel()
	err := e.store.CommitBarrier(queryCtx)
	if err == nil && store.IsDiskFull(cause) {
		err = e.store.CheckDiskSpace(queryCtx)
	}
	switch {
	case ctx.Err() != nil, isTransient(err):
	case errors.Is(err, store.ErrSchemaNewer):
		e.reportFailure(ctx, err)
	case !store.IsOutage(err): // Postgres answered. If it was with an error, calls will report that.
		e.outage.Store(nil)
		e.log.InfoContext(ctx, "Postgres is back")
	case !store.IsDiskFull(err):
		e.store.Reconnect() // Connections made during the outage may lead to the wrong server too.
	}
}

// logFault logs at most one error a second, since every batch may meet the same fault.
func (e *Engine) logFault(ctx context.Context, message string, args ...any) {
	if now := time.Now().Unix(); e.lastLogged.Swap(now) != now {
		e.log.ErrorContext(ctx, message, args...)
	}
}
