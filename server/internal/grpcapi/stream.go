package grpcapi

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/brief"
	"github.com/ration/ration/internal/engine"
	"github.com/ration/ration/internal/quota"
)

const (
	// maxUnsentBytes is the size of the unsent results at which a stream stops submitting calls.
	maxUnsentBytes = 4 << 20
	// maxWaitingBytes bounds the encoded size of a stream's unanswered calls that have a wait.
	// A call that exceeds it is decided as if it had no wait.
	maxWaitingBytes = 32 << 20
	// maxResponseBytes keeps an encoded response under 1 MiB.
	maxResponseBytes = 512 << 10
	// maxCallsPerSubmit bounds the calls that are decoded between two checks of maxUnsentBytes.
	maxCallsPerSubmit = 4096
	// minStreamAge is when a stream is drained at the earliest, so that clients find new
	// replicas. Jitter adds up to the same again.
	minStreamAge = 2 * time.Minute
	// callsFieldNumber is the field number of MultiplexRequest.calls.
	callsFieldNumber = 1
)

var (
	// errMalformed has the code that gRPC returns for a message that it cannot decode.
	errMalformed       = NewError(codes.Internal, "INTERNAL", "the request is not valid protobuf")
	errDuplicateCallID = quota.NewInvalidFieldError("id", "is in use by an unanswered call: give each call of a stream a unique id")
)

// stream is one Multiplex call. One goroutine receives calls and submits them to the engine,
// the engine's workers append their results to a list, and the handler sends that list.
//
// Its memory is bounded in bytes: it holds one encoded request message, each unanswered
// call is a separate allocation, and a result references neither its call nor its batch.
type stream struct {
	grpc        rationv1.QuotaService_MultiplexServer
	engine      *engine.Engine
	tracer      trace.Tracer // nil if tracing is off
	actor       string
	needsFlush  chan struct{} // signals a new result, ping or receiveErr
	resultsSent chan struct{} // signals that unsentBytes has decreased
	isBrief     atomic.Bool

	mu           sync.Mutex
	running      map[uint64]*streamCall
	waitingBytes int // the sum over running
	results      []*rationv1.Result
	unsentBytes  int // of results, and of those that flushResults is sending
	isPinged     bool
	receiveErr   error // why no more calls will arrive; io.EOF if the client closed its side
}

// streamCall is one call of a stream, from its decoding until its result.
type streamCall struct {
	engine.Job
	call         quota.Call
	waitingBytes int // its share of maxWaitingBytes
	span         *callSpan
}

