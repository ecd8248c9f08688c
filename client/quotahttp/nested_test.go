package quotahttp_test

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/quotahttp"
)

const usageByLimit = "SELECT limit_name, sum(used), sum(reserved) FROM ration.usage WHERE used + reserved > 0 GROUP BY 1 ORDER BY 1"

func nestMiddleware(quota *client.Client, outer, inner client.Request, handler http.Handler) http.Handler {
	return quotahttp.Middleware(quota, identifyAs(outer))(quotahttp.Middleware(quota, identifyAs(inner))(handler))
}

func TestNestedMiddlewareCountsOneRequest(t *testing.T) {
	const policy = dailyRequestsPolicy + `
  rate: {per: user, unit: requests, window: refill 1h, max: 3}
  tokens: {per: user, unit: tokens, window: day, max: 1_000_000}`
	outer := client.Request{User: "alice", Estimate: client.Usage{Tokens: 100}}
	route := map[string]string{"route": "ask"}
	for name, c := range map[string]struct {
		inner  client.Request
		tokens int
	}{
		"the same request":       {outer, 300},
		"another label":          {client.Request{User: "alice", Labels: route}, 300},
		"an estimate of its own": {client.Request{User: "alice", Labels: route, Estimate: client.Usage{Tokens: 7}}, 21},
	} {
		t.Run(name, func(t *testing.T) {
			service, quota := startService(t, policy)
			app := nestMiddleware(quota, outer, c.inner, okHandler)
			for used := 1; used <= 3; used++ {
				response := serveRequest(app, newPostRequest())
				assertStatus(t, response, http.StatusOK)
				assertHeaders(t, response.Header(), "x-quota-used", fmt.Sprint(used), "x-quota-limit", "3")
			}
			assertStatus(t, serveRequest(app, newPostRequest()), http.StatusTooManyRequests)
			service.AssertRows(usageByLimit, "questions|3|0", "rate|3|0", fmt.Sprintf("tokens|%d|0", c.tokens))
		})
	}
}

func TestNestedMiddlewareShowsTightestLimit(t *testing.T) {
	const policy = `
limits:
  app: {per: user, unit: requests, window: day, max: 1_000_000, plans: {trial: 3}}
  route: {per: user, when: {route: ask}, unit: requests, window: day, max: 3}`
	for name, c := range map[string]struct {
		inner client.Request
		usage []string
	}{
		"a limit of the route": {client.Request{User: "alice", Labels: map[string]string{"route": "ask"}}, []string{"app|3|0", "route|3|0"}},
		"a plan of the route":  {client.Request{User: "alice", Labels: map[string]string{"plan": "trial"}}, []string{"app|3|0"}},
		"another user":         {client.Request{User: "bob", Labels: map[string]string{"plan": "trial"}}, []string{"app|6|0"}},
	} {
		t.Run(name, func(t *testing.T) {
			service, quota := startService(t, policy)
			app := nestMiddleware(quota, client.Request{User: "alice"}, c.inner, okHandler)
			for used := 1; used <= 3; used++ {
				assertHeaders(t, serveRequest(app, newPostRequest()).Header(), "x-quota-limit", "3", "x-quota-remaining", fmt.Sprint(3-used))
			}
			denied := serveRequest(app, newPostRequest())
			assertStatus(t, denied, http.StatusTooManyRequests)
			assertHeaders(t, denied.Header(), "x-quota-limit", "3", "x-quota-remaining", "0", "x-quota-reason", "exhausted")
			service.AssertRows(usageByLimit, c.usage...)
		})
	}
}

func TestNestedMiddlewareChargesWeightOfRoute(t *testing.T) {
	service, quota := startService(t, "limits: {credits: {per: org, unit: requests, window: day, max: 1000, visible: true, weights: {export: 500}}}")
	app := nestMiddleware(quota,
		client.Request{User: "alice", Labels: map[string]string{"org": "acme"}},
		client.Request{User: "alice", Labels: map[string]string{"feature": "export"}}, okHandler)
	assertHeaders(t, serveRequest(app, newPostRequest()).Header(), "x-quota-used", "500")
	assertHeaders(t, serveRequest(app, newPostRequest()).Header(), "x-quota-used", "1000")
	service.AssertRows("SELECT used, reserved FROM ration.usage", "1000|0")
}

func TestNestedMiddlewareRefundsUnlessUsageWasReported(t *testing.T) {
	service, quota := startService(t, dailyRequestsPolicy+"  tokens: {per: user, unit: tokens, window: day, max: 1000}")
	outer := client.Request{User: "alice", Estimate: client.Usage{Tokens: 100}}
	inner := client.Request{User: "alice", Labels: map[string]string{"route": "ask"}}

	failed := serveRequest(nestMiddleware(quota, outer, inner, http.NotFoundHandler()), newPostRequest())
	assertHeaders(t, failed.Header(), "x-quota-used", "0")
	service.AssertRows(usageByLimit)

	serveRequest(nestMiddleware(quota, outer, inner, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		quotahttp.Report(r.Context(), client.Usage{Tokens: 7})
		w.WriteHeader(http.StatusBadGateway)
	})), newPostRequest())
	service.AssertRows(usageByLimit, "questions|1|0", "tokens|7|0")
}

func TestNestedMiddlewareCountsEachSubrequest(t *testing.T) {
	service, quota := startService(t, dailyRequestsPolicy)
	route := quotahttp.Middleware(quota, identifyAlice)(okHandler)
	serveRequest(quotahttp.Middleware(quota, identifyAlice)(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		for _, expected := range []int{http.StatusOK, http.StatusOK, http.StatusOK, http.StatusTooManyRequests} {
			assertStatus(t, serveRequest(route, r), expected)
		}
	})), newPostRequest())
	service.AssertRows(usageByLimit, "questions|3|0")
}

func TestNestedMiddlewareUnderRateLimitRefundsDeniedRequest(t *testing.T) {
	service, quota := startService(t, dailyRequestsPolicy+`
  rate: {per: user, unit: requests, window: refill 1h, max: 10}
  route: {per: user, when: {route: ask}, unit: requests, window: day, max: 1}`)
	app := nestMiddleware(quota, client.Request{User: "alice"}, client.Request{User: "alice", Labels: map[string]string{"route": "ask"}}, okHandler)
	assertStatus(t, serveRequest(app, newPostRequest()), http.StatusOK)
	denied := serveRequest(app, newPostRequest())
	assertStatus(t, denied, http.StatusTooManyRequests)
	assertHeaders(t, denied.Header(), "x-quota-limit", "1", "x-quota-remaining", "0")
	service.AssertRows(usageByLimit, "questions|1|0", "rate|2|0", "route|1|0")
}

func TestStatusHandlerUnderMiddlewareChargesNothing(t *testing.T) {
	service, quota := startService(t, dailyRequestsPolicy)
	response := serveRequest(quotahttp.Middleware(quota, identifyAlice)(quotahttp.StatusHandler(quota, identifyAlice)), newPostRequest())
	assertHeaders(t, response.Header(), "x-quota-remaining", "3")
	service.AssertRows(usageByLimit)
}
