package provider_test

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"mime/multipart"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/ration/ration/internal/provider"
)

const (
	chatPath       = "/v1/chat/completions"
	responsesPath  = "/v1/responses"
	embeddingsPath = "/v1/embeddings"
	messagesPath   = "/v1/messages"

	geminiPath        = "/v1beta/models/m:generateContent"
	geminiStreamPath  = "/v1beta/models/m:streamGenerateContent"
	imagesPath        = "/v1/images/generations"
	speechPath        = "/v1/audio/speech"
	transcriptionPath = "/v1/audio/transcriptions"
)

var modelCallPaths = []string{
	chatPath, responsesPath, embeddingsPath, messagesPath, geminiPath, geminiStreamPath, imagesPath, speechPath, transcriptionPath,
}

func findEndpoint(path string) provider.Endpoint {
	return provider.Classify(&http.Request{Method: http.MethodPost, URL: &url.URL{Path: path}})
}

func newCall(tb testing.TB, path, body string) *provider.Call {
	tb.Helper()
	call, err := findEndpoint(path).ParseCall("application/json", []byte(body))
	if err != nil {
		tb.Fatal(err)
	}
	return call
}

func TestClassify(t *testing.T) {
	const vertex = "/v1/projects/p/locations/l/publishers"
	for target, expected := range map[string]provider.Class{
		"/openai/deployments/mine/chat/completions":               provider.ModelCall,
		"/anthropic/v1/messages?beta=true":                        provider.ModelCall,
		"/v1/responses/compact":                                   provider.ModelCall,
		"/v1/images/edits":                                        provider.ModelCall,
		"/v1/audio/translations":                                  provider.ModelCall,
		"/v1beta/models/m:batchEmbedContents":                     provider.ModelCall,
		vertex + "/google/models/m:streamGenerateContent?alt=sse": provider.ModelCall,
		vertex + "/anthropic/models/m@1:streamRawPredict":         provider.ModelCall,
		vertex + "/anthropic/models/count-tokens:rawPredict":      provider.TokenCount,
		"/v1/messages/count_tokens":                               provider.TokenCount,
		"/v1/responses/input_tokens":                              provider.TokenCount,
		"/v1beta/models/m:countTokens":                            provider.TokenCount,
		"/v1/oauth/token":                                         provider.SignIn,
		"https://oauth2.googleapis.com/token":                     provider.SignIn,
		"/token":                                                  provider.Unsupported,
		vertex + "/mistralai/models/m:rawPredict":                 provider.Unsupported,
		"/v1beta/models/m:batchGenerateContent":                   provider.Unsupported,
		"/v1/messages/batches":                                    provider.Unsupported,
		"/v1/threads/t1/messages":                                 provider.Unsupported,
		"/v1/videos":                                              provider.Unsupported,
	} {
		if got := provider.Classify(httptest.NewRequest(http.MethodPost, target, nil)).Class; got != expected {
			t.Errorf("%s has the class %d, expected %d", target, got, expected)
		}
	}
}

func TestOutputEstimate(t *testing.T) {
	for _, c := range []struct {
		path, body string
		expected   int64
	}{
		{chatPath, `{"model":"m"}`, 4096},
		{chatPath, `{"model":"m","max_tokens":null}`, 4096},
		{chatPath, `{"model":"m","max_tokens":-5}`, 4096},
		{chatPath, `{"messages":[{"max_tokens":1}],"model":"m"}`, 4096},
		{chatPath, `{"stop":["n","}]"],"user":"\"}{\\","a":{"n":9},"mod\u0065l":"m","max_tokens":7}`, 7},
		{chatPath, `{"model":"m","max_completion_tokens":100,"n":3}`, 300},
		{chatPath, `{"model":"m","max_tokens":1e30,"n":1e30}`, 1e11},
		{responsesPath, `{"model":"m","max_output_tokens":70}`, 70},
		{messagesPath, " {\r\n \"model\" : \"m\" , \"max_tokens\" : 9 }", 9},
		{embeddingsPath, `{"model":"m"}`, 0},
		{messagesPath, `{"model":"m","max_tokens":0}`, 0},
		{"/v1/publishers/anthropic/models/m:rawPredict", `{"max_tokens":9}`, 9},
		{geminiPath, `{"generationConfig":{"maxOutputTokens":20,"candidateCount":2,"responseSchema":{"n":5}}}`, 40},
		{geminiPath, `{"generation_config":{"max_output_tokens":20}}`, 20},
	} {
		if got := newCall(t, c.path, c.body); got.GetEstimate().GetOutputTokens() != c.expected || got.Model != "m" {
			t.Errorf("%s: model %q and %d output tokens, expected %d", c.body, got.Model, got.GetEstimate().GetOutputTokens(), c.expected)
		}
	}
}

