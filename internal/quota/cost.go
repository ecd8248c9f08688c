package quota

import (
	"cmp"
	"slices"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/pricing"
)

// This file decides the cost of a usage. A reservation stores the number of the policy version
// whose prices it uses. The rules have the prices of the version in force; the caller of a batch
// or an audit loads those of the earlier versions that it needs.

// PolicyVersion identifies one applied policy. The number alone does not, because a restore from
// a backup can lead to its reuse.
type PolicyVersion struct {
	Number    int32
	AppliedAt dbtime.Time
}

// OldPrices has the prices of policy versions that are no longer in force. The value is nil for
// a version that cannot be parsed.
type OldPrices map[PolicyVersion]*pricing.Table

// getVersionNumber returns the number of the policy in force. It is 1 for one that is not stored.
func (r *Rules) getVersionNumber() int32 {
	if len(r.PolicyVersions) == 0 {
		return 1
	}
	return r.PolicyVersions[len(r.PolicyVersions)-1].Number
}

// FindOldVersion returns the policy version with that number, unless it is the one in force.
func (r *Rules) FindOldVersion(number int32) (_ PolicyVersion, found bool) {
	old := r.PolicyVersions[:max(0, len(r.PolicyVersions)-1)]
	index, found := slices.BinarySearchFunc(old, number, func(v PolicyVersion, number int32) int { return cmp.Compare(v.Number, number) })
	if !found {
		return PolicyVersion{}, false
	}
	return old[index], true
}

// findBackdatedVersion returns the policy version that was in force when the call's usage
// occurred, if that is an old one and the call needs its prices.
func (r *Rules) findBackdatedVersion(call *Call) (_ PolicyVersion, found bool) {
	if call.OccurredAt == 0 || call.Usage.CostGiven {
		return PolicyVersion{}, false
	}
	for i, version := range slices.Backward(r.PolicyVersions) {
		if version.AppliedAt <= call.OccurredAt {
			return version, i < len(r.PolicyVersions)-1
		}
	}
	return PolicyVersion{}, false
}

// findPrices returns the prices of the policy version with that number, or nil.
func (r *Rules) findPrices(number int32, oldPrices OldPrices) *pricing.Table {
	if number == r.getVersionNumber() {
		return &r.Policy.Prices
	}
	version, _ := r.FindOldVersion(number)
	return oldPrices[version]
}

// planPrices adds to b.OldPrices the version that the call needs, if any. r is its reservation or nil.
func (b *Batch) planPrices(call *Call, r *Reservation) {
	version, isNeeded := b.rules.findBackdatedVersion(call)
	if r != nil {
		number := r.PricesAndHolds.PolicyVersion
		if isNeeded = call.HasUsage && number != b.rules.getVersionNumber(); isNeeded {
			version, isNeeded = b.rules.FindOldVersion(number)
		}
	}
	if !isNeeded {
		return
	}
	if b.OldPrices == nil {
		b.OldPrices = OldPrices{}
	}
	b.OldPrices[version] = nil
}

// costSource says where a cost came from. The lower of two values is preferred.
type costSource uint8

const (
	fromCaller costSource = iota
	fromServedPrice
	fromProvider
	fromRequestedPrice
	fromSomePrices // an item or an additional model has no price
	fromNoPrice    // the main model has no price
)

// pricer computes the costs of one reservation.
type pricer struct {
	table *pricing.Table // of policyVersion; nil if that is zero or cannot be loaded
	call  pricing.Call

	// These are copied from [PricesAndHolds]. A pointer to it would move each new event to the heap.
	policyVersion int32
	needsPrice    bool
	format1Price  *pricing.Flat
}

// newPricer returns the pricer of the reservation that was made at reservedAt by the key called actor.
func (r *Rules) newPricer(terms *PricesAndHolds, origin *Origin, actor string, reservedAt dbtime.Time, oldPrices OldPrices) pricer {
	return pricer{
		table: r.findPrices(terms.PolicyVersion, oldPrices),
		call: pricing.Call{
			CreatedAt: cmp.Or(origin.OccurredAt, reservedAt).ToStd(), User: origin.User, Labels: origin.Labels, DefaultCaller: actor,
			SkipsPerRequest: terms.IsContinuation,
		},
		policyVersion: terms.PolicyVersion, needsPrice: terms.NeedsPrice, format1Price: terms.Format1Price,
	}
}

