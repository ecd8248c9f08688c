package sdk_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"testing"

	"github.com/anthropics/anthropic-sdk-go/v2"
	anthropicoption "github.com/anthropics/anthropic-sdk-go/v2/option"
	"github.com/openai/openai-go/v3"
	openaioption "github.com/openai/openai-go/v3/option"
	"github.com/openai/openai-go/v3/responses"
	"google.golang.org/genai"
)

// sdkClients holds the SDKs' clients, configured for a fakeProvider.
type sdkClients struct {
	openai         openai.Client
	anthropic      anthropic.Client
	gemini, vertex *genai.Client
}

func newSDKClients(t *testing.T, url string, transport http.RoundTripper) *sdkClients {
	t.Helper()
	metered := &http.Client{Transport: transport}
	// With an HTTP client of its own, Google's SDK does not look for default credentials.
	newGoogleClient := func(config genai.ClientConfig) *genai.Client {
		config.HTTPClient, config.HTTPOptions.BaseURL = metered, url
		config.HTTPOptions.Headers = http.Header{"Accept-Encoding": {"gzip"}}
		config.HTTPOptions.RetryOptions = &genai.HTTPRetryOptions{
			Attempts: new(int32(3)), HTTPStatusCodes: []int32{500, 502, 503}, InitialDelay: new(0.001), MaxDelay: new(0.001),
		}
		google, err := genai.NewClient(t.Context(), &config)
		if err != nil {
			t.Fatal(err)
		}
		return google
	}
	// An explicit Accept-Encoding is the hard case, because net/http then does not decode gzip.
	return &sdkClients{
		openai.NewClient(openaioption.WithBaseURL(url+"/v1/"), openaioption.WithAPIKey("test"),
			openaioption.WithHTTPClient(metered), openaioption.WithHeader("Accept-Encoding", "gzip")),
		anthropic.NewClient(anthropicoption.WithBaseURL(url), anthropicoption.WithAPIKey("test"),
			anthropicoption.WithHTTPClient(metered), anthropicoption.WithHeader("Accept-Encoding", "gzip")),
		newGoogleClient(genai.ClientConfig{Backend: genai.BackendGeminiAPI, APIKey: "test"}),
		newGoogleClient(genai.ClientConfig{Backend: genai.BackendVertexAI, Project: "p", Location: "l"}),
	}
}

// An api is one way to generate text: the SDK's calls and the provider's replies.
// Each answers with two words of twelve bytes, for 50 tokens of output and 1,000 of
// input, of which 600 were read from the cache and 100 written to it. Gemini has no cache writes.
type api struct {
	generateText func(context.Context, *sdkClients) (string, error)
	stream       func(ctx context.Context, s *sdkClients, onText func(string)) error

	responseBody                   string
	opening, delta, usage, closing string // of a stream; delta has a %q
	failure                        string // an error event
	overloadedStatus               int
	isGemini                       bool
}

const (
	firstWord, secondWord = "Rationing's ", "quite fair. "
	maxOutputTokens       = 200
)

var apis = map[string]api{"chat": chatAPI, "responses": responsesAPI, "messages": messagesAPI, "gemini": geminiAPI, "vertex": vertexAPI}

func newChatParams(model string) openai.ChatCompletionNewParams {
	return openai.ChatCompletionNewParams{
		Model: model, MaxCompletionTokens: openai.Int(maxOutputTokens),
		Messages: []openai.ChatCompletionMessageParamUnion{openai.UserMessage("Is it fair?")},
	}
}

const (
	chatChunk = `data: {"id":"chatcmpl-1","object":"chat.completion.chunk","created":1,"model":"large-2026-01-15",`
	chatUsage = `"usage":{"prompt_tokens":1000,"completion_tokens":50,"total_tokens":1050,` +
		`"prompt_tokens_details":{"cached_tokens":600,"cache_write_tokens":100},"completion_tokens_details":{"reasoning_tokens":30}}`
)