func TestInputEstimate(t *testing.T) {
	photo := strings.Repeat("QUJD", 250_000)
	for name, c := range map[string]struct {
		content  string
		expected int64
	}{
		"text":                    {`"` + strings.Repeat("word", 1000) + `"`, 1000},
		"escaped markup":          {`"` + strings.Repeat(`\u003cbr\u003e`, 1000) + `"`, 1000},
		"base64 pasted as text":   {`"` + photo + `"`, 250_000},
		"text that quotes JSON":   {`"\"type\":\"image\",\"data\":\"` + photo + `\\"`, 250_000},
		"an OpenAI image":         {`[{"type":"image_url","image_url":{"url":"data:image/png;base64,` + photo + `"}}]`, 1600},
		"an image by link":        {`[{"type":"input_image","image_url":"https://example.com/a.png"}]`, 1600},
		"an Anthropic image":      {`[{"type": "image", "source": {"type": "base64", "data": "` + photo + `"}}]`, 1600},
		"a plain-text document":   {`[{"type":"document","source":{"type":"text","data":"` + strings.Repeat("one ", 5000) + `"}}]`, 6600},
		"a generated image":       {`[{"type":"image_generation_call","result":"` + photo + `"}]`, 1600},
		"encrypted reasoning":     {`[{"type":"reasoning","encrypted_content":"` + photo + `"}]`, 1600},
		"a short signature":       {`[{"thoughtSignature":"` + photo[:400] + `"}]`, 100},
		"a screenshot":            {`[{"type":"computer_screenshot","image_url":"data:image/png;base64,` + photo + `"}]`, 1600},
		"Gemini's attachments":    {`[{"inlineData":{"data":"` + photo + `"}},{"fileData":{"fileUri":"gs://b/f"}}]`, 3200},
		"a file of unknown type":  {`[{"type":"hologram","data":"` + photo + `"}]`, 1600},
		"a tool's compact result": {`[{"result":"` + strings.Repeat("1,2,", 5000) + `"}]`, 5000},
		"deep nesting":            {strings.Repeat("[", 2e6) + strings.Repeat("]", 2e6), 1e6},
	} {
		got := newCall(t, chatPath, `{"messages":[{"content":`+c.content+`}],"model":"m"}`).GetEstimate().GetInputTokens()
		if got < c.expected || got > c.expected+40 {
			t.Errorf("%s: %d input tokens, expected %d and a few for the JSON", name, got, c.expected)
		}
	}
}

func TestPromptIsNotCopied(t *testing.T) {
	countAllocations := func(prompt string) float64 {
		endpoint, body := findEndpoint(responsesPath), []byte(`{"model":"m","input":"`+prompt+`"}`)
		return testing.AllocsPerRun(10, func() { _, _ = endpoint.ParseCall("", body) })
	}
	if got, expected := countAllocations(strings.Repeat(`a line\n`, 1000)), countAllocations(""); got != expected {
		t.Errorf("%v allocations with a prompt, and %v without", got, expected)
	}
}

func TestAsksForUsage(t *testing.T) {
	for body, expected := range map[string]string{
		`{"model":"m"}`:                                     `{"model":"m"}`,
		`{"model":"m","stream":true}`:                       `{"model":"m","stream":true,"stream_options":{"include_usage":true}}`,
		`{"model":"m","stream":true,"stream_options":null}`: `{"model":"m","stream":true,"stream_options":{"include_usage":true}}`,
		`{"model":"m","stream":true,"stream_options":{"include_usage":false,"x":1}}`: `{"model":"m","stream":true,"stream_options":{"include_usage":true,"x":1}}`,
	} {
		if got := newCall(t, chatPath, body).Body; string(got) != expected {
			t.Errorf("%s is sent as %s", body, got)
		}
	}
	const nestedOption = `{"model":"m","stream":true,"stream_options":{},"x":{"include_usage":true}}`
	if got := newCall(t, chatPath, nestedOption).Body; string(got) == nestedOption {
		t.Errorf("%s is sent as it is", nestedOption)
	}
	const body = `{"model":"m","stream":true}`
	if got := newCall(t, responsesPath, body).Body; string(got) != body {
		t.Errorf("a Responses request is sent as %s", got)
	}
}

