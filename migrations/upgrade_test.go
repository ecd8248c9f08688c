package migrations_test

import (
	"encoding/json/v2"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
)

// Labels of the calls in testdata/format1/generate.sh.
const (
	chatLabels      = `"feature":"chat","model":"large","tenant":"acme"`
	proLabels       = chatLabels + `,"plan":"Pro"`
	upperCaseLabels = `"feature":"models","model":"Vendor/Big"`
	lowerCaseLabels = `"feature":"models","model":"vendor/big"`
)

var documentedViews = []string{"usage", "ledger", "events", "daily_usage", "denials"}

func formatCall(user, labels string) string {
	return fmt.Sprintf(`"user":"%s","labels":{%s}`, user, labels)
}

func formatReserve(user, labels, requestID string, tokens int) string {
	return formatCall(user, labels) + fmt.Sprintf(`,"request_id":%q,"estimate":{"tokens":%d}`, requestID, tokens)
}

// upgradeFormat1 restores the dump, migrates it and starts a replica.
func upgradeFormat1(t *testing.T) *deployment {
	t.Helper()
	d := restoreFormat1(t)
	d.runCommand(0, "migrate")
	d.startReplica()
	return d
}

func (d *deployment) auditCounters() {
	d.t.Helper()
	d.runCommand(0, "audit")
}

// formatReservation returns the reservation_id member for a request id.
func (d *deployment) formatReservation(requestID string) string {
	d.t.Helper()
	return fmt.Sprintf(`"reservation_id":%q`, d.queryRows("SELECT reservation_id FROM ration.ledger WHERE request_id = '"+requestID+"'"))
}

func (d *deployment) settleTokens(requestID string, tokens int) {
	d.t.Helper()
	d.postCall(http.StatusOK, "settle", d.formatReservation(requestID)+fmt.Sprintf(`,"usage":{"tokens":%d}`, tokens))
}

