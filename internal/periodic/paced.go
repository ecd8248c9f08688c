package periodic

import (
	"context"
	"log/slog"
	"time"
)

// PacedTask is a task that chooses the delay before its next run.
type PacedTask struct {
	Run          func(context.Context) (delay time.Duration, err error)
	InitialDelay time.Duration
	RetryDelay   time.Duration // replaces the delay of a run that failed

	// Only the first of consecutive failures is logged, so that an outage is one line.
	Log            *slog.Logger
	FailureMessage string
}

// StartPacedTask calls t.Run repeatedly, until [Group.Stop].
func (g *Group) StartPacedTask(t PacedTask) {
	g.running.Go(func() {
		timer := time.NewTimer(t.InitialDelay)
		defer timer.Stop()
		for wasFailing := false; g.ctx.Err() == nil; {
			select {
			case <-g.ctx.Done():
				return
			case <-timer.C:
			}
			delay, err := t.Run(g.ctx)
			if err != nil && !wasFailing && g.ctx.Err() == nil {
				t.Log.WarnContext(g.ctx, t.FailureMessage, "error", err)
			}
			if wasFailing = err != nil; wasFailing {
				delay = t.RetryDelay
			}
			timer.Reset(delay)
		}
	})
}
