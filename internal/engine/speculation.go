package engine

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

// speculator lets most batches commit in one round trip, by predicting what
// they would read. The write checks each prediction, so a wrong one costs a retry and
// never gives a wrong result.
//
//	Prediction                                     The write checks
//	A counter has capacity                         its total and its maximum
//	Its override, grants and alerts are as cached  each of them
//	Its allocations and credits are as cached      both, and each balance that is spent
//	An account is as cached                        that it has not changed since
//	A row with a timeline is as it was written     its revision
//	A reservation made here is unchanged           that its first event exists, and no second
//	The database's time, and the rules' revision   both, against ration.clock
type speculator struct {
	counters     counterCache
	reservations reservationCache
	accounts     accountCache
	clock        clockEstimator
}

// forgetStoredData empties the caches whose contents a restored database could seem to confirm.
func (s *speculator) forgetStoredData() {
	s.reservations.clear()
	s.accounts.clear()
}

func (s *speculator) init() { s.counters.init() }

// loadReservations returns the reservations that calls name, for [quota.NewBatch]. It reads
// those that are not cached.
func (s *speculator) loadReservations(
	ctx context.Context, tx *store.Tx, calls []*quota.Call, mode safeguards, now time.Time,
) (map[quota.ID]*quota.Reservation, error) {
	reservations, requiredBatches := make(map[quota.ID]*quota.Reservation, len(calls)), map[uint64]bool{}
	var toRead []quota.ID
	for _, call := range calls {
		if call.Parent != (quota.ID{}) {
			toRead = append(toRead, call.Parent)
		}
		switch call.Op {
		case quota.GetStatus:
			continue
		case quota.Reserve, quota.Record:
			if mode&readHistory == 0 || call.RequestID == "" {
				continue
			}
		case quota.Settle, quota.Refund:
			if cached, ok := s.reservations.find(call.ID, now); ok && mode&readHistory == 0 {
				reservations[call.ID] = cached.packed.Unpack(call.ID)
				// A failover loses whole transactions, so it is enough to check one event of each.
				if !requiredBatches[cached.batchNumber] {
					requiredBatches[cached.batchNumber] = true
					tx.RequireLatestEvent(reservations[call.ID])
				}
				continue
			}
		case quota.Extend, quota.GetReservation, quota.Abandon, quota.Expire, quota.Correct, quota.Grant, quota.Revoke, quota.Adjust:
			// These always read the history.
		}
		toRead = append(toRead, call.ID)
	}
	if len(toRead) == 0 {
		return reservations, nil
	}
	if err := tx.ReadReservations(ctx, toRead, reservations); err != nil {
		return nil, err
	}
	s.reservations.remove(slices.DeleteFunc(toRead, func(id quota.ID) bool { return reservations[id] != nil && reservations[id].EventCount == 1 }))
	return reservations, nil
}

// skipReads marks the counters of batch that need not be read, and returns the others.
func (s *speculator) skipReads(batch *quota.Batch, mode safeguards) (toRead []*counter.Counter, needsClock bool) {
	if mode&(readCounters|readHistory|lockCounters|skipLocked) != 0 {
		return batch.Counters, true
	}
	return s.counters.skipReads(batch, mode&createCounters != 0)
}

// observeCommit updates the caches from a committed batch, and returns the safeguards that
// the next batches are likely to need.
func (s *speculator) observeCommit(counters []*counter.Counter, decision *quota.Decision, now time.Time) safeguards {
	if decision.Preconditions != nil {
		s.clock.observe(decision.Preconditions.CheckedAt)
	}
	s.reservations.applyEvents(decision.Events, now)
	return s.counters.updateHints(counters, len(decision.Results))
}

const (
	// ReservationCacheTTL is how long a replica may use a cached reservation. No history
	// younger than this may be pruned.
	ReservationCacheTTL = 5 * time.Minute
	// maxGenerationBytes holds about 80,000 reservations.
	maxGenerationBytes = 16 << 20
	mapEntryBytes      = 72
)

// reservationCache holds the reservations that this replica has made recently and that have
// only their first event. It keeps two generations, and drops the older when the newer is
// full or half the TTL old.
type reservationCache struct {
	mu          sync.Mutex
	generations [2]cacheGeneration // the newer first
	batchCount  uint64
}

type cacheGeneration struct {
	entries   map[quota.ID]cachedReservation
	byteCount int
	startedAt time.Time
}

type cachedReservation struct {
	packed      store.PackedReservation
	batchNumber uint64 // identifies the transaction that stored it
}

// applyEvents adds and removes entries for the events of one committed batch.
func (cache *reservationCache) applyEvents(events []quota.Event, now time.Time) {
	cache.mu.Lock()
	defer cache.mu.Unlock()
	newer := &cache.generations[0]
	if newer.byteCount >= maxGenerationBytes || now.Sub(newer.startedAt) > ReservationCacheTTL/2 {
		cache.generations = [...]cacheGeneration{{entries: map[quota.ID]cachedReservation{}, startedAt: now}, *newer}
	}
	cache.batchCount++
	for i := range events {
		if event := &events[i]; event.Kind == quota.EventReserve {
			packed := store.PackReservation(event)
			newer.entries[event.ID] = cachedReservation{packed, cache.batchCount}
			newer.byteCount += mapEntryBytes + cap(packed)
		} else if event.Sequence == 1 {
			cache.removeLocked(event.ID)
		}
	}
}

func (cache *reservationCache) find(id quota.ID, now time.Time) (_ cachedReservation, found bool) {
	cache.mu.Lock()
	defer cache.mu.Unlock()
	for i := range cache.generations {
		g := &cache.generations[i]
		if cached, ok := g.entries[id]; ok && now.Sub(g.startedAt) < ReservationCacheTTL {
			return cached, true
		}
	}
	return cachedReservation{}, false
}

func (cache *reservationCache) remove(ids []quota.ID) {
	cache.mu.Lock()
	defer cache.mu.Unlock()
	for _, id := range ids {
		cache.removeLocked(id)
	}
}

func (cache *reservationCache) removeLocked(id quota.ID) {
	for i := range cache.generations {
		g := &cache.generations[i]
		if cached, ok := g.entries[id]; ok {
			delete(g.entries, id)
			g.byteCount -= mapEntryBytes + cap(cached.packed)
		}
	}
}

func (cache *reservationCache) clear() {
	cache.mu.Lock()
	defer cache.mu.Unlock()
	clear(cache.generations[:])
}

// clockEstimator estimates the database's time from the last one that it observed.
type clockEstimator struct {
	mu         sync.Mutex
	last       dbtime.Time
	observedAt time.Time
	isStopped  bool // the last two observations were equal, as with settings.clock_stopped_at
}

func (c *clockEstimator) observe(now dbtime.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.last, c.observedAt, c.isStopped = now, time.Now(), now == c.last
}

// estimate returns a lower bound on the database's time, since each time was observed
// after it was read. The write rejects the estimate from deadline on.
func (c *clockEstimator) estimate() (now, deadline dbtime.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.isStopped {
		return c.last, c.last + 1
	}
	now = c.last.Add(time.Since(c.observedAt))
	return now, now.Add(quota.MaxWriteDelay)
}
