package provider

import (
	"strings"

	"github.com/ration/ration/internal/pricing"
)

// readBedrockResponse reads a response of Converse, or the metadata event of ConverseStream. Its
// input excludes the cached tokens. It names a model only if a prompt router chose one.
func (r *report) readBedrockResponse(root node) {
	if metadata := root.getMember("metadata"); metadata.getMember("usage").isPresent() {
		root = metadata
	}
	model := findFirst(root.getMember("trace").getMember("promptRouter").getMember("invokedModelId"), root.getMember("modelId", "model")).parseName()
	if strings.HasPrefix(model, "arn:") {
		model = model[strings.LastIndexByte(model, '/')+1:]
	}
	r.main.model, r.serviceTier = model, root.getMember("serviceTier").getMember("type").parseName()

	usage := root.getMember("usage")
	r.requireFigures(usage, "inputTokens", "outputTokens")
	if anthropicCount := usage.getMember("cache_creation_input_tokens"); anthropicCount.isPresent() {
		anthropicCount.recordError("is a field of Anthropic's format, which InvokeModel returns: send the response as anthropic")
	}
	r.main.Tokens = [...]int64{
		pricing.Input:      usage.getMember("inputTokens").parseCount(),
		pricing.Output:     usage.getMember("outputTokens").parseCount(),
		pricing.CacheRead:  usage.getMember("cacheReadInputTokens", "cacheReadInputTokenCount").parseCount(),
		pricing.CacheWrite: usage.getMember("cacheWriteInputTokens", "cacheWriteInputTokenCount").parseCount(),
	}
	for detail := range usage.getMember("cacheDetails").listElements() {
		if count := detail.getMember("inputTokens").parseCount(); detail.getMember("ttl").value.Str == "1h" {
			r.main.addDetail("cache_write_1h", count)
		}
	}
	r.outputSize.addText(countPartBytes(root.value.Get("output.message.content")))
}
