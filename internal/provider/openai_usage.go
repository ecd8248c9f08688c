package provider

import (
	"cmp"

	"github.com/ration/ration/internal/pricing"
)

const (
	xAITicksPerNanoUSD = 10
	// imageToolName is the model of the image tool's tokens, if the response does not name one.
	imageToolName = "image_generation"
)

// readOpenAIResponse reads a response of any OpenAI endpoint, or an event that contains one.
func (r *report) readOpenAIResponse(root node) {
	if response := root.getMember("response"); response.value.IsObject() {
		root = response
	}
	r.main.model, r.serviceTier = root.getMember("model").parseName(), root.getMember("service_tier").parseName()
	usage := findFirst(root.getMember("usage"), root.getMember("x_groq").getMember("usage"))
	for choice := range root.getMember("choices").listElements() {
		usage = findFirst(usage, choice.getMember("usage")) // Moonshot's streams have it here.
		r.outputSize.addText(countChatBytes(choice.getMember("message").value))
	}

	if seconds := usage.getMember("seconds"); seconds.isPresent() {
		r.requireFigures(usage, "seconds")
		r.main.addItem(itemAudioSecond, seconds.parseSeconds())
		return
	}
	r.requireFigures(usage, "prompt_tokens", "input_tokens", "completion_tokens", "output_tokens", "total_tokens")
	r.main.readOpenAITokens(usage)
	if root.getMember("type").value.Str == "speech.audio.done" {
		r.main.addDetail("audio_output", r.main.Tokens[pricing.Output])
	}
	r.readOpenAICost(usage)
	r.readOpenAITools(root, usage)
}

// readOpenAITokens reads counts in which the input includes the cached tokens. The later names
// in each list are those of compatible APIs.
func (m *modelUsage) readOpenAITokens(usage node) {
	input, output := usage.getMember("prompt_tokens", "input_tokens"), usage.getMember("completion_tokens", "output_tokens")
	inputDetails := usage.getMember("prompt_tokens_details", "input_tokens_details", "input_token_details")
	outputDetails := usage.getMember("completion_tokens_details", "output_tokens_details", "output_token_details")
	if anthropicCount := usage.getMember("cache_read_input_tokens", "cache_creation_input_tokens"); anthropicCount.isPresent() &&
		!usage.getMember("prompt_tokens").isPresent() && !inputDetails.isPresent() {
		anthropicCount.recordError("is a field of Anthropic's format, whose input excludes it: send the response as anthropic")
	}

	// xAI and Gemini count reasoning only in the total, and some embeddings have only a total.
	inputCount, outputCount := input.parseCount(), output.parseCount()
	remainder := max(usage.getMember("total_tokens").parseCount()-inputCount-outputCount, 0)
	if input.isPresent() {
		outputCount += remainder
	} else {
		inputCount = remainder
	}
	m.Tokens[pricing.Output] = outputCount
	m.setInclusiveInput(inputCount,
		cmp.Or(inputDetails.getMember("cached_tokens").parseCount(),
			usage.getMember("cached_tokens", "num_cached_tokens", "prompt_cache_hit_tokens", "cached_prompt_text_tokens", "cache_read_input_tokens").parseCount()),
		cmp.Or(inputDetails.getMember("cache_write_tokens", "cache_creation_tokens").parseCount(), usage.getMember("cache_creation_input_tokens").parseCount()))

	m.addDetail("cache_write_12h", inputDetails.getMember("cache_write_tokens_details").getMember("ttl_12h_tokens").parseCount())
	cachedDetails := findFirst(inputDetails.getMember("cached_tokens_details"), usage.getMember("cached_tokens_details"))
	for _, modality := range modalities {
		name := modality + "_tokens"
		m.addInputModality(modality, inputDetails.getMember(name).parseCount(), cachedDetails.getMember(name, "cached_"+name).parseCount())
		m.addDetail(modality+"_output", outputDetails.getMember(name).parseCount())
	}
	m.addDetail("reasoning", findFirst(outputDetails.getMember("reasoning_tokens"), usage.getMember("reasoning_tokens")).parseCount())
	// The Images API omits the output's details if all of it is an image.
	if !outputDetails.isPresent() && usage.getMember("input_tokens_details").getMember("image_tokens").isPresent() {
		m.addDetail("image_output", outputCount)
	}
}

