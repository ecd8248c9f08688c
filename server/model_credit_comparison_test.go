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

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/rationtest"
)

// The test sends random calls and operators' changes to two replicas, between clock advances. The
// status in each response, and the final rows, must equal the model's.
func TestCreditAgreesWithTheModel(t *testing.T) {
	t.Parallel()
	for seed, window := range []string{"billing month", "billing day", "day", "lifetime"} {
		t.Run(window, func(t *testing.T) {
			t.Parallel()
			run := newCreditRun(t, uint64(seed), window)
			for range 300 {
				run.runRandomAction()
			}
			run.assertRowsMatch()
		})
	}
}

type creditRun struct {
	*modelRun
	*creditModel
	admins   []rationv1.AdminServiceClient
	accounts map[string]*modelAccount
	charges  map[string][]*modelCharge // by account
	grants   []*rationv1.GrantRequest
}

func newCreditRun(t *testing.T, seed uint64, window string) *creditRun {
	t.Helper()
	service := rationtest.Start(t, "account: user\nlimits:\n  included: {per: user, unit: usd, window: "+window+
		", plans: {free: 0.00000002, pro: 0.00000009}, per_seat: true, markup: {free: 50%, pro: 30%}}")
	run := &creditRun{
		modelRun:    &modelRun{t: t, random: rand.New(rand.NewPCG(seed, 2)), service: service},
		creditModel: &creditModel{now: rationtest.StartTime, window: window},
		accounts:    map[string]*modelAccount{}, charges: map[string][]*modelCharge{},
	}
	for _, replica := range []int{0, service.AddReplica()} {
		run.replicas, run.admins = append(run.replicas, newBatchStream(t, service, replica)), append(run.admins, service.NewAdminClient(replica))
	}
	for i, user := range []string{"ann", "bob"} {
		a := &modelAccount{plan: "free", seats: 1, anchor: time.Date(2026, 1, 3+12*i, 14, 2, 0, 0, time.UTC), windows: map[time.Time]*modelWindow{}}
		run.accounts[user] = a
		run.requireNoError(getError(run.admins[0].SetAccount(t.Context(), &rationv1.SetAccountRequest{
			Account: user, Plan: &a.plan, BillingAnchor: new(a.anchor.Format("2006-01-02T15:04")),
		})))
	}
	run.advanceClock(40 * 24 * time.Hour) // No record is backdated to before the anchors were set.
	return run
}

func (run *creditRun) requireNoError(err error) {
	run.t.Helper()
	if err != nil {
		run.t.Fatalf("%s\n%v", strings.Join(run.log, "\n"), err)
	}
}

func (run *creditRun) pickAmount(choices ...int64) int64 { return pickRandom(run.modelRun, choices...) }

func (run *creditRun) pickAdmin() rationv1.AdminServiceClient {
	return pickRandom(run.modelRun, run.admins...)
}

func (run *creditRun) sendCall(call *rationv1.Call) *rationv1.Result {
	run.log = append(run.log, call.String())
	return pickRandom(run.modelRun, run.replicas...).sendBatch(call)[0]
}

func (run *creditRun) advanceClock(d time.Duration) {
	run.log, run.now = append(run.log, "advance "+d.String()), run.now.Add(d)
	run.service.AdvanceClock(d)
	run.service.WaitForExpiry()
	for _, c := range slices.Concat(slices.Collect(maps.Values(run.charges))...) {
		if c.state == "open" && !c.expiresAt.After(run.now) {
			c.state = "expired"
			run.setCharge(c, c.reserved, 0)
		}
	}
}

func (run *creditRun) runRandomAction() {
	user := pickRandom(run.modelRun, "ann", "bob")
	var limits []*rationv1.LimitStatus
	switch n := run.random.IntN(100); {
	case n < 8:
		run.advanceClock(pickRandom(run.modelRun, time.Minute, 13*time.Hour, 13*time.Hour, 6*24*time.Hour))
	case n < 13:
		run.changeAccount(user)
	case n < 30:
		limits = append(limits, run.changeCounter(user))
	case n < 60 || len(run.charges[user]) == 0:
		limits = run.openCharge(user)
	default:
		limits = run.changeCharge(user)
	}
	if limits == nil {
		limits = run.sendCall(newStatusCall(user, nil)).GetGetStatus().GetLimits()
	}
	l := limits[0]
	got := fmt.Sprintf("%d used, %d reserved, %d left", l.GetUsed(), l.GetReserved(), l.GetRemaining())
	for _, c := range l.GetCredits() {
		got += fmt.Sprintf(" %s=%d", c.GetId(), c.GetRemaining())
	}
	if run.log = append(run.log, "    "+got); got != run.formatStatus(run.accounts[user]) {
		run.t.Fatalf("%s\nexpected %s", strings.Join(run.log, "\n"), run.formatStatus(run.accounts[user]))
	}
}

