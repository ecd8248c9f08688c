// Package sdk_test runs the official SDKs through quotahttp.Transport against
// fake providers and the real service, and reads the charge in the ledger.
package sdk_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/anthropics/anthropic-sdk-go/v2"
	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/responses"
	"google.golang.org/genai"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/clienttest"
	"github.com/ration/ration/client/quotahttp"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
)

func TestMain(m *testing.M) { os.Exit(pgtest.Main(m)) }

const policy = `
limits:
  questions: {per: user, unit: requests, window: day, max: 1}
  tokens: {per: user, unit: tokens, window: day, max: 100000}
  budget: {unit: usd, window: month, max: 100}
prices:
  large: {input: 3, output: 15, cache_read: 0.30, cache_write: 3.75}
  small: {input: 1, output: 2}
  embedder: {input: 0.5, output: 0}
  painter: {per_item: {image: 0.04}}
  gpt-image-9: {input: 5, output: 10, image_input: 8, image_output: 32}
  listener: {per_item: {audio_second: 0.0001}}
  speaker: {per_item: {character: 0.000015}}
`

// Ledger rows: state, input, cache read, cache write, output, nano-dollars, estimated.
const (
	exactRow    = "settled|300|600|100|50|2205000|f"
	refundedRow = "refunded|0|0|0|0|0|f"
)

// getExactRow returns the ledger row of a whole response.
func (a api) getExactRow() string {
	if a.isGemini {
		return "settled|400|600|0|50|2130000|f"
	}
	return exactRow
}

// A fixture is one user with a dedicated fakeProvider.
type fixture struct {
	*sdkClients
	t       *testing.T
	ctx     context.Context
	service *rationtest.Service
	quota   *client.Client
}

// startService starts the service, and returns a constructor of fixtures whose user is the test's name.
func startService(t *testing.T) func(*testing.T, *fakeProvider) fixture {
	t.Helper()
	service := rationtest.Start(t, policy)
	quota := service.NewClient(0)
	return func(t *testing.T, provider *fakeProvider) fixture {
		url, base := provider.start(t)
		ctx := quotahttp.WithRequest(t.Context(), client.Request{User: t.Name()})
		return fixture{newSDKClients(t, url, quotahttp.Transport(quota, base)), t, ctx, service, quota}
	}
}

func (s fixture) assertLedger(rows ...string) {
	s.t.Helper()
	got := s.service.Query(`SELECT state, input_tokens, cache_read_tokens, cache_write_tokens, output_tokens, (cost_usd * 1e9)::bigint, estimated
		FROM ration.ledger WHERE user_id = $1 ORDER BY state, cost_usd`, s.t.Name())
	if expected := strings.Join(rows, "\n"); got != expected {
		s.t.Errorf("the ledger has\n%s\nexpected\n%s", got, expected)
	}
}

func (s fixture) assertQuestionCount(expected string) {
	s.t.Helper()
	got := s.service.Query("SELECT used, reserved FROM ration.usage WHERE limit_name = 'questions' AND subject = $1", s.t.Name())
	if got != expected+"|0" {
		s.t.Errorf("questions used|reserved = %s, expected %s|0", got, expected)
	}
}

// generate makes the call, streamed or not, and returns its text.
func (s fixture) generate(a api, streamed bool) (text string, err error) {
	if !streamed {
		return a.generateText(s.ctx, s.sdkClients)
	}
	err = a.stream(s.ctx, s.sdkClients, func(delta string) { text += delta })
	return text, err
}

// runForEachCall runs a subtest for every API, streamed and not.
func runForEachCall(t *testing.T, name string, test func(t *testing.T, a api, streamed bool)) {
	for apiName, a := range apis {
		t.Run(name+"/"+apiName, func(t *testing.T) { test(t, a, false) })
		t.Run(name+"/"+apiName+" streamed", func(t *testing.T) { test(t, a, true) })
	}
}

func TestResponsesAreChargedExactly(t *testing.T) {
	newFixture := startService(t)
	for name, c := range map[string]struct {
		provider    func(api) *fakeProvider
		refundCount int
	}{
		"plain":            {func(api) *fakeProvider { return &fakeProvider{} }, 0},
		"gzip":             {func(api) *fakeProvider { return &fakeProvider{gzip: true} }, 0},
		"a byte at a time": {func(api) *fakeProvider { return &fakeProvider{readsOneByte: true} }, 0},
		"a 500 twice":      {func(api) *fakeProvider { return &fakeProvider{errorStatuses: []int{500, 500}} }, 2},
		"overloaded once":  {func(a api) *fakeProvider { return &fakeProvider{errorStatuses: []int{a.overloadedStatus}} }, 1},
	} {
		runForEachCall(t, name, func(t *testing.T, a api, streamed bool) {
			s := newFixture(t, c.provider(a))
			if text, err := s.generate(a, streamed); err != nil || text != firstWord+secondWord {
				t.Fatalf("got %q, %v", text, err)
			}
			s.assertLedger(append(slices.Repeat([]string{refundedRow}, c.refundCount), a.getExactRow())...)
			s.assertQuestionCount("1")
		})
	}

	t.Run("usage chunk for a caller who asks", func(t *testing.T) {
		s := newFixture(t, &fakeProvider{})
		params := newChatParams("large")
		params.StreamOptions.IncludeUsage = openai.Bool(true)
		stream := s.openai.Chat.Completions.NewStreaming(s.ctx, params)
		defer stream.Close()
		var total int64
		for stream.Next() {
			total += stream.Current().Usage.TotalTokens
		}
		if total != 1050 {
			t.Errorf("the caller saw %d tokens, error %v", total, stream.Err())
		}
		s.assertLedger(exactRow)
	})
}

