package server_test

import (
	"net/http"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/types/known/durationpb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/rationtest"
)

// These tests cover the memory that a replica retains for its callers. They measure the live heap
// of the process, so none of them is parallel.

const oneSlotPerUserPolicy = "limits: {slots: {per: user, unit: requests, window: in-flight, max: 1}}"

func measureLiveHeapMiB() int {
	runtime.GC()
	runtime.GC() // The second collection empties every sync.Pool.
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc >> 20)
}

func assertHeapGrowth(t *testing.T, baselineMiB, maxGrowthMiB int) {
	t.Helper()
	growth := measureLiveHeapMiB() - baselineMiB
	t.Logf("the live heap grew by %d MiB", growth)
	if growth > maxGrowthMiB {
		t.Errorf("expected a growth of at most %d MiB", maxGrowthMiB)
	}
}

// unreadStreams opens streams whose responses are not read.
type unreadStreams struct {
	t         *testing.T
	client    rationv1.QuotaServiceClient
	sentCount atomic.Int64
}

// open sends request up to messageCount times on a new stream, in the background.
func (u *unreadStreams) open(request *rationv1.MultiplexRequest, messageCount int) grpc.BidiStreamingClient[rationv1.MultiplexRequest, rationv1.MultiplexResponse] {
	u.t.Helper()
	stream, err := u.client.Multiplex(u.t.Context())
	if err != nil {
		u.t.Fatal(err)
	}
	go func() {
		for i := 0; i < messageCount && stream.Send(request) == nil; i++ {
			u.sentCount.Add(1)
		}
	}()
	return stream
}

// waitUntilIdle returns when no Send completes for 300 ms. gRPC has no signal for
// a blocked Send. An early return can only lower the measured heap.
func (u *unreadStreams) waitUntilIdle() {
	for previous := int64(-1); previous != u.sentCount.Load(); time.Sleep(300 * time.Millisecond) {
		previous = u.sentCount.Load()
	}
}

func newRepeatedRequest(call *rationv1.Call, callCount int) *rationv1.MultiplexRequest {
	request := &rationv1.MultiplexRequest{}
	for range callCount {
		request.Calls = append(request.Calls, call)
	}
	return request
}

func TestUnreadStreamDoesNotRetainRejectedCalls(t *testing.T) {
	s := rationtest.Start(t, oneSlotPerUserPolicy)
	streams := &unreadStreams{t: t, client: s.NewQuotaClient(0)}
	baseline := measureLiveHeapMiB()
	// Two responses of 80 kB fill the client's window and gRPC's write buffer.
	stream := streams.open(nil, 0)
	for range 3 {
		if err := stream.Send(newRepeatedRequest(&rationv1.Call{}, 1000)); err != nil {
			t.Fatal(err)
		}
	}
	large := newRepeatedRequest(newReserveCall(&rationv1.ReserveRequest{User: strings.Repeat("a", 1e6)}), 1)
	for range 100 {
		if err := stream.Send(large); err != nil {
			t.Fatal(err)
		}
	}
	assertHeapGrowth(t, baseline, 20)
}

func TestUnreadStreamsDoNotRetainDecodedMessages(t *testing.T) {
	s := rationtest.Start(t, oneSlotPerUserPolicy)
	streams := &unreadStreams{t: t, client: s.NewQuotaClient(0)}
	request := newRepeatedRequest(&rationv1.Call{}, 500_000) // 1 MB encoded, 40 MB decoded
	baseline := measureLiveHeapMiB()
	for range 4 {
		if _, err := streams.open(request, 1).Recv(); err != nil {
			t.Fatal(err)
		}
	}
	streams.waitUntilIdle()
	assertHeapGrowth(t, baseline, 50)
}

// newLargeLabels returns the largest valid labels: 8 KiB.
func newLargeLabels() map[string]string {
	labels := map[string]string{}
	for i := range 16 {
		labels[strings.Repeat("n", 250)+strconv.Itoa(i)] = strings.Repeat("v", 256)
	}
	return labels
}

func newWaitingReserve(user string) *rationv1.ReserveRequest {
	return &rationv1.ReserveRequest{User: user, Wait: durationpb.New(5 * time.Minute)}
}

