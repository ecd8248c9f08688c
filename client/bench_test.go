package client_test

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// grantingServer grants every call with the same two limits, at minimal cost.
type grantingServer struct {
	rationv1.UnimplementedQuotaServiceServer
	batchCount atomic.Int64
}

func (e *grantingServer) Multiplex(stream rationv1.QuotaService_MultiplexServer) error {
	daily := &client.Limit{
		Name: "daily-tokens", Per: []string{"user"}, Unit: "tokens", Window: "day", Max: 100_000, Used: 950, Remaining: 99_050,
		ResetsAt: timestamppb.Now(), ResetsIn: durationpb.New(1e13), Visible: true, State: rationv1.State_STATE_OK,
	}
	limits := []*client.Limit{daily, daily}
	granted := &rationv1.Result_Reserve{Reserve: &rationv1.ReserveResponse{
		Granted: true, ReservationId: "019cd79a-2e00-7000-8000-000000000000", ExpiresAt: timestamppb.Now(), Limits: limits,
	}}
	settled := &rationv1.Result_Settle{Settle: &rationv1.SettleResponse{Limits: limits}}
	for {
		batch, err := stream.Recv()
		if err != nil {
			return err
		}
		e.batchCount.Add(1)
		response := &rationv1.MultiplexResponse{}
		for _, call := range batch.GetCalls() {
			result := &rationv1.Result{Id: call.GetId(), Response: settled}
			if call.GetReserve() != nil {
				result.Response = granted
			}
			response.Results = append(response.Results, result)
		}
		if err := stream.Send(response); err != nil {
			return err
		}
	}
}

// BenchmarkReserveAndSettle has 256 callers on 4 clients. An op is two calls, and
// includes the work of a loopback server that does nothing else.
func BenchmarkReserveAndSettle(b *testing.B) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(b, err)
	server, service := grpc.NewServer(grpc.StaticStreamWindowSize(1<<20), grpc.StaticConnWindowSize(1<<20)), &grantingServer{}
	rationv1.RegisterQuotaServiceServer(server, service)
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()

	request := client.Request{User: "alice", Labels: map[string]string{"plan": "pro", "model": "large", "feature": "chat"}, Estimate: client.Usage{Tokens: 1200}}
	var started atomic.Int64
	var callers sync.WaitGroup
	b.ReportAllocs()
	for range 4 {
		quota, err := client.New(listener.Addr().String())
		requireNoError(b, err)
		defer quota.Close(context.Background())
		for range 64 {
			callers.Go(func() {
				ctx, cancel := context.WithCancel(b.Context())
				defer cancel()
				for started.Add(1) <= int64(b.N) {
					r, err := quota.Reserve(ctx, request)
					if err == nil {
						err = r.Settle(ctx, client.Usage{Tokens: 950})
					}
					if err != nil {
						b.Error(err)
						return
					}
				}
			})
		}
	}
	callers.Wait()
	b.ReportMetric(float64(2*b.N)/float64(service.batchCount.Load()), "calls/batch")
}
