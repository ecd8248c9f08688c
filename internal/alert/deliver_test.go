package alert_test

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/alert"
)

func TestPostIsSignedJSON(t *testing.T) {
	for window, start := range map[string]string{"month": `"2026-03-01T00:00:00Z"`, "lifetime": "null"} {
		t.Run(window, func(t *testing.T) {
			f := newFixture(t, "limits: {budget: {unit: usd, window: "+window+", max: 5000, alert_at: [80%]}}", nil)
			f.AddReplica(f.configureWebhook)
			usage := &rationv1.Usage{CostNanousd: new(int64(4000_250_000_001))}
			_, err := f.NewQuotaClient(0).Record(t.Context(), &rationv1.RecordRequest{User: "ann", Usage: usage})
			requireNoError(t, err)

			p := f.receivePost()
			id := p.header.Get("webhook-id")
			text := map[string]string{
				"month":    "has reached 80% (4000.250000001 of 5000 usd used)",
				"lifetime": "has used 80% of its credit (999.749999999 usd left)",
			}[window]
			expected := `{"id":"` + id + `","at":"2026-03-10T12:00:00Z","limit":"budget","subject":"","threshold":80,` +
				`"used":4000.250000001,"max":5000,"unit":"usd","window_start":` + start + `,"shadow":false,` +
				"\"text\":\"Ration: limit `budget` " + text + ".\"}"
			if string(p.body) != expected || p.header.Get("Content-Type") != "application/json" {
				t.Errorf("got  %s\nexpected %s\n%v", p.body, expected, p.header)
			}

			verifier, err := standardwebhooks.NewWebhook(secret)
			requireNoError(t, err)
			requireNoError(t, verifier.Verify(p.body, p.header))
			mac := hmac.New(sha256.New, []byte("a secret of thirty-two letters!!"))
			fmt.Fprintf(mac, "%s.%s.%s", id, p.header.Get("webhook-timestamp"), p.body)
			if actual, expected := p.header.Get("webhook-signature"), "v1,"+base64.StdEncoding.EncodeToString(mac.Sum(nil)); actual != expected {
				t.Errorf("signature %s, expected %s", actual, expected)
			}
		})
	}
}

func TestFailedPostsAreRetriedWithBackoff(t *testing.T) {
	var isHealthy atomic.Bool
	f := newFixture(t, dailyTokens, func(w http.ResponseWriter, _ *http.Request) {
		if !isHealthy.Load() {
			w.WriteHeader(http.StatusInternalServerError)
		}
	})
	f.AddReplica(f.configureWebhook)
	f.recordTokens("ann", 80)
	id := f.receiveMessage().ID
	f.waitForLog(`error="status 500" retry_in=1s`)
	f.waitForLog(`error="status 500" retry_in=2s`)

	f.Exec("UPDATE ration.alerts SET attempts = 1000, post_at = now()")
	f.waitForLog("retry_in=10m")
	f.WaitUntil("the next attempt is delayed", func() bool {
		return f.Query("SELECT failure FROM ration.alerts WHERE post_at > now() + '9 minutes'") == "status 500"
	})

	isHealthy.Store(true)
	f.Exec("UPDATE ration.alerts SET post_at = now()")
	f.waitForDelivery()
	f.AssertRows("SELECT post_at, failure FROM ration.alerts", "|")
	for len(f.posts) > 0 {
		if retryID := f.receiveMessage().ID; retryID != id {
			t.Errorf("a retry has id %s, expected %s", retryID, id)
		}
	}
}

func TestUnresponsiveReceiverDoesNotBlockLogOrLoseAlerts(t *testing.T) {
	var isResponding atomic.Bool
	f := newFixture(t, dailyTokens, func(_ http.ResponseWriter, request *http.Request) {
		if !isResponding.Load() {
			<-request.Context().Done()
		}
	})
	f.AddReplica(f.configureWebhook)
	f.recordTokens("ann", 80)
	f.receivePost()

	f.recordTokens("bob", 80)
	f.waitForLog("subject=bob")
	f.AssertRows("SELECT subject, attempts, failure FROM ration.alerts ORDER BY 1", "ann|1|", "bob|0|") // the first post is still in progress

	f.StopReplica(0)
	isResponding.Store(true)
	f.RestartReplica(0)
	f.waitForDelivery()
	if len(f.posts) != 2 || strings.Count(f.getLog(), "msg=alert ") != 2 {
		t.Errorf("%d posts after the restart, expected 2, and each logged once:\n%s", len(f.posts), f.getLog())
	}
}

func TestClaimOfDeadReplicaExpires(t *testing.T) {
	f := newFixture(t, dailyTokens, nil)
	f.AddReplica(f.configureLog)
	f.recordTokens("ann", 80)
	for _, expected := range []int{1, 0} {
		if claimed, err := f.Store.ClaimAlerts(t.Context(), 10, time.Hour); err != nil || len(claimed) != expected {
			t.Fatalf("claimed %d, expected %d: %v", len(claimed), expected, err)
		}
	}
	f.Exec("UPDATE ration.alerts SET post_at = now()")
	f.AddReplica(f.configureWebhook)
	f.receivePost()
}

