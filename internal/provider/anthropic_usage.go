package provider

import (
	"cmp"

	"github.com/ration/ration/internal/pricing"
)

// A refusal is the end of one model's attempt at a message, by a safety classifier.
type refusal struct {
	model string
	// isFree is set if the attempt is not billed unless it had output. The usage reports its
	// tokens either way.
	isFree bool
}

// parseRefusal reads stop_details, or the trigger of a fallback block.
func parseRefusal(model string, details node) refusal {
	switch details.getMember("category").value.Str {
	case "", "cyber", "cryptanalysis", "general_harms":
		return refusal{model, details.getMember("type").value.Str == "refusal"}
	}
	return refusal{model: model}
}

// parseFallback reads a content block of the type "fallback".
func parseFallback(block node) refusal {
	return parseRefusal(block.getMember("from").getMember("model").parseName(), block.getMember("trigger"))
}

func (r *report) readAnthropicResponse(root node) {
	r.main.model = root.getMember("model").parseName()
	var fallbacks []refusal
	for block := range root.getMember("content").listElements() {
		if block.value.Get("type").Str == "fallback" {
			fallbacks = append(fallbacks, parseFallback(block))
		}
		r.outputSize.addText(len(block.value.Get("text").Str) + len(block.value.Get("thinking").Str) + len(block.value.Get("input").Raw))
	}
	r.readAnthropicUsage(root.getMember("usage"), fallbacks, parseRefusal("", root.getMember("stop_details")))
}

// readAnthropicUsage reads a usage object. fallbacks are the attempts before the last one, and
// stop is the zero value unless the last one was refused too.
func (r *report) readAnthropicUsage(usage node, fallbacks []refusal, stop refusal) {
	r.requireFigures(usage, "input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
	if details := usage.getMember("input_tokens_details"); details.getMember("cached_tokens").isPresent() {
		details.recordError("is a field of OpenAI's format, whose input includes it: send the response as openai")
	}
	if r.main.readAnthropicTokens(usage); stop.isFree && r.main.Tokens[pricing.Output] == 0 {
		r.main.Quantities = pricing.Quantities{}
	}
	// Fast mode has its own prices, and cannot be combined with another tier.
	if r.serviceTier = usage.getMember("service_tier").parseName(); usage.getMember("speed").value.Str == "fast" {
		r.serviceTier = "fast"
	}
	r.main.addItem(itemWebSearch, usage.getMember("server_tool_use").getMember("web_search_requests").parseCount())
	r.readIterations(usage.getMember("iterations"), fallbacks)
}

// readAnthropicTokens reads counts in which the input excludes the cached tokens.
func (m *modelUsage) readAnthropicTokens(usage node) {
	durations := usage.getMember("cache_creation")
	oneHourCount := durations.getMember("ephemeral_1h_input_tokens").parseCount()
	m.Tokens = [...]int64{
		pricing.Input:      usage.getMember("input_tokens").parseCount(),
		pricing.Output:     usage.getMember("output_tokens").parseCount(),
		pricing.CacheRead:  usage.getMember("cache_read_input_tokens").parseCount(),
		pricing.CacheWrite: max(usage.getMember("cache_creation_input_tokens").parseCount(), oneHourCount+durations.getMember("ephemeral_5m_input_tokens").parseCount()),
	}
	m.addDetail("cache_write_1h", oneHourCount)
	m.addDetail("reasoning", usage.getMember("output_tokens_details").getMember("thinking_tokens").parseCount())
}

// readIterations adds the iterations that the top-level counts exclude. Those counts cover
// only the messages of the model that answered, and not compactions, advisors, or the
// attempts of models that refused.
func (r *report) readIterations(iterations node, fallbacks []refusal) {
	hasFallback := false
	for iteration := range iterations.listElements() {
		if iteration.getMember("type").value.Str == "fallback_message" {
			hasFallback, r.main.model = true, cmp.Or(iteration.getMember("model").parseName(), r.main.model)
		}
	}
	attemptIndex, attemptModel := -1, ""
	for iteration := range iterations.listElements() {
		usage := modelUsage{model: iteration.getMember("model").parseName()}
		usage.readAnthropicTokens(iteration)
		switch iteration.getMember("type").value.Str {
		case "fallback_message":
			continue
		case "message":
			if !hasFallback || usage.model == r.main.model {
				continue
			}
			isFirstOfAttempt := attemptIndex < 0 || usage.model != attemptModel
			if isFirstOfAttempt {
				attemptIndex, attemptModel = attemptIndex+1, usage.model
			}
			if attemptIndex < len(fallbacks) {
				if isFirstOfAttempt && fallbacks[attemptIndex].isFree && usage.Tokens[pricing.Output] == 0 {
					continue
				}
				usage.model = cmp.Or(usage.model, fallbacks[attemptIndex].model)
			}
		}
		r.addModel(usage, iteration)
	}
}
