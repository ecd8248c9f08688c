package provider_test

import (
	"errors"
	"fmt"
	"maps"
	"math/big"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/pricing"
	"github.com/ration/ration/internal/provider"
)

// formatUsage returns the fields of u that are set, such as "big flex in=20 out=9 [advisor in=5]".
func formatUsage(u *rationv1.Usage) string {
	fields := []string{u.GetModel(), u.GetServiceTier()}
	addCount := func(name string, count int64) {
		if count != 0 {
			fields = append(fields, fmt.Sprintf("%s=%d", name, count))
		}
	}
	addCount("in", u.GetInputTokens())
	addCount("out", u.GetOutputTokens())
	addCount("read", u.GetCacheReadTokens())
	addCount("write", u.GetCacheWriteTokens())
	for _, counts := range []map[string]int64{u.GetTokenDetails(), u.GetItemCounts()} {
		for _, name := range slices.Sorted(maps.Keys(counts)) {
			addCount(name, counts[name])
		}
	}
	for _, m := range u.GetAdditionalModels() {
		fields = append(fields, "["+formatUsage(convertModelUsage(m))+"]")
	}
	if u != nil && u.ProviderCostNanousd != nil {
		fields = append(fields, fmt.Sprintf("cost=%d", u.GetProviderCostNanousd()))
	}
	if u.GetEstimated() {
		fields = append(fields, "estimated")
	}
	return strings.Join(strings.Fields(strings.Join(fields, " ")), " ")
}

func convertModelUsage(m *rationv1.ModelUsage) *rationv1.Usage {
	return &rationv1.Usage{
		Model: m.GetModel(), InputTokens: m.GetInputTokens(), OutputTokens: m.GetOutputTokens(),
		CacheReadTokens: m.GetCacheReadTokens(), CacheWriteTokens: m.GetCacheWriteTokens(), TokenDetails: m.GetTokenDetails(),
	}
}

func formatOutcome(outcome provider.Outcome) string {
	switch {
	case outcome.Overloaded:
		return "refund overloaded"
	case outcome.Refund:
		return "refund"
	default:
		return formatUsage(outcome.Usage)
	}
}

func assertUsage(t *testing.T, usage *rationv1.Usage, expected string) {
	t.Helper()
	if got := formatUsage(usage); got != expected {
		t.Errorf("got the usage %q, expected %q", got, expected)
	}
}

// assertValidUsage checks the bounds that the server enforces.
func assertValidUsage(t *testing.T, usage *rationv1.Usage) {
	t.Helper()
	models := []*rationv1.Usage{usage}
	for _, m := range usage.GetAdditionalModels() {
		models = append(models, convertModelUsage(m))
	}
	_, err := proto.Marshal(usage)
	isValid := err == nil && len(models) <= 17 && usage.GetProviderCostNanousd() >= 0 && usage.GetProviderCostNanousd() <= pricing.MaxCostNanoUSD
	var tokenCount int64
	for _, u := range models {
		q := pricing.Quantities{
			Tokens:       [...]int64{u.GetInputTokens(), u.GetOutputTokens(), u.GetCacheReadTokens(), u.GetCacheWriteTokens()},
			TokenDetails: u.GetTokenDetails(),
		}
		for _, count := range slices.AppendSeq(q.Tokens[:], maps.Values(u.GetItemCounts())) {
			isValid = isValid && count >= 0 && count <= pricing.MaxCount
		}
		for _, name := range []string{u.GetModel(), u.GetServiceTier()} {
			isValid = isValid && len(name) <= 256 && !strings.Contains(name, "\x00")
		}
		isValid = isValid && q.CheckTokenDetails() == nil
		tokenCount += q.Tokens[0] + q.Tokens[1] + q.Tokens[2] + q.Tokens[3]
	}
	if !isValid || tokenCount > pricing.MaxCount {
		t.Errorf("Ration would reject %v", usage)
	}
}

const (
	fallbackUsage = `"usage":{"input_tokens":40,"output_tokens":6,"iterations":[{"type":"message","model":"a","input_tokens":50,"output_tokens":%d},
		{"type":"message","model":"b","input_tokens":15,"output_tokens":2},{"type":"fallback_message","model":"b","input_tokens":25,"output_tokens":4}]}`
	fallbackBlock = `"content":[{"type":"fallback","from":{"model":"a"},"to":{"model":"b"},"trigger":{"type":"refusal","category":%q}}]`
	searchQueries = `"candidates":[{"groundingMetadata":{"webSearchQueries":["a","","b","a"]}}],"usageMetadata":{"promptTokenCount":1}`
)