func TestWaitingCallDoesNotRetainItsMessage(t *testing.T) {
	s := rationtest.Start(t, oneSlotPerUserPolicy)
	b := newBatchStream(t, s, 0)
	b.sendBatch(newReserveCall(&rationv1.ReserveRequest{User: "ann"}))
	baseline := measureLiveHeapMiB()
	const waiterCount, otherCount = 300, 200
	for waiter := range waiterCount {
		calls := []*rationv1.Call{newReserveCall(newWaitingReserve("ann"))}
		calls[0].Id = uint64(1000 + waiter)
		for id := range otherCount {
			calls = append(calls, newStatusCall("bob", nil))
			calls[id+1].Id = uint64(id)
		}
		if err := b.stream.Send(&rationv1.MultiplexRequest{Calls: calls}); err != nil {
			t.Fatal(err)
		}
		for resultCount := 0; resultCount < otherCount; {
			response, err := b.stream.Recv()
			if err != nil {
				t.Fatal(err)
			}
			resultCount += len(response.GetResults())
		}
	}
	if count := s.Replicas[0].GetEngine().CountWaiting(); count != waiterCount {
		t.Fatalf("%d calls wait, expected %d", count, waiterCount)
	}
	assertHeapGrowth(t, baseline, 6)
}

func TestLargeWaitingCallsAreBoundedInBytes(t *testing.T) {
	s := rationtest.Start(t, oneSlotPerUserPolicy)
	b := newBatchStream(t, s, 0)
	b.sendBatch(newReserveCall(&rationv1.ReserveRequest{User: "ann"}))
	request := newWaitingReserve("ann")
	request.Labels = newLargeLabels()
	const callCount = 5000
	var deniedCount atomic.Int64
	go func() {
		for response, err := b.stream.Recv(); err == nil; response, err = b.stream.Recv() {
			for _, result := range response.GetResults() {
				if result.GetReserve().GetDenial() != nil {
					deniedCount.Add(1)
				}
			}
		}
	}()
	for id := range callCount {
		call := newReserveCall(request)
		call.Id = uint64(id)
		if err := b.stream.Send(newRepeatedRequest(call, 1)); err != nil {
			t.Fatal(err)
		}
	}
	s.WaitUntil("every call waits or is denied", func() bool { return s.Replicas[0].GetEngine().CountWaiting()+int(deniedCount.Load()) == callCount })
	if count := deniedCount.Load(); count < 900 || count > 1000 {
		t.Errorf("%d of %d calls were denied without a wait, expected those beyond 32 MiB", count, callCount)
	}
}

func TestWaitingUnaryAndHTTPCallsDoNotRetainTheirPadding(t *testing.T) {
	s := rationtest.Start(t, oneSlotPerUserPolicy)
	newBatchStream(t, s, 0).sendBatch(newReserveCall(&rationv1.ReserveRequest{User: "ann"}))
	request := newWaitingReserve("ann")
	request.ProtoReflect().SetUnknown(protowire.AppendBytes(protowire.AppendTag(nil, 999, protowire.BytesType), make([]byte, 1e6)))
	body := `{"user": "ann",` + strings.Repeat(" ", 1e6) + `"wait": "300s"}`
	client, baseline := s.NewQuotaClient(0), measureLiveHeapMiB()
	const callCount = 40
	for range callCount {
		// Without a retry buffer, the client does not keep its encoded requests.
		go func() { _, _ = client.Reserve(t.Context(), request, grpc.MaxRetryRPCBufferSize(0)) }()
		post, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "http://"+s.Replicas[0].GetHTTPAddr()+"/v1/reserve", strings.NewReader(body))
		if err != nil {
			t.Fatal(err)
		}
		post.Header.Set("Authorization", "Bearer "+rationtest.CallerKey)
		go func() {
			if response, err := http.DefaultClient.Do(post); err == nil {
				response.Body.Close()
			}
		}()
	}
	s.WaitUntil("every call waits", func() bool { return s.Replicas[0].GetEngine().CountWaiting() == 2*callCount })
	assertHeapGrowth(t, baseline, 15)
}
