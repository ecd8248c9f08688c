package quota

import (
	"cmp"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/pricing"
)

// The bounds of a usage's details.
const (
	MaxItemCounts       = 16
	MaxAdditionalModels = pricing.MaxAdditionalModels
)

// Usage is an estimate or a charge. Its tokens include those of any additional models.
type Usage struct {
	Unsplit    int64 // the total of tokens, if its parts are not known
	Input      int64
	Output     int64
	CacheRead  int64
	CacheWrite int64

	CostNanoUSD int64
	CostGiven   bool // the caller gave the cost, in place of the price table
	Estimated   bool
	Unpriced    bool // the cost omits something that has no price; see [Usage.ListMissingPrices]

	// Details is nil in the plain case. Copies of a Usage share it, so it is never changed.
	Details *Details
}

// Details is the part of a [Usage] that most calls lack. Its JSON is the column details of
// ration.history, which the views read too. The keys are short because every row repeats them.
type Details struct {
	// Model is the model that served the call. In an event, it is empty if that is the requested
	// model followed by ModelSuffix; see [Usage.GetModel].
	Model       string `json:"m,omitempty"`
	ModelSuffix string `json:"s,omitempty"`
	// ServiceTier is the tier that served the call. In an event, it is empty if that is the requested one.
	ServiceTier string `json:"t,omitempty"`

	TokenDetails        map[string]int64 `json:"d,omitempty"` // of the main model
	ItemCounts          map[string]int64 `json:"i,omitempty"`
	AdditionalModels    []ModelUsage     `json:"a,omitempty"`
	ProviderCostNanoUSD *int64           `json:"p,omitempty"`

	// MissingPrices is set by the decision, unless only the main model's price is missing.
	MissingPrices []MissingPrice `json:"u,omitempty"`
}

// ModelUsage is the tokens of one additional model. ration.ledger shows its JSON unchanged.
type ModelUsage struct {
	Model        string           `json:"model,omitempty"` // empty for the main model
	Input        int64            `json:"input_tokens,omitzero"`
	Output       int64            `json:"output_tokens,omitzero"`
	CacheRead    int64            `json:"cache_read_tokens,omitzero"`
	CacheWrite   int64            `json:"cache_write_tokens,omitzero"`
	TokenDetails map[string]int64 `json:"token_details,omitempty"`
}

// MissingPrice names something that was used and had no price.
type MissingPrice struct {
	Model string `json:"model,omitempty"` // when stored, empty for the main model
	Item  string `json:"item,omitempty"`  // empty if the model's tokens had no price
}

var noDetails Details

// GetDetails returns u.Details, or empty details in place of nil.
func (u *Usage) GetDetails() *Details {
	if u.Details == nil {
		return &noDetails
	}
	return u.Details
}

// SetDetails sets the details of a usage that has none, and adds the tokens of their additional
// models to its own. A sum that overflows is rejected by [Call.Prepare].
func (u *Usage) SetDetails(d *Details) {
	u.Details = d
	for _, m := range d.AdditionalModels {
		u.Input, u.Output, u.CacheRead, u.CacheWrite = u.Input+m.Input, u.Output+m.Output, u.CacheRead+m.CacheRead, u.CacheWrite+m.CacheWrite
	}
}

// SumTokens returns the total of tokens.
func (u *Usage) SumTokens() int64 {
	return u.Unsplit + u.Input + u.Output + u.CacheRead + u.CacheWrite
}

// GetModel returns the model that served a call with labels.
func (u *Usage) GetModel(labels map[string]string) string {
	return u.GetDetails().getModel(labels[LabelModel])
}

func (d *Details) getModel(requested string) string {
	if d.Model != "" {
		return d.Model
	}
	return requested + d.ModelSuffix
}

