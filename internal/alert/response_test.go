package alert_test

import (
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

func TestStatusGoneDisablesTheEndpointOnEveryReplica(t *testing.T) {
	var isRestored atomic.Bool
	f := newFixture(t, dailyTokens, func(w http.ResponseWriter, _ *http.Request) {
		if !isRestored.Load() {
			w.WriteHeader(http.StatusGone)
		}
	})
	f.AddReplica(f.configureWebhook)
	f.recordTokens("first", 80)
	f.receivePost()
	f.WaitUntil("the failure is stored", func() bool { return f.Query("SELECT failure FROM ration.alerts") != "" })
	f.AssertRows("SELECT post_at, failure FROM ration.alerts", "|status 410")
	if t.Failed() {
		return
	}

	f.recordTokens("old", 80)
	f.recordTokens("recent", 80)
	f.AddReplica(f.configureWebhook)
	f.WaitUntil("both replicas log it", func() bool { return strings.Count(f.getLog(), "the webhook is disabled") == 2 })
	f.Exec("UPDATE ration.alerts SET post_at = now() - interval '61 minutes' WHERE subject = 'old'")
	f.WaitUntil("the old alert expires", func() bool { return f.Query("SELECT subject FROM ration.alerts WHERE post_at IS NOT NULL") == "recent" })
	if len(f.posts) != 0 {
		t.Fatalf("%d posts after status 410", len(f.posts))
	}

	isRestored.Store(true)
	f.Exec("DELETE FROM ration.webhook_endpoints")
	if subject := f.receiveMessage().Subject; subject != "recent" {
		t.Errorf("posted the alert for %s", subject)
	}
}

func TestAnotherURLIsNotDisabled(t *testing.T) {
	f := newFixture(t, dailyTokens, func(w http.ResponseWriter, request *http.Request) {
		if !request.URL.Query().Has("new") {
			w.WriteHeader(http.StatusGone)
		}
	})
	f.AddReplica(f.configureWebhook)
	f.recordTokens("first", 80)
	f.waitForLog("status 410")
	f.url += "&new"
	f.AddReplica(f.configureWebhook)
	f.recordTokens("second", 80)
	f.WaitUntil("the second alert is delivered", func() bool {
		return f.Query("SELECT subject FROM ration.alerts WHERE delivered_at IS NOT NULL") == "second"
	})
}

func TestRetryAfterDelaysEveryAlert(t *testing.T) {
	for name, c := range map[string]struct {
		status                  int
		header, expectedMinutes string
	}{
		"seconds":  {http.StatusTooManyRequests, "7200", "120"},
		"date":     {http.StatusServiceUnavailable, time.Now().Add(2 * time.Hour).UTC().Format(http.TimeFormat), "120"},
		"too long": {http.StatusServiceUnavailable, "99999999999999999999", "1440"},
	} {
		t.Run(name, func(t *testing.T) {
			var isHealthy atomic.Bool
			f := newFixture(t, dailyTokens, func(w http.ResponseWriter, _ *http.Request) {
				if !isHealthy.Load() {
					w.Header().Set("Retry-After", c.header)
					w.WriteHeader(c.status)
				}
			})
			f.AddReplica(f.configureWebhook)
			f.recordTokens("first", 80)
			f.receivePost()
			f.WaitUntil("the failure is stored", func() bool { return f.Query("SELECT failure FROM ration.alerts") != "" })
			f.AssertRows("SELECT round(extract(epoch FROM post_at - now()) / 60, -1) FROM ration.alerts", c.expectedMinutes)
			if t.Failed() {
				return
			}
			f.AssertRows("SELECT round(extract(epoch FROM throttled_until - now()) / 60, -1) FROM ration.webhook_endpoints", c.expectedMinutes)

			// Neither a replica with the webhook nor one without takes a throttled alert.
			isHealthy.Store(true)
			f.recordTokens("second", 80)
			f.Exec("UPDATE ration.alerts SET post_at = now() - interval '61 minutes' WHERE subject = 'second'")
			requireNoError(t, f.Store.ExpireAlerts(t.Context(), time.Hour))
			f.AddReplica(f.configureWebhook)
			f.waitForLog("subject=second")
			f.AssertRows("SELECT attempts, post_at IS NOT NULL FROM ration.alerts WHERE subject = 'second'", "0|t")

			f.Exec("UPDATE ration.webhook_endpoints SET throttled_until = now()")
			if subject := f.receiveMessage().Subject; subject != "second" {
				t.Errorf("posted the alert for %s", subject)
			}
		})
	}
}

func TestOverloadStatusThrottlesTheEndpoint(t *testing.T) {
	for status, expectedRowCount := range map[int]string{429: "1", 502: "1", 504: "1", 500: "0"} {
		t.Run(http.StatusText(status), func(t *testing.T) {
			f := newFixture(t, dailyTokens, func(w http.ResponseWriter, _ *http.Request) {
				w.Header().Set("Retry-After", "not a delay")
				w.WriteHeader(status)
			})
			f.AddReplica(f.configureWebhook)
			f.recordTokens("ann", 80)
			f.WaitUntil("the failure is stored", func() bool { return f.Query("SELECT failure FROM ration.alerts") != "" })
			f.AssertRows("SELECT count(*) FROM ration.webhook_endpoints WHERE throttled_until IS NOT NULL AND disabled_at IS NULL", expectedRowCount)
		})
	}
}

func TestRetriesStopAfterThreeDays(t *testing.T) {
	f := newFixture(t, dailyTokens, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadRequest) })
	f.AddReplica(f.configureWebhook)
	f.recordTokens("ann", 80)
	f.receivePost()
	f.receivePost()
	f.Exec("UPDATE ration.alerts SET first_attempt_at = now() - interval '73 hours', post_at = now()")
	f.WaitUntil("the retries stop", func() bool {
		return f.Query("SELECT post_at, delivered_at, failure FROM ration.alerts") == "||status 400"
	})
	f.waitForLog("will not be posted again")
}
