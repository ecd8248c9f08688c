package engine

import (
	"context"
	"time"

	"github.com/ration/ration/internal/quota"
)

// PreviewCall returns the result that [Engine.Do] would, and stores nothing.
func (e *Engine) PreviewCall(ctx context.Context, call *quota.Call) (*quota.Result, error) {
	if err := call.Prepare(); err != nil {
		return nil, err
	}
	// The attempt shares its connection with the workers, so the caller must not cancel it.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), retryTimeout)
	defer cancel()
	for {
		a := attempt{Engine: e, jobs: []*Job{{Call: call}}, mode: readCounters | readHistory, startedAt: time.Now(), isPreview: true}
		decision, err := a.executeAndReload(ctx)
		if err == nil {
			return &decision.Results[0], decision.Results[0].Err
		}
		if !isTransient(err) || ctx.Err() != nil {
			return nil, convertBatchError(err)
		}
	}
}