func (b *Batch) newPricer(r *Reservation) pricer {
	return b.rules.newPricer(&r.PricesAndHolds, &r.Origin, r.Actor, r.ReservedAt, b.OldPrices)
}

// hasPrices is false if the reservation's policy version is missing or cannot be parsed.
func (p *pricer) hasPrices() bool { return p.table != nil || p.policyVersion == 0 }

// pricedUsage is a usage with its cost.
type pricedUsage struct {
	Usage
	source      costSource
	isFree      bool        // every price that applies is written as zero
	isTooCostly bool        // the cost is above [MaxCostNanoUSD], so CostNanoUSD is meaningless
	validUntil  dbtime.Time // a call that is created from then on may cost something else; zero for never
}

// priceUsage returns u with its cost, rounded up to a nano-dollar. That is the first of: the
// caller's cost; the prices of the models that served; the provider's figure; the requested
// model's price, as an estimate.
func (p *pricer) priceUsage(u Usage) (result pricedUsage) {
	result.Usage = u.normalizeDetails(p.call.Labels)
	sum := costSum{isFree: true}
	if p.table == nil {
		sum.addFormat1Price(p, &result.Usage)
	} else {
		sum.addModels(p, &result.Usage)
	}
	result.Unpriced, result.isFree, result.validUntil = false, sum.isFree, sum.validUntil
	if u.CostGiven {
		return result
	}
	result.source = max(fromServedPrice, sum.source)
	if cost := u.GetDetails().ProviderCostNanoUSD; cost != nil && (sum.source > fromServedPrice || sum.usesCatchAll) {
		result.CostNanoUSD, result.source = *cost, fromProvider
		return result
	}
	cost, ok := sum.cost.RoundUp()
	result.CostNanoUSD, result.isTooCostly = cost, !ok
	result.Estimated, result.Unpriced = u.Estimated || sum.usesRequestedPrice, sum.source >= fromSomePrices
	if len(sum.missing) > 0 {
		details := *result.Details
		if details.MissingPrices = sum.missing; sum.source == fromNoPrice {
			details.MissingPrices = slices.Insert(sum.missing, 0, MissingPrice{})
		}
		result.Details = &details
	}
	return result
}

// costSum is the cost of the models of one usage, with what it depended on.
type costSum struct {
	cost       pricing.Cost
	source     costSource
	missing    []MissingPrice // except for the main model's, which is source == fromNoPrice
	validUntil dbtime.Time

	usesRequestedPrice, usesCatchAll, isFree bool
}

func (s *costSum) addModels(p *pricer, u *Usage) {
	d, call := u.GetDetails(), p.call
	requested := call.Labels[LabelModel]
	mainModel := d.getModel(requested)
	call.Model, call.ServiceTier = mainModel, d.ServiceTier
	// A named model may have a price per request, so no tokens does not mean no cost.
	if !s.addModel(p.table, requested, &call, new(u.getMainQuantities())) && (mainModel != "" || u.hasQuantities()) {
		s.source = fromNoPrice
	}
	s.addMissingItems()
	for i := range d.AdditionalModels {
		m := &d.AdditionalModels[i]
		call.Model = cmp.Or(m.Model, mainModel)
		// Each model pays its own per_request once. One that takes the requested model's price has none.
		call.SkipsPerRequest = p.call.SkipsPerRequest || isSameModel(mainModel, call.Model) ||
			slices.ContainsFunc(d.AdditionalModels[:i], func(earlier ModelUsage) bool { return isSameModel(earlier.Model, call.Model) }) ||
			p.table.FindServedPrice(requested, call.Model) == nil
		if !s.addModel(p.table, requested, &call, new(m.getQuantities())) && (call.Model != mainModel || s.source != fromNoPrice) {
			s.addMissingPrice(MissingPrice{Model: call.Model})
		}
	}
}

// isSameModel reports whether a and b are equal, or one is a snapshot of the other.
func isSameModel(a, b string) bool { return pricing.IsSameModel(a, b) || pricing.IsSameModel(b, a) }

// addModel adds the cost of q on call.Model, and reports whether that has a price for its tokens.
func (s *costSum) addModel(table *pricing.Table, requested string, call *pricing.Call, q *pricing.Quantities) (hasPrice bool) {
	price := table.FindServedPrice(requested, call.Model)
	if price == nil && call.Model != requested {
		if price = table.FindPrice(requested); price != nil {
			s.usesRequestedPrice, s.source = true, max(s.source, fromRequestedPrice)
		}
	}
	s.usesCatchAll, s.isFree = s.usesCatchAll || price.IsCatchAll(), s.isFree && price.IsFree()
	if price == nil {
		return false
	}
	if next, found := price.FindNextChange(call.CreatedAt); found {
		s.validUntil = min(cmp.Or(s.validUntil, dbtime.FromStd(next)), dbtime.FromStd(next))
	}
	s.cost.HasUnpricedTokens = false
	s.cost.AddPrice(price, q, call)
	return !s.cost.HasUnpricedTokens
}

