package quotahttp_test

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/clienttest"
	"github.com/ration/ration/client/quotahttp"
)

const pageOrigin = "https://app.example"

func newPreflight(target string) *http.Request {
	r := httptest.NewRequest(http.MethodOptions, target, nil)
	r.Header.Set("Origin", pageOrigin)
	r.Header.Set("Access-Control-Request-Method", http.MethodPost)
	return r
}

func handleCORS(next http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Access-Control-Allow-Origin", pageOrigin)
		if r.Method == http.MethodOptions {
			w.WriteHeader(http.StatusNoContent)
			return
		}
		next.ServeHTTP(w, r)
	}
}

// identifyExceptPreflight fails as a session lookup does: a browser sends a
// preflight without credentials.
func identifyExceptPreflight(r *http.Request) (client.Request, error) {
	if r.Method == http.MethodOptions {
		return client.Request{}, errors.New("no session cookie")
	}
	return identifyAlice(r)
}

func TestPreflightIsFree(t *testing.T) {
	for name, identify := range map[string]quotahttp.Identify{"identified": identifyAlice, "unidentified": identifyExceptPreflight} {
		t.Run(name, func(t *testing.T) {
			service, quota := startService(t, dailyRequestsPolicy)
			app := quotahttp.Middleware(quota, identify)(handleCORS(okHandler))
			for i, expected := range []int{http.StatusOK, http.StatusOK, http.StatusOK, http.StatusTooManyRequests} {
				preflight := serveRequest(app, newPreflight(fmt.Sprint("/ask/", i)))
				assertStatus(t, preflight, http.StatusNoContent)
				assertHeaders(t, preflight.Header(), "access-control-allow-origin", pageOrigin)
				assertStatus(t, serveRequest(app, newPostRequest()), expected)
			}
			service.AssertRows(usageByLimit, "questions|3|0")
		})
	}
}

func TestPreflightThroughNestedMiddlewareIsFree(t *testing.T) {
	service, quota := startService(t, dailyRequestsPolicy)
	app := quotahttp.Middleware(quota, identifyAlice)(quotahttp.Middleware(quota, identifyExceptPreflight)(handleCORS(okHandler)))
	for range 3 {
		assertStatus(t, serveRequest(app, newPreflight("/ask")), http.StatusNoContent)
		assertStatus(t, serveRequest(app, newPostRequest()), http.StatusOK)
	}
	service.AssertRows(usageByLimit, "questions|3|0")
}

func TestProbeThatDoesWorkIsChargedOnce(t *testing.T) {
	quota, fake := clienttest.New(t)
	app := quotahttp.Middleware(quota, identifyAlice)(okHandler)
	for range 3 {
		fake.DenyNext(client.DeniedError{})
		assertStatus(t, serveRequest(app, newPreflight("/ask")), http.StatusTooManyRequests)
	}
	assertClosingCalls(t, fake, "Record tokens=100 estimated")
}

func TestProbeIsRetriedAfterError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		quota, _ := clienttest.New(t)
		handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			<-r.Context().Done()
			w.WriteHeader(http.StatusServiceUnavailable)
		})
		app := quotahttp.Middleware(quota, identifyExceptPreflight)(&handler)
		assertStatus(t, serveRequest(app, newPreflight("/ask")), http.StatusUnauthorized)
		handler = handleCORS(okHandler)
		time.Sleep(time.Minute)
		assertStatus(t, serveRequest(app, newPreflight("/ask")), http.StatusNoContent)
	})
}

func TestKnownPreflightRouteIsNotReserved(t *testing.T) {
	quota, fake := clienttest.New(t)
	app := quotahttp.Middleware(quota, identifyAlice)(handleCORS(okHandler))
	for range 3 {
		assertStatus(t, serveRequest(app, newPreflight("/ask")), http.StatusNoContent)
	}
	assertClosingCalls(t, fake, "Refund")
}

func TestPreflightThatDoesWorkIsCharged(t *testing.T) {
	for name, handle := range map[string]http.HandlerFunc{
		"a body":      okHandler,
		"no response": func(http.ResponseWriter, *http.Request) {},
		"a 204":       func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusNoContent) },
		"CORS headers and a body": func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Access-Control-Allow-Origin", pageOrigin)
			okHandler(w, r)
		},
		"CORS headers and a report": func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Access-Control-Allow-Origin", pageOrigin)
			quotahttp.Report(r.Context(), client.Usage{Tokens: 7})
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				quota, fake := clienttest.New(t)
				runCount := 0
				app := quotahttp.Middleware(quota, identifyAlice)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					runCount++
					handle(w, r)
				}))
				serveRequest(app, newPreflight("/ask"))
				fake.DenyNext(client.DeniedError{})
				assertStatus(t, serveRequest(app, newPreflight("/ask")), http.StatusTooManyRequests)
				if calls := listClosingCalls(fake); runCount != 1 || len(calls) != 1 || !strings.HasPrefix(calls[0], "Settle") {
					t.Errorf("got %d runs and the calls %q, expected one run and one Settle", runCount, calls)
				}
			})
		})
	}
}

func TestUnidentifiedPreflightGetsNoWorkDone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		quota, fake := clienttest.New(t)
		var runCount atomic.Int32
		app := quotahttp.Middleware(quota, identifyExceptPreflight)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			runCount.Add(1)
			if body, _ := io.ReadAll(r.Body); len(body) > 0 || r.FormValue("question") != "" || len(r.Cookies()) > 0 {
				t.Errorf("the handler received the body %q, the URL %s and the cookies %v", body, r.URL, r.Cookies())
			}
			response, err := sendModelRequest(r.Context(), quotahttp.Transport(quota, newFakeProvider(http.StatusOK, chatResponse)), chatRequest)
			if err == nil {
				response.Body.Close()
				t.Error("the model call was sent")
			}
			time.Sleep(time.Second)
			okHandler(w, r)
		}))
		var requests sync.WaitGroup
		for i := range 10 {
			requests.Go(func() {
				r := newPreflight(fmt.Sprintf("/ask/%d?question=why", i))
				r.Body = io.NopCloser(strings.NewReader("why"))
				r.Header.Set("Cookie", "session=expired")
				response := serveRequest(app, r)
				if assertStatus(t, response, http.StatusUnauthorized); strings.Contains(response.Body.String(), "the answer") {
					t.Errorf("the handler's body was sent: %s", response.Body)
				}
			})
		}
		requests.Wait()
		if runCount.Load() > 1 {
			t.Errorf("the handler ran %d times, expected at most once", runCount.Load())
		}
		assertClosingCalls(t, fake)
	})
}

func TestRouteWithoutCORSDoesNotBlockOtherPreflights(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		quota, _ := clienttest.New(t)
		mux := http.NewServeMux()
		mux.Handle("/api/", handleCORS(okHandler))
		mux.Handle("/page", okHandler)
		app := quotahttp.Middleware(quota, identifyExceptPreflight)(mux)

		assertStatus(t, serveRequest(app, newPreflight("/missing")), http.StatusUnauthorized)
		assertStatus(t, serveRequest(app, newPreflight("/api/verified")), http.StatusNoContent)
		assertStatus(t, serveRequest(app, newPreflight("/page")), http.StatusUnauthorized)
		assertStatus(t, serveRequest(app, newPreflight("/api/verified")), http.StatusNoContent)
		time.Sleep(time.Minute)
		assertStatus(t, serveRequest(app, newPreflight("/api/new")), http.StatusNoContent)
	})
}
