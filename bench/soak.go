package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/ration/ration/internal/testing/testcluster"
)

// runSoak sustains the load, and prints the rate, the latency and the resource usage every minute.
func runSoak(ctx context.Context, t *trial) error {
	fmt.Printf("%s\n\n| Minute | Calls/s | p99 ms | Server MB | Goroutines | Counters MB | Database MB |\n|--:|--:|--:|--:|--:|--:|--:|\n", t.title)
	callers, iterate := newCallers(t.callers, 0), t.newIteration(&t.workload, t.transport)
	for minute := 1; time.Duration(minute)*time.Minute <= t.options.soak; minute++ {
		m, _, err := runLoad(ctx, callers, time.Minute, iterate)
		if err != nil {
			return err
		}
		gauges, err := scrapeMetrics(ctx, t.runningReplicas[0].HTTPAddr)
		if err != nil {
			return err
		}
		var counters, database float64
		err = t.db.QueryRow(ctx, "SELECT pg_total_relation_size('ration.counters') / 1e6, pg_database_size(current_database()) / 1e6").
			Scan(&counters, &database)
		if err != nil {
			return err
		}
		fmt.Printf("| %d | %s | %.1f | %.0f | %.0f | %.1f | %.0f |\n", minute, formatRate(m.rate), m.p99.Seconds()*1e3,
			gauges["process_resident_memory_bytes"]/1e6, gauges["go_goroutines"], counters, database)
	}
	return t.finishRound(ctx, callers, new(measurement))
}

func scrapeMetrics(ctx context.Context, addr string) (map[string]float64, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+addr+"/metrics", nil)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Authorization", "Bearer "+testcluster.CallerKey)
	request.Close = true // An idle connection would add to the server's goroutine count.
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("GET /metrics: %s", response.Status)
	}
	page, err := io.ReadAll(response.Body)
	gauges := map[string]float64{}
	for line := range strings.Lines(string(page)) {
		var (
			name  string
			value float64
		)
		if _, err := fmt.Sscan(line, &name, &value); err == nil {
			gauges[name] = value
		}
	}
	return gauges, err
}
