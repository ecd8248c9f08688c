package quotahttp_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/clienttest"
	"github.com/ration/ration/client/quotahttp"
)

func TestServeMuxRedirectCountsOneRequest(t *testing.T) {
	service, quota := startService(t, dailyRequestsPolicy)
	mux := http.NewServeMux()
	mux.Handle("/ask/", okHandler)
	app := httptest.NewServer(quotahttp.Middleware(quota, identifyAlice)(mux))
	response, err := app.Client().Post(app.URL+"/ask", "text/plain", nil)
	if err != nil {
		t.Fatal(err)
	}
	response.Body.Close()
	app.Close()
	assertHeaders(t, response.Header, "x-quota-used", "1")
	service.AssertRows(usageByLimit, "questions|1|0")
}

func TestRedirectIsRefundedOnlyIfRequestIsResent(t *testing.T) {
	const estimate = "Settle tokens=100 estimated"
	for _, c := range []struct {
		method   string
		status   int
		work     string
		expected []string
	}{
		{http.MethodPost, http.StatusTemporaryRedirect, "", []string{"Refund"}},
		{http.MethodPost, http.StatusPermanentRedirect, "", []string{"Refund"}},
		{http.MethodGet, http.StatusMovedPermanently, "trailing slash", []string{"Refund"}},
		{http.MethodGet, http.StatusMovedPermanently, "", []string{estimate}},
		{http.MethodGet, http.StatusNotModified, "", []string{"Refund"}},
		{http.MethodPost, http.StatusMovedPermanently, "", []string{estimate}},
		{http.MethodPost, http.StatusFound, "", []string{estimate}},
		{http.MethodGet, http.StatusFound, "", []string{estimate}},
		{http.MethodPost, http.StatusSeeOther, "", []string{estimate}},
		{http.MethodPost, http.StatusTemporaryRedirect, "report", []string{"Settle tokens=7"}},
		{http.MethodGet, http.StatusNotModified, "model call", []string{"Settle in=20 out=9", "Settle cost=0"}},
	} {
		t.Run(fmt.Sprint(c.method, " ", c.status, " ", c.work), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				quota, fake := clienttest.New(t)
				serveRequest(quotahttp.Middleware(quota, identifyAlice)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					w.Header().Set("Location", "/result")
					switch c.work {
					case "trailing slash":
						w.Header().Set("Location", "ask/")
					case "report":
						quotahttp.Report(r.Context(), client.Usage{Tokens: 7})
					case "model call":
						callModel(r.Context(), t, quotahttp.Transport(quota, newFakeProvider(http.StatusOK, chatResponse)))
					}
					w.WriteHeader(c.status)
				})), httptest.NewRequest(c.method, "/ask", nil))
				assertClosingCalls(t, fake, c.expected...)
			})
		})
	}
}
