package stream

import (
	"context"
	"io"
	"maps"
	"math"
	"runtime"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/ration/ration/client/internal/rpcerror"
	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/brief"
	"github.com/ration/ration/internal/sleep"
)

const (
	// A batch is full at fullBatchBytes. With its last call and maxBatchCancels
	// cancellations, it stays below the server's limit of 1 MiB.
	fullBatchBytes  = 512 << 10
	maxBatchCancels = 10_000

	// One timer checks the deadlines of all calls every tickInterval. The idle time of a stream
	// is counted in ticks, so that a pause of this process does not count against the server.
	tickInterval          = 100 * time.Millisecond
	idleTicksToPing       = 10
	idleTicksToDisconnect = 30

	// redialTimeout is how long calls wait for a new connection after one has failed.
	redialTimeout = 500 * time.Millisecond
	// minStreamAge bounds how often the client changes replica during a database outage.
	minStreamAge = 500 * time.Millisecond
	// finishTimeout is how long Close waits for the server to end the streams.
	finishTimeout = 500 * time.Millisecond
)

var (
	errTimeout      = rpcerror.NewUnreachable("no response within the client's timeout")
	errUnresponsive = rpcerror.NewUnreachable("the connection did not respond to a ping")
)

// mux multiplexes attempts onto streams. An attempt waits in queue until the sender
// goroutine moves it to the pending map of a stream. Whoever removes it from either
// finishes it, exactly once and with mu held.
type mux struct {
	dialer     *Dialer
	ctx        context.Context // ends at close
	cancel     context.CancelCauseFunc
	goroutines sync.WaitGroup
	wakeup     chan struct{} // tells the sender to look for work
	pool       sync.Pool     // of attempts; not global, because a channel cannot leave a synctest bubble

	// Only the sender uses these fields.
	lastDial time.Time
	lastID   uint64
	buffer   []byte

	mu           sync.Mutex
	queue        []*attempt
	current      *stream              // takes new calls; nil if one must be opened
	streams      map[*stream]struct{} // the current stream, and those that are draining
	failureCount int                  // of streams, since the last response
	lastErr      error                // of the last stream that failed
	dialStart    time.Time            // zero unless a dial is in progress
	tickTimer    *time.Timer          // nil while there are no attempts
}

// attempt is one transmission of a call.
type attempt struct {
	encoded        []byte    // the Call, without id and timeout_ms
	deadline       time.Time // tick fails the attempt after this time
	serverDeadline time.Time // the server does not start the call after this time
	done           chan Outcome

	// mux.mu guards these fields.
	id         uint64
	stream     *stream // nil until sent
	isFinished bool
}

// finish returns the attempt to its caller, who may reuse it immediately.
func (a *attempt) finish(outcome Outcome) {
	if !a.isFinished {
		a.isFinished = true
		a.done <- outcome
	}
}

func newMux(dialer *Dialer) *mux {
	m := &mux{dialer: dialer, wakeup: make(chan struct{}, 1), streams: map[*stream]struct{}{}}
	m.pool.New = func() any { return &attempt{done: make(chan Outcome, 1)} }
	m.ctx, m.cancel = context.WithCancelCause(context.Background())
	m.goroutines.Go(m.runSender)
	return m
}

// SendOnce makes one attempt at call, which it does not report to OnAttempt.
//
// The caller's goroutine encodes the call. So a call that cannot be encoded fails alone,
// the size of a batch is known, and nothing reads the caller's maps after SendOnce returns.
func (c *Conn) SendOnce(ctx context.Context, call *rationv1.Call, deadline time.Time) Outcome {
	m := c.mux
	a := m.pool.Get().(*attempt)
	encoded, err := proto.MarshalOptions{}.MarshalAppend(a.encoded[:0], call)
	if err != nil || len(encoded) > maxCallBytes {
		return Outcome{Err: newInvalidFieldError(call)}
	}
	*a = attempt{encoded: encoded, deadline: deadline, serverDeadline: deadline, done: a.done}
	if callerDeadline, ok := ctx.Deadline(); ok && callerDeadline.Before(deadline) {
		a.serverDeadline = callerDeadline
	}
	m.enqueue(a)
	select {
	case outcome := <-a.done:
		m.pool.Put(a)
		return outcome
	case <-ctx.Done():
		return m.cancelAttempt(a, ctx.Err()) // The attempt may still be in use, so it is not pooled.
	}
}

