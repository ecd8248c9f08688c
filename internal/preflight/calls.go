package preflight

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

// placeholderValue replaces a label value that the rollup does not store.
const placeholderValue = "unknown"

// callChecker finds the calls that are valid under the policy in force and errors
// under the next one. It runs the decision code itself, on empty counters, so it
// duplicates none of the rules.
type callChecker struct {
	current, next *quota.Rules
	now           dbtime.Time

	Findings
	reported map[string]bool // by cause
}

// checkCalls replays the recent calls under next. Each cause is reported once.
func checkCalls(ctx context.Context, t *traffic, current, next *policy.Policy) (Findings, error) {
	models, err := t.db.ListChargedValues(ctx, t.span, quota.LabelModel)
	if err != nil {
		return Findings{}, err
	}
	checker := &callChecker{current: newRules(current), next: newRules(next), now: dbtime.FromStd(t.span.End), reported: map[string]bool{}}
	requiredLabels := slices.Concat(current.RequireLabels, next.RequireLabels)
	for _, call := range slices.Concat(t.sample, makeModelCalls(models, t.listValues(quota.LabelModel), requiredLabels)) {
		if err := ctx.Err(); err != nil {
			return Findings{}, err
		}
		checker.checkCall(call)
	}
	return checker.Findings, nil
}

// newRules returns rules for p alone, since its new limits have no stored ids yet.
func newRules(p *policy.Policy) *quota.Rules {
	shapes := make(map[int32]policy.Shape, len(p.Limits))
	for i, limit := range p.Limits {
		shapes[int32(i+1)] = limit.Shape
	}
	return quota.NewRules(0, p, shapes, nil)
}

// makeModelCalls returns a call for each charged model that is not among the
// sorted sampledModels, so that the price of a rarely used model is checked too.
func makeModelCalls(models, sampledModels, requiredLabels []string) (calls []store.SampledCall) {
	for _, model := range models {
		if _, sampled := slices.BinarySearch(sampledModels, model); sampled {
			continue
		}
		labels := map[string]string{}
		for _, name := range requiredLabels {
			labels[name] = placeholderValue
		}
		labels[quota.LabelModel] = model
		calls = append(calls, store.SampledCall{Labels: labels, HasTokens: true})
	}
	return calls
}

func (c *callChecker) checkCall(sampled store.SampledCall) {
	call := quota.Call{Op: quota.Reserve, User: sampled.User, Labels: map[string]string{quota.LabelCaller: placeholderValue}, HasUsage: true}
	maps.Copy(call.Labels, sampled.Labels)
	if served, hasModel := call.Labels[quota.LabelModel]; hasModel && sampled.Actor == "" {
		// A sum has the model that served its calls, but a Reserve needs the requested one's price.
		call.Labels[quota.LabelModel] = c.current.Policy.Prices.InferRequestedModel(served)
	}
	call.Usage.CostGiven = sampled.CostGiven
	if sampled.HasTokens {
		call.Usage.Unsplit = 1
	}

	err := c.findError(c.current, call)
	if known, ok := errors.AsType[*quota.Error](err); ok && known.Reason == "NO_PRICE" {
		// The sums do not say whether a call sent its cost, but this one must have.
		call.Usage.CostGiven = true
		err = c.findError(c.current, call)
	}
	if err != nil {
		return // the call is an error already, whatever the next policy says
	}
	if err := c.findError(c.next, call); err != nil {
		c.addFinding(&c.Hazards, "recent calls would fail", err.Error(), sampled)
		return
	}

	model := call.Labels[quota.LabelModel]
	losesPrice := c.current.Policy.Prices.FindPrice(model) != nil && c.next.Policy.Prices.FindPrice(model) == nil
	if losesPrice && !call.Usage.CostGiven && model != "" {
		c.addFinding(&c.Warnings, "recent calls would cost nothing", fmt.Sprintf("model %q loses its price", model), sampled)
	}
	// The history stores a missing estimate as an empty one, so this is only a warning.
	if call.HasUsage = false; !sampled.HasTokens && !sampled.CostGiven && c.findError(c.current, call) == nil {
		if err := c.findError(c.next, call); err != nil {
			c.addFinding(&c.Warnings, "recent calls with no tokens would fail if they send no estimate", err.Error(), sampled)
		}
	}
}

// findError returns the error with which rules answer call. A denial is no error.
func (c *callChecker) findError(rules *quota.Rules, call quota.Call) error {
	batch := quota.NewBatch(rules, c.now, []*quota.Call{&call}, map[quota.ID]*quota.Reservation{})
	return batch.Decide(c.now).Results[0].Err
}

// addFinding appends a finding, with call as its example, unless cause has one already.
func (c *callChecker) addFinding(findings *[]string, effect, cause string, call store.SampledCall) {
	if c.reported[cause] {
		return
	}
	c.reported[cause] = true
	if call.User != "" {
		effect += fmt.Sprintf(" (user %q, hour %s)", call.User, call.Hour.UTC().Format(time.RFC3339))
	}
	*findings = append(*findings, effect+": "+cause)
}
