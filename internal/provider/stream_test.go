package provider_test

import (
	"bytes"
	"fmt"
	"io"
	"runtime"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/ration/ration/internal/provider"
)

const (
	streamRequest = `{"model":"m","stream":true}` // estimated at 7 input tokens

	chatDelta = `data: {"choices":[{"delta":{"role":"assistant","content":"Twelve bytes"}}],"usage":null}` + "\n\n"
	chatTool  = `data: {"choices":[{"delta":{"tool_calls":[{"function":{"name":"find","arguments":"{}  "}}]}}]}` + "\n\n"
	chatUsage = `data: {"choices":[],"usage":{"prompt_tokens":20,"completion_tokens":9}}` + "\n\n"
	chatError = `data: {"error":{"type":"server_error"}}` + "\n\n"
	chatDone  = "data: [DONE]\n\n"

	responsesDelta = "event: response.output_text.delta\n" + `data: {"delta":"Twelve bytes","type":"response.output_text.delta"}` + "\n\n"
	responsesEnd   = `data: {"type":"response.incomplete","response":{"usage":{"input_tokens":20,"output_tokens":9}}}` + "\n\n"
	responsesError = `data: {"type":"response.failed","response":{"usage":null,"error":{"code":"rate_limit_exceeded"}}}` + "\n\n"

	messagesStart = "event: message_start\n" + `data: {"type":"message_start","message":{"usage":{"input_tokens":20,"cache_read_input_tokens":500,"output_tokens":1}}}` + "\n\n"
	messagesText  = `data: {"type":"content_block_delta","delta":{"type":"text_delta","text":"Twelve bytes"}}` + "\n\n"
	messagesDelta = `data: {"type":"message_delta","usage":{"input_tokens":null,"output_tokens":4}}` + "\n\n"
	messagesLast  = `data: {"type":"message_delta",` + "\n" + `data: "usage":{"input_tokens":25,"output_tokens":9}}` + "\n\n"
	messagesError = `data: {"type":"error","error":{"type":"overloaded_error"}}` + "\n\n"

	geminiText   = `{"candidates":[{"content":{"parts":[{"text":"Twelve b\"}\\s"}]}}],"usageMetadata":{"trafficType":"ON_DEMAND"},"modelVersion":"g"}`
	geminiLast   = `{"candidates":[{"finishReason":"STOP"}],"usageMetadata":{"promptTokenCount":20,"candidatesTokenCount":4,"thoughtsTokenCount":5}}`
	geminiSearch = `{"candidates":[{"groundingMetadata":{"webSearchQueries":["a","b"]}}]}`
)

func formatEvents(events ...string) string {
	return "data: " + strings.Join(events, "\n\ndata: ") + "\n\n"
}

