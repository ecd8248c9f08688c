package main

import (
	"bufio"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/ration/ration/client"
	"github.com/ration/ration/internal/sleep"
	"github.com/ration/ration/internal/testing/testcluster"
)

const (
	smallPromptBytes, streamPromptBytes = 100, 16 << 10
	maxOpeningStreams                   = 64

	maxAddedLatency  = time.Millisecond
	minRateRatio     = 0.5
	maxResidentBytes = 500e6
)

// measureLatency has one caller alternate between a call through the proxy, the same call sent
// directly, and a Reserve with its Settle. The added latency is the first median less the others.
// The same call through the bare proxy shows how much of that any proxy adds.
func measureLatency(ctx context.Context, c *cluster) error {
	process, err := c.startProxy(ctx)
	if err != nil {
		return err
	}
	defer process.Kill()
	bare, err := c.startBareProxy(ctx)
	if err != nil {
		return err
	}
	defer bare.Kill()
	quota, err := client.New(c.replica.Addr, client.WithKey(testcluster.CallerKey))
	if err != nil {
		return err
	}
	defer quota.Close(ctx)
	usage := client.Usage{InputTokens: inputTokens, OutputTokens: outputTokens}
	request := client.Request{User: "user-0", Labels: map[string]string{"org": "acme", "model": "small", "provider": "local"}, Estimate: usage}

	for _, promptBytes := range []int{smallPromptBytes, 100e3, 30e6} {
		body := encodeRequest(promptBytes, false)
		calls := [...]func() error{
			func() error { return c.completeCall(ctx, process.Addr, 0, body) },
			func() error { return c.completeCall(ctx, strings.TrimPrefix(c.modelURL, "http://"), 0, body) },
			func() error {
				return quota.Do(ctx, request, func(context.Context) (client.Usage, error) { return usage, nil })
			},
			func() error { return c.completeCall(ctx, bare.Addr, 0, body) },
		}
		var latencies [len(calls)][]time.Duration
		for end := time.Now().Add(c.duration / 2); time.Now().Before(end); c.chargeCount.Add(2) {
			for i, call := range calls {
				start := time.Now()
				if err := call(); err != nil {
					return err
				}
				latencies[i] = append(latencies[i], time.Since(start))
			}
		}
		proxied, direct, metering := computeMedian(latencies[0]), computeMedian(latencies[1]), computeMedian(latencies[2])
		added := proxied - direct - metering
		fmt.Printf("latency, prompt of %d bytes: %v proxied - %v direct - %v Reserve and Settle = %v added", promptBytes, proxied, direct, metering, added)
		if promptBytes == smallPromptBytes {
			fmt.Printf(" (%s %v)", formatVerdict(added < maxAddedLatency), maxAddedLatency)
		}
		fmt.Printf("; the bare proxy adds %v\n", computeMedian(latencies[3])-direct)
	}
	return nil
}

// measureRate alternates the same load between the bare proxy and Ration's.
func measureRate(ctx context.Context, c *cluster) error {
	bare, err := c.startBareProxy(ctx)
	if err != nil {
		return err
	}
	defer bare.Kill()
	metered, err := c.startProxy(ctx)
	if err != nil {
		return err
	}
	defer metered.Kill()

	var ratios []float64
	for round := range c.rounds + 1 {
		duration := c.duration
		if round == 0 { // It opens the connections and creates the counters.
			duration = time.Second
		}
		var rates [2]float64
		var cpuTimes [2]time.Duration // of the proxy's process, for each call
		for i, process := range []*testcluster.Process{bare, metered} {
			start, cpuBefore := time.Now(), testcluster.GetCPUTime(process.PID())
			callCount, err := runLoad(ctx, c, process.Addr, duration)
			if err != nil {
				return err
			}
			rates[i], cpuTimes[i] = float64(callCount)/time.Since(start).Seconds(), (testcluster.GetCPUTime(process.PID())-cpuBefore)/time.Duration(callCount)
			if process == metered {
				c.chargeCount.Add(callCount)
			}
		}
		if round > 0 {
			ratios = append(ratios, rates[1]/rates[0])
			fmt.Printf("rate, round %d: bare %.0f calls/s (%v of CPU each), ration proxy %.0f (%v)\n", round, rates[0], cpuTimes[0], rates[1], cpuTimes[1])
		}
	}
	ratio := computeMedian(ratios)
	fmt.Printf("rate: %.2f of the bare proxy's (%s %v)\n", ratio, formatVerdict(ratio >= minRateRatio), minRateRatio)
	return nil
}

// runLoad has concurrent callers send small calls for random users, and returns how many were answered.
func runLoad(ctx context.Context, c *cluster, addr string, duration time.Duration) (int64, error) {
	var callCount atomic.Int64
	body, end := encodeRequest(smallPromptBytes, false), time.Now().Add(duration)
	callers, ctx := errgroup.WithContext(ctx)
	for range c.callerCount {
		callers.Go(func() error {
			for ; time.Now().Before(end); callCount.Add(1) {
				if err := c.completeCall(ctx, addr, rand.IntN(userCount), body); err != nil {
					return err
				}
			}
			return nil
		})
	}
	err := callers.Wait()
	return callCount.Load(), err
}

// measureStreams opens every stream on a new proxy, keeps them open for the duration, and then lets them end.
func measureStreams(ctx context.Context, c *cluster) error {
	process, err := c.startProxy(ctx)
	if err != nil {
		return err
	}
	defer process.Kill()
	endStreams := sync.OnceFunc(func() { close(c.model.endStreams) })
	defer endStreams()

	body := encodeRequest(streamPromptBytes, true)
	delays := make([][]time.Duration, c.streamCount) // of each stream's events
	openers := make(chan struct{}, maxOpeningStreams)
	streams, ctx := errgroup.WithContext(ctx)
	for i := range c.streamCount {
		openers <- struct{}{}
		streams.Go(func() error {
			response, err := c.startCall(ctx, process.Addr, i, body)
			if <-openers; err != nil {
				return err
			}
			defer response.Close()
			lines := bufio.NewScanner(response)
			for lines.Scan() {
				var sentAt int64
				if _, err := fmt.Sscanf(lines.Text(), `data: {"id":"%d`, &sentAt); err == nil {
					delays[i] = append(delays[i], time.Since(time.Unix(0, sentAt)))
				}
			}
			return lines.Err()
		})
	}
	sleep.For(ctx, c.duration)
	endStreams()
	if err := streams.Wait(); err != nil {
		return err
	}
	c.chargeCount.Add(int64(c.streamCount))
	residentBytes := process.GetPeakResidentBytes()
	fmt.Printf("streams: %d with prompts of %d bytes took a peak of %d MB (%s %.0f MB); the median event took %v to arrive\n", c.streamCount, streamPromptBytes,
		residentBytes/1e6, formatVerdict(residentBytes <= maxResidentBytes), maxResidentBytes/1e6, computeMedian(slices.Concat(delays...)))
	return nil
}