var usageCases = map[provider.Format]map[string]struct{ response, expected string }{
	provider.OpenAI: {
		"chat": {
			`{"model":"big","service_tier":"flex","choices":[{"usage":{"prompt_tokens":1}}],"usage":{"prompt_tokens":100,"completion_tokens":50,"total_tokens":150,
			"prompt_tokens_details":{"cached_tokens":60,"cache_write_tokens":10},"completion_tokens_details":{"reasoning_tokens":20}}}`,
			"big flex in=30 out=50 read=60 write=10 reasoning=20",
		},
		"audio, of which some must be cached": {
			`{"usage":{"prompt_tokens":100,"completion_tokens":50,"prompt_tokens_details":{"cached_tokens":60,"audio_tokens":70},"completion_tokens_details":{"audio_tokens":45}}}`,
			"in=40 out=50 read=60 audio_cache_read=30 audio_input=40 audio_output=45",
		},
		"more cached than input": {`{"usage":{"prompt_tokens":5,"prompt_tokens_details":{"cached_tokens":60}}}`, "read=5"},
		"reasoning only in the total": {
			`{"usage":{"prompt_tokens":10,"completion_tokens":1,"total_tokens":111,"completion_tokens_details":{"reasoning_tokens":100}}}`, "in=10 out=101 reasoning=100",
		},
		"Mistral":        {`{"usage":{"prompt_tokens":10,"num_cached_tokens":4,"prompt_tokens_details":null}}`, "in=6 read=4"},
		"DeepSeek":       {`{"usage":{"prompt_tokens":10,"prompt_cache_hit_tokens":4}}`, "in=6 read=4"},
		"top-level hits": {`{"usage":{"prompt_tokens":10,"cached_tokens":4,"prompt_tokens_details":{"cached_tokens":0}}}`, "in=6 read=4"},
		"a gateway":      {`{"usage":{"prompt_tokens":10,"cache_read_input_tokens":4,"cache_creation_input_tokens":5}}`, "in=1 read=4 write=5"},
		"Groq":           {`{"usage":null,"x_groq":{"usage":{"prompt_tokens":10,"completion_tokens":2}}}`, "in=10 out=2"},
		"only a total":   {`{"usage":{"total_tokens":8}}`, "in=8"},
		"whole decimals": {`{"usage":{"prompt_tokens":8.0,"completion_tokens":1e3}}`, "in=8 out=1000"},
		"OpenRouter":     {`{"usage":{"prompt_tokens":1,"cost":1.1165000000000002e-05,"server_tool_use":{"web_search_requests":2}}}`, "in=1 web_search=2 cost=11165"},
		"an own key":     {`{"usage":{"prompt_tokens":1,"cost":0.01,"is_byok":true,"cost_details":{"upstream_inference_cost":0.2}}}`, "in=1 cost=210000000"},
		"a free model":   {`{"usage":{"prompt_tokens":1,"cost":0}}`, "in=1 cost=0"},
		"Perplexity":     {`{"usage":{"prompt_tokens":1,"cost":{"total_cost":0.005}}}`, "in=1 cost=5000000"},
		"xAI": {
			`{"output":[{"type":"web_search_call"}],"usage":{"input_tokens":1,"cost_in_usd_ticks":2709000,"server_side_tool_usage_details":{"web_search_calls":2,"x_search_calls":3}}}`,
			"in=1 web_search=2 x_search=3 cost=270900",
		},
		"responses, in an event": {
			`{"type":"response.completed","response":{"model":"big","usage":{"input_tokens":100,"output_tokens":7,
			"input_tokens_details":{"cached_tokens":60,"cache_write_tokens":30,"cache_write_tokens_details":{"ttl_12h_tokens":20}}}}}`,
			"big in=10 out=7 read=60 write=30 cache_write_12h=20",
		},
		"tool calls": {
			`{"usage":{"input_tokens":1},"output":[{"type":"web_search_call","action":{"type":"search"}},{"type":"web_search_call","action":{"type":"open_page"}},
			{"type":"web_search_call","status":"failed"},{"type":"file_search_call"},{"type":"code_interpreter_call"},{"type":"image_generation_call"}]}`,
			"in=1 code_execution=1 file_search=1 image=1 web_search=1",
		},
		"tool usage": {
			`{"usage":{"input_tokens":1},"tools":[{"type":"image_generation","model":"painter"}],
			"output":[{"type":"web_search_call"},{"type":"image_generation_call","svg_usage":{"model":"author","input_tokens":3}}],
			"tool_usage":{"web_search":{"num_requests":0},"image_gen":{"input_tokens":30,"input_tokens_details":{"image_tokens":20},"output_tokens":9,
			"cached_tokens":8,"cached_tokens_details":{"cached_image_tokens":5}}}}`,
			"in=1 [author in=3] [painter in=22 out=9 read=8 image_cache_read=5 image_input=15 image_output=9]",
		},
		"an image with text": {
			`{"usage":{"input_tokens":30,"input_tokens_details":{"image_tokens":20},"output_tokens":9,"output_tokens_details":{"image_tokens":7,"text_tokens":2}}}`,
			"in=30 out=9 image_input=20 image_output=7",
		},
		"a transcript":         {`{"usage":{"type":"tokens","input_tokens":14,"input_token_details":{"audio_tokens":10},"output_tokens":5}}`, "in=14 out=5 audio_input=10"},
		"a duration":           {`{"usage":{"type":"duration","seconds":8.2}}`, "audio_second=9"},
		"zeros":                {`{"usage":{"prompt_tokens":0,"completion_tokens":0}}`, ""},
		"zeros despite output": {`{"choices":[{"message":{"content":"Twelve bytes"}}],"usage":{"total_tokens":0}}`, "out=3 estimated"},
	},
	provider.Anthropic: {
		"cache durations and tools": {
			`{"model":"big","usage":{"input_tokens":100,"cache_read_input_tokens":60,"cache_creation_input_tokens":30,"output_tokens":7,"service_tier":"batch",
			"cache_creation":{"ephemeral_5m_input_tokens":10,"ephemeral_1h_input_tokens":20},"output_tokens_details":{"thinking_tokens":5},
			"server_tool_use":{"web_search_requests":2,"web_fetch_requests":9}}}`,
			"big batch in=100 out=7 read=60 write=30 cache_write_1h=20 reasoning=5 web_search=2",
		},
		"fast mode": {`{"usage":{"input_tokens":1,"cache_read_input_tokens":null,"service_tier":"standard","speed":"fast"}}`, "fast in=1"},
		"iterations": {
			`{"model":"big","usage":{"input_tokens":100,"output_tokens":7,"iterations":[{"type":"compaction","input_tokens":1000,"output_tokens":30},
			{"type":"advisor_message","model":"advisor","cache_read_input_tokens":5},{"type":"message","model":"big","input_tokens":100,"output_tokens":7}]}}`,
			"big in=100 out=7 [in=1000 out=30] [advisor read=5]",
		},
		"too many iterations": {
			`{"usage":{"input_tokens":1,"iterations":[` + strings.Repeat(`{"type":"compaction","input_tokens":1},`, 19) + `{}]}}`,
			"in=1 [in=4]" + strings.Repeat(" [in=1]", 15),
		},
		"a fallback without content": {fmt.Sprintf("{"+fallbackUsage+"}", 0), "b in=40 out=6 [a in=50]"},
		"a billed fallback":          {fmt.Sprintf("{"+fallbackUsage+","+fallbackBlock+"}", 0, "bio"), "b in=40 out=6 [a in=50]"},
		"a free fallback":            {fmt.Sprintf("{"+fallbackUsage+","+fallbackBlock+"}", 0, "cyber"), "b in=40 out=6"},
		"a fallback after output":    {fmt.Sprintf("{"+fallbackUsage+","+fallbackBlock+"}", 3, "cyber"), "b in=40 out=6 [a in=50 out=3]"},
		"a free refusal":             {`{"stop_details":{"type":"refusal","category":"cyber"},"usage":{"input_tokens":9,"output_tokens":0}}`, ""},
		"an unknown refusal":         {`{"stop_details":{"type":"refusal","category":"new"},"usage":{"input_tokens":9,"output_tokens":0}}`, "in=9"},
	},
	provider.Gemini: {
		"thoughts, tools and modalities": {
			`{"modelVersion":"models/big","usageMetadata":{"promptTokenCount":100,"cachedContentTokenCount":40,"toolUsePromptTokenCount":10,"candidatesTokenCount":30,
			"thoughtsTokenCount":5,"totalTokenCount":145,"trafficType":"ON_DEMAND_FLEX",
			"promptTokensDetails":[{"modality":"AUDIO","tokenCount":50},{"modality":"DOCUMENT","tokenCount":7},{"modality":"IMAGE","tokenCount":1},{"modality":"TEXT"}],
			"cacheTokensDetails":[{"modality":"AUDIO","tokenCount":35}],"toolUsePromptTokensDetails":[{"modality":"VIDEO","tokenCount":6}],
			"candidatesTokensDetails":[{"modality":"IMAGE","tokenCount":25}]}}`,
			"big flex in=70 out=35 read=40 audio_cache_read=35 audio_input=15 image_input=8 image_output=25 reasoning=5 video_input=6",
		},
		"the Python SDK's names": {
			`{"model_version":"big","usage_metadata":{"prompt_token_count":9,"thoughts_token_count":null,"traffic_type":null,"service_tier":"priority"}}`, "big priority in=9",
		},
		"on demand":           {`{"usageMetadata":{"promptTokenCount":9,"totalTokenCount":12,"trafficType":"ON_DEMAND"}}`, "standard in=9 out=3"},
		"searches by query":   {`{"modelVersion":"gemini-3-pro",` + searchQueries + `}`, "gemini-3-pro in=1 web_search=2"},
		"searches by prompt":  {`{"modelVersion":"gemini-2.5-pro",` + searchQueries + `}`, "gemini-2.5-pro in=1 web_search=1"},
		"grounding with Maps": {`{"candidates":[{"groundingMetadata":{"groundingChunks":[{"maps":{}},{"maps":{}}]}}],"usageMetadata":{"totalTokenCount":1}}`, "in=1 maps_search=1"},
	},
	provider.Bedrock: {
		"Converse": {
			`{"serviceTier":{"type":"flex"},"trace":{"promptRouter":{"invokedModelId":"arn:aws:bedrock:us-east-1::foundation-model/big-v1:0"}},
			"usage":{"inputTokens":10,"outputTokens":7,"totalTokens":107,"cacheReadInputTokens":60,"cacheWriteInputTokens":30,
			"cacheDetails":[{"ttl":"1h","inputTokens":20},{"ttl":"5m","inputTokens":10}]}}`,
			"big-v1:0 flex in=10 out=7 read=60 write=30 cache_write_1h=20",
		},
		"ConverseStream":     {`{"metadata":{"usage":{"inputTokens":10,"outputTokens":7}}}`, "in=10 out=7"},
		"the Go SDK's names": {`{"Usage":{"InputTokens":10,"OutputTokens":7,"CacheReadInputTokens":null}}`, "in=10 out=7"},
	},
}

