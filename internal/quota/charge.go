package quota

import (
	"cmp"
	"strings"
	"time"

	"github.com/ration/ration/internal/dbtime"
)

// Spend is the measures that the reports sum.
type Spend struct{ Requests, Tokens, CostNanoUSD int64 }

// Add adds other to s.
func (s *Spend) Add(other Spend) {
	s.Requests += other.Requests
	s.Tokens += other.Tokens
	s.CostNanoUSD += other.CostNanoUSD
}

// ChargeDelta adds a reservation's charge to the sums, or subtracts it. An event that replaces
// a charge has one delta of each sign, because the two charges can have different labels.
type ChargeDelta struct {
	CreatedAt dbtime.Time // only its hour is exact
	User      string
	Labels    map[string]string // with the model and the tier that served the call; read-only
	Actor     string            // the default of [LabelCaller]
	Spend

	IsUnpriced    bool
	MissingPrices string // if IsUnpriced; see [ParseMissingPrices]

	AccountDeltas []AccountDelta // nil unless the call has an account
}

// maxMissingPricesBytes keeps [ChargeDelta].MissingPrices short enough for the key of an index.
const maxMissingPricesBytes = 1024

// formatMissingPrices returns a line for each missing price of u, as far as they fit: the
// model, and then a tab and the item if there is one. In the usual case it does not allocate.
func formatMissingPrices(u *Usage, labels map[string]string) (text string) {
	if len(u.GetDetails().MissingPrices) == 0 {
		return replaceSeparators(u.GetModel(labels))
	}
	for _, missing := range u.ListMissingPrices(labels) {
		line := strings.TrimSuffix(replaceSeparators(missing.Model)+"\t"+replaceSeparators(missing.Item), "\t")
		if len(text)+len(line) < maxMissingPricesBytes {
			text += line + "\n"
		}
	}
	return strings.TrimSuffix(text, "\n")
}

func replaceSeparators(name string) string {
	return strings.ReplaceAll(strings.ReplaceAll(name, "\t", " "), "\n", " ")
}

// ParseMissingPrices parses [ChargeDelta].MissingPrices, which the sums store.
func ParseMissingPrices(text string) (missing []MissingPrice) {
	for line := range strings.SplitSeq(text, "\n") {
		model, item, _ := strings.Cut(line, "\t")
		missing = append(missing, MissingPrice{model, item})
	}
	return missing
}

// getCharge returns the current charge of r, multiplied by sign.
func (r *Reservation) getCharge(sign int64) ChargeDelta {
	delta := ChargeDelta{
		CreatedAt: cmp.Or(r.OccurredAt, r.ReservedAt), User: r.User, Labels: r.Charge.GetServedLabels(r.Labels), Actor: r.Actor,
		Tokens: sign * r.Charge.SumTokens(), CostNanoUSD: sign * r.Charge.CostNanoUSD,
	}
	if r.Parent == (ID{}) {
		delta.Requests = sign
	}
	if delta.IsUnpriced = r.Charge.Unpriced; delta.IsUnpriced {
		delta.MissingPrices = formatMissingPrices(&r.Charge, r.Labels)
	}
	return delta
}

// appendChargeDelta adds the current charge of r, if it has one, to the decision.
func (b *Batch) appendChargeDelta(r *Reservation, sign int64) {
	if !r.Charged {
		return
	}
	if b.decision.ChargeDeltas == nil {
		b.decision.ChargeDeltas = make([]ChargeDelta, 0, len(b.Calls))
	}
	charge := r.getCharge(sign)
	if b.rules.Policy.Account != "" {
		charge.AccountDeltas = b.listAccountDeltas(r, &charge, sign)
	}
	b.decision.ChargeDeltas = append(b.decision.ChargeDeltas, charge)
	if r.ReservedAt == b.now {
		// This time can be an estimate, so the time that the history gets must be in the same hour.
		b.validity.End = min(b.validity.End, dbtime.FromStd(b.now.ToStd().Truncate(time.Hour).Add(time.Hour)))
	}
}
