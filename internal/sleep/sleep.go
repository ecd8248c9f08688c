// Package sleep provides a time.Sleep that a context can interrupt.
package sleep

import (
	"context"
	"time"
)

// For returns after duration, or earlier if ctx ends.
func For(ctx context.Context, duration time.Duration) {
	if duration <= 0 {
		return
	}
	select {
	case <-time.After(duration):
	case <-ctx.Done():
	}
}