func TestFailedCalls(t *testing.T) {
	newFixture := startService(t)
	runForEachCall(t, "the model is down", func(t *testing.T, a api, streamed bool) {
		s := newFixture(t, &fakeProvider{errorStatuses: []int{500, 502, 503}})
		if _, err := s.generate(a, streamed); err == nil {
			t.Error("the call succeeded")
		}
		s.assertLedger(refundedRow, refundedRow, refundedRow)
	})

	runForEachCall(t, "cancelled before a response", func(t *testing.T, a api, streamed bool) {
		var cancel func()
		provider := &fakeProvider{handleCall: func(r *http.Request) { cancel(); <-r.Context().Done() }}
		s := newFixture(t, provider)
		s.ctx, cancel = context.WithCancel(s.ctx)
		defer cancel()
		if _, err := s.generate(a, streamed); !errors.Is(err, context.Canceled) {
			t.Errorf("error = %v", err)
		}
		s.assertLedger(formatEstimatedRow(provider.inputTokens.Load(), maxOutputTokens))
	})

	// With a wait of twelve hours, an SDK that retried would never return.
	runForEachCall(t, "denied", func(t *testing.T, a api, streamed bool) {
		provider := &fakeProvider{}
		s := newFixture(t, provider)
		if _, err := s.generate(a, streamed); err != nil {
			t.Fatal(err)
		}
		_, err := s.generate(a, streamed)
		expected := "429 after 0 retries, retry after 43200"
		if a.isGemini {
			expected = "429 RESOURCE_EXHAUSTED"
		}
		if got := describeError(err); got != expected+": Daily limit reached (1/1). Resets at midnight UTC." || provider.callCount.Load() != 1 {
			t.Errorf("got %s, and the provider had %d calls", got, provider.callCount.Load())
		}
		s.assertLedger(a.getExactRow())
	})
}

// describeError formats the details in an SDK's own error type.
func describeError(err error) string {
	var resp *http.Response
	var message string
	if e, ok := errors.AsType[*openai.Error](err); ok {
		resp, message = e.Response, e.Message
	} else if e, ok := errors.AsType[*anthropic.Error](err); ok {
		resp, message = e.Response, e.Message
	} else if e, ok := errors.AsType[genai.APIError](err); ok {
		return fmt.Sprintf("%d %s: %s", e.Code, e.Status, e.Message)
	} else {
		return fmt.Sprint(err)
	}
	return fmt.Sprintf("%d after %s retries, retry after %s: %s",
		resp.StatusCode, resp.Request.Header.Get("X-Stainless-Retry-Count"), resp.Header.Get("Retry-After"), message)
}

func formatEstimatedRow(input, output int64) string {
	return fmt.Sprintf("settled|%d|0|0|%d|%d|t", input, output, input*3000+output*15000)
}

func TestInterruptedStreamsAreChargedReceivedOutput(t *testing.T) {
	newFixture := startService(t)
	for name, a := range apis {
		for interruption, interrupt := range map[string]func(io.Writer, *http.Request){
			"an error event": func(out io.Writer, _ *http.Request) { fmt.Fprint(out, a.failure) },
			"a disconnect":   func(out io.Writer, _ *http.Request) { fmt.Fprint(out, a.delta[:30]); panic(http.ErrAbortHandler) },
			// The provider waits for the caller, so this also shows that no event is buffered.
			"cancelled": func(_ io.Writer, r *http.Request) { <-r.Context().Done() },
		} {
			t.Run(name+"/"+interruption, func(t *testing.T) {
				provider := &fakeProvider{afterFirstWord: interrupt, gzip: true}
				s := newFixture(t, provider)
				ctx, cancel := context.WithCancel(s.ctx)
				defer cancel()
				var text string
				err := a.stream(ctx, s.sdkClients, func(delta string) {
					if text += delta; text != "" && interruption == "cancelled" {
						cancel()
					}
				})
				if err == nil || text != firstWord {
					t.Errorf("got %q, %v", text, err)
				}
				if name == "messages" { // Anthropic has already reported the input tokens.
					s.assertLedger("settled|300|600|100|3|1500000|t")
				} else {
					s.assertLedger(formatEstimatedRow(provider.inputTokens.Load(), 3))
				}
			})
		}
	}
}

