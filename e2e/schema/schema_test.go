// Package schema checks that the JSON Schema for editors agrees with the parser.
package schema

import (
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"go.yaml.in/yaml/v3"

	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/pricing"
)

func compileSchema(t *testing.T, pointer string) *jsonschema.Schema {
	t.Helper()
	schema, err := jsonschema.NewCompiler().Compile("../../docs/policy.schema.json#" + pointer)
	if err != nil {
		t.Fatal(err)
	}
	return schema
}

// assertValidatorsAgree fails the test unless the parser and schema both accept text or both
// reject it. It returns whether the parser accepts it.
func assertValidatorsAgree(t *testing.T, schema *jsonschema.Schema, text string) (isValid bool) {
	t.Helper()
	var document any
	if err := yaml.Unmarshal([]byte(unquotedDate.ReplaceAllString(text, `: "$1"`)), &document); err != nil {
		t.Fatalf("%s\n%v", text, err)
	}
	_, parserErr := policy.Parse("policy.yaml", []byte(text))
	if schemaErr := schema.Validate(document); (schemaErr == nil) != (parserErr == nil) {
		t.Errorf("%s\nparser error: %v\nschema error: %v", text, parserErr, schemaErr)
	}
	return parserErr == nil
}

// unquotedDate matches a value that is text to an editor, as in YAML 1.2, but a time.Time to the YAML library.
var unquotedDate = regexp.MustCompile(`: (\d{4}-\d\d-\d\d)\b`)

func TestPoliciesInTheDocsAreValid(t *testing.T) {
	schema := compileSchema(t, "")
	for _, page := range []string{"policy.md", "prices.md", "recipes.md"} {
		text, err := os.ReadFile("../../docs/" + page)
		if err != nil {
			t.Fatal(err)
		}
		blocks := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllStringSubmatch(string(text), -1)
		if len(blocks) == 0 {
			t.Errorf("%s has no policy", page)
		}
		for _, block := range blocks {
			if !assertValidatorsAgree(t, schema, block[1]) {
				t.Errorf("%s has an invalid policy:\n%s", page, block[1])
			}
		}
	}
}

// The parser's error lists every valid key if an unknown key is similar to none of them.
func TestSchemaAndParserHaveTheSameKeys(t *testing.T) {
	const inFlightLimit = "limits: {a: {unit: requests, window: in-flight, max: 1, %s: {zzzzzz: 1}}}"
	for pointer, text := range map[string]string{
		"":                                       "zzzzzz: 1",
		"/definitions/limit":                     "limits: {a: {zzzzzz: 1}}",
		"/definitions/limit/properties/share":    fmt.Sprintf(inFlightLimit, "share"),
		"/definitions/limit/properties/adaptive": fmt.Sprintf(inFlightLimit, "adaptive"),
		"/definitions/price":                     "{limits: {}, prices: {a: {zzzzzz: 1}}}",
		"/definitions/priceRule":                 "{limits: {}, prices: {a: {per_request: 1, rules: [{zzzzzz: 1}]}}}",
	} {
		_, err := policy.Parse("policy.yaml", []byte(text))
		_, advice, _ := strings.Cut(fmt.Sprint(err), ": use ")
		known := slices.DeleteFunc(regexp.MustCompile(`\w+`).FindAllString(advice, -1), func(word string) bool { return word == "or" })
		slices.Sort(known)
		schema := compileSchema(t, pointer)
		properties := maps.Clone(schema.Properties)
		for _, included := range schema.AllOf {
			if included.Ref != nil {
				maps.Copy(properties, included.Ref.Properties)
			}
		}
		if described := slices.Sorted(maps.Keys(properties)); !slices.Equal(described, known) {
			t.Errorf("at %q the schema has %v, the parser %v", pointer, described, known)
		}
	}
}

