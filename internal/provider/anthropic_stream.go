package provider

import (
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/ration/ration/internal/pricing"
)

// anthropicUsageMembers are the members that readAnthropicUsage reads.
var anthropicUsageMembers = [...]string{
	"input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "cache_creation",
	"output_tokens_details", "server_tool_use", "service_tier", "speed", "iterations",
}

// anthropicStream holds the parts of a message that its usage depends on. The counts in a
// stream are cumulative, and an event omits those that it does not change.
type anthropicStream struct {
	usage     [len(anthropicUsageMembers)]string // the latest JSON of each member
	fallbacks []refusal
	stop      refusal
}

func observeMessagesEvent(s *streamState, event jsonValue) (isUsageOnly bool) {
	a := &s.anthropic
	switch event.Get("type").Str {
	case "message_start":
		setName(&s.model, event.Get("message.model"))
		a.mergeUsage(event.Get("message.usage"))
	case "content_block_start":
		switch block := event.Get("content_block"); block.Get("type").Str {
		case "fallback":
			setName(&s.model, block.Get("to.model"))
			if len(a.fallbacks) < pricing.MaxAdditionalModels {
				a.fallbacks = append(a.fallbacks, parseFallback(node{value: block, report: &report{}}))
			}
		case "server_tool_use", "mcp_tool_use":
			s.usesHostedTools = true
		case "web_search_tool_result":
			if s.addToolResult(block); block.Get("content").IsArray() { // A search that fails is free.
				s.toolCalls.addItem(itemWebSearch, 1)
			}
		default:
			if strings.HasSuffix(block.Get("type").Str, "_tool_result") {
				s.addToolResult(block)
			}
		}
	case "content_block_delta":
		delta := event.Get("delta")
		s.addDelta(len(delta.Get("text").Str) + len(delta.Get("partial_json").Str) + len(delta.Get("thinking").Str))
	case "message_delta":
		a.stop = parseRefusal("", node{value: event.Get("delta.stop_details"), report: &report{}})
		if usage := event.Get("usage"); usage.IsObject() {
			a.mergeUsage(usage)
			s.isReportFinal = true
		}
	case "message_stop":
		s.setComplete()
	case "error":
		s.setError(event.Get("error"))
	}
	return false
}

func (a *anthropicStream) mergeUsage(usage jsonValue) {
	for key, value := range usage.ForEach {
		if i := slices.Index(anthropicUsageMembers[:], key.Str); i >= 0 && value.Type != gjson.Null {
			a.usage[i] = strings.Clone(value.Raw)
		}
	}
}

func (a *anthropicStream) hasUsage() bool { return a.usage != [len(anthropicUsageMembers)]string{} }

func (a *anthropicStream) readReport(model string) *report {
	var members []string
	for i, value := range a.usage {
		if value != "" {
			members = append(members, `"`+anthropicUsageMembers[i]+`":`+value)
		}
	}
	r := &report{main: modelUsage{model: model}}
	r.readAnthropicUsage(node{gjson.Parse("{" + strings.Join(members, ",") + "}"), "usage", r}, a.fallbacks, a.stop)
	return r
}
