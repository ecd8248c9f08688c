package main

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"
)

const (
	inputTokens, outputTokens = 20, 9
	eventInterval             = time.Second

	usageJSON    = `"usage":{"prompt_tokens":20,"completion_tokens":9,"total_tokens":29}`
	documentJSON = `{"id":"chatcmpl-1","object":"chat.completion","created":1,"model":"small","choices":[{"index":0,` +
		`"message":{"role":"assistant","content":"Six times seven is forty-two."},"finish_reason":"stop"}],` + usageJSON + `}`
)

// encodeRequest returns the body of a chat completion whose prompt has about promptBytes.
func encodeRequest(promptBytes int, isStream bool) string {
	return fmt.Sprintf(`{"stream":%t,"model":"small","max_tokens":100,"messages":[{"role":"user","content":"%s"}]}`, isStream, strings.Repeat("word ", promptBytes/5))
}

// modelServer answers a plain call at once. A stream sends an event at each eventInterval, with
// the time as its id, until endStreams is closed.
type modelServer struct{ endStreams chan struct{} }

func (m *modelServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var start [len(`{"stream":true`)]byte
	_, _ = io.ReadFull(r.Body, start[:]) // A short body is a plain call.
	_, _ = io.Copy(io.Discard, r.Body)
	if !bytes.HasSuffix(start[:], []byte("true")) {
		w.Header().Set("Content-Type", "application/json")
		_, _ = io.WriteString(w, documentJSON) // The caller reports a failure.
		return
	}
	w.Header().Set("Content-Type", "text/event-stream")
	for {
		fmt.Fprintf(w, `data: {"id":"%d","model":"small","choices":[{"index":0,"delta":{"content":"word "}}]}`+"\n\n", time.Now().UnixNano())
		if http.NewResponseController(w).Flush() != nil {
			return
		}
		select {
		case <-time.After(eventInterval):
		case <-m.endStreams:
			fmt.Fprint(w, `data: {"choices":[],`+usageJSON+"}\n\ndata: [DONE]\n\n")
			return
		}
	}
}