func (m *mux) enqueue(a *attempt) {
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case m.ctx.Err() != nil:
		a.finish(Outcome{Err: rpcerror.ErrClosed})
	case m.isRedialOverdue():
		a.finish(Outcome{Err: m.lastErr})
	default:
		if m.queue = append(m.queue, a); len(m.queue) == 1 {
			m.wakeSender()
		}
		if m.tickTimer == nil {
			m.tickTimer = time.AfterFunc(tickInterval, m.tick)
		}
	}
}

// cancelAttempt returns the outcome of an attempt whose caller's context ended with err.
func (m *mux) cancelAttempt(a *attempt, err error) Outcome {
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case a.isFinished:
		return <-a.done
	case a.stream == nil:
		a.isFinished = true // takeBatch or tick removes it from the queue.
		return Outcome{Err: err}
	default:
		m.enqueueCancel(a)
		return Outcome{Err: err, late: a.done}
	}
}

// enqueueCancel tells the server that no caller waits for an attempt that was sent.
func (m *mux) enqueueCancel(a *attempt) {
	a.stream.cancelIDs = append(a.stream.cancelIDs, a.id)
	m.wakeSender()
}

func (m *mux) wakeSender() {
	select {
	case m.wakeup <- struct{}{}:
	default:
	}
}

// runSender is the only goroutine that writes to streams.
func (m *mux) runSender() {
	for {
		select {
		case <-m.ctx.Done():
			return
		case <-m.wakeup:
		}
		// The callers that one batch of results woke are about to call again, and can join this batch.
		runtime.Gosched()
		for m.sendNext() {
		}
	}
}

// sendNext sends one message, half-closes a stream or opens one. It returns false if there
// was nothing to do. It ignores send errors, because runReceiver learns why a stream ended.
func (m *mux) sendNext() bool {
	m.mu.Lock()
	target, message := m.takeMessage()
	needsStream, failureCount := m.current == nil && len(m.queue) > 0, m.failureCount
	m.mu.Unlock()
	switch {
	case message != nil:
		_ = target.rpc.Send(message)
	case target != nil:
		_ = target.rpc.CloseSend()
	case needsStream:
		m.connect(failureCount)
	default:
		return false
	}
	return true
}

// takeMessage returns the next message and its stream. A stream without a message has
// finished draining, and is to be half-closed.
func (m *mux) takeMessage() (*stream, *rationv1.MultiplexRequest) {
	for s := range m.streams {
		switch {
		case s == m.current || s.isHalfClosed:
		case len(s.cancelIDs) > 0:
			return s, s.takeCancels()
		case len(s.pending) == 0:
			s.isHalfClosed = true
			return s, nil
		}
	}
	switch s := m.current; {
	case s != nil && s.needsPing:
		s.needsPing = false
		return s, &rationv1.MultiplexRequest{} // The server responds to an empty batch immediately.
	case s != nil && len(m.queue)+len(s.cancelIDs) > 0:
		return s, m.takeBatch(s)
	}
	return nil, nil
}

