package provider_test

import (
	"bytes"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/ration/ration/internal/provider"
)

func assertErrorText(t *testing.T, input string, err error, expectedText string) {
	t.Helper()
	if (err == nil) != (expectedText == "") || err != nil && !strings.Contains(err.Error(), expectedText) {
		t.Errorf("%.200s: got the error %v, expected %q", input, err, expectedText)
	}
}

func TestCheckBodyRefusesWhatAnUpstreamCouldReadDifferently(t *testing.T) {
	for body, expectedText := range map[string]string{
		`{"model":"m","stream":true,"stream_options":null,"max_tokens":null,"background":false}`:     "",
		`{"model":"m","messages":[{"content":"\ud83d"}]}`:                                            "",
		`{"model":"m","tools":[{"function":{"parameters":{"properties":{"Model":{},"model":{}}}}}]}`: "",
		`{"model":"m","model":"large"}`:                                                              `repeats the key "model"`,
		`{"model":"m","mod\u0065l":"large"}`:                                                         `repeats the key "model"`,
		`{"model":"m","MODEL":"large"}`:                                                              `repeats the key "MODEL"`,
		`{"model":"m","messages":[{"role":"a","role":"b"}]}`:                                         `repeats the key "role"`,
		`{"model":"m","metadata":{"a":1,"a":2}}`:                                                     `repeats the key "a"`,
		`{"Model":"large"}`:                                                                          "must be spelled model",
		`{"model":"m","ſtream":true}`:                                                                "must be spelled stream",
		`{"model":"m","maxTokens":9}`:                                                                "must be spelled max_tokens",
		`{"model":"m","stream\u005foptions":{}}`:                                                     "must be spelled stream_options",
		`{"model":"m","stream_options":{"Include_Usage":false}}`:                                     "must be spelled include_usage",
		`{"model":"m","stream_options":{"include_usage":1}}`:                                         "must be true or false",
		`{"model":"m","stream":"yes"}`:                                                               "must be true or false",
		`{"model":"m","max_tokens":"99999"}`:                                                         "must be a number",
		`{"model":["m"]}`:                                                                            "must be a string",
		`{"model":"m","generationConfig":{},"generation_config":{}}`:                                 "repeats the key",
		`{"model":"m","background":true,"stream":true}`:                                              `"background" is not supported`,
		`{"model":"m","background":"true"}`:                                                          `"background" is not supported`,
		`{"model":""}`:                                                                               "names no model",
		`{"prompt":{"id":null}}`:                                                                     "names no model",
		`{"model":"m"} {"model":"large"}`:                                                            "data after its JSON object",
		`{"model":"m",}`:                                                                             "not valid JSON",
		`{"model":"m","input":[`:                                                                     "not valid JSON",
		`{"model":"m","x":` + strings.Repeat("[", 20_000):                                            "not valid JSON",
		"\uFEFF" + `{"model":"m"}`:                                                                   "not a JSON object",
		``:                                                                                           "not a JSON object",
	} {
		for _, isBackend := range []bool{false, true} {
			_, err := findEndpoint(responsesPath).CheckBody("", []byte(body), isBackend)
			assertErrorText(t, body, err, expectedText)
		}
	}
	_, err := findEndpoint(imagesPath).CheckBody("", []byte(`{"model":"m","background":"transparent"}`), false)
	assertErrorText(t, "an image's background", err, "")
}

