package httpapi_test

import (
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"github.com/ration/ration/internal/testing/rationtest"
)

func TestEveryQuotaCall(t *testing.T) {
	s := rationtest.Start(t, "limits: {tokens: {per: user, unit: tokens, window: day, max: 1000}}")
	c := newCallerClient(t, s)
	reserve := func() string {
		return c.post("/v1/reserve", `{"user": "ann", "estimate": {"tokens": 100}, "ttl": "60s"}`).
			assertStatus(200, "granted=true", "expires_at=2026-03-10T12:01:00Z", "denial=<nil>", "limits.0.shadow=false").getField("reservation_id")
	}

	id := reserve()
	c.post("/v1/extend", fmt.Sprintf(`{"reservation_id": %q, "estimate": {"tokens": "300"}}`, id)).
		assertStatus(200, "limits.0.reserved=300", "limits.0.used=0", "x-quota-used: 300")
	c.post("/v1/extend", fmt.Sprintf(`{"reservation_id": %q, "estimate": {"tokens": 5000}}`, id)).assertStatus(429, "granted=false")
	c.post("/v1/settle", fmt.Sprintf(`{"reservation_id": %q, "usage": {"input_tokens": 40, "output_tokens": 2}}`, id)).assertStatus(200)
	c.post("/v1/refund", fmt.Sprintf(`{"reservation_id": %q}`, reserve())).assertStatus(200, "x-quota-used: 42")
	c.post("/v1/record", `{"user": "ann", "usage": {"tokens": 8}}`).assertStatus(200)
	c.post("/v1/status", `{"user": "ann"}`).assertStatus(200,
		"x-quota-limit: 1000", "x-quota-used: 50", "x-quota-remaining: 950", "x-quota-unit: tokens", "x-quota-window: day", "x-quota-reset: 43200")
	s.AssertRows("SELECT DISTINCT caller FROM ration.ledger", "backend")

	s.RestartReplica(0)
	c.client.CloseIdleConnections()
	c.post("/v1/status", `{"user": "ann"}`).assertStatus(200, "limits.0.used=50")
}

func TestDenials(t *testing.T) {
	c := newCallerClient(t, rationtest.Start(t, threePerDayPolicy))
	for range 3 {
		c.post("/v1/reserve", `{"user": "ann"}`).assertStatus(200, "x-quota-reason: ", "retry-after: ")
	}
	c.post("/v1/reserve", `{"user": "ann"}`).assertStatus(429, "granted=false", "denial.reason=REASON_EXHAUSTED",
		"x-quota-reason: exhausted", "retry-after: 43200", "x-should-retry: false", "x-quota-limit: 3", "x-quota-remaining: 0")

	c.withKey(rationtest.AdminKey).post("/v1/admin/pause", "").assertStatus(200)
	c.post("/v1/reserve", `{"user": "bob"}`).assertStatus(503, "x-quota-reason: paused", "retry-after: ", "x-should-retry: false")
}

func TestKeys(t *testing.T) {
	s := rationtest.Start(t, threePerDayPolicy)
	c := newCallerClient(t, s)
	c.withKey("").post("/v1/reserve", "not read").assertStatus(401, "www-authenticate: Bearer").assertError(401, "KEY_MISSING", "Bearer")
	c.withKey("wrong").post("/v1/reserve", "{}").assertError(401, "KEY_INVALID", "key")
	c.withKey("").post("/v1/status", `{"user": "ann"}`, "Authorization: bEARER "+rationtest.CallerKey).assertStatus(200)
	c.post("/v1/admin/pause", "{}").assertError(403, "ADMIN_KEY_REQUIRED", "admin key")
	c.withKey(rationtest.AdminKey).post("/v1/admin/get_policy", "").assertStatus(200, "version=1", "pauses=[]")
	for _, path := range []string{"/healthz", "/readyz", "/openapi.json"} {
		c.withKey("").get(path).assertStatus(200)
	}
}