var streamCases = map[string]struct{ path, stream, expected string }{
	"chat":                          {chatPath, ": hello\n\n" + chatDelta + chatUsage + chatDone, "in=20 out=9"},
	"chat without usage":            {chatPath, chatDelta + chatTool + chatDone, "in=7 out=4096 estimated"},
	"chat interrupted":              {chatPath, chatDelta + chatTool + chatUsage[:len(chatUsage)-3], "in=7 out=5 estimated"},
	"chat error after output":       {chatPath, chatDelta + chatError, "in=7 out=3 estimated"},
	"chat error at once":            {chatPath, chatError, "refund"},
	"chat numeric code":             {chatPath, formatEvents(`{"error":{"code":429}}`), "refund overloaded"},
	"chat empty":                    {chatPath, "", "in=7 estimated"},
	"chat interrupted with a model": {chatPath, formatEvents(`{"model":"big","service_tier":"flex"}`) + chatDelta, "big flex in=7 out=3 estimated"},
	"chat zeros":                    {chatPath, chatDelta + formatEvents(`{"choices":[{}],"usage":{"total_tokens":0}}`) + chatDone, "in=7 out=3 estimated"},
	"chat zeros without output":     {chatPath, formatEvents(`{"choices":[{}],"usage":{"total_tokens":0}}`) + chatDone, ""},
	"chat interrupted after zeros":  {chatPath, formatEvents(`{"choices":[{}],"usage":{"total_tokens":0}}`), "in=7 estimated"},
	"chat zeros after usage":        {chatPath, chatUsage + formatEvents(`{"choices":[{}],"usage":{"total_tokens":0}}`), "in=20 out=9"},
	"chat negative":                 {chatPath, formatEvents(`{"choices":[{}],"usage":{"prompt_tokens":20,"completion_tokens":-9}}`), "in=20 out=4096 estimated"},
	"chat x_groq":                   {chatPath, formatEvents(`{"x_groq":{"id":"1"}}`, `{"choices":[{}],"x_groq":{"usage":{"prompt_tokens":20,"completion_tokens":9}}}`), "in=20 out=9"},
	"chat usage in a choice":        {chatPath, formatEvents(`{"choices":[{"usage":{"prompt_tokens":20,"completion_tokens":9}}]}`), "in=20 out=9"},

	"responses":                           {responsesPath, responsesDelta + responsesEnd, "in=20 out=9"},
	"responses without a last blank line": {responsesPath, strings.TrimSpace(responsesEnd), "in=20 out=9"},
	"responses failed later":              {responsesPath, responsesDelta + responsesError, "in=7 out=3 estimated"},
	"responses failed at once":            {responsesPath, responsesError, "refund overloaded"},
	"responses nested error":              {responsesPath, formatEvents(`{"type":"error","error":{"code":"server_is_overloaded"}}`), "refund overloaded"},
	"responses out of credit":             {responsesPath, formatEvents(`{"type":"error","error":{"type":"insufficient_quota"}}`), "refund"},
	"responses failed after a search": {responsesPath, formatEvents(
		`{"type":"response.created","response":{"model":"big","service_tier":"auto"}}`,
		`{"type":"response.output_item.done","item":{"type":"web_search_call"}}`) + responsesError, "big in=14 out=4096 web_search=1 estimated"},

	"messages":                         {messagesPath, messagesStart + messagesText + messagesDelta, "in=20 out=4 read=500"},
	"messages cumulative":              {messagesPath, messagesStart + messagesText + messagesDelta + messagesLast, "in=25 out=9 read=500"},
	"messages interrupted":             {messagesPath, messagesStart + messagesText, "in=20 out=3 read=500 estimated"},
	"messages interrupted after usage": {messagesPath, messagesStart + messagesText + messagesDelta + messagesText, "in=20 out=6 read=500 estimated"},
	"messages error later":             {messagesPath, messagesStart + messagesText + messagesError, "in=20 out=3 read=500 estimated"},
	"messages error at once":           {messagesPath, messagesStart + messagesError, "refund overloaded"},
	"messages with details in both events": {
		messagesPath, formatEvents(
			`{"type":"message_start","message":{"model":"a","usage":{"input_tokens":1,"service_tier":"priority","cache_creation":{"ephemeral_1h_input_tokens":8}}}}`,
			`{"type":"message_delta","usage":{"output_tokens":2,"server_tool_use":{"web_search_requests":3},"iterations":[{"type":"compaction","input_tokens":4}]}}`),
		"a priority in=1 out=2 write=8 cache_write_1h=8 web_search=3 [in=4]",
	},
	"messages fallback": {
		messagesPath, formatEvents(
			`{"type":"message_start","message":{"model":"a","usage":{"input_tokens":5}}}`,
			`{"type":"content_block_start","content_block":{"type":"fallback","from":{"model":"a"},"to":{"model":"b"},"trigger":{"type":"refusal","category":"cyber"}}}`,
			`{"type":"message_delta","usage":{"input_tokens":4,"output_tokens":2,"iterations":[{"type":"message","model":"a","input_tokens":5},{"type":"fallback_message"}]}}`),
		"b in=4 out=2",
	},
	"messages free refusal": {messagesPath, messagesStart + formatEvents(
		`{"type":"message_delta","delta":{"stop_details":{"type":"refusal","category":null}},"usage":{"output_tokens":0}}`, `{"type":"message_stop"}`), ""},

	"gemini":                         {geminiStreamPath, formatEvents(geminiSearch, geminiText, geminiSearch, geminiLast), "g in=20 out=9 reasoning=5 web_search=2"},
	"gemini array":                   {geminiStreamPath, "[" + geminiText + "\n,\n" + geminiLast + "]", "g in=20 out=9 reasoning=5"},
	"gemini interrupted":             {geminiStreamPath, formatEvents(geminiText), "g in=7 out=3 estimated"},
	"gemini interrupted after usage": {geminiStreamPath, formatEvents(strings.Replace(geminiLast, "STOP", "", 1)), "in=20 out=9 reasoning=5 estimated"},
	"gemini without usage":           {geminiStreamPath, formatEvents(geminiText, `{"candidates":[{"finishReason":"STOP"}]}`), "g in=7 out=4096 estimated"},
	"gemini blocked":                 {geminiStreamPath, formatEvents(`{"promptFeedback":{"blockReason":"OTHER"},"usageMetadata":{"promptTokenCount":20}}`), "in=20"},
	"gemini error":                   {geminiStreamPath, `[{"error":{"code":503,"status":"UNAVAILABLE"}}]`, "refund overloaded"},

	"image": {imagesPath, formatEvents(`{"type":"image_generation.partial_image"}`,
		`{"type":"image_generation.completed","usage":{"input_tokens":20,"input_tokens_details":{"image_tokens":0},"output_tokens":9}}`), "in=20 out=9 image_output=9"},
	"image interrupted": {imagesPath, formatEvents(`{"type":"image_generation.partial_image"}`), "image=1 estimated"},
	"speech":            {speechPath, formatEvents(`{"type":"speech.audio.done","usage":{"input_tokens":20,"output_tokens":9}}`), "in=20 out=9 audio_output=9"},
	"transcript":        {transcriptionPath, formatEvents(`{"type":"transcript.text.delta"}`, `{"type":"transcript.text.done","usage":{"seconds":4}}`), "audio_second=4"},
}

