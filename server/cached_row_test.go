package server_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/netfault"
	"github.com/ration/ration/internal/testing/rationtest"
)

// A replica caches rows with a timeline only for batches of at least this many calls.
const largeBatchSize = 24

const timelinePolicy = `
limits:
  rolling: {per: user, unit: tokens, window: rolling 1h, max: 150}
  session: {per: user, unit: tokens, window: first-use 1h, max: 100000}
  burst: {per: user, unit: requests, window: refill 1h, max: 1000}`

// buildCallsByUser returns one call for each of largeBatchSize users.
func buildCallsByUser(newCall func(index int, user string) *rationv1.Call) []*rationv1.Call {
	calls := make([]*rationv1.Call, largeBatchSize)
	for i := range calls {
		calls[i] = newCall(i, fmt.Sprint("user-", i))
	}
	return calls
}

func buildReserveCalls() []*rationv1.Call {
	return buildCallsByUser(func(_ int, user string) *rationv1.Call { return newReserveCall(newTenTokenReserve(user, "")) })
}

func buildSettleCalls(reserved []*rationv1.Result) []*rationv1.Call {
	return buildCallsByUser(func(i int, user string) *rationv1.Call {
		if id := reserved[i].GetReserve().GetReservationId(); id != "" {
			return newSettleCall(id, &rationv1.Usage{Tokens: 1})
		}
		return newStatusCall(user, nil)
	})
}

// One service gets large batches. Another gets the same calls in small ones, and so reads every row.
func TestCachedRowsDoNotChangeResponses(t *testing.T) {
	t.Parallel()
	run := func(batchSize int) (responses []string) {
		s, random := &scenario{Service: rationtest.Start(t, timelinePolicy), t: t}, rand.New(rand.NewPCG(1, 2))
		other, stream := s.addReplicaWithClient(), newBatchStream(t, s.Service, 0)
		send := func(calls []*rationv1.Call) (results []*rationv1.Result) {
			for batch := range slices.Chunk(calls, batchSize) {
				results = append(results, stream.sendBatch(batch...)...)
			}
			for _, result := range results {
				responses = append(responses, formatResult(result))
			}
			return results
		}
		user, admin := fmt.Sprint("user-", random.IntN(largeBatchSize)), s.NewAdminClient(1)
		changes := []func(){
			func() { other.reserveAndSettle(1, newRequest(user).withTokens(3)) },
			func() { // A Settle reports this counter and does not write it.
				s.requireNoError(getError(admin.Adjust(t.Context(), &rationv1.AdjustRequest{
					Counter: &rationv1.Counter{Limit: "burst", User: user}, Used: new(random.Int64N(500)),
				})))
			},
			func() {
				s.requireNoError(getError(admin.Override(t.Context(), &rationv1.OverrideRequest{
					Counter: &rationv1.Counter{Limit: "session", User: user}, Change: &rationv1.OverrideRequest_Max{Max: 1000 + random.Int64N(1000)},
				})))
			},
			func() { s.AdvanceClock(25 * time.Minute) },
		}
		for _, change := range changes {
			for range 5 { // The safeguards that the last change caused wear off.
				send(buildSettleCalls(send(buildReserveCalls())))
			}
			reserved := send(buildReserveCalls())
			change()
			send(buildSettleCalls(reserved))
		}
		for range 15 { // These reach the maximum of the rolling limit.
			send(buildReserveCalls())
		}
		s.assertAuditPasses()
		return responses
	}
	cached, expected := run(largeBatchSize), run(largeBatchSize/2)
	for i := range expected {
		if cached[i] != expected[i] {
			t.Fatalf("response %d is %s, expected %s", i, cached[i], expected[i])
		}
	}
}

func TestLargeBatchReadsNoRowThatItsReplicaWrote(t *testing.T) {
	s := newScenario(t, timelinePolicy)
	replica, proxy := s.addProxiedReplica()
	stream := newBatchStream(t, s.Service, replica)
	for range 6 {
		stream.sendBatch(buildSettleCalls(stream.sendBatch(buildReserveCalls()...))...)
	}
	read := proxy.InterceptRequest("\x00read_", netfault.Deliver, nil)
	results := stream.sendBatch(buildSettleCalls(stream.sendBatch(buildReserveCalls()...))...)
	if got, expected := formatResult(results[0]), "ok rolling=7+0/150 session=7+0/100000 burst=7+0/1000"; got != expected {
		t.Errorf("got %s, expected %s", got, expected)
	}
	assertNoRead(t, read)
}

// Otherwise usage would start to drain before the time that the history has for it.
func TestCachedRowAndItsEventHaveTheSameTime(t *testing.T) {
	s := newScenario(t, "limits: {burst: {per: user, unit: requests, window: refill 1h, max: 1000}}")
	s.UseRealClock()
	stream := newBatchStream(t, s.Service, 0)
	for range 20 {
		stream.sendBatch(buildReserveCalls()...)
		s.AssertRows(`SELECT max(ration.timeline_value(timeline, 0)) = (SELECT extract(epoch FROM max(at)) * 1000000 FROM ration.history)
			FROM ration.counters`, "t")
	}
}
