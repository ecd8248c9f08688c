// Package audit recomputes every counter and credit from the history, reports the differences, and
// can repair them. Calls continue meanwhile.
//
// An audit reads the counters, then sums the events that they included when they were read
// (cut.go). It sorts the rows and the sums together by counter, and compares them
// (compare.go). A repair adds each difference to its counter (repair.go).
package audit

import (
	"context"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/scan"
	"github.com/ration/ration/internal/store"
)

// maxBufferedSums is how many slots are summed in memory before the sums go to the sorter.
const maxBufferedSums = 1 << 15

// Damage is a reservation, grant or adjustment whose events are inconsistent.
type Damage struct {
	ID       quota.ID
	Sequence int32 // of the first inconsistent event
	Problem  string
}

// Observer receives the findings of an audit while it runs. An error ends the audit.
type Observer struct {
	OnProgress func(scan.Progress) error
	OnDamage   func(Damage) error
	OnDrift    func(Drift) error
}

// Summary is the totals of an audit.
type Summary struct{ Counters, Events, Drifted, Damaged, Repaired int64 }

// pass is one comparison of all counters with the history.
type pass struct {
	*scan.Job
	observer Observer
	// A pass with isRepair repairs the drift that it finds, and reports only what it repairs.
	isRepair bool
	actor    string // of the repairs

	summary Summary
	sorter  *scan.Sorter
	cut     cut
	// The credits are read before the counters, and sorted apart from them.
	creditSorter *scan.Sorter
	creditCut    cut
	sums         map[scan.SlotKey]*slotSum
	changes      scan.Changes // of the reservation being read; not in sums yet

	state        store.AuditState
	rules        *quota.Rules
	oldPrices    quota.OldPrices
	now          dbtime.Time // later than every event in the cut
	prunedBefore dbtime.Time
}

// slotSum is the total that some events added to a slot.
type slotSum struct {
	scan.Amounts
	// hasLateRecord is set if a Record came after the window had ended. The counter may
	// have been deleted by then, and created again by that Record.
	hasLateRecord bool
}

// CheckCounters compares every counter with the history, and changes nothing.
func CheckCounters(ctx context.Context, runner *scan.Runner, observer Observer) (Summary, error) {
	job, err := runner.StartJob(ctx, observer.OnProgress)
	if err != nil {
		return Summary{}, err
	}
	defer job.Close()
	return runPass(&pass{Job: job, observer: observer})
}

func runPass(p *pass) (Summary, error) {
	p.sorter, p.sums, p.oldPrices = scan.NewSorter(), map[scan.SlotKey]*slotSum{}, quota.OldPrices{}
	defer p.sorter.Close()
	p.creditSorter = scan.NewSorter()
	defer p.creditSorter.Close()
	err := p.RunWithLease(p.readTables)
	if err == nil {
		err = p.compareCounters()
	}
	if err == nil {
		err = p.compareCredits()
	}
	return p.summary, err
}

// readTables adds the counters, the pruned totals and the sums of the history to p.sorter.
func (p *pass) readTables(prunedBefore dbtime.Time) (err error) {
	p.prunedBefore = prunedBefore
	if p.state, err = p.Store.ReadAuditState(p.Ctx); err != nil {
		return err
	}
	if p.cut.startedAt, err = p.Store.ReadClock(p.Ctx); err != nil {
		return err
	}
	p.creditCut.startedAt = p.cut.startedAt
	if err := p.readCredits(); err != nil {
		return err
	}
	if err := p.readCounters(); err != nil {
		return err
	}
	// The rules are loaded after the counters, so that they have every limit in the cut.
	if p.rules, p.now, err = p.Store.LoadRules(p.Ctx); err != nil {
		return err
	}
	err = p.Store.ScanPrunedTotals(p.Ctx, func(t store.PrunedTotal) error {
		if err := p.addSumRecord(scan.SlotKey{Key: t.Key, Slot: t.Slot}, slotSum{Used: t.Used, Granted: t.Granted}); err != nil {
			return err
		}
		return p.CountRow()
	})
	if err != nil {
		return err
	}
	if err := p.ReadHistory("Reading the history", scan.Selection{}, scan.Visitor{OnEvent: p.sumEvent, OnEnd: p.finishReservation}); err != nil {
		return err
	}
	return p.flushSums()
}

func (p *pass) readCounters() error {
	if err := p.BeginTableStage("Reading the counters", "counters"); err != nil {
		return err
	}
	return scan.RunPipeline(p.Ctx, p.Store.ScanCounters, func(page store.CounterPage) error {
		var last scan.SlotKey
		for i := range page.Counters {
			last.Key = page.Counters[i].Key
			if err := p.addRowRecord(&page.Counters[i]); err != nil {
				return err
			}
		}
		p.cut.addPage(last, page.Snapshot)
		return p.CountRows(int64(len(page.Counters)))
	})
}

func (p *pass) sumEvent(h *scan.ReservationHistory, e *store.StoredEvent) error {
	if !p.cut.isInAnyRow(e) {
		return nil
	}
	p.summary.Events++
	scan.FoldSubjects(e, p.rules)
	if err := p.LoadOldPrices(e, p.rules, p.oldPrices); err != nil {
		return err
	}
	// A damaged event is summed as it is stored, so that the drift shows what was changed.
	if !h.VerifyEvent(e, p.rules, p.oldPrices) && !p.rules.HasSpecsFor(&e.Event) {
		return nil
	}
	h.ApplyEffects(e, p.rules, func(k scan.SlotKey, change scan.Amounts) {
		if !p.isCompared(e, k) {
			return
		}
		if p.changes.Add(k, change); e.OccurredAt == 0 {
			return
		}
		if spec := p.rules.FindSpec(k.Limit); spec.Window.Kind == policy.Calendar && spec.IsShortLived() && spec.GetPeriod(k.Period).End <= e.At {
			p.getSum(k).hasLateRecord = true
		}
	})
	return p.addCreditEvent(h, e)
}

// isCompared reports whether what e has added to k is to be compared with a row.
func (p *pass) isCompared(e *store.StoredEvent, k scan.SlotKey) bool {
	if quota.IsWalletKey(k.Key) {
		return p.creditCut.isInRow(e, k)
	}
	return (k.Slot == 0 || k.Slot > p.getSlotCutoff(p.rules.FindSpec(k.Limit))) && p.cut.isInRow(e, scan.SlotKey{Key: k.Key})
}

// finishReservation adds the changes of h to the sums, and reports its damage.
func (p *pass) finishReservation(h *scan.ReservationHistory) error {
	for _, change := range p.changes {
		sum := p.getSum(change.SlotKey)
		sum.Amounts = sum.Add(change.Amounts)
	}
	if p.changes = p.changes[:0]; len(p.sums) >= maxBufferedSums {
		if err := p.flushSums(); err != nil {
			return err
		}
	}
	if h.Problem == "" {
		return nil
	}
	if p.summary.Damaged++; p.isRepair {
		return nil
	}
	return p.observer.OnDamage(Damage{h.ID, h.ProblemSequence, h.Problem})
}

// getSum returns the buffered sum of slot k, and creates it on first use.
func (p *pass) getSum(k scan.SlotKey) *slotSum {
	sum := p.sums[k]
	if sum == nil {
		sum = new(slotSum)
		p.sums[k] = sum
	}
	return sum
}

func (p *pass) flushSums() error {
	defer clear(p.sums)
	for k, sum := range p.sums {
		if *sum == (slotSum{}) {
			continue
		}
		if err := p.addSumRecord(k, *sum); err != nil {
			return err
		}
	}
	return nil
}
