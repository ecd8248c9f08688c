// Command bench measures Ration and comparable systems in interleaved rounds on one machine. After
// each round it checks the stored counts against the acknowledged calls.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"github.com/ration/ration/internal/testing/testcluster"
)

type options struct {
	run, envoy, ration string
	dataDir, chart     string
	rounds             int
	warmUp, duration   time.Duration
	soak               time.Duration
	commands, rows     bool
}

func main() {
	var o options
	flag.StringVar(&o.run, "run", "headline", "scenarios or groups, with commas between: headline, transports, corners, snapshot, large, windows, paid, calls, regions, all")
	flag.StringVar(&o.envoy, "envoy", "", "an Envoy ratelimit binary to compare with; it needs redis-server on the PATH")
	flag.StringVar(&o.ration, "ration", "", "a ration binary to measure, in place of one built from this checkout")
	flag.StringVar(&o.dataDir, "data-dir", "", "where to keep the large databases between runs")
	flag.StringVar(&o.chart, "chart", "", "an SVG file to draw the rates in")
	flag.IntVar(&o.rounds, "rounds", 3, "rounds of every scenario")
	flag.DurationVar(&o.warmUp, "warm-up", time.Second, "load before each measurement")
	flag.DurationVar(&o.duration, "duration", time.Minute, "the length of each load; the time until the reports have its charges is added")
	flag.DurationVar(&o.soak, "soak", 0, "in place of rounds, keep the load up for this long and report each minute")
	flag.BoolVar(&o.commands, "commands", false, "in place of rounds, time each command on the scenario's database")
	flag.BoolVar(&o.rows, "rows", false, "in place of rounds, time the documented queries on the scenario's database")
	flag.Parse()
	log.SetFlags(0)
	debug.SetGCPercent(400) // The load generator shares its cores with the measured processes.

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, &o)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, o *options) error {
	selected, err := selectScenarios(o)
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "ration-bench-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	if o.dataDir == "" {
		o.dataDir = dir
	}
	if o.ration == "" {
		if o.ration, err = testcluster.BuildRation(ctx, dir); err != nil {
			return err
		}
	}

	if o.soak == 0 && !o.commands && !o.rows {
		return compareScenarios(ctx, o, selected)
	}
	use := timeCommands
	if o.rows {
		use = timeQueries
	} else if o.soak > 0 {
		use = runSoak
	}
	for _, s := range selected {
		if s.isPeer() {
			continue
		}
		if err := withTrial(ctx, s, o, func(t *trial) error { return use(ctx, t) }); err != nil {
			return fmt.Errorf("%s: %w", s.name, err)
		}
	}
	return nil
}

func compareScenarios(ctx context.Context, o *options, selected []*scenario) error {
	r := results{}
	for round := range o.rounds {
		for _, s := range selected {
			var m measurement
			err := withTrial(ctx, s, o, func(t *trial) (err error) {
				m, err = t.measureRound(ctx, round)
				return err
			})
			if err != nil {
				return fmt.Errorf("%s: %w", s.name, err)
			}
			log.Printf("round %d  %-14s %7.0f calls/s  p99 %-8v CPU per call %v  reports +%v",
				round+1, s.name, m.rate, m.p99.Round(time.Microsecond), m.cpu, m.reportsTime.Round(time.Millisecond))
			r[s.name] = append(r[s.name], m)
		}
	}
	r.printTable(os.Stdout, selected)
	r.printRoundTrips(os.Stdout, selected)
	if o.chart == "" {
		return nil
	}
	return os.WriteFile(o.chart, r.drawChart(selected), 0o600)
}

func selectScenarios(o *options) ([]*scenario, error) {
	all, names := listScenarios(), strings.Split(o.run, ",")
	matchesName := func(s *scenario, name string) bool { return name == "all" || name == s.name || name == s.group }
	for _, name := range names {
		if !slices.ContainsFunc(all, func(s *scenario) bool { return matchesName(s, name) }) {
			return nil, fmt.Errorf("-run: there is no scenario or group %q", name)
		}
	}
	return slices.DeleteFunc(all, func(s *scenario) bool {
		return o.envoy == "" && strings.HasPrefix(s.name, "envoy") ||
			!slices.ContainsFunc(names, func(name string) bool { return matchesName(s, name) })
	}), nil
}
