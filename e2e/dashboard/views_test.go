package dashboard_test

import (
	"flag"
	"os"
	"path/filepath"

	"github.com/ration/ration/internal/demo"
	"github.com/ration/ration/internal/testing/nodetest"
	"github.com/ration/ration/internal/testing/rationtest"
)

// isSavingScreenshots reports whether `go test -artifacts` keeps them. They are slow to take.
func isSavingScreenshots() bool { return flag.Lookup("test.artifacts").Value.String() == "true" }

func (c *console) saveScreenshot(name string) {
	c.t.Helper()
	if isSavingScreenshots() {
		c.Eval("scrollTo(0, 0)")
		c.SaveScreenshot(name)
	}
}

// checkView runs axe-core on the page, or on its open dialog, and checks that it fits the screen. It
// does so on a desktop in light mode, and on a phone in dark mode.
func (c *console) checkView(name string) {
	c.t.Helper()
	if c.Eval("typeof axe") == "undefined" {
		source, err := os.ReadFile(filepath.Join(nodetest.RequirePackages(c.t), "axe-core", "axe.min.js"))
		c.requireNoError(err)
		c.Eval("(() => {" + string(source) + "\n})()")
	}
	if isSavingScreenshots() {
		c.SetViewport(desktopWidth, desktopHeight, "dark")
		c.saveScreenshot(name + "-desktop-dark")
		c.SetViewport(phoneWidth, phoneHeight, "light")
		c.saveScreenshot(name + "-phone-light")
	}
	checkLayout := func(layout, axeOptions string) {
		c.t.Helper()
		c.saveScreenshot(name + "-" + layout)
		if problems := c.Eval("harness.listOverflows() + await harness.listAxeViolations(" + axeOptions + ")"); problems != "" {
			c.t.Errorf("%s, %s:\n%s", name, layout, problems)
		}
	}
	c.SetViewport(phoneWidth, phoneHeight, "dark")
	// Only these rules depend on the colours or the width.
	checkLayout("phone-dark", "{runOnly: ['color-contrast', 'link-in-text-block', 'scrollable-region-focusable']}")
	c.SetViewport(desktopWidth, desktopHeight, "light")
	checkLayout("desktop-light", "{}")
}

func testEveryView(c *console) {
	c.service = rationtest.Start(c.t, "")
	dayCount := 2
	if isSavingScreenshots() {
		dayCount = 30
		c.service.SetTime(rationtest.StartTime.AddDate(0, 0, 16))
	}
	replica := c.service.Replicas[0]
	c.requireNoError(demo.Fill(c.t.Context(), demo.Target{Store: replica.GetStore(), Engine: replica.GetEngine(), Admin: c.service.NewAdminClient(0)}, dayCount))

	c.loadDocument("", "#/")
	c.waitForText("#sign-in", "Sign in to Ration")
	c.checkView("sign-in")
	c.fillInput("Key", rationtest.AdminKey)
	c.TypeKeys("\r")
	c.waitForText(".totals", c.service.Query("SELECT to_char(sum(cost_usd), 'FM$9,990.00') FROM ration.ledger WHERE created_at >= '2026-03-01Z'"))

	// Each dialog is checked with a preview in it.
	type dialog struct{ name, scope, button, field, value string }
	correctedCall := c.service.Query("SELECT reservation_id FROM ration.events WHERE kind = 'correct'")
	for _, view := range []struct {
		name, address string
		dialogs       []dialog
	}{
		{"overview", "#/", []dialog{{"resume", ".pauses", "Resume…", "", ""}}},
		{"search", "#/search?query=a", nil},
		{"user", formatAddress("user", "alice"), []dialog{
			{"pause", ".page-heading", "Pause user…", "", ""},
			{"grant", "[data-limit=included]", "Grant…", "Amount", "25"},
			{"revoke", "[data-limit=included]", "Revoke…", "", ""},
			{"override", "[data-limit=daily-questions]", "Override…", "Maximum", "800"},
			{"adjust", "[data-limit=large-model]", "Adjust…", "Used", "0"},
			{"refund", "#open", "Refund…", "", ""},
		}},
		{"account", formatAddress("account", "acme"), []dialog{
			{"change-account", ".page-heading", "Change settings…", "Seats", "12"},
			{"remove-account", "#settings", "Remove…", "", ""},
		}},
		{"call", formatAddress("call", correctedCall), []dialog{{"correct", ".page-heading", "Correct…", "Output tokens", "100"}}},
		{"limit", formatAddress("limit", "company-budget"), nil},
		{"accounts", "#/accounts", nil},
		{"margin", "#/margin", nil},
		{"unpriced", "#/unpriced", nil},
		{"policy", "#/policy", nil},
		{"policy-differences", "#/policy?show=differences", nil},
		{"changes", "#/changes", nil},
	} {
		c.visitAddress(view.address)
		c.checkView(view.name)
		for _, dialog := range view.dialogs {
			c.clickControl(dialog.scope, dialog.button)
			if dialog.field != "" {
				c.fillInput(dialog.field, dialog.value)
			}
			c.reviewAction("Ticket 4812")
			c.checkView("dialog-" + dialog.name)
			c.clickControl("#action", "Cancel")
		}
	}
	c.visitAddress(formatAddress("user", "alice"))
	c.assertValue("harness.readText('[data-limit=company-budget]').includes('For everyone') + harness.readText('[data-limit=company-budget] button')", "true")
	c.assertValue("performance.getEntriesByType('resource').every(entry => entry.name.startsWith(location.origin)) + harness.violations", "true")

	c.clickControl("header", "Pause calls…")
	c.clickControl("#action", "Those with a label")
	c.clickControl("#action", "Review")
	c.waitForText("#action .error", "is required")
	c.checkView("dialog-error")
	c.Eval("navigation.navigate('#?at=never').finished")
	c.checkView("error")
}
