package server_test

import (
	"math"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// This file has the fixture of the tests of accounts, credit, markup and corrections.

const dollar = 1_000_000_000

const paidPlanPolicy = `
account: org
limits:
  included: {per: org, unit: usd, window: month, plans: {free: 1, pro: 20}, visible: true}`

// customer is one account of a scenario, with a limit called included.
type customer struct {
	*scenario
	id string
}

func (s *scenario) newCustomer(id, plan string) *customer {
	s.t.Helper()
	c := &customer{s, id}
	c.setAccount(&rationv1.SetAccountRequest{Plan: &plan})
	return c
}

func (c *customer) setAccount(request *rationv1.SetAccountRequest) {
	c.t.Helper()
	request.Account = c.id
	c.requireNoError(getError(c.NewAdminClient(0).SetAccount(c.t.Context(), request)))
}

func (c *customer) getCounter() *rationv1.Counter {
	return &rationv1.Counter{Limit: "included", Labels: map[string]string{"org": c.id}}
}

func newCost(dollars float64) client.Usage {
	return client.Usage{CostNanoUSD: new(int64(math.Round(dollars * dollar)))}
}

func (c *customer) newRequest(dollars float64) testRequest {
	request := alice.withLabels("org", c.id).withEstimate(newCost(dollars))
	request.TTL = 48 * time.Hour
	return request
}

func (c *customer) hold(dollars float64) *client.Reservation {
	c.t.Helper()
	return c.reserve(c.newRequest(dollars))
}

func (c *customer) settle(r *client.Reservation, dollars float64) {
	c.t.Helper()
	c.requireNoError(r.Settle(c.t.Context(), newCost(dollars)))
}

// spend returns the id of the reservation.
func (c *customer) spend(dollars float64) string {
	c.t.Helper()
	r := c.hold(dollars)
	c.settle(r, dollars)
	return r.ID
}

// newGrant returns a request for credit. until is a date, or "never".
func (c *customer) newGrant(id string, dollars float64, until string) *rationv1.GrantRequest {
	request := &rationv1.GrantRequest{
		Counter: c.getCounter(), Amount: int64(dollars * dollar), RequestId: id, Expiry: &rationv1.GrantRequest_NeverExpires{NeverExpires: true},
	}
	if date, err := time.Parse(time.DateOnly, until); err == nil {
		request.Expiry = &rationv1.GrantRequest_Until{Until: timestamppb.New(date)}
	}
	return request
}

func (c *customer) grantCredit(id string, dollars float64, until string) {
	c.t.Helper()
	c.requireNoError(getError(c.NewAdminClient(0).Grant(c.t.Context(), c.newGrant(id, dollars, until))))
}

func (c *customer) revoke(id string) {
	c.t.Helper()
	c.requireNoError(getError(c.NewAdminClient(0).Revoke(c.t.Context(), &rationv1.RevokeRequest{Counter: c.getCounter(), Id: id})))
}

// correct voids the call if dollars is negative.
func (c *customer) correct(reservationID, requestID string, dollars float64) error {
	request := &rationv1.CorrectRequest{
		ReservationId: reservationID, RequestId: requestID, Reason: "billed wrongly", Change: &rationv1.CorrectRequest_Void{Void: true},
	}
	if dollars >= 0 {
		request.Change = &rationv1.CorrectRequest_Usage{Usage: &rationv1.Usage{CostNanousd: new(int64(dollars * dollar))}}
	}
	return getError(c.NewAdminClient(0).Correct(c.t.Context(), request))
}

// assertLeft checks what is left of the allowance, and of credit.
func (c *customer) assertLeft(allowanceDollars, creditDollars float64) {
	c.t.Helper()
	l := c.getLimitStatus(c.newRequest(0), "included")
	var credit int64
	for _, balance := range l.GetCredits() {
		credit += balance.GetRemaining()
	}
	if expected := int64(creditDollars * dollar); credit != expected || l.GetRemaining() != expected+int64(allowanceDollars*dollar) {
		c.t.Errorf("%s has %v, expected $%v + $%v left", c.id, l, allowanceDollars, creditDollars)
	}
}
