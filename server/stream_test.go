package server_test

import (
	"errors"
	"io"
	"sync"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protowire"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/rationtest"
)

// These tests cover the protocol of the Multiplex stream.

func TestStreamRespondsToPingsAndEndsAfterItsLastResult(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, buildDailyPolicy("requests", "9"))
	stream := newBatchStream(t, s, 0).stream
	receive := func(request *rationv1.MultiplexRequest, last bool) *rationv1.MultiplexResponse {
		t.Helper()
		err := stream.Send(request)
		if last {
			err = errors.Join(err, stream.CloseSend())
		}
		response, recvErr := stream.Recv()
		if err = errors.Join(err, recvErr); err != nil {
			t.Fatal(err)
		}
		return response
	}
	if pong := receive(&rationv1.MultiplexRequest{}, false); len(pong.GetResults()) != 0 {
		t.Errorf("the ping got %v, expected no results", pong)
	}
	response := receive(&rationv1.MultiplexRequest{Calls: []*rationv1.Call{newReserveCall(&rationv1.ReserveRequest{User: "alice"})}}, true)
	if len(response.GetResults()) != 1 || !response.GetResults()[0].GetReserve().GetGranted() {
		t.Errorf("got %v, expected one grant", response)
	}
	if _, err := stream.Recv(); !errors.Is(err, io.EOF) {
		t.Errorf("the stream ended with %v", err)
	}
}

func TestStreamIsBriefOnlyOnRequest(t *testing.T) {
	s := newScenario(t, dailyAndBudgetPolicy)
	b := newBatchStream(t, s.Service, 0)
	// The two results may arrive in one response or in two.
	isShortened := func() bool {
		second := b.sendBatch(newStatusCall("ann", nil), newStatusCall("bob", nil))[1]
		return second.GetGetStatus().GetLimits()[0].GetName() == ""
	}
	for range 20 {
		if isShortened() {
			t.Fatal("a status has no name")
		}
	}
	s.requireNoError(b.stream.Send(&rationv1.MultiplexRequest{Brief: true}))
	s.WaitUntil("a status is shortened", isShortened)

	var callers sync.WaitGroup
	for range 50 {
		callers.Go(func() {
			if limits, err := s.client.Status(t.Context(), "ann", nil); err != nil || limits[1].GetName() != "budget" {
				t.Errorf("the client got %v, %v", limits, err)
			}
		})
	}
	callers.Wait()
}

func TestMalformedCallEndsOnlyItsStream(t *testing.T) {
	s := rationtest.Start(t, oneSlotPerUserPolicy)
	request := &rationv1.MultiplexRequest{}
	request.ProtoReflect().SetUnknown(protowire.AppendBytes(protowire.AppendTag(nil, 1, protowire.BytesType), []byte{0xff}))
	streams := &unreadStreams{t: t, client: s.NewQuotaClient(0)}
	if _, err := streams.open(request, 1).Recv(); status.Code(err) != codes.Internal {
		t.Errorf("the stream ended with %v, expected INTERNAL", err)
	}
	if result := newBatchStream(t, s, 0).sendBatch(newReserveCall(&rationv1.ReserveRequest{User: "ann"}))[0]; !result.GetReserve().GetGranted() {
		t.Errorf("another stream got %v", result)
	}
}
