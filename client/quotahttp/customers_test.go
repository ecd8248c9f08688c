package quotahttp_test

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/clienttest"
	"github.com/ration/ration/client/quotahttp"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

func TestOnlyVisibleLimitsShowTheirDisplayNameAndCredit(t *testing.T) {
	quota, fake := clienttest.New(t)
	credits := []*rationv1.Credit{
		{Id: "payment-1", Remaining: 15e8, Until: timestamppb.New(time.Date(2030, 6, 30, 0, 0, 0, 0, time.UTC))},
		{Id: "payment-2", Remaining: 1e9},
	}
	fake.SetLimits(
		&client.Limit{Name: "cost", DisplayName: "Our cost", Unit: "usd", Window: "year", Max: 9e9, Remaining: 1, Credits: credits},
		&client.Limit{Name: "included", DisplayName: "Équipe\r\n", Unit: "usd", Window: "billing month", Visible: true, Max: 5e9, Remaining: 5e9, Credits: credits})

	w := serveRequest(quotahttp.StatusHandler(quota, identifyAlice), newPostRequest())
	assertHeaders(t, w.Header(), "x-quota-display-name", "%C3%89quipe%0D%0A", "x-quota-credit", "2.5", "x-quota-window", "billing month")
	const expected = `{"quotas":[{"name":"included","display_name":"Équipe\r\n","unit":"usd","window":"billing month","state":"unspecified",` +
		`"unlimited":false,"limit":5,"used":0,"remaining":5,"credits":[{"remaining":1.5,"until":"2030-06-30T00:00:00Z"},{"remaining":1}]}]}` + "\n"
	if w.Body.String() != expected {
		t.Errorf("got %s, expected %s", w.Body, expected)
	}

	fake.DenyNext(client.DeniedError{Limit: "included", DisplayName: "Team"})
	if w := serveRequest(quotahttp.Middleware(quota, identifyAlice)(okHandler), newPostRequest()); !strings.Contains(w.Body.String(), `"display_name":"Team"`) {
		t.Errorf("the refusal is %s, expected its display_name", w.Body)
	}
}

func TestEveryChargeOfARequestHasItsMetadata(t *testing.T) {
	quota, fake := clienttest.New(t)
	outer := client.Request{User: "alice", Metadata: map[string]string{"trace": "t1"}}
	inner := client.Request{User: "alice", Metadata: map[string]string{"route": "ask"}}
	handler := http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		callModel(r.Context(), t, quotahttp.Transport(quota, newFakeProvider(http.StatusOK, chatResponse)))
		quotahttp.Report(r.Context(), client.Usage{Tokens: 1, Model: "a"})
		quotahttp.Report(r.Context(), client.Usage{Tokens: 1, Model: "b"})
	})
	serveRequest(quotahttp.Middleware(quota, identifyAs(outer))(quotahttp.Middleware(quota, identifyAs(inner))(handler)), newPostRequest())
	var chargeCount int
	for _, call := range fake.Calls() {
		if call.Method != clienttest.Settle && call.Method != clienttest.Record {
			continue
		}
		if chargeCount++; call.Metadata["trace"] != "t1" || call.Metadata["route"] != "ask" {
			t.Errorf("%s has the metadata %v", call.Method, call.Metadata)
		}
	}
	if chargeCount < 3 {
		t.Errorf("got %d charges, expected at least 3", chargeCount)
	}
}
