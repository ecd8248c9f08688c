package pricelist

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"maps"
	"math"
	"math/big"
	"regexp"
	"slices"
	"strconv"
	"time"

	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/pricing"
	"github.com/ration/ration/internal/usd"
)

// unit says what a key of the list's prices becomes in a policy.
type unit struct {
	key    string // of Rates.Amounts, or with isItem of Rates.PerItem
	isItem bool
	// divisor converts the list's dollars to the dollars of key.
	divisor int64
}

var unitsByListKey = map[string]unit{
	"input_mtok":              {"input", false, 1},
	"output_mtok":             {"output", false, 1},
	"cache_read_mtok":         {"cache_read", false, 1},
	"cache_write_mtok":        {"cache_write", false, 1},
	"cache_write_1h_mtok":     {"cache_write_1h", false, 1},
	"input_audio_mtok":        {"audio_input", false, 1},
	"output_audio_mtok":       {"audio_output", false, 1},
	"cache_audio_read_mtok":   {"audio_cache_read", false, 1},
	"input_image_mtok":        {"image_input", false, 1},
	"output_image_mtok":       {"image_output", false, 1},
	"cache_image_read_mtok":   {"image_cache_read", false, 1},
	"input_video_mtok":        {"video_input", false, 1},
	"output_video_mtok":       {"video_output", false, 1},
	"cache_video_read_mtok":   {"video_cache_read", false, 1},
	"output_reasoning_mtok":   {"reasoning", false, 1},
	"requests_kcount":         {pricing.PerRequestKey, false, 1000},
	"web_searches_kcount":     {"web_search", true, 1000},
	"storage_searches_kcount": {"file_search", true, 1000},
	"social_searches_kcount":  {"x_search", true, 1000},
	"code_executions_kcount":  {"code_execution", true, 1000},
	"input_mchars":            {"character", true, 1_000_000},
	"audio_hours":             {"audio_second", true, 3600},
}

// period is the whole price of a model from one date.
type period struct {
	start  time.Time // zero for the first
	prices map[unit]tieredPrice
}

// tieredPrice has the amounts of one unit, by the least input tokens to which each applies. The
// base is under 0.
type tieredPrice map[int64]int64

// convertPrices converts a model's `prices`: one object, or an array of them with constraints.
func convertPrices(value jsontext.Value) (*pricing.Price, error) {
	periods, err := parsePeriods(value)
	if err != nil {
		return nil, err
	}
	// A period replaces the whole price, and a rule only the keys that it names. So the first rule
	// of a period names every unit so far, and each of its tiers names those that differ.
	var rules []pricing.Rule
	units := map[unit]bool{{"input", false, 1}: true, {"output", false, 1}: true}
	for _, p := range periods {
		for u := range p.prices {
			units[u] = true
		}
		thresholds := p.listThresholds()
		for i, minInput := range thresholds {
			rule := pricing.Rule{EffectiveFrom: p.start, MinInputTokens: minInput, Amounts: map[string]int64{}, PerItem: map[string]int64{}}
			for u := range units {
				switch amount := p.getAmount(u, minInput); {
				case i > 0 && amount == p.getAmount(u, thresholds[i-1]):
				case u.isItem:
					rule.PerItem[u.key] = amount
				default:
					rule.Amounts[u.key] = amount
				}
			}
			if len(rule.Amounts)+len(rule.PerItem) > 0 {
				rules = append(rules, rule)
			}
		}
	}
	if len(rules)-1 > pricing.MaxRules {
		return nil, fmt.Errorf("its dates and tiers need more than %d rules", pricing.MaxRules)
	}
	price := pricing.NewPrice(rules[0].Rates, rules[1:])
	if _, err := policy.Parse("", []byte("limits: {}\nprices: {model: "+policy.FormatPrice(price)+"}")); err != nil {
		parseErr, _ := errors.AsType[*policy.Error](err)
		return nil, errors.New(parseErr.Message)
	}
	return price, nil
}

// listThresholds returns 0 and the start of each tier of any unit, ascending.
func (p *period) listThresholds() []int64 {
	thresholds := []int64{0}
	for _, tiers := range p.prices {
		thresholds = slices.AppendSeq(thresholds, maps.Keys(tiers))
	}
	slices.Sort(thresholds)
	return slices.Compact(thresholds)
}

// getAmount returns the price of u for a call with inputTokens. In the list, tokens with no price
// take that of the wider class, and anything else with no price is free.
func (p *period) getAmount(u unit, inputTokens int64) int64 {
	tiers, isSet := p.prices[u]
	if kind, isKind := pricing.FindKind(u.key); !isSet && isKind {
		return p.getAmount(unit{kind.Part.String(), false, 1}, inputTokens)
	}
	if !isSet && (u.key == "cache_read" || u.key == "cache_write") {
		return p.getAmount(unit{"input", false, 1}, inputTokens)
	}
	var start int64
	for minInput := range tiers {
		if minInput <= inputTokens {
			start = max(start, minInput)
		}
	}
	return tiers[start]
}

type conditionalPrices struct {
	Constraint map[string]string         `json:"constraint"`
	Prices     map[string]jsontext.Value `json:"prices"`
}