// readOpenAICost reads the cost that OpenRouter, Perplexity, DeepInfra or xAI adds to the usage.
func (r *report) readOpenAICost(usage node) {
	dollars := usage.getMember("cost", "estimated_cost")
	if dollars.value.IsObject() {
		dollars = dollars.getMember("total_cost")
	}
	if dollars.isPresent() {
		cost := dollars.parseDollars()
		if usage.getMember("is_byok").value.Bool() { // The cost is then only OpenRouter's fee.
			cost += usage.getMember("cost_details").getMember("upstream_inference_cost").parseDollars()
		}
		r.costNanoUSD = new(min(cost, pricing.MaxCostNanoUSD))
	} else if ticks := usage.getMember("cost_in_usd_ticks"); ticks.isPresent() {
		r.costNanoUSD = new((int64(ticks.parseNumber(pricing.MaxCostNanoUSD)) + xAITicksPerNanoUSD/2) / xAITicksPerNanoUSD)
	}
}

// readOpenAITools reads the hosted tools' usage. It counts the calls in the output where the
// response has no figure for them.
func (r *report) readOpenAITools(root, usage node) {
	var calls modelUsage
	for item := range root.getMember("output").listElements() {
		calls.addBilledCall(item.value)
		r.outputSize.addText(countResponsesItemBytes(item.value))
		if svg := item.getMember("svg_usage"); svg.isPresent() {
			author := modelUsage{model: svg.getMember("model").parseName()}
			author.readOpenAITokens(svg)
			r.addModel(author, svg)
		}
	}

	tools, xAITools := root.getMember("tool_usage"), usage.getMember("server_side_tool_usage_details")
	if imageUsage := tools.getMember("image_gen"); imageUsage.isPresent() {
		image := modelUsage{model: imageToolName}
		image.readOpenAITokens(imageUsage)
		for tool := range root.getMember("tools").listElements() {
			if tool.getMember("type").value.Str == imageToolName {
				image.model = cmp.Or(tool.getMember("model").parseName(), imageToolName)
			}
		}
		if r.addModel(image, imageUsage); image.sumTokens() > 0 {
			delete(calls.ItemCounts, itemImage)
		}
	}
	r.main.addItem(itemImage, calls.ItemCounts[itemImage])

	addCalls := func(item string, figure node) {
		if figure.isPresent() {
			r.main.addItem(item, figure.parseCount())
		} else {
			r.main.addItem(item, calls.ItemCounts[item])
		}
	}
	addCalls(itemWebSearch, findFirst(tools.getMember("web_search").getMember("num_requests"), xAITools.getMember("web_search_calls"),
		usage.getMember("server_tool_use", "server_tool_use_details").getMember("web_search_requests"), usage.getMember("num_search_queries")))
	addCalls(itemFileSearch, xAITools.getMember("file_search_calls"))
	addCalls(itemCodeExecution, xAITools.getMember("code_interpreter_calls"))
	addCalls(itemXSearch, xAITools.getMember("x_search_calls"))
}

// addBilledCall counts an output item of the Responses API, if it is a call that has a fee.
func (m *modelUsage) addBilledCall(item jsonValue) {
	if item.Get("status").Str == "failed" {
		return
	}
	switch item.Get("type").Str {
	case "web_search_call":
		if action := item.Get("action.type").Str; action == "" || action == "search" { // Opening a page is free.
			m.addItem(itemWebSearch, 1)
		}
	case "file_search_call":
		m.addItem(itemFileSearch, 1)
	case "code_interpreter_call":
		m.addItem(itemCodeExecution, 1)
	case "image_generation_call":
		m.addItem(itemImage, 1)
	}
}

// countChatBytes returns the size of the text in a message or a delta of Chat Completions.
func countChatBytes(message jsonValue) (byteCount int) {
	for key, value := range message.ForEach {
		switch key.Str {
		case "role":
		case "tool_calls":
			for _, call := range value.ForEach {
				byteCount += len(call.Get("function.name").Str) + len(call.Get("function.arguments").Str) + len(call.Get("custom.input").Str)
			}
		case "function_call":
			byteCount += len(value.Get("name").Str) + len(value.Get("arguments").Str)
		case "audio":
			byteCount += len(value.Get("transcript").Str)
		default: // content, refusal, and the reasoning text of compatible servers
			byteCount += len(value.Str)
			if value.IsArray() {
				byteCount += countPartBytes(value)
			}
		}
	}
	return byteCount
}

func countResponsesItemBytes(item jsonValue) int {
	return countPartBytes(item.Get("content")) + countPartBytes(item.Get("summary")) + len(item.Get("arguments").Str) + len(item.Get("input").Str)
}

func countPartBytes(parts jsonValue) (byteCount int) {
	for _, part := range parts.ForEach {
		byteCount += len(part.Get("text").Str) + len(part.Get("refusal").Str)
	}
	return byteCount
}
