package store

import (
	"encoding/hex"
	"encoding/json"
	"reflect"
	"testing"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/pricing"
	"github.com/ration/ration/internal/quota"
)

// The bytes in this file are those of stored formats 1 and 2. An encoding may be extended, but
// these values must keep their bytes.

var goldenHolds = []quota.Hold{
	{Limit: 3, Period: 1_799_712_000_000_000, Subject: "ann", Amount: 100},
	{Limit: -4, Subject: "4:acme", Slot: 1_799_784_000_000_000, Amount: 1},
	{Limit: 5, Amount: -7},
}

const goldenHoldsHex = "0680b4abb40d00c80101" + "070080c0f0df9bb9b206020c343a61636d65" + "0a00000d00"

// assertGoldenBytes checks that value encodes to expectedHex, and that those bytes decode to value.
func assertGoldenBytes[T any](t *testing.T, value T, expectedHex string, encode func(T) []byte, decode func([]byte) (T, error)) {
	t.Helper()
	if actual := hex.EncodeToString(encode(value)); actual != expectedHex {
		t.Errorf("%+v encodes to %s, expected %s", value, actual, expectedHex)
	}
	stored, err := hex.DecodeString(expectedHex)
	if err != nil {
		t.Fatal(err)
	}
	if decoded, err := decode(stored); err != nil || !reflect.DeepEqual(decoded, value) {
		t.Errorf("%s decodes to %+v, %v, expected %+v", expectedHex, decoded, err, value)
	}
}

func TestHoldsMatchStoredBytes(t *testing.T) {
	assertGoldenBytes(t, goldenHolds, goldenHoldsHex,
		func(holds []quota.Hold) []byte { return appendHolds(nil, holds, "ann") },
		func(stored []byte) ([]quota.Hold, error) { return unpackHolds(stored, "ann") })
}

func TestTermsMatchStoredBytes(t *testing.T) {
	price := &pricing.Flat{Input: 3000, Output: 15000, CacheRead: 300, CacheWrite: 3750, PerRequest: 7}
	for expectedHex, terms := range map[string]quota.PricesAndHolds{
		"":                    {},
		"04":                  {NeedsPrice: true},
		"00" + goldenHoldsHex: {Holds: goldenHolds},
		"02f02eb0ea01d804cc3a0e" + goldenHoldsHex: {Format1Price: price, Holds: goldenHolds},
		"2402" + goldenHoldsHex:                   {PolicyVersion: 1, NeedsPrice: true, Holds: goldenHolds},
		"28d804":                                  {PolicyVersion: 300, IsContinuation: true},
		"3002020e02":                              {PolicyVersion: 1, Attempts: []quota.Attempt{{ID: 7, Abandoned: true}}},
	} {
		assertGoldenBytes(t, terms, expectedHex,
			func(terms quota.PricesAndHolds) []byte { return appendTerms(nil, &terms, "ann") },
			func(stored []byte) (quota.PricesAndHolds, error) { return unpackTerms(stored, "ann") })
	}
}

// The views read these keys too.
func TestDetailsMatchStoredJSON(t *testing.T) {
	for expected, details := range map[string]*quota.Details{
		``:                    nil,
		`{"s":"-2024-08-06"}`: {ModelSuffix: "-2024-08-06"},
		`{"m":"big","t":"flex","d":{"audio_input":1,"reasoning":2},"i":{"web_search":3},"p":0}`: {
			Model: "big", ServiceTier: "flex", TokenDetails: map[string]int64{"reasoning": 2, "audio_input": 1},
			ItemCounts: map[string]int64{"web_search": 3}, ProviderCostNanoUSD: new(int64(0)),
		},
		`{"a":[{"model":"x","input_tokens":1,"output_tokens":2,"cache_read_tokens":3,"cache_write_tokens":4,"token_details":{"reasoning":1}}],"u":[{},{"model":"x"},{"item":"image"}]}`: {
			AdditionalModels: []quota.ModelUsage{{Model: "x", Input: 1, Output: 2, CacheRead: 3, CacheWrite: 4, TokenDetails: map[string]int64{"reasoning": 1}}},
			MissingPrices:    []quota.MissingPrice{{}, {Model: "x"}, {Item: "image"}},
		},
	} {
		assertGoldenBytes(t, details, hex.EncodeToString([]byte(expected)), func(d *quota.Details) []byte { return appendDetails(nil, d) }, decodeDetails)
	}
}