// parsePeriods returns at least one period. As in the list, the last one that has started
// applies, and the first applies before any has.
func parsePeriods(value jsontext.Value) (periods []period, err error) {
	entries := make([]conditionalPrices, 1)
	if value.Kind() == '[' {
		err = json.Unmarshal(value, &entries)
	} else {
		err = json.Unmarshal(value, &entries[0].Prices)
	}
	if err != nil || len(entries) == 0 || len(entries) > pricing.MaxRules {
		return nil, fmt.Errorf("`prices` is not an object, or an array of 1 to %d conditional prices", pricing.MaxRules)
	}
	for _, e := range entries {
		var p period
		if p.start, err = parseConstraint(e.Constraint); err != nil {
			return nil, err
		}
		if p.prices, err = parsePrices(e.Prices); err != nil {
			return nil, err
		}
		if p.start.IsZero() {
			periods = nil // It always applies, so the earlier ones never do.
		}
		periods = append(periods, p)
	}
	periods[0].start = time.Time{}
	return periods, nil
}

// parseConstraint returns the start date, or the zero time if there is no constraint.
func parseConstraint(constraint map[string]string) (time.Time, error) {
	if len(constraint) == 0 {
		return time.Time{}, nil
	}
	if _, isDaily := constraint["start_time"]; isDaily {
		return time.Time{}, errors.New("its price depends on the time of day")
	}
	start, err := time.Parse(time.DateOnly, constraint["start_date"])
	if err != nil || len(constraint) > 1 {
		return time.Time{}, fmt.Errorf("its price has the unknown constraint %.100q", constraint)
	}
	return start, nil
}

// parsePrices reads one set of prices. An empty object is how the list says that a model is free.
func parsePrices(values map[string]jsontext.Value) (map[unit]tieredPrice, error) {
	prices := map[unit]tieredPrice{}
	for _, listKey := range slices.Sorted(maps.Keys(values)) {
		u, isKnown := unitsByListKey[listKey]
		if values[listKey].Kind() == 'n' && u.key != "input" && u.key != "output" {
			continue
		}
		if !isKnown {
			return nil, fmt.Errorf("a policy has no key for the price %.64q", listKey)
		}
		var err error
		if prices[u], err = u.parseTieredPrice(values[listKey]); err != nil {
			return nil, fmt.Errorf("%s %w", listKey, err)
		}
	}
	if len(prices) == 0 && (values == nil || len(values) > 0) {
		return nil, errors.New("its prices are missing or null")
	}
	// An embedding model has no output price, but no model has only an output price.
	if values["output_mtok"] != nil && values["input_mtok"] == nil {
		return nil, errors.New("it has output_mtok and no input_mtok")
	}
	// With no cache price, the list charges cached audio as audio. A policy would charge it as input.
	if _, hasCachePrice := prices[unitsByListKey["cache_read_mtok"]]; !hasCachePrice {
		for _, medium := range []string{"audio", "image", "video"} {
			uncached, cached := prices[unitsByListKey["input_"+medium+"_mtok"]], unitsByListKey["cache_"+medium+"_read_mtok"]
			if uncached != nil && prices[cached] == nil {
				prices[cached] = uncached
			}
		}
	}
	return prices, nil
}

// parseTieredPrice reads a number, or an object with a base and tiers.
func (u unit) parseTieredPrice(value jsontext.Value) (prices tieredPrice, err error) {
	var tiered struct {
		Base  jsontext.Value `json:"base"`
		Tiers []struct {
			Start uint32         `json:"start"` // The tier applies above it.
			Price jsontext.Value `json:"price"`
		} `json:"tiers"`
	}
	if value.Kind() != '{' {
		tiered.Base = value
	} else if err := json.Unmarshal(value, &tiered, json.RejectUnknownMembers(true)); err != nil || len(tiered.Tiers) > pricing.MaxRules {
		return nil, fmt.Errorf("is not a `base` with at most %d `tiers`", pricing.MaxRules)
	}
	prices = tieredPrice{}
	if prices[0], err = u.parseAmount(tiered.Base); err != nil {
		return nil, err
	}
	for _, tier := range tiered.Tiers {
		if prices[int64(tier.Start)+1], err = u.parseAmount(tier.Price); err != nil {
			return nil, err
		}
	}
	return prices, nil
}

// numberSyntax bounds the digits and the exponent, and so the time that parseAmount takes.
var numberSyntax = regexp.MustCompile(`^\d{1,20}(\.\d{1,40})?([eE][-+]?\d{1,2})?$`)

// parseAmount reads the decimal digits of value, and rounds them to the nearest amount that a
// policy can hold. The list has figures such as 0.18000000000000002.
func (u unit) parseAmount(value jsontext.Value) (int64, error) {
	if !numberSyntax.Match(value) {
		return 0, fmt.Errorf("is %.64q, which is not a number from 0 up", value)
	}
	unitsPerDollar := int64(math.Pow10(usd.Decimals))
	if u.isItem {
		unitsPerDollar = int64(math.Pow10(pricing.ItemPriceDecimals))
	}
	exact, _ := new(big.Rat).SetString(string(value))
	exact.Mul(exact, big.NewRat(unitsPerDollar, u.divisor))
	amount, err := strconv.ParseInt(exact.FloatString(0), 10, 64)
	if err != nil || amount == 0 && exact.Sign() != 0 {
		return 0, fmt.Errorf("is %s, which is out of the range of a price", value)
	}
	return amount, nil
}
