package counter_test

import (
	"math/rand/v2"
	"testing"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/policy"
)

var lifetimeSpec = counter.NewSpec(1, policy.Shape{Window: policy.Window{Kind: policy.Lifetime}}, &policy.Limit{})

// runRandomDecision calls the methods that a decision may depend on, as selected by seed,
// and returns their answers.
func runRandomDecision(c *counter.Counter, seed uint64) (answers [6]int64) {
	random := rand.New(rand.NewPCG(seed, 0))
	toInt := map[bool]int64{true: 1}
	c.Add(0, counter.Amounts{Reserved: 1})
	for i := range answers {
		switch amount := random.Int64N(200); random.IntN(12) {
		case 0:
			answers[i] = c.ReadTotal()
		case 1, 2:
			answers[i] = toInt[c.HasUsedReached(amount)]
		case 3:
			c.Add(0, counter.Amounts{Used: amount / 10})
			answers[i] = c.Add(0, counter.Amounts{Used: -amount / 20})
		case 4, 5, 6:
			c.Add(0, counter.Amounts{Used: amount / 10, Reserved: amount % 10})
		default:
			answers[i] = toInt[c.IsTotalAtMost(amount)]
		}
	}
	return answers
}

// If the write accepts a row that has changed since the read, a decision on that row must
// have had the same answers.
func TestPreconditionsImplyTheSameDecision(t *testing.T) {
	random, acceptedCount := rand.New(rand.NewPCG(1, 2)), 0
	generateRow := func() counter.Row {
		return counter.Row{Revision: 1, Used: random.Int64N(50), Reserved: random.Int64N(50)}
	}
	for seed := range uint64(50_000) {
		stale, current, stored := lifetimeSpec.NewCounter("", 0), lifetimeSpec.NewCounter("", 0), generateRow()
		if seed%2 == 0 {
			stale.SkipRead(false)
		} else {
			stale.Load(generateRow())
		}
		current.Load(stored)
		answers := runRandomDecision(stale, seed)
		write := stale.BuildWrite()
		if stale.NeedsRead() || write.RequireRevision || stored.Used+stored.Reserved > write.MaxTotal {
			continue
		}
		acceptedCount++
		if expected := runRandomDecision(current, seed); answers != expected || write.Delta != current.BuildWrite().Delta {
			t.Fatalf("seed %d: the write %+v accepts %+v, but the answers were %v, expected %v", seed, write, stored, answers, expected)
		}
	}
	if acceptedCount < 1000 {
		t.Errorf("only %d writes were accepted, expected at least 1000", acceptedCount)
	}
}

// A hint that a counter must be read makes every batch with that counter take a second round trip.
func TestOnlyAnExactDependencyNeedsTheRevision(t *testing.T) {
	c := lifetimeSpec.NewCounter("", 0)
	c.Load(counter.Row{Revision: 1, Used: 50})
	c.PeekTotal()
	c.IsTotalAtMost(100)
	c.Add(0, counter.Amounts{Used: -50})
	if c.BuildWrite().RequireRevision || c.GetOutcome().NeededRead {
		t.Error("a bound and a correction that was not clamped require the revision")
	}
	if clamped := c.Add(0, counter.Amounts{Used: -1}); clamped != 1 || !c.BuildWrite().RequireRevision {
		t.Errorf("clamped %d, expected 1 and a write that requires the revision", clamped)
	}
}
