package server_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/rationtest"
)

var allWindows = []string{
	"minute", "hour", "day", "week", "month", "first-use 2h", "rolling 3h", "refill 7m", "in-flight", "request", "lifetime",
}

// The test sends random calls and duplicates in small batches to two replicas, between clock
// advances and policy changes. The responses and the final rows must equal the model's.
func TestServiceAgreesWithTheModel(t *testing.T) {
	t.Parallel()
	for seed, window := range allWindows {
		t.Run(strconv.Itoa(seed), func(t *testing.T) {
			t.Parallel()
			newModelRun(t, uint64(seed), window, allWindows, 1).execute()
		})
	}
}

// With higher maximums most calls fit, so they are decided without reading their counters.
func TestSkippedReadsAgreeWithTheModel(t *testing.T) {
	t.Parallel()
	totalsOnly := []string{"hour", "day", "month", "in-flight", "request", "lifetime"}
	for seed, window := range append(totalsOnly, "rolling 3h", "refill 7m") {
		t.Run(strconv.Itoa(seed), func(t *testing.T) {
			t.Parallel()
			newModelRun(t, uint64(seed), window, totalsOnly, 6).execute()
		})
	}
}

func (run *modelRun) execute() {
	for range 250 {
		run.runRandomAction()
	}
	run.assertRowsMatch()
}

type modelRun struct {
	t         *testing.T
	random    *rand.Rand
	service   *rationtest.Service
	replicas  []*batchStream
	model     *model
	shapes    []modelLimit
	log       []string
	maxFactor int64 // multiplies each maximum
}

func pickRandom[T any](run *modelRun, choices ...T) T { return choices[run.random.IntN(len(choices))] }

// newModelRun generates four limits: one with window, and three with one of otherWindows.
func newModelRun(t *testing.T, seed uint64, window string, otherWindows []string, maxFactor int64) *modelRun {
	t.Helper()
	run := &modelRun{t: t, random: rand.New(rand.NewPCG(seed, 1)), service: rationtest.Start(t, ""), maxFactor: maxFactor}
	run.replicas = []*batchStream{newBatchStream(t, run.service, 0), newBatchStream(t, run.service, run.service.AddReplica())}
	run.model = &model{now: rationtest.StartTime, buckets: map[string]modelBucket{}, reservations: map[string]*modelReservation{}}
	for i := range 4 {
		l := modelLimit{
			name: "l" + strconv.Itoa(i), window: window, per: pickRandom(run, "user", "user", "feature", ""), unit: pickRandom(run, "requests", "tokens", "usd"),
			feature: pickRandom(run, "", "", "", "chat"), tokenWeight: 1 + int64(i%2),
		}
		switch window = pickRandom(run, otherWindows...); {
		case l.hasWindow("in-flight"):
			l.unit = "requests"
		case l.hasWindow("request"):
			l.per, l.unit = "", "tokens"
		}
		var err error
		if l.zone, err = time.LoadLocation(pickRandom(run, "UTC", "Asia/Tokyo", "Europe/Berlin")); err != nil {
			t.Fatal(err)
		}
		if _, length, ok := strings.Cut(l.window, " "); ok {
			l.length, _ = time.ParseDuration(length)
		}
		l.max = run.pickMax(&l)
		run.shapes = append(run.shapes, l)
	}
	run.changePolicy()
	return run
}

// pickMax returns a maximum that only a few calls reach, so that denials are frequent.
func (run *modelRun) pickMax(l *modelLimit) int64 {
	calls := run.maxFactor * pickRandom[int64](run, 2, 4, 9, 30)
	if l.hasWindow("lifetime") || l.hasWindow("month") {
		calls *= 8
	}
	return calls * map[string]int64{"requests": 1, "tokens": 40, "usd": 80}[l.unit]
}

func (run *modelRun) changePolicy() {
	m := run.model
	price := pickRandom[int64](run, 1, 2, 3)
	m.limits, m.prices, m.releasesOnExpiry = nil, append(m.prices, modelPrice{m.now, price}), pickRandom(run, false, false, true)
	text := fmt.Sprintf("on_expiry: %s\nprices: {'*': {input: 0.00%d, output: 0.001}, big: {input: 0.00%d, output: 0.001}}\nlimits:\n",
		map[bool]string{false: "charge", true: "release"}[m.releasesOnExpiry], price, bigFactor*price)
	for i, l := range run.shapes {
		if i > 0 && run.random.IntN(5) == 0 {
			continue
		}
		if l.proMax, l.shadow = l.max, run.random.IntN(8) == 0; !l.hasWindow("refill") {
			l.max, l.proMax = run.pickMax(&l), run.pickMax(&l)
		}
		m.limits = append(m.limits, &l)
		text += "  " + l.name + ": {" + strings.Join(l.formatSettings(), ", ") + "}\n"
	}
	run.log = append(run.log, text)
	run.service.ApplyPolicy(text)
}

