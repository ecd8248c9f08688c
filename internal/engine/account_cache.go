package engine

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/ration/ration/internal/account"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

const (
	// maxCachedAccounts takes about 60 MB.
	maxCachedAccounts = 1 << 18
	// maxInvalidatedAccounts is how many changes are applied one by one. More empty the cache.
	maxInvalidatedAccounts = 10_000
	// accountRefreshInterval bounds how often changes to other accounts cost a batch a round trip.
	accountRefreshInterval = 100 * time.Millisecond
)

// accountCache holds the settings of the accounts that calls have named, and nil for those that
// have none. The write checks that a batch's accounts have not changed since the cache's revision,
// so a change is in force as soon as it commits, and delays only the batches that use it.
type accountCache struct {
	mu       sync.Mutex
	accounts map[string]*account.Account
	revision int64        // each entry was read at this revision of the accounts, or later
	rules    *quota.Rules // whose time zone data the entries have

	refreshAt   time.Time // zero unless another revision has been observed
	refreshedAt time.Time
}

// loadAccounts sets the account of each call, and has tx check them. It reads those that are not cached.
func (a *attempt) loadAccounts(ctx context.Context, calls []*quota.Call, reservations map[quota.ID]*quota.Reservation) error {
	if p := a.rules.Policy; p == nil || p.Account == "" {
		for _, call := range calls {
			call.AccountID, call.Account = "", nil // An earlier attempt may have had another policy.
		}
		return nil
	}
	cache, ids := &a.speculator.accounts, make([]string, 0, len(calls))
	for _, call := range calls {
		if call.AccountID = a.rules.GetAccountID(call, reservations[call.ID]); call.AccountID != "" {
			ids = append(ids, call.AccountID)
		}
	}
	if err := cache.refreshIfDue(ctx, a.store, a.startedAt); err != nil {
		return err
	}
	missing, revision := cache.setAccounts(calls, a.rules)
	if len(missing) > 0 {
		slices.Sort(missing)
		missing = slices.Compact(missing)
		read, readRevision, err := a.store.ReadAccounts(ctx, missing)
		if err != nil {
			return err
		}
		for _, call := range calls {
			if settings := read[call.AccountID]; settings != nil {
				call.Account = settings
			}
		}
		cache.addAccounts(missing, read, readRevision, a.rules)
		revision = min(revision, readRevision)
	}
	a.tx.RequireAccounts(ids, revision)
	return nil
}

// setAccounts sets the account of each call from the cache, and returns the ids that it lacks.
func (cache *accountCache) setAccounts(calls []*quota.Call, rules *quota.Rules) (missing []string, revision int64) {
	cache.mu.Lock()
	defer cache.mu.Unlock()
	if cache.rules != rules {
		cache.rules, cache.accounts = rules, map[string]*account.Account{}
	}
	for _, call := range calls {
		var isCached bool
		if call.Account, isCached = cache.accounts[call.AccountID]; !isCached && call.AccountID != "" {
			missing = append(missing, call.AccountID)
		}
	}
	return missing, cache.revision
}

// addAccounts adds what was read for ids at revision, unless a refresh has passed that. If the
// cache is then full, it removes random entries, by relying on the iteration order of a map.
func (cache *accountCache) addAccounts(ids []string, read map[string]*account.Account, revision int64, rules *quota.Rules) {
	cache.mu.Lock()
	defer cache.mu.Unlock()
	if revision < cache.revision || cache.rules != rules {
		return
	}
	for _, id := range ids {
		cache.accounts[strings.Clone(id)] = read[id] // The id may be part of a much larger string.
	}
	for id := range cache.accounts {
		if len(cache.accounts) <= maxCachedAccounts {
			break
		}
		delete(cache.accounts, id)
	}
}

// observeRevision schedules a refresh if revision, which a batch has seen, is not the cache's.
func (cache *accountCache) observeRevision(revision int64) {
	cache.mu.Lock()
	defer cache.mu.Unlock()
	if revision > cache.revision && cache.refreshAt.IsZero() {
		cache.refreshAt = cache.refreshedAt.Add(accountRefreshInterval)
	}
}

func (cache *accountCache) refreshIfDue(ctx context.Context, st *store.Store, now time.Time) error {
	cache.mu.Lock()
	isDue := !cache.refreshAt.IsZero() && !now.Before(cache.refreshAt)
	cache.mu.Unlock()
	if !isDue {
		return nil
	}
	return cache.removeChanged(ctx, st)
}

// removeChanged removes the accounts that have changed. It holds the lock while it reads, so that
// the revision does not move meanwhile.
func (cache *accountCache) removeChanged(ctx context.Context, st *store.Store) error {
	cache.mu.Lock()
	defer cache.mu.Unlock()
	ids, revision, isComplete, err := st.ListChangedAccounts(ctx, cache.revision, maxInvalidatedAccounts)
	if err != nil {
		return err
	}
	if !isComplete {
		clear(cache.accounts)
	}
	for _, id := range ids {
		delete(cache.accounts, id)
	}
	cache.revision, cache.refreshAt, cache.refreshedAt = revision, time.Time{}, time.Now()
	return nil
}

func (cache *accountCache) clear() {
	cache.mu.Lock()
	defer cache.mu.Unlock()
	clear(cache.accounts)
}
