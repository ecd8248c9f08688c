package dashboard_test

import (
	"github.com/chromedp/chromedp"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/rationtest"
)

const countPausesSQL = "SELECT count(*) FROM ration.pauses"

func testPauseAndResume(c *console) {
	c.openPage("#/")
	// Pressing Enter never pauses: not with no choice, and not with one.
	c.Eval("document.querySelector('header [aria-haspopup]').focus()")
	c.TypeKeys("\r\r\r")
	c.waitForText("#action .error", "“Which calls” needs a choice.")
	c.clickControl("#action", "Those of one user")
	c.clickControl("#action", "Review")
	c.waitForText("#action .error", "“User id” is required.")
	c.clickControl("#action", "All calls")
	c.fillInput("Reason", "incident")
	c.TypeKeys("\r\r")
	c.waitForText(".effect", "New calls are refused for everyone.")
	c.TypeKeys("\r")
	c.assertValue("harness.countRequests('pause')", "0")

	c.clickControl("#action", "Those with a label")
	c.fillInput("Label", "region")
	c.fillInput("Value", "north")
	c.reviewAction("incident", "New calls are refused for region north.", "Warning:")
	c.service.AssertRows(countPausesSQL, "0")
	c.confirmAction()
	c.waitForText(".pauses", "Paused for region north")
	if reason := c.reserveTokens("pia", 1, labels{"region": "north"}).GetDenial().GetReason(); reason != rationv1.Reason_REASON_PAUSED {
		c.t.Errorf("a call with the paused label has the reason %v, expected REASON_PAUSED", reason)
	}

	// With two pauses, double clicks lift only one.
	c.pauseCalls(&rationv1.Selector{Labels: labels{"region": "south"}})
	c.waitForRefresh()
	c.clickControl(".pauses", "Resume…")()
	c.reviewAction("resolved", "Calls stay paused for region south.")
	clickAgain := c.clickControl("#action", "Confirm")
	c.waitForDialogToClose()
	clickAgain()
	c.assertText("#action, .pauses", "Paused for region south. New calls are refused. Resume…")
	c.service.AssertRows(countPausesSQL, "1")
	c.clickControl("header", "Changes")
	c.waitForText("#changes", "Pause: region north incident operator", "Resume: region north resolved operator")
}

func testGrantAndRevoke(c *console) {
	c.recordTokens("gus", 900, labels{"feature": "chat"})
	c.loadDocument(rationtest.BillingKey, formatAddress("user", "gus"))
	c.clickControl("#limits", "Grant…")
	c.recordTokens("gus", 50, labels{"feature": "chat"}) // The preview must not compare with the page's older figures.
	c.fillInput("Amount", "1_500")
	c.reviewAction("goodwill", "Maximum 1,000 tokens 2,500 tokens", "Left 50 tokens 1,550 tokens", "expires on 11 Mar 2026, 00:00 UTC")
	c.assertChanges("gus")
	c.confirmAction()
	c.waitForText("#limits", "1,550 tokens left", "Grant 1,500 tokens for this window")
	c.waitForText("#changes", "Grant: daily for user gus", "“goodwill”", "support")

	c.clickControl("#limits", "Grant…")
	c.fillInput("Amount", "200")
	c.clickControl("#action", "Is credit until a date")
	c.setTimeInput("Expires at", "2026-06-30T08:30")
	c.reviewAction("purchase", "Left 1,550 tokens 1,750 tokens")
	c.confirmAction()
	c.waitForText("#limits", "Credit 200 tokens left, until 30 Jun 2026, 08:30 UTC")

	c.clickControl("#limits", "Revoke…")
	c.reviewAction("chargeback", "The balance of 200 tokens is taken")
	c.confirmAction()
	c.waitForText("#limits", "1,550 tokens left")
	c.assertChanges("gus", "grant support goodwill", "grant support purchase", "revoke support chargeback")
}

func testOverrideAndAdjust(c *console) {
	c.recordTokens("ove", 900, labels{"feature": "chat"})
	c.openPage(formatAddress("user", "ove"))
	c.clickControl("#limits", "Override…")
	c.fillInput("Maximum", "5000")
	c.clickControl("#action", "Until a date")
	c.setTimeInput("Expires at", "2026-03-17T12:00")
	c.reviewAction("trial", "Maximum 1,000 tokens 5,000 tokens", "(in 7 days)")
	c.confirmAction()
	c.waitForText("#limits", "Override A maximum of 5,000 tokens, until 17 Mar 2026, 12:00 UTC")

	c.clickControl("#limits", "Override…")
	c.clickControl("#action", "Remove the override")
	c.reviewAction("ended", "Maximum 5,000 tokens 1,000 tokens")
	c.confirmAction()

	c.clickControl("#limits", "Adjust…")
	c.fillInput("Used", "0")
	c.reviewAction("reset", "Used 900 tokens 0 tokens")
	c.confirmAction()
	c.waitForText("#limits", "0 of 1,000 tokens used")
	c.assertChanges("ove", "override operator trial", "override operator ended", "adjust operator reset")

	// A counter that is no user's or account's is changed on its limit's page.
	c.recordTokens("ove", 10, labels{"feature": "index", "tenant": "ochre"})
	c.visitAddress(formatAddress("limit", "tenant-monthly"))
	c.clickControl("#limits", "Grant…")
	c.fillInput("Amount", "7")
	c.reviewAction("more", "Maximum 1,000 tokens 1,007 tokens")
	c.confirmAction()
	c.waitForText("#limits", "of 1,007 tokens used")
}

