//go:build linux

package faults

import (
	"flag"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"
)

var seed = flag.Uint64("seed", 1, "picks the calls, the order of the faults and their targets")

const longRunCalls = 1_000_000

func newInjector(t *testing.T, work workload, groupCount int) *injector {
	t.Helper()
	return &injector{load: newLoad(newCluster(t, work), groupCount, *seed), random: rand.New(rand.NewPCG(*seed, 0))}
}

func TestGuaranteesHoldUnderFaults(t *testing.T) { injectEveryFault(t, creditWorkload) }

func TestGuaranteesHoldWithSkippedReads(t *testing.T) { injectEveryFault(t, skippedReadWorkload) }

func injectEveryFault(t *testing.T, work workload) {
	t.Helper()
	groupCount, calls, schedule := 16, 10_000, slices.Clone(faults)
	if isLongRun {
		groupCount, calls, schedule = 192, longRunCalls, nil
		for _, f := range faults {
			schedule = append(schedule, slices.Repeat([]fault{f}, f.longRunCount)...)
		}
	} else {
		t.Parallel()
	}
	if work == skippedReadWorkload { // A replica is frozen when it takes locks, which is rare in this workload.
		schedule = slices.DeleteFunc(schedule, func(f fault) bool { return strings.Contains(f.name, "frozen") })
	}
	in := newInjector(t, work, groupCount)
	in.random.Shuffle(len(schedule), func(i, j int) { schedule[i], schedule[j] = schedule[j], schedule[i] })

	in.runUnderLoad(func() {
		in.waitForResponses(50, nil)
		for i, f := range schedule {
			started := in.getElapsed()
			f.inject(in, in.replicas[in.random.IntN(len(in.replicas))])
			// After each fault every replica must serve again, and a minimum number of calls must complete.
			in.waitForResponses(50, nil)
			t.Logf("%3d. %s: %v, %d calls so far", i+1, f.name, (in.getElapsed() - started).Round(time.Millisecond), in.countResponses())
			in.waitUntil("enough calls complete", func() bool { return in.countResponses() >= int64(calls*(i+1)/len(schedule)) })
		}
	})
	elapsed := in.getElapsed()

	for kind, cases := range in.findViolations() {
		t.Errorf("%s (%d cases), as in: %.3000s", kind, len(cases), cases[0])
	}
	var granted, denied, failedAttemptCount int
	for _, r := range in.listRequests() {
		if r.granted {
			granted++
		} else {
			denied++
		}
		if r.hasFailedAttempt {
			failedAttemptCount++
		}
	}
	t.Logf("%d faults and %d calls in %v: %d requests granted, %d denied, %d with a failed attempt",
		len(schedule), in.countResponses(), elapsed.Round(time.Second), granted, denied, failedAttemptCount)
	if granted < denied || work == creditWorkload && denied < granted/20 || failedAttemptCount == 0 {
		t.Error("insufficient coverage: expected most requests to be granted, many to be denied, and some to have a failed attempt")
	}
}

// assertViolationsAreFound runs round under load until the checker finds each of kinds.
func (in *injector) assertViolationsAreFound(round func(), kinds ...string) {
	in.t.Helper()
	for range 20 {
		in.runUnderLoad(round)
		found := in.findViolations()
		if !slices.ContainsFunc(kinds, func(kind string) bool { return found[kind] == nil }) {
			for kind, cases := range found {
				in.t.Logf("found as expected: %s (%d cases)", kind, len(cases))
			}
			return
		}
	}
	in.t.Errorf("the checker did not find all of %q", kinds)
}

func TestControlWithoutPreconditionsFails(t *testing.T) {
	t.Parallel()
	in := newInjector(t, contendedWorkload, 16)
	in.patchFunction("write_batch", "c.used + c.reserved <= d.ceiling", "true")
	in.patchFunction("write_batch", "c.revision = d.revision", "true")
	in.assertViolationsAreFound(func() { in.waitForResponses(1000, nil) }, overLimit, notLinearizable)
}

func TestControlWithoutSynchronousCommitFails(t *testing.T) {
	t.Parallel()
	in := newInjector(t, contendedWorkload, 16)
	in.patchFunction("commit_durably", "'on'", "'off'")
	in.patchFunction("commit_locally", "'local'", "'off'")
	in.assertViolationsAreFound(func() {
		in.waitForResponses(200, nil)
		in.killPostgres(nil)
		in.waitForResponses(50, nil)
	}, lostCall)
}
