package server_test

import (
	"errors"
	"maps"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/apikey"
	"github.com/ration/ration/internal/testing/netfault"
	"github.com/ration/ration/internal/testing/rationtest"
	"github.com/ration/ration/server"
)

// This file has the fixture that most tests use: a service, a client of it, and assertions.

const dailyAndBudgetPolicy = `
limits:
  daily: {per: user, unit: tokens, window: day, max: 100}
  budget: {unit: tokens, window: month, max: 1000000}`

func buildDailyPolicy(unit, maximum string) string {
	return "limits: {daily: {per: user, unit: " + unit + ", window: day, max: " + maximum + "}}"
}

var (
	alice      = newRequest("alice")
	aliceDaily = &rationv1.Counter{Limit: "daily", User: "alice"}
)

// scenario is a service and a Go client of it. Its methods fail the test if a call has an
// unexpected outcome.
type scenario struct {
	*rationtest.Service
	t      *testing.T
	client *client.Client
}

func newScenario(t *testing.T, policyYAML string) *scenario {
	t.Helper()
	t.Parallel()
	s := &scenario{Service: rationtest.Start(t, policyYAML), t: t}
	s.connectClient(0)
	return s
}

// newScenarioOnDatabase is newScenario for an existing database. It does not call t.Parallel.
func newScenarioOnDatabase(t *testing.T, databaseURL string) *scenario {
	t.Helper()
	return (&scenario{Service: rationtest.New(t, databaseURL, dailyAndBudgetPolicy), t: t}).addReplicaWithClient()
}

// connectClient sets s.client. The test fails if the client has undelivered calls when it ends.
func (s *scenario) connectClient(replica int) {
	s.t.Helper()
	s.client = s.NewClient(replica)
	s.t.Cleanup(func() { s.requireNoError(s.client.Close(s.t.Context())) })
}

// addReplicaWithClient starts another replica, and returns a copy of s whose client calls it.
func (s *scenario) addReplicaWithClient() *scenario {
	s.t.Helper()
	other := *s
	other.connectClient(s.AddReplica())
	return &other
}

// addNamedReplica starts a replica whose caller key is called name, so that the ledger shows
// which calls it served.
func (s *scenario) addNamedReplica(name string) int {
	s.t.Helper()
	keys, err := apikey.Parse(apikey.Entries{apikey.Caller: {name + ":" + rationtest.CallerKey}, apikey.Admin: {"operator:" + rationtest.AdminKey}})
	s.requireNoError(err)
	return s.AddReplica(func(c *server.Config) { c.Keys = keys })
}

// addProxiedReplica starts a replica that connects to Postgres through the returned proxy.
func (s *scenario) addProxiedReplica() (int, *netfault.Proxy) {
	s.t.Helper()
	u, err := url.Parse(s.URL)
	s.requireNoError(err)
	proxy, err := netfault.Listen(s.t.Context(), u.Host)
	s.requireNoError(err)
	u.Host, u.RawQuery = proxy.Addr(), "sslmode=disable"
	replica := s.AddReplica(func(c *server.Config) { c.DatabaseURL = u.String() })
	s.t.Cleanup(proxy.Close)
	return replica, proxy
}

// testRequest is a client.Request with builder methods, each of which returns a modified copy.
type testRequest client.Request

func newRequest(user string) testRequest { return testRequest{User: user} }

// withLabels adds labels, given as alternating names and values.
func (request testRequest) withLabels(labels ...string) testRequest {
	all := map[string]string{}
	maps.Copy(all, request.Labels)
	for pair := range slices.Chunk(labels, 2) {
		all[pair[0]] = pair[1]
	}
	request.Labels = all
	return request
}

func (request testRequest) withEstimate(estimate client.Usage) testRequest {
	request.Estimate = estimate
	return request
}

func (request testRequest) withTokens(n int64) testRequest {
	return request.withEstimate(client.Usage{Tokens: n})
}

