package provider

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	rationv1 "github.com/ration/ration/gen/ration/v1"
)

var (
	errNotObject = errors.New("the body is not a JSON object")
	errNoModel   = errors.New("the body names no model")
)

// A Call is one request to a model. It is not safe for concurrent use.
type Call struct {
	Body  []byte // the body to send: the caller's, changed only to ask for usage
	Model string // the model that the caller named; empty for a saved prompt

	endpoint        Endpoint
	request         request
	estimates       []modelUsage // the first is the current one
	holdsNoMoney    bool         // the model is unknown, so the estimate has no price
	originalBody    []byte
	hidesUsageEvent bool // the caller did not ask for the stream's usage event
	stream          streamState
}

// request is what the body of a request says about its usage.
type request struct {
	model, serviceTier string
	input              inputSize
	maxOutput          int64 // negative if the request has no maximum
	choiceCount        int64
	speechInput        []byte // the JSON text from the value of "input"
	audioSeconds       int64

	isStream, isBackground, includesUsage, hasSavedPrompt, hasHostedTools bool
}

// ParseCall parses the body of a request whose Class is ModelCall. It fails if the call's usage
// cannot be determined.
func (e Endpoint) ParseCall(contentType string, body []byte) (*Call, error) {
	c := &Call{Body: body, originalBody: body, endpoint: e, request: request{maxOutput: -1, choiceCount: 1}}
	r := &c.request
	if form := e.openForm(contentType, body); form != nil {
		if err := r.readForm(form); err != nil {
			return nil, fmt.Errorf("reading the multipart body: %w", err)
		}
	} else if bytes.HasPrefix(skipSpace(body), []byte("{")) {
		r.readJSON(body)
	} else {
		return nil, errNotObject
	}
	r.model, r.isStream = cmp.Or(e.model, r.model), r.isStream || e.api.isAlwaysStream
	if c.Model = r.model; c.Model == "" && !r.hasSavedPrompt {
		return nil, errNoModel
	}
	if r.isBackground && !r.isStream {
		return nil, errors.New("a background response reports no usage unless it is streamed")
	}

	c.estimates, c.stream.pendingResultCount = e.api.listEstimates(r), r.choiceCount
	if c.hidesUsageEvent = e.api.isUsageOptIn && r.isStream && !r.includesUsage; c.hidesUsageEvent {
		var err error
		if c.Body, err = sjson.SetBytes(body, "stream_options.include_usage", true); err != nil {
			return nil, fmt.Errorf("setting stream_options.include_usage: %w", err)
		}
	}
	return c, nil
}

// openForm returns nil unless body is a multipart form, and the endpoint can take one.
func (e Endpoint) openForm(contentType string, body []byte) *multipart.Reader {
	if e.api == nil || e.api.hasTextOutput {
		return nil
	}
	if mediaType, parameters, _ := mime.ParseMediaType(contentType); mediaType == "multipart/form-data" {
		return multipart.NewReader(bytes.NewReader(body), parameters["boundary"])
	}
	return nil
}

// GetEstimate returns the input, and the maximum output that the request allows.
func (c *Call) GetEstimate() *rationv1.Usage {
	usage := c.GetEstimateOutcome().Usage
	if c.holdsNoMoney {
		usage.CostNanousd = new(int64)
	}
	return usage
}

// ReplaceEstimate is for an estimate that has no price. It changes to another unit, such as
// tokens for images, or to no cost if only the response will name the model. It returns false
// if there is no other estimate.
func (c *Call) ReplaceEstimate() bool {
	switch {
	case len(c.estimates) > 1:
		c.estimates = c.estimates[1:]
	case c.Model == "" && !c.holdsNoMoney:
		c.holdsNoMoney = true
	default:
		return false
	}
	return true
}

// HasAddedUsageOption reports whether Body has a stream_options that the caller did not send.
func (c *Call) HasAddedUsageOption() bool { return c.hidesUsageEvent }

// RemoveUsageOption restores the caller's body, for a server that rejects stream_options.
func (c *Call) RemoveUsageOption() { c.Body, c.hidesUsageEvent = c.originalBody, false }

// ReleaseBody lets the body be garbage collected while the response is still being streamed.
func (c *Call) ReleaseBody() { c.Body, c.originalBody, c.request.speechInput = nil, nil, nil }

