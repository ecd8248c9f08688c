package quota

import (
	"time"

	"github.com/ration/ration/internal/dbtime"
)

// AnyLimit is the [AccountDelta].Limit under which each charge of an account is summed exactly once.
// Its windows are those of the call's first billing limit, or else UTC months.
const AnyLimit int32 = 0

// AccountDelta is the part of a [ChargeDelta] that belongs to one window of an account. Only
// billing limits have one, because they cannot predate the policy's accounts, so their sums are complete.
type AccountDelta struct {
	Account string
	User    string // empty if the accounts are users
	Limit   int32
	Period  dbtime.Time
	// Spend is zero in each later window that an Extend has reached.
	Spend
	Price int64 // what the limit counts, in its unit
}

// listAccountDeltas divides charge, which is that of r multiplied by sign, among the holds of r.
func (b *Batch) listAccountDeltas(r *Reservation, charge *ChargeDelta, sign int64) (deltas []AccountDelta) {
	p := b.rules.Policy
	delta := AccountDelta{Account: p.GetAccountID(r.User, b.rules.ResolveLabels(r.Labels, r.Actor)), User: r.User}
	if delta.Account == "" {
		return nil
	}
	if p.Account == "user" {
		delta.User = ""
	}
	deltas = make([]AccountDelta, 0, len(r.PricesAndHolds.Holds)+1)
	for effect := range r.ListEffects(b.rules) {
		if !b.rules.FindSpec(effect.Limit).Window.IsBilling {
			continue
		}
		if delta.Spend = charge.Spend; delta.Limit == effect.Limit {
			delta.Spend = Spend{}
		}
		delta.Limit, delta.Period, delta.Price = effect.Limit, effect.Period, sign*effect.Used
		if deltas = append(deltas, delta); delta.Limit == deltas[0].Limit {
			deltas = append(deltas, delta)
			deltas[len(deltas)-1].Limit = AnyLimit
		}
	}
	if len(deltas) == 0 {
		year, month, _ := charge.CreatedAt.ToStd().Date()
		delta.Limit, delta.Period, delta.Spend = AnyLimit, dbtime.FromStd(time.Date(year, month, 1, 0, 0, 0, 0, time.UTC)), charge.Spend
		deltas = append(deltas, delta)
	}
	return deltas
}
