package httpapi_test

import (
	"encoding/base64"
	"fmt"
	"testing"

	"github.com/ration/ration/internal/testing/rationtest"
)

func TestAccountsCreditAndCorrections(t *testing.T) {
	c := newCallerClient(t, rationtest.Start(t, `
account: org
limits:
  included: {per: org, unit: usd, window: billing month, plans: {pro: 20}, markup: 25%, visible: true}
  cost: {per: user, unit: usd, window: day, max: 21}`))
	admin := c.withKey(rationtest.AdminKey)
	const counter = `"counter": {"limit": "included", "labels": {"org": "acme"}}`

	admin.post("/v1/admin/set_account", `{"account": "acme", "plan": "pro", "billing_anchor": "2026-01-31"}`).assertStatus(200, "changed=true")
	admin.post("/v1/admin/get_account", `{"account": "acme"}`).assertStatus(200, "account.windows.0.end=2026-03-31T00:00:00Z")
	admin.post("/v1/admin/grant", `{`+counter+`, "amount": 10000000000, "never_expires": true, "request_id": "p1"}`).assertStatus(200, "limit.credits.0.id=p1")
	// The limit that counts the cost has less left, but the headers must have only the price.
	id := c.post("/v1/reserve", `{"user": "ann", "labels": {"org": "acme"}, "estimate": {"cost_nanousd": 20000000000}}`).
		assertStatus(200, "x-quota-window: billing month").getField("reservation_id")
	c.post("/v1/settle", fmt.Sprintf(`{"reservation_id": %q}`, id)).assertStatus(200)
	admin.post("/v1/admin/list_invoices", "").assertStatus(200, "invoices.0.price=25000000000", "invoices.0.credit=5000000000")
	admin.post("/v1/admin/correct", fmt.Sprintf(`{"reservation_id": %q, "void": true, "reason": "empty"}`, id)).assertStatus(200, "reservation.corrected=true")
	admin.post("/v1/admin/revoke", `{`+counter+`, "id": "p1"}`).assertStatus(200, "revoked=10000000000")
	admin.post("/v1/admin/list_usage", `{"account": "acme"}`).assertStatus(200, "counters.0.unused_allowance=20000000000")

	importCSV := func(csv string) testResponse {
		return admin.post("/v1/admin/import_accounts", fmt.Sprintf(`{"csv": %q}`, base64.StdEncoding.EncodeToString([]byte(csv))))
	}
	importCSV("account,plan\nglobex,plus\n").assertError(400, "INVALID_CSV", "line 2, column 2")
	importCSV("account,plan\nglobex,pro\n").assertStatus(200)
	admin.post("/v1/admin/remove_account", `{"account": "acme"}`).assertStatus(200, "removed=true")
	admin.post("/v1/admin/list_accounts", "").assertStatus(200, "accounts.0.id=globex")
}
