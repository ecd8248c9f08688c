package dashboard_test

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/rationtest"
	"github.com/ration/ration/internal/testing/testcluster"
)

// The printed commands must work on a server with keys and other ports, and under any policy.
func testFirstSteps(c *console) {
	binary, err := testcluster.BuildRation(c.t.Context(), c.t.TempDir())
	c.requireNoError(err)
	runPrintedCommands := func() {
		c.t.Helper()
		shell := exec.CommandContext(c.t.Context(), "bash", "-ec", c.Eval("[...document.querySelectorAll('#spend pre')].map(pre => pre.textContent).join('\\n')"))
		shell.Dir, shell.Stdin = c.t.TempDir(), strings.NewReader(rationtest.AdminKey+"\n")
		shell.Env = []string{"PATH=" + filepath.Dir(binary) + ":" + os.Getenv("PATH")}
		if output, err := shell.CombinedOutput(); err != nil {
			c.t.Fatalf("%s: %v\n%s", shell.Args[2], err, output)
		}
		c.waitForRefresh()
	}
	c.service = rationtest.Start(c.t, "")
	c.openPage("#/policy")
	c.clickControl("#page", "The overview says how to start")
	c.waitForText("#spend", "Start with a policy")
	c.checkView("no-policy")
	runPrintedCommands()
	c.waitForText("#spend", "No calls yet")

	c.service.ApplyPolicy(`
require_labels: [team, model]
limits:
  budget: {per: team, unit: usd, window: month, max: 5}
  seats: {per: user, unit: requests, window: day, plans: {pro: 50}, when: {plan: pro}}
prices:
  large: {input: 3, output: 15}`)
	c.waitForRefresh()
	runPrintedCommands()
	c.waitForText(".totals [aria-current]", "Spend $0.01")
	c.waitForText("#budgets", "seats by plan")

	c.clickControl("header", "Policy")
	c.waitForText("#policy", "require_labels: [team, model]")
	c.waitForText("h1", "Policy, version 2 in force")
	c.clickControl("#versions", "Compare with 2")
	c.waitForText("#policy", "Differences from version 1", "add limit budget")
	c.waitForText("#policy del", "max: 100000")
	c.clickControl("#versions", "Version 1")
	c.waitForText("h1", "Policy, version 1 not in force")
}

func testFreshness(c *console) {
	c.service = rationtest.Start(c.t, sharedPolicy, allowAllKeys)
	c.loadDocument("", "#/")
	c.waitForPage()
	c.assertText("#freshness", "Live")
	loadSlowly := func() {
		c.t.Helper()
		c.injectFault("get_overview", "hold response")
		c.Eval("harness.advanceClock(5000)")
		c.WaitForValue("harness.countHeldResponses()", "1")
		c.Eval("harness.advanceClock(5000)")
		c.assertValue("harness.readText('#freshness').startsWith('Updated')", "true")
		c.Eval("harness.releaseResponses()")
		c.waitForPage()
	}
	loadSlowly()
	loadSlowly()

	// After two slow responses the page refreshes rarely, to spare the database, and shows its age meanwhile.
	c.service.StopReplica(0)
	c.Eval("harness.advanceClock(55_000)")
	c.assertText("#freshness, #failure p", "Updated 60 seconds ago")
	c.clickControl("header", "Updated")
	c.waitForText("#failure", "Ration is unreachable. The figures below are out of date.")
	c.waitForText("#budgets", "daily")

	c.service.RestartReplica(0)
	c.Eval("harness.advanceClock(5000)")
	c.waitForText("#freshness", "Live")
	c.assertText("#failure p", "")
}