// readStream returns the bytes that reach the caller, and the outcome.
func readStream(tb testing.TB, path, request string, framing provider.Framing, stream io.Reader) (string, provider.Outcome) {
	tb.Helper()
	call := newCall(tb, path, request)
	forwarded, err := io.ReadAll(provider.NewEventReader(stream, framing, call.ObserveEvent))
	if err != nil {
		tb.Fatal(err)
	}
	return string(forwarded), call.GetStreamOutcome()
}

func detectFraming(stream string) provider.Framing {
	if strings.HasPrefix(stream, "[") {
		return provider.ArrayStream
	}
	return provider.EventStream
}

func TestStreamsSplitAtAnyByte(t *testing.T) {
	for name, c := range streamCases {
		for _, newline := range []string{"\n", "\r\n"} {
			stream := strings.ReplaceAll(c.stream, "\n", newline)
			expected := strings.ReplaceAll(strings.Replace(c.stream, chatUsage, "", 1), "\n", newline)
			for offset := range len(stream) + 1 {
				forwarded, got := readStream(t, c.path, streamRequest, detectFraming(stream), io.MultiReader(strings.NewReader(stream[:offset]), strings.NewReader(stream[offset:])))
				if formatOutcome(got) != c.expected || forwarded != expected {
					t.Errorf("%s split at %d:\n got %s %q\nexpected %s %q", name, offset, formatOutcome(got), forwarded, c.expected, expected)
					break
				}
			}
		}
	}
}

func TestUsageChunkIsKept(t *testing.T) {
	const withText = `data: {"choices":[{"delta":{"content":"!"}}],"usage":{"prompt_tokens":20,"completion_tokens":9}}` + "\n\n"
	for request, stream := range map[string]string{
		`{"model":"m","stream":true,"stream_options":{"include_usage":true}}`: chatUsage,
		streamRequest: withText,
	} {
		if forwarded, got := readStream(t, chatPath, request, provider.EventStream, strings.NewReader(stream)); forwarded != stream || formatOutcome(got) != "in=20 out=9" {
			t.Errorf("%s: forwarded %q and charged %+v", request, forwarded, got)
		}
	}
}

