package simulation

import (
	"encoding/binary"
	"maps"
	"time"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/packed"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/scan"
	"github.com/ration/ration/internal/store"
)

// input is a call or a change of an override to replay.
type input struct {
	at        dbtime.Time
	override  *store.OverrideChange // nil for a call
	call      quota.Call
	isInRange bool // the call's ledger row was created in the range to report on
	isLast    bool // the call's reservation is closed, and has no later event
}

// collector reads the history, and adds an input for each event to sorter.
type collector struct {
	*scan.Job
	sorter        *scan.Sorter
	timeRange     scan.Range
	storedRules   *quota.Rules
	onPrunedTotal func(store.PrunedTotal)

	prunedBefore dbtime.Time
	// prunedAllocations is what the pruned events had taken from each credit.
	prunedAllocations map[scan.SlotKey]int64
	// pendingRecord is the latest event's record, until it is known whether it is the last.
	pendingRecord []byte
	// lastInRangeAt is the time of the latest input with isInRange. A backdated record can
	// put it after timeRange.Until.
	lastInRangeAt dbtime.Time
}

func (c *collector) collectInputs(prunedBefore dbtime.Time) error {
	c.prunedBefore, c.prunedAllocations = prunedBefore, map[scan.SlotKey]int64{}
	err := c.Store.ScanPrunedTotals(c.Ctx, func(total store.PrunedTotal) error {
		if c.onPrunedTotal(total); quota.IsWalletKey(total.Key) {
			c.prunedAllocations[scan.SlotKey{Key: total.Key, Slot: total.Slot}] = total.Used
		}
		return c.CountRow()
	})
	if err != nil {
		return err
	}
	err = c.Store.ScanOverrideChanges(c.Ctx, func(change *store.OverrideChange) error {
		return c.sorter.AddRecord(appendOverride(c.sorter.NewRecord(), change))
	})
	if err != nil {
		return err
	}
	return c.ReadHistory("Reading the history", scan.Selection{}, scan.Visitor{
		OnEvent: c.collectEvent,
		OnEnd:   func(h *scan.ReservationHistory) error { return c.flushRecord(h.State != quota.Open) },
	})
}

func (c *collector) collectEvent(h *scan.ReservationHistory, e *store.StoredEvent) error {
	if err := scan.CheckDecoded(e); err != nil {
		return err
	}
	if (e.Kind == quota.EventGrant || e.Kind == quota.EventAdjust) && e.At < c.prunedBefore {
		if _, isCredit := e.Labels["until"]; !isCredit {
			c.addToPrunedTotals(h, e)
			return nil
		}
		c.subtractPrunedAllocations(e)
	}
	op := selectOp(h, e)
	if h.ApplyEvent(e); h.FirstKind == "" || op == 0 {
		return nil
	}
	isInRange := c.timeRange.Contains(h.GetCreatedAt())
	if isInRange {
		c.lastInRangeAt = max(c.lastInRangeAt, h.LatestAt)
	}
	err := c.flushRecord(false)
	c.pendingRecord = packed.AppendBool(appendCall(c.pendingRecord, h, e, op), isInRange)
	return err
}

// addToPrunedTotals treats a grant or an adjustment that a prune retained as part of the
// pruned history. Replaying an adjustment would erase the pruned usage that followed it.
func (c *collector) addToPrunedTotals(h *scan.ReservationHistory, e *store.StoredEvent) {
	if !c.storedRules.HasSpecsFor(&e.Event) {
		return
	}
	scan.FoldSubjects(e, c.storedRules)
	h.ApplyEffects(e, c.storedRules, func(k scan.SlotKey, change scan.Amounts) {
		if total, isNeeded := scan.NewPrunedTotal(k, change, c.storedRules, c.prunedBefore); isNeeded {
			c.onPrunedTotal(total)
		}
	})
}

// subtractPrunedAllocations makes the grant e that of the balance which the pruned history left.
// The usage that the rest paid for is in the pruned totals, where it counts as allowance that was taken.
func (c *collector) subtractPrunedAllocations(e *store.StoredEvent) {
	if !c.storedRules.HasSpecsFor(&e.Event) || len(e.PricesAndHolds.Holds) != 1 {
		return
	}
	hold := e.PricesAndHolds.Holds[0]
	balance := hold.Amount - c.prunedAllocations[scan.SlotKey{Key: hold.Key, Slot: hold.Slot}]
	for _, a := range e.Allocations {
		if a.Source.IsCredit() {
			balance -= a.Amount
		}
	}
	e.Labels = maps.Clone(e.Labels)
	e.Labels["amount"] = c.storedRules.FindSpec(hold.Limit).Unit.FormatAmount(max(0, balance))
}

func (c *collector) flushRecord(isLast bool) error {
	if len(c.pendingRecord) == 0 {
		return nil
	}
	record := append(c.sorter.NewRecord(), c.pendingRecord...)
	c.pendingRecord = c.pendingRecord[:0]
	return c.sorter.AddRecord(packed.AppendBool(record, isLast))
}

