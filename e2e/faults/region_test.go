//go:build linux

package faults

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ration/ration/client"
	"github.com/ration/ration/internal/testing/testcluster"
)

// maxResumeDelay bounds the time from a promotion until a write is acknowledged.
const maxResumeDelay = 5 * time.Second

// regionLoss is what happened when the home region was cut off under load.
type regionLoss struct {
	violations violationsByKind
	// The calls of a backend that was cut off with the old primary.
	isolatedCallCount, isolatedGrantCount int
	resumeDelay                           time.Duration
}

func TestLosingTheHomeRegion(t *testing.T) {
	loss := loseHomeRegion(t)
	for kind, cases := range loss.violations {
		t.Errorf("%s (%d cases), as in: %.3000s", kind, len(cases), cases[0])
	}
	if loss.isolatedGrantCount > 0 || loss.isolatedCallCount == 0 {
		t.Errorf("the replica that was cut off granted %d of %d calls, expected none of some", loss.isolatedGrantCount, loss.isolatedCallCount)
	}
	if loss.resumeDelay > maxResumeDelay {
		t.Errorf("calls resumed %v after the promotion, expected at most %v", loss.resumeDelay, maxResumeDelay)
	}
}

func TestControlWithAsynchronousRegionsFails(t *testing.T) {
	loss := loseHomeRegion(t, "synchronous_mode: true", "synchronous_mode: false", "synchronous_mode_strict: true", "synchronous_mode_strict: false")
	if len(loss.violations[lostCall]) == 0 || loss.isolatedGrantCount == 0 {
		t.Error("expected that acknowledged calls are lost, and that the replica that was cut off grants some")
	}
}

// loseHomeRegion cuts off the home region until another serves, and then lets it return as a standby.
func loseHomeRegion(t *testing.T, configEdits ...string) (loss regionLoss) {
	t.Helper()
	if !isLongRun {
		t.Skip("run it with `make faults`")
	}
	c := newRegionCluster(t, contendedWorkload, configEdits...)
	in := &injector{load: newLoad(c.cluster, 16, *seed), random: rand.New(rand.NewPCG(*seed, 0))}
	in.useAddressList()

	var cutAt, promotedAt time.Duration
	var primaryIndex int
	in.runUnderLoad(func() {
		in.waitForResponses(1000, nil)
		cutAt = in.getElapsed()
		c.cutOffHome()
		defer c.startIsolatedBackend(&loss)()
		c.waitUntil("a standby is promoted", func() bool {
			promotedAt = in.getElapsed()
			primaryIndex = 1 + slices.IndexFunc(c.regions[1:], func(r *region) bool { return c.isTrue(r, "NOT pg_is_in_recovery()") })
			return primaryIndex > 0
		})
		in.waitForResponses(1000, nil)
		if !c.isTrue(c.regions[0], "pg_is_in_recovery()") && c.isTrue(c.regions[0], "true") {
			t.Error("the old primary still accepts writes")
		}
		c.reconnectHome()
		c.waitForStandbys(c.regions[primaryIndex])
		in.waitForResponses(200, nil)
	})

	// A denial may depend on a commit that was still crossing to the standby.
	in.unreplicated = []span{{cutAt - time.Second, promotedAt}}
	c.replicas[0] = c.replicas[primaryIndex] // runRation calls the first.
	loss.violations, loss.resumeDelay = in.compareWithRows(), in.findFirstWriteAfter(promotedAt)-promotedAt
	t.Logf("%s was promoted %v after the cut, and calls resumed %v later; %d of %d requests were lost; the old primary's replica granted %d of %d calls",
		c.regions[primaryIndex].name, (promotedAt - cutAt).Round(time.Millisecond), loss.resumeDelay.Round(time.Millisecond),
		len(loss.violations[lostCall]), len(in.listRequests()), loss.isolatedGrantCount, loss.isolatedCallCount)
	return loss
}

// useAddressList gives every caller the addresses of all the replicas, in order.
func (l *load) useAddressList() {
	var addrs []string
	for _, r := range l.replicas {
		addrs = append(addrs, r.clientProxy.Addr())
	}
	for i := range l.callers {
		l.callers[i] = l.newCaller(strings.Join(addrs, ","))
	}
}

// findFirstWriteAfter returns when the first write after start was acknowledged.
func (l *load) findFirstWriteAfter(start time.Duration) time.Duration {
	first := time.Duration(math.MaxInt64)
	for _, r := range l.listRequests() {
		for _, at := range []time.Duration{r.opened.to, r.closed.to} {
			if r.granted && at > start {
				first = min(first, at)
			}
		}
	}
	return first
}

// startIsolatedBackend calls the home region's replica from inside that region, and counts the
// calls in loss until stop is called.
func (c *regionCluster) startIsolatedBackend(loss *regionLoss) (stop func()) {
	quota, err := client.New(c.replicas[0].Addr, client.WithKey(testcluster.CallerKey), client.WithTimeout(4*time.Second), client.WithOnLost(func(client.Lost) {}))
	c.requireNoError(err)
	ctx, cancel := context.WithCancel(c.t.Context())
	var calling sync.WaitGroup
	calling.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
			name := fmt.Sprint("isolated-", loss.isolatedCallCount)
			_, err := quota.Reserve(ctx, client.Request{User: name, Labels: map[string]string{"team": name}, Estimate: client.Usage{Tokens: 1}})
			if loss.isolatedCallCount++; err == nil {
				loss.isolatedGrantCount++
			}
		}
	})
	return func() {
		cancel()
		calling.Wait()
		_ = quota.Close(ctx) // It cannot deliver its queued calls.
	}
}