func TestParseUsage(t *testing.T) {
	for format, cases := range usageCases {
		for name, c := range cases {
			t.Run(string(format)+"/"+name, func(t *testing.T) {
				usage, err := provider.ParseUsage(format, []byte(c.response))
				if err != nil {
					t.Fatal(err)
				}
				assertUsage(t, usage, c.expected)
			})
		}
	}
}

func TestErrorNamesTheField(t *testing.T) {
	for _, c := range []struct{ response, expected string }{
		{`{"id":"1"}`, "openai.usage is missing"},
		{`[]`, "anthropic.usage is missing"},
		{`{"usage":{"inputTokens":1}}`, "gemini.usageMetadata is missing"},
		{`{"usage":null}`, "bedrock.usage is missing"},
		{`{"usage":{}}`, "openai.usage has no token counts"},
		{`{"usage":{"prompt_tokens":5}}`, "anthropic.usage has no token counts"},
		{`{"usageMetadata":{"trafficType":"ON_DEMAND"}}`, "gemini.usageMetadata has no token counts"},
		{`{"usage":{"prompt_tokens":2`, "openai.usage is not valid JSON"},
		{`{"usage":{"prompt_tokens":5,"completion_tokens":-1}}`, "openai.usage.completion_tokens is -1: it cannot be negative"},
		{`{"usage":{"prompt_tokens":5,"prompt_tokens_details":{"cached_tokens":0.5}}}`, "openai.usage.prompt_tokens_details.cached_tokens is 0.5: expected a whole"},
		{`{"usage":{"prompt_tokens":"5"}}`, "openai.usage.prompt_tokens is not a number"},
		{`{"usage":{"prompt_tokens":1e999}}`, "openai.usage.prompt_tokens is 1e999: expected at most 1000000000000"},
		{`{"usage":{"prompt_tokens":1e12,"completion_tokens":1}}`, "openai.usage has more than 10^12 tokens"},
		{`{"usage":{"prompt_tokens":5,"cost":-0.1}}`, "openai.usage.cost is -0.1"},
		{`{"model":7,"usage":{"prompt_tokens":5}}`, "openai.model is not a name"},
		{`{"usage":{"input_tokens":5,"cache_read_input_tokens":9}}`, "openai.usage.cache_read_input_tokens is a field of Anthropic's format"},
		{`{"usage":{"input_tokens":5,"input_tokens_details":{"cached_tokens":1}}}`, "anthropic.usage.input_tokens_details is a field of OpenAI's format"},
		{`{"usage":{"input_tokens":5,"iterations":[{},{"output_tokens":-2}]}}`, "anthropic.usage.iterations[1].output_tokens is -2"},
		{`{"usageMetadata":{"promptTokenCount":5,"promptTokensDetails":[{"tokenCount":-3}]}}`, "gemini.usageMetadata.promptTokensDetails[0].tokenCount is -3"},
		{`{"usage":{"inputTokens":1.5}}`, "bedrock.usage.inputTokens is 1.5"},
	} {
		format, _, _ := strings.Cut(c.expected, ".")
		usage, err := provider.ParseUsage(provider.Format(format), []byte(c.response))
		if _, isFieldError := errors.AsType[*provider.FieldError](err); !isFieldError || !strings.HasPrefix(err.Error(), c.expected) {
			t.Errorf("%s: got %v and the error %v, expected %q", c.response, usage, err, c.expected)
		}
	}
}

