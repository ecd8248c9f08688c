//go:build linux

package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"runtime/metrics"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ration/ration/client"
	"github.com/ration/ration/internal/testing/rationtest"
)

var reservationCount = flag.Int("reservations", 100_000, "the size of the history, in reservations")

const (
	historyDays = 10
	benchPolicy = `
limits:
  daily: {per: user, unit: tokens, window: day, max: 1000000}
  credit: {per: user, unit: usd, window: lifetime, max: 100}
  budget: {unit: usd, window: month, max: unlimited}
prices: {"*": {input: 1, output: 2}}`
)

// BenchmarkHistoryCommands runs each command once; use -benchtime 1x.
func BenchmarkHistoryCommands(b *testing.B) {
	s, commands := generateHistory(b)
	for _, command := range commands {
		b.Run(command[0], func(b *testing.B) {
			runtime.GC()
			own, postgres := readCPUSeconds("self"), readPostgresCPUSeconds(s)
			b.ReportMetric(measurePeakHeapMiB(func() { runCommand(b, s, command) }), "heap-MiB")
			b.ReportMetric(readCPUSeconds("self")-own, "ration-cpu-s")
			b.ReportMetric(readPostgresCPUSeconds(s)-postgres, "postgres-cpu-s")
		})
	}
	runCommand(b, s, []string{"audit"})
}

// BenchmarkTrafficDuringHistoryCommands compares the rate of 256 callers during each command
// with their rate just before and after it; use -benchtime 1x.
func BenchmarkTrafficDuringHistoryCommands(b *testing.B) {
	s, commands := generateHistory(b)
	quota, err := client.New(s.Replicas[0].GetGRPCAddr(), client.WithKey(rationtest.CallerKey))
	if err != nil {
		b.Fatal(err)
	}
	defer quota.Close(b.Context())
	ctx, stop := context.WithCancel(b.Context())
	var (
		callers sync.WaitGroup
		calls   atomic.Int64
	)
	defer callers.Wait()
	defer stop()
	for range 256 {
		callers.Go(func() {
			for usage := (client.Usage{Tokens: 10}); ctx.Err() == nil; {
				r, err := quota.Reserve(ctx, client.Request{User: fmt.Sprint("user", rand.IntN(*reservationCount/10)), Estimate: usage})
				if err == nil && r.Settle(ctx, usage) == nil {
					calls.Add(2)
				}
			}
		})
	}
	measureRate := func(during func()) float64 {
		before, started := calls.Load(), time.Now()
		during()
		return float64(calls.Load()-before) / time.Since(started).Seconds()
	}
	sleepBriefly := func() { time.Sleep(1500 * time.Millisecond) }
	sleepBriefly()
	for _, command := range commands {
		b.Run(command[0], func(b *testing.B) {
			before, concurrent, after := measureRate(sleepBriefly), measureRate(func() { runCommand(b, s, command) }), measureRate(sleepBriefly)
			b.ReportMetric(concurrent, "calls/s")
			b.ReportMetric(100*concurrent/((before+after)/2), "%-of-rate")
		})
	}
}

// generateHistory makes one real reservation on each of ten days, and copies it.
func generateHistory(b *testing.B) (s *rationtest.Service, commands [][]string) {
	s = rationtest.Start(b, benchPolicy)
	for range historyDays {
		reserved := runCommand(b, s, []string{
			"reserve", "--user=user0", "--tokens=1000", "--label=plan=pro", "--label=model=large", "--label=feature=chat",
		})
		runCommand(b, s, []string{"settle", strings.Fields(reserved)[1], "--input-tokens=600", "--output-tokens=200"})
		s.AdvanceClock(24 * time.Hour)
	}
	copies, err := os.ReadFile("testdata/copy_history.sql")
	stricter := filepath.Join(b.TempDir(), "stricter.yaml")
	if err = errors.Join(err, os.WriteFile(stricter, []byte(strings.Replace(benchPolicy, "max: 1000000", "max: 5000", 1)), 0o600)); err != nil {
		b.Fatal(err)
	}
	sized := strings.NewReplacer(":per_day", strconv.Itoa(*reservationCount/historyDays), ":users", strconv.Itoa(*reservationCount/10))
	parts := strings.Split(sized.Replace(string(copies)), "\n\n")
	s.Exec(parts[0])
	for day := 1; day <= historyDays; day++ {
		s.Exec(strings.Replace(parts[1], ":day", strconv.Itoa(day), 1))
	}
	s.Exec(parts[2])
	s.Exec("VACUUM ANALYZE")
	lastDay := s.Now().AddDate(0, 0, -1).Format(time.DateOnly)
	return s, [][]string{{"audit"}, {"export"}, {"policy", "simulate", stricter}, {"prune", "--before=" + lastDay}}
}

// runCommand returns what the command printed, unless that is the whole ledger.
func runCommand(b *testing.B, s *rationtest.Service, args []string) string {
	var output strings.Builder
	stdout := io.Writer(&output)
	if args[0] == "export" {
		stdout = io.Discard
	}
	if runCLI(b.Context(), append(args, "--addr", s.Replicas[0].GetGRPCAddr(), "--key", rationtest.AdminKey), stdout, &output) != 0 {
		b.Fatalf("%q: %.2000s", args, &output)
	}
	return output.String()
}

// measurePeakHeapMiB returns the peak live heap of the server and the command together while f runs.
func measurePeakHeapMiB(f func()) float64 {
	done, peak := make(chan struct{}), make(chan uint64)
	go func() {
		var peakBytes uint64
		for live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}; ; {
			metrics.Read(live)
			peakBytes = max(peakBytes, live[0].Value.Uint64())
			select {
			case <-done:
				peak <- peakBytes
				return
			case <-time.After(50 * time.Millisecond):
			}
		}
	}()
	f()
	close(done)
	return float64(<-peak) / (1 << 20)
}

func readPostgresCPUSeconds(s *rationtest.Service) (seconds float64) {
	for pid := range strings.FieldsSeq(s.Query("SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'ration'")) {
		seconds += readCPUSeconds(pid)
	}
	return seconds
}

// readCPUSeconds returns the user and system time of pid, which Linux reports in ticks of 10 ms.
func readCPUSeconds(pid string) (seconds float64) {
	stat, err := os.ReadFile("/proc/" + pid + "/stat")
	if err != nil {
		return 0
	}
	for _, field := range strings.Fields(string(stat))[13:15] {
		ticks, _ := strconv.ParseFloat(field, 64)
		seconds += ticks / 100
	}
	return seconds
}
