// Package stream sends the calls of all goroutines in batches on one Multiplex stream.
//
// [Conn.Invoke] sends a call and retries it through a short outage. Each attempt goes
// through the multiplexer in mux.go, which batches calls, matches results to them and
// enforces their deadlines. It gets its streams from dial.go.
package stream

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/ration/ration/client/internal/rpcerror"
	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/sleep"
)

const (
	// RetryPeriod is how long calls are retried after the server stops responding, which
	// hides the loss of a replica. Later in an outage a call gets one attempt, and fails fast.
	RetryPeriod = time.Second

	minBackoff = 5 * time.Millisecond
	maxBackoff = 200 * time.Millisecond
)

// Conn is a connection to the service. It is safe for concurrent use.
type Conn struct {
	// OnAttempt, if set before the first call, receives the outcome of each attempt by Invoke.
	OnAttempt func(*rationv1.Call, Outcome)

	mux          *mux
	failingSince atomic.Pointer[time.Time] // nil while the server responds

	// Close waits until workCount is zero. A sync.WaitGroup cannot be used, because work can
	// begin during the wait.
	workCount atomic.Int64
	isClosing atomic.Bool
	idle      chan struct{}
	closeIdle sync.Once
}

// Outcome is how a call ended. Either Result or Err is set.
type Outcome struct {
	Result *rationv1.Result
	Err    error
	// IsInDoubt says that the server may have committed the call despite Err.
	IsInDoubt bool
	// IsTimeout says that the deadline passed and that the cause is unknown.
	IsTimeout bool
	// AttemptCount is set by Invoke.
	AttemptCount int

	isDisconnect bool           // the stream broke while the server was responding on it
	late         <-chan Outcome // see IsInFlight
}

// IsInFlight reports whether the caller's context ended after the call was sent.
// [Conn.WaitForOutcome] then returns the server's response.
func (o Outcome) IsInFlight() bool { return o.late != nil }

// NewConn returns a Conn that connects at the first call.
func NewConn(dialer *Dialer) *Conn {
	return &Conn{mux: newMux(dialer), idle: make(chan struct{})}
}

// Invoke sends call, and retries it while the service is unavailable, for up to
// [RetryPeriod]. That is safe because every write has an id. The server has timeout to
// respond, in addition to the wait of a Reserve, which a retry reduces in place.
// Invoke does not read call after it returns.
func (c *Conn) Invoke(ctx context.Context, call *rationv1.Call, timeout time.Duration) Outcome {
	reserve := call.GetReserve()
	attemptStart := time.Now()
	waitEnd := attemptStart.Add(min(max(reserve.GetWait().AsDuration(), 0), time.Hour)) // The server rejects a wait outside these bounds.
	deadline := waitEnd.Add(timeout)
	var isInDoubt bool
	var firstFailure time.Time
	var attemptCount int
	for failureCount := 1; ctx.Err() == nil; failureCount++ {
		outcome := c.SendOnce(ctx, call, deadline)
		attemptCount++
		outcome.AttemptCount = attemptCount
		c.reportAttempt(call, outcome)
		if outcome.Err == nil {
			c.ResetRetryPeriod()
			return outcome
		}
		isInDoubt = isInDoubt || outcome.IsInDoubt
		outcome.IsInDoubt = isInDoubt
		if !errors.Is(outcome.Err, rpcerror.ErrUnavailable) {
			return outcome
		}
		now := time.Now()
		if callerDeadline, ok := ctx.Deadline(); ok && !now.Before(callerDeadline) {
			outcome.Err = context.DeadlineExceeded // The server noticed the deadline before ctx did.
			return outcome
		}
		hasWait := reserve.GetWait().AsDuration() > 0
		if hasWait && now.Sub(attemptStart) >= RetryPeriod/2 && (outcome.isDisconnect || rpcerror.GetReason(outcome.Err) == "SHUTTING_DOWN") {
			// The call was waiting on a replica that was available until now, so this is a new outage.
			c.ResetRetryPeriod()
			failureCount = 1
		}
		if failureCount == 1 {
			firstFailure = now
		}
		if max(c.recordFailure(now), now.Sub(firstFailure)) >= RetryPeriod || now.After(deadline) {
			return outcome
		}
		sleep.For(ctx, GetBackoff(failureCount))
		if attemptStart = time.Now(); hasWait {
			reserve.Wait = EncodeDuration(max(waitEnd.Sub(attemptStart), 0))
		}
	}
	return Outcome{Err: ctx.Err(), IsInDoubt: isInDoubt, AttemptCount: attemptCount}
}

// WaitForOutcome returns the final outcome of a call whose outcome [Outcome.IsInFlight].
func (c *Conn) WaitForOutcome(call *rationv1.Call, inFlight Outcome) Outcome {
	outcome := <-inFlight.late
	c.reportAttempt(call, outcome)
	outcome.IsInDoubt = outcome.IsInDoubt || inFlight.IsInDoubt
	return outcome
}

func (c *Conn) reportAttempt(call *rationv1.Call, outcome Outcome) {
	if c.OnAttempt != nil {
		c.OnAttempt(call, outcome)
	}
}

// recordFailure returns how long all calls have been failing.
func (c *Conn) recordFailure(now time.Time) time.Duration {
	if since := c.failingSince.Load(); since != nil {
		return now.Sub(*since)
	}
	c.failingSince.CompareAndSwap(nil, new(now))
	return 0
}

// ResetRetryPeriod records that the server responded, so the next failure is retried.
func (c *Conn) ResetRetryPeriod() {
	if c.failingSince.Load() != nil {
		c.failingSince.Store(nil)
	}
}

// GetBackoff returns the jittered delay after failureCount consecutive failures.
func GetBackoff(failureCount int) time.Duration {
	limit := min(minBackoff<<min(failureCount, 16), maxBackoff)
	return limit/2 + rand.N(limit/2)
}

// EncodeDuration returns nil for a zero duration, which selects the server's default.
func EncodeDuration(duration time.Duration) *durationpb.Duration {
	if duration == 0 {
		return nil
	}
	return durationpb.New(duration)
}

// BeginWork makes Close wait for the matching EndWork.
func (c *Conn) BeginWork() { c.workCount.Add(1) }

// EndWork ends the work that BeginWork began.
func (c *Conn) EndWork() {
	if c.workCount.Add(-1) == 0 && c.IsClosing() {
		c.closeIdle.Do(func() { close(c.idle) })
	}
}

// IsClosing reports whether Close has been called. Invoke still works until Close disconnects.
func (c *Conn) IsClosing() bool { return c.isClosing.Load() }

// GetContext returns a context that ends when Close disconnects.
func (c *Conn) GetContext() context.Context { return c.mux.ctx }

// Close waits until all work or ctx has ended, and disconnects.
func (c *Conn) Close(ctx context.Context) {
	c.BeginWork()
	c.isClosing.Store(true)
	c.EndWork()
	select {
	case <-c.idle:
		c.mux.finishStreams(ctx)
	case <-ctx.Done():
	}
	c.mux.close()
	<-c.idle // The remaining calls fail immediately with ErrClosed.
}