func testRefundAndCorrect(c *console) {
	callLabels := labels{"feature": "chat", "model": "large"}
	c.reserveTokens("cora", 600, callLabels)
	settledID := c.reserveTokens("cora", 100, callLabels).GetReservationId()
	_, err := c.service.NewQuotaClient(0).Settle(c.t.Context(), &rationv1.SettleRequest{
		ReservationId: settledID,
		Usage: &rationv1.Usage{
			InputTokens: 100, OutputTokens: 100, ItemCounts: map[string]int64{"web_search": 2}, Model: "huge",
			AdditionalModels: []*rationv1.ModelUsage{{Model: "large", InputTokens: 100}},
		},
	})
	c.requireNoError(err)

	c.openPage(formatAddress("user", "cora"))
	c.clickControl("#open", "Refund…")
	c.reviewAction("stuck", "daily 700 tokens")
	c.confirmAction()
	c.assertText("#open", "")

	c.visitAddress(formatAddress("call", settledID))
	c.clickControl(".page-heading", "Correct…")
	c.fillInput("Output tokens", "50")
	// The served model's price, the further model and the searches still apply.
	c.reviewAction("counted twice", "Tokens 300 250", "Cost $1.031 $1.021")
	c.confirmAction()
	c.waitForText("#events", "correct counted twice operator")

	c.clickControl(".page-heading", "Correct…")
	c.clickControl("#action", "Void the call")
	c.reviewAction("outage", "Cost $1.021 $0.00", "daily 1,000 tokens")
	c.confirmAction()
	c.waitForText("h1", "refunded")
	c.assertChanges("cora", "refund operator stuck", "correct operator counted twice", "void operator outage")
}

func testAccounts(c *console) {
	c.openPage("#/accounts")
	c.clickControl(".page-heading", "Add an account…")
	c.fillInput("Account id", "alder")
	c.fillInput("Plan", "pro")
	c.reviewAction("signed up", "The account is created.", "Plan None pro")
	c.confirmAction()
	c.recordTokens("alder-member", 800_000, labels{"feature": "agent", "org": "alder", "model": "large"})
	c.clickControl("#accounts", "alder")
	c.waitForText("#limits", "$10.00 of $20.00 used")
	c.waitForText("#members", "alder-member $8.00")

	c.clickControl(".page-heading", "Change settings…")
	c.fillInput("Seats", "3")
	// A field that was not edited must not undo another operator's change.
	_, err := c.service.NewAdminClient(0).SetAccount(c.t.Context(), &rationv1.SetAccountRequest{Account: "alder", Plan: new("free")})
	c.requireNoError(err)
	c.reviewAction("upgrade", "Seats 1 3")
	c.confirmAction()
	c.waitForText("#settings", "Plan free Seats 3")

	c.clickControl(".page-heading", "Change settings…")
	c.fillInput("Maximum of included", "$12.50")
	c.reviewAction("contract", "Maximum of included Default $12.50")
	c.confirmAction()
	c.waitForText("#limits", "$2.50 left")
	c.waitForText("#changes", "“contract”")

	c.clickControl("header", "Margin")
	c.waitForText("#margin", "alder 1 Mar to 1 Apr $10.00 $0.00 $0.00 $10.00 $8.00 $2.00 (20%)")
	c.clickControl("#margin", "alder")
	c.clickControl("#settings", "Remove…")
	c.reviewAction("left", "Seats 3 1")
	c.confirmAction()
	c.waitForText("#settings", "It has none")
}