func TestCheckBodyRefusesStoredStateOnlyForAToken(t *testing.T) {
	for members, isReference := range map[string]bool{
		`"previous_response_id":"r"`:                                                         true,
		`"Previous_Response_ID":"r"`:                                                         true,
		`"conversation":{"id":"c"}`:                                                          true,
		`"prompt":{"id":"p"}`:                                                                true,
		`"container":"c"`:                                                                    true,
		`"container":{"id":"c"}`:                                                             true,
		`"cached_content":"c"`:                                                               true,
		`"input":[{"id":"m"}]`:                                                               true,
		`"input":[{"id":"m","Type":"message","role":"user"}]`:                                true,
		`"input":[{"type":"item_reference","id":"m"}]`:                                       true,
		`"input":[{"type":"reasoning","id":"r","summary":[]}]`:                               true,
		`"input":[{"role":"user","content":[{"file\u005fid":"f"}]}]`:                         true,
		`"input":[{"type":"function_call_output","output":[{"file_id":"f"}]}]`:               true,
		`"messages":[{"role":"assistant","audio":{"id":"a"}}]`:                               true,
		`"messages":[{"content":[{"source":{"type":"file","file_id":"f"}}]}]`:                true,
		`"thread":{"type":"continue","previous_message_id":"m"}`:                             true,
		`"tools":[{"type":"file_search","vector_store_ids":["v"]}]`:                          true,
		`"tools":[{"type":"code_interpreter","container":{"file_ids":["f"]}}]`:               true,
		`"tools":[{"fileSearch":{"fileSearchStoreNames":["s"]}}]`:                            true,
		`"generateContentRequest":{"contents":[{"parts":[{"file_data":{"file_uri":"u"}}]}]}`: true,

		`"previous_response_id":null`:                                                     false,
		`"input":"What is a file_id?"`:                                                    false,
		`"input":[{"type":"reasoning","id":"r","encrypted_content":"e"}]`:                 false,
		`"input":[{"type":"message","id":"m","role":"assistant","content":[]}]`:           false,
		`"tools":[{"type":"code_interpreter","container":{"type":"auto"}}]`:               false,
		`"tools":[{"input_schema":{"properties":{"file_id":{"type":"string"}}}}]`:         false,
		`"messages":[{"content":[{"type":"tool_use","id":"t","input":{"file_id":"f"}}]}]`: false,
		`"contents":[{"parts":[{"functionResponse":{"response":{"conversation":"c"}}}]}]`: false,
	} {
		body := []byte(`{"model":"m",` + members + `}`)
		_, err := findEndpoint(responsesPath).CheckBody("", body, false)
		assertErrorText(t, members, err, map[bool]string{true: "stored at the provider"}[isReference])
		_, err = findEndpoint(responsesPath).CheckBody("", body, true)
		assertErrorText(t, members, err, "")
	}
}

func TestGenerationConfigCannotReplaceTheModel(t *testing.T) {
	if call := newCall(t, chatPath, `{"model":"large","generationConfig":{"model":"small"}}`); call.Model != "large" {
		t.Errorf("the model is %q, expected large", call.Model)
	}
}

func TestCheckBodyReencodesAForm(t *testing.T) {
	const contentType = "multipart/form-data; boundary=b"
	encodeForm := func(dispositions ...string) []byte {
		form := "a preamble\r\n"
		for _, disposition := range dispositions {
			form += "--b\r\nContent-Disposition: form-data; " + disposition + "\r\n\r\nvalue\r\n"
		}
		return []byte(form + "--b--\r\n")
	}
	for second, expectedText := range map[string]string{
		`name="model"`:              "must occur once",
		`name="model[]"`:            "must be spelled model",
		`name="MODEL"`:              "must be spelled model",
		`name="n"; filename="n"`:    "not as a file",
		`name="a"; name="model"`:    "invalid field name",
		`name="images[0][file_id]"`: "stored at the provider",
	} {
		_, err := findEndpoint(transcriptionPath).CheckBody(contentType, encodeForm(`name="model"`, second), false)
		assertErrorText(t, second, err, expectedText)
	}

	checked, err := findEndpoint(transcriptionPath).CheckBody(contentType, encodeForm(`name="model"`, `name="file"; filename="a; name=model.wav"`), false)
	if err != nil {
		t.Fatal(err)
	}
	_, parameters, _ := mime.ParseMediaType(checked.ContentType)
	form, err := multipart.NewReader(bytes.NewReader(checked.Data), parameters["boundary"]).ReadForm(1 << 10)
	if err != nil || form.Value["model"][0] != "value" || form.File["file"][0].Filename != "a_ name_model.wav" || bytes.Contains(checked.Data, []byte("preamble")) {
		t.Errorf("got %v and the form:\n%s", err, checked.Data)
	}
}

const upstreamKey = "upstream/key-for-tests"

