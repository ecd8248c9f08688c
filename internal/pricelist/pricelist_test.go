package pricelist_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/pricelist"
)

// convertModels converts a list whose only provider has models, which are JSON objects.
func convertModels(t *testing.T, models ...string) (pricelist.Result, *policy.Policy) {
	t.Helper()
	return convertList(t, `[{"id": "a", "models": [`+strings.Join(models, ",")+`]}]`, "a")
}

func convertList(t *testing.T, list string, providerIDs ...string) (pricelist.Result, *policy.Policy) {
	t.Helper()
	result, err := pricelist.Convert([]byte(list), providerIDs)
	requireNoError(t, err)
	p, err := policy.Parse("policy.yaml", []byte("limits: {}\n"+result.Block))
	requireNoError(t, err)
	return result, p
}

func formatModel(match, prices string) string {
	return fmt.Sprintf(`{"id": "m", "match": %s, "prices": %s}`, match, prices)
}

func formatModelWithInput(match string, dollars int) string {
	return formatModel(match, fmt.Sprintf(`{"input_mtok": %d}`, dollars))
}

// assertInputPrices checks the input price of each name in dollars, which is 0 if it has none.
func assertInputPrices(t *testing.T, p *policy.Policy, expectedByName map[string]int64) {
	t.Helper()
	for name, expected := range expectedByName {
		var actual int64
		if price := p.Prices.FindPrice(name); price != nil {
			actual = price.GetBase().Amounts["input"] / 1e9
		}
		if actual != expected {
			t.Errorf("%q has the input price %d, expected %d", name, actual, expected)
		}
	}
}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func assertErrorContains(t *testing.T, err error, expected string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), expected) {
		t.Errorf("the error is %v, expected %q", err, expected)
	}
}

func TestPricesAreConverted(t *testing.T) {
	for _, c := range []struct{ prices, expected string }{
		{`{}`, "{input: 0, output: 0}"},
		{`{"input_mtok": 2e-2, "cache_read_mtok": null}`, "{input: 0.02, output: 0}"},
		{`{"input_mtok": 0.18000000000000002, "output_mtok": 0.29999999999999999}`, "{input: 0.18, output: 0.3}"},
		{`{"requests_kcount": 12, "web_searches_kcount": 10, "input_mchars": 15}`, "{input: 0, output: 0, per_request: 0.012, per_item: {character: 0.000015, web_search: 0.01}}"},
		{`{"input_mtok": 1, "input_audio_mtok": 8}`, "{input: 1, output: 0, audio_input: 8, audio_cache_read: 8}"},
		{
			`{"input_mtok": {"base": 1, "tiers": [{"start": 200, "price": 3}, {"start": 100, "price": 2}]}, "output_mtok": {"base": 4, "tiers": [{"start": 200, "price": 5}]}}`,
			"{input: 1, output: 4, rules: [{input_tokens_above: 100, input: 2}, {input_tokens_above: 200, input: 3, output: 5}]}",
		},
		{
			// From the date, the tier and the prices of the cache and of reasoning no longer apply.
			`[{"prices": {"input_mtok": {"base": 2, "tiers": [{"start": 100, "price": 4}]}, "cache_read_mtok": 1, "output_mtok": 8, "output_reasoning_mtok": 9}},
			  {"constraint": {"start_date": "2027-03-01"}, "prices": {"input_mtok": 2, "output_mtok": {"base": 6, "tiers": [{"start": 500, "price": 7}]}}}]`,
			"{input: 2, output: 8, cache_read: 1, reasoning: 9, rules: [{input_tokens_above: 100, input: 4}, " +
				"{effective_from: 2027-03-01, input: 2, output: 6, cache_read: 2, reasoning: 6}, " +
				"{effective_from: 2027-03-01, input_tokens_above: 500, output: 7, reasoning: 7}]}",
		},
		{`[{"constraint": {"start_date": "2027-03-01"}, "prices": {"input_mtok": 2}}]`, "{input: 2, output: 0}"},
	} {
		_, p := convertModels(t, formatModel(`{"equals": "m"}`, c.prices))
		if actual := policy.FormatPrice(p.Prices.FindPrice("m")); actual != c.expected {
			t.Errorf("%s\nbecomes  %s\nexpected %s", c.prices, actual, c.expected)
		}
	}
}

