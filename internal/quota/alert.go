package quota

import (
	"math"
	"slices"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
)

// Alert says that a counter has reached a threshold for the first time in its window, or
// since its maximum was raised.
type Alert struct {
	counter.Key
	Name        string // of the limit
	Shadow      bool
	WindowStart dbtime.Time // zero for a lifetime limit
	Threshold   int         // in percent
	Used        int64
	Max         int64
}

// fireUsageAlerts fires the thresholds that a changed counter has reached.
func (b *Batch) fireUsageAlerts(c *counter.Counter) {
	if c.GetMax() == policy.Unlimited || c.GetMax() == counter.UnknownMax {
		return
	}
	maximum := c.AddGranted(c.GetMax())
	rearmAlerts(c, maximum)
	for _, percent := range c.Spec.Limit.AlertAt {
		if !hasAlerted(c, percent) && c.HasUsedReached(computeThreshold(c, percent, maximum)) {
			b.fireAlert(c, percent, maximum)
		}
	}
}

// fireExhaustedAlert fires 100% at a refusal with little remaining, because the calls that
// fit may never add up to the maximum exactly.
func (b *Batch) fireExhaustedAlert(t *target) {
	maximum := t.AddGranted(t.max)
	if rearmAlerts(t.Counter, maximum); slices.Contains(t.limit.AlertAt, 100) && !hasAlerted(t.Counter, 100) {
		b.fireAlert(t.Counter, 100, maximum)
	}
}

// hasAlerted needs no precondition: firing edits the state, which has one.
func hasAlerted(c *counter.Counter, percent int) bool {
	return slices.Contains(c.PeekState().Alerted, percent)
}

// computeThreshold returns the value of used at which percent is reached, or math.MaxInt64
// if that is out of range.
func computeThreshold(c *counter.Counter, percent int, maximum int64) int64 {
	base := min(c.PeekState().UsedAtGrant, maximum)
	share, _, ok := counter.MulAddDiv(maximum-base, int64(percent), 99, 100)
	if !ok || share > math.MaxInt64-base {
		return math.MaxInt64
	}
	return max(base+share, 1)
}

// rearmAlerts lets thresholds fire again after the maximum has risen, except for those that
// used had already passed.
func rearmAlerts(c *counter.Counter, maximum int64) {
	if state := c.PeekState(); len(state.Alerted) == 0 || maximum <= state.AlertedMax {
		return
	}
	state := c.EditState()
	state.AlertedMax = maximum
	state.Alerted = slices.DeleteFunc(slices.Clone(state.Alerted), func(percent int) bool {
		return c.ReadInitialUsed() < computeThreshold(c, percent, maximum)
	})
}

func (b *Batch) fireAlert(c *counter.Counter, percent int, maximum int64) {
	alert := Alert{
		Key: c.Key, Name: c.Spec.Name, Shadow: c.Spec.Limit.Shadow,
		WindowStart: c.Period, Threshold: percent, Used: c.ReadAmounts().Used, Max: maximum,
	}
	if c.Spec.Window.Kind == policy.FirstUse {
		alert.WindowStart = c.PeekReturnTime(1, 0).Add(-c.Spec.Window.Length)
	}
	b.decision.Alerts = append(b.decision.Alerts, alert)
	state := c.EditState()
	if len(state.Alerted) == 0 {
		state.AlertedMax = maximum
	}
	state.Alerted = append(state.Alerted, percent)
}
