package provider

import (
	"bytes"
	"cmp"
	"strings"

	"github.com/ration/ration/internal/pricing"
)

// streamState accumulates the usage of a stream, so that it can be charged wherever it stops.
type streamState struct {
	model, serviceTier string
	report             *report // the provider's latest figures; nil before the first
	isReportFinal      bool    // they cover all the output received
	output             outputSize
	hasMedia           bool // part of an image, a transcript or a clip was received

	// These describe the hosted tools seen so far.
	usesHostedTools bool
	toolResults     inputSize
	toolCalls       modelUsage // only its items are set

	anthropic          anthropicStream
	grounding          grounding
	pendingResultCount int64 // the images, transcripts or clips that are not yet complete

	isComplete             bool // the model has finished
	isEnded                bool // no event follows
	isFailed, isOverloaded bool
}

// ObserveEvent accumulates the data of one event. It returns true for a usage event that
// only ParseCall asked for, which must not reach the caller.
func (c *Call) ObserveEvent(data []byte) (shouldHide bool) {
	if bytes.HasPrefix(data, []byte("[DONE]")) {
		c.stream.setComplete()
		return false
	}
	observe := c.endpoint.api.observeEvent
	return observe != nil && observe(&c.stream, parseJSON(data)) && c.hidesUsageEvent
}

// IsStreamEnded reports whether ObserveEvent has received the stream's last event.
func (c *Call) IsStreamEnded() bool { return c.stream.isEnded }

// GetStreamOutcome returns the outcome of the stream so far.
func (c *Call) GetStreamOutcome() Outcome {
	s := &c.stream
	r := s.buildReport()
	hasOutput := r.outputSize.byteCount > 0 || s.hasMedia || s.usesHostedTools
	switch isFinal := s.isReportFinal && (!r.isZero() || s.isComplete && !s.isFailed); {
	case isFinal:
		return c.completeReport(r)
	case s.isFailed && !hasOutput:
		return Outcome{Refund: true, Overloaded: s.isOverloaded}
	}

	// The stream has no final figures, so it is charged what was received.
	r.main.raiseTo(s.toolCalls)
	if r.main.sumInput() == 0 {
		r.main.Tokens[pricing.Input] = c.estimates[0].Tokens[pricing.Input]
	}
	r.main.Tokens[pricing.Input] += s.toolResults.estimateTokens()
	// In these cases what was received is not all that is billed.
	if r.err != nil || s.isComplete && !s.isFailed && !r.hasFigures || !c.endpoint.api.hasTextOutput ||
		c.request.isBackground || c.request.hasHostedTools || s.usesHostedTools {
		return c.raiseToEstimate(r)
	}
	r.main.raiseTo(newTokenUsage(0, r.outputSize.estimateTokens()))
	r.isEstimated, r.costNanoUSD = true, nil
	return c.newOutcome(r)
}

// buildReport returns the latest figures, with what the other events have said.
func (s *streamState) buildReport() *report {
	r := &report{}
	if s.anthropic.hasUsage() {
		r = s.anthropic.readReport(s.model)
	} else if s.report != nil {
		r = s.report.cloneReport()
	}
	r.main.model, r.serviceTier = cmp.Or(r.main.model, s.model), cmp.Or(r.serviceTier, s.serviceTier)
	if s.output.byteCount > 0 {
		r.outputSize = s.output
	}
	s.grounding.addItems(&r.main, r.main.model)
	return r
}

// setReport ignores a report without figures, and one of zeros after one that has counts.
func (s *streamState) setReport(r *report) {
	if r.hasFigures && (s.report == nil || r.err != nil || !r.isZero() || s.report.isZero()) {
		s.report, s.isReportFinal = r, true
	}
}

// setName copies value to name if it is valid. It allocates only if that changes name.
func setName(name *string, value jsonValue) {
	if value.Str != "" && value.Str != *name && value.Str != "auto" && isValidName(value) {
		*name = strings.Clone(value.Str)
	}
}

func (s *streamState) addDelta(byteCount int) {
	s.output.addText(byteCount)
	s.isReportFinal = s.isReportFinal && byteCount == 0
}

// addToolResult adds the result of a hosted tool, which the model reads as input. Encrypted
// search results count in full, since they are as long as their text.
func (s *streamState) addToolResult(result jsonValue) {
	s.usesHostedTools, s.isReportFinal = true, false
	data := []byte(result.Raw)
	s.toolResults.addJSON(data)
	for m := range scanMembers(data) {
		if string(m.name) != "encrypted_content" {
			s.toolResults.addMember(&m)
		}
	}
}

func (s *streamState) setComplete() { s.isComplete, s.isEnded = true, true }

func (s *streamState) setError(cause jsonValue) {
	s.isEnded, s.isFailed, s.isOverloaded = true, true, isOverload(0, cause)
}