func TestInvalidRequests(t *testing.T) {
	s := rationtest.Start(t, threePerDayPolicy)
	c := newCallerClient(t, s)
	for body, substring := range map[string]string{
		`{"user": "ann", "estimat": {}}`:                 `unknown field "estimat"`,
		`{"user": "ann", "user": "bob"}`:                 `duplicate field "user"`,
		`{"user": "ann", "estimate": {"tokens": 1.5}}`:   "tokens",
		`{"user": "ann", "ttl": "10m"}`:                  `"10m"`,
		`{"user": "ann"`:                                 "unexpected EOF",
		`{"user": "ann"} {}`:                             "line 1:17",
		"{\"user\": \"\xff\"}":                           "UTF-8",
		`user=ann`:                                       "ReserveRequest in JSON",
		`{"` + strings.Repeat("é", 300_000) + `": true}`: "unknown field",
		strings.Repeat("[", 500_000):                     "unexpected token",
	} {
		c.post("/v1/reserve", body).assertError(400, "INVALID_JSON", substring)
	}
	oversizedBody := `{"user": "` + strings.Repeat("a", 1<<20+8<<10) + `"}`
	c.post("/v1/reserve", oversizedBody).assertError(413, "BODY_TOO_LARGE", "1 MiB")
	c.send(http.MethodPost, "/v1/reserve", io.MultiReader(strings.NewReader(oversizedBody))).assertError(413, "BODY_TOO_LARGE", "1 MiB") // chunked
	c.post("/v1/reserve", "").assertError(400, "INVALID_FIELD", "user")
	c.post("/v1/settle", `{"reservation_id": "none"}`).assertError(404, "RESERVATION_NOT_FOUND", "reservation_id")
	c.post("/v1/multiplex", "{}").assertError(404, "NO_SUCH_CALL", "/openapi.json")
	c.get("/v1/reserve").assertStatus(405, "allow: POST").assertError(405, "METHOD_NOT_ALLOWED", "POST")
	s.AssertRows("SELECT count(*) FROM ration.ledger", "0")

	c.post("/v1/reserve", "\uFEFF{\"user\": \"ann\",\r\n\"requestId\": \"1\"}\r\n").assertStatus(200)
	c.post("/v1/reserve", `{"user": "ann", "request_id": "1", "labels": {"a": "b"}}`).assertError(409, "REQUEST_ID_REUSED", "request_id")
}

func TestPolicyOfMaximumSize(t *testing.T) {
	c := newCallerClient(t, rationtest.Start(t, "")).withKey(rationtest.AdminKey)
	yaml := threePerDayPolicy + strings.Repeat(`# """""""""""""`+"\n", (1<<20-len(threePerDayPolicy))/16)
	c.post("/v1/admin/apply_policy", `{"yaml": `+strconv.Quote(yaml)+`}`).assertStatus(200, "version=1")
	c.post("/v1/admin/simulate_policy", `{"yaml": `+strconv.Quote(yaml)+`}`).assertStatus(200)
}

func TestResponsesAreCompactProtoJSON(t *testing.T) {
	c := newCallerClient(t, rationtest.Start(t, "limits: {daily: {per: user, unit: requests, window: day, max: 3}}"))
	for body, expected := range map[string]string{
		`{"user": "ann"}`: `{"limits":[{"name":"daily","per":["user"],"unit":"requests","window":"day","max":"3","unlimited":false,` +
			`"used":"0","reserved":"0","remaining":"3","resets_at":"2026-03-11T00:00:00Z","resets_in":"43200s",` +
			`"shadow":false,"visible":true,"state":"STATE_OK","max_unknown":false,"display_name":"","credits":[]}],"paused":false}`,
		`{}`: `{"code":3,"message":"user is empty: give it a value","details":[{"@type":"type.googleapis.com/google.rpc.ErrorInfo",` +
			`"reason":"INVALID_FIELD","domain":"ration","metadata":{}}]}`,
	} {
		if actual := c.post("/v1/status", body).body; actual != expected+"\n" {
			t.Errorf("got %s, expected %s", actual, expected)
		}
	}
}
