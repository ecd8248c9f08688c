package provider

import (
	"net/http"
	"strings"
)

// A Class says what a request to a provider can cost.
type Class int

// The classes.
const (
	Unsupported Class = iota // it may be billed, and cannot be metered
	WebSocket                // it may be billed, and its messages cannot be read
	ModelCall                // it can be metered, with [Endpoint.ParseCall]
	TokenCount               // it only counts the tokens of a prompt, which is free
	SignIn                   // it exchanges a credential for an access token
	NotPost                  // it reads or deletes, so it runs no model
	ModelList                // it lists or describes models; only [ClassifyProxied] tells it from NotPost
)

// An Endpoint is what the method, URL and headers of a request say about it.
type Endpoint struct {
	Class  Class
	Format Format // empty if the path is not known

	api    *api   // nil unless Class is ModelCall
	model  string // the model that the path names, if any
	prefix string // the path before the suffix of its route
}

// An api describes the requests and responses of one kind of model call.
type api struct {
	// listEstimates returns the call's usage in each unit that its model may be priced in,
	// the most likely first.
	listEstimates func(*request) []modelUsage
	observeEvent  func(s *streamState, event jsonValue) (isUsageOnly bool) // nil if it never streams

	hasTextOutput  bool // its output can be measured in the response
	isUsageOptIn   bool // its streams report usage only if the request asks for it
	isAlwaysStream bool
	returnsAudio   bool // its response is not JSON
}

var (
	chatAPI          = &api{listEstimates: estimateText, observeEvent: observeChatEvent, hasTextOutput: true, isUsageOptIn: true}
	responsesAPI     = &api{listEstimates: estimateText, observeEvent: observeResponsesEvent, hasTextOutput: true}
	messagesAPI      = &api{listEstimates: estimateText, observeEvent: observeMessagesEvent, hasTextOutput: true}
	geminiAPI        = &api{listEstimates: estimateText, observeEvent: observeGeminiEvent, hasTextOutput: true}
	geminiStreamAPI  = &api{listEstimates: estimateText, observeEvent: observeGeminiEvent, hasTextOutput: true, isAlwaysStream: true}
	embeddingsAPI    = &api{listEstimates: estimateEmbeddings}
	imagesAPI        = &api{listEstimates: estimateImages, observeEvent: observeMediaEvent}
	transcriptionAPI = &api{listEstimates: estimateTranscription, observeEvent: observeMediaEvent}
	speechAPI        = &api{listEstimates: estimateSpeech, observeEvent: observeMediaEvent, returnsAudio: true}
)

// routes are matched in order against the end of a path, because gateways put their own prefix
// before it. A suffix that starts with a colon follows the name of a model.
var routes = [...]struct {
	suffix string
	class  Class
	format Format
	api    *api
}{
	{"/chat/completions", ModelCall, OpenAI, chatAPI},
	{"/responses", ModelCall, OpenAI, responsesAPI},
	{"/responses/compact", ModelCall, OpenAI, responsesAPI},
	{"/responses/input_tokens", TokenCount, OpenAI, nil},
	{"/embeddings", ModelCall, OpenAI, embeddingsAPI},
	{"/images/generations", ModelCall, OpenAI, imagesAPI},
	{"/images/edits", ModelCall, OpenAI, imagesAPI},
	{"/images/variations", ModelCall, OpenAI, imagesAPI},
	{"/audio/transcriptions", ModelCall, OpenAI, transcriptionAPI},
	{"/audio/translations", ModelCall, OpenAI, transcriptionAPI},
	{"/audio/speech", ModelCall, OpenAI, speechAPI},

	{"/v1/messages", ModelCall, Anthropic, messagesAPI},
	{"/v1/messages/count_tokens", TokenCount, Anthropic, nil},
	{"/count-tokens:rawPredict", TokenCount, Anthropic, nil},
	{":rawPredict", ModelCall, Anthropic, messagesAPI},
	{":streamRawPredict", ModelCall, Anthropic, messagesAPI},

	{":generateContent", ModelCall, Gemini, geminiAPI},
	{":streamGenerateContent", ModelCall, Gemini, geminiStreamAPI},
	{":embedContent", ModelCall, Gemini, embeddingsAPI},
	{":batchEmbedContents", ModelCall, Gemini, embeddingsAPI},
	{":countTokens", TokenCount, Gemini, nil},
	{":computeTokens", TokenCount, Gemini, nil},

	{"/oauth/token", SignIn, "", nil},
	{"/oauth2/token", SignIn, "", nil},
	{"/oauth2/v2.0/token", SignIn, "", nil},
	{":generateAccessToken", SignIn, "", nil},
}

// Classify does not read the body of req.
func Classify(req *http.Request) Endpoint {
	path := req.URL.Path
	switch {
	case req.Method != http.MethodPost && req.Header.Get("Upgrade") != "":
		return Endpoint{Class: WebSocket}
	case req.Method != http.MethodPost:
		return Endpoint{Class: NotPost}
	case strings.HasSuffix(req.URL.Hostname(), ".googleapis.com") && (path == "/token" || path == "/v1/token"):
		return Endpoint{Class: SignIn}
	}
	return classifyPost(path)
}

func classifyPost(path string) Endpoint {
	for _, route := range routes {
		if prefix, found := strings.CutSuffix(path, route.suffix); found {
			endpoint := Endpoint{Class: route.class, Format: route.format, api: route.api, prefix: prefix}
			if route.suffix[0] == ':' {
				if route.format == Anthropic && !strings.Contains(prefix, "/publishers/anthropic/") {
					break // Vertex serves other publishers' formats by rawPredict too.
				}
				endpoint.model = prefix[strings.LastIndexByte(prefix, '/')+1:]
			}
			return endpoint
		}
	}
	return Endpoint{}
}

// FindNoRetryStatus reports whether header is that of a request by an official Go SDK. Those
// retry every error of a transport. But if a response has the returned status, they do not retry
// it, and they return the error from reading its body.
func FindNoRetryStatus(header http.Header) (status int, isGoSDK bool) {
	googleClient := header.Get("X-Goog-Api-Client")
	switch {
	case header.Get("X-Stainless-Lang") == "go" && (header.Get("Anthropic-Version") != "" || strings.HasPrefix(header.Get("User-Agent"), "Anthropic/")):
		return http.StatusMultipleChoices, true // From 400 on, it discards the error.
	case header.Get("X-Stainless-Lang") == "go",
		strings.Contains(googleClient, "google-genai-sdk/") && strings.Contains(googleClient, "gl-go/"):
		return http.StatusBadRequest, true
	default:
		return 0, false
	}
}
