package server_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/engine"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/testing/rationtest"
)

// These tests cover a Reserve that waits for capacity.

const oneSlotPolicy = `limits: {slots: {unit: requests, window: in-flight, max: 1}}`

// waitScenario is two replicas, a client of each, and the results of the calls that wait on them.
type waitScenario struct {
	*scenario
	clients [2]*client.Client
	results chan waitResult
}

// waitResult is the outcome of a call that waited.
type waitResult struct {
	name string
	*client.Reservation
	err error
}

func newWaitScenario(t *testing.T, policyYAML string) *waitScenario {
	t.Helper()
	t.Parallel()
	s := &scenario{Service: rationtest.Start(t, policyYAML), t: t}
	return &waitScenario{scenario: s, clients: [2]*client.Client{s.NewClient(0), s.NewClient(s.AddReplica())}, results: make(chan waitResult, 256)}
}

func newTenantRequest(tenant string, tokens int64) client.Request {
	return client.Request{User: tenant, Labels: map[string]string{"tenant": tenant}, Estimate: client.Usage{Tokens: tokens}}
}

func (s *waitScenario) reserveOn(replica int, request client.Request) *client.Reservation {
	s.t.Helper()
	r, err := s.clients[replica].Reserve(s.t.Context(), request)
	s.requireNoError(err)
	return r
}

func (s *waitScenario) refund(r *client.Reservation) {
	s.t.Helper()
	s.requireNoError(r.Refund(s.t.Context()))
}

// startWaitingCall starts a Reserve with a wait, and returns once it is in the replica's wait
// queue.
func (s *waitScenario) startWaitingCall(ctx context.Context, replica int, name string, request client.Request) {
	s.t.Helper()
	before := s.Replicas[replica].GetEngine().CountWaiting()
	request.Wait = time.Minute
	go func() {
		r, err := s.clients[replica].Reserve(ctx, request)
		s.results <- waitResult{name, r, err}
	}()
	s.waitUntilWaitingCount(replica, before+1)
	s.waitForCurrentBatch(replica)
}

// waitForCurrentBatch returns once the replica has finished the batch that it was running.
func (s *waitScenario) waitForCurrentBatch(replica int) {
	s.t.Helper()
	_, err := s.Replicas[replica].GetEngine().Do(s.t.Context(), &quota.Call{Op: quota.GetStatus, User: "nobody"})
	s.requireNoError(err)
}

func (s *waitScenario) waitUntilWaitingCount(replica, n int) {
	s.t.Helper()
	s.WaitUntil(fmt.Sprint(n, " calls wait"), func() bool { return s.Replicas[replica].GetEngine().CountWaiting() == n })
}

// assertNextGranted checks that the next wait to end is that of the call name, and that it is
// granted.
func (s *waitScenario) assertNextGranted(name string) *client.Reservation {
	s.t.Helper()
	w := <-s.results
	if w.name != name || w.err != nil {
		s.t.Fatalf("%s ended with the error %v; expected %s granted", w.name, w.err, name)
	}
	return w.Reservation
}

func (s *waitScenario) assertDeniedOn(replica int, request client.Request, reason rationv1.Reason) client.DeniedError {
	s.t.Helper()
	_, err := s.clients[replica].Reserve(s.t.Context(), request)
	denied, ok := errors.AsType[*client.DeniedError](err)
	if !ok || denied.Reason != reason {
		s.t.Fatalf("%s got the error %v, expected %s", request.User, err, reason)
	}
	return *denied
}

func TestWaitQueueIsFIFOPerTenantAndRoundRobinAcrossTenants(t *testing.T) {
	s := newWaitScenario(t, oneSlotPolicy)
	held := s.reserveOn(0, newTenantRequest("first", 0))
	for _, name := range []string{"a1", "a2", "a3", "a4", "b1", "b2", "c1"} {
		s.startWaitingCall(t.Context(), 0, name, newTenantRequest(name[:1], 0))
	}
	for _, name := range []string{"a1", "b1", "c1", "a2", "b2", "a3", "a4"} {
		s.refund(held)
		held = s.assertNextGranted(name)
	}
	s.waitUntilWaitingCount(0, 0)
	s.AssertRows("SELECT limit_name, reserved FROM ration.usage", "slots|1")
}

