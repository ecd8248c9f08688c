package dashboard_test

import (
	"strings"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/rationtest"
)

func (c *console) submitSearch(query string) {
	c.t.Helper()
	c.Eval("(input => (input.focus(), input.select()))(document.querySelector('#search input'))")
	c.PasteText(query)
	c.TypeKeys("\r")
}

func (c *console) navigateBack() {
	c.t.Helper()
	c.Eval("navigation.back().finished")
	c.waitForPage()
}

func testSearch(c *console) {
	agentLabels := labels{"feature": "agent", "org": "finch-works", "plan": "pro", "model": "large"}
	c.recordTokens("finch-1", 10, agentLabels)
	c.recordTokens("finch-2", 10, nil)
	reservationID := c.reserveTokens("finch-2", 77, nil).GetReservationId()
	c.openPage("#/")

	c.Eval("document.querySelector('#search input').focus()")
	c.TypeKeys("finch")
	c.WaitForValue("[...document.querySelectorAll('#suggestions option')].map(option => option.value)", "finch-works,finch-1,finch-2")

	c.submitSearch(" fin ")
	c.waitForText("#user-results", "finch-1 finch-2")
	c.waitForText("#account-results", "finch-works")
	c.clickControl("#user-results", "finch-1")
	c.waitForText(".page-heading", "finch-1 User of the account finch-works")
	c.waitForText("#calls", "large settled 10 $0.0001")
	c.waitForText("#daily-spend .legend", "large $0.0001")
	c.navigateBack()
	c.waitForText("h1", "Results for “fin”")

	c.submitSearch(reservationID)
	c.waitForText("#charge", "Estimated tokens 77")
	c.navigateBack() // The only result was opened in place of the list.
	c.waitForText("h1", "Results for “fin”")

	c.submitSearch("Finch")
	c.waitForText("#no-results", "in the same letter case")
	c.clickControl("#no-results", "Open this id as a user")
	c.waitForText("#page", "There is no recent call or refusal under this id")
}

// The page must name the limit that refused, whose counter it is, and when its capacity returns.
func testRefusalCause(c *console) {
	c.openPage("#/")
	for _, test := range []struct {
		user, spender     string
		labels            labels
		spentTokens       int64
		expectedDiagnosis string
	}{
		{"rolf", "rolf", labels{"feature": "search"}, 1000, "Nothing is left of recent for user rolf. Starts to return 10 Mar 2026, 17:06 UTC (in 5 hours)."},
		{"tina", "tina-colleague", labels{"feature": "index", "tenant": "umber"}, 1000, "Nothing is left of tenant-monthly for tenant umber. Resets 1 Apr 2026, 00:00 UTC (in 22 days)."},
		{"mona", "mona", labels{"feature": "draw", "model": "large"}, 1000, "Nothing is left of model-daily for user mona, model large. Resets 11 Mar 2026, 00:00 UTC (in 12 hours)."},
		{"lara", "lara", labels{"feature": "search"}, 950, "A call was refused just now by recent for user lara. It was told to retry on 10 Mar 2026, 17:06 UTC (in 5 hours). " +
			"It asked for 100 tokens, with 950 used of 1,000 tokens. The counter now has 50 tokens left."},
	} {
		c.recordTokens(test.user, 1, labels{"feature": "chat"}) // This limit resets at another time.
		c.recordTokens(test.spender, test.spentTokens, test.labels)
		c.requireRefusal(test.user, 100, test.labels)
		c.visitAddress(formatAddress("user", test.user))
		c.assertText(".diagnosis", test.expectedDiagnosis)
		c.waitForText("#refusals", "It asked for 100 tokens")
	}
}

func testPausesOfUser(c *console) {
	c.recordTokens("paula", 1, labels{"tenant": "acme"})
	c.recordTokens("otto", 1, labels{"tenant": "other"})
	c.pauseCalls(&rationv1.Selector{Labels: labels{"tenant": "acme"}})
	c.openPage(formatAddress("user", "paula"))
	c.assertText(".pauses", "Paused for tenant acme. New calls are refused. Resume…")
	c.visitAddress(formatAddress("user", "otto"))
	c.assertText(".pauses", "")
}