// GetServedLabels returns the labels of a call as the ledger and the reports show them: with
// the model and the service tier that served it. It copies labels only if they differ.
func (u *Usage) GetServedLabels(labels map[string]string) map[string]string {
	d := u.GetDetails()
	if d.Model == "" && d.ModelSuffix == "" && d.ServiceTier == "" {
		return labels
	}
	served := make(map[string]string, len(labels)+2)
	maps.Copy(served, labels)
	if model := u.GetModel(labels); model != "" {
		served[LabelModel] = model
	}
	if d.ServiceTier != "" {
		served[LabelServiceTier] = d.ServiceTier
	}
	return served
}

// ListMissingPrices returns what a call with labels used without a price.
func (u *Usage) ListMissingPrices(labels map[string]string) []MissingPrice {
	if !u.Unpriced {
		return nil
	}
	missing := slices.Clone(u.GetDetails().MissingPrices)
	if len(missing) == 0 {
		missing = []MissingPrice{{}}
	}
	for i := range missing {
		missing[i].Model = cmp.Or(missing[i].Model, u.GetModel(labels))
	}
	return missing
}

// getAmount returns the usage in the unit of a limit on tokens or usd.
func (u *Usage) getAmount(limit *policy.Shape) int64 {
	switch {
	case limit.Unit == policy.USD:
		return u.CostNanoUSD
	case limit.TokenWeights != nil:
		return limit.TokenWeights.WeighTokens(u.Unsplit, u.getParts())
	}
	return u.SumTokens()
}

func (u *Usage) getParts() [pricing.PartCount]int64 {
	return [...]int64{u.Input, u.Output, u.CacheRead, u.CacheWrite}
}

// getMainQuantities returns what the main model used, which is all but the additional models' tokens.
func (u *Usage) getMainQuantities() pricing.Quantities {
	d := u.GetDetails()
	q := pricing.Quantities{Unsplit: u.Unsplit, Tokens: u.getParts(), TokenDetails: d.TokenDetails, ItemCounts: d.ItemCounts}
	for i := range d.AdditionalModels {
		for part, count := range d.AdditionalModels[i].getQuantities().Tokens {
			q.Tokens[part] -= count
		}
	}
	return q
}

func (m *ModelUsage) getQuantities() pricing.Quantities {
	return pricing.Quantities{Tokens: [...]int64{m.Input, m.Output, m.CacheRead, m.CacheWrite}, TokenDetails: m.TokenDetails}
}

// hasQuantities reports whether u has any tokens or items.
func (u *Usage) hasQuantities() bool {
	return u.SumTokens() > 0 || len(u.GetDetails().ItemCounts) > 0
}

// normalizeDetails returns u in the one form that an event has for it: without counts of zero,
// and without what the call's labels already say. It is idempotent, and clears MissingPrices.
func (u Usage) normalizeDetails(labels map[string]string) Usage {
	if u.Details == nil {
		return u
	}
	d := *u.Details
	if requested := labels[LabelModel]; requested != "" && strings.HasPrefix(d.Model, requested) {
		d.Model, d.ModelSuffix = "", d.Model[len(requested):]
	}
	if d.ServiceTier == labels[LabelServiceTier] {
		d.ServiceTier = ""
	}
	d.TokenDetails, d.ItemCounts, d.MissingPrices = omitZeroCounts(d.TokenDetails), omitZeroCounts(d.ItemCounts), nil
	d.AdditionalModels = append([]ModelUsage(nil), d.AdditionalModels...)
	for i := range d.AdditionalModels {
		d.AdditionalModels[i].TokenDetails = omitZeroCounts(d.AdditionalModels[i].TokenDetails)
	}
	if u.Details = &d; reflect.ValueOf(&d).Elem().IsZero() {
		u.Details = nil
	}
	return u
}

// omitZeroCounts returns a copy of counts without its zeros, or nil if that is empty.
func omitZeroCounts(counts map[string]int64) (nonZero map[string]int64) {
	for name, count := range counts {
		if count == 0 {
			continue
		}
		if nonZero == nil {
			nonZero = make(map[string]int64, len(counts))
		}
		nonZero[name] = count
	}
	return nonZero
}

// isEqual is == for two usages of events, with their details compared by value.
func (u Usage) isEqual(other Usage) bool {
	if u.Details != other.Details && reflect.DeepEqual(u.Details, other.Details) {
		u.Details = other.Details
	}
	return u == other
}

