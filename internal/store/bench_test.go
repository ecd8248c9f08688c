package store

import (
	"encoding/binary"
	"fmt"
	"strings"
	"testing"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/pgpipeline"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
)

// BenchmarkReserveAndSettle measures a replica's work on 100 reservations without Postgres: it
// decides and encodes a batch of Reserve calls, caches them, and does the same for their Settle calls.
func BenchmarkReserveAndSettle(b *testing.B) {
	for _, modelCount := range []int{1, 1000} {
		var source strings.Builder
		source.WriteString("limits:\n  tokens: {per: user, unit: tokens, window: day, max: 1000000}\n  budget: {unit: usd, window: day, max: 1000}\nprices:\n")
		for i := range modelCount {
			fmt.Fprintf(&source, "  model-%d%s: {input: 3, output: 15, cache_read: 0.3}\n", i, strings.Repeat("-*", i%2))
		}
		p, err := policy.Parse("policy.yaml", []byte(source.String()))
		if err != nil {
			b.Fatal(err)
		}
		rules := quota.NewRules(0, p, map[int32]policy.Shape{1: p.Limits[0].Shape, 2: p.Limits[1].Shape}, nil)
		b.Run(fmt.Sprintf("models=%d", modelCount), func(b *testing.B) { runReserveAndSettle(b, rules) })
	}
}

func runReserveAndSettle(b *testing.B, rules *quota.Rules) {
	var reserves, settles []*quota.Call
	for i := range 100 {
		var id quota.ID
		binary.BigEndian.PutUint64(id[:], uint64(i+1))
		reserves = append(reserves, &quota.Call{
			Op: quota.Reserve, ID: id, User: fmt.Sprint("user-", i), Labels: map[string]string{"model": "model-0"},
			HasUsage: true, Usage: quota.Usage{Input: 1000, Output: 500},
		})
		settles = append(settles, &quota.Call{Op: quota.Settle, ID: id, HasUsage: true, Usage: quota.Usage{Input: 900, Output: 100}})
	}
	var request pgpipeline.Request
	reservations := map[quota.ID]*quota.Reservation{}
	decideBatch := func(calls []*quota.Call) []quota.Event {
		const now = 1_800_000_000_000_000
		batch := quota.NewBatch(rules, now, calls, reservations)
		batch.SkipReads(func(*counter.Counter) bool { return false }, func(*counter.Counter) bool { return false }, true)
		events := batch.Decide(now).Events
		if len(events) != len(calls) {
			b.Fatalf("%d calls gave %d events", len(calls), len(events))
		}
		encodeEvents(&request, events)
		request.Reset()
		return events
	}
	b.ReportAllocs()
	for b.Loop() {
		clear(reservations)
		events := decideBatch(reserves)
		for i := range events {
			reservations[events[i].ID] = PackReservation(&events[i]).Unpack(events[i].ID)
		}
		decideBatch(settles)
	}
}
