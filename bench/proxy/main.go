// Command proxy measures `ration proxy` in front of a local model server: the latency that it adds,
// its rate against a bare httputil.ReverseProxy, and its memory with many open streams. Ration and
// Postgres run beside it with fsync on, and the ledger is checked against the calls at the end.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"runtime/debug"
	"slices"
	"strings"
	"time"
)

type options struct {
	run, ration                      string
	rounds, callerCount, streamCount int
	duration                         time.Duration
}

func main() {
	if target := os.Getenv(bareTargetVariable); target != "" {
		log.Fatal(serveBareProxy(os.Args[1], target))
	}
	var o options
	flag.StringVar(&o.run, "run", "latency,rate,streams", "the measurements, with commas between")
	flag.StringVar(&o.ration, "ration", "", "a ration binary to measure, in place of one built from this checkout")
	flag.IntVar(&o.rounds, "rounds", 3, "rounds of the rate")
	flag.IntVar(&o.callerCount, "callers", 256, "concurrent callers of the rate")
	flag.IntVar(&o.streamCount, "streams", 5000, "streams to hold open")
	flag.DurationVar(&o.duration, "duration", 10*time.Second, "the length of each load")
	flag.Parse()
	log.SetFlags(0)
	debug.SetGCPercent(400) // The load generator shares its cores with the measured processes.

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := runMeasurements(ctx, &o)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func runMeasurements(ctx context.Context, o *options) (err error) {
	measurements := map[string]func(context.Context, *cluster) error{"latency": measureLatency, "rate": measureRate, "streams": measureStreams}
	names := strings.Split(o.run, ",")
	if i := slices.IndexFunc(names, func(name string) bool { return measurements[name] == nil }); i >= 0 {
		return fmt.Errorf("-run: there is no measurement %q", names[i])
	}
	c := &cluster{options: o}
	defer func() { err = errors.Join(err, c.stopAll()) }()
	if err := c.startServers(ctx); err != nil {
		return err
	}
	for _, name := range names {
		if err := measurements[name](ctx, c); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	return c.checkLedger(ctx)
}

func computeMedian[T time.Duration | float64](values []T) T {
	return slices.Sorted(slices.Values(values))[len(values)/2]
}

func formatVerdict(isMet bool) string {
	if isMet {
		return "meets"
	}
	return "MISSES"
}