func TestCostIsExact(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		nanoUSD := random.Int64N(pricing.MaxCostNanoUSD) >> random.IntN(50)
		for _, text := range []string{big.NewRat(nanoUSD, 1e9).FloatString(9), fmt.Sprintf("%de-9", nanoUSD)} {
			usage, err := provider.ParseUsage(provider.OpenAI, []byte(`{"usage":{"prompt_tokens":1,"cost":`+text+`}}`))
			if err != nil || usage.GetProviderCostNanousd() != nanoUSD {
				t.Fatalf("%s dollars are %d nano-dollars, with the error %v", text, usage.GetProviderCostNanousd(), err)
			}
		}
	}
}

func TestParseOutcome(t *testing.T) {
	const estimate = "in=4 out=4096 estimated"
	for _, c := range []struct{ path, response, expected string }{
		{chatPath, `{"usage":null}`, estimate},
		{chatPath, `{"usage":{}}`, estimate},
		{chatPath, `<html>`, estimate},
		{chatPath, `{"usage":{"prompt_tokens":2`, estimate},
		{chatPath, `{"model":"big","usage":{"prompt_tokens":900,"completion_tokens":-1,"cached_tokens":800,"cost":0}}`, "big in=900 out=4096 estimated"},
		{chatPath, `{"choices":[{"message":{"content":"` + strings.Repeat("word", 5000) + `"}}]}`, "in=4 out=5000 estimated"},
		{chatPath, `{"choices":[{"message":{"content":"Twelve bytes"}}],"usage":{"prompt_tokens":20}}`, "in=20 out=3 estimated"},
		{chatPath, `{"usage":{"completion_tokens":9}}`, "in=4 out=9 estimated"},
		{responsesPath, `{"output":[{"content":[{"text":"Twelve bytes"}]}],"usage":{"total_tokens":0}}`, "in=4 out=3 estimated"},
		{messagesPath, `{"content":[{"text":"Twelve bytes"}],"usage":{"input_tokens":0}}`, "in=4 out=3 estimated"},
		{geminiPath, `{"candidates":[{"content":{"parts":[{"inlineData":{}}]}}],"usageMetadata":{"totalTokenCount":0}}`, "in=4 out=1600 estimated"},
		{embeddingsPath, `{"data":[{}],"usage":{"prompt_tokens":0}}`, "in=4 estimated"},
		{responsesPath, `{"error":{"code":"server_error"},"usage":{"input_tokens":0}}`, "refund"},
		{responsesPath, `{"error":{"code":"server_error"},"usage":{"input_tokens":20}}`, "in=20"},
		{imagesPath, `{"data":[{},{}]}`, "image=2"},
		{imagesPath, `{"data":[{}],"usage":{"cost_in_usd_ticks":700000000}}`, "image=1 cost=70000000"},
		{imagesPath, `{}`, "image=1 estimated"},
		{transcriptionPath, `{"duration":61.5}`, "audio_second=62"},
		{transcriptionPath, `Plain text.`, "audio_second=1 estimated"},
	} {
		if got := formatOutcome(newCall(t, c.path, `{"model":"m"}`).ParseOutcome([]byte(c.response))); got != c.expected {
			t.Errorf("%.200s: got %q, expected %q", c.response, got, c.expected)
		}
	}
}

