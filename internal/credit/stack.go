// Package credit decides what pays for the amounts on a counter: the window's allowance, a
// grant that outlives the window, or nothing yet. It does no I/O and reads no clock.
//
// Each window's counter has a [Stack] of allocations, whose height is the counter's total,
// used + reserved. The windows of one limit and subject share a [Wallet] of credits.
package credit

import (
	"maps"
	"math"
	"slices"
)

// Source is what pays for an allocation. Besides the two constants, it is the time at which
// a [Credit] was granted, in Unix microseconds. The values are stored.
type Source int64

// The sources that are not a credit.
const (
	Allowance Source = 0 // the window's maximum, with the grants that end with the window
	Overage   Source = 1 // nothing, until the window's next grant
)

// IsCredit reports whether s identifies a [Credit].
func (s Source) IsCredit() bool { return s > Overage }

// Allocation is an amount that a source pays for. A negative amount is released to the source.
type Allocation struct {
	Source Source
	Amount int64
}

// Segment is the part of a counter's total from Start up to the next segment.
type Segment struct {
	Source Source
	Start  int64
}

// Stack is a counter's allocations, oldest first. The last segment extends to the total, and
// all that is below the first is allowance. A stack therefore changes only when its source does,
// and is empty on a counter that has stayed within its allowance.
//
// The methods that change a stack append what they allocate to moves, except for allowance.
type Stack []Segment

// GetTop returns the last segment.
func (s Stack) GetTop() Segment {
	if len(s) == 0 {
		return Segment{Allowance, math.MinInt64}
	}
	return s[len(s)-1]
}

// getAmount returns the size of the segment at index.
func (s Stack) getAmount(index int, total int64) int64 {
	if index+1 < len(s) {
		total = min(total, s[index+1].Start)
	}
	return max(0, total-s[index].Start)
}

// SumBySource returns what each source other than the allowance pays for, up to total.
func (s Stack) SumBySource(total int64) map[Source]int64 {
	sums := map[Source]int64{}
	for i, segment := range s {
		if amount := s.getAmount(i, total); amount > 0 && segment.Source != Allowance {
			sums[segment.Source] += amount
		}
	}
	return sums
}

// SplitTotal divides total among the three kinds of source. The allowance is negative if an
// operator has set the usage below what credit and overage pay for.
func (s Stack) SplitTotal(total int64) (allowance, credit, overage int64) {
	for i, segment := range s {
		if segment.Source.IsCredit() {
			credit += s.getAmount(i, total)
		} else if segment.Source == Overage {
			overage += s.getAmount(i, total)
		}
	}
	return total - credit - overage, credit, overage
}

// GetMax returns the maximum of a counter with that total: its allowance, or what was taken from
// that if it is more, plus the credit that it has allocated, plus the balance of wallet.
func (s Stack) GetMax(total, allowance int64, wallet *Wallet) int64 {
	taken, allocated, _ := s.SplitTotal(total)
	return addSaturating(addSaturating(max(allowance, taken), allocated), wallet.SumBalances())
}

// AllocateRise allocates a rise of amount above total: from the free allowance, then from the credits of
// wallet in order, and then as overage. slack is how much more the last of those could have paid.
func (s *Stack) AllocateRise(moves []Allocation, total, amount, allowance int64, wallet *Wallet) (_ []Allocation, slack int64) {
	take := func(source Source, available int64) (taken int64) {
		if taken = min(amount, available); taken <= 0 {
			return 0
		}
		s.pushSegment(source, total)
		total, amount, slack = total+taken, amount-taken, available-taken
		moves = appendMove(moves, source, taken)
		return taken
	}
	takenBefore, _, _ := s.SplitTotal(total)
	take(Allowance, addSaturating(allowance, -takenBefore))
	for c := range wallet.ListUsable() {
		c.Allocated += take(c.Source, c.Amount-c.Allocated)
	}
	take(Overage, math.MaxInt64)
	return moves, slack
}

// ReleaseFall reverses the latest allocations, for a fall of amount below total.
func (s *Stack) ReleaseFall(moves []Allocation, total, amount int64, wallet *Wallet) []Allocation {
	for end := total - amount; len(*s) > 0 && total > end; {
		top := s.GetTop()
		released := total - min(total, max(end, top.Start))
		moves = appendMove(moves, top.Source, -wallet.releaseAmount(top.Source, released))
		if total -= released; top.Start >= end {
			*s = (*s)[:len(*s)-1]
		}
	}
	return moves
}

// CoverOverage makes source pay for up to limit of the overage, oldest first, and returns that amount.
func (s *Stack) CoverOverage(moves []Allocation, total int64, source Source, limit int64) (_ []Allocation, covered int64) {
	var result Stack
	for i, segment := range *s {
		if size := s.getAmount(i, total); segment.Source == Overage && covered < limit {
			part := min(size, limit-covered)
			result.pushSegment(source, segment.Start)
			if covered, segment.Start = covered+part, segment.Start+part; part == size {
				continue
			}
		}
		result.pushSegment(segment.Source, segment.Start)
	}
	*s = result
	return appendMove(appendMove(moves, Overage, -covered), source, covered), covered
}

// ShiftSegments keeps each allocation as it is when an operator changes the total by delta.
func (s Stack) ShiftSegments(delta int64) {
	for i := range s {
		s[i].Start += delta
	}
}

// NewStack returns a stack of which [Stack.SumBySource] returns sums. The order of the allocations is not
// known, so it has the credits in the order of their grants, and then the overage.
func NewStack(total int64, sums map[Source]int64) (s Stack) {
	sources := slices.DeleteFunc(slices.Sorted(maps.Keys(sums)), func(source Source) bool { return !source.IsCredit() })
	for _, source := range slices.Backward(append(sources, Overage)) {
		if sums[source] > 0 {
			total -= sums[source]
			s = append(s, Segment{source, total})
		}
	}
	slices.Reverse(s)
	return s
}

func (s *Stack) pushSegment(source Source, start int64) {
	if s.GetTop().Source != source {
		*s = append(*s, Segment{source, start})
	}
}

func appendMove(moves []Allocation, source Source, amount int64) []Allocation {
	if source == Allowance || amount == 0 {
		return moves
	}
	return append(moves, Allocation{source, amount})
}

// addSaturating returns a + b, or one less than math.MaxInt64, which means unlimited. a is not negative.
func addSaturating(a, b int64) int64 { return a + min(b, math.MaxInt64-1-a) }
