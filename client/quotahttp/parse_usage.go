package quotahttp

import (
	"fmt"

	"github.com/ration/ration/client"
	"github.com/ration/ration/internal/provider"
)

// ParseUsage returns the usage in the JSON response of a model call that did not go through
// [Transport]. format is "openai", "anthropic", "gemini" or "bedrock".
//
// It reads the response as the server reads the API's fields of those names. But the response
// stays in this process, so it may have any size. One with no usage is an error, never zero.
func ParseUsage(format string, response []byte) (client.Usage, error) {
	switch format := provider.Format(format); format {
	case provider.OpenAI, provider.Anthropic, provider.Gemini, provider.Bedrock:
		usage, err := provider.ParseUsage(format, response)
		if err != nil {
			return client.Usage{}, fmt.Errorf("ration: %w", err)
		}
		return client.DecodeUsage(usage), nil
	}
	return client.Usage{}, fmt.Errorf("ration: format is %q: use openai, anthropic, gemini or bedrock", format)
}
