package quotahttp_test

import (
	"bytes"
	"log"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/clienttest"
	"github.com/ration/ration/client/quotahttp"
)

func TestQueuedChargeIsLoggedAndIsNoFailure(t *testing.T) {
	var output bytes.Buffer
	defer log.SetOutput(log.Writer())
	log.SetOutput(&output) // The default slog handler writes through package log.

	synctest.Test(t, func(t *testing.T) {
		quota, fake := clienttest.New(t)
		model := quotahttp.Transport(quota, roundTripFunc(func(r *http.Request) (*http.Response, error) {
			fake.Down()
			return newFakeProvider(http.StatusOK, chatResponse)(r)
		}))
		response := serveRequest(quotahttp.Middleware(quota, identifyAlice)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			quotahttp.Report(r.Context(), client.Usage{Tokens: 90_000})
			w.WriteHeader(callModel(r.Context(), t, model))
		})), newPostRequest())
		assertStatus(t, response, http.StatusOK)
		fake.Up()
		if err := quota.Close(t.Context()); err != nil {
			t.Fatal(err)
		}
		if calls := strings.Join(listClosingCalls(fake), ","); !strings.Contains(calls, "tokens=90000") || !strings.Contains(calls, "in=20 out=9") {
			t.Errorf("got the calls %s, expected the report and the model call", calls)
		}
	})
	if logged := output.String(); !strings.Contains(logged, "90000") || !strings.Contains(logged, "input_tokens") || strings.Contains(logged, "quotahttp:") {
		t.Errorf("expected both queued calls and no error of quotahttp in the log:\n%s", logged)
	}
}