// addFormat1Price adds all of u at the one price that stored format 1 kept with a reservation.
func (s *costSum) addFormat1Price(p *pricer, u *Usage) {
	d := u.GetDetails()
	if s.isFree = false; p.needsPrice && (p.call.Labels[LabelModel] != "" || u.hasQuantities()) {
		s.source = fromNoPrice
		return
	}
	if d.Model != "" || len(d.AdditionalModels) > 0 {
		s.usesRequestedPrice, s.source = true, fromRequestedPrice
	}
	s.cost.AddFlat(cmp.Or(p.format1Price, &noFormat1Price), &pricing.Quantities{Unsplit: u.Unsplit, Tokens: u.getParts(), ItemCounts: d.ItemCounts})
	s.addMissingItems()
}

var noFormat1Price pricing.Flat

func (s *costSum) addMissingItems() {
	for _, item := range s.cost.UnpricedItems {
		s.addMissingPrice(MissingPrice{Item: item})
	}
}

func (s *costSum) addMissingPrice(missing MissingPrice) {
	if s.source = max(s.source, fromSomePrices); !slices.Contains(s.missing, missing) {
		s.missing = append(s.missing, missing)
	}
}

// priceFirstEvent sets the policy version and the usage of a new Reserve or Record. isFree says
// that the model's price is written as zeros, and that the usage costs nothing.
func (b *Batch) priceFirstEvent(call *Call, event *Event) (isFree bool, err error) {
	terms := &event.PricesAndHolds
	terms.PolicyVersion, terms.IsContinuation = b.rules.getVersionNumber(), call.IsContinuation
	p := b.rules.newPricer(terms, &event.Origin, call.Actor, b.now, nil)
	priced := p.priceUsage(call.Usage)
	if version, found := b.rules.findBackdatedVersion(call); found && b.OldPrices[version] != nil {
		p.table = b.OldPrices[version]
		if old := p.priceUsage(call.Usage); old.source <= priced.source {
			priced, terms.PolicyVersion = old, version.Number
		}
	}
	if priced.validUntil != 0 && call.OccurredAt == 0 {
		// b.now may be an estimate, and the event must be stored at a time that has the same price.
		b.validity.End = min(b.validity.End, priced.validUntil)
	}
	event.Usage, err = p.checkPricedUsage(call, &priced, call.FallbackCost)
	return priced.isFree && event.Usage.CostNanoUSD == 0, err
}

// priceCall returns the usage of a call on an existing reservation, with its cost.
func (p *pricer) priceCall(call *Call, fallbackCost *int64) (Usage, error) {
	if !p.hasPrices() && !call.Usage.CostGiven {
		return Usage{}, newUnreadablePricesError(p.policyVersion) // If the rules are stale, the batch is retried.
	}
	return p.checkPricedUsage(call, new(p.priceUsage(call.Usage)), fallbackCost)
}

// checkPricedUsage returns the usage to store. Usage that has happened is charged even if it has
// no price, but under a usd limit an estimate is then an error. fallbackCost, if positive,
// replaces the missing price of the main model under such a limit.
func (p *pricer) checkPricedUsage(call *Call, priced *pricedUsage, fallbackCost *int64) (Usage, error) {
	switch u := &priced.Usage; {
	case priced.isTooCostly:
		return Usage{}, NewInvalidFieldError(call.GetUsageField(), "costs more than 1,000,000 USD at this model's prices: split the call")
	case !u.Unpriced || !p.needsPrice:
	case call.Op == Reserve || call.Op == Extend:
		return Usage{}, newNoPriceError(u.ListMissingPrices(p.call.Labels)[0], p.call.Labels[LabelModel], p.table)
	case priced.source == fromNoPrice && fallbackCost != nil && *fallbackCost > 0 && u.hasQuantities():
		u.CostNanoUSD, u.CostGiven, u.Estimated, u.Unpriced = *fallbackCost, true, true, false
		return u.normalizeDetails(p.call.Labels), nil
	}
	return priced.Usage, nil
}
