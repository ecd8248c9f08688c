package server_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"

	"github.com/ration/ration/client"
	"github.com/ration/ration/internal/testing/netfault"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
	"github.com/ration/ration/server"
)

// clientFixture is the Go client, a proxy and a real service behind it.
type clientFixture struct {
	*rationtest.Service
	t     *testing.T
	proxy *netfault.Proxy
	quota *client.Client
}

func newClientFixture(t *testing.T, options ...client.Option) *clientFixture {
	t.Helper()
	t.Parallel()
	s := rationtest.Start(t, "limits: {daily: {per: user, unit: tokens, window: day, max: 1000000000}}")
	proxy, err := netfault.Listen(t.Context(), s.Replicas[0].GetGRPCAddr())
	f := &clientFixture{Service: s, t: t, proxy: proxy}
	f.requireNoError(err)
	t.Cleanup(proxy.Close)
	f.quota = f.connectClient(options...)
	return f
}

func (f *clientFixture) connectClient(options ...client.Option) *client.Client {
	f.t.Helper()
	quota, err := client.New(f.proxy.Addr(), append([]client.Option{
		client.WithKey(rationtest.CallerKey),
		client.WithTimeout(30 * time.Second),
		client.WithOnLost(func(l client.Lost) { f.t.Errorf("lost %+v", l) }),
	}, options...)...)
	f.requireNoError(err)
	f.t.Cleanup(func() { f.requireNoError(quota.Close(context.Background())) })
	_, err = quota.Status(f.t.Context(), "alice", nil) // This opens the connection.
	f.requireNoError(err)
	return quota
}

