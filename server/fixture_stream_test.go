package server_test

import (
	"fmt"
	"testing"

	"google.golang.org/grpc"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/rationtest"
)

// This file has the fixture that sends protobuf calls without the Go client.

// batchStream is a Multiplex stream. The server runs the calls of one message in order, as one
// batch.
type batchStream struct {
	t      *testing.T
	stream grpc.BidiStreamingClient[rationv1.MultiplexRequest, rationv1.MultiplexResponse]
}

func newBatchStream(t *testing.T, s *rationtest.Service, replica int) *batchStream {
	t.Helper()
	stream, err := s.NewQuotaClient(replica).Multiplex(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	return &batchStream{t, stream}
}

// countErrorReasons receives resultCount results, and counts them by error reason. Successes count
// under "".
func (b *batchStream) countErrorReasons(resultCount int) map[string]int {
	b.t.Helper()
	reasons := map[string]int{}
	for resultCount > 0 {
		response, err := b.stream.Recv()
		if err != nil {
			b.t.Fatal(err)
		}
		for _, result := range response.GetResults() {
			reasons[result.GetError().GetReason()]++
			resultCount--
		}
	}
	return reasons
}

func (b *batchStream) sendBatch(calls ...*rationv1.Call) []*rationv1.Result {
	b.t.Helper()
	for i, call := range calls {
		call.Id = uint64(i)
	}
	if err := b.stream.Send(&rationv1.MultiplexRequest{Calls: calls}); err != nil {
		b.t.Fatal(err)
	}
	results := make([]*rationv1.Result, len(calls))
	for pendingCount := len(calls); pendingCount > 0; {
		response, err := b.stream.Recv()
		if err != nil {
			b.t.Fatal(err)
		}
		for _, result := range response.GetResults() {
			results[result.GetId()] = result
			pendingCount--
		}
	}
	return results
}

func newTenTokenReserve(user, requestID string) *rationv1.ReserveRequest {
	return &rationv1.ReserveRequest{User: user, RequestId: requestID, Estimate: &rationv1.Usage{Tokens: 10}}
}

// newReserveBatch returns a message of count Reserves, each by a different user, with ids from
// firstID on.
func newReserveBatch(firstID, count int) *rationv1.MultiplexRequest {
	request := new(rationv1.MultiplexRequest)
	for id := firstID; id < firstID+count; id++ {
		call := newReserveCall(newTenTokenReserve(fmt.Sprint("user-", id), ""))
		call.Id = uint64(id)
		request.Calls = append(request.Calls, call)
	}
	return request
}

func newReserveCall(r *rationv1.ReserveRequest) *rationv1.Call {
	return &rationv1.Call{Request: &rationv1.Call_Reserve{Reserve: r}}
}

func newSettleCall(id string, usage *rationv1.Usage) *rationv1.Call {
	return &rationv1.Call{Request: &rationv1.Call_Settle{Settle: &rationv1.SettleRequest{ReservationId: id, Usage: usage}}}
}

func newRefundCall(id string) *rationv1.Call {
	return &rationv1.Call{Request: &rationv1.Call_Refund{Refund: &rationv1.RefundRequest{ReservationId: id}}}
}

func newExtendCall(r *rationv1.ExtendRequest) *rationv1.Call {
	return &rationv1.Call{Request: &rationv1.Call_Extend{Extend: r}}
}

func newRecordCall(r *rationv1.RecordRequest) *rationv1.Call {
	return &rationv1.Call{Request: &rationv1.Call_Record{Record: r}}
}

func newStatusCall(user string, labels map[string]string) *rationv1.Call {
	return &rationv1.Call{Request: &rationv1.Call_GetStatus{GetStatus: &rationv1.GetStatusRequest{User: user, Labels: labels}}}
}