func TestWaitEndsWhenCapacityIsFreedExternally(t *testing.T) {
	for name, test := range map[string]struct {
		window       string
		freeCapacity func(*waitScenario, *client.Reservation)
	}{
		"a slot of another replica": {"in-flight", (*waitScenario).refund},
		"an expiry":                 {"in-flight", func(s *waitScenario, _ *client.Reservation) { s.AdvanceClock(time.Hour) }},
		"held tokens":               {"day", (*waitScenario).refund},
		"a refill": {"refill 1m", func(s *waitScenario, r *client.Reservation) {
			s.requireNoError(r.SettleEstimate(s.t.Context()))
			s.AdvanceClock(time.Minute)
		}},
		"a higher maximum": {"in-flight", func(s *waitScenario, _ *client.Reservation) {
			s.ApplyPolicy(`limits: {tokens: {unit: tokens, max: 20, window: in-flight}}`)
		}},
		"a limit's removal": {"in-flight", func(s *waitScenario, _ *client.Reservation) { s.ApplyPolicy(`limits: {}`) }},
	} {
		t.Run(name, func(t *testing.T) {
			s := newWaitScenario(t, `limits: {tokens: {unit: tokens, max: 10, window: `+test.window+`}}`)
			held := s.reserveOn(1, newTenantRequest("a", 10))
			s.startWaitingCall(t.Context(), 0, "b", newTenantRequest("b", 10))
			test.freeCapacity(s, held)
			s.assertNextGranted("b")
		})
	}
}

func TestNewCallDoesNotOvertakeItsTenantsWaitQueue(t *testing.T) {
	s := newWaitScenario(t, `limits: {tokens: {unit: tokens, window: day, max: 10}}`)
	earlier := newTenantRequest("a", 5)
	earlier.ID = "earlier"
	held := s.reserveOn(0, earlier)
	s.startWaitingCall(t.Context(), 0, "large", newTenantRequest("a", 8))
	s.startWaitingCall(t.Context(), 0, "small", newTenantRequest("a", 3))
	s.assertDeniedOn(0, newTenantRequest("a", 1), rationv1.Reason_REASON_BUSY)
	s.refund(s.reserveOn(0, newTenantRequest("b", 1)))

	// A call whose outcome a wait cannot change gets its response at once, even if calls are queued.
	tooLarge := newTenantRequest("a", 11)
	tooLarge.Wait, earlier.Wait = time.Minute, time.Minute
	s.assertDeniedOn(0, tooLarge, rationv1.Reason_REASON_NEVER_FITS)
	if duplicate := s.reserveOn(0, earlier); duplicate.ID != held.ID {
		t.Errorf("a duplicate got %s, expected %s", duplicate.ID, held.ID)
	}

	s.refund(held)
	s.refund(s.assertNextGranted("large"))
	s.assertNextGranted("small")
}

func TestWaitOnAPerUserLimitDoesNotBlockTheTenant(t *testing.T) {
	s := newWaitScenario(t, `
limits:
  slots: {unit: requests, window: in-flight, max: 2, share: {by: tenant}}
  own: {per: user, unit: requests, window: in-flight, max: 1}`)
	newUserRequest := func(user string) client.Request {
		return client.Request{User: user, Labels: map[string]string{"tenant": "a"}}
	}
	ada, bob := s.reserveOn(0, newUserRequest("ada")), s.reserveOn(0, newUserRequest("bob"))
	s.startWaitingCall(t.Context(), 0, "ada", newUserRequest("ada"))
	s.startWaitingCall(t.Context(), 0, "eve", newUserRequest("eve"))
	s.refund(bob)
	s.assertNextGranted("eve")
	s.refund(ada)
	s.assertNextGranted("ada")
}

