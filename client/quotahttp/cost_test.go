package quotahttp_test

import (
	"cmp"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/quotahttp"
)

// The tests in this file read the real service's ledger.

const pricedPolicy = `
limits:
  budget: {per: user, unit: usd, window: month, max: 10}
prices:
  m:
    input: 3
    output: 15
    cache_read: 0.3
    cache_write: 3.75
    cache_write_1h: 6
    audio_input: 32
    per_item: {web_search: 0.01}
    rules:
      - {input_tokens_above: 200_000, input: 6, output: 22.5}
      - {when: {service_tier: priority}, multiplier: 2}
      - {when: {service_tier: flex}, multiplier: 0.5}
  big: {input: 5, output: 25}
  painter: {per_item: {image: 0.04}}
  token-painter: {input: 5, output: 10, image_output: 40}
  voice: {per_item: {character: 0.000015}}
`

func formatEvents(events ...string) string {
	return "data: " + strings.Join(events, "\n\ndata: ") + "\n\n"
}

func TestCostOfACall(t *testing.T) {
	const (
		chat      = "/v1/chat/completions"
		responses = "/v1/responses"
		messages  = "/v1/messages"
		vertex    = "/v1/projects/p/locations/l/publishers"
		counts    = `"prompt_tokens":1000,"completion_tokens":100`
		usage     = `"usage":{"input_tokens":1000,"output_tokens":100}`
		gemini    = `{"candidates":[{"finishReason":"STOP"}],"usageMetadata":{"promptTokenCount":1000,"candidatesTokenCount":60,"thoughtsTokenCount":40}}`
	)
	blob := strings.Repeat("QUJD", 400_000)
	service, quota := startService(t, pricedPolicy)
	// The request is chatRequest if it is empty. The expected row is the model, the cost in
	// micro-dollars, and whether it is estimated.
	for name, c := range map[string]struct{ path, request, response, expected string }{
		"the rest of the total is output": {chat, "", `{"usage":{` + counts + `,"total_tokens":11100}}`, "m|154500|f"},
		"an advisor": {messages, "", `{"model":"m","usage":{"input_tokens":1000,"output_tokens":100,
			"iterations":[{"type":"advisor_message","model":"big","input_tokens":100000,"output_tokens":5000}]}}`, "m|629500|f"},
		"another model serves":       {chat, "", `{"model":"big","usage":{` + counts + `}}`, "big|7500|f"},
		"a router's cost":            {chat, "", `{"model":"other","usage":{` + counts + `,"cost":0.25}}`, "other|250000|f"},
		"a served model is unpriced": {chat, "", `{"model":"other","usage":{` + counts + `}}`, "other|4500|t"},
		"a long prompt":              {chat, "", `{"usage":{"prompt_tokens":300000,"completion_tokens":100}}`, "m|1802250|f"},
		"the priority tier":          {chat, "", `{"service_tier":"priority","usage":{` + counts + `}}`, "m|9000|f"},
		"the flex tier, streamed":    {responses, "", formatEvents(`{"type":"response.completed","response":{"service_tier":"flex",` + usage + `}}`), "m|2250|f"},
		"a tier that was not served": {chat, `{"model":"m","service_tier":"priority"}`, `{"service_tier":"default","usage":{` + counts + `}}`, "m|4500|f"},
		"one-hour cache writes": {
			messages, "", `{"usage":{"cache_creation_input_tokens":3000,"cache_creation":{"ephemeral_1h_input_tokens":1000}}}`, "m|13500|f",
		},
		"audio":                  {chat, "", `{"usage":{` + counts + `,"prompt_tokens_details":{"audio_tokens":500}}}`, "m|19000|f"},
		"Anthropic's searches":   {messages, "", `{"usage":{"input_tokens":1000,"server_tool_use":{"web_search_requests":2}}}`, "m|23000|f"},
		"OpenAI's searches":      {responses, "", `{"output":[{"type":"web_search_call"}],` + usage + `}`, "m|14500|f"},
		"num_cached_tokens":      {chat, "", `{"usage":{` + counts + `,"num_cached_tokens":1000}}`, "m|1800|f"},
		"top-level cache hits":   {chat, "", `{"usage":{` + counts + `,"cached_tokens":1000}}`, "m|1800|f"},
		"x_groq":                 {chat, "", formatEvents(`{"choices":[{}],"x_groq":{"usage":{`+counts+`}}}`, "[DONE]"), "m|4500|f"},
		"embeddings' total":      {"/v1/embeddings", "", `{"usage":{"total_tokens":1000}}`, "m|3000|f"},
		"zeros without output":   {chat, "", `{"choices":[{"message":{"content":""}}],"usage":{"prompt_tokens":0,"completion_tokens":0}}`, "m|0|f"},
		"zeros with output":      {chat, "", `{"choices":[{"message":{"content":"Twelve bytes"}}],"usage":{"total_tokens":0}}`, "m|69|t"},
		"no usage":               {chat, "", `{}`, "m|774|t"},
		"no usage in a stream":   {chat, "", chatDelta + formatEvents("[DONE]"), "m|774|t"},
		"a negative figure":      {chat, "", `{"usage":{"prompt_tokens":-5,"completion_tokens":1}}`, "m|774|t"},
		"an invalid served name": {chat, "", `{"model":"\u0000","usage":{` + counts + `}}`, "m|4500|t"},
		"a background stream is closed": {
			responses, `{"model":"m","background":true,"stream":true,"max_output_tokens":120000}`, formatEvents(`{"type":"response.created"}`), "m|1800054|t",
		},
		"a stream with tool results is interrupted": {messages, "", formatEvents( // 402,018 tokens in, 50 out and a search
			`{"type":"message_start","message":{"usage":{"input_tokens":2000}}}`,
			`{"type":"content_block_start","content_block":{"type":"web_search_tool_result","content":[{"encrypted_content":"`+blob+`"}]}}`), "m|2423233|t"},
		"a stream with hosted tools is interrupted": { // 16 tokens in and 50 out
			responses, `{"model":"m","max_output_tokens":50,"tools":[{"type":"mcp"}]}`, formatEvents(`{"type":"response.created"}`), "m|798|t",
		},
		"a generated image as input": { // 1,622 tokens in
			responses, `{"model":"m","max_output_tokens":0,"input":[{"type":"image_generation_call","result":"` + blob + `"}]}`, `{}`, "m|4869|t",
		},
		"max_tokens is 0":         {messages, `{"model":"m","max_tokens":0}`, `{}`, "m|21|t"},
		"a saved prompt":          {responses, `{"prompt":{"id":"p"}}`, `{"model":"big",` + usage + `}`, "big|7500|f"},
		"compaction":              {responses + "/compact", "", `{"object":"response.compaction",` + usage + `}`, "m|4500|f"},
		"Gemini":                  {"/v1beta/models/m:generateContent", "{}", gemini, "m|4500|f"},
		"Gemini on Vertex":        {vertex + "/google/models/m:streamGenerateContent?alt=sse", "{}", formatEvents(gemini), "m|4500|f"},
		"Gemini as an array":      {"/v1beta/models/m:streamGenerateContent", "{}", "[{}," + gemini + "]", "m|4500|f"},
		"Anthropic on Vertex":     {vertex + "/anthropic/models/big:rawPredict", `{"max_tokens":5}`, "{" + usage + "}", "big|7500|f"},
		"images priced by item":   {"/v1/images/generations", `{"model":"painter","n":3}`, `{"data":[{},{}]}`, "painter|80000|f"},
		"speech priced by length": {"/v1/audio/speech", `{"model":"voice","input":"Twelve bytes"}`, "ID3", "voice|180|f"},
		"images priced by token": {
			"/v1/images/generations", `{"model":"token-painter"}`,
			`{"usage":{"input_tokens":1000,"input_tokens_details":{"image_tokens":0},"output_tokens":100}}`, "token-painter|9000|f",
		},
	} {
		t.Run(name, func(t *testing.T) {
			base := newFakeProvider(http.StatusOK, c.response)
			if c.response == "ID3" {
				base = func(*http.Request) (*http.Response, error) {
					return newResponse(http.StatusOK, "audio/mpeg", strings.NewReader(c.response)), nil
				}
			}
			ctx := quotahttp.WithRequest(t.Context(), client.Request{User: name})
			resp, err := quotahttp.Transport(quota, base).
				RoundTrip(httptest.NewRequestWithContext(ctx, http.MethodPost, c.path, strings.NewReader(cmp.Or(c.request, chatRequest))))
			if err != nil {
				t.Fatal(err)
			}
			defer resp.Body.Close()
			if body, err := io.ReadAll(resp.Body); err != nil || string(body) != c.response {
				t.Errorf("the caller got %.200s and the error %v", body, err)
			}
			const query = "SELECT labels->>'model', (cost_usd * 1e6)::bigint, estimated FROM ration.ledger WHERE user_id = $1 AND state = 'settled' AND NOT unpriced"
			if got := service.Query(query, name); got != c.expected {
				t.Errorf("the ledger has %q, expected %q", got, c.expected)
			}
		})
	}
}

