package httpapi_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/ration/ration/internal/testing/rationtest"
)

func TestProviderResponseAsTheUsage(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, "limits: {}\nprices: {large: {input: 3, output: 15}}")
	c := newCallerClient(t, s)
	newRecord := func(usage string) string { return `{"user": "ann", "usage": ` + usage + `}` }
	newResponse := func(textBytes int) string {
		return `{"anthropic": {"model": "large", "content": [{"type": "text", "text": "` + strings.Repeat("x", textBytes) +
			`"}], "stop_sequence": null, "usage": {"input_tokens": 744, "output_tokens": 53}}}`
	}
	c.post("/v1/record", newRecord(newResponse(2<<20))).assertError(http.StatusRequestEntityTooLarge, "BODY_TOO_LARGE", "send only the model, tier and usage members")
	c.post("/v1/record", newRecord(`{"anthropic": null}`)).assertError(http.StatusBadRequest, "INVALID_FIELD", "usage.anthropic is null")
	c.post("/v1/record", newRecord(newResponse(1_000_000))).assertStatus(http.StatusOK)
	c.post("/v1/record", newRecord(`{"tokens": 1, "openai": null}`)).assertStatus(http.StatusOK)
	s.AssertRows("SELECT tokens, cost_usd, details FROM (SELECT *, ration.dollars(cost_nanousd) AS cost_usd FROM ration.history) AS h ORDER BY 1",
		"1||", `797|0.003027|{"m":"large"}`)
}
