// Package meter_test tests <ration-meter> and the chat example in a real browser.
package meter_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/quotahttp"
	"github.com/ration/ration/e2e/internal/browser"
	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
)

func TestMain(m *testing.M) { os.Exit(pgtest.Main(m)) }

// meterState is an expression for the meter's text, its value and the button's state.
const meterState = `[
	document.querySelector("ration-meter [role=status]").textContent.trim(),
	document.querySelector("ration-meter [role=progressbar]").getAttribute("aria-valuenow") ?? "-",
	document.getElementById("send").disabled ? "disabled" : "enabled",
].join(" | ")`

const (
	focusedElement   = `document.activeElement.localName`
	backgroundColour = `getComputedStyle(document.querySelector(%q)).backgroundColor`

	exhaustedText = "No questions left today You have used all 3 questions for today. Try again in "
)

// The page's date is wrong by decades, and its timers fire only in advanceClock(seconds).
const page = `<!doctype html><meta charset="utf-8"><link rel="icon" href="data:,">
<script>
	Date = class extends Date { constructor() { super(4e12) } static now() { return 4e12 } };
	let elapsed = 0, timer;
	performance.now = () => elapsed;
	setTimeout = (f) => { timer = f };
	clearTimeout = () => { timer = null };
	const advanceClock = (seconds) => { elapsed += seconds * 1000; timer?.() };
</script>
<script src="/ration-meter.js"></script>
<ration-meter id="meter" for="send" noun="question" %s></ration-meter>
<button id="send">Send</button>
<script>
	send.onclick = async () => meter.update(await fetch("/ask" + location.search));
	const updateMeter = (headers) => meter.update(new Response("", { headers: Object.fromEntries(
		Object.entries(headers).map(([name, value]) => [name === "retry" ? "retry-after" : "x-quota-" + name, value])) }));
</script>`

func startApp(t *testing.T) (*rationtest.Service, *client.Client, string) {
	t.Helper()
	service := rationtest.Start(t, "limits: {questions: {per: user, unit: requests, window: day, max: 3}}")
	quota := service.NewClient(0)
	identify := func(r *http.Request) (client.Request, error) {
		if strings.HasSuffix(r.Referer(), "/snippet") {
			return client.Request{User: "reader"}, nil
		}
		return client.Request{User: r.FormValue("user")}, nil
	}
	mux := http.NewServeMux()
	mux.Handle("/ask", quotahttp.Middleware(quota, identify)(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})))
	mux.Handle("/quota", quotahttp.StatusHandler(quota, identify))
	mux.Handle("/ration-meter.js", quotahttp.MeterScript())
	mux.HandleFunc("/with-src", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, page, `src="/quota?`+r.URL.RawQuery+`"`)
	})
	mux.HandleFunc("/without-src", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintf(w, page, "") })
	mux.HandleFunc("/early-update", func(w http.ResponseWriter, _ *http.Request) {
		const earlyUpdate = `<script>meter.update(new Response("", { headers: { "x-quota-limit": 3, "x-quota-remaining": 0 } }))</script>`
		fmt.Fprintf(w, strings.Replace(page, "<button", earlyUpdate+"<button", 1), "")
	})
	mux.HandleFunc("/snippet", func(w http.ResponseWriter, _ *http.Request) {
		manual, _ := os.ReadFile("../../docs/app.md") // Without it the page is empty, and the test fails.
		_, snippet, _ := strings.Cut(string(manual), "```html")
		snippet, _, _ = strings.Cut(snippet, "```")
		fmt.Fprint(w, "<!doctype html>", snippet)
	})
	app := httptest.NewServer(mux)
	t.Cleanup(app.Close)
	return service, quota, app.URL
}

// Run it with -artifacts to save screenshots.
func TestPages(t *testing.T) {
	chromium := browser.Launch(t)
	waitForChat := startChat(t)
	t.Run("meter", func(t *testing.T) { testMeter(t, chromium) })
	t.Run("chat", func(t *testing.T) { testChat(t, chromium, waitForChat(t)) })
}

