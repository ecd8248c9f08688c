package main

import (
	"embed"
	"fmt"
	"log/slog"
	"net/http"
	"strings"

	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/quotahttp"
)

//go:embed page
var page embed.FS

func newApp(quota *client.Client, modelURL string) http.Handler {
	model := openai.NewClient(
		option.WithBaseURL(modelURL),
		option.WithAPIKey("unused"),
		option.WithHTTPClient(&http.Client{Transport: quotahttp.Transport(quota, nil)}),
	)
	mux := http.NewServeMux()
	mux.Handle("POST /ask", quotahttp.Middleware(quota, identify)(newAskHandler(&model)))
	mux.Handle("GET /quota", quotahttp.StatusHandler(quota, identify))
	mux.Handle("GET /ration-meter.js", quotahttp.MeterScript())
	mux.Handle("GET /page/", http.FileServerFS(page))
	mux.HandleFunc("GET /{$}", func(w http.ResponseWriter, r *http.Request) {
		http.ServeFileFS(w, r, page, "page/index.html")
	})
	return http.MaxBytesHandler(mux, 64<<10)
}

// identify trusts the URL, so that you can try each user. A real app reads its session here.
func identify(r *http.Request) (request client.Request, err error) {
	if user := r.URL.Query().Get("user"); user == "alice" || user == "bob" {
		request.User = user
	} else {
		request, err = quotahttp.Anonymous{}.Identify(r)
	}
	request.DeduplicationKey = r.Header.Get("Idempotency-Key")
	return request, err
}

// newAskHandler streams the model's answer. It has no quota logic.
func newAskHandler(model *openai.Client) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		question := strings.TrimSpace(r.PostFormValue("question"))
		if question == "" {
			http.Error(w, "Ask a question of up to 64 kB.", http.StatusBadRequest)
			return
		}
		stream := model.Chat.Completions.NewStreaming(r.Context(), openai.ChatCompletionNewParams{
			Model:               "fake",
			Messages:            []openai.ChatCompletionMessageParamUnion{openai.UserMessage(question)},
			MaxCompletionTokens: openai.Int(200),
		})
		defer stream.Close()
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		w.Header().Set("X-Content-Type-Options", "nosniff")
		hasOutput := false // Until there is output, the status can still be an error, which refunds the question.
		for stream.Next() {
			if choices := stream.Current().Choices; len(choices) > 0 && choices[0].Delta.Content != "" {
				hasOutput = true
				fmt.Fprint(w, choices[0].Delta.Content)
				_ = http.NewResponseController(w).Flush() // It fails only if the user has disconnected.
			}
		}
		switch {
		case r.Context().Err() != nil: // The user has stopped the answer.
		case !hasOutput:
			slog.Warn("the model failed", "error", stream.Err())
			http.Error(w, "The model failed. That question was not counted.", http.StatusBadGateway)
		case stream.Err() != nil:
			panic(http.ErrAbortHandler) // The browser must not treat a partial answer as complete.
		}
	}
}
