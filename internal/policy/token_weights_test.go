package policy_test

import (
	"fmt"
	"testing"
)

const tokenLimitKeys = "unit: tokens, window: day, max: 1"

func TestTokenWeights(t *testing.T) {
	weights := parseLimit(t, tokenLimitKeys+", token_weights: {cache_read: 0.1, cache_write: 0, output: 5}").TokenWeights
	assertEqual(t, "parts", weights.WeighTokens(0, [4]int64{1000, 100, 11, 50}), 1502)
	assertEqual(t, "unsplit", weights.WeighTokens(10, [4]int64{}), 50)
	highest := parseLimit(t, tokenLimitKeys+", token_weights: {input: 1000}").TokenWeights
	assertEqual(t, "highest", highest.WeighTokens(0, [4]int64{1e12}), 1e15)
}

func TestTokenWeightsCannotChangeUnderOneName(t *testing.T) {
	unweighted := parseLimit(t, tokenLimitKeys).Shape
	assertEqual(t, "weights of 1", parseLimit(t, tokenLimitKeys+", token_weights: {input: 1}").CheckUnchanged(unweighted), nil)
	assertEqual(t, "error", fmt.Sprint(parseLimit(t, tokenLimitKeys+", token_weights: {output: 5}").CheckUnchanged(unweighted)),
		"limit `a` has been counted another way (token_weights set to {input: 1, output: 5, cache_read: 1, cache_write: 1}): rename it, and it starts at zero")
}

func TestInvalidTokenWeightsAreRejected(t *testing.T) {
	for weights, expected := range map[string]string{
		"audio_input: 2": "unknown key",
		"input: 1001":    "write 0 to 1000",
		"input: 0.0001":  "more than 3 decimal places",

		"input: 0, output: 0, cache_read: 0, cache_write: 0": "counts nothing",
	} {
		assertParseError(t, "limits: {a: {"+tokenLimitKeys+", token_weights: {"+weights+"}}}", 1, expected)
	}
	assertParseError(t, "limits: {a: {unit: usd, window: day, max: 1, token_weights: {input: 2}}}", 1, "needs `unit: tokens`")
}
