package main

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path"
	"strings"
	"testing"

	"github.com/tidwall/gjson"
)

const upstreamKey = "upstream-key-for-tests"

// modelAPI is what the local model server sends for one API. Each call uses 10 tokens of input and 5 of output.
type modelAPI struct {
	keyHeader, keyPrefix string
	document             string
	firstEvents          []string // they have the text "Hello"
	lastEvents           []string
}

var modelAPIs = map[string]modelAPI{
	"openai": {
		"Authorization", "Bearer ",
		`{"choices":[{"message":{"content":"Hello there"}}],"usage":{"prompt_tokens":10,"completion_tokens":5,"cost":0.25}}`,
		[]string{`{"choices":[{"delta":{"content":"Hello"}}]}`},
		[]string{`{"choices":[{"delta":{"content":" there"}}]}`, `{"choices":[],"usage":{"prompt_tokens":10,"completion_tokens":5,"cost":0.25}}`, "[DONE]"},
	},
	"anthropic": {
		"X-Api-Key", "",
		`{"type":"message","content":[{"type":"text","text":"Hello there"}],"usage":{"input_tokens":10,"output_tokens":5}}`,
		[]string{
			`{"type":"message_start","message":{"content":[],"usage":{"input_tokens":10,"output_tokens":1}}}`,
			`{"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":"Hello"}}`,
		},
		[]string{
			`{"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":" there"}}`,
			`{"type":"message_delta","delta":{},"usage":{"output_tokens":5}}`, `{"type":"message_stop"}`,
		},
	},
	"gemini": {
		"X-Goog-Api-Key", "",
		`{"candidates":[{"content":{"parts":[{"text":"Hello there"}]}}],"usageMetadata":{"promptTokenCount":10,"candidatesTokenCount":5}}`,
		[]string{`{"candidates":[{"content":{"parts":[{"text":"Hello"}]}}]}`},
		[]string{`{"candidates":[{"content":{"parts":[{"text":" there"}]},"finishReason":"STOP"}],"usageMetadata":{"promptTokenCount":10,"candidatesTokenCount":5}}`},
	},
}

// startModelServer serves each of modelAPIs under its name, and returns the flags that make it the
// proxy's only upstream. The model of a call selects a failure. GET /signal returns once a call
// has started to hang, and again once that call has been cancelled.
func startModelServer(t *testing.T) (url string, flags []string) {
	t.Helper()
	signals := make(chan struct{}, 16)
	mux := http.NewServeMux()
	mux.HandleFunc("GET /signal", func(_ http.ResponseWriter, r *http.Request) {
		select {
		case <-signals:
		case <-r.Context().Done():
		}
	})
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	for name, api := range modelAPIs {
		mux.HandleFunc("/"+name+"/", func(w http.ResponseWriter, r *http.Request) { api.serveCall(w, r, signals) })
		flags = append(flags, "--upstream="+name+"="+server.URL+"/"+name, "--upstream-keys="+name+":"+upstreamKey)
	}
	return server.URL, flags
}

func (api modelAPI) serveCall(w http.ResponseWriter, r *http.Request, signals chan<- struct{}) {
	body, _ := io.ReadAll(r.Body)
	model, isStream := gjson.GetBytes(body, "model").Str, gjson.GetBytes(body, "stream").Bool()
	if name, method, isGemini := strings.Cut(path.Base(r.URL.Path), ":"); isGemini {
		model, isStream = name, method == "streamGenerateContent"
	}
	w.Header().Set("Content-Type", "application/json")
	switch {
	case r.Header.Get(api.keyHeader) != api.keyPrefix+upstreamKey || model == "unauthorized":
		http.Error(w, "wrong key "+r.Header.Get(api.keyHeader), http.StatusUnauthorized)
	case r.Method == http.MethodGet:
		fmt.Fprint(w, `{"data":[{"id":"small"}],"models":[{"name":"small"}]}`)
	case strings.HasSuffix(r.URL.Path, "/transcriptions"):
		fmt.Fprintf(w, `{"text":"%t","usage":{"input_tokens":10,"output_tokens":5}}`, strings.Contains(string(body), "\r\n\r\nsound\r\n"))
	case model == "failing":
		http.Error(w, "failed", http.StatusInternalServerError)
	case model == "hanging":
		if isStream {
			sendEvents(w, api.firstEvents)
		}
		signals <- struct{}{}
		<-r.Context().Done()
		signals <- struct{}{}
	case model == "truncated":
		sendEvents(w, api.firstEvents)
		panic(http.ErrAbortHandler)
	case isStream:
		sendEvents(w, api.firstEvents)
		sendEvents(w, api.lastEvents)
	default:
		fmt.Fprint(w, api.document)
	}
}

func sendEvents(w http.ResponseWriter, events []string) {
	w.Header().Set("Content-Type", "text/event-stream")
	for _, event := range events {
		if name := gjson.Get(event, "type").Str; name != "" {
			fmt.Fprintf(w, "event: %s\n", name)
		}
		fmt.Fprintf(w, "data: %s\n\n", event)
	}
	_ = http.NewResponseController(w).Flush() // The test fails if the events do not arrive.
}