// readRows returns the lines of a file in testdata/format1, if it exists.
func readRows(t *testing.T, path string) []string {
	t.Helper()
	content, err := os.ReadFile("testdata/format1/" + path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	requireNoError(t, err)
	return strings.Split(strings.TrimSuffix(string(content), "\n"), "\n")
}

// assertViewRows compares the columns that a view had in stored format 1 with the rows that
// c555791 showed, after removing each change that starts with - and adding each with +.
func (d *deployment) assertViewRows(view string, changes []string) {
	d.t.Helper()
	lines := readRows(d.t, "views/"+view+".txt")
	columns := strings.ReplaceAll(lines[0], "|", ", ")
	surplus := map[string]int{}
	for line := range strings.SplitSeq(d.queryRows("SELECT "+columns+" FROM ration."+view), "\n") {
		surplus[line]++
	}
	for _, line := range lines[1:] {
		surplus[line]--
	}
	for _, change := range changes {
		switch change[0] {
		case '+':
			surplus[change[1:]]--
		case '-':
			surplus[change[1:]]++
		}
	}
	for line, count := range surplus {
		if count != 0 {
			d.t.Errorf("ration.%s has %+d of the row %s", view, count, line)
		}
	}
}

// assertUpgradedViews expects the rows of c555791, with the intended changes in testdata/format1/changes.
func (d *deployment) assertUpgradedViews() {
	d.t.Helper()
	for _, view := range documentedViews {
		d.assertViewRows(view, readRows(d.t, "changes/"+view+".txt"))
	}
}

func TestUpgradeKeepsRowsOfViews(t *testing.T) {
	d := upgradeFormat1(t)
	d.assertUpgradedViews()
	d.auditCounters()
}

// A migration that dropped a view would lose its grants, or fail on the objects that depend on it.
func TestUpgradeKeepsOperatorsObjects(t *testing.T) {
	d := restoreFormat1(t)
	for _, view := range documentedViews {
		d.exec(fmt.Sprintf("CREATE VIEW public.%[1]s AS TABLE ration.%[1]s; GRANT SELECT ON ration.%[1]s TO PUBLIC", view))
	}
	// A migration cannot update a published table that has no replica identity.
	d.exec("CREATE PUBLICATION cdc FOR TABLE " + d.queryRows("SELECT string_agg('ration.' || tablename, ', ') FROM pg_tables WHERE schemaname = 'ration'"))
	d.runCommand(0, "migrate")
	for _, view := range documentedViews {
		d.assertRows(fmt.Sprintf("SELECT count(*) > 0, has_table_privilege('public', 'ration.%[1]s', 'SELECT') FROM public.%[1]s", view), "t|t")
	}
}

func TestUpgradeKeepsRequestIDsIdempotent(t *testing.T) {
	d := upgradeFormat1(t)
	const selectUsage = "SELECT * FROM ration.usage AS u ORDER BY u::text"
	expectedUsage := d.queryRows(selectUsage)

	for _, open := range []struct {
		user, labels, requestID string
		tokens                  int
	}{
		{"ann", chatLabels, "open", 100},
		{"ann", chatLabels, "019bb3ca-8a00-7000-8000-0123456789ab", 10},
		{"dave", upperCaseLabels, "open-upper-case", 40},
		{"grace", `"feature":"jobs"`, "open-job", 70},
	} {
		response := d.postCall(http.StatusOK, "reserve", formatReserve(open.user, open.labels, open.requestID, open.tokens))
		assertContains(t, response, d.formatReservation(open.requestID))
	}
	for requestID, tokens := range map[string]int{"settled": 100, "refunded": 100, "expired": 40} {
		assertContains(t, d.postCall(http.StatusBadRequest, "reserve", formatReserve("ann", chatLabels, requestID, tokens)), `"code":9`)
	}
	d.settleTokens("alerted", 1000)
	d.settleTokens("corrected", 25)
	d.postCall(http.StatusOK, "refund", d.formatReservation("refunded"))
	d.postCall(http.StatusOK, "record",
		formatCall("ann", chatLabels)+`,"request_id":"recorded","usage":{"tokens":11},"occurred_at":"2027-01-11T15:00:00Z"`)
	for _, command := range []string{
		"grant --limit credit --label tenant=acme --amount 5 --id invoice-2",
		"grant --limit user-model-day --user dave --label model=Vendor/Big --amount 50 --id model-bonus",
		"adjust --limit week --user ann --set-used 77 --id import",
	} {
		d.runCommand(0, strings.Fields(command)...)
	}

	d.assertViewRows("ledger", nil)
	d.assertRows("SELECT count(*) FROM ration.events WHERE kind IN ('grant', 'adjust')", "4")
	d.assertRows(selectUsage, expectedUsage)
	d.auditCounters()
}

func TestUpgradeKeepsOpenReservations(t *testing.T) {
	d := upgradeFormat1(t)
	d.settleTokens("open", 90)
	d.settleTokens("child", 15)
	d.settleTokens("open-upper-case", 30)
	d.settleTokens("open-job", 60)
	d.settleTokens("expired", 5)
	d.postCall(http.StatusOK, "refund", d.formatReservation("019bb3ca-8a00-7000-8000-0123456789ab"))
	d.postCall(http.StatusOK, "extend", d.formatReservation("extended")+`,"estimate":{"tokens":35}`)
	d.assertLimits(formatCall("ann", chatLabels), map[string]string{"day": "200+35/1500", "rolling": "211+35/10000"})
	d.auditCounters()

	d.setClock("2027-01-12T22:00:01Z")
	d.waitUntilTrue("SELECT count(*) = 0 FROM ration.ledger WHERE state = 'open'")
	d.assertRows(`
		SELECT request_id, state, tokens, cost_usd, requests FROM ration.ledger
		WHERE closed_at >= '2027-01-12T20:00Z' AND request_id NOT IN ('job', 'not-summed', 'zoned') ORDER BY request_id COLLATE "C"`,
		"019bb3ca-8a00-7000-8000-0123456789ab|refunded|0|0|0",
		"child|settled|15|0.000225|0",
		"expired|settled|5|0.000075|1",
		"extended|expired|35|0.000525|1",
		"open|settled|90|0.00135|1",
		"open-job|settled|60|0|1",
		"open-upper-case|settled|30|0|1",
		"open-zoned|expired|50|0|1",
		"parent|expired|0|0|1")
	d.assertRows("SELECT limit_name, subject, reserved FROM ration.usage WHERE reserved <> 0")
	d.assertRows(`
		SELECT limit_name, sum(used) FROM ration.usage
		WHERE limit_name IN ('caller-day', 'model-day', 'model-rolling', 'vancouver-day') GROUP BY 1 ORDER BY 1`,
		"caller-day|160", "model-day|331", "model-rolling|331", "vancouver-day|650")
	d.auditCounters()

	// A prune adds to the totals that c555791 carried over from the history that it pruned.
	d.setClock("2027-02-20T00:00Z")
	d.runCommand(0, "prune", "--before", "2027-02-10")
	d.assertRows("SELECT count(*) FROM ration.ledger", "0")
	d.assertRows("SELECT used, max FROM ration.usage WHERE limit_name = 'credit'", "0.03407835|15")
	d.auditCounters()
}

func TestUpgradeKeepsCountersOverridesAndPauses(t *testing.T) {
	d := upgradeFormat1(t)
	d.assertLimits(formatCall("ann", chatLabels), map[string]string{
		"minute": "0+140/10000", "hour": "0+140/10000", "day": "145+140/1500", "week": "77+140/10000",
		"month": "22003350+2400000/100000000000", "credit": "32503350+2400000/15000000000",
		"first-use": "156+140/10000", "rolling": "156+140/10000", "refill": "0+140/10000",
		"in-flight": "0+4/20", "questions": "3+3/50",
	})
	d.assertLimits(formatCall("carol", chatLabels), map[string]string{"day": "0+0/20"})
	d.assertLimits(formatCall(`zoë \"\n`, lowerCaseLabels), map[string]string{"user-model-day": "1+0/1000"})
	d.assertLimits(formatCall("frank", `"feature":"zoned"`), map[string]string{"vancouver-day": "600+50/1000"})
	for _, labels := range []string{upperCaseLabels, lowerCaseLabels} {
		d.assertLimits(formatCall("dave", labels), map[string]string{
			"model-day": "301+40/2000", "model-rolling": "301+40/1000", "user-model-day": "300+40/1050", "user-model-rolling": "300+40/3000",
		})
	}

	assertContains(t, d.postCall(http.StatusTooManyRequests, "reserve", formatReserve("bob", chatLabels, "new", 1)), "REASON_EXHAUSTED")
	for _, paused := range []string{formatCall("mallory", ""), formatCall("ann", `"tenant":"blocked"`)} {
		assertContains(t, d.postCall(http.StatusServiceUnavailable, "reserve", paused), "REASON_PAUSED")
	}
	d.runCommand(0, "resume", "--user", "mallory")
	d.postCall(http.StatusOK, "reserve", formatCall("mallory", ""))

	// Both of bob's alerts have fired, and do not fire again in the same window.
	d.postCall(http.StatusOK, "record", formatCall("bob", chatLabels)+`,"usage":{"tokens":1}`)
	d.assertRows("SELECT subject, threshold FROM ration.alerts ORDER BY 2", "bob|80", "bob|100")
	d.auditCounters()
}

func TestUpgradeSumsPendingChargesOnce(t *testing.T) {
	d := upgradeFormat1(t)
	const query = `"by":"user","window":"day","unit":"tokens"`
	waitUntil(t, "the last charge is summed", func() bool { return strings.Contains(d.postCall(http.StatusOK, "admin/top", query), "grace") })
	assertContains(t, d.postCall(http.StatusOK, "admin/top", query), `"tokens":"2206"`) // the day's sum in views/daily_usage.txt
}

// assertRanking expects the total and then "VALUE=TOKENS" for each spender.
func (d *deployment) assertRanking(by, window, day, expected string) {
	d.t.Helper()
	var top struct {
		Total    struct{ Tokens string }
		Spenders []struct {
			Value string
			Spend struct{ Tokens string }
		}
	}
	response := d.postCall(http.StatusOK, "admin/top", fmt.Sprintf(`"by":%q,"window":%q,"at":"%sT23:00:00Z","unit":"tokens","count":3`, by, window, day))
	requireNoError(d.t, json.Unmarshal([]byte(response), &top, json.MatchCaseInsensitiveNames(true)))
	actual := []string{top.Total.Tokens}
	for _, spender := range top.Spenders {
		actual = append(actual, spender.Value+"="+spender.Spend.Tokens)
	}
	if strings.Join(actual, " ") != expected {
		d.t.Errorf("top by %s for the %s of %s is %q, expected %q", by, window, day, actual, expected)
	}
}

// assertReportsHaveEveryCharge expects the charges of views/daily_usage.txt, and the 700 tokens that were pruned.
func (d *deployment) assertReportsHaveEveryCharge() {
	d.t.Helper()
	d.assertRanking("user", "day", "2027-01-02", "700 ann=700")
	d.assertRanking("user", "day", "2027-01-11", "311 ann=311")
	d.assertRanking("user", "day", "2027-01-12", "2206 bob=1000 frank=600 dave=300")
	d.assertRanking("user", "month", "2027-01-12", "3217 ann=1156 bob=1000 frank=600")
	d.assertRanking("tenant", "day", "2027-01-02", "700 acme=700")
	d.assertRanking("tenant", "day", "2027-01-12", "2206 acme=1205")
	d.assertRanking("feature", "month", "2027-01-12", "3217 chat=2216 zoned=600 models=301")
	assertContains(d.t, d.postCall(http.StatusOK, "admin/explain", `"user":"ann"`), `"total":{"requests":"6","tokens":"1156"`)
}

const selectTenantBill = "SELECT value, model, tokens FROM ration.monthly_label_usage WHERE label = 'tenant' ORDER BY tokens"

func TestUpgradeKeepsSumsOfPrunedHistory(t *testing.T) {
	d := upgradeFormat1(t)
	d.assertReportsHaveEveryCharge()
	d.assertRows(selectTenantBill, "acme|(unknown)|700", "acme|large|1516")
}

func TestUpgradeKeepsMonthlySumsAfterTheDailyOnesExpired(t *testing.T) {
	d := restoreFormat1(t)
	d.exec("DELETE FROM ration.spend_by_user; DELETE FROM ration.spend_by_value_day")
	d.runCommand(0, "migrate")
	d.startReplica()
	d.assertRanking("user", "month", "2027-01-12", "3217 ann=1156 bob=1000 frank=600")
	d.assertRanking("tenant", "month", "2027-01-12", "3217 acme=2216")
	d.assertUpgradedViews()
}

// The cut is in the day of the queued charges, and the online phase has not read the pruned event.
func TestUpgradeKeepsSumsOfHistoryPrunedAfterTheOnlinePhase(t *testing.T) {
	d := restoreFormat1(t)
	d.setClock("2027-01-12T19:15Z")
	d.exec("CREATE TABLE ration.rollup_queue ()") // makes the pause fail
	d.runCommand(1, "migrate")
	d.setClock("2027-01-12T20:00Z")
	d.exec(`DROP TABLE ration.rollup_queue;
		UPDATE ration.pruned SET before = '2027-01-12T19:45Z';
		DELETE FROM ration.history WHERE id IN (SELECT id FROM ration.history WHERE request_id = 'alerted')`)
	d.runCommand(0, "migrate")
	d.startReplica()
	d.assertReportsHaveEveryCharge()
	d.assertRows(selectTenantBill, "acme|large|516", "acme|(unknown)|1700")
}

func TestUpgradeKeepsMeaningOfStoredPolicy(t *testing.T) {
	d := upgradeFormat1(t)
	source, err := os.ReadFile("testdata/format1/policy.yaml")
	requireNoError(t, err)
	assertContains(t, d.runCommand(0, "policy", "show", "--version", "2"), string(source))
	assertContains(t, d.runCommand(0, "policy", "show", "--version", "1"), "l2000")

	// "!local" is a literal name, and plans that differ only in letter case stay distinct.
	d.postCall(http.StatusOK, "reserve", formatCall("ann", `"model":"local"`))
	d.postCall(http.StatusOK, "reserve", formatCall("ann", `"model":"remote"`))
	assertContains(t, d.postCall(http.StatusTooManyRequests, "reserve", formatCall("ann", `"model":"!local"`)), "not-local")
	d.assertLimits(formatCall("erin", proLabels), map[string]string{"day": "60+20/5000"})
	d.assertLimits(formatCall("erin", chatLabels+`,"plan":"pro"`), map[string]string{"day": "60+20/3000"})

	// A call without a caller label now counts under its key's name. Earlier holds stay on the shared counter.
	d.postCall(http.StatusOK, "reserve", formatReserve("grace", `"feature":"jobs"`, "new", 5))
	d.assertRows("SELECT subject, used, reserved FROM ration.usage WHERE limit_name = 'caller-day' ORDER BY 1", "|100|70", "backend|0|5")

	// The window that was under way still ends at midnight in Vancouver by the zone data of c555791.
	d.setClock("2027-01-13T07:59Z")
	d.waitUntilTrue("SELECT count(*) = 0 FROM ration.ledger WHERE state = 'open'")
	d.assertLimits(formatCall("frank", `"feature":"zoned"`), map[string]string{"vancouver-day": "650+0/1000"})
	d.setClock("2027-01-13T08:00Z")
	d.assertLimits(formatCall("frank", `"feature":"zoned"`), map[string]string{"vancouver-day": "0+0/1000"})
	d.auditCounters()
}

func TestUpgradeLoadsPolicyWithThousandsOfLimits(t *testing.T) {
	d := restoreFormat1(t)
	d.exec("DELETE FROM ration.policies WHERE version > 1")
	d.runCommand(0, "migrate")
	d.startReplica()
	assertContains(t, d.runCommand(0, "policy", "show"), "l2000")
	// The bound on the limits of one call holds for stored policies too, so none is enforced in part.
	assertContains(t, d.postCall(http.StatusBadRequest, "reserve", formatCall("ann", "")), "limits apply to this call")
}

func TestUpgradedSchemaEqualsNewSchema(t *testing.T) {
	d := restoreFormat1(t)
	d.runCommand(0, "migrate")
	d.runCommand(0, "migrate", "--schema", "created")
	describeSchema := func(schema string) []string {
		rows := d.queryRows(strings.ReplaceAll(`
			SELECT concat_ws(' ', table_name, column_name, data_type, is_nullable, column_default)
			FROM information_schema.columns WHERE table_schema = 'SCHEMA'
			UNION ALL SELECT indexdef FROM pg_indexes WHERE schemaname = 'SCHEMA'
			UNION ALL SELECT viewname || definition FROM pg_views WHERE schemaname = 'SCHEMA'
			UNION ALL SELECT proname FROM pg_proc WHERE pronamespace = 'SCHEMA'::regnamespace
			ORDER BY 1`, "SCHEMA", schema))
		return strings.Split(strings.ReplaceAll(rows, schema+".", ""), "\n")
	}
	upgraded, created := describeSchema("ration"), describeSchema("created")
	for _, line := range slices.Concat(upgraded, created) {
		if !slices.Contains(upgraded, line) || !slices.Contains(created, line) {
			t.Errorf("only one of the schemas has: %s", line)
		}
	}
}
