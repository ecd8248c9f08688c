// Command fairness measures share, wait and adaptive through the Go client on two
// real replicas. It draws the plots of docs/sharing.md, and fails on a missed target.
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
	"strings"

	"github.com/ration/ration/internal/testing/testcluster"
)

type scenario struct {
	policy string
	run    func(context.Context, *cluster) error
}

var scenarios = map[string]scenario{
	"shares":   {sharesPolicy, runShares},
	"regions":  {regionsPolicy, runRegions},
	"flood":    {sharesPolicy, runFlood},
	"adaptive": {adaptivePolicy, runAdaptive},
	"kills":    {sharesPolicy, runKills},
	"cost":     {costPolicy, runCost},
}

func main() {
	names := flag.String("run", "shares,regions,flood,adaptive,kills,cost", "scenarios, with commas between")
	binary := flag.String("ration", "", "a ration binary to measure, in place of one built from this checkout")
	plots := flag.String("plots", "", "a directory to draw the plots in")
	flag.Parse()
	log.SetFlags(0)
	debug.SetGCPercent(400) // The load generator shares its cores with the measured processes.

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, strings.Split(*names, ","), *binary, *plots)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, names []string, binary, plots string) error {
	for _, name := range names {
		if scenarios[name].run == nil {
			return fmt.Errorf("-run: there is no scenario %q", name)
		}
	}
	dir, err := os.MkdirTemp("", "ration-fairness-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	if binary == "" {
		if binary, err = testcluster.BuildRation(ctx, dir); err != nil {
			return err
		}
	}

	var failures []error
	for _, name := range names {
		fmt.Println(name)
		c := &cluster{binary: binary, plots: plots}
		if err = c.start(ctx, dir+"/"+name, scenarios[name].policy); err == nil {
			err = scenarios[name].run(ctx, c)
		}
		if err = errors.Join(err, c.missedTargets, c.stop(ctx)); ctx.Err() != nil {
			return ctx.Err()
		} else if err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", name, err))
		}
	}
	return errors.Join(failures...)
}
