package provider

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/pricing"
)

// A Format is one provider's JSON. Its value is the name of its field in [rationv1.Usage].
type Format string

// The formats. OpenAI includes the APIs that are compatible with OpenAI's.
const (
	OpenAI    Format = "openai"
	Anthropic Format = "anthropic"
	Gemini    Format = "gemini"
	Bedrock   Format = "bedrock"
)

// The names of items, in Usage.item_counts and in a price's per_item.
const (
	itemWebSearch     = "web_search"
	itemFileSearch    = "file_search"
	itemXSearch       = "x_search"
	itemMapsSearch    = "maps_search"
	itemCodeExecution = "code_execution"
	itemImage         = "image"
	itemAudioSecond   = "audio_second"
	itemCharacter     = "character"
)

// A FieldError describes the member of a response that makes its usage unreadable.
type FieldError struct {
	Field   string // such as "usage.input_tokens"
	Problem string // continues the name of the field
}

func (e *FieldError) Error() string { return e.Field + " " + e.Problem }

// ParseUsage returns the usage in a provider's response, which may be reduced to its model,
// tier and usage members. If the response has no usage or has an invalid figure, the error is
// a [*FieldError] whose Field starts with format. The result shares no memory with response.
func ParseUsage(format Format, response []byte) (*rationv1.Usage, error) {
	r := readResponse(format, parseJSON(response))
	if r.err != nil {
		return nil, &FieldError{string(format) + "." + r.err.Field, r.err.Problem}
	}
	if r.isZero() && r.outputSize.byteCount > 0 {
		r.main.Tokens[pricing.Output], r.isEstimated = r.outputSize.estimateTokens(), true
	}
	return r.encodeUsage(), nil
}

// A report is the usage that one response states. Reading continues after an invalid figure,
// which counts as zero, so that the valid ones are still known.
type report struct {
	main             modelUsage
	additionalModels []modelUsage
	serviceTier      string
	costNanoUSD      *int64 // the provider's own figure
	isEstimated      bool

	hasFigures bool        // the response has at least one count, which may be zero
	err        *FieldError // the first problem
	outputSize outputSize  // the output in the response itself
}

type modelUsage struct {
	model string
	pricing.Quantities
}

func readResponse(format Format, response jsonValue) *report {
	r := &report{}
	root := node{value: response, report: r}
	switch format {
	case OpenAI:
		r.readOpenAIResponse(root)
	case Anthropic:
		r.readAnthropicResponse(root)
	case Gemini:
		r.readGeminiResponse(root)
	case Bedrock:
		r.readBedrockResponse(root)
	default:
		panic(fmt.Sprintf("provider: unknown format %q", format))
	}
	if r.sumTokens() > pricing.MaxCount {
		root.getMember("usage").recordError("has more than 10^12 tokens in all")
		r.main.Quantities, r.additionalModels = pricing.Quantities{}, nil
	}
	return r
}

// requireFigures records an error unless usage is a complete object, and one of the named
// members is present.
func (r *report) requireFigures(usage node, names ...string) {
	r.hasFigures = usage.getMember(names...).isPresent()
	switch {
	case !usage.isPresent():
		usage.recordError("is missing: send a response that has its usage")
	case !r.hasFigures:
		usage.recordError("has no token counts: expected " + names[0])
	case !json.Valid([]byte(usage.value.Raw)):
		usage.recordError("is not valid JSON")
	}
}

// addModel adds usage that is priced separately. Past pricing.MaxAdditionalModels it is merged with
// an earlier entry for its model.
func (r *report) addModel(usage modelUsage, source node) {
	if usage.sumTokens() == 0 {
		return
	}
	if len(r.additionalModels) < pricing.MaxAdditionalModels {
		r.additionalModels = append(r.additionalModels, usage)
	} else if i := slices.IndexFunc(r.additionalModels, func(m modelUsage) bool { return m.model == usage.model }); i >= 0 {
		r.additionalModels[i].addTokens(usage)
	} else {
		source.recordError(fmt.Sprintf("exceeds the limit of %d further models", pricing.MaxAdditionalModels))
	}
}

func (r *report) sumTokens() int64 {
	sum := r.main.sumTokens()
	for _, m := range r.additionalModels {
		sum += m.sumTokens()
	}
	return sum
}