func TestWaitThatTimesOutIsDenied(t *testing.T) {
	s := newWaitScenario(t, oneSlotPolicy)
	s.reserveOn(0, newTenantRequest("a", 0))
	request, started := newTenantRequest("b", 0), time.Now()
	request.Wait = 100 * time.Millisecond
	denied := s.assertDeniedOn(0, request, rationv1.Reason_REASON_BUSY)
	if elapsed := time.Since(started); elapsed < request.Wait || denied.RetryAfter != time.Second || denied.Message == "" {
		t.Errorf("after %v it got %+v", elapsed, denied)
	}
	s.waitUntilWaitingCount(0, 0)
}

func TestCancelledWaitHoldsNothing(t *testing.T) {
	s := newWaitScenario(t, oneSlotPolicy)
	held := s.reserveOn(0, newTenantRequest("a", 0))
	ctx, cancel := context.WithCancel(t.Context())
	s.startWaitingCall(ctx, 0, "streamed", newTenantRequest("b", 0))
	unary := s.NewQuotaClient(0)
	go func() {
		_, err := unary.Reserve(ctx, &rationv1.ReserveRequest{User: "c", Wait: durationpb.New(time.Minute)})
		s.results <- waitResult{name: "unary", err: err}
	}()
	s.waitUntilWaitingCount(0, 2)
	cancel()
	for range 2 {
		if w := <-s.results; !errors.Is(w.err, context.Canceled) && status.Code(w.err) != codes.Canceled {
			t.Errorf("the %s call got the error %v", w.name, w.err)
		}
	}

	late := &engine.Job{Call: &quota.Call{Op: quota.Reserve, User: "d", Wait: time.Minute}, Deadline: time.Now().Add(50 * time.Millisecond)}
	late.Done = func(j *engine.Job) { s.results <- waitResult{err: j.Result.Err} }
	s.requireNoError(late.Call.Prepare())
	s.Replicas[0].GetEngine().Submit(late)
	if w := <-s.results; !errors.Is(w.err, context.DeadlineExceeded) {
		t.Errorf("past its deadline a call got the error %v", w.err)
	}

	s.waitUntilWaitingCount(0, 0)
	s.refund(held)
	s.AssertRows("SELECT user_id, state FROM ration.ledger", "a|refunded")
}

// lateCancelledContext simulates a context that is cancelled just as its call completes.
type lateCancelledContext struct{ context.Context }

func (lateCancelledContext) Err() error { return context.Canceled }

func TestCancelledGrantWithoutARequestIDIsRefunded(t *testing.T) {
	s := newWaitScenario(t, `limits: {slots: {unit: requests, window: in-flight, max: 2}}`)
	for _, requestID := range []string{"known", ""} {
		call := &quota.Call{Op: quota.Reserve, User: "a", RequestID: requestID}
		if _, err := s.Replicas[0].GetEngine().Do(lateCancelledContext{t.Context()}, call); !errors.Is(err, context.Canceled) {
			t.Fatalf("got the error %v, expected context.Canceled", err)
		}
	}
	s.WaitUntil("the call with no id is refunded", func() bool {
		return s.Query("SELECT request_id, state FROM ration.ledger ORDER BY 1") == "known|open\n|refunded"
	})
}

func TestShutdownFailsWaitingCallsAsUnavailable(t *testing.T) {
	s := newWaitScenario(t, oneSlotPolicy)
	s.reserveOn(1, newTenantRequest("a", 0))
	unary := s.NewQuotaClient(0)
	go func() {
		_, err := unary.Reserve(t.Context(), &rationv1.ReserveRequest{User: "b", Wait: durationpb.New(quota.MaxWait)})
		s.results <- waitResult{err: err}
	}()
	s.waitUntilWaitingCount(0, 1)
	s.Replicas[0].Shutdown(t.Context())
	if w := <-s.results; status.Code(w.err) != codes.Unavailable {
		t.Errorf("got the error %v, expected UNAVAILABLE", w.err)
	}
}

