package provider

import (
	"strings"

	"github.com/tidwall/gjson"
)

func observeChatEvent(s *streamState, chunk jsonValue) (isUsageOnly bool) {
	var hasChoices, hasUsage bool
	for key, value := range chunk.ForEach {
		switch key.Str {
		case "model":
			setName(&s.model, value)
		case "service_tier":
			setName(&s.serviceTier, value)
		case "choices":
			for _, choice := range value.ForEach {
				hasChoices = hasChoices || choice.IsObject()
				for key, value := range choice.ForEach {
					if key.Str == "delta" {
						s.addDelta(countChatBytes(value))
					}
					hasUsage = hasUsage || key.Str == "usage" && value.IsObject()
				}
			}
		case "usage", "x_groq":
			hasUsage = hasUsage || value.IsObject()
		case "error":
			if value.Type != gjson.Null {
				s.setError(value)
			}
		}
	}
	if !hasUsage {
		return false
	}
	r := readResponse(OpenAI, chunk)
	s.setReport(r)
	return r.hasFigures && !hasChoices && !s.isFailed
}

func observeResponsesEvent(s *streamState, event jsonValue) (isUsageOnly bool) {
	switch kind := event.Get("type").Str; kind {
	case "response.created", "response.queued", "response.in_progress":
		setName(&s.model, event.Get("response.model"))
		setName(&s.serviceTier, event.Get("response.service_tier"))
	case "response.completed", "response.incomplete", "response.failed":
		s.setComplete()
		setName(&s.model, event.Get("response.model"))
		s.setReport(readResponse(OpenAI, event))
		if kind == "response.failed" {
			s.setError(event.Get("response.error"))
		}
	case "response.output_item.added", "response.output_item.done":
		if item := event.Get("item"); isHostedCall(item.Get("type").Str) {
			if s.usesHostedTools = true; kind == "response.output_item.done" {
				s.addToolResult(item)
				s.toolCalls.addBilledCall(item)
			}
		}
	case "response.audio.delta": // The length of base64 audio does not predict its tokens.
		s.addDelta(1)
	default:
		if strings.HasSuffix(kind, ".delta") {
			s.addDelta(len(event.Get("delta").Str))
		} else {
			s.observeOpenAIError(event)
		}
	}
	return false
}

// isHostedCall reports whether an output item of this type is the work of a hosted tool.
func isHostedCall(itemType string) bool {
	switch itemType {
	case "web_search_call", "x_search_call", "file_search_call", "code_interpreter_call", "image_generation_call",
		"mcp_call", "mcp_list_tools", "shell_call_output", "tool_search_output":
		return true
	}
	return false
}

// observeMediaEvent reads the streams of images, transcriptions and speech. Each result's last
// event has its own usage.
func observeMediaEvent(s *streamState, event jsonValue) (isUsageOnly bool) {
	switch event.Get("type").Str {
	case "image_generation.completed", "image_edit.completed", "transcript.text.done", "speech.audio.done":
		r := readResponse(OpenAI, event)
		if s.report != nil {
			r.main.addTokens(s.report.main)
		}
		s.hasMedia = true
		s.setReport(r)
		if s.pendingResultCount--; s.pendingResultCount > 0 {
			s.isReportFinal = false
		} else {
			s.setComplete()
		}
	default:
		s.observeOpenAIError(event)
		s.hasMedia = s.hasMedia || !s.isFailed
	}
	return false
}

// observeOpenAIError ignores an event that is not an error. An error's fields may be nested.
func (s *streamState) observeOpenAIError(event jsonValue) {
	if cause := event.Get("error"); cause.IsObject() {
		s.setError(cause)
	} else if event.Get("type").Str == "error" {
		s.setError(event)
	}
}
