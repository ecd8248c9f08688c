package engine

import (
	"hash/maphash"
	"sync"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/quota"
)

const (
	// maxCounterCacheBytes holds 400,000 hints, or 250,000 that have a row or credit.
	maxCounterCacheBytes = 48 << 20
	counterHintBytes     = 128

	// minRowCacheBatchSize limits cached rows to batches under load. A batch that uses one is
	// stored at its estimated time, which can be a few milliseconds before a lone call arrived.
	minRowCacheBatchSize = 24
)

// counterCache holds what the speculator predicts about each subject's counter of each limit.
// A counter with capacity, no override, no details and no timeline needs no hint.
//
// Two subjects with the same hash could get each other's override or row, which the write does
// not always detect. The hash therefore has 64 bits and a secret seed.
type counterCache struct {
	seed maphash.Seed

	mu        sync.Mutex
	hints     map[uint64]counterHint
	byteCount int
}

type counterHint struct {
	override         counter.Override // if hasOverride
	overrideRevision int64
	hasOverride      bool
	hasCredit        bool

	// These describe the counter of one period.
	needsRead bool
	period    dbtime.Time
	details   *counter.Details
	credit    counter.PackedCredit
	row       counter.PackedRow
}

func (h *counterHint) isEmpty() bool {
	return h.overrideRevision == 0 && !h.hasOverride && !h.hasCredit && !h.needsRead && h.details == nil && h.row == nil
}

func (h *counterHint) getByteCount() int {
	if h.isEmpty() {
		return 0
	}
	return counterHintBytes + cap(h.row) + cap(h.credit)
}

func (cache *counterCache) init() {
	cache.seed, cache.hints = maphash.MakeSeed(), map[uint64]counterHint{}
}

// hashKey omits the period, because an override applies to every period.
func (cache *counterCache) hashKey(c *counter.Counter) uint64 {
	return maphash.String(cache.seed, c.Subject) + uint64(c.Limit)
}

func (cache *counterCache) getHint(c *counter.Counter) (hint counterHint) {
	if len(cache.hints) > 0 {
		hint = cache.hints[cache.hashKey(c)]
	}
	if hint.period != c.Period {
		hint.needsRead, hint.details, hint.credit = hint.hasCredit, nil, nil
	}
	return hint
}

// skipReads gives each counter of batch that need not be read its hint, and returns the others.
func (cache *counterCache) skipReads(batch *quota.Batch, mayCreate bool) (toRead []*counter.Counter, needsClock bool) {
	cache.mu.Lock()
	defer cache.mu.Unlock()
	toRead, needsClock = batch.SkipReads(
		func(c *counter.Counter) bool { return cache.getHint(c).needsRead },
		func(c *counter.Counter) bool {
			return len(batch.Calls) >= minRowCacheBatchSize && cache.getHint(c).row != nil
		},
		mayCreate)
	for _, c := range batch.Counters {
		if !c.IsReadSkipped() {
			continue
		}
		hint := cache.getHint(c)
		if c.OverrideRevision = hint.overrideRevision; hint.hasOverride {
			c.Override = new(hint.override)
		}
		if hint.row != nil {
			c.LoadCached(hint.row)
		} else if hint.details != nil {
			c.AssumeDetails(hint.details)
		}
		if hint.credit != nil {
			c.AssumeCredit(hint.credit)
		}
	}
	return toRead, needsClock
}

// updateHints replaces the hints of the counters of a committed batch of callCount calls. It returns
// the safeguards that the next batches are likely to need.
func (cache *counterCache) updateHints(counters []*counter.Counter, callCount int) (needed safeguards) {
	cache.mu.Lock()
	defer cache.mu.Unlock()
	for _, c := range counters {
		outcome := c.GetOutcome()
		if outcome.WasEmpty {
			needed |= createCounters
		}
		if !c.Spec.CanSkipRead && outcome.NeededRead {
			needed |= readCounters // It may have denied a call whose other counters were not read.
		}
		if !c.Spec.CanSkipRead && !c.Spec.CanCacheRow {
			continue
		}

		previous := cache.getHint(c)
		next := counterHint{
			overrideRevision: c.OverrideRevision, hasCredit: c.Wallet != nil,
			needsRead: outcome.NeededRead || outcome.IsNearMax, period: c.Period, details: outcome.Details, credit: outcome.Credit,
		}
		if c.Override != nil {
			next.hasOverride, next.override = true, *c.Override
		}
		isRowStale := previous.row != nil && !c.WasLoadedFrom(previous.row)
		switch {
		case !c.Spec.CanCacheRow:
		case c.IsChanged() && (previous.row != nil || callCount >= minRowCacheBatchSize):
			next.row = c.PackWrittenRow()
		case !isRowStale:
			next.row = previous.row
		}

		wouldSkipRead := !previous.needsRead && (c.Spec.CanSkipRead || previous.row != nil)
		if wouldSkipRead && (outcome.NeededRead || isRowStale || !next.details.Equal(previous.details) ||
			next.hasOverride != previous.hasOverride || next.override != previous.override) {
			needed |= readCounters // Other counters may be as unpredictable as this one was.
		}
		if !previous.isEmpty() || !next.isEmpty() {
			cache.setHint(cache.hashKey(c), &next)
		}
	}
	return needed
}

// setHint stores hint. If the cache is then full, it removes random hints, by relying on the
// iteration order of a map.
func (cache *counterCache) setHint(hash uint64, hint *counterHint) {
	previous := cache.hints[hash]
	cache.byteCount += hint.getByteCount() - previous.getByteCount()
	if hint.isEmpty() {
		delete(cache.hints, hash)
		return
	}
	if cache.hints[hash] = *hint; cache.byteCount <= maxCounterCacheBytes {
		return
	}
	for hash, evicted := range cache.hints {
		delete(cache.hints, hash)
		if cache.byteCount -= evicted.getByteCount(); cache.byteCount <= maxCounterCacheBytes {
			return
		}
	}
}
