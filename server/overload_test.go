package server_test

import (
	"context"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/engine"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
)

// These tests cover a replica that receives more calls than it can serve. They measure the heap or
// count goroutines, so none of them is parallel.

const maxHeapGrowthMiB = 64

// maxQueuedNewCalls is the documented bound of a replica's queue.
const maxQueuedNewCalls = 12288

const workerCount = 2

// blockWorkers blocks every worker of the first replica until release is called.
func (s *scenario) blockWorkers() (release func()) {
	released, e := make(chan struct{}), s.Replicas[0].GetEngine()
	release = sync.OnceFunc(func() { close(released) })
	s.t.Cleanup(release)
	var blockedCount atomic.Int64
	for e.CountQueued() == 0 {
		jobs, before := make([]*engine.Job, 512), blockedCount.Load()
		block := sync.OnceFunc(func() { blockedCount.Add(1); <-released })
		for i := range jobs {
			jobs[i] = &engine.Job{Call: &quota.Call{Op: quota.GetStatus, User: "filler"}, Done: func(*engine.Job) { block() }}
		}
		e.Submit(jobs...)
		s.WaitUntil("a worker has taken the jobs, or all workers are blocked", func() bool { return blockedCount.Load() > before || before == workerCount })
	}
	return release
}

func TestExcessCallsAreRejectedWhileWorkersAreBlocked(t *testing.T) {
	s := newScenarioOnDatabase(t, pgtest.NewDatabase(t))
	held := s.reserve(alice.withTokens(10))
	baselineMiB, release := measureLiveHeapMiB(), s.blockWorkers()
	accepted := maxQueuedNewCalls - s.Replicas[0].GetEngine().CountQueued()

	const offered = 10 * maxQueuedNewCalls
	overloaded := newBatchStream(t, s.Service, 0)
	sent := runInBackground(func() (err error) {
		for n := 0; n < offered && err == nil; n += 1024 {
			err = overloaded.stream.Send(newReserveBatch(n, 1024))
		}
		return err
	})
	if got := overloaded.countErrorReasons(offered - accepted); got["QUEUE_FULL"] != offered-accepted {
		t.Errorf("with all workers blocked got %v, expected only QUEUE_FULL", got)
	}
	s.requireNoError(<-sent)
	assertHeapGrowth(t, baselineMiB, maxHeapGrowthMiB)
	s.assertReserveFails(newRequest("bob").withTokens(1), codes.ResourceExhausted, "add replicas")

	// A Settle is still queued, since it reports usage that has already occurred.
	settled := runInBackground(func() error {
		return getError(s.NewQuotaClient(0).Settle(t.Context(), &rationv1.SettleRequest{ReservationId: held.ID}))
	})
	s.WaitUntil("the settle is queued", func() bool { return s.Replicas[0].GetEngine().CountQueued() > maxQueuedNewCalls })
	release()
	if got := overloaded.countErrorReasons(accepted); got[""] != accepted {
		t.Errorf("the %d queued calls got %v, expected no errors", accepted, got)
	}
	s.requireNoError(<-settled)
	s.reserveAndSettle(1, newRequest("bob").withTokens(1))
	s.AssertRows("SELECT count(*) FROM ration.ledger", fmt.Sprint(accepted+2))
}

func TestCancelledAndTimedOutCallsAreNotRun(t *testing.T) {
	s := newScenarioOnDatabase(t, pgtest.NewDatabase(t))
	release, e := s.blockWorkers(), s.Replicas[0].GetEngine()
	sendAndWaitUntilQueued := func(send func()) {
		before := e.CountQueued()
		send()
		s.WaitUntil("the call is queued", func() bool { return e.CountQueued() > before })
	}
	openStream, late := newBatchStream(t, s.Service, 0), newReserveBatch(1, 1)
	late.Calls[0].TimeoutMs = 1
	sendAndWaitUntilQueued(func() { s.requireNoError(openStream.stream.Send(late)) })
	sendAndWaitUntilQueued(func() { s.requireNoError(openStream.stream.Send(newReserveBatch(2, 1))) })
	s.requireNoError(openStream.stream.Send(&rationv1.MultiplexRequest{Cancel: []uint64{2, 99}}))
	sendAndWaitUntilQueued(func() { s.requireNoError(openStream.stream.Send(newReserveBatch(3, 1))) })

	ctx, cancel := context.WithCancel(t.Context())
	quota := s.NewQuotaClient(0)
	cancelledStream, err := quota.Multiplex(ctx)
	s.requireNoError(err)
	sendAndWaitUntilQueued(func() { s.requireNoError(cancelledStream.Send(newReserveBatch(4, 1))) })
	sendAndWaitUntilQueued(func() {
		runInBackground(func() error { return getError(quota.Reserve(ctx, newTenTokenReserve("user-5", "id"))) })
	})
	waiting := countHandlers()
	cancel()
	s.WaitUntil("their handlers have returned", func() bool { return countHandlers() <= waiting-2 })

	time.Sleep(time.Millisecond) // Let the first call's TimeoutMs elapse.
	release()
	if got := openStream.countErrorReasons(3); got["DEADLINE_EXCEEDED"] != 1 || got["CANCELLED"] != 1 || got[""] != 1 {
		t.Errorf("got %v, expected one DEADLINE_EXCEEDED, one CANCELLED and one success", got)
	}
	s.reserveAndSettle(1, alice.withTokens(1))
	s.AssertRows("SELECT user_id FROM ration.ledger ORDER BY 1", "alice", "user-3")
}

// countHandlers returns the number of goroutines that are serving a call of QuotaService.
func countHandlers() int {
	stacks := make([]byte, 16<<20)
	return strings.Count(string(stacks[:runtime.Stack(stacks, true)]), "ration/v1._QuotaService_")
}

func TestUnreadStreamGetsBackpressure(t *testing.T) {
	s := newScenarioOnDatabase(t, pgtest.NewDatabase(t))
	conn, err := grpc.NewClient(s.Replicas[0].GetGRPCAddr(),
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithStaticStreamWindowSize(64<<10))
	s.requireNoError(err)
	defer conn.Close()
	ctx := metadata.AppendToOutgoingContext(t.Context(), "authorization", "Bearer "+rationtest.CallerKey)
	stream, err := rationv1.NewQuotaServiceClient(conn).Multiplex(ctx)
	s.requireNoError(err)
	baselineMiB := measureLiveHeapMiB()

	const offered = 1_000_000
	var sent atomic.Int64
	runInBackground(func() (err error) {
		for n := 0; n < offered && err == nil; n += 1000 {
			for _, request := range []*rationv1.MultiplexRequest{{}, {Cancel: []uint64{offered}}, newReserveBatch(n, 1000)} {
				err = stream.Send(request)
			}
			sent.Add(1000)
		}
		return err
	})
	// The first burst may fill the queue. The server has stopped reading the stream once 50
	// consecutive calls of another client succeed while no Send completes.
	for before, idleCount := int64(0), 0; idleCount < 50; idleCount++ {
		_, err := s.client.Status(t.Context(), "alice", nil)
		if getErrorReason(err) != "QUEUE_FULL" {
			s.requireNoError(err)
		}
		if now := sent.Load(); now != before || err != nil {
			before, idleCount = now, 0
		}
	}
	assertHeapGrowth(t, baselineMiB, maxHeapGrowthMiB)
	if sent.Load() > offered/5 {
		t.Errorf("the server read %d calls, expected at most %d", sent.Load(), offered/5)
	}
}
