package quotahttp_test

import (
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/quotahttp"
)

func TestARepeatedRequestNeverRunsForFree(t *testing.T) {
	service, quota := startService(t, dailyRequestsPolicy)
	otherInstance := service.NewClient(0)
	for user, wrap := range map[string]func(*client.Client, client.Request, http.Handler) http.Handler{
		"one middleware": func(quota *client.Client, request client.Request, handler http.Handler) http.Handler {
			return quotahttp.Middleware(quota, identifyAs(request))(handler)
		},
		"the key on the outer one": func(quota *client.Client, request client.Request, handler http.Handler) http.Handler {
			inner := client.Request{User: request.User, Labels: map[string]string{"feature": "export"}}
			return quotahttp.Middleware(quota, identifyAs(request))(quotahttp.Middleware(quota, identifyAs(inner))(handler))
		},
		"the key on the inner one": func(quota *client.Client, request client.Request, handler http.Handler) http.Handler {
			outer := client.Request{User: request.User}
			return quotahttp.Middleware(quota, identifyAs(outer))(quotahttp.Middleware(quota, identifyAs(request))(handler))
		},
	} {
		t.Run(user, func(t *testing.T) {
			sendRequest := func(quota *client.Client, key string, handler http.HandlerFunc) *httptest.ResponseRecorder {
				return serveRequest(wrap(quota, client.Request{User: user, DeduplicationKey: key}, handler), newPostRequest())
			}
			assertDuplicate := func() {
				t.Helper()
				w := sendRequest(otherInstance, "first", func(http.ResponseWriter, *http.Request) { t.Error("the handler ran for a repeat") })
				assertStatus(t, w, http.StatusConflict)
			}
			assertStatus(t, sendRequest(quota, "first", http.NotFound), http.StatusNotFound) // The refund releases the key.
			assertStatus(t, sendRequest(quota, "first", func(_ http.ResponseWriter, r *http.Request) {
				assertDuplicate()
				callModel(r.Context(), t, quotahttp.Transport(quota, newFakeProvider(http.StatusOK, chatResponse)))
			}), http.StatusOK)
			assertDuplicate()
			assertHeaders(t, sendRequest(quota, "second", okHandler).Header(), "x-quota-used", "2")
		})
	}
}
