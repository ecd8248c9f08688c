package httpapi_test

import (
	"crypto/tls"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/testing/rationtest"
	"github.com/ration/ration/server"
)

func TestTLS(t *testing.T) {
	issuer := httptest.NewUnstartedServer(nil) // for its certificate, and a client that trusts it
	issuer.EnableHTTP2 = true
	issuer.StartTLS()
	defer issuer.Close()
	s := rationtest.Start(t, threePerDayPolicy, func(c *server.Config) { c.TLS = &tls.Config{Certificates: issuer.TLS.Certificates} })

	plain := newCallerClient(t, s)
	plain.get("/healthz").assertStatus(400)
	secure := testClient{t, issuer.Client(), "https://" + s.Replicas[0].GetHTTPAddr(), rationtest.CallerKey}
	secure.post("/v1/reserve", `{"user": "ann"}`).assertStatus(200, "x-quota-remaining: 2")
}

func TestReadinessFollowsTheDatabase(t *testing.T) {
	s := rationtest.Start(t, threePerDayPolicy)
	c := newCallerClient(t, s)
	c.get("/readyz").assertStatus(200)

	// New sessions are read-only, as on a primary that has been demoted.
	admin, err := pgx.Connect(t.Context(), s.URL)
	if err != nil {
		t.Fatal(err)
	}
	defer admin.Close(t.Context())
	setReadOnly := func(value string) {
		_, err := admin.Exec(t.Context(), "ALTER ROLE CURRENT_USER SET default_transaction_read_only = "+value)
		if err == nil {
			_, err = admin.Exec(t.Context(), "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = CURRENT_USER AND pid <> pg_backend_pid()")
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	setReadOnly("on")
	s.WaitUntil("it is not ready", func() bool { return c.get("/readyz").status == http.StatusServiceUnavailable })
	c.get("/healthz").assertStatus(200)
	c.post("/v1/reserve", `{"user": "ann"}`).assertStatus(503, "x-quota-reason: ").assertError(503, "DATABASE_UNAVAILABLE", "repeat")

	setReadOnly("off")
	s.WaitUntil("it is ready again", func() bool { return c.get("/readyz").status == http.StatusOK })
}

func TestShutdownAnswersWaitingCall(t *testing.T) {
	s := rationtest.Start(t, "limits: {slots: {unit: requests, window: in-flight, max: 1}}")
	c := newCallerClient(t, s)
	c.post("/v1/reserve", `{"user": "ann"}`).assertStatus(200)
	var stopping sync.WaitGroup
	defer stopping.Wait()
	stopping.Go(func() {
		s.WaitUntil("the call waits", func() bool { return s.Replicas[0].GetEngine().CountWaiting() == 1 })
		s.Replicas[0].Shutdown(t.Context())
	})
	c.post("/v1/reserve", `{"user": "bob", "wait": "300s"}`).assertError(503, "SHUTTING_DOWN", "repeat")
}
