package counter

import (
	"github.com/ration/ration/internal/credit"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/packed"
	"github.com/ration/ration/internal/policy"
)

// This file applies package credit to a counter, and records the preconditions of its results.
// While the stack stays the same, they are bounds on the total, so replicas can spend one credit
// concurrently. A change to the stack requires the revision that was read.

// PeekAllocations returns the row's stack, which the caller must not change.
func (c *Counter) PeekAllocations() credit.Stack { return c.row.Allocations }

// HasAllocations reports whether anything other than the allowance can pay for the counter.
func (c *Counter) HasAllocations() bool { return c.Wallet != nil || len(c.row.Allocations) > 0 }

// AllocateChange follows a change of the total by delta, under that maximum before grants. It appends
// what it takes or releases to moves.
func (c *Counter) AllocateChange(moves []credit.Allocation, delta, maximum int64) []credit.Allocation {
	stack, allowance := &c.row.Allocations, c.getAllowance(maximum)
	if len(*stack) == 0 && (delta <= 0 || c.Wallet == nil && c.Spec.isShadow() || c.IsTotalAtMost(allowance)) {
		return moves
	}
	top, total := stack.GetTop(), c.getTotal()
	switch {
	case c.Wallet == nil && !c.Spec.IsPerAccount && total <= allowance:
		// With no credit and no invoice, overage that a higher maximum has absorbed is of no further
		// use, and would keep a shared budget from skipping its reads.
		moves, _ = stack.CoverOverage(moves, total-delta, credit.Allowance, MaxTotal)
	case delta > 0:
		var slack int64
		moves, slack = stack.AllocateRise(moves, total-delta, delta, allowance, c.Wallet)
		c.requireGrowthAtMost(slack)
	case delta < 0:
		if moves = stack.ReleaseFall(moves, total-delta, -delta, c.Wallet); stack.GetTop() == top {
			c.requireShrinkageAtMost(total - top.Start - 1)
		}
	}
	c.requireRevision = c.requireRevision || stack.GetTop() != top
	return moves
}

// getAllowance returns maximum plus the grants that end with the window. An unknown maximum
// has no bound, so that no credit is spent on a guess.
func (c *Counter) getAllowance(maximum int64) int64 {
	if maximum == policy.Unlimited || maximum == UnknownMax {
		return policy.Unlimited
	}
	return maximum + c.row.Granted
}

// GrantCredit adds a credit to the counter's wallet, which must not be nil, and covers the overage from it.
func (c *Counter) GrantCredit(moves []credit.Allocation, grant *credit.Credit) []credit.Allocation {
	c.markGrant()
	moves, grant.Allocated = c.row.Allocations.CoverOverage(moves, c.getTotal(), grant.Source, grant.Amount)
	return moves
}

// CoverFromAllowance follows [Counter.Grant], and covers the overage from as much of its amount as is free.
func (c *Counter) CoverFromAllowance(moves []credit.Allocation, amount, maximum int64) []credit.Allocation {
	taken, _, _ := c.row.Allocations.SplitTotal(c.ReadTotal())
	moves, _ = c.row.Allocations.CoverOverage(moves, c.getTotal(), credit.Allowance, min(amount, c.getAllowance(maximum)-max(0, taken)))
	return moves
}

// PackedCredit is the amounts and allocations of a counter, with its wallet. It is never stored.
type PackedCredit []byte

// maxPackedCreditBytes holds about a dozen credits.
const maxPackedCreditBytes = 512

// PackCredit returns what the batch wrote, or nil unless calls are likely to keep its allocations as they are.
func (c *Counter) PackCredit() PackedCredit {
	stack, unread := c.row.Allocations, c.unread
	top := stack.GetTop().Source
	if c.Wallet == nil || c.writtenRevision == 0 || !top.IsCredit() && (len(stack) > 0 || c.getTotal() > c.getAllowance(c.row.Max)) {
		return nil
	}
	b := packed.AppendInts(make([]byte, 0, maxPackedCreditBytes), c.row.Used+unread.Used, c.row.Reserved+unread.Reserved, int64(len(stack)))
	for _, segment := range stack {
		b = packed.AppendInts(b, int64(segment.Source), segment.Start)
	}
	for _, grant := range c.Wallet.ListCredits() {
		if grant.Source == top {
			grant.Allocated += unread.Sum()
		}
		b = packed.AppendInts(b, int64(grant.Source), int64(grant.Until), grant.Amount, grant.Allocated)
		if b = packed.AppendString(packed.AppendBool(b, grant.IsRevoked), grant.ID); len(b) > maxPackedCreditBytes {
			return nil
		}
	}
	return append(PackedCredit(nil), b...)
}

// AssumeCredit follows [Counter.SkipRead]. The decision then starts from p and not from an empty row,
// and is right for any stored total within its bounds. The write checks the allocations, and the
// wallet's checksum if any credit has changed unpredictably.
func (c *Counter) AssumeCredit(p PackedCredit) {
	d := packed.Decoder{Rest: p}
	c.loaded = Amounts{d.ReadInt(), d.ReadInt()}
	c.row.Used, c.row.Reserved, c.requireRow = c.loaded.Used, c.loaded.Reserved, true
	for range d.ReadInt() {
		c.row.Allocations = append(c.row.Allocations, credit.Segment{Source: credit.Source(d.ReadInt()), Start: d.ReadInt()})
	}
	c.Wallet = new(credit.Wallet)
	for c.assumedWallet = c.Wallet; len(d.Rest) > 0; {
		c.Wallet.LoadCredit(credit.Credit{
			Source: credit.Source(d.ReadInt()), Until: dbtime.Time(d.ReadInt()), Amount: d.ReadInt(), Allocated: d.ReadInt(),
			IsRevoked: d.ReadBool(), ID: d.ReadString(),
		})
	}
}
