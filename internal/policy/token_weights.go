package policy

import (
	"github.com/ration/ration/internal/pricing"
)

const (
	tokenWeightDecimals = 3
	tokenWeightScale    = 1000 // the stored value of a weight of 1
	maxTokenWeight      = 1000
)

// TokenWeights is how much one token of each [pricing.Part] counts toward a limit, in
// thousandths. It is part of a [Shape], because it is the unit of the stored counters.
type TokenWeights [pricing.PartCount]int64

var defaultTokenWeights = TokenWeights{tokenWeightScale, tokenWeightScale, tokenWeightScale, tokenWeightScale}

// WeighTokens returns the weighted sum of a call's tokens, rounded up. Unsplit tokens take the
// higher of the weights of input and output. The counts must add up to at most [pricing.MaxCount].
func (w *TokenWeights) WeighTokens(unsplit int64, parts [pricing.PartCount]int64) int64 {
	sum := unsplit * max(w[pricing.Input], w[pricing.Output])
	for part, count := range parts {
		sum += count * w[part]
	}
	return (sum + tokenWeightScale - 1) / tokenWeightScale
}

// String returns w as it is written in a policy: "{input: 1, output: 5, cache_read: 0.1, cache_write: 1}".
func (w *TokenWeights) String() string {
	var all settings
	for part, weight := range w {
		all.addValue(pricing.PartNames[part], formatFixedPoint(weight, tokenWeightDecimals))
	}
	return all.formatMapping()
}

func (r *reader) readTokenWeights(f field) *TokenWeights {
	if !f.isPresent() {
		return nil
	}
	keys, weights := r.readFields(f, pricing.PartNames[:]...), defaultTokenWeights
	for part, name := range pricing.PartNames {
		if keys[name].isPresent() {
			weights[part] = r.readDecimal(keys[name], "", tokenWeightDecimals, maxTokenWeight)
		}
	}
	if weights == (TokenWeights{}) {
		r.reportError(f.line, "`token_weights` are all 0, so the limit counts nothing: raise one, or remove the limit")
	}
	if weights == defaultTokenWeights {
		return nil
	}
	return &weights
}