func testOverview(c *console) {
	c.service = rationtest.Start(c.t, `
limits:
  company: {unit: tokens, window: month, max: 100000, alert_at: [1%]}
  tenant-daily: {per: tenant, unit: tokens, window: day, max: 1000, alert_at: [100%]}
  user-daily: {per: user, unit: tokens, window: day, max: 1000}
  user-monthly: {per: user, unit: tokens, window: month, max: 1000}`)
	fireTenantAlert := func(index int) {
		c.service.AdvanceClock(time.Minute)
		c.recordTokens(fmt.Sprint("user-", index), 1000, labels{"tenant": fmt.Sprint("tenant-", index)})
	}
	for index := range 21 {
		fireTenantAlert(index)
	}
	c.requireRefusal("user-0", 1, labels{"tenant": "tenant-0"})
	c.openPage("#/")
	c.waitForText(".totals [aria-current]", "Tokens 21,000") // No model has a price.
	c.assertText(".totals .exhausted", "Refused calls 1")
	c.assertText("#refusals strong", "1 | 1 | 1")

	// The oldest alert is the company's. A refresh that adds an alert keeps the focus, and what is in view.
	c.waitForText("#alerts .alert-group", "company 1% for everyone")
	const readTopAlert = "(box => document.elementFromPoint(box.x + 30, box.y + 12).closest('li').firstChild.innerText)(tenantAlerts.getBoundingClientRect())"
	c.Eval(`new Promise(resolve => {
		window.tenantAlerts = document.querySelectorAll('.alerts')[1];
		tenantAlerts.focus();
		tenantAlerts.scrollTop = 150;
		requestAnimationFrame(() => requestAnimationFrame(resolve));
	})`)
	topAlert := c.Eval(readTopAlert)
	fireTenantAlert(21)
	c.waitForRefresh()
	c.waitForText("#alerts", "tenant tenant-21")
	c.assertValue("document.activeElement === tenantAlerts", "true")
	c.WaitForValue(readTopAlert, topAlert)

	c.service.SetTime(time.Date(2029, time.January, 10, 0, 0, 0, 0, time.UTC))
	c.waitForRefresh()
	c.waitForText("#spend", "Nothing was charged in this period")
	pruning, err := c.service.NewAdminClient(0).Prune(c.t.Context(), &rationv1.PruneRequest{Before: timestamppb.New(time.Date(2028, time.January, 1, 0, 0, 0, 0, time.UTC))})
	for err == nil {
		_, err = pruning.Recv()
	}
	if !errors.Is(err, io.EOF) {
		c.t.Fatal(err)
	}
	c.visitAddress("#?window=day&at=2026-03-10")
	c.waitForText("#page", "was pruned", "No figures are kept for this period")
}

func testUnpricedUsage(c *console) {
	c.recordTokens("una", 4321, labels{"feature": "agent", "org": "unlisted", "plan": "pro", "model": "brand-new"})
	c.openPage("#/")
	c.clickControl("#spenders", "usage that had no price")
	c.waitForText("#unpriced", "brand-new Its tokens 1 4,321")
}

func testAddresses(c *console) {
	c.recordTokens("ada", 1, labels{"model": "large"})
	c.loadDocument(rationtest.AdminKey, "#?at=2026-01")
	c.waitForText("h1", "January 2026")
	for _, test := range []struct{ address, expectedText string }{
		{"#?window=day&at=2026-03-09T23:30-05:00", "Tue, 10 March 2026"},
		{"#?at=2027-01", "Nothing was charged in this period"},
		{"#/constructor", "No such page"},
		{"#/call?id=x", "This page could not be loaded"},
		{"#?at=2026-02-30", "“at” of the address must be a month or a day"},
		{"#?window=week", "“window” of the address must be day or month"},
		{"#/policy?version=x", "“version” of the address must be the number"},
	} {
		c.Eval(formatCall("navigation.navigate", test.address) + ".finished")
		c.waitForText("main", test.expectedText)
	}

	// Back undoes each choice, restores the scroll position, and closes a dialog.
	c.SetViewport(desktopWidth, 400, "light")
	c.visitAddress("#/")
	c.clickControl(".chart", "Tue 10 Mar")
	c.waitForText("h1", "Tue, 10 March 2026")
	c.clickControl("#spenders", "model")
	c.waitForText("#spenders [aria-current]", "model")
	c.clickControl("#budgets", "included")
	c.waitForText("h1", "included")
	c.WaitForValue("scrollY", "0")
	c.clickControl("header", "Pause calls…")
	c.navigateBack()
	c.assertText("#action, #spenders [aria-current]", "model")
	c.assertValue("scrollY > 0", "true")
	c.navigateBack()
	c.navigateBack()
	c.assertText("h1, #spenders [aria-current]", "March 2026 UTC | user")

	// A slow response for one page does not replace the next page.
	c.injectFault("list_changes", "hold response")
	c.clickControl("header", "Changes")
	c.WaitForValue("harness.countHeldResponses()", "1")
	c.clickControl("header", "Policy")
	c.waitForText("h1", "Policy")
	c.Eval("harness.releaseResponses()")
	c.waitForPage()
}