func TestFullTenantQueueDoesNotDelayAnotherTenant(t *testing.T) {
	s := newWaitScenario(t, `limits: {slots: {unit: requests, window: in-flight, max: 50, share: {by: tenant}}}`)
	var held []*client.Reservation
	for range 50 {
		held = append(held, s.reserveOn(0, newTenantRequest("batch", 0)))
	}

	const callCount, chunkSize, maxWaitingPerTenant = 100_000, 10_000, 32_768
	var denied, granted atomic.Int64
	e, labels := s.Replicas[0].GetEngine(), map[string]string{"tenant": "batch"}
	done := func(j *engine.Job) {
		if j.Result.Denial != nil {
			denied.Add(1)
		} else if j.Result.Err == nil {
			granted.Add(1)
		}
	}
	for sent := chunkSize; sent <= callCount; sent += chunkSize {
		jobs := make([]*engine.Job, chunkSize)
		for i := range jobs {
			jobs[i] = &engine.Job{Call: &quota.Call{Op: quota.Reserve, User: fmt.Sprint(i), Labels: labels, Wait: quota.MaxWait}, Done: done}
			s.requireNoError(jobs[i].Call.Prepare())
		}
		e.Submit(jobs...)
		s.WaitUntil("every submitted call waits or is denied", func() bool {
			return e.CountWaiting() == min(sent, maxWaitingPerTenant) && int(denied.Load()) == max(0, sent-maxWaitingPerTenant)
		})
	}

	for replica := range 2 {
		for range 10 {
			s.startWaitingCall(t.Context(), replica, "chat", newTenantRequest("chat", 0))
		}
		for _, r := range held[10*replica:][:10] {
			s.refund(r)
			s.assertNextGranted("chat")
		}
	}
	if granted.Load() > 0 {
		t.Fatal("a freed slot went to the tenant batch, expected chat")
	}
	s.refund(held[20])
	s.WaitUntil("the tenant batch gets the slot that no other tenant waits for", func() bool { return granted.Load() == 1 })
}

func TestNoSlotIsGrantedTwiceWhileWaitsAreCancelled(t *testing.T) {
	s := newWaitScenario(t, `limits: {slots: {unit: requests, window: in-flight, max: 5, share: {by: tenant}}}`)
	s.UseRealClock()
	var (
		open    atomic.Int64
		workers sync.WaitGroup
	)
	for n := range 40 {
		workers.Go(func() {
			request := newTenantRequest(fmt.Sprint(n%5), 0)
			for i := range 10 {
				// Some calls are cancelled and some time out, at about the time when they would be granted.
				ctx, cancel := context.WithCancel(t.Context())
				request.Wait = time.Minute
				switch timeout := time.Duration(n+1) * time.Millisecond; i % 3 {
				case 1:
					time.AfterFunc(timeout, cancel)
				case 2:
					request.Wait = timeout
				}
				r, err := s.clients[n%2].Reserve(ctx, request)
				if cancel(); err != nil {
					if i%3 == 0 {
						t.Error(err)
					}
					continue
				}
				if now := open.Add(1); now > 5 {
					t.Errorf("%d calls are open, expected at most 5", now)
				}
				_, statusErr := s.clients[n%2].Status(t.Context(), "nobody", nil)
				open.Add(-1)
				if err := errors.Join(statusErr, r.Refund(t.Context())); err != nil {
					t.Error(err)
				}
			}
		})
	}
	workers.Wait()
	s.waitUntilWaitingCount(0, 0)
	s.waitUntilWaitingCount(1, 0)
	s.WaitUntil("nothing is held", func() bool { return s.Query("SELECT sum(reserved) FROM ration.counters") == "0" })
}
