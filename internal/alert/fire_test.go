package alert_test

import (
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/pgtest"
)

// writeBarrierSQL blocks the next batch that writes until a second one has also read,
// decided and started to write. A sequence counts outside transactions.
const writeBarrierSQL = `
CREATE SEQUENCE public.arrived;
CREATE FUNCTION public.wait_at_barrier() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('test.has_arrived', true) IS DISTINCT FROM 'yes' THEN
        PERFORM set_config('test.has_arrived', 'yes', true), nextval('public.arrived');
        WHILE (SELECT last_value FROM public.arrived) < 2 LOOP PERFORM pg_sleep(0.001); END LOOP;
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER write_barrier BEFORE INSERT OR UPDATE ON ration.counters EXECUTE FUNCTION public.wait_at_barrier();
CREATE TRIGGER write_barrier BEFORE INSERT ON ration.history EXECUTE FUNCTION public.wait_at_barrier()`

func TestTwoReplicasRacingFireOnce(t *testing.T) {
	pgtest.SkipOnCitus(t, "a distributed table cannot have the trigger that stages the race")
	for name, c := range map[string]struct {
		tokensPerCall int64 // on top of 70
		reserved      bool
		fired         string
	}{
		"records that cross only together": {tokensPerCall: 5, fired: "80|80"},
		"settles that cross only together": {tokensPerCall: 5, reserved: true, fired: "80|80"},
		"records that each cross":          {tokensPerCall: 10, fired: "80|80"},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, dailyTokens, nil)
			f.AddReplica(f.configureWebhook)
			f.AddReplica(f.configureWebhook)
			f.recordTokens("ann", 70)
			var calls []func() (proto.Message, error)
			for replica := range 2 {
				quota, usage := f.NewQuotaClient(replica), &rationv1.Usage{Tokens: c.tokensPerCall}
				if !c.reserved {
					calls = append(calls, func() (proto.Message, error) {
						return quota.Record(t.Context(), &rationv1.RecordRequest{User: "ann", Usage: usage})
					})
					continue
				}
				reservation, err := quota.Reserve(t.Context(), &rationv1.ReserveRequest{User: "ann", Estimate: usage})
				requireNoError(t, err)
				calls = append(calls, func() (proto.Message, error) {
					return quota.Settle(t.Context(), &rationv1.SettleRequest{ReservationId: reservation.GetReservationId()})
				})
			}

			f.Exec(writeBarrierSQL)
			var racing sync.WaitGroup
			for _, call := range calls {
				racing.Go(func() {
					if _, err := call(); err != nil {
						t.Error(err)
					}
				})
			}
			racing.Wait()
			f.assertFiredAlerts(c.fired)

			f.waitForDelivery()
			f.StopReplica(0)
			f.StopReplica(1)
			if posts, lineCount := len(f.posts), strings.Count(f.getLog(), "msg=alert "); posts != 1 || lineCount != 1 {
				t.Errorf("posted %d times and logged %d times, expected once each", posts, lineCount)
			}
		})
	}
}

func TestFullThresholdFiresAtFirstExhaustedDenial(t *testing.T) {
	f := newFixture(t, dailyTokens, nil)
	f.AddReplica(f.configureWebhook)
	f.recordTokens("ann", 60)
	f.reserveTokens(30)
	for tokens, expected := range map[int64]rationv1.Reason{20: rationv1.Reason_REASON_HELD, 500: rationv1.Reason_REASON_NEVER_FITS} {
		if actual := f.reserveTokens(tokens).GetDenial().GetReason(); actual != expected {
			t.Fatalf("%d tokens: %v, expected %v", tokens, actual, expected)
		}
	}
	f.assertFiredAlerts()

	f.reserveTokens(50)
	f.reserveTokens(50)
	f.assertFiredAlerts("100|60")
	if actual, expected := f.receiveMessage().Text, "Ration: limit `daily` for `ann` had no room for a call (60 of 100 tokens used)."; actual != expected {
		t.Errorf("got %s, expected %s", actual, expected)
	}
	f.recordTokens("ann", 60)
	f.assertFiredAlerts("80|120", "100|60")
}

func TestShadowLimitsFire(t *testing.T) {
	f := newFixture(t, "limits: {trial: {unit: tokens, window: hour, max: 100, shadow: true, alert_at: [100%]}}", nil)
	f.AddReplica(f.configureWebhook)
	f.recordTokens("ann", 90)
	if !f.reserveTokens(20).GetGranted() {
		t.Error("a shadow limit refused")
	}
	if actual, expected := f.receiveMessage().Text, "Ration: shadow limit `trial` had no room for a call (90 of 100 tokens used)."; actual != expected {
		t.Errorf("got %s, expected %s", actual, expected)
	}
}

func TestANewWindowFiresAgain(t *testing.T) {
	for window, fired := range map[string][]string{
		"day":           {"80|80", "80|85"},
		"first-use 24h": {"80|80", "80|85"},
		"lifetime":      {"80|80", "100|166"},
	} {
		t.Run(window, func(t *testing.T) {
			f := newFixture(t, strings.Replace(dailyTokens, "window: day", "window: "+window, 1), nil)
			f.AddReplica(f.configureLog)
			f.recordTokens("ann", 79)
			f.assertFiredAlerts()
			f.recordTokens("ann", 1)
			f.recordTokens("ann", 1)
			f.AdvanceClock(24 * time.Hour)
			f.recordTokens("ann", 85)
			f.assertFiredAlerts(fired...)
		})
	}
}

func TestPostHasTheDisplayName(t *testing.T) {
	f := newFixture(t, `limits: {daily: {display_name: "Ann's allowance", unit: tokens, window: day, max: 100, alert_at: [80%]}}`, nil)
	f.AddReplica(f.configureWebhook)
	f.recordTokens("ann", 80)
	body := string(f.receivePost().body)
	for _, expected := range []string{`"limit":"daily","display_name":"Ann's allowance"`, "limit `Ann's allowance` has reached 80%"} {
		if !strings.Contains(body, expected) {
			t.Errorf("the body lacks %s: %s", expected, body)
		}
	}
}