func (f *clientFixture) requireNoError(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

func (f *clientFixture) newRequest(user string) client.Request {
	return client.Request{User: user, Estimate: client.Usage{Tokens: 1200}}
}

func (f *clientFixture) callModel(context.Context) (client.Usage, error) {
	return client.Usage{Tokens: 950}, nil
}

// reserveWithDroppedResponse starts a Reserve whose response is dropped, and returns once it is committed.
func (f *clientFixture) reserveWithDroppedResponse(ctx context.Context) (wait func() (*client.Reservation, error)) {
	f.proxy.DropResponses()
	wait = sync.OnceValues(func() (*client.Reservation, error) { return f.quota.Reserve(ctx, f.newRequest("alice")) })
	go func() { _, _ = wait() }()
	f.WaitUntil("the reservation is committed", func() bool { return f.Query("SELECT state FROM ration.ledger") == "open" })
	return wait
}

func TestClientDoCharges(t *testing.T) {
	f := newClientFixture(t)
	errModel := errors.New("the model failed")
	for user, fn := range map[string]func(cancel func()) (client.Usage, error){
		"cancelled":    func(cancel func()) (client.Usage, error) { cancel(); return client.Usage{}, context.Canceled },
		"failed":       func(func()) (client.Usage, error) { return client.Usage{}, errModel },
		"failed later": func(func()) (client.Usage, error) { return client.Usage{Tokens: 300}, errModel },
		"panicked":     func(func()) (client.Usage, error) { panic(errModel) },
		"reported":     func(func()) (client.Usage, error) { return client.Usage{InputTokens: 900, OutputTokens: 50}, nil },
		"unreported":   func(func()) (client.Usage, error) { return client.Usage{}, nil },
	} {
		func() {
			defer func() { _ = recover() }()
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			_ = f.quota.Do(ctx, f.newRequest(user), func(context.Context) (client.Usage, error) { return fn(cancel) })
		}()
	}
	f.AssertRows("SELECT user_id, state, coalesce(tokens, 0) FROM ration.ledger ORDER BY 1",
		"cancelled|settled|1200", "failed|refunded|0", "failed later|settled|300", "panicked|settled|1200", "reported|settled|950", "unreported|settled|1200")
}

func TestClientDoRenewsTheReservation(t *testing.T) {
	f := newClientFixture(t)
	request := f.newRequest("alice")
	request.TTL = time.Second
	f.requireNoError(f.quota.Do(t.Context(), request, func(ctx context.Context) (client.Usage, error) {
		for range 2 {
			f.AdvanceClock(900 * time.Millisecond)
			f.WaitUntil("it is renewed", func() bool {
				return f.Query("SELECT expires_at = $1 FROM ration.ledger", f.Now().Add(time.Second)) == "t"
			})
		}
		f.AssertRows("SELECT state FROM ration.ledger", "open")
		return f.callModel(ctx)
	}))
}

func TestClientResumeSettlesFromAnotherClient(t *testing.T) {
	f := newClientFixture(t)
	r, err := f.quota.Reserve(t.Context(), f.newRequest("alice"))
	f.requireNoError(err)
	resumed := f.connectClient().Resume(r.ID)
	f.requireNoError(resumed.Settle(t.Context(), client.Usage{Tokens: 950}))
	if before, after := r.Limits[0], resumed.Limits[0]; before.GetReserved() != 1200 || after.GetUsed() != 950 || after.GetReserved() != 0 {
		t.Errorf("the limit went from %v to %v", before, after)
	}
}

func TestClientMissingEstimateIsAnError(t *testing.T) {
	f := newClientFixture(t)
	if _, err := f.quota.Reserve(t.Context(), client.Request{User: "alice"}); status.Code(err) != codes.InvalidArgument {
		t.Errorf("got %v", err)
	}
	_, err := f.quota.Reserve(t.Context(), client.Request{User: "alice", Estimate: client.Usage{Estimated: true}})
	f.requireNoError(err)
}

func TestClientRefundsAReserveCancelledAfterItsCommit(t *testing.T) {
	f := newClientFixture(t)
	ctx, cancel := context.WithCancel(t.Context())
	wait := f.reserveWithDroppedResponse(ctx)
	cancel()
	if _, err := wait(); !errors.Is(err, context.Canceled) {
		t.Fatalf("got %v", err)
	}
	f.proxy.CloseConnections()
	f.requireNoError(f.quota.Close(t.Context()))
	f.AssertRows("SELECT state FROM ration.ledger", "refunded")
	f.AssertRows("SELECT coalesce(sum(used + reserved), 0) FROM ration.usage", "0")
}

func TestClientRetryFindsTheSameReservation(t *testing.T) {
	for name, fault := range map[string]func(*netfault.Proxy){"closed connection": (*netfault.Proxy).CloseConnections, "unresponsive connection": func(*netfault.Proxy) {}} {
		t.Run(name, func(t *testing.T) {
			f := newClientFixture(t)
			wait := f.reserveWithDroppedResponse(t.Context())
			fault(f.proxy)
			r, err := wait()
			f.requireNoError(err)
			f.AssertRows("SELECT reservation_id, request_id FROM ration.ledger", r.ID+"|"+r.RequestID)
			f.AssertRows("SELECT reserved FROM ration.usage", "1200")
		})
	}
}

func TestClientDeliversAQueuedSettleAfterARestart(t *testing.T) {
	f := newClientFixture(t)
	r, err := f.quota.Reserve(t.Context(), f.newRequest("alice"))
	f.requireNoError(err)
	f.StopReplica(0)
	if err := r.Settle(t.Context(), client.Usage{Tokens: 950}); !errors.Is(err, client.ErrQueued) {
		t.Errorf("Settle returned %v, expected ErrQueued", err)
	}
	f.RestartReplica(0)
	f.WaitUntil("the settle is delivered", func() bool { return f.Query("SELECT state FROM ration.ledger") == "settled" })
	f.requireNoError(f.quota.Do(t.Context(), f.newRequest("alice"), f.callModel))
	f.AssertRows("SELECT used, reserved FROM ration.usage", "1900|0")
}

func TestClientLosesNoCallInADeploy(t *testing.T) {
	var brokenCount atomic.Int64
	f := newClientFixture(t, client.WithDialOptions(grpc.WithStreamInterceptor(countBrokenStreams(&brokenCount))))
	var completedCount atomic.Int64
	var callers sync.WaitGroup
	ctx, stop := context.WithCancel(t.Context())
	defer callers.Wait()
	defer stop()
	for i := range 32 {
		callers.Go(func() {
			for ctx.Err() == nil {
				if err := f.quota.Do(context.WithoutCancel(ctx), f.newRequest(fmt.Sprint("user-", i)), f.callModel); err != nil {
					t.Error(err)
					return
				}
				completedCount.Add(1)
			}
		})
	}
	waitForCalls := func() {
		target := completedCount.Load() + 200
		f.WaitUntil("200 more calls complete", func() bool { return completedCount.Load() >= target })
	}
	for old := range 2 {
		waitForCalls()
		f.proxy.SetTarget(f.Replicas[f.AddReplica()].GetGRPCAddr())
		f.Replicas[old].Shutdown(t.Context()) // It returns once the client has closed its stream.
	}
	waitForCalls()
	stop()
	callers.Wait()
	if n := brokenCount.Load(); n > 0 {
		t.Errorf("%d streams broke instead of draining", n)
	}
	f.requireNoError(f.quota.Close(t.Context()))
	f.AssertRows("SELECT state, count(*), sum(tokens) FROM ration.ledger GROUP BY 1", fmt.Sprintf("settled|%d|%d", completedCount.Load(), 950*completedCount.Load()))
}

// countBrokenStreams counts the streams that end in an error, which retries would hide.
func countBrokenStreams(brokenCount *atomic.Int64) grpc.StreamClientInterceptor {
	return func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
		return open(ctx, desc, cc, method, append(options, grpc.OnFinish(func(err error) {
			if err != nil {
				brokenCount.Add(1)
			}
		}))...)
	}
}

