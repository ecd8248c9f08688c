// Package periodic runs background tasks at fixed intervals, and stops them together.
package periodic

import (
	"context"
	"sync"
	"time"
)

// Group is a set of running tasks. Create it with [NewGroup].
type Group struct {
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup
}

// NewGroup returns a group whose tasks get the values of ctx, but run until [Group.Stop].
func NewGroup(ctx context.Context) *Group {
	g := new(Group)
	g.ctx, g.cancel = context.WithCancel(context.WithoutCancel(ctx))
	return g
}

// StartTask calls task once in each interval, starting one interval from now. Calls do
// not overlap: if one takes longer than interval, the next starts when it returns.
func (g *Group) StartTask(interval time.Duration, task func(context.Context)) {
	g.running.Go(func() {
		ticker := time.NewTicker(interval)
		defer ticker.Stop()
		for {
			select {
			case <-g.ctx.Done():
				return
			case <-ticker.C:
				task(g.ctx)
			}
		}
	})
}

// Stop cancels the context of the tasks, and waits for them to return.
func (g *Group) Stop() {
	g.cancel()
	g.running.Wait()
}