func TestEventIsForwardedBeforeNextArrives(t *testing.T) {
	events := provider.NewEventReader(io.MultiReader(strings.NewReader(chatDelta), readerFunc(func([]byte) (int, error) {
		t.Error("the reader read beyond the first event")
		return 0, io.EOF
	})), provider.EventStream, func([]byte) bool { return false })
	if _, err := io.ReadFull(events, make([]byte, len(chatDelta))); err != nil {
		t.Fatal(err)
	}
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

func TestOversizedEventIsRejected(t *testing.T) {
	unterminatedEvent := readerFunc(func(p []byte) (int, error) { return len(p), nil })
	for _, framing := range []provider.Framing{provider.EventStream, provider.ArrayStream} {
		if _, err := io.Copy(io.Discard, provider.NewEventReader(unterminatedEvent, framing, nil)); err == nil || !strings.Contains(err.Error(), "32 MiB") {
			t.Errorf("error = %v, expected one that names the limit", err)
		}
	}
}

func measureMemory() (stats runtime.MemStats) {
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return stats
}

func TestDeltasAllocateNothing(t *testing.T) {
	stream := strings.NewReader(strings.Repeat(chatDelta, 100_000))
	call := newCall(t, chatPath, streamRequest)
	before := measureMemory()
	if _, err := io.Copy(io.Discard, provider.NewEventReader(stream, provider.EventStream, call.ObserveEvent)); err != nil {
		t.Fatal(err)
	}
	if got := measureMemory().TotalAlloc - before.TotalAlloc; got > 256<<10 {
		t.Errorf("allocated %d bytes for a stream of %d", got, stream.Size())
	}
	assertUsage(t, call.GetStreamOutcome().Usage, "in=7 out=300000 estimated")
}

// repeatedEvents are the events that add to a stream's state. Each has a %d for its index.
var repeatedEvents = []struct{ name, path, format string }{
	{"chat usage", chatPath, `{"model":"m%d","choices":[{"delta":{"content":"a"}}],"usage":{"prompt_tokens":1,"completion_tokens":2}}`},
	{"responses tools", responsesPath, `{"type":"response.output_item.done","item":{"type":"web_search_call","id":"%d"}}`},
	{"messages usage", messagesPath, `{"type":"message_delta","usage":{"count%d":1,"iterations":[{"type":"compaction","input_tokens":1}]}}`},
	{"messages fallbacks", messagesPath, `{"type":"content_block_start","content_block":{"type":"fallback","from":{"model":"m%d"}}}`},
	{"gemini searches", geminiStreamPath, `{"candidates":[{"groundingMetadata":{"webSearchQueries":["%d"]}}],"usageMetadata":{"promptTokenCount":1}}`},
	{"images", imagesPath, `{"type":"image_edit.completed","usage":{"input_tokens":%d}}`},
}

func buildStream(format string, eventCount int) (stream []byte) {
	for i := range eventCount {
		stream = fmt.Appendf(stream, "data: "+format+"\n\n", i)
	}
	return stream
}

func TestStreamRetainsBoundedMemory(t *testing.T) {
	for _, c := range repeatedEvents {
		stream, call := buildStream(c.format, 10_000), newCall(t, c.path, streamRequest)
		events := provider.NewEventReader(bytes.NewReader(stream), provider.EventStream, call.ObserveEvent)
		before := measureMemory()
		if _, err := io.Copy(io.Discard, events); err != nil {
			t.Fatal(err)
		}
		if got := int64(measureMemory().HeapAlloc - before.HeapAlloc); got > 96<<10 {
			t.Errorf("%s: retains %d bytes of a stream of %d", c.name, got, len(stream))
		}
		runtime.KeepAlive(events)
	}
}

func BenchmarkStream(b *testing.B) {
	for _, c := range repeatedEvents {
		for _, eventCount := range []int{1000, 100_000} {
			b.Run(fmt.Sprintf("%s/events=%d", c.name, eventCount), func(b *testing.B) {
				stream := buildStream(c.format, eventCount)
				b.SetBytes(int64(len(stream)))
				for b.Loop() {
					call := newCall(b, c.path, streamRequest)
					_, _ = io.Copy(io.Discard, provider.NewEventReader(bytes.NewReader(stream), provider.EventStream, call.ObserveEvent))
					call.GetStreamOutcome()
				}
			})
		}
	}
}

// Whatever a provider sends, and however it is split, the caller receives the same
// bytes, and the usage is valid for a Settle.
func FuzzEventReader(f *testing.F) {
	for _, c := range streamCases {
		f.Add(c.stream)
	}
	f.Fuzz(func(t *testing.T, stream string) {
		const asksForUsage = `{"model":"m","stream":true,"stream_options":{"include_usage":true}}`
		for _, path := range modelCallPaths {
			whole, expected := readStream(t, path, asksForUsage, detectFraming(stream), strings.NewReader(stream))
			split, got := readStream(t, path, asksForUsage, detectFraming(stream), iotest.DataErrReader(iotest.OneByteReader(strings.NewReader(stream))))
			if whole != stream || split != whole || formatOutcome(got) != formatOutcome(expected) {
				t.Fatalf("%s: whole %q %+v, split %q %+v", path, whole, expected, split, got)
			}
			assertValidUsage(t, got.Usage)
		}
	})
}