var opsByEventKind = map[quota.EventKind]quota.Op{
	quota.EventReserve: quota.Reserve, quota.EventExtend: quota.Extend, quota.EventSettle: quota.Settle,
	quota.EventRefund: quota.Refund, quota.EventExpire: quota.Expire, quota.EventRelease: quota.Expire,
	quota.EventRecord: quota.Record, quota.EventGrant: quota.Grant, quota.EventAdjust: quota.Adjust,
	quota.EventCorrect: quota.Correct, quota.EventVoid: quota.Correct, quota.EventRevoke: quota.Revoke,
}

// selectOp returns the operation that replays e, the next event of h, or zero if it needs
// none. The attempts of a reservation matter only at its release. A release that they caused
// is an Abandon, which cancels the charge under any policy. Any other follows on_expiry.
func selectOp(h *scan.ReservationHistory, e *store.StoredEvent) quota.Op {
	if e.Kind == quota.EventRelease && (h.State == quota.Expired || h.PricesAndHolds.IsAbandoned()) {
		return quota.Abandon
	}
	return opsByEventKind[e.Kind]
}

// The order within one transaction was not stored, so its inputs are replayed by rank:
// calls that free capacity come before calls that need it.
const (
	rankOtherCall = iota
	rankOpeningCall
	rankOverride
)

// appendSortKey orders inputs by time, transaction and rank.
func appendSortKey(record []byte, at dbtime.Time, writer store.XID, rank int64) []byte {
	return packed.AppendInts(binary.BigEndian.AppendUint32(scan.AppendSortableTime(record, at), uint32(writer)), rank)
}

func appendOverride(record []byte, c *store.OverrideChange) []byte {
	record = appendSortKey(record, c.At, c.Writer, rankOverride)
	for _, text := range []string{c.Limit, c.Subject, c.Max} {
		record = packed.AppendString(record, text)
	}
	return packed.AppendInts(record, int64(c.Until))
}

// appendCall encodes the call that replays e, which has been applied to h.
func appendCall(record []byte, h *scan.ReservationHistory, e *store.StoredEvent, op quota.Op) []byte {
	rank := int64(rankOtherCall)
	if h.ReservedAt == h.LatestAt && h.IsInLedger() {
		rank = rankOpeningCall
	}
	record = append(appendSortKey(record, h.LatestAt, e.Writer, rank), e.ID[:]...)
	record = binary.BigEndian.AppendUint32(record, uint32(e.Sequence))
	record = store.AppendUsage(packed.AppendInts(record, int64(op), int64(max(0, e.ExpiresAt-h.LatestAt))), &e.Usage)
	if record = packed.AppendBool(record, e.Kind != quota.EventVoid); e.Sequence != 0 {
		return record
	}
	record = packed.AppendBool(record, e.PricesAndHolds.IsContinuation)
	record = packed.AppendString(packed.AppendString(record, e.User), e.Actor)
	record = packed.AppendInts(record, int64(e.OccurredAt), int64(len(e.Labels)))
	for name, value := range e.Labels {
		record = packed.AppendString(packed.AppendString(record, name), value)
	}
	if e.Parent == (quota.ID{}) {
		return packed.AppendBool(record, false)
	}
	return append(packed.AppendBool(record, true), e.Parent[:]...)
}

// decodeInput reads a record of appendOverride, or one of appendCall and its two flags.
func decodeInput(d *packed.Decoder) input {
	in := input{at: scan.ReadSortableTime(d)}
	d.ReadBytes(4) // the transaction
	if d.ReadInt() == rankOverride {
		in.override = &store.OverrideChange{Limit: d.ReadString(), Subject: d.ReadString(), Max: d.ReadString(), Until: dbtime.Time(d.ReadInt())}
		return in
	}
	c := &in.call
	c.ID = quota.ID(d.ReadBytes(int64(len(c.ID))))
	sequence := binary.BigEndian.Uint32(d.ReadBytes(4))
	c.Op, c.TTL = quota.Op(d.ReadInt()), time.Duration(d.ReadInt())*time.Microsecond
	c.Usage, c.HasUsage = store.ReadUsage(d), d.ReadBool()
	if sequence == 0 {
		c.IsContinuation = d.ReadBool()
		c.User = d.ReadString() // A counter can keep it for long, so it has its own allocation.
		text := string(d.Rest)
		c.Actor, c.OccurredAt, c.Labels = d.ReadSubstring(text), dbtime.Time(d.ReadInt()), map[string]string{}
		for range d.ReadInt() {
			name := d.ReadSubstring(text)
			c.Labels[name] = d.ReadSubstring(text)
		}
		if hasParent := d.ReadBool(); hasParent {
			c.Parent = quota.ID(d.ReadBytes(int64(len(c.Parent))))
		}
	}
	in.isInRange, in.isLast = d.ReadBool(), d.ReadBool()
	return in
}
