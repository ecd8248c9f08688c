package metering

import (
	"context"
	"errors"

	"github.com/ration/ration/client"
)

// ErrProbeWork is the error of a model call or a write of the body during a probe.
var ErrProbeWork = errors.New("quotahttp: the request is a CORS preflight without a reservation: answer OPTIONS without a body or a model call")

// NewProbe returns the state of a CORS preflight that runs without a reservation.
func NewProbe(quota *client.Client, request client.Request) *State {
	return &State{quota: quota, request: request, isProbe: true, isClosed: true, chargeLock: make(chan struct{}, 1), stopRenewal: func() {}}
}

// IsProbe reports whether s is from [NewProbe].
func (s *State) IsProbe() bool { return s.isProbe }

// RejectProbeCall returns ErrProbeWork if ctx is that of a probe.
func RejectProbeCall(ctx context.Context) error {
	s := GetState(ctx)
	if s == nil || !s.isProbe {
		return nil
	}
	s.ObserveChildReserve(nil)
	return ErrProbeWork
}

// FinishProbe is [State.Finish] for a probe. If didWork is set and the handler reported no usage,
// it charges the estimate.
func (s *State) FinishProbe(ctx context.Context, didWork bool) {
	s.mu.Lock()
	if didWork && !s.hasReport {
		estimate := s.request.Estimate
		estimate.Estimated = true
		s.pending.addReport(estimate)
	}
	s.mu.Unlock()
	s.Finish(ctx)
}