func TestClientFailsOpenForPayingUsers(t *testing.T) {
	alarms := make(chan error, 10)
	f := newClientFixture(t, client.WithFailOpen(client.FailOpen{For: 5 * time.Minute, Alarm: func(cause error) { alarms <- cause }}))
	failOpenRequest := f.newRequest("paula")
	failOpenRequest.FailOpen = true

	// The first call is committed as the outage begins, so it is both reserved and recorded.
	f.proxy.DropResponses()
	first := make(chan error)
	go func() { first <- f.quota.Do(t.Context(), failOpenRequest, f.callModel) }()
	f.WaitUntil("the reservation is committed", func() bool { return f.Query("SELECT state FROM ration.ledger") == "open" })
	f.StopReplica(0)
	f.requireNoError(<-first)

	for range 3 {
		f.requireNoError(f.quota.Do(t.Context(), failOpenRequest, f.callModel))
		if err := f.quota.Do(t.Context(), f.newRequest("anonymous"), f.callModel); !errors.Is(err, client.ErrUnavailable) {
			t.Errorf("an anonymous call got %v", err)
		}
	}
	if cause := <-alarms; !errors.Is(cause, client.ErrUnavailable) || len(alarms) > 0 {
		t.Errorf("the alarm got %v, and %d more", cause, len(alarms))
	}

	f.AdvanceClock(time.Minute)
	f.RestartReplica(0)
	f.requireNoError(f.quota.Close(t.Context()))
	f.AssertRows("SELECT user_id, count(*), sum(tokens) FROM ration.ledger GROUP BY 1", "paula|4|3800")
	f.AssertRows("SELECT subject, used, reserved FROM ration.usage", "paula|3800|0")
}

// startProxiedDatabase starts a service whose only replica reaches Postgres through the proxy.
func startProxiedDatabase(t *testing.T, policyYAML string) (*scenario, *netfault.Proxy) {
	t.Helper()
	t.Parallel()
	s := &scenario{Service: rationtest.New(t, pgtest.NewDatabase(t), policyYAML), t: t}
	_, proxy := s.addProxiedReplica()
	return s, proxy
}

func failOpenWithAlarm(alarmCount *atomic.Int64) client.Option {
	return client.WithFailOpen(client.FailOpen{For: time.Hour, Alarm: func(error) { alarmCount.Add(1) }})
}

func reserveWithShortDeadline(t *testing.T, quota *client.Client, request client.Request) (*client.Reservation, error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
	defer cancel()
	return quota.Reserve(ctx, request)
}

