package scan_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/ration/ration/internal/scan"
)

func TestPipelineStopsItsProducerWhenTheConsumerFails(t *testing.T) {
	t.Parallel()
	errConsumer := errors.New("consumer failed")
	var (
		producerErr error
		expected    int
	)
	err := scan.RunPipeline(t.Context(), func(_ context.Context, send scan.SendFunc[[]int]) error {
		var page []int
		for n := 0; producerErr == nil; n++ {
			page, producerErr = send(append(page[:0], n))
		}
		return producerErr
	}, func(page []int) error {
		if page[0] != expected {
			t.Errorf("page %d has %d", expected, page[0])
		}
		if expected++; expected == 1000 {
			return errConsumer
		}
		return nil
	})
	if !errors.Is(err, errConsumer) || !errors.Is(producerErr, context.Canceled) {
		t.Errorf("the pipeline returned %v, and the producer %v", err, producerErr)
	}
}

func TestPipelineReturnsThePanicOfItsProducer(t *testing.T) {
	t.Parallel()
	err := scan.RunPipeline(t.Context(), func(context.Context, scan.SendFunc[int]) error { panic("corrupt page") }, func(int) error { return nil })
	if err == nil || !strings.Contains(err.Error(), "corrupt page") {
		t.Errorf("got %v", err)
	}
}
