package engine

import (
	"testing"
	"testing/synctest"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/policy"
)

func TestWorkerWaitsOnlyForATimelineThatAnotherHasLocked(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		newCounter := func(kind policy.WindowKind, subject string) *counter.Counter {
			return &counter.Counter{Limit: int32(kind), Subject: subject, Spec: &counter.Spec{Window: policy.Window{Kind: kind}}}
		}
		var m keyedMutex
		m.init()
		lockTimelines := func(counters ...*counter.Counter) (unlock func()) {
			keys := listTimelineKeys(counters)
			m.lock(keys)
			return func() { m.unlock(keys) }
		}
		budget, ann, bob := newCounter(policy.Calendar, ""), newCounter(policy.Rolling, "ann"), newCounter(policy.Rolling, "bob")
		unlock := lockTimelines(ann, budget)
		lockTimelines(bob, budget)()

		locked := make(chan struct{}, 1)
		go func() {
			lockTimelines(ann, bob)()
			locked <- struct{}{}
		}()
		if synctest.Wait(); len(locked) > 0 {
			t.Error("two workers locked one timeline")
		}
		unlock()
		<-locked
	})
}
