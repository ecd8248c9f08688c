package provider

// observeGeminiEvent reads one chunk. The usage of a chunk is cumulative, and is final once the
// model has finished. No event marks the end of the stream.
func observeGeminiEvent(s *streamState, chunk jsonValue) (isUsageOnly bool) {
	hasUsage := false
	for key, value := range chunk.ForEach {
		switch key.Str {
		case "candidates":
			for _, candidate := range value.ForEach {
				s.observeCandidate(candidate)
			}
		case "promptFeedback":
			s.isComplete = s.isComplete || value.Get("blockReason").Str != ""
		case "modelVersion":
			setName(&s.model, value)
		case "usageMetadata":
			hasUsage = true
		case "error":
			if value.IsObject() {
				s.setError(value)
			}
		}
	}
	if hasUsage {
		r := &report{}
		r.readGeminiUsage(node{value: chunk, report: r})
		s.setReport(r)
		s.isReportFinal = s.isReportFinal && s.isComplete
	}
	return false
}

func (s *streamState) observeCandidate(candidate jsonValue) {
	for key, value := range candidate.ForEach {
		switch key.Str {
		case "content":
			deltaCount := s.output.deltaCount
			s.output.addGeminiContent(value)
			s.isReportFinal = s.isReportFinal && s.output.deltaCount == deltaCount
			for _, part := range value.Get("parts").ForEach {
				if result := part.Get("codeExecutionResult"); result.Exists() {
					s.addToolResult(result)
				}
			}
		case "groundingMetadata":
			s.grounding.addMetadata(node{value: value, report: &report{}})
		case "finishReason":
			s.isComplete = s.isComplete || value.Str != ""
		}
	}
}
