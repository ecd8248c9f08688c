// Package outage detects when the service is unavailable, and decides which Reserves then
// fail open. Only a client with the WithFailOpen option uses it.
//
// An outage starts when a Reserve fails on every retry, when a probe fails (probe.go), or
// when the server has reported for a second that it cannot commit Reserves. A timeout alone
// starts none, because its cause may be a short deadline or a locked row. During an outage,
// Reserves that may fail open are not sent. It ends when a write commits, when the server
// returns an error that is not an outage, or when a probe succeeds and no write is queued.
package outage

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/status"

	"github.com/ration/ration/client/internal/retryqueue"
	"github.com/ration/ration/client/internal/rpcerror"
	"github.com/ration/ration/client/internal/stream"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// maxWriteFailureGap is the longest interval between two failures that count as consecutive.
const maxWriteFailureGap = 5 * time.Second

// Detector tracks the outages of one connection. It is safe for concurrent use.
type Detector struct {
	conn        *stream.Conn
	queue       *retryqueue.Queue
	timeout     time.Duration
	maxDuration time.Duration
	alarm       func(cause error)

	current   atomic.Pointer[outage] // nil while the server responds
	denylist  failOpenDenylist
	isProbing atomic.Bool
	// writeFailures is nil unless the database has failed a Reserve since the last commit.
	writeFailures atomic.Pointer[failureInterval]

	mu          sync.Mutex
	nextStart   context.Context // is cancelled when the next outage starts
	signalStart context.CancelFunc
}

type outage struct {
	start      time.Time
	cause      error
	hasAlarmed atomic.Bool
}

type failureInterval struct{ first, last time.Time }

// NewDetector returns a Detector that observes the connection of queue. Reserves fail open for
// the first maxDuration of an outage, and the first that does so calls alarm.
func NewDetector(queue *retryqueue.Queue, maxDuration time.Duration, alarm func(cause error)) *Detector {
	d := &Detector{conn: queue.Conn, queue: queue, timeout: queue.Timeout, maxDuration: maxDuration, alarm: alarm}
	d.nextStart, d.signalStart = context.WithCancel(context.Background())
	d.conn.OnAttempt = d.observeAttempt
	return d
}

// InvokeReserve invokes call, which is a Reserve. If the call fails open, it also returns the
// cause of the outage, and the outcome says what the server may have done.
func (d *Detector) InvokeReserve(ctx context.Context, call *rationv1.Call, canFailOpen bool) (outcome stream.Outcome, cause error) {
	request := call.GetReserve()
	var open *outage
	if canFailOpen {
		outageStart := d.getNextStart() // It is read first, so that no start is missed.
		if open = d.findOpenOutage(request); open != nil && ctx.Err() == nil {
			if err := stream.ValidateCall(call); err != nil {
				return stream.Outcome{Err: err}, nil
			}
			return stream.Outcome{Err: open.cause}, d.raiseAlarm(open)
		}
		outcome, open = d.invokeUntilOutage(ctx, outageStart, call)
	} else {
		outcome = d.conn.Invoke(ctx, call, d.timeout)
	}
	d.denylist.observeReserve(request, outcome)
	if rpcerror.IsOutage(outcome.Err) {
		if !outcome.IsTimeout {
			d.startOutage(outcome.Err, newProbe(request))
		}
		open = d.findOpenOutage(request)
	}
	if !canFailOpen || open == nil {
		return outcome, nil
	}
	return outcome, d.raiseAlarm(open)
}

// findOpenOutage returns the outage in progress if request may fail open in it, or else nil.
func (d *Detector) findOpenOutage(request labeledRequest) *outage {
	current := d.current.Load()
	if current == nil || time.Since(current.start) >= d.maxDuration || d.queue.GetLength() >= d.queue.Capacity || d.denylist.containsAny(request) {
		return nil
	}
	return current
}

// invokeUntilOutage invokes call, and starts a probe if the response is late. If
// outageStart interrupts the call, it also returns the outage in which the call fails open.
func (d *Detector) invokeUntilOutage(ctx, outageStart context.Context, call *rationv1.Call) (stream.Outcome, *outage) {
	probe := newProbe(call.GetReserve()) // The callbacks can outlive call, so they use this copy of its labels.
	defer time.AfterFunc(probeDelay, func() { d.startProbe(probe) }).Stop()

	callCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	var interruptedBy atomic.Pointer[outage]
	defer context.AfterFunc(outageStart, func() {
		if open := d.findOpenOutage(probe); open != nil {
			interruptedBy.Store(open)
			cancel()
		}
	})()

	outcome := d.conn.Invoke(callCtx, call, d.timeout)
	if errors.Is(outcome.Err, context.Canceled) && ctx.Err() == nil {
		return outcome, interruptedBy.Load()
	}
	if outcome.IsTimeout || errors.Is(outcome.Err, context.DeadlineExceeded) {
		d.startProbe(probe)
	}
	return outcome, nil
}

// raiseAlarm calls alarm once for each outage, and returns the cause of the outage.
func (d *Detector) raiseAlarm(current *outage) error {
	if current.hasAlarmed.CompareAndSwap(false, true) {
		go d.alarm(current.cause)
	}
	return current.cause
}

func (d *Detector) getNextStart() context.Context {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.nextStart
}

// startOutage starts an outage unless one is in progress, and sends probe to detect its end.
func (d *Detector) startOutage(cause error, probe *rationv1.GetStatusRequest) {
	d.mu.Lock()
	defer d.mu.Unlock()
	started := &outage{start: time.Now(), cause: cause}
	if d.current.CompareAndSwap(nil, started) {
		d.signalStart()
		d.nextStart, d.signalStart = context.WithCancel(context.Background())
		d.watchRecovery(started, probe)
	}
}

func (d *Detector) observeAttempt(call *rationv1.Call, outcome stream.Outcome) {
	if isEndOfOutage(outcome) {
		if d.current.Load() != nil || d.writeFailures.Load() != nil {
			d.current.Store(nil)
			d.writeFailures.Store(nil)
		}
	} else if request := call.GetReserve(); request != nil && d.recordWriteFailure(outcome) >= stream.RetryPeriod {
		d.startOutage(outcome.Err, newProbe(request))
	}
}

// isEndOfOutage reports whether outcome is a committed write or an error that must not fail
// open. A status, a denial or a permanent error needs no commit, so a read-only database
// returns those too.
func isEndOfOutage(outcome stream.Outcome) bool {
	if outcome.Err != nil {
		_, isStatus := status.FromError(outcome.Err)
		return isStatus && !rpcerror.IsOutage(outcome.Err) && !rpcerror.IsPermanent(outcome.Err)
	}
	result := outcome.Result
	return result.GetReserve().GetGranted() || result.GetSettle() != nil || result.GetRefund() != nil || result.GetRecord() != nil
}

// recordWriteFailure returns how long Reserves have been failing in the database, or zero
// if outcome is not such a failure. A timeout counts only after a reported failure.
func (d *Detector) recordWriteFailure(outcome stream.Outcome) time.Duration {
	isReported := rpcerror.IsDatabaseOutage(outcome.Err)
	if !isReported && !outcome.IsTimeout {
		return 0
	}
	now := time.Now()
	interval := &failureInterval{first: now, last: now}
	if previous := d.writeFailures.Load(); previous != nil && now.Sub(previous.last) <= maxWriteFailureGap {
		interval.first = previous.first
	}
	if isReported {
		d.writeFailures.Store(interval)
	}
	return now.Sub(interval.first)
}
