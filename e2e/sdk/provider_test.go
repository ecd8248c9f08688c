package sdk_test

import (
	"cmp"
	"compress/gzip"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"testing/iotest"
)

// A fakeProvider is a model API on loopback. Its zero value responds successfully.
type fakeProvider struct {
	errorStatuses []int // the statuses of the first calls
	gzip          bool
	readsOneByte  bool // the response reaches quotahttp.Transport one byte at a time
	// afterFirstWord replaces the rest of a stream.
	afterFirstWord func(out io.Writer, r *http.Request)
	// handleCall replaces the whole response.
	handleCall func(r *http.Request)

	callCount   atomic.Int32
	inputTokens atomic.Int64 // a quarter of the latest request's size
}

// mediaResponses are the responses of OpenAI's other endpoints, by path.
var mediaResponses = map[string]struct{ contentType, body string }{
	"/v1/responses/compact":  {"application/json", `{"object":"response.compaction","output":[],"usage":{"input_tokens":1000,"output_tokens":50}}`},
	"/v1/images/generations": {"application/json", `{"data":[{"b64_json":"QUJD"},{"b64_json":"QUJD"}]}`},
	"/v1/images/edits": {"text/event-stream", formatEvent("image_edit.partial_image", `"b64_json":"QUJD"`) + formatEvent("image_edit.completed",
		`"b64_json":"QUJD","usage":{"input_tokens":300,"input_tokens_details":{"image_tokens":200,"text_tokens":100},"output_tokens":1000}`)},
	"/v1/audio/transcriptions": {"application/json", `{"text":"Is it fair?","usage":{"type":"duration","seconds":90}}`},
	"/v1/audio/speech":         {"audio/mpeg", "ID3"},
}

// start returns the provider's URL and the transport that reaches it.
func (s *fakeProvider) start(t *testing.T) (string, http.RoundTripper) {
	t.Helper()
	mux := http.NewServeMux()
	mux.Handle("POST /v1/chat/completions", s.newHandler(t, chatAPI))
	mux.Handle("POST /v1/responses", s.newHandler(t, responsesAPI))
	mux.Handle("POST /v1/messages", s.newHandler(t, messagesAPI))
	mux.Handle("POST /v1/embeddings", s.newHandler(t, api{responseBody: `{"object":"list","model":"embedder",` +
		`"data":[{"object":"embedding","index":0,"embedding":[0.5,-0.25]}],"usage":{"prompt_tokens":8,"total_tokens":8}}`}))
	mux.Handle("POST /{version}/models/{call}", s.newHandler(t, geminiAPI))
	mux.Handle("POST /v1beta1/projects/p/locations/l/publishers/google/models/{call}", s.newHandler(t, vertexAPI))
	for path, response := range mediaResponses {
		mux.HandleFunc("POST "+path, func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			w.Header().Set("Content-Type", response.contentType)
			fmt.Fprint(w, response.body)
		})
	}
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	if s.readsOneByte {
		return server.URL, oneByteTransport{server.Client().Transport}
	}
	return server.URL, server.Client().Transport
}

func (s *fakeProvider) newHandler(t *testing.T, a api) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var request struct {
			Model   string
			Stream  bool
			Options struct {
				IncludeUsage bool `json:"include_usage"`
			} `json:"stream_options"`
		}
		body, _ := io.ReadAll(r.Body)
		if err := json.Unmarshal(body, &request); err != nil {
			t.Errorf("the provider got %s: %v", body, err)
		}
		s.inputTokens.Store(int64(len(strings.Replace(string(body), `,"stream_options":{"include_usage":true}`, "", 1))+3) / 4)
		w.Header().Set("Content-Type", "application/json")
		if n := int(s.callCount.Add(1)); n <= len(s.errorStatuses) {
			w.Header().Set("Retry-After-Ms", "1")
			w.WriteHeader(s.errorStatuses[n-1])
			fmt.Fprint(w, `{"type":"error","error":{"type":"api_error","message":"Try again."}}`)
			return
		}
		if s.handleCall != nil {
			s.handleCall(r)
			return
		}

		out := flushingWriter{w: w}
		if s.gzip {
			if !strings.Contains(r.Header.Get("Accept-Encoding"), "gzip") {
				t.Error("the provider was not asked for gzip")
			}
			w.Header().Set("Content-Encoding", "gzip")
			out.zip = gzip.NewWriter(w)
			defer out.zip.Close()
		}
		if !request.Stream && r.URL.Query().Get("alt") != "sse" {
			fmt.Fprint(out, strings.Replace(a.responseBody, "large", cmp.Or(request.Model, "large"), 1))
			return
		}
		w.Header().Set("Content-Type", "text/event-stream; charset=utf-8")
		fmt.Fprintf(out, a.opening+a.delta, firstWord)
		if s.afterFirstWord != nil {
			s.afterFirstWord(out, r)
			return
		}
		fmt.Fprintf(out, a.delta, secondWord)
		if request.Options.IncludeUsage {
			fmt.Fprint(out, a.usage)
		}
		fmt.Fprint(out, a.closing)
	}
}

// flushingWriter flushes each write, through zip unless that is nil.
type flushingWriter struct {
	w   http.ResponseWriter
	zip *gzip.Writer
}

func (f flushingWriter) Write(p []byte) (int, error) {
	defer f.w.(http.Flusher).Flush()
	if f.zip == nil {
		return f.w.Write(p)
	}
	defer f.zip.Flush()
	return f.zip.Write(p)
}

type oneByteTransport struct{ http.RoundTripper }

func (b oneByteTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	resp, err := b.RoundTripper.RoundTrip(r)
	if err == nil {
		resp.Body = struct {
			io.Reader
			io.Closer
		}{iotest.OneByteReader(resp.Body), resp.Body}
	}
	return resp, err
}