func (s *scenario) requireNoError(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

// stopClockAt sets the service's clock to text, an RFC 3339 time.
func (s *scenario) stopClockAt(text string) {
	s.t.Helper()
	now, err := time.Parse(time.RFC3339, text)
	s.requireNoError(err)
	s.SetTime(now)
}

func (s *scenario) reserve(request testRequest) *client.Reservation {
	s.t.Helper()
	r, err := s.client.Reserve(s.t.Context(), client.Request(request))
	s.requireNoError(err)
	return r
}

// reserveAndSettle makes count reservations, and settles each with exactly its estimate.
func (s *scenario) reserveAndSettle(count int, request testRequest) {
	s.t.Helper()
	for range count {
		s.requireNoError(s.reserve(request).Settle(s.t.Context(), request.Estimate))
	}
}

func (s *scenario) assertDenied(request testRequest, limit string, reason rationv1.Reason) client.DeniedError {
	s.t.Helper()
	_, err := s.client.Reserve(s.t.Context(), client.Request(request))
	denial, denied := errors.AsType[*client.DeniedError](err)
	if !denied || denial.Limit != limit || denial.Reason != reason {
		s.t.Fatalf("at %v got %#v, expected %v from %s", s.Now(), err, reason, limit)
	}
	return *denial
}

func (s *scenario) assertExhausted(request testRequest, limit string) client.DeniedError {
	s.t.Helper()
	return s.assertDenied(request, limit, rationv1.Reason_REASON_EXHAUSTED)
}

func (s *scenario) assertDenialMessage(denial client.DeniedError, message string, retryAfter time.Duration) {
	s.t.Helper()
	if denial.Message != message || denial.RetryAfter != retryAfter {
		s.t.Errorf("got %q, retry after %v\nexpected %q, retry after %v", denial.Message, denial.RetryAfter, message, retryAfter)
	}
}

// assertRetryAfterIsExact checks that request is still denied a microsecond before
// denial.RetryAfter has elapsed, and granted when it has.
func (s *scenario) assertRetryAfterIsExact(request testRequest, denial client.DeniedError) {
	s.t.Helper()
	s.AdvanceClock(denial.RetryAfter - time.Microsecond)
	if early := s.assertDenied(request, denial.Limit, denial.Reason); early.RetryAfter != time.Microsecond {
		s.t.Errorf("a microsecond early, RetryAfter is %v, expected 1µs", early.RetryAfter)
	}
	s.AdvanceClock(time.Microsecond)
	s.reserveAndSettle(1, request)
}

// assertReserveFails checks that Reserve returns an error with code, whose message contains
// substring.
func (s *scenario) assertReserveFails(request testRequest, code codes.Code, substring string) {
	s.t.Helper()
	_, err := s.client.Reserve(s.t.Context(), client.Request(request))
	if status.Code(err) != code || !strings.Contains(err.Error(), substring) {
		s.t.Errorf("got %v, expected %v with %q", err, code, substring)
	}
}

func (s *scenario) getLimitStatus(request testRequest, name string) *client.Limit {
	s.t.Helper()
	limits, err := s.client.Status(s.t.Context(), request.User, request.Labels)
	s.requireNoError(err)
	i := slices.IndexFunc(limits, func(l *client.Limit) bool { return l.GetName() == name })
	if i < 0 {
		s.t.Fatalf("%s is not among %v", name, limits)
	}
	return limits[i]
}

func (s *scenario) assertUsed(request testRequest, name string, expected int64) {
	s.t.Helper()
	if l := s.getLimitStatus(request, name); l.GetUsed() != expected || l.GetReserved() != 0 {
		s.t.Errorf("%s has %d used and %d reserved, expected %d and 0", name, l.GetUsed(), l.GetReserved(), expected)
	}
}

// assertAuditPasses checks that the audit finds no drift or damage, and returns the number of
// counters that it checked.
func (s *scenario) assertAuditPasses() int64 {
	s.t.Helper()
	audit, err := s.NewAdminClient(0).Audit(s.t.Context(), &rationv1.AuditRequest{})
	s.requireNoError(err)
	var summary *rationv1.AuditSummary
	for summary == nil {
		event, err := audit.Recv()
		s.requireNoError(err)
		summary = event.GetSummary()
	}
	if summary.GetDrifted()+summary.GetDamaged() > 0 {
		s.t.Errorf("the audit found %v", summary)
	}
	return summary.GetCounters()
}

// runInBackground runs call in a goroutine, and sends its error on the returned channel.
func runInBackground(call func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- call() }()
	return done
}

func getError[Response any](_ Response, err error) error { return err }

func getErrorReason(err error) string {
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok {
			return info.GetReason()
		}
	}
	return ""
}