func (l *modelLimit) formatSettings() []string {
	amount := func(n int64) string { return strconv.FormatInt(n, 10) }
	if l.unit == "usd" {
		amount = func(n int64) string { return fmt.Sprintf("0.%09d", n) }
	}
	keys := []string{
		"unit: " + l.unit, "window: " + l.window, "max: " + amount(l.max), "plans: {pro: " + amount(l.proMax) + "}", fmt.Sprint("shadow: ", l.shadow),
	}
	for key, isSet := range map[string]bool{
		"per: " + l.per:                      l.per != "",
		"when: {feature: " + l.feature + "}": l.feature != "",
		"token_weights: {output: 2}":         l.unit == "tokens" && l.tokenWeight == 2,
		"weights: {export: 3}":               l.unit == "requests",
		"timezone: " + l.zone.String():       !l.getPeriodEnd(rationtest.StartTime).IsZero(),
	} {
		if isSet {
			keys = append(keys, key)
		}
	}
	return keys
}

func (run *modelRun) runRandomAction() {
	switch n := run.random.IntN(100); {
	case n < 4:
		run.changePolicy()
	case n < 22:
		d := pickRandom(run, time.Microsecond, 20*time.Second, time.Minute, 11*time.Minute, time.Hour, 13*time.Hour, 6*24*time.Hour)
		run.log = append(run.log, "advance "+d.String())
		run.model.advanceClock(d)
		run.service.AdvanceClock(d)
		run.service.WaitForExpiry()
	default:
		run.sendRandomBatch()
	}
}

func (run *modelRun) sendRandomBatch() {
	var (
		calls           []*rationv1.Call
		expectedResults []string
	)
	for range 1 + run.random.IntN(4) {
		call, expected := run.generateCall()
		calls, expectedResults = append(calls, call), append(expectedResults, expected)
	}
	for i, result := range pickRandom(run, run.replicas...).sendBatch(calls...) {
		got := formatResult(result)
		if run.log = append(run.log, fmt.Sprintf("%v\n    %s", calls[i], got)); got != expectedResults[i] {
			run.t.Fatalf("%s\nexpected %s", strings.Join(run.log, "\n"), expectedResults[i])
		}
		if r := calls[i].GetReserve(); result.GetReserve().GetGranted() {
			run.model.reservations[r.GetUser()+r.GetRequestId()].id = result.GetReserve().GetReservationId()
		}
	}
}

// generateCall returns a random call and the model's response, having applied it to the model.
func (run *modelRun) generateCall() (*rationv1.Call, string) {
	m := run.model
	c := modelCall{pickRandom(run, "ann", "bob"), pickRandom(run, "free", "pro"), pickRandom(run, "chat", "chat", "export")}
	requestID, tokens := fmt.Sprintf("%04d", len(run.log)), pickRandom[int64](run, 0, 10, 25, 40, 90, 200)
	ttl := pickRandom(run, 30*time.Second, 10*time.Minute, 5*time.Hour, 7*24*time.Hour)

	var earlier *modelReservation
	keys := slices.SortedFunc(maps.Keys(m.reservations), func(a, b string) int { return strings.Compare(b[3:]+b, a[3:]+a) })
	if run.random.IntN(3) > 0 {
		keys = slices.DeleteFunc(keys, func(key string) bool { return m.reservations[key].state != "open" })
	}
	if len(keys) > 0 {
		key := keys[min(int(run.random.ExpFloat64()*3), len(keys)-1)] // mostly a recent one
		if earlier = m.reservations[key]; run.random.IntN(5) == 0 {
			c, requestID, tokens = earlier.modelCall, key[3:], pickRandom(run, earlier.initialEstimate, earlier.initialEstimate, tokens)
		}
	}
	labels := map[string]string{"plan": c.plan, "feature": c.feature, "model": "any"}
	usage, servedModel := &rationv1.Usage{Tokens: tokens}, pickRandom(run, "", "", "big")

	switch n := run.random.IntN(100); {
	case n < 10:
		occurred := m.now.Add(-pickRandom(run, 0, time.Minute, 30*time.Hour))
		usage.Model = servedModel
		return newRecordCall(&rationv1.RecordRequest{
			User: c.user, Labels: labels, RequestId: requestID, Usage: usage, OccurredAt: timestamppb.New(occurred),
		}), m.record(c, requestID, tokens, servedModel, occurred)
	case n < 50 || earlier == nil || earlier.id == "":
		return newReserveCall(&rationv1.ReserveRequest{
			User: c.user, Labels: labels, RequestId: requestID, Estimate: usage, Ttl: durationpb.New(ttl),
		}), m.reserve(c, requestID, tokens, ttl)
	case n < 62:
		usage.Model = servedModel
		return newSettleCall(earlier.id, usage), m.settle(earlier, tokens, servedModel)
	case n < 66:
		return newSettleCall(earlier.id, nil), m.settle(earlier, earlier.estimate, "")
	case n < 73:
		return newRefundCall(earlier.id), m.refund(earlier)
	}
	tokens = earlier.estimate + pickRandom[int64](run, -earlier.estimate, 5, 5, 20, 90)
	usage.Tokens = tokens
	return newExtendCall(&rationv1.ExtendRequest{ReservationId: earlier.id, Estimate: usage, Ttl: durationpb.New(ttl)}), m.extend(earlier, tokens, ttl)
}