func TestModelThatCannotBeExpressedIsListedAndHasNoPrice(t *testing.T) {
	for prices, expected := range map[string]string{
		`null`:                      "missing or null",
		`[]`:                        "is not an object",
		`{"input_mtok": null}`:      "not a number from 0 up",
		`{"requests_kcount": null}`: "missing or null",
		`{"output_mtok": 1}`:        "no input_mtok",
		`{"input_mtok": -1}`:        "not a number from 0 up",
		`{"input_mtok": "1"}`:       "not a number from 0 up",
		`{"input_mtok": 1e999999}`:  "not a number from 0 up",
		`{"input_mtok": 1e-12}`:     "out of the range",
		`{"input_mtok": 1e30}`:      "out of the range",
		`{"input_mtok": 0.00001}`:   "is below 0.001",
		`{"input_gpixels": 1}`:      `no key for the price "input_gpixels"`,

		`{"input_mtok": {"base": 1, "steps": []}}`:                    "is not a `base`",
		`[{"constraint": {"region": "eu"}, "prices": {}}]`:            "unknown constraint",
		`[{"constraint": {"start_time": "00:30:00Z"}, "prices": {}}]`: "time of day",
	} {
		result, p := convertModels(t, formatModel(`{"equals": "m"}`, prices), formatModelWithInput(`{"or": [{"equals": "m"}, {"equals": "n"}]}`, 1))
		assertInputPrices(t, p, map[string]int64{"m": 0, "n": 1})
		if len(result.Omissions) != 1 || !strings.Contains(result.Omissions[0], expected) {
			t.Errorf("%s: the omissions are %q, expected %q", prices, result.Omissions, expected)
		}
	}
}

func TestClausesBecomePatterns(t *testing.T) {
	result, p := convertModels(t,
		formatModelWithInput(`{"or": [{"equals": "Exact"}, {"starts_with": "pre"}, {"ends_with": "post"}, {"contains": "mid"}]}`, 1),
		formatModelWithInput(`{"or": [{"regex": "^a\\.1-\\d"}, {"regex": "^b-\\d{8}$"}, {"regex": "^c-\\d{4}-\\d{2}-\\d{2}$"}]}`, 2),
		formatModelWithInput(`{"or": [{"equals": "null"}, {"equals": "ft:x, #y"}, {"equals": "<<"}, {"equals": "1e3"}]}`, 3),
		formatModelWithInput(`{"or": [{"regex": "^d.e"}, {"and": [{"contains": "f"}, {"contains": "g"}]}, {"equals": "h*"}, {"near": "i"}, {"equals": "j\nk"}]}`, 4),
	)
	assertInputPrices(t, p, map[string]int64{
		"exact": 1, "exact-2": 0, "pre-1": 1, "1-pre": 0, "1-post": 1, "post-1": 0, "1-mid-1": 1,
		"a.1-7b": 2, "a.1-lite": 0, "b-20270131": 2, "b-mini": 0, "c-2027-01-31": 2,
		"null": 3, "ft:x, #y": 3, "<<": 3, "1e3": 3, "d.e": 0, "fg": 0, "h1": 0,
	})
	if len(result.Omissions) != 5 || result.ModelCount != 3 {
		t.Errorf("%d models, and the omissions %q; expected 3 and 5", result.ModelCount, result.Omissions)
	}
}

func TestEarlierProviderWinsAName(t *testing.T) {
	list := `[{"id": "reseller", "models": [` + formatModelWithInput(`{"or": [{"equals": "big-1"}, {"contains": "big-2"}, {"equals": "own"}]}`, 2) + `]},
		{"id": "openai", "models": [` + formatModelWithInput(`{"starts_with": "big"}`, 1) + `]}]`
	for ids, expected := range map[string]map[string]int64{
		"":                {"big-1": 1, "own": 0},
		"all":             {"big-1": 1, "big-2": 1, "big-2-x": 1, "us.big-2": 2, "own": 2},
		"Reseller openai": {"big-1": 2, "big-2": 2, "big-2-x": 2, "big-3": 1},
	} {
		_, p := convertList(t, list, strings.Fields(ids)...)
		assertInputPrices(t, p, expected)
	}
}

func TestUnreadableListIsAnError(t *testing.T) {
	for list, expected := range map[string]string{
		``:                              "is not the data.json",
		`<html>`:                        "is not the data.json",
		`{"a": {}}`:                     "is not the data.json",
		`[{"id": "a", "models": [`:      "is not the data.json",
		`[{"id": "b"}]`:                 `has no provider "a"`,
		`[{"id": "a", "models": [{}]}]`: "has no model",
	} {
		_, err := pricelist.Convert([]byte(list), []string{"a"})
		assertErrorContains(t, err, expected)
	}
}

func TestReadSource(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/list":
			_, _ = io.WriteString(w, "\ufeff[]")
		case "/large":
			_, _ = w.Write(make([]byte, 16<<20+1))
		case "/truncated":
			w.Header().Set("Content-Length", "3")
			_, _ = io.WriteString(w, "[]")
		case "/dropped":
			panic(http.ErrAbortHandler)
		default:
			http.NotFound(w, r)
		}
	}))
	defer server.Close()
	for _, source := range []string{server.URL + "/list", writeFile(t, "\xff\xfe[\x00]\x00")} {
		if list, err := pricelist.ReadSource(t.Context(), source); err != nil || string(list) != "[]" {
			t.Errorf("%s gives %q, %v, expected []", source, list, err)
		}
	}
	for path, expected := range map[string]string{"/large": "larger than 16 MiB", "/truncated": "unexpected EOF", "/dropped": "EOF", "/missing": "404"} {
		_, err := pricelist.ReadSource(t.Context(), server.URL+path+"?token=secret")
		if assertErrorContains(t, err, expected); strings.Contains(fmt.Sprint(err), "secret") {
			t.Errorf("the error repeats the address: %v", err)
		}
	}
}
