package provider

import (
	"hash/maphash"
	"strings"

	"github.com/ration/ration/internal/pricing"
)

// maxSearchQueries bounds the memory for the distinct queries of one response.
const maxSearchQueries = 1024

var querySeed = maphash.MakeSeed()

// grounding accumulates the searches of a response, whose chunks may repeat them.
type grounding struct {
	queryHashes map[uint64]bool
	usesMaps    bool
}

func (r *report) readGeminiResponse(root node) {
	var searches grounding
	for candidate := range root.getMember("candidates").listElements() {
		searches.addMetadata(candidate.getMember("groundingMetadata"))
		r.outputSize.addGeminiContent(candidate.value.Get("content"))
	}
	r.readGeminiUsage(root)
	searches.addItems(&r.main, r.main.model)
}

// readGeminiUsage reads counts in which the prompt includes the cached tokens, and excludes the
// tools' results. The candidates exclude the thoughts. Gemini omits a count of zero.
func (r *report) readGeminiUsage(root node) {
	r.main.model = strings.TrimPrefix(root.getMember("modelVersion", "model").parseName(), "models/")
	usage := root.getMember("usageMetadata")
	r.requireFigures(usage, "promptTokenCount", "candidatesTokenCount", "responseTokenCount", "thoughtsTokenCount", "totalTokenCount")
	r.serviceTier = parseGeminiTier(usage)

	prompt := usage.getMember("promptTokenCount")
	toolCount, thoughtCount := usage.getMember("toolUsePromptTokenCount").parseCount(), usage.getMember("thoughtsTokenCount").parseCount()
	promptCount, outputCount := prompt.parseCount(), usage.getMember("candidatesTokenCount", "responseTokenCount").parseCount()+thoughtCount
	remainder := max(usage.getMember("totalTokenCount").parseCount()-promptCount-toolCount-outputCount, 0)
	if prompt.isPresent() {
		outputCount += remainder
	} else {
		promptCount = remainder
	}
	m := &r.main
	m.setInclusiveInput(promptCount, usage.getMember("cachedContentTokenCount").parseCount(), 0)
	m.Tokens[pricing.Input] += toolCount
	m.Tokens[pricing.Output] = outputCount

	m.addDetail("reasoning", thoughtCount)
	promptCounts := sumModalities(usage.getMember("promptTokensDetails", "promptTokenDetails")) // Embeddings have the second name.
	toolCounts, cachedCounts := sumModalities(usage.getMember("toolUsePromptTokensDetails")), sumModalities(usage.getMember("cacheTokensDetails"))
	outputCounts := sumModalities(usage.getMember("candidatesTokensDetails", "responseTokensDetails"))
	for i, modality := range modalities {
		m.addInputModality(modality, promptCounts[i]+toolCounts[i], cachedCounts[i])
		m.addDetail(modality+"_output", outputCounts[i])
	}
}

// sumModalities returns the counts in a list of details, in the order of modalities.
func sumModalities(details node) (counts [len(modalities)]int64) {
	for detail := range details.listElements() {
		name, count := detail.getMember("modality").value.Str, detail.getMember("tokenCount").parseCount()
		if strings.EqualFold(name, "document") { // The pages of a document are billed as images.
			name = "image"
		}
		for i, modality := range modalities {
			if strings.EqualFold(name, modality) {
				counts[i] = min(counts[i]+count, pricing.MaxCount)
			}
		}
	}
	return counts
}

// parseGeminiTier converts Vertex's traffic types to the names of the Gemini API's tiers, so
// that ON_DEMAND_FLEX is "flex".
func parseGeminiTier(usage node) string {
	switch tier := strings.ToLower(usage.getMember("trafficType", "serviceTier").parseName()); {
	case strings.HasSuffix(tier, "unspecified") || len(tier) > maxNameBytes:
		return ""
	case tier == "on_demand":
		return "standard"
	default:
		return strings.TrimPrefix(tier, "on_demand_")
	}
}

func (g *grounding) addMetadata(metadata node) {
	for _, name := range [...]string{"webSearchQueries", "imageSearchQueries"} {
		for query := range metadata.getMember(name).listElements() {
			if query.value.Str != "" && len(g.queryHashes) < maxSearchQueries {
				if g.queryHashes == nil {
					g.queryHashes = map[uint64]bool{}
				}
				g.queryHashes[maphash.Comparable(querySeed, [...]string{name, query.value.Str})] = true
			}
		}
	}
	for chunk := range metadata.getMember("groundingChunks").listElements() {
		g.usesMaps = g.usesMaps || chunk.getMember("maps").isPresent()
	}
}

// addItems adds the billed searches. From Gemini 3 on, each distinct query that is not empty
// is billed. Earlier models are billed once for a prompt.
func (g *grounding) addItems(usage *modelUsage, model string) {
	queryCount := int64(len(g.queryHashes))
	if strings.HasPrefix(model, "gemini-1.") || strings.HasPrefix(model, "gemini-2.") {
		queryCount = min(queryCount, 1)
	}
	usage.addItem(itemWebSearch, queryCount)
	if g.usesMaps {
		usage.addItem(itemMapsSearch, 1)
	}
}

func (o *outputSize) addGeminiContent(content jsonValue) {
	for _, part := range content.Get("parts").ForEach {
		for key, value := range part.ForEach {
			switch key.Str {
			case "text":
				o.addText(len(value.Str))
			case "functionCall", "executableCode":
				o.addText(len(value.Raw))
			case "inlineData":
				if strings.HasPrefix(value.Get("mimeType").Str, "audio/") { // A stream has many short clips.
					o.addText(1)
				} else {
					o.addAttachment()
				}
			}
		}
	}
}
