package main

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/ration/ration/internal/testing/testcluster"
)

// scenario is one row of the report.
type scenario struct {
	name, title string
	group       string
	workload
	start   func(context.Context, *trial) error
	targets []target

	policy        string
	openTransport func(*trial, []*testcluster.Replica) (transport, error)
	replicas      int
	addedLatency  time.Duration  // added to each round trip to Postgres
	callerLatency time.Duration  // added to each round trip of the Go client
	hasStandby    bool           // a synchronous one
	latencyTarget *latencyTarget // nil unless the standby is distant
	ttl           time.Duration
	history       int // reservations in the database beforehand
	overrides     int
	firstCalls    bool          // no user has a row beforehand
	warmUp        time.Duration // the minimum for this scenario
	// prepare, unless nil, runs after the database has been filled.
	prepare func(context.Context, *trial) error

	envoySettings []string
}

func (s *scenario) isPeer() bool { return s.name == "baseline" || strings.HasPrefix(s.name, "envoy") }

// target compares a scenario with another of the same round. With one caller the
// ratio of rates is the inverse of that of mean latencies.
type target struct {
	reference string
	minRatio  float64 // zero to report the ratio only
}

// addScenario adds a scenario that differs from the headline's by what configure sets.
type addScenario func(name, title string, configure func(*scenario), targets ...target)

func listScenarios() (all []*scenario) {
	inGroup := func(group string) addScenario {
		return func(name, title string, configure func(*scenario), targets ...target) {
			s := &scenario{
				name: name, title: title, group: group, targets: targets,
				workload: newStandardWorkload(), start: startRation, policy: newPolicy("day"), openTransport: openClientTransport, replicas: 1,
			}
			configure(s)
			all = append(all, s)
		}
	}
	addHeadlineScenarios(inGroup("headline"))
	addTransportScenarios(inGroup("transports"))
	addCornerScenarios(inGroup("corners"))
	addSnapshotScenarios(inGroup("snapshot"))
	addLargeScenarios(inGroup("large"))
	addWindowScenarios(inGroup("windows"))
	addAccountScenarios(inGroup("paid"))
	addCallScenarios(inGroup("calls"), all)
	addRegionScenarios(inGroup("regions"))
	return all
}

func addHeadlineScenarios(add addScenario) {
	add("envoy", "Envoy ratelimit, tuned", func(s *scenario) { s.start, s.envoySettings = startEnvoy, envoyTuned })
	add("client", "Ration, Go client", func(*scenario) {}, target{"envoy", 2}, target{"baseline", 8})
	add("envoy-six", "Envoy ratelimit, tuned, six descriptors", func(s *scenario) {
		s.start, s.envoySettings, s.policy = startEnvoy, envoyTuned, sixLimitsPolicy
	})
	add("six", "Ration, Go client, six limits", func(s *scenario) { s.policy = sixLimitsPolicy }, target{"envoy-six", 1.5})
}

func addTransportScenarios(add addScenario) {
	add("baseline", "One transaction per call, on pgx", func(s *scenario) { s.start = startBaseline })
	add("envoy-default", "Envoy ratelimit, defaults", func(s *scenario) { s.start = startEnvoy }, target{"envoy", 0})
	add("unary", "Ration, unary gRPC", func(s *scenario) { s.openTransport = openUnaryTransport }, target{"envoy", 1.2})
	add("http", "Ration, HTTP", func(s *scenario) { s.openTransport = openHTTPTransport }, target{"unary", 0.5})
	add("envoy-lone", "Envoy ratelimit, defaults, one caller", func(s *scenario) { s.start, s.callers = startEnvoy, 1 })
	add("lone", "Ration, one caller", func(s *scenario) { s.callers = 1 }, target{"envoy-lone", 1.0 / 3})
}

func addCornerScenarios(add addScenario) {
	add("replicas", "Two replicas", func(s *scenario) { s.replicas = 2 }, target{"client", 0.8})
	add("tenth", "A tenth of the users at their limit", func(s *scenario) { s.exhaustedFraction = 0.1 }, target{"client", 0.75})
	add("hot", "One hot user", func(s *scenario) { s.users = 1 }, target{"client", 0.75})
	add("refusals", "Every call refused", func(s *scenario) { s.exhaustedFraction = 1 }, target{"client", 0.75})
	add("far", "Postgres 1 ms away", func(s *scenario) { s.addedLatency = time.Millisecond }, target{"client", 0.45})
	add("expiring", "A ttl of 1 s, so that expiry runs throughout", func(s *scenario) { s.ttl = time.Second }, target{"client", 0})
	add("daily", "Three daily limits for each user", func(s *scenario) { s.policy = threeDailyLimitsPolicy }, target{"client", 0})
	add("first", "Every user's first call of the day", func(s *scenario) { s.users, s.firstCalls = 1e9, true }, target{"client", 0})
	add("unmatched", "1,000 limits that do not match", func(s *scenario) {
		s.policy = newPolicy("day", newUnmatchedLimits(1000)...)
	}, target{"client", 0.85})
	add("prices", "1,000 priced models, with rules", func(s *scenario) { s.policy += newImportedPrices(1000) }, target{"client", 0.95})
	add("overrides", "100,000 overrides", func(s *scenario) { s.overrides = 100_000 }, target{"client", 0.85})

	add("budget", "A fresh budget with alerts", func(s *scenario) { s.policy = budgetPolicy }, target{"client", 0})
	add("spent", "The budget has had a grant, has alerted and is 85% spent", func(s *scenario) {
		s.policy, s.prepare = budgetPolicy, spendBudget
	}, target{"budget", 0.9})
}

