package dashboard_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"

	"github.com/chromedp/chromedp"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/apikey"
	"github.com/ration/ration/internal/testing/rationtest"
	"github.com/ration/ration/server"
)

func allowAllKeys(config *server.Config) { config.Keys = apikey.AllowAll() }

func testSignIn(c *console) {
	c.recordTokens("sign-in-user", 5, labels{"feature": "chat"})
	c.loadDocument("", "#?user=sign-in-user") // The first release had this address.
	for key, expectedError := range map[string]string{"unknown": "does not know that key", rationtest.CallerKey: "That is a caller key", "clé": "only ASCII"} {
		c.fillInput("Key", key)
		c.TypeKeys("\r")
		c.waitForText("#sign-in .error", expectedError)
	}
	c.assertText("#page", "")

	c.fillInput("Key", rationtest.ViewerKey+" ")
	c.TypeKeys("\r")
	c.waitForText("#limits", "5 of 1,000 tokens used")
	c.waitForText("#identity", "analyst · viewer")
	c.assertValue("document.cookie + localStorage.length + document.querySelector('#sign-in input').value", "0")

	c.clickControl("header", "Sign out")
	c.waitForText("#sign-in", "Sign in to Ration")
	c.assertValue("sessionStorage.length", "0")
}

func testRoles(c *console) {
	c.reserveTokens("roles-user", 5, labels{"feature": "chat"})
	c.pauseCalls(&rationv1.Selector{User: "roles-user"})
	for key, expectedButtons := range map[string]string{
		rationtest.ViewerKey:  "",
		rationtest.BillingKey: "Grant… | Override… | Adjust… | Refund…",
		rationtest.AdminKey:   "Pause calls… | Pause user… | Resume… | Grant… | Override… | Adjust… | Refund…",
	} {
		c.loadDocument(key, formatAddress("user", "roles-user"))
		c.waitForPage()
		c.assertText("button[aria-haspopup]", expectedButtons)
	}
}

// Even a server with no keys must reject requests and framing from another site's page.
func testCrossSiteRequests(c *console) {
	c.service = rationtest.Start(c.t, sharedPolicy, allowAllKeys)
	otherSite := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "<!doctype html>") }))
	defer otherSite.Close()
	c.RunActions(chromedp.Navigate(otherSite.URL))
	c.Eval(fmt.Sprintf("fetch(%q, {method: 'POST', mode: 'no-cors', body: '{}'})", c.getURL()+"v1/admin/pause"))
	c.service.AssertRows("SELECT count(*) FROM ration.pauses", "0")

	response, err := http.Get(c.getURL())
	c.requireNoError(err)
	defer response.Body.Close()
	if policy := response.Header.Get("Content-Security-Policy"); !strings.Contains(policy, "frame-ancestors 'none'") || strings.Contains(policy, "unsafe") {
		c.t.Errorf("the Content-Security-Policy is %q, expected one that forbids framing and inline code", policy)
	}
}