// cloneReport returns a copy whose main model's usage can be changed.
func (r *report) cloneReport() *report {
	copied := *r
	copied.main.TokenDetails, copied.main.ItemCounts = maps.Clone(r.main.TokenDetails), maps.Clone(r.main.ItemCounts)
	return &copied
}

func (r *report) isZero() bool { return r.sumTokens() == 0 && len(r.main.ItemCounts) == 0 }

func (r *report) encodeUsage() *rationv1.Usage {
	tokens := r.main.Tokens
	usage := &rationv1.Usage{
		InputTokens: tokens[pricing.Input], OutputTokens: tokens[pricing.Output],
		CacheReadTokens: tokens[pricing.CacheRead], CacheWriteTokens: tokens[pricing.CacheWrite],
		TokenDetails: r.main.TokenDetails, ItemCounts: r.main.ItemCounts,
		Model: r.main.model, ServiceTier: r.serviceTier, ProviderCostNanousd: r.costNanoUSD, Estimated: r.isEstimated,
	}
	for _, m := range r.additionalModels {
		usage.AdditionalModels = append(usage.AdditionalModels, &rationv1.ModelUsage{
			InputTokens: m.Tokens[pricing.Input], OutputTokens: m.Tokens[pricing.Output],
			CacheReadTokens: m.Tokens[pricing.CacheRead], CacheWriteTokens: m.Tokens[pricing.CacheWrite],
			TokenDetails: m.TokenDetails, Model: m.model,
		})
	}
	return usage
}

func (m *modelUsage) sumInput() int64 {
	return m.Tokens[pricing.Input] + m.Tokens[pricing.CacheRead] + m.Tokens[pricing.CacheWrite]
}

func (m *modelUsage) sumTokens() int64 { return m.sumInput() + m.Tokens[pricing.Output] }

// setInclusiveInput sets the three input parts from a total that includes the cached tokens.
func (m *modelUsage) setInclusiveInput(total, cacheRead, cacheWrite int64) {
	cacheRead = min(cacheRead, total)
	cacheWrite = min(cacheWrite, total-cacheRead)
	m.Tokens[pricing.Input], m.Tokens[pricing.CacheRead], m.Tokens[pricing.CacheWrite] = total-cacheRead-cacheWrite, cacheRead, cacheWrite
}

// addDetail marks up to count tokens of a part as being of the named kind. It returns how
// many exceeded the part's unmarked tokens.
func (m *modelUsage) addDetail(name string, count int64) (excess int64) {
	kind, _ := pricing.FindKind(name)
	unmarked := m.Tokens[kind.Part]
	for _, other := range pricing.Kinds {
		if other.Part == kind.Part {
			unmarked -= m.TokenDetails[other.Name]
		}
	}
	addCount(&m.TokenDetails, name, min(count, unmarked))
	return max(count-unmarked, 0)
}

// modalities are the prefixes of the kinds of token that are not text.
var modalities = [...]string{"audio", "image", "video"}

// addInputModality marks the input of one modality, of which cachedCount is known to be
// cached. Whatever exceeds the uncached input was cached too.
func (m *modelUsage) addInputModality(modality string, count, cachedCount int64) {
	if count > 0 || cachedCount > 0 {
		excess := m.addDetail(modality+"_input", max(count-cachedCount, 0))
		m.addDetail(modality+"_cache_read", cachedCount+excess)
	}
}

func (m *modelUsage) addItem(name string, count int64) { addCount(&m.ItemCounts, name, count) }

func (m *modelUsage) addTokens(other modelUsage) {
	for part, count := range other.Tokens {
		m.Tokens[part] = min(m.Tokens[part]+count, pricing.MaxCount)
	}
	for _, kind := range pricing.Kinds {
		m.addDetail(kind.Name, other.TokenDetails[kind.Name])
	}
}

// addCount stores no zero, and allocates the map on first use.
func addCount(counts *map[string]int64, name string, count int64) {
	if count <= 0 {
		return
	}
	if *counts == nil {
		*counts = map[string]int64{}
	}
	(*counts)[name] = min((*counts)[name]+count, pricing.MaxCount)
}

// findFirst returns the first of nodes that exists, or else the first.
func findFirst(nodes ...node) node {
	return nodes[max(slices.IndexFunc(nodes, node.isPresent), 0)]
}