func testTextStaysText(c *console) {
	const (
		markup  = `<script>alert(1)</script><img src=x onerror=alert(1)>=1+2&user=#*`
		text    = markup + "\n\x1b[2J\u202e a\u200db\u00a0c "
		escaped = markup + `\u{a}\u{1b}[2J\u{202e} a\u{200d}b\u{a0}c\u{20}`
		// The joiners in these are part of their spelling.
		family, persianName = "👩\u200d👩\u200d👧", "علی\u200cرضا"
	)
	c.recordTokens(text, 1000, labels{"feature": "chat", text: text})
	c.recordTokens(family, 1000, labels{"feature": "draw", "model": persianName})
	for _, digit := range "123" {
		c.pauseCalls(&rationv1.Selector{User: strings.Repeat(string(digit), 250), Labels: labels{"tenant": strings.Repeat("w", 250)}})
	}
	c.SetViewport(phoneWidth, phoneHeight, "dark")
	c.openPage("#/")
	c.waitForText("#alerts", "100% for user "+escaped, "100% for user "+family+", model "+persianName)
	c.waitForText("#spenders .segments", escaped)
	c.assertValue("harness.listOverflows()", "")
	// Each banner's button can be reached by scrolling the page alone.
	c.assertValue(`[...document.querySelectorAll('.pauses button')].filter(button => {
		const box = button.getBoundingClientRect();
		scrollBy(0, box.y - 100);
		return document.elementFromPoint(box.x + 5, 105) === button;
	}).length`, "3")
	c.saveScreenshot("long-pauses")

	c.clickControl("#alerts", markup)
	c.waitForText("h1", escaped)
	c.clickControl("#limits", "Grant…")
	c.fillInput("Amount", "5")
	c.reviewAction(markup)
	c.assertValue("harness.listOverflows()", "")
	c.confirmAction()
	c.waitForText("#changes", "“"+markup+"”")
	c.assertChanges(text, "grant operator "+markup)
	c.assertValue("harness.listOverflows()", "")
	c.clickControl("#calls", "10 Mar")
	c.waitForText("#labels", escaped+" "+escaped)
	c.assertValue("document.querySelectorAll('body script, main img, #action img').length + harness.violations", "0")
	c.assertValue("(() => { try { document.body.innerHTML = '<b>' } catch (error) { return error.name } })()", "TypeError")
}

// testKeyboard finds a user and grants an allowance with no pointer.
func testKeyboard(c *console) {
	c.recordTokens("kay", 1000, labels{"feature": "chat"})
	pressTabUntil := func(expectedName string) {
		c.t.Helper()
		for range 40 {
			if c.TypeKeys("\t"); strings.HasPrefix(c.Eval("document.activeElement.ariaLabel ?? document.activeElement.innerText"), expectedName) {
				return
			}
		}
		c.t.Fatalf("Tab did not reach %q", expectedName)
	}
	c.loadDocument(rationtest.AdminKey, "#/policy")
	c.waitForPage()
	pressTabUntil("Find a user")
	c.TypeKeys("kay\r")
	c.WaitForValue("document.activeElement.tagName + document.activeElement.innerText", "H1kay")
	pressTabUntil("Grant…")
	c.TypeKeys("\r50\t\tno\r")
	c.waitForText(".effect", "Left 0 tokens 50 tokens")
	pressTabUntil("Confirm")
	c.TypeKeys("\r")
	c.waitForDialogToClose()
	c.waitForText("#limits", "50 tokens left")
	c.assertValue("document.activeElement.innerText", "Grant…")

	c.TypeKeys("\r" + kb.Escape)
	c.waitForDialogToClose()
	pressTabUntil("Tue 10 Mar, so far")
	c.RunActions(chromedp.KeyEvent(kb.ArrowLeft))
	c.waitForText(".tooltip", "Mon 9 Mar")
}