// largeResponses have one list, whose element replaces the %s.
var largeResponses = []struct {
	format            provider.Format
	response, element string
}{
	{provider.OpenAI, `{"output":[%s{}],"usage":{"input_tokens":1}}`, `{"type":"web_search_call","content":[{"text":"a\n"}]},`},
	{provider.Anthropic, `{"usage":{"input_tokens":1,"iterations":[%s{}]}}`, `{"type":"advisor_message","model":"a\u0062","input_tokens":1},`},
	{provider.Gemini, `{"candidates":[%s{}],"usageMetadata":{"promptTokenCount":1}}`, `{"groundingMetadata":{"webSearchQueries":["a\n"]}},`},
	{provider.Bedrock, `{"usage":{"inputTokens":1,"cacheDetails":[%s{}]}}`, `{"ttl":"1\u0068","inputTokens":1},`},
}

// Each visit of an element allocates, to unescape its string, so allocations count the visits.
func TestWorkIsLinear(t *testing.T) {
	for _, c := range largeResponses {
		countAllocations := func(elementCount int) float64 {
			response := fmt.Appendf(nil, c.response, strings.Repeat(c.element, elementCount))
			return testing.AllocsPerRun(1, func() {
				if _, err := provider.ParseUsage(c.format, response); err != nil {
					t.Fatal(err)
				}
			})
		}
		if small, large := countAllocations(200), countAllocations(2000); large > 11*small {
			t.Errorf("%s: %v allocations for 200 elements, and %v for 2,000", c.format, small, large)
		}
	}
}

