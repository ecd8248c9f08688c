package dashboard_test

import (
	"context"
	_ "embed"
	"encoding/json"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/ration/ration/e2e/internal/browser"
	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/rationtest"
)

const (
	desktopWidth, desktopHeight = 1360, 900
	phoneWidth, phoneHeight     = 360, 780
)

//go:embed testdata/harness.js
var harnessScript string

// console is a tab and the service that it shows.
type console struct {
	*browser.Page
	t       *testing.T
	service *rationtest.Service
}

type labels = map[string]string

// formatCall returns a call of a JavaScript function, with its arguments as JSON.
func formatCall(function string, arguments ...any) string {
	encoded, _ := json.Marshal(append([]any{}, arguments...))
	return fmt.Sprintf("%s(...%s)", function, encoded)
}

func formatAddress(page, id string) string { return "#/" + page + "?id=" + url.QueryEscape(id) }

func (c *console) getURL() string { return "http://" + c.service.Replicas[0].GetHTTPAddr() + "/" }

// loadDocument starts a new session with key, which may be empty, at address.
func (c *console) loadDocument(key, address string) {
	c.t.Helper()
	c.RunActions(chromedp.Navigate(c.getURL() + "?key=" + key + address))
}

// openPage shows address with the admin key. It reuses the document of an earlier test if it can.
func (c *console) openPage(address string) {
	c.t.Helper()
	if c.Eval(formatCall("harness.reset", c.getURL(), rationtest.AdminKey)) == "true" {
		c.visitAddress(address)
		return
	}
	c.loadDocument(rationtest.AdminKey, address)
	c.waitForPage()
}

// visitAddress navigates within the document, and waits for the page.
func (c *console) visitAddress(address string) {
	c.t.Helper()
	c.Eval(formatCall("navigation.navigate", address) + ".finished")
	c.waitForPage()
}

// waitForPage waits until the page that the address names is displayed, and no request is in progress.
func (c *console) waitForPage() {
	c.t.Helper()
	c.WaitForValue("harness.readText('#failure') || harness.isIdle() && document.querySelector('.page').dataset.address === location.hash", "true")
}

// waitForRefresh advances the page's clock by the interval between refreshes.
func (c *console) waitForRefresh() {
	c.t.Helper()
	c.waitForPage()
	c.Eval("harness.advanceClock(5000)")
	c.waitForPage()
}

func (c *console) readText(selector string) string {
	c.t.Helper()
	return c.Eval(formatCall("harness.readText", selector))
}

// waitForText waits until the visible elements that match selector contain each of expectedTexts.
func (c *console) waitForText(selector string, expectedTexts ...string) {
	c.t.Helper()
	for _, expected := range expectedTexts {
		c.WaitForValue(fmt.Sprintf("(text => %s || text)(%s)", formatCall("text.includes", expected), formatCall("harness.readText", selector)), "true")
	}
}

func (c *console) assertText(selector, expected string) {
	c.t.Helper()
	if got := c.readText(selector); got != expected {
		c.t.Errorf("%s has the text %q, expected %q", selector, got, expected)
	}
}

func (c *console) assertValue(expression, expected string) {
	c.t.Helper()
	if got := c.Eval(expression); got != expected {
		c.t.Errorf("%s\n got %q\nexpected %q", expression, got, expected)
	}
}

// clickControl clicks the first link, button or label within scope whose text starts with text, and
// returns a function that adds the second click of a double click.
func (c *console) clickControl(scope, text string) (clickAgain func()) {
	c.t.Helper()
	expression := formatCall("harness.locateControl", scope, text)
	c.WaitForValue(expression+" !== ''", "true")
	var point [2]float64
	c.requireNoError(json.Unmarshal([]byte(c.Eval(expression)), &point))
	c.ClickPoint(point[0], point[1], 1)
	return func() { c.ClickPoint(point[0], point[1], 2) }
}

// fillInput replaces the text of the open dialog's input whose label starts with label.
func (c *console) fillInput(label, text string) {
	c.t.Helper()
	c.WaitForValue(fmt.Sprintf("(input => (input.focus(), input.select(), true))(%s)", formatCall("harness.findInput", label)), "true")
	c.PasteText(text)
}

