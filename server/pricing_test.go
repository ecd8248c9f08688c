package server_test

import (
	"fmt"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// These tests cover the cost of a call in USD.

const tokensAndCostPolicy = `
limits:
  tokens: {per: user, unit: tokens, window: day, max: 1000}
  money: {per: user, unit: usd, window: day, max: 1}
prices: {small: {input: 0.001, output: 0.010}}`

func TestCostIsComputedFromPrices(t *testing.T) {
	s := newScenario(t, `
limits: {budget: {per: user, unit: usd, window: day, max: unlimited}}
prices:
  large: {input: 3, output: 15, cache_read: 0.30, cache_write: 3.75}
  small-*: {input: 0.15, output: 0.60}
  small-expensive: {input: 2, output: 1}
  tiny: {input: 0.0011, output: 0.0011}
  search: {input: 1, output: 0, per_request: 0.01}
  most-expensive: {input: 1_000_000, output: 0}`)
	for i, c := range []struct {
		model   string
		usage   client.Usage
		nanoUSD int64
	}{
		{"large", client.Usage{InputTokens: 1, OutputTokens: 10, CacheReadTokens: 100, CacheWriteTokens: 1000}, 3000 + 150_000 + 30_000 + 3_750_000},
		{"small-1", client.Usage{CacheReadTokens: 10, CacheWriteTokens: 10}, 3000}, // at the input price
		{"small-1", client.Usage{Tokens: 10}, 6000},                                // at the higher price
		{"small-expensive", client.Usage{Tokens: 10}, 20_000},
		{"tiny", client.Usage{InputTokens: 1, OutputTokens: 1}, 3}, // rounded up, once
		{"search", client.Usage{InputTokens: 5}, 10_005_000},
		{"search", client.Usage{Estimated: true}, 10_000_000},
		{"large", client.Usage{Tokens: 1000, CostNanoUSD: new(int64(7))}, 7},
		{"large", client.Usage{Tokens: 1000, CostNanoUSD: new(int64(0))}, 0},
		{"most-expensive", client.Usage{Tokens: 1_000_000}, 1e15},
	} {
		request := newRequest(fmt.Sprint("user-", i)).withLabels("model", c.model).withEstimate(c.usage)
		s.reserveAndSettle(1, request)
		s.assertUsed(request, "budget", c.nanoUSD)
	}
	s.assertReserveFails(newRequest("ada").withLabels("model", "most-expensive").withTokens(1e12), codes.InvalidArgument, "more than 1,000,000 USD")
}

func TestSmallCostsSumExactly(t *testing.T) {
	s := newScenario(t, `
limits: {budget: {per: user, unit: usd, window: day, max: 4}}
prices: {small: {input: 0.40, output: 0}}`)
	ada := newRequest("ada").withLabels("model", "small").withEstimate(client.Usage{InputTokens: 10_000})
	var callers sync.WaitGroup
	for range 1000 {
		callers.Go(func() {
			r, err := s.client.Reserve(t.Context(), client.Request(ada))
			if err == nil {
				err = r.Settle(t.Context(), ada.Estimate)
			}
			if err != nil {
				t.Error(err)
			}
		})
	}
	callers.Wait()
	s.AssertRows("SELECT used, reserved, max FROM ration.usage", "4|0|4")
	s.AssertRows("SELECT requests, cost_usd FROM ration.daily_usage", "1000|4")
	s.assertDenialMessage(s.assertExhausted(ada, "budget"), "Daily limit reached ($4.00/$4.00). Resets at midnight UTC.", 12*time.Hour)
}

func TestPricesAreFixedAtReservation(t *testing.T) {
	const limits = "limits: {budget: {per: user, unit: usd, window: day, max: 100}}\n"
	s := newScenario(t, limits+"prices: {large: {input: 1, output: 0}}")
	ada := newRequest("ada").withLabels("model", "large").withTokens(1_000_000)
	repriced, unlisted, extended := s.reserve(ada), s.reserve(ada), s.reserve(ada)

	s.ApplyPolicy(limits + "prices: {large: {input: 10, output: 0}}")
	s.requireNoError(repriced.Settle(t.Context(), client.Usage{Tokens: 2_000_000}))
	s.requireNoError(extended.Extend(t.Context(), client.Usage{Tokens: 3_000_000}, 0))
	s.reserveAndSettle(1, ada)

	s.ApplyPolicy(limits)
	s.RestartReplica(0) // After a restart, the prices can come only from the database.
	s.requireNoError(unlisted.Settle(t.Context(), client.Usage{Tokens: 4_000_000}))
	s.requireNoError(extended.SettleEstimate(t.Context()))
	s.AssertRows("SELECT trim_scale(cost_usd) FROM ration.ledger ORDER BY 1", "2", "3", "4", "10")
	s.assertUsed(ada, "budget", 19e9)
}

func TestModelWithNoPriceIsNeverFree(t *testing.T) {
	s := newScenario(t, `
limits: {budget: {per: user, unit: usd, window: day, max: 1}}
prices: {large: {input: 3, output: 0}}`)
	ada := newRequest("ada").withTokens(10)
	s.assertReserveFails(ada.withLabels("model", "larger"), codes.FailedPrecondition, `"larger", which has no price`)
	s.assertReserveFails(ada.withLabels("model", "painter").withEstimate(client.Usage{Estimated: true}), codes.FailedPrecondition, "no price")
	s.assertReserveFails(ada, codes.FailedPrecondition, "no price")
	s.assertReserveFails(newRequest("ada").withLabels("model", "large"), codes.InvalidArgument, "estimate is required")
	s.AssertRows("SELECT count(*) FROM ration.ledger", "0")

	open := s.reserve(ada.withLabels("model", "own").withEstimate(client.Usage{CostNanoUSD: new(int64(500))}))
	s.requireNoError(open.Settle(t.Context(), client.Usage{Tokens: 10, CostNanoUSD: new(int64(400))}))
	s.assertUsed(ada, "budget", 400)

	s.requireNoError(s.reserve(ada.withEstimate(client.Usage{Estimated: true})).Settle(t.Context(), client.Usage{Tokens: 10}))
	s.AssertRows("SELECT tokens, cost_usd FROM ration.ledger WHERE unpriced", "10|0")
}

func TestUsageWithoutAPriceIsRecorded(t *testing.T) {
	s := newScenario(t, buildDailyPolicy("usd", "10")+"\nprices: {large: {input: 3, output: 15}}")
	quota, usage := s.NewQuotaClient(0), &rationv1.Usage{InputTokens: 1000}
	for range 2 {
		for _, model := range []string{"large", "new"} {
			s.requireNoError(getError(quota.Record(t.Context(), &rationv1.RecordRequest{
				User: "alice", RequestId: model, Labels: map[string]string{"model": model}, Usage: usage,
			})))
		}
	}
	for range 2 {
		s.requireNoError(getError(quota.Record(t.Context(), &rationv1.RecordRequest{
			User: "alice", RequestId: "with fallback", Labels: map[string]string{"model": "new"}, Usage: usage, FallbackCostNanousd: new(int64(5e8)),
		})))
	}
	held, err := quota.Reserve(t.Context(), &rationv1.ReserveRequest{User: "alice", RequestId: "no model", Estimate: &rationv1.Usage{}})
	s.requireNoError(err)
	s.requireNoError(getError(quota.Settle(t.Context(), &rationv1.SettleRequest{ReservationId: held.GetReservationId(), Usage: usage})))

	s.AssertRows("SELECT request_id, tokens, cost_usd, unpriced FROM ration.ledger ORDER BY 1",
		"large|1000|0.003|f", "new|1000|0|t", "no model|1000|0|t", "with fallback|1000|0.5|f")
	s.assertReserveFails(alice.withLabels("model", "new").withTokens(1), codes.FailedPrecondition, "has no price")
	s.assertAuditPasses()
}

func TestUnpricedTokensAreChargedAtTheEstimatesCost(t *testing.T) {
	s := newScenario(t, tokensAndCostPolicy)
	ada := newRequest("ada").withLabels("model", "unlisted").withEstimate(client.Usage{Tokens: 100, CostNanoUSD: new(int64(700))})
	r := s.reserve(ada)
	for range 2 {
		s.requireNoError(r.Settle(t.Context(), client.Usage{Tokens: 60}))
	}
	s.assertUsed(ada, "tokens", 60)
	s.assertUsed(ada, "money", 700)
	s.AssertRows("SELECT tokens, estimated FROM ration.ledger", "60|t")
	s.assertAuditPasses()
}

func TestExtendKeepsTheMostTokensAndTheHighestCost(t *testing.T) {
	s := newScenario(t, tokensAndCostPolicy)
	for user, c := range map[string]struct {
		first, then  client.Usage
		tokens, cost int64
	}{
		"fewer, at a higher price": {client.Usage{InputTokens: 100}, client.Usage{OutputTokens: 50}, 100, 500},
		"fewer, with a cost":       {client.Usage{InputTokens: 100}, client.Usage{InputTokens: 50, CostNanoUSD: new(int64(900))}, 100, 900},
		"more, with no cost":       {client.Usage{InputTokens: 100, CostNanoUSD: new(int64(900))}, client.Usage{InputTokens: 200}, 200, 900},
		"priced above the cost":    {client.Usage{InputTokens: 100, CostNanoUSD: new(int64(9))}, client.Usage{OutputTokens: 50}, 100, 500},
	} {
		request := newRequest(user).withLabels("model", "small").withEstimate(c.first)
		r := s.reserve(request)
		for range 2 {
			s.requireNoError(r.Extend(t.Context(), c.then, 0))
		}
		for range 2 {
			s.requireNoError(r.SettleEstimate(t.Context()))
		}
		s.assertUsed(request, "tokens", c.tokens)
		s.assertUsed(request, "money", c.cost)
	}
	s.assertAuditPasses()
}
