package outage

import (
	"context"
	"maps"
	"time"

	"github.com/ration/ration/client/internal/rpcerror"
	"github.com/ration/ration/client/internal/stream"
	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/sleep"
)

// A probe is a GetStatus that does not depend on any caller's deadline. It distinguishes an
// outage from a slow Reserve, and detects the end of an outage on an idle client.
const (
	// probeDelay is how long a Reserve has no response before a probe starts. It is also the
	// minimum interval between probes.
	probeDelay = 250 * time.Millisecond
	// minProbeTimeout exceeds the 10 s for which a locked row can delay a response. An
	// unreachable server or database is detected earlier, after about 3 s.
	minProbeTimeout = 12 * time.Second
	// recoveryInterval is the interval between probes during an outage.
	recoveryInterval = time.Second
)

// newProbe copies the user and labels of request, so that the policy accepts the probe.
func newProbe(request *rationv1.ReserveRequest) *rationv1.GetStatusRequest {
	return &rationv1.GetStatusRequest{User: request.GetUser(), Labels: maps.Clone(request.GetLabels())}
}

// startProbe sends probe in the background and starts an outage if it fails. It does
// nothing while another probe or an outage is in progress.
func (d *Detector) startProbe(probe *rationv1.GetStatusRequest) {
	outageStart := d.getNextStart()
	if d.current.Load() != nil || !d.isProbing.CompareAndSwap(false, true) {
		return
	}
	go func() {
		defer d.isProbing.Store(false)
		if err := d.runProbe(outageStart, probe); err != nil {
			d.startOutage(err, probe)
		}
		sleep.For(d.conn.GetContext(), probeDelay)
	}()
}

// runProbe returns the cause of an outage, or nil if there is none or ctx ends. After the
// first failure it retries for stream.RetryPeriod, in which another replica can respond.
func (d *Detector) runProbe(ctx context.Context, probe *rationv1.GetStatusRequest) error {
	cause := d.sendProbe(ctx, probe, time.Now().Add(max(d.timeout, minProbeTimeout)))
	deadline := time.Now().Add(stream.RetryPeriod)
	for failureCount := 1; cause != nil && time.Now().Before(deadline); failureCount++ {
		sleep.For(d.conn.GetContext(), stream.GetBackoff(failureCount))
		if ctx.Err() != nil || d.sendProbe(ctx, probe, deadline) == nil {
			return nil
		}
	}
	return cause
}

// sendProbe makes one attempt, and returns its error only if that is an outage.
func (d *Detector) sendProbe(ctx context.Context, probe *rationv1.GetStatusRequest, deadline time.Time) error {
	call := &rationv1.Call{Request: &rationv1.Call_GetStatus{GetStatus: probe}}
	if err := d.conn.SendOnce(ctx, call, deadline).Err; rpcerror.IsOutage(err) {
		return err
	}
	return nil
}

// watchRecovery ends the outage once a probe succeeds. While writes are queued it sends no
// probe: their retries are the better test, because a read-only database passes a probe.
func (d *Detector) watchRecovery(watched *outage, probe *rationv1.GetStatusRequest) {
	time.AfterFunc(recoveryInterval, func() {
		switch {
		case d.current.Load() != watched, d.conn.GetContext().Err() != nil:
		case d.queue.GetLength() > 0, d.sendProbe(context.Background(), probe, time.Now().Add(d.timeout)) != nil:
			d.watchRecovery(watched, probe)
		default:
			d.conn.ResetRetryPeriod()
			d.current.CompareAndSwap(watched, nil)
		}
	})
}