// matches reports whether two calls with labels sent the same usage. It ignores what follows
// from the price table, which may have changed between a call and its duplicate.
func (u Usage) matches(other Usage, labels map[string]string) bool {
	u.Estimated, u.Unpriced = other.Estimated, other.Unpriced
	if !u.CostGiven {
		u.CostNanoUSD = other.CostNanoUSD
	}
	return u.normalizeDetails(labels).isEqual(other.normalizeDetails(labels))
}

// checkBounds validates the usage that came in the named request field.
func (u *Usage) checkBounds(field string) error {
	if u.Details != nil {
		if err := u.Details.checkBounds(field); err != nil {
			return err
		}
	}
	if err := checkTokens(field, new(u.getMainQuantities())); err != nil {
		return err
	}
	switch {
	case u.Unsplit != 0 && u.Unsplit != u.SumTokens():
		return NewInvalidFieldError(field, "has both tokens and its parts: give one or the other")
	case u.SumTokens() > MaxTokens:
		return NewInvalidFieldError(field, "adds up to more than 10^12 tokens: split the call")
	}
	return checkCost(field, "cost_nanousd", u.CostNanoUSD)
}

func (d *Details) checkBounds(field string) error {
	if problem := findTextProblem(d.Model, false); problem != "" {
		return NewInvalidFieldError(field+".model", problem)
	}
	if problem := findTextProblem(d.ServiceTier, false); problem != "" {
		return NewInvalidFieldError(field+".service_tier", problem)
	}
	if len(d.ItemCounts) > MaxItemCounts {
		return NewInvalidFieldError(field+".item_counts", fmt.Sprintf("has %d entries: send at most %d", len(d.ItemCounts), MaxItemCounts))
	}
	for name, count := range d.ItemCounts {
		if problem := findTextProblem(name, true); problem != "" {
			return NewInvalidFieldError(field+".item_counts", "has a name that "+problem)
		}
		if count < 0 || count > pricing.MaxCount {
			return newCountError(fmt.Sprintf("%s.item_counts[%q]", field, name), count)
		}
	}
	if len(d.AdditionalModels) > MaxAdditionalModels {
		return NewInvalidFieldError(field+".additional_models", fmt.Sprintf("has %d entries: send at most %d", len(d.AdditionalModels), MaxAdditionalModels))
	}
	for i := range d.AdditionalModels {
		m, entry := &d.AdditionalModels[i], fmt.Sprintf("%s.additional_models[%d]", field, i)
		if err := cmp.Or(CheckText(entry+".model", m.Model, false), checkTokens(entry, new(m.getQuantities()))); err != nil {
			return err
		}
	}
	if d.ProviderCostNanoUSD == nil {
		return nil
	}
	return checkCost(field, "provider_cost_nanousd", *d.ProviderCostNanoUSD)
}

// checkTokens validates the tokens of one model, which came in the named request field.
func checkTokens(field string, q *pricing.Quantities) error {
	if q.Unsplit < 0 || q.Unsplit > MaxTokens {
		return newCountError(field+".tokens", q.Unsplit)
	}
	for part, count := range q.Tokens {
		if count < 0 || count > MaxTokens {
			return newCountError(field+"."+pricing.PartNames[part]+"_tokens", count)
		}
	}
	if err := q.CheckTokenDetails(); err != nil {
		return NewInvalidFieldError(field+".token_details", err.Error())
	}
	return nil
}

func newCountError(field string, count int64) error {
	return NewInvalidFieldError(field, fmt.Sprintf("is %d: it must be from 0 to 10^12", count))
}

func checkCost(field, member string, nanoUSD int64) error {
	if nanoUSD < 0 || nanoUSD > MaxCostNanoUSD {
		return NewInvalidFieldError(field+"."+member, fmt.Sprintf("is %d: it must be from 0 to 10^15 (1,000,000 USD)", nanoUSD))
	}
	return nil
}