var chatAPI = api{
	generateText: func(ctx context.Context, s *sdkClients) (string, error) {
		completion, err := s.openai.Chat.Completions.New(ctx, newChatParams("large"))
		if err != nil {
			return "", err
		}
		return completion.Choices[0].Message.Content, nil
	},
	stream: func(ctx context.Context, s *sdkClients, onText func(string)) error {
		stream := s.openai.Chat.Completions.NewStreaming(ctx, newChatParams("large"))
		defer stream.Close()
		for stream.Next() {
			// Applications often index Choices like this, and would panic on the usage chunk.
			onText(stream.Current().Choices[0].Delta.Content)
		}
		return stream.Err()
	},
	responseBody: `{"id":"chatcmpl-1","object":"chat.completion","created":1,"model":"large-2026-01-15","choices":[{"index":0,` +
		`"message":{"role":"assistant","content":"` + firstWord + secondWord + `"},"finish_reason":"stop"}],` + chatUsage + `}`,
	opening: chatChunk + `"choices":[{"index":0,"delta":{"role":"assistant","content":""},"finish_reason":null}],"usage":null}` + "\n\n",
	delta:   chatChunk + `"choices":[{"index":0,"delta":{"content":%q},"finish_reason":null}],"usage":null}` + "\n\n",
	usage:   chatChunk + `"choices":[],` + chatUsage + "}\n\n",
	closing: "data: [DONE]\n\n",
	failure: `data: {"error":{"message":"The server had an error.","type":"server_error","param":null,"code":null}}` + "\n\n",

	overloadedStatus: http.StatusTooManyRequests,
}

var responsesParams = responses.ResponseNewParams{
	Model: "large", MaxOutputTokens: openai.Int(maxOutputTokens),
	Input: responses.ResponseNewParamsInputUnion{OfString: openai.String("Is it fair?")},
}

const completedResponse = `{"id":"resp_1","object":"response","status":"completed","error":null,"model":"large-2026-01-15","output":[{"type":"message",` +
	`"id":"msg_1","role":"assistant","content":[{"type":"output_text","text":"` + firstWord + secondWord + `","annotations":[]}]}],` +
	`"usage":{"input_tokens":1000,"input_tokens_details":{"cached_tokens":600,"cache_write_tokens":100},` +
	`"output_tokens":50,"output_tokens_details":{"reasoning_tokens":30},"total_tokens":1050}}`

var responsesAPI = api{
	generateText: func(ctx context.Context, s *sdkClients) (string, error) {
		response, err := s.openai.Responses.New(ctx, responsesParams)
		if err != nil {
			return "", err
		}
		return response.OutputText(), nil
	},
	stream: func(ctx context.Context, s *sdkClients, onText func(string)) error {
		stream := s.openai.Responses.NewStreaming(ctx, responsesParams)
		defer stream.Close()
		for stream.Next() {
			if stream.Current().Type == "response.failed" {
				return errors.New(stream.Current().Response.Error.Message)
			}
			onText(stream.Current().Delta)
		}
		return stream.Err()
	},
	responseBody: completedResponse,
	opening:      formatEvent("response.created", `"response":{"id":"resp_1","status":"in_progress","error":null,"output":[],"usage":null}`),
	delta:        formatEvent("response.output_text.delta", `"item_id":"msg_1","output_index":0,"content_index":0,"delta":%q`),
	closing:      formatEvent("response.completed", `"response":`+completedResponse),
	failure:      formatEvent("response.failed", `"response":{"id":"resp_1","status":"failed","error":{"code":"server_error","message":"It failed."},"usage":null}`),

	overloadedStatus: http.StatusTooManyRequests,
}

var messagesParams = anthropic.MessageNewParams{
	Model: "large", MaxTokens: maxOutputTokens,
	Messages: []anthropic.MessageParam{anthropic.NewUserMessage(anthropic.NewTextBlock("Is it fair?"))},
}

