package server_test

import (
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// Each case starts on 5 March, with an account of its own on a plan of $20 a month.
func TestCreditExamples(t *testing.T) {
	s := newScenario(t, paidPlanPolicy)
	for name, test := range map[string]func(c *customer){
		"credit outlives the window": func(c *customer) {
			c.grantCredit(c.id, 50, "never")
			c.spend(30)
			c.stopClockAt("2026-04-01T00:00:00Z")
			c.assertLeft(20, 40)
		},
		"one call takes allowance and credit": func(c *customer) {
			c.spend(19)
			c.grantCredit(c.id, 1, "never")
			c.hold(1.5)
			c.assertLeft(0, 0.5)
		},
		"the soonest expiry is spent first": func(c *customer) {
			c.spend(20)
			c.grantCredit("later", 5, "2026-03-20")
			c.grantCredit("sooner", 5, "2026-03-10")
			c.spend(7)
			c.stopClockAt("2026-03-11T00:00:00Z")
			c.assertLeft(0, 3)
		},
		"a revocation takes only the balance": func(c *customer) {
			c.spend(20)
			c.grantCredit(c.id, 50, "never")
			c.spend(10)
			c.revoke(c.id)
			c.assertLeft(0, 0)
			c.assertUsed(c.newRequest(0), "included", 30*dollar)
		},
		"a lower plan takes no credit": func(c *customer) {
			c.spend(20)
			c.grantCredit(c.id, 50, "never")
			c.setAccount(&rationv1.SetAccountRequest{Plan: new("free")})
			c.assertLeft(0, 50)
		},
		"nor does it take credit that is granted later": func(c *customer) {
			c.spend(20)
			c.setAccount(&rationv1.SetAccountRequest{Plan: new("free")})
			c.assertDenied(c.newRequest(0.5), "included", rationv1.Reason_REASON_EXHAUSTED)
			c.grantCredit(c.id, 50, "never")
			c.assertLeft(0, 50)
		},
		"the latest allocations are released first": func(c *customer) {
			c.grantCredit(c.id, 50, "never")
			first, second := c.hold(15), c.hold(15)
			c.settle(first, 5)
			c.settle(second, 5)
			c.assertLeft(10, 50)
		},
		"a late settle returns credit": func(c *customer) {
			c.spend(20)
			c.grantCredit(c.id, 50, "never")
			c.stopClockAt("2026-03-31T12:00:00Z")
			held := c.hold(10)
			c.stopClockAt("2026-04-01T12:00:00Z")
			c.settle(held, 4)
			c.assertLeft(20, 46)
		},
		"the next grant covers overage": func(c *customer) {
			c.settle(c.hold(20), 28)
			c.grantCredit("first half", 5, "never")
			c.assertLeft(0, 0)
			c.grantCredit("second half", 5, "never")
			c.assertLeft(0, 2)
		},
		"a grant for the window covers it too": func(c *customer) {
			c.settle(c.hold(20), 28)
			c.requireNoError(getError(c.NewAdminClient(0).Grant(c.t.Context(), &rationv1.GrantRequest{Counter: c.getCounter(), Amount: 10 * dollar})))
			c.grantCredit(c.id, 5, "never")
			c.assertLeft(2, 5)
		},
		"what is released to a revoked credit expires": func(c *customer) {
			c.grantCredit(c.id, 50, "never")
			held := c.hold(30)
			c.revoke(c.id)
			c.revoke(c.id)
			c.settle(held, 15)
			c.assertLeft(5, 0)
		},
		"an adjustment moves no credit": func(c *customer) {
			c.grantCredit(c.id, 50, "never")
			c.spend(30)
			c.requireNoError(getError(c.NewAdminClient(0).Adjust(c.t.Context(), &rationv1.AdjustRequest{Counter: c.getCounter(), Used: new(int64(10 * dollar))})))
			c.assertLeft(20, 40)
			c.spend(25)
			c.assertLeft(0, 35)
		},
		"a higher plan is spent before more credit": func(c *customer) {
			c.setAccount(&rationv1.SetAccountRequest{Plan: new("free")})
			c.grantCredit(c.id, 50, "never")
			c.spend(6)
			c.setAccount(&rationv1.SetAccountRequest{Plan: new("pro")})
			c.spend(9)
			c.assertLeft(10, 45)
		},
	} {
		t.Run(name, func(t *testing.T) {
			subtest := *s
			subtest.t = t
			subtest.stopClockAt("2026-03-05T12:00:00Z")
			test(subtest.newCustomer(name, "pro"))
		})
	}
	s.assertAuditPasses()
}

func TestGrantOfCreditIsValidatedAndHappensOnce(t *testing.T) {
	s := newScenario(t, paidPlanPolicy+"\n  hourly: {per: org, unit: usd, window: hour, max: 1000}")
	s.stopClockAt("2026-03-05T12:00:00Z")
	c, admin := s.newCustomer("acme", "pro"), s.NewAdminClient(0)
	assertFails := func(err error, code codes.Code, substring string) {
		t.Helper()
		if status.Code(err) != code || !strings.Contains(err.Error(), substring) {
			t.Errorf("got %v, expected %v with %q", err, code, substring)
		}
	}
	grant := func(r *rationv1.GrantRequest) error { return getError(admin.Grant(t.Context(), r)) }

	preview := c.newGrant("payment", 50, "2026-03-10")
	preview.DryRun = true
	if response, err := admin.Grant(t.Context(), preview); err != nil || response.GetLimit().GetRemaining() != 70*dollar {
		t.Errorf("the dry run returned %v and %v, expected $70 remaining", response, err)
	}
	c.assertLeft(20, 0)
	c.grantCredit("payment", 50, "2026-03-10")
	c.grantCredit("payment", 50, "2026-03-10")
	c.assertLeft(20, 50)

	assertFails(grant(c.newGrant("payment", 50, "never")), codes.AlreadyExists, "request_id")
	assertFails(grant(c.newGrant("", 50, "never")), codes.InvalidArgument, "is required for credit")
	assertFails(grant(c.newGrant("late", 50, "2026-03-01")), codes.InvalidArgument, "has passed")
	hourly := c.newGrant("hourly", 50, "never")
	hourly.Counter.Limit = "hourly"
	assertFails(grant(hourly), codes.InvalidArgument, "a day or longer")
	other := s.newCustomer("other", "pro")
	assertFails(getError(admin.Revoke(t.Context(), &rationv1.RevokeRequest{Counter: other.getCounter(), Id: "payment"})), codes.NotFound, "no grant")

	for i := range 100 {
		other.grantCredit(strconv.Itoa(i), 1, "never")
	}
	assertFails(grant(other.newGrant("one more", 1, "never")), codes.FailedPrecondition, "100 credits")

	s.stopClockAt("2026-03-11T00:00:00Z")
	c.grantCredit("payment", 50, "2026-03-10") // A duplicate succeeds after the expiry too.
	c.assertLeft(20, 0)
}

func TestReplicasNeverSpendCreditTwice(t *testing.T) {
	s := newScenario(t, paidPlanPolicy)
	c := s.newCustomer("acme", "pro")
	c.grantCredit("first", 30, "never")
	c.grantCredit("second", 50, "never")
	if granted := reserveConcurrently(300, c.newRequest(1), s, s.addReplicaWithClient(), s.addReplicaWithClient()); granted != 100 {
		t.Errorf("%d calls of $1 were granted, expected 100", granted)
	}
	s.AssertRows("SELECT id, amount - allocated FROM ration.credit_balances ORDER BY id", "first|0", "second|0")
	s.assertAuditPasses()
}

// A replica skips the reads of a counter on which it has seen no credit, once its first batches are over.
func TestReplicaSeesCreditThatBecameUsableOnAnother(t *testing.T) {
	s := newScenario(t, paidPlanPolicy)
	c := s.newCustomer("acme", "pro")
	other := &customer{s.addReplicaWithClient(), c.id}
	assertMaxAfter := func(change func(), expectedDollars int64) {
		t.Helper()
		for range 20 {
			other.hold(0.001)
		}
		change()
		if limit := other.hold(0.001).Limits[0]; limit.GetMax() != expectedDollars*dollar || len(limit.GetCredits()) != 1 {
			t.Errorf("got %v, expected a maximum of $%d with one credit", limit, expectedDollars)
		}
	}
	s.stopClockAt("2026-03-31T12:00:00Z")
	assertMaxAfter(func() { c.grantCredit("payment", 10, "never") }, 30)

	held := c.hold(1)
	s.requireNoError(getError(s.client.Record(t.Context(), client.Record{User: "alice", Labels: map[string]string{"org": c.id}, Usage: newCost(29 - 0.021)})))
	c.assertLeft(0, 0)
	s.stopClockAt("2026-04-01T12:00:00Z")
	assertMaxAfter(func() { c.settle(held, 0) }, 21)
}

// Such a replica also skips the reads of a counter whose credit it has cached.
func TestReplicaSeesWhatAnotherDidToItsCachedCredit(t *testing.T) {
	s := newScenario(t, paidPlanPolicy)
	s.stopClockAt("2026-03-31T12:00:00Z")
	c := s.newCustomer("acme", "free")
	other := &customer{s.addReplicaWithClient(), c.id}
	c.grantCredit("first", 1000, "never")
	held := c.hold(101)
	s.stopClockAt("2026-04-01T12:00:00Z")
	c.spend(1)
	for _, test := range []struct {
		change   func()
		expected string
	}{
		{func() { c.spend(7) }, "first=872"},
		{func() { c.settle(held, 1) }, "first=951"},
		{func() { c.grantCredit("second", 5, "never") }, "first=930 second=5"},
		{func() { c.revoke("second"); c.grantCredit("third", 5, "never") }, "first=909 third=5"},
		{func() { c.revoke("third") }, "first=888"},
	} {
		for range 20 {
			other.hold(1)
		}
		test.change()
		var balances []string
		for _, credit := range other.hold(1).Limits[0].GetCredits() {
			balances = append(balances, fmt.Sprint(credit.GetId(), "=", credit.GetRemaining()/dollar))
		}
		if got := strings.Join(balances, " "); got != test.expected {
			t.Errorf("the credits are %s, expected %s", got, test.expected)
		}
	}
	s.assertAuditPasses()
}

func TestAlertsArePercentsOfTheMaximumWithCredit(t *testing.T) {
	s := newScenario(t, `
account: org
limits:
  included: {per: org, unit: usd, window: lifetime, plans: {free: 0}, alert_at: [80%]}`)
	c := s.newCustomer("acme", "free")
	for _, id := range []string{"first", "second"} {
		c.grantCredit(id, 10, "never")
		c.spend(7)
		c.spend(1)
		c.spend(2)
	}
	s.AssertRows("SELECT used / 1000000000, max / 1000000000 FROM ration.alerts ORDER BY 1", "8|10", "18|20")
}

func TestAuditProvesAndRepairsCredit(t *testing.T) {
	s := newScenario(t, paidPlanPolicy)
	s.stopClockAt("2026-02-05T12:00:00Z")
	c, admin := s.newCustomer("acme", "pro"), s.NewAdminClient(0)
	c.grantCredit("payment", 50, "never")
	c.grantCredit("chargeback", 5, "never")
	c.revoke("chargeback")
	c.spend(30)
	s.stopClockAt("2026-03-05T12:00:00Z")
	c.spend(24)
	s.stopClockAt("2026-03-20T12:00:00Z")
	s.pruneBefore(s.Now().AddDate(0, 0, -1))
	s.AssertRows("SELECT count(*) FROM ration.ledger", "0")
	c.grantCredit("payment", 50, "never")
	c.spend(1)
	s.assertAuditPasses()

	for _, test := range []struct{ damage, expected string }{
		{"UPDATE ration.credit_balances SET allocated = 0", "payment allocated"},
		{"UPDATE ration.credit_balances SET amount = amount * 2 WHERE id = 'payment'", "payment granted"},
		{"UPDATE ration.credit_balances SET revoked_at = NULL", "chargeback expiry"},
		{"UPDATE ration.credit_balances SET ends_at = 'epoch' WHERE id = 'payment'", "payment expiry"},
		{"DELETE FROM ration.credit_balances WHERE id = 'payment'", "payment granted,payment allocated"},
		{"UPDATE ration.counters SET allocations = NULL", " credit"},
		{"UPDATE ration.counters SET used = 0", " used"},
		{"DELETE FROM ration.counters", " used"},
	} {
		s.Exec(test.damage)
		audit, err := admin.Audit(t.Context(), &rationv1.AuditRequest{Repair: true})
		var found []string
		for event := new(rationv1.AuditResponse); err == nil; event, err = audit.Recv() {
			if d := event.GetDrift(); d.GetRepaired() {
				found = append(found, d.GetCredit()+" "+d.GetFigure())
			}
		}
		if got := strings.Join(found, ","); got != test.expected {
			t.Errorf("after %s the audit repaired %q, expected %q", test.damage, got, test.expected)
		}
		s.assertAuditPasses()
		c.assertLeft(0, 35)
	}
}

func TestCorrectionIsRefusedOnceItsAllocationsArePruned(t *testing.T) {
	s := newScenario(t, paidPlanPolicy)
	s.stopClockAt("2026-03-31T12:00:00Z")
	c := s.newCustomer("acme", "pro")
	c.grantCredit("payment", 50, "never")
	held := c.hold(30)
	s.stopClockAt("2026-04-02T00:00:00Z")
	c.settle(held, 30)
	s.pruneBefore(s.Now().Add(-time.Hour))
	if err := c.correct(held.ID, "", -1); getErrorReason(err) != "WINDOW_PRUNED" {
		t.Errorf("got %v, expected WINDOW_PRUNED", err)
	}
}

func (s *scenario) pruneBefore(before time.Time) {
	s.t.Helper()
	prune, err := s.NewAdminClient(0).Prune(s.t.Context(), &rationv1.PruneRequest{Before: timestamppb.New(before)})
	for err == nil {
		_, err = prune.Recv()
	}
	if !errors.Is(err, io.EOF) {
		s.t.Fatal(err)
	}
}

func TestCorrectionReplacesAChargeOnce(t *testing.T) {
	s := newScenario(t, paidPlanPolicy)
	c := s.newCustomer("acme", "pro")
	c.grantCredit("payment", 50, "never")
	open := c.hold(1)
	if err := c.correct(open.ID, "", 1); getErrorReason(err) != "NOT_SETTLED" {
		t.Errorf("correcting an open reservation returned %v, expected NOT_SETTLED", err)
	}
	s.requireNoError(open.Refund(t.Context()))

	id := c.spend(30)
	for i := range 6 { // more than the events that a call usually reads
		s.requireNoError(c.correct(id, strconv.Itoa(i), float64(29-i)))
	}
	s.requireNoError(c.correct(id, "0", 29))
	c.settle(s.client.Resume(id), 30)
	c.assertLeft(0, 46)
	if err := c.correct(id, "0", 28); status.Code(err) != codes.AlreadyExists {
		t.Errorf("the same id with other usage returned %v, expected ALREADY_EXISTS", err)
	}
	if err := s.client.Resume(id).Settle(t.Context(), newCost(24)); status.Code(err) != codes.FailedPrecondition {
		t.Errorf("a Settle with the corrected usage returned %v, expected FAILED_PRECONDITION", err)
	}

	s.requireNoError(c.correct(id, "void", -1))
	c.settle(s.client.Resume(id), 30)
	c.assertLeft(20, 50)
	s.AssertRows("SELECT state, cost_usd = 0 FROM ration.ledger", "refunded|t", "refunded|t")

	record := client.Record{ID: "record", User: "alice", Labels: map[string]string{"org": c.id}, Usage: newCost(25)}
	s.requireNoError(getError(s.client.Record(t.Context(), record)))
	s.requireNoError(c.correct(s.Query("SELECT reservation_id::text FROM ration.ledger WHERE request_id = 'record'"), "", 5))
	s.requireNoError(getError(s.client.Record(t.Context(), record)))
	c.assertLeft(15, 50)
	s.AssertRows("SELECT sum(requests), sum(cost_usd)::integer FROM ration.daily_usage", "1|5")
	s.assertAuditPasses()
}
