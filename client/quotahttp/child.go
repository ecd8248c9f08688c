package quotahttp

import (
	"cmp"
	"context"
	"io"
	"runtime"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/internal/metering"
	"github.com/ration/ration/internal/provider"
)

// childReservation is the reservation for one attempt at a model call. Under Middleware,
// its parent is the reservation of the HTTP request.
type childReservation struct {
	ctx         context.Context
	reservation *client.Reservation
	parent      *metering.State // nil outside Middleware
	stopRenewal func()
	latency     time.Duration // until the response's headers arrived

	// mu lets another goroutine close the reservation while its stream is being read.
	mu             sync.Mutex
	call           *provider.Call
	isStreamClosed bool
}

func reserveChild(ctx context.Context, quota *client.Client, call *provider.Call) (*childReservation, error) {
	request, _ := ctx.Value(requestKey{}).(client.Request)
	var outer client.Request
	parent := metering.GetState(ctx)
	if parent != nil {
		outer = parent.GetRequest()
	}
	if request.User != "" && request.User != outer.User {
		parent, outer = nil, client.Request{}
	}
	request = metering.InheritFields(outer, request)
	if request.User = cmp.Or(request.User, outer.User); request.User == "" {
		return nil, ErrNoUser
	}
	if call.Model != "" {
		request.Labels[modelLabel] = call.Model
	}
	request.Estimate, request.ID, request.DeduplicationKey = client.DecodeUsage(call.GetEstimate()), "", ""
	request.FailOpen = request.FailOpen || outer.FailOpen
	if parent != nil && request.ParentID == "" && request.Parent == nil {
		request.Parent = parent.GetOpenReservation()
	}

	reservation, err := quota.Reserve(ctx, request)
	if hasNoPrice(err) && call.ReplaceEstimate() {
		request.Estimate = client.DecodeUsage(call.GetEstimate())
		if replaced, replacedErr := quota.Reserve(ctx, request); !hasNoPrice(replacedErr) {
			reservation, err = replaced, replacedErr
		}
	}
	if parent != nil {
		parent.ObserveChildReserve(err)
	}
	if err != nil {
		return nil, err
	}
	return &childReservation{ctx: ctx, call: call, reservation: reservation, parent: parent, stopRenewal: reservation.KeepAlive()}, nil
}

// hasNoPrice reports whether err has the code of NO_PRICE.
func hasNoPrice(err error) bool { return status.Code(err) == codes.FailedPrecondition }

func (c *childReservation) closeReservation(outcome provider.Outcome) {
	c.stopRenewal()
	if outcome.Refund {
		metering.RefundReservation(c.ctx, c.reservation, outcome.Overloaded)
	} else {
		metering.LogChargeError(c.ctx, c.reservation.SettleTimed(c.ctx, client.DecodeUsage(outcome.Usage), c.latency))
	}
	if c.parent != nil {
		c.parent.ObserveChildClose(c.reservation.Limits, c.latency, outcome.Refund, outcome.Overloaded)
	}
}

// observeEvent closes the reservation before the last event is forwarded, so that a caller
// who has read the whole response sees its charge in the limits.
func (c *childReservation) observeEvent(data []byte) (shouldHide bool) {
	c.mu.Lock()
	shouldHide = c.call.ObserveEvent(data)
	isEnded := c.call.IsStreamEnded()
	c.mu.Unlock()
	if isEnded {
		c.closeStream()
	}
	return shouldHide
}

// closeStream closes the reservation with the usage observed so far. Only its first call has an effect.
func (c *childReservation) closeStream() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.isStreamClosed {
		c.isStreamClosed = true
		c.closeReservation(c.call.GetStreamOutcome())
	}
}

// streamBody is the body of a streamed response. Its reservation is closed by whichever
// comes first: the last event, an error, Close, the end of the context, or garbage
// collection, without which a leaked body's reservation would be renewed indefinitely.
type streamBody struct {
	events    io.Reader
	source    io.Closer
	child     *childReservation
	stopWatch func() bool
}

func newStreamBody(child *childReservation, source io.ReadCloser, framing provider.Framing) *streamBody {
	body := &streamBody{provider.NewEventReader(source, framing, child.observeEvent), source, child, context.AfterFunc(child.ctx, child.closeStream)}
	// The runtime's cleanup goroutine must not block on the network.
	runtime.AddCleanup(body, func(c *childReservation) { go c.closeStream() }, child)
	return body
}

func (b *streamBody) Read(p []byte) (int, error) {
	n, err := b.events.Read(p)
	if err != nil {
		b.stopWatch()
		b.child.closeStream()
	}
	runtime.KeepAlive(b)
	return n, err
}

func (b *streamBody) Close() error {
	err := b.source.Close() // This comes first, so that the model stops generating.
	b.stopWatch()
	b.child.closeStream()
	return err
}