func TestDeepNestingNeedsNoRecursion(t *testing.T) {
	nested := strings.Repeat("[", 1e6) + strings.Repeat("]", 1e6)
	if _, err := provider.ParseUsage(provider.OpenAI, []byte(`{"output":`+nested+`,"usage":{"input_tokens":1}}`)); err != nil {
		t.Error(err)
	}
}

func BenchmarkParseUsage(b *testing.B) {
	for _, c := range largeResponses {
		for _, elementCount := range []int{1, 1000, 100_000} {
			b.Run(fmt.Sprintf("%s/elements=%d", c.format, elementCount), func(b *testing.B) {
				response := fmt.Appendf(nil, c.response, strings.Repeat(c.element, elementCount))
				b.SetBytes(int64(len(response)))
				for b.Loop() {
					_, _ = provider.ParseUsage(c.format, response)
				}
			})
		}
	}
}

// Whatever a response contains, its usage is valid or is an error, and Transport's is valid.
func FuzzParseUsage(f *testing.F) {
	for _, cases := range usageCases {
		for _, c := range cases {
			f.Add([]byte(c.response))
		}
	}
	f.Fuzz(func(t *testing.T, response []byte) {
		for format := range usageCases {
			if usage, err := provider.ParseUsage(format, response); err == nil {
				assertValidUsage(t, usage)
			}
		}
		for _, path := range modelCallPaths {
			assertValidUsage(t, newCall(t, path, `{"model":"m"}`).ParseOutcome(response).Usage)
		}
	})
}