func TestClientFailsOpenWithShortDeadlinesAndRecordsUnpricedUsage(t *testing.T) {
	s, proxy := startProxiedDatabase(t, `
limits: {budget: {per: user, unit: usd, window: day, max: 10}}
prices: {known: {input: 1, output: 1}}`)
	var alarmCount atomic.Int64
	quota := s.NewClient(0, failOpenWithAlarm(&alarmCount))
	request := client.Request{User: "paula", Labels: map[string]string{"model": "new"}, Estimate: client.Usage{Tokens: 1200}, FailOpen: true}

	proxy.DropTraffic()
	s.WaitUntil("a request fails open", func() bool {
		r, err := reserveWithShortDeadline(t, quota, request)
		return err == nil && r.SettleEstimate(t.Context()) == nil
	})
	for range 40 {
		r, err := reserveWithShortDeadline(t, quota, request)
		s.requireNoError(err)
		s.requireNoError(r.SettleEstimate(t.Context()))
	}

	proxy.RestoreTraffic()
	proxy.CloseConnections()
	s.WaitUntil("the usage is recorded", func() bool { return s.Query("SELECT count(*) FROM ration.ledger") == "41" })
	s.AssertRows("SELECT unpriced, sum(tokens) FROM ration.ledger GROUP BY 1", "t|49200")
	if _, err := quota.Reserve(t.Context(), request); status.Code(err) != codes.FailedPrecondition {
		t.Errorf("Reserve after the outage returned %v, expected NO_PRICE", err)
	}
	if alarmCount.Load() != 1 {
		t.Errorf("%d alarms, expected 1", alarmCount.Load())
	}
}

func TestClientDoesNotFailOpenBehindALockedRow(t *testing.T) {
	for name, per := range map[string]string{"a user's counter": "per: user,", "a shared counter": ""} {
		t.Run(name, func(t *testing.T) {
			s := newScenario(t, "limits: {daily: {"+per+" unit: requests, window: day, max: 100}}")
			var alarmCount atomic.Int64
			quota := s.NewClient(0, failOpenWithAlarm(&alarmCount), client.WithTimeout(2*time.Second))
			request := client.Request{User: "paula", FailOpen: true}
			s.requireNoError(getError(s.NewClient(0).Reserve(t.Context(), request)))
			transaction, err := s.DB.Begin(t.Context())
			s.requireNoError(err)
			defer func() { s.requireNoError(transaction.Rollback(t.Context())) }()
			s.requireNoError(getError(transaction.Exec(t.Context(), "SELECT FROM ration.counters FOR UPDATE")))

			if r, err := reserveWithShortDeadline(t, quota, request); err == nil {
				t.Errorf("a Reserve with a short deadline got %+v, expected an error", r)
			}
			if r, err := quota.Reserve(t.Context(), request); err == nil || alarmCount.Load() > 0 {
				t.Errorf("got %+v and %d alarms, expected an error and no alarm", r, alarmCount.Load())
			}
		})
	}
}

func TestClientKeepsAReservationThroughAnOutageLongerThanItsTTL(t *testing.T) {
	s, proxy := startProxiedDatabase(t, "limits: {one: {per: user, unit: requests, window: in-flight, max: 1}}")
	s.UseRealClock()
	s.Exec("UPDATE ration.heartbeat SET grace_period = '1 hour'") // so that the result does not depend on load
	quota := s.NewClient(0)
	request := client.Request{User: "alice", TTL: 3 * time.Second}
	r, err := quota.Reserve(t.Context(), request)
	s.requireNoError(err)
	defer r.KeepAlive()()

	proxy.DropTraffic()
	s.WaitUntil("the TTL has passed", func() bool {
		return s.Query("SELECT expires_at < now() - interval '1 second' FROM ration.ledger") == "t"
	})
	recoveredAt := s.Now()
	proxy.RestoreTraffic()
	proxy.CloseConnections()
	s.WaitUntil("the reservation is renewed or expires", func() bool {
		return s.Query("SELECT state <> 'open' OR expires_at > $1 FROM ration.ledger", recoveredAt) == "t"
	})
	s.AssertRows("SELECT state FROM ration.ledger", "open")
	_, err = quota.Reserve(t.Context(), request)
	if _, denied := errors.AsType[*client.DeniedError](err); !denied {
		t.Errorf("a second Reserve returned %v, expected a denial", err)
	}
}

func TestClientRenewsAResumedReservationWithItsTTL(t *testing.T) {
	f := newClientFixture(t)
	request := f.newRequest("alice")
	request.TTL = 5 * time.Second
	r, err := f.quota.Reserve(t.Context(), request)
	f.requireNoError(err)
	f.AdvanceClock(time.Second)
	defer f.connectClient().Resume(r.ID).KeepAlive()()
	f.WaitUntil("it is renewed", func() bool { return f.Query("SELECT expires_at > $1 FROM ration.ledger", r.ExpiresAt) == "t" })
	if f.Query("SELECT expires_at = $1 FROM ration.ledger", f.Now().Add(request.TTL)) != "t" {
		t.Errorf("expires_at is %s, expected 5 s after %v", f.Query("SELECT expires_at FROM ration.ledger"), f.Now())
	}
}

