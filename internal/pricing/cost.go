package pricing

import (
	"math/big"
	"math/bits"
	"slices"
)

// MaxCostNanoUSD is the highest cost of a call: 1,000,000 USD.
const MaxCostNanoUSD = 1_000_000_000_000_000

// A Cost is summed in femto-dollars (10^-15), in which a price in nano-dollars per million
// tokens is the price of one token.
const (
	femtoPerNano = 1_000_000
	femtoPerPico = 1_000
)

// Cost is the exact cost of one call, summed over the models that it used. Its zero value is
// no cost. It allocates only for an item with no price, for several multipliers, or for a
// multiplier that gives a price more than nine decimal places.
type Cost struct {
	// UnpricedItems are the sorted names of the items that were used and had no price.
	UnpricedItems []string
	// HasUnpricedTokens is set if tokens were used with a nil price, or with a price that has
	// only per_item.
	HasUnpricedTokens bool

	high, low uint64   // the 128-bit sum of the terms whose price is an integer
	scaled    *big.Rat // the sum of the other terms; nil for none
}

// AddPrice adds the cost of q at price, which is nil if the model has none. q must pass
// [Quantities.CheckTokenDetails].
func (c *Cost) AddPrice(price *Price, q *Quantities, call *Call) {
	if price == nil {
		price = &noPrice
	}
	applied := price.matchRules(q, call)
	if applied == 0 && price.hasTokens && len(q.TokenDetails) == 0 {
		c.addFlatTokens(&price.flat, q)
		if !call.SkipsPerRequest {
			c.addProduct(femtoPerNano, price.flat.PerRequest)
		}
	} else {
		c.addAmounts(price, applied, q, call)
	}
	if len(q.ItemCounts) > 0 {
		c.addItems(price, applied, q)
	}
}

// AddFlat adds the cost of q at flat, with flat.PerRequest.
func (c *Cost) AddFlat(flat *Flat, q *Quantities) {
	c.addFlatTokens(flat, q)
	c.addProduct(femtoPerNano, flat.PerRequest)
	if len(q.ItemCounts) > 0 {
		c.addItems(&noPrice, 0, q)
	}
}

// RoundUp returns the cost in whole nano-dollars. ok is false if that is above [MaxCostNanoUSD].
func (c *Cost) RoundUp() (nanoUSD int64, ok bool) {
	if c.high >= femtoPerNano {
		return 0, false
	}
	quotient, remainder := bits.Div64(c.high, c.low, femtoPerNano)
	if quotient > MaxCostNanoUSD {
		return 0, false
	}
	if c.scaled != nil {
		return roundUpScaled(c.scaled, quotient, remainder)
	}
	if remainder > 0 {
		quotient++
	}
	return int64(quotient), quotient <= MaxCostNanoUSD
}

// roundUpScaled returns wholeNanoUSD plus the ceiling of scaled plus remainder, which are in
// femto-dollars.
func roundUpScaled(scaled *big.Rat, wholeNanoUSD, remainder uint64) (nanoUSD int64, ok bool) {
	sum := new(big.Int).SetUint64(remainder + femtoPerNano)
	sum.Mul(sum, scaled.Denom()).Add(sum, scaled.Num()).Sub(sum, big.NewInt(1))
	sum.Quo(sum, new(big.Int).Mul(scaled.Denom(), big.NewInt(femtoPerNano)))
	sum.Add(sum, new(big.Int).SetUint64(wholeNanoUSD))
	return sum.Int64(), sum.IsInt64() && sum.Int64() <= MaxCostNanoUSD
}

var noPrice Price

func (c *Cost) addFlatTokens(flat *Flat, q *Quantities) {
	c.addProduct(q.Unsplit, max(flat.Input, flat.Output))
	c.addProduct(q.Tokens[Input], flat.Input)
	c.addProduct(q.Tokens[Output], flat.Output)
	c.addProduct(q.Tokens[CacheRead], flat.CacheRead)
	c.addProduct(q.Tokens[CacheWrite], flat.CacheWrite)
}

// addAmounts adds the tokens of q and per_request, at price with the applied rules.
func (c *Cost) addAmounts(price *Price, applied ruleSet, q *Quantities, call *Call) {
	perRequest := price.findTokenRate(applied, PerRequestKey)
	if !call.SkipsPerRequest {
		c.addProduct(femtoPerNano, perRequest.amount) // A multiplier scales only token prices.
	}
	addTokens := func(count int64, r rate) {
		c.HasUnpricedTokens = c.HasUnpricedTokens || !r.isSet && !perRequest.isSet
		c.addScaledProduct(count, r)
	}
	remaining := q.Tokens
	for name, count := range q.TokenDetails {
		kind, isKnown := FindKind(name)
		if r := price.findTokenRate(applied, name); isKnown && r.isSet {
			addTokens(count, r)
			remaining[kind.Part] -= count
		}
	}
	for part, count := range remaining {
		if count > 0 {
			addTokens(count, price.findPartRate(applied, Part(part)))
		}
	}
	if q.Unsplit > 0 {
		addTokens(q.Unsplit, maxRate(price.findPartRate(applied, Input), price.findPartRate(applied, Output)))
	}
}

func (c *Cost) addItems(price *Price, applied ruleSet, q *Quantities) {
	for name, count := range q.ItemCounts {
		if picoUSD, isSet := price.findItemPrice(applied, name); isSet {
			c.addProduct(count*femtoPerPico, picoUSD)
		} else if i, found := slices.BinarySearch(c.UnpricedItems, name); count > 0 && !found {
			c.UnpricedItems = slices.Insert(c.UnpricedItems, i, name)
		}
	}
}

// addProduct adds count times amount. The high word saturates, far above MaxCostNanoUSD.
func (c *Cost) addProduct(count, amount int64) {
	high, low := bits.Mul64(uint64(count), uint64(amount))
	var carry uint64
	c.low, carry = bits.Add64(c.low, low, 0)
	c.high = min(c.high+high+carry, femtoPerNano)
}

func (c *Cost) addScaledProduct(count int64, r rate) {
	if amount, isExact := r.toInt64(); isExact {
		c.addProduct(count, amount)
		return
	}
	term := r.toRat()
	term.Mul(term, new(big.Rat).SetInt64(count))
	if c.scaled != nil {
		term.Add(term, c.scaled)
	}
	c.scaled = term
}
