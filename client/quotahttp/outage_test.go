package quotahttp_test

import (
	"net/http"
	"testing"
	"time"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/quotahttp"
)

const requestAndCallLimitsPolicy = `
limits:
  questions: {per: user, unit: requests, window: day, max: 10}
  calls: {per: model, when: {model: "*"}, unit: requests, window: day, max: 10}`

func TestRequestThatFailsOpenCountsOnce(t *testing.T) {
	// The HTTP request is call 0, and its children are calls 1 to 3.
	for name, outage := range map[string]struct{ from, until int }{
		"throughout":             {0, 4},
		"only the request":       {0, 1},
		"only the last children": {2, 4},
	} {
		t.Run(name, func(t *testing.T) {
			service, quota := startService(t, requestAndCallLimitsPolicy, client.WithFailOpen(client.FailOpen{For: time.Hour, Alarm: func(error) {}}))
			applyOutage := func(call int) {
				switch call {
				case outage.from:
					service.StopReplica(0)
				case outage.until:
					service.RestartReplica(0)
					service.WaitUntil("the client has reconnected", func() bool {
						_, err := quota.Status(t.Context(), "alice", nil)
						return err == nil
					})
				}
			}
			identifyFailOpen := func(*http.Request) (client.Request, error) { return client.Request{User: "alice", FailOpen: true}, nil }
			service.UseRealClock()
			applyOutage(0)
			serveRequest(quotahttp.Middleware(quota, identifyFailOpen)(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				for call := 1; call <= 3; call++ {
					applyOutage(call)
					callModel(r.Context(), t, quotahttp.Transport(quota, newFakeProvider(200, chatResponse)))
				}
			})), newPostRequest())
			applyOutage(4)
			if err := quota.Close(t.Context()); err != nil {
				t.Fatal(err)
			}
			service.AssertRows("SELECT sum(requests), sum(tokens) FROM ration.ledger", "1|87")
			service.AssertRows("SELECT limit_name, sum(used), sum(reserved) FROM ration.usage GROUP BY 1 ORDER BY 1", "calls|3|0", "questions|1|0")
		})
	}
}

func TestReportsWithAndWithoutACostCountOnce(t *testing.T) {
	service, quota := startService(t, requestAndCallLimitsPolicy)
	serveRequest(quotahttp.Middleware(quota, identifyAlice)(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		quotahttp.Report(r.Context(), client.Usage{Tokens: 20})
		quotahttp.Report(r.Context(), client.Usage{Tokens: 9, CostNanoUSD: new(int64(5))})
	})), newPostRequest())
	service.AssertRows("SELECT sum(requests), sum(tokens) FROM ration.ledger", "1|29")
	service.AssertRows("SELECT used FROM ration.usage WHERE limit_name = 'questions'", "1")
}
