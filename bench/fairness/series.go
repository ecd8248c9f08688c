package main

import (
	"context"
	"time"
)

const sampleInterval = 100 * time.Millisecond

// series is a quantity, read every sampleInterval.
type series struct {
	read   func() float64
	values []float64
}

func newSlotSeries(t *tenantWorkers) *series {
	return &series{read: func() float64 { return float64(t.openCount.Load()) }}
}

// recordSeries samples every series in all for the duration d.
func recordSeries(ctx context.Context, d time.Duration, all ...*series) {
	ticker := time.NewTicker(sampleInterval)
	defer ticker.Stop()
	for range d / sampleInterval {
		if ctx.Err() == nil {
			<-ticker.C
		}
		for _, s := range all {
			s.values = append(s.values, s.read())
		}
	}
}

// getRecentMean returns the mean over the last d.
func (s *series) getRecentMean(d time.Duration) (mean float64) {
	last := s.values[len(s.values)-int(d/sampleInterval):]
	for _, v := range last {
		mean += v / float64(len(last))
	}
	return mean
}

// getTimeToReach returns the offset within the last d at which the series first reached value, or
// d if it did not.
func (s *series) getTimeToReach(value float64, d time.Duration) time.Duration {
	for i, v := range s.values[len(s.values)-int(d/sampleInterval):] {
		if v >= value {
			return time.Duration(i+1) * sampleInterval
		}
	}
	return d
}
