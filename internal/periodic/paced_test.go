package periodic_test

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ration/ration/internal/periodic"
)

func TestPacedTaskUsesItsDelaysAndLogsEachOutageOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var (
			log        strings.Builder
			runSeconds []float64
		)
		failure := errors.New("connection refused")
		results, startedAt := []error{nil, failure, failure, nil, failure, nil}, time.Now()
		group := periodic.NewGroup(t.Context())
		group.StartPacedTask(periodic.PacedTask{
			InitialDelay: time.Second, RetryDelay: 2 * time.Second,
			Log: slog.New(slog.NewTextHandler(&log, nil)), FailureMessage: "the task failed",
			Run: func(context.Context) (time.Duration, error) {
				runSeconds = append(runSeconds, time.Since(startedAt).Seconds())
				return 10 * time.Second, results[len(runSeconds)-1]
			},
		})
		time.Sleep(30 * time.Second)
		group.Stop()
		if expected := []float64{1, 11, 13, 15, 25, 27}; !slices.Equal(runSeconds, expected) {
			t.Errorf("the task ran at seconds %v, expected %v", runSeconds, expected)
		}
		if lineCount := strings.Count(log.String(), "the task failed"); lineCount != 2 {
			t.Errorf("the log has %d failures, expected 2:\n%s", lineCount, &log)
		}
	})
}
