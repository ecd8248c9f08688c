//go:build linux

package faults

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/testcluster"
)

// TestTenTimesTheCapacity slows every commit, because one machine cannot offer ten times what a
// replica serves at full speed.
func TestTenTimesTheCapacity(t *testing.T) {
	if !isLongRun {
		t.Skip("set RATION_FAULTS=long")
	}
	const (
		messages, callsPerMessage = 1000, 500
		interval                  = 10 * time.Millisecond
	)
	c := newCluster(t, contendedWorkload)
	c.patchFunction("write_batch", "BEGIN", "BEGIN PERFORM pg_sleep(0.4);")
	conn, err := grpc.NewClient(c.replicas[0].Addr, grpc.WithTransportCredentials(insecure.NewCredentials()))
	c.requireNoError(err)
	defer conn.Close()
	stream, err := rationv1.NewQuotaServiceClient(conn).Multiplex(metadata.AppendToOutgoingContext(t.Context(), "authorization", "Bearer "+testcluster.CallerKey))
	c.requireNoError(err)

	startedAt := time.Now()
	due := func(call uint64) time.Time { return startedAt.Add(time.Duration(call/callsPerMessage) * interval) }
	go func() {
		for id := uint64(0); id < messages*callsPerMessage; {
			time.Sleep(time.Until(due(id)))
			request := new(rationv1.MultiplexRequest)
			for range callsPerMessage {
				user := fmt.Sprint(id)
				reserve := &rationv1.ReserveRequest{User: user, Labels: map[string]string{"team": user}, Estimate: &rationv1.Usage{Tokens: 1}}
				request.Calls = append(request.Calls, &rationv1.Call{Id: id, Request: &rationv1.Call_Reserve{Reserve: reserve}})
				id++
			}
			if stream.Send(request) != nil {
				return // Recv returns the cause.
			}
		}
	}()

	var served, rejected []time.Duration
	for len(served)+len(rejected) < messages*callsPerMessage {
		response, err := stream.Recv()
		c.requireNoError(err)
		for _, result := range response.GetResults() {
			switch elapsed := time.Since(due(result.GetId())); {
			case result.GetReserve().GetGranted():
				served = append(served, elapsed)
			case result.GetError().GetReason() == "QUEUE_FULL":
				rejected = append(rejected, elapsed)
			default:
				t.Fatalf("got %v", result)
			}
		}
	}
	elapsed, peakMiB := time.Since(startedAt), c.replicas[0].GetPeakResidentBytes()>>20
	offeredRate, servedRate := callsPerMessage/interval.Seconds(), float64(len(served))/elapsed.Seconds()
	slices.Sort(rejected)
	t.Logf("offered %.0f calls/s and served %.0f; rejections took %v at the median and %v at most; drained %v after the last call; peak memory %d MiB",
		offeredRate, servedRate, rejected[len(rejected)/2], slices.Max(rejected), elapsed-messages*interval, peakMiB)
	if offeredRate < 10*servedRate || slices.Max(rejected) > 250*time.Millisecond || peakMiB > 256 {
		t.Error("expected ten times the load, rejections within 250 ms, and at most 256 MiB")
	}
}