func TestEveryKeyOnEveryKindOfLimit(t *testing.T) {
	schema := compileSchema(t, "")
	windows := []string{
		"minute", "hour", "day", "week", "month", "first-use 1h30m", "rolling 7d", "refill 2 minutes",
		"in-flight", "request", "lifetime", "daily", "rolling", "rolling -1h", "day 1h",
	}
	maxima := []string{"max: 0", "max: 1.5", "max: -1", "max: unlimited", `max: "100_000"`, `max: "100,000"`, `max: "$5"`, "plans: {pro: 0.5}", "per: user"}
	others := []string{
		"plans: {pro: unlimited}", "plans: {pro-*: 1}", "per: [user, org]", "per: [org, org]",
		"when: {a: b*, c: [1, true]}", "when: {a: []}", "when: {a: }", "burst: 5", "burst: 0", "weights: {a: 0}", "weights: {a: -1}",
		"unless: {a: b*, c: [1, true]}", "unless: {a: []}", `when: {a: "!b"}`, `unless: {a: [b, "!c"]}`, `when: {"!a": b}`, `when: {a!: b}`,
		`when: {a: "^b"}`, `when: {a: "b-.*"}`, "when: {a: b4.*}", `plans: {"!free": 1}`,
		"shadow: true", "visible: maybe", "timezone: Asia/Tokyo", "timezone: Local", "reset_day: 31", "reset_day: 32",
		"alert_at: [1%, 100%]", "alert_at: 80%", "alert_at: [80]", "alert_at: [101%]",
		"share: {by: org, weights: {pro: 3}}", "share: {by: org, weights: {pro: 0}}", "share: {}",
		"adaptive: {min: 2, target_latency: 500ms}", "adaptive: {target_latency: 2}", "adaptive: {}, plans: {pro: 1}", "windw: day",
	}
	for _, keys := range others {
		maxima = append(maxima, "max: 9, "+keys)
	}
	countsByValidity := map[bool]int{}
	for _, unit := range []string{"requests", "tokens", "usd", "euros"} {
		for _, window := range windows {
			for _, keys := range maxima {
				countsByValidity[assertValidatorsAgree(t, schema, fmt.Sprintf("limits: {a: {unit: %s, window: %s, %s}}", unit, window, keys))]++
			}
		}
	}
	if countsByValidity[true] == 0 || countsByValidity[false] == 0 {
		t.Errorf("counts by validity are %v, expected both valid and invalid policies", countsByValidity)
	}
}

func TestPrices(t *testing.T) {
	schema := compileSchema(t, "")
	validityByKeys := map[string]bool{
		"input: 1, output: 0":                 true,
		"output: 1":                           false,
		"input: 0.000003, output: 1":          false,
		"input: 1, output: 1, audio: 1":       false,
		"input: 1, output: 1, multiplier: 2":  false,
		"per_item: {image: 0.04}":             true,
		"per_item: {image: -1}":               false,
		"per_request: 1, audio_input: 1":      false,
		"per_request: 1, per_item: {page: 1}": true,
	}
	for _, kind := range pricing.Kinds {
		validityByKeys["input: 1, output: 1, "+kind.Name+": 2"] = true
		validityByKeys["input: 1, output: 1, "+kind.Name+": -2"] = false
	}
	for rule, isValid := range map[string]bool{
		"effective_from: '2027-02-01', input: 2":       true,
		"effective_from: soon, input: 2":               false,
		"input_tokens_above: 200000, reasoning: 2":     true,
		"when: {service_tier: batch}, multiplier: 0.5": true,
		"when: {service_tier: batch}":                  false,
		"multiplier: 1001":                             false,
		"input: 2, rules: []":                          false,
	} {
		validityByKeys["input: 1, output: 1, rules: [{"+rule+"}]"] = isValid
	}
	for keys, expected := range validityByKeys {
		for _, block := range []string{"prices", "imported_prices"} {
			if actual := assertValidatorsAgree(t, schema, "limits: {}\n"+block+": {m: {"+keys+"}}"); actual != expected {
				t.Errorf("%s: valid is %v, expected %v", keys, actual, expected)
			}
		}
	}
}

func TestTopLevelKeys(t *testing.T) {
	schema := compileSchema(t, "")
	for keys, expected := range map[string]bool{
		"x-base: {anything: 1}":            true,
		"on_expiry: release":               true,
		"on_expiry: refund":                false,
		"require_labels: plan":             true,
		"require_labels: {plan: pro}":      false,
		"prices: {m-*: {input: 0.15}}":     false,
		"prices: {m: {per_request: $0.5}}": true,
		"prices: {m: {cache_read: 1}}":     false,
		"prices: {m: {input: unlimited}}":  false,
		"limit: {}":                        false,
	} {
		if actual := assertValidatorsAgree(t, schema, "limits: {}\n"+keys); actual != expected {
			t.Errorf("%s: valid is %v, expected %v", keys, actual, expected)
		}
	}
}
