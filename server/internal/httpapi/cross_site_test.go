package httpapi_test

import (
	"testing"

	"github.com/ration/ration/internal/apikey"
	"github.com/ration/ration/internal/testing/rationtest"
	"github.com/ration/ration/server"
)

func TestKeylessServerRejectsCrossSiteRequests(t *testing.T) {
	s := rationtest.Start(t, threePerDayPolicy, func(c *server.Config) { c.Keys = apikey.AllowAll() })
	c := newCallerClient(t, s).withKey("")
	for _, host := range []string{"app.example", "localhost.example:7421", "127.0.0.1.example", "192.0.2.1:7421"} {
		c.post("/v1/admin/pause", "", "Host: "+host).assertError(403, "FOREIGN_HOST", "Host")
		c.get("/openapi.json", "Host: "+host).assertStatus(403)
	}
	for _, header := range []string{"Origin: https://app.example", "Origin: null", "Origin: http://127.0.0.1:1", "Sec-Fetch-Site: cross-site", "Sec-Fetch-Site: same-site"} {
		c.post("/v1/admin/pause", "", header).assertError(403, "CROSS_SITE", "origin")
	}
	c.get("/openapi.json", "Origin: https://app.example").assertStatus(403)

	for _, header := range []string{"Host: LocalHost:7421", "Host: [::1]:7421", "Host: 127.0.0.1", "Origin: " + c.url, "Sec-Fetch-Site: same-origin"} {
		c.post("/v1/admin/get_policy", "", header).assertStatus(200, "pauses=[]")
	}
}

func TestServerWithKeysAcceptsAnyHostButRejectsCrossSite(t *testing.T) {
	c := newCallerClient(t, rationtest.Start(t, threePerDayPolicy)).withKey(rationtest.AdminKey)
	c.post("/v1/admin/get_policy", "", "Host: ration.example").assertStatus(200)
	c.post("/v1/admin/pause", "", "Sec-Fetch-Site: cross-site").assertError(403, "CROSS_SITE", "origin")
}
