// Package retryqueue keeps in memory the calls that must still reach the server, and
// retries them in the background until each is committed or lost.
//
// A call is a Settle, Refund or Record that could not be committed, or the cleanup after a
// Reserve whose caller did not receive the response (abandon.go). It is lost if the queue
// is full, if its error is permanent, or if the connection closes first.
package retryqueue

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/ration/ration/client/internal/rpcerror"
	"github.com/ration/ration/client/internal/stream"
	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/sleep"
)

const (
	maxConcurrentCalls = 256
	// postponeDelay is the delay before postponed calls are retried.
	postponeDelay = 500 * time.Millisecond
)

var errFull = rpcerror.NewUnreachable("the retry queue is full; WithMaxOwed sets its capacity")

// PendingCall is an entry of the queue.
type PendingCall struct {
	// Call is the call to deliver. If it is a Reserve, its reservation is to be refunded.
	Call *rationv1.Call
	// These fields identify the reservation to OnLost. They are empty if unknown.
	ReservationID, RequestID, User string
	// UsesLocalClock says that the client, not its caller, set the occurred_at of a Record.
	UsesLocalClock bool
	// QueuedAt is set by [Queue.Add].
	QueuedAt time.Time

	isTimeRejected bool // the server rejected that occurred_at
	notFoundCount  int  // of an Abandon
	lastErr        error
	isFinished     atomic.Bool
}

// IsFinished reports whether the call was committed or lost.
func (p *PendingCall) IsFinished() bool { return p.isFinished.Load() }

// Queue is the retry queue. Set all exported fields before use. Its goroutine runs only
// while it has calls, and Conn.Close waits for it.
type Queue struct {
	Conn     *stream.Conn
	Timeout  time.Duration // of each call
	Capacity int
	OnLost   func(*PendingCall, error)
	// OnFinished receives each call that is committed, with a nil error, or lost.
	OnFinished func(*PendingCall, error)

	mu    sync.Mutex
	ready []*PendingCall
	// postponed has the calls that the server rejected with an error that is not permanent.
	// They wait until ready is empty, so that they do not delay other calls.
	postponed   []*PendingCall
	length      int // the calls that are ready, postponed or being sent
	isRunning   bool
	lostCount   int
	lastLostErr error
}

// Add queues p with a copy of p.Call, so the caller can reuse the maps in the original. If
// it returns an error, it has reported p to OnLost.
func (q *Queue) Add(p *PendingCall) error {
	p.Call, p.QueuedAt = proto.CloneOf(p.Call), time.Now()
	err := q.pushCall(p)
	if err != nil {
		q.reportLost(p, err)
	}
	return err
}

func (q *Queue) pushCall(p *PendingCall) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.Conn.GetContext().Err() != nil:
		return rpcerror.ErrClosed
	case q.length >= q.Capacity:
		return errFull
	}
	q.ready = append(q.ready, p)
	q.length++
	if !q.isRunning {
		q.isRunning = true
		q.Conn.BeginWork()
		go q.runWorker()
	}
	return nil
}

// GetLength returns the number of calls that are not finished.
func (q *Queue) GetLength() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.length
}

// GetLosses returns the number of calls lost so far, and the error of the latest.
func (q *Queue) GetLosses() (count int, lastErr error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.lostCount, q.lastLostErr
}

func (q *Queue) runWorker() {
	defer q.Conn.EndWork()
	for failureCount := 0; ; {
		maxCount := maxConcurrentCalls
		if failureCount > 0 {
			sleep.For(q.Conn.GetContext(), stream.GetBackoff(failureCount))
			maxCount = 1 // One call is enough to detect that the server has recovered.
		}
		switch calls, isRunning := q.takeCalls(maxCount); {
		case !isRunning:
			return
		case len(calls) == 0:
			sleep.For(q.Conn.GetContext(), postponeDelay)
		case q.retryCalls(calls):
			failureCount = 0
		default:
			failureCount++
		}
	}
}

// takeCalls removes up to maxCount ready calls. If there are none, the postponed calls
// become ready for the next takeCalls. If there are none of those either, the worker must end.
func (q *Queue) takeCalls(maxCount int) (calls []*PendingCall, isRunning bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	count := min(maxCount, len(q.ready))
	calls, q.ready = q.ready[:count:count], q.ready[count:]
	if count == 0 {
		q.ready, q.postponed, q.isRunning = q.postponed, nil, len(q.postponed) > 0
	}
	return calls, q.isRunning
}

// retryCalls retries the calls concurrently, and reports whether any was finished or postponed.
func (q *Queue) retryCalls(calls []*PendingCall) bool {
	var hasProgress atomic.Bool
	var retries sync.WaitGroup
	for _, p := range calls {
		retries.Go(func() {
			if q.retryCall(p) {
				hasProgress.Store(true)
			}
		})
	}
	retries.Wait()
	return hasProgress.Load()
}

// retryCall sends p, and returns false if the service is unavailable or overloaded.
func (q *Queue) retryCall(p *PendingCall) (hasProgress bool) {
	err := q.sendCall(p)
	isFinished := err == nil || rpcerror.IsPermanent(err)
	p.isFinished.Store(isFinished)
	if errors.Is(err, rpcerror.ErrClosed) {
		err = errors.Join(err, p.lastErr) // lastErr says why the call was still queued.
	}
	if err == nil {
		q.OnFinished(p, nil)
	} else if isFinished {
		q.reportLost(p, err)
	}
	p.lastErr = err
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case isFinished:
		q.length--
	case rpcerror.IsTransient(err):
		q.ready = append(q.ready, p)
		return false
	default:
		q.postponed = append(q.postponed, p)
	}
	return true
}

func (q *Queue) sendCall(p *PendingCall) error {
	switch {
	case p.Call.GetReserve() != nil:
		return q.refundReserve(p)
	case p.Call.GetAbandon() != nil:
		return q.sendAbandon(p)
	case !p.isTimeRejected:
		err := q.invoke(p.Call).Err
		// The server rejects occurred_at if the local clock is ahead of the database's.
		if p.isTimeRejected = p.UsesLocalClock && status.Code(err) == codes.InvalidArgument; !p.isTimeRejected {
			return err
		}
	}
	withoutTime := proto.CloneOf(p.Call)
	withoutTime.GetRecord().OccurredAt = nil
	return q.invoke(withoutTime).Err
}

func (q *Queue) invoke(call *rationv1.Call) stream.Outcome {
	return q.Conn.Invoke(context.Background(), call, q.Timeout)
}

func (q *Queue) reportLost(p *PendingCall, err error) {
	q.mu.Lock()
	q.lostCount, q.lastLostErr = q.lostCount+1, err
	q.mu.Unlock()
	q.OnFinished(p, err)
	q.OnLost(p, err)
}
