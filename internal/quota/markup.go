package quota

import (
	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/policy"
)

// LimitMarkup is the markup that one limit had for a call when it was reserved.
type LimitMarkup struct {
	Limit  int32 // a [counter.Spec.ID]
	Markup policy.Markup
}

// listMarkups returns the markups of targets for a caller on plan, or nil if there is none.
func (b *Batch) listMarkups(targets []target, plan string) (markups []LimitMarkup) {
	for i := range targets {
		t := &targets[i]
		if markup := t.limit.GetMarkup(plan); markup != 0 && !t.Spec.CountsMembers {
			if markups == nil {
				markups = b.markupSlab.allocate(len(targets) - i)[:0]
			}
			markups = append(markups, LimitMarkup{t.Limit, markup})
		}
	}
	return markups
}

// getAmount returns what u counts for on a limit of tokens or usd: its cost with the markup, in the second case.
func (p *PricesAndHolds) getAmount(u *Usage, spec *counter.Spec) int64 {
	for _, m := range p.Markups {
		if m.Limit == spec.ID || m.Limit == -spec.ID {
			return m.Markup.AddToCost(u.CostNanoUSD)
		}
	}
	return u.getAmount(&spec.Shape)
}