func TestClientAbandonsAnUnansweredReserveWithTheCallersID(t *testing.T) {
	for name, c := range map[string]struct {
		isRetried      bool
		expectedTokens string
	}{"never retried": {false, "0"}, "held by another process": {true, "1200"}} {
		t.Run(name, func(t *testing.T) {
			f := newClientFixture(t)
			request := f.newRequest("alice")
			request.ID = "job"
			ctx, cancel := context.WithCancel(t.Context())
			f.proxy.DropResponses()
			done := runInBackground(func() error { return getError(f.quota.Reserve(ctx, request)) })
			f.WaitUntil("the reservation is committed", func() bool { return f.Query("SELECT state FROM ration.ledger") == "open" })
			cancel()
			if err := <-done; !errors.Is(err, context.Canceled) {
				t.Fatalf("Reserve returned %v, expected context.Canceled", err)
			}
			if c.isRetried {
				f.requireNoError(getError(f.NewClient(0).Reserve(t.Context(), request)))
			}
			f.proxy.CloseConnections()
			f.requireNoError(f.quota.Close(t.Context()))
			f.AssertRows("SELECT state FROM ration.ledger", "open")
			f.AdvanceClock(time.Hour)
			f.WaitForExpiry()
			f.AssertRows("SELECT used, reserved FROM ration.usage", c.expectedTokens+"|0")
		})
	}
}

func TestClientLosesNoCallAtTheMaximumConnectionAge(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, "limits: {daily: {per: user, unit: requests, window: day, max: 1000000}}",
		func(c *server.Config) { c.MaxConnectionAge = 100 * time.Millisecond })
	var goAwayCount, callCount atomic.Int64
	quota := s.NewClient(0, client.WithDialOptions(grpc.WithStreamInterceptor(
		func(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
			stream, err := open(ctx, desc, conn, method, options...)
			go func() {
				if conn.WaitForStateChange(ctx, connectivity.Ready) {
					goAwayCount.Add(1)
				}
			}()
			return stream, err
		})))
	for callsAfterGoAway := 0; callsAfterGoAway < 50; callCount.Add(1) {
		if err := quota.Do(t.Context(), client.Request{User: "alice"}, func(context.Context) (client.Usage, error) { return client.Usage{}, nil }); err != nil {
			t.Fatal(err)
		}
		if goAwayCount.Load() > 0 {
			callsAfterGoAway++
		}
	}
	s.AssertRows("SELECT state, count(*) FROM ration.ledger GROUP BY 1", fmt.Sprint("settled|", callCount.Load()))
}

func TestClientUndeliveredCallsAreAcceptedByTheHTTPAPI(t *testing.T) {
	f := newClientFixture(t)
	lost := make(chan client.Lost, 3)
	quota := f.NewClient(0, client.WithOnLost(func(l client.Lost) { lost <- l }))
	settled, err := quota.Reserve(t.Context(), f.newRequest("alice"))
	f.requireNoError(err)
	refunded, err := quota.Reserve(t.Context(), f.newRequest("bob"))
	f.requireNoError(err)
	f.requireNoError(quota.Close(t.Context()))
	for _, err := range []error{
		settled.SettleTimed(t.Context(), client.Usage{Tokens: 90_000}, time.Second),
		refunded.RefundOverloaded(t.Context()),
		getError(quota.Record(t.Context(), client.Record{User: "carol", Usage: client.Usage{Tokens: 7}, OccurredAt: f.Now()})),
	} {
		if !errors.Is(err, client.ErrClosed) {
			t.Fatalf("got %v, expected ErrClosed", err)
		}
		call := <-lost
		request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "http://"+f.Replicas[0].GetHTTPAddr()+call.Path, bytes.NewReader(call.Body))
		f.requireNoError(err)
		request.Header = http.Header{"Authorization": {"Bearer " + rationtest.CallerKey}, "Content-Type": {"application/json"}}
		response, err := http.DefaultClient.Do(request)
		f.requireNoError(err)
		f.requireNoError(response.Body.Close())
	}
	f.AssertRows("SELECT user_id, state = 'refunded', coalesce(tokens, 0) FROM ration.ledger ORDER BY 1", "alice|f|90000", "bob|t|0", "carol|f|7")
}
