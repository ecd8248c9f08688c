package provider

import (
	"bytes"
	"encoding/binary"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/ration/ration/internal/pricing"
)

const (
	// defaultOutputTokens is the estimate for an image, and for a request that sets no maximum.
	defaultOutputTokens = 4096
	// bytesPerToken is the usual approximation for English text and code.
	bytesPerToken = 4
	// attachmentTokens is about one large image. The size of an attachment does not predict
	// its tokens: counted as text, a photo would be a million.
	attachmentTokens = 1600
	// maxEstimate keeps a sum of several estimates within what Ration accepts in one call.
	maxEstimate = pricing.MaxCount / 10

	// These approximate speech. The byte rate is 64 kbit/s.
	compressedAudioBytesPerSecond = 8000
	audioTokensPerSecond          = 20
	spokenCharactersPerSecond     = 15
)

// estimateTokens rounds up.
func estimateTokens(textBytes int64) int64 { return divideUp(max(textBytes, 0), bytesPerToken) }

func divideUp(dividend, divisor int64) int64 { return (dividend + divisor - 1) / divisor }

// inputSize measures JSON that a model reads. All of it counts as text, since tools and schemas
// are input too, except for encoded data.
type inputSize struct {
	textBytes int64
	// An attachment has a declared type, encoded data, or both.
	declaredCount, fileCount int64
}

// addJSON adds data as text. addMember must then be called with each of its members.
func (s *inputSize) addJSON(data []byte) {
	s.textBytes += int64(len(data) - 5*bytes.Count(data, []byte(`\u00`))) // Go writes <, > and & as six-byte escapes.
}

func (s *inputSize) addMember(m *member) {
	switch string(m.name) {
	case "type":
		switch string(m.stringValue) {
		case "image", "image_url", "input_image", "computer_screenshot", "image_generation_call",
			"document", "file", "input_file", "input_audio", "video_url":
			s.declaredCount++
		}
	case "inlineData", "inline_data", "fileUri", "file_uri":
		s.declaredCount++
	case "data", "file_data", "url", "image_url", "result":
		if m.isBlob() {
			s.fileCount++
			s.textBytes -= int64(len(m.stringValue))
		}
	case "encrypted_content", "signature", "thoughtSignature", "thought_signature":
		if m.isBlob() { // A conversation has many short ones, so each counts as at most an attachment.
			s.textBytes -= max(int64(len(m.stringValue))-attachmentTokens*bytesPerToken, 0)
		}
	}
}

func (s *inputSize) countAttachmentTokens() int64 {
	return max(s.declaredCount, s.fileCount) * attachmentTokens
}

func (s *inputSize) estimateTokens() int64 {
	return estimateTokens(s.textBytes) + s.countAttachmentTokens()
}

// outputSize measures the output that a response contains, for when its usage is not known.
type outputSize struct {
	deltaCount, byteCount int64
}

// addText adds one delta of a stream, or one part of a document.
func (o *outputSize) addText(byteCount int) {
	if byteCount > 0 {
		o.deltaCount, o.byteCount = o.deltaCount+1, o.byteCount+int64(byteCount)
	}
}

// addAttachment adds a generated image.
func (o *outputSize) addAttachment() { o.addText(attachmentTokens * bytesPerToken) }

// estimateTokens counts each delta as at least one token, however short it is.
func (o *outputSize) estimateTokens() int64 { return max(o.deltaCount, estimateTokens(o.byteCount)) }

func newTokenUsage(input, output int64) (usage modelUsage) {
	usage.Tokens[pricing.Input], usage.Tokens[pricing.Output] = min(input, maxEstimate), min(output, maxEstimate)
	return usage
}

// estimateOutput returns the maximum output of all the choices.
func (r *request) estimateOutput() int64 {
	perChoice := r.maxOutput
	if perChoice < 0 {
		perChoice = defaultOutputTokens
	}
	return int64(min(float64(perChoice)*float64(r.choiceCount), maxEstimate))
}

func estimateText(r *request) []modelUsage {
	return []modelUsage{newTokenUsage(r.input.estimateTokens(), r.estimateOutput())}
}

func estimateEmbeddings(r *request) []modelUsage {
	return []modelUsage{newTokenUsage(r.input.estimateTokens(), 0)}
}

func estimateImages(r *request) []modelUsage {
	tokens := newTokenUsage(r.input.estimateTokens(), r.estimateOutput())
	tokens.addDetail("image_input", r.input.countAttachmentTokens())
	tokens.addDetail("image_output", tokens.Tokens[pricing.Output])
	return orderEstimates(tokens, itemImage, r.choiceCount, strings.Contains(r.model, "gpt-image"))
}

func estimateTranscription(r *request) []modelUsage {
	seconds := max(r.audioSeconds, 1)
	tokens := newTokenUsage(r.input.estimateTokens()+seconds*audioTokensPerSecond, estimateTokens(seconds*spokenCharactersPerSecond))
	tokens.addDetail("audio_input", seconds*audioTokensPerSecond)
	return orderEstimates(tokens, itemAudioSecond, seconds, strings.Contains(r.model, "gpt-4o"))
}

func estimateSpeech(r *request) []modelUsage {
	characterCount := max(int64(utf8.RuneCountInString(parseJSON(r.speechInput).Str)), 1)
	tokens := newTokenUsage(r.input.estimateTokens(), divideUp(characterCount*audioTokensPerSecond, spokenCharactersPerSecond))
	tokens.addDetail("audio_output", tokens.Tokens[pricing.Output])
	return orderEstimates(tokens, itemCharacter, characterCount, strings.Contains(r.model, "gpt-"))
}

// orderEstimates returns the estimates of a call that some models bill by tokens, and others by item.
func orderEstimates(tokens modelUsage, item string, itemCount int64, isBilledByTokens bool) []modelUsage {
	estimates := []modelUsage{{}, tokens}
	estimates[0].addItem(item, itemCount)
	if isBilledByTokens {
		slices.Reverse(estimates)
	}
	return estimates
}

// estimateAudioSeconds returns the duration of a file of size bytes that starts with header.
func estimateAudioSeconds(header []byte, size int64) int64 {
	const wavRateOffset, wavHeaderBytes = 28, 44
	if len(header) >= wavHeaderBytes && string(header[:4]) == "RIFF" && string(header[8:16]) == "WAVEfmt " {
		if bytesPerSecond := binary.LittleEndian.Uint32(header[wavRateOffset:]); bytesPerSecond > 0 {
			return divideUp(size-wavHeaderBytes, int64(bytesPerSecond))
		}
	}
	return divideUp(size, compressedAudioBytesPerSecond)
}
