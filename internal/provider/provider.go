// Package provider reads the wire formats of the model APIs: OpenAI's and those compatible with
// it, Anthropic's, Gemini's and Bedrock's. The server calls [ParseUsage]. Transport calls
// [Classify], and follows a [Call] from its estimate to its [Outcome].
//
//   - endpoint.go classifies a request by its method and path.
//   - request.go, scan.go and estimate.go read a request, and estimate its usage.
//   - usage.go, node.go and each *_usage.go read the usage in a response.
//   - eventreader.go splits a stream into events, which stream.go and each *_stream.go accumulate.
//   - outcome.go and failure.go decide the charge, also where the usage is missing or invalid.
//   - each proxy_*.go says what the proxy may forward when its callers share one provider key.
//
// Time is linear in the size of the input. A stream takes the memory of its largest event.
package provider

import (
	"unsafe"

	"github.com/tidwall/gjson"
)

// A jsonValue is parsed on demand, without recursion and without copying the text.
type jsonValue = gjson.Result

// parseJSON does not copy data, so the result is valid only while data is unchanged.
func parseJSON(data []byte) jsonValue {
	return gjson.Parse(unsafe.String(unsafe.SliceData(data), len(data)))
}
