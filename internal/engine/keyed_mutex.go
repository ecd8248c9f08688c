package engine

import (
	"slices"
	"sync"

	"github.com/ration/ration/internal/counter"
)

// keyedMutex is a mutex for each counter key.
type keyedMutex struct {
	mu         sync.Mutex
	isReleased sync.Cond
	lockedKeys map[counter.Key]bool
}

func (m *keyedMutex) init() { m.isReleased.L, m.lockedKeys = &m.mu, map[counter.Key]bool{} }

// lock waits until it can lock all the keys at once, so callers cannot deadlock.
func (m *keyedMutex) lock(keys []counter.Key) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for slices.ContainsFunc(keys, func(key counter.Key) bool { return m.lockedKeys[key] }) {
		m.isReleased.Wait()
	}
	for _, key := range keys {
		m.lockedKeys[key] = true
	}
}

func (m *keyedMutex) unlock(keys []counter.Key) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, key := range keys {
		delete(m.lockedKeys, key)
	}
	m.isReleased.Broadcast()
}
