//go:build linux

package faults

import (
	"context"
	"errors"
	"net/url"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/ration/ration/client"
	"github.com/ration/ration/internal/testing/netfault"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/testcluster"
)

func (c *cluster) newClient(addr string) *client.Client {
	c.t.Helper()
	quota, err := client.New(addr, client.WithKey(testcluster.CallerKey), client.WithTimeout(waitTimeout))
	c.requireNoError(err)
	c.t.Cleanup(func() { _ = quota.Close(context.Background()) })
	return quota
}

func isDenial(err error) bool {
	_, denied := errors.AsType[*client.DeniedError](err)
	return denied
}

func TestDuplicatesRaceTheirSettles(t *testing.T) {
	t.Parallel()
	callCount := int64(1000)
	if isLongRun {
		callCount = 10_000
	}
	in := newInjector(t, duplicateWorkload, 4)
	in.runUnderLoad(func() { in.waitForResponses(callCount, nil) })
	for kind, cases := range in.findViolations() {
		t.Errorf("%s (%d cases), as in: %.3000s", kind, len(cases), cases[0])
	}
}

// Two plans share one bucket, and their calls share batches on every replica.
func TestMixedPlansDoNotRefillEachOther(t *testing.T) {
	t.Parallel()
	const freeMax, roundCount = 50, 100
	c := newCluster(t, skippedReadWorkload)
	c.applyPolicy("limits: {burst: {per: team, unit: requests, window: refill 366d, max: 50, plans: {staff: unlimited}}}")
	free, staff := map[string]string{"team": "a"}, map[string]string{"team": "a", "plan": "staff"}

	var grantCount atomic.Int64
	var workers sync.WaitGroup
	for _, r := range c.replicas {
		quota := c.newClient(r.Addr)
		for range workersPerGroup {
			workers.Go(func() {
				for range roundCount {
					if _, err := quota.Reserve(t.Context(), client.Request{User: "ann", Labels: free}); err == nil {
						grantCount.Add(1)
					} else if !isDenial(err) {
						t.Error(err)
					}
				}
			})
			workers.Go(func() {
				for range roundCount / 2 {
					_, statusErr := quota.Status(t.Context(), "bob", staff)
					_, reserveErr := quota.Reserve(t.Context(), client.Request{User: "bob", Labels: staff})
					if err := errors.Join(statusErr, reserveErr); err != nil {
						t.Error(err)
					}
				}
			})
		}
	}
	workers.Wait()
	if count := grantCount.Load(); count != freeMax {
		t.Errorf("granted %d calls on the free plan, expected %d", count, freeMax)
	}
}

// PgBouncer is paused during the failover, so the replica's connections stay open.
func TestLossyFailoverBehindAPooler(t *testing.T) {
	t.Parallel()
	program, ctx := pgtest.RequireProgram(t, "pgbouncer"), t.Context()
	in := newInjector(t, skippedReadWorkload, 0)
	in.applyPolicy("limits: {credit: {per: user, unit: tokens, window: lifetime, max: 1000}}")

	primary, err := netfault.Listen(ctx, in.pair.GetPrimaryProxy(in.testGateway).Addr())
	in.requireNoError(err)
	t.Cleanup(primary.Close)
	credentials, err := pgconn.ParseConfig(in.testGateway.URL)
	in.requireNoError(err)
	primaryURL := url.URL{Scheme: "postgres", User: url.UserPassword(credentials.User, credentials.Password), Host: primary.Addr(), Path: credentials.Database}
	pooler, err := testcluster.StartPgBouncer(ctx, program, t.TempDir(), primaryURL.String())
	in.requireNoError(err)
	t.Cleanup(pooler.Kill)
	in.logOnFailure("PgBouncer", pooler.GetLog)
	pooled, err := testcluster.StartReplica(context.WithoutCancel(ctx), in.binary, pooler.URL, "")
	in.requireNoError(err)
	t.Cleanup(pooled.Kill)
	in.logOnFailure("the replica behind PgBouncer", pooled.GetLog)
	quota := in.newClient(pooled.Addr)
	reserve := func(tokens int64) (*client.Reservation, error) {
		return quota.Reserve(ctx, client.Request{User: "ann", Estimate: client.Usage{Tokens: tokens}})
	}

	in.requireNoError(getError(reserve(400)))
	in.requireNoError(in.pair.ExecOnPrimary(ctx, "ALTER SYSTEM RESET synchronous_standby_names", "SELECT pg_reload_conf()", "CHECKPOINT"))
	in.pair.ReplicationProxy.DropTraffic()
	lostHold, err := reserve(400)
	in.requireNoError(err)

	in.requireNoError(pooler.RunCommand(ctx, "PAUSE"))
	in.crashPrimary(finalCrashSignal)
	in.pair.ReplicationProxy.CloseConnections()
	in.requireNoError(in.pair.PromoteStandby(ctx))
	primary.SetTarget(in.pair.GetPrimaryProxy(in.testGateway).Addr())
	in.requireNoError(pooler.RunCommand(ctx, "RESUME"))

	// A call fails at once during an outage, so the retries are bounded by time and not by count.
	retryUntilAnswered := func(call func() error) (err error) {
		in.waitUntil("the replica reaches the new primary", func() bool {
			err = call()
			return !errors.Is(err, client.ErrUnavailable) && !errors.Is(err, client.ErrQueued)
		})
		return err
	}
	err = retryUntilAnswered(func() error { return quota.Resume(lostHold.ID).Settle(ctx, client.Usage{}) })
	if status.Code(err) != codes.NotFound {
		t.Errorf("the Settle of the lost reservation returned %v, expected NOT_FOUND", err)
	}
	if err := retryUntilAnswered(func() error { return getError(reserve(601)) }); !isDenial(err) {
		t.Errorf("601 tokens beside a hold of 400 returned %v, expected a denial", err)
	}
}

func TestOutageLongerThanATTL(t *testing.T) {
	t.Parallel()
	const ttl = 3 * time.Second
	in, ctx := newInjector(t, skippedReadWorkload, 0), t.Context()
	in.applyPolicy("limits: {slot: {per: user, unit: requests, window: in-flight, max: 1}}")
	holder, competitor := in.newClient(in.replicas[0].Addr), in.newClient(in.replicas[1].Addr)
	held, err := holder.Reserve(ctx, client.Request{User: "ann", TTL: ttl})
	in.requireNoError(err)
	defer held.KeepAlive()()

	in.crashPrimary(syscall.SIGKILL)
	time.Sleep(ttl + time.Second) // the length of the outage
	in.requireNoError(in.pair.RestartPrimary(ctx))

	conn := in.connect()
	defer conn.Close(ctx)
	in.waitUntil("the holder has renewed its reservation", func() bool {
		if _, err := competitor.Reserve(ctx, client.Request{User: "ann"}); err == nil {
			t.Fatal("a second call was granted")
		}
		var isRenewed bool
		in.requireNoError(conn.QueryRow(ctx, "SELECT coalesce(bool_or(expires_at > now()), false) FROM ration.ledger").Scan(&isRenewed))
		return isRenewed
	})
	in.requireNoError(held.Settle(ctx, client.Usage{}))
	in.requireNoError(in.runRation("audit"))
}