// takeBatch moves queued attempts to s, and returns the message that sends them.
//
// Protobuf writes a message's unknown fields verbatim, so SetUnknown includes bytes that are
// already encoded. Those are copied to m.buffer, because an attempt is reused once it finishes.
func (m *mux) takeBatch(s *stream) *rationv1.MultiplexRequest {
	now := time.Now()
	call := &rationv1.Call{}
	singleCall := &rationv1.MultiplexRequest{Calls: []*rationv1.Call{call}}
	m.buffer = m.buffer[:0]
	takenCount := 0
	for ; takenCount < len(m.queue) && len(m.buffer) < fullBatchBytes; takenCount++ {
		if a := m.queue[takenCount]; !a.isFinished {
			m.lastID++
			a.id, a.stream, s.pending[m.lastID] = m.lastID, s, a
			call.Id, call.TimeoutMs = a.id, uint32(min(max(a.serverDeadline.Sub(now).Milliseconds()+1, 1), math.MaxUint32))
			call.ProtoReflect().SetUnknown(a.encoded)
			m.buffer, _ = proto.MarshalOptions{}.MarshalAppend(m.buffer, singleCall) // Integers and bytes cannot fail to encode.
		}
	}
	m.queue = slices.Delete(m.queue, 0, takenCount)

	batch := s.takeCancels()
	batch.Brief = true
	batch.ProtoReflect().SetUnknown(m.buffer)
	return batch
}

// takeCancels returns a message with up to maxBatchCancels of the queued cancellations.
func (s *stream) takeCancels() *rationv1.MultiplexRequest {
	count := min(len(s.cancelIDs), maxBatchCancels)
	message := &rationv1.MultiplexRequest{Cancel: s.cancelIDs[:count:count]}
	s.cancelIDs = s.cancelIDs[count:]
	return message
}

// connect opens the next stream, or fails the attempts that were waiting for one.
func (m *mux) connect(failureCount int) {
	if failureCount > 0 {
		sleep.For(m.ctx, GetBackoff(failureCount)-time.Since(m.lastDial))
	}
	m.lastDial = time.Now()
	m.mu.Lock()
	m.dialStart = m.lastDial
	m.mu.Unlock()

	s, err := m.dialer.openStream(m.ctx)

	m.mu.Lock()
	defer m.mu.Unlock()
	m.dialStart = time.Time{}
	if err != nil {
		m.failureCount, m.lastErr = m.failureCount+1, err
		m.failQueue(err)
		return
	}
	m.setCurrentStream(s)
}

// setCurrentStream sends new calls on s. The caller holds m.mu.
func (m *mux) setCurrentStream(s *stream) {
	m.current, m.streams[s] = s, struct{}{}
	m.goroutines.Go(func() { m.runReceiver(s) })
	if s.targetIndex > 0 {
		m.goroutines.Go(func() { m.failBack(s) })
	}
}

// failBack replaces s when a target that precedes its own becomes ready. The pending calls of s
// continue, and no call waits for the new connection.
func (m *mux) failBack(s *stream) {
	preferred := m.dialer.openPreferredStream(m.ctx, s)
	if preferred == nil {
		return
	}
	m.mu.Lock()
	isCurrent := s == m.current
	if isCurrent {
		m.drainStream(s)
		m.setCurrentStream(preferred)
	}
	m.mu.Unlock()
	if !isCurrent {
		_ = preferred.close(io.EOF) // It has no calls.
	}
}

func (m *mux) isRedialOverdue() bool {
	return m.failureCount > 0 && !m.dialStart.IsZero() && time.Since(m.dialStart) >= redialTimeout
}

func (m *mux) failQueue(err error) {
	for _, a := range m.queue {
		a.finish(Outcome{Err: err})
	}
	m.queue = nil
}

func (m *mux) runReceiver(s *stream) {
	for {
		response, err := s.rpc.Recv()
		if err != nil {
			m.removeStream(s, s.close(err))
			return
		}
		brief.RestoreResponse(response)
		m.dispatchResults(s, response)
	}
}

func (m *mux) dispatchResults(s *stream, response *rationv1.MultiplexResponse) {
	m.mu.Lock()
	defer m.mu.Unlock()
	s.hasResponded, s.idleTicks, m.failureCount = true, 0, 0
	if response.GetDrain() {
		m.drainStream(s)
	}
	for _, result := range response.GetResults() {
		a := s.pending[result.GetId()]
		if a == nil {
			continue // It has timed out.
		}
		delete(s.pending, a.id)
		outcome := newOutcome(result)
		if outcome.IsInDoubt && time.Since(s.openedAt) >= minStreamAge && rpcerror.IsOutage(outcome.Err) {
			m.drainStream(s) // Another replica may still reach the database.
		}
		a.finish(outcome)
	}
	if s != m.current && len(s.pending) == 0 {
		m.wakeSender() // It half-closes s.
	}
}