func addSnapshotScenarios(add addScenario) {
	add("eight", "Eight callers", func(s *scenario) { s.callers = 8 })
	add("snapshot", "Eight callers, after two minutes under an open snapshot", func(s *scenario) {
		s.callers, s.prepare, s.warmUp = 8, openSnapshot, 2*time.Minute
	}, target{"eight", 0.75})
}

func addLargeScenarios(add addScenario) {
	add("million", "1 million reservations", func(s *scenario) { s.history = 1_000_000 }, target{"baseline", 8})
	configureTenMillion := func(openPerCaller int, warmUp time.Duration) func(*scenario) {
		return func(s *scenario) {
			s.history, s.users, s.variedLabels = 10_000_000, 1_000_000, true
			s.newIteration, s.warmUp = settleLate(openPerCaller), warmUp
		}
	}
	add("ten-million", "10 million reservations, 1 million users, varied labels, late settles",
		configureTenMillion(256, 3*time.Second), target{"client", 0.7})
	add("forgotten", "The same, with more reservations open than a replica remembers",
		configureTenMillion(1024, 10*time.Second), target{"client", 0})
}

func addWindowScenarios(add addScenario) {
	for _, window := range []string{"minute", "first-use 24h", "rolling 24h", "refill 1m", "lifetime", "request", "in-flight"} {
		name, _, _ := strings.Cut(window, " ")
		add(name, "Each user's limit is `"+window+"`", func(s *scenario) { s.policy = newPolicy(window) }, target{"client", 0})
	}
}

func addCallScenarios(add addScenario, all []*scenario) {
	for _, base := range all {
		if base.name != "client" && base.name != "unary" && base.name != "http" {
			continue
		}
		for _, call := range []struct {
			name, title  string
			newIteration func(*workload, transport) iteration
		}{
			{"refund", "Reserve, Refund", reserveAndRefund},
			{"extend", "Reserve, Extend, Settle", reserveExtendSettle},
			{"record", "Record", recordOnly},
			{"status", "GetStatus", statusOnly},
		} {
			add(base.name+"-"+call.name, base.title+": "+call.title, func(s *scenario) { s.openTransport, s.newIteration = base.openTransport, call.newIteration }, target{base.name, 0})
		}
	}
}

// trialTokens is the maximum of the plan "trial", whose users are at their limit.
const trialTokens = 10_000

// newPolicy returns the standard policy, with window on the per-user limit, and extraLimits.
// checkStore reads the counters of all-tokens.
func newPolicy(window string, extraLimits ...string) string {
	return fmt.Sprintf(`
prices:
  large: {input: 3, output: 15}
  small-*: {input: 0.15, output: 0.60}
limits:
  per-user: {per: user, unit: tokens, window: %s, max: 1000000000000, plans: {trial: %d}}
  all-tokens: {unit: tokens, window: month, max: 1000000000000000}
  %s`, window, trialTokens, strings.Join(extraLimits, "\n  "))
}

var sixLimitsPolicy = newPolicy("day",
	"questions: {per: user, unit: requests, window: rolling 24h, max: 1000000}",
	"burst: {per: user, unit: requests, window: refill 1s, max: 1000}",
	"budget: {unit: usd, window: month, max: 100000000, alert_at: [80%]}",
	"slots: {per: model, unit: requests, window: in-flight, max: 100000}",
)

// budgetPolicy has a budget of $1,000,000, of which a minute of load spends about 5%.
var budgetPolicy = newPolicy("day", "budget: {unit: usd, window: month, max: 1000000, alert_at: [50%, 80%, 100%]}")

var threeDailyLimitsPolicy = newPolicy("day",
	"questions: {per: user, unit: requests, window: day, max: 1000000}",
	"money: {per: user, unit: usd, window: day, max: 1000000}",
)

func newUnmatchedLimits(n int) []string {
	limits := make([]string, n)
	for i := range limits {
		limits[i] = fmt.Sprintf("other-%d: {per: user, when: {feature: other-%d}, unit: requests, window: day, max: 5}", i, i)
	}
	return limits
}

// newImportedPrices returns a block like the one that `ration prices import` writes.
func newImportedPrices(modelCount int) string {
	var block strings.Builder
	block.WriteString("\nimported_prices:")
	for i := range modelCount {
		fmt.Fprintf(&block, "\n  other-%d%s: {input: 3, output: 15, cache_write_1h: 6, per_item: {web_search: 0.01}, "+
			"rules: [{input_tokens_above: 200000, input: 6}]}", i, strings.Repeat("-*", i%2))
	}
	return block.String()
}
