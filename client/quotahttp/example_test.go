package quotahttp_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"time"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/clienttest"
	"github.com/ration/ration/client/quotahttp"
)

var (
	quota *client.Client // from client.New
	chat  http.Handler   // the app's own
)

func identify(r *http.Request) (client.Request, error) {
	user, _, ok := r.BasicAuth() // Check the app's session here.
	if !ok {
		return client.Request{}, errors.New("not signed in")
	}
	request := client.Request{User: user, Labels: map[string]string{"plan": "free"}}
	request.DeduplicationKey = r.Header.Get("Idempotency-Key")
	return request, nil
}

func Example() {
	mux := http.NewServeMux()
	mux.Handle("POST /ask", quotahttp.Middleware(quota, identify)(chat))
	mux.Handle("GET /quota", quotahttp.StatusHandler(quota, identify))
	mux.Handle("GET /ration-meter.js", quotahttp.MeterScript())

	w := httptest.NewRecorder()
	mux.ServeHTTP(w, httptest.NewRequest(http.MethodPost, "/ask", nil))
	fmt.Print(w.Code, " ", w.Body)
	// Output: 401 {"type":"error","error":{"type":"authentication_error","code":"unidentified","message":"Please sign in to continue."}}
}

func ExampleReport() {
	http.Handle("POST /ask", quotahttp.Middleware(quota, identify)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// Call the model, and then:
		quotahttp.Report(r.Context(), client.Usage{InputTokens: 900, OutputTokens: 50})
		fmt.Fprint(w, "the answer")
	})))
}

func ExampleCheckQuota() {
	quota, fake, _ := clienttest.Start()
	defer fake.Close()
	questions := []string{"first", "second", "third"} // as read from a WebSocket
	answerQuestion := func(question string) client.Usage {
		fmt.Println("answered the", question)
		fake.DenyNext(client.DeniedError{Message: "Daily limit reached."})
		return client.Usage{Tokens: 400}
	}
	conversation := http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		for _, question := range questions {
			if err := quotahttp.CheckQuota(r.Context()); err != nil {
				fmt.Println(err) // Only a *client.DeniedError is fit to show to the user.
				return
			}
			quotahttp.Report(r.Context(), answerQuestion(question))
		}
	})

	r := httptest.NewRequest(http.MethodGet, "/chat", nil)
	r.SetBasicAuth("alice", "")
	quotahttp.Middleware(quota, identify)(conversation).ServeHTTP(httptest.NewRecorder(), r)
	// Output:
	// answered the first
	// Daily limit reached.
}

func ExampleMiddleware_nested() {
	mux := http.NewServeMux()
	identifyExport := func(r *http.Request) (client.Request, error) {
		request, err := identify(r)
		request.Labels = map[string]string{"feature": "export"}
		return request, err
	}
	mux.Handle("POST /export", quotahttp.Middleware(quota, identifyExport)(chat))
	http.Handle("/", quotahttp.Middleware(quota, identify)(mux))
}

func ExampleAnonymous_header() {
	visitors := quotahttp.Anonymous{
		Proxies:          []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")},
		Header:           "Forwarded",
		IPv6PrefixLength: 56,
	}

	r := httptest.NewRequest(http.MethodPost, "/ask", nil)
	r.RemoteAddr = "10.0.0.5:40000"
	r.Header.Set("Forwarded", `for="[2001:db8:1:2ff::99]";proto=https`)
	request, _ := visitors.Identify(r)
	fmt.Println(request.User)
	// Output: anonymous:2001:db8:1:200::/56
}

func ExampleTransport() {
	// Give this to either SDK with option.WithHTTPClient.
	metered := &http.Client{Transport: quotahttp.Transport(quota, nil)}

	// Outside Middleware, say whose calls they are, and pass ctx to the SDK.
	ctx := quotahttp.WithRequest(context.Background(), client.Request{User: "alice"})
	_, _ = metered, ctx
}

func ExampleAnonymous() {
	visitors := quotahttp.Anonymous{Proxies: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")}}

	r := httptest.NewRequest(http.MethodPost, "/ask", nil)
	r.RemoteAddr = "10.0.0.5:40000"
	r.Header.Set("X-Forwarded-For", "2001:db8:1:2::99")
	request, _ := visitors.Identify(r)
	fmt.Println(request.User, request.Labels)
	// Output: anonymous:2001:db8:1:2::/64 map[plan:anonymous]
}

func ExampleParseRetryAfter() {
	fmt.Println(quotahttp.ParseRetryAfter("3600", time.Now()))
	fmt.Println(quotahttp.ParseRetryAfter("soon", time.Now()))
	// Output:
	// 1h0m0s true
	// 0s false
}
