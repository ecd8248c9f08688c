package accountcsv_test

import (
	"reflect"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/ration/ration/internal/account"
	"github.com/ration/ration/internal/accountcsv"
	"github.com/ration/ration/internal/policy"
)

const (
	policyYAML = `account: org
limits:
  member: {per: [org, user], unit: usd, window: billing month, plans: {free: 1, pro: 20}}
  budget: {unit: usd, window: month, max: 5}
`
	cleanCSV = `account,plan,seats,billing_anchor,timezone,max.member
müller,pro,1000,2026-03-05T14:02,Europe/Berlin,2.5
acme,clear,,,,clear
`
)

func readUpdates(text string) (updates []account.Update, err error) {
	p, err := policy.Parse("", []byte(policyYAML))
	if err != nil {
		return nil, err
	}
	file, err := accountcsv.Read(strings.NewReader(text), p, func(int64) error { return nil })
	if err != nil {
		return nil, err
	}
	defer file.Close()
	err = file.ReadBatches(func(batch []account.Update) error {
		updates = append(updates, batch...)
		return nil
	})
	return updates, err
}

func replaceInCleanCSV(pairs ...string) string {
	return strings.NewReplacer(pairs...).Replace(cleanCSV)
}

func TestSpreadsheetFormsGiveTheSameUpdates(t *testing.T) {
	expected := []account.Update{
		{ID: "acme", Plan: new(""), Maximums: map[string]*int64{"member": nil}},
		{
			ID: "müller", Plan: new("pro"), Seats: new(int64(1000)), Anchor: new(account.Anchor("2026-03-05T14:02:00")),
			Zone: new("Europe/Berlin"), Maximums: map[string]*int64{"member": new(int64(2.5e9))},
		},
	}
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(replaceInCleanCSV(",", "\t", "\n", "\r\n"))
	if err != nil {
		t.Fatal(err)
	}
	for name, text := range map[string]string{
		"clean":              cleanCSV,
		"BOM and CRLF":       "\ufeff" + replaceInCleanCSV("\n", "\r\n"),
		"carriage returns":   replaceInCleanCSV("\n", "\r"),
		"UTF-16 with tabs":   utf16,
		"semicolons":         replaceInCleanCSV(",", ";", "2.5", "2,50"),
		"declared delimiter": "sep=;\n" + replaceInCleanCSV(",", ";"),
		"letter case":        replaceInCleanCSV("account", "Org", "billing_anchor", "Billing Anchor", "max.member", "MAX MEMBER", "pro", "Pro", "Berlin", "berlin"),
		"padding":            "\n" + replaceInCleanCSV(",", " , ", "\n", ",\n,,,,,,\n"),
		"formatted values":   replaceInCleanCSV("1000", `"1,000"`, "2.5", "$2.50", "2026-03-05T", "2026/3/5 "),
	} {
		if actual, err := readUpdates(text); err != nil || !reflect.DeepEqual(actual, expected) {
			t.Errorf("%s: got %+v, %v", name, actual, err)
		}
	}
}

func TestInvalidFilesNameTheLineAndColumn(t *testing.T) {
	for _, c := range [][2]string{
		{"", "line 1: the file is empty"},
		{"Customers\n" + cleanCSV, "line 1: the first line must be a header"},
		{replaceInCleanCSV("ü", "u\u0308"), "has a decomposed accent"},
		{replaceInCleanCSV("acme", "acme\u00a0inc"), "a no-break space"},
		{replaceInCleanCSV("seats", "seat"), "line 1, column 3 (seat): the column is unknown"},
		{replaceInCleanCSV("seats", "Plan"), "column 3 (Plan): column 2 has the same setting"},
		{replaceInCleanCSV("max.member", "max.membr"), "did you mean `member`?"},
		{replaceInCleanCSV("max.member", "max.budget"), "does not have `org` in `per`"},
		{"sep=,\n" + replaceInCleanCSV("pro", "gold"), "line 3, column 2 (plan): the policy has no plan `gold`"},
		{replaceInCleanCSV("ü", "\xfc"), "line 2, column 1 (account): the text is not UTF-8"},
		{replaceInCleanCSV("acme", "1.2E+11"), "line 3, column 1 (account): a spreadsheet has changed the id"},
		{replaceInCleanCSV("acme", ""), "line 3, column 1 (account): the id is empty"},
		{replaceInCleanCSV("acme", "müller"), `line 3, column 1 (account): "müller" is repeated from line 2`},
		{replaceInCleanCSV("1000", "0"), "line 2, column 3 (seats): seats is 0"},
		{replaceInCleanCSV("1000", "1.000"), "column 3 (seats): `1.000` is not a whole number"},
		{replaceInCleanCSV("1000", "1,000"), "line 2: the header has 6 cells, and this row has 7"},
		{replaceInCleanCSV("2.5", `"1,000"`), "could have a thousands separator"},
		{replaceInCleanCSV(",", ";", "2.5", "1.000"), "could have a thousands separator"},
		{replaceInCleanCSV("2.5", "1.23457E+08"), "rounded by a spreadsheet"},
		{replaceInCleanCSV("2026-03-05T", "3/5/2026 "), "line 2, column 4 (billing_anchor)"},
		{replaceInCleanCSV("Europe/", ""), "did you mean `Europe/Berlin`?"},
		{replaceInCleanCSV("clear,,,,clear", "pro"), "line 3: the header has 6 cells, and this row has 2"},
		{replaceInCleanCSV("pro", `"pro`), "line 2: cell 2 has a misplaced quote"},
		{cleanCSV + `"` + strings.Repeat("a\n", 100_000), "line 4: the row is longer than 64 KiB"},
		{cleanCSV + "Total,,1000,,,\n", "line 4, column 1 (account): \"Total\" is a row of totals"},
	} {
		if _, err := readUpdates(c[0]); err == nil || !strings.Contains(err.Error(), c[1]) {
			t.Errorf("got %v, expected %q", err, c[1])
		}
	}
}