func (run *creditRun) changeAccount(user string) {
	a := run.accounts[user]
	a.plan, a.seats, a.ownMax = pickRandom(run.modelRun, "free", "pro"), run.pickAmount(1, 1, 3), run.pickAmount(0, 0, 0, 45)
	maximum := &rationv1.AccountMaximum{Limit: "included", Value: &rationv1.AccountMaximum_Clear{Clear: true}}
	if a.ownMax > 0 {
		maximum.Value = &rationv1.AccountMaximum_Max{Max: a.ownMax}
	}
	request := &rationv1.SetAccountRequest{Account: user, Plan: &a.plan, Seats: &a.seats, Maximums: []*rationv1.AccountMaximum{maximum}}
	run.log = append(run.log, request.String())
	run.requireNoError(getError(run.pickAdmin().SetAccount(run.t.Context(), request)))
	if w := run.findWindow(a, run.now, false); w != nil {
		w.lastMax = a.getMax()
	}
}

// changeCounter makes a grant or its duplicate, a revocation or an adjustment.
func (run *creditRun) changeCounter(user string) *rationv1.LimitStatus {
	a, ctx := run.accounts[user], run.t.Context()
	target := &rationv1.Counter{Limit: "included", User: user}
	grant := &rationv1.GrantRequest{Counter: target, Amount: run.pickAmount(5, 30, 70), RequestId: strconv.Itoa(len(run.log))}
	switch n := run.random.IntN(100); {
	case n < 10:
		w, used := run.meetMax(a), run.pickAmount(0, 25, 200)
		run.log, w.used = append(run.log, fmt.Sprint("adjust ", user, " to ", used)), used
		response, err := run.pickAdmin().Adjust(ctx, &rationv1.AdjustRequest{Counter: target, Used: &used})
		run.requireNoError(err)
		return response.GetLimit()
	case n < 25 && len(a.credits) > 0:
		c := pickRandom(run.modelRun, a.credits[max(0, len(a.credits)-3):]...)
		if run.log = append(run.log, "revoke "+c.id); !c.isRevoked {
			c.isRevoked = true
			run.meetMax(a)
		}
		response, err := run.pickAdmin().Revoke(ctx, &rationv1.RevokeRequest{Counter: target, Id: c.id})
		run.requireNoError(err)
		return response.GetLimit()
	case n < 35 && len(run.grants) > 0 && run.grants[len(run.grants)-1].GetCounter().GetUser() == user:
		grant = run.grants[len(run.grants)-1]
	case n < 50:
		w := run.meetMax(a)
		taken, _ := w.countPayers()
		w.granted += grant.GetAmount()
		w.coverOverage(modelAllowance, min(grant.GetAmount(), w.lastMax+w.granted-max(0, taken)))
	default:
		c := &modelCredit{id: grant.GetRequestId(), until: run.now.AddDate(0, 0, int(run.pickAmount(1, 9, 9999)))}
		grant.Expiry = &rationv1.GrantRequest_Until{Until: timestamppb.New(c.until)}
		c.balance = grant.GetAmount() - run.meetMax(a).coverOverage(c, grant.GetAmount())
		a.credits, run.grants = append(a.credits, c), append(run.grants, grant)
	}
	run.log = append(run.log, grant.String())
	response, err := run.pickAdmin().Grant(ctx, grant)
	run.requireNoError(err)
	return response.GetLimit()
}