// setTimeInput sets an input of the type datetime-local, whose keys depend on the browser's locale.
func (c *console) setTimeInput(label, value string) {
	c.t.Helper()
	c.Eval(fmt.Sprintf("Object.assign(%s, {value: %q}).dispatchEvent(new Event('input', {bubbles: true}))", formatCall("harness.findInput", label), value))
}

// reviewAction gives a reason, and waits until the dialog's preview contains each of expectedEffects.
func (c *console) reviewAction(reason string, expectedEffects ...string) {
	c.t.Helper()
	c.fillInput("Reason", reason)
	c.clickControl("#action", "Review")
	c.WaitForValue("harness.readText('#action .error') || document.querySelector('#action form').dataset.state", "previewed")
	c.waitForText(".effect", expectedEffects...)
}

func (c *console) confirmAction() {
	c.t.Helper()
	c.clickControl("#action", "Confirm")
	c.waitForDialogToClose()
}

func (c *console) waitForDialogToClose() {
	c.t.Helper()
	c.WaitForValue("harness.readText('#action')", "")
	c.waitForPage()
}

// injectFault makes the next request for method fail in one of the ways that harness.js lists.
func (c *console) injectFault(method, fault string) {
	c.t.Helper()
	c.Eval(formatCall("harness.injectFault", method, fault))
}

func (c *console) requireNoError(err error) {
	c.t.Helper()
	if err != nil {
		c.t.Fatal(err)
	}
}

func (c *console) recordTokens(user string, tokens int64, callLabels labels) {
	c.t.Helper()
	_, err := c.service.NewQuotaClient(0).Record(c.t.Context(), &rationv1.RecordRequest{User: user, Labels: callLabels, Usage: &rationv1.Usage{InputTokens: tokens}})
	c.requireNoError(err)
}

func (c *console) reserveTokens(user string, tokens int64, callLabels labels) *rationv1.ReserveResponse {
	c.t.Helper()
	response, err := c.service.NewQuotaClient(0).Reserve(c.t.Context(), &rationv1.ReserveRequest{User: user, Labels: callLabels, Estimate: &rationv1.Usage{InputTokens: tokens}})
	c.requireNoError(err)
	return response
}

// requireRefusal makes a call that must be refused, and waits until the refusal is stored.
func (c *console) requireRefusal(user string, tokens int64, callLabels labels) {
	c.t.Helper()
	if c.reserveTokens(user, tokens, callLabels).GetGranted() {
		c.t.Fatalf("a call of %q for %d tokens was granted, expected a refusal", user, tokens)
	}
	c.service.WaitUntil("the refusal is stored", func() bool {
		response, err := c.service.NewAdminClient(0).Explain(c.t.Context(), &rationv1.ExplainRequest{User: user})
		c.requireNoError(err)
		return len(response.GetRefusals()) > 0
	})
}

// pauseCalls pauses until the test ends.
func (c *console) pauseCalls(selector *rationv1.Selector) {
	c.t.Helper()
	admin := c.service.NewAdminClient(0)
	_, err := admin.Pause(c.t.Context(), &rationv1.PauseRequest{Selector: selector})
	c.requireNoError(err)
	c.t.Cleanup(func() { _, _ = admin.Resume(context.Background(), &rationv1.ResumeRequest{Selector: selector}) })
}

// assertChanges compares the kinds, actors and reasons of the changes that name user.
func (c *console) assertChanges(user string, expected ...string) {
	c.t.Helper()
	response, err := c.service.NewAdminClient(0).ListChanges(c.t.Context(), &rationv1.ListChangesRequest{Filter: &rationv1.ListChangesRequest_User{User: user}})
	c.requireNoError(err)
	var got []string
	for _, change := range response.GetChanges() {
		got = append(got, strings.Join([]string{change.GetKind(), change.GetActor(), change.GetReason()}, " "))
	}
	// The clock is stopped, so the changes have no order.
	if !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(expected))) {
		c.t.Errorf("the changes of %q are %q, expected %q", user, got, expected)
	}
}