const (
	messageHead  = `{"id":"msg_1","type":"message","role":"assistant","model":"large-2026-01-15",`
	messageInput = `"usage":{"input_tokens":300,"cache_read_input_tokens":600,"cache_creation_input_tokens":100,`
)

var messagesAPI = api{
	generateText: func(ctx context.Context, s *sdkClients) (string, error) {
		message, err := s.anthropic.Messages.New(ctx, messagesParams)
		if err != nil {
			return "", err
		}
		return message.Content[0].Text, nil
	},
	stream: func(ctx context.Context, s *sdkClients, onText func(string)) error {
		stream := s.anthropic.Messages.NewStreaming(ctx, messagesParams)
		defer stream.Close()
		for stream.Next() {
			onText(stream.Current().Delta.Text)
		}
		return stream.Err()
	},
	responseBody: messageHead + `"content":[{"type":"text","text":"` + firstWord + secondWord + `"}],"stop_reason":"end_turn",` +
		messageInput + `"output_tokens":50}}`,
	opening: formatEvent("message_start", `"message":`+messageHead+`"content":[],`+messageInput+`"output_tokens":1}}`) +
		formatEvent("content_block_start", `"index":0,"content_block":{"type":"text","text":""}`) + formatEvent("ping", `"n":1`),
	delta: formatEvent("content_block_delta", `"index":0,"delta":{"type":"text_delta","text":%q}`),
	closing: formatEvent("content_block_stop", `"index":0`) +
		formatEvent("message_delta", `"delta":{"stop_reason":null},"usage":{"output_tokens":20}`) +
		formatEvent("message_delta", `"delta":{"stop_reason":"end_turn"},"usage":{"input_tokens":300,"output_tokens":50}`) +
		formatEvent("message_stop", `"n":1`),
	failure: formatEvent("error", `"error":{"type":"overloaded_error","message":"Overloaded"}`),

	overloadedStatus: 529,
}

const (
	geminiText  = `{"modelVersion":"large-001","candidates":[{"content":{"role":"model","parts":[{"text":`
	geminiUsage = `}]},"finishReason":"STOP"}],"usageMetadata":{"promptTokenCount":1000,"cachedContentTokenCount":600,` +
		`"candidatesTokenCount":20,"thoughtsTokenCount":30,"totalTokenCount":1050}}`
)

var (
	geminiAPI = newGeminiAPI(func(s *sdkClients) *genai.Client { return s.gemini })
	vertexAPI = newGeminiAPI(func(s *sdkClients) *genai.Client { return s.vertex })
)

func newGeminiAPI(getClient func(*sdkClients) *genai.Client) api {
	config := &genai.GenerateContentConfig{MaxOutputTokens: maxOutputTokens}
	return api{
		generateText: func(ctx context.Context, s *sdkClients) (string, error) {
			response, err := getClient(s).Models.GenerateContent(ctx, "large", genai.Text("Is it fair?"), config)
			if err != nil {
				return "", err
			}
			return response.Text(), nil
		},
		stream: func(ctx context.Context, s *sdkClients, onText func(string)) error {
			for chunk, err := range getClient(s).Models.GenerateContentStream(ctx, "large", genai.Text("Is it fair?"), config) {
				if err != nil {
					return err
				}
				onText(chunk.Text())
			}
			return nil
		},
		responseBody: geminiText + `"` + firstWord + secondWord + `"` + geminiUsage,
		delta:        "data: " + geminiText + `%q}]}}],"usageMetadata":{"trafficType":"ON_DEMAND"}}` + "\r\n\r\n",
		closing:      "data: " + geminiText + `""` + geminiUsage + "\r\n\r\n",
		failure:      `{"error":{"code":503,"message":"The model is overloaded.","status":"UNAVAILABLE"}}` + "\n\n",

		overloadedStatus: http.StatusServiceUnavailable,
		isGemini:         true,
	}
}

func formatEvent(kind, members string) string {
	return fmt.Sprintf("event: %s\ndata: {\"type\":%q,%s}\n\n", kind, kind, members)
}
