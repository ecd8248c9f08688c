package quotahttp_test

import (
	"fmt"

	"github.com/ration/ration/client/quotahttp"
)

func ExampleParseUsage() {
	response := []byte(`{"model": "large", "usage": {"prompt_tokens": 700, "completion_tokens": 50, "prompt_tokens_details": {"cached_tokens": 600}}}`)
	usage, err := quotahttp.ParseUsage("openai", response)
	fmt.Println(usage.Model, usage.InputTokens, usage.CacheReadTokens, usage.OutputTokens, err)

	_, err = quotahttp.ParseUsage("OpenAI", response)
	fmt.Println(err)
	// Output:
	// large 100 600 50 <nil>
	// ration: format is "OpenAI": use openai, anthropic, gemini or bedrock
}
