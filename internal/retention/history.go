package retention

import (
	"errors"
	"sync"

	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/scan"
	"github.com/ration/ration/internal/store"
)

// One transaction deletes from minBatchEvents at full load to maxBatchEvents at none. A large one
// writes a counter's total once for many reservations, but its snapshot slows the hot counters.
var minBatchEvents, maxBatchEvents = 2000, 50_000

// batch is the reservations that one transaction deletes.
type batch struct {
	ids     []quota.ID
	expired []quota.ID
	events  []store.Location
	sums    map[scan.SlotKey]scan.Amounts // what the events added to live slots
}

// collector adds to its batch each reservation that can be deleted.
type collector struct {
	*pruner
	batch batch

	// Of the reservation being read:
	events  []store.Location
	changes scan.Changes
}

func (c *collector) addEvent(h *scan.ReservationHistory, e *store.StoredEvent) error {
	scan.FoldSubjects(e, c.rules)
	if h.LatestAt = max(h.LatestAt, e.At); h.LatestAt >= c.Before {
		return nil
	}
	if err := c.LoadOldPrices(e, c.rules, c.oldPrices); err != nil {
		return err
	}
	if h.VerifyEvent(e, c.rules, c.oldPrices) {
		c.events = append(c.events, e.Location)
		h.ApplyEffects(e, c.rules, c.changes.Add)
	}
	return nil
}

func (c *collector) finishReservation(h *scan.ReservationHistory) error {
	events, changes := c.events, c.changes
	c.events, c.changes = events[:0], changes[:0]
	switch {
	case h.LatestAt >= c.Before:
		return nil
	case h.Problem != "": // Damaged events are kept as evidence, and their sum is unknown.
		c.KeptDamaged++
		return nil
	case h.State == quota.Open:
		return nil
	case (h.FirstKind == quota.EventGrant || h.FirstKind == quota.EventAdjust) && h.RequestID != "":
		return nil // Its row makes the request id a duplicate, however late it is sent again.
	case h.State == quota.Expired:
		c.batch.expired = append(c.batch.expired, h.ID)
	}
	if c.batch.sums == nil {
		c.batch.sums = map[scan.SlotKey]scan.Amounts{}
	}
	c.batch.ids, c.batch.events = append(c.batch.ids, h.ID), append(c.batch.events, events...)
	for _, change := range changes {
		if _, isNeeded := scan.NewPrunedTotal(change.SlotKey, change.Amounts, c.rules, c.Before); isNeeded {
			c.batch.sums[change.SlotKey] = c.batch.sums[change.SlotKey].Add(change.Amounts)
		}
	}
	return nil
}

// pruneHistory reads the reservations that were created before p.Before, and collects the next
// batch while Postgres deletes the previous one.
func (p *pruner) pruneHistory() error {
	var (
		c         = &collector{pruner: p}
		running   sync.WaitGroup
		deleting  batch
		deleteErr error
	)
	defer running.Wait()
	// startDelete finishes the delete of the previous batch, and starts that of c.batch.
	startDelete := func() error {
		running.Wait()
		if err := p.finishDelete(deleting, deleteErr); err != nil {
			return err
		}
		deleting, c.batch = c.batch, batch{}
		running.Go(func() { deleteErr = p.deleteBatch(deleting) })
		return nil
	}
	err := p.ReadHistory("Pruning the history", scan.Selection{Until: p.Before}, scan.Visitor{
		OnEvent: c.addEvent,
		OnEnd: func(h *scan.ReservationHistory) error {
			batchEvents := minBatchEvents + int((1-p.GetLoad())*float64(maxBatchEvents-minBatchEvents))
			if err := c.finishReservation(h); err != nil || len(c.batch.events) < batchEvents {
				return err
			}
			return startDelete()
		},
	})
	if err == nil {
		err = startDelete()
	}
	if err != nil {
		return err
	}
	running.Wait()
	return p.finishDelete(deleting, deleteErr)
}

// deleteBatch makes one attempt. It is safe to call from another goroutine.
func (p *pruner) deleteBatch(b batch) error {
	if len(b.ids) == 0 || p.isDryRun {
		return nil
	}
	change := &store.PruneBatch{Before: p.Before, IDs: b.ids, Locations: b.events, Expired: b.expired}
	for k, sum := range b.sums {
		if total, _ := scan.NewPrunedTotal(k, sum, p.rules, p.Before); sum != (scan.Amounts{}) {
			change.Totals = append(change.Totals, total)
		}
	}
	return p.Store.PruneHistory(p.Ctx, change)
}

// finishDelete takes the result of deleteBatch, and retries until b is deleted.
func (p *pruner) finishDelete(b batch, err error) error {
	for ; err != nil; err = p.deleteBatch(b) {
		switch p.CountTransaction(); {
		case errors.Is(err, store.ErrLeaseHeld):
			err = p.waitForLease()
		case errors.Is(err, store.ErrEventsChanged):
			// A late Settle, another prune or a rewrite of the table came between the read and the delete.
			c := &collector{pruner: p}
			err = p.ReadIDs(b.ids, scan.Visitor{OnEvent: c.addEvent, OnEnd: c.finishReservation})
			b = c.batch
		}
		if err != nil {
			return err
		}
	}
	p.CountTransaction()
	p.Reservations += int64(len(b.ids))
	return nil
}
