package store

import (
	"context"
	"crypto/sha256"
	"maps"
	"sync"
	"weak"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/pricing"
	"github.com/ration/ration/internal/quota"
)

// readPolicyVersions lists the stored policies, of which current is the last. It caches the
// prices of current, which the open reservations will need once it is replaced.
func (s *Store) readPolicyVersions(ctx context.Context, tx pgx.Tx, current *policy.Policy) ([]quota.PolicyVersion, error) {
	rows, _ := tx.Query(ctx, s.loadSQL("list_policy_versions"))
	versions, err := pgx.CollectRows(rows, pgx.RowToStructByPos[quota.PolicyVersion])
	if err != nil || current == nil {
		return versions, err
	}
	if _, isCached := s.FindCachedPrices(versions[len(versions)-1]); !isCached {
		s.prices.addPolicy(versions[len(versions)-1], current)
	}
	return versions, nil
}

// FindCachedPrices is [Store.LoadPrices] for a version that needs no query.
func (s *Store) FindCachedPrices(version quota.PolicyVersion) (_ *pricing.Table, found bool) {
	s.prices.mu.Lock()
	defer s.prices.mu.Unlock()
	entry, found := s.prices.entries[version]
	return entry.table, found
}

// LoadPrices returns the prices of a policy version, or nil if it cannot be parsed.
func (s *Store) LoadPrices(ctx context.Context, version quota.PolicyVersion) (*pricing.Table, error) {
	if table, found := s.FindCachedPrices(version); found {
		return table, nil
	}
	stored, err := s.GetPolicy(ctx, version.Number)
	if err != nil && !IsPolicyUnreadable(err) {
		return nil, err
	}
	return s.prices.addPolicy(version, stored.Policy), nil
}

// The size of a cached policy is that of its text, plus priceEntryBytes. Its parsed prices take
// a few times more.
const (
	maxPriceCacheBytes = 4 << 20
	priceEntryBytes    = 1 << 10
)

// priceCache holds the prices of recently loaded policy versions.
type priceCache struct {
	mu        sync.Mutex
	entries   map[quota.PolicyVersion]priceEntry
	byteCount int
	// tablesByHash has every table that an entry or a caller still holds. Versions with equal
	// prices share one, since an audit holds those of every version in the history.
	tablesByHash map[[sha256.Size]byte]weak.Pointer[pricing.Table]
}

type priceEntry struct {
	table     *pricing.Table
	byteCount int
}

// addPolicy caches and returns the prices of p, which is nil if it cannot be parsed. It evicts
// random entries, by relying on the iteration order of a map.
func (c *priceCache) addPolicy(version quota.PolicyVersion, p *policy.Policy) *pricing.Table {
	added := priceEntry{byteCount: priceEntryBytes}
	if p != nil {
		added = priceEntry{c.internPrices(p), priceEntryBytes + len(p.Source)}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.entries == nil {
		c.entries = map[quota.PolicyVersion]priceEntry{}
	}
	c.byteCount += added.byteCount - c.entries[version].byteCount
	delete(c.entries, version)
	for key, entry := range c.entries {
		if c.byteCount <= maxPriceCacheBytes {
			break
		}
		delete(c.entries, key)
		c.byteCount -= entry.byteCount
	}
	c.entries[version] = added
	return added.table
}

// internPrices returns a table with the prices of p, which does not retain the rest of p.
func (c *priceCache) internPrices(p *policy.Policy) *pricing.Table {
	hash := p.HashPrices()
	c.mu.Lock()
	defer c.mu.Unlock()
	if table := c.tablesByHash[hash].Value(); table != nil {
		return table
	}
	if c.tablesByHash == nil {
		c.tablesByHash = map[[sha256.Size]byte]weak.Pointer[pricing.Table]{}
	}
	maps.DeleteFunc(c.tablesByHash, func(_ [sha256.Size]byte, table weak.Pointer[pricing.Table]) bool { return table.Value() == nil })
	table := new(p.Prices)
	c.tablesByHash[hash] = weak.Make(table)
	return table
}