// formatResult formats result as the model does.
func formatResult(result *rationv1.Result) string {
	if e := result.GetError(); e != nil {
		return codes.Code(e.GetCode()).String()
	}
	text, reserve, extend := "ok", result.GetReserve(), result.GetExtend()
	for _, d := range []*rationv1.Denial{reserve.GetDenial(), extend.GetDenial()} {
		if d != nil {
			text = fmt.Sprintf("%v by %s for %v", d.GetReason(), d.GetLimit(), d.GetRetryAfter().AsDuration())
		}
	}
	if reserve.GetGranted() {
		text = "granted until " + reserve.GetExpiresAt().AsTime().String()
	} else if extend.GetGranted() {
		text = "granted until " + extend.GetExpiresAt().AsTime().String()
	}
	for _, l := range slices.Concat(reserve.GetLimits(), extend.GetLimits(),
		result.GetSettle().GetLimits(), result.GetRefund().GetLimits(), result.GetRecord().GetLimits()) {
		text += fmt.Sprintf(" %s=%d+%d/%d", l.GetName(), l.GetUsed(), l.GetReserved(), l.GetMax())
	}
	return text
}

func (run *modelRun) assertRowsMatch() {
	m := run.model
	var ledger []string
	for _, key := range slices.Sorted(maps.Keys(m.reservations)) {
		r := m.reservations[key]
		ledger = append(ledger, fmt.Sprintf("%s|%s|%d|%d", key, r.state, r.charged, r.charged*r.getChargedPrice()))
	}
	run.service.AssertRows(`SELECT user_id || request_id COLLATE "C", state, coalesce(tokens, 0), coalesce(cost_usd * 1e9, 0)::bigint
		FROM ration.ledger ORDER BY 1`, ledger...)

	// Compare every current counter, and every past calendar period of a day or more.
	totals := map[string][2]int64{}
	for _, e := range m.entries {
		l, key := e.limit, e.limit.name+"|"+e.subject+"|"
		if l.hasWindow("day") || l.hasWindow("week") || l.hasWindow("month") {
			key += strconv.FormatInt(e.endsAt.Unix(), 10)
			totals[key] = [2]int64{totals[key][0] + e.used, totals[key][1] + e.reserved}
		} else {
			used, reserved := m.sumTotals(l, e.subject, m.now)
			totals[key] = [2]int64{used, reserved}
		}
	}
	var usage []string
	for key, total := range totals {
		if total != [2]int64{} {
			usage = append(usage, fmt.Sprintf("%s|%d|%d", key, total[0], total[1]))
		}
	}
	slices.Sort(usage)
	run.service.AssertRows(`
		SELECT format('%s|%s|%s|%s|%s', limit_name, subject, CASE WHEN kept THEN extract(epoch FROM window_end)::bigint END,
		              (used * scale)::bigint, (reserved * scale)::bigint) COLLATE "C"
		FROM ration.usage AS u JOIN ration.limits AS l ON name = limit_name,
		LATERAL (SELECT l."window" IN ('day', 'week', 'month') AS kept, CASE u.unit WHEN 'usd' THEN 1e9 ELSE 1 END AS scale) AS x
		WHERE used + reserved > 0 AND (kept OR l."window" LIKE 'rolling%' OR coalesce(window_end > (SELECT now FROM ration.clock), true))
		ORDER BY 1`, usage...)
}