func testMeter(t *testing.T, chromium *browser.Browser) {
	service, quota, url := startApp(t)
	lastHour := rationtest.StartTime.Add(11 * time.Hour)
	exhaustQuota := func(t *testing.T, user string) {
		service.SetTime(lastHour)
		for range 3 {
			if _, err := quota.Record(t.Context(), client.Record{User: user}); err != nil {
				t.Fatal(err)
			}
		}
	}

	t.Run("used on another device", func(t *testing.T) {
		exhaustQuota(t, "bob")
		p := chromium.OpenPage(t, url+"/without-src?user=bob")
		p.WaitForValue(meterState, "Questions today: ready | - | enabled")
		p.TypeKeys("\t\r")
		p.WaitForValue(meterState, exhaustedText+"1 hour. | 0 | disabled")
		p.Eval("send.disabled = false") // as pages do after each request
		p.WaitForValue(meterState, exhaustedText+"1 hour. | 0 | disabled")
		p.Eval("advanceClock(3600)")
		p.WaitForValue(meterState, "Questions today: ready | - | enabled")
	})

	t.Run("maximum raised before the reset", func(t *testing.T) {
		exhaustQuota(t, "carol")
		p := chromium.OpenPage(t, url+"/with-src?user=carol")
		p.WaitForValue(meterState, exhaustedText+"1 hour. | 0 | disabled")
		service.ApplyPolicy("limits: {questions: {per: user, unit: requests, window: day, max: 5}}")
		defer service.ApplyPolicy("limits: {questions: {per: user, unit: requests, window: day, max: 3}}")
		waitForMax(t, service, quota, 5)
		p.Eval("advanceClock(2)")
		p.WaitForValue(meterState, "2 of 5 questions left today | 2 | enabled")
	})

	t.Run("three questions by keyboard, and the reset", func(t *testing.T) {
		service.SetTime(lastHour)
		waitForMax(t, service, quota, 3)
		p := chromium.OpenPage(t, url+"/with-src?user=alice")
		p.WaitForValue(meterState, "3 of 3 questions left today | 3 | enabled")
		p.TypeKeys("\t\r")
		p.WaitForValue(meterState, "2 of 3 questions left today | 2 | enabled")
		p.TypeKeys(" ")
		p.WaitForValue(meterState, "1 of 3 questions left today Last question for today. | 1 | enabled")
		p.WaitForValue(fmt.Sprintf(backgroundColour, ".ration-fill"), "rgb(224, 123, 0)")
		p.TypeKeys("\r")
		p.WaitForValue(meterState, exhaustedText+"1 hour. | 0 | disabled")
		p.WaitForValue(fmt.Sprintf(backgroundColour, "[role=progressbar]"), "rgb(220, 53, 69)")
		p.WaitForValue(focusedElement, "ration-meter")

		p.Eval(`meter.refresh = () => {}`) // Ration's clock is frozen, so a refresh would reset the countdown.
		for _, tick := range []struct{ seconds, expected string }{{"60", "59 minutes"}, {"3510", "30 seconds"}, {"29", "1 second"}} {
			p.Eval("advanceClock(" + tick.seconds + ")")
			p.WaitForValue(meterState, exhaustedText+tick.expected+". | 0 | disabled")
		}
		service.AdvanceClock(time.Hour)
		p.Eval("(delete meter.refresh, advanceClock(1))")
		p.WaitForValue(meterState, "3 of 3 questions left today | 3 | enabled")
		p.WaitForValue(focusedElement, "button")
	})

	t.Run("headers that arrive before the button is parsed", func(t *testing.T) {
		chromium.OpenPage(t, url+"/early-update").WaitForValue("send.disabled", "true")
	})

	t.Run("the manual's snippet", func(t *testing.T) {
		p := chromium.OpenPage(t, url+"/snippet")
		p.WaitForValue(meterState, "3 of 3 questions left today | 3 | enabled")
		p.TypeKeys("\t\r")
		p.WaitForValue(meterState, "2 of 3 questions left today | 2 | enabled")
	})

	t.Run("refreshes", func(t *testing.T) {
		service.ApplyPolicy("limits: {questions: {per: user, unit: requests, window: day, max: 9}}")
		waitForMax(t, service, quota, 9)
		p := chromium.OpenPage(t, url+"/without-src?user=dave")
		p.Eval(`(window.realFetch = fetch, fetch = () => Promise.reject(), meter.setAttribute("src", "/quota?user=dave"), meter.refresh())`)
		p.WaitForValue(meterState, "Questions today: ready | - | enabled")
		p.Eval("(fetch = realFetch, advanceClock(2))")
		p.WaitForValue(meterState, "9 of 9 questions left today | 9 | enabled")

		for i, trigger := range []string{
			`dispatchEvent(new Event("focus"))`,
			`dispatchEvent(new Event("online"))`,
			`document.dispatchEvent(new Event("visibilitychange", { bubbles: true }))`,
			`meter.update(new Response("Bad gateway", { status: 502 }))`,
		} {
			if _, err := quota.Record(t.Context(), client.Record{User: "dave"}); err != nil {
				t.Fatal(err)
			}
			p.Eval(trigger)
			p.WaitForValue(meterState, fmt.Sprintf("%d of 9 questions left today | %[1]d | enabled", 8-i))
		}

		const pausedState = "5 of 9 questions left today The service is paused for now. | 5 | enabled"
		admin := service.NewAdminClient(0)
		if _, err := admin.Pause(t.Context(), &rationv1.PauseRequest{}); err != nil {
			t.Fatal(err)
		}
		p.Eval("send.onclick()")
		p.WaitForValue(meterState, pausedState)
		p.Eval("meter.refresh()")
		p.WaitForValue(meterState, pausedState)
		if _, err := admin.Resume(t.Context(), &rationv1.ResumeRequest{}); err != nil {
			t.Fatal(err)
		}
		p.Eval("advanceClock(60)")
		p.WaitForValue(meterState, "5 of 9 questions left today | 5 | enabled")
	})

	t.Run("texts", func(t *testing.T) {
		p := chromium.OpenPage(t, url+"/without-src")
		const ready = "Questions today: ready"
		for headers, expected := range map[string]string{
			`limit: 100000, remaining: 20000, unit: "tokens", window: "month"`:           "20,000 of 100,000 tokens left this month Running low. | 20000 | enabled",
			`limit: 5, remaining: 1.239, unit: "usd", window: "lifetime"`:                "$1.23 of $5.00 left | 1.239 | enabled",
			`limit: 5, remaining: 0.004, unit: "usd", window: "week"`:                    "$0.004 of $5.00 left this week Running low. | 0.004 | enabled",
			`limit: 5, remaining: 0, unit: "usd", window: "lifetime"`:                    "No credit left You have used all $5.00. | 0 | disabled",
			`limit: 1, remaining: 0, window: "rolling 24h", reset: 5400`:                 "No questions left You have used your question. Try again in 1 hour 30 minutes. | 0 | disabled",
			`limit: 3, remaining: 0, window: "day", reset: 180000`:                       exhaustedText + "2 days 2 hours. | 0 | disabled",
			`limit: 0, remaining: 0, window: "day", reset: 60`:                           "No questions left today Your plan includes no questions. | 0 | disabled",
			`reason: "rate_limited", retry: 5`:                                           ready + " Too many requests. Try again in 5 seconds. | - | disabled",
			`limit: 9, remaining: 0, unit: "tokens", reason: "held", retry: 1`:           ready + " Other requests are still running. Try again in 1 second. | - | disabled",
			`limit: 3, remaining: 2, window: "day", reason: "exhausted"`:                 "2 of 3 questions left today That request would go over a limit. | 2 | enabled",
			`limit: 3, remaining: 2, window: "year", "display-name": "%3Cb%3E%E4%BD%A0"`: "<b>你: 2 of 3 questions left this year | 2 | enabled",
			`limit: 70, remaining: 60, credit: 40, unit: "usd", window: "billing month"`: "$60.00 of $70.00 left this billing period Includes $40.00 of credit. | 60 | enabled",
			`limit: 3, remaining: 0, window: "billing day", "display-name": "%E4"`:       "No questions left this billing period You have used all 3 questions for this billing period. | 0 | disabled",

			`reason: "paused"`: ready + " The service is paused for now. | - | enabled",
			`limit: 3, remaining: 0, window: "day", reset: "soon"`:                "No questions left today You have used all 3 questions for today. | 0 | disabled",
			`limit: 3, remaining: 9, window: "constructor", unit: "<b>"`:          "3 of 3 questions left | 3 | enabled",
			`limit: "NaN", remaining: 1`:                                          ready + " | - | enabled",
			`limit: 3, remaining: -1`:                                             ready + " | - | enabled",
			`limit: "Infinity", remaining: "", reason: "toString", retry: "soon"`: ready + " | - | enabled",
			``: ready + " | - | enabled",
		} {
			p.Eval(`(meter.outerHTML = '<ration-meter id="meter" for="send" noun="question"></ration-meter>', updateMeter({` + headers + `}))`)
			if got := p.Eval(meterState); got != expected || p.Eval(`/NaN|undefined|null|Infinity/.test(meter.outerHTML)`) != "false" {
				t.Errorf("after {%s}\n got %s\nexpected %s\nin %s", headers, got, expected, p.Eval("meter.outerHTML"))
			}
		}
	})
}

func waitForMax(t *testing.T, service *rationtest.Service, quota *client.Client, expected int64) {
	t.Helper()
	service.WaitUntil("the policy is applied", func() bool {
		limits, err := quota.Status(t.Context(), "anyone", nil)
		return err == nil && limits[0].GetMax() == expected
	})
}