func TestOtherEndpoints(t *testing.T) {
	newFixture := startService(t)
	for name, c := range map[string]struct {
		call     func(fixture) error
		expected string
	}{
		"compaction": {func(s fixture) error {
			_, err := s.openai.Responses.Compact(s.ctx, responses.ResponseCompactParams{Model: "large"})
			return err
		}, "settled|1000|0|0|50|3750000|f"},
		"images": {func(s fixture) error {
			_, err := s.openai.Images.Generate(s.ctx, openai.ImageGenerateParams{Model: "painter", Prompt: "A pie", N: openai.Int(2)})
			return err
		}, "settled|0|0|0|0|80000000|f"},
		"a streamed edit": {func(s fixture) error {
			stream := s.openai.Images.EditStreaming(s.ctx, openai.ImageEditParams{
				Model: "gpt-image-9", Prompt: "Slice it", Image: openai.ImageEditParamsImageUnion{OfFile: strings.NewReader("a picture")},
			})
			defer stream.Close()
			for stream.Next() {
				continue
			}
			return stream.Err()
		}, "settled|300|0|0|1000|34100000|f"},
		"a transcription": {func(s fixture) error {
			_, err := s.openai.Audio.Transcriptions.New(s.ctx, openai.AudioTranscriptionNewParams{Model: "listener", File: strings.NewReader("a clip")})
			return err
		}, "settled|0|0|0|0|9000000|f"},
		"speech": {func(s fixture) error {
			resp, err := s.openai.Audio.Speech.New(s.ctx, openai.AudioSpeechNewParams{Model: "speaker", Input: firstWord})
			if err != nil {
				return err
			}
			return resp.Body.Close()
		}, "settled|0|0|0|0|180000|f"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newFixture(t, &fakeProvider{})
			if err := c.call(s); err != nil {
				t.Fatal(err)
			}
			s.assertLedger(c.expected)
		})
	}
}

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

func TestPermanentErrorsAreNotRetried(t *testing.T) {
	quota, _ := clienttest.New(t)
	url, base := (&fakeProvider{}).start(t)
	for expected, path := range map[error]string{quotahttp.ErrNoUser: "", quotahttp.ErrCannotMeter: "/unknown"} {
		runForEachCall(t, "to "+path, func(t *testing.T, a api, streamed bool) {
			attemptCount := 0
			s := fixture{ctx: t.Context(), sdkClients: newSDKClients(t, url, roundTripFunc(func(r *http.Request) (*http.Response, error) {
				attemptCount++
				r = r.Clone(r.Context())
				r.URL.Path += path
				return quotahttp.Transport(quota, base).RoundTrip(r)
			}))}
			if _, err := s.generate(a, streamed); !errors.Is(err, expected) || attemptCount != 1 {
				t.Errorf("got the error %v after %d attempts, expected %v after one", err, attemptCount, expected)
			}
		})
	}
}

func TestThreeModelCallsCountAsOneRequest(t *testing.T) {
	s := startService(t)(t, &fakeProvider{})
	identify := func(*http.Request) (client.Request, error) {
		return client.Request{User: t.Name(), Estimate: client.Usage{Tokens: 5000, CostNanoUSD: new(int64(1e9))}}, nil
	}
	app := quotahttp.Middleware(s.quota, identify)(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		_, embedErr := s.openai.Embeddings.New(r.Context(), openai.EmbeddingNewParams{
			Model: "embedder", Input: openai.EmbeddingNewParamsInputUnion{OfString: openai.String("Is it fair?")},
		})
		_, smallErr := s.openai.Chat.Completions.New(r.Context(), newChatParams("small"))
		if err := errors.Join(embedErr, smallErr, chatAPI.stream(r.Context(), s.sdkClients, func(string) {})); err != nil {
			t.Error(err)
		}
	}))
	for _, expected := range []int{http.StatusOK, http.StatusTooManyRequests} {
		w := httptest.NewRecorder()
		if app.ServeHTTP(w, httptest.NewRequest(http.MethodPost, "/", nil)); w.Code != expected {
			t.Errorf("got the response %d %s, expected %d", w.Code, w.Body, expected)
		}
	}
	s.assertLedger("settled|0|0|0|0|0|f", "settled|8|0|0|0|4000|f", "settled|300|600|100|50|1100000|f", exactRow)
	s.assertQuestionCount("1")
	s.service.AssertRows("SELECT requests, tokens FROM ration.daily_usage", "1|2108")
}