func TestTimelineMatchesStoredBytes(t *testing.T) {
	timeline := counter.Timeline{
		At: 1_799_784_000_000_000, Rate: 1000, Carry: 5,
		Slots: []counter.Slot{{End: 1_799_870_400_000_000, Used: 70, Reserved: 30}},
	}
	const expectedHex = "000664e4ddfe1000" + "00000000000003e8" + "0000000000000005" +
		"000664f8fbd57000" + "0000000000000046" + "000000000000001e"
	assertGoldenBytes(t, timeline, expectedHex,
		func(timeline counter.Timeline) []byte { return appendTimeline(nil, &timeline) }, unpackTimeline)
}

func TestMemoMatchesStoredJSON(t *testing.T) {
	for expected, memo := range map[string]counter.State{
		`{"alerted":[80,100]}`:                        {Alerted: []int{80, 100}},
		`{"adapted":{"value":8,"cut_at":9}}`:          {Adaptive: &counter.AdaptiveState{Max: 8, DecreasedAt: 9}},
		`{"adapted":{"value":8,"cut_at":9,"good":2}}`: {Adaptive: &counter.AdaptiveState{Max: 8, DecreasedAt: 9, SuccessAmount: 2}},
		`{"wants":[{"member":12844860255940423063,"weight":1}]}`: {
			Demands: []counter.MemberDemand{{Member: 12844860255940423063, Weight: 1}},
		},
		`{"wants":[{"member":1,"weight":2,"load":3,"unmet":4,"unmet_until":5,"freed":6,"freed_until":7,"renew_until":8}]}`: {
			Demands: []counter.MemberDemand{{Member: 1, Weight: 2, Load: 3, Unmet: 4, UnmetUntil: 5, Freed: 6, FreedUntil: 7, RenewUntil: 8}},
		},
	} {
		encode := func(memo counter.State) []byte {
			encoded, err := json.Marshal(&memo)
			if err != nil {
				t.Fatal(err)
			}
			return encoded
		}
		decode := func(stored []byte) (memo counter.State, err error) {
			err = json.Unmarshal(stored, &memo)
			return memo, err
		}
		assertGoldenBytes(t, memo, hex.EncodeToString([]byte(expected)), encode, decode)
	}
}

// ration.user_spend_by_hour is keyed by a hash of this text, so equivalent JSON is not enough.
func TestLabelsMatchStoredJSON(t *testing.T) {
	const expected = `{"Z":"Vendor/Big","a":"\u0008\u0009\u000a\u000c\u000d"}`
	if actual := string(appendLabels(nil, map[string]string{"a": "\b\t\n\f\r", "Z": "Vendor/Big"})); actual != expected {
		t.Errorf("labels encode to %s, expected %s", actual, expected)
	}
}

func TestLabelsAreEncodedWithoutAllocation(t *testing.T) {
	buffer := make([]byte, 0, 256)
	for expected, labels := range map[string]map[string]string{
		``:                                  nil,
		`{"a":"","model":"m","plan":"pro"}`: {"plan": "pro", "model": "m", "a": ""},
		"{\"é\":\"</&😀\u2028\x7f>\"}":       {"é": "</&😀\u2028\x7f>"},
		`{"\"":"a\\b\u001f"}`:               {`"`: "a\\b\x1f"},
	} {
		if actual := string(appendLabels(buffer, labels)); actual != expected {
			t.Errorf("labels encode to %s, expected %s", actual, expected)
		}
		if count := testing.AllocsPerRun(10, func() { appendLabels(buffer, labels) }); count > 0 {
			t.Errorf("encoding %s took %v allocations, expected none", expected, count)
		}
	}
}