// The model of a saved prompt is unknown until it has answered, so its estimate has no cost.
func TestSavedPromptIsNotFree(t *testing.T) {
	service, quota := startService(t, pricedPolicy)
	callSavedPrompt := func(servedModel string) int {
		base := newFakeProvider(http.StatusOK, `{"model":"`+servedModel+`","usage":{"input_tokens":2000000}}`)
		resp, err := quotahttp.Transport(quota, base).
			RoundTrip(httptest.NewRequestWithContext(withAlice(t.Context()), http.MethodPost, "/v1/responses", strings.NewReader(`{"prompt":{"id":"p"}}`)))
		if err != nil {
			t.Fatal(err)
		}
		defer resp.Body.Close()
		return resp.StatusCode
	}
	if statuses := []int{callSavedPrompt("other"), callSavedPrompt("big"), callSavedPrompt("big")}; !slices.Equal(statuses, []int{200, 200, 429}) {
		t.Errorf("got the statuses %v, expected the last call to be denied", statuses)
	}
	service.AssertRows("SELECT cost_usd::int, unpriced FROM ration.ledger ORDER BY 1", "0|t", "10|f")
}

func TestReportsKeepTheirOwnPrices(t *testing.T) {
	service, quota := startService(t, pricedPolicy)
	identify := identifyAs(client.Request{User: "alice", Labels: map[string]string{"model": "m"}})
	serveRequest(quotahttp.Middleware(quota, identify)(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		details := &client.UsageDetails{ItemCounts: map[string]int64{"web_search": 1}}
		for _, usage := range []client.Usage{
			{InputTokens: 150_000},
			{InputTokens: 150_000}, // Together they would be a long prompt.
			{InputTokens: 1000, Model: "big"},
			{InputTokens: 1000, ServiceTier: "flex"},
			{Details: details},
			{Details: details},
		} {
			quotahttp.Report(r.Context(), usage)
		}
		clear(details.ItemCounts)
	})), newPostRequest())
	service.AssertRows("SELECT labels->>'model', (sum(cost_usd) * 1e6)::bigint FROM ration.ledger GROUP BY 1 ORDER BY 1", "big|5000", "m|921500")
}