func TestRedactorRemovesCostsAndKeepsTheOutput(t *testing.T) {
	for input, expected := range map[string]string{
		`{"usage":{"cost":0.1,"total_tokens":3,"is_byok":false,"cost_details":{"a":1},"cost_in_usd_ticks":5}}`: `{"usage":{"total_tokens":3}}`,
		`{"type":"response.completed","response":{"usage":{"estimated_cost":1}}}`:                              `{"type":"response.completed","response":{"usage":{}}}`,
		`{"choices":[{"index":0},{"usage":{"cost":{"total_cost":1}}}]}`:                                        `{"choices":[{"index":0},{"usage":{}}]}`,
		`{"data":[{"id":"m","pricing":{"prompt":"1"}}]}`:                                                       `{"data":[{"id":"m"}]}`,
		`{"text":"` + upstreamKey + `"}`:                                                                       `{"text":"[redacted]"}`,
		`{"content": [{"type":"tool_use","input":{"cost":5,"usage":{"price":1}}}]}`:                            "",
		`{"error":{"code":"context_length_exceeded","message":"Too long"}}`:                                    "",
		`{"response":{"error":null}}`:                                                                          "",
	} {
		if expected == "" {
			expected = input
		}
		redactor := provider.Redactor{Key: upstreamKey, HidesAccount: true}
		if actual := redactor.RedactDocument([]byte(input)); string(actual) != expected {
			t.Errorf("got the document %s, expected %s", actual, expected)
		}
		for framing, template := range map[provider.Framing]string{provider.EventStream: "event: e\ndata: *\n\ndata: [DONE]", provider.ArrayStream: "[*,\r\n*]"} {
			source := iotest.OneByteReader(strings.NewReader(strings.ReplaceAll(template, "*", input)))
			if actual, err := io.ReadAll(redactor.RedactStream(source, framing)); err != nil || string(actual) != strings.ReplaceAll(template, "*", expected) {
				t.Errorf("got %v and the stream %q, expected events of %s", err, actual, expected)
			}
		}
	}

	const multiline = "data: {\"a\":[1,\ndata: 2],\"usage\":{\"cost\":1}}\r\n\r\n"
	actual, _ := io.ReadAll(provider.Redactor{HidesAccount: true}.RedactStream(strings.NewReader(multiline), provider.EventStream))
	if expected := "data: {\"a\":[1,\ndata: 2],\"usage\":{}}\n\r\n"; string(actual) != expected {
		t.Errorf("got %q, expected %q", actual, expected)
	}
	const forBackend = `{"text":"EMPTY","usage":{"cost":1}}`
	if actual := (provider.Redactor{Key: "EMPTY"}).RedactDocument([]byte(forBackend)); string(actual) != forBackend {
		t.Errorf("a backend got %s, expected %s", actual, forBackend)
	}
}

func TestRedactorHidesTheAccountInErrors(t *testing.T) {
	for _, c := range []struct {
		status, expectedStatus int
		body                   string
	}{
		{401, 502, `{"error":{"code":"invalid_api_key","message":"PRIVATE"}}`},
		{403, 502, `PRIVATE`},
		{402, 502, `{"error":{"code":402,"message":"PRIVATE"}}`},
		{429, 502, `{"error":{"type":"insufficient_quota","message":"PRIVATE"}}`},
		{400, 502, `{"type":"error","error":{"type":"invalid_request_error","message":"Your credit balance is PRIVATE"}}`},
		{400, 502, `[{"error":{"code":400,"status":"INVALID_ARGUMENT","message":"API key not valid: PRIVATE"}}]`},
		{400, 502, `{"error":"Incorrect API key provided: PRIVATE"}`},
		{429, 429, `{"error":{"code":"rate_limit_exceeded","message":"PRIVATE"}}`},
		{429, 429, `{"error":{"status":"RESOURCE_EXHAUSTED","message":"Check your plan and billing details: PRIVATE"}}`},
		{500, 500, `<html>PRIVATE</html>`},
		{404, 404, `{"error":{"message":"org-PRIVATE123 has no such model"},"user_id":"PRIVATE"}`},
		{200, 0, `{"type":"error","code":"rate_limit_exceeded","message":"PRIVATE"}`},
		{200, 0, `{"type":"response.failed","response":{"error":{"code":"insufficient_quota","message":"PRIVATE"}}}`},
	} {
		redactor := provider.Redactor{HidesAccount: true}
		status, body := 0, redactor.RedactDocument([]byte(c.body))
		if c.status != http.StatusOK {
			status, body = redactor.RedactFailure(c.status, http.Header{}, []byte(c.body))
		}
		if status != c.expectedStatus || bytes.Contains(body, []byte("PRIVATE")) || !bytes.Contains(body, []byte(`"message"`)) {
			t.Errorf("%d %s became %d %s, expected status %d", c.status, c.body, status, body, c.expectedStatus)
		}
	}

	const escapedEcho = `{"error":{"message":"bad upstream\/key\u002dfor-tests"}}`
	_, body := provider.Redactor{Key: upstreamKey}.RedactFailure(http.StatusBadRequest, http.Header{}, []byte(escapedEcho))
	if expected := `{"error":{"message":"bad [redacted]"}}`; string(body) != expected {
		t.Errorf("got %s, expected %s", body, expected)
	}
}