func (q *Quota) Multiplex(server rationv1.QuotaService_MultiplexServer) (err error) {
	ctx := server.Context()
	s := &stream{
		grpc: server, engine: q.engine, tracer: q.tracer, actor: getActor(ctx),
		needsFlush: make(chan struct{}, 1), resultsSent: make(chan struct{}, 1), running: map[uint64]*streamCall{},
	}
	go s.receiveMessages(ctx)
	defer s.cancelRunningCalls()

	maxAgeReached := time.After(minStreamAge + rand.N(minStreamAge))
	for draining := q.draining; err == nil; {
		select {
		case <-s.needsFlush:
			err = s.flushResults()
		case <-draining:
			draining = nil
			err = server.Send(&rationv1.MultiplexResponse{Drain: true})
		case <-maxAgeReached:
			err = server.Send(&rationv1.MultiplexResponse{Drain: true})
		case <-ctx.Done():
			err = toStatus(ctx.Err())
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

func (s *stream) receiveMessages(ctx context.Context) {
	var err error
	for err == nil {
		err = s.receiveMessage(ctx)
	}
	s.mu.Lock()
	s.receiveErr = err
	s.mu.Unlock()
	sendSignal(s.needsFlush)
}

// receiveMessage reads one MultiplexRequest. It decodes the calls only as they are submitted,
// because 1 MiB can hold 500,000 of them, which take 40 MiB when decoded.
func (s *stream) receiveMessage(ctx context.Context) error {
	var message emptypb.Empty // It keeps every field as unknown bytes.
	if err := s.grpc.RecvMsg(&message); err != nil {
		return err
	}
	encoded := message.ProtoReflect().GetUnknown()
	request, callCount, err := decodeWithoutCalls(encoded)
	if err != nil {
		return err
	}
	if request.GetBrief() {
		s.isBrief.Store(true)
	}
	var calls []*streamCall
	var now time.Time
	remainingCount, finishJob := callCount, s.finishJob
	err = scanFields(encoded, func(number protowire.Number, _, payload []byte) error {
		if number != callsFieldNumber || payload == nil {
			return nil
		}
		call := &rationv1.Call{}
		if proto.Unmarshal(payload, call) != nil && unmarshalLeniently(payload, call) != nil {
			return errMalformed
		}
		if calls == nil {
			if !s.waitForCapacity(ctx) {
				return toStatus(ctx.Err())
			}
			calls, now = make([]*streamCall, 0, min(remainingCount, maxCallsPerSubmit)), time.Now()
		}
		calls = append(calls, s.newCall(call, now, finishJob))
		if remainingCount--; len(calls) == cap(calls) {
			s.submitCalls(calls)
			calls = nil
		}
		return nil
	})
	if err == nil {
		s.handleControlFields(request.GetCancel(), callCount)
	}
	return err
}

// decodeWithoutCalls decodes a MultiplexRequest, but only counts its calls.
func decodeWithoutCalls(encoded []byte) (request *rationv1.MultiplexRequest, callCount int, err error) {
	request = &rationv1.MultiplexRequest{}
	err = scanFields(encoded, func(number protowire.Number, record, payload []byte) error {
		if number == callsFieldNumber && payload != nil {
			callCount++
		} else if (proto.UnmarshalOptions{Merge: true, DiscardUnknown: true}).Unmarshal(record, request) != nil {
			return errMalformed
		}
		return nil
	})
	return request, callCount, err
}

// scanFields calls visit for each field of an encoded message. record includes the tag.
// payload is the content of a length-delimited field, and nil for any other.
func scanFields(encoded []byte, visit func(number protowire.Number, record, payload []byte) error) error {
	for len(encoded) > 0 {
		number, wireType, size := protowire.ConsumeField(encoded)
		if size < 0 {
			return errMalformed
		}
		var payload []byte
		if wireType == protowire.BytesType {
			_, _, tagSize := protowire.ConsumeTag(encoded)
			payload, _ = protowire.ConsumeBytes(encoded[tagSize:])
		}
		if err := visit(number, encoded[:size], payload); err != nil {
			return err
		}
		encoded = encoded[size:]
	}
	return nil
}

// waitForCapacity blocks until unsentBytes is below maxUnsentBytes. It returns false if ctx ends.
func (s *stream) waitForCapacity(ctx context.Context) bool {
	for {
		s.mu.Lock()
		unsentBytes := s.unsentBytes
		s.mu.Unlock()
		if unsentBytes < maxUnsentBytes {
			return ctx.Err() == nil
		}
		select {
		case <-s.resultsSent:
		case <-ctx.Done():
			return false
		}
	}
}

// newCall converts and validates request. The Result of an invalid call is set.
func (s *stream) newCall(request *rationv1.Call, now time.Time, done func(*engine.Job)) *streamCall {
	c := &streamCall{call: quota.Call{Actor: s.actor}, span: startSpan(context.Background(), s.tracer, request)}
	c.Call, c.Tag, c.Done, c.Timing = &c.call, request.GetId(), done, c.span.getTiming()
	if ms := request.GetTimeoutMs(); ms > 0 {
		c.Deadline = now.Add(time.Duration(ms) * time.Millisecond)
	}
	err := parseCall(request, c.Call)
	if err == nil {
		err = c.call.Prepare()
	}
	if err != nil {
		c.Result = &quota.Result{Err: err}
	} else if c.call.Wait > 0 {
		c.waitingBytes = proto.Size(request.GetReserve())
	}
	return c
}

func (s *stream) submitCalls(calls []*streamCall) {
	valid := make([]*engine.Job, 0, len(calls))
	s.mu.Lock()
	for _, c := range calls {
		if c.Result == nil && s.running[c.Tag] != nil {
			c.Result = &quota.Result{Err: errDuplicateCallID}
		}
		if c.Result != nil {
			result := newResult(c.Tag, c.Call, c.Result)
			c.span.endWithResult(result)
			s.enqueueResult(result)
			continue
		}
		if s.waitingBytes+c.waitingBytes > maxWaitingBytes {
			c.call.Wait, c.waitingBytes = 0, 0
		}
		s.waitingBytes += c.waitingBytes
		s.running[c.Tag] = c
		valid = append(valid, &c.Job)
	}
	s.mu.Unlock()
	s.engine.Submit(valid...)
}

// handleControlFields cancels the calls in cancelIDs, and answers an empty message as a ping.
func (s *stream) handleControlFields(cancelIDs []uint64, callCount int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, id := range cancelIDs {
		if c := s.running[id]; c != nil {
			c.Cancel()
		}
	}
	if callCount+len(cancelIDs) == 0 {
		s.isPinged = true
		sendSignal(s.needsFlush)
	}
}

// finishJob converts j.Result immediately, because it points into memory of the whole batch.
func (s *stream) finishJob(j *engine.Job) {
	result := newResult(j.Tag, j.Call, j.Result)
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.running[j.Tag]
	c.span.endWithResult(result)
	s.waitingBytes -= c.waitingBytes
	delete(s.running, j.Tag)
	s.enqueueResult(result)
}

// enqueueResult adds a result for flushResults to send. The caller holds s.mu.
func (s *stream) enqueueResult(result *rationv1.Result) {
	s.unsentBytes += estimateResultBytes(result)
	if s.results = append(s.results, result); len(s.results) == 1 {
		sendSignal(s.needsFlush)
	}
}

// estimateResultBytes approximates the heap size of result, which exceeds its encoded size.
func estimateResultBytes(result *rationv1.Result) int {
	const baseBytes, statusBytes = 512, 256
	if row := result.GetGetReservation(); row != nil {
		return 4*baseBytes + 2*proto.Size(row)
	}
	statusCount := len(result.GetReserve().GetLimits()) + len(result.GetSettle().GetLimits()) +
		len(result.GetRefund().GetLimits()) + len(result.GetExtend().GetLimits()) +
		len(result.GetRecord().GetLimits()) + len(result.GetGetStatus().GetLimits())
	return baseBytes + statusCount*statusBytes + len(result.GetError().GetMessage())
}

// flushResults sends the results that are ready. An error ends the stream; it is io.EOF if
// the client has closed its side and every call is answered.
func (s *stream) flushResults() error {
	s.mu.Lock()
	results, isPinged, err := s.results, s.isPinged, s.receiveErr
	s.results, s.isPinged = make([]*rationv1.Result, 0, len(results)), false
	if errors.Is(err, io.EOF) && len(s.running) > 0 {
		err = nil
	}
	s.mu.Unlock()

	for ; len(results) > 0 || isPinged; isPinged = false {
		resultCount, responseBytes := 0, 0
		for ; resultCount < len(results) && responseBytes < maxResponseBytes; resultCount++ {
			responseBytes += estimateResultBytes(results[resultCount])
		}
		response := &rationv1.MultiplexResponse{Results: results[:resultCount]}
		results = results[resultCount:]
		if s.isBrief.Load() {
			brief.ShortenResponse(response)
		}
		if err := s.grpc.Send(response); err != nil {
			return err
		}
		s.mu.Lock()
		s.unsentBytes -= responseBytes
		s.mu.Unlock()
		sendSignal(s.resultsSent)
	}
	return err
}

// cancelRunningCalls prevents the engine from running the queued calls of a stream that has ended.
func (s *stream) cancelRunningCalls() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.running {
		c.Cancel()
	}
}

// sendSignal never blocks: c has a buffer of one, so signals coalesce.
func sendSignal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
