package engine

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/quota"
)

// commitCounter returns the counters of a batch that added to subject, and found storedTotal afterwards.
func commitCounter(subject string, added, storedTotal int64) []*counter.Counter {
	c := &counter.Counter{Subject: subject, Spec: new(counter.Spec)}
	c.Add(0, counter.Amounts{Reserved: added})
	c.Confirm(counter.Amounts{Reserved: storedTotal}, 1)
	return []*counter.Counter{c}
}

func TestOnlyABusyContendedReplicaDelaysItsBatch(t *testing.T) {
	for name, c := range map[string]struct {
		committedCount, queuedCount int
		addedElsewhere              int64
		expectedDelay               time.Duration
	}{
		"no contention":    {50, 1, 0, 0},
		"not busy":         {minOverlapSize - 1, 1, 1, 0},
		"too few new jobs": {50, 49, 1, maxBatchDelay},
		"as many new jobs": {50, 50, 1, 0},
		"a full batch":     {500, fullBatchSize, 1, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			var q queue
			q.init(new(fallbackState))
			q.observeCommit(1, commitCounter("a", 1, 1))
			q.observeCommit(c.committedCount, commitCounter("a", 1, 2+c.addedElsewhere))
			for range c.queuedCount {
				q.pushBack([]*Job{{Call: &quota.Call{Op: quota.Settle}}})
			}
			startedAt := time.Now()
			if size := len(q.popBatch()); size != c.queuedCount || time.Since(startedAt) != c.expectedDelay {
				t.Errorf("%s: got %d jobs after %v, expected %d after %v", name, size, time.Since(startedAt), c.queuedCount, c.expectedDelay)
			}
		})
	}
}

func TestContentionIsDetectedFromASharedTotal(t *testing.T) {
	var d contentionDetector
	for i, write := range []struct {
		subject       string
		added, stored int64
		expected      bool
	}{{"a", 5, 100, false}, {"a", 5, 105, false}, {"a", 5, 111, true}, {"b", 1, 7, false}} {
		if d.observe(commitCounter(write.subject, write.added, write.stored)); d.isContended != write.expected {
			t.Errorf("write %d: isContended is %v", i, d.isContended)
		}
	}
}