func TestCallsThatCannotBeMetered(t *testing.T) {
	for _, body := range []string{``, `model`, `{}`, `["model"]`, `{"model":7}`, `{"model":"m","background":true}`} {
		if _, err := findEndpoint(responsesPath).ParseCall("", []byte(body)); err == nil {
			t.Errorf("%q was accepted", body)
		}
	}
}

func TestMediaEstimates(t *testing.T) {
	wav := append([]byte("RIFF\x00\x00\x00\x00WAVEfmt "), make([]byte, 28+3*32_000)...)
	binary.LittleEndian.PutUint32(wav[28:], 32_000)
	newFormCall := func(path string, fields ...string) *provider.Call {
		var body bytes.Buffer
		form := multipart.NewWriter(&body)
		for pair := range slices.Chunk(fields, 2) {
			_ = form.WriteField(pair[0], pair[1])
		}
		form.Close()
		if _, err := findEndpoint(path).ParseCall(form.FormDataContentType(), body.Bytes()[:body.Len()-20]); err == nil {
			t.Errorf("%s: a truncated form was accepted", path)
		}
		call, err := findEndpoint(path).ParseCall(form.FormDataContentType(), body.Bytes())
		if err != nil {
			t.Fatal(err)
		}
		return call
	}
	for _, c := range []struct {
		call                  *provider.Call
		expected, replacement string
	}{
		{newCall(t, imagesPath, `{"model":"painter","n":2}`), "image=2", "in=7 out=8192 image_output=8192"},
		{
			newFormCall("/v1/images/edits", "image[]", string(wav), "image[]", "", "n", "3", "model", "gpt-image-9"),
			"in=3203 out=12288 image_input=3200 image_output=12288", "image=3",
		},
		{newCall(t, speechPath, `{"model":"tts-1","input":"na\u00efve"}`), "character=5", "in=9 out=7 audio_output=7"},
		{newFormCall(transcriptionPath, "file", string(wav), "model", "whisper"), "audio_second=3", "in=62 out=12 audio_input=60"},
		{newFormCall(transcriptionPath, "file", string(wav[4:]), "model", "gpt-4o"), "in=262 out=49 audio_input=260", "audio_second=13"},
	} {
		assertUsage(t, c.call.GetEstimate(), c.expected+" estimated")
		if !c.call.ReplaceEstimate() || c.call.ReplaceEstimate() {
			t.Errorf("%s: expected exactly one other estimate", c.expected)
		}
		assertUsage(t, c.call.GetEstimate(), c.replacement+" estimated")
	}
}

func FuzzParseCall(f *testing.F) {
	f.Add(`{"model":"m","stream":true,"stream_options":{"include_usage":false},"n":2,"input":[{"type":"image","data":"\\\""}]}`)
	f.Add(`{"prompt":{"id":"p"},"tools":[{"googleSearch":{}}],"service_tier":"flex","generationConfig":{"maxOutputTokens":1e9},"input":"a"}`)
	f.Add("--b\r\nContent-Disposition: form-data; name=model\r\n\r\nm\r\n--b\r\nContent-Disposition: form-data; name=file\r\n\r\nRIFF\r\n--b--")
	f.Fuzz(func(t *testing.T, body string) {
		for _, path := range modelCallPaths {
			for _, contentType := range []string{"application/json", "multipart/form-data; boundary=b"} {
				call, err := findEndpoint(path).ParseCall(contentType, []byte(body))
				if err != nil {
					continue
				}
				for hasEstimate := true; hasEstimate; hasEstimate = call.ReplaceEstimate() {
					assertValidUsage(t, call.GetEstimate())
				}
				if json.Valid([]byte(body)) && !json.Valid(call.Body) {
					t.Errorf("valid JSON is sent as %s", call.Body)
				}
			}
		}
	})
}
