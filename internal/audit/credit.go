package audit

import (
	"cmp"
	"maps"
	"slices"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/credit"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/packed"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/scan"
	"github.com/ration/ration/internal/store"
)

// This file proves credit in two ways. Each credit's row must equal its grant, its revocation and
// the allocations of all events. And each counter's stack must equal the allocations of its own.

// readCredits adds the rows of the credits to p.creditSorter.
func (p *pass) readCredits() error {
	if err := p.BeginTableStage("Reading the credits", "credit_balances"); err != nil {
		return err
	}
	return p.Store.ScanCredits(p.Ctx, func(page []store.StoredCredit, snapshot *store.Snapshot) error {
		var last scan.SlotKey
		for _, c := range page {
			last = scan.SlotKey{Key: c.Key, Slot: dbtime.Time(c.Source)}
			if err := p.addCreditRecord(last, true, c.Credit); err != nil {
				return err
			}
		}
		p.creditCut.addPage(last, snapshot)
		return p.CountRows(int64(len(page)))
	})
}

// addCreditRecord adds the row of the credit k, or a part of what the history says about it.
func (p *pass) addCreditRecord(k scan.SlotKey, isRow bool, c credit.Credit) error {
	record := packed.AppendString(packed.AppendInts(p.creditSorter.NewRecord(), int64(k.Limit), int64(k.Slot)), k.Subject)
	record = packed.AppendInts(packed.AppendBool(packed.AppendBool(record, isRow), c.IsRevoked), c.Amount, c.Allocated, int64(c.Until))
	return p.creditSorter.AddRecord(packed.AppendString(record, c.ID))
}

// addCreditEvent adds what e says besides amounts, if it grants or revokes a credit. e has been applied to h.
func (p *pass) addCreditEvent(h *scan.ReservationHistory, e *store.StoredEvent) error {
	hold, isCredit := h.GetCreditHold()
	k := scan.SlotKey{Key: hold.Key, Slot: hold.Slot}
	if !isCredit || !p.creditCut.isInRow(e, k) {
		return nil
	}
	if e.Kind == quota.EventRevoke {
		return p.addCreditRecord(k, false, credit.Credit{IsRevoked: true})
	}
	until, _ := quota.ParseUntil(e.Labels["until"]) // A damaged argument shows as drift.
	return p.addCreditRecord(k, false, credit.Credit{ID: e.RequestID, Until: until})
}

// creditRecords is what the sorter has for one credit.
type creditRecords struct {
	scan.SlotKey
	hasRow           bool
	stored, expected credit.Credit
}

func (p *pass) compareCredits() error {
	var c creditRecords
	err := p.ReadSorted("Comparing the credits", p.creditSorter, func(d *packed.Decoder) error {
		if k := (scan.SlotKey{Limit: int32(d.ReadInt()), Slot: dbtime.Time(d.ReadInt()), Subject: d.ReadString()}); k != c.SlotKey {
			if err := p.compareCredit(&c); err != nil {
				return err
			}
			c = creditRecords{SlotKey: k}
		}
		sum := &c.expected
		if isRow := d.ReadBool(); isRow {
			sum, c.hasRow = &c.stored, true
		}
		sum.IsRevoked = d.ReadBool() || sum.IsRevoked
		sum.Amount += d.ReadInt()
		sum.Allocated += d.ReadInt()
		sum.Until, sum.ID = cmp.Or(dbtime.Time(d.ReadInt()), sum.Until), cmp.Or(d.ReadString(), sum.ID)
		return nil
	})
	if err != nil {
		return err
	}
	return p.compareCredit(&c)
}

func (p *pass) compareCredit(c *creditRecords) error {
	stored, expected := &c.stored, &c.expected
	expected.Source, expected.ID = credit.Source(c.Slot), cmp.Or(expected.ID, stored.ID)
	drifts := slices.DeleteFunc([]Drift{
		{Figure: "granted", Stored: stored.Amount, Expected: expected.Amount},
		{Figure: "allocated", Stored: stored.Allocated, Expected: expected.Allocated},
	}, func(d Drift) bool { return d.Stored == d.Expected })
	if c.hasRow && expected.Amount > 0 && (stored.Until != expected.Until || stored.IsRevoked != expected.IsRevoked) {
		drifts = append(drifts, Drift{Figure: "expiry"})
	}
	if len(drifts) == 0 {
		return nil
	}
	spec := p.rules.FindSpec(c.Limit)
	if p.summary.Drifted++; p.isRepair {
		if isRepaired, err := p.repairCredit(spec, c); !isRepaired || err != nil {
			return err
		}
	}
	return p.reportDrifts(drifts, spec, Drift{Subject: c.Subject, Credit: expected.ID, IsMissing: !c.hasRow}, c.Limit)
}

// repairCredit reports false if the credit is left as it is.
func (p *pass) repairCredit(spec *counter.Spec, c *creditRecords) (isRepaired bool, err error) {
	if spec == nil {
		return false, nil
	}
	err = p.Store.RepairCredit(p.Ctx, &store.CreditRepair{
		Spec: spec, Subject: c.Subject, Stored: c.stored, Expected: c.expected,
		Actor: p.actor, ExpectedRepairCount: p.state.RepairCount + p.summary.Repaired,
	})
	return p.countRepair(err == nil, err)
}

// compareAllocations returns the sources whose sums differ, for a limit that accepts credit.
func (c *counterRecords) compareAllocations() (differing []slotComparison) {
	for source := range c.sums {
		if _, isStored := c.storedSlots[source]; !isStored && source != 0 {
			c.storedSlots[source] = scan.Amounts{}
		}
	}
	for source, stored := range c.storedSlots {
		if expected := c.sums[source]; stored != expected {
			differing = append(differing, slotComparison{source, stored, expected})
		}
	}
	slices.SortFunc(differing, func(a, b slotComparison) int { return cmp.Compare(a.end, b.end) })
	return differing
}

// listAllocationDrifts returns a drift for each of c.allocations.
func (c *comparison) listAllocationDrifts() (drifts []Drift) {
	for _, a := range c.allocations {
		drift := Drift{Figure: "overage", Stored: a.stored.Used, Expected: a.expected.Used}
		if credit.Source(a.end).IsCredit() {
			drift.Figure = "credit"
		}
		drifts = append(drifts, drift)
	}
	return drifts
}

// correctAllocations adds the differences to the stack of row, whose total was totalBefore until
// it was corrected. The stack keeps its order if that correction was all that it needed.
func (c *comparison) correctAllocations(row *counter.Row, totalBefore int64) {
	sums := row.Allocations.SumBySource(totalBefore)
	for _, a := range c.allocations {
		sums[credit.Source(a.end)] += a.expected.Used - a.stored.Used
	}
	maps.DeleteFunc(sums, func(_ credit.Source, amount int64) bool { return amount <= 0 })
	if total := row.Used + row.Reserved; !maps.Equal(sums, row.Allocations.SumBySource(total)) {
		row.Allocations = credit.NewStack(total, sums)
	}
}
