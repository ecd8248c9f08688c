package server_test

import (
	"log/slog"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/engine"
)

// These tests cover reservations that reach their TTL.

func TestExpiryChargesTheEstimateAndALateSettleCorrectsIt(t *testing.T) {
	s := newScenario(t, `
limits:
  daily: {per: user, unit: tokens, window: day, max: 1000}
  slots: {per: user, unit: requests, window: in-flight, max: 1}`)
	const usageQuery = "SELECT limit_name, used, reserved FROM ration.usage ORDER BY 1"
	id := s.reserve(alice.withTokens(100)).ID
	s.AdvanceClock(10*time.Minute - time.Microsecond)
	s.WaitForExpiry()
	s.AssertRows(usageQuery, "daily|0|100", "slots|0|1")

	s.AdvanceClock(time.Microsecond)
	s.WaitUntil("the replica expires the reservation in the background", func() bool { return s.Query("SELECT state FROM ration.ledger") == "expired" })
	s.AssertRows(usageQuery, "daily|100|0", "slots|0|0")

	for range 2 {
		s.requireNoError(s.client.Resume(id).Settle(t.Context(), client.Usage{Tokens: 40}))
		s.AssertRows(usageQuery, "daily|40|0", "slots|0|0")
	}
	s.AssertRows("SELECT state, estimated_tokens, tokens, estimated FROM ration.ledger", "settled|100|40|f")
}

func TestOnExpiryChargesOrReleases(t *testing.T) {
	const limits = "limits: {daily: {per: user, unit: tokens, window: day, max: 1000}}\n"
	s := newScenario(t, limits)
	for setting, charged := range map[string]int64{"charge": 100, "release": 0} {
		s.ApplyPolicy(limits + "on_expiry: " + setting)
		request := newRequest(setting).withTokens(100)
		open := s.reserve(request)
		s.AdvanceClock(10 * time.Minute)
		s.WaitForExpiry()
		s.assertUsed(request, "daily", charged)
		s.requireNoError(open.Settle(t.Context(), client.Usage{Tokens: 40}))
		s.assertUsed(request, "daily", 40)
	}
}

func TestOutageDelaysExpiryByAGracePeriod(t *testing.T) {
	s := newScenario(t, "limits: {slots: {per: user, unit: requests, window: in-flight, max: 1}}")
	s.UseRealClock()
	reserve := func(user string) *rationv1.ReserveResponse {
		response, err := s.NewQuotaClient(0).Reserve(t.Context(), &rationv1.ReserveRequest{User: user, Ttl: durationpb.New(time.Minute)})
		s.requireNoError(err)
		return response
	}
	renewed, _ := reserve("alice"), reserve("crashed")

	// Two minutes pass with no replica. The long grace period makes the result
	// independent of how slowly the test runs.
	s.StopReplica(0)
	s.Exec("UPDATE ration.settings SET clock_offset = '2 minutes'")
	s.Exec(`UPDATE ration.heartbeat SET grace_period = '1 hour', written_at = shifted.written,
		outage_start = shifted.start, outage_end = shifted.finish
		FROM (
			SELECT written_at - shift, outage_start - shift, outage_end - shift FROM ration.heartbeat, CAST('2 minutes' AS interval) AS shift
		) AS shifted (written, start, finish)`)
	s.RestartReplica(0)
	s.requireNoError(s.Replicas[0].GetEngine().ExpireReservations(t.Context()))

	// An event that renews nothing does not end the grace period.
	s.requireNoError(s.Store.WriteHeartbeat(t.Context()))
	s.requireNoError(getError(s.NewQuotaClient(0).Extend(t.Context(), &rationv1.ExtendRequest{
		ReservationId: renewed.GetReservationId(), Estimate: &rationv1.Usage{Tokens: 1},
	})))
	s.requireNoError(s.Replicas[0].GetEngine().ExpireReservations(t.Context()))

	if reserve("alice").GetGranted() {
		t.Error("a second call was granted while the first could still renew")
	}
	extended, err := s.NewQuotaClient(0).Extend(t.Context(), &rationv1.ExtendRequest{ReservationId: renewed.GetReservationId(), Ttl: durationpb.New(time.Hour)})
	s.requireNoError(err)
	if ttl := extended.GetTtl().AsDuration(); ttl != time.Minute {
		t.Errorf("Extend reported a ttl of %v, expected 1m", ttl)
	}

	s.Exec("UPDATE ration.heartbeat SET grace_period = '0'")
	s.WaitForExpiry()
	s.AssertRows("SELECT user_id, state FROM ration.ledger ORDER BY 1", "alice|open", "crashed|expired")
}

func TestExpiryBacklogIsQueuedInSmallBatches(t *testing.T) {
	const holdCount = 3000
	var largestBatch atomic.Int64
	s := newScenario(t, buildDailyPolicy("tokens", "unlimited"))
	calls := newBatchStream(t, s.Service, 0)
	s.requireNoError(calls.stream.Send(newReserveBatch(0, holdCount)))
	calls.countErrorReasons(holdCount)
	s.StopReplica(0)
	s.AdvanceClock(time.Hour)

	var replica atomic.Pointer[engine.Engine]
	e, err := engine.Start(t.Context(), s.Store, slog.Default(), func(o engine.Outcome) {
		queued := len(o.Jobs)
		if e := replica.Load(); e != nil {
			queued += e.CountQueued()
		}
		largestBatch.Store(max(largestBatch.Load(), int64(queued)))
	})
	s.requireNoError(err)
	replica.Store(e)
	defer e.Close()
	s.WaitUntil("all have expired", func() bool { return s.Query("SELECT sum(reserved) FROM ration.usage") == "0" })
	if n := largestBatch.Load(); n > 256 {
		t.Errorf("%d expiries were queued at once, expected at most 256", n)
	}
}