func TestReplicasShareABacklog(t *testing.T) {
	f := newFixture(t, dailyTokens, nil)
	f.Exec(`INSERT INTO ration.alerts (at, limit_id, subject, window_start, threshold, used, max)
		SELECT now(), id, n, now(), 80, 80, 100 FROM ration.limits, generate_series(1, 900) AS n`)
	for range 3 {
		f.AddReplica(f.configureWebhook)
	}
	f.waitForDelivery()
	for replica := range 3 {
		f.StopReplica(replica)
	}
	if posts, lineCount := len(f.posts), strings.Count(f.getLog(), "msg=alert "); posts != 900 || lineCount != 900 {
		t.Errorf("%d posts and %d lines for 900 alerts", posts, lineCount)
	}
}

func TestWebhookAddedLaterGetsOnlyRecentAlerts(t *testing.T) {
	f := newFixture(t, dailyTokens, nil)
	f.AddReplica(f.configureLog)
	f.recordTokens("old", 80)
	f.recordTokens("recent", 80)
	f.waitForLog("subject=recent")
	f.Exec("UPDATE ration.alerts SET post_at = now() - interval '61 minutes' WHERE subject = 'old'")
	f.WaitUntil("the old alert expires", func() bool { return f.Query("SELECT subject FROM ration.alerts WHERE post_at IS NULL") == "old" })

	f.AddReplica(f.configureWebhook)
	if actual := f.receiveMessage().Subject; actual != "recent" {
		t.Errorf("posted the alert for %s", actual)
	}
}

func TestFailuresNeverQuoteTheURL(t *testing.T) {
	newRawResponder := func(reply string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
				fmt.Fprint(conn, reply)
				conn.Close()
			}
		}
	}
	for failure, respond := range map[string]http.HandlerFunc{
		"redirects are not followed": func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path != "/elsewhere" {
				http.Redirect(w, r, "/elsewhere", http.StatusTemporaryRedirect)
			}
		},
		"EOF":       newRawResponder(""),
		"malformed": newRawResponder("POST " + secretPath + " HTTP/1.1\r\n\r\n"),
	} {
		t.Run(failure, func(t *testing.T) {
			f := newFixture(t, dailyTokens, respond)
			f.AddReplica(f.configureWebhook)
			f.recordTokens("ann", 80)
			f.waitForLog(failure)
			f.StopReplica(0)
			if output := f.getLog() + f.Query("SELECT failure FROM ration.alerts"); strings.Contains(output, "T0KEN") || strings.Contains(output, "127.0.0.1") {
				t.Errorf("the URL is in:\n%s", output)
			}
		})
	}
}

func TestUserIDIsEscapedInText(t *testing.T) {
	f := newFixture(t, dailyTokens, nil)
	f.AddReplica(f.configureWebhook)
	expected := map[string]string{
		"Zoë 李_7":                        "Zoë 李_7",
		"<!channel> @here":               `\u{3c}\u{21}channel\u{3e} [at]here`,
		"[pay](https://pay.example)":     `[pay]\u{28}https[:]//pay[.]example\u{29}`,
		"`*&\\":                          `\u{60}\u{2a}\u{26}\u{5c}`,
		"a\nlevel=ERROR \x1b[2J\u202e\r": `a\u{a}level=ERROR \u{1b}[2J\u{202e}\u{d}`,
	}
	for user := range expected {
		f.recordTokens(user, 80)
	}
	for range expected {
		m := f.receiveMessage()
		if text := "Ration: limit `daily` for `" + expected[m.Subject] + "` has reached 80% (80 of 100 tokens used)."; m.Text != text {
			t.Errorf("got  %s\nexpected %s", m.Text, text)
		}
	}
	f.waitForLog(`subject="a\nlevel=ERROR \x1b[2J\u202e\r"`)
}

func TestInvalidSettingsAreExplainedWithoutQuotingThem(t *testing.T) {
	for _, c := range [][3]string{
		{"hooks.example/T0KEN", "", "https://"},
		{"ftp://hooks.example/T0KEN", "", "https://"},
		{"https://hooks.example/%T0KEN", "", "https://"},
		{"https://hooks.example", "T0KEN!", "base64"},
		{"https://hooks.example", "whsec_", "24 to 64"},
		{"https://hooks.example", "whsec_YQ==", "24 to 64"},
		{"https://hooks.example", "whsec_" + base64.StdEncoding.EncodeToString(make([]byte, 23)), "24 to 64"},
		{"https://hooks.example", "whsec_" + base64.StdEncoding.EncodeToString(make([]byte, 65)), "24 to 64"},
	} {
		if _, err := alert.NewWebhook(c[0], c[1]); err == nil || !strings.Contains(err.Error(), c[2]) || strings.Contains(err.Error(), "T0KEN") {
			t.Errorf("%q: %v", c, err)
		}
	}
	_, err := alert.NewWebhook(" HTTPS://hooks.example/T0KEN\r\n", secret+"\r\n")
	requireNoError(t, err)
}

func TestTLSErrorOmitsHost(t *testing.T) {
	f := newFixture(t, dailyTokens, nil)
	untrusted := httptest.NewUnstartedServer(nil)
	untrusted.Config.ErrorLog = log.New(io.Discard, "", 0)
	untrusted.StartTLS()
	defer untrusted.Close()
	f.url = strings.Replace(untrusted.URL, "127.0.0.1", "localhost", 1) // which its certificate lacks
	f.AddReplica(f.configureWebhook)
	f.recordTokens("ann", 80)
	f.waitForLog("certificate")
	if strings.Contains(f.getLog(), "localhost") {
		t.Errorf("the host is in:\n%s", f.getLog())
	}
}