func (r *request) readJSON(body []byte) {
	r.input.addJSON(body)
	var parent string // the top-level member that contains m
	for m := range scanMembers(body) {
		r.input.addMember(&m)
		switch {
		case m.depth == 1:
			if parent = parseJSON(m.fromName).Str; parent == "input" {
				r.speechInput = m.fromValue
			}
			r.setField(parent, m.parseScalar)
		case m.depth == 2 && parent == "stream_options" && string(m.name) == "include_usage":
			r.includesUsage = m.parseScalar().Bool()
		case m.depth == 2 && parent == "prompt" && string(m.name) == "id":
			r.hasSavedPrompt, r.hasHostedTools = true, true // Its tools are not in the request.
		case m.depth == 2 && (parent == "generationConfig" || parent == "generation_config"):
			// Other APIs ignore this object, so a "model" in it must not replace the real one.
			if name := parseJSON(m.fromName).Str; isSameName(name, "maxOutputTokens") || isSameName(name, "candidateCount") {
				r.setField(name, m.parseScalar)
			}
		case m.depth == 3 && parent == "tools":
			r.hasHostedTools = r.hasHostedTools || isHostedTool(&m)
		}
	}
}

// setField calls parseValue only for a field that it needs, so that a prompt is not unescaped.
// The proxy checks the spelling and the type of each of these fields: see meteredFields.
func (r *request) setField(name string, parseValue func() jsonValue) {
	switch name {
	case "model":
		r.model = strings.Clone(parseValue().Str)
	case "service_tier", "serviceTier", "speed":
		if tier := parseValue(); isValidName(tier) && !slices.Contains(defaultTiers, tier.Str) {
			r.serviceTier = strings.Clone(tier.Str)
		}
	case "max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens":
		if value := parseValue(); value.Type == gjson.Number && value.Num >= 0 {
			r.maxOutput = max(r.maxOutput, int64(min(value.Num, maxEstimate)))
		}
	case "n", "candidateCount", "candidate_count":
		if count := parseValue().Float(); count > 1 {
			r.choiceCount = int64(min(count, maxEstimate))
		}
	case "stream":
		r.isStream = parseValue().Bool()
	case "background":
		r.isBackground = parseValue().Type == gjson.True // For an image it is a string.
	case "web_search_options", "mcp_servers":
		r.hasHostedTools = true
	}
}

// defaultTiers are the values in a request that select no other price.
var defaultTiers = []string{"", "auto", "default", "standard", "standard_only", "unspecified"}

// hostedTools are the tools that the provider runs. Anthropic's types add a date to these names,
// and Gemini's tools are members with them.
var hostedTools = []string{
	"web_search", "web_fetch", "x_search", "file_search", "code_interpreter", "code_execution", "image_generation",
	"mcp", "advisor", "tool_search", "shell", "google_search", "google_search_retrieval", "google_maps", "url_context",
	"retrieval", "enterprise_web_search",
}

// isHostedTool reports whether m, a member of an element of "tools", declares a hosted tool.
func isHostedTool(m *member) bool {
	return slices.ContainsFunc(hostedTools, func(tool string) bool {
		if string(m.name) == "type" {
			return bytes.HasPrefix(m.stringValue, []byte(tool))
		}
		return isSameName(string(m.name), tool)
	})
}

// readForm reads the multipart body of a request with an image or audio file.
func (r *request) readForm(form *multipart.Reader) error {
	start := make([]byte, maxNameBytes+1) // enough for a field that matters, or a file's header
	for {
		part, err := form.NextPart()
		if err == io.EOF { //nolint:errorlint // NextPart wraps io.EOF only for a truncated body.
			return nil
		} else if err != nil {
			return err
		}
		startBytes, _ := io.ReadFull(part, start) // The copy returns the same error.
		restBytes, err := io.Copy(io.Discard, part)
		if err != nil {
			return err
		}
		size := int64(startBytes) + restBytes
		switch name := strings.TrimSuffix(part.FormName(), "[]"); name {
		case "file":
			r.audioSeconds += estimateAudioSeconds(start[:startBytes], size)
		case "image", "mask":
			r.input.fileCount++
		default:
			r.input.textBytes += size
			r.setField(name, func() jsonValue { return jsonValue{Type: gjson.String, Str: string(start[:startBytes])} })
		}
	}
}
