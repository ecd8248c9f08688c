package scan

import (
	"context"
	"fmt"
	"runtime/debug"
)

// pipelineDepth is how many pages a producer can be ahead of its consumer.
const pipelineDepth = 2

// SendFunc passes a page to the consumer. It returns a page that the consumer has finished
// with, so that its memory can be reused, or else the zero value.
type SendFunc[Page any] = func(Page) (Page, error)

// RunPipeline calls produce in another goroutine, and calls consume with each page that it
// sends, so that reading overlaps with processing. It returns after both have ended.
func RunPipeline[Page any](ctx context.Context, produce func(context.Context, SendFunc[Page]) error, consume func(Page) error) error {
	ctx, cancel := context.WithCancel(ctx)
	full, consumed := make(chan Page, pipelineDepth), make(chan Page, pipelineDepth+2)
	send := func(page Page) (reusable Page, _ error) {
		select {
		case full <- page:
		case <-ctx.Done():
		}
		select {
		case reusable = <-consumed:
		default:
		}
		return reusable, ctx.Err()
	}
	var produceErr error
	go func() {
		defer close(full)
		defer convertPanic(&produceErr)
		produceErr = produce(ctx, send)
	}()
	defer func() {
		cancel()
		for range full { // The channel is closed when produce has returned.
		}
	}()
	for page := range full {
		if err := consume(page); err != nil {
			return err
		}
		consumed <- page
	}
	return produceErr
}

// convertPanic must be deferred. A panic outside an RPC's own goroutine would end the replica.
func convertPanic(err *error) {
	if p := recover(); p != nil {
		*err = fmt.Errorf("panic: %v\n%s", p, debug.Stack())
	}
}
