package audit

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/scan"
	"github.com/ration/ration/internal/store"
)

// An event changes a counter and its history by the same amount, so the difference that an
// audit finds at its cut still holds later. A repair therefore adds that difference to the
// row as it is by then, under the row's lock, and calls need not stop. It commits only if no
// other repair has committed since the audit began, so no difference is applied twice.
//
// The difference does change if an event finds the row or slot missing, or is clamped at zero.
// After the first pass the row exists and has enough to subtract from, so the second is exact.

// maxRepairPasses bounds the work if something keeps damaging the counters.
const maxRepairPasses = 3

// RepairCounters sets each counter to the sum of its history, while calls continue. It reports
// each drift that it repairs. Its summary and its other findings are those of a last pass
// that changed nothing.
func RepairCounters(ctx context.Context, runner *scan.Runner, actor string, observer Observer) (Summary, error) {
	job, err := runner.StartJob(ctx, observer.OnProgress)
	if err != nil {
		return Summary{}, err
	}
	defer job.Close()

	var repairCount int64
	for passCount := 0; passCount < maxRepairPasses; {
		summary, err := runPass(&pass{Job: job, observer: observer, isRepair: true, actor: actor})
		repairCount += summary.Repaired
		if errors.Is(err, store.ErrConcurrentRepair) {
			continue // the other repair made progress, so this cannot loop forever
		}
		if err != nil || summary.Drifted+summary.Damaged == 0 {
			summary.Repaired = repairCount
			return summary, err
		}
		if summary.Repaired == 0 {
			break
		}
		passCount++
	}
	summary, err := runPass(&pass{Job: job, observer: observer})
	summary.Repaired = repairCount
	return summary, err
}

// repairCounter reports false if the counter is left as it is.
func (p *pass) repairCounter(spec *counter.Spec, c *comparison) (isRepaired bool, err error) {
	if spec == nil {
		return false, nil // the history of an unknown limit cannot be added up
	}
	target, err := p.newCounter(spec, c.Key)
	if err != nil {
		return false, err
	}
	adjustment := c.clampExpectedUsage()
	isRepaired, err = p.Store.RepairCounter(p.Ctx, &store.CounterRepair{
		Counter: target, Actor: p.actor, ExpectedRepairCount: p.state.RepairCount + p.summary.Repaired,
		HistoryAdjustment: adjustment,
		Correct: func(row *counter.Row) {
			if kind := spec.Window.Kind; kind == policy.Rolling || kind == policy.FirstUse {
				c.correctSlots(row)
			} else {
				c.correctTotals(row)
			}
		},
	})
	return p.countRepair(isRepaired, err)
}

// newCounter returns the counter with key, with the account and the end that a missing row needs.
func (p *pass) newCounter(spec *counter.Spec, key counter.Key) (*counter.Counter, error) {
	values, isValid := spec.SplitSubject(key.Subject)
	if !spec.IsPerAccount || !isValid {
		return &counter.Counter{Key: key, Spec: spec}, nil
	}
	id := values[slices.Index(spec.Per, p.rules.Policy.Account)]
	accounts, _, err := p.Store.ReadAccounts(p.Ctx, []string{id})
	c := spec.NewAccountCounter(key.Subject, key.Period, id, accounts[id])
	c.Key = key
	return c, err
}

// countRepair takes the result of a repair in the store.
func (p *pass) countRepair(isChanged bool, err error) (isRepaired bool, _ error) {
	switch {
	case errors.Is(err, store.ErrLocked) || errors.Is(err, store.ErrInvalidData):
		return false, nil // the other rows are still repaired, and the last pass reports this one
	case err != nil:
		return false, err
	case isChanged:
		p.summary.Repaired++
	}
	return isChanged, p.Throttle()
}

// clampExpectedUsage raises negative expected usage to zero, and returns the holds that do
// the same to the history. Usage adds up to less than zero if an operator has adjusted a
// counter that was too high, because the adjustment subtracted the excess too.
func (c *comparison) clampExpectedUsage() (adjustment []quota.Hold) {
	for i := range c.slots {
		if s := &c.slots[i]; s.expected.Used < 0 {
			adjustment = append(adjustment, quota.Hold{Key: c.Key, Slot: s.end, Amount: -s.expected.Used})
			s.expected.Used = 0
		}
	}
	if len(c.slots) == 0 && c.expected.Used < 0 {
		adjustment = append(adjustment, quota.Hold{Key: c.Key, Amount: -c.expected.Used})
		c.expected.Used = 0
	}
	return adjustment
}

// correctTotals adds the difference to a row that has no slots.
func (c *comparison) correctTotals(row *counter.Row) {
	defer c.correctAllocations(row, row.Used+row.Reserved)
	row.Used = max(0, row.Used+c.expected.Used-c.stored.Used)
	row.Reserved = max(0, row.Reserved+c.expected.Reserved-c.stored.Reserved)
	row.Granted = max(0, row.Granted+c.expected.Granted-c.stored.Granted)
}

// correctSlots adds each slot's difference to the row, and sets the totals to the sum of the slots.
func (c *comparison) correctSlots(row *counter.Row) {
	timeline := &row.Timeline
	for _, s := range c.slots {
		index := slices.IndexFunc(timeline.Slots, func(stored counter.Slot) bool { return stored.End == s.end })
		if index < 0 {
			if s.end <= timeline.At {
				continue // it has expired since the cut
			}
			index, timeline.Slots = len(timeline.Slots), append(timeline.Slots, counter.Slot{End: s.end})
		}
		timeline.Slots[index].Used += s.expected.Used - s.stored.Used
		timeline.Slots[index].Reserved += s.expected.Reserved - s.stored.Reserved
	}
	slices.SortFunc(timeline.Slots, func(a, b counter.Slot) int { return cmp.Compare(a.End, b.End) })

	row.Used, row.Reserved = 0, 0
	for i := range timeline.Slots {
		s := &timeline.Slots[i]
		s.Used, s.Reserved = max(0, s.Used), max(0, s.Reserved)
		row.Used, row.Reserved = row.Used+s.Used, row.Reserved+s.Reserved
	}
	// A grant expires with its window, so its difference must not pass to the next one.
	if len(c.slots) == 0 || len(timeline.Slots) > 0 && timeline.Slots[0].End <= c.slots[len(c.slots)-1].end {
		row.Granted = max(0, row.Granted+c.expected.Granted-c.stored.Granted)
	}
}