// openCharge makes a Reserve or a Record.
func (run *creditRun) openCharge(user string) []*rationv1.LimitStatus {
	a, cost, requestID := run.accounts[user], run.pickAmount(0, 3, 7, 15, 40), strconv.Itoa(len(run.log))
	c := &modelCharge{account: a, markupPercent: map[string]int64{"free": 50, "pro": 30}[a.plan], corrections: map[string]int64{}}
	if run.random.IntN(5) == 0 {
		occurredAt := run.now.Add(-pickRandom(run.modelRun, 0, 30*time.Hour, 20*24*time.Hour))
		if c.window = run.findWindow(a, occurredAt, true); c.window == run.findWindow(a, run.now, false) {
			run.meetMax(a)
		}
		c.state, c.settledCost, run.charges[user] = "settled", cost, append(run.charges[user], c)
		run.setCharge(c, c.computePrice(cost), 0)
		result := run.sendCall(newRecordCall(&rationv1.RecordRequest{
			User: user, RequestId: requestID, Usage: &rationv1.Usage{CostNanousd: &cost}, OccurredAt: timestamppb.New(occurredAt),
		}))
		c.id = run.service.Query("SELECT reservation_id::text FROM ration.ledger WHERE user_id = $1 AND request_id = $2", user, requestID)
		return result.GetRecord().GetLimits()
	}
	const ttl = 48 * time.Hour
	response := run.sendCall(newReserveCall(&rationv1.ReserveRequest{User: user, Estimate: &rationv1.Usage{CostNanousd: &cost}, Ttl: durationpb.New(ttl)})).GetReserve()
	w, remaining := run.computeRemaining(a)
	if w.lastMax = a.getMax(); response.GetGranted() != (remaining >= max(1, c.computePrice(cost))) {
		run.t.Fatalf("%s\ngot %v with %d left", strings.Join(run.log, "\n"), response, remaining)
	}
	if response.GetGranted() {
		c.id, c.state, c.window, c.expiresAt = response.GetReservationId(), "open", run.meetMax(a), run.now.Add(ttl)
		run.charges[user] = append(run.charges[user], c)
		run.setCharge(c, 0, c.computePrice(cost))
	}
	return response.GetLimits()
}

// changeCharge makes a Settle, a Refund or a correction, or a duplicate of one.
func (run *creditRun) changeCharge(user string) []*rationv1.LimitStatus {
	charges := run.charges[user]
	c, cost := charges[max(0, len(charges)-1-int(run.random.ExpFloat64()*3))], run.pickAmount(0, 2, 6, 12, 55)
	switch isSettled := c.state == "settled"; {
	case c.state == "refunded" || !isSettled && run.random.IntN(5) == 0:
		c.state = "refunded"
		run.setCharge(c, 0, 0)
		return run.sendCall(newRefundCall(c.id)).GetRefund().GetLimits()
	case !isSettled:
		c.state, c.settledCost = "settled", cost
		run.setCharge(c, c.computePrice(cost), 0)
		fallthrough
	case run.random.IntN(4) == 0:
		return run.sendCall(newSettleCall(c.id, &rationv1.Usage{CostNanousd: &c.settledCost})).GetSettle().GetLimits()
	}
	request := &rationv1.CorrectRequest{ReservationId: c.id, Reason: "recounted", RequestId: pickRandom(run.modelRun, "a", "b", "c")}
	if earlier, isDuplicate := c.corrections[request.GetRequestId()]; isDuplicate {
		cost = earlier
	} else {
		c.corrections[request.GetRequestId()] = cost
		run.setCharge(c, c.computePrice(cost), 0)
	}
	if request.Change = (&rationv1.CorrectRequest_Usage{Usage: &rationv1.Usage{CostNanousd: &cost}}); cost == 0 {
		request.Change = &rationv1.CorrectRequest_Void{Void: true}
	}
	run.log = append(run.log, request.String())
	response, err := run.pickAdmin().Correct(run.t.Context(), request)
	run.requireNoError(err)
	return response.GetLimits()
}

func (run *creditRun) assertRowsMatch() {
	var balances []string
	for _, a := range run.accounts {
		for _, c := range a.credits {
			balances = append(balances, fmt.Sprintf("%s|%d", c.id, c.balance))
		}
	}
	slices.Sort(balances)
	run.service.AssertRows(`SELECT format('%s|%s', id, amount - allocated) COLLATE "C" FROM ration.credit_balances ORDER BY 1`, balances...)
	(&scenario{Service: run.service, t: run.t}).assertAuditPasses()
}