func testActionHappensOnce(c *console) {
	c.recordTokens("ona", 1, labels{"feature": "chat"})
	c.openPage(formatAddress("user", "ona"))

	// The second click of a double click on Review lands on Confirm, and more clicks come while the request is in progress.
	c.clickControl("#limits", "Grant…")
	c.fillInput("Amount", "10")
	c.fillInput("Reason", "clicked")
	c.clickControl("#action", "Review")
	c.waitForText(".effect", "1,010 tokens")
	c.Eval("document.querySelector('[name=confirm]').dispatchEvent(new MouseEvent('click', {detail: 2, bubbles: true}))")
	c.assertValue("harness.countRequests('grant')", "0")
	c.injectFault("grant", "hold response")
	c.clickControl("#action", "Confirm")()
	c.clickControl("#action", "Confirm")
	c.WaitForValue("harness.countHeldResponses()", "1")
	c.Eval("harness.releaseResponses()")
	c.waitForDialogToClose()
	c.assertValue("harness.countRequests('grant')", "1")

	// The grant is committed and its response is lost. A retry fails too, and then the page is reloaded.
	c.clickControl("#limits", "Grant…")
	c.fillInput("Amount", "1")
	c.reviewAction("retried", "1,011 tokens")
	c.fillInput("Amount", "100") // An edit withdraws Confirm.
	c.assertText("#action button", "Cancel | Review")
	c.reviewAction("retried", "1,110 tokens")
	c.injectFault("grant", "lose response")
	c.clickControl("#action", "Confirm")
	c.waitForText("#action", "Ration is unreachable.", "may have been made")
	c.injectFault("grant", "bad gateway")
	c.clickControl("#action", "Retry")
	c.waitForText("#action", "HTTP 502", "may have been made")
	c.RunActions(chromedp.Reload())
	c.clickControl("#limits", "Grant…")
	c.assertValue("harness.findInput('Amount').value + harness.findInput('Amount').matches(':disabled')", "100true")
	c.clickControl("#action", "Retry")
	c.waitForDialogToClose()
	c.waitForText("#limits", "1 of 1,110 tokens used")
	c.assertChanges("ona", "grant operator clicked", "grant operator retried")

	// The same grant, made again on purpose, is a new one.
	c.clickControl("#limits", "Grant…")
	c.fillInput("Amount", "100")
	c.reviewAction("retried")
	c.confirmAction()
	c.waitForText("#limits", "1 of 1,210 tokens used")
}

func testErrorKeepsInput(c *console) {
	reservationID := c.reserveTokens("erin", 1, labels{"feature": "chat"}).GetReservationId()
	c.openPage(formatAddress("user", "erin"))
	assertFailure := func(expectedError, expectedInput string) {
		c.t.Helper()
		c.waitForText("#action .error", expectedError)
		c.assertValue("[...document.querySelectorAll('#action input:not([type=radio])')].map(input => input.value).join()", expectedInput)
	}
	c.clickControl("#limits", "Grant…")
	c.fillInput("Amount", "1,000")
	c.TypeKeys("\r")
	assertFailure("“Amount (tokens)” must be a whole number with no comma", "1,000,")
	c.fillInput("Amount", "0")
	c.fillInput("Reason", "  ")
	c.TypeKeys("\r")
	assertFailure("“Reason” is required.", "0,  ")
	c.fillInput("Reason", "kept")
	c.TypeKeys("\r")
	assertFailure("The review failed, and nothing was changed: amount", "0,kept")
	c.fillInput("Amount", "5")
	c.injectFault("grant dry_run", "lose request")
	c.TypeKeys("\r")
	assertFailure("Ration is unreachable.", "5,kept")

	// The key stops working, and a refresh asks for another.
	c.Eval("sessionStorage.setItem('ration-admin-key', 'revoked'), harness.advanceClock(5000)")
	c.waitForText("#sign-in .error", "does not know that key")
	c.assertText("#page", "")
	c.fillInput("Key", rationtest.AdminKey)
	c.TypeKeys("\r")
	c.waitForText("#limits", "daily")
	assertFailure("Ration is unreachable.", "5,kept")
	c.clickControl("#action", "Cancel")

	// The reservation is settled between the review and the confirmation.
	c.clickControl("#open", "Refund…")
	c.reviewAction("stuck")
	_, err := c.service.NewQuotaClient(0).Settle(c.t.Context(), &rationv1.SettleRequest{ReservationId: reservationID})
	c.requireNoError(err)
	c.clickControl("#action", "Confirm")
	assertFailure("Nothing was changed: ", "stuck")
	c.assertChanges("erin")
}

func testAmounts(c *console) {
	c.openPage("#/")
	for _, test := range []struct{ function, argument, unit, expected string }{
		{"parseAmount", "0.1", "usd", "100000000"},
		{"parseAmount", " $1_250.50 ", "usd", "1250500000000"},
		{"parseAmount", ".000000001", "usd", "1"},
		{"parseAmount", "9007199.254740993", "usd", "9007199254740993"}, // A float64 cannot hold this.
		{"parseAmount", "0.0000000001", "usd", "RangeError"},
		{"parseAmount", "1,5", "usd", "RangeError"},
		{"parseAmount", "$", "usd", "RangeError"},
		{"parseAmount", "-1", "usd", "RangeError"},
		{"parseAmount", "9223372037", "usd", "RangeError"},
		{"parseAmount", "1.5", "tokens", "RangeError"},
		{"parseAmount", "1e3", "tokens", "RangeError"},
		{"formatExactAmount", "9007199254740993", "usd", "$9,007,199.254740993"},
		{"formatAmount", "420000", "usd", "$0.00042"},
		{"formatAmount", "-2500000000", "usd", "-$2.50"},
		{"formatAmountInput", "1250000000000", "usd", "1250"},
	} {
		c.assertValue("import('./assets/core/format.js').then(format => "+formatCall("format."+test.function, test.argument, test.unit)+").catch(error => error.name)", test.expected)
	}
}
