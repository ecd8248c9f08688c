package audit

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/credit"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/packed"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/scan"
	"github.com/ration/ration/internal/store"
)

// Drift is one amount of one counter or credit that differs from the history.
type Drift struct {
	Limit, Subject   string
	Unit             policy.Unit
	WindowStart      dbtime.Time // of a calendar window
	Slot             dbtime.Time // set if a slot differs but the total does not
	Credit           string      // the id of the credit that differs; empty for a counter
	Figure           string      // as in books.proto
	Stored, Expected int64
	IsMissing        bool // the counter has no row
	IsRepaired       bool
}

// newRecord starts a record for the sorter. The row of a counter sorts before its sums.
func (p *pass) newRecord(key counter.Key, isSum bool) []byte {
	record := scan.AppendSortableTime(packed.AppendInts(p.sorter.NewRecord(), int64(key.Limit)), key.Period)
	return packed.AppendBool(packed.AppendString(record, key.Subject), isSum)
}

func (p *pass) addRowRecord(c *store.StoredCounter) error {
	record := packed.AppendInts(packed.AppendBool(p.newRecord(c.Key, false), c.IsUndecodable), c.Used, c.Reserved, c.Granted)
	for _, s := range c.Timeline.Slots {
		record = packed.AppendInts(record, int64(s.End), s.Used, s.Reserved)
	}
	if len(c.Allocations) > 0 {
		for source, amount := range c.Allocations.SumBySource(c.Used + c.Reserved) {
			record = packed.AppendInts(record, int64(source), amount, 0)
		}
	}
	return p.sorter.AddRecord(record)
}

func (p *pass) addSumRecord(k scan.SlotKey, sum slotSum) error {
	if quota.IsWalletKey(k.Key) {
		return p.addCreditRecord(k, false, credit.Credit{Amount: sum.Granted, Allocated: sum.Used})
	}
	record := packed.AppendBool(p.newRecord(k.Key, true), sum.hasLateRecord)
	return p.sorter.AddRecord(packed.AppendInts(record, sum.Used, sum.Reserved, sum.Granted, int64(k.Slot)))
}

// counterRecords is what the sorter has for one counter: its row, and the sums of its history.
type counterRecords struct {
	counter.Key
	spec                  *counter.Spec // nil if the limit is unknown
	hasRow, isUndecodable bool
	stored                scan.Amounts
	storedSlots           map[dbtime.Time]scan.Amounts
	sums                  map[dbtime.Time]scan.Amounts // by slot
	hasLateRecord         bool
}

// readRecord adds a record whose key has been read. It discards the sum of a slot that had
// ended by now and is no longer in the row, because a counter can have any number of those.
func (c *counterRecords) readRecord(d *packed.Decoder, now dbtime.Time) {
	isSum, flag := d.ReadBool(), d.ReadBool()
	amounts := scan.Amounts{Used: d.ReadInt(), Reserved: d.ReadInt(), Granted: d.ReadInt()}
	if isSum {
		slot := dbtime.Time(d.ReadInt())
		if _, isStored := c.storedSlots[slot]; isStored || slot == 0 || slot > now || c.acceptsCredit() {
			c.sums[slot] = c.sums[slot].Add(amounts)
		}
		c.hasLateRecord = c.hasLateRecord || flag
		return
	}
	c.hasRow, c.isUndecodable, c.stored = true, flag, amounts
	for len(d.Rest) > 0 {
		slot := dbtime.Time(d.ReadInt())
		c.storedSlots[slot] = scan.Amounts{Used: d.ReadInt(), Reserved: d.ReadInt()}
	}
}

// acceptsCredit reports whether the slots of c are the sources of its allocations.
func (c *counterRecords) acceptsCredit() bool { return c.spec != nil && c.spec.AcceptsCredit }

func (p *pass) compareCounters() error {
	c := counterRecords{storedSlots: map[dbtime.Time]scan.Amounts{}, sums: map[dbtime.Time]scan.Amounts{}}
	err := p.ReadSorted("Comparing", p.sorter, func(d *packed.Decoder) error {
		if key := (counter.Key{Limit: int32(d.ReadInt()), Period: scan.ReadSortableTime(d), Subject: d.ReadString()}); key != c.Key {
			if err := p.compareCounter(&c); err != nil {
				return err
			}
			clear(c.storedSlots)
			clear(c.sums)
			c = counterRecords{Key: key, spec: p.rules.FindSpec(key.Limit), storedSlots: c.storedSlots, sums: c.sums}
		}
		c.readRecord(d, p.now)
		return nil
	})
	if err != nil {
		return err
	}
	return p.compareCounter(&c)
}

func (p *pass) compareCounter(c *counterRecords) error {
	if c.hasRow {
		p.summary.Counters++
	}
	spec := c.spec
	comparison := c.newComparison(p.getSlotCutoff(spec), spec != nil && p.canUsageDiffer(spec, c))
	drifts := comparison.listDrifts()
	if len(drifts) == 0 && c.isUndecodable {
		drifts = []Drift{{Figure: "encoding"}}
	}
	if len(drifts) == 0 {
		return nil
	}
	if p.summary.Drifted++; p.isRepair {
		if isRepaired, err := p.repairCounter(spec, &comparison); !isRepaired || err != nil {
			return err
		}
	}
	return p.reportDrifts(drifts, spec, Drift{Subject: c.Subject, WindowStart: c.Period, IsMissing: !c.hasRow}, c.Limit)
}