func newOutcome(result *rationv1.Result) Outcome {
	failure := result.GetError()
	switch code := codes.Code(failure.GetCode()); {
	case failure == nil:
		return Outcome{Result: result}
	case code == codes.DeadlineExceeded, code == codes.Canceled:
		// The server did not run the call. For a caller who is still waiting, that is a timeout.
		return Outcome{Err: rpcerror.NewUnreachable(failure.GetMessage()), IsTimeout: true}
	case code == codes.OK:
		return Outcome{Err: status.Error(codes.Unknown, failure.GetMessage())}
	default:
		return Outcome{Err: rpcerror.New(code, failure.GetReason(), failure.GetMessage()), IsInDoubt: code == codes.Unavailable}
	}
}

// drainStream stops sending new calls on s. Its pending calls continue.
func (m *mux) drainStream(s *stream) {
	if s == m.current {
		m.current = nil
		m.wakeSender()
	}
}

// removeStream fails the pending attempts of a stream that ended with err.
func (m *mux) removeStream(s *stream, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if s == m.current {
		m.failureCount, m.lastErr = m.failureCount+1, err
	}
	m.drainStream(s)
	delete(m.streams, s)
	for _, a := range s.pending {
		a.finish(Outcome{
			Err:          err,
			IsInDoubt:    s.hasResponded || !isStreamRejected(err),
			isDisconnect: s.hasResponded && s.idleTicks < idleTicksToDisconnect,
		})
	}
	s.pending = nil
}

// tick fails the attempts that have waited too long, and runs again while any remain.
func (m *mux) tick() {
	m.mu.Lock()
	defer m.mu.Unlock()
	now := time.Now()
	m.queue = slices.DeleteFunc(m.queue, func(a *attempt) bool {
		switch {
		case a.isFinished:
		case now.After(a.deadline):
			a.finish(Outcome{Err: errTimeout, IsTimeout: true})
		case m.isRedialOverdue():
			a.finish(Outcome{Err: m.lastErr})
		default:
			return false
		}
		return true
	})
	// A draining stream is not pinged, so its idle time proves nothing.
	if s := m.current; s != nil && len(s.pending) > 0 {
		switch s.idleTicks++; s.idleTicks {
		case idleTicksToPing:
			s.needsPing = true
			m.wakeSender()
		case idleTicksToDisconnect:
			s.cancel(errUnresponsive)
		}
	}
	attemptCount := len(m.queue)
	for s := range m.streams {
		for id, a := range s.pending {
			if now.After(a.deadline) {
				delete(s.pending, id)
				m.enqueueCancel(a)
				a.finish(Outcome{Err: errTimeout, IsTimeout: true, IsInDoubt: true})
			}
		}
		attemptCount += len(s.pending)
	}
	if attemptCount == 0 || m.ctx.Err() != nil {
		m.tickTimer = nil
		return
	}
	m.tickTimer.Reset(tickInterval)
}

// finishStreams half-closes the streams, and waits until the server has ended them. A cancelled
// stream would be an error in the logs and traces of gRPC's interceptors and of load balancers.
func (m *mux) finishStreams(ctx context.Context) {
	m.mu.Lock()
	m.drainStream(m.current)
	streams := slices.Collect(maps.Keys(m.streams))
	m.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, finishTimeout)
	defer cancel()
	for _, s := range streams {
		select {
		case <-s.ctx.Done():
		case <-ctx.Done():
		}
	}
}

// close fails every attempt with ErrClosed, and waits for the goroutines to end.
func (m *mux) close() {
	m.mu.Lock()
	m.cancel(rpcerror.ErrClosed)
	m.failQueue(rpcerror.ErrClosed)
	if m.tickTimer != nil {
		m.tickTimer.Stop()
	}
	m.mu.Unlock()
	m.goroutines.Wait()
}
