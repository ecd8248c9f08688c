package provider

import (
	"cmp"
	"strings"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/pricing"
)

// An Outcome says how to close a call's reservation.
type Outcome struct {
	Usage      *rationv1.Usage // the charge, unless Refund is set
	Refund     bool            // the provider failed before it produced output
	Overloaded bool            // the cause of that failure was load
}

// A Framing says how the body of a successful response is read.
type Framing int

// The framings.
const (
	Document    Framing = iota // one value, for [Call.ParseOutcome]
	EventStream                // server-sent events, for [NewEventReader]
	ArrayStream                // a JSON array that is sent element by element, likewise
	Audio                      // it has no usage; see [Call.GetAudioOutcome]
)

// GetFraming returns the framing of a response with contentType. An SDK that requested a stream
// parses the response as one, whatever its content type.
func (c *Call) GetFraming(contentType string) Framing {
	return c.endpoint.GetFraming(c.request.isStream, contentType)
}

// GetFraming is [Call.GetFraming] for a request to e. isStream says whether its body asked for a stream.
func (e Endpoint) GetFraming(isStream bool, contentType string) Framing {
	contentType = strings.ToLower(contentType)
	isJSON := strings.Contains(contentType, "json")
	switch {
	case e.api == nil:
		return Document
	case strings.HasPrefix(contentType, "text/event-stream"):
		return EventStream
	case e.api.returnsAudio && !isJSON:
		return Audio
	case (isStream || e.api.isAlwaysStream) && !isJSON:
		return EventStream
	case e.api.isAlwaysStream:
		return ArrayStream
	default:
		return Document
	}
}

// GetEstimateOutcome charges the whole estimate.
func (c *Call) GetEstimateOutcome() Outcome { return c.raiseToEstimate(&report{}) }

// GetInputOutcome charges the estimate without its output tokens, for a request that the
// provider received and did not answer.
func (c *Call) GetInputOutcome() Outcome {
	estimate := c.estimates[0]
	estimate.Tokens[pricing.Output] = 0
	r := &report{isEstimated: true}
	r.main.raiseTo(estimate)
	return c.newOutcome(r)
}

// GetAudioOutcome charges generated speech. A count of characters is exact.
func (c *Call) GetAudioOutcome() Outcome {
	outcome := c.GetEstimateOutcome()
	outcome.Usage.Estimated = c.estimates[0].sumTokens() > 0
	return outcome
}

// ParseOutcome returns the outcome of a complete response.
func (c *Call) ParseOutcome(response []byte) Outcome {
	root := parseJSON(response)
	r := readResponse(c.endpoint.Format, root)
	if r.isZero() {
		if cause := root.Get("error"); cause.IsObject() && r.outputSize.byteCount == 0 {
			return Outcome{Refund: true, Overloaded: isOverload(0, cause)}
		}
		if !r.hasFigures && c.countItems(r, root) {
			return c.newOutcome(r)
		}
	}
	return c.completeReport(r)
}

// countItems adds to r the images or the duration in a response of a model that is billed by
// them. It reports whether there are any.
func (c *Call) countItems(r *report, response jsonValue) bool {
	if c.estimates[0].ItemCounts[itemImage] > 0 {
		r.main.addItem(itemImage, response.Get("data.#").Int())
	} else if c.estimates[0].ItemCounts[itemAudioSecond] > 0 {
		r.main.addItem(itemAudioSecond, node{value: response, report: r}.getMember("duration").parseSeconds())
	}
	return !r.isZero()
}

// completeReport returns the outcome of a response that has ended. It replaces a count of zero
// that cannot be true, which some compatible servers send.
func (c *Call) completeReport(r *report) Outcome {
	hasTextOutput := c.endpoint.api.hasTextOutput
	if r.err != nil || r.isZero() && !hasTextOutput {
		return c.raiseToEstimate(r)
	}
	if !hasTextOutput || len(r.additionalModels) > 0 {
		return c.newOutcome(r)
	}
	tokens := &r.main.Tokens
	if tokens[pricing.Output] == 0 && r.outputSize.byteCount > 0 {
		tokens[pricing.Output], r.isEstimated = r.outputSize.estimateTokens(), true
	}
	if r.main.sumInput() == 0 && tokens[pricing.Output] > 0 {
		tokens[pricing.Input], r.isEstimated = c.estimates[0].Tokens[pricing.Input], true
	}
	return c.newOutcome(r)
}

// raiseToEstimate charges the highest of the estimate, the valid figures of r, and the output
// received.
func (c *Call) raiseToEstimate(r *report) Outcome {
	if r.err != nil { // A response with an invalid figure gets no discount for its cached tokens.
		r.main.Quantities = pricing.Quantities{
			Tokens: newTokenUsage(r.main.sumInput(), r.main.Tokens[pricing.Output]).Tokens, ItemCounts: r.main.ItemCounts,
		}
		r.costNanoUSD = nil
	}
	r.main.raiseTo(newTokenUsage(0, r.outputSize.estimateTokens()))
	r.main.raiseTo(c.estimates[0])
	r.isEstimated = true
	return c.newOutcome(r)
}

func (c *Call) newOutcome(r *report) Outcome {
	if r.sumTokens() > pricing.MaxCount { // Ration would reject it, which would leave the reservation open.
		return c.GetEstimateOutcome()
	}
	r.serviceTier = cmp.Or(r.serviceTier, c.request.serviceTier)
	return Outcome{Usage: r.encodeUsage()}
}

// raiseTo raises the total input, the output, and each kind and item to those of minimum.
func (m *modelUsage) raiseTo(minimum modelUsage) {
	m.Tokens[pricing.Input] += max(minimum.sumInput()-m.sumInput(), 0)
	m.Tokens[pricing.Output] = max(m.Tokens[pricing.Output], minimum.Tokens[pricing.Output])
	for name, count := range minimum.TokenDetails {
		m.addDetail(name, count-m.TokenDetails[name])
	}
	for name, count := range minimum.ItemCounts {
		m.addItem(name, count-m.ItemCounts[name])
	}
}
