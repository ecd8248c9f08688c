// Package dashboard_test tests the console in Chromium, against real servers. The tests share one
// tab, whose clock is stopped. `go test -artifacts` keeps a screenshot of each view.
package dashboard_test

import (
	"os"
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/ration/ration/e2e/internal/browser"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
)

func TestMain(m *testing.M) { os.Exit(pgtest.Main(m)) }

// sharedPolicy selects each limit by the label "feature", so that tests can share a server.
const sharedPolicy = `
account: org
limits:
  daily: {per: user, unit: tokens, window: day, max: 1000, alert_at: [100%], when: {feature: chat}}
  recent: {per: user, unit: tokens, window: rolling 5h, max: 1000, when: {feature: search}}
  tenant-monthly: {per: tenant, unit: tokens, window: month, max: 1000, when: {feature: index}}
  model-daily: {per: [user, model], unit: tokens, window: day, max: 1000, alert_at: [100%], when: {feature: draw}}
  included: {per: org, unit: usd, window: billing month, plans: {free: 1, pro: 20}, per_seat: true, markup: 25%, when: {feature: agent}}
prices:
  large: {input: 10, output: 20}
  huge: {input: 100, output: 200, per_item: {web_search: 0.5}}
`

func TestConsole(t *testing.T) {
	tab := browser.Launch(t).OpenPage(t, "about:blank")
	tab.AddStartupScript(harnessScript)
	tab.RunActions(chromedp.Reload())
	sharedService := rationtest.Start(t, sharedPolicy)
	for _, test := range []struct {
		name string
		run  func(*console)
	}{
		{"sign-in", testSignIn},
		{"roles", testRoles},
		{"search", testSearch},
		{"the cause of a refusal", testRefusalCause},
		{"the pauses of a user", testPausesOfUser},
		{"pause and resume", testPauseAndResume},
		{"grant and revoke", testGrantAndRevoke},
		{"override and adjust", testOverrideAndAdjust},
		{"refund and correct", testRefundAndCorrect},
		{"accounts and margin", testAccounts},
		{"an action happens once", testActionHappensOnce},
		{"an error keeps the input", testErrorKeepsInput},
		{"the keyboard", testKeyboard},
		{"text stays text", testTextStaysText},
		{"amounts", testAmounts},
		{"unpriced usage", testUnpricedUsage},
		{"addresses", testAddresses},
		{"cross-site requests", testCrossSiteRequests},
		// These start servers of their own.
		{"first steps", testFirstSteps},
		{"the age of the figures", testFreshness},
		{"the overview", testOverview},
		{"every view", testEveryView},
	} {
		t.Run(test.name, func(t *testing.T) {
			c := &console{Page: tab.ShareWith(t), t: t, service: sharedService.ShareWith(t)}
			c.SetViewport(desktopWidth, desktopHeight, "light")
			test.run(c)
		})
	}
}