// reportDrifts reports the figures of drifts, with the other fields of row. spec is nil if limitID is unknown.
func (p *pass) reportDrifts(drifts []Drift, spec *counter.Spec, row Drift, limitID int32) error {
	for _, figure := range drifts {
		d := row
		d.Slot, d.Figure, d.Stored, d.Expected = figure.Slot, figure.Figure, figure.Stored, figure.Expected
		d.Limit, d.IsRepaired = fmt.Sprintf("unknown limit %d", limitID), p.isRepair
		if spec != nil {
			d.Limit, d.Unit = spec.Name, spec.Unit
			if spec.CountsMembers {
				d.Limit += " (a member's share)"
			}
		}
		if err := p.observer.OnDrift(d); err != nil {
			return err
		}
	}
	return nil
}

// getSlotCutoff returns the time by which a slot of spec must have ended to be left out of
// the comparison. An ended first-use window is compared, because ration.usage shows it until
// the next one begins. One that an earlier release left stale is compared only by a repair.
func (p *pass) getSlotCutoff(spec *counter.Spec) dbtime.Time {
	switch {
	case spec != nil && spec.AcceptsCredit:
		return 0
	case spec == nil || spec.Window.Kind != policy.FirstUse:
		return p.now
	case p.isRepair:
		return p.prunedBefore
	default:
		return min(p.now, max(p.prunedBefore, p.state.FirstUseStaleUntil))
	}
}

// canUsageDiffer reports whether a correct row can differ from the history in all but its
// reserved amount: because usage drains, the history was pruned, or the row was deleted.
func (p *pass) canUsageDiffer(spec *counter.Spec, c *counterRecords) bool {
	if spec.Window.Kind != policy.Calendar {
		return spec.Window.Kind == policy.Refill
	}
	end := spec.GetLatestEnd(c.Period)
	return end <= p.prunedBefore || spec.IsShortLived() && end <= p.now && (!c.hasRow || c.hasLateRecord)
}

// comparison is the amounts of a counter that must equal those of its history.
type comparison struct {
	counter.Key
	stored, expected scan.Amounts
	slots            []slotComparison // ordered by end
	allocations      []slotComparison // those that differ, with the source in end
}

type slotComparison struct {
	end              dbtime.Time
	stored, expected scan.Amounts // without grants, which the row stores only as a total
}

// newComparison selects the amounts to compare. A row changes only when it is used, so it
// may still have slots that had ended by cutoff. Those are left out.
func (c *counterRecords) newComparison(cutoff dbtime.Time, onlyReserved bool) comparison {
	result := comparison{Key: c.Key, stored: c.stored, expected: c.sums[0]}
	if c.acceptsCredit() {
		result.allocations = c.compareAllocations()
	} else {
		c.addSlots(&result, cutoff)
	}
	if onlyReserved {
		result.stored, result.expected = scan.Amounts{Reserved: result.stored.Reserved}, scan.Amounts{Reserved: result.expected.Reserved}
		result.allocations = nil
	}
	return result
}

func (c *counterRecords) addSlots(result *comparison, cutoff dbtime.Time) {
	var lastEnd dbtime.Time
	for end := range c.storedSlots {
		lastEnd = max(lastEnd, end)
	}
	if lastEnd != 0 && lastEnd <= cutoff {
		result.stored.Granted = 0 // grants expire with the last slot
	}
	for end := range c.sums {
		if _, isStored := c.storedSlots[end]; end > cutoff && !isStored {
			c.storedSlots[end] = scan.Amounts{}
		}
	}
	for end, stored := range c.storedSlots {
		if end <= cutoff {
			result.stored = result.stored.Add(scan.Amounts{Used: -stored.Used, Reserved: -stored.Reserved})
			continue
		}
		expected := c.sums[end]
		result.expected = result.expected.Add(expected)
		expected.Granted = 0
		result.slots = append(result.slots, slotComparison{end, stored, expected})
	}
	slices.SortFunc(result.slots, func(a, b slotComparison) int { return cmp.Compare(a.end, b.end) })
}

// listDrifts returns the totals that differ, or else the amounts of the first slot that does, or
// else the allocations that do.
func (c *comparison) listDrifts() []Drift {
	s := slotComparison{0, c.stored, c.expected}
	for i := 0; s.stored == s.expected; i++ {
		if i == len(c.slots) {
			return c.listAllocationDrifts()
		}
		s = c.slots[i]
	}
	return slices.DeleteFunc([]Drift{
		{Slot: s.end, Figure: "used", Stored: s.stored.Used, Expected: s.expected.Used},
		{Slot: s.end, Figure: "reserved", Stored: s.stored.Reserved, Expected: s.expected.Reserved},
		{Slot: s.end, Figure: "granted", Stored: s.stored.Granted, Expected: s.expected.Granted},
	}, func(d Drift) bool { return d.Stored == d.Expected })
}
