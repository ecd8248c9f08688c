package simulation

import (
	"runtime"
	"strconv"
	"testing"

	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
)

func TestReplayerMemoryPerCounter(t *testing.T) {
	const users, maxBytes = 20_000, 170
	p, err := policy.Parse("", []byte("limits: {credit: {per: user, unit: requests, window: lifetime, max: 5}}"))
	if err != nil {
		t.Fatal(err)
	}
	r := newReplayer(quota.NewRules(0, nil, nil, nil), p, nil)
	before := measureHeapBytes()
	for i := range users {
		r.decideCall(&quota.Call{Op: quota.Record, User: strconv.Itoa(i), HasUsage: true}, 1)
	}
	bytesPerCounter := (measureHeapBytes() - before) / users
	if t.Logf("%d bytes each", bytesPerCounter); bytesPerCounter > maxBytes || len(r.counters.rows) != users {
		t.Errorf("%d counters, expected %d of at most %d bytes", len(r.counters.rows), users, maxBytes)
	}
}

func measureHeapBytes() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // which empties the pools of earlier tests
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}
